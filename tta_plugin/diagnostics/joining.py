"""The reports and backtests of several predictors with different series, as one."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from ..scores import metrics
from .groups import Grouping
from .live import Report
from .result import BacktestResult
from .scoreboard import Scoreboard


def joined_tables(tables: Sequence[Any]) -> Any:
    """Frames of one library, one after another."""
    if isinstance(tables[0], pd.DataFrame):
        return pd.concat(tables, ignore_index=True)
    return nw.concat([nw.from_native(table) for table in tables]).to_native()


def joined_reports(parts: Sequence[Report]) -> Report:
    first = parts[0]
    sums = np.sum([part.sums for part in parts], 0)
    sizes = [len(part.by_series) or 1e-9 for part in parts]
    return replace(
        first,
        metrics=metrics(sums[0], first.metrics.index),
        recent=metrics(sums[1], first.metrics.index),
        by_series=pd.concat([part.by_series for part in parts]),
        weights=pd.Series(np.average([part.weights for part in parts], 0, sizes), first.weights.index),
        statuses=sum(part.statuses for part in parts),
        expired=sum(part.expired for part in parts),
        failures=sum(part.failures for part in parts),
        sums=sums,
    )


def joined_results(parts: Sequence[BacktestResult], predictor: Any) -> BacktestResult:
    """``by`` keeps the columns that all parts have, unless their numbers were cut into ranges."""
    first = parts[0]
    cutoffs = _union([part._cutoffs for part in parts])
    labels = {
        name: _union([part._labels[name] for part in parts])
        for name in first._labels
        if all(name in part._labels and not _is_cut(part._labels[name]) for part in parts)
    }
    groups = {
        name: _joined_grouping([part._groups[name] for part in parts])
        for name in first._groups
        if all(name in part._groups and not _is_cut(part._groups[name].labels) for part in parts)
    }

    def board(name: str) -> Scoreboard:
        boards = [part._boards[name] for part in parts]
        whole = copy(boards[0])
        whole.by_series = np.concatenate([each.by_series for each in boards])
        whole.by_window = np.concatenate([each.by_window for each in boards])
        whole.by_lead = np.sum([each.by_lead for each in boards], 0)
        whole.below = np.sum([each.below for each in boards], 0)
        whole.by_cutoff = _summed(
            [each.by_cutoff for each in boards], [part._cutoffs for part in parts], cutoffs
        )
        whole.by_group = {
            column: _summed(
                [each.by_group[column] for each in boards], [part._labels[column] for part in parts], union
            )
            for column, union in labels.items()
        }
        return whole

    return replace(
        first,
        predictor=predictor,
        forecasts=None if first.forecasts is None else joined_tables([part.forecasts for part in parts]),
        seconds=sum(part.seconds for part in parts),
        statuses=sum(part.statuses for part in parts),
        weights=pd.concat([part.weights for part in parts]).groupby(level=0).mean(),
        failures=sum(part.failures for part in parts),
        _boards={name: board(name) for name in first._boards},
        _series=first._series.append([part._series for part in parts[1:]]),
        _groups=groups,
        _labels=labels,
        _cutoffs=cutoffs,
        _overlap=max(round(part._overlap * len(cutoffs) / len(part._cutoffs)) for part in parts),
        _correlation=max(part._correlation for part in parts),
        _last_windows={
            name: np.concatenate([part._last_windows[name] for part in parts]) for name in first._last_windows
        },
        _columns={},
    )


def _is_cut(labels: pd.Index) -> bool:
    return any(isinstance(label, pd.Interval) for label in labels[:1])


def _union(indexes: Sequence[pd.Index]) -> pd.Index:
    return pd.Index(indexes[0].append(list(indexes[1:])).factorize(sort=True, use_na_sentinel=False)[1])


def _summed(tables: Sequence[np.ndarray], indexes: Sequence[pd.Index], union: pd.Index) -> np.ndarray:
    total = np.zeros((len(union), tables[0].shape[1]))
    for table, index in zip(tables, indexes, strict=True):
        np.add.at(total, union.get_indexer(index), table)
    return total


def _joined_grouping(parts: Sequence[Grouping]) -> Grouping:
    labels = _union([part.labels for part in parts])
    return Grouping(np.concatenate([labels.get_indexer(part.labels)[part.codes] for part in parts]), labels)
