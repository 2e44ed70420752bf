import numpy as np
import pandas as pd
import pytest

from tta_plugin import Adapter, TTAPredictor, backtest
from tta_plugin.adapters import Proposal, State

from .helpers import PUBLISHED, entries, frame, last_value, predictor, waves, with_covariates

DF = with_covariates(frame(waves())).assign(
    region=lambda df: np.where(df["unique_id"] == "s0", "east", "west")
)


@pytest.fixture(scope="module")
def result():
    return backtest(predictor(), DF, n_windows=12, metric="wape", keep_forecasts=True)


def test_the_metrics_follow_their_definitions_and_the_gains_the_chosen_one(result):
    kept = result.forecasts
    found = result.metrics.loc["adapted"]
    assert found["wape"] == pytest.approx((kept["0.5"] - kept["y"]).abs().sum() / kept["y"].sum())
    assert found["bias"] == pytest.approx((kept["mean"] - kept["y"]).sum() / kept["y"].sum())
    change = DF.groupby("unique_id")["y"].diff(24).abs()
    unit = DF.assign(unit=change.groupby(DF["unique_id"]).expanding().mean().to_numpy()).rename(
        columns={"ds": "cutoff"}
    )
    unit = kept[["unique_id", "cutoff"]].merge(unit)["unit"]
    levels = np.arange(1, 10) / 10
    miss = kept[["y"]].to_numpy() - kept[list(map(str, levels))].to_numpy()
    assert found["sql"] == pytest.approx(
        (2 * np.maximum(levels * miss, (levels - 1) * miss).mean(1) / unit).mean()
    )

    for table in (result.by_series, result.by_lead):
        np.testing.assert_allclose(
            table["gain"], 100 * (1 - table["adapted", "wape"] / table["base", "wape"])
        )
    assert result.summary["median gain"]["adapted"] == pytest.approx(result.by_series["gain"].median())
    assert "weighted absolute percentage error" in result.verdict
    assert "WAPE by series" in result.to_html()
    live = result.predictor.report(metric="wape").by_series["gain"]
    np.testing.assert_allclose(live, result.by_series["gain"], atol=0.1)
    with pytest.raises(ValueError, match="metric must be one of"):
        backtest(predictor(), DF, metric="mape")


@pytest.mark.parametrize("column", ["day", "region"])
def test_errors_by_a_column(result, column):
    kept = result.forecasts.merge(DF[["unique_id", "ds", column]])
    groups = ((kept["mean"] - kept["y"]) ** 2).groupby(kept[column])
    np.testing.assert_allclose(result.by(column)["adapted", "mse"], groups.mean())
    assert result.by(column)["count"].to_dict() == groups.size().to_dict()


def test_errors_by_ranges_of_a_number_and_by_a_field_of_entries(result):
    assert isinstance(result.by("price").index[0], pd.Interval)
    assert result.by("price")["count"].sum() == len(result.forecasts)
    with pytest.raises(ValueError, match="'region'"):
        result.by("colour")
    dataset = [each | {"feat_dynamic_real": np.arange(400)[None] % 4 == 0} for each in entries(waves())]
    found = backtest(predictor("network"), dataset, n_windows=2).by("feat_dynamic_real[0]")
    assert found["count"].to_dict() == {0: 36, 1: 12}


class Shift(Adapter):
    """Adds so much of the series' deviation to a point forecast that it has smoothed."""

    learns_from_errors = False

    def __init__(self, size, smooths=True):
        self.size = size
        self.smooths = smooths

    def start(self, task):
        return State()

    def propose(self, state, windows):
        return Proposal(windows.frozen * (not self.smooths) + self.size)


def test_the_verdict_names_a_bias_that_grew_behind_a_gain():
    df = frame(np.random.default_rng(0).normal(5, 1, (5, 1200)))
    verdict = backtest(predictor(Shift(0.4), **PUBLISHED), df, n_windows=60).verdict
    assert verdict.startswith("Adapting lowered the mean squared error")
    assert "Clearly worse: bias" in verdict
    assert "worse" not in backtest(predictor(Shift(0), **PUBLISHED), df, n_windows=60).verdict


def test_many_series_make_up_for_few_windows():
    random = np.random.default_rng(0)
    season = np.sin(2 * np.pi * (np.arange(96) / 12 + random.random((74, 1))))
    values = random.lognormal(3, 0.7, (74, 1)) * (1 + 0.2 * season + 0.1 * random.normal(size=season.shape))
    result = backtest(
        TTAPredictor(last_value, "ridge", prediction_length=12), frame(values, freq="MS"), n_windows=2
    )
    assert "unlikely to be luck" in result.verdict


@pytest.mark.parametrize("shared", [0.3, 0.9])
def test_a_lucky_move_of_series_that_go_together_is_no_gain(shared):
    """A shift gains on all of them whenever their common walk happens to rise."""
    gains = claims = 0
    for seed in range(40):
        random = np.random.default_rng(seed)
        steps = shared**0.5 * random.normal(size=150) + (1 - shared) ** 0.5 * random.normal(size=(60, 150))
        model = predictor(Shift(0.03, smooths=False), **PUBLISHED, bounds=None)
        found = backtest(model, frame(steps.cumsum(1), freq="D"), n_windows=2).summary.loc["adapted"]
        gains += found["gain"] > 0
        claims += found["from %"] > 0
    assert gains > 10
    assert claims <= 2


@pytest.mark.parametrize("base", [last_value, {"last": last_value, "naive": "seasonal-naive"}])
def test_quantile_levels_can_change_on_a_saved_state(base, tmp_path):
    df = frame(waves())
    models = [predictor(base=base, quantile_levels=levels) for levels in ([0.5, 0.99], [0.05, 0.5, 0.95])]
    changed, expected = (
        backtest(model, df[df["ds"] < "2024-01-16"], n_windows=20).predictor for model in models
    )
    changed.save(tmp_path)
    changed = TTAPredictor.load(tmp_path, base, quantile_levels=[0.05, 0.5, 0.95])
    found, wanted = (model.predict_df(df) for model in (changed, expected))
    width = wanted["0.95"] - wanted["0.05"]
    for column in ("mean", "0.05", "0.5", "0.95"):
        assert ((found[column] - wanted[column]).abs() < 0.03 * width).all()
    np.testing.assert_allclose(changed.report().metrics["mse"], expected.report().metrics["mse"], rtol=1e-3)
