"""A bounded library of past windows, and exact search among those that a query may legally use."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ...arrays import places
from ...state import State
from ..protocol import Adapter, require_choice, require_positive
from ..windows import LABEL_BYTES, Windows

QUERIES_PER_BLOCK = 1024
RECORDS_PER_BLOCK = 4096
CHUNK = 32
Legal = Callable[[Tensor, Tensor], Tensor]
"""Whether queries may use records, given indices of each that broadcast."""


@dataclass(frozen=True, kw_only=True)
class Retriever(Adapter):
    """An adapter with a library.

    Parameters
    ----------
    capacity
        The most records. The oldest make room for new ones.
    key_length
        How much of the context is compared.
    time_rule
        Which records must have ended by the query's cutoff. Those of its own series always must. By
        default so must those of any series that had begun by the end of the query's horizon, which could
        otherwise reveal simultaneous events. ``"always"`` applies to all, and ``"own series"`` to no other.
    """

    reads_group = False

    capacity: int = 32_768
    key_length: int = 512
    time_rule: Literal["shared clock", "always", "own series"] = "shared clock"

    def __post_init__(self) -> None:
        require_positive(self, "capacity", "key_length")
        require_choice("time_rule", self.time_rule, ("shared clock", "always", "own series"))

    def add(self, state: State, windows: Windows, **columns: Tensor) -> None:
        """Add a record for each of these windows, whose targets have been revealed."""
        origin = {"parent": windows.identity, "cutoff": windows.cutoff, "label": windows.labels()}
        origin |= {"begun": windows.cutoff - windows.length + 1, "phase": windows.phase}
        append(state, "library", self.capacity, columns | origin)

    def search(
        self, state: State, windows: Windows, keys: Tensor, count: int, part: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """``(rows, count)``: the nearest legal records' distances, infinite if too few, and their places.

        Only this ``part`` of the keys' columns is compared.
        """
        records = held(state, "library", "key")[:, part]
        scores, found = nearest(keys[:, part], records, count, self.legal(state, windows))
        return (2 - 2 * scores).clamp(min=0).sqrt(), found

    def legal(self, state: State, windows: Windows) -> Legal:
        horizon = windows.task.horizon

        def allowed(query: Tensor, record: Tensor) -> Tensor:
            cutoff = windows.cutoff[query]
            ends = state["library.cutoff"][record] + horizon
            ended = ends + (state["library.phase"][record] > windows.phase[query]) <= cutoff
            if self.time_rule == "always":
                return ended
            free = state["library.parent"][record] != windows.identity[query]
            if self.time_rule == "shared clock":
                free &= state["library.begun"][record] > cutoff + horizon
            return ended | free

        return allowed


def empty_library(**widths: int) -> dict[str, Tensor]:
    """The shared arrays of a library whose records have columns of these widths, one of them ``key``."""
    columns = {name: torch.zeros(width) for name, width in widths.items()}
    columns |= dict.fromkeys(("parent", "cutoff", "begun", "phase"), torch.tensor(0))
    return empty_table("library", label=torch.zeros(LABEL_BYTES, dtype=torch.uint8), **columns)


def empty_table(table: str, **rows: Tensor) -> dict[str, Tensor]:
    columns = {f"{table}.{name}": row.new_empty(0, *row.shape) for name, row in rows.items()}
    return columns | {f"{table}.added": torch.tensor(0)}


def held(state: State, table: str, name: str) -> Tensor:
    """A column without its spare rows."""
    return state[f"{table}.{name}"][: int(state[f"{table}.added"])]


def append(state: State, table: str, capacity: int, columns: dict[str, Tensor]) -> None:
    """Add rows to a table that doubles up to its capacity, and then overwrites its oldest."""
    count = min(capacity, len(next(iter(columns.values()))))
    added = int(state[f"{table}.added"])
    for name, rows in columns.items():
        column = state[f"{table}.{name}"]
        if (spare := min(capacity, 1 << (added + count - 1).bit_length()) - len(column)) > 0:
            column = state[f"{table}.{name}"] = torch.cat(
                [column, column.new_zeros(spare, *column.shape[1:])]
            )
        column[torch.arange(added, added + count, device=rows.device) % capacity] = rows[len(rows) - count :]
    state[f"{table}.added"] += count


def unit_keys(context: Tensor, continuation: Tensor | None = None) -> Tensor:
    """Rows centred on the context's mean, with 0 for gaps, at unit length; all 0 if they are flat."""
    joined = context if continuation is None else torch.cat([context, continuation], 1)
    centred = (joined - context.nanmean(1, keepdim=True)).nan_to_num()
    length = centred.norm(dim=1, keepdim=True)
    return (centred / length).where(length > 1e-3, 0.0)


def blocks(queries: Tensor, records: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """The indices of bounded blocks: ``(queries, 1)`` and ``(records,)``."""
    for query in torch.arange(len(queries), device=queries.device).split(QUERIES_PER_BLOCK):
        size = RECORDS_PER_BLOCK * (QUERIES_PER_BLOCK // max(1, len(query)))
        for start in range(0, len(records), size):
            yield query[:, None], torch.arange(start, min(start + size, len(records)), device=query.device)


def nearest(queries: Tensor, records: Tensor, count: int, legal: Legal) -> tuple[Tensor, Tensor]:
    """Each query's largest inner products with legal records, in descending order, and those records."""
    best = queries.new_full((len(queries), count), -torch.inf)
    found = torch.zeros_like(best, dtype=torch.long)
    for query, record in blocks(queries, records):
        rows = slice(int(query[0]), int(query[-1]) + 1)
        scores = queries[rows] @ records[int(record[0]) : int(record[-1]) + 1].T
        chunks = scores.unflatten(1, (-1, math.gcd(CHUNK, len(record))))
        row, chunk = (chunks.amax(2) > best[rows, -1:]).nonzero().T
        # Once the lists are full, few chunks hold a record that beats a query's worst.
        if 2 * len(row) * chunks.shape[2] > scores.numel():
            scores.masked_fill_(~legal(query, record), -torch.inf)
            scores, column = scores.topk(min(count, len(record)), sorted=False)
            candidates = record[column]
        else:
            hit, offset = (chunks[row, chunk] > best[rows, -1:][row]).nonzero().T
            row = row[hit]
            column = chunk[hit] * chunks.shape[2] + offset
            allowed = legal(query[row, 0], record[column])
            row = row[allowed]
            column = column[allowed]
            if not len(row):
                continue
            place = places(row)
            values = scores[row, column]
            scores = scores.new_full((len(query), int(place.max()) + 1), -torch.inf).index_put_(
                (row, place), values
            )
            candidates = torch.zeros_like(scores, dtype=torch.long).index_put_((row, place), record[column])
        best[rows], order = torch.cat([best[rows], scores], 1).topk(count)
        found[rows] = torch.cat([found[rows], candidates], 1).gather(1, order)
    return best, found
