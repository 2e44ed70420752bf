"""The guard's weights: how much each proposal counts against the base, by its record.

Three regressions on revealed errors give non-negative weights that sum to at most 1, by block of leads and by
series. ``MEAN`` lowers the squared error. ``MEDIAN`` moves all quantiles and ``WIDTH`` mixes their shapes,
and both lower the pinball loss.

Each is fitted in stages, every stage shrunk towards the one before: all series' slow record (each block
from the previous block), their fast record, then the series' own slow and fast ones.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..arrays import DECILES, sum_by, triangle
from .record import Blocks, Evidence, Record

MEAN, MEDIAN, WIDTH = range(3)
WIDTH_SOURCES = ("base", "recent errors")
BASE = -2
RECENT = -1
"""After the experts come these two more sources of width."""
TARGET = -2
COUNT = -1
"""After the sources, the sums have these two columns."""

SLOW = 0
HALF_LIVES = (256.0, 16.0)
"""Of the slow record and the fast one."""
POOL_PRIORS = ((16, 24, 32), (32, 128, 128))
SERIES_PRIORS = ((48, 48, 64), (64, 128, 256))
"""In independent windows, for the slow and the fast record: mean, median, width."""
PRIOR_WEIGHT = 0.7
"""What the experts weigh together in the prior."""
HALF_BELIEF = 8.0
"""The squared t-statistic of a gain at which its weights count half."""
WILD_WINDOW = 3.0
"""A series whose latest errors or proposals are larger on the whole, as at a break, fades from the pool."""
LARGEST_ERROR = 10.0
"""A wild actual or proposal counts as if it were only this many typical errors."""
ERRORS_PER_BATCH = 8192
SERIES_PER_BATCH = 1024


class Guard:
    def __init__(self, blocks: Blocks, head_starts: Mapping[str, float], bases: Sequence[str]) -> None:
        """``head_starts`` are the adapters'. Each of several ``bases`` has one too, as far as it earns it."""
        self.adapters = len(head_starts)
        head_starts = {**head_starts, **dict.fromkeys(bases, 1.0)}
        self.blocks = blocks
        self.sources = (*head_starts, *WIDTH_SOURCES)
        sources = len(self.sources)
        device = blocks.ends.device
        self.halves = triangle(sources + 2, device)
        self.record = Record(blocks, (3, len(self.halves.row)), HALF_LIVES, (3, sources))
        self.record["pooled_fit"][:, WIDTH, BASE] = 1
        self.coherence = Record(blocks, (3,), HALF_LIVES[:1], (), by_series=False)
        self.head_starts = torch.tensor([*head_starts.values(), 0, 0], dtype=torch.float64, device=device)
        self.levels = torch.tensor(DECILES, device=device)
        self.normal = torch.special.ndtri(self.levels)
        density = torch.distributions.Normal(0, 1).log_prob(self.normal).exp()
        moves = torch.stack([torch.ones_like(density), self.normal], 1)  # of the deciles: a shift, a widening
        self.newton_steps = moves / (density @ moves.square())
        self.strengths = self.head_starts.new_tensor([POOL_PRIORS, SERIES_PRIORS])

    def note(self, evidence: Evidence, offers: Tensor, deciles: Tensor) -> None:
        """Score ``offers``, ``(errors, 3, sources)``, given the ``(errors, 9)`` deciles of their mix."""
        residual = evidence.residual
        width = (deciles[:, -1] - deciles[:, 0]) / (2 * self.normal[-1])
        typical = self.typical_error(evidence.slots).take(evidence.cell)
        expected = width.where(width > 0, typical) + 0.1 * typical

        # Least squares on these targets is a Newton step on the pinball loss. Its slope at a quantile is
        # 1{actual > quantile} - (1 - level), smoothed so that rounding flips nothing. Its curvature is the
        # density there, taken as that of a normal with the expected error.
        slopes = ((residual[:, None] - deciles) / (0.05 * expected[:, None])).sigmoid_() - (1 - self.levels)
        steps = slopes @ self.newton_steps * expected[:, None]
        target = torch.stack([residual, deciles[:, 4] + steps[:, 0], width + steps[:, 1]])[:, None]
        columns = torch.cat([offers.permute(1, 2, 0), target, target], 1)  # (3, sources + 2, errors)
        extent = columns[MEAN].abs().amax(0) / typical
        damping = (LARGEST_ERROR / extent).clamp_(max=1)
        mean_square = evidence.total(evidence.weight * extent.square()).sum(1) / evidence.worth.sum(1)
        evidence.voice *= (WILD_WINDOW**2 / mean_square).nan_to_num_(1.0).clamp_(max=1).square()
        emphasis = [damping.square(), damping / expected, (width > 0) * damping / expected]
        columns *= torch.stack(emphasis).mul_(evidence.weight).sqrt_()[:, None]
        columns[:, COUNT] = evidence.weight.sqrt()
        sums = columns.new_zeros(evidence.worth.numel(), 3 * len(self.halves.row))
        for part, cell in zip(
            columns.split(ERRORS_PER_BATCH, 2), evidence.cell.split(ERRORS_PER_BATCH), strict=True
        ):
            products = part.index_select(1, self.halves.row).mul_(part.index_select(1, self.halves.column))
            sums.index_add_(0, cell, products.flatten(0, 1).T.contiguous())
        self.record.add(evidence, sums.view(*evidence.worth.shape, 3, -1), evidence.worth)

    def note_coherence(self, evidence: Evidence, correction: Tensor) -> None:
        """Measure how far the leads of a block gain or lose together, on the windows that complete it."""
        feedback = evidence.feedback
        blocks = self.blocks
        correction = correction * feedback.revealed
        residual = feedback.residual
        products = torch.stack([correction * residual, correction.square(), residual.square()])
        together, corrected, missed = products @ blocks.averages
        worth = evidence.independence * feedback.fresh.index_select(1, blocks.ends - 1)
        sums = torch.stack([together.square() * worth, corrected * missed * worth, worth], 2)
        sums = sum_by(evidence.series, sums, len(evidence.slots))
        self.coherence.add(evidence, sums, sums[..., 2])

    def refit(self, slots: Tensor, earned: Sequence[Tensor | float]) -> None:
        (pool_slow, pool_fast), (own_slow, own_fast) = self.strengths
        slow_sums, fast_sums = self._unpacked(self.record["pooled_sums"]).unbind(1)
        # What an expert has earned counts once it has made a proposal that is on record.
        shares = torch.stack([torch.as_tensor(each).to(slow_sums) for each in (*earned, 0, 0)])
        on_record = (slow_sums.diagonal(0, 2, 3)[..., :TARGET] > 0).any(0)  # (3, sources)
        shares *= on_record[MEAN]
        adapters = slice(self.adapters)
        prior = _prior(self.head_starts[adapters], shares[adapters], on_record[WIDTH, adapters])
        blocks = [_with_bases(prior, shares[self.adapters : BASE])]
        for sums in slow_sums:
            blocks.append(fit_weights(sums, blocks[-1], pool_slow))
        slow = torch.stack(blocks[1:])
        fast = fit_weights(fast_sums, slow, pool_fast)

        # Fitted weights show a gain even on noise, so they count only as far as the gain is significant.
        # An expert is spared this as far as its own evidence has earned it.
        # Near leads gather evidence first and vouch, in part, for the later ones.
        together, at_most, count = self.coherence["pooled_sums"][:, 0, :, None].unbind(1)
        coherence = (count * together / at_most.clamp(min=1e-20) + 2) / (count + 2)
        proof = _significance(slow_sums, slow) / coherence
        for earlier, later in pairwise(proof):
            later.add_(earlier, alpha=0.5)
        pooled = _believed(fast, proof, shares)
        lately = fast - slow
        for part in slots.split(SERIES_PER_BATCH):
            slow_sums, fast_sums = self._unpacked(self.record["sums"].index_select(0, part)).unbind(2)
            weights = fit_weights(fast_sums, fit_weights(slow_sums, slow, own_slow) + lately, own_fast)
            own_proof = proof.maximum(_significance(slow_sums, weights) / coherence)
            self.record.store(pooled, part, _believed(weights, own_proof, shares))

    def _unpacked(self, sums: Tensor) -> Tensor:
        return self.halves.unpack(sums.double())

    def typical_error(self, slots: Tensor) -> Tensor:
        """``(series, blocks)``: the base's root mean squared error; the pool's, for a new series."""
        own = self.record.peek("sums")[slots, :, SLOW, MEAN, -3:]
        square, _, count = self.record.peek("pooled_sums")[:, SLOW, MEAN, -3:].unbind(1)
        return ((own[..., 0] + 0.1 * (square + 1e-3) / (count + 1e-3)) / (own[..., 2] + 0.1)).sqrt_()


