"""Forecasts that were made elsewhere, as a base."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..arrays import first_true, ranges
from ..data.columns import Columns, Names, listed, missing_column, some, spelled_like
from ..data.grid import Grid
from ..data.layout import TARGET_NAME
from ..data.panel import SeriesKey
from ..data.placing import infer_grid
from ..data.tables import columns_named, read_ids, read_numbers, to_pandas
from ..data.times import read_times
from .protocol import Backbone, Contexts, Forecast

_QUANTILE = re.compile(
    r"(?P<model>.*?)(?:-(?P<side>lo|hi)-(?P<width>\d+(?:\.\d+)?)|-q-(?P<percent>\d+(?:\.\d+)?)"
    r"|(?:^|[-_]ql)(?P<level>0\.\d+)|-median)"
)
_POINTS = ("mean", "predictions")
"""The point forecast beside columns such as ``"0.1"``."""


class Recorded(Backbone):
    """A long frame of id, time, ``cutoff`` and forecast columns. Its actuals are never read.

    With no ``cutoff`` column, each series has one forecast. It is made one step before its first row or, if
    there is a lead time, up to so many steps earlier.
    With no frame at all, every forecast has to be handed in.
    """

    fixed_horizon = True
    reads_context = False
    batch_factor = 32

    def __init__(self, table: Any, columns: Columns, model: str | None) -> None:
        self._places: dict[SeriesKey, int] = {}
        self._grid: Grid | None = None
        self._series = np.empty(0, np.int64)
        self._values = np.empty((0, 1))
        self._cutoffs: list[pd.Series] | None = None
        self._gap = 0
        self.model = model
        if table is None:
            return
        df = to_pandas(table)
        ids, times = _keys(df, columns)
        if df.empty:
            raise ValueError("The frame of recorded forecasts is empty.")
        self.model, point, quantiles = _forecast_columns(df, columns, model)
        self.levels = tuple(quantiles) if len(quantiles) > 1 else ()
        self._values = np.stack(
            [read_numbers(df[name]) for name in [point, *map(quantiles.get, self.levels)]], 1
        )
        codes, names = read_ids(columns_named(df, ids))
        self._series, found = pd.MultiIndex.from_arrays([codes, df.get("channel", 0 * codes - 1)]).factorize()
        self._places = {
            SeriesKey(names[code], None if channel < 0 else channel): at
            for at, (code, channel) in enumerate(found)
        }
        self._columns = columns
        self._times = columns_named(df, times)
        self._cutoffs = [df["cutoff"]] if "cutoff" in df else None
        keys = [self._series] if self._cutoffs is None else [self._series, df["cutoff"].to_numpy()]
        self._windows = pd.MultiIndex.from_arrays(keys).factorize()[0]
        self.prediction_length = int(np.bincount(self._windows).max())

    def own_lead_time(self, grid: Grid | None) -> int:
        if grid is None and self._cutoffs is not None and (self.prediction_length or 0) > 1:
            grid = infer_grid(self._series, self._read(self._times, self._windows, None))
        if grid is not None:
            self._index(grid)
        return self._gap

    def cutoffs(self, keys: Sequence[SeriesKey], grid: Grid) -> tuple[np.ndarray, np.ndarray]:
        index, _ = self._index(grid)
        series = index.get_level_values(0).to_numpy()
        place = self._find(keys)
        begin, end = (np.searchsorted(series, place, side) for side in ("left", "right"))  # type: ignore[call-overload]
        owner, rows = ranges(begin, end - begin)
        return owner, index.get_level_values(1).to_numpy(np.int64)[rows]

    def forecast(self, contexts: Contexts) -> Forecast:
        grid = contexts.catalog.grid
        keys = contexts.keys
        (index, table) = self._index(grid)
        places = self._find(keys)
        cutoff = contexts.cutoff.cpu().numpy()
        if self._places and self._cutoffs is None:
            rows = places.copy()
            gap = index.get_level_values(1).to_numpy()[rows] - cutoff
            rows[gap < 0] = -1
        else:
            rows = index.get_indexer(pd.MultiIndex.from_arrays([places, cutoff]))
            gap = np.full(len(rows), self._gap)
        if self._places and grid.unit != "M":  # a month's first and last day both stand for it
            rows[self._phases[places] != contexts.phase.cpu().numpy()] = -1
        if (row := first_true(rows < 0)) is not None:
            raise ValueError(
                f"No forecast of series {keys[row][0]!r} from the cutoff "
                f"{contexts[row : row + 1].times()[0]} is recorded. Hand it in with predict_df(df, "
                "base_forecast=...)."
            )
        leads = np.arange(contexts.horizon).clip(contexts.lead_time) - gap[:, None]  # the first fills the gap
        if (row := first_true((leads[:, 0] < 0) | (leads[:, -1] >= table.shape[1]))) is not None:
            raise ValueError(
                f"The forecast of series {keys[row][0]!r} covers the steps {gap[row] + 1} to "
                f"{gap[row] + table.shape[1]} after its last row, but {contexts.lead_time + 1} to "
                f"{contexts.horizon} are asked for. Are the latest rows missing? If not, pass "
                f"lead_time={gap[row]} and a prediction_length of at most {table.shape[1]}."
            )
        values = torch.from_numpy(table[rows[:, None], leads])
        return Forecast(values[..., 0], values[..., 1:] if self.levels else None)

    def _read(self, columns: list[pd.Series], runs: np.ndarray, grid: Grid | None) -> pd.Index:
        return read_times(columns, runs, self._columns.date_format, self._columns.timezone, grid).index

    def _find(self, keys: Sequence[SeriesKey]) -> np.ndarray:
        return np.array([self._places.get(key, -1) for key in keys], np.int64)

    def _index(self, grid: Grid) -> tuple[pd.MultiIndex, np.ndarray]:
        """Each window's series and cutoff, sorted, and the forecasts: ``(windows, horizon, columns)``."""
        if not self._places:
            return pd.MultiIndex.from_arrays([self._series, self._series]), self._values
        if grid != self._grid:
            times = self._read(self._times, self._windows, grid)
            step, phase = grid.locate(times)
            self._phases = phase[np.unique(self._series, return_index=True)[1]]
            if self._cutoffs is None:
                cutoff = pd.Series(step).groupby(self._series).transform("min").to_numpy() - 1
            else:
                cutoff = grid.locate(self._read(self._cutoffs, np.arange(len(step)), grid))[0]
            window, index = pd.MultiIndex.from_arrays([self._series, cutoff]).factorize(sort=True)
            self._gap = max(0, int((step - cutoff - 1).min()))
            lead = step - cutoff - 1 - self._gap
            horizon = self.prediction_length or 0
            wrong = (lead < 0) | (lead >= horizon) | pd.Series(window * horizon + lead).duplicated()
            if (row := first_true(wrong)) is not None:
                gap = f", and a gap of {self._gap}" * bool(self._gap)
                raise ValueError(
                    f"The recorded forecast of series {list(self._places)[self._series[row]][0]!r} for "
                    f"{times[row]} comes twice, or is not among the {horizon} steps of {grid} after "
                    f"its cutoff, the last time that was observed{gap}."
                )
            table = np.full((len(index), horizon, self._values.shape[1]), np.nan)
            table[window, lead] = self._values
            self._grid = grid
            self._indexed = (index, table)
        return self._indexed


