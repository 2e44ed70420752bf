"""An adapter at work: its name, what it has learned, what it waits for, and when it next learns."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..adapters import Adapter, Proposal, Windows
from ..arrays import NEVER, take_rows
from ..combine.chain import FrozenForecast
from ..combine.lineup import Lineup
from ..state import State, form_of
from .memory import RememberedForecasts
from .pending import PendingForecasts
from .store import SeriesStore

WINDOWS_PER_HORIZON = 96


class Schedule(State):
    """Windows with cutoffs from ``opens`` to ``closes`` form a batch, learned from at its close.

    Series have their own clocks, so time can also jump back. A jump of more than ``patience`` steps
    closes the batch; otherwise series that live in the past would never be learned from.
    """

    def __init__(self, patience: int) -> None:
        super().__init__()
        self.patience = patience
        self.opens = self.closes = NEVER
        self.learned = True
        self.batch = NEVER
        """The batch's name: the step at which it was meant to close."""

    @property
    def quiet_until(self) -> int:
        """The last step at which there is nothing to learn or open."""
        return self.closes if self.learned else self.closes - 1

    def is_due(self, step: int) -> bool:
        return not self.learned and (step == self.closes or not self._covers(step))

    def is_over(self, step: int) -> bool:
        """Whether a window at this step needs a new batch."""
        return not self._covers(step) or (self.learned and step < self.closes)

    def open(self, step: int, period: int) -> None:
        self.opens = step
        self.closes = self.batch = step + max(1, period)
        self.learned = False

    def hasten(self, step: int) -> None:
        """Make an open batch due at this step."""
        if not self.learned:
            self.closes = min(self.closes, step)

    def close(self, step: int) -> None:
        self.hasten(step)
        self.learned = True

    def export(self) -> dict[str, Tensor]:
        return {name: torch.tensor(getattr(self, name)) for name in ("opens", "closes", "learned", "batch")}

    def restore(self, arrays: Mapping[str, Tensor]) -> None:
        vars(self).update({name: arrays[name].item() for name in self.export()})

    def _covers(self, step: int) -> bool:
        return self.opens - self.patience <= step <= self.closes


def learners_pending(store: SeriesStore, **extra: Tensor) -> PendingForecasts:
    """A table with the columns that ``Feedback`` needs."""
    return PendingForecasts(store, WINDOWS_PER_HORIZON, **_feedback_columns(store), **extra)


def _feedback_columns(store: SeriesStore) -> dict[str, Tensor]:
    return {"batch": torch.tensor(0), "spread": torch.zeros(store.task.horizon, 2)}


def await_actuals(pending: PendingForecasts, windows: Windows, **extra: Tensor) -> None:
    rows = pending.choose(windows)
    pending.add(windows, rows, take_rows(extra | {"spread": windows.spread}, rows))


class Expert:
    def __init__(self, name: str, adapter: Adapter, store: SeriesStore, warms_up: bool, bases: int) -> None:
        self.name = name
        self.adapter = adapter
        self.store = store
        self.task = replace(store.task, warms_up=warms_up and adapter.warmup_points > 0)
        self.state = adapter.start(self.task).to(store.device)
        self.forms = {name: form_of(array) for name, array in self.state.export().items()}
        self.schedule = Schedule(store.task.horizon)
        # Covariates may be revised before a window is learned from, so it keeps those that it saw ahead.
        shape = (len(store.task.dynamic_covariates), store.task.horizon)
        kept = {"foreseen": torch.zeros(shape, dtype=torch.float64)} if adapter.reads_covariates else {}
        if bases > 1:  # and all their forecasts, since another one may come to lead the series
            kept["lineup"] = torch.zeros(bases, store.task.horizon, 3)
        self.pending: PendingForecasts | None = None
        if self.task.warms_up and type(adapter).rehearse is not Adapter.rehearse:
            self.pending = RememberedForecasts(store, WINDOWS_PER_HORIZON, **_feedback_columns(store), **kept)
        elif adapter.learns_from_errors:
            self.pending = learners_pending(store, **kept)

    def own[W: Windows](self, windows: W) -> W:
        """The windows with this expert's task."""
        return replace(windows, task=self.task) if self.task.warms_up else windows

    def record(self, windows: Windows, batch: Tensor, lineup: Lineup | None) -> None:
        if self.pending is not None:
            kept = {"foreseen": self.store.foreseen(windows)} if self.adapter.reads_covariates else {}
            if lineup is not None:
                kept["lineup"] = lineup.scaled(windows)
            await_actuals(self.pending, windows, batch=batch, **kept)

    def follow(self, slots: Tensor, leaders: Tensor) -> None:
        """Forget the errors of these series' former leaders, and wait for those of the new ones.

        ``leaders`` has each slot's. A window that its new leader never forecast is not learned from.
        """
        if self.pending is None:
            return
        table = self.pending.table()
        changed = torch.isin(table["slot"], slots)
        found = table["lineup"][torch.arange(len(changed), device=slots.device), leaders[table["slot"]]]
        self.pending.revise(
            frozen=found[..., 0].nan_to_num().where(changed[:, None], table["frozen"]),
            spread=found[..., 1:].nan_to_num().where(changed[:, None, None], table["spread"]),
            usable=table["usable"] & ~(changed & found[:, 0, 0].isnan()),
        )
        self.forget(slots)

    def forget(self, slots: Tensor) -> None:
        """Drop what it has learned of these series alone."""
        self.state.clear(slots)
        self.study(slots)

    def period(self, windows: Windows) -> int:
        if isinstance(self.pending, RememberedForecasts):  # a call with little news costs little
            return max(4, windows.task.horizon // 4)
        wanted = self.adapter.period(self.own(windows))
        return min(wanted, self.store.history.length)  # no window can wait longer

    def learn(self) -> None:
        if isinstance(self.pending, RememberedForecasts):
            if (past := self.pending.recall()) is not None:
                self.adapter.rehearse(self.state, self.own(past))
        elif self.pending is not None:
            for feedback, _, _ in self.pending.feedback(self.schedule.batch, whole_batches=True):
                self.adapter.learn(self.state, self.own(feedback))
        self.study(self.store.index.started)

    def study(self, slots: Tensor) -> None:
        if type(self.adapter).study is not Adapter.study:
            self.adapter.study(self.state, self.own(self.store.latest(slots)))

    def propose(self, forecast: FrozenForecast) -> Proposal:
        """The adapter's proposal as a change from the frozen mean; NaN where it must not apply."""
        windows = forecast.windows
        proposal = self.adapter.propose(self.state.view(), self.own(windows))
        shape = tuple(windows.frozen.shape)
        levels = len(windows.task.levels)
        for found, wanted in ((proposal.mean, shape), (proposal.quantiles, (*shape, levels))):
            if found is not None and found.shape != wanted:
                raise ValueError(f"{self.name} proposed shape {tuple(found.shape)}, not {wanted}.")
        frozen = windows.once("frozen", lambda: windows.frozen.where(windows.usable[:, None], torch.nan))
        if forecast.lineup is not None and self.pending is not None:  # it has learned another base's errors
            frozen = frozen.masked_fill(forecast.lineup.stands_in[:, None], torch.nan)
        quantiles = None if proposal.quantiles is None else proposal.quantiles.float() - frozen[..., None]
        return Proposal(proposal.mean.float() - frozen, quantiles)


def expert_names(kinds: Sequence[str]) -> list[str]:
    """The adapters' class names, numbered where they repeat."""
    counts = Counter(kinds)
    return [f"{kind} {place + 1}" if counts[kind] > 1 else kind for place, kind in enumerate(kinds)]
