"""Times from text and from numbers. What can be read in two ways is refused, never guessed."""

import re
import warnings
from datetime import time, timedelta
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from .grid import Grid

_SHORT_DATE = r"^(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})(?!\d),?(.*)$"
_ORDERS = {"%d/%m/%Y": (2, 1, 0), "%m/%d/%Y": (2, 0, 1), "%y/%m/%d": (0, 1, 2)}
"""Where the year, month and day stand."""
_OFFSET = r"^(.*:\d\d(?:\.\d+)?) ?(?:Z|UTC|GMT|(?:UTC|GMT)?([+-])(\d\d):?(\d\d)?)$"
_CODES = {5: "%Y%q", 7: "%Y%j", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
"""Dates written as numbers, by their digits. Six are a month or a week, and ``%q`` is the quarter."""
_COUNTED = {"excel": (25_000, 60_000), "unix": (5e8, 3e9), "unix-ms": (5e11, 3e12)}
"""Times as counts, with their usual range."""


class Reading(NamedTuple):
    times: pd.Index
    """Datetimes as they are written, or integers that number the steps."""
    form: str | None = None
    """The ``date_format`` that was given or found."""
    offsets: np.ndarray | None = None
    """From UTC, if the text has them."""


def holds_times(column: pd.Series) -> bool:
    kind = pd.api.types.infer_dtype(column[:100]) if column.dtype == object else column.dtype.kind
    return kind in ("M", "date", "datetime") or isinstance(column.dtype, pd.PeriodDtype)


def looks_like_date(value: Any) -> bool:
    pattern = (
        r"\d{1,4}[./-]\d{1,2}[./-]\d|\d{4}(-\d\d|-?[MW]\d\d?|[ -]?Q\d)$|Q\d \d{4}$"
        r"|\d{1,2}[ -][a-z]{3,9}[ -]\d\d|[a-z]{3,9}( \d{1,2},)?[ -]\d{4}"
    )
    return isinstance(value, str) and bool(re.match(pattern, value, re.IGNORECASE))


def looks_like_clock(value: Any) -> bool:
    is_text = isinstance(value, str) and bool(re.match(r"\d{1,2}:\d\d", value))
    return is_text or isinstance(value, time | timedelta)


def read_spelled(column: pd.Series, form: str | None, grid: Grid | None) -> Reading:
    """A column of text or numbers. The ``grid``, if it is known, tells steps, weeks and months apart."""
    if form is None and grid is not None and grid.unit == "integer":
        form = "steps"
    is_integer = column.dtype.kind in "iu"
    if is_integer and (form == "steps" or (form is None and not 19_000 <= column.min() < 21e12)):
        return Reading(pd.Index(column.to_numpy(np.int64)))
    codes, distinct = pd.factorize(column.astype(str) if column.dtype == object else column)
    rows = column.index[np.unique(codes, return_index=True)[1]]
    text = pd.Series(distinct.astype(str).str.strip(), name=column.name, dtype=object)
    try:
        _require(text, text != "", "")
        numbers = pd.to_numeric(text, errors="coerce")
        if numbers.notna().mean() > 0.5 and not looks_like_date(text[0]):
            found = _from_numbers(text.str.removesuffix(".0"), numbers, form, grid, is_integer)
        else:
            found = _from_text(text, form if form and "%" in form else None)
    except _Unreadable as error:
        place, complaint = error.args
        raise ValueError(f"Row {rows[place]} {complaint}") from None
    return Reading(found.times[codes], found.form, None if found.offsets is None else found.offsets[codes])


def as_numbers(times: pd.DatetimeIndex, form: str) -> pd.Index:
    """Times as a column of integers in this ``form`` has them."""
    if form == "excel":
        return (times.tz_localize(None) - pd.Timestamp("1899-12-30")).days
    if form in _COUNTED:
        return pd.Index(times.asi8 // (10**9 if form == "unix" else 10**6))
    if form == "%Y%q":
        return 10 * times.year + times.quarter
    return times.strftime(form).astype(np.int64)


class _Unreadable(Exception):
    """The position of a text, and what is wrong with its row."""


def _require(text: pd.Series, good: pd.Series, expected: str) -> None:
    if not good.all():
        place = good.idxmin()
        if not text[place]:
            raise _Unreadable(place, f"has no time in column {text.name!r}.")
        raise _Unreadable(place, f"of column {text.name!r} has {text[place]!r}, which is not {expected}.")


def _from_numbers(
    text: pd.Series, numbers: pd.Series, form: str | None, grid: Grid | None, is_integer: bool
) -> Reading:
    _require(text, numbers.notna(), "a number like the other times")
    form = form or _code(text, grid) or _count(text, numbers, is_integer)
    if form == "steps":
        _require(text, text.str.fullmatch(r"-?\d{1,18}"), "a date or a whole number of steps")
        return Reading(pd.Index(text.astype(np.int64)))
    if form == "excel":
        _require(text, numbers.between(0, 100_000), "a spreadsheet's date")
        times = pd.to_datetime(numbers, unit="D", origin="1899-12-30").dt.round("s")
    elif form in _COUNTED:
        unit = "s" if form == "unix" else "ms"
        times = pd.to_datetime(numbers.where(numbers.abs() < 3 * _COUNTED[form][1]), unit=unit).dt.round("ms")
    else:
        times = _parsed(text, form)
    _require(text, times.notna(), f"a time of the form {form!r}")
    return Reading(pd.DatetimeIndex(times), form)


def _code(text: pd.Series, grid: Grid | None) -> str | None:
    """The form of numbers such as 202312 or 20240131, if all begin with a year and make dates."""
    digits = len(text[0])
    if not text.str.fullmatch(rf"(19|20)\d{{{max(0, digits - 2)}}}").all():
        return None
    one_year = text.str[:4].nunique() == 1
    if digits != 6:
        is_code = digits in _CODES and _parsed(text, _CODES[digits]).notna().all()
        return _CODES[digits] if is_code and not (digits == 5 and one_year and grid is None) else None
    last = text.str[4:].astype(int).max()
    if last > 53:
        return None
    if grid is None and last <= 12 and one_year:
        raise _Unreadable(
            0,
            f"has the time {text[0]!r}, which may be a month or a week: pass date_format='%Y%m' for months, "
            "date_format='%G%V' for weeks, or date_format='steps'.",
        )
    return "%G%V" if last > 12 or (grid is not None and grid.unit == "ns") else "%Y%m"


def _count(text: pd.Series, numbers: pd.Series, is_integer: bool) -> str:
    """Integers number the steps. Text that may also be a count of days or seconds is refused."""
    for name, usual in _COUNTED.items():
        if numbers.between(*usual).all() and not is_integer:
            raise _Unreadable(
                0,
                f"has the time {text[0]!r}, which may be a date as a number or a count of steps: pass "
                f"date_format='{name}' or date_format='steps'.",
            )
    return "steps"


def _from_text(text: pd.Series, form: str | None) -> Reading:
    parts = text.str.extract(_OFFSET)
    has_offset = parts[0].notna()
    _require(text, has_offset == has_offset[0], "like the first row in having a UTC offset or none")
    offsets = None
    local = text
    if has_offset[0]:
        minutes = 60 * parts[2].astype(float).fillna(0) + parts[3].astype(float).fillna(0)
        offsets = minutes.where(parts[1] != "-", -minutes).to_numpy(np.int64).astype("m8[m]")
        local = parts[0].rename(text.name)
    ends_day = local.str.contains(r"[ T]24:00(?::00)?$")
    local = local.mask(ends_day, local[ends_day].str.replace("24:00", "00:00"))
    if form is None or form in _ORDERS:
        local, form = _year_first(local, form)
        times = _datetimes(local)
    else:
        times = _parsed(local, re.sub(" ?(%z|%Z|Z)$", "", form))
        times = times.fillna(_parsed(local, "ISO8601")) if times.isna().all() else times
    advice = "a time that can be read. If all are written so, give their form with date_format=.."
    is_stray = (
        times.notna().mean() > 0.5
        or not text.str.contains(r"\d{4}|\d\d\D\d\d?\D\d\d|[A-Za-z]{3}\D\d\d").any()
    )
    _require(text, times.notna(), "a date" if is_stray else advice)
    return Reading(pd.DatetimeIndex(times + pd.to_timedelta(ends_day.astype(int), "D")), form, offsets)


def _parsed(text: pd.Series, form: str) -> pd.Series:
    """NaT where a text does not have this form. A week starts on its Monday."""
    if "%q" in form:
        months = {"1": "01", "2": "04", "3": "07", "4": "10"}
        text, form = text.str[:-1] + text.str[-1].map(months), form.replace("%q", "%m")
    if re.search("%[UVW]", form) and not re.search("%[aAuw]", form):
        text, form = text + " 1", (form.replace("%Y", "%G") if "%V" in form else form) + " %u"
    try:
        times = pd.to_datetime(text, format=form, errors="coerce")
    except ValueError as error:
        raise ValueError(f"date_format={form!r} is no form such as '%d/%m/%Y %H:%M': {error}.") from None
    if "%V" in form:  # pandas runs on into the next year
        times = times.where(times.dt.strftime("%G") == text.str.extract(r"(\d{4})")[0])
    return times


def _datetimes(text: pd.Series) -> pd.Series:
    times = _parsed(text, "ISO8601")
    if times.notna().all():
        return times
    weeks = text.str.upper().str.replace(r"^(\d{4})-?W", r"\1-W", regex=True)
    times = times.fillna(_parsed(weeks[times.isna()], "%G-W%V"))
    text = text.str.replace(r"^Q(\d) (\d{4})$", r"\2Q\1", regex=True).str.replace(" Q", "Q")
    text = text.str.replace(r"^(\d{4})-?M(\d\d?)$", r"\1-\2", regex=True)
    # Only what spells out its year: a time of day alone would be taken for today's.
    has_year = text.str.contains(r"^\d{4}\D|[A-Za-z]{3}.*\d{4}|\d{4}$|\d[ -][A-Za-z]{3,9}[ -]\d\d")
    rest = times.isna() & has_year & ~text.str.contains(r"[A-Z]{2,3}T$")
    with warnings.catch_warnings(action="ignore"):
        return times.fillna(_parsed(text[rest], "mixed")) if rest.any() else times


def _year_first(text: pd.Series, given: str | None) -> tuple[pd.Series, str | None]:
    """Dates such as 13/01/2024 in ISO's order, and their order: the ``given`` one, or the only that fits."""
    parts = text.str.extract(_SHORT_DATE).dropna()
    if parts.empty:
        return text, given
    readings = {}
    for form, (year, month, day) in _ORDERS.items():
        century = np.where(parts[year] < "69", "20", "19")
        years = parts[year].where(parts[year].str.len() == 4, century + parts[year])
        if given in (None, form):
            readings[form] = years + "-" + parts[month].str.zfill(2) + "-" + parts[day].str.zfill(2)
    valid = {form: _parsed(dates, "%Y-%m-%d").notna() for form, dates in readings.items()}
    best = max(valid, key=lambda form: valid[form].sum())
    _require(text, valid[best], "a date in the order of the other rows")
    rivals = [form for form in readings if valid[form].all()]
    for form in rivals:
        if (differ := readings[form] != readings[best]).any():
            place = differ.idxmax()
            raise _Unreadable(
                place,
                f"has the date {text[place]!r}, which may be {readings[best][place]} or "
                f"{readings[form][place]}: pass date_format={best!r} or date_format={form!r}.",
            )
    return (readings[best] + parts[3]).combine_first(text), best if len(rivals) == 1 else None