def _prior(head_starts: Tensor, earned: Tensor, has_shape: Tensor) -> Tensor:
    """``(3, sources)``: the head starts as ``earned``, and equal parts of the rest for other experts."""
    others = head_starts == 0
    ahead = head_starts * earned
    ahead = ahead / (ahead.sum() / PRIOR_WEIGHT).clamp(min=1)
    prior = ahead.new_zeros(3, len(ahead) + len(WIDTH_SOURCES))
    prior[:WIDTH, :BASE] = ahead.where(~others, (PRIOR_WEIGHT - ahead.sum()) / others.sum())
    prior[WIDTH, :BASE] = ahead.where(~others, prior[MEAN, :BASE] * earned * has_shape)
    prior[WIDTH, BASE] = 1 - prior[WIDTH, :BASE].sum()
    return prior


def _with_bases(prior: Tensor, earned: Tensor) -> Tensor:
    """The adapters' prior with a column for each base. These and the leader share what is left."""
    left = 1 - prior[:, :BASE].sum(1, keepdim=True)
    bases = left * earned / (1 + earned.sum())
    prior = torch.cat([prior[:, :BASE], bases, prior[:, BASE:]], 1)
    prior[WIDTH, BASE] -= bases[WIDTH].sum()
    return prior


def _gain_and_noise(sums: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """How much of the summed squared target the weights explain, and what is left per independent window."""
    total = sums[..., TARGET, TARGET]
    # total - |target - offers @ weights|^2 = weights . (2 * cross - gram @ weights)
    fitted = (sums[..., :TARGET, :TARGET] * weights.unsqueeze(-2)).sum(-1)
    gain = (weights * fitted.neg_().add_(sums[..., TARGET, :TARGET], alpha=2)).sum(-1)
    return gain, (total - gain).maximum(0.01 * total).div_(sums[..., COUNT, COUNT].clamp(min=1e-9)).add_(
        1e-12
    )


def _significance(sums: Tensor, weights: Tensor) -> Tensor:
    """The squared t-statistic of the gain."""
    return torch.div(*_gain_and_noise(sums, weights)).clamp_(min=0)


def _believed(weights: Tensor, significance: Tensor, spared: Tensor) -> Tensor:
    belief = 1 / (1 + (HALF_BELIEF / significance) ** 4)
    belief[..., WIDTH] = 1
    return weights * belief.unsqueeze(-1).maximum(spared)


def fit_weights(sums: Tensor, prior: Tensor, strength: Tensor) -> Tensor:
    """Constrained least squares, ``(..., 3, sources)``, with a prior worth ``strength`` windows."""
    ridge = (_gain_and_noise(sums, prior)[1] * strength).unsqueeze(-1)
    gram = sums[..., :TARGET, :TARGET]
    cross = sums[..., TARGET, :TARGET].addcmul(ridge, prior)
    # Each broken constraint becomes a steep penalty, until the set of them settles.
    # The prior's set is tried first.
    wall = gram.diagonal(0, -1, -2).sum(-1, keepdim=True).add_(ridge, alpha=prior.shape[-1]).mul_(1e6)
    negative = (prior <= 0).expand_as(cross)
    excess = (prior.sum(-1, keepdim=True) > 1 - 1e-9).expand_as(wall)
    for _ in range(2 * prior.shape[-1]):
        ceiling = wall * excess
        walled = gram + ceiling.unsqueeze(-1)
        walled.diagonal(0, -1, -2).add_(ridge).addcmul_(wall, negative)
        weights = torch.linalg.solve_ex(walled, cross + ceiling)[0]
        before = (negative, excess)
        negative = weights <= 0
        excess = weights.sum(-1, keepdim=True) > 1
        if torch.equal(negative, before[0]) and torch.equal(excess, before[1]):
            break
    weights.clamp_(min=0)
    return weights / weights.sum(-1, keepdim=True).clamp_(min=1)
