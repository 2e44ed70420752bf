"""From a frozen forecast to an issued one, and the learning behind it."""

from dataclasses import replace

import torch
from torch import Tensor

from ..adapters import Adapter, Feedback, Proposal, Task, Windows
from ..backbones import Forecast
from ..combine.bounds import apply_bounds
from ..combine.combiner import Combiner
from ..scores import Scorer
from ..state import State
from .history import MIN_OBSERVATIONS
from .issued import Issued, Status
from .memory import Memory
from .schedule import Schedule
from .settings import Settings
from .tally import Tally


class Corrector:
    """The adapters, each on its own schedule, and on one more the guard and the calibration."""

    def __init__(self, settings: Settings, task: Task, memory: Memory) -> None:
        self.settings, self.task, self.memory = settings, task, memory
        self.adapter_states = [adapter.start(task).to(memory.device) for adapter in self.adapters]
        self.combiner = Combiner(
            task.horizon, task.levels, len(self.adapters), settings.guard, settings.calibrate, memory.device
        )
        for state in (*self.adapter_states, *self.combiner.states().values()):
            state.copies_late = True
        self.tally = Tally(Scorer(task.levels, settings.quantile_levels), memory.device)
        self.schedules = [Schedule(patience=task.horizon) for _ in range(len(self.adapters) + 1)]
        self.review_period = max(4, min(task.horizon, 12), task.horizon // 4) if self.adapters else 512

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        return self.settings.adapters

    def states(self) -> dict[str, State]:
        states = {f"adapter{index}": state for index, state in enumerate(self.adapter_states)}
        return states | self.combiner.states() | {"tally": self.tally.state}

    @property
    def names(self) -> list[str]:
        """The adapters' short names, numbered where they repeat."""
        names = [type(adapter).__name__ for adapter in self.adapters]
        return [f"{name} {at + 1}" if names.count(name) > 1 else name for at, name in enumerate(names)]

    def shares(self, slots: Tensor) -> list[float]:
        """The weight of each adapter, then of the base, in the mean; averaged over these series and leads."""
        shares = self.combiner.shares(slots).tolist()
        return [*shares, 1 - sum(shares)]

    def welcome(self, slots: Tensor) -> None:
        """Scale new series, and let the adapters study the history that they come with."""
        if len(slots) and self.adapters:
            self.memory.history.rescale(slots, self.memory.roster["known"][slots])
            for adapter, state in zip(self.adapters, self.adapter_states, strict=True):
                adapter.study(state.own(), self.memory.series(slots))

    def learn(self, step: int, now: bool = False) -> bool:
        """Run each learner that is due, or all of them ``now``. Returns whether the guard was."""
        due = [not schedule.learned if now else schedule.is_due(step) for schedule in self.schedules]
        for learner, schedule in enumerate(self.schedules):
            if due[learner]:
                schedule.close(step)
                if learner < len(self.adapters):
                    self._teach(learner)
                elif self.adapters:
                    self._review()
        return due[-1]

    def open_batches(self, windows: Windows) -> None:
        """Start a batch for each learner whose last one does not cover these windows of one moment."""
        step = int(windows.cutoff[0])
        for learner, schedule in enumerate(self.schedules):
            if not schedule.covers(step) or (schedule.learned and step < schedule.closes):
                is_adapter = learner < len(self.adapters)
                schedule.open(
                    step, self.adapters[learner].period(windows) if is_adapter else self.review_period
                )

    def issue(self, windows: Windows, base: Forecast, scored: bool) -> Issued:
        """Propose, guard, calibrate, bound and record. The tally counts the errors of ``scored`` windows."""
        base_quantiles = base.quantiles
        if base_quantiles is None:
            base_quantiles = base.mean[..., None].expand(-1, -1, len(self.task.levels))
        failed = ~(base.mean.isfinite().all(1) & base_quantiles.isfinite().flatten(1).all(1))
        if not self.adapters:
            status = torch.where(failed, Status.BASE_FAILED, Status.FROZEN)
            return Issued(base.mean, base_quantiles, base.mean, base_quantiles, status)

        ordered = base_quantiles if base.quantiles is None else _sorted(base_quantiles)
        frozen = windows.to_scale(base.mean)
        usable = windows.usable & ~failed & frozen.isfinite().all(1)
        scale = torch.where(usable, windows._scale, 0.0)[:, None]
        # From here on, values are in scaled units and measured from the frozen mean.
        offsets = ((ordered - base.mean[..., None]) / scale[..., None]).float().nan_to_num(0.0, 0.0, 0.0)
        windows = replace(
            windows,
            frozen=frozen.where(usable[:, None], 0.0),
            spread=self.combiner.spread(offsets),
            usable=usable,
        )
        proposals = [self._propose(index, windows) for index in range(len(self.adapters))]
        combined = self.combiner.combine(windows.slot, offsets, proposals)

        mean = base.mean + scale * combined.mean
        quantiles = _sorted(ordered.addcmul(scale[..., None], combined.quantiles - offsets))
        never_negative = self.memory.history["negative_since"][windows.slot] > windows.cutoff
        issued = Issued(
            apply_bounds(mean, base.mean, self.settings.bounds, never_negative),
            apply_bounds(quantiles, ordered, self.settings.bounds, never_negative),
            base.mean,
            base_quantiles,
            self._status(windows, failed, corrected=combined.mean.ne(0).any(1)),
        )
        ledger, batches = self.memory.ledger, [schedule.batch for schedule in self.schedules]
        rows, origin = ledger.record(
            windows, batches, offers=combined.offers, quantiles=combined.uncalibrated
        )
        if scored:
            self.tally.keep(ledger, rows, issued, origin)
        return issued

    def forget(self, slots: Tensor) -> None:
        """Let the adapters drop what the remaining series learned about these."""
        group, channel = self.memory.roster["group"], self.memory.roster["channel"]
        for number in group[slots].unique():
            peers, leaving = (group == number).nonzero()[:, 0], slots[group[slots] == number]
            for adapter, state in zip(self.adapters, self.adapter_states, strict=True):
                adapter.forget(state.own(), peers, channel[leaving])

    def _teach(self, learner: int) -> None:
        adapter, state, memory = self.adapters[learner], self.adapter_states[learner].own(), self.memory
        if adapter.learns_from_errors:
            feedback, _ = memory.collect(learner, self.schedules[learner].batch, whole_batches=True)
            if len(feedback):
                adapter.learn(state, feedback)
        if type(adapter).study is not Adapter.study:
            adapter.study(state, memory.series(memory.roster.started))

    def score_pending(self) -> None:
        """Tally what is revealed of the windows that have not matured. This ends the stream's use."""
        ledger = self.memory.ledger
        ledger["leads_seen"][:, -1] = 0
        feedback, rows = self.memory.collect(
            len(self.adapters), self.schedules[-1].batch, whole_batches=False
        )
        self._tally(feedback, rows, ledger["scored"][rows])

    def _tally(self, feedback: Feedback, rows: Tensor, chosen: Tensor) -> None:
        if chosen.any():
            self.tally.score(feedback[chosen], self.memory.ledger["issued"][rows[chosen]])

    def _review(self) -> None:
        """Score forecasts and proposals, refresh the scales, and drop what can no longer be learned from."""
        memory = self.memory
        feedback, rows = memory.collect(len(self.adapters), self.schedules[-1].batch, whole_batches=False)
        self._tally(feedback, rows, memory.ledger["scored"][rows] & feedback.matured)
        if len(feedback):
            self.combiner.learn(feedback, memory.ledger["offers"][rows], memory.ledger["quantiles"][rows])
        slots = memory.roster.started
        memory.history.rescale(slots, memory.roster["known"][slots])
        memory.drop_unreadable()

    def _propose(self, index: int, windows: Windows) -> Proposal:
        """An adapter's proposal as a change from the frozen mean; NaN where it must not apply."""
        adapter, shape = self.adapters[index], tuple(windows.frozen.shape)
        proposal = adapter.propose(self.adapter_states[index], windows)
        for found, wanted in ((proposal.mean, shape), (proposal.quantiles, (*shape, len(self.task.levels)))):
            if found is not None and found.shape != wanted:
                raise ValueError(
                    f"{type(adapter).__name__} proposed shape {tuple(found.shape)}, not {wanted}."
                )
        frozen = windows.frozen.where(windows.usable[:, None], torch.nan)
        quantiles = None if proposal.quantiles is None else proposal.quantiles.float() - frozen[..., None]
        return Proposal(proposal.mean.float() - frozen, quantiles)

    def _status(self, windows: Windows, failed: Tensor, corrected: Tensor) -> Tensor:
        status = torch.where(corrected, Status.ADAPTED, Status.NO_GAIN_YET)
        status[corrected & (windows.cutoff < self.memory.roster["frontier"])] = Status.ADAPTED_BUT_LAGGING
        status[windows._scale == 0] = Status.CONSTANT_HISTORY
        status[self.memory.history["observations"][windows.slot] < MIN_OBSERVATIONS] = Status.SHORT_HISTORY
        status[failed] = Status.BASE_FAILED
        return status


def _sorted(quantiles: Tensor) -> Tensor:
    """Crossings are rare, and looking for them costs far less than a sort."""
    crossed = (quantiles[..., 1:] < quantiles[..., :-1]).any(-1)
    return quantiles.index_put((crossed,), quantiles[crossed].sort().values) if crossed.any() else quantiles
