import numpy as np
import pandas as pd
import polars as pl
import pytest
from statsforecast import StatsForecast
from statsforecast.models import Naive, SeasonalNaive

from tta_plugin import TTAPredictor, backtest
from tta_plugin.checks import BackboneTrial, check_backbone
from tta_plugin.checks.backbones import equals_its_library

from .helpers import entries, frame, predictor, rolling, same_state, waves

DF = frame(waves())
MODELS = StatsForecast([Naive(), SeasonalNaive(24)], "h")
RECORDS = MODELS.cross_validation(8, DF, n_windows=150, step_size=1, level=[80])


def until(cutoff):
    return DF[DF["ds"] <= cutoff]


def test_conformance():
    def reference(trial):
        table = MODELS.forecast(8, trial.history, level=[80])
        columns = {"mean": "SeasonalNaive", "0.1": "SeasonalNaive-lo-80", "0.9": "SeasonalNaive-hi-80"}
        return {ours: table[theirs].to_numpy().reshape(-1, 8) for ours, theirs in columns.items()}

    check_backbone(
        RECORDS, reference, DF, cases=(), model="SeasonalNaive"
    )  # records cannot follow other data
    equals_its_library(BackboneTrial(pl.from_pandas(RECORDS), reference, DF, {"model": "SeasonalNaive"}))


def test_it_learns_as_from_the_model_itself_and_never_reads_the_actuals():
    points = RECORDS[["unique_id", "ds", "cutoff", "Naive"]].assign(y=1e9).sample(frac=1, random_state=0)
    test_data = rolling(entries(waves()), windows=30, distance=4)
    for found, expected in zip(
        TTAPredictor(points, warmup=0).predict(test_data.input),
        predictor("blend", warmup=0).predict(test_data.input),
        strict=True,
    ):
        np.testing.assert_allclose(found.forecast_array, expected.forecast_array, atol=1e-3)


def test_a_backtest_takes_the_recorded_cutoffs():
    sparse = RECORDS[RECORDS["cutoff"].dt.hour % 5 == 0]
    cutoffs = sorted(sparse["cutoff"].unique())
    for options, expected in [({}, cutoffs), ({"n_windows": 4}, cutoffs[-4:])]:
        result = backtest(TTAPredictor(sparse, model="Naive"), DF, keep_forecasts=True, **options)
        assert sorted(result.forecasts["cutoff"].unique()) == expected
        assert result.metrics["mse"]["adapted"] < 0.5 * result.metrics["mse"]["base"]


def test_the_warm_up_replays_earlier_records():
    fresh = MODELS.forecast(8, DF, level=[80])
    warmed, cold = (
        TTAPredictor(base, model="Naive").predict_df(DF, base_forecast=fresh)
        for base in (RECORDS, "recorded")
    )
    np.testing.assert_allclose(warmed["base"], fresh["Naive"])
    assert (set(warmed["status"]), set(cold["status"])) == ({"adapted"}, {"no gain yet"})


def test_forecasts_handed_in_tick_by_tick_equal_the_backtest(tmp_path):
    records = RECORDS[RECORDS["cutoff"].dt.hour % 8 == 0]
    expected = backtest(TTAPredictor(records, model="Naive"), DF, keep_forecasts=True).forecasts
    TTAPredictor("recorded", model="Naive").save(tmp_path)
    for cutoff, made in records.groupby("cutoff"):
        model = TTAPredictor.load(tmp_path)
        found = model.predict_df(until(cutoff), base_forecast=made.drop(columns=["cutoff", "y"]))
        model.save(tmp_path)
        np.testing.assert_allclose(found["0.9"], expected.loc[expected["cutoff"] == cutoff, "0.9"], atol=1e-4)

    state = model.get_state()
    model.predict_df(until(cutoff), base_forecast=made)
    assert same_state(model.get_state(), state)
    changed = model.predict_df(until(cutoff), base_forecast=made.assign(Naive=made["Naive"] + 0.1))
    np.testing.assert_allclose(changed["base"], made["Naive"] + 0.1)


def test_records_at_other_times_within_the_step_are_not_taken():
    shifted = MODELS.forecast(8, DF).assign(ds=lambda df: df["ds"] + pd.Timedelta("30min"))
    with pytest.raises(ValueError, match="No forecast of series 's0'"):
        TTAPredictor("recorded", model="Naive").predict_df(DF, base_forecast=shifted)


def test_its_own_output_is_a_recorded_base():
    kept = backtest(predictor("none"), DF, n_windows=5, keep_forecasts=True).forecasts
    pd.testing.assert_frame_equal(
        backtest(TTAPredictor(kept, "none"), DF, keep_forecasts=True).forecasts, kept
    )


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        (RECORDS, {}, r"\['Naive', 'SeasonalNaive'\] with model="),
        (RECORDS, {"model": "Naive"}, "No forecast of series 's0' from the cutoff 2024-01-17 15:00:00"),
        (RECORDS, {"model": "Naive", "prediction_length": 9}, "forecasts only 8 steps"),
        (
            RECORDS.assign(cutoff=RECORDS["cutoff"] + pd.Timedelta("1h")),
            {"model": "Naive"},
            "after its cutoff",
        ),
        (RECORDS.drop(columns="cutoff"), {"model": "Naive"}, "comes twice"),
        (RECORDS[:0], {}, "is empty"),
    ],
)
def test_bad_records_name_the_cause(records, options, message):
    with pytest.raises(ValueError, match=message):
        TTAPredictor(records, **options).predict_df(DF)
