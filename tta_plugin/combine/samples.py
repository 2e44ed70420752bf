"""Sample paths that follow corrected quantiles."""

import torch
from torch import Tensor

from ..arrays import interpolate


def move_samples(samples: Tensor, before: Tensor, after: Tensor) -> Tensor:
    """Map ``(rows, horizon, samples)`` through the change of the quantiles, keeping their ranks.

    Between two quantiles the map is linear; outside them, a sample moves with the nearest one.
    """
    inside = samples.clamp(before[..., :1], before[..., -1:])
    return torch.where(
        (before == after).all(-1, keepdim=True),
        samples,
        interpolate(inside, before, after) + samples - inside,
    )
