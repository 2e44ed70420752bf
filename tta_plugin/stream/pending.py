"""Forecasts that wait for their actuals, and the feedback that they become."""

import math
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Any

import torch
from torch import Tensor

from ..adapters import Feedback, Windows
from ..adapters.windows import ERROR_LIMIT
from ..arrays import NEVER, any_in_row, first_in_stride, sum_by, take_rows
from ..state import State
from .store import SeriesStore

Table = dict[str, Tensor]

WAITING_VALUES = 2**21
"""A large panel's windows are thinned until those of one horizon hold about this many leads."""
OVERDUE_VALUES = 2**18
MOST_OVERDUE = 256
"""A window with a gap waits while this many more are issued, or fewer if all would hold too many leads."""


class PendingForecasts(State):
    """The windows that one learner waits for, as a table. Its pages are replaced, never written to.

    Parameters
    ----------
    per_horizon
        A series keeps at most this many of the windows issued within one horizon.
    extra
        An example of each further column that ``add`` will be given.
    """

    def __init__(self, store: SeriesStore, per_horizon: int, **extra: Tensor) -> None:
        self.store = store
        self.horizon = store.task.horizon
        self.least_stride = math.ceil(self.horizon / per_horizon)
        self.extra = tuple(extra)
        super().__init__(per_series={"recorded_at": torch.tensor(NEVER)})
        self.to(store.device)
        step = torch.tensor(0)
        real = torch.zeros((), dtype=torch.float64)
        self.copied = {"slot": step, "cutoff": step, "loc": real, "scale": real, "usable": step.bool()}
        self.copied |= {"visible": step, "delay": step, "frozen": torch.zeros(self.horizon)}
        """The columns that are taken from the windows."""
        progress = {
            "gap": step,  # the steps since the series' previous window
            "leads_seen": step,  # how many leads had passed when the learner last heard of it
            "missing": torch.zeros(self.horizon, dtype=torch.bool),  # those of them that had no actual
            "overdue": step.bool(),  # it has been due, and waits only for those
        }
        self.pages = [State(per_series=self.copied | progress | extra).to(store.device).export()]

    def table(self) -> Table:
        """All rows, as the only page."""
        if len(self.pages) > 1:
            self.pages = [{name: torch.cat([page[name] for page in self.pages]) for name in self.pages[0]}]
        return self.pages[0]

    def export(self) -> Table:
        return super().export() | self.table()

    def restore(self, arrays: Mapping[str, Tensor]) -> None:
        super().restore(arrays)
        self.pages = [{name: arrays[name] for name in self.pages[0]}]

    def choose(self, windows: Windows) -> Tensor | slice:
        """The rows that are worth keeping, in a panel of this size."""
        stride = self._stride()
        if stride == 1:
            return slice(None)
        gap = windows.cutoff - self._previous(windows.slot, windows.cutoff)
        return first_in_stride(windows.cutoff, gap, stride).nonzero()[:, 0]

    def add(self, windows: Windows, rows: Tensor | slice, extra: Mapping[str, Tensor]) -> None:
        """Keep the rows that ``choose`` gave. The ``extra`` columns have those rows only."""
        page = take_rows({name: getattr(windows, name) for name in self.copied}, rows)
        if not len(page["slot"]):
            return
        page["gap"] = page["cutoff"] - self._previous(page["slot"], page["cutoff"])
        page["leads_seen"] = torch.zeros_like(page["gap"])
        page["missing"] = torch.zeros_like(page["frozen"], dtype=torch.bool)
        page["overdue"] = torch.zeros_like(page["usable"])
        self["recorded_at"].scatter_reduce_(0, page["slot"], page["cutoff"], "amax")
        self.pages = [*self.pages, page | dict(extra)]

    def revise(self, **columns: Tensor) -> None:
        """Replace whole columns of the table."""
        self.pages = [self.table() | columns]

    def withdraw(self, slot: Tensor, cutoff: int) -> None:
        """Drop these series' windows at this cutoff, which are about to be issued again."""
        if (self["recorded_at"][slot] == cutoff).any():
            table = self.table()
            rows = (table["cutoff"] == cutoff) & torch.isin(table["slot"], slot)
            self["recorded_at"][table["slot"][rows]] = cutoff - table["gap"][rows]
            self._keep(table, ~rows)

    def clear(self, slots: Tensor) -> None:
        super().clear(slots)
        self._keep(self.table(), ~torch.isin(self.table()["slot"], slots))

    def feedback(self, closing: int, whole_batches: bool) -> Iterator[tuple[Feedback, Tensor, Table]]:
        """The windows with news, their rows in a table, and that table. Marks the news as given.

        With ``whole_batches``, a window is due once all of its batch has matured, not only itself.
        """
        table = self.table()
        known = self.store.attribute("known", table["slot"])
        leads = (known - table["cutoff"]).clamp_(0, self.horizon)
        due = known >= self.horizon + table["batch" if whole_batches else "cutoff"]
        for rows, news in self.collect(leads, due, self._readable(table, known)):
            latest = (table["batch"][rows] == closing) & news.pop("advanced")
            yield self._as_feedback(table, rows, latest=latest, **news), rows, table

    def collect(self, leads: Tensor, due: Tensor, readable: Tensor) -> list[tuple[Tensor, Table]]:
        """Rows of the table and their news: first late actuals of matured windows, then all else.

        ``leads`` is how many of each row's leads have passed. Rows that are done leave the table.
        """
        table = self.table()
        if not len(leads):
            return []
        seen = table["leads_seen"]
        arrived = self._arrived(table)
        has_arrivals = any_in_row(arrived)
        matured = seen == self.horizon
        found = []
        if (late := has_arrivals & matured).any():
            rows = self._with_peers(table, late, readable & matured)
            news = {"actual": self._actuals(table, rows), "revealed": arrived[rows], "fresh": arrived[rows]}
            news |= {"matured": late[rows], "due": table["overdue"][rows], "advanced": ~matured[rows]}
            found.append((rows, news))

        wanted = ((leads > seen) | due | (has_arrivals & ~matured)) & ~table["overdue"]
        rows = self._with_peers(table, wanted, readable & ~table["overdue"])
        actual = self._actuals(table, rows)
        lead = torch.arange(self.horizon, device=rows.device)
        passed = self._passed((leads * table["usable"])[rows])
        unseen = passed & (lead >= seen[rows, None])
        revealed = passed & ~actual.isnan()
        news = {"actual": actual, "revealed": revealed, "due": due[rows], "advanced": (leads > seen)[rows]}
        news["fresh"] = revealed & (unseen | (arrived & ~matured[:, None])[rows])
        news["matured"] = ((leads == self.horizon) & ~matured)[rows]
        found.append((rows, news))

        missing = table["missing"] & ~arrived
        missing[rows] |= unseen & ~revealed
        waiting = ~due | self._still_awaited(table, due & any_in_row(missing))
        self._keep(table | {"leads_seen": leads, "missing": missing, "overdue": due}, readable & waiting)
        return [(rows, news) for rows, news in found if len(rows)]

    def _as_feedback(
        self, table: Table, rows: Tensor, actual: Tensor, revealed: Tensor, fresh: Tensor, **flags: Any
    ) -> Feedback:
        slot, cutoff, batch, gap = (table[name][rows] for name in ("slot", "cutoff", "batch", "gap"))
        names = ("loc", "scale", "usable", "visible", "delay", "frozen", "spread")
        fields = take_rows({name: table[name] for name in names}, rows)
        windows = self.store.windows(slot, cutoff, self.store.attribute("known", slot), **fields)
        residual = windows.to_scale(actual).sub_(windows.frozen)
        # Nothing is learned from a false value, or from a forecast that was made before a break.
        true = ~self.store.scales.is_implausible(slot, actual) & (cutoff >= windows.regime_start)[:, None]
        return Feedback(
            **windows.columns(),
            **flags,
            residual=residual.where(revealed & true, 0.0).clamp_(-ERROR_LIMIT, ERROR_LIMIT),
            revealed=revealed & true,
            fresh=fresh & true,
            gap=gap.clamp_(max=self.store.history.length),
            batch=batch,
            foreseen=table["foreseen"][rows] if "foreseen" in table else None,
        )

    def _passed(self, leads: Tensor) -> Tensor:
        """``(rows, horizon)``: each row's first so many leads, without those of the lead time."""
        lead = torch.arange(self.horizon, device=leads.device)
        return (lead < leads[:, None]) & (lead >= self.store.task.lead_time)

    def _readable(self, table: Table, known: Tensor) -> Tensor:
        """Whether the store still holds each window's context."""
        history = self.store.history
        context = min(self.store.task.context_length, history.length // 2)
        return table["cutoff"] - context >= history.reach(table["slot"], known) - 1

    def _actuals(self, table: Table, rows: Tensor) -> Tensor:
        cutoff = table["cutoff"][rows]
        return self.store.values(table["slot"][rows], cutoff + self.horizon, self.horizon, cutoff)

    def _arrived(self, table: Table) -> Tensor:
        """``(rows, horizon)``: the missing actuals that have come since."""
        arrived = table["missing"].clone()
        rows = any_in_row(arrived).nonzero()[:, 0]
        if len(rows):
            arrived[rows] &= ~self._actuals(table, rows).isnan()
        return arrived

    def _still_awaited(self, table: Table, incomplete: Tensor) -> Tensor:
        """Which of the incomplete windows go on waiting, with the rows that the base forecast beside them."""
        if not incomplete.any():
            return incomplete
        slots, index = table["slot"].unique(return_inverse=True)
        known = self.store.attribute("known", slots)
        # While a feed is behind, all its windows wait. Two horizons cover the time to the next review.
        patience = self.store.missing_tail(slots, known)[index] + 2 * self.horizon
        windows = min(MOST_OVERDUE, OVERDUE_VALUES // (len(self.store.index) * self.horizon))
        patience = patience.maximum(windows * table["gap"].clamp(max=self.store.history.length))
        awaited = incomplete & (known[index] - table["cutoff"] - self.horizon <= patience)
        window = self._window_numbers(table)
        together = self.store.attribute("multivariate", table["slot"]) | self.store.task.base.joint
        return awaited | (together & (sum_by(window, awaited.long(), len(window))[window] > 0))

    def _with_peers(self, table: Table, wanted: Tensor, allowed: Tensor) -> Tensor:
        """The wanted rows and, as bases and mixers read across channels, the rest of their groups."""
        window = self._window_numbers(table)
        rows = ((sum_by(window, wanted.long(), len(window))[window] > 0) & allowed).nonzero()[:, 0]
        place = window * len(self.store.index.keys) + self.store.attribute("channel", table["slot"])
        return rows[place[rows].argsort()]

    def _window_numbers(self, table: Table) -> Tensor:
        """One number for the rows that share a cutoff and a group, in time order."""
        group = self.store.attribute("group", table["slot"])
        moment = table["cutoff"].unique(return_inverse=True)[1]
        return (moment * (group.max() + 1) + group).unique(return_inverse=True)[1]

    def _keep(self, table: Table, wanted: Tensor) -> None:
        self.pages = [table if wanted.all() else take_rows(table, wanted)]

    def _stride(self) -> int:
        """Each series keeps one window in so many steps."""
        crowded = math.ceil(len(self.store.index) * self.horizon**2 / WAITING_VALUES)
        if crowded <= self.least_stride:
            return self.least_stride
        strides = count(min(crowded, self.horizon))  # the first that visits every phase of the season
        return next(stride for stride in strides if math.gcd(stride, self.store.task.season) == 1)

    def _previous(self, slot: Tensor, cutoff: Tensor) -> Tensor:
        """For rows in time order: the cutoff of the series' previous row, or its last recorded one."""
        previous = self["recorded_at"][slot]
        if len(slot) < 2 or cutoff[0] == cutoff[-1]:
            return previous
        slots, order = slot.sort(stable=True)
        later = order[1:]
        previous[later] = cutoff[order[:-1]].where(slots[1:] == slots[:-1], previous[later])
        return previous