def _keys(df: pd.DataFrame, columns: Columns) -> tuple[Names, Names]:
    """Its id and time columns: named as the data's are, or else as usual."""
    ids = (columns if spelled_like(df, listed(columns.id)) else Columns()).ids_in(df)
    if not ids:
        raise missing_column(df, "id_column", columns.id)
    if len(listed(columns.target)) > 1 and TARGET_NAME in df.columns:
        ids += (TARGET_NAME,)
    return ids, columns.times_or_others_in(df.drop(columns="cutoff", errors="ignore"))


def recorded_models(table: Any, columns: Columns) -> list[str]:
    """The names of the models whose forecasts a frame holds."""
    points, quantiles = _columns_by_model(to_pandas(table), columns)
    return list(dict.fromkeys([*points, *quantiles]))


def _columns_by_model(
    df: pd.DataFrame, columns: Columns
) -> tuple[dict[str, Any], dict[str, dict[float, Any]]]:
    """Each model's point column, and its columns by level."""
    ids, times = _keys(df, columns)
    others = {
        *ids,
        *times,
        "cutoff",
        "channel",
        "status",
        TARGET_NAME,
        "y",
        "target",
        *listed(columns.target),
    }
    points: dict[str, Any] = {}
    quantiles: dict[str, dict[float, Any]] = {}
    for name in df.columns.drop(list(others), errors="ignore"):
        if match := _QUANTILE.fullmatch(str(name)):
            quantiles.setdefault(match["model"] or "mean", {})[round(_level(match), 6)] = name
        else:
            points["mean" if name in _POINTS else str(name)] = name
    return points, quantiles


def _forecast_columns(
    df: pd.DataFrame, columns: Columns, model: str | None
) -> tuple[str, Any, dict[float, Any]]:
    """One model's name, its point column, and its columns by ascending level."""
    points, quantiles = _columns_by_model(df, columns)
    models = recorded_models(df, columns)
    if model is None and (len(models) == 1 or "mean" in models):
        model = "mean" if "mean" in models else models[0]
    if model is None or model not in models:
        raise ValueError(f"Choose one of the recorded models {some(models)} with model=..., or several.")
    levels = quantiles.get(model, {})
    point = points.get(model, levels.get(0.5))
    if point is None:
        raise ValueError(f"The recorded model {model!r} has neither a point forecast nor a median.")
    return model, point, dict(sorted(({0.5: point} | levels).items()))


def _level(match: re.Match[str]) -> float:
    if match["side"]:
        return 0.5 + float(match["width"]) / (-200 if match["side"] == "lo" else 200)
    return float(match["percent"]) / 100 if match["percent"] else float(match["level"] or 0.5)
