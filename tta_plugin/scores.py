"""Forecast errors as terms that can be summed in any grouping. They follow ``gluonts.ev``."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

TERMS = ("count", "squared", "absolute", "pinball", "size", "covered", "intervals", "scalable", "scaled")
COUNT, SQUARED = range(2)
BASE = "base"
ADAPTED = "adapted"
AVERAGE = "average"
LEADER = "leader"
NAIVE = "seasonal naive"
FORECASTS = (BASE, ADAPTED, AVERAGE, LEADER, NAIVE)
"""The forecasts that reports name. No base or compared adapter may have one of these names."""


class Sums(NamedTuple):
    by_row: Tensor
    """``(rows, terms)``"""
    by_lead: Tensor
    """``(horizon, terms)``"""
    below: Tensor
    """``(levels,)``: how many actuals lay at or below each quantile; 0 for a point forecast."""


class Scorer:
    """For quantiles at ``levels``, of which ``scored`` count in the pinball loss."""

    def __init__(self, levels: tuple[float, ...], scored: tuple[float, ...]) -> None:
        self.levels = torch.tensor(levels, dtype=torch.float64)
        self.shares = torch.tensor([(level in scored) / len(scored) for level in levels], dtype=torch.float64)
        self.low, self.median, self.high = (levels.index(level) for level in (0.1, 0.5, 0.9))

    def sums(self, mean: Tensor, quantiles: Tensor, actual: Tensor, seasonal_error: Tensor) -> Sums:
        """Leaves out where ``actual`` or ``mean`` is NaN.

        Both are ``(rows, horizon)``, and ``seasonal_error`` is ``(rows,)``.
        """
        if mean.sum().isnan():
            actual = actual.masked_fill(mean.isnan(), torch.nan)
        shares = self.shares.to(actual.device)
        levels = self.levels.to(actual.device)
        missing = actual.isnan() if actual.sum().isnan() else None
        count = torch.ones_like(actual) if missing is None else (~missing).to(actual)

        def known(term: Tensor) -> Tensor:
            return (
                term
                if missing is None
                else term.masked_fill_(missing.view(*missing.shape, *[1] * (term.ndim - 2)), 0)
            )

        miss = known(actual - quantiles[..., self.median])
        terms = {"count": count, "squared": known(actual - mean).square_(), "size": known(actual.abs())}
        terms["absolute"] = miss.abs()
        if quantiles.stride(-1) == 0:  # one value at all levels
            terms["pinball"] = miss.mul_(shares @ levels - 0.5).add_(terms["absolute"], alpha=0.5)
            below = torch.zeros_like(levels)
        else:
            misses = known(actual[..., None] - quantiles)
            low = misses[..., self.low]
            high = misses[..., self.high]
            terms["covered"] = count * ((low >= 0) & (high <= 0))
            terms["intervals"] = (low - high).sign_().clamp_(min=0)
            terms["pinball"] = (misses @ (shares * (levels - 1))).add_(misses.clamp_(min=0) @ shares)
            below = count.sum() - count.flatten() @ misses.sign_().flatten(0, 1)
        by_row, by_lead = (actual.new_zeros(size, len(TERMS)) for size in actual.shape)
        for name, term in terms.items():
            by_row[:, TERMS.index(name)] = term.sum(1)
            by_lead[:, TERMS.index(name)] = term.sum(0)
        inverse = (1 / seasonal_error).nan_to_num_(0.0, 0.0)
        for name, source, factor in (("scalable", "count", inverse.sign()), ("scaled", "absolute", inverse)):
            by_row[:, TERMS.index(name)] = factor * by_row[:, TERMS.index(source)]
            by_lead[:, TERMS.index(name)] = factor @ terms[source]
        return Sums(by_row, by_lead, below)


def metrics(sums: np.ndarray, index: pd.Index | None = None) -> pd.DataFrame:
    """The metrics of each row of summed terms, ``(n, terms)``."""
    total = pd.DataFrame(sums, index, TERMS)
    return pd.DataFrame(
        {
            "mse": total["squared"] / total["count"],
            "mae": total["absolute"] / total["count"],
            "mase": total["scaled"] / total["scalable"],
            "wql": 2 * total["pinball"] / total["size"],
            "coverage": (total["covered"] / total["count"]).where(total["intervals"] > 0),
        }
    )
