import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from gluonts.model.forecast import SampleForecast

from tta_plugin import TTAPredictor

from .helpers import entries, frame, last_value, predictor, same_state, waves

LEVELS = [f"0.{digit}" for digit in range(1, 10)]


def level(context):
    return context.mean(1, keepdim=True).expand(-1, 96, -1)


def paths_of(model, df, count=2000, **options):
    """``(series, samples, leads)``"""
    table = model.predict_df(df, output="samples", num_samples=count, **options)
    return table["value"].to_numpy().reshape(table["unique_id"].nunique(), count, -1)


def test_paths_are_a_long_table_that_follows_the_issued_quantiles():
    df = frame(waves())
    model = predictor()
    issued = model.predict_df(df)
    state = model.get_state()
    table = model.predict_df(df, output="samples", num_samples=4000)
    assert list(table) == ["unique_id", "ds", "cutoff", "sample", "value", "status"]
    below = table.merge(issued, on=["unique_id", "ds"]).pipe(lambda df: df[LEVELS].ge(df["value"], axis=0))
    shares = below.groupby([table["unique_id"], table["ds"]]).mean()
    assert np.abs(shares - np.arange(1, 10) / 10).max(axis=None) < 0.035
    assert same_state(model.get_state(), state)
    assert model.predict_df(pl.from_pandas(df), output="samples").shape == (3 * 100 * 8, 6)


def test_paths_of_counts_are_whole_and_bounded_and_rare_sales_keep_their_mean():
    random = np.random.default_rng(0)
    df = frame([random.poisson(3, 600), random.poisson(0.03, 600)])
    model = predictor(base=level, context_length=200, bounds=(0, 5))
    paths = paths_of(model, df)
    assert set(paths.ravel()) == set(range(6))
    assert paths[1].mean() == pytest.approx(model.predict_df(df)["mean"][8:].mean(), rel=0.5)


@pytest.mark.parametrize(("walks", "base"), [(False, level), (True, last_value)])
def test_totals_cover_whether_errors_cancel_or_add_up(walks, base):
    """Summed quantiles would be far too wide on noise, and independent draws far too narrow on walks."""
    noise = np.random.default_rng(0).normal(size=(40, 500))
    values = 100 + (noise.cumsum(1) if walks else noise)
    model = predictor(base=base, warmup=30)
    covered = []
    for end in range(420, 500, 8):
        totals = model.predict_df(frame(values[:, :end]), cumulative=True)[7::8]
        actual = values[:, end : end + 8].sum(1)
        covered.append((totals["0.1"] <= actual) & (actual <= totals["0.9"]))
    assert 0.74 < np.mean(covered) < 0.86


def test_running_totals_agree_with_the_forecast_and_its_paths():
    df = frame(waves(1))
    model = predictor(lead_time=2)
    issued = model.predict_df(df)
    totals = model.predict_df(df, cumulative=True)
    np.testing.assert_allclose(totals[["mean", "base"]], issued[["mean", "base"]].cumsum())
    np.testing.assert_array_equal(totals[LEVELS][:1], issued[LEVELS][:1])
    drawn = np.quantile(paths_of(model, df, cumulative=True)[0, :, -1], [0.1, 0.9])
    np.testing.assert_allclose(totals[["0.1", "0.9"]].iloc[-1], drawn, atol=0.08 * np.ptp(drawn))


def test_series_that_err_together_are_drawn_together():
    random = np.random.default_rng(0)
    common = random.normal(size=900)
    values = 10 + 0.3 * random.normal(size=(4, 900)) + np.outer([1, 1, -1, 0], common)
    found = np.corrcoef(paths_of(predictor(base=level, warmup=64), frame(values))[:, :, 3])[0]
    assert found[1] > 0.8
    assert found[2] < -0.8
    assert abs(found[3]) < 0.25


def test_gluonts_gets_paths_from_any_base_and_a_sampling_base_keeps_its_own():
    def sampling(context):
        return last_value(context)[:, None] + torch.randn(len(context), 7, 96, 1)

    def first(base, **options):
        return next(predictor(base=base).predict(entries(waves()), output="samples", **options))

    assert isinstance(first(last_value), SampleForecast)
    assert first(last_value).samples.shape == (100, 8)
    assert first(sampling).samples.shape == (7, 8)
    assert first(sampling, num_samples=30).samples.shape == (30, 8)


def test_totals_in_a_long_run_equal_those_of_a_resumed_one(tmp_path):
    values = waves()
    model = predictor()
    model.predict_df(frame(values[:, :350]))
    model.save(tmp_path)
    resumed = TTAPredictor.load(tmp_path, last_value)
    found, expected = (each.predict_df(frame(values), cumulative=True) for each in (resumed, model))
    pd.testing.assert_frame_equal(found, expected)


def test_too_many_paths_are_refused_at_once():
    with pytest.raises(ValueError, match="the limit is 1,000,000"):
        predictor().predict_df(frame(waves()), output="samples", num_samples=10**9)
    with pytest.raises(ValueError, match="num_samples must be a whole number"):
        predictor().predict_df(frame(waves()), output="samples", num_samples=0)
