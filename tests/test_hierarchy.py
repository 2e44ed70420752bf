import numpy as np
import pandas as pd
import polars as pl
import pytest
from hierarchicalforecast.methods import MinTrace
from hierarchicalforecast.utils import aggregate

from tta_plugin import TTAPredictor, backtest
from tta_plugin.checks import Trial
from tta_plugin.checks.adapters import break_is_survived

from .helpers import frame, predictor, waves

PARENTS = {
    "a": "north",
    "b": "north",
    "c": "south",
    "d": "south",
    "north": "all",
    "south": "all",
    "all": None,
}
IDS = ["all", "north", "south", "a", "b", "c", "d"]
SUMS = np.vstack([[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], np.eye(4)])
DF = frame(SUMS @ waves(4), IDS)


def medians(context):
    """Unlike a linear base, its forecasts do not add up."""
    return context[:, -7:].median(1, keepdim=True).values.expand(-1, 96, -1)


def by_series(table, column="mean"):
    return np.stack([table.loc[table["unique_id"] == id, column] for id in IDS])


def gap(values):
    return np.abs(values - SUMS @ values[3:]).max()


@pytest.mark.parametrize("adapter", ["ridge", "none"])
def test_means_and_paths_add_up(adapter):
    model = predictor(adapter, medians, hierarchy=PARENTS)
    found = model.predict_df(DF)
    assert gap(by_series(found, "base")) > 0.1
    assert gap(by_series(found)) < 1e-9
    assert gap(by_series(model.predict_df(DF, output="samples"), "value")) < 1e-9
    assert gap(by_series(model.predict_df(DF, cumulative=True))) < 1e-9


def test_without_a_record_it_equals_the_library_s_structural_mint():
    found = predictor("none", medians, hierarchy=PARENTS).predict_df(DF)
    expected = MinTrace("wls_struct").fit_predict(S=SUMS, y_hat=by_series(found, "base"))["mean"]
    np.testing.assert_allclose(by_series(found), expected)


def test_the_series_with_the_worse_record_gives_way():
    noise = np.random.default_rng(0).normal(size=(2, 400)) * [[0.1], [3]] + 50
    df = frame([*noise, noise.sum(0)], ["steady", "noisy", "all"])
    model = predictor(base=medians, hierarchy={"steady": "all", "noisy": "all"})
    moves = model.predict_df(df, explain=True).groupby("unique_id")["effect_hierarchy"].agg(np.linalg.norm)
    assert 0 < moves["steady"] < 0.01 * moves["noisy"]


def test_counts_add_up_and_stay_whole_and_positive():
    df = frame(SUMS @ np.random.default_rng(0).poisson([[0.1], [4], [0.5], [9]], (4, 300)), IDS)
    model = predictor(base=medians, hierarchy=PARENTS)
    paths = by_series(model.predict_df(df, output="samples"), "value")
    issued = model.predict_df(df)
    assert gap(paths) == 0
    assert gap(by_series(issued)) < 1e-9
    assert (paths % 1 == 0).all()
    assert min(paths.min(), issued["mean"].min(), issued["0.1"].min()) >= 0


@pytest.mark.parametrize("form", [lambda df: df, pl.from_pandas, lambda df: df.set_index("unique_id")])
def test_the_library_s_summing_frame_with_crossed_groups(form, tmp_path):
    bottom = frame(waves(4)).assign(all="all", shop=np.repeat([*"xxyy"], 400), item=np.repeat([*"pqpq"], 400))
    levels = [["all"], ["all", "shop"], ["all", "item"], ["all", "shop", "item"]]
    df, sums, _ = aggregate(bottom.drop(columns="unique_id"), levels)
    predictor(base=medians, hierarchy=form(sums)).save(tmp_path)
    means = TTAPredictor.load(tmp_path, medians).predict_df(df).pivot(index="unique_id", columns="ds")["mean"]
    sums = sums.set_index("unique_id")
    np.testing.assert_allclose(sums @ means.loc[sums.columns], means.loc[sums.index])


def test_a_backtest_adds_up_at_every_cutoff_even_in_small_batches(monkeypatch):
    monkeypatch.setattr("tta_plugin.stream.batching.VALUES_PER_CUTOFF_BATCH", 500)
    result = backtest(predictor(base=medians, hierarchy=PARENTS), DF, n_windows=6, keep_forecasts=True)
    assert gap(by_series(result.forecasts)) < 1e-9


def test_with_a_member_absent_the_rest_still_add_up_and_a_warning_says_so():
    with pytest.warns(UserWarning, match="is forecast without some of its members"):
        found = predictor(base=medians, hierarchy=PARENTS).predict_df(DF[DF["unique_id"] != "d"])
    means = found.pivot(index="ds", columns="unique_id", values="mean")
    np.testing.assert_allclose(means["north"], means["a"] + means["b"])
    np.testing.assert_allclose(means["all"], means["north"] + means["south"])
    assert (means["south"] > 2 * means["c"]).all()


def test_a_hierarchy_can_join_a_saved_state(tmp_path):
    model = predictor(base=medians)
    assert gap(by_series(model.predict_df(DF))) > 1e-3
    model.save(tmp_path)
    assert gap(by_series(TTAPredictor.load(tmp_path, medians, hierarchy=PARENTS).predict_df(DF))) < 1e-9


@pytest.mark.parametrize(
    ("hierarchy", "message"),
    [
        ({"a": "north", "north": "a"}, "runs in a circle"),
        ({"a": "all", "b": "all"}, "'all' is not the sum of its members"),
        ({1: 2}, r"names \[2, 1\], but the series are"),
        ({"a": None}, "has no total"),
        (pd.DataFrame({"id": ["a"], "parent": ["north"]}), r"dict\(zip\(ids, parents\)\)"),
    ],
)
def test_a_wrong_hierarchy_is_refused_with_the_cause(hierarchy, message):
    with pytest.raises(ValueError, match=message):
        predictor(hierarchy=hierarchy).predict_df(DF)


@pytest.mark.parametrize("method", ["BottomUp", "MinTraceOLS"])
def test_hint_equals_its_library_and_stays_coherent_when_adapted(method):
    from neuralforecast import NeuralForecast
    from neuralforecast.losses.pytorch import DistributionLoss
    from neuralforecast.models import HINT

    from .test_neuralforecast import H, build

    df = frame(SUMS @ waves(4), list(range(7)))
    inner = build(
        "MLP", loss=DistributionLoss("Normal", level=[80], num_samples=4000), scaler_type="standard"
    )
    nf = NeuralForecast([HINT(H, SUMS, inner, method)], freq="h")
    nf.fit(df)
    frozen = TTAPredictor(nf, "none").predict_df(df)
    expected = nf.predict(df)
    width = (frozen["0.9"] - frozen["0.1"]).to_numpy()[:, None]
    difference = frozen[["base", "0.1", "0.9"]].to_numpy() - expected[["HINT", "HINT-lo-80", "HINT-hi-80"]]
    assert (difference.abs() / width).max(axis=None) < 0.08
    adapted = TTAPredictor(nf, ["ridge", "dbcm"], warmup=8).predict_df(df)
    assert (adapted["mean"] - adapted["base"]).abs().max() > 0.01
    assert gap(adapted["mean"].to_numpy().reshape(7, -1)) < 1e-9


@pytest.mark.full_training
def test_a_member_that_has_broken_does_not_take_on_the_errors_of_the_others():
    break_is_survived(Trial("blend", seed=9, options={"hierarchy": {"a": "d"}}))
