import logging
import re

import numpy as np
import pandas as pd
import pytest
import torch
from neuralforecast import NeuralForecast, models
from neuralforecast.auto import AutoMLP
from neuralforecast.losses import pytorch as losses
from neuralforecast.utils import PredictionIntervals

from tta_plugin import TTAPredictor, backtest
from tta_plugin.arrays import DECILES
from tta_plugin.checks import BackboneTrial, check_backbone
from tta_plugin.checks.backbones import equals_its_library, sample_frame
from tta_plugin.cli import main

from .helpers import START, with_covariates

pytestmark = pytest.mark.filterwarnings("ignore", "error:Not compared")
logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)

H = 6
DATA = sample_frame(length=90)
COVARIATES = with_covariates(DATA)
STATIC = pd.DataFrame({"unique_id": ["s0", "s1", "s2"], "size": [1.0, 5.0, 2.0]})
TRAINING = {
    "max_steps": 1,
    "num_lr_decays": 1,  # NeuralForecast 3.4.1 cannot train without one on torch 2.16
    "windows_batch_size": 8,
    "accelerator": "cpu",
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "enable_checkpointing": False,
}
SMALL = {"hidden_size": 16, "encoder_hidden_size": 16, "d_ff": 16, "linear_hidden_size": 16, "d_core": 16}
SMALL |= {"conv_hidden_size": 8, "mlp_units": 3 * [[16, 16]], "n_series": 3, "patch_len": 8}


def build(name, **settings):
    kind = getattr(models, name)
    accepted = kind.__init__.__code__.co_varnames
    small = {key: value for key, value in SMALL.items() if key in accepted}
    return kind(**{"h": H, "input_size": 24, **small, **TRAINING, **settings})


def fitted(model, data=DATA, static=None, **options):
    nf = NeuralForecast(model if isinstance(model, list) else [model], "h", **options)
    nf.fit(data[data["ds"] < data["ds"].unique()[-H]], static_df=static)
    return nf


def library_forecast(columns, **options):
    """``columns`` maps ours to the suffixes of the library's."""

    def reference(trial):
        (model, *_) = trial.base.models
        read = ["unique_id", "ds", "y", "available_mask", *model.hist_exog_list, *model.futr_exog_list]
        history = trial.history.filter(read).ffill()  # the library takes no gaps, and ours are filled so
        static = STATIC if model.stat_exog_list else None
        trial.base.freq = pd.infer_freq(history["ds"].unique())
        table = trial.base.predict(history, static, trial.future, **options)
        name = repr(model)
        return {ours: table[name + suffix].to_numpy().reshape(-1, H) for ours, suffix in columns.items()}

    return reference


POINT = library_forecast({"mean": ""})


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    from transformers import AutoTokenizer, GPT2Config, GPT2Model

    folder = tmp_path_factory.mktemp("gpt2")
    GPT2Model(GPT2Config(n_embd=16, n_layer=1, n_head=2)).save_pretrained(folder)
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("name", sorted(set(models.__all__) - {"HINT"}))
def test_every_class_conforms(name, request):
    settings, reference = {}, POINT
    if name == "TimeLLM":
        settings = {"llm": request.getfixturevalue("language_model"), "d_llm": 16, "d_model": 8, "n_heads": 2}
    nf = fitted(build(name, **settings))
    check_backbone(nf, reference, DATA, cases=["masks"])
    expected = "output side only" if name == "TimeLLM" else "both sides"
    assert expected in repr(TTAPredictor(nf, "dbcm").update(DATA))


@pytest.mark.parametrize("scaler", ["standard", "revin", "robust", "minmax", "minmax1", "invariant"])
def test_temporal_scalers(scaler):
    check_backbone(fitted(build("MLP", scaler_type=scaler)), POINT, DATA)


