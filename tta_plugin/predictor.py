"""The facade: a GluonTS predictor, with data-frame methods, around the one loop."""

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from threading import RLock
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import torch
from gluonts.model.forecast import Forecast
from gluonts.model.predictor import Predictor

from .adapters import AdapterChoice, Gate, as_adapters, flattened
from .arrays import DECILES
from .backbones import Backbone
from .backbones.several import handed_in, name_of, named_bases
from .config import LONGEST_CONTEXT, LONGEST_HORIZON, Bounds, Settings, require_count
from .data.absent import Absent
from .data.calendar import Holidays
from .data.columns import Columns
from .data.covariates import MASK, Covariates
from .data.grid import Grid
from .data.hierarchy import Links, links_of
from .data.panel import Panel
from .data.placing import Duplicates
from .data.reader import Reader, Source
from .data.tables import to_pandas
from .data.times import require_zone
from .diagnostics import live, retrieval
from .notices import warn
from .persistence import checkpoint, folder, migrations, provenance
from .persistence.lineage import Lineage
from .persistence.plain import from_plain, is_same, require_known, to_plain
from .plan import Plan
from .scores import FORECASTS
from .state import transaction
from .stream import loop
from .stream.results import DEFAULT_SAMPLES, Output, Wanted, collect
from .stream.store import SeriesStore
from .stream.stream import Stream
from .stream.validation import check_requests, check_rows

Names = str | Sequence[str] | None


