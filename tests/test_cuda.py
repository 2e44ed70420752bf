import numpy as np
import pytest
import torch

from tta_plugin import backtest
from tta_plugin.adapters import PRESETS
from tta_plugin.checks.trial import CONTEXT, HORIZON, Trial, TrialBase

from .helpers import entries, frame, predictor, waves

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("adapter", [name for name in PRESETS if name != "none"])
def test_a_gpu_run_equals_a_cpu_run_and_its_state_moves_to_the_cpu(adapter):
    trial = Trial(adapter)
    expected, model = trial.run(), trial.predictor(TrialBase().cuda())
    trial.require_equal(
        trial.run([window for window in trial.windows if window[1] < 180], model), expected, "GPU"
    )
    assert all(
        array.is_cuda for state in model._stream.components.values() for array in state.arrays.values()
    )
    moved = trial.predictor().set_state(*model.get_state())
    trial.require_equal(
        trial.run([window for window in trial.windows if window[1] >= 180], moved), expected, "CPU"
    )


def test_several_bases_on_two_devices():
    def run(device):
        trial = Trial("blend", make_base=lambda: [TrialBase().to(device), "seasonal-naive"])
        return trial, trial.run()

    (trial, found), (_, expected) = run("cuda"), run("cpu")
    trial.require_equal(found, expected, "GPU")


def test_frames_fit_reset_and_backtest():
    def run(device):
        model = predictor(
            ["dbcm", "blend"], TrialBase().to(device), context_length=CONTEXT, prediction_length=HORIZON
        )
        model.fit(frame(waves(2, 150), ids=["x", "y"])).reset(ids=["x"])
        result = backtest(model, frame(waves()), n_windows=5)
        return result.metrics["mse"]["adapted"], *result.predictor.predict_df(frame(waves()), ids=["s1"])[
            "mean"
        ]

    np.testing.assert_allclose(run("cuda"), run("cpu"), rtol=1e-3)


def test_chronos_bolt():
    from chronos import BaseChronosPipeline

    def run(device):
        pipeline = BaseChronosPipeline.from_pretrained("amazon/chronos-bolt-tiny", device_map=device)
        model = predictor("dbcm", pipeline, prediction_length=80, guard=False, warmup=8)
        return [forecast.forecast_array for forecast in model.predict(entries(waves()))]

    np.testing.assert_allclose(run("cuda"), run("cpu"), atol=1e-2)
