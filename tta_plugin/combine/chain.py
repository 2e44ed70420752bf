"""Frozen forecasts into scaled units, and their corrections back into raw ones, within the data's limits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from ..adapters import Windows
from ..arrays import OUTER_DECILE
from ..backbones import Forecast
from ..config import Settings
from .lineup import Lineup


class Status(IntEnum):
    """Whether a forecast was adapted, or why not."""

    ADAPTED = 0
    ADAPTED_BUT_LAGGING = 1
    NO_GAIN_YET = 2
    SHORT_HISTORY = 3
    CONSTANT_HISTORY = 4
    BASE_FAILED = 5
    FROZEN = 6
    BREAK = 7
    LOSING = 8

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


class Limits(NamedTuple):
    """What each row's series has shown up to its cutoff, ``(rows,)`` in raw units."""

    floor: Tensor
    ceiling: Tensor
    whole: Tensor
    """Whether all its values were whole numbers."""
    movement: Tensor
    """The range of its latest values."""

    def under(self, settings: Settings) -> "Limits":
        """With the user's ``bounds`` and ``counts`` in place of what was seen."""
        limits = self
        if settings.bounds != "auto":
            low, high = settings.bounds or (None, None)
            floor = torch.full_like(self.floor, -torch.inf if low is None else low)
            ceiling = torch.full_like(self.ceiling, torch.inf if high is None else high)
            limits = limits._replace(floor=floor, ceiling=ceiling)
        if settings.counts != "auto":
            limits = limits._replace(whole=torch.full_like(self.whole, settings.counts))
        return limits

    def confine(self, values: Tensor) -> Tensor:
        """``(rows, horizon, n)``, rounded for counts and within the bounds."""
        if self.whole.any():
            values = values.round().where(self.whole[:, None, None], values)
        return values.clamp(self.floor[:, None, None], self.ceiling[:, None, None])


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
    limits: Limits
    lineup: Lineup | None = None
    """If there are several bases: all their forecasts. ``base`` is then each row's leading one."""

    def __getitem__(self, rows: slice) -> "FrozenForecast":
        if rows == slice(0, len(self.windows)):
            return self
        *columns, limits, lineup = vars(self).values()
        parts = [column[rows] for column in columns]
        limits = Limits(*(column[rows] for column in limits))
        return FrozenForecast(*parts, limits, lineup and lineup[rows])  # type: ignore[call-arg]


@dataclass(frozen=True)
class Correction:
    """What the guard gives and each later step changes. Until ``denormalise``, it is added to the base."""

    mean: Tensor
    """``(rows, horizon)``"""
    quantiles: Tensor
    """``(rows, horizon, levels)``, or with one column if all move together."""
    status: Tensor
    shares: Tensor | None = None
    """``(rows, experts)``: their weights in the mean, averaged over the leads."""
    notes: dict[str, Tensor] = field(default_factory=dict)
    """What the steps need of these windows to learn from their actuals."""
    borrowed: Tensor | float = 0.0
    """The part of ``quantiles`` that gives a point base an interval. It is never held back."""
    vouched: Tensor | float = 0.0
    """``(rows, horizon, 1)``: how far experts with a head start move the median."""
    parts: Tensor | None = None
    """``(rows, horizon, experts)``: what each added to the mean as it was weighed, in scaled units."""
    trail: dict[str, Tensor] = field(default_factory=dict)
    """The mean in raw units after each later step, by the step's name."""


def quantiles_of(base: Forecast) -> Tensor:
    return base.mean[..., None] if base.quantiles is None else base.quantiles


def normalise(windows: Windows, base: Forecast, status: Tensor, limits: Limits) -> FrozenForecast:
    levels = windows.task.levels
    failed = has_failed(base)
    frozen = windows.to_scale(base.mean)
    usable = windows.usable & ~failed & (status != Status.BREAK) & frozen.isfinite().all(1)
    ordered = _sorted(quantiles_of(base))
    offsets = (ordered - base.mean[..., None]).div_((windows.scale * usable)[:, None, None]).float()
    offsets = offsets.nan_to_num_(0.0, 0.0, 0.0).expand(-1, -1, len(levels))
    spread = windows.spread
    if base.quantiles is not None:
        spread = offsets[..., [levels.index(level) for level in (0.1, 0.5, 0.9)]].diff().div_(OUTER_DECILE)
    windows = replace(windows, frozen=frozen.where(usable[:, None], 0.0), spread=spread, usable=usable)
    status = status.masked_fill(failed, Status.BASE_FAILED)
    return FrozenForecast(windows, base, ordered, offsets, status, limits)


def as_given(windows: Windows, base: Forecast) -> FrozenForecast:
    """For a stream with no adapters, which reads only ``base`` and ``status``."""
    status = torch.where(has_failed(base), Status.BASE_FAILED, Status.FROZEN)
    return FrozenForecast(windows, base, base.mean, base.mean, status, Limits(status, status, status, status))


def denormalise(frozen: FrozenForecast, change: Correction) -> Correction:
    """``base + scale * change``, where the scale of an unusable row is 0."""
    scale = (frozen.windows.scale * frozen.windows.usable)[:, None]
    quantiles = frozen.ordered.addcmul(scale[..., None], change.quantiles)
    unchanged = (change.status == Status.ADAPTED) & ~change.mean.any(1)
    status = change.status.masked_fill(unchanged, Status.NO_GAIN_YET)
    mean = frozen.base.mean.addcmul(scale, change.mean)
    return replace(change, mean=mean, quantiles=_sorted(quantiles), status=status, trail={"guard": mean})


def bound(settings: Settings, frozen: FrozenForecast, forecast: Correction) -> Correction:
    """Round the quantiles of counts, and keep all within the bounds."""
    limits = frozen.limits.under(settings)
    mean = forecast.mean.clamp(limits.floor[:, None], limits.ceiling[:, None])
    trail = forecast.trail | {"bounds": mean}
    return replace(forecast, mean=mean, quantiles=limits.confine(forecast.quantiles), trail=trail)


def effects(frozen: FrozenForecast, final: Correction, experts: Sequence[str]) -> dict[str, Tensor]:
    """``(rows, horizon)`` for each expert and later step. They lead from the base's mean to the final."""
    found = {}
    mean = frozen.base.mean
    if final.parts is not None:
        parts = final.parts * (frozen.windows.scale * frozen.windows.usable)[:, None, None]
        mean = mean + parts.sum(2)
        if (lineup := frozen.lineup) is not None:  # the leader's part includes the move to its forecast
            rows = torch.arange(len(parts), device=parts.device)
            parts[rows, :, lineup.leader - lineup.means.shape[1]] += (
                frozen.base.mean - lineup.reference().mean
            )
        found = dict(zip(experts, parts.unbind(2), strict=True))
    for step, after in final.trail.items():
        found[step] = after - mean
        mean = after
    return found


def has_failed(base: Forecast) -> Tensor:
    """``(rows,)``: whether any value of a forecast is not finite."""
    # Zero times a value is NaN unless it is finite, and summing that is far quicker than testing each.
    parts = (base.mean,) if base.quantiles is None else (base.mean, base.quantiles.flatten(1))
    return torch.stack([(part * 0).sum(1) for part in parts]).isnan().any(0)


def _sorted(quantiles: Tensor) -> Tensor:
    """Crossings are rare, and looking for them costs far less than a sort."""
    crossed = quantiles[..., 1:] < quantiles[..., :-1]
    if not crossed.any():
        return quantiles
    crossed = crossed.any(-1)
    return quantiles.index_put((crossed,), quantiles[crossed].sort().values)
