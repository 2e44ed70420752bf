"""Small tensor routines that several parts share."""

from collections.abc import Mapping
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

DECILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)
NEVER = -(2**62)
"""A step before any real one."""
OUTER_DECILE = 1.2815516
"""The standard normal's 0.9 quantile."""
VALUES_PER_BATCH = 2**20
"""Large arrays are worked on in parts of about this size, which bounds memory and suits the caches."""


class Triangle(NamedTuple):
    """Keeps a symmetric matrix in half the space, as its entries on and above the diagonal."""

    row: Tensor
    column: Tensor
    place: Tensor

    def pack(self, matrices: Tensor) -> Tensor:
        return matrices[..., self.row, self.column]

    def unpack(self, entries: Tensor) -> Tensor:
        return entries[..., self.place]


@cache
def triangle(size: int, device: torch.device) -> Triangle:
    row, column = torch.triu_indices(size, size, device=device)
    place = row.new_empty(size, size)
    place[row, column] = place[column, row] = torch.arange(len(row), device=device)
    return Triangle(row, column, place)


def interpolate(x: Tensor, knots: Tensor, values: Tensor) -> Tensor:
    """The piecewise-linear map through ``(knots, values)``, continued along its end segments.

    ``x`` is ``(..., m)``; ``knots``, ascending, and ``values`` are ``(..., n)``. Leading axes broadcast.
    """
    return between(values, *bracket(x, knots))


def bracket(x: Tensor, knots: Tensor) -> tuple[Tensor, Tensor]:
    """The segment of the knots that each ``x`` lies in or beyond, and how far along it."""
    if knots.ndim > 1:
        x = x.expand(*knots.shape[:-1], -1)
    lower = torch.searchsorted(knots.contiguous(), x.contiguous(), right=True) - 1
    left, right = _ends(knots, lower.clamp_(0, knots.shape[-1] - 2))
    return lower, torch.where(right > left, (x - left) / (right - left), (x > left).to(x))


def between(values: Tensor, lower: Tensor, share: Tensor) -> Tensor:
    """The values at the places that ``bracket`` gave."""
    return torch.lerp(*_ends(values, lower), share)


def _ends(table: Tensor, lower: Tensor) -> tuple[Tensor, Tensor]:
    if table.ndim == 1:
        return table[lower], table[lower + 1]
    shape = np.broadcast_shapes(table.shape[:-1], lower.shape[:-1])
    table = table.expand(*shape, -1)
    index = lower.expand(*shape, -1)
    return table.gather(-1, index), table[..., 1:].gather(-1, index)


def batches(label: Tensor, size: int) -> list[slice]:
    """Slices of about ``size`` rows that never part adjacent rows with one label."""
    if len(label) <= size:
        return [slice(0, len(label))]
    ends = label.unique_consecutive(return_counts=True)[1].cumsum(0).cpu().numpy()
    slices = []
    start = 0
    while start < len(label):
        fitting = np.searchsorted(ends, start + size, side="right") - 1
        stop = int(ends[max(fitting, np.searchsorted(ends, start, side="right"))])
        slices.append(slice(start, stop))
        start = stop
    return slices


def copied(array: Tensor) -> Tensor:
    """NumPy asks the system for huge pages, which makes a large copy five times as fast as torch's."""
    return (
        torch.from_numpy(array.detach().numpy().copy())
        if array.is_cpu and array.nbytes > 2**22
        else array.clone()
    )


def converted(values: Tensor, like: Tensor) -> Tensor:
    """With the other's type and device. The type changes on the CPU, as Apple's GPUs have no float64."""
    if values.device.type == "cpu":
        return values.to(like.dtype).to(like.device)
    return values.to(like.device).to(like.dtype)


def known_mean(values: Tensor, dim: int) -> Tensor:
    """``nanmean`` with ``keepdim``, in a quarter of the time."""
    return values.nansum(dim, True).div_(values.clamp(1, 1).nansum(dim, True))


def take_rows(columns: Mapping[str, Any], rows: slice | Tensor) -> dict[str, Any]:
    """These rows of each tensor, and all else as it is."""
    if isinstance(rows, slice):
        return {name: value[rows] if isinstance(value, Tensor) else value for name, value in columns.items()}
    rows = rows.nonzero()[:, 0] if rows.dtype == torch.bool else rows
    return {
        name: value.index_select(0, rows) if isinstance(value, Tensor) else value
        for name, value in columns.items()
    }


def runs(*columns: Tensor) -> Tensor:
    """Number the runs of adjacent rows that agree in every column, from 0."""
    starts = reduce(torch.logical_or, (column != column.roll(1) for column in columns))
    return starts.cumsum(0).sub_(starts[:1].long())


def places(index: Tensor) -> Tensor:
    """For each element, how many before it have the same index."""
    order = index.argsort(stable=True)
    counts = torch.bincount(index)
    ranks = torch.arange(len(index), device=index.device) - (counts.cumsum(0) - counts)[index[order]]
    return torch.empty_like(index).index_put_((order,), ranks)


def first_in_stride(step: Tensor, gap: Tensor, stride: int) -> Tensor:
    """Whether each step lies in a later run of ``stride`` steps than the one ``gap`` before it."""
    return step // stride > (step - gap) // stride


def ranges(start: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every ``range(start[i], start[i] + count[i])``, joined: the ``i`` and the value of each element."""
    owner = np.repeat(np.arange(len(count)), count)
    return owner, np.arange(len(owner)) + (start - np.cumsum(count) + count)[owner]


def sum_by(index: Tensor, values: Tensor, size: int) -> Tensor:
    """Sum the rows of ``values`` that share an index: ``(size, ...)``."""
    return values.new_zeros(size, *values.shape[1:]).index_add_(0, index, values)


def search_rows(
    values: np.ndarray, begin: np.ndarray, end: np.ndarray, limit: np.ndarray | int
) -> np.ndarray:
    """For each sorted stretch ``values[begin:end]``, the position after its last value up to ``limit``."""
    for _ in range(int((end - begin).max(initial=0)).bit_length()):  # bisect all at once
        middle = (begin + end) // 2
        within = (middle < end) & (values.take(middle, mode="clip") <= limit)
        begin = np.where(within, middle + 1, begin)
        end = np.where(within, end, middle)
    return begin


def first_true(mask: np.ndarray | pd.Series) -> int | None:
    return int(mask.argmax()) if mask.any() else None


def without_infinities(values: np.ndarray) -> np.ndarray:
    values = np.asarray(values, float)
    return np.where(np.isinf(values), np.nan, values) if np.isinf(values).any() else values


def any_in_row(mask: Tensor) -> Tensor:
    """``mask.any(1)``, in a fraction of the time."""
    return mask.view(torch.uint8).amax(1).bool()
