"""The guard: weighs the proposals against the base by their record.

Three regressions on revealed errors give non-negative weights by block of leads and by series:

- ``MEAN``, by least squares, and ``MEDIAN``, by least absolute error. Their weights sum to at most 1;
  the rest stays on the base.
- ``WIDTH``, of the size of the errors on the widths on offer.

Each is fitted in stages, every stage shrunk towards the one before: all series' slow record (each block
from the previous block), their fast record, then the series' own slow and fast ones.
"""

import torch
from torch import Tensor

from ..adapters import Feedback
from .record import Record, independence

MEAN, MEDIAN, WIDTH = range(3)
BASE, RECENT = -2, -1
"""After the adapters come two more sources of width: the base, and the size of recent errors."""
TARGET, COUNT = -2, -1
"""After the sources, the sums have these two columns."""

SLOW, FAST = range(2)
HALF_LIVES = (256.0, 16.0)
POOL_PRIORS = ((16, 4, 4), (32, 16, 32))
SERIES_PRIORS = ((48, 16, 16), (64, 64, 64))
"""In independent windows, for the slow and the fast record: mean, median, width."""
HALF_TRUST = 8.0
"""The squared t-statistic of a gain at which its weights count half."""
LARGEST_ERROR = 16.0
"""A wild actual or proposal counts as if it were only this many typical errors."""


class Guard:
    def __init__(self, horizon: int, adapters: int, device: torch.device) -> None:
        self.adapters, sources = adapters, adapters + 2
        self.record = Record(horizon, (3, sources + 2, sources + 2), HALF_LIVES, (3, sources), device)
        self.record.state["pooled_fit"][:, WIDTH, BASE] = 1
        self.coherence = Record(horizon, (3,), HALF_LIVES[:1], (), device, by_series=False)

    def weights(self, slot: Tensor) -> Tensor:
        """``(rows, horizon, 3, sources)``"""
        return self.record.fit(slot)[:, self.record.block]

    def learn(self, feedback: Feedback, offers: Tensor, median: Tensor, width: Tensor) -> None:
        """Score ``offers``, ``(rows, horizon, 3, sources)``, given the median and width made of them."""
        for block, rows, leads, weight in self.record.evidence(feedback):
            slot, residual = feedback.slot[rows], feedback.residual[rows, leads]
            centre, issued_width = median[rows, leads], width[rows, leads]
            typical, miss = self._typical_error(slot, block), (residual - centre).abs()
            expected = issued_width.where(issued_width > 0, typical) + 0.1 * typical
            # Least squares on this is a Newton step on absolute error: only the side of the actual counts.
            side = centre + expected * (residual - centre) / (miss + 0.03 * expected)
            target = torch.stack([residual, side, 1.2 * miss], -1)[..., None]
            columns = torch.cat([offers[rows, leads], target, target], -1)
            damping = (LARGEST_ERROR * typical / columns[..., MEAN, :].abs().amax(-1)).clamp(max=1)
            emphasis = [
                damping.square(),
                damping / expected,
                (issued_width > 0) * damping / expected.maximum(miss / 4),
            ]
            columns *= torch.stack(emphasis, -1).sqrt()[..., None]
            columns[..., COUNT] = 1
            columns = (columns * weight.sqrt()[..., None, None]).transpose(1, 2)
            self.record.add(block, slot, columns.mT @ columns, weight)
            self._note_coherence(feedback, offers, block, leads)
        self._refit(feedback.slot.unique())

    def _note_coherence(self, feedback: Feedback, offers: Tensor, block: int, leads: slice) -> None:
        """Measure how far the leads of a block gain or lose together, on the windows that complete it."""
        rows = feedback.fresh[:, leads.stop - 1].nonzero()[:, 0]
        if len(rows):
            residual = feedback.residual[rows, leads]
            correction = offers[rows, leads, MEAN].sum(-1) * feedback.revealed[rows, leads]
            together = (correction * residual).mean(1).square()
            at_most = correction.square().mean(1) * residual.square().mean(1)
            worth = independence(feedback.gap[rows, None], leads.stop)
            sums = torch.stack([together, at_most, torch.ones_like(together)], 1) * worth
            self.coherence.add(block, feedback.slot[rows], sums, worth)

    def _typical_error(self, slot: Tensor, block: int) -> Tensor:
        """``(rows, 1)``: the base's root mean squared error; the pool's, for a series with no record."""
        own = self.record.state["sums"][slot, block, SLOW, MEAN]
        pooled = self.record.state["pooled_sums"][block, SLOW, MEAN]
        prior = (pooled[TARGET, TARGET] + 1e-3) / (pooled[COUNT, COUNT] + 1e-3)
        return ((own[:, TARGET, TARGET] + 0.1 * prior) / (own[:, COUNT, COUNT] + 0.1)).sqrt()[:, None]

    def _refit(self, slots: Tensor) -> None:
        pooled = self.record.state["pooled_sums"].double()
        prior = torch.zeros_like(self.record.state["pooled_fit"][0], dtype=torch.float64)
        prior[:WIDTH, : self.adapters], prior[WIDTH, BASE] = 0.7 / max(self.adapters, 1), 1
        blocks = []
        for sums in pooled[:, SLOW]:
            blocks.append(prior := _fit(sums, prior, POOL_PRIORS[SLOW]))
        slow = torch.stack(blocks)
        fast = _fit(pooled[:, FAST], slow, POOL_PRIORS[FAST])

        # Fitted weights show a gain even on noise, so they count only as far as the gain is significant.
        # Near leads gather evidence first and vouch, in part, for the later ones.
        together, at_most, count = self.coherence.state["pooled_sums"][:, 0, :, None].unbind(1)
        coherence = (count * together / at_most.clamp(min=1e-20) + 2) / (count + 2)
        proof = _significance(pooled[:, SLOW], slow) / coherence
        for block in range(1, len(proof)):
            proof[block] += proof[block - 1] / 2
        for part in slots.split(4096):
            own = self.record.state["sums"][part].double()
            weights = _fit(own[:, :, SLOW], slow, SERIES_PRIORS[SLOW])
            weights = _fit(own[:, :, FAST], weights + fast - slow, SERIES_PRIORS[FAST])
            own_proof = proof.maximum(_significance(own[:, :, SLOW], weights) / coherence)
            self.record.store(fast * _trust(proof), part, weights * _trust(own_proof))


