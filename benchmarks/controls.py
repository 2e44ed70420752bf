"""What else could explain the default's gain on Chronos-2."""

from dataclasses import replace

import holidays
import pandas as pd
import torch

from . import bases
from .cache import FOLDER
from .tasks import CONTEXT, DECILE_COLUMNS, Task, load

KEYS = ["unique_id", "cutoff", "ds"]


def losses(name: str, validation: bool) -> dict[str, float]:
    task = load(name, validation)
    alone = task.backtest("chronos-2", "none").set_index(KEYS)
    together = cross_learning(task, validation).set_index(KEYS).loc[alone.index].assign(y=alone["y"])
    both = (alone[["y", *DECILE_COLUMNS]] + together) / 2
    forecasts = {
        "No holidays": task.backtest("chronos-2", holidays=None),
        "Experts on seasonal naive": task.backtest("seasonal-naive"),
        "Chronos-2 with holiday flags": with_holiday_flags(task).backtest("chronos-2", "none"),
        "Cross-learning": together.reset_index(),
        "Mean of that and Chronos-2": both.reset_index(),
    }
    return {key: task.scaled_quantile_loss(each) for key, each in forecasts.items()}


def with_holiday_flags(task: Task) -> Task:
    """Unchanged if it has no country, has such flags already, or has steps longer than a day."""
    if task.country is None or "holiday" in task.future_covariates or task.freq not in ("D", "h"):
        return task
    days = holidays.country_holidays(task.country, years=set(task.df["ds"].dt.year))
    flags = task.df["ds"].dt.date.isin(list(days)).astype(float)
    return replace(
        task, df=task.df.assign(holiday=flags), future_covariates=[*task.future_covariates, "holiday"]
    )


def cross_learning(task: Task, validation: bool) -> pd.DataFrame:
    """The pipeline's own forecasts, given all series of one cutoff together."""
    path = FOLDER / f"cross-learning-{task.name}{'-validation' * validation}.parquet"
    if not path.exists():
        pd.concat(_together(task, cutoff) for cutoff in task.cutoffs()).to_parquet(path)
    return pd.read_parquet(path)


def _together(task: Task, cutoff: pd.Timestamp) -> pd.DataFrame:
    df = task.df[["unique_id", "ds", "y", *task.future_covariates]]
    past = df[df["ds"] <= cutoff].groupby("unique_id").tail(CONTEXT)
    future = df[df["ds"] > cutoff].groupby("unique_id").head(task.horizon).drop(columns="y")
    pipeline = bases.pipeline("chronos-2")
    with torch.autocast(pipeline.model.device.type, torch.bfloat16):
        found = pipeline.predict_df(
            past,
            future if task.future_covariates else None,
            id_column="unique_id",
            timestamp_column="ds",
            target="y",
            prediction_length=task.horizon,
            cross_learning=True,
            validate_inputs=False,
            freq=task.freq,
        )
    return found.assign(cutoff=cutoff)[KEYS + DECILE_COLUMNS]
