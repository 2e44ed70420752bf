"""The learners: when each learns, from what, and the correction that they make together."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..adapters import Adapter, Proposal, Task, Windows
from ..combine.combiner import Combiner, Correction
from ..scores import Scorer
from ..state import State
from .ledger import Ledger
from .memory import Memory
from .pending import Pending
from .schedule import Schedule
from .settings import Settings
from .tally import Tally


class Corrector:
    """The adapters, each on its own schedule, and on one more the review of guard and scales."""

    def __init__(self, settings: Settings, task: Task, memory: Memory) -> None:
        self.settings, self.task, self.memory, device = settings, task, memory, memory.device
        self.adapter_states = [adapter.start(task).to(device) for adapter in self.adapters]
        self.combiner = Combiner(
            task.horizon, task.levels, len(self.adapters), settings.guard, settings.calibrate, device
        )
        for state in (*self.adapter_states, *self.combiner.states().values()):
            state.copies_late = True
        self.pending = {
            learner: Pending(task, True, device)
            for learner, adapter in enumerate(self.adapters)
            if adapter.learns_from_errors
        }
        self.pending[len(self.adapters)] = Pending(task, False, device, **self.combiner.kept_rows())
        self.tally = Tally(task, Scorer(task.levels, settings.quantile_levels), device)
        self.schedules = [Schedule(patience=task.horizon) for _ in range(len(self.adapters) + 1)]
        self.review_period = max(4, min(task.horizon, 12), task.horizon // 4) if self.adapters else 512

    @property
    def adapters(self) -> tuple[Adapter, ...]:
        return self.settings.adapters

    def ledgers(self) -> dict[str, Ledger]:
        pending: dict[str, Ledger] = {f"learner{learner}": each for learner, each in self.pending.items()}
        return pending | {"scores": self.tally.ledger}

    def states(self) -> dict[str, State]:
        states = {f"adapter{index}": state for index, state in enumerate(self.adapter_states)}
        states |= {name: ledger.state for name, ledger in self.ledgers().items()}
        return states | self.combiner.states() | {"tally": self.tally.state}

    @property
    def names(self) -> list[str]:
        """The adapters' short names, numbered where they repeat."""
        names = [type(adapter).__name__ for adapter in self.adapters]
        return [f"{name} {at + 1}" if names.count(name) > 1 else name for at, name in enumerate(names)]

    @property
    def quiet_until(self) -> int:
        """The last step at which there is nothing to learn or open."""
        return min(schedule.quiet_until for schedule in self.schedules)

    def changes_at(self, step: int) -> bool:
        """Whether ``learn`` at this step may change the correction of a window on a given scale."""
        learners = self.schedules if self.combiner.learns else self.schedules[:-1]
        return any(schedule.is_due(step) for schedule in learners)

    def welcome(self, slots: Tensor) -> None:
        """Scale new series, and let the adapters study the history that they come with."""
        if len(slots) and self.adapters:
            self.memory.history.rescale(slots, self.memory.roster["known"][slots])
            for adapter, state in zip(self.adapters, self.adapter_states, strict=True):
                self._study(adapter, state, slots)

    def learn(self, step: int, now: bool = False) -> bool:
        """Run each learner that is due, or all of them ``now``. Returns whether the review was."""
        due = [not schedule.learned if now else schedule.is_due(step) for schedule in self.schedules]
        for learner, schedule in enumerate(self.schedules):
            if due[learner]:
                schedule.close(step)
                if learner < len(self.adapters):
                    self._teach(learner)
                elif self.adapters:
                    self._review()
        return due[-1]

    def open_batches(self, step: int, windows: Callable[[], Windows]) -> None:
        """Start a batch for each learner whose last one does not cover the windows of this moment."""
        for learner, schedule in enumerate(self.schedules):
            if not schedule.covers(step) or (schedule.learned and step < schedule.closes):
                period = self.review_period
                if learner < len(self.adapters):  # a window cannot wait longer than its history is held
                    period = min(self.adapters[learner].period(windows()), self.memory.history.length)
                schedule.open(step, period)

    def correct(self, windows: Windows, offsets: Tensor, batches: Tensor) -> Correction:
        """Propose, guard and calibrate, and note the windows in their ``(rows, learners)`` batches."""
        proposals = [self._propose(index, windows) for index in range(len(self.adapters))]
        correction, kept = self.combiner.combine(windows.slot, offsets, proposals)
        for learner, pending in self.pending.items():
            if learner < len(self.adapters) or self.combiner.learns:
                pending.add(windows, batches[:, learner], len(self.memory.roster), kept)
        return correction

    def forget(self, slots: Tensor) -> None:
        """Drop these series' windows, and let the adapters drop what the others learned about them."""
        for ledger in self.ledgers().values():
            ledger.keep(~torch.isin(ledger["slot"], slots))
        group, channel = self.memory.roster["group"], self.memory.roster["channel"]
        for number in group[slots].unique():
            peers, leaving = (group == number).nonzero()[:, 0], slots[group[slots] == number]
            for adapter, state in zip(self.adapters, self.adapter_states, strict=True):
                adapter.forget(state.own(), peers, channel[leaving])

    def _teach(self, learner: int) -> None:
        adapter, state = self.adapters[learner], self.adapter_states[learner]
        if learner in self.pending:
            feedback, *_ = self.pending[learner].collect(self.memory, self.schedules[learner].batch)
            if len(feedback):
                adapter.learn(state.own(), feedback)
        self._study(adapter, state, self.memory.roster.started)

    def _study(self, adapter: Adapter, state: State, slots: Tensor) -> None:
        if type(adapter).study is not Adapter.study:
            adapter.study(state.own(), self.memory.series(slots))

    def _review(self) -> None:
        """Score forecasts and proposals, and refresh the scales."""
        memory = self.memory
        self.tally.score(memory)
        if self.combiner.learns:
            self.combiner.learn(*self.pending[len(self.adapters)].collect(memory, self.schedules[-1].batch))
        slots = memory.roster.started
        memory.history.rescale(slots, memory.roster["known"][slots])

    def _propose(self, index: int, windows: Windows) -> Proposal:
        """An adapter's proposal as a change from the frozen mean; NaN where it must not apply."""
        adapter, shape = self.adapters[index], tuple(windows.frozen.shape)
        proposal = adapter.propose(self.adapter_states[index], windows)
        for found, wanted in ((proposal.mean, shape), (proposal.quantiles, (*shape, len(self.task.levels)))):
            if found is not None and found.shape != wanted:
                raise ValueError(
                    f"{type(adapter).__name__} proposed shape {tuple(found.shape)}, not {wanted}."
                )
        frozen = windows.once("frozen", lambda: windows.frozen.where(windows.usable[:, None], torch.nan))
        quantiles = None if proposal.quantiles is None else proposal.quantiles.float() - frozen[..., None]
        return Proposal(proposal.mean.float() - frozen, quantiles)
