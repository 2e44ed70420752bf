"""The recent values of every series, and the scale taken from them."""

import torch
from torch import Tensor

from ..arrays import NEVER
from .ring import Ring
from .season import find_season

MIN_OBSERVATIONS = 8
TRIMMED_SHARE = 0.005


class History(Ring):
    def __init__(self, length: int, season: int, device: torch.device) -> None:
        self.season, zero = season, torch.zeros((), dtype=torch.float64)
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
        return torch.maximum(self["first"][slot], now - self.length + 1)

    def write(self, slot: Tensor, step: Tensor, value: Tensor) -> Tensor:
        self["negative_since"].scatter_reduce_(0, slot[value < 0], step[value < 0], "amin")
        return super().write(slot, step, value)

    def forget_scales(self) -> None:
        for name in ("loc", "scale", "season", "observations", "scaled_at"):
            self[name][:] = self.state.initial_rows[name]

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
