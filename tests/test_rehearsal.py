"""The long warm-up, and what the published adapters learn from it by default."""

import numpy as np
import pytest
import torch

from tta_plugin import DBCM, RACE, Adapter, TTAPredictor, backtest
from tta_plugin.adapters import Proposal, State, rehearsal
from tta_plugin.backbones import Backbone, Forecast
from tta_plugin.stream import memory

from .helpers import PUBLISHED, frame, last_value, predictor, slow_but, waves

UNGUARDED = {"guard": False, "calibrate": False}
DF = frame(waves(2, 700))


class Damped(Backbone):
    """Yesterday at half its swing, with an interval of this many of the series' deviations."""

    def __init__(self, width=0.5):
        self.width = width

    def forecast(self, contexts):
        day = contexts.values[:, -24:]
        mean = (day[:, : contexts.horizon] + day.mean(1, keepdim=True)) / 2
        normal = torch.special.ndtri(torch.tensor(contexts.levels))
        return Forecast(mean, mean[..., None] + self.width * day.std(1)[:, None, None] * normal)


def ratios(model, df=DF, n_windows=10, **options):
    metrics = backtest(model, df, n_windows=n_windows, **options).metrics
    return metrics.loc["adapted"] / metrics.loc["base"]


@pytest.mark.parametrize(
    "adapter",
    slow_but(["dbcm", "core", "race"], ["dbcm", "tafas", "petsa", "dynatta", "cosa", "core", "race"]),
)
def test_ten_windows_gain_by_default(adapter):
    found = ratios(predictor(adapter, Damped()))
    assert found["mse"] < 0.4
    assert found["wql"] < 0.7


def test_the_published_schedule_needs_far_more_windows():
    assert ratios(predictor("dbcm", Damped(), **PUBLISHED))["mse"] > 0.95


@pytest.mark.parametrize("adapter", [DBCM(sides="output"), RACE(gate=False)])
@pytest.mark.parametrize("width", [0.05, 1.0])
@pytest.mark.slow
def test_the_quantiles_are_learned_without_the_calibration(adapter, width):
    metrics = backtest(predictor(adapter, Damped(width), **UNGUARDED), DF, n_windows=20).metrics
    assert abs(metrics["coverage"]["base"] - 0.8) > 0.15
    assert abs(metrics["coverage"]["adapted"] - 0.8) < 0.1


def test_the_input_side_learns_what_the_output_side_cannot_see():
    def last_day(context):  # a mean hides the phase from the output side
        return context[:, -8:] * 0.2 + context[:, -24:].mean(1, keepdim=True) * 0.8

    noise = np.random.default_rng(0).normal(size=(2, 1500))
    values = noise.copy()
    for step in range(24, 1500):
        values[:, step] = 0.95 * values[:, step - 24] + 0.3 * noise[:, step]
    both, output = (
        ratios(predictor(DBCM(sides=sides, learning_rate=0.01), last_day, **UNGUARDED), frame(values))["mse"]
        for sides in ("both", "output")
    )
    assert both < 0.8 * output


def test_an_input_side_that_does_not_help_costs_no_further_passes():
    rows = []

    def base(context):
        rows.append(len(context))
        return context.mean(1, keepdim=True).expand(-1, 8, -1)

    df = frame(np.random.default_rng(0).normal(size=(2, 700)))
    model = predictor("dbcm", base)
    model.predict_df(df[df["ds"] < df["ds"].max()])
    rows.clear()
    model.predict_df(df)
    assert rows == [2]


def test_held_back_windows_lie_after_all_that_is_trained_on(monkeypatch):
    splits = []
    split = rehearsal._split
    monkeypatch.setattr(rehearsal, "_split", lambda past: splits.append(split(past)) or splits[-1])
    predictor(DBCM(sides="output")).predict_df(DF)
    (earlier, held_back), *_ = splits
    targets = (earlier.cutoff[:, None] + torch.arange(1, 9))[earlier.revealed]
    assert targets.max() <= held_back.cutoff.min()
    assert len(held_back) == pytest.approx(len(earlier) / 4, rel=0.05)


@pytest.mark.parametrize("adapter", ["dbcm", "race"])
def test_it_does_not_fit_the_noise_of_random_walks(adapter):
    walks = frame(np.random.default_rng(4).normal(size=(4, 1500)).cumsum(1))
    assert ratios(predictor(adapter), walks, n_windows=40)["mse"] < 1.01


class Witness(Adapter):
    """Keeps the cutoffs that it rehearsed, and is never asked about a step that it has been shown."""

    warmup_points = 48 * 2 * 300

    def __init__(self):
        self.pasts = []

    def start(self, task):
        return State({"seen": torch.tensor(0)})

    def rehearse(self, state, past):
        self.pasts.append(past)
        targets = past.cutoff[:, None] + torch.arange(1, past.task.horizon + 1)
        state["seen"] = targets[past.revealed].max()

    def propose(self, state, windows):
        assert (state["seen"] <= windows.cutoff).all()
        return Proposal(windows.frozen)


