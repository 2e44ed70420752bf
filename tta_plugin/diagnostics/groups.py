"""The further columns of a backtest's data, as groups that its errors can be summed in."""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..data.panel import Panel

MOST_VALUES = 31
BINS = 5
"""A column with more different numbers than that is cut into so many ranges, of equal counts."""
MOST_CHANGING = 16
"""Of the columns that change within a series, the errors are summed by the first so many."""


class Grouping(NamedTuple):
    codes: np.ndarray
    """Positions among the ``labels``."""
    labels: pd.Index


class Groups:
    def __init__(self, panel: Panel, columns: Iterable[tuple[Hashable, pd.Series]]) -> None:
        """``columns`` have the panel's rows."""
        self.by_series: dict[Hashable, Grouping] = {}
        self.by_row: dict[Hashable, Grouping] = {}
        for name, column in columns:
            first = column.groupby(panel.series).first().reindex(range(len(panel.keys)))
            if column.isna().all() or (column == first.iloc[panel.series].to_numpy()).fillna(False).all():
                self.by_series[name] = _grouping(first)
            elif len(self.by_row) < MOST_CHANGING:
                self.by_row[name] = _grouping(column)


def _grouping(column: pd.Series) -> Grouping:
    if column.dtype.kind in "fiu" and column.nunique() > MOST_VALUES:
        column = pd.qcut(column.astype(float).replace([np.inf, -np.inf], np.nan), BINS, duplicates="drop")
        # pandas lowers the first edge a little, to a number such as 1.5990000000000002.
        column = column.cat.rename_categories(lambda each: pd.Interval(round(each.left, 12), each.right))
    codes, labels = pd.factorize(column, sort=True, use_na_sentinel=False)
    return Grouping(codes.astype(np.min_scalar_type(-len(labels))), pd.Index(labels))
