"""Gradient training for adapters: period-aware scheduling, the two updates, and Adam on named arrays."""

from collections.abc import Callable, Iterator, Mapping

import torch
from torch import Tensor

from ..arrays import batches
from ..state import State
from .windows import Feedback, Windows

Weights = Mapping[str, Tensor]
Model = Callable[[Weights, Tensor, Windows], Tensor]
"""``(weights, slot, windows)`` to a forecast; ``slot`` gives each window's row in per-series weights."""

FLAT_PERIOD = 24
BETAS, EPSILON = (0.9, 0.999), 1e-8


def dominant_period(context: Tensor) -> int:
    """PAAS: the period of the strongest frequency in the strongest row of ``(rows, time)``."""
    centred = (context - context.nanmean(1, keepdim=True)).nan_to_num()
    power = torch.fft.rfft(centred).abs().square()[:, 1:]
    if not power.numel() or power.max() < 1e-8:
        return FLAT_PERIOD
    return context.shape[1] // (_first_peak(power[_first_peak(power.sum(1))]) + 1)


def _first_peak(values: Tensor) -> int:
    """Argmax that rounding cannot flip: a spike has a flat spectrum, and standardised rows tie."""
    return int((values >= values.max() * (1 - 1e-4)).nonzero()[0])


def trainable(shared: Weights, per_series: Weights) -> State:
    """A state that holds these weights and Adam's moments for them."""

    def with_moments(weights: Weights, counter: str) -> dict[str, Tensor]:
        moments = {
            f"adam.{order}.{name}": torch.zeros_like(weights[name]) for name in weights for order in "mv"
        }
        return {**weights, **moments, counter: torch.zeros(())}

    return State(with_moments(shared, "adam.steps"), with_moments(per_series, "adam.series_steps"))


def updates(feedback: Feedback, max_windows: int | None) -> Iterator[Feedback]:
    """The closing batch, as far as it is revealed; then each batch that has matured, oldest first."""
    selections = [feedback.latest]
    selections += [
        feedback.due & (feedback.batch == batch) for batch in feedback.batch[feedback.due].unique()
    ]
    informative = feedback.revealed.any(1)
    for rows in selections:
        cutoffs = feedback.cutoff[rows & informative].unique()
        if max_windows is not None and len(cutoffs) > max_windows:
            spread = (torch.arange(max_windows, device=cutoffs.device) + 0.5) * len(cutoffs) / max_windows
            cutoffs = cutoffs[spread.long()]
        if len(cutoffs):
            yield feedback[rows & torch.isin(feedback.cutoff, cutoffs)]


def descend(
    state: State, model: Model, batch: Feedback, batch_rows: int, learning_rate: float, weight_decay: float
) -> None:
    """One Adam step on the mean squared error of the revealed entries. Absent series stay as they are."""
    slots, local = batch.slot.unique(return_inverse=True)
    names = [name for name in state.arrays if not name.startswith("adam.")]
    index = {name: slots if name in state.initial_rows else ... for name in names}
    weights = {name: state[name][index[name]].detach().requires_grad_() for name in names}
    gradients = {name: weight_decay * weight.detach() for name, weight in weights.items()}
    entries = batch.revealed.sum()
    for rows in batches(batch.group, batch_rows):
        part = batch[rows]
        with torch.enable_grad():
            error = (model(weights, local[rows], part) - part.frozen - part.residual) * part.revealed
            found = torch.autograd.grad(error.square().sum() / entries, list(weights.values()))
        for name, gradient in zip(names, found, strict=True):
            gradients[name] += gradient
    if not torch.stack([gradient.square().sum() for gradient in gradients.values()]).isfinite().all():
        return

    state["adam.steps"] += 1
    state["adam.series_steps"][slots] += 1
    for name, gradient in gradients.items():
        steps = state["adam.steps"]
        if name in state.initial_rows:
            steps = state["adam.series_steps"][slots].view(-1, *[1] * (gradient.ndim - 1))
        moments = []
        for order, beta, value in zip("mv", BETAS, (gradient, gradient.square()), strict=True):
            moment = state[f"adam.{order}.{name}"]
            moment[index[name]] = moved = moment[index[name]].lerp(value, 1 - beta)
            moments.append(moved / (1 - beta**steps))
        state[name][index[name]] -= learning_rate * moments[0] / (moments[1].sqrt() + EPSILON)
