import numpy as np
import pandas as pd
import pytest

from .helpers import frame, predictor, same_state, waves

LEVELS = [f"0.{digit}" for digit in range(1, 10)]
DF = frame(waves(), ids=["b", "a", "c"])
TIMES = DF["ds"].unique()


def rows(start, stop, ids=("a", "b", "c")):
    return DF[DF["ds"].isin(TIMES[start:stop]) & DF["unique_id"].isin(list(ids))]


def test_the_result_is_long_by_first_appearance_then_time():
    table = predictor().predict_df(DF)
    assert list(table) == ["unique_id", "ds", "cutoff", "mean", *LEVELS, "base", "status"]
    assert table["unique_id"].tolist() == [id for id in "bac" for _ in range(8)]
    assert table["ds"].tolist() == 3 * pd.date_range(TIMES[-1], periods=9, freq="h")[1:].tolist()
    assert set(table["cutoff"]) == {TIMES[-1]}
    assert set(table["status"]) == {"adapted"}
    assert (np.diff(table[LEVELS]) >= 0).all()
    np.testing.assert_allclose(table["base"], waves()[:, -1].repeat(8), rtol=1e-6)


@pytest.mark.parametrize(
    ("names", "options"),
    [
        (["item_id", "timestamp", "target"], {}),
        (
            ["shop", "day", "sales"],
            {"id_column": "shop", "timestamp_column": "day", "target_column": "sales"},
        ),
    ],
)
def test_other_column_names(names, options):
    table = predictor(**options).predict_df(DF.set_axis(names, axis=1))
    assert list(table)[:2] == names[:2]
    np.testing.assert_array_equal(table["mean"], predictor().predict_df(DF)["mean"])


@pytest.mark.parametrize("dtype", ["int32", "category", "string"])
def test_ids_keep_their_type(dtype):
    df = frame(waves(2, 30), ids=[10, 2]).astype({"unique_id": dtype})
    assert predictor().predict_df(df)["unique_id"].dtype == df["unique_id"].dtype


@pytest.mark.parametrize(
    ("freq", "start", "tz"),
    [
        (freq, "2021-01-01", None)
        for freq in ("s", "15min", "D", "B", "W", "2W", "MS", "ME", "QS", "QE", "YS", "YE")
    ]
    + [
        ("h", "2024-10-25 21:15", "Europe/Berlin"),
        ("D", "2024-09-28", "Europe/Berlin"),
        ("h", "2024", "Asia/Kolkata"),
    ],
)
def test_time_stamps_continue_the_calendar(freq, start, tz):
    df = frame(waves(1, 34), start=start, freq=freq, tz=tz)
    table = predictor("none").predict_df(df[:26])
    pd.testing.assert_series_equal(table["ds"], df["ds"][26:].reset_index(drop=True))


def test_integer_times():
    df = pd.DataFrame({"unique_id": "a", "ds": [5, 10, 20], "y": [1, 2, 3]})
    assert predictor(prediction_length=2).predict_df(df)["ds"].tolist() == [25, 30]


def test_whole_history_new_rows_and_single_updates_agree():
    whole, new, single = (predictor(["dbcm", "blend"]) for _ in range(3))
    single.update(rows(0, 250))
    for start, stop in [(0, 300), (300, 324), (324, 348)]:
        expected = whole.predict_df(rows(0, stop))
        pd.testing.assert_frame_equal(new.predict_df(rows(start, stop)), expected)
        for step in range(start or stop - 50, stop):
            single.update(rows(step, step + 1))
        pd.testing.assert_frame_equal(single.predict_df(DF[:0], ids=["b", "a", "c"]), expected)


def test_shuffled_and_repeated_rows_give_the_same_forecast():
    found = predictor().predict_df(pd.concat([DF, DF[:50]]).sample(frac=1, random_state=0))
    expected = predictor().predict_df(DF)
    pd.testing.assert_frame_equal(
        *(table.sort_values(["unique_id", "ds"], ignore_index=True) for table in (found, expected))
    )


def test_a_retry_or_an_unrecorded_call_changes_nothing():
    model = predictor("dbcm")
    first, state = model.predict_df(rows(0, 300)), model.get_state()
    pd.testing.assert_frame_equal(model.predict_df(rows(0, 300)), first)
    peek = model.predict_df(DF, record=False)
    assert same_state(model.get_state(), state)
    pd.testing.assert_frame_equal(model.predict_df(DF), peek)


def test_changed_input_at_the_latest_cutoff_replaces_the_pending_forecast():
    model, direct = predictor(warmup=0), predictor(warmup=0)
    for each in (model, direct):
        each.predict_df(rows(0, 300))
    model.predict_df(rows(300, 301).assign(y=9.0))
    for start, stop in [(300, 301), (301, 320), (320, 340)]:
        pd.testing.assert_frame_equal(
            model.predict_df(rows(start, stop)), direct.predict_df(rows(start, stop))
        )


