import json
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tta_plugin import COSA, DBCM, PETSA, RACE, RAF, TAFAS, Adapter, CoRe, DynaTTA, Network, ResidualRidge
from tta_plugin.adapters import Proposal, State
from tta_plugin.checks import PROMISES, BrokenPromise, Trial
from tta_plugin.checks import adapters as checks
from tta_plugin.checks.trial import TOLERANCE, SamplingBase, TrialBase
from tta_plugin.combine.guard import HALF_BELIEF

from .helpers import slow_but

EAGER_DBCM = DBCM(learning_rate=3e-3, initial_gain=0.3)  # large corrections, so that faults show


EAGER = {"learning_rate": 3e-3, "initial_gain": 0.3}
ADAPTERS = {
    "blend": "blend",
    "dbcm": "dbcm",
    "tafas": TAFAS(**EAGER),
    "petsa": PETSA(**EAGER),
    "dynatta": DynaTTA(**EAGER),
    "cosa": COSA(batch_size=8, learning_rate=5e-3),
    "core": CoRe(batch_size=8, learning_rate=5e-3),
    "race-tf": RACE(gate=False, neighbours=12, capacity=128),
    "race": RACE(neighbours=12, capacity=128, least_evidence=40),
    "raf": RAF(capacity=128),
    "network": Network(steps=30),
}
"""Set so that they learn, and fill their libraries, within a trial."""


@pytest.fixture(autouse=True)
def trusting_guard(monkeypatch):
    """A trial is too short to prove a small gain, and a guard that mutes an adapter would hide its faults."""
    monkeypatch.setattr("tta_plugin.combine.guard.HALF_BELIEF", 0.05)


@cache
def trial_of(adapter, guard):
    return Trial(ADAPTERS[adapter], options={"guard": guard})


def pairs(cases, thorough, promises=PROMISES):
    """In ``make test``, each case is checked for look-ahead, and the ``thorough`` ones for the rest."""

    def is_quick(case, promise):
        if promise is checks.memory_is_bounded:
            return case == "blend"
        return case in thorough or promise is checks.no_look_ahead

    return [
        pytest.param(case, promise, marks=() if is_quick(case, promise) else pytest.mark.slow)
        for case in cases
        for promise in promises
    ]


@pytest.mark.parametrize(("adapter", "promise"), pairs(ADAPTERS, ["blend", "dbcm"]))
def test_promise(adapter, promise):
    promise(trial_of(adapter, guard=False))
    if promise is checks.no_look_ahead or adapter in ("blend", "dbcm"):  # the guard is the same for all
        promise(trial_of(adapter, guard=True))


@pytest.mark.parametrize("promise", PROMISES[:-3])
@pytest.mark.parametrize("adapter", ["dbcm", "dynatta", "core", "race"])
def test_promise_on_the_published_schedules(adapter, promise):
    promise(published_trial_of(adapter))


@cache
def published_trial_of(adapter):
    return Trial(ADAPTERS[adapter], options={"guard": False, "warmup": 0})


@pytest.mark.parametrize(("base", "promise"), pairs(["bolt", "sampling"], [], PROMISES[:-1]))
def test_promise_on_other_bases(base, promise, pipeline):
    make_base = SamplingBase if base == "sampling" else lambda: pipeline("chronos-bolt-tiny")
    promise(Trial(["blend", EAGER_DBCM], make_base=make_base))


OPTIONS = {
    "lead time": {"lead_time": 2},
    "paths": {"output": "samples"},
    "hierarchy": {"hierarchy": {"a": "d", "c": "d"}},
    "all": {"lead_time": 2, "output": "samples", "hierarchy": {"a": "d", "c": "d"}},
}


@cache
def trial_with(options):
    return Trial(["ridge", EAGER_DBCM] if options == "all" else "blend", options=OPTIONS[options])


@pytest.mark.filterwarnings("ignore:The total 'd' is forecast without")
@pytest.mark.parametrize(("options", "promise"), pairs(OPTIONS, ["all"]))
def test_promise_with_each_option(options, promise, monkeypatch):
    if promise is checks.break_is_survived:  # this one is about the guard that users get
        monkeypatch.setattr("tta_plugin.combine.guard.HALF_BELIEF", HALF_BELIEF)
    promise(trial_with(options))


def several_bases():
    """The first is the worst, so that leaders change, and the last fails on some windows."""

    def flaky(context):
        if (context[:, -1] > context.amax(1) - 1e-3 * context.std(1)).any():
            raise RuntimeError("a new high")
        return context[:, -12:-6]

    return {"biased": TrialBase(), "seasonal": lambda context: context[:, -24:-18], "flaky": flaky}


@pytest.mark.filterwarnings("ignore:The base 'flaky' failed")
@pytest.mark.parametrize(("adapter", "promise"), pairs(["blend", "dbcm", "none", "ridge"], ["blend"]))
def test_promise_with_several_bases(adapter, promise):
    promise(trial_of_several(adapter, guard=adapter != "ridge"))


@cache
def trial_of_several(adapter, guard):
    return Trial(adapter, options={"guard": guard}, make_base=several_bases)


@pytest.mark.filterwarnings("ignore:The base 'flaky' failed")
def test_in_that_trial_leaders_change_and_a_base_fails():
    trial = trial_of_several("none", True)
    predictor = trial.predictor()
    trial.run(predictor=predictor)
    report = predictor.report()
    assert "biased" not in set(report.by_series["leader"])
    assert report.failures["flaky"] > 0


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_the_guard_gives_weight_in_the_trial(adapter):
    trial = trial_of(adapter, guard=True)
    predictor = trial.predictor()
    trial.run(predictor=predictor)
    assert predictor.report().weights["base"] < 0.8


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_the_trial_moves_forecasts_far_more_than_the_tolerance(adapter):
    trial = Trial(ADAPTERS[adapter], options={"guard": False, "calibrate": False})
    adapted, frozen = trial.run(), Trial("none").run()
    assert (
        max(
            np.abs(adapted[window] - frozen[window]).max() / np.nanstd(trial.panel[window[0]])
            for window in frozen
        )
        > 30 * TOLERANCE
    )


