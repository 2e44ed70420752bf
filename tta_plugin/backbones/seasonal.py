"""The seasonal-naive forecast."""

import torch

from .protocol import Contexts, Forecast, fill_gaps


class SeasonalNaive:
    """Repeats the latest value seen at each phase of the season."""

    context_length: int | None = None
    prediction_length: int | None = None
    levels: tuple[float, ...] = ()
    fixed_context = False
    device = torch.device("cpu")

    def forecast(self, contexts: Contexts) -> Forecast:
        values, season = contexts.values, contexts.season
        padded = torch.nn.functional.pad(values, (-values.shape[1] % season, 0), value=torch.nan)
        by_phase = padded.unflatten(1, (-1, season)).transpose(1, 2)
        last_value = fill_gaps(values)[:, -1:]
        cycle = torch.where(by_phase.isnan().all(-1), last_value, fill_gaps(by_phase)[..., -1])
        return Forecast(cycle[:, torch.arange(contexts.horizon) % season])
