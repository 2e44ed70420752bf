"""Running sums over revealed errors, by block of leads: each series' own, and pooled."""

import math

import torch
from torch import Tensor

from ..adapters import Feedback
from ..arrays import sum_by
from ..state import State

BLOCK_ENDS = (0.04, 0.15, 0.4, 1.0)
"""Where the blocks of leads end, as shares of the horizon."""


class Blocks:
    def __init__(
        self, horizon: int, lead_time: int, device: torch.device, ends: tuple[float, ...] = BLOCK_ENDS
    ) -> None:
        """The leads of the ``lead_time`` borrow the first block's weights, but count in no block."""
        self.lead_time = lead_time
        self.prediction_length = horizon - lead_time
        counts = sorted({math.ceil(share * self.prediction_length) for share in ends})
        self.ends = lead_time + torch.tensor(counts, device=device)
        self.lengths = self.ends.diff(prepend=self.ends.new_full((1,), lead_time))
        self.of_lead = torch.cat([self.ends.new_zeros(lead_time), torch.repeat_interleave(self.lengths)])
        self.averages = torch.nn.functional.one_hot(self.of_lead) / self.lengths
        """``(horizon, blocks)``: the weights that average each block's leads."""
        self.averages[:lead_time] = 0

    def whole(self) -> "Blocks":
        """The same leads as one block."""
        return Blocks(len(self.of_lead), self.lead_time, self.ends.device, ends=(1.0,))

    def __len__(self) -> int:
        return len(self.ends)


class Evidence:
    """The fresh errors of some series as one flat list, each in the cell of its series and block.

    Evidence is counted in independent windows. The errors of one block of one window count 1 together,
    and less if the series' previous window is so near that their targets overlap.

    Parameters
    ----------
    peers
        How many series give evidence now, these included.
    """

    def __init__(self, feedback: Feedback, blocks: Blocks, peers: int) -> None:
        self.feedback = feedback
        self.blocks = blocks
        self.slots, self.series = feedback.slot.unique(return_inverse=True)
        self.share = len(self.slots) / peers
        self.independence = (feedback.gap[:, None] / blocks.ends).clamp_(max=1)
        """``(rows, blocks)``: what each window counts for."""
        self.row, self.lead = feedback.fresh.nonzero().unbind(1)
        block = blocks.of_lead.index_select(0, self.lead)
        self.cell = block.add(self.series.index_select(0, self.row), alpha=len(blocks))
        self.weight = (self.independence / blocks.lengths).take(block.add(self.row, alpha=len(blocks)))
        self.residual = feedback.residual.take(self.lead.add(self.row, alpha=feedback.task.horizon))
        self.worth = self.total(self.weight)
        self.voice = torch.ones_like(self.worth[:, 0])
        """``(series,)``: how much each is heard in the pool."""

    def total(self, values: Tensor) -> Tensor:
        """``(errors, ...)`` summed to ``(series, blocks, ...)``."""
        return sum_by(self.cell, values, len(self.slots) * len(self.blocks)).unflatten(
            0, (len(self.slots), -1)
        )


class Record(State):
    """Sums of one shape, kept with several memories. Old sums fade as evidence arrives, not as time passes.

    Series move together, so in the pool ``n`` of them count ``sqrt(n)`` times as much as one.
    """

    def __init__(
        self,
        blocks: Blocks,
        shape: tuple[int, ...],
        half_lives: tuple[float, ...],
        fitted: tuple[int, ...],
        by_series: bool = True,
        **further_rows: Tensor,
    ) -> None:
        self.rates = -1 / torch.tensor(half_lives, device=blocks.ends.device).view(-1, *[1] * len(shape))
        sums = torch.zeros(len(blocks), len(half_lives), *shape)
        fit = torch.zeros((len(blocks), *fitted))
        own = {"sums": sums, "fit": fit, "is_fitted": torch.tensor(False)} if by_series else {}
        super().__init__({"pooled_sums": sums.clone(), "pooled_fit": fit.clone()}, own | further_rows)
        self.to(self.rates.device)

    def add(self, evidence: Evidence, sums: Tensor, worth: Tensor, present: Tensor | None = None) -> None:
        """Add ``(series, blocks, ...)``. The cells ``present`` are by default those with any ``worth``."""
        shape = (*worth.shape, *[1] * self.rates.ndim)
        if sums.ndim < len(shape):  # the same for each memory
            sums = sums[:, :, None]
        keep = (worth.view(shape) * self.rates).exp2_()
        if "sums" in self:
            own = self["sums"]
            own.index_copy_(0, evidence.slots, torch.addcmul(sums, own.index_select(0, evidence.slots), keep))
        count = (worth > 0 if present is None else present).view(shape).sum(0).clamp_(min=1)
        kept = ((keep - 1).sum(0) / count + 1) ** evidence.share
        self["pooled_sums"].mul_(kept).addcmul_(
            torch.tensordot(evidence.voice, sums, 1), (evidence.share / count).sqrt_()
        )

    def store(self, pooled: Tensor, slots: Tensor, own: Tensor) -> None:
        self["pooled_fit"].copy_(pooled)
        self["fit"].index_copy_(0, slots, own.float())
        self["is_fitted"].index_fill_(0, slots, True)

    def fit(self, slot: Tensor) -> Tensor:
        """``(rows, blocks, ...)``: what was last stored for these series, or else the pooled fit."""
        own, fitted = (self.peek(name).index_select(0, slot) for name in ("fit", "is_fitted"))
        return own.where(fitted.view(-1, *[1] * (own.ndim - 1)), self.peek("pooled_fit"))
