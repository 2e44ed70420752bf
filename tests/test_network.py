import holidays
import numpy as np
import pandas as pd
import pytest

from tta_plugin import Network, TTAPredictor, backtest
from tta_plugin.data.calendar import Holidays

from .helpers import frame

DAYS = pd.date_range("2021-01-01", "2024-05-31")


def sales(series=6, seed=0):
    """Weekly cycles with promotions, a labelled kind of weather, and German holidays."""
    random = np.random.default_rng(seed)
    shape = (series, len(DAYS))
    promotion = random.random(shape) < 0.1
    weather = random.choice(["sun", "rain", "snow"], shape)
    closed = DAYS.isin(pd.to_datetime(list(holidays.country_holidays("DE", years=range(2021, 2025)))))
    values = 50 + 8 * (DAYS.dayofweek == 5) + 25 * promotion - 10 * (weather == "snow") - 35 * closed
    df = frame(values + random.normal(0, 2, shape), start=DAYS[0], freq="D")
    return df.assign(promotion=promotion.ravel().astype(float), weather=weather.ravel()), DAYS[closed]


DF, CLOSED = sales()
DRIVERS = {"future_covariates": ["promotion", "weather"], "holidays": "DE"}


def kept(df=DF, windows=10, adapter="network", **options):
    model = TTAPredictor("seasonal-naive", adapter, prediction_length=7, **options)
    return backtest(model, df, n_windows=windows, keep_forecasts=True).forecasts


def test_it_catches_promotions_labels_and_holidays_with_a_base_that_reads_none():
    table = kept(**DRIVERS).merge(DF)
    error = (table["mean"] - table["y"]).abs()
    assert error[table["promotion"] == 1].mean() < 5
    assert error[table["weather"] == "snow"].mean() < 4
    assert error[table["ds"].isin(CLOSED)].mean() < 8
    assert 0.7 < table["y"].between(table["0.1"], table["0.9"]).mean() < 0.9


def test_covariates_count_as_they_were_known_at_the_cutoff():
    options = {"adapter": Network(steps=60), "guard": False, "future_covariates": "promotion", "warmup": 0}
    expected = kept(**options)
    cutoff = expected["cutoff"].unique()[4]
    changed = DF.assign(
        weather=DF["weather"].mask(DF["ds"] > cutoff, "hail"),
        promotion=DF["promotion"].mask(DF["ds"] > cutoff + pd.Timedelta(days=7), 5),
        y=DF["y"].mask(DF["ds"] > cutoff, 0),
    )
    moved = (kept(changed, **options)["mean"] - expected["mean"]).abs().groupby(expected["cutoff"]).max()
    assert moved[:cutoff].max() < 1e-4 < moved.iloc[5]


def test_ticks_through_a_saved_state_equal_the_backtest(tmp_path):
    options = DRIVERS | {"holidays": {"s0": "DE-BY", "s1": CLOSED}, "guard": False, "warmup": 0}
    expected = kept(windows=3, adapter=Network(steps=60), **options)
    TTAPredictor("seasonal-naive", Network(steps=60), prediction_length=7, **options).save(tmp_path)
    for cutoff, rows in expected.groupby("cutoff"):
        model = TTAPredictor.load(tmp_path)
        found = model.predict_df(DF[DF["ds"] <= cutoff], DF[DF["ds"] > cutoff].drop(columns="y"))
        model.save(tmp_path)
        np.testing.assert_allclose(found["mean"], rows["mean"], atol=1e-3)


def test_holidays_follow_local_time():
    class Flags(Network):
        def propose(self, state, windows):
            found.append(windows.holidays(windows.slot.new_tensor(range(1, 37)))[0].tolist())
            return super().propose(state, windows)

    found = []
    df = frame(np.random.default_rng(0).normal(size=(1, 90)), start="2024-12-21", tz="Pacific/Auckland")
    TTAPredictor(
        "seasonal-naive", Flags(steps=1), prediction_length=36, holidays=["2024-12-25"], warmup=0
    ).predict_df(df)
    assert found == [[0] * 6 + [1] * 24 + [0] * 6]


def test_a_week_counts_the_holidays_in_it():
    first = np.array([["2024-12-16", "2024-12-23", "2024-12-30"]], "M8[D]").astype(int)
    assert Holidays("de").count(["a"], first, first + 7).tolist() == [[0, 2, 1]]


@pytest.mark.parametrize("given", ["Germany!", "AU-ZZ", ["25/12/2024"], [20241225], {"a": "XX"}])
def test_holidays_that_cannot_be_read_are_refused(given):
    with pytest.raises(ValueError, match="such as 'DE' or 'AU-VIC'"):
        TTAPredictor("seasonal-naive", "network", holidays=given)


def test_what_nothing_reads_is_not_dropped_without_a_word():
    with pytest.warns(UserWarning, match="No adapter reads holidays"):
        model = TTAPredictor("seasonal-naive", "ridge", prediction_length=7, holidays="DE", warmup=0)
    with pytest.warns(UserWarning, match="future_df is not used"):
        model.predict_df(DF[DF["ds"] < "2021-03"], DF.drop(columns="y"))