def test_ids_choose_what_is_forecast_and_the_rest_is_still_revealed():
    model = predictor()
    assert set(model.predict_df(DF, ids="a")["unique_id"]) == {"a"}
    assert set(model.predict_df(DF[:0], ids=["c"])["cutoff"]) == {TIMES[-1]}
    with pytest.raises(ValueError, match=r"Unknown series: \['z'\]"):
        model.predict_df(DF, ids=["z"])


def test_a_lagging_series_says_so():
    model = predictor()
    model.predict_df(rows(0, 300))
    model.predict_df(rows(300, 400, ids="ab"))
    assert set(model.predict_df(rows(300, 310, ids="c"))["status"]) == {"adapted but lagging"}


def test_short_constant_and_empty_series_pass_through():
    df = pd.concat(
        [
            DF,
            frame([[7.0] * 400, [np.nan] * 400], ids=["flat", "void"]),
            rows(398, 400, "a").assign(unique_id="new"),
        ]
    )
    table = predictor(["dbcm", "blend"]).predict_df(df)
    status = table.groupby("unique_id")["status"].first().to_dict()
    assert status == dict.fromkeys("abc", "adapted") | {
        "flat": "constant history",
        "void": "short history",
        "new": "short history",
    }
    passed = table[table["status"] != "adapted"]
    assert (passed[["mean", *LEVELS]].to_numpy() == passed[["base"]].to_numpy()).all()


def test_fit_serves_new_series_even_in_the_past():
    newcomer = frame(waves(1, 200, seed=5), ids=["new"], start="2020-01-01")
    actual = newcomer["y"][-8:].to_numpy()
    table = predictor().fit(DF).predict_df(newcomer[:-8])
    assert set(table["status"]) == {"adapted but lagging"}
    assert np.square(table["mean"] - actual).mean() < 0.3 * np.square(table["base"] - actual).mean()


def test_a_fitted_period_cannot_be_forecast_again():
    with pytest.raises(ValueError, match="already seen"):
        predictor().fit(DF).predict_df(rows(0, 390))


def test_reset_forgets_some_series_or_all():
    model = predictor("dbcm")
    model.predict_df(DF)
    model.reset(ids=["a"])
    arrays = model.get_state()[0]
    assert not arrays["adapter:DBCM/output.mix"][:, 0].any()  # what the others took from "a"
    assert arrays["adapter:DBCM/output.mix"][:, 1].any()
    model.predict_df(rows(0, 100, "a"))
    with pytest.raises(ValueError, match=r"reset\(\)"):
        model.predict_df(rows(0, 100, "b"))
    pd.testing.assert_frame_equal(
        model.reset().predict_df(rows(0, 99)), predictor("dbcm").predict_df(rows(0, 99))
    )


def test_a_mistyped_year_allocates_no_grid():
    df = frame(waves(1, 100), freq="s")
    df.loc[0, "ds"] = pd.Timestamp("1924-01-01")
    with pytest.raises(ValueError, match="'s0' jumps from 1924-01-01 00:00:00 to 2024-01-01 00:00:01"):
        predictor().predict_df(df)
    assert len(predictor(max_gap=10**10).predict_df(df)) == 8


@pytest.mark.parametrize(
    ("df", "message"),
    [
        (DF.drop(columns="y"), "target_column="),
        (DF.assign(ds="soon"), "Row 0 of column 'ds' has 'soon'"),
        (DF.astype({"y": str}), "must hold numbers"),
        (DF.assign(unique_id=None), "'unique_id' is empty in row 0"),
        (pd.concat([DF, DF[:1].assign(y=0)]), "'b' has two different values at 2024-01-01 00:00"),
        (pd.concat([DF, DF[:1].assign(ds=TIMES[-1] + pd.Timedelta("7min"))]), "'b' is off its grid"),
        (DF.assign(ds=DF["ds"] + pd.Timedelta("7min")), "off the grid of its earlier ones"),
        (DF[:0], "nothing to forecast"),
    ],
)
def test_a_bad_frame_names_the_cause_and_changes_nothing(df, message):
    model = predictor()
    model.predict_df(rows(0, 100))
    state = model.get_state()
    with pytest.raises(ValueError, match=message):
        model.predict_df(df)
    assert same_state(model.get_state(), state)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"adapter": "dbmc"}, "choose from"),
        ({"prediction_length": 0}, "prediction_length must be"),
        ({"quantile_levels": [10, 90]}, "between 0 and 1"),
        ({"warmup": -1}, "warmup"),
        ({"bounds": (1, 0)}, "low <= high"),
    ],
)
def test_a_bad_argument_names_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        predictor(**options)
