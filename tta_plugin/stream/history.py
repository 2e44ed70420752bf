"""The recent values of every series, and the scale taken from them."""

import torch
from torch import Tensor

from ..arrays import NEVER, VALUES_PER_BATCH
from .season import find_season
from .tape import SLACK, Tape

MIN_OBSERVATIONS = 8
TRIMMED_SHARE = 0.005


class History(Tape):
    def __init__(self, length: int, season: int, device: torch.device) -> None:
        self.season, zero = season, torch.zeros((), dtype=torch.float64)
        self.rescalings = 0
        super().__init__(
            length,
            device,
            negative_since=torch.tensor(-NEVER),
            loc=zero,
            scale=zero,  # 0 while the series is too short or constant
            season=torch.tensor(season),
            observations=torch.tensor(0),
            scaled_at=torch.tensor(NEVER),
        )

    def oldest(self, slot: Tensor, now: Tensor) -> Tensor:
        """The first step that may be read when the series' clock stands at ``now``."""
        return self["first"][slot].maximum(self.reach(slot, now))

    def reach(self, slot: Tensor, now: Tensor) -> Tensor:
        """Likewise, however late the series began. A replay's clock may be far behind the last value."""
        return now.maximum(self["end"][slot] - SLACK) - (self.length - 1)

    def write(self, slot: Tensor, step: Tensor, value: Tensor) -> Tensor:
        self["negative_since"].scatter_reduce_(0, slot, step.where(value < 0, -NEVER), "amin")
        return super().write(slot, step, value)

    def forget_scales(self) -> None:
        for name in ("loc", "scale", "season", "observations", "scaled_at"):
            self[name][:] = self.state.initial_rows[name]

    def needs_scale(self, slot: Tensor, known: Tensor) -> Tensor:
        """Whether enough of the steps up to ``known`` are new, or the last is far from the rest."""
        waited, scale = known - self["scaled_at"][slot], self["scale"][slot]
        latest = self.read(slot, known, 1, known)[:, 0]
        outgrown = (scale == 0) | ((latest - self["loc"][slot]).abs() > 6 * scale)
        return (waited > 0) & (outgrown | (waited >= self["observations"][slot] // 16))

    def rescale(self, slot: Tensor, known: Tensor) -> None:
        """Take a new mean, deviation and season from the steps up to ``known``, where they are needed."""
        due = self.needs_scale(slot, known).nonzero()[:, 0]
        for rows in due.split(1 + VALUES_PER_BATCH // 4 // self["values"].shape[1]) if len(due) else ():
            self._rescale(slot[rows], known[rows])
            self.rescalings += 1

    def _rescale(self, slot: Tensor, known: Tensor) -> None:
        oldest = self.oldest(slot, known)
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
