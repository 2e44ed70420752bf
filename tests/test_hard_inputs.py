"""Inputs that have broken other libraries. The remaining kinds are tested with their interface."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch

from tta_plugin import TTAPredictor, backtest
from tta_plugin.backbones import Backbone, Forecast

from .helpers import PUBLISHED, frame, last_value, predictor, same_state, waves

DF = frame(waves(2, 300))
LEVELS = [f"0.{digit}" for digit in range(1, 10)]


def times_of(stamps, horizon=2, **options):
    df = pd.DataFrame({"unique_id": "a", "ds": stamps, "y": 1.0})
    return predictor("none", prediction_length=horizon, **options).predict_df(df)["ds"].astype(str).tolist()


@pytest.mark.parametrize("start", ["2024-10-26 22:00", "2024-03-30 22:00"])
def test_hours_run_through_a_clock_change(start):
    times = pd.date_range(start, periods=10, freq="h", tz="Europe/Berlin")
    assert times_of(times[:4], 6) == times[4:].astype(str).tolist()
    assert times_of(times[:8]) == times[8:].astype(str).tolist()


@pytest.mark.parametrize(
    ("stamps", "expected"),
    [
        (["2024-01-31", "2024-02-29", "2024-03-31", "2024-04-30"], ["2024-05-31", "2024-06-30"]),
        (["2023-07-01", "2023-08-01", "2023-09-01"], ["2023-10-01", "2023-11-01"]),
        (["2023-01-28", "2023-02-28"], ["2023-03-28", "2023-04-28"]),
        (["2023-12-30", "2024-01-30", "2024-02-29"], ["2024-03-30", "2024-04-30"]),
        (
            ["2024-05-23", "2024-05-24", "2024-05-28", "2024-05-29", "2024-05-30"],
            ["2024-05-31", "2024-06-03"],
        ),
    ],
)
def test_months_and_business_days(stamps, expected):
    assert times_of(pd.to_datetime(stamps)) == expected


@pytest.mark.parametrize("unit", ["s", "ms", "us"])
def test_the_unit_of_a_time_stamp_does_not_matter(unit):
    model = predictor()
    model.update(DF[DF["ds"] < "2024-01-10"])
    table = model.predict_df(DF.astype({"ds": f"M8[{unit}]"}))
    assert table["ds"].dtype == f"M8[{unit}]"
    np.testing.assert_array_equal(table["mean"], predictor().predict_df(DF)["mean"])


@pytest.mark.parametrize("convert", [lambda ds: ds.dt.to_period("M"), lambda ds: ds.dt.date])
def test_periods_and_dates_come_back_as_such(convert):
    df = frame(waves(1, 30), freq="MS").assign(ds=lambda df: convert(df["ds"]))
    assert predictor().predict_df(df[:22])["ds"].tolist() == df["ds"][22:].tolist()


@pytest.mark.parametrize(
    "types",
    [
        {},
        {"unique_id": pl.Categorical, "ds": pl.Date},
        {"unique_id": pl.Enum(["s1", "s0"]), "ds": pl.Datetime("ms", "UTC")},
    ],
)
def test_polars_comes_back_with_its_own_types(types):
    df = frame(waves(2, 100), freq="ME")
    given, expected = pl.from_pandas(df).cast(types), predictor().predict_df(df)
    for table in (predictor().predict_df(given), predictor().predict_df(given.lazy())):
        assert [table.schema[name] for name in ("unique_id", "ds", "cutoff")] == [
            *given.dtypes[:2],
            given.dtypes[1],
        ]
        assert table["ds"].dt.date().to_list() == expected["ds"].dt.date.tolist()
        np.testing.assert_array_equal(table["mean"], expected["mean"])
    assert isinstance(
        backtest(predictor().fit(given[:50]), given, n_windows=2, keep_forecasts=True).forecasts, pl.DataFrame
    )


def test_a_wide_frame_equals_a_long_one():
    wide, expected = DF.pivot(index="ds", columns="unique_id", values="y"), predictor().predict_df(DF)
    for given in (wide, wide.rename_axis(None), wide.reset_index(), DF.set_index(["unique_id", "ds"])):
        pd.testing.assert_frame_equal(predictor().predict_df(given), expected)
    table = predictor().predict_df(pl.from_pandas(wide.rename_axis("date").reset_index()))
    assert table.columns[:2] == ["unique_id", "date"]
    np.testing.assert_array_equal(table["mean"], expected["mean"])
    with pytest.raises(ValueError, match="id_column="):
        predictor().predict_df(DF.set_axis(["shop", "ds", "sales"], axis=1))
    with pytest.raises(ValueError, match="id_column="):
        predictor().predict_df(DF.assign(unique_id=DF.index // 300).set_axis(["shop", "ds", "sales"], axis=1))


def test_jitter_goes_to_the_nearest_step_when_the_frequency_is_given():
    noise = pd.to_timedelta(np.random.default_rng(0).integers(-200, 200, len(DF)), "s")
    jittered, whole, ticking = DF.assign(ds=DF["ds"] + noise), predictor(freq="h"), predictor(freq="h")
    pd.testing.assert_frame_equal(whole.predict_df(jittered), predictor().predict_df(DF))
    ticking.update(jittered[DF["ds"] < "2024-01-13"])
    for _, tick in jittered[DF["ds"] >= "2024-01-13"].groupby(DF["ds"]):
        ticking.update(tick)
    pd.testing.assert_frame_equal(ticking.predict_df(tick), whole.predict_df(jittered))
    with pytest.raises(ValueError, match="freq="):
        predictor().predict_df(jittered)
    with pytest.raises(ValueError, match="share a step of 6h"):
        predictor(freq="6h").predict_df(DF)


def test_absent_rows_equal_missing_values_and_infinities_are_missing():
    absent = np.isin(DF.index, [40, 41, 296, 297, *range(500, 530)])
    expected = predictor("blend").predict_df(DF.assign(y=DF["y"].mask(absent)))
    for df in (DF[~absent], DF.assign(y=DF["y"].mask(absent, np.inf))):
        pd.testing.assert_frame_equal(predictor("blend").predict_df(df), expected)


def test_after_an_outage_longer_than_the_context_the_base_sees_the_last_value():
    table = predictor("none").predict_df(DF.assign(y=DF["y"].mask(DF.index % 300 > 200)))
    np.testing.assert_allclose(table["base"], DF["y"][[200, 500]].repeat(8), rtol=1e-6)


@pytest.mark.parametrize(("rule", "expected"), [("last", 9.0), ("mean", 5.0)])
def test_a_rule_for_duplicates(rule, expected):
    df = pd.DataFrame({"unique_id": "a", "ds": [1, 2, 3, 3], "y": [0.0, 0.0, 1.0, 9.0]})
    assert predictor("none", duplicates=rule).predict_df(df)["base"][0] == expected


def test_a_revised_value_is_not_learned_twice():
    plain, revised = predictor(), predictor()
    for model in (plain, revised):
        model.predict_df(DF[DF["ds"] < "2024-01-12"])
        model.predict_df(DF[DF["ds"] < "2024-01-13"])
    revised.update(DF[255:256].assign(y=6.5))
    for model in (plain, revised):
        model.predict_df(DF[DF["ds"] >= "2024-01-13"])
    first, second = (model.get_state()[0] for model in (plain, revised))
    assert not np.array_equal(first["history/cells"], second["history/cells"], equal_nan=True)
    np.testing.assert_array_equal(first["metrics/sums"][..., 0], second["metrics/sums"][..., 0])
    np.testing.assert_allclose(first["guard/sums"][..., -1, -1], second["guard/sums"][..., -1, -1])


def test_a_subset_and_a_newcomer_keep_their_own_scale():
    df = frame(waves(3, 300) * [[1], [500], [1 / 3]], ids=["a", "b", "c"])
    model, early = predictor("blend"), df["ds"] < "2024-01-13"

    def widths(table):
        return (table["0.9"] - table["0.1"]).groupby(table["unique_id"]).mean()

    first = widths(model.predict_df(df[early & (df["unique_id"] != "c")]))
    alone = widths(model.predict_df(df[early & (df["unique_id"] == "b")]))
    later = widths(model.predict_df(df[df["unique_id"] != "a"]))
    assert alone["b"] == first["b"]
    assert later["b"] / later["c"] == pytest.approx(1000, rel=0.5)
    assert model.ids == ["a", "b", "c"]


def test_series_of_one_two_and_many_rows_at_a_horizon_of_one():
    df = pd.concat([DF[:300], DF[299:300].assign(unique_id="one"), DF[298:300].assign(unique_id="two")])
    model = predictor("blend", prediction_length=1)
    assert model.predict_df(df)["status"].tolist() == ["adapted", "short history", "short history"]
    assert model.report().statuses[["adapted", "short history"]].tolist() == [1, 2]


@pytest.mark.parametrize("adapter", ["blend", "dbcm", "race-tf"])
@pytest.mark.parametrize("level", [0.0, 7.0])
def test_a_constant_series_and_its_jump(adapter, level):
    df = frame([[level] * 200 + [50.0] * 30])
    kept = backtest(predictor(adapter), df, n_windows=20, step=3, keep_forecasts=True).forecasts
    values = kept[["mean", *LEVELS]]
    assert (values[kept["cutoff"] < df["ds"][200]] == level).all(axis=None)
    assert values.stack().between(0, 120).all()


def test_a_high_level_with_a_bfloat16_base_and_any_units():
    def run(factor):
        df = frame(factor * (1e6 + 100 * np.sin(np.arange(500)[None] * np.pi / 12)))
        base = lambda x: last_value(x / factor).bfloat16().double() * factor  # noqa: E731
        return backtest(predictor("blend", base), df, n_windows=10).metrics["mae"] / factor

    errors = run(1.0)
    assert errors["adapted"] < 0.5 * errors["base"]
    for factor in (1e-9, 1e9):
        np.testing.assert_allclose(run(factor), errors, rtol=1e-2)


def test_counts_that_drop_to_zero_stay_at_or_above_it():
    counts = np.append(np.random.default_rng(0).poisson(20, 200), np.zeros(100))
    model = predictor("blend", lambda x: x.mean(1, keepdim=True).expand(-1, 8, -1))
    kept = backtest(model, frame([counts]), n_windows=50, step=2, keep_forecasts=True).forecasts
    assert kept[["mean", *LEVELS]].min(axis=None) == 0


class Crossing(Backbone):
    levels, prediction_length = (0.1, 0.5, 0.9), 8

    def forecast(self, contexts):
        mean = contexts.values[:, -1:].expand(-1, 8)
        return Forecast(mean, mean[..., None] + torch.tensor([1.0, 0.0, 2.0]))


def test_crossing_quantiles_are_sorted_and_a_far_level_is_labelled():
    with pytest.warns(UserWarning, match=r"\[0.99\] are extrapolated"):
        table = TTAPredictor(Crossing(), quantile_levels=[0.1, 0.5, 0.9, 0.99], warmup=0).predict_df(DF)
    assert (np.diff(table[["0.1", "0.5", "0.9", "0.99"]]) >= 0).all()


def test_one_wild_sample_or_actual_moves_little():
    def sampler(wild):
        def base(context):
            samples = context[:, None, -1:] + torch.randn(len(context), 100, 8, 1)
            return samples.index_fill(1, torch.tensor(0), 1e6) if wild else samples

        return predictor("ridge", base, warmup=8).predict_df(DF)["mean"]

    np.testing.assert_allclose(sampler(True), sampler(False), atol=0.2)
    spiked = predictor("blend").predict_df(DF.assign(y=DF["y"].mask(DF.index == 230, 1e6)))
    np.testing.assert_allclose(spiked["mean"], predictor("blend").predict_df(DF)["mean"], atol=1.0)


def test_actuals_in_one_call_or_in_24_leave_equal_states():
    at_once, singly = (predictor(["dbcm", "blend"], **PUBLISHED) for _ in range(2))
    late = DF["ds"] >= "2024-01-12 12:00"
    for model in (at_once, singly):
        model.predict_df(DF[~late])
    at_once.update(DF[late])
    for _, tick in DF[late].groupby("ds"):
        singly.update(tick)
    assert same_state(at_once.get_state(), singly.get_state())


def test_a_mistyped_year_is_refused_and_nothing_is_lost():
    model = predictor()
    model.predict_df(DF)
    state = model.get_state()
    for year, message in ((2042, "jumps from 2024-01-13 11:00:00 to 2042"), (3024, "the year 3024")):
        with pytest.raises(ValueError, match=message):
            model.predict_df(DF[-1:].assign(ds=np.array([f"{year}-01-13T12"], "M8[s]")))
    assert same_state(model.get_state(), state)


@pytest.mark.parametrize("name", ["prediction_length", "context_length", "history_length"])
def test_sizes_past_the_limits_are_refused(name):
    with pytest.raises(ValueError, match=f"{name} is 1,000,000,000, but the limit is"):
        predictor(**{name: 10**9})
