"""Gradient training for adapters: weights as named arrays, the batches to train on, and Adam."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.optim.adam import adam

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


class BySeries:
    """Rows laid out as ``(series, places, n)``, so that each series' matrix is used once."""

    def __init__(self, series: Tensor) -> None:
        self.present, index = series.unique(return_inverse=True)
        place = places(index)
        self.width = int(place.max()) + 1
        self.cell = place.add(index, alpha=self.width)
        rows = torch.arange(len(index), device=index.device)
        self.row = index.new_zeros(len(self.present) * self.width).index_copy_(0, self.cell, rows)

    def linear(self, matrices: Tensor, values: Tensor) -> Tensor:
        matrices = matrices if len(self.present) == len(matrices) else matrices.index_select(0, self.present)
        laid_out = values.index_select(0, self.row).view(len(matrices), self.width, -1)
        return laid_out.bmm(matrices.mT).flatten(0, 1).index_select(0, self.cell)


@dataclass(frozen=True)
class Weights:
    """A model's view of its arrays, for some rows."""

    arrays: Mapping[str, Tensor]
    per_series: Mapping[str, Tensor]
    """Its keys are the names of the arrays that have a row per series."""
    series: Tensor
    """``(rows,)``: each row's place in those."""
    prefix: str = ""
    _layout: list[BySeries] = field(default_factory=list)
    """Made when first needed, and shared with the views ``within``."""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.arrays

    def __getitem__(self, name: str) -> Tensor:
        """A shared array as it is, and a per-series one as ``(rows, ...)``."""
        array = self.arrays[self.prefix + name]
        return array.index_select(0, self.series) if self.prefix + name in self.per_series else array

    def within(self, part: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{part}.")

    def for_rows(self, rows: Tensor) -> "Weights":
        return replace(self, series=self.series[rows], _layout=[])

    def kept(self, name: str) -> Tensor:
        return self.arrays[f"kept.{name}"]

    def linear(self, name: str, values: Tensor) -> Tensor:
        """Map ``(rows, n)`` through a shared or per-series ``(m, n)``, which is never copied for each row."""
        matrix = self.arrays[self.prefix + name]
        if self.prefix + name not in self.per_series:
            return torch.nn.functional.linear(values, matrix)
        self._layout[:] = self._layout or [BySeries(self.series)]
        return self._layout[0].linear(matrix, values)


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


def thinned(
    feedback: Feedback, selections: list[Tensor], max_windows: int | None, base_windows: int | None = None
) -> Iterator[Feedback]:
    """At most ``max_windows`` of each selection's informative cutoffs. ``base_windows`` call the base."""
    for rows in selections:
        cutoffs = _spread(feedback.cutoff[rows & feedback.informative].unique(), max_windows)
        if len(cutoffs):
            batch = feedback[rows & torch.isin(feedback.cutoff, cutoffs)]
            if base_windows is not None and len(cutoffs) > base_windows:
                offset = int(feedback.cutoff[-1] + cutoffs[0]) * 0.618034 % 1  # so that no phase is favoured
                through = torch.isin(batch.cutoff, _spread(cutoffs, base_windows, offset))
                batch = replace(batch, through_base=through)
            yield batch


def _spread(values: Tensor, most: int | None, offset: float = 0.5) -> Tensor:
    if most is None or len(values) <= most:
        return values
    return values[[int((index + offset) * len(values) / most) for index in range(most)]]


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
            forecast = adapter.forecast(Weights(arrays | weights, state.initial_rows, local[rows]), part)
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
    runs, rows, steps, copies = sizes.tolist(), list[Sequence[Tensor]](), [], Arrays()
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
