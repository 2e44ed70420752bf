"""The suite's tables: gains against bases at their best, their controls, and their cost."""

import argparse
import time
from collections.abc import Callable

import numpy as np
import pandas as pd

from tta_plugin.backbones import Contexts, Forecast, as_backbone

from . import bases, controls, nhits
from .cache import cell
from .common import Rows, show, table_parser, timed
from .tasks import load, specifications

TRACKED_LEVELS = (0.1, 0.5, 0.9, 0.95)


def misplaced_share(forecasts: pd.DataFrame, level: float) -> float:
    """In points: how far the share of actuals below the quantile is from its level. Ties count either way."""
    below = (forecasts["y"] < forecasts[str(level)]).mean()
    at_or_below = (forecasts["y"] <= forecasts[str(level)]).mean()
    return 100 * float(np.clip(level, below, at_or_below) - level)


def on_task(name: str, base: str, adapter: str, validation: bool) -> dict:
    task = load(name, validation)
    forecasts = task.backtest(base, adapter)
    off = max((misplaced_share(forecasts, level) for level in TRACKED_LEVELS), key=abs)
    return task.scores(forecasts) | {"off": off}


def as_gains(args: argparse.Namespace, ratios_of: Callable[[str], dict[str, float | str]]) -> Rows:
    """Each task's ratios of losses as gains in %, and their geometric means. Text stays as it is."""
    table = []
    for name in args.data or specifications():
        table.append(ratios_of(name))
        yield (
            name,
            {key: each if isinstance(each, str) else 100 * (1 - each) for key, each in table[-1].items()},
        )
    columns = pd.DataFrame(table).items()
    means = {
        key: "" if each.dtype == object else 100 * (1 - np.exp(np.log(each).mean())) for key, each in columns
    }
    yield "Geometric mean", means


def gains(args: argparse.Namespace) -> Rows:
    """Gains in scaled quantile loss, MASE and MSE, and by how many points the worst quantile is off."""

    def ratios(name: str) -> dict[str, float | str]:
        frozen = cell(on_task, name, args.base, "none", args.validation)
        adapted = cell(on_task, name, args.base, args.adapter, args.validation)
        row = {
            "Frozen loss": f"{frozen['loss']:.4f}",
            "Loss": adapted["loss"] / frozen["loss"],
            "MASE": adapted["mase"] / frozen["mase"],
            "MSE": adapted["mse"] / frozen["mse"],
            "Off": f"{adapted['off']:.1f}",
        }
        if args.base != "chronos-2":
            strongest = cell(on_task, name, "chronos-2", "none", args.validation)
            row["Over frozen Chronos-2"] = adapted["loss"] / strongest["loss"]
        return row

    return as_gains(args, ratios)


def control(args: argparse.Namespace) -> Rows:
    """Gains over frozen Chronos-2: of the default, and of what else could explain them."""

    def ratios(name: str) -> dict[str, float | str]:
        frozen = cell(on_task, name, "chronos-2", "none", args.validation)["loss"]
        losses = {"Default": cell(on_task, name, "chronos-2", "blend", args.validation)["loss"]}
        losses |= cell(controls.losses, name, args.validation)
        return {key: loss / frozen for key, loss in losses.items()}

    return as_gains(args, ratios)


def trained(args: argparse.Namespace) -> Rows:
    """An NHITS trained before the test: the gains of adapting and of refitting it, and their seconds."""

    def ratios(name: str) -> dict[str, float | str]:
        found = cell(nhits.on_task, name, args.validation)
        row: dict[str, float | str] = {"Frozen loss": f"{found['frozen']:.4f}"}
        row |= {kind.title(): found[kind] / found["frozen"] for kind in ("adapted", "refitted")}
        kinds = ("training", "frozen", "adapted", "refitted")
        return row | {f"{kind.title()}, s": f"{found[f'{kind} seconds']:.1f}" for kind in kinds}

    return as_gains(args, ratios)


def seconds_of(name: str, base: str) -> dict[str, float]:
    """One adapted backtest, with the base's time split between the test's windows and the warm-up's."""
    task = load(name)
    backbone = as_backbone(bases.pipeline(base))
    untimed = backbone.forecast
    calls = []

    def forecast(contexts: Contexts) -> Forecast:
        began = time.perf_counter()
        found = untimed(contexts)
        calls.append((contexts.times().max() >= first_cutoff, time.perf_counter() - began))
        return found

    first_cutoff = task.cutoffs()[0]
    backbone.forecast = forecast
    whole, _ = timed(task.backtest, backbone)
    test, warmup = (sum(seconds for live, seconds in calls if live == wanted) for wanted in (True, False))
    return {"Base, s": test, "Warm-up, s": warmup, "All else, s": whole - test - warmup}


def cost(args: argparse.Namespace) -> Rows:
    """Seconds of the adapted backtests, uncached and in float32, over those of the base on the test alone."""
    table = pd.DataFrame({name: cell(seconds_of, name, args.base) for name in args.data or specifications()})
    for name, seconds in table.assign(Total=table.sum(axis=1)).items():
        yield name, seconds.to_dict() | {"Ratio": f"{seconds.sum() / seconds['Base, s']:.2f}"}


def run_on_tasks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", nargs="+", help="only these tasks")
    parser.add_argument("--validation", action="store_true", help="use the data that settings are chosen on")
    args = parser.parse_args()
    show(args.table(args))


def main() -> None:
    parser = table_parser(__doc__, gains, control, trained, cost)
    parser.add_argument("--base", default="chronos-2")
    parser.add_argument("--adapter", default="blend")
    run_on_tasks(parser)


if __name__ == "__main__":
    main()