@pytest.mark.parametrize("scaler", ["standard", "robust", "robust-iqr", "minmax", "boxcox"])
def test_local_scalers(scaler):
    nf = fitted(build("MLP"), local_scaler_type=scaler)
    tolerance = 0.01 if scaler == "boxcox" else 1e-3  # its inverse magnifies the rounding of float32
    check_backbone(nf, POINT, DATA, tolerance, cases=["masks", "daily data"])  # the daily series trend
    new = DATA.assign(unique_id="new " + DATA["unique_id"], y=3 * DATA["y"])
    found = TTAPredictor(nf, "none").predict_df(new)["mean"]
    np.testing.assert_allclose(found, nf.predict(new)["MLP"], rtol=1e-4)


QUANTILES = {"0.1": "_ql0.1", "0.9": "_ql0.9"}


@pytest.mark.parametrize(
    ("name", "settings", "reference"),
    [
        ("MLP", {"loss": losses.MQLoss(level=[80])}, library_forecast({"mean": "-median", "0.1": "-lo-80"})),
        ("TSMixer", {"loss": losses.HuberMQLoss(level=[80])}, library_forecast({"0.9": "-hi-80"})),
        ("MLP", {"loss": losses.IQLoss()}, library_forecast(QUANTILES, quantiles=list(DECILES))),
        ("LSTM", {"recurrent": True, "inference_input_size": 12}, POINT),
        (
            "GRU",
            {"recurrent": True, "loss": losses.MQLoss(level=[80])},
            library_forecast({"mean": "-median", "0.1": "-lo-80", "0.9": "-hi-80"}),
        ),
    ],
)
def test_quantile_losses_and_recurrence(name, settings, reference):
    check_backbone(fitted(build(name, **settings)), reference, DATA)


@pytest.mark.parametrize(
    ("name", "loss"),
    [
        ("MLP", lambda **options: losses.DistributionLoss("Normal", return_params=True, **options)),
        ("MLPMultivariate", lambda **options: losses.DistributionLoss("StudentT", **options)),
        ("MLP", lambda **options: losses.DistributionLoss("Poisson", **options)),
        ("MLP", lambda **options: losses.DistributionLoss("ISQF", **options)),
        ("MLP", lambda **options: losses.DistributionLoss("Tweedie", rho=1.5, **options)),
        ("MLP", losses.GMM),
        ("MLP", losses.PMM),
        ("MLP", losses.NBMM),
    ],
)
def test_distribution_losses_agree_within_sampling_error(name, loss):
    nf = fitted(build(name, loss=loss(num_samples=20_000), scaler_type="robust"))
    reference = library_forecast({"mean": ""} | QUANTILES, quantiles=[0.1, 0.9])
    counts = re.search(
        "Poisson|PMM|NBMM", str(nf.models[0].loss) + getattr(nf.models[0].loss, "distribution", "")
    )
    tolerance = 1.5 if counts else 0.3  # a quantile of counts moves in whole steps
    equals_its_library(BackboneTrial(nf, reference, DATA, tolerance=tolerance))
    nf.models[0].loss.num_samples = 100
    check_backbone(nf, None, DATA)


EXOGENOUS = {"hist_exog_list": ["visits"], "futr_exog_list": ["price"], "stat_exog_list": ["size"]}
LABELLED = EXOGENOUS | {
    "futr_exog_list": ["price", "day"],
    "cat_exog_list": ["day"],
    "categorical_cardinalities": {"day": 2},
}


@pytest.fixture(scope="module")
def with_exogenous():
    model = build("MLP", **LABELLED, scaler_type="robust")
    return fitted(model, COVARIATES, STATIC, local_scaler_type="standard", local_static_scaler_type="minmax")


def test_covariates_of_every_kind(with_exogenous):
    check_backbone(with_exogenous, POINT, COVARIATES, cases=["masks", "gaps at the end", "daily data"])
    equals_its_library(BackboneTrial(with_exogenous, POINT, COVARIATES.merge(STATIC)))


@pytest.mark.parametrize(("name", "settings"), [("TSMixerx", {}), ("LSTM", {"recurrent": True})])
def test_covariates_of_multivariate_and_recurrent_models(name, settings):
    data = COVARIATES.drop(columns="day")
    check_backbone(fitted(build(name, **EXOGENOUS, **settings), data, STATIC), POINT, data)


