"""Calendars as data have them. Each series counts its steps, so a misplaced row shows in the forecast."""

import numpy as np
import pandas as pd
import pytest
from pandas.tseries import offsets

from tta_plugin import TTAPredictor, backtest
from tta_plugin.data.grid import Grid


def hours(times, days, first, last):
    return times[times.dayofweek.isin(days) & (times.hour >= first) & (times.hour <= last)]


HOURS = pd.date_range("2025-02-03", "2025-04-20", freq="h")
HALF_HOURS = pd.date_range("2025-02-03", "2025-02-20", freq="30min")
DAYS = pd.date_range("2024-01-01", "2025-12-31")
CALENDARS = {
    "D Mon-Thu,Sun": (hours(DAYS, [6, 0, 1, 2, 3], 0, 0), 5),
    "D Mon-Sat": (hours(DAYS, range(6), 0, 0), 6),
    "D Mon,Wed,Fri": (hours(DAYS, [0, 2, 4], 0, 0), 3),
    "h Mon-Fri 08:00-17:00": (hours(HOURS, range(5), 8, 16).tz_localize("America/Chicago"), 9),
    "h Mon-Sun 06:00-22:00": (hours(HOURS, range(7), 6, 21), 16),
    "h Mon-Fri": (hours(HOURS, range(5), 0, 23), 24),
    "h Mon-Fri 09:00-18:00; Sat 09:00-13:00": (
        hours(HOURS, range(5), 9, 17).union(hours(HOURS, [5], 9, 12)),
        49,
    ),
    "30min Mon-Fri 09:00-11:00 13:00-15:00": (
        hours(HALF_HOURS, range(5), 9, 10).union(hours(HALF_HOURS, range(5), 13, 14)),
        8,
    ),
    "BME": (pd.date_range("2018", periods=70, freq="BME"), 12),
    "BMS": (pd.date_range("2018", periods=70, freq="BMS"), 12),
    "BQE": (pd.date_range("2010", periods=50, freq="BQE"), 4),
    "WOM-3FRI": (pd.date_range("2018", periods=70, freq="WOM-3FRI"), 12),
    "days 15,31": (pd.date_range("2021", periods=90, freq="SME"), 24),
    "days 1,16": (pd.date_range("2021", periods=90, freq="SMS-16"), 24),
    "days 10,25": (DAYS[DAYS.day.isin([10, 25])], 24),
    "days 1,11,21": (DAYS[DAYS.day.isin([1, 11, 21])], 36),
}


def naive(**arguments):
    return TTAPredictor("seasonal-naive", "none", **{"prediction_length": 8} | arguments)


def counting(times, id="a"):
    return pd.DataFrame({"unique_id": id, "ds": times, "y": np.arange(len(times)) + 0.5})


@pytest.mark.parametrize("name", CALENDARS)
def test_a_calendar_is_found_continued_and_saved(name, tmp_path):
    times, season = CALENDARS[name]
    df = counting(times)
    model = naive()
    model.update(df[:-9].drop(index=[7, 11]))
    assert str(model._stream.store.grid) == name
    model.save(tmp_path)
    for each, rows in ((TTAPredictor.load(tmp_path), df[-9:-8]), (naive(freq=name), df[:-8])):
        found = each.predict_df(rows)
        assert found["ds"].tolist() == times[-8:].tolist()
        assert found["base"][0] == df["y"].iloc[-8 - season]


