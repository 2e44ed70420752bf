"""What an adapter sees: scaled arrays, with nothing in them from after a row's cutoff."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from ..arrays import NEVER, runs, take_rows
from ..backbones.gaps import fill_gaps, last_columns
from ..backbones.protocol import Catalog, Contexts
from ..backbones.runner import Runner
from ..state import SharesConstants

ERROR_LIMIT = 10.0
"""In scaled units: the largest error that is learned from, and the largest correction."""
LABEL_BYTES = 64
T = TypeVar("T")


@dataclass(frozen=True)
class Task(SharesConstants):
    """What stays the same for the whole stream."""

    horizon: int
    context_length: int
    levels: tuple[float, ...]
    season: int
    """Steps in the frequency's main cycle, such as 24 for hourly data."""
    cycle: int
    """Seasons in the next longer cycle, such as 7 for hourly data."""
    seed: int
    _base: Runner

    @property
    def differentiable(self) -> bool:
        """Whether gradients flow through ``Windows.base``."""
        return self._base.differentiable

    @property
    def longest_context(self) -> int:
        """The most steps that ``Windows.forecast_from`` can show the base."""
        base = self._base.backbone
        if not base.reads_context:
            return 0
        return self.context_length if base.fixed_context else base.context_length or 2**20

    def rows_per_batch(self, length: int) -> int:
        """How many contexts of this length the base takes at once."""
        return self._base.rows_per_batch(length)


