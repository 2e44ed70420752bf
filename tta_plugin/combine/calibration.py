"""Online calibration of the quantiles, by block of leads and by series.

An actual's position among the issued quantiles is put on the normal scale, where calibrated forecasts
would give a standard normal. The record is a histogram of these positions, and each level is issued
at the position below which that share of the actuals fell.
"""

import torch
from torch import Tensor

from ..adapters import Feedback
from ..arrays import interpolate
from .record import Record

GRID = (0.1, 0.4, 0.7, 1.05, 1.5, 1.8, 2.2, 2.8, 4.0, 6.0, 12.0)
HALF_LIFE = 24.0
POOL_PRIOR, SERIES_PRIOR, SKEW_PRIOR = 8.0, 64.0, 200.0
"""In independent windows. A lopsided record is mostly a passing trend, so it is believed last."""


class Calibration:
    def __init__(self, horizon: int, levels: tuple[float, ...], device: torch.device) -> None:
        self.levels = torch.tensor(levels, device=device)
        self.knots = torch.special.ndtri(self.levels)
        above = (
            torch.cat([self.knots.new_tensor(GRID), self.knots[self.knots != 0].abs()])
            .round(decimals=4)
            .unique()
        )
        self.nodes = torch.cat([-above.flip(0), above.new_zeros(1), above])
        self.record = Record(horizon, (len(self.nodes) + 1,), (HALF_LIFE,), (len(levels),), device)
        self.record.state["pooled_fit"][:] = self.knots

    def apply(self, slot: Tensor, quantiles: Tensor) -> Tensor:
        """Calibrate sorted ``(rows, horizon, levels)``."""
        return interpolate(self.record.fit(slot)[:, self.record.block], self.knots, quantiles)

    def learn(self, feedback: Feedback, uncalibrated: Tensor) -> None:
        record, bins = self.record, len(self.nodes) + 1
        for block, rows, leads, weight in record.evidence(feedback):
            quantiles = uncalibrated[rows, leads]
            weight = weight * (quantiles[..., -1] > quantiles[..., 0])
            position = interpolate(feedback.residual[rows, leads, None], quantiles, self.knots)
            # Each actual is shared between its two nearest bins, so that rounding moves nothing.
            place = interpolate(position, self.nodes, torch.arange(0.5, bins - 1, device=rows.device))[..., 0]
            place = place.nan_to_num().clamp(0, bins - 1.001)
            counts = weight.new_zeros(len(rows), bins).scatter_add_(
                1, place.long(), weight * (1 - place.frac())
            )
            record.add(
                block,
                feedback.slot[rows],
                counts.scatter_add_(1, place.long() + 1, weight * place.frac()),
                weight,
            )
        slots = feedback.slot.unique()
        pooled = _shares(record.state["pooled_sums"], torch.special.ndtr(self.nodes), POOL_PRIOR)
        own = _shares(record.state["sums"][slots], pooled, SERIES_PRIOR)
        record.store(self._positions(pooled), slots, self._positions(own))

    def _positions(self, shares: Tensor) -> Tensor:
        return interpolate(self.levels, shares, self.nodes).clamp(self.nodes[0], self.nodes[-1])


def _shares(counts: Tensor, prior: Tensor, strength: float) -> Tensor:
    """The share of actuals below each node, from ``(..., 1, bins)``, shrunk towards ``prior``."""
    below = counts[..., 0, :].cumsum(-1)
    below, total = below[..., :-1], below[..., -1:]
    shares = (below + strength * prior) / (total + strength)
    # The even part decides the central intervals' coverage; the odd part is skew and bias.
    even = (shares + 1 - shares.flip(-1)) / 2
    prior_odd = (prior - 1 + prior.flip(-1)) / 2
    odd = (shares - even - prior_odd) * (total + strength) / (total + SKEW_PRIOR) + prior_odd
    return (even + odd).cummax(-1).values