def _gain(sums: Tensor, weights: Tensor) -> Tensor:
    """How much of the summed squared target these weights explain."""
    explained = 2 * sums[..., :TARGET, TARGET] - (sums[..., :TARGET, :TARGET] @ weights[..., None])[..., 0]
    return (weights * explained).sum(-1)


def _noise(sums: Tensor, weights: Tensor) -> Tensor:
    """What these weights leave unexplained, per independent window."""
    total = sums[..., TARGET, TARGET]
    return (total - _gain(sums, weights)).maximum(0.01 * total) / sums[..., COUNT, COUNT].clamp(
        min=1e-9
    ) + 1e-12


def _significance(sums: Tensor, weights: Tensor) -> Tensor:
    """The squared t-statistic of the gain."""
    return (_gain(sums, weights) / _noise(sums, weights)).clamp(min=0)


def _trust(significance: Tensor) -> Tensor:
    trust = significance**4 / (significance**4 + HALF_TRUST**4)
    trust[..., WIDTH] = 1
    return trust[..., None]


def _fit(sums: Tensor, prior: Tensor, strength: tuple[float, ...]) -> Tensor:
    """Constrained least squares, ``(..., 3, sources)``, with a prior worth ``strength`` windows."""
    ridge = (_noise(sums, prior) * sums.new_tensor(strength))[..., None]
    gram = sums[..., :TARGET, :TARGET] + ridge.expand(*ridge.shape[:-1], prior.shape[-1]).diag_embed()
    cross = sums[..., :TARGET, TARGET] + ridge * prior
    limit = sums.new_tensor([1, 1, torch.inf])[:, None]
    # Each broken constraint becomes a steep penalty, until the set of them settles.
    wall = 1e6 * gram.diagonal(0, -1, -2).sum(-1, keepdim=True)
    negative, excess = torch.zeros_like(cross, dtype=torch.bool), torch.zeros_like(wall, dtype=torch.bool)
    for _ in range(2 * prior.shape[-1]):
        walled = gram + (wall * negative).diag_embed() + (wall * excess)[..., None]
        weights, before = torch.linalg.solve(walled, cross + wall * excess), (negative, excess)
        negative, excess = weights < 0, weights.sum(-1, keepdim=True) > limit
        if torch.equal(negative, before[0]) and torch.equal(excess, before[1]):
            break
    weights = weights.clamp(min=0)
    return weights / (weights.sum(-1, keepdim=True) / limit).clamp(min=1)
