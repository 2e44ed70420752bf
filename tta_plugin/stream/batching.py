"""A panel's cutoffs in time order, with the base running ahead of the learners.

The base is fastest on large batches, so it forecasts many cutoffs at once, and their rows are stored early.
Learners read only as far as each series' clock, so a batch gives the same result as its cutoffs one by one.
"""

from dataclasses import replace
from functools import cache

import numpy as np
from torch import Tensor

from ..adapters import Windows
from ..arrays import NEVER, batches
from ..backbones import Forecast
from ..combine.chain import FrozenForecast
from ..data.panel import Panel, Requests
from .bases import Bases
from .buffer import SLACK
from .stream import Stream

VALUES_PER_CUTOFF_BATCH = 2**22


class CutoffBatch:
    """The bases' forecasts for the requests ``start:stop``, normalised as far as the scales will last."""

    def __init__(self, stream: Stream, start: int, windows: Windows, forecasts: list[Forecast]) -> None:
        self.stream = stream
        self.start = start
        self.stop = start + len(windows)
        self.windows = windows
        self.forecasts = forecasts
        self._frozen: FrozenForecast | None = None
        self._rows = slice(0, 0)
        self._updates = 0

    def steady_until(self, position: int) -> int:
        """Normalise from this request on, unless that is done. Returns the end of what is."""
        row = position - self.start
        standings = self.stream.standings
        updates = self.stream.store.scales.updates + (0 if standings is None else standings.updates)
        if row >= self._rows.stop or self._updates != updates:
            self._rows = slice(row, self._next_rescaling(row))
            self._updates = updates
            self._frozen = self._normalise(self._rows)
        return self.start + self._rows.stop

    def frozen(self, start: int, stop: int) -> FrozenForecast:
        assert self._frozen is not None
        offset = self.start + self._rows.start
        return self._frozen[start - offset : stop - offset]

    def _normalise(self, rows: slice) -> FrozenForecast:
        windows = self.stream.store.scales.refreshed(self.windows[rows])
        return self.stream.frozen(windows, [each[rows] for each in self.forecasts])

    def _next_rescaling(self, row: int) -> int:
        """The first row for which a review may have changed a scale. A wrong guess only costs time."""
        review = self.stream.review
        step = review.closes + self.stream.review_period if review.learned else review.quiet_until
        cutoff = self.windows.cutoff.cpu().numpy()
        if step >= cutoff[-1] or not self.stream.adapts:
            return len(cutoff)
        if self.stream.standings is not None:  # any review may change a leader
            return int(np.searchsorted(cutoff, max(step, cutoff[row]), "right"))
        stale = self.stream.store.scales.is_stale(self.windows.slot[row:], self.windows.cutoff[row:])
        first = cutoff[row:][stale.cpu().numpy()].min(initial=cutoff[-1] + 1)
        return int(np.searchsorted(cutoff, max(step, first - 1), "right"))


