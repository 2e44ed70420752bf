"""The suite: 17 small rolling tasks, scored by scaled quantile loss against bases at their best."""

import argparse
import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from tta_plugin import TTAPredictor, backtest
from tta_plugin.arrays import DECILES

from . import bases, data
from .cache import cell
from .common import Rows, show, table_parser

CONTEXT = 2048
TRACKED_LEVELS = (0.1, 0.5, 0.9, 0.95)


@dataclass(frozen=True)
class Task:
    name: str
    df: pd.DataFrame
    horizon: int
    step: int
    windows: int
    mase_season: int
    future_covariates: list[str]
    country: str | None

    def backtest(self, base: str, adapter: str = "blend", **options: Any) -> pd.DataFrame:
        """The forecasts of the last windows, with the actuals."""
        model = base if base == "seasonal-naive" else bases.pretrained(base, bfloat16=base == "chronos-2")
        reads_drivers = adapter != "none"
        covariates = self.future_covariates if base == "chronos-2" or reads_drivers else []
        predictor = TTAPredictor(
            model,
            adapter.split("+"),
            prediction_length=self.horizon,
            quantile_levels=(*DECILES, 0.95),
            future_covariates=covariates,
            past_covariates=[],
            holidays=self.country if reads_drivers else None,
            **{"context_length": CONTEXT} | options,
        )
        result = backtest(predictor, self.df, n_windows=self.windows, step=self.step, keep_forecasts=True)
        return result.forecasts.dropna(subset="y")

    def scaled_quantile_loss(self, forecasts: pd.DataFrame) -> float:
        """Twice the mean pinball loss, over each series' seasonal-naive error before the test."""
        before = self.df[self.df["ds"] <= forecasts["cutoff"].min()]
        change = before.groupby("unique_id")["y"].diff(self.mase_season).abs()
        unit = change.groupby(before["unique_id"]).mean()
        levels = np.array(DECILES)
        error = forecasts[["y"]].to_numpy() - forecasts[[str(level) for level in DECILES]].to_numpy()
        loss = pd.Series(2 * np.maximum(levels * error, (levels - 1) * error).mean(1), forecasts.index)
        return float((loss.groupby(forecasts["unique_id"]).mean() / unit[unit > 0]).mean())


def specifications() -> dict[str, dict]:
    return {task["name"]: task for task in json.loads(data.path("suite/tasks.json").read_text())}


def load(name: str, validation: bool = False) -> Task:
    """For validation: the task's other series, or else its test series before the test period."""
    spec = specifications()[name]
    df = data.read(f"suite/{name}.parquet")
    tested = df["unique_id"].isin(spec["test_series"])
    settings = {
        key: spec[key]
        for key in ("horizon", "step", "windows", "mase_season", "future_covariates", "country")
    }
    task = Task(name, df[tested], **settings)
    if not validation:
        return task
    others = df.loc[~tested, "unique_id"].unique()[: len(spec["test_series"])]
    if len(others):
        df = df[df["unique_id"].isin(others)]
    if df.groupby("unique_id").size().min() > 1000:  # long series are also cut before the test period
        test_steps = task.horizon + (task.windows - 1) * task.step
        df = df[df.groupby("unique_id").cumcount(ascending=False) >= test_steps]
    return replace(task, df=df)


def misplaced_share(forecasts: pd.DataFrame, level: float) -> float:
    """In points: how far the share of actuals below the quantile is from its level. Ties count either way."""
    below = (forecasts["y"] < forecasts[str(level)]).mean()
    at_or_below = (forecasts["y"] <= forecasts[str(level)]).mean()
    return 100 * float(np.clip(level, below, at_or_below) - level)


def on_task(name: str, base: str, adapter: str, validation: bool) -> dict:
    task = load(name, validation)
    forecasts = task.backtest(base, adapter)
    shares = {str(level): misplaced_share(forecasts, level) for level in TRACKED_LEVELS}
    return {"loss": task.scaled_quantile_loss(forecasts)} | shares


def gains(args: argparse.Namespace) -> Rows:
    """Gains in scaled quantile loss, and how many points the share below each quantile is off."""
    ratios = []
    for name in args.data or specifications():
        frozen = cell(on_task, name, args.base, "none", args.validation)
        adapted = cell(on_task, name, args.base, args.adapter, args.validation)
        ratios.append(adapted["loss"] / frozen["loss"])
        row = {"Frozen loss": f"{frozen['loss']:.4f}", "Gain": 100 * (1 - ratios[-1])}
        yield name, row | {f"Off at {level}": adapted[str(level)] for level in TRACKED_LEVELS}
    yield "Geometric mean", dict.fromkeys(row, "") | {"Gain": 100 * (1 - np.exp(np.log(ratios).mean()))}


def main() -> None:
    parser = table_parser(__doc__, gains)
    parser.add_argument("--base", default="chronos-2")
    parser.add_argument("--adapter", default="blend", help="names joined by +")
    parser.add_argument("--data", nargs="+", help="only these tasks")
    parser.add_argument("--validation", action="store_true", help="use the data that settings are chosen on")
    args = parser.parse_args()
    show(args.table(args))


if __name__ == "__main__":
    main()
