"""Which shard each series belongs to, and tables or parquet folders cut up accordingly."""

import os
import zlib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
import pyarrow.dataset
from scipy.sparse import coo_array, csgraph

from ..data.columns import Columns, missing_column
from ..data.hierarchy import Links
from ..data.tables import columns_named, read_ids, to_pandas

ROWS_PER_PIECE = 4_000_000


@dataclass(frozen=True)
class Splitter:
    shards: int
    columns: Columns
    leaders: Mapping[Hashable, Hashable]
    """For the ids that must stay with others: the one among those that decides the shard."""

    def shard_of(self, id: Hashable) -> int:
        """By a hash that is the same in every process, and for 7 as for "7"."""
        leader = self.leaders.get(id, id)
        text = "\0".join(map(str, leader if isinstance(leader, tuple) else (leader,)))
        return zlib.crc32(text.encode()) % self.shards

    def split(self, table: Any) -> list[Any]:
        """A long frame's rows by shard, in its own library."""
        df = to_pandas(table)
        names = self.columns.ids_in(df)
        if not names:
            raise ValueError(f"Shards need a long frame. {missing_column(df, 'id_column')}")
        codes, ids = read_ids(columns_named(df, names))
        shard = np.array([self.shard_of(id) for id in ids], np.int32)[codes]
        rows = np.split(shard.argsort(stable=True), np.bincount(shard, minlength=self.shards).cumsum()[:-1])
        if isinstance(table, pd.DataFrame):
            return [df.take(part) for part in rows]
        frame = nw.from_native(table).lazy().collect()
        return [frame[part].to_native() for part in rows]


def leaders_of(links: Links, groups: Mapping[Hashable, Hashable]) -> dict[Hashable, Hashable]:
    """Ids that a hierarchy links, or that share a group, all get one of them as their leader."""
    first_in: dict[Hashable, Hashable] = {}
    pairs = [*links, *((id, first_in.setdefault(group, id)) for id, group in groups.items())]
    if not pairs:
        return {}
    ids = sorted({id for pair in pairs for id in pair}, key=repr)
    places = {id: place for place, id in enumerate(ids)}
    ends = np.array([[places[one], places[other]] for one, other in pairs]).T
    family = csgraph.connected_components(coo_array((np.ones(len(pairs)), ends), (len(ids),) * 2), False)[1]
    first = np.unique(family, return_index=True)[1]
    return {id: ids[first[number]] for id, number in zip(ids, family, strict=True)}


def pieces_of(folder: str | os.PathLike[str]) -> Iterator[pyarrow.dataset.Dataset]:
    """A parquet file or folder as parts of a few million rows. Only the files' footers are read."""
    try:
        whole = pyarrow.dataset.dataset(os.path.abspath(folder), format="parquet", partitioning="hive")
        groups = [group for file in whole.get_fragments() for group in file.split_by_row_group()]
    except pyarrow.ArrowException as error:
        raise ValueError(f"{folder} must hold parquet files and nothing else. {error}") from None
    if not groups:
        raise ValueError(f"{folder} holds no parquet file with rows.")
    piece = np.cumsum([group.row_groups[0].num_rows for group in groups]) // ROWS_PER_PIECE
    for places in np.split(np.arange(len(groups)), np.flatnonzero(np.diff(piece)) + 1):
        own = [groups[place] for place in places]
        yield pyarrow.dataset.FileSystemDataset(own, whole.schema, whole.format, whole.filesystem)
