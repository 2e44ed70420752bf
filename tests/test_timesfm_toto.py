import numpy as np
import pandas as pd
import pytest
import timesfm3
import torch
import toto2
from timesfm import ForecastConfig

from tta_plugin import TTAPredictor
from tta_plugin.checks import BackboneTrial, check_backbone
from tta_plugin.checks.backbones import equals_its_library, gradient_is_true, sample_frame

from .helpers import START, entries, randomised, with_covariates
from .test_autocast import require_small_change

pytestmark = pytest.mark.filterwarnings("error:Not compared")


@pytest.fixture(scope="module")
def timesfm():
    from tta_plugin.backbones import load

    return load("google/timesfm-2.5-200m-pytorch")


def timesfm_forecast(trial):
    point, quantiles = trial.base.forecast(trial.horizon, list(trial.values))
    return {"mean": point, "0.1": quantiles[..., 1], "0.9": quantiles[..., 9]}


def test_timesfm_conforms(timesfm):
    timesfm.compile(ForecastConfig(max_context=64, max_horizon=128, force_flip_invariance=False))
    check_backbone(timesfm, timesfm_forecast, sample_frame(1, 90), prediction_length=8)
    with pytest.raises(ValueError, match="forecasts only 128 steps"):
        TTAPredictor(timesfm, prediction_length=129)


@pytest.mark.slow
def test_timesfm_with_every_option_gaps_and_a_long_horizon(timesfm):
    options = {"normalize_inputs": True, "use_continuous_quantile_head": True, "fix_quantile_crossing": True}
    timesfm.compile(ForecastConfig(max_context=128, max_horizon=256, per_core_batch_size=2, **options))
    data = sample_frame(2, 210)
    data["y"] = (data["y"] - 5).where(data["unique_id"] == "s0", (data["y"] - 10).clip(lower=0))
    data.loc[[0, 1, 30, 31, 32, 69], "y"] = np.nan
    trial = BackboneTrial(timesfm, timesfm_forecast, data, {"prediction_length": 140})
    equals_its_library(trial)
    gradient_is_true(trial)


@pytest.fixture(scope="module")
def timesfm_3_folder(tmp_path_factory):
    torch.manual_seed(0)
    layer = {"model_dims": 16, "hidden_dims": 16, "num_heads": 2, "ff_activation": "relu", "use_bias": False}
    layer |= dict.fromkeys(("attention_norm", "feedforward_norm", "qk_norm"), "rms")
    layer |= {"use_rope_seq": True, "use_rope_var": False, "deterministic": True}
    network = timesfm3.TimesFM3Torch(
        input_patch_len=8,
        output_patch_len=16,
        residual_block_config={"hidden_dims": 16, "output_dims": 16, "use_bias": False, "activation": "relu"},
        transformer_config={"num_layers": 2, "transformer": layer},
    )
    folder = tmp_path_factory.mktemp("timesfm3")
    randomised(network).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("covariates", [False, True])
def test_timesfm_3_conforms(timesfm_3_folder, covariates, monkeypatch):
    monkeypatch.setattr(
        "gc.collect", lambda: 0
    )  # the library's, after each call, is slow beside many imports

    def reference(trial):
        options = {}
        if covariates:
            options["past_only_covariates"] = list(trial.history["visits"].to_numpy().reshape(2, 1, -1))
            options["past_future_covariates"] = list(trial.data["price"].to_numpy().reshape(2, 1, -1))
        found = list(trial.base.predict_batch(list(trial.values), 6, return_quantiles=True, **options))
        return {"mean": [each.forecast for each in found], "0.9": [each.quantiles[:, 8] for each in found]}

    forecaster = timesfm3.TimesFM3Forecaster.from_pretrained(timesfm_3_folder, device="cpu")
    data = with_covariates(sample_frame(2, 90)) if covariates else sample_frame(2, 90)
    cases = ["blank labels", "gaps at the end", "daily data"]  # a mask is one more covariate to it
    check_backbone(
        forecaster,
        reference,
        data,
        cases=cases,
        prediction_length=6,
        future_covariates=["price"] * covariates,
    )
    found, expected = (
        TTAPredictor(base, "none", prediction_length=6).predict_df(data)
        for base in (timesfm_3_folder, forecaster)
    )
    pd.testing.assert_frame_equal(found, expected)


@pytest.fixture(scope="module")
def toto():
    torch.manual_seed(0)
    sizes = {"patch_size": 8, "d_model": 32, "num_heads": 2, "num_layers": 2, "layer_group_size": 2}
    config = toto2.Toto2ModelConfig(
        **sizes, num_variate_layers_per_group=1, variate_layer_first=False, residual_attn_ratio=2.0
    )
    return randomised(toto2.Toto2Model(config)).eval()


def own_quantiles(model, target, horizon):
    """``(levels, windows, channels, horizon)``"""
    target = torch.tensor(target).float()
    ids = torch.zeros(target.shape[:2], dtype=torch.long)
    return model.forecast({"target": target, "target_mask": target > -99, "series_ids": ids}, horizon).numpy()


def test_toto_conforms(toto, tmp_path):
    def reference(trial):
        config = toto2.Toto2GluonTSModelConfig(prediction_length=16, context_length=152, target_dim=1)
        predictor = toto2.Toto2GluonTSModel(toto, config).create_predictor(4, "cpu")
        forecasts = list(predictor.predict(entries(trial.values)))
        return {"0.1": [each["0.1"] for each in forecasts], "mean": [each["0.5"] for each in forecasts]}

    check_backbone(toto, reference, prediction_length=16)
    values = sample_frame()["y"].to_numpy().reshape(3, -1)
    predictor = TTAPredictor(toto, "dbcm", prediction_length=16, warmup=0)
    (joint,) = predictor.predict([{"start": START, "target": values}])
    np.testing.assert_allclose(joint.info["base"].T, own_quantiles(toto, values[None], 16)[4, 0], atol=1e-4)
    assert "output side only" in repr(predictor)
    toto.save_pretrained(tmp_path)
    found, expected = (
        TTAPredictor(base, "none", prediction_length=4).predict_df(sample_frame())
        for base in (tmp_path, toto)
    )
    pd.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize("name", [pytest.param("timesfm", marks=pytest.mark.slow), "toto"])
def test_autocast(name, request, monkeypatch):
    require_small_change(request.getfixturevalue(name), monkeypatch, 0.05)