@dataclass(frozen=True)
class Windows:
    """One row per series and cutoff, in time order. Values are float32, on each series' own scale.

    The names with an underscore are the loop's, not an adapter's.
    """

    task: Task
    slot: Tensor
    """``(rows,)``: the series' row in per-series state."""
    cutoff: Tensor
    """``(rows,)``: the last known step, counted on the absolute time grid."""
    channel: Tensor
    """``(rows,)``: the series' place in its group, from 0."""
    identity: Tensor
    """``(rows,)``: a checksum of the series' id, which unlike its slot is never used again."""
    season: Tensor
    """``(rows,)``: the series' period: the task's, unless its data clearly show another."""
    frozen: Tensor
    """``(rows, horizon)``: the base's point forecast."""
    spread: Tensor
    """``(rows, horizon, 2)``: the base's deviation below and above its median; 0 for a point base."""
    usable: Tensor
    """``(rows,)``: false if the series has no scale or the base failed. Such rows are never corrected."""
    _catalog: Catalog
    _group: Tensor
    _multivariate: Tensor
    _phase: Tensor
    _seed: Tensor
    _loc: Tensor
    _scale: Tensor
    _oldest: Tensor
    _visible: Tensor

    def __len__(self) -> int:
        return len(self.slot)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        part = type(self)(**self.columns(rows))
        if isinstance(rows, slice):
            vars(part)["_whole"] = self, rows
        return part

    def columns(self, rows: slice | Tensor | None = None) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.__dataclass_fields__}
        return values if rows is None else take_rows(values, rows)

    def precomputed(self, compute: Callable[["Windows"], Sequence[Tensor]]) -> list[Tensor]:
        """``compute(self)``, for arrays with one row per window that depend on nothing learned.

        They are computed once for several adapters, and for several calls of ``propose``.
        """
        whole, rows = vars(self).get("_whole", (self, slice(None)))
        return [column[rows] for column in whole.once(compute, lambda: compute(whole))]

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """``compute()``, kept under this key for as long as these windows are."""
        kept = vars(self).setdefault("_kept", {})
        if key not in kept:
            kept[key] = compute()
        return cast(T, kept[key])

    @property
    def length(self) -> Tensor:
        """``(rows,)``: how many steps of history are held up to the cutoff."""
        return self.cutoff - self._oldest + 1

    @property
    def zero(self) -> Tensor:
        """``(rows,)``: where a raw value of zero lies."""
        return self.to_scale(torch.zeros_like(self._loc))

    def labels(self) -> Tensor:
        """``(rows, LABEL_BYTES)``: each series' id as UTF-8 text, padded with zeros."""
        slots, index = self.slot.unique(return_inverse=True)
        text = np.array([str(key.name).encode() for key in self._catalog.keys(slots)], f"S{LABEL_BYTES}")
        return torch.as_tensor(text.view(np.uint8).reshape(-1, LABEL_BYTES), device=slots.device)[index]

    def available(self, length: int) -> int:
        """``length``, or the longest history among the rows if that is shorter."""
        return min(length, int(self.length.max()))

    def earlier(self, steps: Tensor | int) -> Self:
        """The same series at earlier cutoffs, for their ``past`` alone."""
        return replace(self, cutoff=self.cutoff - torch.as_tensor(steps).clamp(min=0))

    @cached_property
    def group(self) -> Tensor:
        """``(rows,)``: one number, from 0, for the adjacent rows that share a group and a cutoff."""
        return runs(self._group, self.cutoff)

    def past(self, length: int) -> Tensor:
        """``(rows, length)``: the values up to each cutoff, NaN where missing."""
        slots, index = self.slot.unique(return_inverse=True)
        if 2 * len(slots) > len(self):
            return self._read(self.cutoff, length)
        last = self.cutoff.new_full(slots.shape, NEVER).scatter_reduce_(0, index, self.cutoff, "amax")
        back = last[index] - self.cutoff
        reach = length + int(back.max())
        if 2 * reach * len(slots) > length * len(self):
            return self._read(self.cutoff, length)

        # The windows of a series overlap: read and scale its stretch once, and copy them out of that.
        row = torch.empty_like(slots).scatter_reduce_(
            0, index, torch.arange(len(self), device=index.device), "amin", include_self=False
        )
        first = self[row]
        values = first._read(last, reach).unfold(1, length, 1)[index, reach - length - back]
        unlike = (self._scale != first._scale[index]) | (self._loc != first._loc[index])
        unlike |= (self._oldest != first._oldest[index]) & (
            self.length.minimum(self.cutoff - first._oldest[index] + 1) < length
        )
        if unlike.any():
            values[unlike] = self[unlike]._read(self.cutoff[unlike], length)
        return values

    def _read(self, last: Tensor, length: int) -> Tensor:
        return self.to_scale(self._catalog.values(self.slot, last, length, self._oldest))

    def context(self, length: int) -> Tensor:
        """Like ``past``, but only what the base is shown."""
        return self.to_scale(self.raw_contexts(length).values)

    def base(self, context: Tensor) -> Tensor:
        """The base's point forecast ``(rows, horizon)`` from an altered ``self.context(length)``.

        Gaps stay gaps. For a base that reads further back than ``length`` but need not, or that samples
        or rounds, the effect of the change is measured apart and added to the frozen forecast.
        """
        runner, length = self.task._base, context.shape[1]
        shown = self.raw_contexts(runner.context_length if runner.backbone.fixed_context else length)
        change = (context - self.to_scale(shown.values[:, -length:])).nan_to_num() * self._scale[:, None]
        if change.requires_grad:
            change.register_hook(lambda gradient: gradient.nan_to_num(0.0, 0.0, 0.0))
        change = torch.nn.functional.pad(change, (shown.values.shape[1] - length, 0))
        mean = runner.mean(replace(shown, values=shown.values + change))
        inverse_scale = torch.where(self._scale > 0, 1 / self._scale, 0.0)[:, None]
        if runner.backbone.stand_in or self.readable(runner.context_length) > shown.values.shape[1]:
            moved = (mean - runner.mean(shown)) * inverse_scale
        else:
            moved = (mean - self._loc[:, None]) * inverse_scale - self.frozen
        return self.frozen + torch.where(self.usable[:, None] & moved.isfinite(), moved, 0.0).float()

    def forecast_from(self, context: Tensor) -> Tensor:
        """The base's point forecast from any ``(rows, time)``, of at most ``task.longest_context`` steps."""
        runner = self.task._base
        shown = self.raw_contexts(
            runner.context_length if runner.backbone.fixed_context else context.shape[1]
        )
        raw = last_columns(context, shown.values.shape[1]) * self._scale[:, None] + self._loc[:, None]
        return self.to_scale(
            runner.mean(replace(shown, values=raw.where(self.usable[:, None], shown.values)))
        )

    def readable(self, length: int) -> int:
        """``length``, or the longest context among the rows if that is shorter."""
        return min(length, int(self.length.minimum(self._visible).max()))

    def shown(self) -> Contexts:
        """The contexts of the frozen forecast."""
        length = self.task.context_length
        return self._raw_contexts(length if self.task._base.backbone.fixed_context else self.readable(length))

    def base_windows(self) -> Tensor:
        """``(rows,)``: one number for the adjacent rows that the base forecasts together."""
        together = self._multivariate | self.task._base.backbone.joint
        return runs(self.group, torch.where(together, -1, self.slot))

    def raw_contexts(self, length: int) -> Contexts:
        return self.once(length, lambda: self._raw_contexts(length))

    def _raw_contexts(self, length: int) -> Contexts:
        oldest = torch.maximum(self._oldest, self.cutoff - self._visible + 1)
        values = self._catalog.values(self.slot, self.cutoff, length, oldest)
        if values[:, -1].isnan().any() and (empty := values.isnan().all(1)).any():
            # After an outage longer than the context, the base is shown the last value before it.
            slot, cutoff, first = self.slot[empty], self.cutoff[empty], oldest[empty]
            held = self._catalog.values(slot, cutoff, max(1, int((cutoff - first).max()) + 1), first)
            values[empty, -1] = fill_gaps(held)[:, -1].where(~held.isnan().all(1), torch.nan)
        task = self.task
        return Contexts(
            values,
            self.base_windows(),
            self._seed,
            self.cutoff,
            self._phase,
            task.horizon,
            task.season,
            task.levels,
            self._catalog,
            self.slot,
            oldest,
        )

    def to_scale(self, raw: Tensor) -> Tensor:
        """``(rows, ...)`` from raw to scaled units; NaN for a series with no scale."""
        shape = (-1,) + (1,) * (raw.ndim - 1)
        inverse = self._scale.reciprocal().nan_to_num_(torch.nan, torch.nan)
        return (raw - self._loc.view(shape)).mul_(inverse.view(shape)).float()


