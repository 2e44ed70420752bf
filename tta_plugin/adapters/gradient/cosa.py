"""COSA (Im and Kwon 2026), trained only on batches whose targets have all been revealed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...state import State
from ..batching import dominant_period, matured_batches, thinned
from ..protocol import require_positive
from ..training import Trained, train_step
from ..weights import Arrays, Weights, xavier
from ..windows import ERROR_LIMIT, Feedback, Task, Windows

RATES = (1e-4, 5e-3)
MOST_STEPS = 5
CONTEXT_READ = 512


@dataclass(frozen=True, kw_only=True)
class MaturedTraining(Trained):
    """COSA's training, which CoRe shares: a few clipped steps on each batch once it has matured.

    Parameters
    ----------
    batch_size
        The cutoffs in a batch. ``None`` takes it from the context's dominant period (PAAS).
    steps
        The length of the learning-rate schedule. At most five steps are taken.
    """

    batch_size: int | None = 48
    steps: int = 3
    learning_rate: float = 1e-3

    def __post_init__(self) -> None:
        require_positive(self, "batch_size", "steps", "learning_rate")

    def period(self, windows: Windows) -> int:
        if self.batch_size is not None:
            return self.batch_size - 1
        return dominant_period(windows.context(min(windows.task.context_length, CONTEXT_READ)))

    def step(self, state: State, batch: Feedback, rate: float) -> None:
        loss = train_step(self, state, batch, rate, weight_decay=1e-4, penalty=1e-4, clip=(0.05, 0.5))
        push(state["kept.losses"], state["kept.losses"].new_tensor(loss))


@dataclass(frozen=True, kw_only=True)
class COSA(MaturedTraining):
    """Adds ``tanh(gain_c) * (W_c [forecast; k] + b_c)``, where ``k`` holds the latest batches' target means.

    Parameters
    ----------
    context
        How many means ``k`` holds.
    shared
        Whether all series have one ``W``, ``b`` and gain.
    hidden
        The units of a hidden layer, which makes it an MLP.
    """

    context: int = 10
    shared: bool = False
    hidden: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "context", "hidden")

    def initial_weights(self, task: Task, generator: torch.Generator) -> tuple[Arrays, Arrays]:
        horizon = task.horizon
        inputs = task.horizon + self.context
        weights = {"map": xavier(generator, horizon, self.hidden or inputs, 0.1)}
        weights |= {"bias": torch.zeros(horizon), "gain": torch.zeros(1)}
        if self.hidden:
            weights |= {
                "hidden": xavier(generator, self.hidden, inputs, 0.1),
                "hidden_bias": torch.zeros(self.hidden),
            }
        kept = {
            "kept.means": torch.full((self.context,), torch.nan),
            "kept.losses": torch.full((3,), torch.nan),
        }
        return (kept | weights, {}) if self.shared else (kept, weights)

    def forecast(self, weights: Weights, windows: Windows) -> Tensor:
        means = weights.kept("means").nan_to_num().expand(len(windows), -1)
        values = torch.cat([windows.frozen.clamp(-ERROR_LIMIT, ERROR_LIMIT), means], 1)
        if self.hidden:
            values = (weights.linear("hidden", values) + weights["hidden_bias"]).tanh()
        return windows.frozen + weights["gain"].tanh() * (weights.linear("map", values) + weights["bias"])

    def observe(self, state: State, batch: Feedback) -> None:
        target = (batch.frozen + batch.residual)[batch.revealed]
        push(state["kept.means"], target.clamp(-ERROR_LIMIT, ERROR_LIMIT).mean())

    def learn(self, state: State, feedback: Feedback) -> None:
        losses = state["kept.losses"]
        for batch in thinned(feedback, matured_batches(feedback), None):
            self.observe(state, batch)
            rate = self.learning_rate
            for step in range(min(self.steps, MOST_STEPS)):
                rate = self.next_rate(rate, step, losses) if step else rate
                self.step(state, batch, rate)
                if step >= 3 and abs(losses[0] - losses[1]) < 1e-4:
                    break

    def next_rate(self, rate: float, step: int, losses: Tensor) -> float:
        """From the last three losses, newest first, and a cosine."""
        trend = float(losses[0] - losses[-1])
        (low, high) = RATES
        if trend > 0 and losses.var(correction=0) < 1e-6:
            rate *= 1.2
        elif trend < -0.01:
            rate *= 1.05
        elif abs(trend) < 1e-6:
            rate *= 0.8
        return low + (min(max(rate, low), high) - low) * (1 + math.cos(math.pi * step / self.steps)) / 2


def push(latest: Tensor, value: Tensor) -> None:
    """Put a value first in a fixed list. The first one ever also fills the empty places."""
    moved = torch.cat([value[None], latest[:-1]])
    latest.copy_(moved.where(~moved.isnan(), value))
