"""The suite's 17 small rolling tasks, and how forecasts of them are scored."""

import json
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from tta_plugin import TTAPredictor, backtest
from tta_plugin.arrays import DECILES

from . import bases, data

CONTEXT = 2048
DECILE_COLUMNS = [str(level) for level in DECILES]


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
    freq: str = "D"

    def predictor(self, base: Any, adapter: str = "blend", **options: Any) -> TTAPredictor:
        """The forecasts of a named base are cached."""
        reads_covariates = adapter != "none" or base not in ("chronos-bolt-tiny", "seasonal-naive")
        if isinstance(base, str) and base in bases.PRETRAINED:
            base = bases.pretrained(base, bfloat16=base == "chronos-2")
        arguments = {
            "prediction_length": self.horizon,
            "context_length": CONTEXT,
            "quantile_levels": (*DECILES, 0.95),
            "future_covariates": self.future_covariates if reads_covariates else [],
            "past_covariates": [],
            "holidays": self.country if adapter in ("blend", "network") else None,
        }
        return TTAPredictor(base, adapter, **arguments | options)

    def backtest(self, base: Any, adapter: str = "blend", **options: Any) -> pd.DataFrame:
        """The forecasts of the last windows, with the actuals."""
        predictor = self.predictor(base, adapter, **options)
        result = backtest(predictor, self.df, n_windows=self.windows, step=self.step, keep_forecasts=True)
        return result.forecasts.dropna(subset="y")

    def cutoffs(self) -> list[pd.Timestamp]:
        times = pd.date_range(self.df["ds"].min(), self.df["ds"].max(), freq=self.freq)
        return list(times[-1 - self.horizon :: -self.step][: self.windows][::-1])

    def scores(self, forecasts: pd.DataFrame) -> dict[str, float]:
        """The scaled quantile loss of the deciles, the MASE of the median, and the MSE of the mean."""
        return {
            "loss": self.scaled_quantile_loss(forecasts),
            "mase": self.scaled_quantile_loss(forecasts, (0.5,)),
            "mse": float(((forecasts["y"] - forecasts["mean"]) ** 2).mean()),
        }

    def scaled_quantile_loss(self, forecasts: pd.DataFrame, levels: tuple[float, ...] = DECILES) -> float:
        """Twice the mean pinball loss, over each series' seasonal-naive error before the test."""
        before = self.df[self.df["ds"] <= self.cutoffs()[0]]
        change = before.groupby("unique_id")["y"].diff(self.mase_season).abs()
        unit = change.groupby(before["unique_id"]).mean()
        error = forecasts[["y"]].to_numpy() - forecasts[[str(level) for level in levels]].to_numpy()
        pinball = np.array(levels) * error - error.clip(max=0)
        loss = pd.Series(2 * pinball.mean(1), forecasts.index)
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
        for key in ("horizon", "step", "windows", "mase_season", "future_covariates", "country", "freq")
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
