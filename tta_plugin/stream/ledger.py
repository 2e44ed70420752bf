"""Forecasts that wait for their actuals."""

import copy
import math
from collections.abc import Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ..adapters import Task, Windows
from ..arrays import NEVER, first_in_stride
from ..state import State

WAITING_VALUES = 2**21
"""A large panel's windows are thinned until those of one horizon hold about this many leads."""


class Ledger:
    """The windows that one learner waits for, in pages that are never written to, so that a copy shares them.

    Parameters
    ----------
    per_horizon
        A series keeps at most this many of the windows issued within one horizon.
    columns
        An example of each column that ``record`` will be given.
    """

    def __init__(self, task: Task, per_horizon: int, device: torch.device, **columns: Tensor) -> None:
        self.task, self.least_stride = task, -(-task.horizon // per_horizon)
        step, real = torch.tensor(0), torch.zeros((), dtype=torch.float64)
        columns |= {"slot": step, "cutoff": step, "gap": step, "loc": real, "scale": real}
        self.pages = [State(per_series=columns | {"frozen": torch.zeros(task.horizon)}).to(device)]
        self.state = State(per_series={"recorded_at": torch.tensor(NEVER)}).to(device)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Ledger":
        twin = copy.copy(self)
        twin.pages, twin.state = list(self.pages), copy.deepcopy(self.state, memo)
        return twin

    def __len__(self) -> int:
        return sum(len(page["slot"]) for page in self.pages)

    def __getitem__(self, name: str) -> Tensor:
        return self.table()[name]

    def table(self) -> State:
        """All rows, as the only page."""
        if len(self.pages) > 1:
            names = self.pages[0].arrays
            self.pages = [State({name: torch.cat([page[name] for page in self.pages]) for name in names})]
        return self.pages[0]

    def stride(self, series: int) -> int:
        """Among this many series, each keeps one window in so many steps."""
        crowded = -(-series * self.task.horizon**2 // WAITING_VALUES)
        if crowded <= self.least_stride:
            return self.least_stride
        strides = count(min(crowded, self.task.horizon))  # the first that visits every phase of the season
        return next(stride for stride in strides if math.gcd(stride, self.task.season) == 1)

    def choose(self, windows: Windows, series: int) -> tuple[Tensor | slice, Tensor]:
        """The rows to ``record``, and the steps since their series' previous recorded one."""
        slot, cutoff, stride = windows.slot, windows.cutoff, self.stride(series)
        gap = cutoff - self._previous(slot, cutoff)
        if stride == 1:
            return slice(None), gap
        rows = first_in_stride(cutoff, gap, stride).nonzero()[:, 0]
        return rows, cutoff[rows] - self._previous(slot[rows], cutoff[rows])

    def record(
        self, windows: Windows, rows: Tensor | slice, gap: Tensor, columns: Mapping[str, Tensor]
    ) -> None:
        """Keep these rows of the windows. ``columns`` have those rows only."""
        if len(gap):
            own = {"slot": windows.slot, "cutoff": windows.cutoff, "frozen": windows.frozen}
            own |= {"loc": windows._loc, "scale": windows._scale}
            page = State({**columns, "gap": gap} | {name: column[rows] for name, column in own.items()})
            self.state["recorded_at"].scatter_reduce_(0, page["slot"], page["cutoff"], "amax")
            self.pages.append(page)

    def withdraw(self, slot: Tensor, cutoff: int) -> None:
        """Drop these series' windows at this cutoff, which are about to be issued again."""
        if (self.state["recorded_at"][slot] == cutoff).any():
            rows = (self["cutoff"] == cutoff) & torch.isin(self["slot"], slot)
            self.state["recorded_at"][self["slot"][rows]] = cutoff - self["gap"][rows]
            self.keep(~rows)

    def keep(self, wanted: Tensor, **changed: Tensor) -> None:
        """Drop the other rows. ``changed`` columns replace those held."""
        rows, columns = wanted.nonzero()[:, 0], self.table().arrays | changed
        if len(rows) < len(wanted):
            columns = {name: column.index_select(0, rows) for name, column in columns.items()}
        self.pages = [State(columns)]

    def _previous(self, slot: Tensor, cutoff: Tensor) -> Tensor:
        """For rows in time order: the cutoff of the series' previous row, or its last recorded one."""
        previous = self.state["recorded_at"][slot]
        if len(slot) < 2 or cutoff[0] == cutoff[-1]:
            return previous
        slots, order = slot.sort(stable=True)
        later = order[1:]
        previous[later] = cutoff[order[:-1]].where(slots[1:] == slots[:-1], previous[later])
        return previous
