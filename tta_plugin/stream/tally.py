"""The running record of the forecasts that a user asked for: their statuses and their errors."""

import torch
from torch import Tensor

from ..adapters import Feedback
from ..arrays import first_in_stride, sum_by
from ..scores import COUNT, TERMS, Scorer
from ..state import State
from .issued import Issued, Status
from .ledger import Ledger

SCORED_PER_HORIZON = 24
"""Of the windows that a series issues within one horizon, at most this many are scored."""
RECENT_HORIZONS = 10
"""A series' recent errors count half after this many horizons of steps."""


class Tally:
    def __init__(self, scorer: Scorer, device: torch.device) -> None:
        self.scorer = scorer
        counts = torch.zeros(len(Status), dtype=torch.long)
        sums = torch.zeros(2, 2, len(TERMS), dtype=torch.float64)  # all and recent; base and adapted
        self.state = State({"total counts": counts.clone()}, {"counts": counts, "sums": sums}).to(device)

    def count(self, slot: Tensor, status: Tensor, sign: int = 1) -> None:
        self.state["counts"].index_put_((slot, status), slot.new_tensor(sign), accumulate=True)
        self.state["total counts"] += sign * torch.bincount(status, minlength=len(Status))

    @staticmethod
    def keep(ledger: Ledger, rows: Tensor, issued: Issued, origin: Tensor) -> None:
        """Mark new ledger rows for scoring; their forecasts are the rows ``origin`` of ``issued``."""
        stride = -(-issued.mean.shape[1] // SCORED_PER_HORIZON)
        chosen = ledger["usable"][rows] & first_in_stride(ledger["cutoff"][rows], ledger["gap"][rows], stride)
        rows, origin = rows[chosen], origin[chosen]
        joined = torch.cat(
            [issued.base_quantiles[origin], issued.quantiles[origin], issued.mean[origin, :, None]], 2
        )
        joined.sub_(issued.base_mean[origin, :, None]).div_(ledger["scale"][rows, None, None])
        ledger["scored"][rows], ledger["issued"][rows] = True, joined.half()

    def score(self, feedback: Feedback, packed: Tensor) -> None:
        """Add the revealed errors of these windows."""
        horizon, scale = feedback.task.horizon, feedback._scale[:, None]
        actual = feedback._catalog.values(feedback.slot, feedback.cutoff + horizon, horizon, feedback._oldest)
        actual = actual.where(feedback.revealed, torch.nan)
        frozen = feedback.frozen * scale + feedback._loc[:, None]
        values = packed.double().mul_(scale[..., None]).add_(frozen[..., None])
        base, adapted = values[..., :-1].chunk(2, -1)
        unit = torch.ones_like(scale[:, 0])
        pairs = ((frozen, base), (values[..., -1], adapted))
        rows = torch.stack([self.scorer.terms(*pair, actual, unit).sum(2).T for pair in pairs], 1)
        slots, index = feedback.slot.unique(return_inverse=True)
        steps = sum_by(index, rows[:, 0, COUNT] * feedback.gap.clamp(max=horizon) / horizon, len(slots))
        sums = self.state["sums"][slots]
        sums[:, 1] *= 0.5 ** (steps / (RECENT_HORIZONS * horizon))[:, None, None]
        self.state["sums"][slots] = sums + sum_by(index, rows, len(slots))[:, None]
