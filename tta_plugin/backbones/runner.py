"""Calls a backbone in bounded batches and puts its output in one form."""

import warnings
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..arrays import batches, interpolate
from .protocol import Backbone, Contexts, Forecast

DEFAULT_CONTEXT = 512
POINTS_PER_BATCH = {"cpu": 2**16, "cuda": 2**20}


class Runner:
    """A backbone at one horizon, context length and set of quantile levels."""

    def __init__(
        self,
        backbone: Backbone,
        horizon: int,
        context_length: int | None,
        season: int,
        levels: tuple[float, ...],
        channels: int,
    ) -> None:
        self.backbone, self.horizon, self.season, self.levels = backbone, horizon, season, levels
        self.context_length = context_length or backbone.context_length or max(DEFAULT_CONTEXT, 2 * season)
        # Apple's GPUs have no float64, so only CUDA hosts the adapters.
        self.device = backbone.device if backbone.device.type == "cuda" else torch.device("cpu")
        self.channels = channels
        self._differentiable: bool | None = None
        native = backbone.levels
        if native and (beyond := [level for level in levels if not native[0] <= level <= native[-1]]):
            warnings.warn(
                f"The base gives levels {native[0]} to {native[-1]}; {beyond} are extrapolated.", stacklevel=2
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Runner":
        return self  # nothing here is learned, and the weights are large

    @property
    def differentiable(self) -> bool:
        """Whether a gradient reaches the base's input, found by trying once."""
        if self._differentiable is None:
            self._differentiable = self._gradient_reaches_input()
        return self._differentiable

    def rows_per_batch(self, length: int) -> int:
        return max(1, POINTS_PER_BATCH[self.device.type] // (length + self.horizon))

    def forecast(self, contexts: Contexts) -> Forecast:
        """Forecasts with quantiles at ``levels``, unless the base gives a point only."""
        parts = [self.backbone.forecast(part) for part in self._split(contexts)]
        mean = torch.cat([part.mean for part in parts])
        levels = mean.new_tensor(self.levels)
        if samples := [part.samples for part in parts if part.samples is not None]:
            quantiles = [paths.quantile(levels, dim=-1).movedim(0, -1) for paths in samples]
            return Forecast(mean, torch.cat(quantiles), torch.cat(samples))
        if quantiles := [part.quantiles for part in parts if part.quantiles is not None]:
            return Forecast(mean, self._at_levels(torch.cat(quantiles)))
        return Forecast(mean)

    def mean(self, contexts: Contexts) -> Tensor:
        """The point forecast, with a graph. Past one batch, activations are recomputed, not kept."""
        parts = self._split(contexts)
        if len(parts) > 1 and contexts.values.requires_grad:
            return torch.cat(
                [checkpoint(self._mean, part.values, part, use_reentrant=False) for part in parts]
            )
        return torch.cat([self._mean(part.values, part) for part in parts])

    def _mean(self, values: Tensor, contexts: Contexts) -> Tensor:
        return self.backbone.forecast(replace(contexts, values=values)).mean

    def _split(self, contexts: Contexts) -> list[Contexts]:
        return [
            contexts[rows] for rows in batches(contexts.window, self.rows_per_batch(contexts.values.shape[1]))
        ]

    def _at_levels(self, quantiles: Tensor) -> Tensor:
        """Linear in the level between the base's own levels, and with normal tails beyond them."""
        if self.backbone.levels == self.levels:
            return quantiles
        native, wanted = quantiles.new_tensor(self.backbone.levels), quantiles.new_tensor(self.levels)
        inside = interpolate(wanted, native, quantiles)
        tails = interpolate(torch.special.ndtri(wanted), torch.special.ndtri(native), quantiles)
        return torch.where((wanted < native[0]) | (wanted > native[-1]), tails, inside)

    def _gradient_reaches_input(self) -> bool:
        length = self.context_length if self.backbone.fixed_context else min(self.context_length, 64)
        noise = torch.rand(self.channels, length, generator=torch.Generator().manual_seed(0))
        window = torch.zeros(self.channels, dtype=torch.long, device=self.device)
        with torch.inference_mode(False), torch.enable_grad():
            values = (1 + noise.to(self.device, torch.float64)).requires_grad_()
            try:
                mean = self.mean(Contexts(values, window, window, self.horizon, self.season))
                (gradient,) = torch.autograd.grad(mean.square().sum(), values)
            except RuntimeError:  # no graph, a detour through NumPy, or an in-place edit
                return False
        return bool(gradient.isfinite().all() and gradient.any())
