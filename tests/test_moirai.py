import numpy as np
import pandas as pd
import pytest
import torch
from uni2ts.distribution import MixtureOutput, NormalFixedScaleOutput, StudentTOutput
from uni2ts.model.moirai import MoiraiForecast, MoiraiModule
from uni2ts.model.moirai2 import Moirai2Forecast, Moirai2Module
from uni2ts.model.moirai_moe import MoiraiMoEForecast, MoiraiMoEModule

from tta_plugin import TTAPredictor
from tta_plugin.checks import check_backbone
from tta_plugin.checks.backbones import sample_frame

from .helpers import START, frame, waves, with_covariates
from .test_autocast import require_small_change

SIZES = {"d_model": 64, "num_layers": 1, "max_seq_len": 256, "attn_dropout_p": 0.0, "dropout_p": 0.1}
DATA = sample_frame(2, 100)


def module(family, patch_sizes=(8, 16)):
    torch.manual_seed(0)
    if family is Moirai2Forecast:
        return Moirai2Module(d_ff=32, patch_size=8, num_predict_token=2, **SIZES)
    output = MixtureOutput([StudentTOutput(), NormalFixedScaleOutput()])
    if family is MoiraiForecast:
        return MoiraiModule(output, patch_sizes=patch_sizes, **SIZES)
    experts = MoiraiMoEModule(output, d_ff=16, patch_sizes=patch_sizes, **SIZES)
    experts.encoder.centroid.normal_()  # the library leaves it uninitialised
    return experts


def model(family, **settings):
    lengths = {"prediction_length": 6, "context_length": 44, "target_dim": 1}
    counts = {"feat_dynamic_real_dim": 0, "past_feat_dynamic_real_dim": 0}
    draws = {} if family is Moirai2Forecast else {"patch_size": 8, "num_samples": 11}
    return family(**{"module": module(family)} | lengths | counts | draws | settings).eval()


def moirai_2_quantiles(forecaster, targets):
    """``predict``, but with gaps as its GluonTS predictor fills them: ``predict`` makes them zeros."""
    length = forecaster.hparams.context_length
    if not np.isnan(targets).any() or targets[0].shape[-1] < length:
        return forecaster.predict([target.T for target in targets])
    transform = forecaster.get_default_transform()
    entries = list(transform([{"target": target.copy()} for target in targets], is_train=False))
    past, seen = (
        torch.tensor(np.stack([entry[name].T[-length:] for entry in entries]))
        for name in ("target", "observed_target")
    )
    with torch.no_grad():
        return forecaster(past, seen, torch.zeros_like(seen[..., 0])).numpy()


def library_forecast(trial):
    """``predict`` for Moirai 2, else the GluonTS predictor with each window's seed."""
    forecaster, joint = trial.base, trial.base.hparams.target_dim > 1
    targets = [trial.values] if joint else list(trial.values)
    if isinstance(forecaster, Moirai2Forecast):
        quantiles = np.atleast_3d(moirai_2_quantiles(forecaster, targets))
        quantiles = quantiles[0].transpose(2, 0, 1) if joint else quantiles
        return {"0.1": quantiles[:, 0], "mean": quantiles[:, 4]}
    samples = []
    for target, seed, (_, rows) in zip(targets, trial.seeds, trial.data.groupby("unique_id"), strict=False):
        entry = {"start": START, "target": target}
        if "price" in rows:
            entry["feat_dynamic_real"] = rows[["price"]].to_numpy().T
            entry["past_feat_dynamic_real"] = rows[["visits"]].to_numpy().T[:, : -trial.horizon]
        torch.manual_seed(seed)
        (forecast,) = forecaster.create_predictor(1, "cpu").predict([entry])
        samples.extend(np.atleast_3d(forecast.samples).transpose(2, 0, 1))
    return {"0.1": np.quantile(samples, 0.1, axis=1), "0.5": np.median(samples, axis=1)}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (MoiraiForecast, {}),
        (MoiraiForecast, {"patch_size": "auto"}),
        (MoiraiForecast, {"target_dim": 2}),
        (MoiraiMoEForecast, {}),
        (MoiraiMoEForecast, {"prediction_length": 12}),
        (Moirai2Forecast, {}),
        (Moirai2Forecast, {"prediction_length": 20}),
        (Moirai2Forecast, {"target_dim": 2}),
    ],
)
def test_conformance(family, settings):
    forecaster = model(family, **settings)
    check_backbone(forecaster, library_forecast, DATA)
    assert "both sides" in repr(TTAPredictor(forecaster, "dbcm").update(DATA))


