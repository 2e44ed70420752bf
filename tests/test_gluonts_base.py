import numpy as np
import pandas as pd
import pytest
import torch
from gluonts.model.forecast import QuantileForecast
from gluonts.model.npts import NPTSPredictor
from gluonts.model.predictor import Predictor
from gluonts.model.seasonal_naive import SeasonalNaivePredictor
from gluonts.torch import DeepAREstimator, SimpleFeedForwardEstimator, TemporalFusionTransformerEstimator

from tta_plugin import TTAPredictor
from tta_plugin.checks import BackboneTrial, check_backbone
from tta_plugin.checks.backbones import cutoffs_do_not_mix, sample_frame

from .helpers import with_covariates

pytestmark = pytest.mark.filterwarnings("ignore", "error:Not compared")
DATA = with_covariates(sample_frame(2, 90))[["unique_id", "ds", "y", "price"]]
PLAIN = DATA.drop(columns="price")


def entries_of(data, held_out=0):
    return [
        {"item_id": id, "start": pd.DatetimeIndex(rows["ds"]).to_period()[0]}
        | {"target": rows["y"].to_numpy("float32")[: len(rows) - held_out]}
        | ({"feat_dynamic_real": rows[["price"]].to_numpy("float32").T} if "price" in rows else {})
        for id, rows in data.groupby("unique_id")
    ]


def library_forecast(trial):
    forecasts = []
    for entry, seed in zip(entries_of(trial.data, trial.horizon), trial.seeds, strict=True):
        torch.manual_seed(seed)
        np.random.seed(seed % 2**32)
        forecasts += list(trial.base.predict([entry]))
    return {level: [forecast.quantile(level) for forecast in forecasts] for level in ("0.1", "0.5")}


def trained(kind, data, folder, **settings):
    trainer = {"max_epochs": 1, "logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer |= {"default_root_dir": folder, "accelerator": "cpu"}
    estimator = kind(prediction_length=6, num_batches_per_epoch=1, trainer_kwargs=trainer, **settings)
    return estimator.train(entries_of(data))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(SimpleFeedForwardEstimator, {}), (TemporalFusionTransformerEstimator, {"freq": "h", "hidden_dim": 8})],
)
def test_distribution_and_quantile_predictors(kind, settings, tmp_path):
    check_backbone(trained(kind, PLAIN, tmp_path, **settings), library_forecast, PLAIN)


def test_deepar_with_a_covariate_and_from_a_folder(tmp_path):
    base = trained(DeepAREstimator, DATA, tmp_path, freq="h", num_feat_dynamic_real=1, num_parallel_samples=9)
    check_backbone(base, library_forecast, DATA, future_covariates="price")
    base.serialize(tmp_path)
    found, expected = (
        list(TTAPredictor(each, "none", output="samples").predict(entries_of(DATA, 6)))
        for each in (tmp_path, base)
    )
    np.testing.assert_array_equal(found[1].samples, expected[1].samples)
    with pytest.raises(ValueError, match="needs the covariate field 'feat_dynamic_real'"):
        TTAPredictor(base).predict_df(PLAIN)


@pytest.mark.parametrize("base", [SeasonalNaivePredictor(6, 24), NPTSPredictor(6)])
def test_predictors_without_a_network(base):
    check_backbone(base, library_forecast, PLAIN)


class Pooling(Predictor):
    """Forecasts the mean of all the last values in a call, and gives no quantiles."""

    def predict(self, dataset, **kwargs):
        self.entries = list(dataset)
        self.starts = [entry["start"] for entry in dataset]
        level = np.mean([entry["target"][-1] for entry in dataset])
        return [QuantileForecast(np.full((1, 6), level), entry["start"], ["mean"]) for entry in dataset]


def test_a_predictor_that_mixes_its_entries_never_gets_two_cutoffs():
    table = TTAPredictor(Pooling(6), "none").predict_df(PLAIN)
    np.testing.assert_allclose(table["0.9"], PLAIN.groupby("unique_id")["y"].last().mean(), rtol=1e-6)
    cutoffs_do_not_mix(BackboneTrial(Pooling(6), data=PLAIN))


@pytest.mark.parametrize(
    ("freq", "zone", "period"),
    [
        ("h", "Asia/Kolkata", "h"),
        ("ME", None, "M"),
        ("W", None, "W"),
        ("W-MON", None, "W-MON"),
        ("QS-DEC", None, "Q-NOV"),
        ("QE-NOV", None, "Q-NOV"),
        ("YS-JUL", None, "Y-JUN"),
    ],
)
def test_entries_start_at_the_local_period(freq, zone, period):
    base, times = Pooling(6), pd.date_range("2020-01-05 03:00", periods=30, freq=freq, tz=zone)
    TTAPredictor(base, "none").predict_df(pd.DataFrame({"unique_id": "a", "ds": times, "y": 1.0}))
    assert base.starts == [times[0].tz_localize(None).to_period(period)]


@pytest.mark.parametrize("freq", ["W-MON", "Q-FEB", "Y-JUN", "2W", "6M"])
def test_an_entry_keeps_its_anchor_and_its_fields_of_labels(freq):
    fields = {
        "feat_dynamic_real": np.arange(36.0)[None],
        "feat_dynamic_cat": np.arange(72).reshape(2, 36) % 5,
    }
    base, start = Pooling(6), pd.Period("1990-03-14", freq)
    list(TTAPredictor(base, "none").predict([{"start": start, "target": np.ones(30)} | fields]))
    assert base.starts == [start]
    for name, field in fields.items():
        np.testing.assert_array_equal(base.entries[0][name], field)
        assert base.entries[0][name].dtype.kind == field.dtype.kind


def test_an_estimator_is_not_fitted():
    with pytest.raises(ValueError, match="is not fitted"):
        TTAPredictor(DeepAREstimator("h", 6))
