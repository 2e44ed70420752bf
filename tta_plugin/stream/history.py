"""The recent values of every series, by absolute step, and the scale taken from them."""

import torch
from torch import Tensor

from ..arrays import NEVER
from ..state import State
from .season import find_season

SLACK = 512
"""Steps held beyond ``length``, so that cutoffs this far apart can be forecast in one batch."""
MIN_OBSERVATIONS = 8
TRIMMED_SHARE = 0.005


class History:
    """A ring per series, which widens as needed up to ``length + SLACK`` steps."""

    def __init__(self, length: int, season: int, device: torch.device) -> None:
        self.length, self.season = length, season
        zero = torch.zeros((), dtype=torch.float64)
        self.state = State(
            per_series={
                "values": torch.full((1,), torch.nan, dtype=torch.float64),
                "first": torch.tensor(-NEVER),
                "end": torch.tensor(NEVER),
                "negative_since": torch.tensor(-NEVER),
                "loc": zero,
                "scale": zero,  # 0 while the series is too short or constant
                "season": torch.tensor(season),
                "observations": torch.tensor(0),
                "scaled_at": torch.tensor(NEVER),
            }
        ).to(device)

    def __getitem__(self, name: str) -> Tensor:
        return self.state[name]

    def oldest(self, slot: Tensor, now: Tensor) -> Tensor:
        """The first step that may be read when the series' clock stands at ``now``."""
        return torch.maximum(self["first"][slot], now - self.length + 1)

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
        self["negative_since"].scatter_reduce_(0, slot[value < 0], step[value < 0], "amin")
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

    def rescale(self, slot: Tensor, known: Tensor) -> None:
        """Take a new mean, deviation and season from the steps up to ``known``, if enough are new."""
        waited = known - self["scaled_at"][slot]
        latest = self.read(slot, known, 1, known)[:, 0]
        scale = self["scale"][slot]
        outgrown = (scale == 0) | ((latest - self["loc"][slot]).abs() > 6 * scale)
        due = (waited > 0) & (outgrown | (waited >= self["observations"][slot] // 16))
        for rows in due.nonzero()[:, 0].split(256):
            if len(rows):
                self._rescale(slot[rows], known[rows])

    def _rescale(self, slot: Tensor, known: Tensor) -> None:
        oldest = self.oldest(slot, self["end"][slot])
        values = self.read(slot, known, int((known - oldest + 1).max().clamp(min=1)), oldest)
        count = (~values.isnan()).sum(1)
        # The extremes are pulled in, so that a few wild values do not set the scale.
        cut = (count * TRIMMED_SHARE).ceil().long().clamp(max=values.shape[1] - 1)[:, None]
        low, high = (
            sign * (sign * values).nan_to_num(-torch.inf).topk(int(cut.max()) + 1).values.gather(1, cut)
            for sign in (-1, 1)
        )
        values = torch.where(low < high, values.clamp(low, high), values)
        loc = values.nanmean(1)
        scale = (values - loc[:, None]).square().nanmean(1).sqrt()
        usable = (count >= MIN_OBSERVATIONS) & (scale > 1e-12 * loc.abs()) & scale.isfinite()
        self["loc"][slot], self["scale"][slot] = loc.nan_to_num(), torch.where(usable, scale, 0.0)
        standard = (values - loc[:, None]) / scale[:, None]
        self["season"][slot] = find_season(standard, self.season).where(usable, self.season)
        self["observations"][slot], self["scaled_at"][slot] = count, known

    def _widen(self, needed: int) -> None:
        old = self["values"]
        width = min(1 << (needed - 1).bit_length(), self.length + SLACK)
        if width > old.shape[1]:
            steps = self["end"][:, None] - torch.arange(old.shape[1], device=old.device)
            wider = old.new_full((len(old), width), torch.nan)
            self.state["values"] = wider.scatter_(1, steps % width, old.gather(1, steps % old.shape[1]))
