import base64
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

from tta_plugin import DBCM, backtest
from tta_plugin.diagnostics.channels import ChannelSpace, drift_analysis, drift_descriptors
from tta_plugin.diagnostics.shifts import add_shifts

from .helpers import frame, last_value, predictor, waves

NAMES = ["<script>alert(1)</script>", "$x_$", "店"]
DF = frame(waves(), ids=NAMES).drop(index=[330, 331, 700])


@pytest.fixture(scope="module")
def result():
    return backtest(predictor(), DF, n_windows=60, step=2, keep_forecasts=True)


def test_the_tables_equal_those_made_from_the_kept_forecasts(result):
    kept = result.forecasts.assign(lead=lambda df: (df["ds"] - df["cutoff"]) // pd.Timedelta("1h"))
    earlier = kept[["unique_id"]].assign(ds=kept["ds"] - pd.Timedelta("24h")).merge(DF, how="left")["y"]
    errors = kept[["base", "mean"]].sub(kept["y"], axis=0) ** 2
    np.testing.assert_allclose(
        result.by_series["adapted", "mse"], errors["mean"].groupby(kept["unique_id"]).mean()[NAMES]
    )
    np.testing.assert_allclose(result.by_lead["base", "mse"], errors["base"].groupby(kept["lead"]).mean())
    assert result.summary["mse"]["seasonal naive"] == pytest.approx(
        ((earlier - kept["y"]) ** 2).mean(), rel=0.01
    )
    regret = (errors["mean"] - errors["base"]).groupby([kept["unique_id"], kept["cutoff"]]).mean().dropna()
    expected = [regret.mean(), (regret > 0).mean(), np.nan_to_num(regret[regret > 0].mean())]
    np.testing.assert_allclose(result.reliability.loc["adapted"], expected)
    known = kept.dropna(subset="y")
    assert result.calibration["adapted"][0.3] == pytest.approx((known["y"] <= known["0.3"]).mean())
    assert list(result.metrics.index) == ["base", "adapted"]
    assert result.weights.sum(axis=1).to_numpy() == pytest.approx(1)
    assert "which is unlikely to be luck" in repr(result)


def test_the_interval_is_honest_about_luck():
    """Here the base and the control are equally good, so about 95% of intervals hold zero."""
    holds = []
    for seed in range(60):
        noise = frame(np.random.default_rng(seed).normal(size=(2, 700)))
        model = predictor("none", lambda x: -x[:, -24:-16])
        low, high = backtest(model, noise, n_windows=300, step=2).summary.loc["seasonal naive", "from %":]
        holds.append(low < 0 < high)
    assert 0.85 <= np.mean(holds) <= 0.99
    assert "too few windows" in backtest(predictor(), DF, n_windows=3).verdict


def test_compared_adapters_share_the_frozen_forecasts():
    rows = []

    def base(context):
        rows.append(len(context))
        return last_value(context).detach()

    options = {"n_windows": 20, "step": 3}
    alone = backtest(predictor("dbcm", base), DF, **options).metrics.loc["adapted"]
    calls, rows[:] = sum(rows), []
    both = backtest(predictor("ridge", base), DF, compare={"ours": DBCM(), "off": "none"}, **options)
    assert sum(rows) == calls
    np.testing.assert_allclose(both.metrics.loc["ours"], alone)
    np.testing.assert_allclose(both.metrics.loc["off"], both.metrics.loc["base"])
    assert list(both.seconds.index) == ["base", "adapted", "ours", "off"]


def test_the_live_report_equals_the_backtest(result):
    report = result.predictor.report()
    columns = ["mse", "mae", "wql", "coverage", "wape"]
    pd.testing.assert_frame_equal(report.metrics[columns], result.metrics[columns], rtol=2e-3)
    np.testing.assert_allclose(report.metrics[["mase", "sql"]], result.metrics[["mase", "sql"]], rtol=0.05)
    np.testing.assert_allclose(report.metrics["bias"], result.metrics["bias"], atol=1e-5)
    np.testing.assert_allclose(report.by_series["gain"][NAMES], result.by_series["gain"], atol=0.1)
    pd.testing.assert_series_equal(report.statuses, result.statuses)
    assert repr(result.predictor.report()) == repr(report)


def test_the_live_report_scores_forecasts_that_were_not_corrected():
    values = waves(4, 700)
    values[0, 500:] *= 1e6
    values[1, 500:] += 100
    values[2, :600] = 3
    values[3, :597] = np.nan
    result = backtest(predictor(), frame(values).dropna(), n_windows=30)
    report = result.predictor.report()
    assert report.statuses[["break", "constant history", "short history"]].all()
    for name in ("base", "adapted"):
        np.testing.assert_allclose(report.by_series[name], result.by_series[name]["mse"], rtol=2e-3)
    assert report.by_series["adapted forecasts"].sum() == report.statuses["adapted"]


def test_recent_errors_show_a_change_that_the_total_hides():
    values = waves(1, 1200)
    values[:, 1000:] += np.random.default_rng(0).normal(size=200)
    report = backtest(predictor(), frame(values), n_windows=120).predictor.report()
    assert report.recent["mse"]["adapted"] > 2 * report.metrics["mse"]["adapted"]


def test_the_page_opens_with_the_verdict_needs_no_other_file_and_escapes_names(result, tmp_path):
    page = result.to_html(tmp_path / "report.html")
    assert (tmp_path / "report.html").read_text("utf-8") == page
    assert re.search("<h1>(.*)</h1>", page)[1] == result.verdict
    images = [base64.b64decode(image).decode() for image in re.findall('src="data:[^,]*,(.*?)"', page)]
    assert len(images) == page.count("src=") == 6
    assert "<script" not in page + "".join(images) + result._repr_html_()
    assert "&lt;script&gt;" in page
    assert "$x_$" in images[3]


@pytest.mark.parametrize(("series", "windows", "adapter"), [(1, 1, "ridge"), (60, 3, "none")])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_pictures_of_small_and_large_results(series, windows, adapter):
    found = backtest(predictor(adapter, prediction_length=1), frame(waves(series, 60)), n_windows=windows)
    assert len(found.plot().subfigs) == 6
    assert found.to_html().count("<tr>") < 45
    pyplot.close("all")


def test_channel_space_of_a_worked_case(result):
    signal = np.array([[2, -2, 2, -2], [0, 0, 0, 0], [1, 1, -1, -1]]) + 9.0
    space = ChannelSpace.of(signal)
    assert (space.evr(), space.evr(2), space.rank()) == (pytest.approx(0.8), pytest.approx(1), 2)
    assert space.alignment(ChannelSpace.of(signal[[1, 0, 2]])) == pytest.approx(0.5)
    assert np.isnan(ChannelSpace.of(0 * signal).evr())
    assert result.channels().table["alignment"]["corrections"] > 0.9
    assert len(result.channels().plot().axes) == 2
    pyplot.close("all")


@pytest.mark.parametrize(("dataset", "expected"), [("ETTh1", 94.8), ("ETTh2", 92.3)])
def test_evr_of_ols_residuals(benchmark_data, dataset, expected):
    from benchmarks.paper import channel_space

    assert channel_space(dataset, "none")["EVR@30%"] == pytest.approx(expected, abs=0.3)


def test_drift_descriptors_of_a_wave_on_a_ramp():
    time = np.arange(96)
    found = drift_descriptors(np.array([np.sin(np.pi * time / 12), 3 + 2 * time / 95]))
    np.testing.assert_allclose(found["low order"][1, 0, [0, 2]], [4, 2])
    np.testing.assert_allclose(found["frequency"][0, 0, [0, 5, 6]], [4 / 48, 0.75, 0.5])
    values = np.random.default_rng(0).normal(size=(4, 900))
    together = drift_analysis(values[:, :300], values[:, 300:] + np.linspace(0, 5, 600))
    assert together.spaces["low order"].rank() == 1 < together.spaces["frequency"].rank()


def test_shifts_start_from_zero_and_scale_with_their_intensity():
    shift = add_shifts(np.zeros((50, 1000)))
    np.testing.assert_allclose(add_shifts(np.ones((50, 1000)), 3), 1 + 3 * shift)
    assert shift[:, 0].std() == pytest.approx(0.03, rel=0.3)
    assert shift[:, -1].std() == pytest.approx((0.25 * 3 + 0.04 * 2 + 0.15**2) ** 0.5, rel=0.3)
