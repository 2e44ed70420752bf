"""The loop's input: values as they become known, and the cutoffs to forecast from."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..arrays import NEVER, ranges

WHOLE_HISTORY = 2**40


class SeriesKey(NamedTuple):
    id: Hashable
    channel: int | None = None
    """The row of a multivariate entry."""

    def order(self) -> tuple[bool, str, int]:
        """A sort key that does not depend on the order of the input."""
        return self.channel is not None, repr(self.id), self.channel or 0


@dataclass(frozen=True)
class Requests:
    """One element per series and cutoff."""

    series: np.ndarray
    cutoff: np.ndarray
    begin: np.ndarray
    end: np.ndarray
    """The feed's rows ``begin:end`` become known at this cutoff."""
    visible: np.ndarray
    """How many steps the base may be shown."""
    revises: np.ndarray
    """Whether those rows change values that an earlier request of the feed revealed."""

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, rows: slice | np.ndarray) -> "Requests":
        return Requests(*(column[rows] for column in vars(self).values()))


@dataclass(frozen=True)
class Feed:
    """Rows of several series on one frequency, series by series, and what is asked of them."""

    keys: Sequence[SeriesKey]
    phase: np.ndarray
    """``(series,)``: where its time stamps fall within a step."""
    offsets: np.ndarray
    """``(series + 1,)``: series ``i`` owns the rows ``offsets[i]:offsets[i + 1]``."""
    step: np.ndarray
    value: np.ndarray
    requests: Requests

    @classmethod
    def of_rows(
        cls,
        keys: Sequence[SeriesKey],
        phase: np.ndarray,
        counts: np.ndarray,
        step: np.ndarray,
        value: np.ndarray,
    ) -> "Feed":
        """A feed with no requests yet."""
        none = np.empty(0, dtype=np.int64)
        requests = Requests(none, none, none, none, none, none.astype(bool))
        value = np.where(np.isfinite(value), value, np.nan)
        return cls(
            keys, phase, np.concatenate([[0], np.cumsum(counts)]).astype(np.int64), step, value, requests
        )

    @property
    def channels(self) -> int:
        """The channels of the first entry."""
        return max(1, sum(key.id == self.keys[0].id for key in self.keys))

    @cached_property
    def series(self) -> np.ndarray:
        """``(rows,)``: the series of each row."""
        return np.repeat(np.arange(len(self.keys)), np.diff(self.offsets))

    @cached_property
    def span(self) -> tuple[np.ndarray, np.ndarray]:
        """Each series' first and last step; ``NEVER`` if it has no rows."""
        steps, empty = np.append(self.step, NEVER), np.diff(self.offsets) == 0
        return steps[np.where(empty, -1, self.offsets[:-1])], steps[np.where(empty, -1, self.offsets[1:] - 1)]

    @cached_property
    def _sorted_rows(self) -> tuple[np.ndarray, np.ndarray]:
        steps, rank = np.unique(self.step, return_inverse=True)
        return steps, self.series * len(steps) + rank

    def rows_through(self, series: np.ndarray, step: np.ndarray) -> np.ndarray:
        """The end of the series' rows up to and including ``step``. Rows must be in time order."""
        steps, rows = self._sorted_rows
        return np.searchsorted(rows, series * len(steps) + np.searchsorted(steps, step, side="right"))

    def asking(self, series: np.ndarray, cutoff: np.ndarray) -> "Feed":
        """This feed with these requests, given series by series and in time order."""
        end = self.rows_through(series, cutoff)
        follows = np.diff(series, prepend=-1) == 0
        begin = np.where(follows, np.roll(end, 1), self.offsets[series])
        visible = np.full(len(series), WHOLE_HISTORY)
        return replace(self, requests=Requests(series, cutoff, begin, end, visible, np.zeros_like(follows)))

    def rolling(self, earliest: np.ndarray, last: np.ndarray, step: int) -> "Feed":
        """This feed with a request every ``step`` steps back from each series' ``last``."""
        count = np.maximum(0, (last - earliest) // step + 1)
        series, back = ranges(1 - count, count)
        return self.asking(series, last[series] + back * step)

    def take(self, series: np.ndarray) -> "Feed":
        """The rows of some series, with no requests."""
        counts = np.diff(self.offsets)[series]
        _, rows = ranges(self.offsets[series], counts)
        keys = [self.keys[index] for index in series]
        return Feed.of_rows(keys, self.phase[series], counts, self.step[rows], self.value[rows])

    def with_series(self, keys: Sequence[SeriesKey], phase: np.ndarray) -> "Feed":
        """This feed and further series that have no rows, with no requests."""
        counts = np.append(np.diff(self.offsets), np.zeros(len(keys)))
        return Feed.of_rows([*self.keys, *keys], np.append(self.phase, phase), counts, self.step, self.value)

    def in_row_order(self) -> "Feed":
        """The rows in time order, with no requests. A step that comes twice takes its later value."""
        order = np.lexsort((self.step, self.series))
        rows = order[np.append(np.diff(self.step[order]) | np.diff(self.series[order]), 1) != 0]
        counts = np.bincount(self.series[rows], minlength=len(self.keys))
        return Feed.of_rows(self.keys, self.phase, counts, self.step[rows], self.value[rows])

    def time_order(self) -> np.ndarray:
        """The requests by moment; within one, the members of a group adjacent and in a fixed order."""
        rank = np.argsort(sorted(range(len(self.keys)), key=lambda index: self.keys[index].order()))
        series = self.requests.series
        return np.lexsort((rank[series], self.phase[series], self.requests.cutoff))
