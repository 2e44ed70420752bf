"""What a stream knows of its series, and the views of it that learners get."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..adapters import Feedback, Task, Windows
from ..adapters.windows import ERROR_LIMIT
from ..arrays import NEVER
from ..covariates import Covariates
from ..grid import Grid, zone_name
from ..keys import SeriesKey
from ..state import State
from .archive import Archive
from .feed import WHOLE_HISTORY, Feed, Requests
from .history import History
from .issued import Latest
from .ledger import Ledger
from .roster import Roster
from .settings import Settings


class Memory:
    """The series and their past, the pending windows and the latest forecasts."""

    def __init__(
        self, task: Task, settings: Settings, grid: Grid, covariates: Covariates, device: torch.device
    ) -> None:
        self.task, self.device, self.max_gap = task, device, settings.max_gap
        self.roster = Roster(device)
        self.history = History(
            max(settings.history_length, task.context_length + 4 * task.horizon), task.season, device
        )
        self.archive = Archive(self.roster, self.history, grid, covariates, task.horizon)
        waiting = [adapter.learns_from_errors for adapter in settings.adapters]
        self.ledger = Ledger(task.horizon, len(task.levels), waiting, device)
        self.latest = Latest(task.horizon, len(task.levels), device)

    def states(self) -> dict[str, State]:
        own = {name: getattr(self, name).state for name in ("roster", "history", "ledger", "latest")}
        return own | self.archive.states()

    def tensor(self, array: np.ndarray | Sequence[int]) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def ends(self, feed: Feed) -> np.ndarray:
        """The last step held for each of the feed's series, or ``NEVER``."""
        return np.append(self.history["end"].cpu().numpy(), NEVER)[self.roster.find(feed.keys)]

    def held(self, name: str, keys: Sequence[SeriesKey], default: int) -> np.ndarray:
        """A column of the roster for these series; ``default`` for new ones."""
        return np.append(self.roster[name].cpu().numpy(), default)[self.roster.find(keys)]

    def require_in_time(self, feed: Feed) -> None:
        """Refuse to forecast what a series has already revealed."""
        behind = self.ends(feed)[feed.requests.series] - feed.requests.cutoff
        for request in np.flatnonzero(behind > 0)[:1]:
            raise ValueError(
                f"Series {feed.keys[feed.requests.series[request]].id!r} is asked for a forecast from "
                f"{behind[request]} steps before its latest value, which this predictor has already seen. "
                "Call reset() or use a new predictor to go back in time, or update() to revise past values."
            )

    def require_future(self, feed: Feed) -> None:
        """Refuse a forecast whose future covariates stop short of its horizon."""
        if not self.archive.covariates.future:
            return
        slots, asked = self.roster.find(feed.keys), feed.requests
        for name in self.archive.covariates.future:
            ends = self.archive.rings[name]["end"].cpu().numpy()[slots[asked.series]]
            for request in np.flatnonzero(ends < asked.cutoff + self.task.horizon)[:1]:
                raise ValueError(
                    f"The base needs the covariate {name!r} of series "
                    f"{feed.keys[asked.series[request]].id!r} for the next {self.task.horizon} steps: pass "
                    "it in future_df."
                )

    def admit_times(self, feed: Feed, zone: Any) -> None:
        """Refuse times that cannot continue those held, and note their zone."""
        if not len(feed.step):
            return
        archive, name = self.archive, None if zone is None else zone_name(zone)
        if len(self.roster) and (archive.zone is None) != (name is None):
            raise ValueError(
                f"Earlier times had {archive.zone or 'no time zone'}, but these have {name or 'none'}."
            )
        archive.zone = archive.zone if len(self.roster) else name
        phases = self.held("phase", feed.keys, -1)
        for series in np.flatnonzero((phases >= 0) & (phases != feed.phase))[:1]:
            raise ValueError(
                f"The new times of series {feed.keys[series].id!r} are off the grid of its earlier ones. "
                "If they jitter, pass freq=..."
            )
        ends, starts = self.ends(feed), feed.offsets[:-1][np.diff(feed.offsets) > 0]
        before = np.roll(feed.step, 1)
        before[starts] = np.where(ends == NEVER, feed.span[0], ends)[feed.series[starts]]
        limit = self.max_gap or archive.grid.longest_gap
        for row in np.flatnonzero(feed.step - before > limit)[:1]:
            series = feed.series[row]
            times = archive.grid.stamps(
                np.array([before[row], feed.step[row]]), feed.phase[[series] * 2], zone
            )
            raise ValueError(
                f"Series {feed.keys[series].id!r} jumps from {times[0]} to {times[1]}, more than {limit:,} "
                "steps. Is a time mistyped? If not, pass a larger max_gap=..."
            )

    def at_ends(self, feed: Feed, ids: Sequence[Hashable] | None) -> tuple[Feed, Feed]:
        """A feed that asks for ``ids``, by default all, at their last rows; and a feed of the rest."""
        wanted = np.arange(len(feed.keys))
        if ids is not None:
            absent = set(ids) - {key.id for key in feed.keys}
            slots = self.roster.slots_of([id for id in ids if id in absent])
            phases = self.roster["phase"][slots].cpu().numpy()
            feed = feed.with_series([self.roster.key(slot) for slot in slots], phases)
            named = set(ids)
            wanted = np.array(
                [index for index, key in enumerate(feed.keys) if key.id in named], dtype=np.int64
            )
        asked = feed.take(wanted)
        cutoff = np.where(asked.span[1] == NEVER, self.ends(asked), asked.span[1])
        return asked.asking(np.arange(len(wanted)), cutoff), feed.take(
            np.setdiff1d(np.arange(len(feed.keys)), wanted)
        )

    def store(self, slot: Tensor, step: Tensor, value: Tensor) -> None:
        self.latest["revised"][self.history.write(slot, step, value)] = True

    def store_covariates(self, feed: Feed, slots: np.ndarray, requests: Requests | None = None) -> None:
        """Store what these requests make known; by default, everything."""
        if feed.supply is not None:
            self.latest["revised"][self.archive.write(feed, feed.supply, slots, requests)] = True

    def windows(self, slot: Tensor, cutoff: Tensor, now: Tensor, visible: Tensor | None = None) -> Windows:
        """Windows with no forecast yet, as they look when the series' rows end at ``now``."""
        roster, history = self.roster, self.history
        nothing = torch.zeros((), device=self.device).expand(len(slot), self.task.horizon, 2)
        return Windows(
            self.task,
            slot,
            cutoff,
            roster["channel"][slot],
            roster["hash"][slot],
            history["season"][slot],
            frozen=nothing[..., 0],
            spread=nothing,
            usable=history["scale"][slot] > 0,
            _catalog=self.archive,
            _group=roster["group"][slot],
            _multivariate=roster["multivariate"][slot],
            _phase=roster["phase"][slot],
            _seed=(roster["hash"][slot] + 1_000_003 * cutoff + 2_147_483_629 * (self.task.seed % 2**31))
            % 2**62,
            _loc=history["loc"][slot],
            _scale=history["scale"][slot],
            _oldest=history.oldest(slot, now),
            _visible=torch.full_like(slot, WHOLE_HISTORY) if visible is None else visible,
        )

    def series(self, slot: Tensor) -> Windows:
        """Each series at the last step that learners may see."""
        return self.windows(slot, self.roster["known"][slot], self.history["end"][slot])

    def collect(self, learner: int, closing: int, whole_batches: bool) -> tuple[Feedback, Tensor]:
        """The pending windows with news for a learner, and their ledger rows. Marks that news as given."""
        ledger, horizon = self.ledger, self.task.horizon
        rows = (ledger["live"] & ~ledger["finished"][:, learner]).nonzero()[:, 0]
        known = self.roster["known"][ledger["slot"][rows]]
        leads = (known - ledger["cutoff"][rows]).clamp(0, horizon)
        seen = ledger["leads_seen"][rows, learner]
        due = known >= horizon + (ledger["batch"][rows, learner] if whole_batches else ledger["cutoff"][rows])

        # A group's window goes whole, because the base and the mixers read across its channels.
        slot = ledger["slot"][rows]
        moments = ledger["cutoff"][rows].unique(return_inverse=True)[1]
        groups, group = self.roster["group"][slot].unique(return_inverse=True)
        window = moments * len(groups) + group
        order = (window * len(self.roster.keys) + self.roster["channel"][slot]).argsort()
        order = order[torch.isin(window[order], window[(leads > seen) | due])]
        rows, slot, leads, seen, due = rows[order], slot[order], leads[order], seen[order], due[order]

        cutoff = ledger["cutoff"][rows]
        blank = self.windows(slot, cutoff, self.history["end"][slot], ledger["visible"][rows])
        columns = blank.columns()
        columns |= {name: ledger[name][rows] for name in ("frozen", "spread", "usable")}
        columns |= {f"_{name}": ledger[name][rows] for name in ("loc", "scale")}
        windows = Windows(**columns)
        target = windows.to_scale(self.history.read(slot, cutoff + horizon, horizon, windows._oldest))
        lead = torch.arange(horizon, device=self.device)
        revealed = (lead < leads[:, None]) & ~target.isnan() & windows.usable[:, None]
        feedback = Feedback(
            **columns,
            residual=torch.where(revealed, target - windows.frozen, 0.0).clamp(-ERROR_LIMIT, ERROR_LIMIT),
            revealed=revealed,
            fresh=revealed & (lead >= seen[:, None]),
            matured=(leads == horizon) & (seen < horizon),
            gap=ledger["gap"][rows].clamp(max=self.history.length),
            batch=ledger["batch"][rows, learner],
            latest=(ledger["batch"][rows, learner] == closing) & (leads > seen),
            due=due,
        )
        ledger["leads_seen"][rows, learner], ledger["finished"][rows, learner] = leads, due
        ledger.drop(rows[ledger["finished"][rows].all(1)])
        return feedback, rows

    def drop_unreadable(self) -> None:
        """Drop pending windows whose context has left the history."""
        ledger, history = self.ledger, self.history
        age = history["end"][ledger["slot"]] - ledger["cutoff"]
        ledger.drop(age > history.length - min(self.task.context_length, history.length // 2))
