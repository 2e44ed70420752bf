"""Forecasts that are kept after their actuals have come, for adapters that rehearse."""

import torch
from torch import Tensor

from ..adapters import Feedback
from ..arrays import any_in_row
from .pending import PendingForecasts
from .store import SeriesStore

MOST_WINDOWS = 8192
MOST_VALUES = 2**21
SERIES_PER_BLOCK = 64
"""Of a large group, so many series are kept or dropped together."""


def capacity_for(horizon: int) -> int:
    return min(MOST_WINDOWS, MOST_VALUES // horizon)


class RememberedForecasts(PendingForecasts):
    """A bounded sample of past windows. Their actuals are read anew each time, so revisions count."""

    def __init__(self, store: SeriesStore, per_horizon: int, **extra: Tensor) -> None:
        super().__init__(store, per_horizon, **extra)
        self.capacity = capacity_for(self.horizon)

    def recall(self) -> Feedback | None:
        """All windows in time order, with what their series' clocks reveal of them."""
        if not len(self.table()["slot"]):
            return None
        self._keep(self.table(), self._worth_keeping(self.table()))
        table = self.table()
        known = self.store.attribute("known", table["slot"])
        begun = table["cutoff"] < known
        if not begun.any():
            return None
        rows = self._with_peers(table, begun, torch.ones_like(begun))
        actual = self._actuals(table, rows)
        leads = ((known - table["cutoff"]) * table["usable"])[rows]
        revealed = self._passed(leads) & ~actual.isnan()
        matured = any_in_row(revealed) & (leads >= self.horizon)
        news = {"revealed": revealed, "fresh": revealed, "matured": matured, "due": matured}
        return self._as_feedback(table, rows, actual, latest=torch.zeros_like(matured), **news)

    def clear(self, slots: Tensor) -> None:
        table = self.table()
        if self.store.task.base.joint and len(table["slot"]):  # it cannot forecast part of a window
            window = self._window_numbers(table)
            self._keep(table, ~torch.isin(window, window[torch.isin(table["slot"], slots)]))
        super().clear(slots)

    def _worth_keeping(self, table: dict[str, Tensor]) -> Tensor:
        """Past the capacity, a window's chance to stay falls with its age, and if it overlaps the last."""
        slot = table["slot"]
        known = self.store.attribute("known", slot)
        window = self._window_numbers(table)
        readable = self._readable(table, known)
        whole = self.store.attribute("multivariate", slot) | self.store.task.base.joint
        readable &= ~(whole & torch.isin(window, window[~readable]))
        if readable.sum() <= self.capacity:
            return readable
        overlap = (self.horizon / 8 / table["gap"]).clamp(min=1)
        staleness = (known - table["cutoff"] + 8 * self.horizon).double() * overlap
        staleness = torch.zeros_like(staleness).scatter_reduce_(0, window, staleness, "amax")[window]
        block = (self.store.attribute("channel", slot) // SERIES_PER_BLOCK) * ~whole
        name = table["cutoff"] + 7919 * block + 104_729 * self.store.attribute("group", slot)
        chance = 1 + name * 648_055 % 2**20  # the golden ratio spreads neighbours evenly
        priority = (chance * staleness).where(readable, torch.inf)
        return priority <= priority.kthvalue(self.capacity).values
