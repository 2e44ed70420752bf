import numpy as np
import pandas as pd
import pytest
import torch
from gluonts.dataset.split import split

from tta_plugin import TTAPredictor

START = pd.Period("2024-01-01 00:00", "h")
PUBLISHED = {"guard": False, "calibrate": False, "warmup": 0}
KNOWN_AHEAD = {"future_covariates": ["price", "day"]}


def waves(series=3, length=400, seed=0):
    """Noisy daily cycles of different sizes: ``(series, length)``."""
    random = np.random.default_rng(seed)
    cycles = np.sin(2 * np.pi * (np.arange(length) / 24 + random.random((series, 1))))
    return (5 + cycles + 0.1 * random.normal(size=(series, length))) * np.arange(1, series + 1)[:, None]


def frame(values, ids=None, start="2024-01-01", freq="h", tz=None):
    times = pd.date_range(start, periods=len(values[0]), freq=freq, tz=tz)
    ids = ids or [f"s{index}" for index in range(len(values))]
    parts = [
        pd.DataFrame({"unique_id": id, "ds": times, "y": row}) for id, row in zip(ids, values, strict=True)
    ]
    return pd.concat(parts, ignore_index=True)


def with_covariates(df):
    """``price`` drives the series, ``day`` is a label, and ``visits`` is known only afterwards."""
    random = np.random.default_rng(1)
    price, day = random.normal(size=len(df)), np.where(df["ds"].dt.day % 2, "odd", "even")
    return df.assign(y=df["y"] - 0.5 * price, visits=random.normal(9, size=len(df)), price=price, day=day)


def randomised(module):
    """With noise on every weight, since new models often start with layers of zeros."""
    with torch.no_grad():
        for weight in module.parameters():
            weight.add_(0.05 * torch.randn_like(weight))
    return module


def entries(values, named=True):
    return [
        {"start": START, "target": row} | ({"item_id": f"s{i}"} if named else {})
        for i, row in enumerate(values)
    ]


def rolling(dataset, horizon=8, windows=10, distance=None, max_history=None):
    offset = -(horizon + (windows - 1) * (distance or horizon))
    return split(dataset, offset=offset)[1].generate_instances(horizon, windows, distance, max_history)


def last_value(context):
    return context[:, -1:].expand(-1, 96, -1)


def predictor(adapter="ridge", base=last_value, **options):
    return TTAPredictor(base, adapter, **{"prediction_length": 8, "context_length": 48} | options)


def arrays(forecasts):
    return np.stack([forecast.forecast_array for forecast in forecasts])


def same_state(first, second):
    (arrays_a, header_a), (arrays_b, header_b) = first, second
    return header_a == header_b and all(
        np.array_equal(arrays_a[name], arrays_b[name], equal_nan=True) for name in arrays_a
    )


def chronos_forecast(trial):
    """The pipeline's ``predict_df``, with the covariate ``price`` known ahead and any other one not."""
    options = {"cross_learning": False} if hasattr(trial.base, "max_output_patches") else {}
    if "price" in trial.data:
        options["future_df"] = trial.future[["unique_id", "ds", "price", "day"]]
    table = trial.base.predict_df(
        trial.history,
        id_column="unique_id",
        timestamp_column="ds",
        target="y",
        prediction_length=trial.horizon,
        **options,
    ).rename(columns={"predictions": "mean"})
    return {name: table[name].to_numpy().reshape(-1, trial.horizon) for name in ("mean", "0.1", "0.9")}


def slow_but(kept, cases):
    """The cases for ``parametrize``, of which ``make test`` runs only those ``kept``."""
    return [pytest.param(case, marks=() if case in kept else pytest.mark.slow) for case in cases]
