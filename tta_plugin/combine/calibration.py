"""Online calibration of the quantiles, by block of leads and by series.

An actual's position among the issued quantiles is put on the normal scale, where calibrated forecasts
would give a standard normal. The record is a histogram of these positions, and each level is issued
at the position below which that share of the actuals fell.
"""

import torch
from torch import Tensor

from ..arrays import between, bracket, interpolate
from .record import Blocks, Evidence, Record

GRID = (0.1, 0.4, 0.7, 1.05, 1.5, 1.8, 2.2, 2.8, 4.0, 6.0, 12.0)
HALF_LIFE = 48.0
POOL_PRIOR = 8.0
SERIES_PRIOR = 64.0
SKEW_PRIOR = 200.0
"""In independent windows. A lopsided record is mostly a passing trend, so it is believed last."""


class Calibration:
    def __init__(self, blocks: Blocks, levels: tuple[float, ...]) -> None:
        self.blocks = blocks
        self.levels = torch.tensor(levels, device=blocks.ends.device)
        self.knots = torch.special.ndtri(self.levels)
        self.nodes = nodes_for(self.knots)
        self.record = Record(blocks, (len(self.nodes) + 1,), (HALF_LIFE,), (len(levels),))
        self.record["pooled_fit"][:] = self.knots

    def apply(self, slot: Tensor, quantiles: Tensor) -> Tensor:
        """Calibrate sorted ``(rows, horizon, levels)``."""
        by_block = bracket(self.record.fit(slot), self.knots)
        return between(quantiles, *(table.index_select(1, self.blocks.of_lead) for table in by_block))

    def note(self, evidence: Evidence, quantiles: Tensor) -> None:
        """Count each error's position among its uncalibrated ``(errors, levels)``."""
        bins = len(self.nodes) + 1
        weight = evidence.weight * (quantiles[:, -1] > quantiles[:, 0])
        position = interpolate(evidence.residual[:, None], quantiles, self.knots)[:, 0]
        # Each actual is shared between its two nearest bins, so that rounding moves nothing.
        place = interpolate(position, self.nodes, torch.arange(0.5, bins - 1, device=weight.device))
        place = place.nan_to_num_().clamp_(0, bins - 1.001)
        lower = place.long().add_(evidence.cell, alpha=bins)
        upper = weight * place.frac()
        counts = weight.new_zeros(*evidence.worth.shape, bins)
        counts.view(-1).index_add_(0, lower, weight - upper).index_add_(0, lower + 1, upper)
        self.record.add(evidence, counts, counts.sum(-1), evidence.worth > 0)

    def refit(self, slots: Tensor) -> None:
        record = self.record
        pooled = _shares(record["pooled_sums"], torch.special.ndtr(self.nodes), POOL_PRIOR)
        own = _shares(record["sums"].index_select(0, slots), pooled, SERIES_PRIOR)
        positions = self._positions(torch.cat([pooled[None], own]))
        record.store(positions[0], slots, positions[1:])

    def _positions(self, shares: Tensor) -> Tensor:
        return interpolate(self.levels, shares, self.nodes).clamp_(-GRID[-1], GRID[-1])


def nodes_for(knots: Tensor) -> Tensor:
    """The edges of the histogram's bins: a fixed grid and the levels' own positions, mirrored."""
    above = torch.cat([knots.new_tensor(GRID), knots[knots != 0].abs()]).round(decimals=4).unique()
    return torch.cat([-above.flip(0), above.new_zeros(1), above])


def _shares(counts: Tensor, prior: Tensor, strength: float) -> Tensor:
    """The share of actuals below each node, from ``(..., 1, bins)``, shrunk towards ``prior``."""
    below = counts[..., 0, :].cumsum(-1)
    total = below[..., -1:]
    below = below[..., :-1]
    shares = (below + strength * prior) / (total + strength)
    # The even part decides the central intervals' coverage; the odd part is skew and bias.
    even = (shares + 1 - shares.flip(-1)) / 2
    prior_odd = (prior - 1 + prior.flip(-1)) / 2
    odd = (shares - even - prior_odd) * (total + strength) / (total + SKEW_PRIOR) + prior_odd
    return (even + odd).cummax(-1).values
