"""Corrects a run of cutoffs whose frozen forecasts were made in one batch, learning on the way."""

from collections.abc import Iterator

import numpy as np

from ..adapters import Windows
from ..arrays import runs
from ..backbones import Forecast
from ..combine.combiner import Correction
from .corrector import Corrector
from .draft import Draft, uncorrected
from .issued import Issued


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
