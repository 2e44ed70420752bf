"""An NHITS that was trained before the daily pattern shifted, frozen and adapted."""

import numpy as np
import pandas as pd
from neuralforecast import NeuralForecast
from neuralforecast.models import NHITS

from tta_plugin import TTAPredictor, backtest

random, hours = np.random.default_rng(0), pd.date_range("2025-01-01", periods=2400, freq="h")
weekend_dip = 6 * (hours.dayofweek > 4) * (hours >= "2025-02-15")
df = pd.concat(
    pd.DataFrame(
        {"unique_id": site, "ds": hours, "y": 20 + size * np.sin(np.pi * hours.hour / 12) - weekend_dip}
    )
    for site, size in {"north": 4, "south": 7}.items()
)
df["y"] += random.normal(size=len(df))

quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
model = NHITS(h=24, input_size=48, max_steps=30, mlp_units=3 * [[64, 64]], scaler_type="robust", **quiet)
nf = NeuralForecast([model], freq="h")
nf.fit(df[df["ds"] < "2025-02-15"])

print(backtest(TTAPredictor(nf), df, start="2025-02-15"))
