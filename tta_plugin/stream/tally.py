"""The running record of the forecasts that a user asked for: their statuses and their errors."""

import torch
from torch import Tensor

from ..adapters import Task, Windows
from ..arrays import VALUES_PER_BATCH, batches, sum_by, take_rows
from ..scores import TERMS, Scorer
from ..state import State
from .issued import Issued, Status
from .ledger import Ledger
from .memory import Memory

SCORED_PER_HORIZON = 24
"""Of the windows that a series issues within one horizon, at most this many are scored."""
RECENT_HORIZONS = 10
"""A series' recent errors count half after this many horizons of steps."""


class Tally:
    def __init__(self, task: Task, scorer: Scorer, device: torch.device) -> None:
        self.scorer, self.horizon = scorer, task.horizon
        counts = torch.zeros(len(Status), dtype=torch.long)
        sums = torch.zeros(2, 2, len(TERMS), dtype=torch.float64)  # all and recent; base and adapted
        self.state = State({"total counts": counts.clone()}, {"counts": counts, "sums": sums}).to(device)
        issued = torch.zeros(task.horizon, 2 * len(task.levels) + 1, dtype=torch.half)
        self.ledger = Ledger(task, SCORED_PER_HORIZON, device, issued=issued)

    def count(self, slot: Tensor, status: Tensor, sign: int = 1) -> None:
        self.state["counts"].index_put_((slot, status), slot.new_tensor(sign), accumulate=True)
        self.state["total counts"] += sign * torch.bincount(status, minlength=len(Status))

    def keep(self, windows: Windows, issued: Issued, series: int) -> None:
        """Hold some of these forecasts, among this many series, until their actuals arrive."""
        rows, gap = self.ledger.choose(windows, series)
        joined = torch.cat(
            [issued.base_quantiles[rows], issued.quantiles[rows], issued.mean[rows, :, None]], 2
        )
        scale = windows._scale.where(windows.usable, torch.nan)
        joined.sub_(issued.base_mean[rows, :, None]).div_(scale[rows, None, None])
        self.ledger.record(windows, rows, gap, {"issued": joined.float().half()})

    def score(self, memory: Memory, early: bool = False) -> None:
        """Add the errors of the windows that have matured or, if ``early``, all that are revealed."""
        if not len(self.ledger):
            return
        table, known = self.ledger.table().arrays, memory.roster["known"]
        ready = (known[table["slot"]] - table["cutoff"] >= self.horizon) | early
        rows = ready.nonzero()[:, 0]
        slot, order = table["slot"][rows].sort(stable=True)
        for part in batches(slot, 1 + VALUES_PER_BATCH // table["issued"][0].numel()) if len(rows) else ():
            self._add(take_rows(table, rows[order[part]]), memory)
        self.ledger.keep(~ready)

    def _add(self, rows: dict[str, Tensor], memory: Memory) -> None:
        """For rows by series, in time order."""
        slot, cutoff, scale, horizon = rows["slot"], rows["cutoff"], rows["scale"][:, None], self.horizon
        actual = memory.history.read(slot, cutoff + horizon, horizon, cutoff)
        hidden = torch.arange(horizon, device=slot.device) >= (memory.roster["known"][slot] - cutoff)[:, None]
        actual.masked_fill_(hidden | rows["issued"][..., -1].isnan(), torch.nan)
        frozen = rows["frozen"] * scale + rows["loc"][:, None]
        values = rows["issued"].float().double().mul_(scale[..., None]).add_(frozen[..., None])
        base, adapted = values[..., :-1].chunk(2, -1)
        unit, pairs = torch.ones_like(scale[:, 0]), ((frozen, base), (values[..., -1], adapted))
        terms = torch.stack([self.scorer.sums(*pair, actual, unit).by_row for pair in pairs], 1)

        slots, index, counts = slot.unique_consecutive(return_inverse=True, return_counts=True)
        steps = rows["gap"].clamp(max=horizon).double() / (RECENT_HORIZONS * horizon)
        elapsed = steps.cumsum(0)
        fading = 0.5 ** (elapsed[counts.cumsum(0) - 1][index] - elapsed)
        sums = self.state["sums"][slots]
        sums[:, 1] *= 0.5 ** sum_by(index, steps, len(slots))[:, None, None]
        self.state["sums"][slots] = sums.index_add_(
            0, index, torch.stack([terms, terms * fading[:, None, None]], 1)
        )
