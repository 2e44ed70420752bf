"""The base runs ahead of the learners, and values are stored early. None of that may show in a forecast."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pytest
import torch

from tta_plugin import DBCM, HistoryRidge, backtest
from tta_plugin.adapters import Adapter, Proposal, State
from tta_plugin.checks.trial import Trial

from .helpers import PUBLISHED, START, arrays, frame, last_value, predictor, waves


def asked(values, ends, series=None):
    ids = range(len(values)) if series is None else series
    return [{"item_id": id, "start": START, "target": values[id][:end]} for end in ends for id in ids]


def one_by_one(model, dataset):
    ends = sorted({len(entry["target"]) for entry in dataset})
    calls = [[entry for entry in dataset if len(entry["target"]) == end] for end in ends]
    return np.concatenate([arrays(model.predict(call)) for call in calls])


def test_the_base_is_called_once_for_many_rounds_of_learning():
    calls = []

    def base(context):
        calls.append(len(context))
        return last_value(context)

    result = backtest(predictor("blend", base, warmup=0), frame(waves(3, 600)), n_windows=40)
    assert calls == [120]
    assert result.weights["base"].nunique() > 20


@dataclass(frozen=True)
class Spy(Adapter):
    """Notes the largest step that it can find in a series whose values are its steps."""

    seen: list = field(default_factory=list)

    def start(self, task):
        return State()

    def propose(self, state, windows):
        self.seen.append(("propose", int(windows.cutoff.min())))
        return Proposal(windows.frozen)

    def learn(self, state, feedback):
        target = (feedback.frozen + feedback.residual) * feedback.scale[:, None] + feedback.loc[:, None]
        self.seen.append(("read", round(float(target[feedback.revealed].max()))))

    def study(self, state, series):
        self.seen.append(("read", round(float((series.past(1)[:, 0] * series.scale + series.loc).max()))))


def test_a_learner_reads_nothing_beyond_the_next_forecasts_cutoff():
    spy, first = Spy(), START.ordinal
    list(predictor(spy, warmup=0).predict(asked([first + np.arange(400.0)], range(100, 400, 3))))
    reads = [(step, spy.seen[at:]) for at, (kind, step) in enumerate(spy.seen) if kind == "read"]
    assert len(reads) > 40
    for step, later in reads:
        assert step <= next(cutoff for kind, cutoff in later if kind == "propose")


def test_a_revision_that_comes_with_a_later_cutoff_is_not_learned_from_earlier():
    values, found = waves(2, 300), []
    for revision in (0, 30):
        model, revised = predictor("ridge", **PUBLISHED), values.copy()
        list(model.predict(asked(values, range(100, 141))))
        revised[1, 120:140] += revision
        found.append(arrays(model.predict(asked(revised, range(141, 260), [0]) + asked(revised, [260], [1]))))
    np.testing.assert_array_equal(found[0][:-1], found[1][:-1])


@pytest.mark.parametrize(
    "options",
    [pytest.param({"expire_after": 100}, marks=pytest.mark.slow), {"history_length": 90}, PUBLISHED],
    ids=str,
)
def test_a_long_call_equals_ticks_when_series_expire_or_history_slides(options):
    values = waves(3, 1500)
    values[0, 700] = 500
    dataset = asked(values, range(100, 1500, 23), [0]) + asked(values, [100, 123, 905, 1480], [1])
    dataset += asked(values, range(100, 400, 23), [2])
    dataset.sort(key=lambda entry: len(entry["target"]))
    batched, ticking = (predictor(["blend", "dbcm"], **options) for _ in range(2))
    np.testing.assert_allclose(arrays(batched.predict(dataset)), one_by_one(ticking, dataset), atol=2e-3)
    assert batched.ids == ticking.ids
    for name in ("metrics", "recent"):
        pd.testing.assert_frame_equal(
            *(getattr(each.report(), name) for each in (batched, ticking)), atol=2e-3
        )


def test_a_copy_that_runs_on_leaves_the_original_as_it_was():
    df = frame(waves(3, 400))
    early, later = (df[df["ds"] < time] for time in ("2024-01-10", "2024-01-12"))
    used, unused = (backtest(predictor("blend"), early, step=1).predictor for _ in range(2))
    backtest(used, df.assign(y=df["y"].where(df["ds"] < "2024-01-10", -7)), start="2024-01-11", step=1)
    pd.testing.assert_frame_equal(used.predict_df(later), unused.predict_df(later), check_exact=True)


def test_a_moment_in_parts_equals_the_whole(monkeypatch):
    trial = Trial("blend")
    expected = trial.run()
    monkeypatch.setattr("tta_plugin.stream.batching.VALUES_PER_CUTOFF_BATCH", 1)
    trial.require_equal(trial.run(), expected, "In parts")


def test_a_group_is_never_parted_for_an_adapter_that_reads_it(monkeypatch):
    trial = Trial(DBCM(learning_rate=0.02), options=PUBLISHED)
    expected = trial.run()
    monkeypatch.setattr("tta_plugin.stream.batching.VALUES_PER_CUTOFF_BATCH", 1)
    trial.require_equal(trial.run(), expected, "In parts")


def test_a_ridge_that_learns_bit_by_bit_ends_near_one_that_learns_at_once():
    values = waves(4, 1500)
    values[1] += 3 * np.sin(np.arange(1500) / 11)
    last = [
        arrays(predictor(HistoryRidge(), **PUBLISHED).predict(asked(values, ends)))[-4:, 0]
        for ends in (range(300, 1501, 50), [1500])
    ]
    assert (np.abs(last[0] - last[1]).mean(1) < 0.05 * values.std(1)).all()


def test_work_that_adapters_share_is_done_once_for_many_proposals():
    computed, proposed = [], []

    def level(windows):
        computed.append(len(windows))
        return [windows.past(4).mean(1, keepdim=True)]

    class Level(Adapter):
        def start(self, task):
            return State()

        def propose(self, state, windows):
            (found,) = windows.precomputed(level)
            proposed.append(torch.allclose(found, windows.past(4).mean(1, keepdim=True)))
            return Proposal(found.expand_as(windows.frozen))

    backtest(predictor([Level(), Level()], warmup=0), frame(waves(2, 4000)), n_windows=20)
    assert computed == [40]
    assert len(proposed) > 20
    assert all(proposed)


def test_a_short_history_does_not_hasten_expiry():
    values, model = waves(2, 1000), predictor("none", history_length=80, expire_after=1000)
    list(model.predict(asked(values, [50]) + asked(values, range(60, 1000, 10), [0])))
    assert model.ids == [0, 1]
