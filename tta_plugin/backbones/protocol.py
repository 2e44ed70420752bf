"""What the loop asks of a frozen forecaster."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor


@dataclass(frozen=True)
class Contexts:
    """One row per series and cutoff."""

    values: Tensor
    """``(rows, time)``, float64 in raw units, NaN where missing. The last column is the cutoff."""
    window: Tensor
    """``(rows,)``. Adjacent rows with one number are the channels of one multivariate window."""
    seed: Tensor
    """``(rows,)``, for a base that draws samples."""
    horizon: int
    season: int

    def __getitem__(self, rows: slice | Tensor) -> "Contexts":
        return Contexts(self.values[rows], self.window[rows], self.seed[rows], self.horizon, self.season)


@dataclass(frozen=True)
class Forecast:
    """Forecasts in raw units."""

    mean: Tensor
    """``(rows, horizon)``"""
    quantiles: Tensor | None = None
    """``(rows, horizon, levels)``"""
    samples: Tensor | None = None
    """``(rows, horizon, samples)``"""


@runtime_checkable
class Backbone(Protocol):
    """A frozen forecaster. A row's forecast must not depend on rows of other windows."""

    context_length: int | None
    """The most that it reads, if it knows."""
    prediction_length: int | None
    """Its own horizon, if it has one."""
    levels: tuple[float, ...]
    """The levels of the quantiles that it returns; empty if it returns none."""
    fixed_context: bool
    """Whether it must be given exactly ``context_length`` columns."""

    @property
    def device(self) -> torch.device: ...

    def forecast(self, contexts: Contexts) -> Forecast:
        """Forecast, keeping the graph from ``contexts.values`` to the mean where there is one."""
        ...


@contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode, then give each part its own mode back."""
    training = [part for part in module.modules() if part.training]
    for part in training:
        part.training = False
    try:
        yield
    finally:
        for part in training:
            part.training = True


def fill_gaps(values: Tensor) -> Tensor:
    """Fill NaN along the last axis with the previous value, else the first one, else zero."""
    seen = ~values.isnan()
    if seen.all():
        return values
    position = torch.arange(values.shape[-1], device=values.device)
    first = seen.to(torch.uint8).argmax(-1, keepdim=True)
    return values.nan_to_num().gather(-1, torch.where(seen, position, first).cummax(-1).values)
