import numpy as np
import pandas as pd
import pytest

from tta_plugin import TTAPredictor
from tta_plugin.adapters import Adapter, Proposal, State

from .helpers import PUBLISHED, START, frame, predictor, waves
from .test_promises import ADAPTERS


def late_by(values, end, steps):
    seen = values[:, :end].copy()
    seen[:, end - steps :] = np.nan
    return seen


@pytest.mark.slow
def test_two_days_late_is_as_good_as_forecasting_two_days_further():
    random = np.random.default_rng(5)
    hour = np.arange(24 * 120)
    values = (
        50 + 12 * np.sin(np.pi * hour / 12) + 8 * (hour // 24 % 7 == 2) + random.normal(0, 3, (3, len(hour)))
    )
    late = TTAPredictor("seasonal-naive", prediction_length=24)
    further = TTAPredictor("seasonal-naive", prediction_length=72)
    ends = range(24 * 50, 24 * 119, 24)
    truth = frame(values)
    found = pd.concat([late.predict_df(frame(late_by(values, end, 48))) for end in ends][15:]).merge(truth)
    tables = [further.predict_df(frame(values[:, : end - 48])).groupby("unique_id").tail(24) for end in ends]
    control = pd.concat(tables[15:]).merge(truth)
    assert 0.77 < found["y"].between(found["0.1"], found["0.9"]).mean() < 0.83
    errors = [np.square(table["mean"] - table["y"]).mean() for table in (found, control)]
    assert errors[0] < 1.1 * errors[1]
    assert late.report().metrics["mse"]["adapted"] == pytest.approx(errors[0], rel=0.1)


@pytest.mark.parametrize("adapter", [name for name in ADAPTERS if name not in ("raf", "network")])
def test_every_adapter_learns_from_actuals_that_come_after_its_windows_have_matured(adapter):
    values = waves(2, 500) + 0.05 * np.arange(500)
    model = predictor(ADAPTERS[adapter], "seasonal-naive", **PUBLISHED)
    tables = [model.predict_df(frame(late_by(values, end, 30))) for end in range(100, 490, 6)]
    table = pd.concat(tables[-10:]).merge(frame(values))
    assert np.square(table["mean"] - table["y"]).mean() < 0.98 * np.square(table["base"] - table["y"]).mean()


def test_late_entries_in_one_call_equal_ticks():
    values = waves(1, 300)
    dataset = [
        {"item_id": 0, "start": START, "target": late_by(values, end, 30)[0]} for end in range(100, 300, 5)
    ]
    at_once, ticking = (predictor(["blend", "dbcm"]) for _ in range(2))
    expected = [next(ticking.predict([entry])).mean for entry in dataset]
    np.testing.assert_allclose([forecast.mean for forecast in at_once.predict(dataset)], expected, atol=1e-4)


def test_a_learner_sees_a_window_as_it_was_when_forecast():
    class Compare(Adapter):
        def start(self, task):
            return State()

        def propose(self, state, windows):
            return Proposal(windows.frozen)

        def learn(self, state, feedback):
            gaps.extend(
                feedback.past(40).isnan().sum(1).tolist() + feedback.context(40).isnan().sum(1).tolist()
            )

    gaps = []
    model = predictor(Compare(), warmup=0)
    for end in range(100, 200, 4):
        model.predict_df(frame(late_by(waves(1), end, 20)))
    assert set(gaps[-20:]) == {20}


def test_a_feed_that_is_weeks_behind_is_waited_for_but_a_lasting_gap_is_not(monkeypatch):
    monkeypatch.setattr("tta_plugin.stream.pending.MOST_OVERDUE", 0)
    values = waves(2, 900)
    values[1, 150] = np.nan
    model = predictor(warmup=0)
    for end in range(100, 700, 8):
        model.predict_df(frame([late_by(values, end, end - 100)[0], values[1, :end]]))
    model.predict_df(frame(values))
    arrays = model.get_state()[0]
    assert arrays["metrics/sums"][:, 0, 0, 0].tolist() == [600, 599]
    assert not arrays["pending:metrics/overdue"].any()
