"""The Chronos family. All but T5 are called below their pipelines, so that gradients reach the input."""

import math
import os
from abc import abstractmethod
from contextlib import ExitStack
from typing import Any

import chronos
import numpy as np
import torch
from chronos import BaseChronosPipeline, Chronos2Pipeline, ChronosBoltPipeline, ChronosPipeline
from chronos.chronos2.preprocess import _target_encode
from chronos.utils import weighted_quantile
from torch import Tensor

from ..arrays import DECILES, converted, sum_by
from ..data.grid import DAY
from . import unsupported
from .gaps import has_begun, trimmed
from .isolation import evaluating, seeded, true_gradients
from .protocol import Backbone, Contexts, Forecast


def load(name: str, config: dict[str, Any], dtype: str | None = None, device: str | None = None) -> Any:
    """A folder with no config of its own holds a LoRA adapter, which only Chronos-2 has."""
    kind = BaseChronosPipeline if config else Chronos2Pipeline
    options = {} if dtype is None else {"dtype": getattr(torch, dtype), "device_map": device}
    return kind.from_pretrained(name, **options)


def wrap(pipeline: Any) -> Backbone:
    for kind, backbone in (
        (ChronosPipeline, ChronosT5),
        (ChronosBoltPipeline, ChronosBolt),
        (Chronos2Pipeline, Chronos2),
        (getattr(chronos, "Chronos3Pipeline", ()), Chronos3),  # it came with version 3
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
        return Forecast.of_samples(torch.cat(paths).mT, contexts.values)


class _Quantiles(_Pipeline):
    """Past its own horizon, a pipeline continues each decile as a path and pools the results."""

    two_sided = True

    def __init__(self, pipeline: Any) -> None:
        super().__init__(pipeline)
        self.levels = tuple(pipeline.quantiles)
        self.trunk = tuple(
            part for name, part in pipeline.model.named_children() if name in ("encoder", "decoder")
        )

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
        rows = converted(rows, torch.empty(0, dtype=torch.float32, device=self.device))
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
    """``predict_df`` with its defaults, but without cross-learning, which lets windows see their future.

    The pipeline's switches are set from the unaltered history, and altered contexts are not rounded.
    """

    stand_in = True

    def _quantiles(self, contexts: Contexts) -> Tensor:
        raw = contexts.history(contexts.values.shape[1]).float().to(self.device)
        past, future, window = self._rows(contexts)
        short = self._is_short(past, future, window)
        quantiles = self._symmetric(raw, past, future, window, short)
        grid = contexts.catalog.grid
        if grid.unit in ("B", "M") or (grid.unit != "integer" and grid.size >= DAY):
            quantiles = self._with_trend(quantiles, raw, past, future, window, short)
        lowest = raw.nan_to_num(torch.inf, torch.inf).amin(1)[:, None, None]
        quantiles = quantiles.where(lowest < 0, quantiles.clamp(min=0))
        if not contexts.altered:
            fractions = raw.nan_to_num().frac().any(1)[:, None, None]
            quantiles = quantiles.where(fractions, quantiles.round())
        return quantiles.where(lowest.isfinite(), 0.0)

    def _with_trend(
        self, quantiles: Tensor, raw: Tensor, past: Tensor, future: Tensor, window: Tensor, short: Tensor
    ) -> Tensor:
        """A target that trends is also forecast from its differences, and the two forecasts are averaged."""
        from chronos.chronos3 import trend

        limits = (self.pipeline.trend_min_r2, self.pipeline.trend_min_observations)
        trending = trend.is_trending(raw.cpu(), *limits).to(self.device) & raw[:, -1].isfinite()
        if not trending.any():
            return quantiles
        is_target = torch.arange(len(past), device=self.device) < len(raw)
        raw_steps = trend.difference(raw, is_target[: len(raw)])
        steps = self._symmetric(raw_steps, trend.difference(past, is_target), future, window, short)
        with true_gradients(past):
            summed = trend.cumulate(steps, past[: len(raw)], self.levels.index(0.5))
        return quantiles.where(~trending[:, None, None], (quantiles + summed) / 2)

    def _symmetric(self, raw: Tensor, past: Tensor, future: Tensor, window: Tensor, short: Tensor) -> Tensor:
        """The targets' forecasts, averaged with their mirror images' unless their least value is 0."""
        quantiles = self._upsampled(past, future, window, short)[: len(raw)]
        floored = raw.nan_to_num(torch.inf).amin(1) == 0
        if floored.all():
            return quantiles
        mirrored = -self._upsampled(-past, -future, window, short)[: len(raw)].flip(1)
        return quantiles.where(floored[:, None, None], (quantiles + mirrored) / 2)

    @property
    def _longest_upsampled(self) -> int:
        pipeline = self.pipeline
        return min(
            pipeline.upsampling_max_history, pipeline.model_context_length // pipeline.upsampling_factor
        )

    def _is_short(self, past: Tensor, future: Tensor, window: Tensor) -> Tensor:
        long_rows = (has_begun(past).sum(1) > self._longest_upsampled).long()
        fits = self.pipeline.upsampling_factor * future.shape[1] <= self.pipeline.model_prediction_length
        return (sum_by(window, long_rows, len(window))[window] == 0) & fits

    def _upsampled(self, past: Tensor, future: Tensor, window: Tensor, short: Tensor) -> Tensor:
        """Short windows are forecast with each step repeated."""
        quantiles = past.new_empty(len(past), len(self.levels), future.shape[1])
        factor = self.pipeline.upsampling_factor
        for rows, times, kept in ((~short, 1, past.shape[1]), (short, factor, self._longest_upsampled)):
            if rows.any():
                inputs = (part.repeat_interleave(times, 1) for part in (past[rows, -kept:], future[rows]))
                found = self._unroll(next(inputs), next(inputs), window[rows])
                quantiles[rows] = found.unflatten(-1, (-1, times)).mean(-1)
        return quantiles


def _encoded_covariates(windows: Contexts, univariate: Tensor) -> Tensor:
    """``(windows, covariates, time + horizon)``, with labels as the pipeline encodes them.

    A blank is a label of its own, except before the series begins and ahead of a past covariate.
    """
    names = windows.catalog.covariates
    length = windows.values.shape[1]
    covariates = windows.dynamic()
    labelled = [index for index, name in enumerate(names.dynamic) if name in names.categorical]
    starts = (length - windows.lengths).tolist()
    for row, target in enumerate(windows.history(length).cpu().numpy() if labelled else ()):
        start = starts[row]
        shown = length - start
        for index in labelled:
            stop = length if index < len(names.past) else length + windows.horizon
            found, codes = np.unique(covariates[row, index, start:stop].cpu().numpy(), return_inverse=True)
            if univariate[row]:  # each label becomes the target's mean under it
                owner = np.zeros_like(codes)
                parts = _target_encode(
                    owner[:shown], codes[:shown], target[start:], 1, len(found), owner[shown:], codes[shown:]
                )
                codes = np.concatenate(parts)
            covariates[row, index, start:stop] = torch.tensor(codes)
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
