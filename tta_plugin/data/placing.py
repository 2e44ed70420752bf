"""Puts the rows of series on one time grid: its frequency, jitter and repeated times."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from ..arrays import first_true
from .grid import Grid

Duplicates = Literal["error", "last", "mean"]
UNKNOWN = -1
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

    def take(self, values: np.ndarray, advice: str = "", strict: bool = True) -> np.ndarray:
        """The values in order, one per step. Unless ``strict``, the last of two that disagree is taken."""
        values = values[self._order]
        if not self._same_step.any():
            return values
        if self.rules.duplicates == "error" and strict:
            differ = self._same_time & ~np.isclose(values[1:], values[:-1], 0, 0, equal_nan=True)
            if (row := first_true(differ)) is not None:
                raise ValueError(
                    f"Series {self.ids[self._series[row]]!r} has two different values at {self._times[row]}. "
                    f"Pass duplicates='last' or duplicates='mean' to settle such rows{advice}."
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
        step, phase = grid.locate(self._times)
        known = self.rules.phases(self.ids)
        anchor = known.copy()
        anchor[series] = phase
        if self.rules.snaps and grid.unit in ("ns", "integer"):
            if (phase != anchor[series]).any():
                anchor = _anchors(series, phase, grid.size, anchor)
            anchor = np.where(known == UNKNOWN, anchor, known)
            return anchor, grid.snap(step, phase, anchor[series])
        off = phase != anchor[series]
        if grid.unit == "M":  # the 28th, 29th or 30th is the end of some months
            np.minimum.at(anchor, series, phase)
            anchor = np.where(known == UNKNOWN, anchor, known)
            off = grid.stamps(step, anchor[series], self._times.tz) != self._times
        elif off.any():
            off = phase != _commonest(series, phase)[0].loc[series].to_numpy()
        if (row := first_true(off)) is not None:
            raise ValueError(
                f"Series {self.ids[series[row]]!r} is off its grid of {grid} at {self._times[row]}. "
                f"Pass the right frequency, such as freq={grid.freq!r}: times then go to the nearest step."
            )
        return anchor, step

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
    local = times if times.tz is None else times.tz_localize(None)
    distances = pd.Series(np.diff(local.asi8)[follows])
    if (
        times.tz and distances.median() < pd.Timedelta(hours=23).value
    ):  # such steps run through a clock change
        distances = pd.Series(np.diff(times.asi8)[follows])
    usual = pd.Timedelta(distances.mode()[0])
    months = round(usual.days / 30.44)
    near_months = months and abs(usual.days - months * 30.44) < 3
    if near_months and ((local.day == local.day.max()) | local.is_month_end).all():
        return Grid("M", months)
    if usual == pd.Timedelta(days=1) and local.dayofweek.max() < 5 and distances.max() > usual.value:
        return Grid("B", 1)
    return Grid.of(usual)
