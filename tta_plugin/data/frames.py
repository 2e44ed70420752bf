"""Long and wide frames, pandas or polars, to a panel."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd

from ..arrays import first_true
from ..notices import warn
from .columns import USUAL_NAMES, Columns, Names, listed, missing_column, plain_name, some, spelled_like
from .covariates import MASK, Covariates, CovariateValues, Releases, label_code
from .layout import TARGET_NAME, Layout
from .panel import Panel, SeriesKey
from .placing import UNKNOWN, Placed, Placing
from .spellings import looks_like_clock
from .tables import NUMBER_KINDS, columns_named, read_ids, read_numbers, to_pandas
from .times import Times, read_times


class Frame:
    """A frame, read once into a panel. It has a series for each id and target.

    One with no id column is wide, and its targets' names are the ids. ``future`` is a frame of the same kind
    with the covariates of the steps ahead.
    """

    period_freqs: tuple[pd.DateOffset, ...] = ()

    def __init__(
        self, table: Any, columns: Callable[[pd.DataFrame], Columns], rules: Placing, future: Any = None
    ) -> None:
        self.df = df = to_pandas(table)
        self.columns = columns(df)
        self.id_columns = self.columns.ids_in(df)
        self.time_columns = self.columns.times_in(df)
        if shared := {*self.id_columns} & {*self.time_columns, *listed(self.columns.target)}:
            raise ValueError(
                f"The column {shared.pop()!r} cannot hold the ids and also the times or a target."
            )
        self.future = None if future is None else _spelled_as(to_pandas(future), df.columns)
        self.codes, self.owners = self._read_ids(df)
        form, zone = self.columns.date_format, self.columns.timezone
        stamps = columns_named(df, self.time_columns)
        self.times = read_times(stamps, self.codes, form, zone, rules.grid, rules.zone)
        self.targets = self._find_targets()
        values = np.concatenate([self._target(name) for name in self.targets])
        mask = self.columns.mask
        if (
            self.id_columns
            and mask in df.columns
            and mask not in (*self.columns.covariates, *self.targets[1:])
        ):
            masked = np.tile(read_numbers(df[mask]) == 0, len(self.targets))
            self.df = df.drop(columns=mask).assign(**{MASK: np.where(masked, values, np.nan)[: len(df)]})
            values = np.where(masked, np.nan, values)
        taken = {*self.id_columns, *self.time_columns, *self.targets}
        self.spare = [name for name in self.df.columns if name not in taken]
        self.layout = self._layout(table, stamps)
        self.ids = self._series_ids(self.owners)
        self.rows = self._place(self.ids, self.codes, self.times, rules)
        self.grid = self.rows.grid
        values = self.rows.take(values, self._advice_on_repeats)
        keys = [SeriesKey(id) for id in self.ids]
        self.panel = Panel.of_rows(keys, self.rows.phase, self.rows.counts, self.rows.step, values)
        self.places: np.ndarray | None = None
        """If the panel has gained rows: where the frame's own are in it."""

    @property
    def future_time_columns(self) -> Names:
        assert self.future is not None
        return Columns(time=list(self.time_columns)).times_or_others_in(self.future)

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
        rows = self.rows.last(np.arange(len(self.df) * len(self.targets))) % len(self.df)
        parts_of_id = self.id_columns if len(self.layout.id_dtypes) > 1 else ()
        for name in dict.fromkeys([*first, *self.spare, *parts_of_id]):
            if name in self.df.columns and name != MASK and _is_covariate(self.df[name]):
                column = self.df[name].iloc[rows].reset_index(drop=True)
                if self.places is not None:
                    is_static = column.groupby(self.rows.series).nunique(dropna=False).max() == 1
                    column = column.set_axis(self.places).reindex(range(len(panel.step)))
                    column = column.groupby(panel.series).transform("first") if is_static else column
                yield name, column

    def supplied(self, names: Covariates, horizon: int, optional: tuple[str, ...] = ()) -> Panel:
        """The panel, with these covariates. Those among them that are ``optional`` may be absent."""
        if not names.names:
            return self.panel
        own = _spelled_as(self.df, names.names)
        absent = [name for name in names.dynamic if name not in (*own.columns, *optional)]
        if absent and len(own):
            raise ValueError(
                f"The predictor needs the covariates {absent}, but the frame has {some(own.columns)}."
            )
        sources = [(own, self.rows)]
        ids = list(self.ids)
        if self.future is not None and names.future:
            rows = self._place_future(self.future)
            sources.append((_spelled_as(self.future, own.columns), rows))
            ids = list(rows.ids)
        dynamic = {}
        for name in names.dynamic:
            lead = horizon * (name in names.future)
            parts = [
                (rows.series, rows.step, rows.take(self._covariate(df[name]), strict=name not in optional))
                for df, rows in sources[: 1 + (lead > 0)]
                if name in df.columns and (name not in optional or _is_covariate(df[name]))
            ]
            if parts:  # where both frames have a step, the history's value is written last
                owner, step, value = map(np.concatenate, zip(*parts[::-1], strict=True))
                dynamic[name] = Releases(len(ids), owner, step - lead, step, value)
        static = {
            name: pd.Series(self.rows.take(self._covariate(own[name])))
            .groupby(self.rows.series)
            .first()
            .reindex(range(len(ids)))
            .to_numpy()
            for name in names.static
            if name in own.columns
        }
        owners = {id: place for place, id in enumerate(ids)}
        return replace(self.panel, covariates=CovariateValues(owners, dynamic, static))

    def _read_ids(self, df: pd.DataFrame) -> tuple[np.ndarray, list[Any]]:
        return (
            read_ids(columns_named(df, self.id_columns))
            if self.id_columns
            else (np.zeros(len(df), np.int64), [()])
        )

    def _find_targets(self) -> Names:
        df = self.df
        named = self.columns.targets_in(df) if self.id_columns or self.columns.target is not None else ()
        if named:
            return named
        taken = (*self.id_columns, *self.time_columns, *self.columns.covariates)
        rest = [name for name in df.columns if name not in taken]
        if self.future is not None:  # what is known ahead is a covariate
            known = set(self.future.dropna(axis=1, how="all")) - {
                *spelled_like(df, USUAL_NAMES["target_column"])
            }
            rest = [name for name in rest if name not in known] or rest
        notes = [name for name in rest if _holds_text(df[name])]
        if notes and (self.id_columns or self.times.index.is_unique):
            rest = [name for name in rest if name not in notes]
            if rest and not self.id_columns:
                warn(f"The columns {notes} hold text, so they are not forecast.")
        if not rest or (self.id_columns and len(rest) > 1):
            raise missing_column(df, "target_column")
        return tuple(rest)

    def _target(self, name: Hashable) -> np.ndarray:
        try:
            return read_numbers(self.df[name])
        except ValueError as error:
            advice = "" if self.id_columns else self._advice_on_repeats()
            raise ValueError(f"{error} {advice}".strip()) from None

    def _layout(self, table: Any, stamps: list[pd.Series]) -> Layout:
        id_name, target = ("item_id", "target") if self.time_columns == ("timestamp",) else ("unique_id", "y")
        ids = {name: self.df[name].dtype for name in self.id_columns}
        if not ids or len(self.targets) > 1:
            ids[TARGET_NAME if ids else id_name] = pd.Series(list(self.targets)).dtype
        else:
            target = self.targets[0]  # type: ignore[assignment]
        return Layout.of(table, ids, stamps, self.times, target)

    def _series_ids(self, owners: Sequence[Any]) -> list[Hashable]:
        """For each of the rows' ids, one for each target."""
        if not self.id_columns:
            return list(self.targets)
        if len(self.targets) == 1:
            return list(owners)
        parts = owners if len(self.id_columns) > 1 else [(owner,) for owner in owners]
        return [(*owner, target) for owner, target in product(parts, self.targets)]

    def _place(self, ids: Sequence[Hashable], codes: np.ndarray, times: Times, rules: Placing) -> Placed:
        """The rows come once for each target."""
        count = len(self.targets)
        if count == 1:
            return Placed(ids, codes, times.index, rules)
        series = (count * codes + np.arange(count)[:, None]).ravel()
        return Placed(ids, series, times.index.take(np.tile(np.arange(len(codes)), count)), rules)

    def _place_future(self, future: pd.DataFrame) -> Placed:
        """Its rows on the series' grids. The ids that only it has come last."""
        for name in self.id_columns:
            if name not in future.columns:
                raise ValueError(f"future_df needs the column {name!r}, but has {some(future.columns)}.")
        codes, found = self._read_ids(future)
        by_text = {_as_text(owner): owner for owner in self.owners}  # 7 and "7" are one id
        owners = dict.fromkeys(self.owners)
        found = [owner if owner in owners else by_text.get(_as_text(owner), owner) for owner in found]
        places = {owner: place for place, owner in enumerate(dict.fromkeys([*owners, *found]))}
        codes = np.array([places[owner] for owner in found], np.int64)[codes]
        ids = self._series_ids(list(places))
        rules = self.rows.rules
        phases = np.append(self.rows.phase, rules.phases(ids[len(self.ids) :]))
        rules = replace(rules, grid=self.grid, phases=lambda _: phases)
        rows = self._place(ids, codes, self._future_times(future, codes), rules)
        if (series := first_true((phases != UNKNOWN) & (rows.phase != phases))) is not None:
            raise ValueError(f"The times of series {ids[series]!r} in future_df are off its grid.")
        return rows

    def _future_times(self, future: pd.DataFrame, codes: np.ndarray) -> Times:
        """Read as the history's were, and in their zone."""
        past = self.times
        zone = None if past.had_offsets else past.zone
        times = read_times(
            columns_named(future, self.future_time_columns), codes, past.form, zone, self.grid, past.zone
        )
        if (times.zone is None) != (past.zone is None) and len(future):
            which = "have a time zone, but the others do not" if times.zone else "have no time zone"
            raise ValueError(
                f"The times of future_df {which}. Name the zone of the local ones with timezone=..."
            )
        return times

    def _covariate(self, column: pd.Series) -> np.ndarray:
        own = self.df.get(column.name)
        if _holds_labels(column) and own is not None and own.dtype.kind == "f" and (own % 1 > 0).any():
            values = read_numbers(
                column.astype(object).map(_as_number)
            )  # the history shows these are no labels
        elif _holds_labels(column):
            codes, labels = pd.factorize(column)
            values = np.array([*map(label_code, labels), np.nan])[codes]
        else:
            values = read_numbers(column)
        return np.tile(values, len(self.targets))

    def _advice_on_repeats(self) -> str:
        """What would tell apart the rows that share a series and a time, if anything would."""
        keys = pd.DataFrame({"series": self.codes, "time": self.times.index})
        repeated = keys.duplicated(keep=False).to_numpy()
        if not repeated.any():
            return ""
        times = self.times.index[repeated]
        if isinstance(times, pd.DatetimeIndex) and not times.tz and times.hour.isin([1, 2, 3]).all():
            return "If the clocks went back then, name the zone with timezone=... "
        taken = (*self.id_columns, *self.time_columns, *self.columns.targets_in(self.df))
        labels = [name for name in self.df.columns if name not in taken and _may_be_id(self.df[name])][:8]
        for size in (1, 2):
            for names in combinations(labels, size):
                parts = [self.df[name].to_numpy() for name in names]
                if not pd.MultiIndex.from_arrays([self.codes, self.times.index, *parts]).has_duplicates:
                    if looks_like_clock(parts[0][0]):
                        return f"For a time of day, pass timestamp_column={[*self.time_columns, *names]}. "
                    ids = [*self.id_columns, *names]
                    return f"To tell the series apart, pass id_column={ids if ids[1:] else ids[0]!r}. "
        return ""


