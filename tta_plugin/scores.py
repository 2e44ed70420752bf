"""Forecast errors as terms that can be summed in any grouping. They follow ``gluonts.ev``."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

TERMS = (
    "count",
    "squared",
    "absolute",
    "pinball",
    "size",
    "covered",
    "intervals",
    "scalable",
    "scaled",
    "scaled pinball",
    "excess",
    "size of excess",  # the size again, as an upgraded state has older sums of that than of the excess
)
COUNT, SQUARED = range(2)
SCALED = {"scaled": "absolute", "scaled pinball": "pinball"}
"""The terms that are another one over the series' seasonal error."""
NOMINAL_COVERAGE = 0.8


class Metric(NamedTuple):
    words: str
    term: str
    divisor: str
    """It is ``factor * sum(term) / sum(divisor)``."""
    factor: float = 1.0
    ideal: float | None = None
    """If lower is not simply better: its best value."""


METRICS = {
    "mse": Metric("mean squared error", "squared", "count"),
    "mae": Metric("mean absolute error", "absolute", "count"),
    "mase": Metric("mean absolute scaled error", "scaled", "scalable"),
    "wql": Metric("weighted quantile loss", "pinball", "size", 2.0),
    "coverage": Metric("miss of the 80% coverage", "covered", "count", ideal=NOMINAL_COVERAGE),
    "wape": Metric("weighted absolute percentage error", "absolute", "size"),
    "bias": Metric("size of the bias", "excess", "size of excess", ideal=0.0),
    "sql": Metric("scaled quantile loss", "scaled pinball", "scalable", 2.0),
}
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
    by_step: Tensor | None
    """``(rows, horizon, terms)``, if they were asked for."""


class Scorer:
    """For quantiles at ``levels``, of which ``scored`` count in the pinball loss."""

    def __init__(self, levels: tuple[float, ...], scored: tuple[float, ...]) -> None:
        self.levels = torch.tensor(levels, dtype=torch.float64)
        self.shares = torch.tensor([(level in scored) / len(scored) for level in levels], dtype=torch.float64)
        self.low, self.median, self.high = (levels.index(level) for level in (0.1, 0.5, 0.9))

    def sums(
        self, mean: Tensor, quantiles: Tensor, actual: Tensor, seasonal_error: Tensor, by_step: bool = False
    ) -> Sums:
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
        excess = known(mean - actual)
        terms = {"count": count, "excess": excess, "squared": excess.square()}
        terms["size"] = terms["size of excess"] = known(actual.abs())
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
        inverse = (1 / seasonal_error).nan_to_num_(0.0, 0.0)[:, None]
        terms["scalable"] = count * inverse.sign()
        terms |= {name: terms[source] * inverse for name, source in SCALED.items()}
        nothing = torch.zeros_like(count)
        table = torch.stack([terms.get(name, nothing) for name in TERMS])
        return Sums(table.sum(2).T, table.sum(1).T, below, table.permute(1, 2, 0) if by_step else None)


def require_metric(name: str) -> str:
    if name not in METRICS:
        raise ValueError(f"metric must be one of {list(METRICS)}, not {name!r}.")
    return name


def metrics(sums: np.ndarray, index: pd.Index | None = None) -> pd.DataFrame:
    """The metrics of each row of summed terms, ``(n, terms)``."""
    total = pd.DataFrame(sums, index, TERMS)
    table = {name: each.factor * total[each.term] / total[each.divisor] for name, each in METRICS.items()}
    table["coverage"] = table["coverage"].where(total["intervals"] > 0)
    return pd.DataFrame(table)


def as_loss(values: Any, metric: str) -> Any:
    """Values of this metric, such that lower is better and 0 is best."""
    ideal = METRICS[metric].ideal
    return values if ideal is None else abs(values - ideal)


def losses(sums: np.ndarray, metric: str) -> np.ndarray:
    """``(n,)`` from ``(n, terms)``."""
    return np.asarray(as_loss(metrics(sums)[metric], metric))
