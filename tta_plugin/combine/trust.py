"""How much of a finished correction to issue, by what such corrections have lately gained and lost.

A share ``s`` of a correction has the loss ``base - 2 * s * along + s**2 * size``, which is least at
``s = along / size``. Both sums count relative to the base's own recent error. So a correction that dwarfs
that error is judged within a window or two, whatever the series or the pool did before; a small one, slowly.
"""

import torch
from torch import Tensor

from ..arrays import sum_by
from .record import Blocks, Evidence, Record

MEAN, QUANTILES, CALIBRATION = range(3)
JUDGED_LEVELS = (0.1, 0.5, 0.9)
SLOW, FAST = range(2)
HALF_LIVES = (64.0, 4.0)
"""Of the slow record and the fast one, in independent windows."""
LARGEST_EVIDENCE = 2.0
LARGEST_LOSS = 50.0
"""In squared recent errors: the most that a window adds to a record, and a losing one to the fast record."""
POOL_PRIOR = 1.0
SERIES_PRIOR = 1.0
FAST_PRIOR = 8.0
"""Likewise: what draws the pool to its first guess, a series to the pool, and its fast record to its slow."""
FIRST_GUESS = (1.0, 1.0, 0.15)
NO_TRUST = 0.2
FULL_TRUST = 0.7
"""Between these best shares, the issued share rises from 0 to 1. Below a half, the whole would lose."""
NEWCOMERS_SHARE = 0.3
PROBATION = 8.0
"""A series with no record is issued so much, and all after this many windows or as many as any other has."""

ERROR_HALF_LIFE = 4.0
ERROR_FACTOR = 4.0
STEEPEST_FALL = 30.0
"""The recent error stays within that factor of the latest one, but falls by no more than this in a window."""
LEAP = 1.5
"""If it rises by this factor at once, the record so far is scaled down with it."""
ALONG, SIZE, WINDOWS = range(3)


