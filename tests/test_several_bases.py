import numpy as np
import pandas as pd
import pytest
import torch

from tta_plugin import StateError, TTAPredictor, backtest
from tta_plugin.cli import main

from .helpers import START, entries, frame, rolling, same_state, waves

H = 8


def seasonal(context):
    return context[:, -24 : H - 24]


def last(context):
    return context[:, -1:].expand(-1, H, -1)


def zeros(context):
    return 0 * last(context)


def two_days(context):
    return (seasonal(context) + context[:, -48 : H - 48]) / 2


def broken(context):
    raise ConnectionError("the server is down")


def of(bases, adapter="none", **options):
    return TTAPredictor(bases, adapter, **{"prediction_length": H, "context_length": 48} | options)


def halves(length=600, seed=0):
    """Four daily cycles, on which ``seasonal`` is far better, and four random walks, on which ``last`` is."""
    walks = 500 + np.random.default_rng(seed).normal(size=(4, length)).cumsum(1) ** 3 / 1000
    time = np.arange(length)
    return frame(np.vstack([waves(4, length, seed), walks + 0.5 * time]))


DF = halves()


def errors_by_series(result, run, windows):
    table = result.forecasts
    table = table[table["cutoff"].rank(method="dense").between(*windows)]
    return ((table[run] - table["y"]) ** 2).groupby(table["unique_id"]).mean()


@pytest.mark.parametrize("adapter", ["none", "blend"])
@pytest.mark.parametrize("order", [1, -1])
def test_each_series_gets_its_better_base_within_20_windows(adapter, order):
    def run(base, adapter):
        return backtest(of(base, adapter, warmup=0), DF, n_windows=40, keep_forecasts=True)

    result = run([seasonal, last][::order], adapter)
    best = np.minimum(*(errors_by_series(run(base, adapter), "mean", (11, 40)) for base in (seasonal, last)))
    assert (errors_by_series(result, "mean", (11, 40)) < 1.05 * best).all()
    assert list(result.predictor.report().by_series["leader"]) == 4 * ["seasonal"] + 4 * ["last"]


def test_a_first_base_that_is_off_by_a_thousand_deviations_is_replaced_before_the_first_forecast():
    df = frame(waves(2) + 1000)
    found, expected = (of(base).predict_df(df) for base in ([zeros, seasonal], seasonal))
    np.testing.assert_allclose(found["mean"], expected["mean"])
    assert (found["base"] == 0).all()
    assert (found["status"] == "adapted").all()


@pytest.mark.parametrize(
    "useless",
    [zeros, last, lambda context: 1e6 * torch.randn_like(last(context))],
    ids=["zeros", "last", "wild"],
)
def test_a_useless_base_costs_under_half_a_percent(useless):
    df = frame(waves(4, 700))
    alone, together = (
        backtest(of(base, "blend"), df, n_windows=30).metrics.loc["adapted", ["mse", "wql"]]
        for base in (seasonal, [seasonal, useless])
    )
    assert (together < 1.005 * alone).all()


def test_bases_of_equal_skill_are_mixed():
    def yesterday_but_one(context):
        return context[:, -48 : H - 48]

    result = backtest(of([seasonal, yesterday_but_one]), frame(waves(6, 700)), n_windows=40)
    assert result.metrics["mse"]["adapted"] < 0.8 * result.metrics["mse"]["base"]  # their average has 0.75
    assert result.weights.iloc[-1].between(0.4, 0.6).all()


def test_weights_follow_the_lead():
    def good_at(leads):
        return lambda context: seasonal(context) + 0.2 * context.mean(1, keepdim=True) * ~leads[:, None]

    near = torch.arange(H) < 4
    df = frame(waves(4, 600))
    mixed, ideal = (
        backtest(of(base), df, n_windows=40, keep_forecasts=True)
        for base in ([good_at(near), good_at(~near)], seasonal)
    )
    assert (errors_by_series(mixed, "mean", (21, 40)) < 1.2 * errors_by_series(ideal, "mean", (21, 40))).all()


