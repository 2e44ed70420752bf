"""Weights by the kind of step: an expert counts for more where it is surer than the base, and on holidays.

The record says what an expert is worth on the whole. Closures, promotions and holidays are too rare to
gather records of their own, so these two rules shift the odds between that expert and the rest.
"""

import torch
from torch import Tensor

from ..adapters import Windows

SURENESS = 1.2
"""The odds follow the base's width over the expert's, raised to this power."""
HOLIDAY_ODDS = 4.0
SHARED_WIDTH = 0.1
"""Of the sum of the two widths, this is added to each, so that no width is 0 and the odds stay bounded."""


def odds(windows: Windows, base_width: Tensor, width: Tensor, reads_holidays: bool) -> Tensor:
    """``(rows, horizon)``: the factor on the odds of an expert whose quantiles have this width."""
    shared = SHARED_WIDTH * (base_width + width) + 1e-4
    has_interval = (base_width > 0).any(1, keepdim=True)
    factor = ((base_width + shared) / (width + shared)).pow_(SURENESS).where(has_interval, 1.0)
    if reads_holidays and windows.task.week > 1:  # a week or a month that holds one is nothing special
        holiday = windows.holidays(torch.arange(1, 1 + width.shape[1], device=width.device)) > 0
        factor = factor.where(~holiday, HOLIDAY_ODDS * factor)
    return factor


def tilted(weights: Tensor, factors: Tensor) -> Tensor:
    """``(rows, horizon, 3, sources)`` weights, with their odds multiplied by ``(rows, horizon, sources)``.

    What the weights leave of 1 is the base's, whose odds stay.
    """
    raised = weights * factors[:, :, None]
    return raised / (1 + (raised - weights).sum(-1, keepdim=True))