class TTAPredictor(Predictor):
    """Makes a frozen forecaster better while it runs, by learning its errors as actuals arrive.

    A call commits whole or not at all, and calls from several threads take turns.

    Parameters
    ----------
    base
        A Chronos pipeline; a ``StatsForecast``, or a fitted ``NeuralForecast`` or ``MLForecast``; a Moirai,
        TimesFM, TinyTimeMixer or Toto model; a GluonTS predictor; a hub id or folder; a frame of recorded
        forecasts, or ``"recorded"`` if all will be handed in; ``"seasonal-naive"``; or a torch module or
        function from ``(batch, context_length, channels)`` to ``(batch, prediction_length, channels)``. It
        sees raw units and is never changed. A list of these, or a dict by name, gives several bases, which
        the guard weighs. The first is the reference: it fills the ``base`` column, and gains are measured
        against it.
    adapter
        A name, an ``Adapter`` object, or a list of them. ``"none"`` gives the base's own forecast, or the
        mix of several bases.
    prediction_length
        By default the horizon of a GluonTS test set, else the base's own. The first call fixes it.
    lead_time
        The steps between the cutoff and the first one that is forecast, as in GluonTS. A base that skips
        some by itself sets it.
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
        negative stays at or above zero, and one that saturates at or below its ceiling.
    counts
        Whether quantiles are whole numbers. Under ``"auto"``, they are if the series' values all have been.
    seed
        For the adapters' initial weights and the draws of a sampling base.
    model
        Which model to use, or a list of them, if a ``NeuralForecast``, ``StatsForecast``, ``MLForecast`` or
        frame of recorded forecasts holds several.
    output
        ``"samples"`` makes ``predict`` return joint paths.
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
    absent
        What a step without a row is: ``"missing"``, or ``"zero"``, under which every series runs to the
        frame's last time. ``"auto"`` is missing, but asks if the table looks as if its zeros were left out.
    id_column, timestamp_column, target_column
        Needed unless long frames have ``unique_id, ds, y`` or ``item_id, timestamp, target``. Each may be a
        list.
    date_format
        How times are written, if that is ambiguous: such as ``"%d/%m/%Y"``, ``"unix"`` or ``"steps"``.
    timezone
        The zone of times that have none. Other times are converted to it.
    past_covariates, future_covariates, static_covariates
        The columns known up to the cutoff, through the horizon, and once per series. If the base or an
        adapter takes any, further columns are by default future ones if ``future_df`` has them, else past.
    holidays
        For the adapters: a country or subdivision such as ``"AU-VIC"``, a list of dates, or a mapping from
        id to either.
    hierarchy
        A mapping from id to parent id, or a summing frame as in hierarchicalforecast. Means and paths then
        add up.
    autocast
        Whether a pretrained transformer runs in bfloat16, on a device where that is faster.
    """

    def __init__(
        self,
        base: Any,
        adapter: AdapterChoice = "blend",
        *,
        prediction_length: int | None = None,
        lead_time: int = 0,
        context_length: int | None = None,
        freq: Any = None,
        quantile_levels: Sequence[float] | None = None,
        warmup: int | Literal["auto"] = "auto",
        guard: bool = True,
        calibrate: bool = True,
        bounds: Bounds = "auto",
        counts: bool | Literal["auto"] = "auto",
        seed: int = 0,
        model: Names = None,
        output: Output = "quantiles",
        season_length: int | None = None,
        history_length: int = 16_384,
        expire_after: int = 10_000,
        max_gap: int | None = None,
        duplicates: Duplicates = "error",
        absent: Absent = "auto",
        id_column: Hashable | list[Hashable] = None,
        timestamp_column: Hashable | list[Hashable] = None,
        target_column: Hashable | list[Hashable] = None,
        date_format: str | None = None,
        timezone: str | None = None,
        past_covariates: Names = None,
        future_covariates: Names = None,
        static_covariates: Names = None,
        holidays: Any = None,
        hierarchy: Any = None,
        autocast: bool = False,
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
        require_count("lead_time", lead_time, least=0, most=LONGEST_HORIZON)
        levels = DECILES if quantile_levels is None else {round(float(level), 9) for level in quantile_levels}
        self.settings = Settings(
            as_adapters(adapter),
            _presets(adapter),
            tuple(sorted(levels)),
            warmup,
            guard,
            calibrate,
            tuple(bounds) if isinstance(bounds, list) else bounds,  # type: ignore[unreachable]
            counts,
            seed,
            history_length,
            expire_after,
            max_gap,
            Holidays(holidays).argument,
            links_of(hierarchy),
        )
        if self.settings.holidays and not self._adapters_read_covariates:
            warn("No adapter reads holidays: add 'blend' or 'network' to adapter=...")
        self.base = base
        self.output = Wanted(output).output
        zone = timezone and require_zone(timezone)
        columns = Columns(id_column, timestamp_column, target_column, date_format=date_format, timezone=zone)
        taken = {
            *FORECASTS,
            "guard",
            "bounds",
            "hierarchy",
            *(type(each).__name__ for each in self.settings.adapters),
        }
        self._bases = named_bases(base, model, columns, taken)
        backbones = [each.backbone for each in self._bases]
        if autocast and not any(backbone.trunk for backbone in backbones):
            warn("autocast has no effect on this base: it serves Chronos, Moirai, TimesFM 2.5 and Toto.")
        for backbone in backbones if prediction_length is not None else ():
            backbone.require_horizon(prediction_length or 0)
        self._arguments["hierarchy"] = self.settings.hierarchy
        own_links = next((each.hierarchy for each in backbones if each.hierarchy), ())
        self.settings = replace(self.settings, hierarchy=self.settings.hierarchy or own_links)
        grid = None if freq is None else Grid.of(freq)
        past, future, static = (
            None if names is None else tuple(_as_list(names))
            for names in (past_covariates, future_covariates, static_covariates)
        )
        self.reader = Reader(
            replace(columns, mask=next((each.mask_column for each in backbones if each.mask_column), None)),
            grid,
            duplicates,
            absent,
            max_gap,
            past,
            future,
            static,
            needed=Covariates.of_all([each.covariates for each in backbones if each.covariates is not None]),
            takes_any=any(each.covariates is None for each in backbones),
            trained=tuple(each.columns for each in backbones),
        )
        self._arguments |= {
            "adapter": flattened(adapter),
            "freq": grid and grid.freq,
            "quantile_levels": self.settings.quantile_levels,
            "holidays": self.settings.holidays,
            "past_covariates": past,
            "future_covariates": future,
            "static_covariates": static,
        }
        self._stream: Stream | None = None
        self._revisions = folder.Revisions()
        self._lock = RLock()

    @property
    def prediction_length(self) -> int:
        """The horizon: as fixed by the first call, as given, or the base's own."""
        return self._plan.horizon(self.reader.grid, channels=1, season=1)

    @property
    def lead_time(self) -> int:
        """The steps that are skipped before the horizon: as given, or the base's own."""
        return self._plan.lead_time_on(self.reader.grid)

    @property
    def adapters(self) -> list[str]:
        """What each adapter is and how it runs on this base, such as ``"DBCM (both sides)"``."""
        if self._stream is None:
            return [type(adapter).__name__ for adapter in self.settings.adapters]
        return [adapter.describe(self._stream.task) for adapter in self.settings.adapters]

    @property
    def bases(self) -> list[str]:
        """The names of the bases, as reports show them."""
        return [each.name for each in self._bases]

    @property
    def ids(self) -> list[Hashable]:
        """The series that it holds."""
        with self._lock:
            keys = () if self._stream is None else self._stream.store.index.keys
        return list(dict.fromkeys(key.id for key in keys if key is not None))

    def __repr__(self) -> str:
        adapters = ", ".join(self.adapters) or "none"
        base = f"[{', '.join(self.bases)}]" if len(self._bases) > 1 else name_of(self._bases[0].given)
        return f"TTAPredictor(base={base}, adapter=[{adapters}])"

    def predict(
        self,
        dataset: Iterable[Mapping[str, Any]],
        *,
        output: Output | None = None,
        num_samples: int | None = None,
        **kwargs: Any,
    ) -> Iterator[Forecast]:
        """Forecast each GluonTS entry from its end, learning in time order on the way.

        Targets are ``(time,)`` or ``(channels, time)``. Forecasts come in input order, each with the
        frozen ``base`` forecast and the ``status`` in its ``info``. With ``output="samples"``, a base that
        samples keeps its own paths unless ``num_samples`` is given. Other keywords are ignored.
        """
        wanted = Wanted(output or self.output, num_samples)
        with self._lock:
            entries = self.reader.entries(dataset, self._store)
            if not entries.entries:
                return iter(())
            with self.transaction(entries, self._plan.test_horizon(dataset, entries.grid)) as (stream, panel):
                entries.require_future(self.reader.read_by_bases(stream.store.kept), stream.task.horizon)
                check_requests(stream, panel, needs_future=False)
                answers = loop.forecast(stream, panel, samples=wanted.samples and num_samples is None)
                columns = collect(answers, len(panel.requests), stream, wanted)
        return entries.forecasts(columns, self.settings.quantile_levels, stream.task.lead_time)

    def predict_df(
        self,
        df: Any,
        future_df: Any = None,
        *,
        ids: Iterable[Hashable] | None = None,
        base_forecast: Any = None,
        record: bool = True,
        output: Output = "quantiles",
        num_samples: int = DEFAULT_SAMPLES,
        cumulative: bool = False,
        explain: bool = False,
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
            A long frame of forecasts made elsewhere, to be used in place of the base's; among several bases,
            in place of those that it has columns for.
        record
            If false, the predictor stays as it was.
        output, num_samples
            ``"samples"`` gives so many joint paths, in the columns ``sample`` and ``value``.
        cumulative
            Whether to forecast the running total from the first step forecast.
        explain
            Whether to add a column ``effect_<name>`` for each expert and later step. They sum to
            ``mean - base``.

        Returns
        -------
        A long frame of the same library: the id and time columns, ``cutoff``, ``mean``, one column per
        quantile level, ``base`` (the frozen point forecast) and ``status``.
        """
        wanted = Wanted(output, num_samples, cumulative, explain)
        with self._lock:
            frame = self.reader.frame(df, self._store, future_df)
            handed = {}
            horizon = None
            if base_forecast is not None:
                table = to_pandas(base_forecast)
                handed = handed_in(table, self._bases, self.reader.columns_of(table))
                horizon = self._plan.handed_horizon(handed)
            with self.transaction(frame, horizon, commit=record) as (stream, panel):
                panel, others = stream.store.at_ends(panel, None if ids is None else _as_list(ids))
                check_requests(
                    stream, panel, len(handed) < len(self._bases), self.reader.optional(stream.store.kept)
                )
                if unused := self.reader.unused(frame, stream.store.kept):
                    warn(f"No base or adapter reads the columns {unused} of future_df.")
                answers = loop.forecast(stream, panel, stream.bases.with_backbones(handed), afresh=explain)
                columns = collect(answers, len(panel.requests), stream, wanted)
                if others is not None:
                    stream.update(others)
                levels = self.settings.quantile_levels
                return frame.layout.table(panel, frame.grid, columns, levels, stream.task.lead_time)

    def update(self, df: Any) -> Self:
        """Reveal actuals without forecasting. A NaN is not learned from, but a value that replaces it is."""
        with self._lock, self.transaction(self.reader.frame(df, self._store)) as (stream, panel):
            stream.update(panel)
        return self

    def fit(self, data: Any, step: int | None = None) -> Self:
        """Replay past series as prior knowledge, by default about eight times per horizon.

        ``data`` is a frame or a GluonTS data set. What is pooled, the guard's record included, serves
        new series too.
        """
        if step is not None:
            require_count("step", step)
        with self._lock, self.transaction(self.read(data)) as (stream, panel):
            loop.fit(stream, panel, step)
        return self

    def reset(self, ids: Iterable[Hashable] | None = None) -> Self:
        """Forget these series, but not what they added to the pool; or, by default, everything."""
        with self._lock:
            if ids is None:
                self._stream = None
            elif (stream := self._stream) is not None:
                with self._changing(stream):
                    stream.remove_series(
                        stream.store.tensor(stream.store.index.slots_of(_as_list(ids))).long()
                    )
        return self

    def report(self, metric: str = "mse") -> live.Report:
        """The running errors of the base and the adapted forecast, the weights, and the fallback counts.

        Each series' gain is in this ``metric``.
        """
        with self._lock:
            if self._stream is None:
                raise ValueError("There is nothing to report: this predictor has seen no data.")
            with self._changing(self._stream, commit=False):
                return live.report(self._stream, metric)

    def neighbours(self, ids: Iterable[Hashable] | None = None) -> pd.DataFrame:
        """The records that RACE finds for the latest forecast of these series, by default all.

        One row per series and neighbour, nearest first: its id as text, its cutoff, its distance, whether it
        was ``kept`` by the screening, and the ``correction`` that it suggests on average.
        """
        with self._lock:
            return retrieval.neighbours(self._stream, None if ids is None else _as_list(ids))

    @property
    def gate(self) -> Gate:
        """RACE's gate as trained so far, to ``save`` or to pass on as ``RACE(gate=...)``."""
        with self._lock:
            return retrieval.gate(self._stream)

    def get_state(self) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Everything learned and pending, as named arrays and a JSON-ready header."""
        with self._lock:
            arrays, header = ({}, {}) if self._stream is None else checkpoint.snapshot(self._stream)
            return {name: array.copy() for name, array in arrays.items()}, header

    def set_state(self, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> Self:
        """Go on from the ``get_state()`` of a predictor with the same base and arguments."""
        return self._restore({name: array.copy() for name, array in arrays.items()}, header)

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write all that is learned and pending, but not the base's weights, to a folder.

        The state in the folder is replaced whole or not at all. Unless ``overwrite`` is set, one that this
        predictor neither loaded nor saved is not replaced.
        """
        with self._lock:
            stream = self._stream
            arrays, stream_header = ({}, {}) if stream is None else checkpoint.snapshot(stream)
            bases = provenance.describe(self.base, self._bases, stream)
            header = {"bases": bases, "arguments": to_plain(self._arguments), "stream": stream_header}
            replaces = None if overwrite else self._revisions.of(Path(path))
            revision = folder.write(Path(path), arrays, header, replaces)
            self._revisions = self._revisions.saved(Path(path), revision)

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

        A ``base`` with more or fewer members than were saved keeps what was learned about the others. So does
        one with a retrained member, given ``on_base_change="keep_history"``. If no member is left, that keeps
        the series and their past, and each warms up again. Further ``arguments`` replace the saved ones of
        the constructor.
        """
        if on_base_change not in ("error", "keep_history"):
            raise ValueError(f"on_base_change must be 'error' or 'keep_history', not {on_base_change!r}.")
        arrays, header = folder.read(Path(path))
        if "shards" in header:
            raise folder.StateError(f"{path} holds shards: open it with ShardedPredictor.load.")
        saved = (
            migrations.upgrade_arguments(header["arguments"])
            if header["format"] == 1
            else header["arguments"]
        )
        require_known(saved, TTAPredictor)
        kept = {name: from_plain(value) for name, value in saved.items() if name not in arguments}
        entries = provenance.saved_bases(header)
        predictor = cls(provenance.reloaded(entries) if base is None else base, **kept, **arguments)
        predictor._revisions = folder.Revisions(header["revision"])
        if not header["stream"]:
            return predictor
        channels = header["stream"]["channels"]
        lineage = provenance.lineage(entries, predictor._bases, channels, refuse=on_base_change == "error")
        predictor._restore(arrays, header["stream"], lineage)
        shaping = (name for name in ("bounds", "counts", "hierarchy") if name in arguments)
        if predictor._stream and any(
            not is_same(saved.get(name, ()), predictor._arguments[name]) for name in shaping
        ):
            predictor._stream.cache["revised"].fill_(True)  # so that a repeated forecast is made afresh
        return predictor

    def serialize(self, path: Path) -> None:
        self.save(path)
        super().serialize(Path(path))

    @classmethod
    def deserialize(cls, path: Path, **kwargs: Any) -> Self:
        kwargs.pop("device", None)  # GluonTS's own keyword; the adapters follow the base's device
        return cls.load(path, **kwargs)

    def copy(self, adapter: AdapterChoice | None = None) -> Self:
        """A predictor on the same base, with all that is learned; or with ``adapter``, from scratch."""
        with self._lock:
            other = object.__new__(type(self))
            other.__setstate__(self.__getstate__())
            if adapter is None:
                return other._restore(*self.get_state())
        other.settings = replace(self.settings, adapters=as_adapters(adapter), presets=_presets(adapter))
        other._arguments = self._arguments | {"adapter": flattened(adapter)}
        return other.reset()

    __copy__ = copy

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lock": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__ = attributes | {"_lock": RLock()}

    @property
    def backbones(self) -> list[Backbone]:
        return [each.backbone for each in self._bases]

    def prepare(self, df: Any, future_df: Any = None) -> Self:
        """Fix the calendar, the horizon and the covariates from these rows, but keep none of them."""
        with self._lock, self.transaction(self.reader.frame(df, self._store, future_df)):
            return self

    def for_shard(self, hierarchy: Links, last_step: int | None) -> Self:
        """Make a new predictor serve part of a panel: with that part's links, and the whole's last step."""
        self.settings = replace(self.settings, hierarchy=hierarchy)
        self.reader = replace(self.reader, last_step=last_step)
        return self

    def read(self, data: Any) -> Source:
        """Whole series, as a frame or a GluonTS data set, under this predictor's arguments."""
        return self.reader.whole_series(data, self._store)

    @contextmanager
    def transaction(
        self, source: Source, horizon: int | None = None, commit: bool = True
    ) -> Iterator[tuple[Stream, Panel]]:
        """The stream and the source's checked panel. What the block changes lasts only if it succeeds."""
        stream = self._stream
        if stream is None:
            covariates = self.reader.covariates(source, self._adapters_read_covariates)
            stream = self._start(source.grid, horizon, source.panel.channels, covariates)
        with self._changing(stream, commit):
            stream.store.kept = kept = stream.store.kept.known_ahead(self.reader.foreseen(source))
            stream.store.period_freqs = source.period_freqs
            check_rows(stream, source.panel, source.layout.zone)
            yield stream, source.supplied(kept, stream.task.horizon, self.reader.optional(kept))
        if commit:
            self._stream = stream

    @contextmanager
    def _changing(self, stream: Stream, commit: bool = True) -> Iterator[None]:
        with torch.inference_mode(False), torch.no_grad(), transaction([*stream.components.values()], commit):
            yield

    @property
    def _adapters_read_covariates(self) -> bool:
        return any(adapter.reads_covariates for adapter in self.settings.adapters)

    @property
    def _plan(self) -> Plan:
        given = {field.name: self._arguments[field.name] for field in fields(Plan) if field.name != "bases"}
        if (stream := self._stream) is not None:  # the first call has fixed these
            given |= {"prediction_length": stream.task.prediction_length, "lead_time": stream.task.lead_time}
        return Plan(self._bases, **given)

    @property
    def _store(self) -> SeriesStore | None:
        return None if self._stream is None else self._stream.store

    def _restore(
        self, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any], lineage: Lineage | None = None
    ) -> Self:
        if not header:
            return self.reset()
        arrays, header = migrations.upgrade(arrays, header)
        covariates = Covariates(**from_plain(header["covariates"]))
        history_only = lineage is not None and not lineage.keeps_any
        if history_only and not self.reader.takes_any:  # the new bases may need others
            covariates = self.reader.needed.joined(covariates.among((*self.reader.named, MASK)))
        elif lineage is not None and not lineage.is_unchanged:
            covariates = covariates.joined(self.reader.needed).known_ahead(self.reader.needed.future)
        with self._lock, torch.inference_mode(False), torch.no_grad():
            stream = self._start(
                self.reader.grid or Grid(*header["frequency"]),
                self._arguments["prediction_length"] or header["prediction_length"],
                header["channels"],
                covariates,
                None if history_only else header.get("warms_up", False),
                self._arguments["lead_time"] or header["lead_time"],
            )
            checkpoint.restore(stream, arrays, header, lineage)
            self._stream = stream
        return self

    def _start(
        self,
        grid: Grid,
        horizon: int | None,
        channels: int,
        covariates: Covariates,
        warms_up: bool | None = None,
        lead_time: int | None = None,
    ) -> Stream:
        """A saved stream says whether it began with a warm-up, as that shapes what its adapters hold."""
        warms_up = bool(self.settings.warmup) if warms_up is None else warms_up
        with torch.inference_mode(False), torch.no_grad():
            return self._plan.start(self.settings, grid, horizon, channels, covariates, warms_up, lead_time)


def _presets(adapter: AdapterChoice) -> tuple[str, ...]:
    return tuple(item for item in flattened(adapter) if isinstance(item, str))


def _as_list(names: Any) -> list[Any]:
    names = [names] if isinstance(names, str) or not isinstance(names, Iterable) else names
    return list(dict.fromkeys(name.item() if isinstance(name, np.generic) else name for name in names))