def test_the_lead_changes_hands_when_the_data_change():
    values = waves(2, 1000)
    values[:, 400:] = values[:, 399:400] + 0.05 * np.random.default_rng(0).normal(size=(2, 600)).cumsum(1)
    predictor = of([last, seasonal])
    leaders = []
    for end in (400, 1000):
        list(predictor.predict(rolling(entries(values[:, :end]), windows=30 if end == 400 else 70).input))
        leaders.append(set(predictor.report().by_series["leader"]))
    assert leaders == [{"seasonal"}, {"last"}]


def test_a_base_gets_no_credit_for_the_windows_that_it_was_trained_on():
    values = waves(2, 400)

    class Memoriser(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.known = torch.nn.Parameter(torch.tensor(values).float())

        def forward(self, context):
            paths = self.known.unfold(1, 1 + H, 1).flatten(0, 1)
            return paths[(paths[:, 0] - context[:, -1]).abs().argmin(1), 1:, None]

    predictor = of([seasonal, Memoriser()])
    found = predictor.predict_df(frame(values))
    np.testing.assert_array_equal(found["mean"], found["base"])
    assert set(predictor.report().by_series["leader"]) == {"seasonal"}


def test_reports_show_each_base_alone_their_average_and_their_weights():
    bases = {"a": seasonal, "b": last, "c": two_days}
    result = backtest(of(bases, "ridge"), DF, n_windows=12, compare={"frozen": "none"})
    alone = {name: backtest(of(base), DF, n_windows=12, keep_forecasts=True) for name, base in bases.items()}
    average = sum(each.forecasts["mean"] for each in alone.values()) / 3
    expected = {name: each.metrics["mse"]["base"] for name, each in alone.items()}
    expected |= {"base": expected["a"], "average": ((average - alone["a"].forecasts["y"]) ** 2).mean()}
    report = result.predictor.report()
    for metrics, weights in ((result.metrics, result.weights.iloc[-1]), (report.metrics, report.weights)):
        assert metrics["mse"][list(expected)].to_dict() == pytest.approx(expected, rel=2e-3)
        assert list(weights.index) == ["ResidualRidge", "a", "b", "c"]
        assert weights.sum() == pytest.approx(1)
    assert "\naverage " in repr(result) and "\naverage " in repr(report)
    assert "<th>average</th>" in result.to_html()


def test_without_the_guard_they_count_equally():
    found = of([seasonal, two_days], guard=False, calibrate=False).predict_df(DF)["mean"]
    expected = sum(of(base).predict_df(DF)["mean"] for base in (seasonal, two_days)) / 2
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_each_base_reads_its_own_context_and_the_shortest_horizon_is_the_default():
    def short(context):
        assert context.shape[1] == 5
        return context

    short.context_length = 5
    found = TTAPredictor([seasonal, short], context_length=48).predict_df(DF)
    assert len(found) == 8 * 5


def test_chronos_beside_a_point_base_keeps_its_quantiles_and_its_name(pipeline):
    predictor = TTAPredictor(
        [pipeline("chronos-bolt-tiny"), "seasonal-naive"], "none", prediction_length=H, warmup=0
    )
    assert predictor.bases == ["chronos-bolt-tiny", "seasonal-naive"]
    expected = TTAPredictor(pipeline("chronos-bolt-tiny"), "none", prediction_length=H).predict_df(DF)
    pd.testing.assert_frame_equal(
        predictor.predict_df(DF).drop(columns="status"), expected.drop(columns="status")
    )


@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("adapter", ["blend", "dbcm"])
def test_if_one_base_fails_the_others_carry_on_and_it_is_counted(place, adapter, tmp_path):
    df = frame(waves(2, 500))
    bases = [two_days, last]
    bases.insert(place, broken)
    with pytest.warns(
        UserWarning, match="'broken' failed, and the others carry on. ConnectionError: the server"
    ):
        result = backtest(of(bases, adapter), df, n_windows=10)
    assert result.metrics["mse"]["adapted"] < 1.02 * result.metrics["mse"]["two_days"]
    for report in (result, result.predictor.report()):
        assert report.failures.to_dict() == {"broken": 20, "two_days": 0, "last": 0}
        assert "The base 'broken' failed in 20 forecasts" in repr(report)
    result.predictor.save(tmp_path)
    assert same_state(TTAPredictor.load(tmp_path, bases).get_state(), result.predictor.get_state())


@pytest.mark.filterwarnings("ignore:The base")
@pytest.mark.parametrize("way", ["raises", "NaN"])
def test_a_failure_on_one_series_is_filled_by_the_next_best_and_touches_no_other(way):
    def flaky(context):
        fails = (context[:, -1] == 5.25)[:, None]
        if way == "raises" and fails.any():
            raise ValueError("no")
        return two_days(context).where(~fails, torch.nan)

    values = waves(3, 400)
    values[0, -1] = 5.25
    predictor = of([flaky, last, seasonal])
    found = predictor.predict_df(frame(values))
    expected = of([two_days, last, seasonal]).predict_df(frame(values))
    pd.testing.assert_frame_equal(found[H:], expected[H:])
    np.testing.assert_allclose(found["mean"][:H], values[0, -24 : H - 24], rtol=1e-3)
    values[0, 0] += 1  # a revision, so that the forecast is made again
    predictor.predict_df(frame(values))
    assert list(predictor.report().failures) == [1, 0, 0]


def test_if_all_fail_the_error_is_raised_and_nothing_changes():
    predictor = of({"a": broken, "b": broken})
    with pytest.raises(ConnectionError, match="the server is down"):
        predictor.predict_df(DF)
    assert not predictor.ids


def test_samples_follow_the_mix_even_where_the_first_base_failed():
    def sampling(context):
        if context[0, -1] > 100:
            raise ValueError("too high")
        return last(context)[:, None] + torch.randn(len(context), 200, H, 1)

    dataset = [
        {"item_id": id, "start": START, "target": level + waves(1)[0]} for id, level in enumerate([0, 200])
    ]
    with pytest.warns(UserWarning, match="too high"):
        paths, quantiles = (
            list(of([sampling, seasonal], output=kind).predict(dataset)) for kind in ("samples", "quantiles")
        )
    for found, expected in zip(paths, quantiles, strict=True):
        np.testing.assert_allclose(found.quantile(0.5), expected["0.5"], atol=0.05)


def recorded(bases, df, windows):
    tables = [backtest(of(base), df, n_windows=windows, keep_forecasts=True).forecasts for base in bases]
    columns = {base.__name__: table["mean"] for base, table in zip(bases, tables, strict=True)}
    return tables[0][["unique_id", "ds", "cutoff"]].assign(**columns)


def test_a_recorded_frame_with_several_models_equals_the_live_ones():
    table = recorded([seasonal, last], DF, 12)
    live = backtest(of([seasonal, last], "ridge", warmup=0), DF, n_windows=12)
    for base, model in [(table, ["seasonal", "last"]), ([seasonal, table], "last")]:
        found = backtest(of(base, "ridge", model=model, warmup=0), DF, n_windows=12)
        pd.testing.assert_frame_equal(found.metrics, live.metrics)
        new = pd.concat(
            [of(each).predict_df(DF)["mean"].rename(each.__name__) for each in (seasonal, last)], axis=1
        )
        handed = of(seasonal).predict_df(DF)[["unique_id", "ds"]].join(new[np.atleast_1d(model)])
        pd.testing.assert_frame_equal(
            found.predictor.predict_df(DF, base_forecast=handed), live.predictor.copy().predict_df(DF)
        )


@pytest.fixture
def saved(tmp_path):
    """A folder with a state that has learned who is better where, and its forecast from the last rows."""
    predictor = backtest(
        of({"seasonal": seasonal, "last": last, "zeros": zeros}, "ridge"), DF, n_windows=30
    ).predictor
    predictor.save(tmp_path)
    return tmp_path, predictor


def test_dropping_or_reordering_bases_keeps_what_was_learned_about_the_others(saved):
    path, predictor = saved
    expected = predictor.predict_df(DF)["mean"]
    np.testing.assert_allclose(
        TTAPredictor.load(path, [seasonal, last]).predict_df(DF)["mean"], expected, rtol=1e-3
    )
    reordered = TTAPredictor.load(path, {"flat": last, "seasonal": seasonal}).report()
    assert list(reordered.by_series["leader"]) == 4 * ["seasonal"] + 4 * ["flat"]
    assert reordered.metrics["mse"]["flat"] == pytest.approx(
        predictor.report().metrics["mse"]["last"], rel=0.2
    )
    assert set(TTAPredictor.load(path, [zeros, last]).report().by_series["leader"]) == {"last"}
    np.testing.assert_allclose(
        TTAPredictor.load(path, last).predict_df(DF)["mean"][4 * H :], expected[4 * H :], rtol=0.01
    )


def test_a_retrained_base_loses_only_its_own_record(saved):
    path, predictor = saved
    bases = {"seasonal": two_days, "last": last, "zeros": zeros}
    with pytest.raises(StateError, match="The base 'seasonal' is not the seasonal whose errors"):
        TTAPredictor.load(path, bases)
    loaded = TTAPredictor.load(path, bases, on_base_change="keep_history")
    report = loaded.report()
    assert list(report.by_series["leader"]) == 4 * ["seasonal"] + 4 * ["last"]
    assert report.metrics["mse"].isna().to_dict() == dict.fromkeys(report.metrics.index, False) | {
        "seasonal": True
    }
    (before, _), (after, _) = predictor.get_state(), loaded.get_state()
    np.testing.assert_array_equal(after["standings/errors"][..., 1:], before["standings/errors"][..., 1:])
    np.testing.assert_array_equal(
        after["guard/fit"][4:8, ..., [0, 2, 3]], before["guard/fit"][4:8, ..., [0, 2, 3]]
    )
    for name in loaded._stream.experts[0].state.initial_rows:
        name = f"adapter:ResidualRidge/{name}"
        np.testing.assert_array_equal(after[name][4:8], before[name][4:8])
    found = loaded.predict_df(DF)["mean"]
    np.testing.assert_allclose(found[: 4 * H], of(two_days).predict_df(DF)["mean"][: 4 * H], rtol=0.05)


@pytest.mark.parametrize("adapter", ["blend", "dbcm"])
@pytest.mark.slow
def test_a_base_can_join_a_state_that_had_one_and_then_earns_its_place(adapter, tmp_path):
    early = DF[DF["ds"] < DF["ds"].unique()[400]]
    predictor = backtest(of(seasonal, adapter), early, n_windows=20).predictor
    predictor.save(tmp_path)
    joined = TTAPredictor.load(tmp_path, [seasonal, last])
    pd.testing.assert_frame_equal(joined.predict_df(early), predictor.predict_df(early), rtol=1e-4)
    leaders = backtest(joined, DF, n_windows=20).predictor.report().by_series["leader"]
    assert list(leaders) == 4 * ["seasonal"] + 4 * ["last"]


def test_a_snapshot_needs_the_same_bases(saved):
    with pytest.raises(StateError, match=r"made with bases = \['seasonal', 'last', 'zeros'\]"):
        of([seasonal, last], "ridge").set_state(*saved[1].get_state())


def test_the_command_line_takes_several_and_its_state_reloads_them(tmp_path, capsys):
    DF.to_csv(tmp_path / "data.csv", index=False)
    tick = ["forecast", str(tmp_path / "data.csv"), "--state", str(tmp_path / "state")]
    bases = ["--base", "amazon/chronos-bolt-tiny", "--base", "seasonal-naive"]
    assert main([*tick, *bases, "--horizon", "4", "--adapter", "none", "--context-length", "48"]) == 0
    first = capsys.readouterr().out
    assert main(tick) == 0
    assert capsys.readouterr().out == first
    assert TTAPredictor.load(tmp_path / "state").bases == ["chronos-bolt-tiny", "seasonal-naive"]


@pytest.mark.parametrize(
    ("base", "model", "message"),
    [
        ([], None, "The number of bases must be"),
        (17 * [last], None, "The number of bases is 17, but the limit is 16"),
        ({"average": last, "b": seasonal}, None, "cannot be named 'average'"),
        ({1: last, 2: seasonal}, None, "cannot be named 1"),
        ([last, seasonal], ["NHITS"], r"No base holds the models \['NHITS'\]"),
    ],
)
def test_bad_arguments_name_the_cause(base, model, message):
    with pytest.raises(ValueError, match=message):
        of(base, model=model)


def test_names_that_repeat_are_numbered():
    assert of([last, seasonal, last]).bases == ["last 1", "seasonal", "last 3"]
