"""Ridge regression by block of leads and by series, each series shrunk towards the fit of all.

Only the pool keeps sums of products for each block. A series keeps their mean over the blocks, a tenth of
the memory, and updates its weights recursively. Its first fit is exact; later ones are exact for the new
rows, and approximate only in how firmly the old ones hold the weights.
"""

from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ...arrays import places, triangle
from ...state import State

LEADS_PER_BLOCK = 3
"""A block is fitted on this many of its leads."""
SERIES_PER_SOLVE = 64


class News(NamedTuple):
    """What some series have to learn from."""

    slots: Tensor
    sums: Tensor
    """``(series, blocks, columns, columns)``, of their new rows."""
    keep: Tensor
    """``(series,)``: how much their earlier rows still count."""


@lru_cache(maxsize=16)
def lead_blocks(horizon: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Blocks that double in length: their ends, each lead's block, and the leads they are fitted on."""
    ends = sorted({max(1, round(horizon / 2**halving)) for halving in range(7)})
    block = torch.bucketize(torch.arange(horizon), torch.tensor(ends), right=True)
    fitted = [torch.linspace(start, end - 1, LEADS_PER_BLOCK) for start, end in pairwise([0, *ends])]
    return torch.tensor(ends, device=device), block.to(device), torch.cat(fitted).round().long().to(device)


def start_regression(
    horizon: int, features: int, by_series: bool
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The shared and the per-series arrays. Sums are over the columns ``[features, target, 1]``."""
    blocks = len(lead_blocks(horizon, torch.device("cpu"))[0])
    sums = torch.zeros(blocks, features + 2, features + 2)
    weights = torch.zeros(blocks, features)
    shared = {"pooled_sums": sums.double(), "pooled_weights": weights}
    return shared, {
        "gram": torch.zeros(features * (features + 1) // 2),
        "offsets": weights,
    } if by_series else {}


def moments(
    by_lead: Tensor, common: Tensor, target: Tensor, weight: Tensor, index: Tensor, size: int
) -> Tensor:
    """The sums of products of each of ``size`` series, from its rows at the fitted leads.

    ``index`` gives each row's series and is ascending. A NaN target is left out.
    """
    leads = target.shape[1]
    ones = torch.ones_like(target)[..., None]
    columns = torch.cat(
        [by_lead, common[:, None].expand(-1, leads, -1), target.nan_to_num()[..., None], ones], 2
    )
    columns *= (weight[:, None] * ~target.isnan() / LEADS_PER_BLOCK).sqrt()[..., None]
    place = places(index)
    padded = columns.new_zeros(
        size, leads // LEADS_PER_BLOCK, int(place.max()) + 1, LEADS_PER_BLOCK, columns.shape[2]
    )
    padded[index, :, place] = columns.unflatten(1, (-1, LEADS_PER_BLOCK))
    padded = padded.flatten(2, 3)
    return padded.mT @ padded


def fit_pool(state: State, horizon: int, penalty: float) -> None:
    pooled = state["pooled_sums"]
    ridge = (penalty * _overlap(horizon, pooled.device) + 1e-4 * pooled[:, -1:, -1:]) * _unit_prior(pooled)
    weights = torch.linalg.solve(pooled[:, :-2, :-2] + ridge, pooled[:, :-2, -2])
    state["pooled_weights"] = weights.float().contiguous()


def fit_series(state: State, news: News, moved: Tensor, horizon: int, pooling: float) -> None:
    """Update some series' offsets from the pooled weights, which have just ``moved``."""
    pooled = state["pooled_sums"]
    weights = state["pooled_weights"].double()
    prior = pooled[:, :-2, :-2] / pooled[:, -1:, -1:].clamp(min=1e-9) + 0.05 * _unit_prior(pooled)
    prior *= pooling * _overlap(horizon, pooled.device)
    halves = triangle(weights.shape[1], weights.device)
    for slots, sums, keep in zip(*(column.split(SERIES_PER_SOLVE) for column in news), strict=True):
        offsets = state["offsets"][slots].double()
        held = state["gram"][slots] * keep[:, None]
        old = halves.unpack(held.double())
        new = sums[..., :-2, :-2].double()
        pull = (offsets - moved) @ old + (offsets.transpose(0, 1) @ prior).transpose(0, 1) * keep[
            :, None, None
        ]
        pull += sums[..., -2, :-2] - (new * weights[:, None]).sum(3)
        state["gram"][slots] = held + halves.pack(sums.mean(1))
        firmness = new.add_(prior).add_(old[:, None])
        state["offsets"][slots] = torch.linalg.solve(firmness.mT, pull[..., None])[..., 0].float()


def predict(state: State, slot: Tensor, by_lead: Tensor, common: Tensor, further: Tensor | None) -> Tensor:
    """``(rows, horizon)``, with the weights of leads that lie ``further`` ahead, as far as there are any."""
    block = lead_blocks(by_lead.shape[1], slot.device)[1]
    split = by_lead.shape[2]
    weights = state["pooled_weights"][None]
    if "offsets" in state:
        weights = weights + state["offsets"].index_select(0, slot)
    if further is not None:
        leads = (torch.arange(len(block), device=slot.device) + further[:, None]).clamp_(max=len(block) - 1)
        weights = weights.expand(len(slot), -1, -1).take_along_dim(block[leads, None], 1)
        block = torch.arange(len(block), device=slot.device)
    level = (weights[..., split:] * common[:, None]).sum(2).index_select(1, block)
    return (by_lead * weights[..., :split].index_select(1, block)).sum(2).add_(level)


def _overlap(horizon: int, device: torch.device) -> Tensor:
    """Sums count steps, and about as many steps as the lead make one independent observation."""
    return lead_blocks(horizon, device)[0].clamp(min=8)[:, None, None]


def _unit_prior(pooled: Tensor) -> Tensor:
    """``(blocks, features, features)``: the target's variance on the diagonal."""
    variance = pooled[:, -2:-1, -2:-1] / pooled[:, -1:, -1:].clamp(min=1e-9) + 1e-4
    return variance * torch.eye(pooled.shape[-1] - 2, dtype=pooled.dtype, device=pooled.device)
