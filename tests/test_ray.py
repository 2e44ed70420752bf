import os
import signal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import ray

from tta_plugin import StateError, TTAPredictor, backtest
from tta_plugin.backbones import Backbone, Forecast
from tta_plugin.distributed import OnRay, ShardedPredictor
from tta_plugin.stream import runner

from .helpers import frame, waves, with_covariates
from .test_calendars import sales

DF = with_covariates(frame(waves(12, 120))).drop(columns="day")


pytestmark = pytest.mark.xdist_group("ray")  # so that one cluster serves them all


@pytest.fixture(autouse=True, scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.setenv("RAY_worker_niceness", "0")  # or the other tests starve the workers
        yield
    ray.shutdown()


def test_a_cluster_that_was_not_started_here_may_grow(monkeypatch):
    OnRay("seasonal-naive", workers=1)
    monkeypatch.setattr("tta_plugin.distributed.cluster._local_clusters", set())
    with pytest.warns(UserWarning, match="1 workers need 7 GPUs.* wait until it has grown"):
        OnRay("seasonal-naive", workers=1, num_gpus=7)


def test_two_workers_equal_one_process_even_if_one_is_killed(tmp_path, monkeypatch):
    class Base(Backbone):
        """Uses all that a batch carries. A worker kills itself in the middle of the first batch with s7."""

        covariates, prediction_length, context_length, two_sided, reads_history = None, 4, 24, True, True
        driver = os.getpid()

        def forecast(self, contexts):
            (tmp_path / f"pid {os.getpid()}").touch()
            ids = [int(key.id[1:]) for key in contexts.keys]
            if os.getpid() != self.driver and 7 in ids and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            known = contexts.values.new_tensor(ids + contexts.times().hour) + contexts.history().nanmean(1)
            return Forecast(contexts.values[:, -4:] + contexts.dynamic()[:, 0, -8:-4] + known[:, None] / 50)

    monkeypatch.setitem(runner.POINTS_PER_BATCH, "cpu", 400)
    expected = TTAPredictor(Base(), ["dbcm", "ridge"], warmup=6).predict_df(DF)
    replicas = OnRay(Base(), workers=2)
    predictor = TTAPredictor(replicas, ["dbcm", "ridge"], warmup=6)
    pd.testing.assert_frame_equal(predictor.predict_df(DF), expected, check_exact=True)
    assert (tmp_path / "killed").exists()
    assert len(list(tmp_path.glob("pid *"))) >= 3
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    assert "dashboard" not in ray._private.worker._global_node.all_processes
    predictor.save(tmp_path / "state")
    assert TTAPredictor.load(tmp_path / "state", Base()).ids == predictor.ids
    with pytest.raises(ValueError, match="999 workers need 999 CPUs"):
        OnRay(Base(), workers=999)


PANEL = frame(waves(9, 200)).assign(region=lambda df: np.where(df["unique_id"] < "s4", "north", "south"))
ARGUMENTS = {"prediction_length": 4, "warmup": 6}


def by_id(table):
    return table.sort_values(["unique_id", "ds"], ignore_index=True)


def parts(sharded, df=PANEL):
    return [part for part in sharded._splitter.split(df) if len(part)]


def test_shards_equal_a_predictor_each_through_a_kill_a_save_and_a_parquet_folder(tmp_path):
    driver = os.getpid()

    def base(context):
        if os.getpid() != driver and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return context[:, -24:-20]

    first = PANEL["ds"] < "2024-01-08"
    PANEL[first].to_parquet(tmp_path / "data", partition_cols="region")
    sharded = ShardedPredictor(base, "ridge", shards=3, **ARGUMENTS)
    alone = [(TTAPredictor(base, "ridge", **ARGUMENTS), part) for part in parts(sharded)]
    assert len(alone) == 3
    expected = pd.concat(model.predict_df(part[first[part.index]]) for model, part in alone)
    pd.testing.assert_frame_equal(by_id(sharded.predict_df(tmp_path / "data")), by_id(expected))
    assert (tmp_path / "killed").exists()

    sharded.save(tmp_path / "state")
    loaded = ShardedPredictor.load(tmp_path / "state", base)
    expected = pd.concat(model.predict_df(part) for model, part in alone)
    found = loaded.predict_df(pl.from_pandas(PANEL[~first]))
    pd.testing.assert_frame_equal(by_id(found.to_pandas()), by_id(expected))
    reports = [model.report() for model, _ in alone]
    pd.testing.assert_frame_equal(loaded.report().by_series, pd.concat(each.by_series for each in reports))
    assert loaded.report().metrics["mse"]["base"] == pytest.approx(loaded.report().by_series["base"].mean())

    loaded.save(tmp_path / "state")
    with pytest.raises(StateError, match="another writer"):
        sharded.save(tmp_path / "state")
    with pytest.raises(StateError, match=r"ShardedPredictor\.load"):
        TTAPredictor.load(tmp_path / "state", base)


def test_a_sharded_backtest_scores_as_one():
    df = PANEL.assign(late=PANEL["ds"].dt.hour > 17)
    options = {"n_windows": 12, "metric": "mae", "compare": ["ridge"], "keep_forecasts": True}
    found = ShardedPredictor("seasonal-naive", "none", shards=12, **ARGUMENTS).backtest(df, **options)
    expected = backtest(TTAPredictor("seasonal-naive", "none", **ARGUMENTS), df, **options)
    for table in (
        lambda each: each.by_series.sort_index(),
        lambda each: each.by_lead,
        lambda each: each.by("region"),
        lambda each: each.by("late"),
    ):
        pd.testing.assert_frame_equal(table(found)["base"], table(expected)["base"])
    pd.testing.assert_series_equal(found.by_cutoff["base"], expected.by_cutoff["base"])
    assert found.summary.loc["ridge", "from %"] < found.summary.loc["ridge", "to %"]
    assert len(found.forecasts) == 9 * 12 * 4
    assert "ShardedPredictor(base=seasonal-naive, adapter=[none], shards=12)" in found.to_html()
    assert found.predictor.predict_df(df[:0], ids=["s3"])["cutoff"].eq(df["ds"].max()).all()


def test_a_call_that_fails_in_one_shard_changes_none():
    sharded = ShardedPredictor("seasonal-naive", "none", shards=3, **ARGUMENTS).update(
        PANEL[PANEL["ds"] < "2024-01-08"]
    )
    with pytest.raises(ValueError, match="two different values"):
        sharded.predict_df(pd.concat([PANEL, PANEL[-1:].assign(y=0.0)]))
    with pytest.raises(ValueError, match=r"Unknown series: \['x'\]"):
        sharded.predict_df(PANEL, ids=["s1", "x"])
    ids = PANEL["unique_id"].unique()
    assert sharded.predict_df(PANEL[:0], ids=ids)["cutoff"].eq("2024-01-07 23:00").all()
    assert set(sharded.reset(ids[2:]).report().by_series.index) == {"s0", "s1"}


def test_a_hierarchy_and_a_group_stay_together():
    members = PANEL[PANEL["unique_id"] < "s4"]
    df = pd.concat(
        [PANEL, members.groupby(["ds", "region"], as_index=False)["y"].sum().assign(unique_id="total")]
    )
    parents = dict.fromkeys(members["unique_id"], "total")
    groups = {"s7": "coast", "s8": "coast", "s0": "coast"}
    sharded = ShardedPredictor(
        "seasonal-naive", "ridge", shards=5, hierarchy=parents, groups=groups, **ARGUMENTS
    )
    assert any({*parents, *groups, "total"} <= set(part["unique_id"]) for part in parts(sharded, df))
    means = sharded.predict_df(df).pivot(index="ds", columns="unique_id", values="mean")
    np.testing.assert_allclose(means[list(parents)].sum(axis=1), means["total"])


def test_every_shard_runs_to_the_last_time_of_a_sparse_table():
    df = sales().query("y > 0")
    sharded = ShardedPredictor("seasonal-naive", "none", shards=4, absent="zero", prediction_length=7)
    whole = TTAPredictor("seasonal-naive", "none", absent="zero", prediction_length=7)
    for rows in (df[df["ds"] < "2025-05-29"], df[df["ds"] == "2025-05-29"]):
        pd.testing.assert_frame_equal(by_id(sharded.predict_df(rows)), by_id(whole.predict_df(rows)))
