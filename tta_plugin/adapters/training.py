"""Adapters that are small networks, and the step of their published schedules: Adam on one batch."""

from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam

from ..arrays import batches
from ..state import State
from .deciles import at_levels
from .head import head_weights, mean_and_deciles
from .protocol import Adapter, Proposal
from .rehearsal import centred, rehearsal_arrays, rehearse
from .trainer import Learner
from .weights import Arrays, BySeries, Weights, prefixed
from .windows import Feedback, Task, Windows

Loss = Callable[[Tensor, Feedback], Tensor]
"""A forecast and its windows to the loss per revealed entry."""

BETAS = (0.9, 0.999)
EPSILON = 1e-8
UNTRAINED = ("adam.", "kept.")
"""The prefixes of a state's arrays that are not weights."""
SIGNIFICANCE = (0.0, 1.5)
"""Between these t-statistics of its gain on held-back windows, it earns from none to all of a weight."""


class Trained(Adapter):
    """A small network. After a warm-up it rehearses; without one, ``learn`` follows its paper's schedule."""

    warmup_points = 5 * 2**19

    learning_rate: float

    @abstractmethod
    def initial_weights(self, task: Task, generator: torch.Generator) -> tuple[Arrays, Arrays]:
        """The shared arrays, and a series' own. Names that start with ``kept.`` are not trained."""

    @abstractmethod
    def forecast(self, weights: Weights, windows: Windows) -> Tensor:
        """``(rows, horizon)``"""

    def rows_per_pass(self, task: Task) -> int:
        return max(1, 2**20 // task.horizon)

    def input_cost(self, task: Task) -> int:
        """What the base spends on each row of ``forecast``; 0 if that does not call it."""
        return 0

    def start(self, task: Task) -> State:
        shared, own = self._all_weights(task)
        if not task.warms_up:
            return State(_with_moments(shared, "adam.steps"), _with_moments(own, "adam.series_steps"))
        kept, kept_by_series = rehearsal_arrays()
        return State(shared | kept, own | kept_by_series)

    def propose(self, state: State, windows: Windows) -> Proposal:
        weights = Weights(state.arrays, state.initial_rows, BySeries(windows.slot))
        if not windows.task.warms_up:
            return Proposal(self.forecast(weights, windows))
        if not state["kept.steps"]:
            return Proposal(windows.frozen)
        local = centred(windows)
        found = self._predict(weights, local) + (windows.frozen - local.frozen)[..., None]
        if not state["kept.has_quantiles"]:
            return Proposal(found[..., 0])
        return Proposal(found[..., 0], at_levels(found[..., 1:], windows.task.levels))

    def rehearse(self, state: State, past: Feedback) -> None:
        def initial() -> Arrays:
            shared, own = self._all_weights(past.task)
            return shared | own

        decay = getattr(self, "weight_decay", 0.0)
        learner = Learner(self._predict, initial, self.learning_rate, decay, self.input_cost(past.task))
        rehearse(learner, state, past)

    def earned(self, state: State) -> Tensor | float:
        if "kept.significance" not in state:
            return 0.0
        low, high = SIGNIFICANCE
        return ((state["kept.significance"] - low) / (high - low)).clamp(0, 1)

    def _all_weights(self, task: Task) -> tuple[Arrays, Arrays]:
        shared, own = self.initial_weights(task, torch.Generator().manual_seed(task.seed))
        if not task.warms_up:
            return shared, own
        head, own_head = head_weights(task.horizon)
        return shared | prefixed("head", head), own | prefixed("head", own_head)

    def _predict(self, weights: Weights, windows: Windows) -> Tensor:
        forecast = self.forecast(weights, windows)
        if not weights.kept("has_quantiles"):
            return forecast[..., None]
        return mean_and_deciles(weights.within("head"), forecast, windows)


def _with_moments(arrays: Arrays, counter: str) -> Arrays:
    names = [name for name in arrays if not name.startswith(UNTRAINED)]
    moments = {f"adam.{order}.{name}": torch.zeros_like(arrays[name]) for name in names for order in "mv"}
    return {**arrays, **moments, counter: torch.zeros(())}


def squared_error(forecast: Tensor, batch: Feedback) -> Tensor:
    return batch.errors(forecast).square().sum() / batch.revealed.sum().clamp(min=1)


def train_step(
    adapter: Trained,
    state: State,
    batch: Feedback,
    learning_rate: float,
    weight_decay: float,
    loss: Loss = squared_error,
    penalty: float = 0.0,
    clip: tuple[float, float] | None = None,
) -> float:
    """One Adam step on ``loss`` plus ``penalty`` times the squared weights. Absent series stay as they are.

    The gradient's norm is limited to the loss, itself held within ``clip``. Returns the loss.
    """
    slots, local = batch.slot.unique(return_inverse=True)
    first, last = slots[[0, -1]].tolist()
    present = slice(first, last + 1) if last - first < len(slots) else slots  # a slice copies nothing
    arrays = {
        name: array[present] if name in state.initial_rows else array
        for name, array in state.arrays.items()
        if not name.startswith("adam.")
    }
    weights = {
        name: array.detach().requires_grad_()
        for name, array in arrays.items()
        if not name.startswith(UNTRAINED)
    }
    gradients = [2 * penalty * weight.detach() for weight in weights.values()] if penalty else []
    total = penalty * _squared_norm(list(weights.values())) if penalty else batch.frozen.new_zeros(())
    revealed = batch.revealed.sum()
    for rows in batches(batch.group, adapter.rows_per_pass(batch.task)):
        part = batch if rows == slice(0, len(batch)) else batch[rows]
        with torch.enable_grad():
            forecast = adapter.forecast(
                Weights(arrays | weights, state.initial_rows, BySeries(local[rows])), part
            )
            value = loss(forecast, part) * (part.revealed.sum() / revealed)
            found = torch.autograd.grad(value, list(weights.values()), materialize_grads=True)
        gradients = list(torch._foreach_add(gradients, found) if gradients else found)
        total = total + value.detach()
    norm = _squared_norm(gradients).sqrt()
    if norm.isfinite():
        if clip is not None:
            gradients = list(torch._foreach_mul(gradients, (total.clamp(*clip) / (norm + 1e-6)).clamp(max=1)))
        _adam_step(state, dict(zip(weights, gradients, strict=True)), present, learning_rate, weight_decay)
    return float(total)


def _adam_step(state: State, gradients: Arrays, present: slice | Tensor, rate: float, decay: float) -> None:
    """Each series counts its own steps, so a run of series with one count is one parameter to torch."""
    counts, sizes = state["adam.series_steps"][present].unique_consecutive(return_counts=True)
    runs = sizes.tolist()
    rows = list[Sequence[Tensor]]()
    steps = []
    copies = Arrays()
    for name, gradient in gradients.items():
        arrays = {each: state[each] for each in (name, f"adam.m.{name}", f"adam.v.{name}")}
        if name in state.initial_rows:
            arrays = {each: array[present] for each, array in arrays.items()}
            copies |= arrays
        row = [gradient.contiguous(), *arrays.values()]
        in_runs = name in state.initial_rows and len(runs) > 1
        rows += zip(*(array.split(runs) for array in row), strict=True) if in_runs else [row]
        steps.append(counts if name in state.initial_rows else state["adam.steps"].view(1))
    found, weights, means, squares = map(list, zip(*rows, strict=True))
    adam(
        weights, found, means, squares, [], list(torch.cat(steps)), fused=True, amsgrad=False, maximize=False,
        beta1=BETAS[0], beta2=BETAS[1], lr=rate, weight_decay=decay, eps=EPSILON,
    )  # fmt: skip
    state["adam.steps"] += 1
    state["adam.series_steps"][present] += 1
    for name, array in copies.items() if isinstance(present, Tensor) else ():
        state[name][present] = array


def _squared_norm(arrays: list[Tensor]) -> Tensor:
    return torch.stack(torch._foreach_norm(arrays)).square().sum()
