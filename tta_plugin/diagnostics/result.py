"""What ``backtest`` returns: its scores, and the analyses and pictures of them."""

import os
from typing import Any

import numpy as np

from .channels import ChannelAnalysis
from .summary import BacktestScores


class BacktestResult(BacktestScores):
    """A backtest's tables, verdict and pictures. Gains are in % of the base's ``metric``."""

    def channels(self) -> ChannelAnalysis:
        """How far the series' residuals and corrections share a few directions. Needs ``keep_forecasts``."""
        if not self._columns:
            raise ValueError("The channel analysis needs backtest(..., keep_forecasts=True).")
        columns = self._columns
        series = columns["series"]
        shape = (2, series.max() + 1, len(self._cutoffs), columns["mean"].shape[1])
        if len(series) < shape[1] * shape[2] / 2:
            raise ValueError("The channel analysis needs series that are forecast from the same cutoffs.")
        table = np.full(shape, np.nan)
        table[:, series, columns["moment"]] = (
            np.array([columns["actual"], columns["mean"]]) - columns["base_mean"]
        )
        return ChannelAnalysis.of(*table.reshape(2, shape[1], -1))

    def plot(self) -> Any:
        """A matplotlib figure with the report's pictures."""
        from .plots import overview

        return overview(self)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """A page that needs no other file; written to ``path`` if one is given."""
        from .page import render

        page = render(self)
        if path is not None:
            with open(path, "w", encoding="utf-8") as file:
                file.write(page)
        return page
