"""Ways in which a running predictor could lose a series, a call or its honesty."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from tta_plugin import TTAPredictor, backtest
from tta_plugin.cli import main

from .helpers import frame, predictor, same_state, waves

DF = frame(waves(3, 300))
TIMES = DF["ds"].unique()


def staggered(series, length, apart):
    starts = pd.date_range("2024-01-01", periods=series, freq=f"{apart}h")
    df = pd.concat(frame(waves(1, length), ids=[index], start=start) for index, start in enumerate(starts))
    return df, df.groupby("unique_id").cumcount()


@pytest.mark.parametrize("adapter", ["ridge", "none"])
def test_silence_is_counted_in_steps_however_far_apart_the_clocks_stand(adapter):
    df, row = staggered(6, 150, apart=50)
    model = predictor(adapter, expire_after=30, warmup=0)
    model.predict_df(df[row < 40])
    held = []
    for step in range(40, 150):
        model.predict_df(df[(row == step) & (df["unique_id"] != 3)])
        held.append(len(model.ids))
    assert set(held[:29]) == {6}
    assert set(held[80:]) == {5}
    assert 3 not in model.ids
    assert model.report().expired == 1


def test_series_that_return_one_by_one_after_a_long_outage_are_all_kept():
    model = predictor(expire_after=50)
    for end in (100, 120, 300):
        for _, series in DF[DF["ds"] <= TIMES[end - 1]].groupby("unique_id"):
            model.predict_df(series)
    assert model.report().expired == 0


@pytest.mark.parametrize("start", ["2020", "2025"])
def test_fit_expires_nothing(start):
    model = predictor(expire_after=50)
    model.predict_df(DF[DF["ds"] < TIMES[290]])
    model.fit(frame(waves(1, 600), ids=["prior"], start=start), step=4)
    assert set(model.predict_df(DF[DF["ds"] >= TIMES[290]])["status"]) <= {"adapted", "adapted but lagging"}


def test_a_backtest_of_the_distant_past_expires_nothing():
    model = predictor(expire_after=50)
    model.predict_df(DF)
    assert (
        len(backtest(model, frame(waves(1, 600), ids=["old"], start="2020"), n_windows=60).predictor.ids) == 4
    )


@pytest.mark.parametrize(
    ("freq", "ahead", "mistyped"),
    [
        ("h", {"years": 1}, ["s0"]),
        ("h", {"months": 1}, ["s1"]),
        ("15min", {"years": 3}, ["s0", "s1", "s2"]),
        ("D", {"years": 1}, ["s0", "s1", "s2"]),
        ("MS", {"years": 2}, ["s2"]),
    ],
)
def test_a_row_dated_far_ahead_is_refused_and_the_next_tick_works(freq, ahead, mistyped):
    df = frame(waves(3, 100), freq=freq)
    last = df["ds"] == df["ds"].max()
    wrong = df.assign(
        ds=df["ds"].mask(last & df["unique_id"].isin(mistyped), df["ds"] + pd.DateOffset(**ahead))
    )
    model, clean = (predictor() for _ in range(2))
    with pytest.raises(ValueError, match="far ahead of all other rows"):
        model.predict_df(wrong)
    for each in (model, clean):
        each.predict_df(df[~last])
    for call in (model.predict_df, model.update):
        with pytest.raises(ValueError, match=f"'{mistyped[0]}' jumps from"):
            call(wrong[last])
    pd.testing.assert_frame_equal(model.predict_df(df[last]), clean.predict_df(df[last]))
    assert len(predictor(freq=freq, max_gap=10**6).predict_df(wrong)) == 24


def test_real_gaps_are_not_taken_for_mistyped_times():
    df = frame(waves(2, 900), freq="D")
    row = df.groupby("unique_id").cumcount()
    dormant = df[(df["unique_id"] == "s0") | (row < 100) | (row == 899)]
    closed_for_a_year = df[(row < 400) | (row > 850)]
    for each in (dormant, closed_for_a_year):
        assert set(predictor().predict_df(each)["cutoff"]) == {df["ds"].max()}


def test_once_a_mistyped_series_is_reset_the_others_no_longer_lag():
    model = predictor()
    model.predict_df(DF[DF["ds"] < TIMES[290]])
    model.predict_df(DF[290:291].assign(ds=TIMES[290] + pd.Timedelta(days=5)))
    assert set(model.reset(["s0"]).predict_df(DF)["status"]) == {"adapted"}


@pytest.mark.parametrize("route", ["fit", "fit and reset", "update"])
def test_a_forecast_that_may_depend_on_later_values_says_so(route):
    model = predictor("blend")
    other = frame(waves(1, 500), ids=["other"])
    if route == "update":
        model.predict_df(other[:200])
        model.update(other)
    else:
        model.fit(other).reset(["other"] if "reset" in route else [])
    assert set(model.predict_df(DF)["status"]) == {"adapted but lagging"}
    assert set(model.predict_df(frame(waves(3, 500)))["status"]) == {"adapted"}


def test_calls_from_several_threads_are_all_kept(tmp_path):
    model = predictor("blend", "seasonal-naive")

    def job(id):
        for end in (200, 220, 240):
            model.predict_df(frame(waves(1, end), ids=[id]))
            model.save(tmp_path)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(6)))
    assert TTAPredictor.load(tmp_path).report().by_series.loc[:, "adapted but lagging":].shape[0] == 6
    assert model.report().statuses.sum() == 18


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_a_copy_runs_on_by_itself(duplicate):
    model = predictor("blend", "seasonal-naive")
    model.predict_df(DF[DF["ds"] < TIMES[200]])
    state = model.get_state()
    found = duplicate(model).predict_df(DF)
    assert same_state(model.get_state(), state)
    pd.testing.assert_frame_equal(model.predict_df(DF), found)


def test_a_call_that_fails_at_its_very_end_changes_nothing(monkeypatch):
    model = predictor(["blend", "dbcm", "race-tf"], expire_after=20)
    model.predict_df(frame(waves(9, 100)))
    model.predict_df(DF[DF["ds"] < TIMES[120]])
    state = model.get_state()
    monkeypatch.setattr("tta_plugin.data.layout.Layout.table", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.predict_df(pd.concat([DF.assign(y=DF["y"] + 1), frame(waves(1, 300), ids=["new"])]))
    assert same_state(model.get_state(), state)


def test_storage_follows_each_series_own_length():
    model = predictor("none").update(frame(waves(200, 50)))
    model.update(frame(waves(1, 9000), ids=["long"]))
    assert len(model._stream.store.history["cells"]) < 1.5 * (200 * 50 + 9000)
    assert len(model.reset(["long"]).get_state()[0]["history/cells"]) == 200 * 50


def test_the_limit_on_the_state_counts_history():
    ends = np.tile([0, 999_999], 10_000)
    df = pd.DataFrame({"unique_id": np.arange(20_000) // 2, "ds": ends, "y": 1.5})
    with pytest.raises(ValueError, match="10,000 series in GB is 80, but the limit is 64"):
        predictor("none", freq=1, history_length=10**6, max_gap=10**6).update(df)


def test_the_command_line_overwrites_only_its_output(tmp_path, capsys):
    DF.to_csv(tmp_path / "in.csv", index=False)
    (tmp_path / "out.csv.tmp").write_text("mine")
    common = [str(tmp_path / "in.csv"), "--base", "seasonal-naive", "--horizon", "4"]
    tick = ["forecast", *common, "--state", str(tmp_path / "state"), "-o"]
    assert main([*tick, str(tmp_path / "out.csv")]) == 0
    assert (tmp_path / "out.csv.tmp").read_text() == "mine"
    for path in (tmp_path / "state").iterdir():
        assert main([*tick, str(path)]) == main(["backtest", *common, "--report", str(path)]) == 1
        assert "part of a saved state" in capsys.readouterr().err
    assert TTAPredictor.load(tmp_path / "state").ids == ["s0", "s1", "s2"]
