import numpy as np
import pandas as pd
import pytest
from gluonts.evaluation import make_evaluation_predictions
from gluonts.model.forecast import SampleForecast
from gluonts.model.predictor import Predictor

from tta_plugin import StateError, TTAPredictor, backtest

from .helpers import arrays, entries, frame, last_value, predictor, rolling, waves
from .test_promises import Bias

VALUES = waves(2, 24 * 30)
DF = frame(VALUES)
DAY_AHEAD = {"lead_time": 14, "prediction_length": 24}
UNTIL_NINE = DF[DF["ds"] <= "2024-01-29 09:00"]


def test_a_forecast_at_nine_covers_tomorrow_and_equals_a_longer_one_there(pipeline):
    base = pipeline("chronos-bolt-tiny")
    found = TTAPredictor(base, "ridge", **DAY_AHEAD).predict_df(UNTIL_NINE)
    longer = TTAPredictor(base, "none", prediction_length=38).predict_df(UNTIL_NINE)
    tomorrow = longer[longer["ds"] >= "2024-01-30"].reset_index(drop=True)
    pd.testing.assert_frame_equal(found[["ds", "cutoff", "base"]], tomorrow[["ds", "cutoff", "base"]])
    assert TTAPredictor(base, lead_time=14).prediction_length == 50


def test_a_backtest_scores_only_the_leads_asked_for():
    result = backtest(predictor(**DAY_AHEAD), DF, start="2024-01-20", keep_forecasts=True)
    kept = result.forecasts
    assert set(kept["cutoff"].dt.hour) == {9}
    assert kept["ds"].min() == pd.Timestamp("2024-01-20")
    np.testing.assert_allclose(kept["y"], kept[["unique_id", "ds"]].merge(DF)["y"])
    assert list(result.by_lead.index) == list(range(15, 39))
    mse = ((kept["mean"] - kept["y"]) ** 2).mean()
    assert result.metrics["mse"]["adapted"] == pytest.approx(mse)
    assert result.predictor.report().metrics["mse"]["adapted"] == pytest.approx(mse, rel=0.01)
    assert result.summary["gain"]["adapted"] > 50
    assert result.summary["mse"]["seasonal naive"] < 0.1
    assert "<img" in result.to_html()


def test_nothing_is_learned_from_the_leads_in_the_gap():
    def wild_in_the_gap(context):
        forecast = last_value(context).clone()
        forecast[:, :3] += 2
        return forecast

    found, expected = (
        backtest(predictor(Bias(), base, lead_time=3), DF, n_windows=30, keep_forecasts=True)
        for base in (wild_in_the_gap, last_value)
    )
    pd.testing.assert_frame_equal(found.forecasts, expected.forecasts)
    assert not found.predictor.get_state()[0]["adapter:Bias/bias"][:, :3].any()


@pytest.mark.parametrize("options", [{}, DAY_AHEAD, {"lead_time": 14}])
def test_recorded_forecasts_may_start_after_a_gap(options):
    live = backtest(predictor("none", **DAY_AHEAD), DF, n_windows=25, keep_forecasts=True).forecasts
    model = TTAPredictor(live[["unique_id", "ds", "cutoff", "mean"]], "ridge", **options)
    assert (model.lead_time, model.prediction_length) == (14, 24)
    result = backtest(model, DF, keep_forecasts=True)
    columns = ["unique_id", "ds", "cutoff", "base"]
    pd.testing.assert_frame_equal(result.forecasts[columns], live[columns])
    assert result.summary["gain"]["adapted"] > 50


@pytest.mark.parametrize("first", ["2024-01-29 10:00", "2024-01-30"])
def test_a_forecast_that_is_handed_in_may_cover_the_gap_or_not(first):
    handed = DF[DF["ds"] >= first].rename(columns={"y": "model"})
    found = TTAPredictor("recorded", "none", **DAY_AHEAD).predict_df(UNTIL_NINE, base_forecast=handed)
    np.testing.assert_array_equal(found["base"], VALUES[:, -24:].ravel())


def test_a_gap_that_was_not_asked_for_is_refused_with_its_length():
    handed = DF[DF["ds"] >= "2024-01-30"].rename(columns={"y": "model"})
    with pytest.raises(ValueError, match="lead_time=14 and a prediction_length of at most 24"):
        TTAPredictor("recorded").predict_df(UNTIL_NINE, base_forecast=handed)


class Late(Predictor):
    """Forecasts each step as its distance from the cutoff."""

    def predict(self, dataset, **kwargs):
        leads = self.lead_time + 1 + np.arange(self.prediction_length)
        for entry in dataset:
            yield SampleForecast(leads[None] * 1.0, entry["start"] + len(entry["target"]) + self.lead_time)


def test_it_means_what_it_does_in_gluonts():
    model = TTAPredictor(Late(4, lead_time=3), "none")
    found, _ = make_evaluation_predictions(entries(VALUES), model)
    expected, _ = make_evaluation_predictions(entries(VALUES), model.base)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.start_date == theirs.start_date
        np.testing.assert_array_equal(ours.mean, theirs.mean)
    later = TTAPredictor(Late(4, lead_time=3), "none", lead_time=5).predict(entries(VALUES))
    assert arrays(later)[0, 0].tolist() == [6, 7]


def test_what_cannot_be_forecast_is_refused(tmp_path):
    with pytest.raises(ValueError, match="pass lead_time=3"):
        TTAPredictor(Late(4, lead_time=3), lead_time=1).predict_df(DF)
    with pytest.raises(ValueError, match="with the lead time is 6, but the base forecasts only 4"):
        TTAPredictor(Late(4), lead_time=2, prediction_length=4).predict_df(DF)
    with pytest.raises(ValueError, match="which the test set must include"):
        predictor(lead_time=2).predict(rolling(entries(VALUES), horizon=8).input)
    model = predictor(lead_time=2)
    expected = model.predict_df(DF)
    model.save(tmp_path)
    pd.testing.assert_frame_equal(TTAPredictor.load(tmp_path, last_value).predict_df(DF), expected)
    with pytest.raises(StateError, match="lead_time = 2"):
        TTAPredictor.load(tmp_path, last_value, lead_time=3)
