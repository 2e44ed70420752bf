"""Joint sample paths: each lead follows its quantiles, and leads and series go together as learned."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..adapters import Windows
from ..arrays import VALUES_PER_BATCH, batches, interpolate, runs
from ..backbones import Forecast
from ..combine.chain import Limits
from ..combine.dependence import SKETCH
from .assessment import assess
from .output import AdaptedForecast
from .stream import Stream

TOTAL_PATHS = (128, 1024)
MOST_TOTAL_VALUES = 2**26
"""The quantiles of a total come from the most paths that a hierarchy's series can hold in so many values."""


class Paths:
    """Of some forecasts. Make them before the stream moves on, so that they know only what those knew."""

    def __init__(self, stream: Stream, forecast: AdaptedForecast) -> None:
        assert forecast.windows is not None
        self.stream = stream
        self.forecast = forecast
        self.windows: Windows = forecast.windows
        self.leads = stream.task.prediction_length
        self.levels = forecast.mean.new_tensor(stream.task.levels)
        self.limits = self._limits()

    def drawn(self, count: int) -> Tensor:
        """``(rows, leads, count)``"""
        return torch.cat(list(self._parts(count, joint=True)))

    def moved(self, samples: Tensor) -> Tensor:
        """Map a base's own ``(rows, leads, samples)`` through the change of the quantiles. Ranks stay.

        Between two quantiles the map is linear. Outside them, a sample moves with the nearest one.
        """
        before = self.forecast.base_quantiles
        after = self.forecast.quantiles
        inside = samples.clamp(before[..., :1], before[..., -1:])
        moved = interpolate(inside, before, after) + samples - inside
        moved = samples.where((before == after).all(-1, keepdim=True), moved)
        if samples.isnan().any():  # the sampling base failed, and another stood in
            moved = moved.where(~samples.isnan(), self.drawn(samples.shape[2]))
        return self.limits.confine(moved) if self.stream.adapts else moved

    def total_quantiles(self) -> Tensor:
        """``(rows, leads, levels)``: of the running total."""
        reconciler = self.stream.reconciler
        together = 1 if reconciler is None else len(reconciler.hierarchy.ids)
        count = max(TOTAL_PATHS[0], min(TOTAL_PATHS[1], MOST_TOTAL_VALUES // (together * self.leads)))
        ranks = (self.levels * count).long().tolist()
        parts = self._parts(count, joint=reconciler is not None)
        # NumPy sorts several times as fast as torch does on a CPU.
        found = [np.sort(paths.cumsum(1).cpu().numpy())[..., ranks] for paths in parts]
        totals = self.stream.store.tensor(np.concatenate(found))
        totals[:, 0] = self.forecast.quantiles[:, 0]
        floor = self.limits.floor[:, None, None]
        return totals.cummax(1).values.where(floor >= 0, totals)  # the first was exact, and the rest drawn

    def _parts(self, count: int, joint: bool) -> Iterator[Tensor]:
        """``(some rows, leads, count)``. Unless ``joint``, all have the same draws, which is quicker."""
        windows = self.windows
        dependence = self.stream.combiner.dependence
        reconciler = self.stream.reconciler
        shape = (count, 2 * self.leads)
        moment = runs(windows.cutoff, windows.phase)
        for same_time in batches(moment, 1) if joint else [slice(0, len(windows))]:
            if joint:
                shared = self._noise(windows.cutoff[same_time][:1], (SKETCH, *shape))[0]
            else:
                half = self._noise(windows.cutoff.new_zeros(1), (count // 2, shape[1]))
                shared = torch.cat([half, -half], 1)
            everyone = torch.arange(same_time.start, same_time.stop, device=moment.device)
            size = len(everyone) if reconciler else 1 + VALUES_PER_BATCH // (count * self.leads)
            for rows in everyone.split(size):
                part = windows[rows]
                noise = shared
                if joint:
                    own = self._noise(part.cutoff + 2**30 * (1 + part.identity % 2**30), shape)
                    noise = dependence.across_series(part.slot, own, shared)
                limits = Limits(*(column[rows] for column in self.limits))
                paths = self._at_scores(
                    rows, dependence.across_leads(part.slot, noise).mT.contiguous(), limits
                )
                if reconciler is not None:
                    variance = reconciler.variance(part, self.forecast.mean[rows], self.forecast.status[rows])
                    paths = reconciler.reconciled(part, paths, variance, limits)
                yield paths

    def _at_scores(self, rows: Tensor, scores: Tensor, limits: Limits) -> Tensor:
        """The values at these normal scores. Beyond the outer quantiles, the tails fall exponentially."""
        quantiles = self.forecast.quantiles[rows]
        knots = self.levels.logit()
        position = torch.special.ndtr(scores).logit(1e-7).double()
        # As ``interpolate``, but each segment's line is worked out once for all its draws.
        slope = quantiles.diff() / knots.diff()
        intercept = quantiles[..., :-1] - slope * knots[:-1]
        segment = torch.bucketize(position, knots[1:-1])
        values = intercept.gather(2, segment).addcmul_(slope.gather(2, segment), position)

        # Rare sales leave all quantiles at 0. The mean then says how much lies beyond the last one.
        excess = (self.forecast.mean[rows, :, None] - quantiles[..., -1:]).clamp(min=0)
        excess *= (quantiles == limits.floor[:, None, None]).all(2, keepdim=True)
        if excess.any():
            values += excess * (position - knots[-1]).clamp(min=0) / -self.levels[-1].log()
        return limits.confine(values)

    def _noise(self, keys: Tensor, shape: tuple[int, ...]) -> Tensor:
        """``(keys, ...)``: white noise that depends on nothing but each key and the seed."""
        draws = [
            np.random.default_rng([self.stream.task.seed, key % 2**63]).standard_normal(shape, np.float32)
            for key in keys.tolist()
        ]
        return self.stream.store.tensor(np.stack(draws))

    def _limits(self) -> Limits:
        forecast = self.forecast
        limits = assess(self.stream.store, self.windows, Forecast(forecast.base_mean))[1]
        limits = limits.under(self.stream.settings)
        if self.stream.adapts:
            return limits
        # The base's own quantiles were not bounded, and the paths must agree with them.
        floor = limits.floor.minimum(forecast.quantiles.amin((1, 2)))
        ceiling = limits.ceiling.maximum(forecast.quantiles.amax((1, 2)))
        return Limits(floor, ceiling, torch.zeros_like(limits.whole), limits.movement)
