"""Ridge regression by block of leads and by series, each series shrunk towards the fit of all."""

from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from ..arrays import places
from ..state import State

LEADS_PER_BLOCK = 3
"""A block is fitted on this many of its leads."""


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
    sums, weights = torch.zeros(blocks, features + 2, features + 2), torch.zeros(blocks, features)
    shared = {"pooled_sums": sums.double(), "pooled_weights": weights}
    return shared, {"sums": sums, "offsets": weights} if by_series else {}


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


def absorb(state: State, slots: Tensor, sums: Tensor, steps: Tensor, peers: int, half_life: float) -> None:
    """Add the sums of these series, which cover ``steps`` steps each, among ``peers`` that learn now."""
    if "sums" in state.arrays:
        state["sums"][slots] = state["sums"][slots] * 0.5 ** (steps / half_life).view(-1, 1, 1, 1) + sums
    state["pooled_sums"] += sums.sum(0) / peers**0.5


def refit(state: State, slots: Tensor, horizon: int, penalty: float, pooling: float | None) -> None:
    """Solve for the pooled weights and for these series' offsets from them."""
    pooled = state["pooled_sums"]
    size = pooled.shape[-1] - 2
    identity = torch.eye(size, dtype=pooled.dtype, device=pooled.device)
    # Sums count steps, and about as many steps as the lead make one independent observation.
    overlap = lead_blocks(horizon, pooled.device)[0].clamp(min=8)[:, None, None]
    mean = pooled / pooled[:, -1:, -1:].clamp(min=1e-9)
    variance = mean[:, size, size, None, None] + 1e-4
    ridge = (penalty * overlap + 1e-4 * pooled[:, -1:, -1:]) * variance * identity
    weights = torch.linalg.solve(pooled[:, :size, :size] + ridge, pooled[:, :size, size, None])
    state["pooled_weights"] = weights[..., 0].float()
    if pooling is None:
        return
    prior = pooling * overlap * (mean[:, :size, :size] + 0.05 * variance * identity)
    for part in slots.split(1024):
        own = state["sums"][part].double()
        gram = own[..., :size, :size]
        offsets = torch.linalg.solve(gram + prior, own[..., :size, size, None] - gram @ weights)
        state["offsets"][part] = offsets[..., 0].float()


def predict(state: State, slot: Tensor, by_lead: Tensor, common: Tensor) -> Tensor:
    """``(rows, horizon)``"""
    ends, block, _ = lead_blocks(by_lead.shape[1], slot.device)
    weights = state["pooled_weights"].expand(len(slot), -1, -1)
    if "offsets" in state.arrays:
        weights = weights + state["offsets"][slot]
    split, edges = by_lead.shape[2], [0, *ends.tolist()]
    parts = [
        by_lead[:, start:end] @ weights[:, index, :split, None]
        for index, (start, end) in enumerate(pairwise(edges))
    ]
    return (torch.cat(parts, 1) + (weights[..., split:] @ common[..., None])[:, block])[..., 0]
