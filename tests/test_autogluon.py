"""Run by ``make autogluon``, in an environment with AutoGluon's versions of the libraries."""

import numpy as np
import pytest

from tta_plugin import TTAPredictor, backtest
from tta_plugin.checks import check_backbone
from tta_plugin.checks.backbones import sample_frame

from .helpers import KNOWN_AHEAD, chronos_forecast, frame, waves, with_covariates

autogluon = pytest.importorskip("autogluon.timeseries")
pytestmark = pytest.mark.filterwarnings("ignore", "error:Not compared")


@pytest.mark.parametrize("horizon", [16, 80])
def test_chronos_bolt_conforms(pipeline, horizon):
    check_backbone(
        pipeline("chronos-bolt-tiny"), chronos_forecast, sample_frame(2), prediction_length=horizon
    )


def test_chronos_2_conforms_with_covariates(pipeline):
    data = with_covariates(sample_frame(1, 80))
    check_backbone(pipeline("chronos-2"), chronos_forecast, data, prediction_length=8, **KNOWN_AHEAD)


def test_its_forecasts_are_one_base_among_others(pipeline, tmp_path):
    from statsforecast.models import AutoETS

    df = frame(waves(3, 400)).rename(columns={"unique_id": "item_id", "ds": "timestamp", "y": "target"})
    fitted = autogluon.TimeSeriesPredictor(prediction_length=8, path=tmp_path, verbosity=0)
    fitted.fit(df, hyperparameters={"Naive": {"n_jobs": 1}})
    handed = fitted.predict(df).to_data_frame().reset_index()
    bases = {"autogluon": "recorded", "bolt": pipeline("chronos-bolt-tiny"), "ets": AutoETS(24, "ANA")}
    predictor = TTAPredictor(bases, prediction_length=8)
    np.testing.assert_allclose(predictor.predict_df(df, base_forecast=handed)["base"], handed["mean"])
    assert not predictor.report().failures.any()
    metrics = backtest(TTAPredictor([bases["bolt"], bases["ets"]], prediction_length=8), df).metrics
    assert metrics["mse"]["adapted"] < metrics["mse"]["base"]
