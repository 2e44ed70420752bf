import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from gluonts.ev.metrics import MSE
from gluonts.evaluation import Evaluator, backtest_metrics
from gluonts.model import evaluate_model

from tta_plugin import TTAPredictor
from tta_plugin.backbones import Contexts, as_backbone

from .helpers import START, arrays, entries, rolling, waves

MODELS = ["chronos-bolt-tiny", "chronos-bolt-small", "chronos-2"]
pytestmark = pytest.mark.filterwarnings("ignore:We recommend keeping prediction length")


def own_quantiles(model, targets, horizon, **options):
    quantiles, _ = model.predict_quantiles(
        [torch.tensor(target).float() for target in targets], horizon, **options
    )
    return np.stack([np.squeeze(item.numpy()) for item in quantiles])


@pytest.mark.parametrize(
    ("name", "horizon"),
    [(name, 24) for name in MODELS] + [("chronos-bolt-tiny", 150), ("chronos-2", 1040)],
)
def test_none_equals_the_pipeline(pipeline, name, horizon):
    values = waves(3, 130)
    values[1, [5, 60, 129]] = np.nan
    targets = [values[0], values[1], values[2, :45]][: 3 if horizon < 1000 else 1]
    found = arrays(TTAPredictor(pipeline(name), "none", prediction_length=horizon).predict(entries(targets)))
    expected = own_quantiles(pipeline(name), targets, horizon).transpose(0, 2, 1)
    np.testing.assert_allclose(found[:, 1:], expected, atol=2e-4)
    np.testing.assert_array_equal(found[:, 0], found[:, 5])


def test_chronos_2_forecasts_a_multivariate_entry_jointly(pipeline):
    values, model = waves(3, 100), pipeline("chronos-2")
    targets = [values[:, :80], values]
    dataset = [{"item_id": "x", "start": START, "target": target} for target in targets]
    found = arrays(TTAPredictor(model, "none", prediction_length=8).predict(dataset))
    np.testing.assert_allclose(
        found[:, 1:], own_quantiles(model, targets, 8).transpose(0, 3, 2, 1), atol=2e-4
    )


def test_the_base_sees_only_max_history(pipeline):
    model, test_data = pipeline("chronos-bolt-tiny"), rolling(entries(waves(2)), windows=4, max_history=40)
    found = arrays(TTAPredictor(model, "none").predict(test_data.input))
    expected = own_quantiles(model, [entry["target"] for entry in test_data.input], 8)
    np.testing.assert_allclose(found[:, 1:], expected.transpose(0, 2, 1), atol=2e-4)


def test_other_levels_are_interpolated_or_labelled(pipeline):
    model, values = pipeline("chronos-bolt-tiny"), waves(1)
    with pytest.warns(UserWarning, match=r"\[0.99\] are extrapolated"):
        (forecast,) = TTAPredictor(model, "none", quantile_levels=[0.25, 0.9, 0.99]).predict(entries(values))
    assert forecast.forecast_keys == ["mean", "0.25", "0.9", "0.99"]
    np.testing.assert_allclose(
        forecast["0.25"], own_quantiles(model, values, 64, quantile_levels=[0.25])[0], atol=1e-4
    )
    assert (forecast["0.99"] > forecast["0.9"]).all()


def contexts(values, horizon):
    rows = torch.arange(len(values))
    return Contexts(torch.tensor(values), rows, rows, horizon, 24)


@pytest.mark.parametrize("direction", ["random", "level"])
@pytest.mark.parametrize(("name", "horizon"), [(name, 16) for name in MODELS] + [("chronos-bolt-tiny", 80)])
def test_gradient_agrees_with_finite_differences(pipeline, name, horizon, direction):
    values = waves(2, 96)
    values[1, 40:44] = np.nan
    assert_true_gradient(as_backbone(pipeline(name)), contexts(values, horizon), direction)


def test_chronos_2_gradient_beyond_its_own_horizon(pipeline, monkeypatch):
    model = pipeline("chronos-2")
    monkeypatch.setattr(model.model.chronos_config, "max_output_patches", 1)
    assert_true_gradient(as_backbone(model), contexts(waves(1, 64), 32), "random")


def assert_true_gradient(backbone, inputs, direction):
    generator = torch.Generator().manual_seed(0)
    step = torch.randn(inputs.values.shape, generator=generator) if direction == "random" else torch.ones(1)

    def output(size):
        return backbone.forecast(replace(inputs, values=inputs.values + size * step)).mean

    with torch.no_grad():
        slope = (output(1e-3) - output(-1e-3)) / 2e-3
    size = torch.zeros((), requires_grad=True)
    (derivative,) = torch.autograd.grad((output(size) * slope).sum(), size)
    assert derivative.item() == pytest.approx(slope.square().sum().item(), rel=0.03)


@pytest.mark.parametrize("name", ["chronos-bolt-tiny", "chronos-2"])
def test_flat_and_empty_contexts_keep_their_forecast_and_a_finite_gradient(pipeline, name):
    backbone, inputs = (
        as_backbone(pipeline(name)),
        contexts(np.array([[7.0] * 32, [np.nan] * 32, range(32)]), 8),
    )
    expected = backbone.forecast(inputs).mean
    mean = backbone.forecast(replace(inputs, values=inputs.values.requires_grad_())).mean
    torch.testing.assert_close(mean, expected, atol=1e-4, rtol=0)
    assert torch.autograd.grad(mean.sum(), inputs.values)[0].isfinite().all()


def test_adapting_leaves_the_pipeline_as_it_was(pipeline):
    model = pipeline("chronos-bolt-tiny").model
    before, random_state = (
        {name: value.clone() for name, value in model.state_dict().items()},
        torch.get_rng_state(),
    )
    predictor = TTAPredictor(pipeline("chronos-bolt-tiny"), "dbcm", warmup=8)
    with torch.inference_mode():
        list(predictor.predict(rolling(entries(waves(2, 700))).input))
    assert predictor.adapters == ["DBCM (both sides)"]
    assert predictor.get_state()[0]["adapter0/input.map"].any()
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert all(weight.requires_grad and weight.grad is None for weight in model.parameters())
    assert not model.instance_norm._forward_hooks
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("name", ["chronos-bolt-tiny", "chronos-2"])
def test_the_main_job_on_etth1(pipeline, benchmark_data, name):
    dataset = entries(benchmark_data.read("ETTh1.csv")[["HUFL", "OT"]].to_numpy()[:300].T)
    metrics = evaluate_model(
        TTAPredictor(base=pipeline(name), adapter="dbcm"), test_data=rolling(dataset), metrics=[MSE()]
    )
    assert np.isfinite(metrics.to_numpy()).all()

    predictor = TTAPredictor(base=pipeline(name), adapter="dbcm", warmup=2)
    dataset = entries(
        benchmark_data.read("ETTh1.csv")[["OT"]].to_numpy()[: predictor.prediction_length + 200].T
    )
    assert np.isfinite(backtest_metrics(dataset, predictor, Evaluator(num_workers=0))[0]["MSE"])


def test_a_hub_id_loads():
    assert TTAPredictor("amazon/chronos-bolt-tiny").prediction_length == 64


def test_chronos_is_imported_only_when_used_and_its_absence_names_the_command():
    script = """
import sys, tta_plugin
assert "chronos" not in sys.modules
sys.modules["chronos"] = None
tta_plugin.TTAPredictor("amazon/chronos-bolt-tiny")
"""
    assert (
        'pip install ".[chronos]"'
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    )
