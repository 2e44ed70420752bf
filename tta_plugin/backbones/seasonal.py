"""The seasonal-naive forecast."""

import torch

from .gaps import fill_gaps, last_columns
from .protocol import Backbone, Contexts, Forecast


class SeasonalNaive(Backbone):
    """Repeats the latest value seen at each phase of the season."""

    two_sided = True

    def forecast(self, contexts: Contexts) -> Forecast:
        values, season = contexts.values, contexts.season
        padded = last_columns(values, values.shape[1] + -values.shape[1] % season)
        by_phase = padded.unflatten(1, (-1, season)).transpose(1, 2)
        last_value = fill_gaps(values)[:, -1:]
        cycle = torch.where(by_phase.isnan().all(-1), last_value, fill_gaps(by_phase)[..., -1])
        return Forecast(cycle[:, torch.arange(contexts.horizon) % season])
