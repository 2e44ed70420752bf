"""What the series' past says about a forecast: whether it may be corrected, and within what limits."""

import torch
from torch import Tensor

from ..adapters import Windows
from ..arrays import any_in_row
from ..backbones import Forecast
from ..combine.chain import Limits, Status
from .regimes import WATCHED, has_leapt
from .scaling import FALSE_RUN, MIN_OBSERVATIONS
from .store import SeriesStore

MOVEMENT_PERIODS = 3


def assess(store: SeriesStore, windows: Windows, base: Forecast) -> tuple[Tensor, Limits]:
    """Each window's status if it were corrected, and the limits of its values."""
    scales = store.scales
    slot = windows.slot
    cutoff = windows.cutoff
    watched = store.values(slot, cutoff - windows.delay, WATCHED * scales.period, windows.oldest)
    recent = watched[:, -MOVEMENT_PERIODS * scales.period :]
    repeats_false_values = scales.is_implausible(slot, base.mean).sum(1) >= FALSE_RUN
    broken = scales.is_broken(slot, cutoff, recent) | repeats_false_values
    if scales.finds_breaks:
        broken |= has_leapt(watched, scales.period)

    status = torch.where(cutoff < store.index.frontier, Status.ADAPTED_BUT_LAGGING, Status.ADAPTED)
    status[windows.scale == 0] = Status.CONSTANT_HISTORY
    status[scales.peek("observations")[slot] < MIN_OBSERVATIONS] = Status.SHORT_HISTORY
    status[broken] = Status.BREAK

    recent.masked_fill_(scales.is_implausible(slot, recent), torch.nan)
    movement = recent.nan_to_num(-torch.inf).amax(1) - recent.nan_to_num(torch.inf).amin(1)
    never_negative = store.peek("negative_since")[slot] > cutoff
    whole = store.peek("fractional_since")[slot] > cutoff
    floor = torch.zeros_like(movement).where(never_negative, -torch.inf)
    return status, Limits(floor, _ceiling(store, windows), whole, movement.clamp_(min=0))


def _ceiling(store: SeriesStore, windows: Windows) -> Tensor:
    """The level at which each series saturates, unless it has passed that since it was measured."""
    ceiling = store.scales.peek("ceiling")[windows.slot]
    rows = ceiling.isfinite().nonzero()[:, 0]
    if len(rows):
        slot = windows.slot[rows]
        cutoff = windows.cutoff[rows]
        measured_at = store.scales.peek("scaled_at")[slot]
        length = int((cutoff - measured_at).max().clamp(1, store.history.length))
        passed = any_in_row(store.values(slot, cutoff, length, measured_at) > ceiling[rows, None])
        ceiling[rows[passed]] = torch.inf
    return ceiling
