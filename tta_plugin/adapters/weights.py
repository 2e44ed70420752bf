"""A small network's weights as named arrays, shared or by series, and their initial values."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from ..arrays import places

Arrays = dict[str, Tensor]


@dataclass(frozen=True)
class BySeries:
    """Applies each series' matrix to its rows, without copying it for each."""

    of_row: Tensor
    """``(rows,)``: each row's place in the per-series arrays."""

    def linear(self, matrices: Tensor, values: Tensor) -> Tensor:
        present, row, cell = self._layout
        matrices = matrices if len(present) == len(matrices) else matrices.index_select(0, present)
        laid_out = values.index_select(0, row).view(len(present), -1, values.shape[1])
        return laid_out.bmm(matrices.mT).flatten(0, 1).index_select(0, cell)

    @cached_property
    def _layout(self) -> tuple[Tensor, Tensor, Tensor]:
        """The series present; and in a table with a line for each, every cell's row and every row's cell."""
        present, index = self.of_row.unique(return_inverse=True)
        place = places(index)
        width = int(place.max()) + 1
        cell = place.add(index, alpha=width)
        rows = torch.arange(len(index), device=index.device)
        return present, index.new_zeros(len(present) * width).index_copy_(0, cell, rows), cell


@dataclass(frozen=True)
class Weights:
    """A model's view of its arrays, for some rows."""

    arrays: Mapping[str, Tensor]
    per_series: Mapping[str, Tensor]
    """Its keys are the names of the arrays that have a row per series."""
    series: BySeries
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.arrays

    def __getitem__(self, name: str) -> Tensor:
        """A shared array as it is, and a per-series one as ``(rows, ...)``."""
        array = self.arrays[self.prefix + name]
        return array.index_select(0, self.series.of_row) if self.prefix + name in self.per_series else array

    def within(self, part: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{part}.")

    def for_rows(self, rows: Tensor) -> "Weights":
        return replace(self, series=BySeries(self.series.of_row[rows]))

    def kept(self, name: str) -> Tensor:
        return self.arrays[f"kept.{name}"]

    def linear(self, name: str, values: Tensor) -> Tensor:
        """Map ``(rows, n)`` through a shared or per-series ``(m, n)``."""
        matrix = self.arrays[self.prefix + name]
        if self.prefix + name not in self.per_series:
            return torch.nn.functional.linear(values, matrix)
        return self.series.linear(matrix, values)


def prefixed(part: str, arrays: Arrays) -> Arrays:
    return {name if name.startswith("kept.") else f"{part}.{name}": array for name, array in arrays.items()}


def uniform(generator: torch.Generator, *shape: int, bound: float | None = None) -> Tensor:
    """Random weights for a map from the last axis."""
    return (2 * torch.rand(shape, generator=generator) - 1) * (bound or shape[-1] ** -0.5)


def xavier(generator: torch.Generator, outputs: int, inputs: int, gain: float) -> Tensor:
    return uniform(generator, outputs, inputs, bound=gain * (6 / (inputs + outputs)) ** 0.5)
