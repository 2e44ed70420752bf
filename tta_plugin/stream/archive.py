"""The series as a base may see them: their names, times, values and covariates."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..arrays import ranges
from ..covariates import Covariates
from ..grid import Grid
from ..keys import SeriesKey
from ..state import State
from .feed import Feed, Requests, Supply
from .history import History
from .roster import Roster
from .tape import Tape


class Archive:
    """Holds the covariates, and meets the backbones' ``Catalog`` protocol."""

    def __init__(
        self, roster: Roster, history: History, grid: Grid, covariates: Covariates, horizon: int
    ) -> None:
        self.roster, self.history, self.grid = roster, history, grid
        self.covariates, self.horizon = covariates, horizon
        self.zone: str | None = None
        self.tapes = {name: Tape(history.length + horizon, roster.device) for name in covariates.dynamic}
        row = torch.full((len(covariates.static),), torch.nan, dtype=torch.float64)
        self.state = State(per_series={"values": row}).to(roster.device)

    def states(self) -> dict[str, State]:
        return {"static": self.state} | {f"covariate {name}": tape.state for name, tape in self.tapes.items()}

    def foresee(self, names: tuple[str, ...]) -> None:
        """From now on these covariates are known through the horizon."""
        known = self.covariates
        self.covariates = replace(
            known,
            past=tuple(name for name in known.past if name not in names),
            future=known.future + tuple(name for name in known.past if name in names),
        )

    def write(self, feed: Feed, supply: Supply, slots: np.ndarray, requests: Requests) -> Tensor:
        """Store what the requests make known. Returns the slots in which a value changed."""
        series, since, until = requests.series, requests.since, requests.cutoff
        distinct, index = np.unique(series, return_inverse=True)
        owner = np.array([supply.owners.get(feed.keys[each].id, -1) for each in distinct], np.int64)[index]
        slot, owner, since, until = (column[owner >= 0] for column in (slots[series], owner, since, until))

        def tensor(array: np.ndarray) -> Tensor:
            return torch.as_tensor(array, device=self.roster.device)

        changed = [tensor(slot[:0])]
        for name, track in supply.tracks.items():
            begin, end = (track.releases.rows_through(owner, step) for step in (since, until))
            request, rows = ranges(begin, end - begin)
            cells = map(tensor, (slot[request], track.step[rows], track.releases.value[rows]))
            changed.append(self.tapes[name].write(*cells))
        for name, values in supply.static.items():
            held, given = (
                self.state["values"][:, self.covariates.static.index(name)],
                ~np.isnan(values[owner]),
            )
            place, value = tensor(slot[given]), tensor(values[owner[given]])
            changed.append(place[held[place] != value])
            held[place] = value
        return torch.cat(changed)

    def keys(self, slot: Tensor) -> list[SeriesKey]:
        return [self.roster.key(each) for each in slot.tolist()]

    def times(self, slot: Tensor, step: Tensor) -> pd.Index:
        times = self.grid.stamps(step.cpu().numpy(), self.roster["phase"][slot].cpu().numpy(), self.zone)
        return times if self.zone is None else times.tz_localize(None)

    def values(self, slot: Tensor, cutoff: Tensor, length: int, oldest: Tensor) -> Tensor:
        return self.history.read(slot, cutoff, length, oldest)

    def dynamic(self, slot: Tensor, cutoff: Tensor, length: int, oldest: Tensor) -> Tensor:
        names = self.covariates
        found = self.state["values"].new_full(
            (len(slot), len(names.dynamic), length + self.horizon), torch.nan
        )
        for index, name in enumerate(names.dynamic):
            ahead = self.horizon * (name in names.future)
            found[:, index, : length + ahead] = self.tapes[name].read(
                slot, cutoff + ahead, length + ahead, oldest
            )
        return found

    def static(self, slot: Tensor) -> Tensor:
        return self.state["values"][slot]
