"""Which series are totals of which: the ``hierarchy`` argument, and its summing matrix."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse

from .panel import SeriesKey
from .tables import is_table, to_pandas

Links = tuple[tuple[Hashable, Hashable], ...]
"""Pairs of a member and a total that it is part of."""


def links_of(hierarchy: Any) -> Links:
    """From a mapping of id to parent, such pairs, or a summing frame."""
    if hierarchy is None:
        return ()
    if is_table(hierarchy):
        pairs = _from_summing_frame(to_pandas(hierarchy))
    elif isinstance(hierarchy, Mapping | pd.Series):
        pairs = list(hierarchy.items())
    elif isinstance(hierarchy, list | tuple) and all(isinstance(pair, list | tuple) for pair in hierarchy):
        pairs = list(hierarchy)
    else:
        raise TypeError("hierarchy must be a mapping from id to parent id, or a summing frame.")
    links = []
    for member, total in pairs:
        if not isinstance(total, Hashable):
            raise TypeError(f"The parent of {member!r} must be one id. For several, pass a summing frame.")
        is_root = pd.isna(total) or total in ("", member)
        if not is_root:
            links.append((_plain(member), _plain(total)))
    if pairs and not links:
        raise ValueError("The hierarchy has no total: no series in it is part of another.")
    return tuple(dict.fromkeys(links))


def _plain(id: Hashable) -> Hashable:
    return id.item() if isinstance(id, np.generic) else id


def _from_summing_frame(df: pd.DataFrame) -> list[tuple[Hashable, Hashable]]:
    """It has a row per series and a column per bottom series. The ids are a column, or else the index."""
    labels = [name for name in df.columns if not pd.api.types.is_numeric_dtype(df[name])]
    if len(labels) == 1 or "unique_id" in df.columns:
        df = df.set_index("unique_id" if "unique_id" in df.columns else labels[0])
    ids = {str(id): id for id in df.index}  # a polars frame's column names are text
    if (
        len(labels) > 1
        or not df.isin([0, 1]).all(axis=None)
        or not all(str(name) in ids for name in df.columns)
    ):
        raise ValueError(
            "A summing frame has a row for each series, and a column of 0 and 1 for each bottom series. For "
            "a table of ids and parents, pass dict(zip(ids, parents))."
        )
    rows, columns = df.to_numpy(bool).nonzero()
    return [(ids[str(name)], id) for name, id in zip(df.columns[columns], df.index[rows], strict=True)]


class Hierarchy:
    """Its ``ids`` are the totals and then the bottom series. ``sums`` is ``(totals, bottom series)``."""

    def __init__(self, links: Links) -> None:
        members = defaultdict(list)
        for member, total in links:
            members[total].append(member)
        try:
            upwards = list(TopologicalSorter(members).static_order())
        except CycleError as error:
            raise ValueError(f"The hierarchy runs in a circle: {error.args[1]}.") from None
        bottom = [id for id in upwards if id not in members]
        covered = {id: {place} for place, id in enumerate(bottom)}
        totals = [id for id in upwards if id in members]
        for total in totals:
            covered[total] = set().union(*(covered[member] for member in members[total]))
        cells = [(row, column) for row, total in enumerate(totals) for column in covered[total]]
        self.sums = sparse.csr_array((np.ones(len(cells)), np.transpose(cells)), (len(totals), len(bottom)))
        self.totals = len(totals)
        self.ids = totals + bottom
        self._places = {SeriesKey(id): place for place, id in enumerate(self.ids)}

    def places(self, keys: Sequence[SeriesKey]) -> np.ndarray:
        """Each series' position in ``ids``, or -1."""
        return np.array([self._places.get(key, -1) for key in keys], np.int64)
