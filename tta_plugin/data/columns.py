"""Which columns of a table hold the ids, the times and the targets."""

import re
import unicodedata
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from .spellings import holds_times, looks_like_clock, looks_like_date

USUAL_NAMES = {
    "id_column": ("unique_id", "item_id"),
    "timestamp_column": ("ds", "timestamp"),
    "target_column": ("y", "target"),
}
DATE_NAMES = ("date", "datetime", "time")
TIME_PARTS = ("year", "quarter", "month", "week", "day", "hour", "minute")
Names = tuple[Hashable, ...]


@dataclass(frozen=True)
class Columns:
    """What the user said about the tables. ``id``, ``time`` and ``target`` are each one name or several."""

    id: Any = None
    time: Any = None
    target: Any = None
    covariates: tuple[str, ...] = ()
    mask: str | None = None
    """A column that, if it is there, marks with 0 the rows whose target is not real."""
    date_format: str | None = None
    timezone: str | None = None

    def or_else(self, others: Sequence["Columns"], present: Collection[Hashable]) -> "Columns":
        """Where the user named no column: the name that one of the ``others`` has, if it is ``present``."""
        found = {
            kind: next((getattr(other, kind) for other in others if getattr(other, kind) in present), None)
            for kind in ("id", "time", "target")
            if getattr(self, kind) is None
        }
        return replace(self, **found)  # type: ignore[arg-type]

    def ids_in(self, df: pd.DataFrame) -> Names:
        """Empty for a wide table."""
        return _find(df, "id_column", self.id)

    def targets_in(self, df: pd.DataFrame) -> Names:
        """Empty if none is named and none has a usual name."""
        return _find(df, "target_column", self.target)

    def times_or_others_in(self, df: pd.DataFrame) -> Names:
        """For a further table, such as the future's, whose time columns may have other names."""
        is_named = self.time is not None and spelled_like(df, listed(self.time))
        return (self if is_named else Columns()).times_in(df)

    def times_in(self, df: pd.DataFrame) -> Names:
        """One column, a date and a time of day, or parts such as the year and the month."""
        if found := _find(df, "timestamp_column", self.time):
            return found
        named = {plain_name(name): name for name in df.columns}
        usual = [named[name] for name in DATE_NAMES if name in named]
        texts = [name for name, kind in df.dtypes.items() if kind.kind in "MO" and len(df)]
        for name in [*usual, *texts]:
            if holds_times(df[name]) or looks_like_date(_first(df[name])):
                if "time" in named and looks_like_clock(_first(df[named["time"]])):
                    return name, named["time"]
                by_hour = plain_name(name) == "date" and "hour" in named and _holds_days(df[name])
                return (name, named["hour"]) if by_hour else (name,)
        if found := tuple(usual[:1]) or tuple(named[part] for part in TIME_PARTS if part in named):
            return found
        raise missing_column(df, "timestamp_column")


def _find(df: pd.DataFrame, argument: str, given: Any) -> Names:
    """The columns with these names or, by default, the one with a usual name."""
    if isinstance(given, list | set | pd.Index) or (isinstance(given, tuple) and given not in df.columns):
        return tuple(dict.fromkeys(column for name in given for column in _find(df, argument, name)))
    found = spelled_like(df, USUAL_NAMES[argument] if given is None else (given,))
    if len(found) > 1 or (given is not None and not found):
        raise missing_column(df, argument, given)
    return found


def spelled_like(df: pd.DataFrame, names: Names) -> Names:
    """The columns with these names. Spelling matters only if it must."""
    plain = set(map(plain_name, names))
    exact = tuple(name for name in names if name in df.columns)
    return exact or tuple(column for column in df.columns if plain_name(column) in plain)


def listed(names: Any) -> Names:
    return tuple(names) if isinstance(names, list | tuple | set | pd.Index) else (names,)


def plain_name(name: Hashable) -> str:
    """A name without its letter case, Unicode form, spaces and marks between words."""
    return re.sub(r"[\s_.-]", "", unicodedata.normalize("NFKC", str(name)).casefold())


def missing_column(df: pd.DataFrame, argument: str, name: Hashable | None = None) -> ValueError:
    wanted = list(USUAL_NAMES[argument]) if name is None else [name]
    return ValueError(
        f"Expected one column among {wanted}, but the frame has {some(df.columns)}. Name it with "
        f"{argument}=..."
    )


def some(names: Sequence[Any]) -> str:
    """A list for a message, cut short if it is long."""
    return str(list(names[:12])) + (f" and {len(names) - 12} more" if len(names) > 12 else "")


def _first(column: pd.Series) -> Any:
    return column.iloc[0] if len(column) else None


def _holds_days(column: pd.Series) -> bool:
    return not column[:100].astype(str).str.contains(r"\d:\d\d").any()
