"""Numbers and times from text. What can be read in two ways is refused, never guessed."""

import re
import warnings
from datetime import date
from typing import Any

import numpy as np
import pandas as pd

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "-")
_SHORT_DATE = r"^(\d{1,2})[./-](\d{1,2})[./-](\d{4}|\d{2})(?!\d),?(.*)$"
_ORDERS = {"%d/%m/%Y": (2, 1, 0), "%m/%d/%Y": (2, 0, 1), "%y/%m/%d": (0, 1, 2)}
"""Where the year, month and day stand."""
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_COUNTED = {
    "excel": ((25_000, 60_000), {"unit": "D", "origin": "1899-12-30"}),
    "unix": ((5e8, 3e9), {"unit": "s"}),
    "unix-ms": ((5e11, 3e12), {"unit": "ms"}),
}
"""Times written as numbers: their usual range, and how to read them."""


def looks_like_date(value: Any) -> bool:
    pattern = (
        r"\d{1,4}[./-]\d{1,2}[./-]\d|\d{4}-\d\d$|\d{1,2}[ -][a-z]{3,9}[ -]\d\d|[a-z]{3,9} \d{1,2}, \d{4}"
    )
    return isinstance(value, date) or (
        isinstance(value, str) and bool(re.match(pattern, value, re.IGNORECASE))
    )


def read_number_columns(
    text: pd.DataFrame, decimal: str | None, decimal_comma_is_likely: bool
) -> pd.DataFrame:
    """Columns of mostly numbers as floats, under one decimal mark for all; the others as they are."""
    cells = pd.Series(text.to_numpy().ravel()).astype("string[pyarrow]").str.replace("\N{MINUS SIGN}", "-")
    missing = cells.str.lower().isin(MISSING).to_numpy(bool).reshape(text.shape)
    readings = {mark: _numbers(cells, mark).reshape(text.shape) for mark in decimal or ".,"}
    is_number = ~np.isnan(np.stack([*readings.values()])).all(0)
    numeric = 2 * is_number.sum(0) >= (~missing).sum(0)
    unread = {mark: np.isnan(values) & ~missing & numeric for mark, values in readings.items()}
    mark = min(readings, key=lambda mark: unread[mark].sum())

    def cell(where: np.ndarray) -> str:
        row, column = np.argwhere(where)[0]
        return f"Row {text.index[row]} of column {text.columns[column]!r} has {text.iat[row, column]!r}"

    if unread[mark].any():
        raise ValueError(f"{cell(unread[mark])}, which is not a number with the decimal mark {mark!r}.")
    other = readings.get(",", readings[mark])
    differ = numeric & ~missing & (readings[mark] != other)
    if not decimal_comma_is_likely:  # 1.234 is what it seems, but 1,234 may still be either
        differ &= cells.str.contains(",").to_numpy(bool).reshape(text.shape)
    if differ.any() and not unread[","].any():
        raise ValueError(
            f"{cell(differ)}, in which the mark may set off decimals or thousands: pass decimal=..."
        )
    return pd.DataFrame(
        {
            name: readings[mark][:, place] if numeric[place] else text[name].mask(missing[:, place])
            for place, name in enumerate(text.columns)
        },
        text.index,
    )


def _numbers(cells: pd.Series, decimal: str) -> np.ndarray:
    """NaN where a cell is not a number with this decimal mark."""
    group = "[ '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}" + ("," if decimal == "." else ".") + "]"
    whole = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{3}})+)"
    valid = cells.str.fullmatch(rf"(?i)[+-]?(({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?|inf)")
    plain = cells.where(valid).str.replace(group, "", regex=True).str.replace(",", ".").str.removeprefix("+")
    return plain.astype("float64[pyarrow]").to_numpy(float, na_value=np.nan)


