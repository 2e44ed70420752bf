"""The tables of the default adapter, all with default settings."""

import argparse

import numpy as np
import pandas as pd

from tta_plugin import Analogs, HistoryRidge, TTAPredictor, backtest
from tta_plugin.diagnostics.wording import percent_gain

from . import bases, data
from .cache import cell
from .common import Rows, run, show, table_parser
from .rectify import rectified_mse

CONTEXT, LONG_CONTEXT = 512, 2048


def history_only(panel: data.Panel, horizon: int, step: int) -> dict:
    """The plain average of the proposals that never see the base."""
    return run(panel, "seasonal-naive", [HistoryRidge(), Analogs()], horizon, step, guard=False)


def on_ols(dataset: str, horizon: int, step: int, variant: str, validation: bool) -> dict:
    panel = data.standard(dataset, validation)
    if variant == "history":
        return history_only(panel, horizon, step)
    base = bases.load("ols", panel, 672 if variant == "long" else 96, horizon)
    if variant == "rectify":
        return {"adapted mse": rectified_mse(panel, base, horizon, step, 96)}
    return run(panel, base, "none" if variant == "long" else "blend", horizon, step)


def on_case(base: str, name: str, thin: int, variant: str, validation: bool) -> dict:
    case = data.cases(validation)[name]
    panel, horizon, step = case.load(), case.horizon, case.step * thin
    model = base if base == "seasonal-naive" else bases.pretrained(base)
    if variant == "history":
        return history_only(panel, horizon, step)
    if variant == "rectify":
        return {"adapted mse": rectified_mse(panel, model, horizon, step, CONTEXT)}
    if variant == "long":
        return run(panel, model, "none", horizon, step, context_length=LONG_CONTEXT)
    if variant == "blend":
        return run(panel, model, "blend", horizon, step, context_length=CONTEXT)
    return run(panel, model, "blend", horizon, horizon, n_windows=int(variant), context_length=CONTEXT)


def on_walks(adapter: str, series: int, horizon: int, seed: int) -> dict:
    values = np.random.default_rng(1000 + seed).normal(size=(series, 4000)).cumsum(1)
    panel = data.Panel(values, pd.Period("2020", "h"), 2000, 2000)
    return run(panel, lambda x: x[:, -1:].expand(-1, horizon, -1), adapter, horizon, 5, context_length=96)


def after_tripling(base: str, first_day: int, last_day: int) -> dict:
    """Daily cycles whose noise triples on day 0. The stream runs from 40 days before."""
    time, change = np.arange(24 * (125 + last_day)), 24 * 125
    noise = np.random.default_rng(0).normal(size=(24 * 200, 16))[: len(time)].T
    values = 20 + 3 * np.sin(2 * np.pi * time / 24) + noise * np.where(time < change, 1, 3)
    start, model = pd.Period("2020", "h"), base if base == "seasonal-naive" else bases.pretrained(base)
    predictor = TTAPredictor(model, prediction_length=24, context_length=CONTEXT)
    entries = data.Panel(values, start, 0, 0).entries()
    kept = backtest(
        predictor, entries, start=start + change - 24 * 40, step=24, keep_forecasts=True
    ).forecasts
    kept = kept[kept["timestamp"] >= (start + change + 24 * first_day).start_time]
    return {"coverage": 100 * kept["target"].between(kept["0.1"], kept["0.9"]).mean()}


def names(args: argparse.Namespace, available: dict) -> list[str]:
    return [name for name in available if not args.data or name in args.data]


def ols(args: argparse.Namespace) -> Rows:
    """MSE gain over OLS at context 96, forecasting at every 7th step."""
    for name in names(args, data.STANDARD):
        cells = {f"H={horizon}": (horizon, 7) for horizon in (96, 192, 336, 720)}
        yield (
            name,
            {key: cell(on_ols, name, *at, "blend", args.validation)["mse gain"] for key, at in cells.items()},
        )


