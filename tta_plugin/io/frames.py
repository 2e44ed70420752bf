"""Long pandas frames to a feed, and issued forecasts to a frame."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ..stream.feed import Feed, SeriesKey
from ..stream.issued import Status
from .grid import Grid

Columns = tuple[str | None, str | None, str | None]
CONVENTIONS = (("unique_id", "ds", "y"), ("item_id", "timestamp", "target"))


@dataclass(frozen=True)
class Layout:
    """The names and types of a frame's columns."""

    id_column: str = "item_id"
    time_column: str = "timestamp"
    target_column: str = "target"
    id_dtype: Any = object
    time_dtype: Any = "datetime64[ns]"

    def table(
        self, feed: Feed, grid: Grid, columns: Mapping[str, np.ndarray], levels: tuple[float, ...]
    ) -> pd.DataFrame:
        """One row per request and lead. ``columns`` have one row per request."""
        horizon = columns["mean"].shape[1]
        series, cutoff = feed.requests.series.repeat(horizon), feed.requests.cutoff.repeat(horizon)
        lead, phase = np.tile(np.arange(1, horizon + 1), len(feed.requests)), feed.phase[series]
        table = {self.id_column: self._ids(feed).take(series)}
        if any(key.channel is not None for key in feed.keys):
            table["channel"] = np.array([key.channel or 0 for key in feed.keys])[series]
        table[self.time_column] = grid.stamps(cutoff + lead, phase, self.time_dtype)
        table["cutoff"] = grid.stamps(cutoff, phase, self.time_dtype)
        table["mean"] = columns["mean"].ravel()
        table |= {str(level): columns["quantiles"][..., index].ravel() for index, level in enumerate(levels)}
        table["base"] = columns["base_mean"].ravel()
        labels = np.array([status.label for status in Status], dtype=object)
        table["status"] = labels[columns["status"].repeat(horizon)]
        return pd.DataFrame(table)

    def times(self, time: Any) -> pd.Index:
        """One time that the user typed, as the time column would hold it."""
        if pd.api.types.is_integer_dtype(self.time_dtype):
            return pd.Index([int(time)])
        if isinstance(time, int | np.integer):
            raise ValueError(f"The data have time stamps, so {time!r} must be one too.")
        stamp = time.start_time if isinstance(time, pd.Period) else pd.Timestamp(time)
        zone = getattr(self.time_dtype, "tz", None)
        return pd.DatetimeIndex([stamp.tz_convert(zone) if stamp.tz else stamp.tz_localize(zone)])

    def _ids(self, feed: Feed) -> Any:
        ids, dtype = pd.Series([key.id for key in feed.keys], dtype=object), self.id_dtype
        if isinstance(dtype, pd.CategoricalDtype):  # a series named by ids= may not be among the categories
            dtype = pd.CategoricalDtype(list(dict.fromkeys([*dtype.categories, *ids])), dtype.ordered)
        return ids.astype(dtype).array


class Frame:
    """A long frame, read once into a feed."""

    def __init__(self, df: pd.DataFrame, grid: Grid | None, columns: Columns) -> None:
        if not isinstance(df, pd.DataFrame):
            raise TypeError(f"Expected a pandas DataFrame, not a {type(df).__name__}.")
        id_column, time_column, target_column = _find_columns(df, columns)
        for name in (id_column, time_column):
            if df[name].isna().any():
                raise ValueError(f"Column {name!r} is empty in row {df.index[df[name].isna()][0]}.")
        times, target = pd.Index(df[time_column]), df[target_column]
        if not (isinstance(times, pd.DatetimeIndex) or pd.api.types.is_integer_dtype(times)):
            raise ValueError(
                f"Column {time_column!r} must hold datetimes or integers, not {times.dtype}: "
                "convert it with pandas.to_datetime."
            )
        if not (pd.api.types.is_numeric_dtype(target) or target.isna().all()):
            raise ValueError(f"Column {target_column!r} must hold numbers, not {target.dtype}.")
        self.layout = Layout(id_column, time_column, target_column, df[id_column].dtype, times.dtype)
        series, ids = pd.factorize(df[id_column])
        keys = [SeriesKey(id) for id in ids.tolist()]

        order = np.lexsort(
            (times.asi8 if isinstance(times, pd.DatetimeIndex) else times.to_numpy(np.int64), series)
        )
        series, times, value = series[order], times[order], target.to_numpy(float, na_value=np.nan)[order]
        repeated = np.flatnonzero((np.diff(series) == 0) & (times[1:] == times[:-1])) + 1
        for row in repeated[~np.isclose(value[repeated], value[repeated - 1], 0, 0, equal_nan=True)][:1]:
            raise ValueError(f"Series {keys[series[row]].id!r} has two different values at {times[row]}.")
        series, times, value = np.delete(series, repeated), times.delete(repeated), np.delete(value, repeated)

        self.grid = grid or _infer_grid(series, times)
        step, phase = self.grid.locate(times)
        counts = np.bincount(series, minlength=len(keys))
        series_phase = phase[np.cumsum(counts) - counts]
        for row in np.flatnonzero(phase != series_phase[series])[:1]:
            raise ValueError(
                f"Series {keys[series[row]].id!r} is off its grid of {self.grid} at {times[row]}. "
                "Pass the right freq, or resample the series."
            )
        self.feed = Feed.of_rows(keys, series_phase, counts, step, value)


def _find_columns(df: pd.DataFrame, named: Columns) -> tuple[str, str, str]:
    found = []
    arguments = ("id_column", "timestamp_column", "target_column")
    for argument, name, usual in zip(arguments, named, zip(*CONVENTIONS, strict=True), strict=True):
        wanted = usual if name is None else (name,)
        present = [column for column in wanted if column in df.columns]
        if len(present) != 1:
            raise ValueError(
                f"Expected one column among {list(wanted)}, but the frame has {list(df.columns)}. "
                f"Name it with TTAPredictor({argument}=...)."
            )
        found += present
    return found[0], found[1], found[2]


def _infer_grid(series: np.ndarray, times: pd.Index) -> Grid:
    """The grid of the commonest distance between a series' neighbouring rows."""
    follows = np.diff(series) == 0
    if not follows.any():
        raise ValueError("No series has two rows, so the frequency cannot be inferred: pass freq.")
    if not isinstance(times, pd.DatetimeIndex):
        return Grid("integer", int(np.gcd.reduce(np.diff(times.to_numpy(np.int64))[follows])))
    local = times.tz_localize(None)
    distances = pd.Series((local[1:] - local[:-1])[follows])
    usual = distances.mode()[0]
    months = round(usual.days / 30.44)
    if months and distances.nunique() > 1 and ((local.day == local.day[0]) | local.is_month_end).all():
        return Grid("M", months)
    if usual == pd.Timedelta(days=1) and local.dayofweek.max() < 5 and distances.max() > usual:
        return Grid("B", 1)
    return Grid.of(usual)
