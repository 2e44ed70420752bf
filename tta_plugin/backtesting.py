"""Rolling evaluation: the frozen and the adapted forecast, side by side."""

import time
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from .adapters import AdapterChoice
from .backbones import Contexts
from .backbones.seasonal import repeat_season
from .combine.chain import Status, quantiles_of
from .config import require_count
from .data.panel import Panel
from .data.reader import Source
from .diagnostics import luck
from .diagnostics.groups import Groups
from .diagnostics.live import weights_table
from .diagnostics.result import BacktestResult
from .diagnostics.scoreboard import Scoreboard, Truth
from .predictor import TTAPredictor
from .scores import ADAPTED, AVERAGE, BASE, FORECASTS, NAIVE, require_metric
from .stream import loop
from .stream.metered import Metered
from .stream.output import AdaptedForecast, Answers, in_large_parts
from .stream.results import Wanted, collect
from .stream.stream import Stream
from .stream.validation import check_requests

DEFAULT_SHARE = 0.2


class NoWindowError(ValueError):
    """The data are too short for a single window."""


def backtest(
    predictor: TTAPredictor,
    data: Any,
    *,
    n_windows: int | None = None,
    start: Any = None,
    step: int | None = None,
    metric: str = "mse",
    keep_forecasts: bool = False,
    compare: Sequence[AdapterChoice] | Mapping[str, AdapterChoice] = (),
    progress: bool | None = None,
) -> BacktestResult:
    """Forecast from rolling cutoffs, learning as the actuals arrive, on a copy of the predictor.

    Parameters
    ----------
    data
        Whole series: a frame or a GluonTS data set.
    n_windows
        Windows per series: the last ones, or the first ones from ``start``.
    start
        The first time to forecast. With neither this nor ``n_windows``, the last fifth is forecast.
    step
        Steps between cutoffs; by default ``prediction_length``.
    metric
        The column of ``metrics`` that the verdict, the gains and the plots use.
    keep_forecasts
        Whether to keep every forecast. The scores are streamed and need no memory.
    compare
        Further adapters, as a list or by name, to run from scratch on the same frozen forecasts.
    progress
        Whether to show a progress bar; by default, in a terminal or notebook.
    """
    for name, count in (("n_windows", n_windows), ("step", step)):
        if count is not None:
            require_count(name, count)
    require_metric(metric)
    rivals = {name: predictor.copy(choice) for name, choice in _named(compare, predictor.bases).items()}
    predictor = predictor.copy()
    source = predictor.read(data)
    with predictor.transaction(source) as (stream, whole):
        panel = _rolling(stream, source, whole.in_row_order(), n_windows, start, step)
        check_requests(stream, panel, needs_future=False)
        total = len(panel.requests) * (1 + len(rivals))
        hidden = None if progress is None else not progress
        with (
            _Progress(total, int(panel.requests.cutoff.min()), hidden) as bar,
            ExitStack() as files,
        ):
            metered = {
                name: files.enter_context(closing(Metered(runner, bool(rivals))))
                for name, runner in stream.bases.runners.items()
            }
            next(iter(metered.values())).progress = bar.forecast
            groups = Groups(panel, source.further_columns(panel, stream.store.kept.future))
            runs = _Runs(stream, panel, metered, bar, groups)
            runs.run(ADAPTED, stream, keep_forecasts)
            for name, rival in rivals.items():
                with rival.transaction(source, stream.task.prediction_length, commit=False) as (other, _):
                    runs.run(name, other)
        stream.update(panel)
        return runs.result(predictor, source, metric)


class _Progress(tqdm):
    """Moves with the base, which runs many windows ahead of the scoring. Warm-up is not counted."""

    def __init__(self, total: int, first_cutoff: int, hidden: bool | None) -> None:
        super().__init__(total=total, desc="backtest", unit="window", disable=hidden)
        self.first_cutoff = first_cutoff
        self.done = 0

    def forecast(self, batch: Contexts) -> None:
        self.update(min(self.total - self.n, int((batch.cutoff >= self.first_cutoff).sum())))

    def scored(self, windows: int) -> None:
        self.done += windows
        self.update(max(0, self.done - self.n))


