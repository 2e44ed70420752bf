"""What one learner has yet to learn from, and how it becomes feedback."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..adapters import Feedback, Task, Windows
from ..adapters.windows import ERROR_LIMIT
from ..arrays import sum_by, take_rows
from .ledger import Ledger
from .memory import Memory
from .roster import Roster

WINDOWS_PER_HORIZON = 96


class Pending(Ledger):
    """With ``whole_batches``, a window waits until all of its batch has matured, not only itself."""

    def __init__(self, task: Task, whole_batches: bool, device: torch.device, **kept: Tensor) -> None:
        self.whole_batches, self.kept, step = whole_batches, tuple(kept), torch.tensor(0)
        columns = {"batch": step, "leads_seen": step, "visible": step, "usable": torch.tensor(False)}
        super().__init__(
            task, WINDOWS_PER_HORIZON, device, spread=torch.zeros(task.horizon, 2), **columns, **kept
        )

    def add(self, windows: Windows, batch: Tensor, series: int, kept: Mapping[str, Tensor]) -> None:
        """Note issued windows, each with its batch's name, in a stream of this many series."""
        rows, gap = self.choose(windows, series)
        columns = {
            "batch": batch,
            "visible": windows._visible,
            "usable": windows.usable,
            "spread": windows.spread,
        }
        columns |= {name: kept[name] for name in self.kept}
        chosen = {name: column[rows] for name, column in columns.items()}
        self.record(windows, rows, gap, chosen | {"leads_seen": torch.zeros_like(gap)})

    def collect(self, memory: Memory, closing: int) -> tuple[Feedback, Tensor, Mapping[str, Tensor]]:
        """The windows with news, their rows in a table, and that table. Marks the news as given."""
        table, history, horizon = self.table().arrays, memory.history, self.task.horizon
        known = memory.roster["known"][table["slot"]]
        leads = (known - table["cutoff"]).clamp_(0, horizon)
        due = known >= horizon + table["batch" if self.whole_batches else "cutoff"]
        context = min(self.task.context_length, history.length // 2)
        readable = table["cutoff"] - context >= history.reach(table["slot"], known) - 1
        self.keep(readable & ~due, leads_seen=leads)
        rows = _whole_windows(table, (leads > table["leads_seen"]) | due, memory.roster)
        rows = rows[readable[rows]]
        light = {name: column for name, column in table.items() if name not in self.kept}
        columns = take_rows(light | {"known": known, "leads": leads, "due": due}, rows)
        return _feedback(columns, memory, closing), rows, table


def _whole_windows(table: Mapping[str, Tensor], news: Tensor, roster: Roster) -> Tensor:
    """The rows with news and, because bases and mixers read across channels, the rest of their groups."""
    slot, moment = table["slot"], table["cutoff"].unique(return_inverse=True)[1]
    window = (
        roster["group"][slot].add(moment, alpha=int(roster["group"].max()) + 1).unique(return_inverse=True)[1]
    )
    rows = sum_by(window, news.long(), len(window))[window].nonzero()[:, 0]
    return rows[roster["channel"][slot].add(window, alpha=len(roster.keys))[rows].argsort()]


def _feedback(rows: Mapping[str, Tensor], memory: Memory, closing: int) -> Feedback:
    horizon, slot, cutoff = memory.task.horizon, rows["slot"], rows["cutoff"]
    fields = memory.windows(slot, cutoff, rows["known"], rows["visible"]).columns()
    fields |= {name: rows[name] for name in ("frozen", "spread", "usable")}
    fields |= {"_loc": rows["loc"], "_scale": rows["scale"]}
    actual = memory.history.read(slot, cutoff + horizon, horizon, fields["_oldest"])
    residual = Windows(**fields).to_scale(actual).sub_(rows["frozen"])
    leads, seen, lead = rows["leads"], rows["leads_seen"], torch.arange(horizon, device=slot.device)
    revealed = (lead < (leads * rows["usable"])[:, None]) & ~residual.isnan()
    return Feedback(
        **fields,
        residual=residual.where(revealed, 0.0).clamp_(-ERROR_LIMIT, ERROR_LIMIT),
        revealed=revealed,
        fresh=revealed & (lead >= seen[:, None]),
        matured=(leads == horizon) & (seen < horizon),
        gap=rows["gap"].clamp_(max=memory.history.length),
        batch=rows["batch"],
        latest=(rows["batch"] == closing) & (leads > seen),
        due=rows["due"],
    )