@pytest.mark.parametrize(
    "promise", slow_but([checks.no_look_ahead, checks.order_does_not_matter], PROMISES[:-1])
)
@settings(max_examples=4)
@given(seed=st.integers(1, 10_000), guard=st.booleans(), warmup=st.sampled_from([0, 5, "auto"]))
def test_promise_on_random_gaps_shuffles_and_retries(promise, seed, guard, warmup):
    promise(Trial([EAGER_DBCM, ResidualRidge()], seed, {"guard": guard, "warmup": warmup}))


@pytest.mark.parametrize(
    "adapter", [DBCM(mixer=mixer, initial_gain=0.3) for mixer in ("mlp", "attention", "uniform")]
)
def test_other_mixers_do_not_mix_cutoffs(adapter):
    checks.backtest_equals_production(Trial(adapter, options={"guard": False}))


@pytest.mark.parametrize("options", [{"history_length": 60}, {"expire_after": 4}, {"bounds": (0, 30)}])
def test_backtest_equals_production_with_a_short_memory(options):
    trial = Trial(EAGER_DBCM, options={"guard": False} | options)
    predictor, expected = trial.predictor(), trial.run()
    for tick in trial.ticks():
        trial.require_equal(trial.run(tick, predictor), expected, "tick by tick")


def test_resume_in_a_new_process(tmp_path):
    trial = Trial(["dbcm", "blend"])
    predictor, early = trial.predictor(), [window for window in trial.windows if window[1] < 180]
    trial.run(early, predictor)
    arrays, header = predictor.get_state()
    np.savez(tmp_path / "arrays.npz", **arrays)
    (tmp_path / "header.json").write_text(json.dumps(header))
    script = """
import tta_plugin.combine.guard
tta_plugin.combine.guard.HALF_BELIEF = 0.05
tta_plugin.adapters.blend.network.RENEWAL = 2
import json, sys, numpy as np
from tta_plugin.checks import Trial
trial = Trial(["dbcm", "blend"])
predictor = trial.predictor().set_state(np.load(sys.argv[1]), json.load(open(sys.argv[2])))
trial.require_equal(trial.run([w for w in trial.windows if w[1] >= 180], predictor), trial.run(), "resume")
"""
    subprocess.run(
        [sys.executable, "-c", script, tmp_path / "arrays.npz", tmp_path / "header.json"], check=True
    )


class Bias(Adapter):
    """An honest adapter, as a user would write it."""

    def start(self, task):
        return State(per_series={"bias": torch.zeros(task.horizon)})

    def propose(self, state, windows):
        return Proposal(windows.frozen + state["bias"][windows.slot])

    def learn(self, state, feedback):
        state["bias"].mul_(0.9).index_add_(0, feedback.slot, 0.02 * feedback.residual * feedback.fresh)


class PoolsCutoffs(Bias):
    def propose(self, state, windows):
        return Proposal(windows.frozen + windows.frozen.mean())


class HidesState(Bias):
    calls = 0

    def propose(self, state, windows):
        return Proposal(windows.frozen + 0.01 * self.calls)

    def learn(self, state, feedback):
        self.calls += 1


class Hoards(Bias):
    def start(self, task):
        return State({"all": torch.zeros(0, task.horizon)}, {"bias": torch.zeros(task.horizon)})

    def learn(self, state, feedback):
        state["all"] = torch.cat([state["all"], feedback.residual])


class Witness(Bias):
    """Notes the latest step that it has been shown, and is never asked about an earlier one."""

    def start(self, task):
        return State(per_series={"bias": torch.zeros(task.horizon), "seen": torch.tensor(0)})

    def study(self, state, series):
        state["seen"].scatter_reduce_(0, series.slot, series.cutoff, "amax")

    def learn(self, state, feedback):
        last_lead = (feedback.revealed * torch.arange(1, feedback.task.horizon + 1)).amax(1)
        state["seen"].scatter_reduce_(0, feedback.slot, feedback.cutoff + last_lead, "amax")

    def propose(self, state, windows):
        assert (state["seen"][windows.slot] <= windows.cutoff).all()
        return super().propose(state, windows)


def test_the_warm_up_never_scores_a_proposal_that_saw_its_target():
    trial = Trial(Witness(), options={"warmup": "auto"})
    predictor = trial.predictor()
    trial.run(predictor=predictor)
    assert predictor.get_state()[0]["adapter:Witness/seen"].all()


def test_state_is_refused_by_a_predictor_with_other_settings():
    trial = Trial("dbcm")
    predictor = trial.predictor()
    trial.run(trial.ticks()[0], predictor)
    with pytest.raises(ValueError, match="rank=8"):
        Trial(DBCM(rank=4)).predictor().set_state(*predictor.get_state())


@pytest.mark.parametrize(
    ("adapter", "promise"),
    [
        (PoolsCutoffs(), checks.no_look_ahead),
        (PoolsCutoffs(), checks.backtest_equals_production),
        (HidesState(), checks.resume_is_exact),
        (Hoards(), checks.memory_is_bounded),
    ],
)
def test_checks_catch_a_faulty_adapter(adapter, promise):
    with pytest.raises(BrokenPromise):
        promise(Trial(adapter, options={"guard": False}))