@dataclass(frozen=True)
class Feedback(Windows):
    """Earlier windows about which something new is known."""

    residual: Tensor
    """``(rows, horizon)``: actual minus frozen, within ``ERROR_LIMIT``; 0 if not revealed."""
    revealed: Tensor
    """``(rows, horizon)``: where the actual has arrived and is not missing."""
    fresh: Tensor
    """``(rows, horizon)``: the part of ``revealed`` that this learner has not been given before."""
    matured: Tensor
    """``(rows,)``: true in the one call in which the row's last lead has passed."""
    gap: Tensor
    """``(rows,)``: the steps since the series' previous window."""
    batch: Tensor
    """``(rows,)``: the step at which the row's batch closed."""
    latest: Tensor
    """``(rows,)``: whether the row is in the batch that is closing now."""
    due: Tensor
    """``(rows,)``: true in the one call in which the row's whole batch has matured."""

    through_base: Tensor | None = None
    """``(rows,)``: if given, a training step calls the base for these rows only."""

    @cached_property
    def informative(self) -> Tensor:
        """``(rows,)``: whether anything is revealed."""
        return self.revealed.view(torch.uint8).amax(1).bool()  # far quicker than any(1)

    def errors(self, forecast: Tensor) -> Tensor:
        """``(rows, horizon)``: a forecast minus the actuals; 0 where they are not revealed."""
        return (forecast - self.frozen - self.residual) * self.revealed
