"""Calls a backbone on windows, in bounded batches, and puts its output in one form."""

from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..adapters import Windows
from ..arrays import DECILES, batches, converted, interpolate, runs
from ..backbones.gaps import fill_gaps, last_columns
from ..backbones.isolation import backward_through_rnns
from ..backbones.protocol import Backbone, Contexts, Forecast
from ..notices import warn
from .catalog import BaseCatalog
from .store import SeriesStore

DEFAULT_CONTEXT = 512
SMALL_MODEL = 10**7
"""In parameters."""
POINTS_PER_BATCH = {"cpu": 2**15, "cuda": 2**20}
"""On a CPU, a transformer is fastest while its activations stay in the cache."""


def context_for(backbone: Backbone, asked: int | None, season: int, alone: bool = True) -> int:
    """One length is asked of all bases, so among several, one that needs its own keeps it."""
    if not alone and backbone.fixed_context and backbone.context_length:
        return backbone.context_length
    return asked or backbone.context_length or max(DEFAULT_CONTEXT, 2 * season)


class Runner:
    """A backbone at one horizon, context length and set of quantile levels.

    It is ``alone`` or one of several.
    """

    def __init__(
        self,
        backbone: Backbone,
        horizon: int,
        context_length: int,
        levels: tuple[float, ...],
        channels: int,
        alone: bool = True,
        autocast: bool = False,
    ) -> None:
        self.alone = alone
        self.autocast = autocast
        self.backbone = backbone
        self.horizon = horizon
        self.levels = levels
        self.context_length = context_length
        self.channels = channels
        # Apple's GPUs have no float64, so only CUDA hosts the adapters.
        self.device = backbone.device if backbone.device.type == "cuda" else torch.device("cpu")
        native = backbone.levels
        beyond = [level for level in levels if native and not native[0] <= level <= native[-1]]
        if set(beyond) - set(DECILES):
            warn(f"The base gives levels {native[0]} to {native[-1]}; {beyond} are extrapolated.")

    def with_backbone(self, backbone: Backbone) -> "Runner":
        return Runner(
            backbone, self.horizon, self.context_length, self.levels, self.channels, self.alone, self.autocast
        )

    @cached_property
    def differentiable(self) -> bool:
        with self._tolerated():
            return self.backbone.has_gradient(self.context_length, self.channels)
        return False

    @cached_property
    def fingerprint(self) -> list[Any] | None:
        """``None`` for one of several that is failing, which must not keep the others from being saved."""
        with self._tolerated():
            return self.backbone.fingerprint(self.context_length, self.channels)
        return None

    @property
    def joint(self) -> bool:
        return self.backbone.joint

    @property
    def longest_context(self) -> int:
        if not self.backbone.reads_context:
            return 0
        return self.context_length if self.backbone.fixed_context else self.backbone.context_length or 2**20

    def cost(self, length: int, covariates: int) -> int:
        """About what a context costs with so many dynamic covariates, where a small model's step costs 1."""
        backbone = self.backbone
        read = covariates if backbone.covariates is None else len(backbone.covariates.dynamic)
        points = (self.context_length if backbone.fixed_context else length) * (1 + read)
        return points * backbone.passes(self.horizon) * max(1, self._parameters // SMALL_MODEL)

    @cached_property
    def _parameters(self) -> int:
        module = self.backbone.module
        return 0 if module is None else sum(weight.numel() for weight in module.parameters())

    def rows_per_batch(self, length: int) -> int:
        points = self.backbone.batch_factor * POINTS_PER_BATCH[self.device.type]
        return max(1, points // (length + self.horizon))

    def contexts(self, windows: Windows) -> Contexts:
        """What the base is shown for the frozen forecast."""
        length = self.context_length if self.backbone.fixed_context else windows.readable(self.context_length)
        return self._contexts(windows, length)

    def forecast(self, contexts: Contexts) -> Forecast:
        """Forecasts with quantiles at ``levels``, unless the base gives a point only."""
        batches = [self._without_padding(batch) for batch in self._split(contexts)]
        parts = []
        for batch, found in zip(batches, self.backbone.forecast_batches(batches), strict=True):
            parts.append(self._at_levels(found.map(lambda column: converted(column, contexts.values))))
            self.answered(batch)
        return Forecast.join(parts)

    def answered(self, batch: Contexts) -> None:
        """Called after each batch of frozen forecasts."""

    def window_numbers(self, windows: Windows) -> Tensor:
        """``(rows,)``: one number for the adjacent rows that the base forecasts together."""
        together = windows.store.attribute("multivariate", windows.slot) | self.joint
        return runs(windows.group, torch.where(together, -1, windows.slot))

    def shown(self, windows: Windows, length: int) -> Tensor:
        return self._kept_contexts(windows, length).values

    def respond(self, windows: Windows, context: Tensor) -> Tensor:
        """See ``Windows.base``."""
        length = context.shape[1]
        shown = self._kept_contexts(windows, self.context_length if self.backbone.fixed_context else length)
        scale = windows.scale[:, None]
        change = (context - windows.to_scale(shown.values[:, -length:])).nan_to_num() * scale
        if change.requires_grad:
            change.register_hook(lambda gradient: gradient.nan_to_num(0.0, 0.0, 0.0))
        change = torch.nn.functional.pad(change, (shown.values.shape[1] - length, 0))
        mean = self.mean(replace(shown, values=shown.values + change))
        inverse_scale = torch.where(scale > 0, 1 / scale, 0.0)
        is_shortened = windows.readable(self.context_length) > shown.values.shape[1]
        if self.backbone.stand_in or is_shortened or not self.alone:  # then it is not what gave ``frozen``
            moved = (mean - self.mean(shown)) * inverse_scale
        else:
            moved = (mean - windows.loc[:, None]) * inverse_scale - windows.frozen
        return windows.frozen + torch.where(windows.usable[:, None] & moved.isfinite(), moved, 0.0).float()

    def forecast_from(self, windows: Windows, context: Tensor) -> Tensor:
        """See ``Windows.forecast_from``."""
        length = self.context_length if self.backbone.fixed_context else context.shape[1]
        shown = self._kept_contexts(windows, length)
        raw = last_columns(context, length) * windows.scale[:, None] + windows.loc[:, None]
        altered = replace(shown, values=raw.where(windows.usable[:, None], shown.values))
        return windows.to_scale(self.mean(altered))

    def mean(self, contexts: Contexts) -> Tensor:
        """The point forecast, with a graph. Past one batch, activations are recomputed, not kept."""
        parts = self._split(contexts)
        if len(parts) > 1 and contexts.values.requires_grad:
            return torch.cat(
                [checkpoint(self._mean, part.values, part, use_reentrant=False) for part in parts]
            )
        return torch.cat([self._mean(part.values, part) for part in parts])

    def _mean(self, values: Tensor, contexts: Contexts) -> Tensor:
        with self._tolerated(), backward_through_rnns(self.backbone.module if values.requires_grad else None):
            found = self.backbone.run(replace(contexts, values=values, altered=True))
            return converted(found.mean, values)
        return values[:, -1:].expand(-1, self.horizon) * torch.nan

    def _tolerated(self) -> AbstractContextManager[None, bool | None]:
        """Among several bases, an error of this one does not end the call."""
        return nullcontext() if self.alone else suppress(Exception)

    def _kept_contexts(self, windows: Windows, length: int) -> Contexts:
        return windows.once(length, lambda: self._contexts(windows, length))

    def _contexts(self, windows: Windows, length: int) -> Contexts:
        store = windows.store
        oldest = torch.maximum(windows.oldest, windows.cutoff - windows.visible + 1)
        values = windows.hide_late(store.values(windows.slot, windows.cutoff, length, oldest))
        if values[:, -1].isnan().any() and (empty := values.isnan().all(1)).any():
            # After an outage longer than the context, the base is shown the last value before it.
            last = (windows.cutoff - windows.delay)[empty]
            reach = max(1, int((last - oldest[empty]).max()) + 1)
            held = store.values(windows.slot[empty], last, reach, oldest[empty])
            values[empty, -1] = fill_gaps(held)[:, -1].where(~held.isnan().all(1), torch.nan)
        task = windows.task
        seed = (windows.identity + 1_000_003 * windows.cutoff + 2_147_483_629 * (task.seed % 2**31)) % 2**62
        return Contexts(
            values,
            self.window_numbers(windows),
            seed,
            windows.cutoff,
            windows.phase,
            task.horizon,
            task.season,
            task.levels,
            BaseCatalog(cast(SeriesStore, store), self.backbone),
            windows.slot,
            oldest,
            task.lead_time,
            self.autocast,
        )

    def _split(self, contexts: Contexts) -> list[Contexts]:
        wanted = self.backbone.channels
        if wanted and len(found := contexts.channels[contexts.channels != wanted]):
            raise ValueError(
                f"The base forecasts {wanted} series together, but got {int(found[0])} that end at the same "
                "time."
            )
        length = contexts.values.shape[1] * (1 + len(contexts.catalog.covariates.dynamic))
        parts = batches(contexts.window, self.rows_per_batch(length))
        return [contexts] if len(parts) == 1 else [contexts[rows] for rows in parts]

    def _without_padding(self, batch: Contexts) -> Contexts:
        if self.backbone.fixed_context:
            return batch
        return replace(batch, values=batch.values[:, -int(batch.lengths.max()) :])

    def _at_levels(self, forecast: Forecast) -> Forecast:
        native = self.backbone.levels
        quantiles = forecast.quantiles
        samples = forecast.samples
        if quantiles is None and samples is not None:
            quantiles = samples.quantile(samples.new_tensor(self.levels), dim=-1).movedim(0, -1)
        elif quantiles is not None and native not in ((), self.levels):
            quantiles = _interpolate_levels(quantiles, native, self.levels)
        return replace(forecast, quantiles=quantiles)


def _interpolate_levels(quantiles: Tensor, native: tuple[float, ...], wanted: tuple[float, ...]) -> Tensor:
    """Linear in the level between nine or more, as the libraries do it; else on the normal scale."""
    knots = quantiles.new_tensor(native)
    levels = quantiles.new_tensor(wanted)
    normal = interpolate(torch.special.ndtri(levels), torch.special.ndtri(knots), quantiles)
    if len(native) < 9:
        return normal
    return torch.where(
        (levels < knots[0]) | (levels > knots[-1]), normal, interpolate(levels, knots, quantiles)
    )
