"""Each series' present regime, and its mean, deviation and season, by which adapters see it."""

from dataclasses import replace

import torch
from torch import Tensor

from ..adapters import Windows
from ..arrays import NEVER, VALUES_PER_BATCH
from ..state import State
from .buffer import SeriesBuffer
from .regimes import COLLAPSED, LASTING, MOVED, distance, find_regime, period_for, plausible_range
from .season import find_season

MIN_OBSERVATIONS = 8
TRIMMED_SHARE = 0.005
FALSE_RUN = 3
"""This many false values in a row are a break. Fewer are a spike."""


class Scales(State):
    """Learners read only the present regime, without its false values. The base is shown everything."""

    def __init__(self, history: SeriesBuffer, season: int, finds_breaks: bool, device: torch.device) -> None:
        self.finds_breaks = finds_breaks
        self.history = history
        self.season = season
        self.period = period_for(season)
        self.updates = 0
        """Counts the changes, so that windows on an old scale can be told."""
        zero = torch.zeros((), dtype=torch.float64)
        never = torch.tensor(NEVER)
        rows = {
            "loc": zero,
            "scale": zero,  # 0 while the series is too short or constant
            "season": torch.tensor(season),
            "observations": torch.tensor(0),
            "scaled_at": never,
            "regime_start": never,
            "excursion": torch.stack([never, never]),  # its first step, and the step after it
            "plausible": torch.stack([zero - torch.inf, zero + torch.inf]),
            "has_false_values": torch.tensor(False),
            "ceiling": zero + torch.inf,
            "usual_distance": zero + torch.nan,
            "usual_change": zero + torch.nan,
        }
        super().__init__(per_series=rows)
        self.to(device)

    def columns(self, slot: Tensor) -> dict[str, Tensor]:
        """These series' fields of ``Windows``."""
        names = ("season", "loc", "scale", "regime_start")
        columns = {name: self.peek(name).index_select(0, slot) for name in names}
        return columns | {"usable": columns["scale"] > 0}

    def refreshed(self, windows: Windows) -> Windows:
        """The windows on their series' current scales."""
        return replace(windows, **self.columns(windows.slot))  # type: ignore[arg-type]

    def read(self, slot: Tensor, last: Tensor, length: int, oldest: Tensor) -> Tensor:
        """As ``SeriesBuffer.read``, with NaN for false values and before the present regime."""
        values = self.history.read(slot, last, length, oldest.maximum(self.peek("regime_start")[slot]))
        rows = self.peek("has_false_values")[slot].nonzero()[:, 0]
        if len(rows):
            values[rows] = self._without_false(values[rows], slot[rows], last[rows])
        return values

    def watch(self, slot: Tensor, value: Tensor) -> None:
        """Note false values as they arrive, so that none is read before the series is measured again."""
        self["has_false_values"][slot[self.is_implausible(slot, value[:, None])[:, 0]]] = True

    def is_implausible(self, slot: Tensor, values: Tensor) -> Tensor:
        """For ``(rows, n)``."""
        low, high = self.peek("plausible")[slot, None].unbind(2)
        return (values < low) | (values > high)

    def is_broken(self, slot: Tensor, cutoff: Tensor, recent: Tensor) -> Tensor:
        """Whether the ``recent`` values end in a run of false ones, or the regime is young or constant."""
        young = cutoff - self.peek("regime_start")[slot] < LASTING * self.period
        stuck = (self.peek("regime_start")[slot] > NEVER) & (self.peek("scale")[slot] == 0)
        return young | stuck | self.is_implausible(slot, recent[:, -FALSE_RUN:]).all(1)

    def is_stale(self, slot: Tensor, known: Tensor) -> Tensor:
        """Whether enough of the steps up to ``known`` are new, or the latest are unlike the rest."""
        scaled_at = self["scaled_at"][slot]
        scale = self["scale"][slot]
        waited = known - scaled_at
        last = known - (known + 1) % self.period  # of the latest whole period
        periods = self.history.read(slot, last, (LASTING + 1) * self.period, known - self.history.length)
        periods = periods.unflatten(1, (-1, self.period))
        far = distance(periods[:, -1], periods[:, 0]) > MOVED * self["usual_distance"][slot]
        calm = distance(periods[:, -1], periods[:, -2]) < COLLAPSED * self["usual_change"][slot]
        latest = self.history.read(slot, known, self.period, scaled_at + 1)
        outgrown = (scale == 0) | ((latest[:, -1] - self["loc"][slot]).abs() > 6 * scale)
        outgrown |= ((far | calm) & (last > scaled_at)) | self.is_implausible(slot, latest).any(1)
        return (waited > 0) & (outgrown | (waited >= self["observations"][slot] // 16))

    def update(self, slot: Tensor, known: Tensor) -> Tensor:
        """Measure the stale series on their steps up to ``known``. Returns the slots whose regime changed."""
        size = 1 + VALUES_PER_BATCH // self.period
        stale = torch.cat(list(map(self.is_stale, slot.split(size), known.split(size)))).nonzero()[:, 0]
        if not len(stale):
            return stale
        slot = slot[stale]
        known = known[stale]
        was = self["regime_start"][slot]
        oldest = self.history.oldest(slot, known)
        longest = int((known - oldest + 1).max().clamp(min=1))
        for rows in torch.arange(len(slot), device=slot.device).split(1 + VALUES_PER_BATCH // 4 // longest):
            self._find_regime(slot[rows], known[rows], oldest[rows])
            self._measure(slot[rows], known[rows], oldest[rows])
        self.updates += 1
        return slot[self["regime_start"][slot] != was]

    def _find_regime(self, slot: Tensor, known: Tensor, oldest: Tensor) -> None:
        if not self.finds_breaks:  # a state that was saved with the guard on may hold some
            for name in ("regime_start", "excursion", "plausible"):
                self[name][slot] = self.initial_rows[name]
            return
        last = known - (known + 1) % self.period
        count = int((last - oldest).max().clamp(min=0)) // self.period + 1
        periods = self.history.read(slot, last, count * self.period, oldest).unflatten(1, (count, -1))
        regime = find_regime(periods)
        first = last + 1 - count * self.period
        start = (first + regime.start * self.period).where(regime.start > 0, NEVER)
        excursion = torch.stack([regime.excursion_start, regime.excursion_stop], 1)
        place = torch.arange(count, device=slot.device)
        outside = (place < regime.start[:, None]) | ((place >= excursion[:, :1]) & (place < excursion[:, 1:]))
        self["regime_start"][slot] = start
        self["excursion"][slot] = (first[:, None] + excursion * self.period).where(
            excursion[:, 1:] > 0, NEVER
        )
        self["plausible"][slot] = torch.stack(
            plausible_range(periods.masked_fill_(outside[..., None], torch.nan)), 1
        )
        self["usual_distance"][slot] = regime.usual_distance
        self["usual_change"][slot] = regime.usual_change

    def _measure(self, slot: Tensor, known: Tensor, oldest: Tensor) -> None:
        oldest = oldest.maximum(self["regime_start"][slot])
        held = self.history.read(slot, known, int((known - oldest + 1).max().clamp(min=1)), oldest)
        values = self._without_false(held, slot, known)
        count = (~values.isnan()).sum(1)
        stored_early = self.history.peek("end")[slot] > known  # and not yet held against the new range
        self["has_false_values"][slot] = stored_early | (count < (~held.isnan()).sum(1))
        self["ceiling"][slot] = saturation_level(values)

        # The extremes are pulled in, so that a few wild values do not set the scale.
        cut = (count * TRIMMED_SHARE).ceil().long().clamp(max=values.shape[1] - 1)[:, None]
        low = -_largest(-values, cut)
        high = _largest(values, cut)
        values = torch.where(low < high, values.clamp(low, high), values)
        loc = values.nanmean(1)
        scale = (values - loc[:, None]).square().nanmean(1).sqrt()
        usable = (count >= MIN_OBSERVATIONS) & (scale > 1e-12 * loc.abs()) & scale.isfinite()
        standard = (values - loc[:, None]) / scale[:, None]
        self["loc"][slot] = loc.nan_to_num()
        self["scale"][slot] = scale.where(usable, 0.0)
        self["season"][slot] = find_season(standard, self.season).where(usable, self.season)
        self["observations"][slot] = count
        self["scaled_at"][slot] = known

    def _without_false(self, values: Tensor, slot: Tensor, last: Tensor) -> Tensor:
        step = last[:, None] + torch.arange(1 - values.shape[1], 1, device=slot.device)
        start, stop = self.peek("excursion")[slot, None].unbind(2)
        return values.masked_fill(
            self.is_implausible(slot, values) | ((step >= start) & (step < stop)), torch.nan
        )


def saturation_level(values: Tensor) -> Tensor:
    """``(rows,)``: the largest value if the series keeps running into it, and else infinity.

    It must be met on five occasions, and more often than the three next values together.
    """
    values = values.nan_to_num(-torch.inf)
    top = values.amax(1, keepdim=True)
    at_top = values == top
    occasions = (at_top[:, 1:] & ~at_top[:, :-1]).sum(1)
    if not (occasions >= 5).any():
        return torch.full_like(top[:, 0], torch.inf)
    below = top
    for _ in range(3):
        below = values.masked_fill(values >= below, -torch.inf).amax(1, keepdim=True)
    near_top = (values >= below) & ~at_top & values.isfinite()
    return top[:, 0].where((occasions >= 5) & (at_top.sum(1) > near_top.sum(1)), torch.inf)


def _largest(values: Tensor, rank: Tensor) -> Tensor:
    """``(rows, 1)``: each row's value at this rank from the top, counted from 0."""
    return values.nan_to_num(-torch.inf).topk(int(rank.max()) + 1).values.gather(1, rank)
