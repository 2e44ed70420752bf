"""The facade: a GluonTS predictor, with data-frame methods, around the one loop."""

import copy
import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from gluonts.model.forecast import Forecast
from gluonts.model.predictor import Predictor

from .adapters import AdapterChoice, Gate, as_adapters
from .arrays import DECILES
from .backbones import Backbone, as_backbone
from .backbones.runner import Runner, context_for
from .combine.bounds import Bounds
from .covariates import Covariates
from .diagnostics import live, retrieval
from .grid import Grid
from .io import saving
from .io.frames import Columns
from .io.placing import Duplicates
from .io.plain import from_plain
from .io.reader import Reader, Source
from .io.recorded import Recorded
from .io.snapshot import restore, snapshot
from .io.tables import is_table
from .stream.feed import Feed
from .stream.issued import Collector
from .stream.loop import Stream
from .stream.schedule import earliest_replay
from .stream.settings import LONGEST_CONTEXT, LONGEST_HORIZON, Settings, require_count

Output = Literal["quantiles", "samples"]
Names = str | Sequence[str] | None


class TTAPredictor(Predictor):
    """Makes a frozen forecaster better while it runs, by learning its errors as actuals arrive.

    Parameters
    ----------
    base
        A Chronos pipeline; a fitted ``NeuralForecast`` or one of its models; a Moirai, TimesFM or Toto model;
        a GluonTS predictor; a hub id or folder; a frame of recorded forecasts, or ``"recorded"`` if all will
        be handed in; ``"seasonal-naive"``; or a torch module or function from ``(batch, context_length,
        channels)`` to ``(batch, prediction_length, channels)``. It sees raw units and is never changed.
    adapter
        A name, an ``Adapter`` object, or a list of them. ``"none"`` gives the base's own forecast.
    prediction_length
        By default the horizon of a GluonTS test set, else the base's own. The first call fixes it.
    context_length
        What the base is shown; by default as much as it reads. Adapters may read further back.
    freq
        A pandas frequency, or the step of integer times. By default it is taken from the first data.
        If it is given, times that jitter around it go to the nearest step.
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
    model
        Which model to use, if a ``NeuralForecast`` or a frame of recorded forecasts holds several.
    output
        ``"samples"`` makes ``predict`` return the corrected paths of a sampling base.
    season_length
        The steps in the data's main cycle, if not the frequency's usual one.
    history_length
        How many steps of each series are kept.
    expire_after
        A series is forgotten once the others have run on for at least this many steps without it.
    max_gap
        The most steps between neighbouring rows of a series. By default five years, or a million steps.
    duplicates
        What becomes of different values for one series and time: ``"error"``, ``"last"`` or ``"mean"``.
    id_column, timestamp_column, target_column
        Needed unless long frames have ``unique_id, ds, y`` or ``item_id, timestamp, target``.
    past_covariates, future_covariates, static_covariates
        For a base that takes any covariates: the columns known up to the cutoff, through the horizon, and
        once per series. By default, further columns are future ones if ``future_df`` has them, else past.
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
        model: str | None = None,
        output: Output = "quantiles",
        season_length: int | None = None,
        history_length: int = 16_384,
        expire_after: int = 10_000,
        max_gap: int | None = None,
        duplicates: Duplicates = "error",
        id_column: Hashable | None = None,
        timestamp_column: Hashable | None = None,
        target_column: Hashable | None = None,
        past_covariates: Names = None,
        future_covariates: Names = None,
        static_covariates: Names = None,
    ) -> None:
        # Predictor.__init__ is skipped: it only stores a horizon, which may not be known yet.
        self._arguments = {name: value for name, value in locals().items() if name not in ("self", "base")}
        for name, most in (
            ("prediction_length", LONGEST_HORIZON),
            ("context_length", LONGEST_CONTEXT),
            ("season_length", LONGEST_HORIZON),
        ):
            if self._arguments[name] is not None:
                require_count(name, self._arguments[name], most=most)
        levels = DECILES if quantile_levels is None else {round(float(level), 9) for level in quantile_levels}
        self.settings = Settings(
            as_adapters(adapter),
            tuple(sorted(levels)),
            warmup,
            guard,
            calibrate,
            tuple(bounds) if isinstance(bounds, list) else bounds,  # type: ignore[unreachable]
            seed,
            history_length,
            expire_after,
            max_gap,
        )
        columns = Columns(id_column, timestamp_column, target_column)
        past, future, static = (
            None if names is None else tuple(_as_list(names))
            for names in (past_covariates, future_covariates, static_covariates)
        )
        self._reader = Reader(
            columns, None if freq is None else Grid.of(freq), duplicates, past, future, static
        )
        self.base, self.output = base, _checked_output(output)
        self._backbone: Backbone
        if is_table(base) or (isinstance(base, str) and base == "recorded"):
            self._backbone = Recorded(None if isinstance(base, str) else base, columns, model)
        else:
            self._backbone = as_backbone(base, model)
        if prediction_length is not None:
            self._backbone.require_horizon(prediction_length)
        self._stream: Stream | None = None
        self._revisions: dict[str, str] = {}

    @property
    def prediction_length(self) -> int:
        """The horizon: as fixed by the first call, as given, or the base's own."""
        return self._horizon_for(channels=1, season=1)

    @property
    def adapters(self) -> list[str]:
        """What each adapter is and how it runs on this base, such as ``"DBCM (both sides)"``."""
        if self._stream is None:
            return [type(adapter).__name__ for adapter in self.settings.adapters]
        return [adapter.describe(self._stream.task) for adapter in self.settings.adapters]

    @property
    def ids(self) -> list[Hashable]:
        """The series that it holds."""
        keys = () if self._stream is None else self._stream.memory.roster.keys
        return list(dict.fromkeys(key.id for key in keys if key is not None))

    def __repr__(self) -> str:
        return (
            f"TTAPredictor(base={saving.name_of(self.base)}, adapter=[{', '.join(self.adapters) or 'none'}])"
        )

    def predict(
        self, dataset: Iterable[Mapping[str, Any]], *, output: Output | None = None, **kwargs: Any
    ) -> Iterator[Forecast]:
        """Forecast each GluonTS entry from its end, learning in time order on the way.

        Targets are ``(time,)`` or ``(channels, time)``. Forecasts come in input order, each with the
        frozen ``base`` forecast and the ``status`` in its ``info``. Other keywords are ignored.
        """
        samples = _checked_output(output or self.output) == "samples"
        horizon = getattr(getattr(dataset, "test_data", None), "prediction_length", None)
        entries = self._reader.entries(dataset, self._stream)
        if not entries.entries:
            return iter(())
        collector = Collector(len(entries.feed.requests), self.settings)
        with self._transaction(entries, horizon) as (stream, feed):
            entries.require_future(stream.memory.archive.covariates, stream.task.horizon)
            stream.forecast(feed, collector, samples)
        return entries.forecasts(collector.columns, self.settings.quantile_levels)

    def predict_df(
        self,
        df: Any,
        future_df: Any = None,
        *,
        ids: Iterable[Hashable] | None = None,
        base_forecast: Any = None,
        record: bool = True,
    ) -> Any:
        """Learn from the frame's new rows, then forecast each series from its last row.

        Parameters
        ----------
        df
            A long or wide frame, pandas or polars: the whole history or only the new rows.
        future_df
            The covariates of the steps to forecast.
        ids
            The series to forecast, if not those in ``df``.
        base_forecast
            A long frame of forecasts made elsewhere, to be used in place of the base's.
        record
            If false, the predictor stays as it was.

        Returns
        -------
        A long frame of the same library: the id and time columns, ``cutoff``, ``mean``, one column per
        quantile level, ``base`` (the frozen point forecast) and ``status``.
        """
        frame = self._reader.frame(df, self._stream, self._backbone.covariates, future_df)
        handed, horizon = None, None
        if base_forecast is not None:
            model = self._arguments["model"] if isinstance(self._backbone, Recorded) else None
            handed = Recorded(base_forecast, self._reader.columns, model)
            horizon = self._fixed_horizon or self._backbone.prediction_length or handed.prediction_length
        with self._transaction(frame, horizon, commit=record) as (stream, feed):
            feed, others = stream.memory.at_ends(feed, None if ids is None else _as_list(ids))
            if not len(feed.requests):
                raise ValueError("There is nothing to forecast: the frame has no rows and no ids are named.")
            collector = Collector(len(feed.requests), self.settings)
            stream.forecast(
                feed, collector, source=None if handed is None else stream.base.with_backbone(handed)
            )
            if handed is None:
                stream.memory.require_future(feed)
            if others is not None:
                stream.update(others)
            return frame.layout.table(feed, frame.grid, collector.columns, self.settings.quantile_levels)

    def update(self, df: Any) -> Self:
        """Reveal actuals without forecasting. A NaN is never learned from."""
        frame = self._reader.frame(df, self._stream, self._backbone.covariates)
        with self._transaction(frame) as (stream, feed):
            stream.update(feed)
        return self

    def fit(self, data: Any, step: int | None = None) -> Self:
        """Replay past series as prior knowledge, by default about eight times per horizon.

        ``data`` is a frame or a GluonTS data set. What is pooled, the guard's record included, serves
        new series too.
        """
        if step is not None:
            require_count("step", step)
        with self._transaction(self._read(data)) as (stream, feed):
            feed = feed.in_row_order()
            first, last = feed.span
            earliest = np.maximum(
                earliest_replay(first, last, stream.task.context_length), stream.memory.ends(feed) + 1
            )
            feed = stream.plan(feed, earliest, last, step or max(1, stream.task.horizon // 8))
            stream.fit(feed)
            stream.update(feed)
        return self

    def reset(self, ids: Iterable[Hashable] | None = None) -> Self:
        """Forget these series, but not what they added to the pool; or, by default, everything."""
        if ids is None:
            self._stream = None
        elif self._stream is not None:
            with torch.inference_mode(False):
                stream = copy.deepcopy(self._stream)
                stream.forget(_as_list(ids))
            self._stream = stream
        return self

    def report(self) -> live.Report:
        """The running errors of the base and the adapted forecast, the weights, and the fallback counts."""
        if self._stream is None:
            raise ValueError("There is nothing to report: this predictor has seen no data.")
        with torch.inference_mode(False), torch.no_grad():
            return live.report(copy.deepcopy(self._stream))

    def neighbours(self, ids: Iterable[Hashable] | None = None) -> pd.DataFrame:
        """The records that RACE finds for the latest forecast of these series, by default all.

        One row per series and neighbour, nearest first: its id as text, its cutoff, its distance, whether it
        was ``kept`` by the screening, and the ``correction`` that it suggests on average.
        """
        return retrieval.neighbours(self._stream, None if ids is None else _as_list(ids))

    @property
    def gate(self) -> Gate:
        """RACE's gate as trained so far, to ``save`` or to pass on as ``RACE(gate=...)``."""
        return retrieval.gate(self._stream)

    def get_state(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Everything learned and pending, as named arrays and a JSON-ready header."""
        arrays, header = ({}, {}) if self._stream is None else snapshot(self._stream)
        return {name: array.copy() for name, array in arrays.items()}, header

    def set_state(self, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> Self:
        """Go on from the ``get_state()`` of a predictor with the same base and arguments."""
        return self._restore({name: array.copy() for name, array in arrays.items()}, header)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write all that is learned and pending, but not the base's weights, to a folder.

        The folder is replaced whole or not at all. Unless ``overwrite`` is set, a state that this predictor
        neither loaded nor saved is not replaced.
        """
        saving.save(self, Path(path), overwrite)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        base: Any = None,
        *,
        on_base_change: Literal["error", "keep_history"] = "error",
        **arguments: Any,
    ) -> Self:
        """Read a saved predictor. A base that was given as a name, hub id or folder loads by itself.

        With ``on_base_change="keep_history"``, a retrained base keeps the series and their past, and each
        warms up again. Further ``arguments`` replace the saved ones of the constructor.
        """
        return saving.load(cls, Path(path), base, on_base_change, arguments)

    def serialize(self, path: Path) -> None:
        self.save(path)
        super().serialize(Path(path))

    @classmethod
    def deserialize(cls, path: Path, **kwargs: Any) -> Self:
        kwargs.pop("device", None)  # GluonTS's own keyword; the adapters follow the base's device
        return cls.load(path, **kwargs)

    @property
    def _fixed_horizon(self) -> int | None:
        return self._arguments["prediction_length"] if self._stream is None else self._stream.task.horizon

    def _horizon_for(self, channels: int, season: int) -> int:
        context_length = context_for(self._backbone, self._arguments["context_length"], season)
        horizon = self._fixed_horizon or self._backbone.own_horizon(context_length, channels)
        if horizon is None:
            raise ValueError("This base has no horizon of its own: pass prediction_length to TTAPredictor.")
        return horizon

    def _with_adapter(self, adapter: AdapterChoice) -> Self:
        """A new predictor with the same base, which is not loaded again."""
        other = copy.copy(self).reset()
        other.settings = replace(self.settings, adapters=as_adapters(adapter))
        return other

    def _read(self, data: Any) -> Source:
        return self._reader.whole_series(data, self._stream, self._backbone.covariates)

    def _restore(
        self, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any], history_only: bool = False
    ) -> Self:
        if not header:
            return self.reset()
        covariates = Covariates(**from_plain(header["covariates"]))
        if history_only and self._backbone.covariates is not None:
            covariates = self._backbone.covariates
        with torch.inference_mode(False):
            stream = self._start(
                self._reader.grid or Grid(*header["frequency"]),
                self._arguments["prediction_length"] or header["prediction_length"],
                header["channels"],
                covariates,
            )
            restore(stream, arrays, header, history_only)
        self._stream = stream
        return self

    @contextmanager
    def _transaction(
        self, source: Source, horizon: int | None = None, commit: bool = True
    ) -> Iterator[tuple[Stream, Feed]]:
        """A copy of the stream, which replaces it only if the whole call succeeds, and the source's feed."""
        if horizon is not None and self._fixed_horizon not in (None, horizon):
            raise ValueError(
                f"The test set's horizon is {horizon}, but prediction_length is {self._fixed_horizon}."
            )
        with torch.inference_mode(False), torch.no_grad():
            if self._stream is None:
                covariates = self._reader.covariates(self._backbone.covariates, source)
                stream = self._start(source.grid, horizon, source.feed.channels, covariates)
            else:
                stream = copy.deepcopy(self._stream)
            archive = stream.memory.archive
            if self._backbone.covariates is None:
                archive.foresee(self._reader.foreseen(source))
            stream.memory.admit_times(source.feed, source.layout.zone)
            yield stream, source.supplied(archive.covariates, stream.task.horizon)
        if commit:
            self._stream = stream

    def _start(self, grid: Grid, horizon: int | None, channels: int, covariates: Covariates) -> Stream:
        backbone, season = self._backbone, self._arguments["season_length"] or grid.season
        horizon = horizon or self._horizon_for(channels, season)
        require_count("prediction_length", horizon, most=LONGEST_HORIZON)
        context_length = context_for(backbone, self._arguments["context_length"], season)
        base = Runner(backbone, horizon, context_length, self.settings.levels, channels)
        return Stream(base, self.settings, grid, season, covariates)


def _checked_output(output: Output) -> Output:
    if output not in ("quantiles", "samples"):
        raise ValueError(f"output must be 'quantiles' or 'samples', not {output!r}.")
    return output


def _as_list(names: Any) -> list[Any]:
    names = [names] if isinstance(names, str) or not isinstance(names, Iterable) else names
    return list(dict.fromkeys(name.item() if isinstance(name, np.generic) else name for name in names))
