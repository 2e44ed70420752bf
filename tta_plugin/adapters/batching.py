"""Which windows a gradient step trains on, and how long a batch of them is."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .windows import Feedback

FLAT_PERIOD = 24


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
    feedback: Feedback, selections: list[Tensor], max_windows: int | None, base_stride: int | None = None
) -> Iterator[Feedback]:
    """At most ``max_windows`` of each selection's cutoffs. One per ``base_stride`` steps calls the base."""
    for rows in selections:
        informative = feedback.cutoff[rows & feedback.informative].unique()
        if not len(informative):
            continue
        cutoffs = _spread(informative, max_windows)
        batch = feedback[rows & torch.isin(feedback.cutoff, cutoffs)]
        count = base_stride and max(2, round(int(informative[-1] - informative[0] + 1) / base_stride))
        if count and count < len(cutoffs):
            offset = int(feedback.cutoff[-1] + cutoffs[0]) * 0.618034 % 1  # so that no phase is favoured
            batch = replace(batch, through_base=torch.isin(batch.cutoff, _spread(cutoffs, count, offset)))
        yield batch


def _spread(values: Tensor, most: int | None, offset: float = 0.5) -> Tensor:
    if most is None or len(values) <= most:
        return values
    return values[[int((index + offset) * len(values) / most) for index in range(most)]]