GAPS = DATA.assign(y=DATA["y"].mask(DATA.index % 9 == 4))


@pytest.mark.parametrize(("family", "data"), [(MoiraiForecast, GAPS), (Moirai2Forecast, DATA)])
def test_short_histories_are_padded_as_the_library_does(family, data):
    check_backbone(model(family, context_length=120), library_forecast, data, cases=["daily data"])


def test_moirai_2_fills_gaps_as_its_gluonts_predictor_does():
    check_backbone(model(Moirai2Forecast), library_forecast, GAPS)


def test_covariates():
    forecaster = model(MoiraiForecast, feat_dynamic_real_dim=1, past_feat_dynamic_real_dim=1)
    data = with_covariates(DATA).drop(columns="day")
    check_backbone(forecaster, library_forecast, data, future_covariates="price")
    with pytest.raises(ValueError, match=r"1 past covariates .* 1 future ones"):
        TTAPredictor(forecaster).predict_df(DATA)


def test_moirai_2_unrolls_several_channels_one_by_one():
    found, expected = (
        TTAPredictor(model(Moirai2Forecast, prediction_length=20, target_dim=count), "none").predict_df(DATA)
        for count in (2, 1)
    )
    pd.testing.assert_frame_equal(found, expected)


def test_a_wrong_number_of_series_is_named():
    with pytest.raises(ValueError, match="forecasts 3 series together, but got 2"):
        TTAPredictor(model(MoiraiForecast, target_dim=3)).predict_df(DATA)


@pytest.mark.parametrize("family", [MoiraiForecast, MoiraiMoEForecast, Moirai2Forecast])
def test_a_folder_loads_the_right_class(family, tmp_path):
    module(family).save_pretrained(tmp_path)
    found, expected = (
        TTAPredictor(base, "none", prediction_length=6, context_length=48).predict_df(DATA)
        for base in (tmp_path, module(family))
    )
    pd.testing.assert_frame_equal(found, expected)


@pytest.mark.parametrize(
    ("family", "freq", "size"),
    [
        (MoiraiForecast, "QS", 8),
        (MoiraiForecast, "h", 32),
        (MoiraiForecast, "s", 64),
        (MoiraiMoEForecast, "h", 16),
    ],
)
def test_a_module_gets_the_patch_size_that_it_was_trained_with_at_that_frequency(family, freq, size):
    network = module(family, patch_sizes=(8, 16, 32, 64))
    df = frame(waves(2, 100), start="1990-01-01", freq=freq)
    configured = model(family, module=network, patch_size=size, num_samples=100, context_length=64)
    found, expected = (
        TTAPredictor(base, "none", prediction_length=6, context_length=64).predict_df(df)
        for base in (network, configured)
    )
    pd.testing.assert_frame_equal(found, expected)


def test_its_gluonts_predictor_is_two_sided():
    predictor = model(Moirai2Forecast).create_predictor(4, "cpu")
    assert "both sides" in repr(TTAPredictor(predictor, "dbcm").update(DATA))


@pytest.mark.parametrize("family", [Moirai2Forecast, MoiraiForecast, MoiraiMoEForecast])
def test_autocast(family, monkeypatch):
    require_small_change(model(family, prediction_length=8), monkeypatch, 0.1)
