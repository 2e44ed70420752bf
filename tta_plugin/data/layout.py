"""Forecasts as a table with the names and types of the user's own."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from datetime import date, datetime, tzinfo
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from .grid import Grid
from .panel import Panel
from .spellings import as_numbers, holds_times, read_spelled
from .times import Times

TARGET_NAME = "target_name"
"""The column that tells several targets apart."""


@dataclass(frozen=True)
class Layout:
    """The names and types of a frame's columns."""

    id_dtypes: Mapping[Hashable, Any] = field(default_factory=lambda: {"item_id": object})
    """By column. With several, a series' id is a tuple of their values."""
    time_column: Hashable = "timestamp"
    target_column: Hashable = "target"
    time_dtype: Any = "datetime64[ns]"
    """``None`` if the times were text, or came from several columns."""
    zone: Any = None
    label: tzinfo | None = None
    """The UTC offset to put on local times."""
    dates: bool = False
    """Whether the times are ``datetime.date`` objects."""
    form: str | None = None
    """The ``date_format`` that the times were read by."""
    origin: nw.DataFrame[Any] | None = None
    """An empty copy of a frame that was not a pandas one."""

    @classmethod
    def of(
        cls, table: Any, ids: Mapping[Hashable, Any], columns: list[pd.Series], times: Times, target: Hashable
    ) -> "Layout":
        """``ids`` has the types by column, and ``columns`` are those that the ``times`` were read from."""
        column = columns[0]
        alone = len(columns) == 1
        first = column.iloc[0] if len(column) else None
        dates = alone and isinstance(first, date) and not isinstance(first, datetime)
        keeps_type = alone and (holds_times(column) or column.dtype.kind in "iu") and not times.had_offsets
        if str(getattr(column.dtype, "tz", getattr(first, "tzinfo", None))) != str(times.zone):
            keeps_type = keeps_type and column.dtype.kind in "iu"
        origin = None if isinstance(table, pd.DataFrame) else nw.from_native(table).lazy().head(0).collect()
        name = column.name if alone else "ds"
        dtype = column.dtype if keeps_type else None
        return cls(
            ids, name, target, dtype, times.zone, times.label, dates and keeps_type, times.form, origin
        )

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
        ids = {name: column.take(series) for name, column in self._ids(panel).items()}
        table: dict[Hashable, Any] = {}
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
        if taken := ids.keys() & table.keys():
            raise ValueError(f"The result has a column {taken.pop()!r} of its own: rename that id column.")
        return self._native(pd.DataFrame(ids | table, copy=False))

    def times(self, time: Any, grid: Grid) -> pd.Index:
        """One time that the user typed, as the time column would hold it."""
        is_number = isinstance(time, int | np.integer)
        if grid.unit == "integer" or (self.form and (is_number or isinstance(time, str))):
            found = read_spelled(pd.Series([str(time)], name="start"), self.form, grid)
            if grid.unit == "integer":
                return found.times
            if found.offsets is None:
                time = found.times[0]
                is_unix = self.zone and found.form in ("unix", "unix-ms")
                time = time.tz_localize("UTC") if is_unix else time
        elif is_number:
            raise ValueError(f"The data have time stamps, so {time!r} must be one too.")
        try:
            stamp = time.start_time if isinstance(time, pd.Period) else pd.Timestamp(time)
        except ValueError:
            raise ValueError(f"{time!r} is no time such as '2024-06-01'.") from None
        if stamp.tz and not self.label:
            return pd.DatetimeIndex([stamp.tz_convert(self.zone)])
        local = stamp.tz_localize(None)
        return pd.DatetimeIndex([local.tz_localize(self.zone, ambiguous=True, nonexistent="shift_forward")])

    def _stamps(self, grid: Grid, step: np.ndarray, phase: np.ndarray) -> pd.Index:
        times = grid.stamps(step, phase, self.zone)
        if self.time_dtype is None:
            return times if self.label is None else times.tz_localize(self.label)
        if self.dates:
            times = pd.Index(times.date)
        elif self.form is not None:
            times = as_numbers(times, self.form)
        if times.dtype == self.time_dtype:
            return times
        typed = times.astype(self.time_dtype)
        return times if times.dtype.kind == "i" and (typed != times).any() else typed  # past a small integer

    def _ids(self, panel: Panel) -> dict[Hashable, Any]:
        ids: list[Any] = [key.id for key in panel.keys]
        parts = zip(*ids, strict=True) if len(self.id_dtypes) > 1 else [ids]
        columns = {}
        for (name, dtype), part in zip(self.id_dtypes.items(), parts, strict=True):
            values = np.fromiter(part, object)
            if isinstance(
                dtype, pd.CategoricalDtype
            ):  # a series named by ids= may not be among the categories
                dtype = pd.CategoricalDtype(list(dict.fromkeys([*dtype.categories, *values])), dtype.ordered)
            columns[name] = values.astype(dtype) if isinstance(dtype, np.dtype) else pd.array(values, dtype)
        return columns

    def _native(self, table: pd.DataFrame) -> Any:
        if self.origin is None:
            return table
        schema = self.origin.schema
        types = {name: kind for name, kind in schema.items() if name in self.id_dtypes}
        if self.time_dtype is not None:
            types[str(self.time_column)] = types["cutoff"] = schema[str(self.time_column)]
        frame = nw.from_arrow(nw.from_native(table).to_arrow(), backend=self.origin.implementation)
        return frame.with_columns(*(nw.col(name).cast(kind) for name, kind in types.items())).to_native()
