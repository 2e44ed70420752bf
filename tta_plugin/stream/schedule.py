"""When a learner learns, and which past windows a new series replays."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..adapters import Task
from ..arrays import NEVER
from .history import MIN_OBSERVATIONS

WARMUP_POINTS = 2**19
"""What the automatic warm-up spends: windows times series times context length."""
WARMUP_WINDOWS = (8, 64)
WARMUP_HORIZONS = 8


@dataclass
class Schedule:
    """Windows with cutoffs from ``opens`` to ``closes`` form a batch, learned from at its close.

    Series have their own clocks, so time can also jump back. A jump of more than ``patience`` steps
    closes the batch; otherwise series that live in the past would never be learned from.
    """

    patience: int
    opens: int = NEVER
    closes: int = NEVER
    learned: bool = True
    batch: int = NEVER
    """The batch's name: the step at which it was meant to close."""

    def covers(self, step: int) -> bool:
        return self.opens - self.patience <= step <= self.closes

    def is_due(self, step: int) -> bool:
        return not self.learned and (step == self.closes or not self.covers(step))

    def open(self, step: int, period: int) -> None:
        self.opens, self.closes, self.learned = step, step + max(1, period), False
        self.batch = self.closes

    def close(self, step: int) -> None:
        self.closes, self.learned = min(self.closes, step), True

    @property
    def quiet_until(self) -> int:
        """The last step at which there is nothing to learn or open."""
        return self.closes if self.learned else self.closes - 1


def earliest_replay(first: np.ndarray, cutoff: np.ndarray, context_length: int) -> np.ndarray:
    """The first cutoff worth replaying: with a full context or, failing that, half of the history."""
    return first - 1 + np.maximum(MIN_OBSERVATIONS, np.minimum(context_length, (cutoff - first + 1) // 2))


def warmup_range(
    warmup: int | Literal["auto"], first: np.ndarray, cutoff: int, task: Task, veterans: int
) -> tuple[np.ndarray, int]:
    """For series that join ``veterans`` others: each one's earliest replayed cutoff, and the stride."""
    horizon, context_length = task.horizon, task.context_length
    earliest = earliest_replay(first, np.asarray(cutoff), context_length)
    if warmup == "auto":
        points = np.minimum(cutoff - first + 1, context_length).sum()
        windows = int(np.clip(WARMUP_POINTS // points, *WARMUP_WINDOWS))
        # Latecomers inherit the pool's record, so they replay only their share.
        warmup = max(2, windows * len(first) // (len(first) + veterans))
    span = min(max(WARMUP_HORIZONS * horizon, 4 * warmup), float(np.median(cutoff - earliest)))
    stride = max(1, math.floor(span / warmup))
    return np.maximum(earliest, cutoff - warmup * stride), stride
