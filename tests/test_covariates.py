import numpy as np
import pandas as pd
import pytest
import torch

from tta_plugin import TTAPredictor, backtest
from tta_plugin.adapters import Adapter, Proposal, State
from tta_plugin.backbones import Backbone, Forecast
from tta_plugin.checks import BackboneTrial, BrokenPromise, check_backbone
from tta_plugin.checks.backbones import cutoffs_do_not_mix

from .helpers import START, frame, predictor, waves, with_covariates

DF = with_covariates(frame(waves(2, 200))).drop(columns="day")
TIMES = DF["ds"].unique()


class Greedy(Backbone):
    """Adds up every covariate value that it is given, so that any leak shows."""

    covariates, prediction_length, context_length, two_sided = None, 4, 12, True

    def forecast(self, contexts):
        given = contexts.dynamic().nan_to_num().sum(1)
        return Forecast(
            contexts.values[:, -1:].nan_to_num() + given[:, -4:] + given[:, :-4].mean(1, keepdim=True)
        )


def greedy(adapter="dbcm", **options):
    return TTAPredictor(Greedy(), adapter, guard=False, **options)


def kept(df, **options):
    return backtest(greedy(future_covariates="price", **options), df, step=1, keep_forecasts=True).forecasts


def test_past_covariates_are_known_to_the_cutoff_and_future_ones_through_the_horizon():
    expected, cutoff = kept(DF), TIMES[175]
    changed = DF.assign(
        visits=DF["visits"].mask(DF["ds"] > cutoff, 99), price=DF["price"].mask(DF["ds"] > TIMES[179], 99)
    )
    moved = (kept(changed)["mean"] - expected["mean"]).abs().groupby(expected["cutoff"]).max()
    assert moved[:cutoff].max() < 1e-6 < moved[TIMES[176]]


def test_ticks_with_a_future_frame_equal_the_backtest(tmp_path):
    expected, sent = kept(DF), 0
    greedy().update(DF[DF["ds"] < TIMES[100]]).save(tmp_path)  # price is not yet known to be a future one
    for cutoff, rows in expected.groupby("cutoff"):
        model, end = TTAPredictor.load(tmp_path, Greedy()), TIMES.searchsorted(cutoff) + 1
        future = DF.loc[DF["ds"] > cutoff, ["unique_id", "ds", "price"]]
        found = model.predict_df(DF[DF["ds"].isin(TIMES[sent:end])], future)
        model.save(tmp_path)
        np.testing.assert_allclose(found["mean"], rows["mean"], atol=1e-4)
        sent = end


def test_a_changed_future_replaces_the_forecast():
    model, past, future = greedy("none"), DF[DF["ds"] < TIMES[190]], DF[["unique_id", "ds", "price"]]
    first = model.predict_df(past, future)
    second = model.predict_df(past, future.assign(price=future["price"] + 1))
    np.testing.assert_allclose(second["mean"] - first["mean"], 1)


def test_each_entry_is_forecast_with_the_future_that_it_holds():
    values = waves(1, 60)[0]
    dataset = [
        {
            "item_id": 0,
            "start": START,
            "target": values[:end],
            "feat_dynamic_real": np.full((1, end + 4), end),
        }
        for end in (50, 51, 52)
    ]
    found = [forecast.mean[0] for forecast in greedy("none").predict(dataset)]
    np.testing.assert_allclose(found, [values[end - 1] + 2 * end for end in (50, 51, 52)])


def test_covariates_can_be_left_out():
    np.testing.assert_allclose(greedy("none", past_covariates=[]).predict_df(DF)["mean"][0], DF["y"][199])
    assert len(predictor().predict_df(DF)) == 16


class PriceEffect(Adapter):
    reads_covariates = True

    def start(self, task):
        return State()

    def propose(self, state, windows):
        covariates = windows.covariates(1)
        assert covariates["visits"].shape == (len(windows), 1)
        price = covariates["price"]
        return Proposal(windows.frozen - 0.5 * (price[:, 1:] - price[:, :1]) / windows.scale[:, None])


def test_an_adapter_reads_covariates_that_the_base_does_not():
    result = backtest(
        predictor(PriceEffect(), future_covariates="price", prediction_length=1), DF, n_windows=60
    )
    assert result.summary["gain"]["adapted"] > 30


def test_named_covariates_that_nothing_reads_are_kept_with_a_warning():
    model = predictor(future_covariates="price")
    with pytest.warns(UserWarning, match=r"Neither the base nor an adapter reads the covariates \['price'\]"):
        model.predict_df(DF)
    np.testing.assert_array_equal(model.get_state()[0]["covariate:price/cells"], DF["price"])


def test_missing_future_covariates_are_refused_before_the_base_runs(monkeypatch):
    monkeypatch.setattr(Greedy, "forecast", None)
    with pytest.raises(
        ValueError, match="needs the covariate 'price' of series 's0' for each of the next 4 steps"
    ):
        greedy(future_covariates="price").predict_df(DF)


def test_the_columns_of_a_wide_frame_share_its_covariates():
    long = DF.assign(price=np.tile(DF["price"][:200], 2)).drop(columns="visits")
    wide = long.pivot(index="ds", columns="unique_id", values="y").assign(price=DF["price"][:200].to_numpy())
    pd.testing.assert_frame_equal(kept(wide), kept(long))


class Faulty(torch.nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.calls, self.context_length = fault, 0, 12

    def forward(self, x):
        self.calls += self.fault == "counts"
        level = x.mean(1, keepdim=True)
        shift = {"detaches": level.detach(), "mixes": x.mean(), "divides": (level / x.std(1, keepdim=True))}
        return x[:, -4:] + shift.get(self.fault, 0)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("detaches", "gradient is true"),
        ("mixes", "do not mix"),
        ("divides", "finite"),
        ("counts", "no trace"),
    ],
)
def test_the_conformance_checks_catch_a_faulty_base(fault, message):
    with pytest.raises(BrokenPromise, match=message):
        check_backbone(Faulty(fault))


def test_the_simple_bases_conform():
    check_backbone(Faulty(None), lambda trial: {"mean": trial.values[:, -4:]})
    check_backbone("seasonal-naive", lambda trial: {"mean": trial.values[:, -24:-20]}, prediction_length=4)
    cutoffs_do_not_mix(BackboneTrial(Greedy(), data=DF))
    with pytest.raises(BrokenPromise, match="equals its library"):
        check_backbone(Faulty(None), lambda trial: {"mean": trial.values[:, -5:-1]})
