"""The series and their past: names, times, values and covariates."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..adapters import Task, Windows
from ..arrays import NEVER, VALUES_PER_BATCH, ranges
from ..config import Settings
from ..data.calendar import Holidays
from ..data.covariates import MASK, Covariates, CovariateValues
from ..data.grid import DAY, Grid
from ..data.panel import WHOLE_HISTORY, Panel, Requests, SeriesKey
from ..data.placing import UNKNOWN
from ..state import State
from .buffer import SeriesBuffer
from .index import SeriesIndex
from .scaling import MIN_OBSERVATIONS, Scales

LONGEST_DELAY = 4096
"""The most steps that a feed's actuals may run behind its rows."""


class SeriesStore(State):
    """What adapters read through ``Windows``, and bases through their catalog.

    It holds the ``kept`` covariates.
    """

    def __init__(
        self,
        task: Task,
        settings: Settings,
        grid: Grid,
        kept: Covariates,
        longest_context: int,
        device: torch.device,
    ) -> None:
        self.holidays = Holidays(settings.holidays)
        if self.holidays and grid.unit == "integer":
            raise ValueError("holidays needs dates, but the times are integers.")
        self.task = task
        self.grid = grid
        self.zone: str | None = None
        self.period_freqs: tuple[pd.DateOffset, ...] = ()
        """Those of the latest data, if they were GluonTS entries."""
        self.kept = kept
        self.device = device
        length = max(settings.history_length, longest_context + 4 * task.horizon)
        self.index = SeriesIndex(device)
        self.history = SeriesBuffer(length, device)
        self.scales = Scales(self.history, task.season, settings.guard, device)
        self.buffers = {name: SeriesBuffer(length + task.horizon, device) for name in kept.dynamic}
        rows = {
            "static": torch.full((len(kept.static),), torch.nan, dtype=torch.float64),
            "negative_since": torch.tensor(-NEVER),
            "fractional_since": torch.tensor(-NEVER),
            "runs_late": torch.tensor(False),  # an actual has come after its step had passed
        }
        super().__init__(per_series=rows)
        self.to(device)

    def tensor(self, array: np.ndarray | Sequence[int]) -> Tensor:
        return torch.as_tensor(array, device=self.device)

    def write(self, panel: Panel, slots: np.ndarray, requests: Requests) -> Tensor:
        """Store what these requests make known. No clock moves. Returns the slots whose past changed."""
        slot = slots[requests.series]
        counts = requests.end - requests.begin
        changed = [self.tensor(slot[:0])]
        edges = np.flatnonzero(np.diff(counts.cumsum() // VALUES_PER_BATCH)) + 1
        for part in np.split(np.arange(len(slot)), edges):
            owner, rows = ranges(requests.begin[part], counts[part])
            if len(rows):
                cells = map(self.tensor, (slot[part][owner], panel.step[rows], panel.value[rows]))
                changed.append(self._write_actuals(*cells))
        if panel.covariates is not None:
            given = requests[panel.owners[requests.series] >= 0]
            changed += self._write_covariates(
                panel.covariates, slots[given.series], panel.owners[given.series], given
            )
        return torch.cat(changed)

    @property
    def series(self) -> list[SeriesKey]:
        return [key for key in self.index.keys if key is not None]

    def ends(self, keys: Sequence[SeriesKey]) -> np.ndarray:
        """The last step held for each of these series, or ``NEVER``."""
        return self.by_key(self.history.peek("end"), keys, NEVER)

    def phases(self, ids: Sequence[Hashable]) -> np.ndarray:
        return self.by_key(self.index.peek("phase"), [SeriesKey(id) for id in ids], UNKNOWN)

    def by_key(self, column: Tensor, keys: Sequence[SeriesKey], default: int) -> np.ndarray:
        """A per-series array's values for these series; ``default`` for new ones."""
        return np.append(column.cpu().numpy(), default)[self.index.find(keys)]

    def at_ends(self, panel: Panel, ids: Sequence[Hashable] | None) -> tuple[Panel, Panel | None]:
        """A panel that asks for ``ids``, by default all, at their last rows; and one of any other series."""
        others = None
        if ids is not None:
            present = {key.id for key in panel.keys}
            slots = self.tensor(self.index.slots_of([id for id in ids if id not in present])).long()
            panel = panel.with_series(self.keys(slots), self.attribute("phase", slots).cpu().numpy())
            named = set(ids)
            wanted = np.array([key.id in named for key in panel.keys], bool)
            others = panel.take(np.flatnonzero(~wanted))
            panel = panel.take(np.flatnonzero(wanted))
        if not len(panel.keys):
            raise ValueError("There is nothing to forecast: the frame has no rows and no ids are named.")
        cutoff = np.where(panel.span[1] == NEVER, self.ends(panel.keys), panel.span[1])
        return panel.asking(np.arange(len(panel.keys)), cutoff), others

    def missing_tail(self, slot: Tensor, step: Tensor) -> Tensor:
        """``(rows,)``: how many steps in a row, up to this one, have no actual."""
        tail = torch.zeros_like(slot)
        rows = self.history.read(slot, step, 1, step)[:, 0].isnan().nonzero()[:, 0]
        for length in (64, LONGEST_DELAY):  # most tails are short
            if not len(rows):
                break
            for part in rows.split(VALUES_PER_BATCH // length):
                oldest = self.history.oldest(slot[part], step[part])
                missing = self.history.read(slot[part], step[part], length, oldest).isnan()
                tail[part] = missing.flip(1).cumprod(1).sum(1).minimum(step[part] - oldest).clamp(min=0)
            rows = rows[tail[rows] == length]
        return tail

    def windows(self, slot: Tensor, cutoff: Tensor, now: Tensor, **fields: Tensor) -> Windows:
        """Windows as they look when the series' clocks stand at ``now``; by default with no forecast."""
        nothing = torch.zeros((), device=self.device).expand(len(slot), self.task.horizon, 2)
        defaults = {
            "oldest": self.history.oldest(slot, now),
            "visible": torch.full_like(slot, WHOLE_HISTORY),
            "delay": torch.zeros_like(slot),
            "frozen": nothing[..., 0],
            "spread": nothing,
        }
        return Windows(self.task, self, slot, cutoff, **defaults | self.scales.columns(slot) | fields)

    def latest(self, slot: Tensor) -> Windows:
        """Each series where its clock stands or, if its actuals run late, at the latest of them."""
        known = self.index.peek("known")[slot]
        return self.windows(slot, known - self.delay(slot, known), known)

    def delay(self, slot: Tensor, step: Tensor) -> Tensor:
        """``(rows,)``: the missing tail of a series whose actuals run late. That of any other is a gap."""
        late = self.peek("runs_late")[slot]
        return self.missing_tail(slot, step) * late if late.any() else torch.zeros_like(slot)

    # What ``Windows`` reads.

    def attribute(self, name: str, slot: Tensor) -> Tensor:
        return self.index.peek(name).index_select(0, slot)

    def names(self, slot: Tensor) -> list[str]:
        return [str(key.name) for key in self.keys(slot)]

    def values(self, slot: Tensor, cutoff: Tensor, length: int, oldest: Tensor) -> Tensor:
        return self.history.read(slot, cutoff, length, oldest)

    def true_values(self, slot: Tensor, cutoff: Tensor, length: int, oldest: Tensor) -> Tensor:
        return self.scales.read(slot, cutoff, length, oldest)

    def days(self, slot: Tensor, step: Tensor) -> Tensor:
        if self.grid.unit == "integer":
            return torch.full_like(step, torch.nan, dtype=torch.float64)
        times = self.times(slot.repeat_interleave(step.shape[1]), step.flatten())
        return self.tensor(times.asi8 / DAY).view(step.shape)

    def holidays_in(self, slot: Tensor, step: Tensor, days_later: int) -> Tensor:
        if not self.holidays:
            return torch.zeros_like(step, dtype=torch.float32)
        first, stop = (
            self.days(slot, each).floor().long().cpu().numpy() + days_later for each in (step, step + 1)
        )
        stop = np.maximum(stop, first + 1)
        ids = [key.id for key in self.keys(slot)] if self.holidays.by_id else None
        return self.tensor(self.holidays.count(ids, first, stop))

    def covariates_of(self, windows: Windows, length: int) -> dict[str, Tensor]:
        found = {
            name: self.covariate(name, windows.slot, windows.cutoff, length, windows.oldest)
            for name in self.kept.dynamic
            if name != MASK
        }
        return found | dict(zip(self.kept.static, self.peek("static")[windows.slot].T, strict=True))

    def foreseen(self, windows: Windows) -> Tensor:
        """``(rows, dynamic covariates, horizon)``: the future ones' values ahead; NaN for the past ones."""
        names = self.task.dynamic_covariates
        found = windows.loc.new_full((len(windows), len(names), self.task.horizon), torch.nan)
        for name in self.kept.future:
            found[:, names.index(name)] = self.covariate(
                name, windows.slot, windows.cutoff, 0, windows.oldest
            )
        return found

    def keys(self, slot: Tensor) -> list[SeriesKey]:
        return [self.index.key(each) for each in slot.tolist()]

    def times(self, slot: Tensor, step: Tensor) -> pd.Index:
        times = self.grid.stamps(step.cpu().numpy(), self.attribute("phase", slot).cpu().numpy(), self.zone)
        return times if self.zone is None else times.tz_localize(None)

    def covariate(self, name: str, slot: Tensor, cutoff: Tensor, length: int, oldest: Tensor) -> Tensor:
        ahead = self.task.horizon if name in self.kept.future else 0
        return self.buffers[name].read(slot, cutoff + ahead, length + ahead, oldest)

    def _write_actuals(self, slot: Tensor, step: Tensor, value: Tensor) -> Tensor:
        changed, was_missing = self.history.write(slot, step, value)
        self._note_kinds(slot, step, value)
        self.scales.watch(slot, value)
        if len(changed):
            filled = changed[was_missing]
            self["runs_late"][filled] |= self.attribute("started", filled)
            self.reconsider(changed[~was_missing].unique())
        return changed

    def reconsider(self, slots: Tensor) -> None:
        """Take again what was taken from these series' values, of which some may have been false."""
        self.scales["observations"][slots] = self.scales["observations"][slots].clamp(max=MIN_OBSERVATIONS)
        self["negative_since"][slots] = self["fractional_since"][slots] = -NEVER
        for part in slots.split(1 + VALUES_PER_BATCH // self.history.length) if len(slots) else ():
            end = self.history.peek("end")[part]
            origin = self.history.peek("origin")[part]
            values = self.history.read(part, end, int((end - origin).max()) + 1, origin)
            step = end[:, None] + torch.arange(1 - values.shape[1], 1, device=self.device)
            self._note_kinds(part.repeat_interleave(values.shape[1]), step.flatten(), values.flatten())

    def _note_kinds(self, slot: Tensor, step: Tensor, value: Tensor) -> None:
        self["negative_since"].scatter_reduce_(0, slot, step.where(value < 0, -NEVER), "amin")
        self["fractional_since"].scatter_reduce_(0, slot, step.where(value.frac().abs() > 0, -NEVER), "amin")

    def _write_covariates(
        self, given: CovariateValues, slot: np.ndarray, owner: np.ndarray, requests: Requests
    ) -> list[Tensor]:
        changed = []
        for name, releases in given.dynamic.items():
            begin = releases.rows_through(owner, requests.since)
            request, rows = ranges(begin, releases.rows_through(owner, requests.cutoff) - begin)
            cells = map(self.tensor, (slot[request], releases.step[rows], releases.value[rows]))
            buffer = self.buffers[name]
            ends = buffer.peek("end")
            changed.append(buffer.write(*cells)[0])
            changed.append((buffer.peek("end") > ends).nonzero()[:, 0])  # a forecast may have lacked these
        for name, values in given.static.items():
            held = self["static"][:, self.kept.static.index(name)]
            filled = ~np.isnan(values[owner])
            place = self.tensor(slot[filled])
            value = self.tensor(values[owner[filled]])
            changed.append(place[held[place] != value])
            held[place] = value
        return changed
