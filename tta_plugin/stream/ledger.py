"""Forecasts that wait for their actuals."""

import torch
from torch import Tensor

from ..adapters import Windows
from ..arrays import NEVER, first_in_stride
from ..state import State

WINDOWS_PER_HORIZON = 96
"""A series keeps at most this many of the windows issued within one horizon."""


class Ledger:
    """One row per recorded window, until every learner has finished with it."""

    def __init__(self, horizon: int, levels: int, waiting: list[bool], device: torch.device) -> None:
        """``waiting`` says for each adapter whether it wants feedback. The guard is one more learner."""
        adapters, self._unwanted = len(waiting), ~torch.tensor([*waiting, True], device=device)
        self.stride = -(-horizon // WINDOWS_PER_HORIZON)
        zero, real, learners = torch.tensor(0), torch.zeros((), dtype=torch.float64), adapters + 1
        self.rows = State(
            per_series={
                "live": torch.tensor(False),
                "slot": zero,
                "cutoff": zero,
                "gap": zero,
                "visible": zero,
                "usable": torch.tensor(False),
                "loc": real,
                "scale": real,
                "frozen": torch.zeros(horizon),
                "spread": torch.zeros(horizon, 2),
                "offers": torch.zeros(horizon, 3, adapters + 2),
                "quantiles": torch.zeros(horizon, levels),
                "scored": torch.tensor(False),
                "issued": torch.zeros(horizon, 2 * levels + 1, dtype=torch.half),
                # For each learner:
                "batch": torch.zeros(learners, dtype=torch.long),
                "leads_seen": torch.zeros(learners, dtype=torch.long),
                "finished": torch.zeros(learners, dtype=torch.bool),
            }
        ).to(device)
        self.state = State(per_series={"recorded_at": torch.tensor(NEVER)}).to(device)

    def __getitem__(self, name: str) -> Tensor:
        return self.rows[name]

    def record(self, windows: Windows, batch: list[int], **columns: Tensor) -> tuple[Tensor, Tensor]:
        """Keep each series' first window in every ``stride`` steps. Returns their rows here and there."""
        slot, cutoff = windows.slot, windows.cutoff
        kept = first_in_stride(cutoff, cutoff - self._previous(slot, cutoff), self.stride).nonzero()[:, 0]
        columns |= {
            "slot": slot,
            "cutoff": cutoff,
            "visible": windows._visible,
            "usable": windows.usable,
            "loc": windows._loc,
            "scale": windows._scale,
            "frozen": windows.frozen,
            "spread": windows.spread,
        }
        rows = self._free_rows(len(kept))
        for name, column in columns.items():
            self[name][rows] = column[kept]
        slot, cutoff = slot[kept], cutoff[kept]
        self["gap"][rows] = cutoff - self._previous(slot, cutoff)
        self["batch"][rows] = cutoff.new_tensor(batch)
        self["live"][rows], self["leads_seen"][rows], self["finished"][rows] = True, 0, self._unwanted
        self.state["recorded_at"].scatter_reduce_(0, slot, cutoff, "amax")
        self["scored"][rows] = False
        return rows, kept

    def withdraw(self, slot: Tensor, cutoff: int) -> None:
        """Drop these series' windows at this cutoff, which are about to be issued again."""
        rows = self["live"] & (self["cutoff"] == cutoff) & torch.isin(self["slot"], slot)
        self.state["recorded_at"][self["slot"][rows]] = cutoff - self["gap"][rows]
        self.drop(rows)

    def drop(self, rows: Tensor) -> None:
        self["live"][rows] = False

    def _previous(self, slot: Tensor, cutoff: Tensor) -> Tensor:
        """For rows in time order: the cutoff of the series' previous row, or its last recorded one."""
        order = slot.argsort(stable=True)
        previous = self.state["recorded_at"][slot]
        follows = slot[order[1:]] == slot[order[:-1]]
        previous[order[1:][follows]] = cutoff[order[:-1][follows]]
        return previous

    def _free_rows(self, count: int) -> Tensor:
        self.rows.grow(int(self["live"].sum()) + count)
        return (~self["live"]).nonzero()[:count, 0]
