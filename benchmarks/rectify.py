"""The control that users have today: ``utilsforecast.rectify``, fitted once before the test period."""

from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import RidgeCV
from utilsforecast.rectify import align_rectify_features, compute_rectify_residuals, rectify

from tta_plugin import TTAPredictor, backtest
from tta_plugin.data.grid import Grid

from .data import Panel

TRAINING_WINDOWS = 128


def rectified_mse(panel: Panel, base: Any, horizon: int, step: int, context_length: int) -> float:
    """One ridge per lead, on the forecast, the last 24 values and those one and seven seasons earlier."""
    values, season = (
        pd.DataFrame(panel.values).ffill(axis=1).fillna(0).to_numpy(),
        Grid.of(panel.start.freq).season,
    )

    def windows(entries: list[dict], **where: Any) -> tuple[pd.DataFrame, np.ndarray]:
        predictor = TTAPredictor(base, "none", prediction_length=horizon, context_length=context_length)
        kept = backtest(predictor, entries, step=step, keep_forecasts=True, **where).forecasts
        series, lead = kept["item_id"].to_numpy(int)[:, None], np.arange(len(kept))[:, None] % horizon + 1
        cutoff = ((kept["cutoff"] - panel.start.start_time) // pd.Timedelta(panel.start.freq)).to_numpy()[
            :, None
        ]
        periods = np.array([season, 7 * season])
        steps = np.hstack([cutoff - np.arange(24), cutoff + lead - periods * -(-lead // periods)])
        features = np.hstack([values[series, steps.clip(0)], kept[["base"]]])
        level = features[:, :24].mean(1, keepdims=True)
        # Each window is passed as a series of its own, because rectify takes no cutoff column.
        table = {
            "unique_id": np.arange(len(kept)) // horizon,
            "ds": lead[:, 0],
            "y": kept["target"],
            "base": kept["base"],
        }
        return pd.DataFrame(table), features - level

    before = [entry | {"target": entry["target"][: panel.test_start]} for entry in panel.entries()]
    count = min(TRAINING_WINDOWS, (panel.test_start - horizon) // 2 // step)
    past, features = windows(before, n_windows=count)
    residuals = compute_rectify_residuals(past.assign(y=past["y"].fillna(past["base"])), past, ["base"])
    models = {
        lead: {"base": RidgeCV(np.logspace(0, 6, 13)).fit(inputs, targets["base"])}
        for lead, (inputs, targets) in align_rectify_features(residuals, features).items()
    }
    test, features = windows(panel.entries(), start=panel.start + panel.test_start)
    return float(np.square(rectify(test, ["base"], models, features)["base"] - test["y"]).mean())
