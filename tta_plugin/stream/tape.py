"""The recent values of one quantity for every series, by absolute step."""

import torch
from torch import Tensor

from ..arrays import NEVER, VALUES_PER_BATCH
from ..state import State

SLACK = 512
"""Steps held beyond ``length``, so that cutoffs this far apart can be forecast in one batch."""


class Tape:
    """A row per series, holding at least its last ``length + SLACK`` steps. A full row slides on."""

    def __init__(self, length: int, device: torch.device, **further_rows: Tensor) -> None:
        self.length = length
        rows = {
            "values": torch.full((1,), torch.nan, dtype=torch.float64),
            "origin": torch.tensor(-NEVER),  # the step in the first column
            "first": torch.tensor(-NEVER),
            "end": torch.tensor(NEVER),
        }
        self.state = State(per_series=rows | further_rows).to(device)

    def __getitem__(self, name: str) -> Tensor:
        return self.state[name]

    def read(self, slot: Tensor, last: Tensor, length: int, oldest: Tensor) -> Tensor:
        """``(rows, length)``: the values up to ``last``; NaN where missing or before ``oldest``."""
        if not len(slot):
            return self["values"].new_empty(0, length)
        cells, origin, first = self["values"].view(-1), self["origin"][slot], last - (length - 1)
        start = slot * self["values"].shape[1] + first - origin
        column = torch.arange(length, device=slot.device)
        if int(start.min()) >= 0 and int(start.max()) + length <= len(cells):
            found = cells.unfold(0, length, 1)[start]
        else:
            found = cells.take((start[:, None] + column).clamp_(0, len(cells) - 1))
        low, high = oldest.maximum(origin) - first, self["end"][slot] - first
        if (early := min(length, int(low.max()))) > 0:
            found[:, :early].masked_fill_(column[:early] < low[:, None], torch.nan)
        if (late := max(0, int(high.min()) + 1)) < length:
            found[:, late:].masked_fill_(column[late:] > high[:, None], torch.nan)
        return found

    def write(self, slot: Tensor, step: Tensor, value: Tensor) -> Tensor:
        """Store values, the last of any repeats. Returns the slots in which a past value changed."""
        end = self["end"].scatter_reduce(0, slot, step, "amax")
        self["first"].scatter_reduce_(0, slot, step, "amin")
        oldest = self["first"].maximum(end - (self.length + SLACK - 1))
        self._make_room(oldest, end)
        if (step < oldest[slot]).any():
            slot, step, value = (column[step >= oldest[slot]] for column in (slot, step, value))
        values = self["values"]
        cell = (slot * values.shape[1]).add_(step).sub_(self["origin"][slot])
        before = values.take(cell)
        if _differ(values.put_(cell, value).take(cell), value).any():  # a cell came twice
            index, position = cell.unique(return_inverse=True)[1], torch.arange(len(cell), device=cell.device)
            value = value[torch.zeros_like(cell).scatter_reduce_(0, index, position, "amax")[index]]
            values.put_(cell, value)
        changed = slot[(step <= self["end"][slot]) & _differ(before, value)]
        self.state["end"] = end
        return changed

    def _make_room(self, oldest: Tensor, end: Tensor) -> None:
        """Slide the rows that cannot hold these steps; widen all if sliding would soon be needed again."""
        values, origin, used = self["values"], self["origin"], end > NEVER
        moving = used & ((oldest < origin) | (end >= origin + values.shape[1]))
        if not moving.any():
            return
        needed = int((end - oldest)[moving].max()) + 1
        if needed + needed // 32 > values.shape[1]:
            values, moving = values.new_full((len(values), needed + needed // 16 + 16), torch.nan), used
        width = values.shape[1]
        for slot in moving.nonzero()[:, 0].split(1 + VALUES_PER_BATCH // width):
            held = slot[self["end"][slot] > NEVER]
            values[held] = self.read(held, oldest[held] + width - 1, width, oldest[held])
            origin[slot] = oldest[slot]
        self.state["values"] = values


def _differ(one: Tensor, other: Tensor) -> Tensor:
    return (one != other) & ~(one.isnan() & other.isnan())
