import os
import signal

import pandas as pd
import pytest
import ray

from tta_plugin import TTAPredictor
from tta_plugin.backbones import Backbone, Forecast
from tta_plugin.distributed import OnRay
from tta_plugin.stream import runner

from .helpers import frame, waves, with_covariates

DF = with_covariates(frame(waves(12, 120))).drop(columns="day")


@pytest.fixture(autouse=True)
def cluster(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_worker_niceness", "0")  # or the other tests starve the workers
    yield
    ray.shutdown()


def test_a_cluster_that_was_not_started_here_may_grow(monkeypatch):
    OnRay("seasonal-naive", workers=1)
    monkeypatch.setattr("tta_plugin.distributed._local_clusters", set())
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