@pytest.mark.parametrize(
    ("freq", "text"),
    [
        (offsets.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu"), "D Mon-Thu,Sun"),
        ("D sun-thu", "D Mon-Thu,Sun"),
        ("bh", "h Mon-Fri 09:00-17:00"),
        ("h Fri 22:00-02:00", "h Fri 22:00-24:00; Sat 00:00-02:00"),
        ("C", "1B"),
        ("SME", "days 15,31"),
        ("15m", "15min"),
        ("1mo", "1MS"),
        ("2w", "14D"),
        ("1q", "3MS"),
        ("5i", "5"),
    ],
)
def test_other_spellings_of_a_frequency(freq, text):
    assert str(Grid.of(freq)) == text


@pytest.mark.parametrize("freq", ["fortnight", "D Mon-Fry", "7min Mon-Fri", "days 30,31", "2BME", 1.5])
def test_an_unknown_frequency_names_some_that_work(freq):
    with pytest.raises(ValueError, match="Use one such as"):
        naive(freq=freq)


def test_a_month_end_that_a_holiday_moved_stays_in_its_month():
    times = pd.date_range("2022", periods=36, freq="BME")
    df = counting(times.where(times != "2024-03-29", pd.Timestamp("2024-03-28")))
    np.testing.assert_array_equal(naive(prediction_length=12).predict_df(df)["base"], df["y"][-12:])


@pytest.mark.parametrize(("freq", "length"), [("D", 15), ("D", 60), ("h", 80), ("h", 900), ("5min", 1500)])
def test_rows_that_are_missing_by_chance_close_nothing(freq, length):
    df = counting(pd.date_range("2025-01-06", periods=length, freq=freq))
    for seed in range(20):
        assert naive().read(df.sample(frac=0.9, random_state=seed)).grid == Grid.of(freq)


def test_jitter_within_opening_hours_goes_to_the_nearest_step():
    times, _ = CALENDARS["h Mon-Sun 06:00-22:00"]
    df = counting(times)
    jitter = np.random.default_rng(0).integers(-90, 90, len(df)).astype("m8[s]")
    model = naive(freq="h Mon-Sun 06:00-22:00")
    pd.testing.assert_frame_equal(model.copy().predict_df(df.assign(ds=times + jitter)), model.predict_df(df))


def test_the_default_learns_a_weekday_within_opening_hours():
    times, _ = CALENDARS["h Mon-Fri 08:00-17:00"]
    noise = np.random.default_rng(0).normal(size=len(times))
    df = counting(times).assign(y=times.hour + 10 * (times.dayofweek == 4) + noise)
    result = backtest(TTAPredictor("seasonal-naive", prediction_length=9, holidays="US"), df, n_windows=10)
    assert result.summary["gain"]["adapted"] > 70


@pytest.mark.parametrize("zone", ["Asia/Seoul", "Europe/London", "America/Los_Angeles"])
def test_weekdays_with_offsets_keep_their_dates_through_a_clock_change(zone):
    days = pd.date_range("2025-01-06", periods=80, freq="B", tz=zone)
    df = counting(days.astype(str))
    model = naive()
    for first, stop in ((0, 30), (30, 71), (71, 72)):
        found = model.predict_df(df[first:stop])
        assert found["ds"].tolist() == days[stop : stop + 8].tolist()
        assert found["base"][0] == df["y"][stop - 5]


def test_series_in_several_zones():
    def run(freq):
        zones = ("Europe/Paris", "Asia/Kolkata")
        parts = (
            counting(pd.date_range("2025-01-06", periods=40, freq=freq, tz=zone), zone) for zone in zones
        )
        return naive().predict_df(pd.concat(parts)).groupby("unique_id", sort=False)["ds"].first().astype(str)

    assert run("h").tolist() == ["2025-01-07 15:00:00+00:00", "2025-01-07 10:30:00+00:00"]
    assert run("D").tolist() == ["2025-02-15", "2025-02-15"]


def sales():
    """A table with its zeros, in which each product starts with a sale."""
    counts = np.random.default_rng(0).poisson([0.3, 1, 0.1, 0.6], (150, 4)).astype(float)
    counts[0] = counts[:, 1].clip(1)[0]
    counts[:, 1] = counts[:, 1].clip(1)
    counts[-12:, 2] = 0
    wide = pd.DataFrame(counts, pd.date_range("2025-01-01", periods=150, name="ds"), list("abcd"))
    df = wide.reset_index().melt("ds", var_name="unique_id", value_name="y")
    return df.assign(aisle=df["unique_id"].isin(["a", "b"]).map({True: "left", False: "right"}))


def test_absent_rows_as_zeros_equal_the_whole_table_at_every_tick():
    df = sales()
    whole, sparse = (
        TTAPredictor("seasonal-naive", "ridge", prediction_length=7, absent=absent)
        for absent in ("auto", "zero")
    )
    for first, last in (
        ("2025-01-01", "2025-05-25"),
        ("2025-05-26", "2025-05-28"),
        ("2025-05-29", "2025-05-29"),
    ):
        rows = df[df["ds"].between(first, last)]
        found = sparse.predict_df(rows[rows["y"] > 0]).sort_values(["unique_id", "ds"], ignore_index=True)
        pd.testing.assert_frame_equal(found, whole.predict_df(rows))


def test_absent_rows_as_zeros_in_a_backtest():
    df = sales()
    whole, sparse = (backtest(naive(absent="zero"), rows, n_windows=4) for rows in (df, df[df["y"] > 0]))
    pd.testing.assert_frame_equal(sparse.by("aisle"), whole.by("aisle"))


def test_a_revision_under_absent_zero_leaves_the_rows_between_alone():
    df = sales().query("unique_id == 'b'")
    model = naive(absent="zero").update(df).update(df.iloc[[-7, -1]].assign(y=9.0))
    assert model.predict_df(df[:0], ids=["b"])["base"][:7].tolist() == [9, *df["y"][-6:-1], 9]


def test_large_counts_with_an_outage_are_not_taken_for_sparse_sales():
    df = counting(DAYS[:100]).assign(y=500.0).drop(index=range(40, 65))
    assert naive().predict_df(df)["base"].eq(500).all()
