import numpy as np
import pytest
import torch

from tta_plugin import TTAPredictor, backtest
from tta_plugin.adapters import PRESETS
from tta_plugin.checks.trial import CONTEXT, HORIZON, Trial, TrialBase

from .helpers import entries, frame, predictor, waves, with_covariates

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


@pytest.mark.parametrize(
    "options",
    [{"lead_time": 2}, {"hierarchy": {"a": "d", "c": "d"}}, {"holidays": "DE"}],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.filterwarnings("ignore:The total 'd' is forecast without")
def test_options(options):
    trial = Trial("blend", options=options)
    trial.require_equal(trial.run(predictor=trial.predictor(TrialBase().cuda())), trial.run(), "GPU")


@pytest.mark.parametrize("wanted", [{"output": "samples"}, {"cumulative": True}, {"explain": True}], ids=str)
def test_covariates_paths_totals_and_effects(wanted, tmp_path):
    df = with_covariates(frame(waves()))
    last = df["ds"].unique()[-HORIZON]

    def run(device):
        base = TrialBase().to(device)
        model = predictor("blend", base, context_length=CONTEXT, prediction_length=HORIZON, warmup=8)
        found = model.predict_df(df[df["ds"] < last], df[df["ds"] >= last].drop(columns="y"), **wanted)
        model.save(tmp_path / device)
        assert TTAPredictor.load(tmp_path / device, base).report().statuses.sum() == 3
        return found.select_dtypes(float)

    np.testing.assert_allclose(run("cuda"), run("cpu"), atol=0.02 * df["y"].std())


def test_gradients_pass_through_a_recurrent_base():
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = torch.nn.LSTM(1, 4, batch_first=True)

        def forward(self, context):
            return context[:, -4:] + self.lstm(context)[0][:, -1, :, None]

    base = Recurrent().eval()

    def run(device):
        model = predictor("dbcm", base.to(device), prediction_length=4, guard=False, warmup=8)
        return model.predict_df(frame(waves()))["mean"], model.adapters

    (found, sides), (expected, _) = run("cuda"), run("cpu")
    assert sides == ["DBCM (both sides)"]
    np.testing.assert_allclose(found, expected, atol=1e-2)


def test_autocast():
    from chronos import BaseChronosPipeline

    pipeline = BaseChronosPipeline.from_pretrained("amazon/chronos-bolt-tiny", device_map="cuda")
    df = frame(1e6 + 100 * waves(1))
    exact, quick = (
        predictor("dbcm", pipeline, warmup=4, autocast=on).predict_df(df)["mean"] for on in (False, True)
    )
    assert 0 < (exact - quick).abs().mean() < 0.01 * df["y"].std()
