"""Calls a backbone in bounded batches and puts its output in one form."""

import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..arrays import DECILES, batches, interpolate
from .protocol import Backbone, Contexts, Forecast

DEFAULT_CONTEXT = 512
POINTS_PER_BATCH = {"cpu": 2**15, "cuda": 2**20}
"""On a CPU, a transformer is fastest while its activations stay in the cache."""


def context_for(backbone: Backbone, asked: int | None, season: int) -> int:
    return asked or backbone.context_length or max(DEFAULT_CONTEXT, 2 * season)


class Runner:
    """A backbone at one horizon, context length and set of quantile levels."""

    def __init__(
        self, backbone: Backbone, horizon: int, context_length: int, levels: tuple[float, ...], channels: int
    ) -> None:
        self.backbone, self.horizon, self.levels = backbone, horizon, levels
        self.context_length, self.channels = context_length, channels
        # Apple's GPUs have no float64, so only CUDA hosts the adapters.
        self.device = backbone.device if backbone.device.type == "cuda" else torch.device("cpu")
        backbone.require_horizon(horizon)
        native = backbone.levels
        beyond = [level for level in levels if native and not native[0] <= level <= native[-1]]
        if set(beyond) - set(DECILES):
            warnings.warn(
                f"The base gives levels {native[0]} to {native[-1]}; {beyond} are extrapolated.", stacklevel=2
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runner":
        return self  # nothing here is learned, and the weights are large

    def with_backbone(self, backbone: Backbone) -> "Runner":
        return Runner(backbone, self.horizon, self.context_length, self.levels, self.channels)

    @cached_property
    def differentiable(self) -> bool:
        return self.backbone.has_gradient(self.context_length, self.channels)

    @cached_property
    def fingerprint(self) -> list[Any]:
        return self.backbone.fingerprint(self.context_length, self.channels)

    def rows_per_batch(self, length: int) -> int:
        return max(
            1, self.backbone.batch_factor * POINTS_PER_BATCH[self.device.type] // (length + self.horizon)
        )

    def forecast(self, contexts: Contexts) -> Forecast:
        """Forecasts with quantiles at ``levels``, unless the base gives a point only."""
        batches, parts = [self._without_padding(batch) for batch in self._split(contexts)], []
        for batch, found in zip(batches, self.backbone.forecast_batches(batches), strict=True):
            parts.append(self._at_levels(found.map(lambda column: column.to(contexts.values))))
            self.answered(batch)
        return Forecast.join(parts)

    def answered(self, batch: Contexts) -> None:
        """Called after each batch of frozen forecasts."""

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

    def _split(self, contexts: Contexts) -> list[Contexts]:
        if (wanted := self.backbone.channels) and (
            found := contexts.channels[contexts.channels != wanted]
        ).numel():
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
        native, quantiles, samples = self.backbone.levels, forecast.quantiles, forecast.samples
        if quantiles is None and samples is not None:
            quantiles = samples.quantile(samples.new_tensor(self.levels), dim=-1).movedim(0, -1)
        elif quantiles is not None and native not in ((), self.levels):
            quantiles = _interpolate_levels(quantiles, native, self.levels)
        return replace(forecast, quantiles=quantiles)


def _interpolate_levels(quantiles: Tensor, native: tuple[float, ...], wanted: tuple[float, ...]) -> Tensor:
    """Linear in the level between nine or more, as the libraries do it; else on the normal scale."""
    knots, levels = quantiles.new_tensor(native), quantiles.new_tensor(wanted)
    normal = interpolate(torch.special.ndtri(levels), torch.special.ndtri(knots), quantiles)
    if len(native) < 9:
        return normal
    return torch.where(
        (levels < knots[0]) | (levels > knots[-1]), normal, interpolate(levels, knots, quantiles)
    )
