import numpy as np
import pandas as pd
import pytest
import torch
from gluonts.ev import metrics
from gluonts.model import evaluate_model

from tta_plugin import backtest

from .helpers import START, entries, frame, last_value, predictor, rolling, same_state, waves

DF = frame(waves())


def test_metrics_equal_those_of_gluonts():
    values = waves()
    values[0, [10, 390]] = np.nan
    result = backtest(predictor(), frame(values), n_windows=12, step=5)
    levels = np.arange(1, 10) / 10
    wanted = [metrics.MSE(), metrics.MAE(), metrics.MASE(), metrics.MeanWeightedSumQuantileLoss(levels)]
    assert list(result.metrics) == ["mse", "mae", "mase", "wql", "coverage", "wape", "bias", "sql"]
    for row, adapter in {"base": "none", "adapted": "ridge"}.items():
        test_data = rolling(entries(values), windows=12, distance=5)
        expected = evaluate_model(predictor(adapter), test_data=test_data, metrics=wanted)
        np.testing.assert_allclose(result.metrics.loc[row][:4], expected.iloc[0], rtol=1e-6)


def test_kept_forecasts_equal_production_and_hold_the_actuals():
    model = predictor("dbcm")
    result = backtest(model, DF, n_windows=4, keep_forecasts=True)
    assert same_state(model.get_state(), ({}, {}))
    kept = result.forecasts
    for cutoff, table in kept.groupby("cutoff"):
        expected = model.predict_df(DF[DF["ds"] <= cutoff])
        pd.testing.assert_frame_equal(table.drop(columns="y").reset_index(drop=True), expected, atol=1e-4)
    assert kept["y"].equals(kept.drop(columns="y").merge(DF, how="left")["y"])
    assert result.metrics.loc["adapted", "coverage"] == kept["y"].between(kept["0.1"], kept["0.9"]).mean()
    pd.testing.assert_frame_equal(
        result.predictor.predict_df(DF[:0], ids=["s0", "s1", "s2"]), model.predict_df(DF), atol=1e-4
    )


def test_a_used_predictor_is_left_as_it_was():
    model = predictor()
    model.predict_df(DF[DF["ds"] < "2024-01-10"])
    state = model.get_state()
    backtest(model, DF, n_windows=3).predictor.reset(ids=["s0"])
    assert same_state(model.get_state(), state)


@pytest.mark.parametrize(
    ("options", "cutoffs"),
    [
        ({}, range(319, 392, 8)),
        ({"n_windows": 2, "step": 3}, [388, 391]),
        ({"start": "2024-01-16 12:00"}, [371, 379, 387]),
        ({"start": "2024-01-16 12:00", "n_windows": 2}, [371, 379]),
    ],
)
def test_cutoffs(options, cutoffs):
    kept = backtest(predictor("none"), DF, keep_forecasts=True, **options).forecasts
    assert kept["cutoff"].unique().tolist() == DF["ds"][list(cutoffs)].tolist()


def test_a_multivariate_data_set():
    result = backtest(predictor(), [{"start": START, "target": waves()}], n_windows=5, keep_forecasts=True)
    assert set(result.forecasts["channel"]) == {0, 1, 2}
    pd.testing.assert_frame_equal(result.metrics, backtest(predictor(), DF, n_windows=5).metrics, atol=1e-5)


def test_base_and_adapted_are_scored_on_the_same_points_when_the_base_fails():
    def base(context):
        return torch.where(context[:, -1:] > 16, torch.nan, last_value(context))

    assert np.isfinite(backtest(predictor(base=base), DF, step=1).metrics["mse"]).all()


def test_progress_bar(capsys):
    backtest(predictor("none"), DF, n_windows=2, progress=True)
    assert "6/6" in capsys.readouterr().err


def test_data_too_short_for_one_window():
    with pytest.raises(ValueError, match="whole horizon of 8"):
        backtest(predictor(), DF[:8])