def read_time_column(column: pd.Series, date_format: str | None, zone: str | None) -> pd.Index:
    """Datetimes, or integers that number the steps. Times with an offset go to ``zone``, by default UTC."""
    codes, distinct = pd.factorize(column)
    text = pd.Series(distinct, column.index[np.unique(codes, return_index=True)[1]], name=column.name)
    if (text == "").any():
        raise ValueError(f"Row {(text == '').idxmax()} has no time in column {text.name!r}.")
    numbers = pd.to_numeric(text, errors="coerce")
    if date_format in _COUNTED:
        _require(text, numbers.notna(), "a number")
        times = pd.to_datetime(numbers, **_COUNTED[date_format][1]).dt.round("s")
    elif date_format == "steps" or (date_format is None and numbers.notna().mean() > 0.5):
        times = pd.to_datetime(text, format=_COMPACT.get(len(text.iloc[0]), "-"), errors="coerce")
        is_compact = times.notna().all() and text.str.match("19|20").all() and text.str.len().nunique() == 1
        if date_format or not is_compact:
            return _steps(text, numbers, asked=bool(date_format))[codes]
    else:
        times = _datetimes(text if date_format else _year_first(text), date_format)
        _require(text, times.notna(), "a time that can be read; its form can be given with date_format=...")
    found = pd.DatetimeIndex(times)[codes]
    if found.tz is not None or zone is None:
        return found if found.tz is None else found.tz_convert(zone or "UTC")
    return found.tz_localize(zone, ambiguous="infer")


def _steps(text: pd.Series, numbers: pd.Series, asked: bool) -> pd.Index:
    for name, (usual, _) in _COUNTED.items():
        if numbers.between(*usual).all() and not asked:
            raise ValueError(
                f"Row {text.index[0]} has the time {text.iloc[0]!r}, which may be a date as a number or a "
                f"count of steps: pass date_format='{name}' or date_format='steps'."
            )
    _require(text, text.str.fullmatch(r"-?\d{1,18}"), "a date or a whole number of steps")
    return pd.Index(text.astype(np.int64))


def _datetimes(text: pd.Series, date_format: str | None) -> pd.Series:
    has_offset = text.str.contains(r":\d\d(?:\.\d+)? ?(?:Z|UTC|GMT|[+-]\d\d:?(?:\d\d)?)$")
    _require(text, has_offset == has_offset.iloc[0], "like the first row in having a UTC offset or none")
    options = {"errors": "coerce", "utc": bool(has_offset.iloc[0])}
    if date_format is not None:
        return pd.to_datetime(text, format=date_format, **options)
    times = pd.to_datetime(text, format="ISO8601", **options)
    # Only what spells out its year or month: a time of day alone would be taken for today's.
    rest = (
        times.isna()
        & text.str.contains(r"^\d{4}\D|[A-Za-z]{3}.*\d\d|\d{4}$")
        & ~text.str.contains(r"[A-Z]{2,3}T$")
    )
    with warnings.catch_warnings(action="ignore"):
        return times.fillna(pd.to_datetime(text[rest], format="mixed", **options)) if rest.any() else times


def _year_first(text: pd.Series) -> pd.Series:
    """Dates such as 13/01/2024 in ISO's order, if only one order makes dates of them all."""
    parts = text.str.extract(_SHORT_DATE).dropna()
    if parts.empty:
        return text
    readings = {}
    for form, (year, month, day) in _ORDERS.items():
        years = parts[year].where(
            parts[year].str.len() == 4, np.where(parts[year] < "69", "20", "19") + parts[year]
        )
        readings[form] = years + "-" + parts[month].str.zfill(2) + "-" + parts[day].str.zfill(2)
    valid = {
        form: pd.to_datetime(dates, format="%Y-%m-%d", errors="coerce").notna()
        for form, dates in readings.items()
    }
    best = max(valid, key=lambda form: valid[form].sum())
    _require(text[parts.index], valid[best], "a date in the order of the other rows")
    for form, dates in readings.items():
        if valid[form].all() and (differ := dates != readings[best]).any():
            row = differ.idxmax()
            raise ValueError(
                f"Row {row} has the date {text[row]!r}, which may be {readings[best][row]} or {dates[row]}: "
                "give its form with date_format=..., such as '%d/%m/%Y %H:%M'."
            )
    return (readings[best] + parts[3]).combine_first(text)


def _require(text: pd.Series, good: pd.Series, expected: str) -> None:
    if not good.all():
        row = good.idxmin()
        raise ValueError(f"Row {row} of column {text.name!r} has {text[row]!r}, which is not {expected}.")
