"""The Chronos family. All but T5 are called below their pipelines, so that gradients reach the input."""

import math
import os
from abc import abstractmethod
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from chronos import (
    BaseChronosPipeline,
    Chronos2Pipeline,
    Chronos3Pipeline,
    ChronosBoltPipeline,
    ChronosPipeline,
)
from chronos.chronos2.preprocess import _target_encode
from chronos.utils import weighted_quantile
from torch import Tensor

from ..arrays import DECILES, sum_by
from . import unsupported
from .gaps import has_begun, trimmed
from .isolation import evaluating, seeded
from .protocol import Backbone, Contexts, Forecast


def load(name: str, config: dict[str, Any]) -> Any:
    return BaseChronosPipeline.from_pretrained(name)


def wrap(pipeline: Any) -> Backbone:
    for kind, backbone in (
        (ChronosPipeline, ChronosT5),
        (ChronosBoltPipeline, ChronosBolt),
        (Chronos2Pipeline, Chronos2),
        (Chronos3Pipeline, Chronos3),
    ):
        if isinstance(pipeline, kind):
            return backbone(pipeline)
    raise unsupported(pipeline, "the Chronos pipeline, as from BaseChronosPipeline.from_pretrained")


class _Pipeline(Backbone):
    def __init__(self, pipeline: Any) -> None:
        self.pipeline = pipeline
        self.module = pipeline.model
        self.context_length = pipeline.model_context_length
        self.prediction_length = pipeline.model_prediction_length
        name = pipeline.inner_model.name_or_path
        self.source = os.path.abspath(name) if os.path.isdir(name) else name or None


class ChronosT5(_Pipeline):
    """It rounds values to tokens, so no gradient passes. Each row is drawn with its own seed."""

    def passes(self, horizon: int) -> int:
        return horizon

    def forecast(self, contexts: Contexts) -> Forecast:
        paths = []
        for values, seed in zip(contexts.values.detach().cpu(), contexts.seed.tolist(), strict=True):
            with evaluating(self.module), seeded(seed, self.device):
                paths.append(self.pipeline.predict(trimmed(values[None]), contexts.horizon))
        return Forecast.of_samples(torch.cat(paths).mT)


