"""A file, a frame and the future's frame go by the same rules."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tta_plugin import TTAPredictor, backtest
from tta_plugin.cli import main

from .test_calendars import counting, naive


def from_file(content, *flags):
    """The command line's forecast from CSV text, or from a frame as parquet."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "in.csv" if isinstance(content, str) else "in.parquet")
        path.write_text(content) if isinstance(content, str) else content.to_parquet(path)
        where = ["--state", f"{folder}/state", "-o", f"{folder}/out.parquet"]
        assert (
            main(["forecast", str(path), "--base", "seasonal-naive", "--horizon", "8", *where, *flags]) == 0
        )
        return pd.read_parquet(f"{folder}/out.parquet")


@settings(max_examples=10)
@given(
    st.sampled_from(
        [
            ("Europe/Lisbon", "2025-10-26"),
            ("America/Denver", "2025-03-09"),
            ("Australia/Adelaide", "2025-04-06"),
        ]
    ),
    st.sampled_from(["h", "30min", "D", "B"]),
    st.integers(2, 30),
    st.integers(0, 999),
)
def test_one_panel_in_four_forms_and_any_order_across_a_clock_change(change, freq, after, seed):
    zone, day = change
    random = np.random.default_rng(seed)
    last = pd.date_range(day, periods=after + 8, freq=freq, tz=zone)[-1]
    times = pd.date_range(end=last, periods=90, freq=freq)
    df = pd.concat([counting(times, id).assign(y=random.gamma(5, size=90).round(3)) for id in "abc"])
    df = df.reset_index(drop=True).drop(index=random.integers(80, size=3))
    model = TTAPredictor("seasonal-naive", "ridge", prediction_length=8, warmup=4)
    expected = model.copy().predict_df(df)
    mixed = df.sample(frac=1, random_state=seed)
    flags = ["--adapter", "ridge", "--warmup", "4"]
    for found in (
        model.copy().predict_df(mixed),
        model.copy().predict_df(pl.from_pandas(mixed)).to_pandas(),
        from_file(mixed, *flags),
        from_file(mixed.to_csv(index=False), *flags, "--timezone", zone),
    ):
        found = found.sort_values(["unique_id", "ds"], ignore_index=True)
        pd.testing.assert_frame_equal(found, expected, check_dtype=False)


