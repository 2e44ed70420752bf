"""Frozen forecasts into scaled units, and the chain of steps from the guard to the issued forecast."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import partial

import torch
from torch import Tensor

from ..adapters import Windows
from ..arrays import interpolate
from ..backbones import Forecast
from ..config import Bounds, Settings
from .calibration import Calibration

OUTER_DECILE = 1.2815516
"""The standard normal's 0.9 quantile."""


class Status(IntEnum):
    """Whether a forecast was adapted, or why not."""

    ADAPTED = 0
    ADAPTED_BUT_LAGGING = 1
    NO_GAIN_YET = 2
    SHORT_HISTORY = 3
    CONSTANT_HISTORY = 4
    BASE_FAILED = 5
    FROZEN = 6

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True)
class FrozenForecast:
    """The base's forecasts for some windows, and all else about them that no learning changes."""

    windows: Windows
    base: Forecast
    """In raw units."""
    ordered: Tensor
    """``(rows, horizon, levels)``: its quantiles, sorted; one column for a point base."""
    offsets: Tensor
    """Likewise at all levels, in scaled units and measured from its mean."""
    status: Tensor
    never_negative: Tensor

    def __getitem__(self, rows: slice) -> "FrozenForecast":
        if rows == slice(0, len(self.windows)):
            return self
        return FrozenForecast(*(column[rows] for column in vars(self).values()))


Step = Callable[[FrozenForecast, Forecast], Forecast]


def after_the_guard(calibration: Calibration, settings: Settings) -> list[Step]:
    """The guard gives changes to the base in scaled units. ``denormalise`` makes them raw forecasts."""
    if not settings.adapters:
        return []
    calibrating = [partial(calibrate, calibration)] if settings.calibrate else []
    return [*calibrating, denormalise, partial(bound, settings.bounds)]


def normalise(windows: Windows, base: Forecast, status: Tensor, never_negative: Tensor) -> FrozenForecast:
    levels = windows.task.levels
    failed = _failed(base)
    frozen = windows.to_scale(base.mean)
    usable = windows.usable & ~failed & frozen.isfinite().all(1)
    ordered = base.mean[..., None] if base.quantiles is None else _sorted(base.quantiles)
    offsets = (ordered - base.mean[..., None]).div_((windows.scale * usable)[:, None, None]).float()
    offsets = offsets.nan_to_num_(0.0, 0.0, 0.0).expand(-1, -1, len(levels))
    spread = windows.spread
    if base.quantiles is not None:
        spread = offsets[..., [levels.index(level) for level in (0.1, 0.5, 0.9)]].diff().div_(OUTER_DECILE)
    windows = replace(windows, frozen=frozen.where(usable[:, None], 0.0), spread=spread, usable=usable)
    status = status.masked_fill(failed, Status.BASE_FAILED)
    return FrozenForecast(windows, base, ordered, offsets, status, never_negative)


def as_given(windows: Windows, base: Forecast, never_negative: Tensor) -> FrozenForecast:
    """For a stream with no adapters, which reads only ``base`` and ``status``."""
    status = torch.where(_failed(base), Status.BASE_FAILED, Status.FROZEN)
    return FrozenForecast(windows, base, base.mean, base.mean, status, never_negative)


def calibrate(calibration: Calibration, frozen: FrozenForecast, change: Forecast) -> Forecast:
    assert change.quantiles is not None
    quantiles = calibration.apply(frozen.windows.slot, frozen.offsets + change.quantiles)
    return Forecast(change.mean, quantiles - frozen.offsets)


def denormalise(frozen: FrozenForecast, change: Forecast) -> Forecast:
    """``base + scale * change``, where the scale of an unusable row is 0."""
    assert change.quantiles is not None
    scale = (frozen.windows.scale * frozen.windows.usable)[:, None]
    quantiles = frozen.ordered.addcmul(scale[..., None], change.quantiles)
    return Forecast(frozen.base.mean.addcmul(scale, change.mean), _sorted(quantiles))


def bound(bounds: Bounds, frozen: FrozenForecast, forecast: Forecast) -> Forecast:
    """Under ``"auto"``, a row that was never negative stays above ``min(0, base)``."""
    assert forecast.quantiles is not None
    if bounds is None or bounds == (None, None):
        return forecast
    if bounds != "auto":
        return forecast.map(lambda values: values.clamp(*bounds))
    rows = frozen.never_negative[:, None]
    mean = forecast.mean.maximum(frozen.base.mean.clamp(max=0)).where(rows, forecast.mean)
    quantiles = forecast.quantiles.maximum(frozen.ordered.clamp(max=0))
    return Forecast(mean, quantiles.where(rows[..., None], forecast.quantiles))


def move_samples(samples: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Map ``(rows, horizon, samples)`` through the change of the quantiles, keeping their ranks.

    Between two quantiles the map is linear; outside them, a sample moves with the nearest one.
    """
    inside = samples.clamp(before[..., :1], before[..., -1:])
    moved = interpolate(inside, before, after) + samples - inside
    return samples.where((before == after).all(-1, keepdim=True), moved)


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
