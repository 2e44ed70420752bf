"""What each option costs, as a multiple of the same job without it."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from tta_plugin import backtest

from .common import Rows, show, timed
from .jobs import Job

SIZES = {"small": Job(10, 1500, 30, 5), "large": Job(1000, 600, 4, 24), "larger": Job(10_000, 600, 4, 24)}
COVARIATES = ["a", "b", "c", "d", "e"]
MEMBERS = 9


@dataclass(frozen=True)
class Option:
    arguments: dict[str, Any] = field(default_factory=dict)
    """Of the predictor."""
    output: dict[str, Any] = field(default_factory=dict)
    """Of ``predict_df``. A backtest has none of these."""
    change: Callable[[pd.DataFrame], pd.DataFrame] = pd.DataFrame.copy
    base: Any = "seasonal-naive"


def _with_covariates(df: pd.DataFrame) -> pd.DataFrame:
    return df.assign(**dict(zip(COVARIATES, np.random.default_rng(1).normal(size=(5, len(df))), strict=True)))


def _with_gaps(df: pd.DataFrame) -> pd.DataFrame:
    return df.assign(y=df["y"].mask(np.random.default_rng(1).random(len(df)) < 0.1))


def _with_totals(df: pd.DataFrame) -> pd.DataFrame:
    """Each tenth series becomes the sum of the nine after it."""
    is_total = df["unique_id"] % (1 + MEMBERS) == 0
    family = df["unique_id"] // (1 + MEMBERS)
    sums = df["y"].mask(is_total).groupby([family, df["ds"]]).transform("sum")
    return df.assign(y=df["y"].mask(is_total, sums))


def _two_days_ago(context: Any) -> Any:
    return context[:, -48:-24]


def _options(job: Job) -> Iterator[tuple[str, Option]]:
    parents = {id: id - id % (1 + MEMBERS) for id in range(job.series) if id % (1 + MEMBERS)}
    yield "None, s", Option()
    yield "A tenth of the values missing", Option(change=_with_gaps)
    yield "Five future covariates", Option({"future_covariates": COVARIATES}, change=_with_covariates)
    yield "`holidays`", Option({"holidays": "DE"})
    yield "A second base", Option(base=["seasonal-naive", _two_days_ago])
    yield "`lead_time=12`", Option({"lead_time": 12})
    yield "`hierarchy`", Option({"hierarchy": parents}, change=_with_totals)
    yield "100 paths", Option(output={"output": "samples", "num_samples": 100})
    yield "`cumulative`", Option(output={"cumulative": True})
    yield "`explain`", Option(output={"explain": True})


def _seconds(job: Job, option: Option, adapter: str) -> dict[str, float | None]:
    """The first ``predict_df``, the mean of the later ones, and a backtest."""
    new = partial(job.predictor, option.base, adapter, "auto", **option.arguments)
    df = option.change(job.rows())
    step = df.groupby("unique_id").cumcount()
    predictor = new()
    calls = []
    for start, end in zip([0, *job.ends], job.ends, strict=False):
        rows = df[step.between(start, end - 1)]
        future = df[step.between(end, end + job.horizon - 1)].drop(columns="y")
        future = future if "future_covariates" in option.arguments else None
        calls.append(timed(predictor.predict_df, rows, future, **option.output)[0])
    rolling = partial(backtest, n_windows=job.windows, step=job.step, progress=False)
    whole = None if option.output else timed(rolling, new(), df)[0]
    return {"First call": calls[0], "Tick": float(np.mean(calls[1:])), "`backtest`": whole}


def table(sizes: list[str], adapter: str) -> Rows:
    plain = {}
    for cases in zip(*(_options(SIZES[size]) for size in sizes), strict=True):
        row = {}
        for size, (_, option) in zip(sizes, cases, strict=True):
            for interface, seconds in _seconds(SIZES[size], option, adapter).items():
                column = f"{interface}, {size}"
                row[column] = "" if seconds is None else f"{seconds / plain.get(column, 1):.2f}"
                plain.setdefault(column, seconds)
        yield cases[0][0], row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=["small", "large"])
    parser.add_argument("--adapter", default="blend")
    args = parser.parse_args()
    show(table(args.sizes, args.adapter))
