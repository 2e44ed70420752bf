"""What any table of series needs: its columns found, its times read, and results in its own types."""

import re
import unicodedata
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from .grid import Grid, in_nanoseconds
from .panel import Panel

USUAL_NAMES = {
    "id_column": ("unique_id", "item_id"),
    "timestamp_column": ("ds", "timestamp"),
    "target_column": ("y", "target"),
}
NUMBER_KINDS = ("floating", "integer", "mixed-integer-float", "boolean", "decimal")


def is_table(data: Any) -> bool:
    return isinstance(nw.from_native(data, pass_through=True), nw.DataFrame | nw.LazyFrame)


def to_pandas(table: Any) -> pd.DataFrame:
    """A pandas or polars frame as pandas, with the levels of a named or time index as columns."""
    if not isinstance(table, pd.DataFrame):
        if not is_table(table):
            raise TypeError(f"Expected a pandas or polars DataFrame, not a {type(table).__name__}.")
        return nw.from_native(table).lazy().collect().to_pandas()
    if table.columns.has_duplicates:
        raise ValueError(f"The frame has two columns named {table.columns[table.columns.duplicated()][0]!r}.")
    if isinstance(table.index, pd.DatetimeIndex | pd.PeriodIndex) and table.index.name is None:
        has_times = find_column(table, "timestamp_column", None) is not None
        return table if has_times else table.rename_axis("ds").reset_index()
    levels = [name for name in table.index.names if name is not None and name not in table.columns]
    return table.reset_index(levels) if levels else table


def find_column(df: pd.DataFrame, argument: str, name: Hashable | None) -> Hashable | None:
    """The column with this name or, by default, a usual one. Spelling matters only if it must."""
    wanted = USUAL_NAMES[argument] if name is None else (name,)
    folded = set(map(plain_name, wanted))
    found = [column for column in wanted if column in df.columns] or [
        column for column in df.columns if plain_name(column) in folded
    ]
    if len(found) > 1 or (name is not None and not found):
        raise missing_column(df, argument, name)
    return found[0] if found else None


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


def holds_times(column: pd.Series) -> bool:
    kind = pd.api.types.infer_dtype(column[:100]) if column.dtype == object else column.dtype.kind
    return kind in ("M", "date", "datetime") or isinstance(column.dtype, pd.PeriodDtype)


def require_filled(column: pd.Series) -> pd.Series:
    if column.hasnans:
        raise ValueError(f"Column {column.name!r} is empty in row {column.index[column.isna()][0]}.")
    return column


def read_times(column: pd.Series) -> pd.Index:
    """A time column as datetimes or 64-bit integers."""
    if pd.api.types.is_integer_dtype(require_filled(column)):
        return pd.Index(column.to_numpy(np.int64))
    if len(column) and not holds_times(column):
        raise ValueError(
            f"Column {column.name!r} must hold datetimes or integers, not {column.dtype}: "
            "convert it with pandas.to_datetime."
        )
    is_period = isinstance(column.dtype, pd.PeriodDtype)
    times = pd.DatetimeIndex(column.dt.start_time if is_period else column)
    for year in [time.year for time in (times.min(), times.max()) if time.year < 1700 or time.year > 2250]:
        raise ValueError(
            f"Column {column.name!r} has a time in the year {year}; the limits are 1700 and 2250."
        )
    return in_nanoseconds(times)


def read_numbers(column: pd.Series) -> np.ndarray:
    kind = pd.api.types.infer_dtype(column)
    if kind not in NUMBER_KINDS and column.notna().any():
        text = column[column.notna() & pd.to_numeric(column.astype(object), errors="coerce").isna()]
        example = f": row {text.index[0]} has {text.iloc[0]!r}" if len(text) else ""
        raise ValueError(f"Column {column.name!r} must hold numbers, not {column.dtype}{example}.")
    return column.to_numpy(float, na_value=np.nan)