class _Runs:
    """Scores each stream's forecasts of one panel; with the first, also the base and the control."""

    def __init__(
        self, stream: Stream, panel: Panel, metered: Mapping[str, Metered], bar: _Progress, groups: Groups
    ) -> None:
        self.stream = stream
        self.panel = panel
        self.metered = metered
        self.bases = stream.bases.changed(lambda name, _: metered[name])
        self.alone = (*self.bases.several, AVERAGE) if self.bases.several else ()
        self.failures = np.zeros(len(self.bases.several), np.int64)
        self.bar = bar
        self.horizon = stream.task.horizon
        self.lead_time = stream.task.lead_time
        self.truth = Truth(panel, stream.store.grid.metric_season, self.lead_time, self.horizon, groups)
        self.boards = {name: self._board() for name in (BASE, *self.alone, NAIVE)}
        self.kept: dict[str, np.ndarray] = {}
        self.seconds: dict[str, float] = {}
        self.last_windows: dict[str, np.ndarray] = {}
        self.statuses = np.zeros(len(Status), np.int64)
        self.shares = np.zeros((len(self.truth.steps), len(stream.combiner.experts)))

    @property
    def base_seconds(self) -> float:
        return sum(runner.seconds for runner in self.metered.values())

    def run(self, name: str, stream: Stream, keep: bool = False) -> None:
        scored = self._scored(name, stream)
        if keep:
            self.kept = collect(scored, len(self.panel.requests), stream, Wanted())
        else:
            deque(scored, maxlen=0)

    def _scored(self, name: str, stream: Stream) -> Answers:
        board = self.boards[name] = self._board()
        self.seconds[name] = self.base_seconds
        began = time.perf_counter()
        for rows, forecast in in_large_parts(loop.forecast(stream, self.panel, self.bases)):
            self.seconds[name] += time.perf_counter() - began
            actual = stream.store.tensor(self.truth.targets(rows))
            actual[forecast.status == Status.BASE_FAILED] = torch.nan
            board.add(self.truth, rows, forecast.mean, forecast.quantiles, actual)
            if stream is self.stream:
                self._observe(rows, forecast, actual)
            self.bar.scored(len(rows))
            yield rows, forecast
            began = time.perf_counter()
        self.seconds[name] -= self.base_seconds

    def result(self, predictor: TTAPredictor, source: Source, metric: str) -> BacktestResult:
        panel = self.panel
        grid = source.grid
        zone = source.layout.zone
        columns = dict[str, np.ndarray]()
        forecasts = None
        if self.kept:
            columns = self.kept | {"actual": self.truth.targets(slice(None))}
            columns |= {"series": panel.requests.series, "moment": self.truth.moment}
            forecasts = source.layout.table(
                panel, grid, columns, predictor.settings.quantile_levels, self.lead_time
            )
        steps = self.truth.steps
        shares = self.shares / np.bincount(self.truth.moment)[:, None]
        cutoffs = grid.stamps(steps, np.full(len(steps), panel.phase.min()), zone)
        return BacktestResult(
            predictor,
            metric,
            forecasts,
            pd.Series({BASE: self.base_seconds} | self.seconds),
            pd.Series(self.statuses, [status.label for status in Status]),
            weights_table(self.stream, shares).set_axis(cutoffs),
            pd.Series(self.failures, self.bases.several),
            {name: self.boards[name] for name in (BASE, *self.seconds, *self.alone, NAIVE)},
            pd.Index([key.name for key in panel.keys], name="series", tupleize_cols=False),
            pd.RangeIndex(self.lead_time + 1, self.horizon + 1, name="lead"),
            self.truth.groups.by_series,
            {name: grouping.labels for name, grouping in self.truth.groups.by_row.items()},
            cutoffs,
            int((np.searchsorted(steps, steps + self.horizon) - np.arange(len(steps))).max()),
            self._correlation(),
            self.last_windows,
            columns,
        )

    def _board(self) -> Scoreboard:
        return Scoreboard(self.stream.metrics.scorer, self.truth)

    def _correlation(self) -> float:
        season = self.stream.task.season
        span = int(np.ptp(self.truth.steps)) + self.horizon
        history = self.truth.latest(luck.MOST_SERIES, min(4096, max(256, 8 * season, 8 * span)))
        return luck.correlation(history, season, span)

    def _observe(self, rows: np.ndarray, forecast: AdaptedForecast, actual: torch.Tensor) -> None:
        stream = self.stream
        season = self.stream.task.season
        self.boards[BASE].add(self.truth, rows, forecast.base_mean, forecast.base_quantiles, actual)
        if forecast.lineup is not None:
            for name, each in zip(
                (AVERAGE, *self.bases.several), forecast.lineup.average_and_each(), strict=True
            ):
                self.boards[name].add(self.truth, rows, each.mean, quantiles_of(each), actual)
            self.failures += forecast.lineup.failed.sum(0).cpu().numpy()
        past = stream.store.tensor(self.truth.around(rows, 1 - season, 0))
        if past.isnan().any():
            past = stream.store.tensor(self.truth.around(rows, 1 - max(4 * season, 512), 0))
        naive = repeat_season(past, season, self.horizon)[:, self.lead_time :]
        self.boards[NAIVE].add(
            self.truth, rows, naive, naive[..., None].expand_as(forecast.quantiles), actual
        )
        self.statuses += np.bincount(forecast.status.cpu().numpy(), minlength=len(Status))
        if forecast.shares is not None:
            np.add.at(self.shares, self.truth.moment[rows], forecast.shares.cpu().numpy())
        self._keep_last_windows(rows, forecast)

    def _keep_last_windows(self, rows: np.ndarray, forecast: AdaptedForecast) -> None:
        """Each series' last forecast and the actuals around it, for the plots."""
        series = self.panel.requests.series
        scorer = self.boards[BASE].scorer
        last = np.flatnonzero(np.searchsorted(series, series[rows], "right") == rows + 1).tolist()
        if last:
            interval = [scorer.low, scorer.high]
            found = {
                BASE: forecast.base_mean[last],
                f"{BASE} interval": forecast.base_quantiles[last][..., interval],
            }
            found |= {
                ADAPTED: forecast.mean[last],
                f"{ADAPTED} interval": forecast.quantiles[last][..., interval],
            }
            columns = {name: column.cpu().numpy() for name, column in found.items()}
            columns["actual"] = self.truth.around(rows[last], 1 - max(2 * self.horizon, 24), self.horizon)
            for name, column in columns.items():
                if name not in self.last_windows:
                    self.last_windows[name] = np.full((len(self.panel.keys), *column.shape[1:]), np.nan)
                self.last_windows[name][series[rows[last]]] = column


