"""A saved state's arrays at other quantile levels, interpolated on the normal scale."""

from collections.abc import Mapping

import numpy as np
import torch

from ..arrays import interpolate
from ..combine.calibration import nodes_for
from .migrations import Arrays


def at_levels(
    saved: Mapping[str, Arrays], old: tuple[float, ...], new: tuple[float, ...]
) -> dict[str, Arrays]:
    """``saved`` has the arrays by component."""
    found = {name: dict(arrays) for name, arrays in saved.items()}
    if old == new:
        return found
    old_knots, new_knots = (torch.special.ndtri(torch.tensor(levels)) for levels in (old, new))

    def moved(array: np.ndarray) -> np.ndarray:
        values = torch.tensor(array).double()
        return interpolate(new_knots.double(), old_knots.double(), values).numpy().astype(array.dtype)

    for component, name in (
        ("cache", "quantiles"),
        ("cache", "base_quantiles"),
        ("pending:review", "quantiles"),
        ("calibration", "fit"),
        ("calibration", "pooled_fit"),
    ):
        found[component][name] = moved(saved[component][name])
    found["cache"]["revised"] = np.ones_like(saved["cache"]["revised"])  # so a retry is made afresh

    # The first forecast's quantiles, and then each other one's quantiles and mean.
    issued = saved["pending:metrics"]["issued"]
    parts = np.split(issued, range(len(old), issued.shape[-1], len(old) + 1), -1)
    columns = [column for part in parts for column in (moved(part[..., : len(old)]), part[..., len(old) :])]
    found["pending:metrics"]["issued"] = np.concatenate(columns, -1)

    for name in ("sums", "pooled_sums"):
        found["calibration"][name] = _binned(
            saved["calibration"][name], nodes_for(old_knots), nodes_for(new_knots)
        )
    return found


def _binned(counts: np.ndarray, old: torch.Tensor, new: torch.Tensor) -> np.ndarray:
    """A histogram with other edges between its bins. The outer two edges are the same."""
    below = torch.tensor(counts).cumsum(-1)
    at_edges = interpolate(new, old, below[..., :-1])
    return torch.cat([at_edges, below[..., -1:]], -1).diff(prepend=0 * below[..., :1]).numpy()