@pytest.mark.parametrize("length", [1500, 15_000])
def test_the_warm_up_spends_its_points_and_the_guard_sees_only_unseen_targets(length):
    rows = []

    def base(context):
        rows.append(len(context))
        return last_value(context)

    witness = Witness()
    predictor(witness, base).predict_df(frame(waves(2, length)))
    assert 2 * 300 <= sum(rows) <= 2 * 305
    assert len(witness.pasts[0]) == 2 * (300 - 64)


def test_half_of_the_warm_up_lies_at_the_forecasts_time_of_day():
    witness = Witness()
    predictor(witness, prediction_length=24).predict_df(frame(waves(2, 5000)))
    cutoff = witness.pasts[-1].cutoff
    counts = torch.bincount((cutoff - witness.pasts[-1].cutoff.max()) % 24)
    assert 0.5 <= counts.max() / len(cutoff) < 0.55
    assert (counts > 0).sum() == 24


def test_a_given_warmup_is_not_exceeded():
    witness = Witness()
    predictor(witness, warmup=10).predict_df(DF)
    assert len(witness.pasts[-1]) == 2 * 10


def test_a_full_memory_keeps_whole_groups_and_favours_recent_windows(monkeypatch):
    monkeypatch.setattr(memory, "MOST_WINDOWS", 300)
    witness = Witness()
    backtest(predictor(witness), frame(waves(3, 1500)), n_windows=600, step=2)
    past = witness.pasts[-1]
    age = past.cutoff.max() - past.cutoff
    assert 300 <= len(past) <= 303
    assert (torch.bincount(past.group) == 3).all()
    assert (age < 200).sum() > 2 * ((age >= 600) & (age < 800)).sum() > 0


def test_a_revised_actual_is_rehearsed_as_it_now_stands():
    witness = Witness()
    early = DF[DF["ds"] < DF["ds"][690]]
    model = predictor(witness, guard=False)
    model.predict_df(early)
    before = witness.pasts[-1]
    revised = DF.assign(y=DF["y"] + 0.5 * (DF.index == 650))
    model.predict_df(revised[revised["ds"] < DF["ds"][691]])
    model.predict_df(revised)
    after = witness.pasts[-1][: len(before)]
    change = ((after.residual - before.residual) * before.scale[:, None])[before.revealed]
    assert set(change.numpy().round(3)) == {0, 0.5}


@pytest.mark.slow
def test_a_change_in_the_bases_errors_is_followed():
    values = waves(2, 2000)
    values[:, 1000:] = 2 * values[:, 1000:] - values[:, 1000:].mean(1, keepdims=True)
    values[:, 1000:] += np.sin(np.arange(1000) * np.pi / 2) * values.std(1, keepdims=True)
    result = backtest(
        predictor(DBCM(sides="output"), Damped()), frame(values), n_windows=65, step=16, keep_forecasts=True
    )
    late = result.forecasts[result.forecasts["ds"] > frame(values)["ds"][1800]]
    assert ((late["mean"] - late["y"]) ** 2).mean() < 0.15 * ((late["base"] - late["y"]) ** 2).mean()


class Wrapper(Adapter):
    inner = DBCM(initial_gain=0.3)

    def start(self, task):
        return self.inner.start(task)

    def propose(self, state, windows):
        return self.inner.propose(state, windows)

    def learn(self, state, feedback):
        self.inner.learn(state, feedback)

    def period(self, windows):
        return self.inner.period(windows)


class Online(DBCM):
    warmup_points = 0


def test_an_adapter_without_warmup_points_keeps_the_published_schedule():
    wrapped, subclassed = (
        predictor(adapter, **UNGUARDED).predict_df(DF) for adapter in (Wrapper(), Online(initial_gain=0.3))
    )
    np.testing.assert_array_equal(wrapped["mean"], subclassed["mean"])
    assert (wrapped["mean"] != wrapped["base"]).all()


@pytest.mark.parametrize("adapter", ["dbcm", "race-tf"])
@pytest.mark.parametrize(("saved", "loaded"), [(0, "auto"), ("auto", 0)])
def test_a_state_goes_on_as_it_began_whatever_warmup_it_is_loaded_with(adapter, saved, loaded, tmp_path):
    model = predictor(adapter, "seasonal-naive", warmup=saved, **UNGUARDED)
    model = backtest(model, DF[DF["ds"] < DF["ds"][600]], n_windows=20).predictor
    model.save(tmp_path)
    found = TTAPredictor.load(tmp_path, warmup=loaded).predict_df(DF)
    np.testing.assert_array_equal(found["mean"], model.predict_df(DF)["mean"])


def test_races_neighbours_come_from_the_history_and_make_the_correction():
    model = predictor("race-tf", Damped(), **UNGUARDED)
    table = model.predict_df(DF).query("unique_id == 's1'")
    found = model.neighbours("s1")
    assert len(found) == 60
    assert found["distance"].is_monotonic_increasing
    assert (found["neighbour_cutoff"] < table["cutoff"].iloc[0]).all()
    expected = (table["mean"] - table["base"]).mean()
    assert found[found["kept"]]["correction"].mean() == pytest.approx(expected, rel=1e-3)
