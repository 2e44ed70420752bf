import numpy as np
import pandas as pd
import pytest
import torch
from tsfm_public import TimeSeriesForecastingPipeline, TinyTimeMixerConfig, TinyTimeMixerForPrediction

from tta_plugin import TTAPredictor
from tta_plugin.checks import BackboneTrial, check_backbone
from tta_plugin.checks.backbones import equals_its_library, sample_frame

from .helpers import randomised

pytestmark = pytest.mark.filterwarnings("error:Not compared")
NAME = "ibm-granite/granite-timeseries-ttm-r2"


def pipeline_forecast(trial):
    """The library's pipeline, on standardised series as its manual asks."""
    history = trial.history[["unique_id", "ds", "y"]]
    recent = history.groupby("unique_id").tail(512).groupby("unique_id")["y"]
    mean, scale = recent.mean(), recent.std()
    history = history.assign(
        y=(history["y"] - history["unique_id"].map(mean)) / history["unique_id"].map(scale)
    )
    columns = {"id_columns": ["unique_id"], "timestamp_column": "ds", "target_columns": ["y"]}
    freq = pd.infer_freq(history["ds"].unique())
    table = TimeSeriesForecastingPipeline(trial.base, **columns, freq=freq, device="cpu")(history)
    found = np.stack(table.groupby("unique_id")["y_prediction"].last())[:, : trial.horizon]
    return {"mean": found * scale.to_numpy()[:, None] + mean.to_numpy()[:, None]}


def test_real_weights_conform():
    model = TinyTimeMixerForPrediction.from_pretrained(NAME)
    check_backbone(model, pipeline_forecast, sample_frame(2, 640), prediction_length=24)

    def padded_by_the_model(trial):
        mean = trial.values.mean(1, keepdims=True)
        past = torch.tensor(trial.values - mean).float()[..., None]
        with torch.no_grad():
            output = model(past, past_observed_mask=torch.ones_like(past)).prediction_outputs
        return {"mean": output[:, :24, 0].numpy() + mean}

    equals_its_library(BackboneTrial(model, padded_by_the_model, options={"prediction_length": 24}))


def test_a_hub_id_loads_and_is_two_sided():
    predictor = TTAPredictor(NAME, "dbcm").update(sample_frame())
    assert predictor.prediction_length == 96
    assert "both sides" in repr(predictor)


def test_quantiles_mixed_channels_and_a_frequency_token():
    torch.manual_seed(0)
    sizes = {"context_length": 32, "patch_length": 8, "patch_stride": 8, "prediction_length": 6, "d_model": 8}
    options = {"num_input_channels": 3, "mode": "mix_channel", "resolution_prefix_tuning": True}
    config = TinyTimeMixerConfig(**sizes, **options, multi_quantile_head=True, frequency_token_vocab_size=10)
    model = randomised(TinyTimeMixerForPrediction(config)).eval()

    def reference(trial):
        token = torch.tensor([{"h": 7, "D": 8}[pd.infer_freq(trial.history["ds"].unique())]])
        with torch.no_grad():
            output = model(torch.tensor(trial.values.T[None]).float(), freq_token=token)
        return {"mean": output.prediction_outputs[0].T, "0.9": output.quantile_outputs[0, 8].T}

    check_backbone(model, reference, cases=["daily data"])
