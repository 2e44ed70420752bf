import numpy as np
import pandas as pd
import pytest
import torch

from tta_plugin import Analogs, HistoryRidge, ResidualRidge, TTAPredictor, backtest
from tta_plugin.stream.season import find_season

from .helpers import PUBLISHED, START, entries, frame, last_value, predictor, waves

NOISE = 0.1


def periodic(period, length, series=2, seed=0):
    random = np.random.default_rng(seed)
    shape = random.normal(size=(series, period))
    return shape[:, np.arange(length) % period] + NOISE * random.normal(size=(series, length))


def first_error(adapter, values, horizon=24, **options):
    """The error of the very first forecast, for which the base was never replayed."""
    model = predictor(adapter, prediction_length=horizon, **PUBLISHED | options)
    forecasts = model.predict(entries(values[:, :-horizon]))
    return np.sqrt(np.nanmean(np.square([forecast.mean for forecast in forecasts] - values[:, -horizon:])))


@pytest.mark.parametrize("adapter", [HistoryRidge(), HistoryRidge(pooling=None), Analogs()])
@pytest.mark.parametrize("period", [24, 168, 37])
def test_history_alone_gives_a_good_first_forecast(adapter, period):
    values = periodic(period, 2500)
    values[0, ::41] = np.nan
    assert first_error(adapter, values, horizon=48) < 2 * NOISE


def test_each_series_may_have_its_own_period():
    assert (
        first_error(HistoryRidge(), np.vstack([periodic(period, 1500, 1) for period in (17, 24, 50)]))
        < 2 * NOISE
    )


def test_find_season():
    random = np.random.default_rng(0)
    rows = [periodic(period, 2000, 1)[0] for period in (37, 24, 12, 168)]
    rows += [random.normal(size=2000), *random.normal(size=(20, 2000)).cumsum(1)]
    values = torch.tensor(np.array(rows))
    values = (values - values.mean(1, keepdim=True)) / values.std(1, keepdim=True)
    assert find_season(values, 24).tolist() == [37] + [24] * 24
    assert find_season(values, 1).tolist() == [37, 24, 12, 168] + [1] * 21


def test_analogs_tell_kinds_of_day_apart():
    random, hour = np.random.default_rng(0), np.arange(24)
    kinds = np.array([np.sin(hour * np.pi / 12), np.where(hour < 12, -1.0, 2.0)])
    days = kinds[random.integers(2, size=(8, 200))].reshape(8, -1)
    values = days + 0.02 * random.normal(size=days.shape)
    assert first_error(Analogs(), values, horizon=12) < 0.5 * first_error(HistoryRidge(), values, horizon=12)


def test_the_residual_ridge_removes_a_bias_of_a_base_that_is_otherwise_exact():
    def base(context):
        return context[:, -24:] + 1

    base_error, adapted = backtest(
        predictor(ResidualRidge(), base), frame(waves(3, 900)), n_windows=30
    ).metrics["mse"]
    assert adapted < 0.12 * base_error


@pytest.mark.parametrize("windows", [1, 5, 20])
def test_the_default_gains_with_few_windows(windows):
    model = TTAPredictor("seasonal-naive", prediction_length=24)
    base, adapted = backtest(model, entries(periodic(168, 2000)), n_windows=windows).metrics["mse"]
    assert adapted < 0.1 * base


@pytest.mark.parametrize("freq", ["s", "5min", "D", "B", "W", "MS", "YS"])
@pytest.mark.parametrize("horizon", [1, 13])
def test_any_frequency_and_length(freq, horizon):
    df = frame(periodic(4, 150, series=3), start="1990-01-01", freq=freq)
    df = pd.concat([df[:150], df[290:300], df[-40:]])
    table = predictor("blend", prediction_length=horizon).predict_df(df)
    assert np.isfinite(table.select_dtypes("number")).all().all()
    assert table["status"][0] == "adapted"


def test_a_jump_after_a_constant_history_gets_a_bounded_correction():
    values = np.append(np.full(200, 7.0), np.full(100, 50.0))
    kept = backtest(
        predictor("blend", last_value),
        [{"start": START, "target": values}],
        n_windows=150,
        step=1,
        keep_forecasts=True,
    ).forecasts
    assert (kept["mean"] - kept["base"]).abs().max() < 43
    assert (kept["mean"] == kept["base"])[kept["base"] == 7].all()


def test_the_large_gain_on_solar_is_no_leak(benchmark_data):
    panel = benchmark_data.solar()
    values, known = panel.values[:4, -3000:], 2800
    changed = np.hstack([values[:, :known], np.random.default_rng(0).uniform(0, 9, (4, 200))])

    def early_forecasts(values):
        dataset = [{"item_id": i, "start": panel.start, "target": row} for i, row in enumerate(values)]
        model = TTAPredictor("seasonal-naive", prediction_length=64)
        kept = backtest(model, dataset, n_windows=30, step=13, keep_forecasts=True).forecasts
        return kept[kept["cutoff"] < (panel.start + known).start_time].drop(columns="target")

    found = early_forecasts(values)
    assert (found["mean"] != found["base"]).any()
    pd.testing.assert_frame_equal(found, early_forecasts(changed), atol=1e-4)
