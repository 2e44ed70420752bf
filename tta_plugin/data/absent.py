"""Tables that have no row where nothing was sold."""

from typing import Literal

import numpy as np

from ..arrays import NEVER, first_true, ranges
from ..config import MOST_FILLED_ROWS, require_count
from .grid import Grid
from .panel import Panel

Absent = Literal["auto", "missing", "zero"]


def refuse_if_zeros_are_left_out(panel: Panel) -> None:
    """The signs are counts that are never zero, many absent rows, and either ones or ragged ends."""
    first, last = panel.span
    steps = int((last - first + 1).sum())
    absent = steps - len(panel.step)
    if absent < max(10, 0.1 * steps):
        return
    values = panel.value[~np.isnan(panel.value)]
    if not len(values) or values.min() < 1 or (values % 1).any():
        return
    if values.min() == 1 or (absent >= 0.2 * steps and last.min() < last.max()):
        raise ValueError(
            f"These counts are never zero, and {absent / steps:.0%} of their steps have no row. If they "
            "had nothing to count, pass absent='zero'. If their values are unknown, pass absent='missing'."
        )


def with_zeros(
    panel: Panel, ends: np.ndarray, last: int | None, grid: Grid, max_gap: int | None
) -> tuple[Panel, np.ndarray]:
    """The panel with a zero for each absent row up to the ``last`` step, and where its own rows are in that.

    Zeros start after ``ends``, each series' last step from earlier calls, or at a new series' first row.
    """
    if last is None:
        last = int(panel.step.max())
        refuse_stray_step(panel.step, int(ends.max()), grid, max_gap)
    begin = np.where(ends == NEVER, panel.span[0], ends + 1)
    added = np.maximum(0, last + 1 - begin)
    require_count("The number of rows with their zeros", int(added.sum()), least=0, most=MOST_FILLED_ROWS)
    is_revision = panel.step < begin[panel.series]
    revisions = np.bincount(panel.series[is_revision], minlength=len(begin))
    counts = revisions + added
    step = ranges(begin - revisions, counts)[1]
    within = np.where(
        is_revision,
        np.arange(len(panel.step)) - panel.offsets[panel.series],
        panel.step - (begin - revisions)[panel.series],
    )
    places = (counts.cumsum() - counts)[panel.series] + within
    step[places] = panel.step
    value = np.zeros(len(step))
    value[places] = panel.value
    return Panel.of_rows(panel.keys, panel.phase, counts, step, value), places


def refuse_stray_step(steps: np.ndarray, held: int, grid: Grid, max_gap: int | None) -> None:
    """One mistyped time would fill every series with zeros up to it. ``held`` is the last earlier step."""
    steps = np.union1d(steps[steps > held], held)
    steps = steps[steps > NEVER]
    gaps = np.diff(steps)
    usual = 3 * gaps[:-3].max(initial=1)
    limit = max_gap or max(usual, grid.steps_in(27), min(24, grid.steps_in(330) or 24))
    if (place := first_true(gaps > limit)) is not None:
        before, after = grid.stamps(steps[place : place + 2], np.zeros(2, np.int64))
        raise ValueError(
            f"No series has a row between {before} and {after}, so all would be zero there. Is a time "
            f"mistyped? If not, pass max_gap={gaps[place]}."
        )
