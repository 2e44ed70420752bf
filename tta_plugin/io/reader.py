"""From the data that users pass to a feed, under one predictor's arguments."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from ..covariates import Covariates
from ..grid import Grid
from ..keys import SeriesKey
from ..stream.loop import Stream
from .entries import Entries
from .frames import Columns, Frame
from .placing import UNKNOWN, Duplicates, Placing
from .tables import is_table

Source = Frame | Entries


@dataclass(frozen=True)
class Reader:
    columns: Columns
    grid: Grid | None
    """The frequency, if the user gave it."""
    duplicates: Duplicates
    past: tuple[str, ...] | None
    future: tuple[str, ...] | None
    static: tuple[str, ...] | None
    """The covariates that the user named, by kind."""

    def __post_init__(self) -> None:
        if self.duplicates not in get_args(Duplicates):
            raise ValueError(f"duplicates must be one of {get_args(Duplicates)}, not {self.duplicates!r}.")
        if len(set(self.named)) < len(self.named):
            raise ValueError(f"A covariate is named twice among {list(self.named)}.")

    @property
    def named(self) -> tuple[str, ...]:
        return (self.past or ()) + (self.future or ()) + (self.static or ())

    def frame(
        self, table: Any, stream: Stream | None, needed: Covariates | None, future: Any = None
    ) -> Frame:
        def phases(ids: Sequence[Hashable]) -> np.ndarray:
            if stream is None:
                return np.full(len(ids), UNKNOWN)
            return stream.memory.held("phase", [SeriesKey(id) for id in ids], UNKNOWN)

        known = stream.memory.archive.covariates if stream else needed or Covariates()
        columns = replace(self.columns, covariates=self.named + known.dynamic + known.static)
        return Frame(
            table, columns, Placing(self._grid(stream), bool(self.grid), self.duplicates, phases), future
        )

    def entries(self, dataset: Any, stream: Stream | None) -> Entries:
        return Entries(dataset, self._grid(stream))

    def whole_series(self, data: Any, stream: Stream | None, needed: Covariates | None) -> Source:
        """A frame or a GluonTS data set."""
        source = self.frame(data, stream, needed) if is_table(data) else self.entries(data, stream)
        if (isinstance(source, Entries) and not source.entries) or not len(source.feed.step):
            raise ValueError("The data are empty.")
        return source

    def covariates(self, needed: Covariates | None, source: Source) -> Covariates:
        """Those that the base needs; if it takes any, those named, and by default all that are offered."""
        if needed is not None:
            if unused := [name for name in self.named if name not in needed.dynamic + needed.static]:
                raise ValueError(f"The base cannot use the covariates {unused}.")
            return needed
        offered = source.offered()

        def chosen(named: tuple[str, ...] | None, rest: tuple[str, ...]) -> tuple[str, ...]:
            return tuple(name for name in rest if name not in self.named) if named is None else named

        future, static = chosen(self.future, offered.future), chosen(self.static, offered.static)
        past = chosen(self.past, tuple(name for name in offered.dynamic if name not in future))
        labels = tuple(name for name in offered.categorical if name in past + future + static)
        return Covariates(past, future, static, labels)

    def foreseen(self, source: Source) -> tuple[str, ...]:
        """The covariates that this source shows to be known ahead, unless the user said otherwise."""
        if self.future is not None or not isinstance(source, Frame) or source.future is None:
            return ()
        return tuple(name for name in source.future.columns if name not in self.named)

    def _grid(self, stream: Stream | None) -> Grid | None:
        return self.grid if stream is None else stream.memory.archive.grid