class Trust:
    def __init__(self, blocks: Blocks) -> None:
        self.leads = blocks.prediction_length
        raw = torch.zeros(2, dtype=torch.float64)
        self.record = Record(blocks.whole(), (3, 3), HALF_LIVES, (3,), error=raw[0], shifts=raw)
        self.record["pooled_fit"][:] = torch.tensor(
            [NEWCOMERS_SHARE, NEWCOMERS_SHARE, FIRST_GUESS[CALIBRATION]]
        )
        self.levels = torch.tensor(JUDGED_LEVELS, device=blocks.ends.device)

    def shares(self, slot: Tensor) -> Tensor:
        """``(rows, 3)``: of the changes to the mean and to the quantiles, and of the calibration."""
        return self.record.fit(slot)[:, 0]

    def recent_error(self, slot: Tensor) -> Tensor:
        """``(rows,)``: the base's recent root mean squared error in raw units; 0 with no record."""
        return self.record.peek("error")[slot]

    def usual_shift(self, slot: Tensor) -> Tensor:
        """``(rows,)``: how far the medians on record were to move, in raw units; infinite with no record."""
        squares, windows = self.record.peek("shifts")[slot].unbind(1)
        return (squares / windows).sqrt().nan_to_num_(torch.inf, torch.inf)

    def note(self, evidence: Evidence, mean: Tensor, *changes: tuple[Tensor, Tensor]) -> None:
        """Score the change to the mean, and the other two as ``(errors, JUDGED_LEVELS)`` before and after."""
        series = evidence.series[evidence.row]
        scale = evidence.feedback.scale[evidence.row]
        weight = evidence.independence[evidence.row, -1] / self.leads
        residual = evidence.residual

        def by_series(values: Tensor) -> Tensor:
            return sum_by(series, values, len(evidence.slots))

        worth = by_series(weight)
        square = (residual.square() + 1e-10) * scale.square()
        now = (by_series(square * weight) / worth).sqrt()
        error = self._renew_error(evidence.slots, now, worth, by_series(torch.ones_like(weight)))
        unit = (error[series] / scale).float()

        before, after = changes[0]
        median_shift = (after - before)[:, JUDGED_LEVELS.index(0.5)] * scale
        shifts = torch.stack([by_series(weight * median_shift.square()), worth], 1)
        fading = 0.5 ** (worth[:, None] / HALF_LIVES[SLOW])
        self.record["shifts"][evidence.slots] = self.record["shifts"][evidence.slots] * fading + shifts

        # A relative change of the pinball loss, which is about 0.24 errors, is half that of the squared one.
        change = mean / unit
        terms = [change * residual / unit, change.square(), torch.ones_like(unit)]
        for before, after in changes:
            along, size = self._parabola(residual, before, after) / (0.12 * unit)
            terms += [along, size, terms[WINDOWS]]
        sums = by_series(torch.stack(terms, 1) * weight[:, None])
        self._add(evidence, sums.view(-1, 1, 1, 3, 3), worth)

    def _add(self, evidence: Evidence, sums: Tensor, worth: Tensor) -> None:
        """Add ``(series, 1 block, 1 memory, changes, terms)``, and set each series' voice in the pool."""
        # One window counts for only so much, unless it lost: the fast record must hear that at once.
        extent = (sums[..., SIZE].maximum(sums[..., ALONG].abs()) / worth.view(-1, 1, 1, 1)).nan_to_num_()
        losing = (sums[..., SIZE] / (2 * sums[..., ALONG].clamp(min=1e-9)) - 1).clamp_(0, 1)
        largest = LARGEST_EVIDENCE + losing * extent.new_tensor([[0], [LARGEST_LOSS]])
        counted = (largest / extent).clamp_(max=1)
        sums = sums * torch.stack([counted, counted, torch.ones_like(counted)], -1)
        self.record.add(evidence, sums, worth[:, None])

        # A series that is losing says little about the others.
        lately = self.record["sums"][evidence.slots, 0, FAST, MEAN]
        evidence.voice = _best_share(lately, 1.0, FAST_PRIOR).clamp(0, 1).square()

    def _renew_error(self, slots: Tensor, now: Tensor, worth: Tensor, count: Tensor) -> Tensor:
        """Move the base's recent error towards its latest, and keep it within a factor of that.

        A few errors can be small by luck, so then it may stay further above them.
        """
        was = self.record["error"][slots]
        was = was.where(was > 0, now)
        error = was.square().lerp(now.square(), 1 - 0.5 ** (worth.double() / ERROR_HALF_LIFE)).sqrt()
        highest = ERROR_FACTOR * now * (8 / count).clamp(min=1).square()
        error = error.minimum(highest.maximum(was / STEEPEST_FALL**worth)).maximum(now / ERROR_FACTOR)
        # When the errors leap, what was gained or lost among the small ones no longer matters.
        shrinking = (was / error).square().where(error > LEAP * was, 1.0).float()
        self.record["sums"][slots, ..., :WINDOWS] *= shrinking.view(-1, 1, 1, 1, 1)
        self.record["error"][slots[worth > 0]] = error[worth > 0]
        return error

    def refit(self, slots: Tensor) -> None:
        pooled = self.record["pooled_sums"][0, SLOW]
        own = self.record["sums"][slots, 0]  # (series, memories, 3, 3)
        prior = pooled.new_tensor(FIRST_GUESS)
        pool_best = _best_share(pooled, prior, POOL_PRIOR).clamp(0, 1)
        slow, fast = own.unbind(1)
        lasting = _best_share(slow, pool_best, SERIES_PRIOR).clamp(0, 1)
        best = lasting.minimum(_best_share(fast, lasting, FAST_PRIOR))
        longest = self.record["sums"][:, 0, SLOW, MEAN, WINDOWS].max().clamp(2, PROBATION)
        shares = _issued(best, slow[..., WINDOWS] / longest)
        shares[:, CALIBRATION] = best[:, CALIBRATION].clamp(min=0)
        pool_shares = _issued(pool_best, torch.zeros_like(pool_best))
        pool_shares[CALIBRATION] = pool_best[CALIBRATION]
        self.record.store(pool_shares, slots, shares[:, None])

    def _parabola(self, residual: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """``(2, errors)``: ``along`` and ``size`` through the pinball losses at the shares 0, 1/2 and 1."""
        miss = residual[:, None] - torch.stack([before, (before + after) / 2, after])
        none, half, full = (miss * self.levels - miss.clamp(max=0)).mean(2)
        size = 2 * (none - 2 * half + full)
        return torch.stack([(none - full + size) / 2, size])


def _best_share(sums: Tensor, prior: Tensor | float, strength: float) -> Tensor:
    return (sums[..., ALONG] + strength * prior) / (sums[..., SIZE] + strength)


def _issued(best: Tensor, served: Tensor) -> Tensor:
    probation = (NEWCOMERS_SHARE + (1 - NEWCOMERS_SHARE) * served).clamp(max=1)
    return ((best - NO_TRUST) / (FULL_TRUST - NO_TRUST)).clamp(0, 1) * probation
