"""Closed-form adapters: ridge regressions of the series' future, and of the base's residual."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...arrays import NEVER, batches, sum_by
from ...state import State
from ..protocol import Adapter, Proposal, require_positive
from ..windows import ERROR_LIMIT, Feedback, Task, Windows
from . import regression
from .features import BY_LEAD, COMMON, Features, seasonal_features

ROWS_PER_BATCH = 2048
SERIES_PER_FIT = 1024
"""In a larger panel, the first series are fitted before the pool has heard the last."""
STUDY_WINDOWS = 12_000
STUDY_WINDOWS_PER_SERIES = 128
STUDY_STRIDE = 4
"""One study draws about this many windows in all, at least this many a series, at most one per stride."""


@dataclass(frozen=True, kw_only=True)
class _Ridge(Adapter):
    """What both ridges share: the settings, the features and the training.

    Parameters
    ----------
    penalty
        How strongly the pooled weights are drawn to zero, in independent observations.
    pooling
        How strongly each series' weights are drawn to the pooled ones, likewise. ``None`` pools fully.
    half_life
        The steps after which an observation counts half.
    """

    reads_group = False

    penalty: float = 10.0
    pooling: float | None = 30.0
    half_life: float = 16_000.0

    def __post_init__(self) -> None:
        require_positive(self, "penalty", "pooling", "half_life")

    def period(self, windows: Windows) -> int:
        return max(48, windows.task.horizon // 2, windows.task.season)

    @abstractmethod
    def _problem(
        self, windows: Windows, features: Features, leads: Tensor | slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The regressors by lead, the common ones, and the forecast that the regression adds to."""

    def propose(self, state: State, windows: Windows) -> Proposal:
        if not state["pooled_sums"][:, -1, -1].any():
            return Proposal(windows.frozen)
        features = Features(*windows.precomputed(seasonal_features))
        by_lead, common, origin = self._problem(windows, features, slice(None))
        # The history was studied with no delay, but the errors were learned from with theirs.
        further = windows.delay if not self.learns_from_errors and windows.delay.any() else None
        return Proposal(origin + regression.predict(state, windows.slot, by_lead, common, further))

    def _train(
        self, state: State, task: Task, examples: Iterator[tuple[Windows, Tensor, Tensor]], steps: Tensor
    ) -> None:
        """Learn from batches of windows, their targets and their worth. A series has ``steps`` in all."""
        state["pooled_sums"] *= 0.5 ** (steps.float().mean() / self.half_life)
        before = state["pooled_weights"]
        waiting = list[regression.News]()
        horizon = task.horizon
        for windows, target, worth in examples:
            leads = regression.lead_blocks(horizon, steps.device)[2]
            features = seasonal_features(windows, leads)
            by_lead, common, origin = self._problem(windows, features, leads)
            weight = worth * 0.4 / (features.volatility[:, 0] + 0.1)  # so that calm spells are heard too
            target = (target[:, leads] - origin).clamp(-ERROR_LIMIT, ERROR_LIMIT)
            slots, index = windows.slot.unique_consecutive(return_inverse=True)
            sums = regression.moments(by_lead, common, target, weight, index, len(slots))
            state["pooled_sums"] += sums.sum(0) / len(steps) ** 0.5
            keep = 0.5 ** (sum_by(index, worth, len(slots)) / self.half_life)
            waiting.append(regression.News(slots, sums, keep))
            if sum(len(news.slots) for news in waiting) >= SERIES_PER_FIT:
                self._fit(state, waiting, before, horizon)
        self._fit(state, waiting, before, horizon)

    def _fit(self, state: State, waiting: list[regression.News], before: Tensor, horizon: int) -> None:
        """Refit the pool, whose weights were ``before``, and the waiting series. Empties the list."""
        regression.fit_pool(state, horizon, self.penalty)
        if self.pooling is not None:
            for part in waiting:
                regression.fit_series(state, part, state["pooled_weights"] - before, horizon, self.pooling)
        waiting.clear()


@dataclass(frozen=True, kw_only=True)
class HistoryRidge(_Ridge):
    """Forecasts from seasonal profiles and recent departures from them, without the base.

    It learns from all the history that a series arrives with.
    """

    learns_from_errors = False

    def start(self, task: Task) -> State:
        shared, own = regression.start_regression(task.horizon, BY_LEAD + COMMON, self.pooling is not None)
        return State(shared, own | {"studied": torch.tensor(NEVER)})

    def study(self, state: State, series: Windows) -> None:
        horizon = series.task.horizon
        unread = series.length - horizon - (2 * series.season + 48).minimum((series.length - horizon) // 2)
        steps = unread.minimum(series.cutoff - state["studied"][series.slot])
        counts = steps // (series.season // 8).clamp(min=STUDY_STRIDE)
        ready = series.usable & (counts > 0)
        series = series[ready]
        steps = steps[ready]
        counts = counts[ready]
        if not len(series):
            return
        state["studied"][series.slot] = series.cutoff
        counts = counts.clamp(max=max(STUDY_WINDOWS_PER_SERIES, STUDY_WINDOWS // len(series)))

        def examples() -> Iterator[tuple[Windows, Tensor, Tensor]]:
            owners = torch.repeat_interleave(counts)
            places = (counts.cumsum(0) - 1)[owners] - torch.arange(len(owners), device=owners.device)
            for rows in batches(owners, ROWS_PER_BATCH):
                owner = owners[rows]
                place = places[rows]
                stride = steps[owner].double() / counts[owner]
                # One window in each stride, at a golden-ratio offset so that no phase is favoured.
                back = ((place + (place + series.cutoff[owner]) * 61_803 % 100_000 / 100_000) * stride).long()
                ended = series[owner].earlier(back)
                yield ended.earlier(horizon), ended.past(horizon), stride.float()

        self._train(state, series.task, examples(), steps)

    def _problem(
        self, windows: Windows, features: Features, leads: Tensor | slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        return features.by_lead, features.common, features.level


@dataclass(frozen=True, kw_only=True)
class ResidualRidge(_Ridge):
    """Forecasts the base's residual from the same features, the frozen forecast and its spread."""

    def start(self, task: Task) -> State:
        return State(
            *regression.start_regression(task.horizon, BY_LEAD + 3 + COMMON, self.pooling is not None)
        )

    def learn(self, state: State, feedback: Feedback) -> None:
        rows = (feedback.matured & feedback.informative).nonzero()[:, 0]
        if not len(rows):
            return
        batch = feedback[rows[feedback.slot[rows].argsort(stable=True)]]
        target = torch.where(batch.revealed, batch.frozen + batch.residual, torch.nan)
        worth = batch.gap.clamp(max=max(8, batch.task.horizon // 2)).float()
        slots, index = batch.slot.unique(return_inverse=True)
        examples = ((batch[rows], target[rows], worth[rows]) for rows in batches(index, ROWS_PER_BATCH))
        self._train(state, batch.task, examples, sum_by(index, worth, len(slots)))

    def _problem(
        self, windows: Windows, features: Features, leads: Tensor | slice
    ) -> tuple[Tensor, Tensor, Tensor]:
        frozen = windows.frozen[:, leads]
        of_base = torch.cat([(frozen - features.level)[..., None], windows.spread[:, leads]], 2)
        return (
            torch.cat([features.by_lead, of_base.clamp(-ERROR_LIMIT, ERROR_LIMIT)], 2),
            features.common,
            frozen,
        )
