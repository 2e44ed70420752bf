"""The loop's input: the rows of some series, and the cutoffs to forecast them from."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ..arrays import NEVER, ranges, search_rows, without_infinities
from ..config import MOST_WINDOWS, require_count
from .covariates import CovariateValues

WHOLE_HISTORY = 2**40


class SeriesKey(NamedTuple):
    id: Hashable
    channel: int | None = None
    """The row of a multivariate entry."""

    @property
    def name(self) -> Hashable:
        """For tables: the id, with the channel if it has one."""
        return self.id if self.channel is None else f"{self.id}[{self.channel}]"


def in_order(keys: Sequence[SeriesKey]) -> list[int]:
    """The keys' positions, in an order that does not depend on that of the input."""
    ranks = [(channel is not None, repr(id), channel or 0) for id, channel in keys]
    return sorted(range(len(ranks)), key=ranks.__getitem__)


@dataclass(frozen=True)
class Requests:
    """The forecasts asked for: one element per series and cutoff."""

    series: np.ndarray
    cutoff: np.ndarray
    begin: np.ndarray
    end: np.ndarray
    """The panel's rows ``begin:end`` become known at this cutoff."""
    visible: np.ndarray
    """How many steps the base may be shown."""
    revises: np.ndarray
    """Whether it changes values that an earlier request of the panel revealed."""
    since: np.ndarray
    """The series' previous cutoff in the panel, or ``NEVER``."""

    @classmethod
    def none(cls) -> "Requests":
        empty = np.empty(0, np.int64)
        return cls(empty, empty, empty, empty, empty, empty.astype(bool), empty)

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, rows: slice | np.ndarray) -> "Requests":
        return Requests(*(column[rows] for column in vars(self).values()))


@dataclass(frozen=True)
class Panel:
    """Rows of several series on one frequency, series by series, and what is asked of them."""

    keys: Sequence[SeriesKey]
    phase: np.ndarray
    """``(series,)``: where its time stamps fall within a step."""
    offsets: np.ndarray
    """``(series + 1,)``: series ``i`` owns the rows ``offsets[i]:offsets[i + 1]``."""
    step: np.ndarray
    value: np.ndarray
    covariates: CovariateValues | None = None
    requests: Requests = field(default_factory=Requests.none)

    @classmethod
    def of_rows(
        cls,
        keys: Sequence[SeriesKey],
        phase: np.ndarray,
        counts: np.ndarray,
        step: np.ndarray,
        value: np.ndarray,
        covariates: CovariateValues | None = None,
    ) -> "Panel":
        """A panel with no requests yet. ``counts`` has each series' number of rows."""
        offsets = np.append(0, np.cumsum(counts)).astype(np.int64)
        return cls(keys, phase, offsets, step, without_infinities(value), covariates)

    @cached_property
    def channels(self) -> int:
        """The channels of the first entry."""
        return max(1, sum(key.id == self.keys[0].id for key in self.keys))

    @cached_property
    def counts(self) -> np.ndarray:
        return np.diff(self.offsets)

    @cached_property
    def series(self) -> np.ndarray:
        """``(rows,)``: the series of each row."""
        return np.repeat(np.arange(len(self.keys)), self.counts)

    @cached_property
    def span(self) -> tuple[np.ndarray, np.ndarray]:
        """Each series' first and last step; ``NEVER`` if it has no rows."""
        first, last = np.full((2, len(self.keys)), NEVER)
        filled = self.counts > 0
        first[filled] = self.step[self.offsets[:-1][filled]]
        last[filled] = self.step[self.offsets[1:][filled] - 1]
        return first, last

    @cached_property
    def owners(self) -> np.ndarray:
        """``(series,)``: its place among the covariates' owners, or -1."""
        places = {} if self.covariates is None else self.covariates.owners
        return np.array([places.get(key.id, -1) for key in self.keys], np.int64)

    def rows_through(self, series: np.ndarray, step: np.ndarray) -> np.ndarray:
        """The end of the series' rows up to and including ``step``. Rows must be in time order."""
        return search_rows(self.step, self.offsets[series], self.offsets[series + 1], step)

    def asking(self, series: np.ndarray, cutoff: np.ndarray) -> "Panel":
        """This panel with these requests, given series by series and in time order."""
        end = self.rows_through(series, cutoff)
        follows = np.diff(series, prepend=-1) == 0
        begin = np.where(follows, np.roll(end, 1), self.offsets[series])
        visible = np.full(len(series), WHOLE_HISTORY)
        since = np.where(follows, np.roll(cutoff, 1), NEVER)
        requests = Requests(series, cutoff, begin, end, visible, np.zeros_like(follows), since)
        return replace(self, requests=requests)

    def remainder(self, answered: np.ndarray) -> Requests:
        """For each series, a request for all its rows; if ``answered``, for those after its requests'."""
        begin = self.offsets[:-1].copy()
        np.maximum.at(begin, self.requests.series, self.requests.end * answered[self.requests.series])
        never = np.full(len(self.keys), NEVER)
        return Requests(np.arange(len(self.keys)), -never, begin, self.offsets[1:], -never, never > 0, never)

    def rolling(self, earliest: np.ndarray, last: np.ndarray, step: int) -> "Panel":
        """This panel with a request every ``step`` steps back from each series' ``last``."""
        count = np.maximum(0, (last - earliest) // step + 1)
        require_count("The number of windows", int(count.sum()), least=0, most=MOST_WINDOWS)
        series, back = ranges(1 - count, count)
        return self.asking(series, last[series] + back * step)

    def some_requests(self, count: int, last: bool) -> "Panel":
        """This panel with only each series' first or last requests."""
        series = self.requests.series
        place = np.arange(len(series))
        if last:
            rank = np.searchsorted(series, series, "right") - 1 - place
        else:
            rank = place - np.searchsorted(series, series)
        return self.asking(series[rank < count], self.requests.cutoff[rank < count])

    def take(self, series: np.ndarray) -> "Panel":
        """The rows of some series, with no requests."""
        _, rows = ranges(self.offsets[series], self.counts[series])
        keys = [self.keys[index] for index in series]
        return self._with_rows(keys, self.phase[series], self.counts[series], rows)

    def with_series(self, keys: Sequence[SeriesKey], phase: np.ndarray) -> "Panel":
        """This panel and further series that have no rows, with no requests."""
        counts = np.append(self.counts, np.zeros(len(keys)))
        return self._with_rows([*self.keys, *keys], np.append(self.phase, phase), counts, slice(None))

    def in_row_order(self) -> "Panel":
        """The rows in time order, with no requests. A step that comes twice takes its later value."""
        if ((np.diff(self.step) > 0) | (np.diff(self.series) > 0)).all():
            return replace(self, requests=Requests.none())
        order = np.lexsort((self.step, self.series))
        rows = order[np.append(np.diff(self.step[order]) | np.diff(self.series[order]), 1) != 0]
        counts = np.bincount(self.series[rows], minlength=len(self.keys))
        return self._with_rows(self.keys, self.phase, counts, rows)

    def _with_rows(
        self, keys: Sequence[SeriesKey], phase: np.ndarray, counts: np.ndarray, rows: np.ndarray | slice
    ) -> "Panel":
        return Panel.of_rows(keys, phase, counts, self.step[rows], self.value[rows], self.covariates)

    def time_order(self) -> np.ndarray:
        """The requests by time; at one time, the members of a group adjacent and in a fixed order."""
        rank = np.argsort(in_order(self.keys))
        series = self.requests.series
        return np.lexsort((rank[series], self.phase[series], self.requests.cutoff))
