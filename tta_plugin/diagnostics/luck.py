"""Could a gain be luck? A jackknife over stretches of time or, if those are too few, over the series."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from ..scores import COUNT, METRICS, losses

FEWEST_UNITS = 5
MOST_SERIES = 256
"""So many are compared with each other."""
CORRELATIONS = (0.1, 0.99)
"""The least and the most that is assumed between series."""
NO_INTERVAL = np.full(2, np.nan)


@dataclass(frozen=True)
class Units:
    """Two forecasters' summed terms, ``(units, terms)``, for parts of a backtest that err apart."""

    own: np.ndarray
    base: np.ndarray
    correlation: float = 0.0
    """Between the gains of two units."""

    def __len__(self) -> int:
        return int((self.base[:, COUNT] > 0).sum())

    def interval(self, metric: str) -> np.ndarray:
        """The 95% interval of the gain, in %."""
        count = len(self)
        if count < FEWEST_UNITS:
            return NO_INTERVAL
        scored = self.base[:, COUNT] > 0
        own, base = (_whole_and_without_each(sums[scored], metric) for sums in (self.own, self.base))
        is_ratio = METRICS[metric].ideal is None
        with np.errstate(all="ignore"):
            change = np.log(own / base) if is_ratio else own / base[0] - base / base[0]
            pulls = change[1:] - change[1:].mean()
            apart = (pulls**2).sum() * (count - 1) / count
            # What the units share does not show in their differences, and does not average out.
            shared = np.pi / 2 * np.abs(pulls).sum() ** 2 * self.correlation / (1 - self.correlation)
            # Where a few units dominate, it is as if there were only those few.
            freedom = np.fmin(count, 3 * (pulls**2).sum() ** 2 / (pulls**4).sum()) - 1
            ends = change[0] + np.array([1, -1]) * stdtrit(freedom, 0.975) * np.sqrt(apart + shared)
            return np.asarray(-100 * (np.expm1(ends) if is_ratio else ends))


def _whole_and_without_each(sums: np.ndarray, metric: str) -> np.ndarray:
    total = sums.sum(0)
    return losses(np.vstack([total, total - sums]), metric)


def in_blocks(by_cutoff: np.ndarray, overlap: int) -> np.ndarray:
    """Sums over successive cutoffs. A block spans two horizons, or the cube root of their number if more."""
    count = len(by_cutoff)
    blocks = max(1, count // max(2 * overlap - 1, round(count ** (1 / 3))))
    return np.add.reduceat(by_cutoff, np.arange(blocks) * count // blocks)


def correlation(history: np.ndarray, season: int, span: int) -> float:
    """How far surprises are shared, in ``(series, time)``: from step to step, or over ``span`` steps."""
    lag = season if 3 * season <= history.shape[1] else 1
    changes = pd.DataFrame(history.T).diff(lag).dropna(how="all")
    if len(changes) < 8:
        return 0.5
    span = max(1, min(span, len(changes) // 6))
    found = (_typical_correlation(changes.rolling(steps, min_periods=1).mean()) for steps in (1, span))
    return float(np.clip(max(found), *CORRELATIONS))


def _typical_correlation(table: pd.DataFrame) -> float:
    """Between two columns, whatever its sign. What chance gives is measured by shifting them apart."""
    values = (table - table.mean()).fillna(0).to_numpy()
    values = values[:, values.any(0)]
    length, count = values.shape
    if count < 2:
        return 0.0
    values = values / np.linalg.norm(values, axis=0)
    shifts = np.random.default_rng(0).integers(length, size=count)
    shifted = np.take_along_axis(values, (np.arange(length)[:, None] + shifts) % length, 0)
    seen, chance = ((each.T @ each)[np.triu_indices(count, 1)] for each in (values, shifted))
    beyond_chance = ((seen**2).mean() - (chance**2).mean()) / max(1e-9, 1 - (chance**2).mean())
    return float(max(seen.mean(), np.sqrt(max(0, beyond_chance))))
