"""What an adapter sees: scaled arrays, with nothing in them from after a row's cutoff."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Protocol, Self, cast

import numpy as np
import torch
from torch import Tensor

from ..arrays import NEVER, any_in_row, runs, take_rows

ERROR_LIMIT = 10.0
"""In scaled units: the largest error that is learned from, and the largest correction."""
LABEL_BYTES = 64


class Base(Protocol):
    """The frozen forecaster, behind the methods of ``Task`` and ``Windows`` that describe it."""

    @property
    def differentiable(self) -> bool: ...

    @property
    def joint(self) -> bool: ...

    @property
    def longest_context(self) -> int: ...

    def rows_per_batch(self, length: int) -> int: ...

    def cost(self, length: int, covariates: int) -> int: ...

    def shown(self, windows: "Windows", length: int) -> Tensor: ...

    def respond(self, windows: "Windows", context: Tensor) -> Tensor: ...

    def forecast_from(self, windows: "Windows", context: Tensor) -> Tensor: ...


class Store(Protocol):
    """The series' past in raw units, behind the methods of ``Windows``."""

    def attribute(self, name: str, slot: Tensor) -> Tensor: ...

    def keys(self, slot: Tensor) -> Sequence[Any]: ...

    def names(self, slot: Tensor) -> list[str]: ...

    def values(self, slot: Tensor, cutoff: Tensor, length: int, oldest: Tensor) -> Tensor: ...

    def true_values(self, slot: Tensor, cutoff: Tensor, length: int, oldest: Tensor) -> Tensor: ...

    def days(self, slot: Tensor, step: Tensor) -> Tensor: ...

    def holidays_in(self, slot: Tensor, step: Tensor, days_later: int) -> Tensor: ...

    def covariates_of(self, windows: "Windows", length: int) -> dict[str, Tensor]: ...


@dataclass(frozen=True)
class Task:
    """What stays the same for the whole stream."""

    horizon: int
    """The steps from the cutoff to the last one forecast, ``lead_time`` included."""
    context_length: int
    levels: tuple[float, ...]
    season: int
    """Steps in the frequency's main cycle, such as 24 for hourly data."""
    cycle: int
    """Seasons in the next longer cycle, such as 7 for hourly data."""
    seed: int
    base: Base
    dynamic_covariates: tuple[str, ...] = ()
    static_covariates: tuple[str, ...] = ()
    label_covariates: tuple[str, ...] = ()
    """The names in ``Windows.covariates``: past and future ones, static ones, and those that are text."""
    week: int = 0
    """Steps in a week; 0 if a step is longer, or if times are integers."""
    warms_up: bool = False
    """Whether the adapter has ``warmup_points``, and the stream began with ``warmup`` other than 0."""
    lead_time: int = 0
    """So many first leads are not issued. Their actuals are never ``revealed``."""

    @property
    def prediction_length(self) -> int:
        return self.horizon - self.lead_time

    @property
    def differentiable(self) -> bool:
        """Whether gradients flow through ``Windows.base``."""
        return self.base.differentiable

    @property
    def longest_context(self) -> int:
        """The most steps that ``Windows.forecast_from`` can show the base."""
        return self.base.longest_context

    def cost(self, length: int) -> int:
        """What the base spends on a context of this length, where a step costs a small model 1."""
        return self.base.cost(length, len(self.dynamic_covariates))

    def rows_per_batch(self, length: int) -> int:
        """How many contexts of this length the base takes at once."""
        return self.base.rows_per_batch(length)


