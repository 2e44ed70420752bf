"""Puts the rows of series on one time grid: its frequency, jitter and repeated times."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from ..arrays import first_true
from .grid import Grid
from .schedules import DAY, MINUTE, MonthDays, Timetable

Duplicates = Literal["error", "last", "mean"]
UNKNOWN = -1
ROUND_STEPS = np.array(
    [count * 10**6 for count in (1, 10, 20, 50, 100, 200, 250, 500)]
    + [count * unit for count in (1, 2, 5, 10, 15, 20, 30) for unit in (10**9, MINUTE)]
    + [hours * 60 * MINUTE for hours in (1, 2, 3, 4, 6, 8, 12, 24, 168, 336)]
)
"""In nanoseconds: the usual steps from a millisecond to a fortnight."""
CROWDED_SHARE = 0.1
"""If more of a series' rows than this share a step with another, the frequency is too coarse."""


@dataclass(frozen=True)
class Placing:
    """The rules for it."""

    grid: Grid | None
    snaps: bool
    """Whether a time off the grid goes to the nearest step."""
    duplicates: Duplicates
    phases: Callable[[Sequence[Hashable]], np.ndarray]
    """The phase of each series that is known already, else ``UNKNOWN``."""
    zone: str | None = None
    """That of earlier calls."""


