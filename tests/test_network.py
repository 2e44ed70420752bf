import holidays
import numpy as np
import pandas as pd
import pytest
import torch

from tta_plugin import Adapter, Network, TTAPredictor, backtest
from tta_plugin.adapters import Proposal, State
from tta_plugin.combine.confidence import tilted
from tta_plugin.data.calendar import Holidays

from .helpers import frame, last_value

pytestmark = pytest.mark.full_training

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


def kept(df=DF, windows=10, adapter="blend", **options):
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
    assert Holidays("de").count(None, first, first + 7).tolist() == [[0, 2, 1]]


@pytest.mark.parametrize("given", ["Germany!", "AU-ZZ", ["25/12/2024"], [20241225], {"a": "XX"}])
def test_holidays_that_cannot_be_read_are_refused(given):
    with pytest.raises(ValueError, match="such as 'DE' or 'AU-VIC'"):
        TTAPredictor("seasonal-naive", "network", holidays=given)


def test_what_nothing_reads_is_not_dropped_without_a_word():
    with pytest.warns(UserWarning, match="No adapter reads holidays"):
        model = TTAPredictor("seasonal-naive", "ridge", prediction_length=7, holidays="DE", warmup=0)
    with pytest.warns(UserWarning, match=r"reads the columns \['promotion', 'weather'\] of future_df"):
        model.predict_df(DF[DF["ds"] < "2021-03"], DF.drop(columns="y"))


def test_a_closure_is_forecast_as_nothing():
    is_open = np.random.default_rng(1).random(len(DF)) > 0.1
    df = DF.assign(open=is_open.astype(float), y=DF["y"] * is_open)
    table = kept(df, future_covariates=["open", "promotion", "weather"], holidays="DE").merge(df)
    assert table.loc[table["open"] == 0, "0.9"].mean() < 5  # of about 50
    assert (table["0.5"] - table["y"]).abs().mean() < 0.2 * (table["base"] - table["y"]).abs().mean()


def test_the_first_forecast_already_has_the_promotions():
    table = kept(windows=1, **DRIVERS).merge(DF).query("promotion == 1")
    assert (table["mean"] - table["y"]).abs().mean() < 0.3 * (table["base"] - table["y"]).abs().mean()


def test_odds_move_weight_to_one_expert_from_all_else():
    weights = torch.tensor([0.4, 0.1]).expand(1, 1, 3, 2)
    found = tilted(weights, torch.tensor([[[4.0, 1.0]]]))
    np.testing.assert_allclose(found[0, 0, 0], [1.6 / 2.2, 0.1 / 2.2], rtol=1e-6)


def split(cutoff="2021-09-01"):
    return DF[DF["ds"] <= cutoff], DF[DF["ds"] > cutoff].drop(columns="y")


def test_columns_that_nobody_named_may_go_missing_and_then_the_network_stands_aside():
    model = TTAPredictor("seasonal-naive", "network", prediction_length=7)
    first = model.predict_df(*split())
    assert (first["mean"] != first["base"]).all()
    past, _ = split("2021-09-12")
    with pytest.warns(UserWarning, match="do less without the covariate"):
        later = model.predict_df(past[["unique_id", "ds", "y"]])
    np.testing.assert_allclose(later["mean"], later["base"])


def test_a_named_covariate_must_not_go_missing():
    model = TTAPredictor("seasonal-naive", prediction_length=7, future_covariates="promotion")
    with pytest.raises(ValueError, match="needs the covariate 'promotion'"):
        model.predict_df(split()[0])


def test_columns_that_are_no_covariates_change_nothing():
    df = split("2021-03-01")[0][["unique_id", "ds", "y"]]
    odd = df.assign(tags=[["a"]] * len(df), age=pd.Timedelta(days=1), loaded=pd.Timestamp("2020"))
    many = df.assign(**{f"x{index}": 1.0 for index in range(17)})
    expected = TTAPredictor("seasonal-naive", prediction_length=7).predict_df(df)
    pd.testing.assert_frame_equal(
        TTAPredictor("seasonal-naive", prediction_length=7).predict_df(odd), expected
    )
    with pytest.warns(UserWarning, match="leave 17 further columns unread"):
        found = TTAPredictor("seasonal-naive", prediction_length=7).predict_df(many)
    pd.testing.assert_frame_equal(found, expected)


def test_entries_need_not_agree_on_fields_that_the_base_does_not_read():
    entry = {"start": pd.Period("2024-01-01", "D"), "target": DF["y"].to_numpy()[:90]}
    entries = [entry | {"item_id": "a", "feat_dynamic_real": np.ones((2, 97))}, entry | {"item_id": "b"}]
    forecasts = TTAPredictor("seasonal-naive", prediction_length=7).predict(entries)
    assert [forecast.item_id for forecast in forecasts] == ["a", "b"]


def test_a_learner_sees_the_covariates_that_were_foreseen_and_not_their_revision():
    class Witness(Adapter):
        reads_covariates = True

        def start(self, task):
            return State()

        def propose(self, state, windows):
            return Proposal(windows.frozen)

        def learn(self, state, feedback):
            seen.extend(feedback.covariates(1)["promotion"][:, 1:].flatten().tolist())

    seen = []
    model = TTAPredictor("seasonal-naive", Witness(), prediction_length=7, warmup=0)
    for cutoff in ("2021-03-01", "2021-03-08", "2021-03-15"):
        past, future = split(cutoff)
        model.predict_df(past.assign(promotion=1.0), future.assign(promotion=2.0))
    assert set(seen) == {2.0}


@pytest.mark.parametrize("seed", range(3))
def test_it_gets_no_head_start_on_random_walks(seed):
    walks = frame(np.random.default_rng(seed).normal(size=(1, 1500)).cumsum(1))
    model = TTAPredictor(last_value, prediction_length=4, context_length=24)
    result = backtest(model, walks, n_windows=20)
    assert result.predictor.report().weights["Network"] < 0.02
