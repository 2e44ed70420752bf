"""Gradient training for adapters: weights as named arrays, the batches to train on, and Adam."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..arrays import batches, places
from ..state import State
from .protocol import Adapter, Proposal
from .windows import Feedback, Task, Windows

Arrays = dict[str, Tensor]
Loss = Callable[[Tensor, Feedback], Tensor]
"""A forecast and its windows to the loss per revealed entry."""

FLAT_PERIOD = 24
BETAS, EPSILON = (0.9, 0.999), 1e-8
UNTRAINED = ("adam.", "kept.")
"""The prefixes of a state's arrays that are not weights."""


@dataclass(frozen=True)
class Weights:
    """A model's view of its arrays, for some rows."""

    arrays: Mapping[str, Tensor]
    per_series: Mapping[str, Tensor]
    """Its keys are the names of the arrays that have a row per series."""
    series: Tensor
    """``(rows,)``: each row's place in those."""
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.arrays

    def __getitem__(self, name: str) -> Tensor:
        """A shared array as it is, and a per-series one as ``(rows, ...)``."""
        array = self.arrays[self.prefix + name]
        return array.index_select(0, self.series) if self.prefix + name in self.per_series else array

    def within(self, part: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{part}.")

    def kept(self, name: str) -> Tensor:
        return self.arrays[f"kept.{name}"]

    def linear(self, name: str, values: Tensor) -> Tensor:
        """Map ``(rows, n)`` through a shared or per-series ``(m, n)``, which is never copied for each row."""
        matrix = self.arrays[self.prefix + name]
        if self.prefix + name not in self.per_series:
            return values @ matrix.T
        present, index = self.series.unique(return_inverse=True)
        place = places(index)
        padded = values.new_zeros(len(present), int(place.max()) + 1, values.shape[1])
        matrix = matrix if len(present) == len(matrix) else matrix[present]
        return (padded.index_put((index, place), values) @ matrix.mT)[index, place]


class Trained(Adapter):
    """An adapter that is a small network, trained by ``descend``."""

    @abstractmethod
    def initial_weights(self, task: Task, generator: torch.Generator) -> tuple[Arrays, Arrays]:
        """The shared arrays, and a series' own. Names that start with ``kept.`` are not trained."""

    @abstractmethod
    def forecast(self, weights: Weights, windows: Windows) -> Tensor:
        """``(rows, horizon)``"""

    def rows_per_pass(self, task: Task) -> int:
        return max(1, 2**20 // task.horizon)

    def start(self, task: Task) -> State:
        shared, own = self.initial_weights(task, torch.Generator().manual_seed(task.seed))
        return State(_with_moments(shared, "adam.steps"), _with_moments(own, "adam.series_steps"))

    def propose(self, state: State, windows: Windows) -> Proposal:
        return Proposal(self.forecast(Weights(state.arrays, state.initial_rows, windows.slot), windows))


def _with_moments(arrays: Arrays, counter: str) -> Arrays:
    names = [name for name in arrays if not name.startswith(UNTRAINED)]
    moments = {f"adam.{order}.{name}": torch.zeros_like(arrays[name]) for name in names for order in "mv"}
    return {**arrays, **moments, counter: torch.zeros(())}


def prefixed(part: str, arrays: Arrays) -> Arrays:
    return {name if name.startswith("kept.") else f"{part}.{name}": array for name, array in arrays.items()}


def uniform(generator: torch.Generator, *shape: int, bound: float | None = None) -> Tensor:
    """Random weights for a map from the last axis."""
    return (2 * torch.rand(shape, generator=generator) - 1) * (bound or shape[-1] ** -0.5)


def xavier(generator: torch.Generator, outputs: int, inputs: int, gain: float) -> Tensor:
    return uniform(generator, outputs, inputs, bound=gain * (6 / (inputs + outputs)) ** 0.5)


def dominant_period(context: Tensor) -> int:
    """PAAS: the period of the strongest frequency in the strongest row of ``(rows, time)``."""
    power = power_spectrum(context)[:, 1:]
    if not power.numel() or power.max() < 1e-8:
        return FLAT_PERIOD
    return context.shape[1] // (_first_peak(power[_first_peak(power.sum(1))]) + 1)


def power_spectrum(context: Tensor) -> Tensor:
    return torch.fft.rfft((context - context.nanmean(1, keepdim=True)).nan_to_num()).abs().square()


def _first_peak(values: Tensor) -> int:
    """Argmax that rounding cannot flip: a spike has a flat spectrum, and standardised rows tie."""
    return int((values >= values.max() * (1 - 1e-4)).nonzero()[0])


def matured_batches(feedback: Feedback) -> list[Tensor]:
    """The rows of each batch that has just matured, oldest first."""
    return [feedback.due & (feedback.batch == batch) for batch in feedback.batch[feedback.due].unique()]


def thinned(feedback: Feedback, selections: list[Tensor], max_windows: int | None) -> Iterator[Feedback]:
    """Each selection's informative cutoffs, or this many of them, evenly spread."""
    informative = feedback.revealed.any(1)
    for rows in selections:
        cutoffs = feedback.cutoff[rows & informative].unique()
        if max_windows is not None and len(cutoffs) > max_windows:
            spread = (torch.arange(max_windows, device=cutoffs.device) + 0.5) * len(cutoffs) / max_windows
            cutoffs = cutoffs[spread.long()]
        if len(cutoffs):
            yield feedback[rows & torch.isin(feedback.cutoff, cutoffs)]


def squared_error(forecast: Tensor, batch: Feedback) -> Tensor:
    return batch.errors(forecast).square().sum() / batch.revealed.sum().clamp(min=1)


def descend(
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
    index = {name: present if name in state.initial_rows else ... for name in state.arrays}
    arrays = {
        name: array[index[name]] for name, array in state.arrays.items() if not name.startswith("adam.")
    }
    weights = {
        name: array.detach().requires_grad_()
        for name, array in arrays.items()
        if not name.startswith(UNTRAINED)
    }
    gradients = [2 * penalty * weight.detach() for weight in weights.values()] if penalty else []
    total = penalty * _squared_norm(list(weights.values())) if penalty else batch.frozen.new_zeros(())
    for rows in batches(batch.group, adapter.rows_per_pass(batch.task)):
        part = batch[rows]
        with torch.enable_grad():
            forecast = adapter.forecast(Weights(arrays | weights, state.initial_rows, local[rows]), part)
            value = loss(forecast, part) * part.revealed.sum() / batch.revealed.sum()
            found = torch.autograd.grad(value, list(weights.values()), materialize_grads=True)
        if gradients:
            torch._foreach_add_(gradients, found)
        gradients = gradients or [gradient.clone() for gradient in found]
        total = total + value.detach()
    norm = _squared_norm(gradients).sqrt()
    if not norm.isfinite():
        return float(total)
    if clip is not None:
        torch._foreach_mul_(gradients, (total.clamp(*clip) / (norm + 1e-6)).clamp(max=1))

    state["adam.steps"] += 1
    state["adam.series_steps"][slots] += 1
    for (name, weight), gradient in zip(weights.items(), gradients, strict=True):
        gradient.add_(weight, alpha=weight_decay)
        steps = state["adam.steps"]
        if name in state.initial_rows:
            steps = state["adam.series_steps"][slots].view(-1, *[1] * (gradient.ndim - 1))
        names = (name, f"adam.m.{name}", f"adam.v.{name}")
        _, mean, square = updated = [state[each][index[name]] for each in names]
        mean.lerp_(gradient, 1 - BETAS[0])
        square.lerp_(gradient.square_(), 1 - BETAS[1])
        size = torch.div(square, 1 - BETAS[1] ** steps, out=gradient).sqrt_().add_(EPSILON)
        updated[0].addcdiv_(mean, size.mul_(1 - BETAS[0] ** steps), value=-learning_rate)
        if index[name] is slots:
            for each, array in zip(names, updated, strict=True):
                state[each][slots] = array
    return float(total)


def _squared_norm(arrays: list[Tensor]) -> Tensor:
    return torch.stack([array.flatten() @ array.flatten() for array in arrays]).sum()
