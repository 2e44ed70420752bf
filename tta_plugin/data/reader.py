"""From the data that users pass to a panel, under one predictor's arguments."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, get_args

import numpy as np
import pandas as pd

from ..arrays import NEVER
from ..notices import warn
from .absent import Absent, refuse_if_zeros_are_left_out, with_zeros
from .columns import Columns
from .covariates import MASK, Covariates
from .entries import Entries
from .frames import Frame
from .grid import Grid
from .panel import SeriesKey
from .placing import UNKNOWN, Duplicates, Placing
from .tables import is_table

Source = Frame | Entries
MOST_UNNAMED = 16
"""The most covariates that adapters read without their being named."""


class Held(Protocol):
    """What earlier calls have fixed."""

    grid: Grid
    zone: str | None
    kept: Covariates

    @property
    def series(self) -> list[SeriesKey]: ...

    def phases(self, ids: Sequence[Hashable]) -> np.ndarray: ...

    def ends(self, keys: Sequence[SeriesKey]) -> np.ndarray: ...


@dataclass(frozen=True)
class Reader:
    columns: Columns
    grid: Grid | None
    """The frequency, if the user gave it."""
    duplicates: Duplicates
    absent: Absent
    max_gap: int | None
    past: tuple[str, ...] | None
    future: tuple[str, ...] | None
    static: tuple[str, ...] | None
    """The covariates that the user named, by kind."""
    needed: Covariates
    """Those that the bases need."""
    takes_any: bool
    """Whether a base reads whichever come."""
    trained: tuple[Columns, ...]
    """The columns that the bases were trained on."""
    last_step: int | None = None
    """If frames are parts of a larger table: that table's."""

    def __post_init__(self) -> None:
        for name, choices in (("duplicates", get_args(Duplicates)), ("absent", get_args(Absent))):
            if getattr(self, name) not in choices:
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")
        if len(set(self.named)) < len(self.named):
            raise ValueError(f"A covariate is named twice among {list(self.named)}.")

    @property
    def named(self) -> tuple[str, ...]:
        return (self.past or ()) + (self.future or ()) + (self.static or ())

    def frame(self, table: Any, held: Held | None, future: Any = None, is_tick: bool = True) -> Frame:
        """Under ``absent="zero"``, a tick also speaks for the series that it has no row of."""
        covariates = self.named + (self.needed if held is None else held.kept).names
        rules = Placing(self.grid, bool(self.grid), self.duplicates, _no_phases)
        if held is not None:
            rules = replace(rules, grid=held.grid, phases=held.phases, zone=held.zone)
        frame = Frame(table, lambda df: replace(self.columns_of(df), covariates=covariates), rules, future)
        panel = frame.panel
        if self.absent == "auto" and held is None:
            refuse_if_zeros_are_left_out(panel)
        elif self.absent == "zero" and (len(panel.step) or self.last_step is not None):
            ends = np.full(len(panel.keys), NEVER)
            if held is not None and is_tick:
                present = set(panel.keys)
                silent = [key for key in held.series if key not in present and key.channel is None]
                panel = panel.with_series(silent, held.phases([key.id for key in silent]))
                ends = held.ends(panel.keys)
            if len(panel.keys):
                frame.panel, frame.places = with_zeros(panel, ends, self.last_step, frame.grid, self.max_gap)
        return frame

    def columns_of(self, df: pd.DataFrame) -> Columns:
        """The columns that the user named or, failing that, that a base was trained on."""
        return self.columns.or_else(self.trained, df.columns)

    def entries(self, dataset: Any, held: Held | None) -> Entries:
        return Entries(dataset, self.grid if held is None else held.grid)

    def whole_series(self, data: Any, held: Held | None) -> Source:
        """A frame or a GluonTS data set."""
        source = self.frame(data, held, is_tick=False) if is_table(data) else self.entries(data, held)
        if (isinstance(source, Entries) and not source.entries) or not len(source.panel.step):
            raise ValueError("The data are empty.")
        return source

    def covariates(self, source: Source, adapters_read: bool) -> Covariates:
        """The ones to keep: those needed or named and, if the base or an adapter takes any, all offered."""
        offered = source.offered()
        masked = Covariates(offered.among((MASK,)).past)
        offered = offered.among(tuple(name for name in offered.names if name != MASK))
        if isinstance(source, Entries):  # the base's own are rows of these fields
            offered = replace(offered, **{kind: () for kind, names in vars(self.needed).items() if names})
        takes_any = self.takes_any or adapters_read
        if not takes_any and (unread := [name for name in self.named if name not in self.needed.names]):
            warn(f"Neither the base nor an adapter reads the covariates {unread}.")

        def chosen(named: tuple[str, ...] | None, rest: tuple[str, ...]) -> tuple[str, ...]:
            if named is not None:
                return named
            return tuple(name for name in rest if takes_any and name not in self.named)

        future = chosen(self.future, offered.future)
        static = chosen(self.static, offered.static)
        past = chosen(self.past, tuple(name for name in offered.dynamic if name not in future))
        labels = tuple(
            name for name in offered.categorical if name in past + future + static + self.needed.names
        )
        kept = self.needed.joined(Covariates(past, future, static, labels))
        optional = self.optional(kept)
        if len(optional) > MOST_UNNAMED:
            warn(
                f"The adapters leave {len(optional)} further columns unread, as they are more than "
                f"{MOST_UNNAMED}. Name those that matter with future_covariates=... and past_covariates=..."
            )
            kept = kept.among(tuple(name for name in kept.names if name not in optional))
        return kept.joined(masked)

    def read_by_bases(self, kept: Covariates) -> Covariates:
        return kept if self.takes_any else self.needed

    def optional(self, kept: Covariates) -> tuple[str, ...]:
        """Those that neither the user nor the base asked for. It is no error if they go missing."""
        if self.takes_any:
            return kept.among((MASK,)).names
        return tuple(name for name in kept.names if name not in self.named + self.needed.names)

    def unused(self, frame: Frame, kept: Covariates) -> list[Hashable]:
        """The columns of its future frame that nothing reads, unless the user has named those to read."""
        if frame.future is None or (self.future and kept.future):
            return []
        read = (*frame.id_columns, *frame.targets, *kept.future, *kept.static)
        return [name for name in frame.future.columns if name not in (*read, *frame.future_time_columns)]

    def foreseen(self, source: Source) -> tuple[str, ...]:
        """The covariates that this source shows to be known ahead, unless the user or base said otherwise."""
        if self.future is not None or not isinstance(source, Frame) or source.future is None:
            return ()
        fixed = self.named + self.needed.dynamic
        return tuple(name for name in source.future.columns if name not in fixed)


def _no_phases(ids: Sequence[Hashable]) -> np.ndarray:
    return np.full(len(ids), UNKNOWN)