def _named(
    choices: Sequence[AdapterChoice] | Mapping[str, AdapterChoice], bases: Sequence[str]
) -> Mapping[str, AdapterChoice]:
    if not isinstance(choices, Mapping):
        listed = [choices] if isinstance(choices, str) else choices
        choices = {choice if isinstance(choice, str) else type(choice).__name__: choice for choice in listed}
        if len(choices) < len(listed):
            raise ValueError(
                "Two compared adapters have one name: pass compare as a dict of names and adapters."
            )
    if taken := {*FORECASTS, *(bases if len(bases) > 1 else ())} & set(choices):
        raise ValueError(f"The name {taken.pop()!r} is taken: choose another for the compared adapter.")
    return choices


def _rolling(
    stream: Stream, source: Source, panel: Panel, n_windows: int | None, start: Any, step: int | None
) -> Panel:
    """The panel with the backtest's requests. Every window lies within its series."""
    horizon = stream.task.horizon
    (first, end) = panel.span
    earliest = first
    last = end - horizon
    recorded = step is None and stream.bases.recorded(panel, source.grid, first, last) is not None
    step = step or stream.task.prediction_length
    if start is not None:
        start_step, start_phase = source.grid.locate(source.layout.times(start, source.grid))
        earliest = start_step - 1 - stream.task.lead_time + (panel.phase < start_phase)
        last = last if recorded else last - (last - earliest) % step
    elif n_windows is not None and not recorded:
        earliest = last - (n_windows - 1) * step
    elif not recorded:
        earliest = np.minimum(last, end - ((end - first + 1) * DEFAULT_SHARE).astype(np.int64))
    earliest = np.maximum(earliest, first)
    records = stream.bases.recorded(panel, source.grid, earliest, last) if recorded else None
    panel = records or stream.bases.rolling(panel, earliest, last, step)
    if n_windows is not None:
        panel = panel.some_requests(n_windows, last=start is None)
    if not len(panel.requests):
        where = "" if start is None else f" from {start} on"
        subject = "recorded forecast is" if recorded else "series has a history"
        raise NoWindowError(f"No {subject} followed by a whole horizon of {horizon} steps{where}.")
    return panel
