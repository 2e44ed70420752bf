"""The running record of the forecasts that a user asked for: their statuses and their errors."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..adapters import Windows
from ..arrays import VALUES_PER_BATCH, batches, sum_by, take_rows
from ..backbones import Forecast
from ..combine.chain import Status, has_failed, quantiles_of
from ..scores import ADAPTED, AVERAGE, BASE, LEADER, TERMS, Scorer
from ..state import State
from .output import AdaptedForecast
from .pending import PendingForecasts, Table
from .store import SeriesStore

SCORED_PER_HORIZON = 24
"""Of the windows that a series issues within one horizon, at most this many are scored."""
RECENT_HORIZONS = 10
"""A series' recent errors count half after this many horizons of steps."""


def forecast_names(several: Sequence[str]) -> list[str]:
    """The forecasts that are scored. The first is the one that corrections start from."""
    return [LEADER, ADAPTED, BASE, AVERAGE, *several] if several else [BASE, ADAPTED]


class RunningMetrics(State):
    def __init__(self, store: SeriesStore, scorer: Scorer, several: Sequence[str]) -> None:
        self.names = forecast_names(several)
        self.store = store
        self.scorer = scorer
        self.horizon = store.task.horizon
        counts = torch.zeros(len(Status), dtype=torch.long)
        sums = torch.zeros(2, len(self.names), len(TERMS), dtype=torch.float64)  # of all and of recent errors
        super().__init__({"total counts": counts.clone()}, {"counts": counts, "sums": sums})
        self.to(store.device)
        issued = torch.zeros(
            self.horizon, len(self.names) * (len(store.task.levels) + 1) - 1, dtype=torch.half
        )
        self.pending = PendingForecasts(store, SCORED_PER_HORIZON, issued=issued)

    def count(self, slot: Tensor, status: Tensor, sign: int = 1) -> None:
        self["counts"].index_put_((slot, status), slot.new_tensor(sign), accumulate=True)
        self["total counts"] += sign * torch.bincount(status, minlength=len(Status))

    def await_actuals(self, windows: Windows, forecast: AdaptedForecast) -> None:
        """Hold some of these forecasts, in scaled units and measured from the frozen mean.

        They are held as the first one's quantiles, and then each other one's quantiles and mean.
        """
        rows = self.pending.choose(windows)
        windows = windows[rows]
        first = Forecast(forecast.base_mean, forecast.base_quantiles)
        others = [Forecast(forecast.mean, forecast.quantiles)]
        if forecast.lineup is not None:
            others += [first, *forecast.lineup.average_and_each()]
            first = forecast.lineup.leading()
        parts = [quantiles_of(first)[rows]]
        for other in others:
            parts += [quantiles_of(other)[rows], other.mean[rows, :, None]]
        issued = torch.cat(parts, 2).sub_(first.mean[rows, :, None])
        if not windows.usable.all():
            windows = _with_own_scale(windows, first.map(lambda column: column[rows]), issued)
        issued /= windows.scale.where(windows.usable, torch.nan)[:, None, None]
        self.pending.add(windows, slice(None), {"issued": issued.float().half()})

    def score(self, early: bool = False) -> None:
        """Add the errors of the windows that have matured or, if ``early``, all that are revealed."""
        table = self.pending.table()
        leads = (self.store.attribute("known", table["slot"]) - table["cutoff"]).clamp_(0, self.horizon)
        due = leads == self.horizon
        for rows, news in self.pending.collect(leads if early else leads * due, due, torch.ones_like(due)):
            slot, order = table["slot"][rows].sort(stable=True)
            for part in batches(slot, 1 + VALUES_PER_BATCH // table["issued"][0].numel()):
                self._add(take_rows(table, rows[order[part]]), take_rows(news, order[part]))

    def _add(self, rows: Table, news: Table) -> None:
        """For rows by series, in time order."""
        actual = news["actual"].where(news["fresh"], torch.nan)
        scale = rows["scale"][:, None]
        frozen = rows["frozen"] * scale + rows["loc"][:, None]
        values = rows["issued"].float().double().mul_(scale[..., None]).add_(frozen[..., None])
        levels = len(self.store.task.levels)
        others = values[..., levels:].split(levels + 1, -1)
        pairs = [(frozen, values[..., :levels]), *((other[..., -1], other[..., :-1]) for other in others)]
        unit = torch.ones_like(rows["scale"])
        terms = torch.stack([self.scorer.sums(*pair, actual, unit).by_row for pair in pairs], 1)

        # recent = sum(terms * 0.5 ** half-lives since), where a window ages the others only once
        slots, index, counts = rows["slot"].unique_consecutive(return_inverse=True, return_counts=True)
        steps = (rows["gap"].clamp(max=self.horizon) * news["advanced"]).double()
        half_lives = steps / (RECENT_HORIZONS * self.horizon)
        elapsed = half_lives.cumsum(0)
        fading = 0.5 ** (elapsed[counts.cumsum(0) - 1][index] - elapsed)
        sums = self.peek("sums")[slots]
        sums[:, 1] *= 0.5 ** sum_by(index, half_lives, len(slots))[:, None, None]
        sums.index_add_(0, index, torch.stack([terms, terms * fading[:, None, None]], 1))
        self.put("sums", slots, sums)


def _with_own_scale(windows: Windows, base: Forecast, issued: Tensor) -> Windows:
    """A forecast that was not corrected, as in a break, is scored too. Its series' scale may not fit it."""
    kept = windows.usable
    size = issued.nan_to_num(0.0, 0.0, 0.0).abs().amax((1, 2))
    loc = windows.loc.where(kept, base.mean.mean(1))
    scale = windows.scale.where(kept, size.where(size > 0, 1.0))
    frozen = windows.frozen.where(kept[:, None], ((base.mean - loc[:, None]) / scale[:, None]).float())
    return replace(windows, loc=loc, scale=scale, frozen=frozen, usable=~has_failed(base))
