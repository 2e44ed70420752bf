"""Frozen forecasts into scaled units, and their corrections back into raw ones."""

from dataclasses import replace

import torch
from torch import Tensor

from ..adapters import Windows
from ..backbones import Forecast
from ..combine.bounds import Bounds, apply_bounds
from ..combine.combiner import Combiner, Correction
from .history import MIN_OBSERVATIONS
from .issued import Issued, Status
from .memory import Memory


class Draft:
    """What stays the same for some windows whatever is learned, as long as their series keep their scales."""

    def __init__(self, windows: Windows, base: Forecast, memory: Memory, combiner: Combiner) -> None:
        windows, history = memory.on_current_scale(windows), memory.history
        self.base, failed, frozen = base, _failed(base), windows.to_scale(base.mean)
        usable = windows.usable & ~failed & frozen.isfinite().all(1)
        self.scale = torch.where(usable, windows._scale, 0.0)[:, None]
        self.ordered = base.mean[..., None] if base.quantiles is None else _sorted(base.quantiles)
        offsets = (self.ordered - base.mean[..., None]).div_(self.scale[..., None]).float()
        self.offsets = offsets.nan_to_num_(0.0, 0.0, 0.0).expand(-1, -1, len(windows.task.levels))
        """The base's quantiles in scaled units, measured from its mean."""
        spread = windows.spread if base.quantiles is None else combiner.spread(self.offsets)
        self.windows = replace(
            windows, frozen=frozen.where(usable[:, None], 0.0), spread=spread, usable=usable
        )
        self.never_negative = history["negative_since"][windows.slot] > windows.cutoff
        lagging = windows.cutoff < memory.roster["frontier"]
        self.status = torch.where(lagging, Status.ADAPTED_BUT_LAGGING, Status.ADAPTED)
        self.status.masked_fill_(windows._scale == 0, Status.CONSTANT_HISTORY)
        self.status.masked_fill_(
            history["observations"][windows.slot] < MIN_OBSERVATIONS, Status.SHORT_HISTORY
        )
        self.status.masked_fill_(failed, Status.BASE_FAILED)

    def __len__(self) -> int:
        return len(self.windows)

    def issue(self, correction: Correction, bounds: Bounds) -> Issued:
        """The first rows, as many as are corrected."""
        rows, levels = slice(len(correction.mean)), self.offsets.shape[2]
        base, ordered, scale, status = (
            self.base[rows],
            self.ordered[rows],
            self.scale[rows],
            self.status[rows],
        )
        mean = base.mean.addcmul(scale, correction.mean)
        quantiles = _sorted(ordered.addcmul(scale[..., None], correction.quantiles))
        unchanged = (status < Status.NO_GAIN_YET) & ~correction.mean.any(1)
        return Issued(
            apply_bounds(mean, base.mean, bounds, self.never_negative[rows]),
            apply_bounds(quantiles, ordered, bounds, self.never_negative[rows]).expand(-1, -1, levels),
            base.mean,
            _at_all_levels(base, levels),
            status.masked_fill(unchanged, Status.NO_GAIN_YET),
            correction.shares,
        )


def uncorrected(base: Forecast, levels: int) -> Issued:
    quantiles, status = (
        _at_all_levels(base, levels),
        torch.where(_failed(base), Status.BASE_FAILED, Status.FROZEN),
    )
    return Issued(base.mean, quantiles, base.mean, quantiles, status)


def _at_all_levels(base: Forecast, levels: int) -> Tensor:
    return base.mean[..., None].expand(-1, -1, levels) if base.quantiles is None else base.quantiles


def _failed(base: Forecast) -> Tensor:
    """Zero times a value is NaN unless it is finite, and summing that is far quicker than testing each."""
    parts = (base.mean,) if base.quantiles is None else (base.mean, base.quantiles.flatten(1))
    return torch.stack([(part * 0).sum(1) for part in parts]).isnan().any(0)


def _sorted(quantiles: Tensor) -> Tensor:
    """Crossings are rare, and looking for them costs far less than a sort."""
    crossed = quantiles[..., 1:] < quantiles[..., :-1]
    if not crossed.any():
        return quantiles
    crossed = crossed.any(-1)
    return quantiles.index_put((crossed,), quantiles[crossed].sort().values)