def test_covariates_from_entries_equal_those_from_a_frame():
    data = COVARIATES.drop(columns="day").merge(STATIC)
    model = fitted(build("MLP", **EXOGENOUS), data.drop(columns="size"), STATIC).models[0]
    entries = [
        {
            "item_id": id,
            "start": START,
            "target": rows["y"].to_numpy(),
            "feat_dynamic_real": rows[["price"]].to_numpy().T,
            "past_feat_dynamic_real": rows[["visits"]].to_numpy().T,
            "feat_static_real": rows["size"].to_numpy()[:1],
        }
        for id, rows in data.groupby("unique_id")
    ]
    found, expected = (
        backtest(TTAPredictor(model, "dbcm"), each, step=2).metrics for each in (entries, data)
    )
    pd.testing.assert_frame_equal(found, expected)
    with pytest.raises(
        ValueError, match=r"\['price'\] of series 's0' must run 6 steps past its target, not 0"
    ):
        TTAPredictor(model).predict(entries)
    with pytest.raises(ValueError, match="static covariate 'size' of series 's0'"):
        backtest(TTAPredictor(model), data.drop(columns="size"))


@pytest.mark.parametrize("method", ["conformal_distribution", "conformal_error"])
@pytest.mark.parametrize("scaler", [None, "standard"])
def test_conformal_intervals(method, scaler, tmp_path):
    nf = NeuralForecast([build("MLP")], "h", local_scaler_type=scaler)
    nf.fit(DATA, prediction_intervals=PredictionIntervals(n_windows=4, method=method))
    reference = library_forecast({"mean": "", "0.1": "-lo-80", "0.7": "-hi-40"}, level=[40, 80])
    check_backbone(nf, reference, DATA, cases=[])
    nf.save(str(tmp_path), overwrite=True)
    recorded = nf.predict(DATA, quantiles=[0.1, 0.9])
    for base in (tmp_path, recorded):
        found = TTAPredictor(base, "none").predict_df(DATA)
        np.testing.assert_allclose(found["0.1"], recorded["MLP-ql0.1"], rtol=1e-4)


def test_a_masked_row_is_neither_scored_nor_learned_from():
    nf, masked = fitted(build("MLP")), DATA.index % 90 >= 87
    data = DATA.assign(y=DATA["y"].mask(masked, 0), available_mask=~masked)
    found, expected = (
        backtest(TTAPredictor(nf, "ridge"), each, n_windows=4)
        for each in (data, DATA.assign(y=DATA["y"].mask(masked)))
    )
    pd.testing.assert_frame_equal(found.metrics, expected.metrics)


def test_the_names_of_the_training_columns_are_adopted():
    names = {"unique_id": "shop", "ds": "when", "y": "sales"}
    data = DATA.rename(columns=names)
    nf = NeuralForecast([build("MLP")], "h")
    nf.fit(data, id_col="shop", time_col="when", target_col="sales")
    expected = nf.predict(data)
    found = TTAPredictor(nf, "none").predict_df(data)
    pd.testing.assert_frame_equal(found[["shop", "when"]], expected[["shop", "when"]])
    np.testing.assert_allclose(found["mean"], expected["MLP"], atol=1e-5)
    np.testing.assert_allclose(TTAPredictor(nf, "none").predict_df(DATA)["mean"], expected["MLP"], atol=1e-5)


