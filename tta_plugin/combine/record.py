"""Running sums over revealed errors, by block of leads: each series' own, and pooled."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..adapters import Feedback
from ..arrays import sum_by
from ..state import State

BLOCK_ENDS = (0.04, 0.15, 0.4, 1.0)
"""Where the blocks of leads end, as shares of the horizon."""


def independence(gap: Tensor, leads: int) -> Tensor:
    """What a window counts for over these leads, if its series' previous one was ``gap`` steps earlier."""
    return (gap / leads).clamp(max=1)


class Record:
    """Sums of one shape, kept with several memories. Old sums fade as evidence arrives, not as time passes.

    Evidence is counted in independent windows. The errors of one block of one window count 1 together,
    and less if the series' previous window is so near that their targets overlap. Series move together,
    so ``n`` of them count ``sqrt(n)`` times as much as one.
    """

    def __init__(
        self,
        horizon: int,
        shape: tuple[int, ...],
        half_lives: tuple[float, ...],
        fitted: tuple[int, ...],
        device: torch.device,
        by_series: bool = True,
    ) -> None:
        self.ends = sorted({math.ceil(share * horizon) for share in BLOCK_ENDS})
        self.block = torch.bucketize(torch.arange(horizon), torch.tensor(self.ends), right=True).to(device)
        self.half_lives = torch.tensor(half_lives, device=device).view(-1, *[1] * len(shape))
        sums, fit = (
            torch.zeros(len(self.ends), len(half_lives), *shape),
            torch.zeros((len(self.ends), *fitted)),
        )
        own = {"sums": sums, "fit": fit, "is_fitted": torch.tensor(False)} if by_series else {}
        self.state = State({"pooled_sums": sums.clone(), "pooled_fit": fit.clone()}, own).to(device)

    def evidence(self, feedback: Feedback) -> Iterator[tuple[int, Tensor, slice, Tensor]]:
        """Each block with fresh errors: its number, those rows, its leads, and each error's weight."""
        for block, (start, end) in enumerate(zip([0, *self.ends], self.ends, strict=False)):
            rows = feedback.fresh[:, start:end].any(1).nonzero()[:, 0]
            if len(rows):
                worth = independence(feedback.gap[rows], end) / (end - start)
                yield block, rows, slice(start, end), feedback.fresh[rows, start:end] * worth[:, None]

    def add(self, block: int, slot: Tensor, sums: Tensor, weight: Tensor) -> None:
        """Add each row's ``sums``, given the weights from ``evidence``."""
        slots, index = slot.unique(return_inverse=True)
        sums, evidence = sum_by(index, sums, len(slots)), sum_by(index, weight.sum(1), len(slots))
        own, pooled = self.state.arrays.get("sums"), self.state["pooled_sums"]
        keep = 0.5 ** (evidence.view(-1, *[1] * self.half_lives.ndim) / self.half_lives)
        if own is not None:
            own[slots, block] = own[slots, block] * keep + sums[:, None]
        pooled[block] = pooled[block] * keep.mean(0) + sums.sum(0) / len(slots) ** 0.5

    def store(self, pooled: Tensor, slots: Tensor, own: Tensor) -> None:
        self.state["pooled_fit"] = pooled.float()
        self.state["fit"][slots], self.state["is_fitted"][slots] = own.float(), True

    def fit(self, slot: Tensor) -> Tensor:
        """``(rows, blocks, ...)``: what was last stored for these series, or else the pooled fit."""
        own = self.state["fit"][slot]
        return own.where(
            self.state["is_fitted"][slot].view(-1, *[1] * (own.ndim - 1)), self.state["pooled_fit"]
        )
