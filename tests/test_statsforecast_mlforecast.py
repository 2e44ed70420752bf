import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from mlforecast import MLForecast
from mlforecast.lag_transforms import ExpandingMean, RollingMean
from mlforecast.target_transforms import Differences, LocalStandardScaler
from mlforecast.utils import PredictionIntervals
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, Ridge
from statsforecast import StatsForecast
from statsforecast import models as statistical
from statsforecast.utils import ConformalIntervals

from tta_plugin import StateError, TTAPredictor, backtest
from tta_plugin.checks import check_backbone
from tta_plugin.checks.backbones import sample_frame

from .helpers import frame, waves, with_covariates

pytestmark = pytest.mark.filterwarnings("error:Not compared")
H = 6
DATA = sample_frame(2, 120)
PRICED = with_covariates(DATA)[["unique_id", "ds", "y", "price"]]


def columns_of(table, name):
    found = {"mean": name, "0.1": f"{name}-lo-80", "0.7": f"{name}-hi-40"}
    return {ours: table[own].to_numpy().reshape(-1, H) for ours, own in found.items() if own in table}


def history_of(trial, *more):
    """Neither library takes gaps, and ours are filled with the previous value."""
    return trial.history.filter(["unique_id", "ds", "y", *more]).ffill()


@pytest.mark.parametrize(
    ("model", "level"),
    [
        (statistical.AutoETS(24, "ANA"), [40, 80]),
        (statistical.AutoTheta(24), [40, 80]),
        (statistical.SeasonalNaive(24), [40, 80]),
        (statistical.CrostonClassic(), None),
        (statistical.WindowAverage(5, prediction_intervals=ConformalIntervals(n_windows=2, h=H)), [40, 80]),
        (statistical.ARIMA((1, 0, 0)), [40, 80]),
    ],
    ids=lambda each: str(each),
)
def test_statsforecast_conforms(model, level):
    def reference(trial):
        history = history_of(trial, "price")
        future = trial.future if model.uses_exog else None
        library = StatsForecast([model], pd.infer_freq(history["ds"].unique()))
        return columns_of(library.forecast(H, history, future, level), repr(model))

    data, cases = DATA, ["blank labels", "masks", "gaps at the end", "daily data"]
    options = {}
    if model.uses_exog:
        data, options = PRICED, {"future_covariates": "price"}
    check_backbone(StatsForecast([model], "h"), reference, data, cases=cases, prediction_length=H, **options)


def test_several_of_its_models_score_as_in_its_own_cross_validation():
    library = StatsForecast([statistical.Naive(), statistical.SeasonalNaive(24)], "h")
    expected = library.cross_validation(H, DATA, n_windows=4, step_size=H)
    names = ["Naive", "SeasonalNaive"]
    for base in (library, expected):
        result = backtest(TTAPredictor(base, model=names, prediction_length=H), DATA, n_windows=4)
        for name in names:
            assert result.metrics["mse"][name] == pytest.approx(
                ((expected[name] - expected["y"]) ** 2).mean()
            )
    with pytest.raises(ValueError, match=r"one of the models \['Naive', 'SeasonalNaive'\].* several"):
        TTAPredictor(library)


def test_an_error_of_a_model_is_not_hidden_but_its_fallback_is_used():
    negative = DATA.assign(y=DATA["y"] - 7)
    model = statistical.AutoETS(model="MNN")
    with pytest.raises(ValueError, match="Inappropriate model"):
        TTAPredictor(model, "none", prediction_length=H).predict_df(negative)
    library = StatsForecast([model], "h", fallback_model=statistical.HistoricAverage())
    found = TTAPredictor(library, "none", prediction_length=H).predict_df(negative)
    np.testing.assert_allclose(found["mean"], library.forecast(H, negative)["AutoETS"])


def fitted(data=DATA, model=None, fit=None, **options):
    features = {"lags": [1, 2, 24], "date_features": ["hour", "dayofweek"]} | options
    return MLForecast({"m": model or LinearRegression()}, "h", **features).fit(data, **fit or {})


