"""An NHITS for each of the suite's tasks: trained once and frozen, adapted, or refitted."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from tta_plugin.arrays import DECILES

from .common import timed
from .tasks import Task, load

FITS = 2
"""A refitted model is trained from scratch before each such part of the test."""


def on_task(name: str, validation: bool) -> dict[str, float]:
    task = load(name, validation)
    cutoffs = task.cutoffs()
    seconds = {}
    forecasts = {}
    seconds["training"], model = timed(fitted, task, cutoffs[0])
    seconds["frozen"], forecasts["frozen"] = timed(task.backtest, model, "none", context_length=None)
    seconds["adapted"], forecasts["adapted"] = timed(task.backtest, model, context_length=None)
    seconds["refitted"], forecasts["refitted"] = timed(refitted, task, forecasts["frozen"])
    losses = {kind: task.scaled_quantile_loss(each) for kind, each in forecasts.items()}
    return losses | {f"{kind} seconds": each for kind, each in seconds.items()}


def refitted(task: Task, frozen: pd.DataFrame) -> pd.DataFrame:
    forecasts = frozen
    for part in np.array_split(np.array(task.cutoffs()), FITS)[1:]:
        later = replace(task, windows=sum(cutoff >= part[0] for cutoff in task.cutoffs()))
        renewed = later.backtest(fitted(task, part[0]), "none", context_length=None)
        forecasts = pd.concat([forecasts[forecasts["cutoff"] < part[0]], renewed], ignore_index=True)
    return forecasts


def fitted(task: Task, cutoff: pd.Timestamp) -> Any:
    """Trained on the rows up to the cutoff."""
    from neuralforecast import NeuralForecast
    from neuralforecast.losses.pytorch import MQLoss
    from neuralforecast.models import NHITS

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    df = task.df.loc[task.df["ds"] <= cutoff, ["unique_id", "ds", "y", *task.future_covariates]]
    if task.future_covariates:  # NeuralForecast takes no missing covariates
        df = df.assign(**df.groupby("unique_id")[task.future_covariates].ffill().fillna(0))
    df = df.assign(
        available_mask=df["y"].notna().astype(float), y=df.groupby("unique_id")["y"].ffill().fillna(0)
    )
    shortest = int(df.groupby("unique_id").size().min())
    model = NHITS(
        task.horizon,
        input_size=max(task.horizon, min(7 * task.horizon, shortest // 3)),
        futr_exog_list=task.future_covariates,
        loss=MQLoss(quantiles=list(DECILES)),
        mlp_units=3 * [[256, 256]],
        max_steps=300,
        windows_batch_size=256,
        scaler_type="identity" if task.future_covariates else "standard",
        start_padding_enabled=True,
        enable_progress_bar=False,
        enable_model_summary=False,
        enable_checkpointing=False,
        logger=False,
    )
    # Scaled by window, a covariate that hardly varies there would blow up. So those tasks scale by series.
    by_series = "standard" if task.future_covariates else None
    forecaster = NeuralForecast([model], freq=task.freq, local_scaler_type=by_series)
    forecaster.fit(df)
    return forecaster