@dataclass(frozen=True)
class Layout:
    """The names and types of a frame's columns."""

    id_column: Hashable = "item_id"
    time_column: Hashable = "timestamp"
    target_column: Hashable = "target"
    id_dtype: Any = object
    time_dtype: Any = "datetime64[ns]"
    zone: Any = None
    dates: bool = False
    """Whether the times are ``datetime.date`` objects."""
    origin: nw.DataFrame[Any] | None = None
    """An empty copy of a frame that was not a pandas one."""

    @classmethod
    def of(cls, table: Any, ids: pd.Series, times: pd.Series, target: Hashable) -> "Layout":
        first = times.iloc[0] if len(times) else None
        origin = None if isinstance(table, pd.DataFrame) else nw.from_native(table).lazy().head(0).collect()
        dates = isinstance(first, date) and not isinstance(first, datetime)
        zone = getattr(times.dtype, "tz", getattr(first, "tzinfo", None))
        return cls(ids.name, times.name, target, ids.dtype, times.dtype, zone, dates, origin)

    def table(
        self,
        panel: Panel,
        grid: Grid,
        columns: Mapping[str, np.ndarray],
        levels: tuple[float, ...],
        lead_time: int,
    ) -> Any:
        """One row per request and lead, or per request, sample and lead. ``columns`` have one per request."""
        horizon = columns["mean"].shape[1]
        paths = columns["samples"].shape[2] if "samples" in columns else 1
        asked = panel.requests
        series = asked.series.repeat(paths * horizon)
        phase = panel.phase[asked.series]
        steps = (asked.cutoff[:, None] + lead_time + np.arange(1, horizon + 1)).ravel()
        table = {self.id_column: self._ids(panel).take(series)}
        if any(key.channel is not None for key in panel.keys):
            table["channel"] = np.array([key.channel or 0 for key in panel.keys])[series]
        times = self._stamps(grid, steps, phase.repeat(horizon))
        table[self.time_column] = times[np.arange(len(times)).reshape(-1, horizon).repeat(paths, 0).ravel()]
        table["cutoff"] = self._stamps(grid, asked.cutoff, phase).repeat(paths * horizon)
        if "samples" in columns:
            table["sample"] = np.tile(np.arange(paths).repeat(horizon), len(asked))
            table["value"] = columns["samples"].swapaxes(1, 2).ravel()
        else:
            table["mean"] = columns["mean"].ravel()
            table |= {str(level): columns["quantiles"][..., at].ravel() for at, level in enumerate(levels)}
            table["base"] = columns["base_mean"].ravel()
        table["status"] = pd.Series(columns["status"].repeat(paths * horizon), dtype=object, copy=False)
        table |= {name: column.ravel() for name, column in columns.items() if name.startswith("effect_")}
        if "actual" in columns:
            table[self.target_column] = columns["actual"].ravel()
        return self._native(pd.DataFrame(table, copy=False))

    def times(self, time: Any) -> pd.Index:
        """One time that the user typed, as the time column would hold it."""
        if pd.api.types.is_integer_dtype(self.time_dtype):
            return pd.Index([int(time)])
        if isinstance(time, int | np.integer):
            raise ValueError(f"The data have time stamps, so {time!r} must be one too.")
        stamp = time.start_time if isinstance(time, pd.Period) else pd.Timestamp(time)
        return pd.DatetimeIndex([stamp.tz_convert(self.zone) if stamp.tz else stamp.tz_localize(self.zone)])

    def _stamps(self, grid: Grid, step: np.ndarray, phase: np.ndarray) -> pd.Index:
        times = grid.stamps(step, phase, self.zone)
        if self.dates:
            times = pd.Index(times.date)
        if times.dtype == self.time_dtype:
            return times
        typed = times.astype(self.time_dtype)
        return times if times.dtype.kind == "i" and (typed != times).any() else typed  # past a small integer

    def _ids(self, panel: Panel) -> Any:
        ids = np.fromiter((key.id for key in panel.keys), object)
        dtype = self.id_dtype
        if isinstance(dtype, pd.CategoricalDtype):  # a series named by ids= may not be among the categories
            dtype = pd.CategoricalDtype(list(dict.fromkeys([*dtype.categories, *ids])), dtype.ordered)
        return ids.astype(dtype) if isinstance(dtype, np.dtype) else pd.array(ids, dtype)

    def _native(self, table: pd.DataFrame) -> Any:
        if self.origin is None:
            return table
        schema = self.origin.schema
        types = {name: kind for name, kind in schema.items() if name in (self.id_column, self.time_column)}
        types["cutoff"] = schema[str(self.time_column)]
        frame = nw.from_arrow(nw.from_native(table).to_arrow(), backend=self.origin.implementation)
        return frame.with_columns(nw.col(name).cast(kind) for name, kind in types.items()).to_native()
