"""Following a message's advice gives the right result."""

import io
import re
import shlex

import numpy as np
import pandas as pd
import pytest

from tta_plugin import TTAPredictor, backtest
from tta_plugin.cli import main

from .test_calendars import counting, naive, sales
from .test_one_way_in import SHOP

DAYS = pd.date_range("2025-01-01", periods=60)
HOURS = pd.date_range("2025-10-25", periods=45, freq="h", tz="Europe/Vienna")
JITTER = np.random.default_rng(0).integers(-200, 200, 60).astype("m8[s]")
DAILY = counting(DAYS)
SECOND_SUNDAYS = pd.date_range("2020", periods=60, freq="MS") + (8 + np.arange(60) % 5).astype("m8[D]")
SPARSE = sales().query("y > 0").drop(columns="aisle")
SHOPS = pd.concat([DAILY.assign(shop=shop, item=item) for shop in (1, 2) for item in "pq"])


def csv(df, **options):
    return df.to_csv(index=False, **options)


# A file, its flags, which piece of advice to take, and the first time and base value that are right.
FILES = {
    "day or month": (csv(DAILY[:12], date_format="%d/%m/%Y"), "", 0, "2025-01-13", 5.5),
    "month or day": (csv(DAILY[:12], date_format="%m/%d/%Y %H:%M"), "", 1, "2025-01-13", 5.5),
    "spreadsheet days": (csv(counting(45658 + np.arange(60))), "", 0, "2025-03-02", 53.5),
    "steps": (csv(counting(45658 + np.arange(60))), "", 1, "45718", 59.5),
    "unix": (csv(counting(DAYS.asi8 // 10**9)), "", 0, "2025-03-02", 53.5),
    "months": (csv(counting(202401 + np.arange(12))), "", 0, "2025-01-01", 0.5),
    "weeks": (csv(counting(202401 + np.arange(12))), "", 1, "2024-03-25", 11.5),
    "thousands": ("ds;y\n1;1,234\n2;2,500\n", "", 0, "3", 2500),
    "decimals": ("ds;y\n1;1,234\n2;2,500\n", "", 1, "3", 2.5),
    "Windows' encoding": (csv(DAILY.assign(unique_id="Köln")).encode("cp1252"), "", 0, "2025-03-02", 53.5),
    "UTF-16": (csv(DAILY).encode("utf-16"), "", 1, "2025-03-02", 53.5),
    "the last of two": (csv(pd.concat([DAILY, DAILY[53:54].assign(y=1.5)])), "", 0, "2025-03-02", 1.5),
    "the mean of two": (csv(pd.concat([DAILY, DAILY[53:54].assign(y=1.5)])), "", 1, "2025-03-02", 27.5),
    "jitter": (csv(counting(DAYS + JITTER)), "", 0, "2025-03-02", 53.5),
    "jitter on weekdays": (csv(counting(pd.bdate_range("2025", periods=60) + 4 * JITTER.astype("m8[m]") + np.timedelta64(17, "h"))), "", 0, "2025-03-26 18:00:00", 55.5),
    "some day of the month": (csv(counting(SECOND_SUNDAYS)), "", 0, "2025-01-09", 48.5),
    "rows finer than freq": (csv(counting(HOURS.tz_localize(None)[:24])), "--freq 4h", 0, "2025-10-26 05:00:00", 5),
    "an id": (csv(SHOPS.query("item == 'p'")[["ds", "shop", "y"]].replace({"shop": {1: "n", 2: "s"}})), "", 0, "2025-03-02", 53.5),
    "two ids": (csv(SHOPS.assign(y=SHOPS["y"] * SHOPS["shop"], unique_id=SHOPS["item"]).drop(columns="item")), "", 0, "2025-03-02", 53.5),
    "a time of day": (csv(counting(HOURS.tz_convert("UTC").strftime("%F")).assign(at=HOURS.tz_convert("UTC").strftime("%H:00"))), "", 0, "2025-10-26 19:00:00", 21.5),
    "left-out zeros": (csv(SPARSE), "", 0, "2025-05-31", sales()["y"][143]),
    "a long gap": (csv(counting(DAYS[:58].append(DAYS[58:] + np.timedelta64(700, "D")))), "", 0, "2027-01-31", None),
    "polars' minutes": (csv(counting(pd.date_range("2025", periods=9, freq="2min"))), "--freq 2m", 0, "2025-01-01 00:18:00", None),
}  # fmt: skip
# Where only the user knows the value, the message names the flag.
FLAGS = {
    "--timezone": (csv(counting(HOURS.tz_localize(None))), "Europe/Vienna", "2025-10-26 20:00:00+01:00", 21.5),
    "--target-column": (csv(DAILY.rename(columns={"y": "sold"}).assign(price=2)), "sold", "2025-03-02", 53.5),
    "--timestamp-column": (csv(counting(range(9)).rename(columns={"ds": "n"})), "n", "9", 8.5),
    "--date-format": (csv(DAILY, date_format="%Yx%mx%d"), "%Yx%mx%d", "2025-03-02", 53.5),
    "--freq": (csv(DAILY[:1]), "D", "2025-01-02", 0.5),
}  # fmt: skip


@pytest.fixture
def run(tmp_path, capsys):
    """One tick. Returns the forecast or, if it fails, its one line on standard error."""

    def run(content, flags):
        (tmp_path / "in.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        tick = f"forecast {tmp_path}/in.csv --state {tmp_path}/state --base seasonal-naive --adapter none"
        failed = main(shlex.split(f"{tick} --horizon 1 {flags}"))
        out, err = capsys.readouterr()
        assert len(err.splitlines()) == 1
        assert "Error" not in err
        return err if failed else pd.read_csv(io.StringIO(out), dtype={"ds": str, "n": str})

    return run


def require(found, time, value):
    assert not isinstance(found, str), found
    assert found.iloc[0, found.columns.get_loc("cutoff") - 1] == time
    assert value is None or found["base"][0] == value


@pytest.mark.parametrize("name", FILES)
def test_flags_that_a_message_gives(name, run):
    content, flags, choice, time, value = FILES[name]
    message = run(content, flags)
    advice = re.findall(r"((?: --[a-z-]+ (?:'[^']*'|\S+?(?=[.,:]?\s)))+)", message)
    require(run(content, flags + advice[choice]), time, value)


@pytest.mark.parametrize("flag", FLAGS)
def test_flags_that_a_message_names(flag, run):
    content, given, time, value = FLAGS[flag]
    assert flag in run(content, "")
    require(run(content, f"{flag} {given}"), time, value)


def test_going_back_in_time(run, tmp_path, capsys):
    run(csv(DAILY), "")
    assert "tta-plugin reset" in run(csv(DAILY[:30]), "")
    assert main(["reset", str(tmp_path / "state"), "a"]) == 0
    capsys.readouterr()
    require(run(csv(DAILY[:30]), ""), "2025-01-31", 23.5)


def test_a_later_tick_that_jitters_or_lacks_its_zone(run):
    run(csv(counting(HOURS[:20])), "--timezone Europe/Vienna")
    late = csv(counting(HOURS[20:21] + np.timedelta64(9, "s")))
    require(run(late, re.search(r"--freq \w+", run(late, ""))[0]), "2025-10-25 21:00:00+02:00", None)


def advised(error):
    """The first argument in a message, with its value."""
    name, value = re.search(r"(\w+)=('[^']*'|\d+)", str(error.value)).groups()
    return {name: value.strip("'") if "'" in value else int(value)}


def test_a_row_at_a_closed_time():
    model = naive().update(DAILY[DAYS.dayofweek < 6][:-6])
    with pytest.raises(ValueError, match="is closed") as error:
        model.predict_df(DAILY[-8:])
    assert naive(**advised(error)).predict_df(DAILY[DAYS.dayofweek < 6])["ds"].dt.dayofweek[0] == 6
    assert model.predict_df(DAILY[DAYS.dayofweek < 6])["ds"].dt.dayofweek[0] == 0


def test_times_that_have_lost_their_zone(tmp_path):
    df = counting(HOURS[:20])
    local = df[-1:].assign(ds=HOURS[19].tz_localize(None))
    model = naive().update(df[:-1])
    model.save(tmp_path)
    with pytest.raises(ValueError, match="Earlier times had") as error:
        model.predict_df(local)
    assert TTAPredictor.load(tmp_path, **advised(error)).predict_df(local)["ds"][0] == HOURS[20]


def test_a_mistyped_year_among_sparse_sales():
    df = pd.concat([SPARSE, SPARSE[:1].assign(ds=pd.Timestamp("2026-05-30"))])
    with pytest.raises(ValueError, match="mistyped") as error:
        naive(absent="zero").predict_df(df)
    assert naive(absent="zero", **advised(error)).predict_df(df)["cutoff"].eq("2026-05-30").all()


def test_a_future_frame_with_a_zone_that_the_history_lacks():
    df = counting(HOURS[:20]).assign(price=1.0)
    past = df[:12].assign(ds=HOURS[:12].tz_localize(None))
    arguments = {"prediction_length": 8, "future_covariates": "price"}
    with pytest.raises(ValueError, match="timezone="):
        TTAPredictor("seasonal-naive", **arguments).predict_df(past, df[12:])
    found = TTAPredictor("seasonal-naive", timezone="Europe/Vienna", **arguments).predict_df(past, df[12:])
    assert found["ds"].tolist() == HOURS[12:20].tolist()


def test_times_that_a_clock_change_skipped_or_that_cannot_be_put_in_order():
    spring = counting(pd.date_range("2025-03-29", periods=60, freq="h"))
    with pytest.raises(ValueError, match=r"Row 26 .* leave the time zone out"):
        naive(timezone="Europe/Vienna").predict_df(spring)
    assert naive().predict_df(spring)["base"][0] == 36.5

    shuffled = counting(HOURS).sample(frac=1, random_state=0)
    with pytest.raises(ValueError, match="in time order, or write the times with their UTC offsets"):
        naive(timezone="Europe/Vienna").predict_df(shuffled.assign(ds=shuffled["ds"].dt.tz_localize(None)))
    for df in (shuffled.astype({"ds": str}), counting(HOURS.tz_localize(None))):
        assert naive(timezone="Europe/Vienna").predict_df(df)["base"][0] == 21.5


def test_recorded_forecasts_that_start_later():
    ahead = pd.DataFrame({"unique_id": "a", "ds": DAYS[-3:], "mean": [1.0, 2.0, 3.0]})
    with pytest.raises(ValueError, match="lead_time") as error:
        TTAPredictor("recorded", "none", prediction_length=3).predict_df(DAILY[:-5], base_forecast=ahead)
    model = TTAPredictor("recorded", "none", prediction_length=3, **advised(error))
    assert model.predict_df(DAILY[:-5], base_forecast=ahead)["base"].tolist() == [1, 2, 3]


def test_a_table_of_parents_as_a_hierarchy():
    df = pd.concat([DAILY, DAILY.assign(unique_id="b"), DAILY.assign(unique_id="all", y=2 * DAILY["y"])])
    table = pd.DataFrame({"ids": ["a", "b"], "parents": "all"})
    with pytest.raises(ValueError, match=re.escape("dict(zip(ids, parents))")):
        naive(hierarchy=table)
    found = naive(hierarchy=dict(zip(table["ids"], table["parents"], strict=True))).predict_df(df)
    assert found["mean"][::8].tolist() == pytest.approx([53.5, 53.5, 107])


def test_two_compared_adapters_with_one_name():
    with pytest.raises(ValueError, match="as a dict"):
        backtest(naive(), DAILY, compare=["ridge", "ridge"])
    assert "two" in backtest(naive(), DAILY, compare={"one": "ridge", "two": "ridge"}).metrics.index


def test_covariates_that_come_only_with_the_second_try():
    past, ahead = SHOP[:-8], SHOP[-8:].drop(columns="y")
    model = TTAPredictor("seasonal-naive", "network", prediction_length=8)
    model.predict_df(SHOP[:-16], SHOP[-16:-8])
    expected = model.predict_df(past, ahead, record=False)
    with pytest.warns(UserWarning, match="pass it in future_df"):
        assert not model.predict_df(past)["mean"].equals(expected["mean"])
    pd.testing.assert_frame_equal(model.predict_df(past, ahead), expected)