def ols_controls(args: argparse.Namespace) -> Rows:
    """MSE gains over OLS at H=96, forecasting every 7th step, and the coverage of the blend's interval."""
    variants = {"Blend": "blend", "History only": "history", "Context 672": "long", "Rectify": "rectify"}
    for name in names(args, data.STANDARD):
        found = {
            key: cell(on_ols, name, 96, 7, variant, args.validation) for key, variant in variants.items()
        }
        row = {
            key: percent_gain(errors["adapted mse"], found["Blend"]["base mse"])
            for key, errors in found.items()
        }
        yield name, row | {"Coverage": 100 * found["Blend"]["adapted coverage"]}


def foundation(args: argparse.Namespace) -> Rows:
    """Gains over a base at context 512, and the coverage of the 80% intervals."""
    for name in names(args, data.cases(args.validation)):
        found = cell(on_case, args.base, name, args.thin, "blend", args.validation)
        row = {
            "Frozen MSE": f"{found['base mse']:.4f}",
            "MSE gain": found["mse gain"],
            "Pinball gain": found["wql gain"],
        }
        yield (
            name,
            row | {f"Coverage, {side}": 100 * found[f"{side} coverage"] for side in ("base", "adapted")},
        )


def controls(args: argparse.Namespace) -> Rows:
    """Gains over the same base by the blend and by what could be done instead."""
    variants = {
        "Blend": "blend",
        "History only": "history",
        f"Context {LONG_CONTEXT}": "long",
        "Rectify": "rectify",
    }
    for name in names(args, data.cases(args.validation)):
        found = {
            key: cell(on_case, args.base, name, args.thin, kind, args.validation)
            for key, kind in variants.items()
        }
        yield (
            name,
            {
                f"{key}, {label}": percent_gain(errors[f"adapted {metric}"], found["Blend"][f"base {metric}"])
                for metric, label in (("mse", "MSE"), ("wql", "pinball"))
                for key, errors in found.items()
                if f"adapted {metric}" in errors
            },
        )


def few_windows(args: argparse.Namespace) -> Rows:
    """Gains on the last 1, 5 and 20 windows of each series, one horizon apart."""
    for name in names(args, data.cases(args.validation)):
        found = {
            count: cell(on_case, args.base, name, 1, str(count), args.validation) for count in (1, 5, 20)
        }
        yield (
            name,
            {
                f"{count}, {label}": errors[f"{metric} gain"]
                for metric, label in (("mse", "MSE"), ("wql", "pinball"))
                for count, errors in found.items()
            },
        )


def walks(args: argparse.Namespace) -> Rows:
    """MSE gain on random walks over the last value, where nothing can be gained: five seeds."""
    for series, horizon in ((1, 24), (8, 24), (1, 96), (8, 96)):
        row = {}
        for adapter in ("blend", "dbcm"):
            gains = [cell(on_walks, adapter, series, horizon, seed)["mse gain"] for seed in range(5)]
            row |= {f"{adapter}, mean": f"{np.mean(gains):.2f}", f"{adapter}, worst": f"{min(gains):.2f}"}
        yield f"{series} series, H={horizon}", row


def noise(args: argparse.Namespace) -> Rows:
    """Coverage of the 80% interval around a tripling of the noise."""
    for base in ("seasonal-naive", args.base):
        spans = ((-40, 0), (0, 5), (5, 10), (10, 20), (20, 60))
        yield (
            base,
            {f"Days {span[0]} to {span[1]}": cell(after_tripling, base, *span)["coverage"] for span in spans},
        )


if __name__ == "__main__":
    parser = table_parser(__doc__, ols, ols_controls, foundation, controls, few_windows, walks, noise)
    parser.add_argument("--base", choices=[*bases.PRETRAINED, "seasonal-naive"], default="chronos-bolt-tiny")
    parser.add_argument("--data", nargs="+", choices=[*data.cases(False), "Power"], help="only these sets")
    parser.add_argument("--thin", type=int, default=1, help="forecast this many times less often")
    parser.add_argument("--validation", action="store_true", help="use the data that settings are chosen on")
    args = parser.parse_args()
    show(args.table(args), mean=args.table not in (walks, noise))
