"""What one learner has yet to learn from, and how it becomes feedback."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ..adapters import Feedback, Task, Windows
from ..adapters.windows import ERROR_LIMIT
from .ledger import Ledger
from .memory import Memory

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
        table, roster, history, horizon = (
            self.table().arrays,
            memory.roster,
            memory.history,
            self.task.horizon,
        )
        slot, cutoff = table["slot"], table["cutoff"]
        known = roster["known"][slot]
        leads = (known - cutoff).clamp_(0, horizon)
        due = known >= horizon + (table["batch"] if self.whole_batches else cutoff)
        context = min(self.task.context_length, history.length // 2)
        readable = cutoff - context >= history.reach(slot, known) - 1
        self.keep(readable & ~due, leads_seen=leads)

        # A group's window goes whole, because the base and the mixers read across its channels.
        groups = roster["group"][slot]
        window = (cutoff.unique(return_inverse=True)[1] * (int(roster["group"].max()) + 1)).add_(groups)
        window = window.unique(return_inverse=True)[1]
        news = torch.zeros_like(window).index_add_(0, window, ((leads > table["leads_seen"]) | due).long())
        rows = (readable & (news[window] > 0)).nonzero()[:, 0]
        rows = rows[(window * len(roster.keys) + roster["channel"][slot])[rows].argsort()]

        def column(name: str) -> Tensor:
            return table[name].index_select(0, rows)

        slot, cutoff, seen, leads, batch = (
            column("slot"),
            column("cutoff"),
            column("leads_seen"),
            leads[rows],
            column("batch"),
        )
        fields = memory.windows(slot, cutoff, known[rows], column("visible")).columns()
        fields |= {name: column(name) for name in ("frozen", "spread", "usable")}
        fields |= {"_loc": column("loc"), "_scale": column("scale")}
        windows = Windows(**fields)
        residual = windows.to_scale(history.read(slot, cutoff + horizon, horizon, windows._oldest))
        residual -= windows.frozen
        lead = torch.arange(horizon, device=slot.device)
        revealed = (lead < (leads * windows.usable)[:, None]) & ~residual.isnan()
        feedback = Feedback(
            **fields,
            residual=residual.where(revealed, 0.0).clamp_(-ERROR_LIMIT, ERROR_LIMIT),
            revealed=revealed,
            fresh=revealed & (lead >= seen[:, None]),
            matured=(leads == horizon) & (seen < horizon),
            gap=column("gap").clamp_(max=history.length),
            batch=batch,
            latest=(batch == closing) & (leads > seen),
            due=due[rows],
        )
        return feedback, rows, table
