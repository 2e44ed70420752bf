"""From a network's point forecast and the base's interval to a mean and deciles, by a few learned weights.

The published networks correct one line only. This head lets them be trained on the quantile loss.
"""

import torch
from torch import Tensor

from ..arrays import DECILES
from .weights import Arrays, Weights
from .windows import Windows

FEATURES = 6
SPEED = 2.0
"""The weights are multiplied by this, so that they keep pace with the network's at one learning rate."""


def head_weights(horizon: int) -> tuple[Arrays, Arrays]:
    """The shared weights and a series' own. At zero, the interval keeps the base's width."""
    shared = {
        "by_lead": torch.zeros(horizon, 2),
        "by_feature": torch.zeros(FEATURES, 2),
        "by_level": torch.zeros(len(DECILES)),
        "skew": torch.zeros(2, 2),
    }
    return shared, {"by_series": torch.zeros(1, 2)}


def mean_and_deciles(weights: Weights, forecast: Tensor, windows: Windows) -> Tensor:
    """``(rows, horizon, 1 + deciles)`` around the ``(rows, horizon)`` forecast."""
    stretch = weights["by_lead"] + weights["by_series"] + _features(forecast, windows) @ weights["by_feature"]
    below, above = (windows.spread * (SPEED * stretch).clamp(-2, 2).exp()).split(1, 2)
    normal = torch.special.ndtri(forecast.new_tensor(DECILES)) * (SPEED * weights["by_level"]).exp()
    shape = normal * torch.where(normal < 0, below, above)
    # Where the interval is lopsided, the mean and the median lie apart.
    mean, median = (forecast[..., None] + SPEED * windows.spread @ weights["skew"]).split(1, 2)
    return torch.cat([mean, median + shape], 2)


def _features(forecast: Tensor, windows: Windows) -> Tensor:
    """``(rows, horizon, FEATURES)``: the forecast's height, its correction, and the base's width."""
    height = (windows.frozen - windows.frozen.mean(1, keepdim=True)).clamp(-3, 3)
    width = windows.spread.mean(2) + 0.02
    usual = width.mean(1, keepdim=True).expand_as(width)
    correction = ((forecast.detach() - windows.frozen) / usual).clamp(-5, 5)
    features = [height, height.abs(), correction, correction.abs(), (width / usual).log(), usual.log() + 1]
    return torch.stack(features, 2)
