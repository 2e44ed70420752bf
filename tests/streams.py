"""Unguarded streams whose forecasts were recorded with the release of saved format 1."""

import numpy as np

from tta_plugin import DBCM, RACE, CoRe, TTAPredictor, backtest
from tta_plugin.adapters import PRESETS
from tta_plugin.backbones import Backbone, Forecast

from .helpers import PUBLISHED, entries, frame, predictor, rolling, waves, with_covariates

COLUMNS = ["mean", "0.1", "0.5", "0.9"]


class PriceAware(Backbone):
    """The last day, moved by the price ahead and, a little, by every other covariate."""

    covariates = None
    prediction_length = 4
    context_length = 24

    def forecast(self, contexts):
        dynamic = contexts.dynamic().nan_to_num()
        price = dynamic[:, contexts.catalog.covariates.dynamic.index("price")]
        rest = 1e-3 * (dynamic[:, :, :-4].mean((1, 2)).tanh() + contexts.static().sum(1))
        return Forecast(contexts.values[:, :4] - 0.4 * (price[:, -4:] - price[:, :4]) + rest[:, None])


def with_gaps(values):
    values = values.copy()
    values[np.random.default_rng(3).random(values.shape) < 0.02] = np.nan
    values[0, 420:440] = np.nan
    return values


def backtested(model, df, **options):
    return backtest(model, df, keep_forecasts=True, **options).forecasts[COLUMNS].to_numpy()


def unguarded_blend_with_gaps():
    model = predictor(PRESETS["blend"][:3], guard=False, calibrate=False, warmup=64)
    return backtested(model, frame(with_gaps(waves(3, 600))), n_windows=30, step=7)


def published_dbcm_on_channels():
    model = predictor(DBCM(initial_gain=0.3), **PUBLISHED)
    test_data = rolling(entries([waves(3, 300)]), windows=100, distance=1)
    return np.stack([forecast.mean for forecast in model.predict(test_data.input)])[::3]


def race_and_core_after_fit():
    adapters = [RACE(gate=False, neighbours=8, capacity=256), CoRe(batch_size=8)]
    model = predictor(adapters, **PUBLISHED).fit(frame(waves(2, 200, seed=4), ids=["x", "y"], start="2023"))
    return backtested(model, frame(waves(2, 300)), n_windows=30, step=3)


def covariates():
    model = TTAPredictor(
        PriceAware(), "ridge", future_covariates="price", guard=False, calibrate=False, warmup=64
    )
    return backtested(model, with_covariates(frame(waves(2, 300))), n_windows=40, step=3)


STREAMS = (
    unguarded_blend_with_gaps,
    published_dbcm_on_channels,
    race_and_core_after_fit,
    covariates,
)
