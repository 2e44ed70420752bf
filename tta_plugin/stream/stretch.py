"""A run of cutoffs that the base forecasts in one batch: how far it goes, and the learning on the way."""

from collections.abc import Iterator

import numpy as np

from ..adapters import Task, Windows
from ..arrays import NEVER, runs
from ..backbones import Forecast
from ..combine.combiner import Correction
from .corrector import Corrector
from .draft import Draft, uncorrected
from .feed import Requests
from .issued import Issued
from .tape import SLACK

VALUES_PER_STRETCH = 2**22


def most_rows(task: Task) -> int:
    return max(1, VALUES_PER_STRETCH // (task.context_length + task.horizon * len(task.levels)))


def stretch_end(
    corrector: Corrector, requests: Requests, slots: np.ndarray, moments: np.ndarray, start: int, stop: int
) -> int:
    """How far the requests from ``stop`` on can be forecast together with the moment ``start:stop``."""
    memory, roster, step = corrector.memory, corrector.memory.roster, int(requests.cutoff[start])
    end = min(int(np.searchsorted(requests.cutoff, step + SLACK, "right")), start + most_rows(memory.task))
    if end <= stop:
        return stop
    rest = requests[stop:end]
    slot, cutoff = memory.tensor(slots[rest.series]), memory.tensor(rest.cutoff)
    plain = (slot >= 0) & roster["started"][slot] & (memory.latest["cutoff"][slot] != cutoff)
    # Once learners run, a request is stored early only if that changes nothing that they can read:
    # its rows are all new, they push no old ones out, and no series can have expired by then.
    harmless = (rest.since != NEVER) & (cutoff <= roster["known"][slot] + SLACK).cpu().numpy()
    lasting = corrector.settings.expire_after - int(roster.silences().max()) - 2 * corrector.review_period
    harmless &= rest.cutoff <= step + lasting * bool(corrector.adapters)
    joins = plain.cpu().numpy() & ~rest.revises & (harmless | (rest.cutoff <= corrector.quiet_until))
    end = end if joins.all() else stop + int(joins.argmin())
    return int(moments[np.searchsorted(moments, end, "right") - 1])


class Stretch:
    """Windows in time order, among which no series joins or expires and no value is revised.

    Their values are stored already, but learners read only as far as the series' clocks, which move here.
    The learners have run for the first moment. With ``ages``, reviews count towards expiry.
    """

    def __init__(self, corrector: Corrector, windows: Windows, base: Forecast, ages: bool) -> None:
        self.corrector, self.windows, self.base, self.ages = corrector, windows, base, ages
        self.memory = corrector.memory
        self.cutoff = windows.cutoff.cpu().numpy()
        self.moment = runs(windows.cutoff, windows._phase).cpu().numpy()
        self.batches = np.empty((len(windows), len(corrector.schedules)), np.int64)
        self.entered = 0
        """The first row of the latest moment at which learners could run."""

    def __iter__(self) -> Iterator[tuple[slice, Windows, Issued]]:
        """The forecasts, in parts that each have one scale per series."""
        start = 0
        while start < len(self.windows):
            if self.corrector.adapters:
                rows = slice(start, self._steady_until(start))
                draft = Draft(self.windows[rows], self.base[rows], self.memory, self.corrector.combiner)
                issued = draft.issue(self._correct(draft, start), self.corrector.settings.bounds)
                windows = draft.windows[: len(issued.mean)]
            else:
                windows, issued = self.windows, uncorrected(self.base, len(self.windows.task.levels))
            yield slice(start, start + len(windows)), windows, issued
            start += len(windows)
        self._advance(len(self.windows))

    def _steady_until(self, start: int) -> int:
        """Where a review may first change a scale. A wrong guess costs time, but changes no result."""
        review = self.corrector.schedules[-1]
        step = review.closes + self.corrector.review_period if review.learned else review.quiet_until
        if step >= self.cutoff[-1]:
            return len(self.windows)
        due = self.memory.history.needs_scale(self.windows.slot[start:], self.windows.cutoff[start:])
        first = self.cutoff[start:][due.cpu().numpy()].min(initial=self.cutoff[-1] + 1)
        return self._after(max(step, first - 1))

    def _correct(self, draft: Draft, start: int) -> Correction:
        """Walk through the draft, until it ends or a scale changes."""
        corrector, stop, rescalings = self.corrector, start + len(draft), self.memory.history.rescalings
        parts, done, row = list[Correction](), start, start

        def catch_up() -> None:
            nonlocal done
            if done < row:
                rows, batches = slice(done - start, row - start), self.memory.tensor(self.batches[done:row])
                parts.append(corrector.correct(draft.windows[rows], draft.offsets[rows], batches))
                done = row

        while row < stop and rescalings == self.memory.history.rescalings:
            end = min(stop, self._after(corrector.quiet_until))
            self.batches[row:end], row = [schedule.batch for schedule in corrector.schedules], end
            if row < len(self.windows):
                if corrector.changes_at(int(self.cutoff[row])):
                    catch_up()
                self._enter(row)
        catch_up()
        return Correction.join(parts)

    def _enter(self, row: int) -> None:
        """Reveal the moment that starts at this row, and run the learners that are due."""
        corrector, step = self.corrector, int(self.cutoff[row])
        end = int(np.searchsorted(self.moment, self.moment[row], "right"))
        if any(schedule.is_due(step) for schedule in corrector.schedules):
            self._advance(end)
            self.entered = row
            if corrector.learn(step) and self.ages:
                self.memory.roster["age"].add_(corrector.review_period)
        corrector.open_batches(step, lambda: self.memory.on_current_scale(self.windows[row:end]))

    def _advance(self, end: int) -> None:
        rows = slice(self.entered, end)
        self.memory.roster.advance(self.windows.slot[rows], self.windows.cutoff[rows])

    def _after(self, step: int) -> int:
        return int(np.searchsorted(self.cutoff, step, "right"))
