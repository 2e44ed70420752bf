"""How large a series' errors have lately been: a width for any base, which follows a change quickly."""

import torch
from torch import Tensor

from ..adapters import Feedback
from .record import Record

HALF_LIFE = 2.0
PRIOR = 0.25
"""In independent windows: how much a block of leads takes after those before it."""
LARGEST_MISS = 6.0
"""In multiples of the width so far."""


class ErrorSize:
    def __init__(self, horizon: int, device: torch.device) -> None:
        self.record = Record(horizon, (2,), (HALF_LIFE,), (), device)

    def width(self, slot: Tensor) -> Tensor:
        """``(rows, horizon)``: the deviation of a normal with the recent mean miss; 0 with no record."""
        return self.record.fit(slot)[:, self.record.block]

    def learn(self, feedback: Feedback, miss: Tensor) -> None:
        record = self.record
        for block, rows, leads, weight in record.evidence(feedback):
            usual = record.fit(feedback.slot[rows])[:, block, None]
            size = (torch.pi / 2) ** 0.5 * miss[rows, leads]
            size = size.minimum((LARGEST_MISS * usual).where(usual > 0, torch.inf) + 0.01)
            record.add(block, feedback.slot[rows], torch.stack([size * weight, weight], -1).sum(1), weight)
        slots = feedback.slot.unique()
        sums = torch.cat([record.state["pooled_sums"][None], record.state["sums"][slots]])[:, :, 0]
        sizes = sums[..., 0] / sums[..., 1].clamp(min=1e-9)
        for block in range(1, sums.shape[1]):
            growth = (
                (sizes[:, block - 1] / sizes[:, block - 2]).nan_to_num(1.0).clamp(1, 1.7)
                if block > 1
                else 1.5
            )
            expected = growth * sizes[:, block - 1]
            sizes[:, block] = (sums[:, block, 0] + PRIOR * expected) / (sums[:, block, 1] + PRIOR)
        record.store(sizes[0], slots, sizes[1:].where(sums[1:, :1, 1] > 0, sizes[0]))
