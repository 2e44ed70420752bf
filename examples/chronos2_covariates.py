"""Chronos-2 on sales that depend on a price, which is known ahead."""

import numpy as np
import pandas as pd

from tta_plugin import TTAPredictor, backtest

random, days = np.random.default_rng(0), pd.date_range("2025-01-01", periods=200, freq="D")
price = random.choice([8.0, 10.0], len(days))
sales = 200 - 12 * price + 15 * (days.dayofweek > 4) + random.normal(0, 4, len(days))
df = pd.DataFrame({"unique_id": "shop", "ds": days, "y": sales, "price": price})
history, future = df[:-7], df[-7:].drop(columns="y")

predictor = TTAPredictor("amazon/chronos-2", prediction_length=7, future_covariates=["price"], warmup=8)
result = backtest(predictor, history, n_windows=6)
print(result)
print(result.predictor.predict_df(history, future)[["ds", "base", "mean", "0.1", "0.9"]])
