"""The recent values of one quantity for every series, by absolute step."""

import torch
from torch import Tensor

from ..arrays import NEVER
from ..state import State

SLACK = 512
"""Steps held beyond ``length``, so that cutoffs this far apart can be forecast in one batch."""


class Ring:
    """A ring per series, which widens as needed up to ``length + SLACK`` steps."""

    def __init__(self, length: int, device: torch.device, **further_rows: Tensor) -> None:
        self.length = length
        rows = {
            "values": torch.full((1,), torch.nan, dtype=torch.float64),
            "first": torch.tensor(-NEVER),
            "end": torch.tensor(NEVER),
        }
        self.state = State(per_series=rows | further_rows).to(device)

    def __getitem__(self, name: str) -> Tensor:
        return self.state[name]

    def read(self, slot: Tensor, last: Tensor, length: int, oldest: Tensor) -> Tensor:
        """``(rows, length)``: the values up to ``last``; NaN where missing or before ``oldest``."""
        values = self["values"]
        steps = last[:, None] + torch.arange(1 - length, 1, device=last.device)
        found = values.take(steps % values.shape[1] + slot[:, None] * values.shape[1])
        return found.masked_fill_((steps < oldest[:, None]) | (steps > self["end"][slot, None]), torch.nan)

    def write(self, slot: Tensor, step: Tensor, value: Tensor) -> Tensor:
        """Store values, the last of any repeats. Returns the slots in which a past value changed."""
        old_end = self["end"]
        end = old_end.scatter_reduce(0, slot, step, "amax")
        self["first"].scatter_reduce_(0, slot, step, "amin")
        kept = step > end[slot] - self.length - SLACK
        slot, step, value = slot[kept], step[kept], value[kept]
        if not len(slot):
            return slot
        self._widen(int((end[slot] - self["first"][slot]).max()) + 1)
        values = self["values"]
        width = values.shape[1]

        # Cells that the ring passes over still hold values from its previous turn.
        passed = torch.where(old_end > NEVER, end - old_end, 0).clamp(max=width)
        owner = torch.repeat_interleave(passed)
        back = torch.arange(len(owner), device=slot.device) - (passed.cumsum(0) - passed)[owner]
        values[owner, (end[owner] - back) % width] = torch.nan

        cell, position = slot * width + step % width, torch.arange(len(slot), device=slot.device)
        cells, index = cell.unique(return_inverse=True)
        if len(cells) < len(cell):
            value = value[torch.zeros_like(cells).scatter_reduce_(0, index, position, "amax")][index]
        before = values.take(cell)
        changed = (step <= old_end[slot]) & (before != value) & ~(before.isnan() & value.isnan())
        values.put_(cell, value)
        self.state["end"] = end
        return slot[changed]

    def _widen(self, needed: int) -> None:
        old = self["values"]
        width = min(1 << (needed - 1).bit_length(), self.length + SLACK)
        if width > old.shape[1]:
            steps = self["end"][:, None] - torch.arange(old.shape[1], device=old.device)
            wider = old.new_full((len(old), width), torch.nan)
            self.state["values"] = wider.scatter_(1, steps % width, old.gather(1, steps % old.shape[1]))
