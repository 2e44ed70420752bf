"""Limits on the issued values."""

from typing import Literal

import torch
from torch import Tensor

Bounds = tuple[float | None, float | None] | Literal["auto"] | None


def apply_bounds(values: Tensor, base: Tensor, bounds: Bounds, never_negative: Tensor) -> Tensor:
    """Bound ``(rows, ...)``. Under ``"auto"``, a row that was never negative stays above ``min(0, base)``."""
    if bounds == "auto":
        rows = never_negative.view(-1, *[1] * (values.ndim - 1))
        return torch.where(rows, torch.maximum(values, base.clamp(max=0)), values)
    if bounds is None or bounds == (None, None):
        return values
    return values.clamp(*bounds)
