"""The one loop. For each cutoff, in time order: reveal, learn, forecast, correct, record."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from torch import Tensor

from ..adapters import Task, Windows
from ..arrays import NEVER, batches
from ..backbones import Forecast
from ..backbones.runner import Runner
from ..combine.samples import move_samples
from ..covariates import Covariates
from ..grid import Grid
from ..state import State
from .corrector import Corrector
from .feed import Feed, Requests
from .issued import Issued
from .memory import Memory
from .schedule import warmup_range
from .settings import LARGEST_STATE_GB, MOST_SERIES, Settings, require_count
from .stretch import Stretch, most_rows, stretch_end

Sink = Callable[[np.ndarray, Issued], None]
"""Takes the positions of some of a feed's requests, and their forecasts."""
Mode = Literal["live", "prior", "replay"]
"""Forecasts that a user asked for, those of ``fit``, and those of a new series' warm-up."""


class Stream:
    """Everything that a predictor has seen and learned.

    Requests are issued in stretches: runs of cutoffs that the base forecasts in one batch. A stretch equals
    its cutoffs taken one by one.
    """

    def __init__(
        self, base: Runner, settings: Settings, grid: Grid, season: int, covariates: Covariates
    ) -> None:
        self.base, self.settings = base, settings
        self.task = Task(
            base.horizon, base.context_length, base.levels, season, grid.cycle, settings.seed, base
        )
        self.memory = Memory(self.task, settings, grid, covariates, base.device)
        self.corrector = Corrector(settings, self.task, self.memory)

    def states(self) -> dict[str, State]:
        """Every state that has a row per slot."""
        return self.memory.states() | self.corrector.states()

    def plan(
        self, feed: Feed, earliest: np.ndarray, last: np.ndarray, step: int, base: Runner | None = None
    ) -> Feed:
        """The feed with a request every ``step`` steps in this range, or at each recorded cutoff."""
        recorded = (base or self.base).backbone.cutoffs(feed.keys, self.memory.archive.grid)
        if recorded is not None:
            series, cutoff = recorded
            within = (earliest[series] <= cutoff) & (cutoff <= last[series])
            return feed.asking(series[within], cutoff[within])
        if self.base.backbone.channels and (earliest <= last).any():  # its series start together
            earliest = np.maximum(earliest, earliest[earliest <= last].max())
        return feed.rolling(earliest, last, step)

    def forecast(self, feed: Feed, sink: Sink, samples: bool = False, source: Runner | None = None) -> None:
        """Answer the feed's requests, with frozen forecasts from ``source``: by default, the base."""
        self.memory.require_in_time(feed)
        self._run(feed, sink, "live", source or self.base, samples)

    def fit(self, feed: Feed) -> None:
        """Answer the feed's requests as prior knowledge: with no warm-up, and learning all at the end."""
        self._run(feed, _discard, "prior", self.base)
        if len(feed.requests):
            self.corrector.learn(int(feed.requests.cutoff.max()), now=True)

    def update(self, feed: Feed) -> None:
        """Reveal the rows beyond the feed's answered requests. They are learned from at the next forecast."""
        slots = self.memory.roster.find(feed.keys)
        rest = feed.remainder(answered=slots >= 0)
        self._register(feed, slots, np.flatnonzero(slots < 0))
        memory, slot = self.memory, self.memory.tensor(slots)
        memory.store(feed, slots, rest)
        memory.roster.advance(slot, memory.history["end"][slot])

    def restart(self) -> None:
        """For a stream that holds history alone: make room for its series, and have each warm up again."""
        roster = self.memory.roster
        self._grow()
        self.memory.history.forget_scales()
        roster["started"][:], roster["frontier"][...] = False, NEVER

    def forget(self, ids: Sequence[Hashable]) -> None:
        self._remove(self.memory.tensor(self.memory.roster.slots_of(ids)).long())

    def _run(self, feed: Feed, sink: Sink, mode: Mode, source: Runner, samples: bool = False) -> None:
        memory, order = self.memory, feed.time_order()
        requests, slots = feed.requests[order], memory.roster.find(feed.keys)
        moments = np.flatnonzero(np.diff(requests.cutoff) | np.diff(feed.phase[requests.series])) + 1
        moments = np.concatenate([[0], moments, [len(requests)]])

        start = 0
        while start < len(requests):
            stop = int(moments[np.searchsorted(moments, start, side="right")])
            warmed = self._reveal(feed, slots, requests[start:stop], source, mode)
            windows = self._windows(slots, requests[start:stop])
            memory.roster.advance(windows.slot, windows.cutoff)
            if mode != "replay" and self._is_retry(windows, source):
                issued = memory.latest.recall(windows.slot)
                if samples:
                    issued = _with_samples(issued, source.forecast(windows.shown()))
                sink(order[start:stop], issued)
            else:
                self._learn(slots, windows, mode, warmed)
                if (end := stretch_end(self.corrector, requests, slots, moments, start, stop)) > stop:
                    memory.store(feed, slots, requests[stop:end])
                    windows, stop = self._windows(slots, requests[start:end]), end
                self._issue(windows, order[start:stop], sink, mode, source, samples)
            start = stop

    def _is_retry(self, windows: Windows, source: Runner) -> bool:
        """Whether all these forecasts were issued already, from the same input."""
        latest = self.memory.latest
        if not latest.holds(windows.slot, windows.cutoff, self._shown(windows)):
            return False
        return source is self.base or latest.came_from(windows.slot, source.forecast(windows.shown()))

    def _learn(self, slots: np.ndarray, windows: Windows, mode: Mode, warmed: bool) -> None:
        """All that happens between revealing a moment and forecasting from it."""
        roster, slot, step = self.memory.roster, windows.slot, int(windows.cutoff[0])
        for ledger in self.corrector.ledgers().values():
            ledger.withdraw(slot, step)
        newcomers = slot[~roster["started"][slot]]
        roster["started"][slot] = True
        self.corrector.welcome(newcomers)
        if self.corrector.learn(step, now=warmed) and mode != "replay":
            self._expire(slots)
        self.corrector.open_batches(step, lambda: self.memory.on_current_scale(windows))

    def _issue(
        self, stretch: Windows, order: np.ndarray, sink: Sink, mode: Mode, source: Runner, samples: bool
    ) -> None:
        """Forecast, correct and record. Only a single moment can be so large that it goes in parts."""
        whole = any(adapter.reads_group for adapter in self.settings.adapters)
        for part in batches(stretch.group if whole else stretch.base_windows(), most_rows(self.task)):
            base = source.forecast(stretch[part].shown())
            for rows, windows, issued in Stretch(self.corrector, stretch[part], base, mode != "replay"):
                if mode != "replay":
                    self._record(windows, issued, mode)
                sink(order[part][rows], _with_samples(issued, base[rows]) if samples else issued)

    def _record(self, windows: Windows, issued: Issued, mode: Mode) -> None:
        roster, latest, tally = self.memory.roster, self.memory.latest, self.corrector.tally
        if mode == "live":
            replaced = windows.slot[latest["cutoff"][windows.slot] == windows.cutoff]
            if len(replaced):
                tally.count(replaced, latest["status"][replaced], sign=-1)
            tally.count(windows.slot, issued.status)
            if self.settings.adapters:
                tally.keep(windows, issued, len(roster))
            roster["frontier"].clamp_(min=windows.cutoff[-1])
        latest.store(windows.slot, windows.cutoff, self._shown(windows), issued)

    def _reveal(self, feed: Feed, slots: np.ndarray, head: Requests, source: Runner, mode: Mode) -> bool:
        """Store a moment's rows, and replay the past of its new series. Returns whether any was replayed."""
        if mode == "replay":
            return False
        memory, series = self.memory, head.series
        self._register(feed, slots, series[slots[series] < 0])
        joins = ~memory.roster["started"][memory.tensor(slots[series])].cpu().numpy()
        # From its first row: a series that expired earlier in this feed starts again.
        from_first = replace(head, begin=feed.offsets[series], since=np.full(len(head), NEVER))
        memory.store(feed, slots, from_first[joins])
        warms = joins.any() and mode == "live" and self.settings.warmup and self.settings.adapters
        warmed = bool(warms) and self._warm_up(feed, slots, head[joins], source)
        memory.store(feed, slots, head[~joins])
        return warmed

    def _warm_up(self, feed: Feed, slots: np.ndarray, joining: Requests, source: Runner) -> bool:
        """Replay the past from ``source`` or, if it has none of it, from the base."""
        memory = self.memory
        slot, cutoff = memory.tensor(slots[joining.series]), int(joining.cutoff[0])
        first = memory.history.oldest(slot, memory.history["end"][slot]).cpu().numpy()
        earliest, stride = warmup_range(
            self.settings.warmup, first, cutoff, self.task, len(memory.roster.started)
        )
        keys = [feed.keys[index] for index in joining.series]
        blank = replace(feed.take(joining.series[:0]), supply=None).with_series(
            keys, feed.phase[joining.series]
        )
        for runner in dict.fromkeys([source, self.base]):
            if runner.backbone.cutoffs(keys, memory.archive.grid) is None:
                past = self.plan(blank, earliest, np.full(len(keys), cutoff - stride), stride, runner)
            else:  # recorded forecasts cost nothing to replay
                past = self.plan(blank, first, np.full(len(keys), cutoff - 1), 1, runner)
                if self.settings.warmup != "auto":
                    past = past.some_requests(self.settings.warmup, last=True)
            if len(past.requests):
                break
        memory.roster["known"][slot] = NEVER
        self._run(past, _discard, "replay", runner)
        return len(past.requests) > 0

    def _register(self, feed: Feed, slots: np.ndarray, series: np.ndarray) -> None:
        if len(series):
            require_count("The number of series", len(self.memory.roster) + len(series), most=MOST_SERIES)
            slots[series] = self.memory.roster.add([feed.keys[index] for index in series], feed.phase[series])
            self._grow()

    def _grow(self) -> None:
        states, slots = self.states().values(), len(self.memory.roster.keys)
        size = slots * sum(row.nbytes for state in states for row in state.initial_rows.values())
        require_count(f"The state of {slots:,} series in GB", size // 10**9, least=0, most=LARGEST_STATE_GB)
        for state in states:
            state.grow(slots)

    def _expire(self, slots: np.ndarray) -> None:
        """Age the stream by one review and forget the series that have been silent too long."""
        roster = self.memory.roster
        silent = roster.silences() >= self.settings.expire_after
        roster["age"].add_(self.corrector.review_period)
        if silent.any():
            self._remove(silent.nonzero()[:, 0])
            slots[np.isin(slots, silent.nonzero()[:, 0].cpu().numpy())] = -1

    def _remove(self, slots: Tensor) -> None:
        self.corrector.forget(slots)
        self.memory.roster.remove(slots)
        for state in self.states().values():
            state.clear(slots)

    def _windows(self, slots: np.ndarray, requests: Requests) -> Windows:
        slot, cutoff, visible = map(
            self.memory.tensor, (slots[requests.series], requests.cutoff, requests.visible)
        )
        return self.memory.windows(slot, cutoff, cutoff, visible)

    def _shown(self, windows: Windows) -> Tensor:
        return windows.length.minimum(windows._visible).clamp(max=self.task.context_length)


def _with_samples(issued: Issued, base: Forecast) -> Issued:
    if base.samples is None:
        raise ValueError("output='samples' needs a base that draws samples; this one does not.")
    return replace(issued, samples=move_samples(base.samples, issued.base_quantiles, issued.quantiles))


def _discard(rows: np.ndarray, issued: Issued) -> None:
    pass
