"""Frames of either library as pandas, and their columns as numbers and ids."""

from collections.abc import Hashable, Sequence
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from .columns import USUAL_NAMES, spelled_like
from .times import require_filled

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
        has_times = spelled_like(table, USUAL_NAMES["timestamp_column"])
        return table if has_times else table.rename_axis("ds").reset_index()
    levels = [name for name in table.index.names if name is not None and name not in table.columns]
    return table.reset_index(levels) if levels else table


def columns_named(df: pd.DataFrame, names: Sequence[Hashable]) -> list[pd.Series]:
    """``df[list(names)]`` would copy them."""
    return [df[name] for name in names]


def read_ids(columns: Sequence[pd.Series]) -> tuple[np.ndarray, list[Hashable]]:
    """Each row's place among the distinct ids, and those. The id of several columns is a tuple."""
    first, *others = map(require_filled, columns)
    try:
        codes, found = pd.factorize(pd.MultiIndex.from_arrays([first, *others]) if others else first)
    except TypeError:
        raise ValueError(
            f"The ids in {[each.name for each in columns]} must be text, numbers or the like, not lists."
        ) from None
    return codes, found.tolist()


def read_numbers(column: pd.Series) -> np.ndarray:
    kind = pd.api.types.infer_dtype(column)
    if kind not in NUMBER_KINDS and column.notna().any():
        text = column[column.notna() & pd.to_numeric(column.astype(object), errors="coerce").isna()]
        example = f": row {text.index[0]} has {text.iloc[0]!r}" if len(text) else ""
        raise ValueError(f"Column {column.name!r} must hold numbers, not {column.dtype}{example}.")
    return column.to_numpy(float, na_value=np.nan)