def test_several_of_its_models_from_python_and_the_command_line(tmp_path, capsys):
    data = COVARIATES.drop(columns="day").rename(columns={"unique_id": "shop", "y": "sales"})
    nf = NeuralForecast([build("NLinear"), build("MLP", futr_exog_list=["price"]), build("DLinear")], "h")
    nf.fit(data[data["ds"] < data["ds"].unique()[-3 * H]], id_col="shop", target_col="sales")
    together = backtest(TTAPredictor(nf, model=["NLinear", "MLP"]), data, n_windows=3).metrics
    for name in ("NLinear", "MLP"):
        alone = backtest(TTAPredictor(nf, "none", model=name), data, n_windows=3).metrics
        assert together["mse"][name] == pytest.approx(alone["mse"]["base"])
    nf.save(str(tmp_path / "nf"))
    data.to_csv(tmp_path / "data.csv", index=False)
    bases = [
        "--base",
        str(tmp_path / "nf"),
        "--model",
        "NLinear",
        "--model",
        "MLP",
        "--base",
        "seasonal-naive",
    ]
    assert main(["backtest", *bases, str(tmp_path / "data.csv"), "--windows", "3"]) == 0
    assert re.search(rf"\nMLP +{together['mse']['MLP']:.5g} .*\nseasonal-naive ", capsys.readouterr().out)


def test_a_missing_covariate_is_named(with_exogenous):
    with pytest.raises(ValueError, match=r"needs the covariates \['visits'\]"):
        TTAPredictor(with_exogenous).predict_df(COVARIATES.drop(columns="visits"))
    with pytest.raises(ValueError, match="covariate 'price' of series 's0' for each of the next 6 steps"):
        TTAPredictor(with_exogenous).predict_df(COVARIATES)


def test_a_saved_folder_a_bare_model_and_a_model_by_name(tmp_path):
    nf = fitted([build("MLP"), build("NLinear"), build("MLP", random_seed=2)])
    nf.save(str(tmp_path), overwrite=True)
    expected, history = nf.predict(), DATA[DATA["ds"] <= nf.last_dates[0]]
    for base, name, column in [
        (nf, "MLP1", "MLP1"),
        (tmp_path, "NLinear", "NLinear"),
        (nf.models[0], None, "MLP"),
        (next(m for m in NeuralForecast.load(str(tmp_path)).models if repr(m) == "NLinear"), None, "NLinear"),
    ]:
        found = TTAPredictor(base, "none", model=name).predict_df(history)
        np.testing.assert_allclose(found["mean"], expected[column], atol=1e-5)
    with pytest.raises(ValueError, match=r"\['MLP', 'NLinear', 'MLP1'\] with .*model="):
        TTAPredictor(nf)


def auto_model():
    def config(trial):
        return {"input_size": 12, "hidden_size": trial.suggest_categorical("hidden_size", [8]), **TRAINING}

    return AutoMLP(H, config=config, num_samples=1, backend="optuna")


def test_an_auto_model():
    check_backbone(fitted(auto_model()), POINT, DATA)


def test_channels_are_ordered_as_in_training_and_counted():
    data = DATA.assign(unique_id=DATA["unique_id"].map({"s0": 10, "s1": 2, "s2": 33}))
    nf = fitted(build("MLPMultivariate"), data)
    expected = nf.predict(data).set_index(["unique_id", "ds"])["MLPMultivariate"]
    for base in (nf, nf.models[0]):
        found = TTAPredictor(base, "none").predict_df(data[::-1]).set_index(["unique_id", "ds"])["mean"]
        np.testing.assert_allclose(found.sort_index(), expected, atol=1e-5)
    with pytest.raises(ValueError, match="forecasts 3 series together, but got 2"):
        TTAPredictor(nf).predict_df(data[data["unique_id"] != 2])
    late = data.drop(index=range(40))  # one series starts later, and the warm-up must wait for it
    assert len(TTAPredictor(nf, "dbcm").predict_df(late)) == 3 * H
    assert backtest(TTAPredictor(nf, "none"), late, step=1).statuses.sum() == 3 * 5


def test_what_cannot_be_a_base_names_the_cause():
    model = build("MLP")
    nf = fitted(model)
    for unfitted in (model, NeuralForecast([model], "h"), auto_model()):
        with pytest.raises(ValueError, match="is not fitted"):
            TTAPredictor(unfitted)
    with pytest.raises(ValueError, match="prediction_length is 7, but the base forecasts only 6"):
        TTAPredictor(nf, prediction_length=7)
    assert len(TTAPredictor(nf, prediction_length=2).predict_df(DATA)) == 6
    assert torch.is_grad_enabled()
