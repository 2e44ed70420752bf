"""The recent values of one quantity for every series, by absolute step."""

import torch
from torch import Tensor

from ..arrays import NEVER
from ..state import State

SLACK = 512
"""Steps held beyond ``length``, so that cutoffs this far apart can be forecast in one batch."""


class SeriesBuffer(State):
    """Holds at least each series' last ``length + SLACK`` steps, and takes no more room than the series does.

    All series share one flat array, in which each owns ``cells[start : start + room]``. One that outgrows
    its room moves to the free end of the array. When that is used up, all are packed into a new array.
    """

    def __init__(self, length: int, device: torch.device) -> None:
        self.length = length
        rows = {
            "start": torch.tensor(0),
            "room": torch.tensor(0),
            "origin": torch.tensor(-NEVER),  # the step in its first cell
            "first": torch.tensor(-NEVER),  # the first and the last step ever written
            "end": torch.tensor(NEVER),
        }
        super().__init__({"cells": torch.empty(0, dtype=torch.float64), "used": torch.tensor(0)}, rows)
        self.to(device)

    def oldest(self, slot: Tensor, now: Tensor) -> Tensor:
        """The first step that may be read when the series' clock stands at ``now``."""
        return self.peek("first")[slot].maximum(self.reach(slot, now))

    def reach(self, slot: Tensor, now: Tensor) -> Tensor:
        """Likewise, however late the series began. A replay's clock may be far behind the last value."""
        return now.maximum(self.peek("end")[slot] - SLACK) - (self.length - 1)

    def read(self, slot: Tensor, last: Tensor, length: int, oldest: Tensor) -> Tensor:
        """``(rows, length)``: the values up to ``last``; NaN where missing or before ``oldest``."""
        cells = self.peek("cells")
        if not len(slot) or not len(cells):
            return cells.new_full((len(slot), length), torch.nan)
        origin = self.peek("origin")[slot]
        first = last - (length - 1)
        start = self.peek("start")[slot] + first - origin
        column = torch.arange(length, device=slot.device)
        if int(start.min()) >= 0 and int(start.max()) + length <= len(cells):
            found = cells.unfold(0, length, 1)[start]
        else:
            found = cells.take((start[:, None] + column).clamp_(0, len(cells) - 1))

        # Columns outside low..high hold other series' cells.
        low = oldest.maximum(origin) - first
        high = self.peek("end")[slot] - first
        early = min(length, int(low.max()))
        if early > 0:
            found[:, :early].masked_fill_(column[:early] < low[:, None], torch.nan)
        late = max(0, int(high.min()) + 1)
        if late < length:
            found[:, late:].masked_fill_(column[late:] > high[:, None], torch.nan)
        return found

    def write(self, slot: Tensor, step: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Store values, the last of any repeats.

        Returns the slot of each past value that changed, and whether it had been missing.
        """
        old_first = self.peek("first")
        old_end = self.peek("end")
        first = old_first.scatter_reduce(0, slot, step, "amin")
        end = old_end.scatter_reduce(0, slot, step, "amax")
        oldest = self._kept_from(first, end)
        self._make_room(oldest, end)
        self["first"] = first
        self["end"] = end

        kept = step >= oldest[slot]
        if not kept.all():
            slot, step, value = (column[kept] for column in (slot, step, value))
        cell = (self.peek("start") - self.peek("origin"))[slot].add_(step)
        before = self.peek("cells").take(cell)
        self.put("cells", cell, value)
        if _differ(self.peek("cells").take(cell), value).any():  # a cell came twice
            index = cell.unique(return_inverse=True)[1]
            position = torch.arange(len(cell), device=cell.device)
            value = value[torch.zeros_like(cell).scatter_reduce_(0, index, position, "amax")[index]]
            self.put("cells", cell, value)
        rows = ((step <= old_end[slot]) & _differ(before, value)).nonzero()[:, 0]
        changed = slot[rows]
        return changed, before[rows].isnan() & (step[rows] >= old_first[changed])

    def export(self) -> dict[str, Tensor]:
        """Packed with no spare room, so that equal contents give equal arrays."""
        packed = SeriesBuffer(self.length, self.peek("cells").device)
        packed.restore(super().export())
        oldest = self._kept_from(self.peek("first"), self.peek("end"))
        packed._pack(oldest, _steps(oldest, self.peek("end")), spare=0)
        return State.export(packed)

    def _kept_from(self, first: Tensor, end: Tensor) -> Tensor:
        return first.maximum(end - (self.length + SLACK - 1))

    def _make_room(self, oldest: Tensor, end: Tensor) -> None:
        """Move the series that cannot hold these steps where they are."""
        origin = self.peek("origin")
        moving = (end > NEVER) & ((oldest < origin) | (end >= origin + self.peek("room")))
        if not moving.any():
            return
        needed = _steps(oldest, end)
        room = (needed + needed // 16 + 16) * (needed > 0)
        slots = moving.nonzero()[:, 0]
        used = int(self.peek("used"))
        added = int(room[slots].sum())
        if used + added > len(self.peek("cells")):
            self._pack(oldest, room, spare=int(room.sum()) // 32)
            return
        cells = self.peek("cells")  # its free end holds nothing that a rollback needs
        cells[used : used + added] = torch.nan
        start = used + room[slots].cumsum(0) - room[slots]
        self._copy(slots, oldest[slots], cells, start)
        self["start"][slots] = start
        self["room"][slots] = room[slots]
        self["origin"][slots] = oldest[slots]
        self["used"] += added

    def _pack(self, oldest: Tensor, room: Tensor, spare: int) -> None:
        cells = self.peek("cells").new_full((int(room.sum()) + spare,), torch.nan)
        start = room.cumsum(0) - room
        self._copy(torch.arange(len(room), device=room.device), oldest, cells, start)
        self["cells"] = cells
        self["start"] = start
        self["room"] = room
        self["origin"] = oldest
        self["used"] = room.sum()

    def _copy(self, slots: Tensor, oldest: Tensor, cells: Tensor, start: Tensor) -> None:
        """Copy what these series hold from ``oldest`` on, with that step at ``cells[start]``."""
        origin = self.peek("origin")[slots]
        begin = oldest.maximum(origin)
        count = _steps(begin, self.peek("end")[slots])
        moves = torch.stack([self.peek("start")[slots] + begin - origin, start + begin - oldest, count], 1)
        held = self.peek("cells")
        for source, target, length in moves[count > 0].tolist():
            cells[target : target + length] = held[source : source + length]


def _steps(first: Tensor, end: Tensor) -> Tensor:
    """How many steps lie from ``first`` to ``end``; 0 for an empty slot."""
    return (end - first + 1).where(end >= first, 0)


def _differ(one: Tensor, other: Tensor) -> Tensor:
    return (one != other) & ~(one.isnan() & other.isnan())
