"""What RACE makes of a query's neighbours: the screening, the consensus, and the gate's 30 features."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...arrays import DECILES

FEATURES = 30
FEWEST_FOR_DECILES = 16


@dataclass(frozen=True)
class Neighbours:
    """Residuals and shapes are in units of the query's ``size``, with NaN where there is none."""

    records: Tensor
    """``(rows, neighbours)``: places in the library."""
    distance: Tensor
    """``(rows, neighbours)``, infinite where too few records were legal."""
    aligned: Tensor
    """``(rows, neighbours, horizon)``"""
    kept: Tensor
    """``(rows, neighbours)``"""
    consensus: Tensor
    """``(rows, horizon)``"""
    size: Tensor
    """``(rows, 1)``, in scaled units."""
    forecast: Tensor
    context: Tensor

    @property
    def correction(self) -> Tensor:
        return self.size * self.consensus

    @property
    def valid(self) -> Tensor:
        """``aligned``, with NaN for the neighbours that were screened out."""
        return self.aligned.where(self.kept[..., None], torch.nan)

    def deciles(self) -> Tensor:
        """``(rows, horizon, 9)``: those of the kept residuals in scaled units; NaN if there are too few."""
        valid = self.valid
        deciles = valid.nanquantile(valid.new_tensor(DECILES), 1).movedim(0, 2) * self.size[..., None]
        return deciles.where(((~valid.isnan()).sum(1) >= FEWEST_FOR_DECILES)[..., None], torch.nan)

    def features(self) -> Tensor:
        """``(rows, FEATURES)``. The first 26 are the paper's; the four of agreement are ours."""
        valid = self.valid
        delta = self.consensus
        entries = valid.flatten(1)
        spread = _deviation(valid, 2)
        count = self.kept.sum(1)
        across = _deviation(valid, 1).nanmean(1)
        likeness = (1 / (1 + self.distance)).where(self.kept, torch.nan)
        ranked = likeness.sort().values
        rank = torch.arange(1, ranked.shape[1] + 1, device=count.device)
        gini = ((2 * rank - count[:, None] - 1) * ranked).nansum(1) / (count * ranked.nansum(1))
        cosine = torch.cosine_similarity(valid.nan_to_num(), delta[:, None], dim=2, eps=1e-6)
        columns = [
            *(count, count / self.kept.shape[1]),
            *_moments(entries),
            *_moments(entries.abs()),
            *(entries.nanmedian(1).values, entries.square().nanmean(1).sqrt()),
            *(*_moments(spread), 1 / (1 + spread.nanmean(1))),
            *(
                *_moments(likeness),
                *likeness.nanquantile(likeness.new_tensor([0, 1, 0.1, 0.5, 0.9]), 1),
                gini,
            ),
            *_shape(self.forecast.clamp(-50, 50)),
            *_shape(self.context.clamp(-50, 50)),
            *(delta.abs().mean(1), _deviation(delta, 1), delta.abs().amax(1)),
            (valid * delta[:, None] > 0).sum((1, 2)) / (~entries.isnan()).sum(1),
            cosine.where(self.kept, torch.nan).nanmean(1),
            *(across, delta.abs().mean(1) / (across + 1e-6)),
        ]
        return torch.stack(columns, 1).nan_to_num(0.0, 0.0, 0.0)


def screen(aligned: Tensor, limit: float) -> Tensor:
    """The neighbours whose departure from the mean is usual in its level, and not unusually rough."""
    level, roughness = _moments((aligned - aligned.nanmean(1, keepdim=True)).mT)
    return (_robust_score(level).abs() <= limit) & (_robust_score(roughness) <= limit)


def consensus(aligned: Tensor, kept: Tensor) -> Tensor:
    """The mean of the kept neighbours at each lead; failing that of all; failing that 0."""
    mean = aligned.where(kept[..., None], torch.nan).nanmean(1)
    return mean.where(~mean.isnan(), aligned.nanmean(1)).nan_to_num()


def _robust_score(values: Tensor) -> Tensor:
    centred = values - values.nanquantile(0.5, 1, keepdim=True)
    return centred / (1.4826 * centred.abs().nanquantile(0.5, 1, keepdim=True)).clamp(min=1e-6)


def _deviation(values: Tensor, dim: int) -> Tensor:
    return (values - values.nanmean(dim, keepdim=True)).square().nanmean(dim).sqrt()


def _moments(values: Tensor) -> tuple[Tensor, Tensor]:
    return values.nanmean(1), _deviation(values, 1)


def _shape(values: Tensor) -> tuple[Tensor, Tensor]:
    return _deviation(values, 1), values.diff().abs().nanmean(1)
