"""Long and wide frames, pandas or polars, to a panel."""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from ..arrays import first_true
from .covariates import MASK, Covariates, CovariateValues, Releases, label_code
from .panel import Panel, SeriesKey
from .placing import UNKNOWN, Placed, Placing
from .tables import (
    NUMBER_KINDS,
    Layout,
    find_column,
    holds_times,
    missing_column,
    read_numbers,
    read_times,
    require_filled,
    some,
    to_pandas,
)


@dataclass(frozen=True)
class Columns:
    """The columns that the user named."""

    id: Hashable | None = None
    time: Hashable | None = None
    target: Hashable | None = None
    covariates: tuple[str, ...] = ()
    mask: str | None = None
    """A column that, if it is there, marks with 0 the rows whose target is not real."""

    def or_else(self, others: Sequence["Columns"], present: Collection[Hashable]) -> "Columns":
        """Where the user named no column: the name that one of the ``others`` has, if it is ``present``."""
        found = {
            kind: next((getattr(other, kind) for other in others if getattr(other, kind) in present), None)
            for kind in ("id", "time", "target")
            if getattr(self, kind) is None
        }
        return replace(self, **found)  # type: ignore[arg-type]


class Frame:
    """A frame, read once into a panel. One with no id column is wide: a column per series.

    ``future`` is a frame of the same kind with the covariates of the steps ahead. ``trained`` has the names
    that the bases were trained on.
    """

    period_freqs: tuple[pd.DateOffset, ...] = ()

    def __init__(
        self,
        table: Any,
        columns: Columns,
        rules: Placing,
        future: Any = None,
        trained: Sequence[Columns] = (),
    ) -> None:
        self.df = df = to_pandas(table)
        columns = columns.or_else(trained, df.columns)
        id_column = find_column(df, "id_column", columns.id)
        target = find_column(df, "target_column", columns.target)
        time = time_column(df, columns.time)
        self.wide = id_column is None
        if self.wide:
            others = [name for name in df.columns if name != time and name not in columns.covariates]
            targets = others if columns.target is None else [target]
            if not targets:
                raise missing_column(df, "target_column")
            id_name, target = ("item_id", "target") if time == "timestamp" else ("unique_id", "y")
            ids = pd.Series(targets, name=id_name)
            values = np.concatenate([_series_column(df[name]) for name in targets])
        elif target is None:
            raise missing_column(df, "target_column")
        else:
            ids = df[id_column]
            targets = [target]
            values = read_numbers(df[target])
            if columns.mask in df.columns and columns.mask not in columns.covariates:
                masked = read_numbers(df[columns.mask]) == 0
                self.df = df = df.drop(columns=columns.mask).assign(
                    **{MASK: np.where(masked, values, np.nan)}
                )
                values = np.where(masked, np.nan, values)
        self.layout = Layout.of(table, ids, df[time], target)
        self.spare = [name for name in df.columns if name not in {id_column, time, *targets}]
        codes, found = (None, ids) if self.wide else pd.factorize(require_filled(ids))
        self.ids: list[Hashable] = targets if self.wide else found.tolist()
        self.rows = self._place(df, rules, self.ids, codes)
        self.grid = self.rows.grid
        values = self.rows.take(values, ", or name the column of series ids with id_column=..." * self.wide)
        keys = [SeriesKey(id) for id in self.ids]
        self.panel = Panel.of_rows(keys, self.rows.phase, self.rows.counts, self.rows.step, values)
        self.future = None if future is None else to_pandas(future)

    def offered(self) -> Covariates:
        """Its further columns; those that the future frame has too are known ahead."""
        ahead = () if self.future is None else self.future.columns
        usable = [name for name in self.spare if isinstance(name, str) and _is_covariate(self.df[name])]
        return Covariates(
            tuple(name for name in usable if name not in ahead),
            tuple(name for name in usable if name in ahead),
            categorical=tuple(name for name in usable if _holds_labels(self.df[name])),
        )

    def further_columns(self, panel: Panel, first: Sequence[str]) -> Iterator[tuple[Hashable, pd.Series]]:
        """Its columns of numbers or labels, with the panel's rows. Those named ``first`` come first."""
        rows = np.arange(len(self.df) * (len(self.ids) if self.wide else 1))
        rows = self.rows.last(rows) % len(self.df)
        for name in dict.fromkeys([*first, *self.spare]):
            if name in self.spare and name != MASK and _is_covariate(self.df[name]):
                yield name, self.df[name].iloc[rows].reset_index(drop=True)

    def supplied(self, names: Covariates, horizon: int, optional: tuple[str, ...] = ()) -> Panel:
        """The panel, with these covariates. Those among them that are ``optional`` may be absent."""
        if not names.names:
            return self.panel
        absent = [name for name in names.dynamic if name not in (*self.df.columns, *optional)]
        if absent and len(self.df):
            raise ValueError(
                f"The predictor needs the covariates {absent}, but the frame has {some(self.df.columns)}."
            )
        sources = [(self.df, self.rows)]
        ids = list(self.ids)
        if self.future is not None and names.future:
            sources.append((self.future, self._place_future(self.future, ids)))
        dynamic = {}
        for name in names.dynamic:
            lead = horizon * (name in names.future)
            parts = [
                (
                    rows.series,
                    rows.step,
                    rows.take(self._covariate(df[name], len(rows.ids)), strict=name not in optional),
                )
                for df, rows in sources[: 1 + (lead > 0)]
                if name in df.columns and (name not in optional or _is_covariate(df[name]))
            ]
            if parts:  # where both frames have a step, the history's value is written last
                owner, step, value = map(np.concatenate, zip(*parts[::-1], strict=True))
                dynamic[name] = Releases(len(ids), owner, step - lead, step, value)
        static = {
            name: pd.Series(self.rows.take(self._covariate(self.df[name], len(self.ids))))
            .groupby(self.rows.series)
            .first()
            .reindex(range(len(ids)))
            .to_numpy()
            for name in names.static
            if name in self.df.columns
        }
        owners = {id: place for place, id in enumerate(ids)}
        return replace(self.panel, covariates=CovariateValues(owners, dynamic, static))

    def _place(
        self, df: pd.DataFrame, rules: Placing, ids: Sequence[Hashable], series: np.ndarray | None
    ) -> Placed:
        """``series`` is each row's place in ``ids``, unless the frame is wide."""
        times = read_times(df[self.layout.time_column])
        if series is None:
            return Placed(
                ids,
                np.arange(len(ids)).repeat(len(df)),
                times.take(np.tile(np.arange(len(df)), len(ids))),
                rules,
            )
        return Placed(ids, series, times, rules)

    def _place_future(self, future: pd.DataFrame, ids: list[Hashable]) -> Placed:
        """Place its rows on the series' grids, and add to ``ids`` those that only it has."""
        for name in [self.layout.time_column] + [self.layout.id_column] * (not self.wide):
            if name not in future.columns:
                raise ValueError(f"future_df needs the column {name!r}, but has {some(future.columns)}.")
        series = None
        if not self.wide:
            codes, found = pd.factorize(require_filled(future[self.layout.id_column]))
            ids[:] = places = {id: place for place, id in enumerate(dict.fromkeys([*ids, *found.tolist()]))}
            series = np.array([places[id] for id in found.tolist()], np.int64)[codes]
        rules = self.rows.rules
        phases = np.append(self.rows.phase, rules.phases(ids[len(self.ids) :]))
        rows = self._place(future, replace(rules, grid=self.grid, phases=lambda _: phases), ids, series)
        if (series := first_true((phases != UNKNOWN) & (rows.phase != phases))) is not None:
            raise ValueError(f"The times of series {ids[series]!r} in future_df are off its grid.")
        return rows

    def _covariate(self, column: pd.Series, series: int) -> np.ndarray:
        if _holds_labels(column):
            codes, labels = pd.factorize(column)
            values = np.array([*map(label_code, labels), np.nan])[codes]
        else:
            values = read_numbers(column)
        return np.tile(values, series) if self.wide else values


def time_column(df: pd.DataFrame, name: Hashable | None) -> Hashable:
    """The column with this or a usual name, else the only one that holds times."""
    if (found := find_column(df, "timestamp_column", name)) is not None:
        return found
    timed = [name for name, kind in df.dtypes.items() if kind.kind in "MO" and holds_times(df[name])]
    if len(timed) != 1:
        raise missing_column(df, "timestamp_column")
    return timed[0]


def _is_covariate(column: pd.Series) -> bool:
    """Whether it holds numbers or labels, and not times, durations, lists or the like."""
    kind = pd.api.types.infer_dtype(column)
    if kind == "mixed":
        return all(map(pd.api.types.is_scalar, column))
    return kind in (*NUMBER_KINDS, "string", "categorical", "empty")


def _holds_labels(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) in ("string", "categorical", "boolean", "mixed")


def _series_column(column: pd.Series) -> np.ndarray:
    try:
        return read_numbers(column)
    except ValueError as error:
        raise ValueError(
            f"{error} With no id column, each column is a series; for a long frame, pass id_column=... "
            "and target_column=..."
        ) from None
