"""Calls a backbone on windows, in bounded batches, and puts its output in one form."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..adapters import Windows
from ..arrays import DECILES, batches, interpolate, runs
from ..backbones.gaps import fill_gaps, last_columns
from ..backbones.protocol import Backbone, Catalog, Contexts, Forecast
from ..data.grid import Grid
from ..data.panel import Panel

DEFAULT_CONTEXT = 512
SMALL_MODEL = 10**7
"""In parameters."""
POINTS_PER_BATCH = {"cpu": 2**15, "cuda": 2**20}
"""On a CPU, a transformer is fastest while its activations stay in the cache."""


def context_for(backbone: Backbone, asked: int | None, season: int) -> int:
    return asked or backbone.context_length or max(DEFAULT_CONTEXT, 2 * season)


class Runner:
    """A backbone at one horizon, context length and set of quantile levels."""

    def __init__(
        self, backbone: Backbone, horizon: int, context_length: int, levels: tuple[float, ...], channels: int
    ) -> None:
        self.backbone = backbone
        self.horizon = horizon
        self.levels = levels
        self.context_length = context_length
        self.channels = channels
        # Apple's GPUs have no float64, so only CUDA hosts the adapters.
        self.device = backbone.device if backbone.device.type == "cuda" else torch.device("cpu")
        backbone.require_horizon(horizon)
        native = backbone.levels
        beyond = [level for level in levels if native and not native[0] <= level <= native[-1]]
        if set(beyond) - set(DECILES):
            warnings.warn(
                f"The base gives levels {native[0]} to {native[-1]}; {beyond} are extrapolated.", stacklevel=2
            )

    def with_backbone(self, backbone: Backbone) -> "Runner":
        return Runner(backbone, self.horizon, self.context_length, self.levels, self.channels)

    @cached_property
    def differentiable(self) -> bool:
        return self.backbone.has_gradient(self.context_length, self.channels)

    @cached_property
    def fingerprint(self) -> list[Any]:
        return self.backbone.fingerprint(self.context_length, self.channels)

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

    def recorded(self, panel: Panel, grid: Grid, earliest: np.ndarray, last: np.ndarray) -> Panel | None:
        """If the base answers at some cutoffs only: the panel with a request at each in this range."""
        cutoffs = self.backbone.cutoffs(panel.keys, grid)
        if cutoffs is None:
            return None
        series, cutoff = cutoffs
        within = (earliest[series] <= cutoff) & (cutoff <= last[series])
        return panel.asking(series[within], cutoff[within])

    def rolling(self, panel: Panel, earliest: np.ndarray, last: np.ndarray, step: int) -> Panel:
        """The panel with a request every ``step`` steps in this range."""
        if self.backbone.channels and (earliest <= last).any():  # its series start together
            earliest = np.maximum(earliest, earliest[earliest <= last].max())
        return panel.rolling(earliest, last, step)

    def contexts(self, windows: Windows) -> Contexts:
        """What the base is shown for the frozen forecast."""
        length = self.context_length if self.backbone.fixed_context else windows.readable(self.context_length)
        return self._contexts(windows, length)

    def forecast(self, contexts: Contexts) -> Forecast:
        """Forecasts with quantiles at ``levels``, unless the base gives a point only."""
        batches = [self._without_padding(batch) for batch in self._split(contexts)]
        parts = []
        for batch, found in zip(batches, self.backbone.forecast_batches(batches), strict=True):
            parts.append(self._at_levels(found.map(lambda column: column.to(contexts.values))))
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
        if self.backbone.stand_in or windows.readable(self.context_length) > shown.values.shape[1]:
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
        return self.backbone.forecast(replace(contexts, values=values, altered=True)).mean.to(values)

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
            cast(Catalog, store),
            windows.slot,
            oldest,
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
