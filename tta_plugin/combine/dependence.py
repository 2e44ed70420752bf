"""How errors go together across leads and series, and normal draws that go together likewise.

An actual's score is its position among the forecast's quantiles, on the normal scale. Across leads, the
record is the scores' covariance by lag. Across series, it is a count sketch: each score is added, with a
sign, to one of a few columns. Its step chooses both, so the cosine between two series' sketches estimates
their correlation, and no matrix of all pairs is needed.
"""

import torch
from torch import Tensor

from ..arrays import interpolate, sum_by
from .record import Blocks, Evidence, Record

HALF_LIFE = 64.0
POOL_PRIOR = 1.0
SERIES_PRIOR = 12.0
"""In independent windows: what draws the pool to the first guess, and a series to the pool."""
LARGEST_SCORE = 3.0
SKETCH = 128
SKETCH_PRIOR = 8.0
"""With so many scores on record, half of a series' correlation with the others is believed."""
PRODUCTS, PAIRS = range(2)


class Dependence:
    def __init__(self, blocks: Blocks, levels: tuple[float, ...]) -> None:
        self.lead_time = blocks.lead_time
        self.leads = blocks.prediction_length
        self.record = Record(blocks.whole(), (2, self.leads), (HALF_LIFE,), (), sketch=torch.zeros(SKETCH))
        self.knots = torch.special.ndtri(torch.tensor(levels, device=blocks.ends.device))
        lag = torch.arange(self.leads, device=blocks.ends.device)
        self.first_guess = torch.where(lag == 0, 1.0, 0.2 + 0.3 * 0.8**lag)

    def note(self, evidence: Evidence, quantiles: Tensor) -> None:
        """``quantiles`` is ``(rows, horizon, levels)``, measured like the residuals."""
        feedback = evidence.feedback
        asked = slice(self.lead_time, None)
        quantiles = quantiles[:, asked]
        known = feedback.revealed[:, asked] & (quantiles[..., -1] > quantiles[..., 0])
        fresh = known & feedback.fresh[:, asked]
        scores = interpolate(feedback.residual[:, asked, None], quantiles, self.knots)[..., 0]
        scores = scores.nan_to_num_().clamp_(-LARGEST_SCORE, LARGEST_SCORE)
        weight = evidence.independence[:, -1:] / self.leads

        # by_lag[d] = sum over the fresh leads h of later[h] * earlier[h - d]
        earlier = torch.stack([scores * known, known], 1)
        later = earlier * (fresh * weight)[:, None]
        size = 2 * self.leads
        by_lag = torch.fft.irfft(torch.fft.rfft(later, size) * torch.fft.rfft(earlier, size).conj(), size)
        sums = sum_by(evidence.series, by_lag[..., : self.leads], len(evidence.slots))
        worth = sum_by(evidence.series, later[:, PAIRS].sum(1, keepdim=True), len(evidence.slots))
        self.record.add(evidence, sums[:, None], worth)

        step = feedback.cutoff[:, None] + torch.arange(self.leads, device=scores.device)
        sign = 1 - 2 * (step % 2**31 * 2_654_435_761 // 2**31 % 2)
        sketch = self.record["sketch"][evidence.slots] * 0.5 ** (worth / HALF_LIFE / 2)
        cell = evidence.series[:, None] * SKETCH + step % SKETCH
        sketch.view(-1).index_add_(0, cell.flatten(), (sign * later[:, PRODUCTS]).flatten())
        self.record["sketch"][evidence.slots] = sketch

    def across_series(self, slot: Tensor, own: Tensor, shared: Tensor) -> Tensor:
        """Mix white noise, ``(rows, ...)`` of their own and ``(SKETCH, ...)`` that the series share."""
        scores = self.record.peek("sums")[slot, 0, 0, PAIRS, :1].clamp(min=0) * self.leads
        direction = torch.nn.functional.normalize(self.record.peek("sketch")[slot], dim=1)
        loadings = direction * (scores / (scores + SKETCH_PRIOR)).sqrt()
        rest = (1 - loadings.square().sum(1, keepdim=True)).sqrt()
        return (loadings @ shared.flatten(1) + rest * own.flatten(1)).view_as(own)

    def across_leads(self, slot: Tensor, noise: Tensor) -> Tensor:
        """``(rows, samples, leads)`` standard normals, from white noise with twice the leads."""
        # Mirrored, the covariance by lag is that of a circular series, whose spectrum is its transform.
        covariance = self._covariance(slot)
        spectrum = torch.fft.hfft(torch.cat([covariance, covariance[:, -1:]], 1)).clamp_(min=0) + 1e-3
        gain = (spectrum / spectrum.mean(1, keepdim=True)).sqrt_()[:, None, : self.leads + 1]
        return torch.fft.irfft(torch.fft.rfft(noise) * gain)[..., : self.leads]

    def _covariance(self, slot: Tensor) -> Tensor:
        """``(rows, lags)``"""
        pooled = _shrunk(self.record.peek("pooled_sums")[0, 0], self.first_guess, POOL_PRIOR)
        return _shrunk(self.record.peek("sums")[slot, 0, 0], pooled, SERIES_PRIOR)


def _shrunk(sums: Tensor, prior: Tensor, strength: float) -> Tensor:
    return (sums[..., PRODUCTS, :] + strength * prior) / (sums[..., PAIRS, :] + strength)
