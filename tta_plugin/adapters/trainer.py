"""Many AdamW steps on remembered windows, on the loss that forecasts are scored by."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..arrays import sum_by
from ..state import State
from .adamw import AdamW, scheduled
from .deciles import mean_loss, scored_loss
from .weights import Arrays, BySeries, Weights
from .windows import Feedback, Windows

RATE_FACTOR = 5.0
DECAY = 1.0
"""A falling rate allows so many times the adapter's ``learning_rate``. This decay is added to its own."""
USUAL_HORIZON = 32
"""Beyond it the rate falls with the root of the horizon, as more inputs add up to a larger change."""
INPUT_RATE = 0.3
"""The factor on the rate of the input side, which has many weights and gets few windows."""
REFRESH_RATE = 0.6
RECENCY = 1.5
"""A refresh has this share of the rate. A drawn window's age is a uniform share of all, to this power."""


@dataclass(frozen=True)
class Stage:
    """How a training runs."""

    through_base: bool
    steps: int
    """At most."""
    rows: int
    """In a step."""
    rate: float
    """A factor on the learning rate."""
    interval: int
    """The steps between checks of the held-back loss."""
    patience: int
    """The training ends after so many checks in vain."""
    least_gain: float
    """The share by which it must lower the held-back loss for its weights to be kept."""
    renewal: float
    """A refresh takes the training's steps times this times the share of the actuals that are new."""


WITHOUT_BASE = Stage(
    False, steps=400, rows=128, rate=1.0, interval=20, patience=4, least_gain=0.0, renewal=10.0
)
THROUGH_BASE = Stage(
    True, steps=128, rows=32, rate=0.35, interval=32, patience=2, least_gain=0.005, renewal=1.5
)


@dataclass(frozen=True)
class Learner:
    """What training needs of an adapter."""

    predict: Callable[[Weights, Windows], Tensor]
    """To ``(rows, horizon, 1 + deciles)``, or to ``(rows, horizon, 1)`` for a base with no quantiles."""
    initial: Callable[[], Arrays]
    """The weights from which a training starts. For those by series, one row."""
    learning_rate: float
    weight_decay: float
    base_cost: int
    """What the base spends on a row that goes through the input side; 0 if there is none."""


class Trainer:
    """Trains copies of the shared weights and of those of the series in ``windows``."""

    def __init__(
        self,
        learner: Learner,
        state: State,
        windows: Feedback,
        stage: Stage,
        held_back: Feedback | None = None,
    ) -> None:
        self.learner = learner
        self.state = state
        self.windows = windows
        self.stage = stage
        self.held_back = held_back = windows[:0] if held_back is None else held_back
        self.slots, index = torch.cat([windows.slot, held_back.slot]).unique(return_inverse=True)
        self.generator = torch.Generator().manual_seed(
            (windows.task.seed + int(windows.cutoff.max())) % 2**62
        )
        arrays = {
            name: array[self.slots] if name in state.initial_rows else array
            for name, array in state.export().items()
        }
        self.weights = {
            name: array.clone().requires_grad_()
            for name, array in arrays.items()
            if not name.startswith("kept.") and (stage.through_base or "input." not in name)
        }
        self.arrays = arrays | self.weights | {"kept.through_base": torch.tensor(stage.through_base)}
        # Errors are measured in each series' usual error, as in a scaled loss.
        size = torch.cat([part.residual.abs().sum(1) for part in (windows, held_back)])
        count = torch.cat([part.revealed.sum(1) for part in (windows, held_back)])
        size, count = (sum_by(index, each, len(self.slots)) for each in (size, count))
        self.unit = size / count.clamp(min=1) + 0.02

    def refresh(self, steps: int) -> None:
        """Go on from the state's weights, favouring recent windows."""
        for _ in self._steps(steps, REFRESH_RATE, RECENCY):
            pass
        self._store()

    def train(self, most: int) -> int:
        """Keep the weights with the lowest held-back loss. Returns the steps to them."""
        stage = self.stage
        first = lowest = self._loss(self.held_back)
        lowest_at = kept_at = 0
        for step in self._steps(most, rate=1.0, recency=1.0):
            if step % stage.interval and step < most:
                continue
            loss = self._loss(self.held_back)
            if loss < lowest:
                lowest = loss
                lowest_at = step
                if loss < (1 - stage.least_gain) * first:
                    kept_at = step
                    self._store()
            elif step - lowest_at >= stage.patience * stage.interval:
                break
        return kept_at

    def _loss(self, batch: Feedback) -> Tensor:
        """The mean over the revealed entries."""
        return self.losses(batch).sum() / batch.revealed.sum().clamp(min=1)

    def losses(self, batch: Feedback) -> Tensor:
        """``(rows,)``: each window's sum over its revealed entries."""
        index = torch.searchsorted(self.slots, batch.slot)
        found = self.learner.predict(Weights(self.arrays, self.state.initial_rows, BySeries(index)), batch)
        miss = ((batch.frozen + batch.residual)[..., None] - found) / self.unit[index, None, None]
        losses = scored_loss(miss) if found.shape[2] > 1 else mean_loss(miss[..., 0])
        return (losses * batch.revealed).sum(1)

    def _steps(self, steps: int, rate: float, recency: float) -> Iterator[int]:
        """Take these steps. Yields how many are done."""
        rate *= RATE_FACTOR * self.stage.rate * self.learner.learning_rate
        rate *= min(1.0, USUAL_HORIZON / self.windows.task.horizon) ** 0.5
        decay = DECAY + self.learner.weight_decay
        others, inputs = (
            AdamW([weight for name, weight in self.weights.items() if ("input." in name) == is_input], decay)
            for is_input in (False, True)
        )
        weights = list(self.weights.values())
        for step in tqdm(range(steps), "Training", unit="step", delay=1, leave=False, disable=None):
            others.zero_grad()
            inputs.zero_grad()
            with torch.enable_grad():
                loss = self._loss(self._draw(recency))
                # An adapter with only an input side has nothing to train without the base.
                if loss.requires_grad:
                    loss.backward(inputs=weights)
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            if torch.nn.utils.get_total_norm(gradients).isfinite():
                others.step(scheduled(rate, step, steps))
                inputs.step(scheduled(INPUT_RATE * rate, step, steps))
            yield step + 1

    def _draw(self, recency: float) -> Feedback:
        """Whole groups at random cutoffs, since mixers and bases read across a group."""
        group = self.windows.group
        groups = int(group[-1]) + 1
        count = max(1, self.stage.rows * groups // len(group))
        age = torch.rand(count, generator=self.generator, dtype=torch.float64) ** recency
        return self.windows[torch.isin(group, groups - 1 - (groups * age).long().to(group.device))]

    def _store(self) -> None:
        for name, weight in self.weights.items():
            self.state[name][self.slots if name in self.state.initial_rows else ...] = weight.detach()
