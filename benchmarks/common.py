"""Running and timing one backtest, and choosing and printing a table of them."""

import argparse
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pandas as pd
import torch

from tta_plugin import TTAPredictor, backtest
from tta_plugin.diagnostics.wording import percent_gain

from .data import Panel

Rows = Iterator[tuple[str, dict]]
PUBLISHED = {"guard": False, "calibrate": False, "warmup": 0}


def run(
    panel: Panel,
    base: Any,
    adapter: Any,
    horizon: int,
    step: int,
    n_windows: int | None = None,
    multivariate: bool = False,
    **options: Any,
) -> dict[str, float]:
    """Backtest the panel's test period, or its last windows. Gains are in % of the base's error."""
    predictor = TTAPredictor(base, adapter, prediction_length=horizon, **options)
    start, began = None if n_windows else panel.start + panel.test_start, time.perf_counter()
    metrics = backtest(
        predictor, panel.entries(multivariate), start=start, n_windows=n_windows, step=step
    ).metrics
    found = {f"{row} {name}": value for (row, name), value in metrics.stack(future_stack=True).items()}
    found |= {
        f"{name} gain": percent_gain(found[f"adapted {name}"], found[f"base {name}"])
        for name in ("mse", "wql")
    }
    return found | {"seconds": time.perf_counter() - began}


def timed(job: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = job(*arguments, **options)
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began, result


def table_parser(description: str | None, *tables: Callable[..., Rows]) -> argparse.ArgumentParser:
    """A parser whose ``table`` is the function that the user names."""
    named = {table.__name__: table for table in tables}
    listing = "\n".join(f"{name}: {table.__doc__}" for name, table in named.items())
    parser = argparse.ArgumentParser(
        description=description, epilog=listing, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", type=lambda name: named.get(name, name), choices=tables, metavar="TABLE")
    return parser


def show(rows: Iterable[tuple[str, dict[str, Any]]], mean: bool = False) -> None:
    """Print a Markdown table, each row as soon as it is measured. Text cells are printed as they are."""

    def line(*cells: Any) -> None:
        print(
            "|",
            " | ".join(cell if isinstance(cell, str) else f"{cell:.1f}" for cell in cells),
            "|",
            flush=True,
        )

    table = {}
    for name, row in rows:
        if not table:
            line("", *row)
            line(*["---"] * (len(row) + 1))
        table[name] = row
        line(name, *row.values())
    if mean:
        columns = pd.DataFrame.from_dict(table, orient="index")
        line("Mean", *("" if column.dtype == object else column.mean() for _, column in columns.items()))
