"""A table's time columns as one index, in the right zone."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta, timezone, tzinfo
from typing import Any

import numpy as np
import pandas as pd

from ..arrays import first_true
from .columns import TIME_PARTS, plain_name
from .grid import Grid, in_nanoseconds
from .placing import infer_grid
from .spellings import Reading, holds_times, looks_like_clock, read_spelled

YEARS = (1700, 2250)


@dataclass(frozen=True)
class Times:
    index: pd.Index
    """Datetimes or 64-bit integers."""
    form: str | None = None
    """The ``date_format`` that they were read by."""
    had_offsets: bool = False
    label: tzinfo | None = None
    """If they follow the local calendar, and so have lost their UTC offsets: the last of those."""

    @property
    def zone(self) -> Any:
        return getattr(self.index, "tz", None)


def read_times(
    columns: Sequence[pd.Series],
    series: np.ndarray,
    form: str | None,
    zone: Any,
    grid: Grid | None,
    earlier_zone: Any = None,
) -> Times:
    """``series`` numbers each row's. ``zone`` is the user's, and ``earlier_zone`` that of earlier calls."""
    if not len(series) and not holds_times(columns[0]):
        is_steps = grid is not None and grid.unit == "integer"
        return Times(pd.Index([], np.int64) if is_steps else pd.DatetimeIndex([], tz=zone or earlier_zone))
    column = _joined(columns)
    times, form, offsets = _read(column, form, grid)
    if not isinstance(times, pd.DatetimeIndex):
        return Times(times)
    for year in {times.min().year, times.max().year} if len(times) else ():
        if not YEARS[0] <= year <= YEARS[1]:
            raise ValueError(
                f"Column {column.name!r} has a time in the year {year}; the limits are 1700 and 2250."
            )
    times = in_nanoseconds(times)
    if offsets is not None:
        return _with_offsets(times, offsets, series, form, zone or earlier_zone, grid)
    if form in ("unix", "unix-ms") and (zone or earlier_zone):
        times = times.tz_localize("UTC").tz_convert(zone or earlier_zone)
    elif zone is not None:
        times = times.tz_convert(zone) if times.tz else _localized(times, series, zone, column)
    return Times(times, form)


def require_filled(column: pd.Series) -> pd.Series:
    if column.hasnans:
        raise ValueError(f"Column {column.name!r} is empty in row {column.index[column.isna()][0]}.")
    return column


def _read(column: pd.Series, form: str | None, grid: Grid | None) -> Reading:
    if isinstance(column.dtype, pd.CategoricalDtype):
        column = column.astype(column.dtype.categories.dtype)
    if isinstance(column.dtype, pd.PeriodDtype):
        return Reading(pd.DatetimeIndex(column.dt.start_time))
    if not holds_times(column):
        return read_spelled(column, form, grid)
    if column.dtype == object and len({str(getattr(each, "tzinfo", None)) for each in column}) > 1:
        return read_spelled(column.astype(str), None, grid)  # several zones, each as its offset
    try:
        return Reading(pd.DatetimeIndex(column))
    except pd.errors.OutOfBoundsDatetime:
        raise ValueError(f"Column {column.name!r} has a time outside the years 1700 to 2250.") from None


def _joined(columns: Sequence[pd.Series]) -> pd.Series:
    """Several columns as one of text: a date and a time of day, or parts from the year down."""
    first, *others = map(require_filled, columns)
    if not others:
        return first
    parts = {plain_name(each.name): each.astype(str).str.removesuffix(".0") for each in columns}
    if "year" in parts and set(parts) <= set(TIME_PARTS):
        text = _from_parts(parts)
    elif len(others) > 1:
        raise ValueError(
            f"The columns {[each.name for each in columns]} do not make a time. Name one column, a date and "
            f"a time of day, or columns among {list(TIME_PARTS)}."
        )
    elif others[0].dtype.kind == "m" or isinstance(others[0].iloc[0], timedelta):
        return (pd.to_datetime(first) + others[0]).rename(first.name)
    else:
        date, clock = parts.values()
        text = date + " " + (clock if looks_like_clock(others[0].iloc[0]) else clock.str.zfill(2) + ":00")
    return text.rename(first.name)


def _from_parts(parts: dict[str, pd.Series]) -> pd.Series:
    year = parts["year"]
    if "month" not in parts:
        letter, part = ("W", "week") if "week" in parts else ("Q", "quarter")
        return year + "-" + letter + parts[part].str.lstrip("WQwq") if part in parts else year
    month, day, hour, minute = (
        parts[name].str.zfill(2) if name in parts else default
        for name, default in (("month", ""), ("day", "01"), ("hour", "00"), ("minute", "00"))
    )
    return year + "-" + month + "-" + day + " " + hour + ":" + minute


def _with_offsets(
    local: pd.DatetimeIndex,
    offsets: np.ndarray,
    series: np.ndarray,
    form: str | None,
    zone: Any,
    grid: Grid | None,
) -> Times:
    """With no zone, days and opening hours keep to the local clock, and other times go to UTC."""
    instants = (local - offsets).tz_localize("UTC")
    if zone is not None:
        return Times(instants.tz_convert(zone), form)
    keeps_local_hours = len(set(local.unique().time)) <= len(set(instants.unique().time))
    if (grid or infer_grid(series, local)).is_absolute or not keeps_local_hours:
        return Times(instants, form, had_offsets=True)
    latest = np.unique(offsets[local == local.max()])
    return Times(local, form, True, timezone(latest[0].item()) if len(latest) == 1 else None)


def _localized(times: pd.DatetimeIndex, series: np.ndarray, zone: Any, column: pd.Series) -> pd.DatetimeIndex:
    """Of a time that comes twice as the clocks go back, the earlier row of a series is the earlier time."""
    early, late = (
        times.tz_localize(zone, ambiguous=np.full(len(times), is_early), nonexistent="NaT")
        for is_early in (True, False)
    )
    if (row := first_true(early.isna())) is not None:
        raise ValueError(
            f"Row {column.index[row]} has the time {times[row]}, which the clock change in {zone} skipped. "
            "If every day has 24 hours, leave the time zone out."
        )
    twice = np.flatnonzero(early != late)
    if not len(twice):
        return early
    steps = pd.Series(times.asi8).groupby(series).diff()
    rising, falling = ((sign * steps > 0).groupby(series).transform("mean")[twice] for sign in (1, -1))
    repeats = pd.Series(twice).groupby([series[twice], times[twice]])
    shuffled = (np.minimum(rising, falling) > 0.25).to_numpy() & (repeats.transform("size") > 1)
    if (place := first_true(shuffled.to_numpy())) is not None:
        raise ValueError(
            f"Row {column.index[twice[place]]} has the time {times[twice[place]]}, which came twice at the "
            f"clock change in {zone}. Put the rows in time order, or write the times with their UTC offsets."
        )
    is_late = np.zeros(len(times), bool)
    is_late[twice] = np.where(rising >= falling, repeats.cumcount(), repeats.cumcount(ascending=False)) > 0
    return early.where(~is_late, late)


def require_zone(name: str) -> str:
    try:
        pd.Timestamp(0, tz=name)
    except (KeyError, ValueError, TypeError):
        raise ValueError(f"{name!r} is no time zone such as 'Europe/Berlin' or 'UTC+01:00'.") from None
    return name