def ml_forecast(trial):
    library = copy.deepcopy(trial.base)
    history = history_of(trial, *library.ts.features_order_)
    if isinstance(library.ts.static_features_["unique_id"].dtype, pd.CategoricalDtype):
        history = history.astype({"unique_id": "category"})
    future = trial.future[["unique_id", "ds", "price"]] if "price" in history else None
    level = None if library._cs_df is None else [40, 80]
    return columns_of(library.predict(H, new_df=history, X_df=future, level=level), "m")


HOURLY = ["blank labels", "masks", "gaps at the end"]
SIZED = PRICED.assign(size=PRICED["unique_id"].map({"s0": 1.0, "s1": 4.0}))[["size", *PRICED]]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (DATA, {"target_transforms": [Differences([24]), LocalStandardScaler()]}),
        (DATA, {"lag_transforms": {1: [ExpandingMean(), RollingMean(6, global_=True)]}}),
        (DATA, {"fit": {"max_horizon": H}}),
        (DATA, {"fit": {"prediction_intervals": PredictionIntervals(n_windows=3, h=H)}}),
        (SIZED, {"fit": {"static_features": ["size"]}, "model": HistGradientBoostingRegressor(max_iter=5)}),
    ],
    ids=["transforms", "pooled", "direct", "conformal", "covariates"],
)
def test_mlforecast_conforms(data, options):
    check_backbone(fitted(data, **options), ml_forecast, data, cases=HOURLY, prediction_length=H)


def test_mlforecast_with_its_own_names_labels_and_month_ends():
    data = frame(waves(3, 60), start="2010-01-31", freq="ME").set_axis(["shop", "month", "sales"], axis=1)
    data = data.astype({"shop": "category"}).assign(region=lambda df: pd.Categorical(df["shop"] == "s1"))
    data["region"] = data["region"].cat.rename_categories(["north", "south"])
    model = HistGradientBoostingRegressor(max_iter=5, min_samples_leaf=3)
    library = MLForecast(model, "ME", lags=[1, 12], date_features=["month"])
    data = data.rename(columns={"month": "when"})
    library.fit(data, "shop", "when", "sales", static_features=["shop", "region"])
    series, expected = library.ts, library.predict(H).iloc[:, -1]
    for given in (data, data.drop(columns="region")):
        np.testing.assert_allclose(
            TTAPredictor(library, "none", prediction_length=H).predict_df(given)["mean"], expected
        )
    entries = [
        {"item_id": id, "start": pd.Period("2010-01", "M"), "target": rows.to_numpy()}
        for id, rows in data.groupby("shop", observed=True)["sales"]
    ]
    found = TTAPredictor(library, "none", prediction_length=H).predict(entries)
    np.testing.assert_allclose(np.concatenate([each.mean for each in found]), expected)
    assert library.ts is series


def test_mlforecast_on_daily_data():
    daily = frame(waves(2, 120), freq="D")
    library = MLForecast({"m": Ridge()}, "D", lags=[1, 7], date_features=["dayofweek"]).fit(daily)
    check_backbone(library, ml_forecast, daily, cases=["daily data"], prediction_length=H)


def test_a_state_tells_a_refitted_model_from_a_copy(tmp_path):
    bases = {"ml": fitted(), "ets": statistical.AutoETS(24, "ANA")}
    TTAPredictor(bases, "none", prediction_length=H).update(DATA).save(tmp_path)
    assert TTAPredictor.load(tmp_path, pickle.loads(pickle.dumps(bases))).bases == ["ml", "ets"]
    for name, other in {"ml": fitted(DATA[:200]), "ets": statistical.AutoETS(12, "ANA")}.items():
        with pytest.raises(StateError, match=f"The base '{name}' is not the"):
            TTAPredictor.load(tmp_path, bases | {name: other})
    with pytest.raises(ValueError, match="is not fitted"):
        TTAPredictor(MLForecast(Ridge(), "h", lags=[1]))