def _spelled_as(df: pd.DataFrame, others: Collection[Hashable]) -> pd.DataFrame:
    """With the others' spelling of the column names that differ only in case, spaces or the like."""
    wanted = {plain_name(name): name for name in others if name not in df.columns}
    if not wanted:
        return df
    unmatched = {plain_name(name): name for name in df.columns if name not in others}
    names = {name: wanted[plain] for plain, name in unmatched.items() if plain in wanted}
    return df.rename(columns=names) if names else df


def _as_number(value: Any) -> Any:
    try:
        return float(value)
    except (TypeError, ValueError):
        return value


def _as_text(id: Hashable) -> Hashable:
    return tuple(map(str, id)) if isinstance(id, tuple) else str(id)


def _is_covariate(column: pd.Series) -> bool:
    """Whether it holds numbers or labels, and not times, durations, lists or the like."""
    kind = pd.api.types.infer_dtype(column)
    if kind == "mixed":
        return all(map(pd.api.types.is_scalar, column))
    return kind in (*NUMBER_KINDS, "string", "categorical", "empty")


def _holds_labels(column: pd.Series) -> bool:
    return pd.api.types.infer_dtype(column) in ("string", "categorical", "boolean", "mixed")


def _holds_text(column: pd.Series) -> bool:
    """Whether it is text that mostly does not spell numbers."""
    if column.dtype.kind != "O" or pd.api.types.infer_dtype(column) not in ("string", "categorical"):
        return False
    return bool(pd.to_numeric(column.dropna()[:1000].astype(object), errors="coerce").isna().mean() > 0.5)


def _may_be_id(column: pd.Series) -> bool:
    """Labels or whole numbers, each of which comes several times."""
    is_whole = column.dtype.kind in "iuf" and not (column % 1).any()
    repeats = 4 * column.nunique() <= len(column) or looks_like_clock(column.iloc[0])
    return (_holds_labels(column) or is_whole) and not column.hasnans and repeats
