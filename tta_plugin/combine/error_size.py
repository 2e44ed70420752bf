"""How large a series' errors have lately been: a width for any base, which follows a change quickly."""

import torch
from torch import Tensor

from .record import Blocks, Evidence, Record

HALF_LIFE = 2.0
PRIOR = 0.25
"""In independent windows: how much a block of leads takes after those before it."""
LARGEST_MISS = 6.0
"""In multiples of the width so far."""


class ErrorSize:
    def __init__(self, blocks: Blocks) -> None:
        self.record = Record(blocks, (2,), (HALF_LIFE,), ())

    def note(self, evidence: Evidence, miss: Tensor) -> None:
        usual = self.record.fit(evidence.slots).take(evidence.cell)
        size = ((torch.pi / 2) ** 0.5 * miss).minimum(
            (LARGEST_MISS * usual).where(usual > 0, torch.inf) + 0.01
        )
        sums = torch.stack([evidence.total(size * evidence.weight), evidence.worth], -1)
        self.record.add(evidence, sums, evidence.worth)

    def refit(self, slots: Tensor) -> None:
        """Fit the deviation of a normal with the recent mean miss; 0 with no record."""
        record = self.record
        sums = torch.cat([record["pooled_sums"][None], record["sums"][slots]])[:, :, 0]
        total, count = sums.permute(2, 1, 0)
        sizes = [total[0] / count[0].clamp(min=1e-9)]
        for block in range(1, len(total)):
            growth = (sizes[-1] / sizes[-2]).nan_to_num_(1.0).clamp_(1, 1.7) if block > 1 else 1.5
            sizes.append(total[block].add(growth * sizes[-1], alpha=PRIOR) / (count[block] + PRIOR))
        table = torch.stack(sizes, 1)
        record.store(table[0], slots, table[1:].where(count[0, 1:, None] > 0, table[0]))
