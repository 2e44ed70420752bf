"""What RACE compares windows by, and the unit in which it stores their residuals.

As published, that is one key of the context and the forecast, and the context's mean magnitude. After a
warm-up it is three keys that look back different distances, and the width of the base's interval.
"""

import math
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from ...arrays import known_mean
from ..windows import Task, Windows
from .library import unit_keys

SHORT_KEYS = (2, 3)
"""In horizons: how far the keys look back that join the one of the whole context."""
PHASE_WEIGHT = 0.22
"""What the place in the season adds to a key of length 1."""


def key_parts(task: Task, length: int, with_forecast: bool) -> list[slice]:
    """The columns of each key, for a context of this length."""
    further = task.horizon * with_forecast + 2 * task.warms_up
    ends = accumulate((steps + further for steps in _lengths(task, length)), initial=0)
    return [slice(start, stop) for start, stop in pairwise(ends)]


def keys_of(windows: Windows, context: Tensor, with_forecast: bool) -> Tensor:
    """``(rows, columns)``: the keys side by side. Each has length 1, or is all 0 if the window is flat."""
    forecast = windows.frozen if with_forecast else windows.frozen[:, :0]
    if not windows.task.warms_up:
        return unit_keys(context, forecast)
    lengths = _lengths(windows.task, context.shape[1])
    return torch.cat([_balanced_key(windows, context[:, -steps:], forecast) for steps in lengths], 1)


def residual_unit(windows: Windows, size: Tensor) -> Tensor:
    """``(rows, 1)``, in scaled units. For a base with no interval it is the series' deviation."""
    if not windows.task.warms_up:
        return size
    width = windows.spread.mean((1, 2))[:, None]
    return (width + 0.02).where(width > 0, 1.0)


def _lengths(task: Task, length: int) -> list[int]:
    short = [max(4, count * task.horizon) for count in SHORT_KEYS] if task.warms_up else []
    return sorted({length, *(min(steps, length) for steps in short)})


def _balanced_key(windows: Windows, context: Tensor, forecast: Tensor) -> Tensor:
    """The context and the forecast count equally, whatever their lengths."""
    centre = known_mean(context, 1)
    known = (~context.isnan()).sum(1, keepdim=True).clamp(min=1)
    shrunk = centre + (context - centre) * (windows.task.horizon / known).sqrt()
    shape = unit_keys(shrunk, forecast)
    angle = (windows.cutoff % windows.task.season * (2 * math.pi / windows.task.season)).float()
    phase = PHASE_WEIGHT * torch.stack([angle.cos(), angle.sin()], 1) * shape.any(1, keepdim=True)
    return functional.normalize(torch.cat([shape, phase], 1))
