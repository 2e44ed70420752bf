"""Forecast errors as terms that can be summed in any grouping. They follow ``gluonts.ev``."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor

TERMS = ("count", "squared", "absolute", "pinball", "size", "covered", "intervals", "scalable", "scaled")
COUNT, SQUARED = range(2)


class Scorer:
    """For quantiles at ``levels``, of which ``scored`` count in the pinball loss."""

    def __init__(self, levels: tuple[float, ...], scored: tuple[float, ...]) -> None:
        self.levels = torch.tensor(levels, dtype=torch.float64)
        self.shares = torch.tensor([(level in scored) / len(scored) for level in levels], dtype=torch.float64)
        self.low, self.median, self.high = (levels.index(level) for level in (0.1, 0.5, 0.9))

    def terms(self, mean: Tensor, quantiles: Tensor, actual: Tensor, seasonal_error: Tensor) -> Tensor:
        """``(terms, rows, horizon)``, zero where ``actual`` is NaN. ``seasonal_error`` is ``(rows,)``."""
        known, shares, levels = ~actual.isnan(), self.shares.to(actual.device), self.levels.to(actual.device)
        low, median, high = (quantiles[..., index] for index in (self.low, self.median, self.high))
        miss = actual - median
        if quantiles.stride(-1) == 0:  # one value at all levels
            pinball = miss * (shares @ levels) - miss.clamp(max=0)
        else:
            misses = actual[..., None] - quantiles
            pinball = misses @ (shares * levels) - misses.clamp_(max=0) @ shares
        inverse = (1 / seasonal_error[:, None]).nan_to_num(0.0, 0.0)
        terms = actual.new_empty(len(TERMS), *actual.shape)
        terms[0], terms[1], terms[2], terms[3], terms[4] = (
            known,
            (actual - mean).square_(),
            miss.abs_(),
            pinball,
            actual.abs(),
        )
        terms[5], terms[6], terms[7], terms[8] = (
            (low <= actual) & (actual <= high),
            high > low,
            inverse > 0,
            miss * inverse,
        )
        return terms if known.all() else terms.masked_fill_(~known, 0)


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
