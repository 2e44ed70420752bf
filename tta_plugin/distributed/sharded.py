"""A panel that is too large for one process, split by id among whole predictors."""

import copy
import os
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path
from threading import RLock
from typing import Any, Self

import numpy as np
import pandas as pd
import ray

from ..adapters import AdapterChoice
from ..arrays import NEVER
from ..config import MOST_SHARDS, require_count
from ..data.absent import refuse_stray_step
from ..data.grid import Grid
from ..data.tables import columns_named, to_pandas
from ..data.times import read_times
from ..diagnostics.joining import joined_reports, joined_results, joined_tables
from ..diagnostics.live import Report
from ..diagnostics.result import BacktestResult
from ..notices import warn
from ..persistence import folder
from ..persistence.plain import from_plain, to_plain
from ..predictor import TTAPredictor
from . import tasks
from .cluster import RETRIES, connect, require_resources
from .replicas import CPU
from .splitting import ROWS_PER_PIECE, Splitter, leaders_of, pieces_of

Pieces = list[list[ray.ObjectRef]]
"""For each shard, the parts of its table."""


class ShardedPredictor:
    """Has the frame methods of ``TTAPredictor``. Each shard learns from its own series alone.

    Where a method takes a frame, it also takes the path of a parquet file or folder that the workers can
    read. A call commits whole or not at all, and a shard whose worker dies is run again.

    Parameters
    ----------
    base, adapter, arguments
        As for ``TTAPredictor``.
    shards
        How many predictors. It is fixed for the life of the state, and may be far more than the workers.
    groups
        A mapping from id to any label. Series with one label share a shard, as do those of a hierarchy.
    resources
        For each running shard, such as ``{"num_cpus": 4}`` or ``{"num_gpus": 1}``. By default one CPU.
    """

    _states: list[ray.ObjectRef]
    """Each shard's ``get_state()``; none before the first call."""
    _revisions: folder.Revisions
    _lock: RLock

    def __init__(
        self,
        base: Any,
        adapter: AdapterChoice = "blend",
        *,
        shards: int,
        groups: Mapping[Hashable, Hashable] | None = None,
        resources: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> None:
        require_count("shards", shards, most=MOST_SHARDS)
        template = TTAPredictor(base, adapter, **arguments)
        self._set_up(template, shards, leaders_of(template.settings.hierarchy, groups or {}), resources)

    def __repr__(self) -> str:
        return f"Sharded{repr(self._template).removeprefix('TTA')[:-1]}, shards={self.shards})"

    @property
    def shards(self) -> int:
        return self._splitter.shards

    def predict_df(
        self,
        df: Any,
        future_df: Any = None,
        *,
        ids: Iterable[Hashable] | None = None,
        base_forecast: Any = None,
        **options: Any,
    ) -> Any:
        """The result comes shard by shard."""
        wanted = None if ids is None else [ids] if isinstance(ids, str) else list(ids)
        tables = {"df": df, "future_df": future_df, "base_forecast": base_forecast}
        with self._lock:
            states, answers = self._run(tasks.predict, tables, ids=wanted, **options)
            _require_known(wanted or [], [found for _, found in answers])
            if not answers:
                raise ValueError("There is nothing to forecast: the frame has no rows and no ids are named.")
            self._states = states if options.get("record", True) else self._states
        return joined_tables([table for table, _ in answers])

    def update(self, df: Any) -> Self:
        with self._lock:
            self._states = self._run(tasks.update, {"df": df})[0]
        return self

    def reset(self, ids: Iterable[Hashable]) -> Self:
        """Forget these series."""
        wanted = [ids] if isinstance(ids, str) else list(ids)
        with self._lock:
            states, found = self._run(tasks.reset, {}, ids=wanted) if self._states else ([], [])
            _require_known(wanted, found)
            self._states = states
        return self

    def backtest(self, data: Any, **options: Any) -> BacktestResult:
        """As ``tta_plugin.backtest``. The result's ``predictor`` is a sharded one."""
        other = copy.copy(self)
        other._lock = RLock()
        other._states, answers = self._run(tasks.score, {"df": data}, **options)
        results = [answer for answer in answers if isinstance(answer, BacktestResult)]
        if not results:
            raise answers[0] if answers else ValueError("The data are empty.")
        return joined_results(results, other)

    def report(self, metric: str = "mse") -> Report:
        if not self._states:
            raise ValueError("There is nothing to report: this predictor has seen no data.")
        return joined_reports(self._run(tasks.report, {}, metric=metric)[1])

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write a folder with an ordinary state for each shard. One at a time passes through this process."""
        path = Path(path)
        path.mkdir(parents=True, exist_ok=True)
        with self._lock, folder.locked(path):
            replaces = None if overwrite else self._revisions.of(path)
            folder.require_revision(path, replaces)
            revisions = []
            for number in range(self.shards if self._states else 1):
                predictor = self._template.copy()
                if self._states:
                    predictor.set_state(*ray.get(self._states[number]))
                predictor.save(_shard_folder(path, number), overwrite=True)
                revisions.append(folder.read_header(_shard_folder(path, number))["revision"])
            leaders = to_plain(list(self._splitter.leaders.items()))
            header = {"shards": self.shards, "leaders": leaders, "revisions": revisions}
            self._revisions = self._revisions.saved(path, folder.write(path, {}, header, replaces))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        base: Any = None,
        *,
        resources: dict[str, Any] | None = None,
        **arguments: Any,
    ) -> Self:
        """As ``TTAPredictor.load``."""
        path = Path(path)
        self = object.__new__(cls)
        with folder.locked(path):
            header = folder.read(path)[1]
            if "shards" not in header:
                raise folder.StateError(f"{path} holds one predictor: open it with TTAPredictor.load.")
            for number in range(len(header["revisions"])):
                predictor = TTAPredictor.load(_shard_folder(path, number), base, **arguments)
                state = predictor.get_state()
                if number == 0:
                    base = predictor.base
                    self._set_up(
                        predictor.reset(), header["shards"], dict(from_plain(header["leaders"])), resources
                    )
                self._states += [ray.put(state)] if state[1] else []
        self._revisions = folder.Revisions(header["revision"])
        return self

    def _set_up(
        self, template: TTAPredictor, shards: int, leaders: dict[Hashable, Hashable], resources: Any
    ) -> None:
        if shards > 1 and any(backbone.channels for backbone in template.backbones):
            raise ValueError(
                "This base forecasts all its series together, so they cannot be split into shards."
            )
        self._template = template
        self._splitter = Splitter(shards, template.reader.columns, leaders)
        self._links: list[list[Any]] = [[] for _ in range(shards)]
        for link in template.settings.hierarchy:
            self._links[self._splitter.shard_of(link[0])].append(link)
        if any(
            self._splitter.shard_of(one) != self._splitter.shard_of(other)
            for one, other in template.settings.hierarchy
        ):
            raise ValueError(
                "This hierarchy links series that lie in different shards. Start a new predictor."
            )
        connect()
        self._options = require_resources(1, resources or {}) | {"max_retries": RETRIES, "max_calls": 0}
        self._shipped = ray.put(_on_cpu(template))
        self._states = []
        self._revisions = folder.Revisions()
        self._lock = RLock()

    def _run(
        self, action: tasks.Action, tables: dict[str, Any], **options: Any
    ) -> tuple[list[Any], list[Any]]:
        """Each shard's state afterwards, and the answers of those that have one."""
        try:
            cuts = {name: self._cut(table) for name, table in tables.items() if table is not None}
            states = self._states or [ray.put(self._first_state(tables))] * self.shards
            last_step = self._last_step(states[0], cuts["df"][-1]) if cuts else None
            remote = ray.remote(num_returns=2, **self._options)(tasks.run)
            running = [
                remote.remote(
                    action,
                    tasks.Shard(self._shipped, state, tuple(self._links[number])),
                    {name: pieces[number] for name, pieces in cuts.items()},
                    last_step,
                    options,
                )
                for number, state in enumerate(states)
            ]
            changed, answers, notices = zip(*ray.get([answer for _, answer in running]), strict=True)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        for notice in dict.fromkeys(each[0] for each in notices if each):
            warn(notice)
        after = [
            new if is_new else old for (new, _), old, is_new in zip(running, states, changed, strict=True)
        ]
        return after, [answer for answer in answers if answer is not None]

    def _cut(self, table: Any) -> Pieces:
        """The parts for each shard, and then those of the distinct times."""
        if isinstance(table, str | os.PathLike):
            cut = ray.remote(num_returns=self.shards + 1, max_retries=RETRIES)(tasks.cut)
            splitter = ray.put(self._splitter)
            return list(
                map(list, zip(*(cut.remote(piece, splitter) for piece in pieces_of(table)), strict=True))
            )
        parts = [*self._splitter.split(table), tasks.distinct_times(to_pandas(table), self._splitter)]
        return [[ray.put(part)] for part in parts]

    def _first_state(self, tables: dict[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """One with no series, in which the first rows have fixed the calendar and covariates for all."""
        df, future = (_first_rows(tables.get(name)) for name in ("df", "future_df"))
        return self._template.copy().prepare(df, future).get_state()

    def _last_step(self, state: ray.ObjectRef, times: list[ray.ObjectRef]) -> int | None:
        """Under ``absent="zero"``: the table's last step, which every shard's series run to."""
        reader = self._template.reader
        if reader.absent != "zero":
            return None
        arrays, header = ray.get(state)
        grid = Grid(*header["frequency"])
        distinct = pd.concat(ray.get(times))
        columns = reader.columns
        found = read_times(
            columns_named(distinct, distinct.columns),
            np.arange(len(distinct)),
            columns.date_format,
            columns.timezone,
            grid,
            header["zone"],
        )
        steps = grid.locate(found.index)[0]
        refuse_stray_step(steps, int(arrays["history/end"].max(initial=NEVER)), grid, reader.max_gap)
        return int(steps.max()) if len(steps) else None


def _on_cpu(template: TTAPredictor) -> TTAPredictor:
    """A worker with no GPU cannot even read weights that were on one."""
    if any(backbone.device != CPU for backbone in template.backbones):
        template = copy.deepcopy(template)
        for backbone in template.backbones:
            backbone.move(CPU)
    return template


def _first_rows(table: Any) -> Any:
    if isinstance(table, str | os.PathLike):
        return next(pieces_of(table)).head(ROWS_PER_PIECE).to_pandas()
    return table if table is None else to_pandas(table).head(ROWS_PER_PIECE)


def _require_known(ids: Iterable[Hashable], found: list[list[Hashable]]) -> None:
    if unknown := set(ids).difference(*found):
        raise ValueError(f"Unknown series: {sorted(unknown, key=repr)}.")


def _shard_folder(path: Path, number: int) -> Path:
    return path / f"shard-{number:04}"
