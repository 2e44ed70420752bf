"""What a stream knows of its series, and the views of it that learners get."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..adapters import Task, Windows
from ..arrays import NEVER, VALUES_PER_BATCH, ranges
from ..covariates import Covariates
from ..grid import Grid, zone_name
from ..keys import SeriesKey
from ..state import State
from .archive import Archive
from .feed import WHOLE_HISTORY, Feed, Requests
from .history import History
from .issued import Latest
from .roster import Roster
from .settings import Settings


class Memory:
    """The series and their past, and the latest forecasts."""

    def __init__(
        self, task: Task, settings: Settings, grid: Grid, covariates: Covariates, device: torch.device
    ) -> None:
        self.task, self.device, self.max_gap = task, device, settings.max_gap
        self.roster = Roster(device)
        self.history = History(
            max(settings.history_length, task.context_length + 4 * task.horizon), task.season, device
        )
        self.archive = Archive(self.roster, self.history, grid, covariates, task.horizon)
        self.latest = Latest(task.horizon, len(task.levels), device)

    def states(self) -> dict[str, State]:
        own = {name: getattr(self, name).state for name in ("roster", "history", "latest")}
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
            ends = self.archive.tapes[name]["end"].cpu().numpy()[slots[asked.series]]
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
        jump = np.empty_like(feed.step)
        np.subtract(feed.step[1:], feed.step[:-1], out=jump[1:])
        jump[starts] = (feed.span[0] - np.where(ends == NEVER, feed.span[0], ends))[np.diff(feed.offsets) > 0]
        limit = self.max_gap or archive.grid.longest_gap
        for row in np.flatnonzero(jump > limit)[:1]:
            series = feed.series[row]
            times = archive.grid.stamps(feed.step[row] - [jump[row], 0], feed.phase[[series] * 2], zone)
            raise ValueError(
                f"Series {feed.keys[series].id!r} jumps from {times[0]} to {times[1]}, more than {limit:,} "
                "steps. Is a time mistyped? If not, pass a larger max_gap=..."
            )

    def at_ends(self, feed: Feed, ids: Sequence[Hashable] | None) -> tuple[Feed, Feed | None]:
        """A feed that asks for ``ids``, by default all, at their last rows; and one of any others."""
        wanted, rest = np.arange(len(feed.keys)), None
        if ids is not None:
            absent = set(ids) - {key.id for key in feed.keys}
            slots = self.roster.slots_of([id for id in ids if id in absent])
            phases = self.roster["phase"][slots].cpu().numpy()
            feed = feed.with_series([self.roster.key(slot) for slot in slots], phases)
            named = set(ids)
            wanted = np.array(
                [index for index, key in enumerate(feed.keys) if key.id in named], dtype=np.int64
            )
            feed, rest = feed.take(wanted), feed.take(np.setdiff1d(np.arange(len(feed.keys)), wanted))
        cutoff = np.where(feed.span[1] == NEVER, self.ends(feed), feed.span[1])
        return feed.asking(np.arange(len(wanted)), cutoff), rest

    def store(self, feed: Feed, slots: np.ndarray, requests: Requests) -> None:
        """Store what these requests make known. No clock moves."""
        if not len(requests):
            return
        slot, begin, counts = slots[requests.series], requests.begin, requests.end - requests.begin
        edges = np.flatnonzero(np.diff(counts.cumsum() // VALUES_PER_BATCH)) + 1
        for part in np.split(np.arange(len(slot)), edges) if counts.any() else ():
            owner, rows = ranges(begin[part], counts[part])
            cells = map(self.tensor, (slot[part][owner], feed.step[rows], feed.value[rows]))
            self.latest["revised"][self.history.write(*cells)] = True
        if feed.supply is not None:
            self.latest["revised"][self.archive.write(feed, feed.supply, slots, requests)] = True

    def windows(self, slot: Tensor, cutoff: Tensor, now: Tensor, visible: Tensor | None = None) -> Windows:
        """Windows with no forecast yet, as they look when the series' clocks stand at ``now``."""
        channel, identity, group, multivariate, phase = (
            self.roster[name].index_select(0, slot)
            for name in ("channel", "hash", "group", "multivariate", "phase")
        )
        nothing = torch.zeros((), device=self.device).expand(len(slot), self.task.horizon, 2)
        seed = identity.add(cutoff, alpha=1_000_003).add_(2_147_483_629 * (self.task.seed % 2**31)) % 2**62
        return Windows(
            self.task,
            slot,
            cutoff,
            channel,
            identity,
            frozen=nothing[..., 0],
            spread=nothing,
            _catalog=self.archive,
            _group=group,
            _multivariate=multivariate,
            _phase=phase,
            _seed=seed,
            _oldest=self.history.oldest(slot, now),
            _visible=torch.full_like(slot, WHOLE_HISTORY) if visible is None else visible,
            **self._scales(slot),
        )

    def series(self, slot: Tensor) -> Windows:
        """Each series at the last step that learners may see."""
        known = self.roster["known"][slot]
        return self.windows(slot, known, known)

    def on_current_scale(self, windows: Windows) -> Windows:
        return replace(windows, **self._scales(windows.slot))

    def _scales(self, slot: Tensor) -> dict[str, Any]:
        season, loc, scale = (self.history[name].index_select(0, slot) for name in ("season", "loc", "scale"))
        return {"season": season, "usable": scale > 0, "_loc": loc, "_scale": scale}
