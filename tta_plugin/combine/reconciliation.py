"""Makes forecasts add up, by the least change in units of each series' own error.

This is MinT with a diagonal covariance ``W``. If ``C @ values`` is each total minus its members, then
``values - W @ C.T @ inverse(C @ W @ C.T) @ C @ values`` adds up.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from scipy import sparse
from scipy.sparse.linalg import splu
from torch import Tensor

from ..adapters import Windows
from ..arrays import NEVER, runs
from ..config import Settings
from ..data.hierarchy import Hierarchy
from .chain import Correction, FrozenForecast, Limits, Status
from .combiner import Combiner

UNKNOWN = 1e8
"""A series with no forecast has so many times the largest variance, so the others say what it is."""
UNTRUSTED = 1e4
"""Likewise for one whose latest values are all false or missing. It takes what the others leave over."""
SHARED_ERRORS = 1.5
"""A total's variance is divided by its members to this power. Their errors go together, so without that
their sum would be trusted far more than it deserves."""
LARGEST_ERROR = 4.0
"""A record from before a change of unit is believed only up to this, times the forecast's distance."""


class Reconciler:
    def __init__(self, hierarchy: Hierarchy, combiner: Combiner, settings: Settings) -> None:
        self.hierarchy = hierarchy
        self.combiner = combiner
        self.settings = settings
        self.constraints = sparse.hstack([sparse.eye_array(hierarchy.totals), -hierarchy.sums], "csr")

    def __call__(self, frozen: FrozenForecast, forecast: Correction) -> Correction:
        """The last step of the chain. Quantiles move with their mean."""
        limits = frozen.limits.under(self.settings) if self.combiner.experts else None
        fractional = limits and limits._replace(whole=torch.zeros_like(limits.whole))
        variance = self.variance(frozen.windows, forecast.mean, forecast.status)
        mean = self.reconciled(frozen.windows, forecast.mean[..., None], variance, fractional)[..., 0]
        quantiles = forecast.quantiles + (mean - forecast.mean)[..., None]
        if limits is not None:
            quantiles = limits.confine(quantiles)
        return replace(forecast, mean=mean, quantiles=quantiles, trail=forecast.trail | {"hierarchy": mean})

    def reconciled(self, windows: Windows, values: Tensor, variance: Tensor, limits: Limits | None) -> Tensor:
        """``(rows, horizon, n)`` that add up at each cutoff. The bottom series keep to their ``limits``."""
        places = self.hierarchy.places(windows.store.keys(windows.slot))
        linked = (places >= 0) & values.flatten(1).isfinite().all(1).cpu().numpy()
        moment = runs(windows.cutoff, windows.phase).cpu().numpy()
        values = values.clone()
        for number in np.unique(moment[linked]):
            together = linked & (moment == number)
            rows = torch.from_numpy(together.nonzero()[0])
            place = places[together]
            table = np.zeros((len(self.hierarchy.ids), values[0].numel()))
            table[place] = values[rows].flatten(1).cpu().numpy()
            table = self._projected(table, place, variance[rows].cpu().numpy())
            if limits is not None:
                own = Limits(*(column[rows] for column in limits))
                table[place] = own.confine(values.new_tensor(table[place])[..., None])[..., 0].cpu().numpy()
            table[: self.hierarchy.totals] = self.hierarchy.sums @ table[self.hierarchy.totals :]
            values[rows] = values.new_tensor(table[place]).view(-1, *values.shape[1:])
        return values

    def _projected(self, table: np.ndarray, place: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Of the ``table``'s rows, those at ``place`` hold forecasts."""
        weights = np.full(len(table), UNKNOWN)
        weights[place] = (variance / (np.nan_to_num(variance, posinf=0).max() or 1)).clip(1e-12, UNKNOWN)
        weights[np.isnan(weights)] = UNTRUSTED
        spread = sparse.diags_array(weights) @ self.constraints.T
        gram = self.constraints @ spread
        gram += sparse.diags_array(1e-14 * gram.diagonal())  # two totals may have the same members
        return np.asarray(table - spread @ splu(gram.tocsc()).solve(self.constraints @ table))

    def variance(self, windows: Windows, mean: Tensor, status: Tensor) -> Tensor:
        """``(rows,)``: of each series' errors. With no guard, it is taken to grow with the members."""
        places = self.hierarchy.places(windows.store.keys(windows.slot))
        is_total = (places >= 0) & (places < self.hierarchy.totals)
        members = mean.new_tensor(np.append(self.hierarchy.sums.sum(1), 1)[np.where(is_total, places, -1)])
        if not self.combiner.learns:
            return members
        # The mean squared distance between the forecast and the latest values stands in for a record.
        season = windows.task.season
        length = max(season, 7)
        latest = windows.store.true_values(
            windows.slot, windows.cutoff - windows.delay, length, windows.oldest
        )
        centre = latest.nanmean(1, keepdim=True)
        distance = (latest - centre).square().nanmean(1) + (mean - centre).square().mean(1)
        on_record = self.combiner.error_variance(windows).fmin(LARGEST_ERROR * distance)
        # A record that spans a break overstates the errors, so a member would take on those of the others.
        # For a total that does no harm: it then follows its members.
        total = mean.new_tensor(is_total).bool()
        outdated = (windows.regime_start > NEVER) & ~total
        on_record = on_record.fmin(_naive_error(windows).where(outdated, torch.nan))
        broken = status == Status.BREAK
        # After a break the record says nothing, but a forecast that repeats the latest season is sound.
        phase = (windows.delay[:, None] + torch.arange(mean.shape[1], device=mean.device)) % season
        unlike = (mean - latest[:, -season:].gather(1, phase)).square().mean(1)
        variance = on_record.where(~broken, distance.fmin(unlike))
        variance = variance.where(windows.scale > 0, distance) / members**SHARED_ERRORS
        return variance.masked_fill(broken & total, torch.inf)


def _naive_error(windows: Windows) -> Tensor:
    """``(rows,)``: the latest mean squared change over a horizon, in whole seasons and the present regime."""
    season = windows.task.season
    lag = season * math.ceil(windows.task.horizon / season)
    last = windows.cutoff - windows.delay
    values = windows.store.true_values(windows.slot, last, lag + max(season, 24), windows.oldest)
    return (values[:, lag:] - values[:, :-lag]).square().nanmean(1)
