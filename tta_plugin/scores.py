"""Forecast errors, summed as they stream by. The definitions are those of ``gluonts.ev``."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from .stream.feed import Feed


class Scores:
    """The running errors of one forecaster."""

    def __init__(self, levels: tuple[float, ...], scored_levels: tuple[float, ...]) -> None:
        self.scored = [levels.index(level) for level in scored_levels]
        self.levels = torch.tensor(scored_levels, dtype=torch.float64)
        self.median, self.interval = levels.index(0.5), [levels.index(0.1), levels.index(0.9)]
        self.sums = torch.zeros(9, dtype=torch.float64)

    def add(self, mean: Tensor, quantiles: Tensor, actual: Tensor, seasonal_error: Tensor) -> None:
        """Score ``(rows, horizon)`` where ``actual`` is not NaN. ``seasonal_error`` is ``(rows,)``."""
        known = ~actual.isnan()
        scalable = known & (seasonal_error > 0)[:, None]
        low, high = quantiles[..., self.interval].unbind(-1)
        absolute = (actual - quantiles[..., self.median]).abs()
        misses = actual[..., None] - quantiles[..., self.scored]
        pinball = (misses * self.levels.to(misses.device) - misses.clamp(max=0)).mean(-1)
        terms = (
            known,
            (actual - mean).square(),
            absolute,
            pinball,
            actual.abs(),
            (low <= actual) & (actual <= high),
            high > low,
        )
        sums = [torch.where(known, term, 0).sum(dtype=torch.float64) for term in terms]
        sums += [
            scalable.sum(dtype=torch.float64),
            torch.where(scalable, absolute / seasonal_error[:, None], 0).sum(),
        ]
        self.sums += torch.stack(sums).cpu()

    def result(self) -> dict[str, float]:
        count, squared, absolute, pinball, size, covered, intervals, scalable, scaled = self.sums
        return {
            "mse": float(squared / count),
            "mae": float(absolute / count),
            "mase": float(scaled / scalable),
            "wql": float(2 * pinball / size),
            "coverage": float(covered / count) if intervals else float("nan"),
        }


def values_at(feed: Feed, series: np.ndarray, step: np.ndarray) -> np.ndarray:
    """The feed's values at these series and steps, NaN where it has none."""
    row = feed.rows_through(series, step) - 1
    return np.where((row >= feed.offsets[series]) & (feed.step[row] == step), feed.value[row], np.nan)


def seasonal_errors(feed: Feed, season: int) -> np.ndarray:
    """For each request, the mean absolute change over one season in the history up to its cutoff."""
    change = pd.Series(np.abs(feed.value - values_at(feed, feed.series, feed.step - season)))
    total, count = (
        part.groupby(feed.series).cumsum().to_numpy() for part in (change.fillna(0), change.notna())
    )
    last = feed.requests.end - 1
    return total[last] / np.maximum(count[last], 1)
