"""Each series' mean, deviation and season, by which adapters see it."""

from dataclasses import replace

import torch
from torch import Tensor

from ..adapters import Windows
from ..arrays import NEVER, VALUES_PER_BATCH
from ..state import State
from .buffer import SeriesBuffer
from .season import find_season

MIN_OBSERVATIONS = 8
TRIMMED_SHARE = 0.005


class Scales(State):
    def __init__(self, history: SeriesBuffer, season: int, device: torch.device) -> None:
        self.history = history
        self.season = season
        self.updates = 0
        """Counts the changes, so that windows on an old scale can be told."""
        rows = {
            "loc": torch.zeros((), dtype=torch.float64),
            "scale": torch.zeros((), dtype=torch.float64),  # 0 while the series is too short or constant
            "season": torch.tensor(season),
            "observations": torch.tensor(0),
            "scaled_at": torch.tensor(NEVER),
        }
        super().__init__(per_series=rows)
        self.to(device)

    def columns(self, slot: Tensor) -> dict[str, Tensor]:
        """These series' fields of ``Windows``."""
        columns = {name: self.peek(name).index_select(0, slot) for name in ("season", "loc", "scale")}
        return columns | {"usable": columns["scale"] > 0}

    def refreshed(self, windows: Windows) -> Windows:
        """The windows on their series' current scales."""
        return replace(windows, **self.columns(windows.slot))  # type: ignore[arg-type]

    def is_stale(self, slot: Tensor, known: Tensor) -> Tensor:
        """Whether enough of the steps up to ``known`` are new, or the last is far from the rest."""
        waited = known - self["scaled_at"][slot]
        scale = self["scale"][slot]
        latest = self.history.read(slot, known, 1, known)[:, 0]
        outgrown = (scale == 0) | ((latest - self["loc"][slot]).abs() > 6 * scale)
        return (waited > 0) & (outgrown | (waited >= self["observations"][slot] // 16))

    def update(self, slot: Tensor, known: Tensor) -> None:
        """Take a new mean, deviation and season from the steps up to ``known``, where they are stale."""
        stale = self.is_stale(slot, known).nonzero()[:, 0]
        if not len(stale):
            return
        oldest = self.history.oldest(slot, known)
        longest = int((known - oldest + 1)[stale].max().clamp(min=1))
        for rows in stale.split(1 + VALUES_PER_BATCH // 4 // longest):
            self._measure(slot[rows], known[rows], oldest[rows])
        self.updates += 1

    def _measure(self, slot: Tensor, known: Tensor, oldest: Tensor) -> None:
        values = self.history.read(slot, known, int((known - oldest + 1).max().clamp(min=1)), oldest)
        count = (~values.isnan()).sum(1)
        # The extremes are pulled in, so that a few wild values do not set the scale.
        cut = (count * TRIMMED_SHARE).ceil().long().clamp(max=values.shape[1] - 1)[:, None]
        low = -_largest(-values, cut)
        high = _largest(values, cut)
        values = torch.where(low < high, values.clamp(low, high), values)
        loc = values.nanmean(1)
        scale = (values - loc[:, None]).square().nanmean(1).sqrt()
        usable = (count >= MIN_OBSERVATIONS) & (scale > 1e-12 * loc.abs()) & scale.isfinite()
        standard = (values - loc[:, None]) / scale[:, None]
        self["loc"][slot] = loc.nan_to_num()
        self["scale"][slot] = scale.where(usable, 0.0)
        self["season"][slot] = find_season(standard, self.season).where(usable, self.season)
        self["observations"][slot] = count
        self["scaled_at"][slot] = known


def _largest(values: Tensor, rank: Tensor) -> Tensor:
    """``(rows, 1)``: each row's value at this rank from the top, counted from 0."""
    return values.nan_to_num(-torch.inf).topk(int(rank.max()) + 1).values.gather(1, rank)
