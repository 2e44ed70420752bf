"""The facade: a GluonTS predictor, with data-frame methods, around the one loop."""

import copy
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, Self, TypeAlias

import numpy as np
import pandas as pd
import torch
from gluonts.model.forecast import Forecast
from gluonts.model.predictor import Predictor

from .adapters import AdapterChoice, as_adapters
from .backbones import as_backbone
from .backbones.function import FunctionBackbone
from .backbones.runner import DEFAULT_CONTEXT, Runner
from .combine.bounds import Bounds
from .io.entries import Entries
from .io.frames import Frame
from .io.grid import Grid
from .io.snapshot import restore, snapshot
from .stream.feed import Feed
from .stream.issued import Collector
from .stream.loop import Stream
from .stream.schedule import earliest_replay
from .stream.settings import DECILES, Settings, require_count

Output = Literal["quantiles", "samples"]
Data: TypeAlias = pd.DataFrame | Iterable[Mapping[str, Any]]


class TTAPredictor(Predictor):
    """Makes a frozen forecaster better while it runs, by learning its errors as actuals arrive.

    Parameters
    ----------
    base
        A Chronos-Bolt or Chronos-2 pipeline, or its hub id or folder; ``"seasonal-naive"``; or a torch
        module or function from ``(batch, context_length, channels)`` to ``(batch, prediction_length,
        channels)``. It sees raw units and is never changed.
    adapter
        A name, an ``Adapter`` object, or a list of them. ``"none"`` gives the base's own forecast.
    prediction_length
        By default the horizon of a GluonTS test set, else the base's own. The first call fixes it.
    context_length
        What the base is shown; by default as much as it reads. Adapters may read further back.
    freq
        A pandas frequency, or the step of integer times. By default it is taken from the first data.
    quantile_levels
        By default the nine deciles.
    warmup
        How many past windows of a new series the base replays before the series' first forecast.
    guard
        Whether proposals are weighed by their record. Without it they count equally and in full.
    calibrate
        Whether quantiles move towards their nominal coverage.
    bounds
        ``(low, high)``, either of which may be ``None``. Under ``"auto"``, a series that has never been
        negative is not corrected below zero or the base's own value, whichever is less.
    seed
        For the adapters' initial weights and the draws of a sampling base.
    output
        ``"samples"`` makes ``predict`` return the corrected paths of a sampling base.
    season_length
        The steps in the data's main cycle, if not the frequency's usual one.
    history_length
        How many steps of each series are kept.
    expire_after
        A series is forgotten once the others have run on for at least this many steps without it.
    id_column, timestamp_column, target_column
        Needed unless frames have ``unique_id, ds, y`` or ``item_id, timestamp, target``.
    """

    lead_time = 0

    def __init__(
        self,
        base: Any,
        adapter: AdapterChoice = "blend",
        *,
        prediction_length: int | None = None,
        context_length: int | None = None,
        freq: Any = None,
        quantile_levels: Sequence[float] | None = None,
        warmup: int | Literal["auto"] = "auto",
        guard: bool = True,
        calibrate: bool = True,
        bounds: Bounds = "auto",
        seed: int = 0,
        output: Output = "quantiles",
        season_length: int | None = None,
        history_length: int = 16_384,
        expire_after: int = 10_000,
        id_column: str | None = None,
        timestamp_column: str | None = None,
        target_column: str | None = None,
    ) -> None:
        # Predictor.__init__ is skipped: it only stores a horizon, which may not be known yet.
        lengths = {
            "prediction_length": prediction_length,
            "context_length": context_length,
            "season_length": season_length,
        }
        for name, length in lengths.items():
            if length is not None:
                require_count(name, length)
        levels = (
            DECILES
            if quantile_levels is None
            else tuple(sorted({round(float(level), 9) for level in quantile_levels}))
        )
        bounds = tuple(bounds) if isinstance(bounds, list) else bounds  # type: ignore[unreachable]
        self.settings = Settings(
            as_adapters(adapter), levels, warmup, guard, calibrate, bounds, seed, history_length, expire_after
        )
        self.base, self.output = base, _checked_output(output)
        self._backbone = as_backbone(base)
        self._horizon, self._context_length, self._season = prediction_length, context_length, season_length
        self._columns = (id_column, timestamp_column, target_column)
        self._given_grid = None if freq is None else Grid.of(freq)
        self._grid = self._given_grid
        self._stream: Stream | None = None

    @property
    def prediction_length(self) -> int:
        """The horizon: as fixed by the first call, as given, or the base's own."""
        return self._horizon_for(channels=1)

    @property
    def adapters(self) -> list[str]:
        """What each adapter is and how it runs on this base, such as ``"DBCM (both sides)"``."""
        if self._stream is None:
            return [type(adapter).__name__ for adapter in self.settings.adapters]
        return [adapter.describe(self._stream.task) for adapter in self.settings.adapters]

    def __repr__(self) -> str:
        base = (
            self.base
            if isinstance(self.base, str)
            else getattr(self.base, "__name__", type(self.base).__name__)
        )
        return f"TTAPredictor(base={base}, adapter=[{', '.join(self.adapters) or 'none'}])"

    def predict(
        self, dataset: Iterable[Mapping[str, Any]], *, output: Output | None = None, **kwargs: Any
    ) -> Iterator[Forecast]:
        """Forecast each GluonTS entry from its end, learning in time order on the way.

        Targets are ``(time,)`` or ``(channels, time)``. Forecasts come in input order, each with the
        frozen ``base`` forecast and the ``status`` in its ``info``. Other keywords are ignored.
        """
        samples = _checked_output(output or self.output) == "samples"
        horizon = getattr(getattr(dataset, "test_data", None), "prediction_length", None)
        entries = Entries(dataset, self._grid)
        if not entries.entries:
            return iter(())
        collector = Collector(len(entries.feed.requests), self.settings)
        with self._transaction(entries.grid, entries.feed, horizon) as stream:
            stream.forecast(entries.feed, collector, samples)
        return entries.forecasts(collector.columns, self.settings.quantile_levels)

    def predict_df(
        self, df: pd.DataFrame, *, ids: Iterable[Hashable] | None = None, record: bool = True
    ) -> pd.DataFrame:
        """Learn from the frame's new rows, then forecast each series from its last row.

        Parameters
        ----------
        df
            A long frame: the whole history or only the new rows.
        ids
            The series to forecast, if not those in ``df``.
        record
            If false, the predictor stays as it was.

        Returns
        -------
        The id and time columns, ``cutoff``, ``mean``, one column per quantile level, ``base`` (the
        frozen point forecast) and ``status``.
        """
        frame = Frame(df, self._grid, self._columns)
        with self._transaction(frame.grid, frame.feed, commit=record) as stream:
            feed, others = stream.memory.at_ends(frame.feed, None if ids is None else _as_list(ids))
            if not len(feed.requests):
                raise ValueError("There is nothing to forecast: the frame has no rows and no ids are named.")
            collector = Collector(len(feed.requests), self.settings)
            stream.forecast(feed, collector)
            stream.update(others)
            return frame.layout.table(feed, frame.grid, collector.columns, self.settings.quantile_levels)

    def update(self, df: pd.DataFrame) -> Self:
        """Reveal actuals without forecasting. A NaN is never learned from."""
        frame = Frame(df, self._grid, self._columns)
        with self._transaction(frame.grid, frame.feed) as stream:
            stream.update(frame.feed)
        return self

    def fit(self, data: Data, step: int | None = None) -> Self:
        """Replay past series as prior knowledge, by default about eight times per horizon.

        What is pooled, the guard's record included, serves new series too.
        """
        if step is not None:
            require_count("step", step)
        source = self._read(data)
        with self._transaction(source.grid, source.feed) as stream:
            first, last = source.feed.span
            earliest = np.maximum(
                earliest_replay(first, last, stream.task.context_length), stream.memory.ends(source.feed) + 1
            )
            feed = source.feed.rolling(earliest, last, step or max(1, stream.task.horizon // 8))
            stream.fit(feed)
            stream.update(feed)
        return self

    def reset(self, ids: Iterable[Hashable] | None = None) -> Self:
        """Forget these series, but not what they added to the pool; or, by default, everything."""
        if ids is None:
            self._stream, self._grid = None, self._given_grid
        elif self._stream is not None:
            self._stream.forget(_as_list(ids))
        return self

    def get_state(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Everything learned and pending, as named arrays and a JSON-ready header."""
        if self._stream is None or self._grid is None:
            return {}, {}
        return snapshot(self._stream, self._grid)

    def set_state(self, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> Self:
        """Go on from the ``get_state()`` of a predictor with the same base and arguments."""
        if not header:
            return self.reset()
        grid = Grid(*header["grid"])
        with torch.inference_mode(False):
            stream = self._start(grid, self._horizon or header["horizon"], header["channels"])
            restore(stream, arrays, header)
        self._stream, self._grid = stream, grid
        return self

    def serialize(self, path: Any) -> None:
        raise NotImplementedError("TTAPredictor cannot be written to a folder; use get_state and set_state.")

    @classmethod
    def deserialize(cls, path: Any, **kwargs: Any) -> Predictor:
        raise NotImplementedError("TTAPredictor cannot be read from a folder; use get_state and set_state.")

    @property
    def _fixed_horizon(self) -> int | None:
        return self._horizon if self._stream is None else self._stream.task.horizon

    def _horizon_for(self, channels: int) -> int:
        horizon = self._fixed_horizon or self._backbone.prediction_length
        if horizon is None and isinstance(self._backbone, FunctionBackbone):
            context_length = self._context_length or self._backbone.context_length or DEFAULT_CONTEXT
            return self._backbone.measure_horizon(context_length, channels)
        if horizon is None:
            raise ValueError("This base has no horizon of its own: pass prediction_length to TTAPredictor.")
        return horizon

    def _read(self, data: Data) -> Frame | Entries:
        """Whole series, from a frame or a GluonTS data set."""
        source = (
            Frame(data, self._grid, self._columns)
            if isinstance(data, pd.DataFrame)
            else Entries(data, self._grid)
        )
        if (isinstance(source, Entries) and not source.entries) or not len(source.feed.step):
            raise ValueError("The data are empty.")
        source.feed = source.feed.in_row_order()
        return source

    @contextmanager
    def _transaction(
        self, grid: Grid, feed: Feed, horizon: int | None = None, commit: bool = True
    ) -> Iterator[Stream]:
        """A copy of the stream, which replaces it only if the whole call succeeds."""
        if horizon is not None and self._fixed_horizon not in (None, horizon):
            raise ValueError(
                f"The test set's horizon is {horizon}, but prediction_length is {self._fixed_horizon}."
            )
        with torch.inference_mode(False), torch.no_grad():
            if self._stream is None:
                stream = self._start(grid, horizon or self._horizon_for(feed.channels), feed.channels)
            else:
                stream = copy.deepcopy(self._stream)
            stream.memory.require_same_phases(feed)
            yield stream
        if commit:
            self._stream, self._grid = stream, grid

    def _start(self, grid: Grid, horizon: int, channels: int) -> Stream:
        season = self._season or grid.season
        base = Runner(self._backbone, horizon, self._context_length, season, self.settings.levels, channels)
        return Stream(base, self.settings, grid.cycle)


def _checked_output(output: Output) -> Output:
    if output not in ("quantiles", "samples"):
        raise ValueError(f"output must be 'quantiles' or 'samples', not {output!r}.")
    return output


def _as_list(ids: Any) -> list[Hashable]:
    ids = ids if pd.api.types.is_list_like(ids) else [ids]
    return list(dict.fromkeys(id.item() if isinstance(id, np.generic) else id for id in ids))
