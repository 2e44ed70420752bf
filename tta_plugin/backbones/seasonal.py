"""The seasonal-naive forecast."""

import torch

from .gaps import fill_gaps, last_columns
from .protocol import Backbone, Contexts, Forecast


class SeasonalNaive(Backbone):
    """Repeats the latest value seen at each phase of the season."""

    two_sided = True
    batch_factor = 32

    def forecast(self, contexts: Contexts) -> Forecast:
        return Forecast(repeat_season(contexts.values, contexts.season, contexts.horizon))


def repeat_season(values: torch.Tensor, season: int, horizon: int) -> torch.Tensor:
    cycle = last_columns(values, season)
    if cycle.isnan().any():
        padded = last_columns(values, values.shape[1] + -values.shape[1] % season)
        by_phase = padded.unflatten(1, (-1, season)).transpose(1, 2)
        cycle = torch.where(by_phase.isnan().all(-1), fill_gaps(values)[:, -1:], fill_gaps(by_phase)[..., -1])
    return cycle.repeat(1, -(-horizon // season))[:, :horizon]