class _Quantiles(_Pipeline):
    """Past its own horizon, a pipeline continues each decile as a path and pools the results."""

    two_sided = True

    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)
        self.levels = tuple(pipeline.quantiles)

    def forecast(self, contexts: Contexts) -> Forecast:
        quantiles = self._quantiles(contexts).mT
        return Forecast(quantiles[..., self.levels.index(0.5)], quantiles)

    def passes(self, horizon: int) -> int:
        return 1 + len(DECILES) * ((horizon - 1) // self.pipeline.model_prediction_length)

    def _quantiles(self, contexts: Contexts) -> Tensor:
        """``(rows, levels, horizon)``"""
        return self._unroll(*self._rows(contexts))[: len(contexts)]

    def _rows(self, contexts: Contexts) -> tuple[Tensor, Tensor, Tensor]:
        """The past, known future and window of the targets, followed by those of each window's covariates."""
        length = contexts.values.shape[1]
        rows = torch.nn.functional.pad(contexts.values, (0, contexts.horizon), value=torch.nan)
        _, window, sizes = contexts.window.unique_consecutive(return_inverse=True, return_counts=True)
        if count := len(contexts.catalog.covariates.dynamic):
            first = sizes.cumsum(0) - sizes
            rows = torch.cat([rows, _encoded_covariates(contexts[first], sizes == 1).flatten(0, 1)])
            window = torch.cat([window, window[first].repeat_interleave(count)])
        rows = rows.to(self.device, torch.float32)
        return rows[:, :length], rows[:, length:].detach(), window.to(self.device)

    def _unroll(self, past: Tensor, future: Tensor, window: Tensor) -> Tensor:
        model = self.pipeline.model
        with evaluating(model), ExitStack() as hooks:
            if past.requires_grad:
                hooks.enter_context(model.instance_norm.register_forward_hook(_normalise_differentiably))
            return self._continued(model, past, future, window)

    def _continued(self, model: Any, past: Tensor, future: Tensor, window: Tensor) -> Tensor:
        blocks = [self._step(model, past, future, window)]
        count = len(DECILES)
        horizon = future.shape[1]
        paths = past[:, None].expand(-1, count, -1)
        path_window = (window[:, None] * count + torch.arange(count, device=self.device)).flatten()
        while (done := sum(block.shape[-1] for block in blocks)) < horizon:
            continued = blocks[-1][:, [self.levels.index(level) for level in DECILES]]
            known = future[:, None, done - continued.shape[-1] : done]
            paths = torch.cat([paths, continued.where(known.isnan(), known)], -1)
            paths = paths[..., -self.pipeline.model_context_length :]
            block = self._step(
                model, paths.flatten(0, 1), future[:, done:].repeat_interleave(count, 0), path_window
            )
            blocks.append(self._pool(block.reshape(len(past), -1, block.shape[-1])))
        return torch.cat(blocks, -1)[..., :horizon]

    @abstractmethod
    def _step(self, model: Any, past: Tensor, future: Tensor, window: Tensor) -> Tensor:
        """One pass of the model: ``(rows, levels, steps)``."""

    @abstractmethod
    def _pool(self, block: Tensor) -> Tensor:
        """``(rows, paths * levels, steps)`` to ``(rows, levels, steps)``."""


class ChronosBolt(_Quantiles):
    def _step(self, model: Any, past: Tensor, future: Tensor, window: Tensor) -> Tensor:
        return model(context=past).quantile_preds.float()

    def _pool(self, block: Tensor) -> Tensor:
        return block.quantile(block.new_tensor(self.levels), dim=1).transpose(0, 1)


class Chronos2(_Quantiles):
    covariates = None

    def _step(self, model: Any, past: Tensor, future: Tensor, window: Tensor) -> Tensor:
        size = self.pipeline.model_output_patch_size
        patches = min(math.ceil(future.shape[1] / size), self.pipeline.max_output_patches)
        future = future[:, : patches * size]
        # A mask in place of the pipeline's NaN, which would make every gradient NaN.
        return model(
            context=past,
            group_ids=window,
            future_covariates=future.nan_to_num(),
            future_covariates_mask=(~future.isnan()).float(),
            num_output_patches=patches,
        ).quantile_preds.float()

    def _pool(self, block: Tensor) -> Tensor:
        mass = Chronos2Pipeline._get_prob_mass_per_quantile_level
        weights = torch.outer(mass(torch.tensor(DECILES)), mass(torch.tensor(self.levels)))
        return weighted_quantile(list(self.levels), weights.flatten(), block.mT).mT


class Chronos3(Chronos2):
    """``predict`` with its defaults, but without cross-learning, which lets windows see their future.

    The pipeline's switches are set from the unaltered history, and altered contexts are not rounded.
    """

    stand_in = True

    def _quantiles(self, contexts: Contexts) -> Tensor:
        raw = contexts.history(contexts.values.shape[1]).to(self.device)[:, None]
        past, future, window = self._rows(contexts)
        quantiles = self._upsampled(past, future, window)[: len(contexts)]
        lowest = raw.nan_to_num(torch.inf).amin(-1, keepdim=True)
        if (lowest != 0).any():
            mirrored = -self._upsampled(-past, -future, window)[: len(contexts)].flip(1)
            quantiles = quantiles.where(lowest == 0, (quantiles + mirrored) / 2)
        quantiles = quantiles.where(lowest < 0, quantiles.clamp(min=0))
        if not contexts.altered:
            fractions = raw.float().nan_to_num().frac().any(-1, keepdim=True)
            quantiles = quantiles.where(fractions, quantiles.round())
        return quantiles.where(lowest.isfinite(), 0.0)

    def _upsampled(self, past: Tensor, future: Tensor, window: Tensor) -> Tensor:
        """Short windows are forecast with each step repeated."""
        pipeline = self.pipeline
        factor = self.pipeline.upsampling_factor
        longest = min(pipeline.upsampling_max_history, pipeline.model_context_length // factor)
        too_long = sum_by(window, (has_begun(past).sum(1) > longest).long(), len(window))[window] > 0
        short = ~too_long & (factor * future.shape[1] <= pipeline.model_prediction_length)
        quantiles = past.new_empty(len(past), len(self.levels), future.shape[1])
        for rows, times, kept in ((~short, 1, past.shape[1]), (short, factor, longest)):
            if rows.any():
                inputs = (part.repeat_interleave(times, 1) for part in (past[rows, -kept:], future[rows]))
                found = self._unroll(next(inputs), next(inputs), window[rows])
                quantiles[rows] = found.unflatten(-1, (-1, times)).mean(-1)
        return quantiles


def _encoded_covariates(windows: Contexts, univariate: Tensor) -> Tensor:
    """``(windows, covariates, time + horizon)``, with labels as the pipeline encodes them."""
    names = windows.catalog.covariates
    length = windows.values.shape[1]
    covariates = windows.dynamic()
    labelled = [index for index, name in enumerate(names.dynamic) if name in names.categorical]
    for row, target in enumerate(windows.history(length).cpu().numpy() if labelled else ()):
        for index in labelled:
            labels = covariates[row, index].cpu().numpy()
            found, codes = np.unique(labels, return_inverse=True)
            if univariate[row]:  # each label becomes the target's mean under it
                owner = np.zeros_like(codes)
                parts = _target_encode(
                    owner[:length], codes[:length], target, 1, len(found), owner[length:], codes[length:]
                )
                codes = np.concatenate(parts)
            covariates[row, index] = torch.tensor(np.where(np.isnan(labels), np.nan, codes))
    return covariates


def _normalise_differentiably(norm: Any, inputs: tuple[Tensor, ...], output: Any) -> Any:
    """Chronos's instance norm, whose own gradient is NaN on a context that is flat or has gaps."""
    if len(inputs) > 1:  # future covariates, scaled with the context's statistics
        return output
    seen = ~inputs[0].isnan()
    values = inputs[0].nan_to_num()
    count = seen.sum(-1, keepdim=True).clamp(min=1)
    loc = values.sum(-1, keepdim=True) / count
    own_scale = output[1][1].detach()
    flat = (own_scale == norm.eps) | ~seen.any(-1, keepdim=True)
    centred = (values - loc) * (seen & ~flat)
    variance = centred.square().sum(-1, keepdim=True) / count
    scale = torch.where(flat, own_scale, variance.masked_fill(flat, 1.0).sqrt())
    scaled = centred / scale
    statistics = output[1]._replace(loc=loc, scale=scale) if hasattr(output[1], "_replace") else (loc, scale)
    return scaled.arcsinh() if norm.use_arcsinh else scaled, statistics