@dataclass(frozen=True)
class Windows:
    """One row per series and cutoff, in time order. Values are float32, on each series' own scale."""

    task: Task
    store: Store
    slot: Tensor
    """``(rows,)``: the series' row in per-series state."""
    cutoff: Tensor
    """``(rows,)``: the last known step, counted on the absolute time grid."""
    oldest: Tensor
    """``(rows,)``: the first step that may be read."""
    visible: Tensor
    """``(rows,)``: how many steps the base may be shown."""
    delay: Tensor
    """``(rows,)``: if actuals run late, how many were still to come at the forecast. They stay NaN."""
    regime_start: Tensor
    """``(rows,)``: the first step after the series' latest break, or ``NEVER``. Its ``past`` begins there."""
    season: Tensor
    """``(rows,)``: the series' period: the task's, unless its data clearly show another."""
    loc: Tensor
    scale: Tensor
    """``(rows,)``: a scaled value is ``(raw - loc) / scale``."""
    usable: Tensor
    """``(rows,)``: false if the series has no scale or the base failed. Such rows are never corrected."""
    frozen: Tensor
    """``(rows, horizon)``: the base's point forecast."""
    spread: Tensor
    """``(rows, horizon, 2)``: the base's deviation below and above its median; 0 for a point base."""

    def __len__(self) -> int:
        return len(self.slot)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        part = type(self)(**take_rows(self.columns(), rows))
        if isinstance(rows, slice):
            vars(part)["_whole"] = self, rows
        return part

    def columns(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def channel(self) -> Tensor:
        """``(rows,)``: the series' place in its group, from 0."""
        return self.store.attribute("channel", self.slot)

    @cached_property
    def identity(self) -> Tensor:
        """``(rows,)``: a checksum of the series' id, which unlike its slot is never used again."""
        return self.store.attribute("hash", self.slot)

    @cached_property
    def phase(self) -> Tensor:
        """``(rows,)``: where the series' times fall within a step."""
        return self.store.attribute("phase", self.slot)

    @cached_property
    def group(self) -> Tensor:
        """``(rows,)``: one number, from 0, for the adjacent rows that share a group and a cutoff."""
        return runs(self.store.attribute("group", self.slot), self.cutoff)

    @property
    def length(self) -> Tensor:
        """``(rows,)``: how many steps of history are held up to the cutoff, since the latest break."""
        return (self.cutoff - self.oldest.maximum(self.regime_start) + 1).clamp_(min=0)

    @property
    def context_length(self) -> Tensor:
        """``(rows,)``: how many steps the base could be shown."""
        return self.visible.minimum(self.cutoff - self.oldest + 1)

    @property
    def zero(self) -> Tensor:
        """``(rows,)``: where a raw value of zero lies."""
        return self.to_scale(torch.zeros_like(self.loc))

    def labels(self) -> Tensor:
        """``(rows, LABEL_BYTES)``: each series' id as UTF-8 text, padded with zeros."""
        slots, index = self.slot.unique(return_inverse=True)
        text = np.array([name.encode() for name in self.store.names(slots)], f"S{LABEL_BYTES}")
        return torch.as_tensor(text.view(np.uint8).reshape(-1, LABEL_BYTES), device=slots.device)[index]

    def available(self, length: int) -> int:
        """``length``, or the longest history among the rows if that is shorter."""
        return min(length, max(1, int(self.length.max())))

    def readable(self, length: int) -> int:
        """``length``, or the longest context among the rows if that is shorter."""
        return min(length, int(self.context_length.max()))

    def earlier(self, steps: Tensor | int) -> Self:
        """The same series at earlier cutoffs, for their ``past`` alone."""
        back = torch.as_tensor(steps).clamp(min=0)
        return replace(self, cutoff=self.cutoff - back, delay=(self.delay - back).clamp_(min=0))

    def past(self, length: int) -> Tensor:
        """``(rows, length)``: the values up to each cutoff; NaN where missing, false or before a break."""
        return self.hide_late(self._past(length))

    def covariates(self, length: int) -> dict[str, Tensor]:
        """Each covariate in raw units, NaN where unknown. Labels come as numbers.

        A past one is ``(rows, length)``, a future one ``(rows, length + horizon)``, a static one ``(rows,)``.
        """
        return self.store.covariates_of(self, length)

    def calendar(self, offsets: Tensor) -> Tensor:
        """``(rows, offsets)``: the local time so many steps after each cutoff, in days from 1970.

        It is NaN for integer times.
        """
        return self.store.days(self.slot, self.cutoff[:, None] + offsets)

    def holidays(self, offsets: Tensor, days_later: int = 0) -> Tensor:
        """``(rows, offsets)``: how many holidays those steps touch, if moved ``days_later``."""
        return self.store.holidays_in(self.slot, self.cutoff[:, None] + offsets, days_later)

    def context(self, length: int) -> Tensor:
        """``(rows, length)``: what the base is shown."""
        return self.to_scale(self.task.base.shown(self, length))

    def base(self, context: Tensor) -> Tensor:
        """The base's point forecast ``(rows, horizon)`` from an altered ``self.context(length)``.

        Gaps stay gaps. For a base that reads further back than ``length`` but need not, or that samples
        or rounds, the effect of the change is measured apart and added to the frozen forecast.
        """
        return self.task.base.respond(self, context)

    def forecast_from(self, context: Tensor) -> Tensor:
        """The base's point forecast from any ``(rows, time)``, of at most ``task.longest_context`` steps."""
        return self.task.base.forecast_from(self, context)

    def to_scale(self, raw: Tensor) -> Tensor:
        """``(rows, ...)`` from raw to scaled units; NaN for a series with no scale."""
        shape = (-1,) + (1,) * (raw.ndim - 1)
        inverse = self.scale.reciprocal().nan_to_num_(torch.nan, torch.nan)
        return (raw - self.loc.view(shape)).mul_(inverse.view(shape)).float()

    def hide_late(self, values: Tensor) -> Tensor:
        """Blank, in ``(rows, time)`` up to the cutoffs, what arrived only after the forecast."""
        if not self.delay.any():
            return values
        lag = torch.arange(values.shape[1] - 1, -1, -1, device=values.device)
        return values.masked_fill_(lag < self.delay[:, None], torch.nan)

    def precomputed(self, compute: Callable[["Windows"], Sequence[Tensor]]) -> list[Tensor]:
        """``compute(self)``, for arrays with one row per window that depend on nothing learned.

        They are computed once for several adapters, and for several calls of ``propose``.
        """
        whole, rows = vars(self).get("_whole", (self, slice(None)))
        return [column[rows] for column in whole.once(compute, lambda: compute(whole))]

    def once[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """``compute()``, kept under this key for as long as these windows are."""
        kept = vars(self).setdefault("_kept", {})
        if key not in kept:
            kept[key] = compute()
        return cast(T, kept[key])

    def _past(self, length: int) -> Tensor:
        slots, index = self.slot.unique(return_inverse=True)
        if 2 * len(slots) > len(self):
            return self._read(self.cutoff, length)
        last = self.cutoff.new_full(slots.shape, NEVER).scatter_reduce_(0, index, self.cutoff, "amax")
        back = last[index] - self.cutoff
        reach = length + int(back.max())
        if 2 * reach * len(slots) > length * len(self):
            return self._read(self.cutoff, length)

        # The windows of a series overlap: read and scale its stretch once, and copy them out of that.
        rows = torch.arange(len(self), device=index.device)
        first = self[torch.empty_like(slots).scatter_reduce_(0, index, rows, "amin", include_self=False)]
        values = first._read(last, reach).unfold(1, length, 1)[index, reach - length - back]
        unlike = (self.scale != first.scale[index]) | (self.loc != first.loc[index])
        cut_short = self.length.minimum(self.cutoff - first.oldest[index] + 1) < length
        unlike |= cut_short & (self.oldest != first.oldest[index])
        if unlike.any():
            values[unlike] = self[unlike]._read(self.cutoff[unlike], length)
        return values

    def _read(self, last: Tensor, length: int) -> Tensor:
        return self.to_scale(self.store.true_values(self.slot, last, length, self.oldest))


@dataclass(frozen=True)
class Feedback(Windows):
    """Earlier windows about which something new is known.

    If an actual arrives after its window has matured, the window comes again in a call of its own, as
    ``matured`` and with only the late leads ``revealed``. So each actual is in one matured row and in one
    due row.
    """

    residual: Tensor
    """``(rows, horizon)``: actual minus frozen, within ``ERROR_LIMIT``; 0 if not revealed."""
    revealed: Tensor
    """``(rows, horizon)``: where the actual has arrived and is not missing."""
    fresh: Tensor
    """``(rows, horizon)``: the part of ``revealed`` that this learner has not been given before."""
    matured: Tensor
    """``(rows,)``: true in the call in which the row's last lead has passed."""
    gap: Tensor
    """``(rows,)``: the steps since the series' previous window."""
    batch: Tensor
    """``(rows,)``: the step at which the row's batch closed."""
    latest: Tensor
    """``(rows,)``: whether the row is in the batch that is closing now."""
    due: Tensor
    """``(rows,)``: true in the call in which the row's whole batch has matured."""

    through_base: Tensor | None = None
    """``(rows,)``: if given, a training step calls the base for these rows only."""
    foreseen: Tensor | None = None
    """``(rows, dynamic covariates, horizon)``: their values ahead at the forecast, if those were kept."""

    def covariates(self, length: int) -> dict[str, Tensor]:
        """As for any window. If the adapter ``reads_covariates``, the horizon is as it was foreseen."""
        found = super().covariates(length)
        for place, name in enumerate(self.task.dynamic_covariates):
            if self.foreseen is not None and found[name].shape[1] > length:
                found[name][:, length:] = self.foreseen[:, place]
        return found

    @cached_property
    def informative(self) -> Tensor:
        """``(rows,)``: whether anything is revealed."""
        return any_in_row(self.revealed)

    @property
    def worth(self) -> Tensor:
        """``(rows,)``: 1 for a window whose targets are its own, and less if they overlap the last one's."""
        return (self.gap / self.task.horizon).clamp(max=1)

    def errors(self, forecast: Tensor) -> Tensor:
        """``(rows, horizon)``: a forecast minus the actuals; 0 where they are not revealed."""
        return (forecast - self.frozen - self.residual) * self.revealed
