"""What DBCM, TAFAS, PETSA and DynaTTA share: a module on each side of the base, and a schedule."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from ..state import State
from .batching import dominant_period, matured_batches, thinned
from .protocol import require_choice, require_positive
from .training import Trained, squared_error, train_step
from .weights import Arrays, Weights, prefixed
from .windows import ERROR_LIMIT, Feedback, Task, Windows

REHEARSED_INPUT = 128
"""Rehearsal sends many windows through the base, so its input side reads no more steps than this."""


@dataclass(frozen=True, kw_only=True)
class Calibrator(Trained):
    """Forecasts ``C_out(base(C_in(context)))``, where each ``C`` starts as the identity.

    Parameters
    ----------
    sides
        Where no gradient reaches the base's input, the output side is used whatever is asked.
    learning_rate, weight_decay, initial_gain
        Adam's settings, and the start of each series' gain. Rehearsal derives its own from them.
    batch_steps
        This and the next two apply with ``warmup=0``. A fixed period between updates.
        By default it is the context's dominant period (PAAS).
    max_windows
        The most cutoffs that one update trains on, evenly spread over its batch. ``None`` is all.
    base_stride
        With both sides, only one of those per so many steps, but at least two, goes through the base and
        trains the input side. For the others, the output side is given the frozen forecast. ``None`` is all.
    input_length
        The input side and PAAS read no more of the context than this.
    """

    sides: Literal["both", "output", "input"] = "both"
    learning_rate: float = 1e-3
    weight_decay: float = 0.0
    initial_gain: float = 0.01
    batch_steps: int | None = None
    max_windows: int | None = 8
    base_stride: int | None = None
    input_length: int = 512

    def __post_init__(self) -> None:
        require_choice("sides", self.sides, ("both", "output", "input"))
        require_positive(self, "learning_rate", "batch_steps", "max_windows", "base_stride", "input_length")

    @abstractmethod
    def side_weights(self, length: int, generator: torch.Generator) -> tuple[Arrays, Arrays]:
        """The shared and per-series weights of one side, beside its ``gain``."""

    @abstractmethod
    def change(self, weights: Weights, values: Tensor, windows: Windows) -> Tensor:
        """``C(Z) - Z`` for ``Z`` of shape ``(rows, time)``."""

    def loss(self, forecast: Tensor, batch: Feedback) -> Tensor:
        return squared_error(forecast, batch)

    def updates(self, feedback: Feedback) -> list[Tensor]:
        """The rows of each step: every batch that has matured, then the closing batch's first window."""
        first = feedback.cutoff.where(feedback.latest & feedback.informative, 2**62).min()
        return [*matured_batches(feedback), feedback.latest & (feedback.cutoff == first)]

    def rate(self, state: State, batch: Feedback) -> float:
        return self.learning_rate

    def initial_weights(self, task: Task, generator: torch.Generator) -> tuple[Arrays, Arrays]:
        shared = Arrays()
        per_series = Arrays()
        for side, length in self._lengths(task).items():
            common, own = self.side_weights(length, generator)
            shared |= prefixed(side, common)
            per_series |= prefixed(side, own | {"gain": torch.full((1,), self.initial_gain)})
        return shared, per_series

    def forecast(self, weights: Weights, windows: Windows) -> Tensor:
        lengths = self._lengths(windows.task)
        forecast = windows.frozen
        if "input" in lengths and (not windows.task.warms_up or weights.kept("through_base")):
            forecast = self._through_base(weights, windows, lengths["input"])
        return self._side("output", weights, forecast, windows) if "output" in lengths else forecast

    def _through_base(self, weights: Weights, windows: Windows, length: int) -> Tensor:
        if isinstance(windows, Feedback) and windows.through_base is not None:
            rows = windows.through_base.nonzero()[:, 0]
            if not len(rows):
                return windows.frozen
            chosen = replace(windows, through_base=None)[rows]
            found = self._through_base(weights.for_rows(rows), chosen, length)
            return windows.frozen.index_copy(0, rows, found)
        return windows.base(self._side("input", weights, windows.context(length), windows))

    def _side(self, side: str, weights: Weights, values: Tensor, windows: Windows) -> Tensor:
        bounded = values.nan_to_num().clamp(-ERROR_LIMIT, ERROR_LIMIT)
        return values + self.change(weights.within(side), bounded, windows)

    def learn(self, state: State, feedback: Feedback) -> None:
        stride = self.base_stride if self.sides == "both" else None
        for batch in thinned(feedback, self.updates(feedback), self.max_windows, stride):
            train_step(self, state, batch, self.rate(state, batch), self.weight_decay, self.loss)

    def period(self, windows: Windows) -> int:
        return self.batch_steps or dominant_period(windows.context(self._input_length(windows.task)))

    def rows_per_pass(self, task: Task) -> int:
        return task.rows_per_batch(self._input_length(task))

    def input_cost(self, task: Task) -> int:
        return task.cost(REHEARSED_INPUT) if "input" in self._lengths(task) else 0

    def describe(self, task: Task) -> str:
        if self.sides != "output" and not task.differentiable:
            sides = "output side only: no gradient reaches the base's input"
        else:
            sides = "both sides" if self.sides == "both" else f"{self.sides} side"
        return f"{type(self).__name__} ({sides})"

    def _input_length(self, task: Task) -> int:
        length = min(task.context_length, self.input_length)
        return min(length, REHEARSED_INPUT) if task.warms_up else length

    def _lengths(self, task: Task) -> dict[str, int]:
        """The window length of each side in use."""
        if self.sides == "output" or not task.differentiable:
            return {"output": task.horizon}
        lengths = {"input": self._input_length(task), "output": task.horizon}
        return lengths if self.sides == "both" else {"input": lengths["input"]}
