"""What runs on a worker. A task changes nothing that it is given, so one that dies can simply run again."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import pandas as pd
import ray
import torch

from ..backtesting import NoWindowError, backtest
from ..data.hierarchy import Links
from ..data.tables import to_pandas
from ..diagnostics.joining import joined_tables
from ..notices import TTAWarning
from ..predictor import TTAPredictor
from .splitting import Splitter


@dataclass(frozen=True)
class Shard:
    """Its large parts stay in Ray's object store."""

    template: ray.ObjectRef
    """A predictor that has seen nothing."""
    state: ray.ObjectRef
    hierarchy: Links


Action = Callable[..., tuple[TTAPredictor | None, Any]]
"""From a shard's predictor and its tables: the predictor to go on with, if it has changed, and an answer."""


def cut(piece: Any, splitter: Splitter) -> list[Any]:
    """A part of a parquet folder, by shard; and then its distinct times."""
    df = to_pandas(piece.to_table().to_pandas())
    return [*splitter.split(df), distinct_times(df, splitter)]


def distinct_times(df: pd.DataFrame, splitter: Splitter) -> pd.DataFrame:
    return df[list(splitter.columns.times_in(df))].drop_duplicates()


def run(
    action: Action,
    shard: Shard,
    pieces: dict[str, list[ray.ObjectRef]],
    last_step: int | None,
    options: dict[str, Any],
) -> tuple[Any, Any]:
    """The shard's new state, or ``None``; and the answer with any warnings."""
    predictor = _loaded(shard.template).copy().for_shard(shard.hierarchy, last_step)
    predictor.set_state(*ray.get(shard.state))
    tables = {name: joined_tables(ray.get(parts)) for name, parts in pieces.items()}
    with warnings.catch_warnings(record=True, action="default", category=TTAWarning) as caught:
        changed, answer = action(predictor, **tables, **options)
    notices = [str(each.message) for each in caught if each.category is TTAWarning]
    return changed and changed.get_state(), (changed is not None, answer, notices)


def predict(predictor: TTAPredictor, df: Any, ids: list[Hashable] | None = None, **options: Any) -> Any:
    if ids is not None:
        known = (
            {*predictor.ids, *(key.id for key in predictor.read(df).panel.keys)}
            if len(df)
            else {*predictor.ids}
        )
        ids = [id for id in ids if id in known]
    is_silent = not len(df) and not (predictor.reader.absent == "zero" and predictor.ids)
    if ids == [] or (ids is None and is_silent):
        return update(predictor, df) if options.get("record", True) else (None, None)
    table = predictor.predict_df(df, ids=ids, **options)
    return predictor if options.get("record", True) else None, (table, ids or [])


def update(predictor: TTAPredictor, df: Any) -> Any:
    return predictor.update(df), None


def score(predictor: TTAPredictor, df: Any, **options: Any) -> Any:
    if not len(df):
        return None, None
    try:
        result = backtest(predictor, df, progress=False, **options)
    except NoWindowError as error:  # the other shards' series may be longer
        return predictor.update(df), error
    return result.predictor, replace(result, predictor=None, _columns={})


def report(predictor: TTAPredictor, metric: str) -> Any:
    return None, predictor.report(metric)


def reset(predictor: TTAPredictor, ids: list[Hashable]) -> Any:
    own = list(set(ids) & set(predictor.ids))
    return predictor.reset(own) if own else None, own


@lru_cache(maxsize=1)
def _loaded(template: ray.ObjectRef) -> TTAPredictor:
    """A worker keeps its base between tasks."""
    predictor: TTAPredictor = ray.get(template)
    for backbone in predictor.backbones if ray.get_gpu_ids() else ():
        backbone.move(torch.device("cuda"))
    return predictor
