"""Rolling evaluation: the frozen and the adapted forecast, side by side."""

import copy
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pandas as pd
import torch
from tqdm.auto import tqdm

from .adapters import AdapterChoice
from .backbones import Contexts
from .backbones.metered import Metered
from .backbones.seasonal import repeat_season
from .diagnostics.result import ADAPTED, BASE, NAIVE, BacktestResult
from .diagnostics.scoreboard import Scoreboard, Truth
from .io.reader import Source
from .predictor import TTAPredictor
from .stream.feed import Feed
from .stream.issued import Collector, Issued, Status
from .stream.loop import Stream
from .stream.settings import require_count

DEFAULT_SHARE = 0.2


def backtest(
    predictor: TTAPredictor,
    data: Any,
    *,
    n_windows: int | None = None,
    start: Any = None,
    step: int | None = None,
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
        Steps between cutoffs; by default the horizon.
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
    rivals = {name: predictor._with_adapter(choice) for name, choice in _named(compare).items()}
    predictor = copy.copy(predictor)  # calls replace the stream, so the copy shares nothing that changes
    source = predictor._read(data)
    with predictor._transaction(source) as (stream, whole):
        feed = _rolling(stream, source, whole.in_row_order(), n_windows, start, step)
        total, hidden = len(feed.requests) * (1 + len(rivals)), None if progress is None else not progress
        with (
            _Progress(total, int(feed.requests.cutoff.min()), hidden) as bar,
            closing(Metered(stream.base, bool(rivals), bar.forecast)) as base,
        ):
            runs = _Runs(stream, feed, base, bar, keep_forecasts)
            runs.run(ADAPTED, stream)
            for name, rival in rivals.items():
                with rival._transaction(source, stream.task.horizon, commit=False) as (other, _):
                    runs.run(name, other)
        stream.update(feed)
        return runs.result(predictor, source)


class _Progress(tqdm):
    """Moves with the base, which runs many windows ahead of the scoring. Warm-up is not counted."""

    def __init__(self, total: int, first_cutoff: int, hidden: bool | None) -> None:
        super().__init__(total=total, desc="backtest", unit="window", disable=hidden)
        self.first_cutoff, self.done = first_cutoff, 0

    def forecast(self, batch: Contexts) -> None:
        self.update(min(self.total - self.n, int((batch.cutoff >= self.first_cutoff).sum())))

    def scored(self, windows: int) -> None:
        self.done += windows
        self.update(max(0, self.done - self.n))


class _Runs:
    """Scores each stream's forecasts of one feed; with the first, also the base and the control."""

    def __init__(self, stream: Stream, feed: Feed, base: Metered, bar: _Progress, keep: bool) -> None:
        self.stream, self.feed, self.base, self.bar = stream, feed, base, bar
        self.truth, self.horizon = Truth(feed, stream.memory.archive.grid.metric_season), stream.task.horizon
        self.boards = {name: self._board() for name in (BASE, NAIVE)}
        self.collector = Collector(len(feed.requests), stream.settings) if keep else None
        self.seconds: dict[str, float] = {}
        self.last_windows: dict[str, np.ndarray] = {}
        self.statuses = np.zeros(len(Status), np.int64)
        self.steps, self.moment = np.unique(feed.requests.cutoff, return_inverse=True)
        self.shares = np.zeros((len(self.steps), len(stream.settings.adapters)))

    def run(self, name: str, stream: Stream) -> None:
        board, scoring = self.boards.setdefault(name, self._board()), 0.0

        def score(rows: np.ndarray, issued: Issued) -> None:
            nonlocal scoring
            began = time.perf_counter()
            actual = stream.memory.tensor(self.truth.around(rows, 1, self.horizon))
            actual[issued.status == Status.BASE_FAILED] = torch.nan
            board.add(rows, issued.mean, issued.quantiles, actual)
            if stream is self.stream:
                self._observe(rows, issued, actual)
            self.bar.scored(len(rows))
            scoring += time.perf_counter() - began

        began = time.perf_counter() - self.base.seconds
        stream.forecast(self.feed, score, source=self.base)
        self.seconds[name] = time.perf_counter() - self.base.seconds - scoring - began

    def result(self, predictor: TTAPredictor, source: Source) -> BacktestResult:
        feed, grid, zone = self.feed, source.grid, source.layout.zone
        columns, forecasts = dict[str, np.ndarray](), None
        if self.collector is not None:
            columns = self.collector.columns | {"actual": self.truth.around(slice(None), 1, self.horizon)}
            forecasts = source.layout.table(feed, grid, columns, predictor.settings.quantile_levels)
        steps, shares = self.steps, self.shares / np.bincount(self.moment)[:, None]
        cutoffs = grid.stamps(steps, np.full(len(steps), feed.phase.min()), zone)
        return BacktestResult(
            predictor,
            forecasts,
            pd.Series({BASE: self.base.seconds} | self.seconds),
            pd.Series(self.statuses, [status.label for status in Status]),
            pd.DataFrame(np.c_[shares, 1 - shares.sum(1)], cutoffs, [*self.stream.corrector.names, BASE]),
            {name: self.boards[name] for name in (BASE, *self.seconds, NAIVE)},
            cutoffs,
            self.moment,
            int((np.searchsorted(steps, steps + self.horizon) - np.arange(len(steps))).max()),
            self.last_windows,
            columns,
        )

    def _board(self) -> Scoreboard:
        return Scoreboard(self.stream.corrector.tally.scorer, self.truth, self.horizon)

    def _observe(self, rows: np.ndarray, issued: Issued, actual: torch.Tensor) -> None:
        stream, season = self.stream, self.stream.task.season
        self.boards[BASE].add(rows, issued.base_mean, issued.base_quantiles, actual)
        past = stream.memory.tensor(self.truth.around(rows, 1 - season, 0))
        if past.isnan().any():
            past = stream.memory.tensor(self.truth.around(rows, 1 - max(4 * season, 512), 0))
        naive = repeat_season(past, season, self.horizon)
        self.boards[NAIVE].add(rows, naive, naive[..., None].expand_as(issued.quantiles), actual)
        self.statuses += np.bincount(issued.status.cpu().numpy(), minlength=len(Status))
        if issued.shares is not None:
            np.add.at(self.shares, self.moment[rows], issued.shares.cpu().numpy())
        self._keep_last_windows(rows, issued)
        if self.collector is not None:
            self.collector(rows, issued)

    def _keep_last_windows(self, rows: np.ndarray, issued: Issued) -> None:
        """Each series' last forecast and the actuals around it, for the plots."""
        series, scorer = self.feed.requests.series, self.boards[BASE].scorer
        last = np.flatnonzero(np.searchsorted(series, series[rows], "right") == rows + 1)
        if len(last):
            interval = [scorer.low, scorer.high]
            found = {
                BASE: issued.base_mean[last],
                f"{BASE} interval": issued.base_quantiles[last][..., interval],
            }
            found |= {
                ADAPTED: issued.mean[last],
                f"{ADAPTED} interval": issued.quantiles[last][..., interval],
            }
            columns = {name: column.cpu().numpy() for name, column in found.items()}
            columns["actual"] = self.truth.around(rows[last], 1 - max(2 * self.horizon, 24), self.horizon)
            for name, column in columns.items():
                if name not in self.last_windows:
                    self.last_windows[name] = np.full((len(self.feed.keys), *column.shape[1:]), np.nan)
                self.last_windows[name][series[rows[last]]] = column


def _named(choices: Sequence[AdapterChoice] | Mapping[str, AdapterChoice]) -> Mapping[str, AdapterChoice]:
    if not isinstance(choices, Mapping):
        listed = [choices] if isinstance(choices, str) else choices
        choices = {choice if isinstance(choice, str) else type(choice).__name__: choice for choice in listed}
        if len(choices) < len(listed):
            raise ValueError(
                "Two compared adapters have one name: pass compare as a dict of names and adapters."
            )
    if taken := {BASE, ADAPTED, NAIVE} & set(choices):
        raise ValueError(f"The name {taken.pop()!r} is taken: choose another for the compared adapter.")
    return choices


def _rolling(
    stream: Stream, source: Source, feed: Feed, n_windows: int | None, start: Any, step: int | None
) -> Feed:
    """The feed with the backtest's requests. Every window lies within its series."""
    horizon, (first, end) = stream.task.horizon, feed.span
    earliest, last = first, end - horizon
    has_records = stream.base.backbone.cutoffs(feed.keys, source.grid) is not None
    recorded, step = has_records and step is None, step or horizon
    if start is not None:
        start_step, start_phase = source.grid.locate(source.layout.times(start))
        earliest = start_step - 1 + (feed.phase < start_phase)
        last = last if recorded else last - (last - earliest) % step
    elif n_windows is not None and not recorded:
        earliest = last - (n_windows - 1) * step
    elif not recorded:
        earliest = np.minimum(last, end - ((end - first + 1) * DEFAULT_SHARE).astype(np.int64))
    earliest = np.maximum(earliest, first)
    feed = (
        feed.rolling(earliest, last, step)
        if has_records and not recorded
        else stream.plan(feed, earliest, last, step)
    )
    if n_windows is not None:
        feed = feed.some_requests(n_windows, last=start is None)
    if not len(feed.requests):
        where = "" if start is None else f" from {start} on"
        subject = "recorded forecast is" if recorded else "series has a history"
        raise ValueError(f"No {subject} followed by a whole horizon of {horizon} steps{where}.")
    return feed
