"""Rolling evaluation: the frozen and the adapted forecast, side by side."""

import copy
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from .io.reader import Source
from .predictor import TTAPredictor
from .scores import Scores, seasonal_errors, values_at
from .stream.feed import Feed
from .stream.issued import Collector, Issued, Status
from .stream.loop import Stream
from .stream.settings import require_count

DEFAULT_SHARE = 0.2


@dataclass(frozen=True)
class BacktestResult:
    metrics: pd.DataFrame
    """Rows ``base`` and ``adapted``; columns ``mse``, ``mae``, ``mase``, ``wql`` and ``coverage``."""
    predictor: TTAPredictor
    """The copy that ran, which has seen all the data and is ready to deploy."""
    forecasts: pd.DataFrame | None = field(repr=False)
    """If kept: the columns of ``predict_df`` and the actuals."""

    def __repr__(self) -> str:
        return f"{self.predictor!r}\n{self.metrics.to_string(float_format='{:.5g}'.format)}"


def backtest(
    predictor: TTAPredictor,
    data: Any,
    *,
    n_windows: int | None = None,
    start: Any = None,
    step: int | None = None,
    keep_forecasts: bool = False,
    progress: bool | None = None,
) -> BacktestResult:
    """Forecast from rolling cutoffs, learning as the actuals arrive, on a copy of the predictor.

    Parameters
    ----------
    data
        Whole series: a long frame or a GluonTS data set.
    n_windows
        Windows per series: the last ones, or the first ones from ``start``.
    start
        The first time to forecast. With neither this nor ``n_windows``, the last fifth is forecast.
    step
        Steps between cutoffs; by default the horizon.
    keep_forecasts
        Whether to keep every forecast. The scores are streamed and need no memory.
    progress
        Whether to show a progress bar; by default, in a terminal or notebook.
    """
    for name, count in (("n_windows", n_windows), ("step", step)):
        if count is not None:
            require_count(name, count)
    predictor = copy.copy(predictor)  # calls replace the stream, so the copy shares nothing that changes
    source, settings = predictor._read(data), predictor.settings
    with predictor._transaction(source) as (stream, feed):
        horizon = stream.task.horizon
        feed = _rolling(stream, source, feed.in_row_order(), n_windows, start, step)
        requests = feed.requests
        errors = seasonal_errors(feed, source.grid.metric_season)
        scores = {name: Scores(settings.levels, settings.quantile_levels) for name in ("base", "adapted")}
        collector = Collector(len(requests), settings)

        def actuals(rows: np.ndarray | slice) -> np.ndarray:
            return values_at(
                feed, requests.series[rows, None], requests.cutoff[rows, None] + np.arange(1, horizon + 1)
            )

        def score(rows: np.ndarray, issued: Issued) -> None:
            actual, error = (
                torch.as_tensor(array, device=issued.mean.device) for array in (actuals(rows), errors[rows])
            )
            actual[issued.status == Status.BASE_FAILED] = torch.nan
            scores["base"].add(issued.base_mean, issued.base_quantiles, actual, error)
            scores["adapted"].add(issued.mean, issued.quantiles, actual, error)
            if keep_forecasts:
                collector(rows, issued)
            bar.update(len(rows))

        hidden = None if progress is None else not progress
        with tqdm(total=len(requests), desc="backtest", unit="window", disable=hidden) as bar:
            stream.forecast(feed, score)
            stream.update(feed)
    forecasts = None
    if keep_forecasts:
        columns = collector.columns | {"actual": actuals(slice(None))}
        forecasts = source.layout.table(feed, source.grid, columns, settings.quantile_levels)
    return BacktestResult(
        pd.DataFrame({name: part.result() for name, part in scores.items()}).T, predictor, forecasts
    )


def _rolling(
    stream: Stream, source: Source, feed: Feed, n_windows: int | None, start: Any, step: int | None
) -> Feed:
    """The feed with the backtest's requests. Every window lies within its series."""
    horizon, (first, end) = stream.task.horizon, feed.span
    earliest, last = first, end - horizon
    recorded = step is None and stream.base.backbone.cutoffs(feed.keys, source.grid) is not None
    step = step or horizon
    if start is not None:
        start_step, start_phase = source.grid.locate(source.layout.times(start))
        earliest = start_step - 1 + (feed.phase < start_phase)
        last = last if recorded else last - (last - earliest) % step
    elif n_windows is not None and not recorded:
        earliest = last - (n_windows - 1) * step
    elif not recorded:
        earliest = np.minimum(last, end - ((end - first + 1) * DEFAULT_SHARE).astype(np.int64))
    earliest = np.maximum(earliest, first)
    feed = stream.plan(feed, earliest, last, step) if recorded else feed.rolling(earliest, last, step)
    if n_windows is not None:
        feed = feed.some_requests(n_windows, last=start is None)
    if not len(feed.requests):
        where = "" if start is None else f" from {start} on"
        subject = "recorded forecast is" if recorded else "series has a history"
        raise ValueError(f"No {subject} followed by a whole horizon of {horizon} steps{where}.")
    return feed
