"""A backtest's errors, summed by series, lead, cutoff and group as the forecasts stream by."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..arrays import VALUES_PER_BATCH
from ..data.panel import Panel
from ..scores import COUNT, SQUARED, TERMS, Scorer
from .groups import Groups


class Truth:
    """The actuals of a panel's requests."""

    def __init__(self, panel: Panel, season: int, lead_time: int, horizon: int, groups: Groups) -> None:
        """``horizon`` includes the ``lead_time``."""
        self.leads = np.arange(lead_time + 1, horizon + 1)
        self.groups = groups
        self.steps, self.moment = np.unique(panel.requests.cutoff, return_inverse=True)
        """The distinct cutoffs in time order, and each request's place among them."""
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

    def targets(self, rows: np.ndarray | slice) -> np.ndarray:
        """``(requests, prediction_length)``: the values that were forecast."""
        return self.around(rows, int(self.leads[0]), int(self.leads[-1]))

    def target_rows(self, rows: np.ndarray) -> np.ndarray:
        """Likewise their rows in the panel; any row where there is none."""
        asked = self.requests[rows]
        series, step = np.broadcast_arrays(asked.series[:, None], asked.cutoff[:, None] + self.leads)
        return self.panel.rows_through(series, step) - 1

    def latest(self, series: int, length: int) -> np.ndarray:
        """``(series, time)``: the last steps of at most so many of the series that were forecast."""
        forecast = np.unique(self.requests.series)
        chosen = forecast[:: -(-len(forecast) // series), None]
        first, last = self.panel.span
        end = last[chosen].max()
        steps = np.arange(max(first[chosen].min(), end - length), end + 1)[None].repeat(len(chosen), 0)
        return self._at(chosen, steps, self.panel.offsets[chosen + 1] - 1 - end + steps)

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

    def __init__(self, scorer: Scorer, truth: Truth) -> None:
        self.scorer = scorer
        self.by_series = np.zeros((len(truth.panel.keys), len(TERMS)))
        self.by_lead = np.zeros((len(truth.leads), len(TERMS)))
        self.by_cutoff = np.zeros((len(truth.steps), len(TERMS)))
        self.by_group = {
            name: np.zeros((len(each.labels), len(TERMS))) for name, each in truth.groups.by_row.items()
        }
        self.by_window = np.zeros((len(truth.requests), 2))
        """The count and the squared error."""
        self.below = np.zeros(len(scorer.levels))
        """How many actuals lay at or below each quantile."""

    def add(self, truth: Truth, rows: np.ndarray, mean: Tensor, quantiles: Tensor, actual: Tensor) -> None:
        unit = torch.as_tensor(truth.seasonal_error[rows], device=actual.device)
        size = 1 + VALUES_PER_BATCH // (mean.shape[1] * 16)
        for start in range(0, len(rows), size):
            part = slice(start, start + size)
            sums = self.scorer.sums(
                mean[part], quantiles[part], actual[part], unit[part], bool(self.by_group)
            )
            windows, by_lead, below = (column.cpu().numpy() for column in sums[:3])
            np.add.at(self.by_cutoff, truth.moment[rows[part]], windows)
            np.add.at(self.by_series, truth.requests.series[rows[part]], windows)
            self.by_window[rows[part]] = windows[:, [COUNT, SQUARED]]
            self.by_lead += by_lead
            self.below += below
            if sums.by_step is not None:
                self._add_to_groups(
                    truth, truth.target_rows(rows[part]).ravel(), sums.by_step.flatten(0, 1).cpu()
                )

    def _add_to_groups(self, truth: Truth, panel_rows: np.ndarray, terms: Tensor) -> None:
        for name, grouping in truth.groups.by_row.items():
            codes = torch.from_numpy(grouping.codes[panel_rows]).long()
            torch.from_numpy(self.by_group[name]).index_add_(0, codes, terms)
