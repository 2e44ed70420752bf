import json
import multiprocessing
import os
import random
import signal
import time
import uuid
from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch
from gluonts.model import Predictor

from tta_plugin import DBCM, RACE, CoRe, StateError, TTAPredictor, backtest
from tta_plugin.checks.trial import TrialBase

from .helpers import frame, last_value, predictor, same_state, waves
from .test_promises import Bias

DF = frame(waves(3, 300))
TIMES = DF["ds"].unique()
FORK = multiprocessing.get_context("fork")


def rows(start, stop):
    return DF[DF["ds"].isin(TIMES[start:stop])]


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".lock"}


def naive(adapter="ridge", **options):
    return predictor(adapter, "seasonal-naive", **options)


@pytest.fixture
def saved(tmp_path):
    model = naive()
    model.predict_df(rows(0, 200))
    model.save(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "adapter", ["blend", "dbcm", RACE(least_evidence=100)], ids=["blend", "dbcm", "race"]
)
def test_reloading_at_every_tick_equals_an_unbroken_run_and_the_backtest(adapter, tmp_path):
    expected = backtest(naive(adapter), DF, n_windows=16, step=3, keep_forecasts=True).forecasts
    unbroken, sent = naive(adapter), 0
    naive(adapter).save(tmp_path)
    for cutoff, table in expected.groupby("cutoff"):
        new, sent = rows(sent, end := TIMES.searchsorted(cutoff) + 1), end
        results = []
        for _ in range(2):  # the second is a retry
            model = TTAPredictor.load(tmp_path)
            results.append(model.predict_df(new))
            model.save(tmp_path)
            results.append(files(tmp_path))
        pd.testing.assert_frame_equal(results[0], unbroken.predict_df(new), check_exact=True)
        pd.testing.assert_frame_equal(results[0], results[2], check_exact=True)
        assert results[1] == results[3]
        pd.testing.assert_frame_equal(results[0], table.drop(columns="y").reset_index(drop=True), atol=1e-4)


def save_forever(folder, models):
    while True:
        for model in models:
            model.save(folder, overwrite=True)


def test_a_kill_during_any_of_200_saves_leaves_the_old_or_the_new_state(tmp_path):
    models = [naive("none").update(rows(0, stop)) for stop in (100, 300)]
    models[0].save(tmp_path)
    draws, found = random.Random(0), []
    for _ in range(200):
        writer = FORK.Process(target=save_forever, args=(tmp_path, models))
        writer.start()
        time.sleep(draws.uniform(0.02, 0.06))
        os.kill(writer.pid, signal.SIGKILL)
        writer.join()
        state = TTAPredictor.load(tmp_path).get_state()
        found.append([same_state(state, model.get_state()) for model in models].index(True))
    assert set(found) == {0, 1}
    models[0].save(tmp_path, overwrite=True)
    assert len(files(tmp_path)) == 2


def test_a_save_from_a_stale_copy_or_a_stranger_is_refused(saved):
    first, second = (TTAPredictor.load(saved) for _ in range(2))
    first.update(rows(200, 210)).save(saved)
    first.update(rows(210, 220)).save(saved)
    before = files(saved)
    for other in (second.update(rows(200, 205)), naive()):
        with pytest.raises(StateError, match="another writer"):
            other.save(saved)
    assert files(saved) == before
    second.save(saved, overwrite=True)
    assert files(saved) != before


def edit_header(folder, **changes):
    (folder / "state.json").write_text(json.dumps(json.loads((folder / "state.json").read_text()) | changes))


def flip_a_byte(folder):
    (path,) = folder.glob("*.safetensors")
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")


@pytest.mark.parametrize(
    ("damage", "arguments", "message"),
    [
        (None, {"prediction_length": 9}, "prediction_length = 8, but this predictor has 9"),
        (None, {"freq": "D"}, "frequency = h, but this predictor has D"),
        (None, {"adapter": "dbcm"}, r"adapter = \[ResidualRidge"),
        (None, {"base": last_value}, "not the seasonal-naive whose errors"),
        (lambda folder: edit_header(folder, format=3), {}, "format 3, newer"),
        (lambda folder: edit_header(folder, stream={}), {}, "state.json is damaged"),
        (lambda folder: (folder / "state.json").write_text('{"format": 1, "ba'), {}, "state.json is damaged"),
        (flip_a_byte, {}, "safetensors is damaged"),
        (lambda folder: next(folder.glob("*.safetensors")).unlink(), {}, "damaged or missing"),
    ],
)
def test_a_state_that_does_not_fit_names_the_cause_and_stays(saved, damage, arguments, message):
    if damage:
        damage(saved)
    before = files(saved)
    with pytest.raises(StateError, match=message):
        TTAPredictor.load(saved, **arguments)
    with pytest.raises(StateError):
        naive().save(saved)
    assert files(saved) == before


def test_a_retrained_base_keeps_the_history_and_warms_up_again(tmp_path):
    base, options = TrialBase(), {"prediction_length": 6, "context_length": 24}
    model = predictor("blend", base, **options)
    model.predict_df(rows(0, 200))
    model.save(tmp_path)
    with pytest.raises(StateError, match="pass its base, a TrialBase"):
        TTAPredictor.load(tmp_path)
    assert same_state(TTAPredictor.load(tmp_path, TrialBase()).get_state(), model.get_state())
    with torch.no_grad():
        base.weight *= 1.01
    with pytest.raises(StateError, match="keep_history"):
        TTAPredictor.load(tmp_path, base)
    kept = TTAPredictor.load(tmp_path, base, on_base_change="keep_history")
    expected = predictor("blend", base, **options).predict_df(rows(0, 210))
    pd.testing.assert_frame_equal(kept.predict_df(rows(200, 210)), expected, atol=1e-4)
    kept.save(tmp_path)


