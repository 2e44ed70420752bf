"""All that a predictor has seen and learned, and the steps of the loop that change it."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..adapters import Proposal, Task, Windows
from ..arrays import NEVER
from ..backbones import Forecast
from ..combine.chain import FrozenForecast, as_given, normalise
from ..combine.combiner import Combiner, after_the_guard
from ..combine.reconciliation import Reconciler
from ..combine.record import Blocks
from ..config import Settings
from ..data.covariates import MASK, Covariates
from ..data.grid import Grid
from ..data.hierarchy import Hierarchy
from ..data.panel import Panel, Requests
from ..scores import Scorer
from ..state import State
from .assessment import assess
from .bases import Bases
from .experts import Expert, Schedule, await_actuals, expert_names, learners_pending
from .expiry import Expiry
from .metrics import RunningMetrics
from .output import AdaptedForecast, ForecastCache
from .standings import Standings
from .store import SeriesStore


class Stream:
    """Each expert learns on its own schedule. On one more, the review, the guard and the scales do."""

    def __init__(
        self,
        bases: Bases,
        settings: Settings,
        grid: Grid,
        season: int,
        covariates: Covariates,
        warms_up: bool,
        lead_time: int,
    ) -> None:
        base = bases.first
        horizon = base.horizon
        self.bases = bases
        self.settings = settings
        self.warms_up = warms_up
        self.task = task = Task(
            horizon,
            base.context_length,
            base.levels,
            season,
            grid.cycle,
            settings.seed,
            base,
            tuple(sorted(set(covariates.dynamic) - {MASK})),
            covariates.static,
            covariates.categorical,
            grid.week,
            lead_time=lead_time,
        )
        self.store = SeriesStore(task, settings, grid, covariates, bases.longest_context, base.device)
        names = expert_names([type(adapter).__name__ for adapter in settings.adapters])
        self.experts = [
            Expert(*pair, self.store, warms_up, len(bases.runners))
            for pair in zip(names, settings.adapters, strict=True)
        ]
        adapters = dict(zip(names, settings.adapters, strict=True))
        blocks = Blocks(horizon, lead_time, base.device)
        self.combiner = Combiner(
            blocks, task.levels, adapters, bases.several, settings.guard, settings.calibrate
        )
        self.adapts = bool(self.combiner.experts)
        """False for one base with no adapter, whose forecasts pass as they are."""
        self.standings = None
        if bases.several:
            self.standings = Standings(self.store, blocks, len(bases.several), settings.guard)
        self.chain = after_the_guard(self.combiner, settings)
        self.reconciler = None
        if settings.hierarchy:
            self.reconciler = Reconciler(Hierarchy(settings.hierarchy), self.combiner, settings)
            self.chain.append(self.reconciler)
        self.unreviewed = learners_pending(self.store, **self.combiner.noted_rows())
        self.review = Schedule(horizon)
        self.review_period = max(4, min(horizon, 12), horizon // 4)
        if not self.adapts:  # then a review only looks for silent series
            self.review_period = min(512, settings.expire_after)
        self.schedules = [*(expert.schedule for expert in self.experts), self.review]
        self.metrics = RunningMetrics(
            self.store, Scorer(task.levels, settings.quantile_levels), bases.several
        )
        self.cache = ForecastCache(task, bases.longest_context, base.device)
        self.expiry = Expiry(settings.expire_after, base.device)

        self.components: dict[str, State] = {
            "index": self.store.index,
            "store": self.store,
            "history": self.store.history,
            **{f"covariate:{name}": buffer for name, buffer in self.store.buffers.items()},
            "expiry": self.expiry,
            "scales": self.store.scales,
            "cache": self.cache,
            "metrics": self.metrics,
            "pending:metrics": self.metrics.pending,
            "pending:review": self.unreviewed,
            "schedule:review": self.review,
            **self.combiner.components(),
        }
        """Everything that changes, under the names by which it is saved: a kind, and perhaps an owner."""
        if self.standings is not None:
            self.components |= {"standings": self.standings, "pending:standings": self.standings.pending}
        for expert in self.experts:
            self.components[f"adapter:{expert.name}"] = expert.state
            self.components[f"schedule:{expert.name}"] = expert.schedule
            if expert.pending is not None:
                self.components[f"pending:{expert.name}"] = expert.pending
        rows = (row for component in self.components.values() for row in component.initial_rows.values())
        self.bytes_per_series = sum(row.nbytes for row in rows)

    @property
    def quiet_until(self) -> int:
        """The last step at which there is nothing to learn or open."""
        return min(schedule.quiet_until for schedule in self.schedules)

    def add_series(self, panel: Panel, slots: np.ndarray, series: np.ndarray) -> None:
        """Give those of the panel's ``series`` that have none a slot, in ``slots``."""
        new = series[slots[series] < 0]
        if len(new):
            slots[new] = self.store.index.add([panel.keys[each] for each in new], panel.phase[new])
            self.grow()

    def grow(self) -> None:
        for component in self.components.values():
            component.grow(len(self.store.index.keys))

    def remove_series(self, slots: Tensor) -> None:
        """Forget these series, but not what they added to the pool."""
        index = self.store.index
        # The pool has seen their values, of which a last one that stands alone may be a mistyped time.
        taught = slots[index["started"][slots]]
        last = index["known"][taught]
        last -= self.store.missing_tail(taught, last - 1)
        index["frontier"] = torch.cat([last, index["frontier"][None]]).max()

        group = index["group"]
        for number in group[slots].unique():
            peers = (group == number).nonzero()[:, 0]
            channels = index["channel"][slots[group[slots] == number]]
            for expert in self.experts:
                expert.adapter.forget(expert.state, peers, channels)
        for component in self.components.values():
            component.clear(slots)

    def write(self, panel: Panel, slots: np.ndarray, requests: Requests) -> None:
        """Store what these requests make known. No clock moves."""
        if len(requests):
            revised = self.store.write(panel, slots, requests)
            self.cache["revised"][revised] = True

    def update(self, panel: Panel) -> Tensor:
        """Reveal the rows beyond the panel's answered requests. Returns its series' slots."""
        slots = self.store.index.find(panel.keys)
        rest = panel.remainder(answered=slots >= 0)
        self.add_series(panel, slots, np.arange(len(slots)))
        self.write(panel, slots, rest)
        slot = self.store.tensor(slots)
        self.store.index.advance(slot, self.store.history.peek("end")[slot])
        return slot

    def start_series(self, slots: Tensor) -> None:
        """Scale those that are new, and let the experts study the history that they come with."""
        slots = slots[~self.store.attribute("started", slots)]
        if not len(slots):
            return
        self.store.index["started"][slots] = True
        if self.adapts:
            self.store.scales.update(slots, self.store.attribute("known", slots))
        if self.standings is not None:
            self.standings.rank(slots)
        for expert in self.experts:
            expert.study(slots)

    def learn(self, step: int, expire: bool = False) -> None:
        """Run each learner that is due at this step."""
        for expert in self.experts:
            if expert.schedule.is_due(step):
                expert.schedule.close(step)
                expert.learn()
        if self.review.is_due(step):
            self.review.close(step)
            if self.adapts:
                self._review()
            if expire and len(silent := self.expiry.review(self.store.index, step)):
                self.remove_series(silent)

    def hasten(self, step: int) -> None:
        """Make every learner that has an open batch due at this step."""
        for schedule in self.schedules:
            schedule.hasten(step)

    def open_batches(self, step: int, windows: Callable[[], Windows]) -> None:
        """Start a batch for each learner whose last one does not cover the windows at this step."""
        for expert in self.experts:
            if expert.schedule.is_over(step):
                expert.schedule.open(step, expert.period(windows()))
        if self.review.is_over(step) or (self.review.learned and self.settings.guard):  # it must not rest
            self.review.open(step, self.review_period)

    def frozen(self, windows: Windows, forecasts: list[Forecast]) -> FrozenForecast:
        """The bases' forecasts as the experts start from them."""
        if not self.adapts:
            return as_given(windows, forecasts[0])
        lineup = None if self.standings is None else self.standings.line_up(windows, forecasts)
        base = forecasts[0] if lineup is None else lineup.leading()
        return replace(normalise(windows, base, *assess(self.store, windows, base)), lineup=lineup)

    def propose(self, frozen: FrozenForecast, live: bool) -> dict[str, Proposal]:
        """By expert: each adapter's proposal and, if there are several bases, each one's forecast."""
        proposals = {expert.name: expert.propose(frozen) for expert in self.experts}
        if self.standings is not None and frozen.lineup is not None:
            in_sample = self.bases.in_sample(self.store, frozen.windows, live)
            offered = self.standings.proposals(frozen, frozen.lineup, in_sample)
            proposals |= zip(self.bases.several, offered, strict=True)
        return proposals

    def record(
        self,
        windows: Windows,
        batches: Tensor,
        notes: Mapping[str, Tensor],
        forecast: AdaptedForecast,
        live: bool,
    ) -> None:
        """Keep forecasts until their actuals arrive. ``batches`` is ``(rows, schedules)``."""
        for place, expert in enumerate(self.experts):
            expert.record(windows, batches[:, place], forecast.lineup)
        if self.combiner.learns:
            await_actuals(self.unreviewed, windows, batch=batches[:, -1], **notes)
        if live:
            self.metrics.count(windows.slot, forecast.status)
            if self.adapts:
                self.metrics.await_actuals(windows, forecast)
        self.cache.store(windows, forecast)
        if self.standings is not None and forecast.lineup is not None:
            in_sample = self.bases.in_sample(self.store, windows, live)
            self.standings.record(windows, forecast.lineup, in_sample, batches[:, -1])
            if live and (failed := forecast.lineup.failed).any():
                self.standings.count_failures(windows, failed)
                self.bases.warn(failed.any(0))

    def withdraw(self, slot: Tensor, cutoff: int) -> None:
        """Take back these series' forecasts from this cutoff, which are about to be replaced."""
        for pending in (self.unreviewed, self.metrics.pending, *(each.pending for each in self.experts)):
            if pending is not None:
                pending.withdraw(slot, cutoff)
        if self.standings is not None:
            self.standings.withdraw(slot, cutoff)
        counted = slot[self.metrics["counts"][slot].sum(1) > 0]  # a forecast of ``fit`` never was
        self.metrics.count(counted, self.cache.peek("status")[counted], sign=-1)

    def restart(self) -> None:
        """For a stream that holds history alone: have each series warm up again."""
        self.store.index["started"].fill_(False)
        self.store.index["frontier"].fill_(NEVER)

    def _review(self) -> None:
        """Score forecasts and proposals, and refresh the scales."""
        self.metrics.score()
        if self.standings is not None and len(overtaken := self.standings.review(self.review.batch)):
            self.unreviewed.clear(overtaken)
            self.combiner.forget(overtaken)
            for expert in self.experts:
                expert.follow(overtaken, self.standings.peek("leader"))
        if self.combiner.learns:
            earned = [expert.adapter.earned(expert.state.view()) for expert in self.experts]
            earned += [] if self.standings is None else self.standings.earned()
            for feedback, rows, notes in self.unreviewed.feedback(self.review.batch, whole_batches=False):
                if self.standings is not None:  # a base may have fallen far behind since these were issued
                    admitted = self.standings.admitted(notes["slot"])
                    notes = notes | {"offers": self.combiner.without_bases(notes["offers"], admitted)}
                self.combiner.learn(feedback, rows, notes, earned)
        slots = self.store.index.started
        broken = self.store.scales.update(slots, self.store.attribute("known", slots))
        self.combiner.start_afresh(broken)
