import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tta_plugin import TTAPredictor, backtest
from tta_plugin.checks import Trial
from tta_plugin.checks.adapters import break_is_survived

from .helpers import frame, last_value, predictor
from .test_guard import Shift

DAY = 24
BREAK = 50
"""The day on which it comes."""


def cycles(series=1, days=120, seed=0):
    random = np.random.default_rng(seed)
    wave = np.sin(2 * np.pi * (np.arange(days * DAY) / DAY + random.random((series, 1))))
    return 200 + 40 * wave + 6 * random.normal(size=wave.shape)


def daily(values):
    """A backtest's forecasts, with the day counted from the break."""
    model = TTAPredictor("seasonal-naive", prediction_length=DAY)
    table = backtest(model, frame(values), start="2024-02-05", keep_forecasts=True).forecasts
    return table.assign(day=(table["ds"] - pd.Timestamp("2024-01-01")).dt.days - BREAK)


def errors(table, id="s0"):
    table = table[table["unique_id"] == id]
    return table[["base", "mean"]].sub(table["y"], axis=0).pow(2).groupby(table["day"]).sum()


def gain(errors):
    return 1 - errors["mean"].sum() / errors["base"].sum()


def broken(values, kind, size, hour):
    """The values, and the days until a seasonal-naive forecast has recovered."""
    values = values.copy()
    rest = values[0, BREAK * DAY + hour :]
    false = int(6 + 100 * size)
    if kind == "level":
        rest += 100 * 100**size
    elif kind == "unit":
        rest *= 1000 ** (size + 0.3 if size > 0.5 else size - 1)
    elif kind == "pattern":
        rest[:] = np.roll(rest, int(4 + 8 * size))
    else:
        rest[:false] = -9999 if kind == "sentinels" else rest[0]
        return values, 2 + (hour + false) // DAY
    return values, 2


@pytest.mark.parametrize("kind", ["level", "unit", "pattern", "sentinels", "stuck"])
@pytest.mark.slow
@settings(max_examples=2)
@given(size=st.floats(0, 1), hour=st.integers(0, 23), seed=st.integers(0, 99))
def test_after_a_break_the_base_is_never_far_ahead_and_the_gain_returns(kind, size, hour, seed):
    clean = cycles(8, seed=seed)
    values, recovered = broken(clean, kind, size, hour)
    table = daily(values)
    own = errors(table)
    stretches = own.loc[recovered + 2 :].rolling(5).sum().dropna()
    assert (stretches["mean"] < 1.2**2 * stretches["base"]).all()
    assert gain(own.loc[60:]) > 0.5 * gain(own.loc[:-1]) > 0.15
    peer, unharmed = (errors(each, "s1").loc[0:, "mean"].sum() for each in (table, daily(clean)))
    assert peer < 1.02 * unharmed


def statuses(values):
    return daily(values).query("unique_id == 's0'").groupby("day")["status"].first()


def test_the_status_says_why_the_base_stands():
    for kind, size in (("level", 0.9), ("unit", 0.0), ("sentinels", 0.3)):
        status = statuses(broken(cycles(days=70), kind, size, 0)[0])
        assert "break" in set(status.loc[1:4])
        assert set(status.loc[:0]) == set(status.loc[12:]) == {"adapted"}


def test_a_dead_series_is_left_to_the_base():
    values = cycles(days=70)
    values[0, BREAK * DAY :] = 0
    table = daily(values).query("day >= 3")
    assert set(table["status"]) == {"break"}
    assert (table[["mean", "0.1", "0.9"]] == 0).all(axis=None)


@pytest.mark.parametrize(("hours", "value"), [(1, 1e5), (DAY, 0.0), (4 * DAY, None)])
def test_a_spike_or_a_holiday_is_no_break(hours, value):
    values = cycles(days=70)
    holiday = values[0, BREAK * DAY + 5 :][:hours]
    holiday[:] = 0.6 * holiday if value is None else value
    assert "break" not in set(statuses(values))


def test_false_values_leave_the_scale_alone_and_mending_them_undoes_the_rest():
    values = np.maximum(0, cycles(days=70) - 190)
    false = np.arange(values.shape[1]) // DAY == BREAK
    mended, missing = (TTAPredictor("seasonal-naive", prediction_length=DAY) for _ in range(2))
    for model, fill in ((mended, -9999), (missing, np.nan)):
        for day in range(35, 56):
            model.predict_df(frame(np.where(false, fill, values)[:, : day * DAY]))
    scales = [model.get_state()[0]["scales/scale"] for model in (mended, missing)]
    np.testing.assert_allclose(*scales, rtol=0.03)
    mended.update(frame(values)[false].assign(y=np.nan))
    found, expected = (model.predict_df(frame(values)[55 * DAY : 58 * DAY]) for model in (mended, missing))
    assert found["0.1"].min() == 0
    np.testing.assert_allclose(found["mean"], expected["mean"], atol=0.1 * values.std())


def test_a_break_in_the_history_that_a_series_comes_with_is_found():
    values = cycles(days=90)
    values[0, : 20 * DAY] *= 1000
    assert gain(errors(daily(values))) > 0.3


@pytest.mark.full_training
@pytest.mark.parametrize("days_of_history", [2, 15])
@pytest.mark.slow
def test_newcomers_unlike_their_pool_lose_little(days_of_history):
    walks = frame(np.random.default_rng(7).normal(size=(12, 70 * DAY)).cumsum(1), ids=list(range(12)))
    df = pd.concat(
        [frame(cycles(16, days=70)), walks[walks.index % (70 * DAY) >= (30 - days_of_history) * DAY]]
    )
    days = pd.date_range("2024-01-01", periods=70)
    model = predictor("blend", prediction_length=DAY)
    model = backtest(model, df[df["ds"] < days[29]].iloc[: 16 * 29 * DAY], n_windows=20).predictor
    table = pd.concat(model.predict_df(df[df["ds"] < day]) for day in days[30:]).merge(walks)
    squared = table[["base", "mean"]].sub(table["y"], axis=0).pow(2)
    assert gain(squared[table["ds"] < days[44]]) > -0.1
    assert gain(squared[table["ds"] >= days[44]]) > -0.02


def test_a_correction_is_bounded_by_how_much_the_series_and_the_errors_have_moved():
    values = cycles(days=40)
    values[0, 30 * DAY :] = 200 + 0.1 * (values[0, 30 * DAY :] - 200)
    model = predictor(Shift(1), lambda x: last_value(x) - 30 * (x.std(1, keepdim=True) > 10))
    table = backtest(model, frame(values), start="2024-01-10", keep_forecasts=True).forecasts
    correction = (table["mean"] - table["base"]).abs()
    assert correction[table["ds"] < "2024-01-30"].max() > 25
    assert correction[table["ds"] > "2024-02-04"].max() < 5


def test_without_the_guard_proposals_count_in_full_through_a_break():
    values = broken(cycles(days=60), "level", 0.9, 0)[0]
    result = backtest(predictor(Shift(1), guard=False), frame(values), n_windows=60)
    assert result.statuses["adapted"] == 60


@pytest.mark.parametrize("seed", [5, 9])
def test_a_leap_too_small_to_look_false_is_survived(seed):
    break_is_survived(Trial("blend", seed))