def test_a_pipeline_reloads_by_itself_and_its_weights_are_not_saved(pipeline, tmp_path):
    model = predictor("ridge", pipeline("chronos-bolt-tiny"), warmup=2)
    expected = model.predict_df(DF)
    model.serialize(tmp_path)
    assert sum(map(len, files(tmp_path).values())) < 1e6
    pd.testing.assert_frame_equal(Predictor.deserialize(tmp_path).predict_df(DF), expected)


@pytest.mark.parametrize(
    "ids",
    [
        [2, 10],
        ["2", "ü"],
        [("a", 1), ("a", 2)],
        [date(2020, 1, 1), date(2021, 1, 1)],
        [uuid.UUID(int=1), 0.5],
    ],
)
def test_ids_and_arguments_come_back_as_they_were(ids, tmp_path):
    df = frame(waves(2, 60), tz="Asia/Kolkata").assign(unique_id=pd.Series(ids).repeat(60).to_numpy())
    options = {"bounds": [0, None], "quantile_levels": np.array([0.05, 0.5]), "freq": pd.offsets.Hour()}
    model = naive([CoRe(inner=DBCM(rank=2)), "ridge"], **options)
    expected = model.predict_df(df)
    model.save(tmp_path)
    loaded = TTAPredictor.load(tmp_path)
    assert (loaded.ids, loaded.settings) == (model.ids, model.settings)
    pd.testing.assert_frame_equal(loaded.predict_df(df), expected)
    with pytest.raises(ValueError, match="had Asia/Kolkata, but these have none"):
        loaded.update(df.assign(ds=df["ds"].dt.tz_localize(None)))


def test_a_users_adapter_is_passed_again(tmp_path):
    naive(Bias()).fit(DF).save(tmp_path)
    with pytest.raises(StateError, match="your own adapter Bias"):
        TTAPredictor.load(tmp_path)
    assert TTAPredictor.load(tmp_path, adapter=Bias()).get_state()[0]["adapter:Bias/bias"].any()


def test_files_that_a_save_did_not_write_are_left_alone(saved):
    names = ["arrays-best.safetensors", f"arrays-{'0' * 24}.safetensors", "state.tmp/arrays", "notes.json"]
    (saved / "state.tmp").mkdir()
    for name in names:
        (saved / name).write_text(name)
    TTAPredictor.load(saved).update(rows(200, 210)).save(saved)
    assert [(saved / name).read_text() for name in names] == names
    assert len(list(saved.glob("arrays-*"))) == 3
    (saved / "state.lock").write_text("mine")
    with pytest.raises(StateError, match="not our lock"):
        naive().save(saved, overwrite=True)
    assert (saved / "state.lock").read_text() == "mine"


def test_a_state_saved_as_published_loads_with_the_guard_on(tmp_path):
    model = naive(guard=False, calibrate=False)
    model.predict_df(rows(0, 100))
    model.save(tmp_path)
    result = backtest(TTAPredictor.load(tmp_path, guard=True), DF, n_windows=20)
    assert result.weights["base"].iloc[0] == 1 > result.weights["base"].iloc[-1]


def test_a_save_writes_only_what_the_history_has_gained(tmp_path):
    df = frame(waves(20, 9000)).assign(price=lambda df: df["y"].round().where(df.index % 50 > 0))
    times = df["ds"].unique()
    model = TTAPredictor(
        "seasonal-naive", "ridge", prediction_length=4, history_length=7000, past_covariates="price"
    )

    def saved(rows):
        """The files that are new."""
        before = set(tmp_path.glob("arrays-*"))
        model.update(rows).save(tmp_path)
        assert same_state(TTAPredictor.load(tmp_path).get_state(), model.get_state())
        assert len(list(tmp_path.glob("arrays-*"))) == 2
        return sum(path.stat().st_size for path in set(tmp_path.glob("arrays-*")) - before)

    whole = saved(df[df["ds"] < times[8000]])
    assert saved(df[df["ds"].between(times[8000], times[8010])]) < whole / 5
    assert saved(df[df["ds"] == times[7990]].assign(y=1.0)) < whole / 5
    assert saved(frame(waves(1, 50), ids=["new"]).assign(price=1.0)) < whole / 5
    assert saved(df[df["ds"].between(times[8011], times[8900])]) > 0.9 * whole
    model.reset(["s3"])
    assert saved(df[:0]) > 0.9 * whole  # so that its values leave the disk

    copy = max(tmp_path.glob("arrays-*"), key=lambda path: path.stat().st_size)
    copy.write_bytes(copy.read_bytes()[:-8] + bytes(8))
    with pytest.raises(StateError, match="damaged"):
        TTAPredictor.load(tmp_path)
    model.save(tmp_path)
    assert same_state(TTAPredictor.load(tmp_path).get_state(), model.get_state())


def test_a_state_with_spare_rows_opens(tmp_path):
    model = predictor(["ridge", "dbcm"], warmup=2)
    model.predict_df(frame(waves(12, 60)))
    newcomer = frame(waves(1, 61), ids=["new"])
    model.predict_df(newcomer[:-1])
    model.save(tmp_path)
    pd.testing.assert_frame_equal(
        TTAPredictor.load(tmp_path, last_value).predict_df(newcomer), model.predict_df(newcomer)
    )