class CutoffQueue:
    """The requests that are still to be answered. Those with one cutoff and phase form a moment."""

    def __init__(self, stream: Stream, panel: Panel, bases: Bases) -> None:
        self.stream = stream
        self.store = stream.store
        self.panel = panel
        self.bases = bases
        self.order = panel.time_order()
        self.requests = panel.requests[self.order]
        self.slots = self.store.index.find(panel.keys)
        changes = np.diff(self.requests.cutoff) | np.diff(panel.phase[self.requests.series])
        self.moments = np.concatenate([[0], np.flatnonzero(changes) + 1, [len(self.requests)]])
        self.position = 0
        self.admitted = 0
        """The requests before this one need no preparation."""
        self.stored = 0
        """The requests before this one have their rows in the store."""
        self._unstored = Requests.none()  # of the moment admitted last
        self.batch: CutoffBatch | None = None
        task = stream.task
        values_per_row = max(bases.longest_context, 4 * task.season)
        values_per_row += task.horizon * len(task.levels) * len(bases.runners)
        self.most_rows = max(1, VALUES_PER_CUTOFF_BATCH // values_per_row)
        self._series_held = len(self.store.index)

    def __bool__(self) -> bool:
        return self.position < len(self.requests)

    @property
    def step(self) -> int:
        return int(self.requests.cutoff[self.position])

    @property
    def moment(self) -> slice:
        return self._moment_from(self.position)

    def admit(self) -> Requests:
        """Register the next moment's new series and store their past. Returns their requests."""
        moment = self.requests[self.moment]
        self.stream.add_series(self.panel, self.slots, moment.series)
        self._series_held = len(self.store.index)
        self.admitted = self.moment.stop
        started = self.store.attribute("started", self.slot_of(moment)).cpu().numpy()
        self._unstored = moment[started]
        newcomers = moment[~started]
        # From its first row: a series that expired earlier in this panel starts again.
        whole = replace(
            newcomers, begin=self.panel.offsets[newcomers.series], since=np.full(len(newcomers), NEVER)
        )
        self.stream.write(self.panel, self.slots, whole)
        return newcomers

    def is_routine(self) -> bool:
        """Whether there is a next moment, and it brings no new series and repeats no forecast."""
        if not self:
            return False
        return self.position < self.admitted or bool(self._routine(self.requests[self.moment]).all())

    def repeated(self) -> Tensor:
        """The slots that have been forecast from the next moment's cutoff before."""
        moment = self.requests[self.moment]
        slot = self.slot_of(moment)
        return slot[self.stream.cache.has_cutoff(slot, self.store.tensor(moment.cutoff))]

    def reveal(self) -> Tensor:
        """Store the next moment's rows and move its series' clocks. Returns their slots."""
        moment = self.requests[self.moment]
        slot = self.slot_of(moment)
        if self.position >= self.stored:
            self.stream.write(
                self.panel, self.slots, self._unstored if self.position < self.admitted else moment
            )
            self.stored = self.admitted = self.moment.stop
        self.store.index.advance(slot, self.store.tensor(moment.cutoff))
        return slot

    def forecast(self) -> tuple[np.ndarray, FrozenForecast, Tensor]:
        """Take the requests up to the next one before which a learner is due.

        Returns their positions in the panel, the base's forecasts, and each one's ``(schedules,)`` batches.
        """
        start = self.position
        self._drop_expired()
        self._open_batches(start)
        if self.batch is None or start >= self.batch.stop:
            self.batch = self._run_base()
        limit = self.batch.steady_until(start)
        names = np.empty((limit - start, len(self.stream.schedules)), np.int64)
        stop = start
        while stop < limit and not any(
            each.is_due(self.requests.cutoff[stop]) for each in self.stream.schedules
        ):
            self._open_batches(stop)
            end = min(limit, self._after(self.stream.quiet_until))
            names[stop - start : end - start] = [schedule.batch for schedule in self.stream.schedules]
            stop = end
        frozen = self.batch.frozen(start, stop)
        self.store.index.advance(frozen.windows.slot, frozen.windows.cutoff)
        self.position = stop
        return self.order[start:stop], frozen, self.store.tensor(names[: stop - start])

    def skip(self) -> np.ndarray:
        """Pass over the next moment. Returns its positions in the panel."""
        moment = self.moment
        self.position = moment.stop
        return self.order[moment]

    def slot_of(self, requests: Requests) -> Tensor:
        return self.store.tensor(self.slots[requests.series])

    def windows(self, rows: slice) -> Windows:
        requests = self.requests[rows]
        slot = self.slot_of(requests)
        cutoff = self.store.tensor(requests.cutoff)
        delay = self.store.delay(slot, cutoff)
        return self.store.windows(
            slot, cutoff, cutoff, visible=self.store.tensor(requests.visible), delay=delay
        )

    def _run_base(self) -> CutoffBatch:
        start = self.position
        if self.stored == self.moment.stop:
            stop = self._reach()
            self.stream.write(self.panel, self.slots, self.requests[self.stored : stop])
            self.stored = self.admitted = stop
        windows = self.windows(slice(start, min(self.stored, start + 2 * self.most_rows)))
        if len(windows) > self.most_rows:  # one moment is too large, and goes in parts
            windows = self._first_part(windows)
        return CutoffBatch(self.stream, start, windows, self.bases.forecast(windows))

    def _first_part(self, windows: Windows) -> Windows:
        reads_group = any(expert.adapter.reads_group for expert in self.stream.experts)
        needs_group = reads_group or self.stream.reconciler is not None
        label = windows.group if needs_group else self.bases.window_numbers(windows)
        part = batches(label, self.most_rows)[0]
        if part.stop == len(windows) and self.position + part.stop < self.stored:  # a group runs on
            return self._first_part(self.windows(slice(self.position, self.stored)))
        return windows[part]

    def _reach(self) -> int:
        """How far the requests after the stored ones can be stored now, in whole moments."""
        stop = min(self._after(self.step + SLACK), self.position + self.most_rows)
        if stop <= self.stored:
            return self.stored
        rest = self.requests[self.stored : stop]
        # Once learners run, a request is stored early only if that changes nothing that they can read:
        # its rows are all new, and they push no old ones out.
        known = self.store.index.peek("known")[self.slot_of(rest)].cpu().numpy()
        harmless = (rest.since != NEVER) & (rest.cutoff <= known + SLACK)
        joins = self._routine(rest) & ~rest.revises & (harmless | (rest.cutoff <= self.stream.quiet_until))
        if not joins.all():
            stop = self.stored + int(joins.argmin())
        return int(self.moments[np.searchsorted(self.moments, stop, "right") - 1])

    def _routine(self, requests: Requests) -> np.ndarray:
        slot = self.slot_of(requests)
        repeats = self.stream.cache.has_cutoff(slot, self.store.tensor(requests.cutoff))
        return ((slot >= 0) & self.store.index.peek("started")[slot] & ~repeats).cpu().numpy()

    def _drop_expired(self) -> None:
        """If series have expired, look the slots up again. One that comes back ends what was prepared."""
        if len(self.store.index) == self._series_held:
            return
        self._series_held = len(self.store.index)
        self.slots = self.store.index.find(self.panel.keys)
        if (self.slots[self.requests.series[self.position : self.stored]] < 0).any():
            self.stored = self.admitted = self.moment.stop
            self.batch = None

    def _open_batches(self, position: int) -> None:
        windows = cache(lambda: self.windows(self._moment_from(position)))
        self.stream.open_batches(int(self.requests.cutoff[position]), windows)

    def _moment_from(self, position: int) -> slice:
        return slice(position, int(self.moments[np.searchsorted(self.moments, position, "right")]))

    def _after(self, step: int) -> int:
        return int(np.searchsorted(self.requests.cutoff, step, "right"))
