"""Where a series' present regime began, and which of its values cannot be true.

The history is cut into periods, each a whole number of seasons. A break is where several periods in a row lie
far outside all that the series has done, or hardly move any more. If it later returns to what it was, the
stretch in between was an excursion, and the earlier history counts again. The guard meets milder changes.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

LASTING = 3
"""A change is a break once it has lasted this many periods, which a holiday does not."""
REFERENCE = 12
"""The usual distance between periods is the median over this many before a break."""
MOVED = 6.0
EXPLODED = 20.0
COLLAPSED = 0.05
"""In usual distances: how far a steady new regime lies, how far any other, how little a dead one moves."""
SEVERE = 4.0
SHRUNK = 8.0
"""A break must also lie so many of the series' deviations away, or shrink the deviation by this factor."""
OFTEN_STUCK = 0.02
"""A series that stands still for a larger share of its periods, as rain does, is not broken when it does."""
WATCHED = 7
CLEAR = 2.0
"""Until a break is certain, so many periods are watched for a leap by so many earlier ranges."""
IMPLAUSIBLE = 10.0
"""A value counts as false if it lies this many usual ranges outside the usual range."""


class Regime(NamedTuple):
    """Each is ``(rows,)``, in periods from the first one given."""

    start: Tensor
    excursion_start: Tensor
    excursion_stop: Tensor
    usual_distance: Tensor
    """Between the latest periods and those ``LASTING`` before them."""
    usual_change: Tensor
    """Between neighbouring ones."""


def period_for(season: int) -> int:
    """The fewest whole seasons that hold seven steps."""
    return season * -(-7 // season)


def distance(one: Tensor, other: Tensor) -> Tensor:
    """Between periods, which run along the last axis. NaN if they share no known step."""
    return (one - other).abs_().nanmean(-1)


def find_regime(periods: Tensor) -> Regime:
    """For ``(rows, periods, steps)``, NaN where missing."""
    across = _lagged_distance(periods, LASTING)
    change = _lagged_distance(periods, 1)
    usual_across = _median_before(across)
    usual_change = _median_before(change)

    # Entry j tests the periods j, j + 1, ... against the same number before j.
    nearest = _ahead(across, LASTING).amin(2)
    liveliest = _ahead(change, LASTING)[..., 1:].amax(2)
    was_steady = (usual_across > 0) | (_before(across).nan_to_num().amax(2) == 0)  # not merely sparse
    moved = (nearest > MOVED * usual_across) & (nearest > 2 * liveliest)
    breaks = was_steady & (moved | (nearest > EXPLODED * usual_across))
    breaks |= liveliest < COLLAPSED * usual_change

    places = torch.zeros(3, len(periods), dtype=torch.long, device=periods.device)
    for row in breaks.any(1).nonzero()[:, 0].tolist():
        found = _follow(periods[row], breaks[row], change[row])
        places[:, row] = places.new_tensor(found)
    return Regime(places[0], places[1], places[2], usual_across[:, -1], usual_change[:, -1])


def has_leapt(recent: Tensor, period: int) -> Tensor:
    """Whether ``(rows, WATCHED * period)`` values end in what may prove a break.

    For a little more than a period, all lie well clear of the range that the series had some periods ago.
    """
    earlier = recent[:, : 5 * period // 2]
    latest = recent[:, -(5 * period // 4) - 1 :]
    low, high = earlier.nan_to_num(torch.inf).amin(1), earlier.nan_to_num(-torch.inf).amax(1)
    margin = (CLEAR * (high - low)).where(earlier.isnan().sum(1) < period, torch.nan)[:, None]
    above, below = latest > high[:, None] + margin, latest < low[:, None] - margin
    missing = latest.isnan()
    return ((above | missing).all(1) | (below | missing).all(1)) & (2 * missing.sum(1) < period)


def plausible_range(periods: Tensor) -> tuple[Tensor, Tensor]:
    """``(rows,)`` each. The usual range holds three in four periods; if it is empty, all is plausible."""
    lows = periods.nan_to_num(torch.inf).amin(2).nan_to_num(torch.nan, torch.nan)
    highs = periods.nan_to_num(-torch.inf).amax(2).nan_to_num(torch.nan, torch.nan, torch.nan)
    low = lows.nanquantile(0.25, 1, interpolation="higher")
    high = highs.nanquantile(0.75, 1, interpolation="lower")
    settled = (high > low) & ((~lows.isnan()).sum(1) > LASTING)
    margin = (IMPLAUSIBLE * (high - low)).where(settled, torch.inf)
    return low.nan_to_num() - margin, high.nan_to_num() + margin


def _follow(periods: Tensor, breaks: Tensor, change: Tensor) -> list[int]:
    """One series' start and latest excursion. The period in which a break falls is on neither side."""
    start = 0
    excursion = [0, 0]
    settled = 0  # breaks up to here are explained
    for place in (breaks & ~breaks.roll(1)).nonzero()[:, 0].tolist():
        before = periods[start : place - 1]
        after = periods[place + 1 : place + LASTING]
        stuck = bool(change[place + LASTING - 1] == 0)
        earlier = change[start:place]
        often_stuck = (earlier == 0).sum() > OFTEN_STUCK * (~earlier.isnan()).sum()
        if place <= settled or not len(before) or (stuck and often_stuck):
            continue
        deviation = _deviation(before)
        far = distance(after[:, None], before[-LASTING:]).nanmean() > SEVERE * deviation
        if not (far or SHRUNK * _deviation(after) < deviation):
            continue

        # It has returned once two periods in a row move as they used to, and are like those before.
        later = periods[place + LASTING - 1 :]
        alike = (distance(later[:, None], before[-LASTING:]) <= SEVERE / 2 * deviation).any(1) | stuck
        lively = change[place + LASTING :] >= 4 * COLLAPSED * earlier[-REFERENCE:].nanmedian()
        returned = (alike[:-1] & alike[1:] & lively).nonzero()
        if len(returned):
            settled = place + LASTING + int(returned[0])
            excursion = [place - 1, settled]
        else:
            start = place + 1
    return [start, *excursion]


def _deviation(periods: Tensor) -> Tensor:
    """Near the standard deviation, but not moved by a few wild periods."""
    return (periods - periods.nanmedian()).square().nanmean(1).nanquantile(0.6).sqrt()


def _lagged_distance(periods: Tensor, lag: int) -> Tensor:
    found = periods.new_full(periods.shape[:2], torch.nan)
    found[:, lag:] = distance(periods[:, lag:], periods[:, :-lag])
    return found


def _before(values: Tensor) -> Tensor:
    """``(rows, periods, REFERENCE)``: for each period, the values of those before it."""
    return pad(values, (REFERENCE, -1), value=torch.nan).unfold(1, REFERENCE, 1)


def _median_before(values: Tensor) -> Tensor:
    earlier = _before(values)
    return earlier.nanmedian(2).values.where((~earlier.isnan()).sum(2) >= LASTING, torch.nan)


def _ahead(values: Tensor, count: int) -> Tensor:
    return pad(values, (0, count - 1), value=torch.nan).unfold(1, count, 1)
