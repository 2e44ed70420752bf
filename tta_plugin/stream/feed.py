"""The loop's input: values as they become known, and the cutoffs to forecast from."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ..arrays import NEVER, ranges
from ..keys import SeriesKey, in_order
from .settings import MOST_WINDOWS, require_count

WHOLE_HISTORY = 2**40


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
    """Whether it changes values that an earlier request of the feed revealed."""
    since: np.ndarray
    """The series' previous cutoff in the feed, or ``NEVER``."""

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
    supply: "Supply | None" = None
    """Its covariates."""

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
        requests = Requests(none, none, none, none, none, none.astype(bool), none)
        value = np.asarray(value, float)
        if np.isinf(value).any():
            value = np.where(np.isinf(value), np.nan, value)
        return cls(
            keys, phase, np.concatenate([[0], np.cumsum(counts)]).astype(np.int64), step, value, requests
        )

    @cached_property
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
        first, last = np.full((2, len(self.keys)), NEVER)
        filled = np.diff(self.offsets) > 0
        first[filled], last[filled] = (
            self.step[self.offsets[:-1][filled]],
            self.step[self.offsets[1:][filled] - 1],
        )
        return first, last

    def rows_through(self, series: np.ndarray, step: np.ndarray) -> np.ndarray:
        """The end of the series' rows up to and including ``step``. Rows must be in time order."""
        low, high = self.offsets[series], self.offsets[series + 1]
        for _ in range(int((high - low).max(initial=0)).bit_length()):  # bisect all at once
            middle = (low + high) // 2
            within = (middle < high) & (self.step.take(middle, mode="clip") <= step)
            low, high = np.where(within, middle + 1, low), np.where(within, high, middle)
        return low

    def asking(self, series: np.ndarray, cutoff: np.ndarray) -> "Feed":
        """This feed with these requests, given series by series and in time order."""
        end = self.rows_through(series, cutoff)
        follows = np.diff(series, prepend=-1) == 0
        begin = np.where(follows, np.roll(end, 1), self.offsets[series])
        visible = np.full(len(series), WHOLE_HISTORY)
        since = np.where(follows, np.roll(cutoff, 1), NEVER)
        requests = Requests(series, cutoff, begin, end, visible, np.zeros_like(follows), since)
        return replace(self, requests=requests)

    def remainder(self, answered: np.ndarray) -> Requests:
        """For each series, a request for all its rows; if ``answered``, for those after its requests'."""
        series, begin, asked = np.arange(len(self.keys)), self.offsets[:-1].copy(), self.requests
        np.maximum.at(begin, asked.series, asked.end * answered[asked.series])
        since = np.full(len(series), NEVER)
        return Requests(series, -since, begin, self.offsets[1:], -since, since > 0, since)

    def rolling(self, earliest: np.ndarray, last: np.ndarray, step: int) -> "Feed":
        """This feed with a request every ``step`` steps back from each series' ``last``."""
        count = np.maximum(0, (last - earliest) // step + 1)
        require_count("The number of windows", int(count.sum()), least=0, most=MOST_WINDOWS)
        series, back = ranges(1 - count, count)
        return self.asking(series, last[series] + back * step)

    def some_requests(self, count: int, last: bool) -> "Feed":
        """This feed with only each series' first or last requests."""
        series, place = self.requests.series, np.arange(len(self.requests))
        rank = (
            np.searchsorted(series, series, "right") - 1 - place
            if last
            else place - np.searchsorted(series, series)
        )
        return self.asking(series[rank < count], self.requests.cutoff[rank < count])

    def take(self, series: np.ndarray) -> "Feed":
        """The rows of some series, with no requests."""
        counts = np.diff(self.offsets)[series]
        _, rows = ranges(self.offsets[series], counts)
        keys = [self.keys[index] for index in series]
        return self._with_rows(keys, self.phase[series], counts, rows)

    def with_series(self, keys: Sequence[SeriesKey], phase: np.ndarray) -> "Feed":
        """This feed and further series that have no rows, with no requests."""
        counts = np.append(np.diff(self.offsets), np.zeros(len(keys)))
        return self._with_rows([*self.keys, *keys], np.append(self.phase, phase), counts, slice(None))

    def in_row_order(self) -> "Feed":
        """The rows in time order, with no requests. A step that comes twice takes its later value."""
        if ((np.diff(self.step) > 0) | (np.diff(self.series) > 0)).all():
            return self._with_rows(self.keys, self.phase, np.diff(self.offsets), slice(None))
        order = np.lexsort((self.step, self.series))
        rows = order[np.append(np.diff(self.step[order]) | np.diff(self.series[order]), 1) != 0]
        counts = np.bincount(self.series[rows], minlength=len(self.keys))
        return self._with_rows(self.keys, self.phase, counts, rows)

    def _with_rows(
        self, keys: Sequence[SeriesKey], phase: np.ndarray, counts: np.ndarray, rows: np.ndarray | slice
    ) -> "Feed":
        feed = Feed.of_rows(keys, phase, counts, self.step[rows], self.value[rows])
        return replace(feed, supply=self.supply)

    def time_order(self) -> np.ndarray:
        """The requests by moment; within one, the members of a group adjacent and in a fixed order."""
        rank = np.argsort(in_order(self.keys))
        series = self.requests.series
        return np.lexsort((rank[series], self.phase[series], self.requests.cutoff))


@dataclass(frozen=True)
class Track:
    """One covariate's values, series by series in the order in which they become known."""

    releases: Feed
    """Its ``step`` is the first cutoff at which a value is known."""
    step: np.ndarray
    """``(rows,)``: the step that the value belongs to."""

    @classmethod
    def of(
        cls, owners: int, owner: np.ndarray, release: np.ndarray, step: np.ndarray, value: np.ndarray
    ) -> "Track":
        order = np.lexsort((release, owner))
        keys, counts = [SeriesKey(None)] * owners, np.bincount(owner, minlength=owners)
        return cls(Feed.of_rows(keys, np.zeros(owners), counts, release[order], value[order]), step[order])


@dataclass(frozen=True)
class Supply:
    """The covariates that come with a call. The channels of a multivariate entry share theirs."""

    owners: Mapping[Hashable, int]
    """Each id's series in the tracks, and its place in the static columns."""
    tracks: Mapping[str, Track]
    static: Mapping[str, np.ndarray]
