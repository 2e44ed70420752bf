"""Chronos-Bolt and Chronos-2, called below their pipelines so that gradients reach the input."""

import math
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any

import torch
from chronos import BaseChronosPipeline, Chronos2Pipeline, ChronosBoltPipeline
from chronos.utils import weighted_quantile
from torch import Tensor

from .protocol import Backbone, Contexts, Forecast, evaluating


def wrap(pipeline: Any) -> Backbone:
    """The backbone for a pipeline, or for the hub id or folder of one."""
    if isinstance(pipeline, str):
        pipeline = BaseChronosPipeline.from_pretrained(pipeline)
    if isinstance(pipeline, ChronosBoltPipeline):
        return ChronosBolt(pipeline)
    if isinstance(pipeline, Chronos2Pipeline):
        return Chronos2(pipeline)
    raise TypeError(
        f"{type(pipeline).__name__} is not supported: pass a ChronosBoltPipeline or a Chronos2Pipeline."
    )


class _Chronos(ABC):
    """Past its own horizon, a pipeline continues each decile as a path and pools the results."""

    fixed_context = False
    path_levels = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)

    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.context_length: int | None = pipeline.model_context_length
        self.prediction_length: int | None = pipeline.model_prediction_length
        self.levels: tuple[float, ...] = tuple(pipeline.quantiles)

    @property
    def device(self) -> torch.device:
        return self.pipeline.model.device

    def forecast(self, contexts: Contexts) -> Forecast:
        model = self.pipeline.model
        with ExitStack() as stack:
            stack.enter_context(evaluating(model))
            if contexts.values.requires_grad:
                stack.enter_context(model.instance_norm.register_forward_hook(_normalise_differentiably))
            values = contexts.values.to(self.device, torch.float32)
            quantiles = self._unroll(values, contexts.window.to(self.device), contexts.horizon)
        quantiles = quantiles.transpose(1, 2).to(contexts.values)
        return Forecast(quantiles[..., self.levels.index(0.5)], quantiles)

    def _unroll(self, values: Tensor, window: Tensor, horizon: int) -> Tensor:
        """``(rows, levels, horizon)``"""
        blocks = [self._step(values, window, horizon)]
        count = len(self.path_levels)
        paths = values[:, None].expand(-1, count, -1)
        path_window = (window[:, None] * count + torch.arange(count, device=self.device)).flatten()
        while (remaining := horizon - sum(block.shape[-1] for block in blocks)) > 0:
            continued = blocks[-1][:, [self.levels.index(level) for level in self.path_levels]]
            paths = torch.cat([paths, continued], -1)[..., -self.pipeline.model_context_length :]
            block = self._step(paths.flatten(0, 1), path_window, remaining)
            blocks.append(self._pool(block.reshape(len(values), -1, block.shape[-1])))
        return torch.cat(blocks, -1)[..., :horizon]

    @abstractmethod
    def _step(self, values: Tensor, window: Tensor, horizon: int) -> Tensor:
        """One pass of the model: ``(rows, levels, steps)``."""

    @abstractmethod
    def _pool(self, block: Tensor) -> Tensor:
        """``(rows, paths * levels, steps)`` to ``(rows, levels, steps)``."""


class ChronosBolt(_Chronos):
    def _step(self, values: Tensor, window: Tensor, horizon: int) -> Tensor:
        return self.pipeline.model(context=values).quantile_preds.float()

    def _pool(self, block: Tensor) -> Tensor:
        return block.quantile(block.new_tensor(self.levels), dim=1).transpose(0, 1)


class Chronos2(_Chronos):
    def _step(self, values: Tensor, window: Tensor, horizon: int) -> Tensor:
        pipeline = self.pipeline
        patches = min(math.ceil(horizon / pipeline.model_output_patch_size), pipeline.max_output_patches)
        return pipeline.model(
            context=values, group_ids=window, num_output_patches=patches
        ).quantile_preds.float()

    def _pool(self, block: Tensor) -> Tensor:
        mass = self.pipeline._get_prob_mass_per_quantile_level
        weights = torch.outer(mass(torch.tensor(self.path_levels)), mass(torch.tensor(self.levels)))
        return weighted_quantile(list(self.levels), weights.flatten(), block.transpose(1, 2)).transpose(1, 2)


def _normalise_differentiably(norm: Any, inputs: tuple[Tensor, ...], _: Any) -> Any:
    """Chronos's instance norm, whose own gradient is NaN on a context that is flat or has gaps."""
    seen = ~inputs[0].isnan()
    values = inputs[0].nan_to_num()
    count = seen.sum(-1, keepdim=True)
    loc = values.sum(-1, keepdim=True) / count.clamp(min=1)
    centred = (values - loc) * seen
    variance = centred.square().sum(-1, keepdim=True) / count.clamp(min=1)
    flat = variance == 0
    scale = torch.where(flat & (count > 0), norm.eps, torch.where(flat, 1.0, variance).sqrt())
    scaled = centred / scale
    return scaled.arcsinh() if norm.use_arcsinh else scaled, (loc, scale)