HOURS = pd.date_range("2025-01-13 01:00", periods=80, freq="h")
DAYS = pd.date_range("2025-01-13", periods=80)
WEEKS = pd.date_range("2019-12-30", periods=120, freq="7D")
MONTHS = pd.date_range("2020-01", periods=56, freq="MS")
QUARTERS = pd.date_range("2015-01", periods=40, freq="QS")
BEFORE = HOURS - np.timedelta64(1, "h")
SPELLINGS = {
    "date and time": (HOURS, {"Date": HOURS.strftime("%d.%m.%Y"), "Time": HOURS.strftime("%H:%M")}),
    "date and hour ending": (HOURS, {"Date": BEFORE.strftime("%F"), "Hour": BEFORE.hour + 1}),
    "24:00": (HOURS, {"when": [f"{time:%F}T{time.hour + 1:02}:00" for time in BEFORE]}),
    "year to hour": (HOURS, {"Year": HOURS.year, "Month": HOURS.month, "Day": HOURS.day, "Hour": HOURS.hour}),
    "year to day": (DAYS, {"day": DAYS.day, "month": DAYS.month, "year": DAYS.year}),
    "year and month's name": (MONTHS, {"Year": MONTHS.year, "Month": MONTHS.month_name()}),
    "year and week": (WEEKS, {"year": WEEKS.strftime("%G").astype(int), "week": WEEKS.strftime("%V")}),
    "year and quarter": (QUARTERS, {"year": QUARTERS.year, "quarter": QUARTERS.quarter}),
    "ISO weeks": (WEEKS, {"period": WEEKS.strftime("%G-W%V")}),
    "quarters": (QUARTERS, {"period": QUARTERS.to_period().strftime("%Y-Q%q")}),
    "months as statistical offices write them": (MONTHS, {"period": MONTHS.strftime("%YM%m")}),
    "months by name": (MONTHS, {"period": MONTHS.strftime("%b %Y")}),
}
CODES = {
    "202501": (MONTHS, MONTHS.strftime("%Y%m")),
    "202553": (WEEKS, WEEKS.strftime("%G%V")),
    "20254": (QUARTERS, QUARTERS.to_period().strftime("%Y%q")),
    "20250131": (DAYS, DAYS.strftime("%Y%m%d")),
    "2025031": (DAYS, DAYS.strftime("%Y%j")),
    "2025013123": (HOURS, HOURS.strftime("%Y%m%d%H")),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_times_as_people_write_them(name):
    times, columns = SPELLINGS[name]
    expected = naive().predict_df(counting(times))
    df = pd.DataFrame({**columns, "load": counting(times)["y"].to_numpy()})
    for found in (naive().predict_df(df), from_file(df.to_csv(index=False), "--adapter", "none")):
        assert found.iloc[:, 1].tolist() == expected["ds"].tolist()
        assert found["base"].tolist() == expected["base"].tolist()


@pytest.mark.parametrize("name", CODES)
def test_dates_as_integers_go_on_as_dates_in_their_own_form(name):
    times, codes = CODES[name]
    df = counting(codes.astype(int))
    model = naive().update(df[:-9])
    found = model.predict_df(df[-9:-8])
    assert found["ds"].tolist() == df["ds"][-8:].tolist()
    assert found["base"].tolist() == naive().predict_df(counting(times[:-8]))["base"].tolist()
    assert from_file(df[:-8].to_csv(index=False))["ds"].tolist() == times[-8:].tolist()
    result = backtest(naive(), df, start=df["ds"].iloc[-8], keep_forecasts=True)
    assert result.forecasts["ds"].tolist() == found["ds"].tolist()


def test_unix_times_are_instants_and_keep_their_fractions():
    stamps = 1_750_000_000_000 + 250 * np.arange(108)
    found = from_file(
        counting(stamps[:-8]).to_csv(index=False), "--date-format", "unix-ms", "--timezone", "Asia/Dubai"
    )
    assert found["ds"].tolist() == pd.to_datetime(stamps[-8:], unit="ms", utc=True).tolist()


@pytest.mark.parametrize("order", ["by series", "by time", "newest first"])
def test_the_hour_that_comes_twice_in_local_time(order):
    times = pd.date_range("2025-10-31", "2025-11-02 20:00", freq="30min", tz="America/Toronto")
    df = pd.concat([counting(times, id) for id in "ab"])
    expected = naive(prediction_length=48).predict_df(df)
    df = {"by series": df, "by time": df.sort_index(kind="stable"), "newest first": df[::-1]}[order]
    model = naive(prediction_length=48, timezone="America/Toronto")
    found = model.predict_df(df.assign(ds=df["ds"].dt.tz_localize(None)), ids=["a", "b"])
    pd.testing.assert_frame_equal(found.sort_values(["unique_id", "ds"], ignore_index=True), expected)


def test_a_file_with_a_row_for_each_level_of_its_header():
    names = pd.MultiIndex.from_product([["Close", "Open"], ["XY", "Z"]], names=["Price", "Ticker"])
    wide = pd.DataFrame(np.tile([1.5, 2.5, 3.5, 4.5], (80, 1)), DAYS.rename("Date"), names)
    found = from_file(wide.to_csv()).groupby("unique_id")["base"].first()
    assert found.to_dict() == {"Close XY": 1.5, "Close Z": 2.5, "Open XY": 3.5, "Open Z": 4.5}


@pytest.mark.parametrize("library", [pd.DataFrame, pl.from_pandas])
def test_several_id_and_target_columns(library, tmp_path):
    parts = [counting(DAYS).assign(store=store, unique_id=item) for store in (1, 2) for item in "ab"]
    df = pd.concat(parts).assign(y=lambda df: df["store"] + 10.0 * (df["unique_id"] == "b"), z=-1.0)
    model = naive(id_column=["store", "unique_id"], target_column=["y", "z"])
    model.update(library(df[df["ds"] < DAYS[-1]])).save(tmp_path)
    found = TTAPredictor.load(tmp_path).predict_df(library(df[df["ds"] == DAYS[-1]]))
    assert list(found.columns[:4]) == ["store", "unique_id", "target_name", "ds"]
    by_id = dict(
        zip(zip(*(found[name] for name in found.columns[:3]), strict=True), found["base"], strict=True)
    )
    assert (len(by_id), by_id[2, "b", "y"], by_id[1, "a", "y"], by_id[1, "b", "z"]) == (8, 12, 1, -1)

    recorded = TTAPredictor(found, "none", id_column=["store", "unique_id"], target_column=["y", "z"])
    assert recorded.predict_df(df)["base"].tolist() == list(found["base"])


PROMOTED = np.random.default_rng(0).random(208) < 0.3
SHOP = counting(pd.date_range("2025-01-01", periods=208, freq="h", tz="Europe/Rome"), 7).assign(
    y=20 + 30.0 * PROMOTED + np.random.default_rng(1).normal(size=208), on_offer=PROMOTED
)
AHEAD = SHOP[-8:].drop(columns="y")


@pytest.fixture(scope="module")
def shop():
    model = TTAPredictor("seasonal-naive", "network", prediction_length=8, future_covariates="on_offer")
    model.predict_df(SHOP[:-16], SHOP[-16:-8])
    return model


@pytest.mark.parametrize(
    "future",
    [
        AHEAD.assign(on_offer=AHEAD["on_offer"].astype(str)),
        AHEAD.assign(on_offer=AHEAD["on_offer"].astype(int).astype(str)),
        AHEAD.set_axis(["Unique ID", "DS", "On Offer"], axis=1),
        AHEAD.rename(columns={"ds": "date"}),
        AHEAD.assign(ds=AHEAD["ds"].dt.tz_localize(None)),
        AHEAD.assign(ds=AHEAD["ds"].dt.tz_convert("UTC").astype(str)),
        AHEAD.assign(unique_id="7")[::-1],
    ],
)
@pytest.mark.filterwarnings("error::tta_plugin.notices.TTAWarning")
def test_the_future_frame_may_be_spelled_otherwise(shop, future):
    expected = shop.predict_df(SHOP[:-8], AHEAD, record=False)
    assert np.corrcoef(expected["mean"], AHEAD["on_offer"])[0, 1] > 0.8
    pd.testing.assert_frame_equal(shop.predict_df(SHOP[:-8], future, record=False), expected)


def test_a_hole_in_the_future_frame_is_refused(shop):
    with pytest.raises(ValueError, match="'on_offer' of series 7 for each of the next 8 steps"):
        shop.predict_df(SHOP[:-8], AHEAD.drop(index=203))


def test_one_series_with_a_regressor_and_no_id():
    model = TTAPredictor("seasonal-naive", "network", prediction_length=8)
    found = model.predict_df(SHOP[:-8].drop(columns="unique_id"), SHOP.drop(columns=["unique_id", "y"]))
    assert found["unique_id"].unique().tolist() == ["y"]
    assert np.corrcoef(found["mean"], AHEAD["on_offer"])[0, 1] > 0.8


def test_labels_that_an_earlier_state_held_as_text_get_the_code_of_their_value():
    from zlib import crc32

    from tta_plugin.persistence.migrations import migrate

    codes = np.array([crc32(b"True"), crc32(b"12"), crc32(b"sale"), 2.5, np.nan])
    found = migrate("covariate:offer", {"cells": codes}, 2, None)["cells"]
    np.testing.assert_array_equal(found, [1, 12, crc32(b"sale"), 2.5, np.nan])


def test_numbers_that_the_future_frame_holds_as_text():
    df = SHOP.assign(on_offer=1.5 * PROMOTED)
    model = TTAPredictor("seasonal-naive", "network", prediction_length=8)
    expected = model.predict_df(df[:-8], df[-8:])
    pd.testing.assert_frame_equal(model.predict_df(df[:-8], df[-8:].astype({"on_offer": str})), expected)
    with pytest.raises(ValueError, match="'on_offer' must hold numbers"):
        model.predict_df(df[:-8], df[-8:].assign(on_offer="tbd"))


@pytest.mark.parametrize(
    ("df", "arguments", "message"),
    [
        (counting(DAYS).assign(ds=[[1]] * 80), {}, r"has '\[1\]', which is not a date"),
        (counting(DAYS), {"id_column": "ds"}, "cannot hold the ids and also"),
        (counting(DAYS).assign(status="open"), {"id_column": ["unique_id", "status"]}, "'status' of its own"),
        (counting(MONTHS.strftime("%b-%y")), {}, "date_format="),
    ],
)
def test_a_frame_that_cannot_be_read_names_the_cause(df, arguments, message):
    with pytest.raises(ValueError, match=message):
        naive(**arguments).predict_df(df)
