import numpy as np
import pytest
import torch
from scipy.optimize import minimize

from tta_plugin import DBCM, Adapter, backtest
from tta_plugin.adapters import Proposal, State
from tta_plugin.combine.guard import fit_weights

from .helpers import entries, frame, last_value, predictor, waves

LEVELS = [f"0.{digit}" for digit in range(1, 10)]


class Shift(Adapter):
    def __init__(self, size):
        self.size = size

    def start(self, task):
        return State()

    def propose(self, state, windows):
        return Proposal(windows.frozen + self.size)


def gain(model, values, **options):
    base, adapted = backtest(model, entries(values), **options).metrics["mse"]
    return 1 - adapted / base


def corrections(model, values, **options):
    kept = backtest(model, frame(values), keep_forecasts=True, **options).forecasts
    return kept.assign(correction=kept["mean"] - kept["base"])


def noise(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def zero(context):
    return 0 * last_value(context)


def test_with_no_record_the_base_stands():
    table = predictor(Shift(1), warmup=0).predict_df(frame(waves()))
    assert (table["mean"] == table["base"]).all()
    assert set(table["status"]) == {"no gain yet"}


@pytest.mark.parametrize("size", [3.0, torch.nan])
def test_a_harmful_adapter_is_muted(size):
    assert gain(predictor(Shift(size), zero), noise(3, 900), n_windows=60) > -0.005


def test_a_dbcm_that_diverges_is_muted():
    values, wild = noise(3, 1200).cumsum(1), DBCM(learning_rate=0.05, initial_gain=0.3)
    assert gain(predictor(wild, guard=False, warmup=0), values, n_windows=200, step=4) < -0.2
    assert gain(predictor(wild, warmup=0), values, n_windows=200, step=4) > -0.01


@pytest.mark.parametrize("adapter", ["blend", "dbcm"])
@pytest.mark.parametrize("seed", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_on_random_walks_it_loses_under_one_percent(adapter, seed):
    assert (
        gain(
            predictor(adapter, prediction_length=24),
            noise(4, 2000, seed=seed).cumsum(1),
            n_windows=100,
            step=7,
        )
        > -0.01
    )


def test_weights_differ_by_series_and_adapter():
    values = noise(3, 2500) + np.array([[1], [-1], [0]])
    table = corrections(predictor([Shift(2), Shift(-2)], zero), values, n_windows=200)
    late = table[table["cutoff"] > table["cutoff"].median()]
    np.testing.assert_allclose(late.groupby("unique_id")["correction"].mean(), [1, -1, 0], atol=0.15)


def test_weights_differ_by_lead():
    def base(context):
        return zero(context) - (torch.arange(96) >= 4)[:, None].float()

    table = corrections(predictor(Shift(1), base), noise(3, 1500), n_windows=60)
    by_lead = table["correction"].to_numpy().reshape(-1, 8).mean(0)
    assert by_lead[0] < 0.15 < 0.85 < by_lead[-1]


def test_the_mean_aims_at_the_mean_and_the_median_at_the_median():
    values = np.random.default_rng(0).exponential(size=(4, 2500))
    late = corrections(predictor(Shift(2), zero), values, n_windows=200).groupby("unique_id").tail(400)
    assert late["mean"].mean() == pytest.approx(1, abs=0.08)
    assert late["0.5"].mean() == pytest.approx(np.log(2), abs=0.08)


def test_an_adapter_that_stops_helping_is_dropped_quickly():
    values = noise(3, 3000) + 2 * (np.arange(3000) < 2600)
    table = corrections(predictor(Shift(2), zero), values, n_windows=300)
    by_cutoff = table.groupby("cutoff")["correction"].mean().to_numpy()
    assert by_cutoff[-55] > 1.7
    assert by_cutoff[-1] < 0.7


@pytest.mark.parametrize("adapter", [Shift(1), "blend"])
def test_one_wild_value_cannot_steer_it(adapter):
    clean = waves(3, 1500)
    dirty = clean.copy()
    dirty[0, 1100] = -1e6

    def late_error(values):
        late = corrections(predictor(adapter), values, n_windows=100).groupby("unique_id").tail(240)
        return np.square(late["mean"] - late["y"]).mean()

    assert late_error(dirty) < 1.25 * late_error(clean)


def test_a_point_base_gets_intervals_that_hold_and_recover_when_the_noise_triples():
    values = 10 + noise(4, 3000) * np.where(np.arange(3000) < 2000, 1, 3)
    table = corrections(
        predictor("blend", lambda x: x.mean(1, keepdim=True).expand(-1, 8, -1)), values, n_windows=250
    )
    assert (np.diff(table[LEVELS]) >= 0).all()
    covered = table["y"].between(table["0.1"], table["0.9"]).to_numpy().reshape(4, -1)
    assert 0.77 < covered[:, :1000].mean() < 0.83
    assert 0.77 < covered[:, 1200:].mean() < 0.84


def test_intervals_that_are_too_narrow_are_widened():
    def base(context):
        return 0.2 * torch.randn(len(context), 40, 8, 1)

    coverage = backtest(predictor(base=base), entries(noise(3, 1200)), n_windows=80).metrics["coverage"]
    assert coverage["base"] < 0.25
    assert 0.76 < coverage["adapted"] < 0.84


def test_bounds_apply_last_to_the_mean_and_all_quantiles():
    df = frame([waves(1)[0], waves(1)[0] - 5], ids=["counts", "signed"])

    def lowest(**options):
        table = predictor(Shift(-9), guard=False, **options).predict_df(df)
        return table.groupby("unique_id")[["mean", *LEVELS]].min().min(axis=1).tolist()

    assert lowest()[0] == 0 > lowest()[1]
    assert lowest(bounds=(1, None)) == [1, 1]
    assert lowest(bounds=None)[0] < 0


@pytest.mark.parametrize("seed", range(20))
def test_the_solver_agrees_with_scipy(seed):
    random = np.random.default_rng(seed)
    sources = random.integers(2, 7)
    offers = random.normal(size=(200, sources)) + 2 * random.random() * random.normal(size=(200, 1))
    target = offers @ random.normal(0.3, 0.5, sources) + random.normal(size=200)
    columns = torch.tensor(np.c_[offers, target, np.ones(200)])
    prior = random.dirichlet(np.ones(sources)) * random.choice([0.5, 1]) * (random.random(sources) < 0.8)
    found = fit_weights(columns.T @ columns, torch.tensor(prior), 4.0)
    ridge = 4 * np.square(target - offers @ prior).mean()

    def loss(weights):
        return (np.square(target - offers @ weights).sum() + ridge * np.square(weights - prior).sum()) / 200

    at_most_one = {"type": "ineq", "fun": lambda weights: 1 - weights.sum()}
    best = minimize(
        loss, prior, method="SLSQP", bounds=[(0, None)] * sources, constraints=at_most_one, tol=1e-12
    )
    np.testing.assert_allclose(found, best.x, atol=1e-3)
