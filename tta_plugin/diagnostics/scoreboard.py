"""A backtest's errors, summed by series, lead and window as the forecasts stream by."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..arrays import VALUES_PER_BATCH
from ..data.panel import Panel
from ..scores import COUNT, SQUARED, TERMS, Scorer


class Truth:
    """The actuals of a panel's requests."""

    def __init__(self, panel: Panel, season: int) -> None:
        self.panel = panel
        self.requests = panel.requests
        rows = np.arange(len(panel.step))
        change = pd.Series(np.abs(panel.value - self._at(panel.series, panel.step - season, rows - season)))
        total, count = (
            part.groupby(panel.series).cumsum().to_numpy() for part in (change.fillna(0), change.notna())
        )
        last = panel.requests.end - 1
        self.seasonal_error = total[last] / np.maximum(count[last], 1)
        """For each request, the mean absolute change over one season in the history up to its cutoff."""

    def around(self, rows: np.ndarray | slice, first: int, last: int) -> np.ndarray:
        """``(requests, steps)``: the values from ``first`` to ``last`` steps after each cutoff, or NaN."""
        asked = self.requests[rows]
        leads = np.arange(first, last + 1)
        return self._at(asked.series[:, None], asked.cutoff[:, None] + leads, asked.end[:, None] - 1 + leads)

    def _at(self, series: np.ndarray, step: np.ndarray, row: np.ndarray) -> np.ndarray:
        """``row`` is where each value lies if its series has no absent rows nearby."""
        panel = self.panel
        begin = panel.offsets[series]
        end = panel.offsets[series + 1]
        row = row.clip(begin, end - 1)
        if (wrong := panel.step[row] != step).any():
            row[wrong] = panel.rows_through(np.broadcast_to(series, step.shape)[wrong], step[wrong]) - 1
            return np.where((row >= begin) & (panel.step[row] == step), panel.value[row], np.nan)
        return panel.value[row]


class Scoreboard:
    """One forecaster's sums of ``scores.TERMS``."""

    def __init__(self, scorer: Scorer, truth: Truth, horizon: int) -> None:
        self.scorer = scorer
        self.truth = truth
        self.by_series = np.zeros((len(truth.panel.keys), len(TERMS)))
        self.by_lead = np.zeros((horizon, len(TERMS)))
        self.by_window = np.zeros((len(truth.requests), 2))
        """The count and the squared error."""
        self.below = np.zeros(len(scorer.levels))
        """How many actuals lay at or below each quantile."""

    def add(self, rows: np.ndarray, mean: Tensor, quantiles: Tensor, actual: Tensor) -> None:
        unit = torch.as_tensor(self.truth.seasonal_error[rows], device=actual.device)
        size = 1 + VALUES_PER_BATCH // (mean.shape[1] * 16)
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            sums = self.scorer.sums(mean[part], quantiles[part], actual[part], unit[part])
            windows, by_lead, below = (column.cpu().numpy() for column in sums)
            np.add.at(self.by_series, self.truth.requests.series[rows[part]], windows)
            self.by_window[rows[part]] = windows[:, [COUNT, SQUARED]]
            self.by_lead += by_lead
            self.below += below