class Placed:
    """Rows sorted by series and time, one per step. ``take`` brings a column into that form."""

    def __init__(self, ids: Sequence[Hashable], series: np.ndarray, times: pd.Index, rules: Placing) -> None:
        self.ids = ids
        self.rules = rules
        clock = times.asi8 if isinstance(times, pd.DatetimeIndex) else times.to_numpy()
        in_order = not (
            (series[1:] < series[:-1]) | ((series[1:] == series[:-1]) & (clock[1:] < clock[:-1]))
        ).any()
        self._order = slice(None) if in_order else np.lexsort((clock, series))
        self._series = series[self._order]
        self._times = times[self._order]
        follows = _repeats(self._series)
        self._same_time = follows & _repeats(clock[self._order])
        self.grid = rules.grid or _infer_grid(follows & ~self._same_time, self._times)
        self.phase, step = self._locate()
        self._same_step = follows & _repeats(step)
        self._last = last = np.append(~self._same_step, True) if self._same_step.any() else slice(None)
        self.series = self._series[last]
        self.step = step[last]
        self.counts = np.bincount(self.series, minlength=len(ids))
        if rules.duplicates == "error":
            self._require_room()

    def take(self, values: np.ndarray, advice: Callable[[], str] = str, strict: bool = True) -> np.ndarray:
        """The values in order, one per step. Unless ``strict``, the last of two that disagree is taken.

        ``advice`` may know a better remedy for such rows.
        """
        values = values[self._order]
        if not self._same_step.any():
            return values
        if self.rules.duplicates == "error" and strict:
            differ = self._same_time & ~np.isclose(values[1:], values[:-1], 0, 0, equal_nan=True)
            if (row := first_true(differ)) is not None:
                raise ValueError(
                    f"Series {self.ids[self._series[row]]!r} has two different values at {self._times[row]}. "
                    f"{advice()}To settle such rows, pass duplicates='last' or duplicates='mean'."
                )
        by_step = pd.Series(values).groupby(np.append(0, (~self._same_step).cumsum()))
        return (by_step.mean() if self.rules.duplicates == "mean" else by_step.last()).to_numpy()

    def last(self, values: np.ndarray) -> np.ndarray:
        """The values in order, with the last of each step."""
        return values[self._order][self._last]

    def _locate(self) -> tuple[np.ndarray, np.ndarray]:
        """Each series' phase and each row's step."""
        grid = self.grid
        series = self._series
        if not len(series):
            return self.rules.phases(self.ids), np.empty(0, np.int64)
        known = self.rules.phases(self.ids)
        times = self._times
        step, phase = grid.locate(times)
        anchor = known.copy()
        anchor[series] = phase
        if self.rules.snaps and (grid.unit == "B" or grid.schedule):
            times = self._at_nearest_ticks(phase, known)
            step, phase = grid.locate(times)
            anchor[series] = phase
        elif self.rules.snaps:
            if (phase != anchor[series]).any() and grid.unit == "M":
                usual = _commonest(series, phase)[0]
                anchor[usual.index] = usual
            elif (phase != anchor[series]).any():
                anchor = _anchors(series, phase, grid.size, anchor)
            anchor = np.where(known == UNKNOWN, anchor, known)
            return anchor, grid.snap(step, phase, anchor[series])
        if (row := first_true(grid.is_closed(times))) is not None:
            whole = Grid("ns", grid.size if grid.schedule else DAY)
            raise ValueError(
                f"Series {self.ids[series[row]]!r} has a row at {times[row]}, when the calendar '{grid}' is "
                f"closed. Leave such rows out, or start a new predictor with freq={whole.freq!r}."
            )
        off = phase != anchor[series]
        if grid.unit == "M":  # the 28th, 29th or 30th is the end of some months
            np.minimum.at(anchor, series, phase)
            anchor = np.where(known == UNKNOWN, anchor, known)
            off = grid.stamps(step, anchor[series], times.tz) != times
        elif off.any():
            off = phase != _commonest(series, phase)[0].loc[series].to_numpy()
        if (row := first_true(off)) is not None:
            raise ValueError(
                f"Series {self.ids[series[row]]!r} is off its grid of {grid} at {times[row]}. If the times "
                f"jitter around that grid, pass freq={grid.freq!r}: each then goes to the nearest step."
            )
        return anchor, step

    def _at_nearest_ticks(self, phase: np.ndarray, known: np.ndarray) -> pd.Index:
        """The local times, each moved to its series' usual place in the nearest tick of the calendar."""
        tick = self.grid.size if self.grid.schedule else DAY
        usual = _anchors(self._series, phase % tick, tick, known.copy())
        anchor = np.where(known == UNKNOWN, usual, known % tick)[self._series]
        late = (phase - anchor + tick // 2) % tick - tick // 2
        return self._times.tz_localize(None) - late.astype("m8[ns]")

    def _require_room(self) -> None:
        crowded = np.bincount(self._series[1:][self._same_step & ~self._same_time], minlength=len(self.ids))
        if (series := first_true(crowded > np.maximum(2, CROWDED_SHARE * self.counts))) is not None:
            raise ValueError(
                f"Series {self.ids[series]!r} has {crowded[series]} rows that share a step of {self.grid} "
                "with another. Pass a finer freq, or duplicates='mean' to average them."
            )


def _repeats(values: np.ndarray) -> np.ndarray:
    return np.asarray(values[1:] == values[:-1])


def _commonest(series: np.ndarray, phase: np.ndarray) -> tuple[pd.Series, pd.Series]:
    """By series: its commonest phase, and the share of its rows that have it."""
    shares = (
        pd.Series(phase, name="phase").groupby(series).value_counts(normalize=True).groupby(level=0).head(1)
    )
    shares = shares.reset_index("phase")
    return shares["phase"], shares["proportion"]


def _anchors(series: np.ndarray, phase: np.ndarray, size: int, anchors: np.ndarray) -> np.ndarray:
    """The phase of most of a series' rows or, if they have none in common, the nearest quarter step."""
    usual, share = _commonest(series, phase)
    turn = 2 * np.pi * (phase / size)
    centre = np.arctan2(np.bincount(series, np.sin(turn)), np.bincount(series, np.cos(turn)))[usual.index]
    quarter = np.round(2 * centre / np.pi).astype(np.int64) % 4 * size // 4
    anchors[usual.index] = np.where(share > 0.5, usual, quarter)
    return anchors


def infer_grid(series: np.ndarray, times: pd.Index) -> Grid:
    """For rows in any order."""
    rules = Placing(None, False, "last", lambda ids: np.full(len(ids), UNKNOWN))
    return Placed(range(series.max() + 1), series, times, rules).grid


def _infer_grid(follows: np.ndarray, times: pd.Index) -> Grid:
    """The grid of the commonest distance between a series' neighbouring rows."""
    if not follows.any():
        raise ValueError("No series has two rows, so the frequency cannot be inferred: pass freq=...")
    if not isinstance(times, pd.DatetimeIndex):
        return Grid("integer", int(np.gcd.reduce(np.diff(times.to_numpy(np.int64))[follows])))
    local = times.tz_localize(None)
    distances = np.diff(local.asi8)[follows]
    if times.tz and np.median(distances) < 0.95 * DAY:  # such steps run through a clock change
        distances = np.diff(times.asi8)[follows]
    usual = int(pd.Series(distances).mode()[0])
    distinct = local.unique().sort_values()
    if distances.min() >= 5 * DAY and (found := _monthly_grid(distinct, local, follows, distances)):
        return found
    # Where rows are sparse, or come on some weekdays, the commonest distance spans several steps.
    common = int(np.gcd.reduce(distances))
    if np.mean(distances % usual > 0) > 0.2 and (common == distances.min() or common % DAY == 0):
        usual = common
    elif (distances % usual).any():  # they jitter
        typical = np.median(distances)
        nearest = ROUND_STEPS[np.abs(np.log(ROUND_STEPS / typical)).argmin()]
        usual = int(nearest) if abs(nearest / typical - 1) < 0.1 else usual
    if distances.max() > usual:
        if timetable := Timetable.seen_in(distinct.asi8, usual):
            return Grid.on(timetable)
        if usual == DAY and distinct.dayofweek.max() < 5:
            return Grid("B", 1)
    return Grid("ns", usual)


def _monthly_grid(
    distinct: pd.DatetimeIndex, times: pd.DatetimeIndex, follows: np.ndarray, distances: np.ndarray
) -> Grid | None:
    """Months, quarters or years, or certain days of them."""
    months = np.diff(times.to_numpy().astype("M8[M]").astype(np.int64))[follows]
    if months.min() > 0 and ((distinct.day == distinct.day.max()) | distinct.is_month_end).all():
        return Grid("M", int(np.gcd.reduce(months)))
    if not (distances % distances.min()).any():
        return None
    days_apart = float(distances[distances < 1.4 * np.median(distances)].mean()) / DAY
    if schedule := MonthDays.seen_in(distinct, days_apart):
        return Grid.on(schedule)
    count = round(days_apart / 30.44)
    return Grid("M", count) if count and abs(days_apart - 30.44 * count) < 1.5 else None
