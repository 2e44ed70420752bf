from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tta_plugin import DBCM, backtest
from tta_plugin.adapters.batching import dominant_period
from tta_plugin.adapters.training import _adam_step

from .helpers import PUBLISHED, START, entries, frame, predictor, waves

L, H = 48, 8


def smooth_base(context):
    return torch.tanh(context[:, -H:] / 20) * 18


def reference(values, start, weights):
    """The paper's equations and its loop in causal form, written out with ``torch.optim.Adam``."""
    loc, scale = values.mean(1), values.std(1)
    series = torch.tensor((values.T - loc) / scale).float()
    loc, scale = torch.tensor(loc).float(), torch.tensor(scale).float()
    weights = {name: torch.tensor(value, requires_grad=True) for name, value in weights.items()}
    optimiser = torch.optim.Adam(weights.values(), lr=1e-2, weight_decay=1e-4)

    def side(name, z):
        w = {key.split(".")[1]: value for key, value in weights.items() if key.startswith(name)}
        m = z + z @ w["mix"][:, : z.shape[2]].T
        k = w["map"] @ m + torch.einsum("ctr,crs,bsc->btc", w["up"], w["down"], m) + w["bias"].T
        return z + w["gain"].T.tanh() * k * (1 + torch.sigmoid(w["gate"] @ m + w["gate_bias"][:, None]))

    def forecast(origins):
        context = torch.stack([series[t - L + 1 : t + 1] for t in origins])
        return side("output", (smooth_base(side("input", context) * scale + loc) - loc) / scale)

    def train(origins, now):
        errors = [
            (f - series[t + 1 : t + 1 + H])[: now - t]
            for t, f in zip(origins, forecast(origins), strict=True)
        ]
        optimiser.zero_grad()
        torch.cat(errors).square().mean().backward()
        optimiser.step()

    issued, queue, batch = [], [], range(0)
    for now in range(start, len(series) - H):
        if now not in batch:
            batch = range(now, now + dominant_period(series[now - L + 1 : now + 1].T) + 1)
        if now == batch[-1]:
            train(batch, now)
            queue.append(batch)
            while queue[0][-1] + H <= now:
                train(queue.pop(0), now)
        issued.append((forecast([now])[0] * scale + loc).detach().numpy())
    return np.stack(issued)


def test_it_equals_the_papers_equations_and_schedule(monkeypatch):
    values, start = waves(3, 200), 90

    def fixed_scale(history, slot, known):
        history["loc"][:], history["scale"][:] = torch.tensor(values.mean(1)), torch.tensor(values.std(1))
        return slot[:0]

    monkeypatch.setattr("tta_plugin.stream.scaling.Scales.update", fixed_scale)
    model = predictor(
        DBCM(learning_rate=1e-2, weight_decay=1e-4, initial_gain=0.1, max_windows=None, base_stride=None),
        smooth_base,
        **PUBLISHED,
    )
    dataset = [
        {"item_id": 0, "start": START, "target": values[:, : now + 1]} for now in range(start, 200 - H)
    ]
    found = list(model.predict(dataset[:1]))
    state = {name.removeprefix("adapter:DBCM/"): value for name, value in model.get_state()[0].items()}
    found += model.predict(dataset[1:])
    expected = reference(
        values,
        start,
        {name: value for name, value in state.items() if name.startswith(("input.", "output."))},
    )
    assert np.abs(found[-1].mean - found[-1].info["base"]).max() > 0.1
    np.testing.assert_allclose([forecast.mean for forecast in found], expected, atol=2e-3)


def test_paas():
    time = torch.arange(96.0)
    assert (
        dominant_period(torch.stack([(time * torch.pi / 16).sin() * 2 + 9, (time * torch.pi / 4).sin()]))
        == 32
    )
    assert dominant_period(time[None]) == 96
    assert dominant_period(torch.ones(2, 96)) == 24


OPTIONS = (
    [{"sides": sides} for sides in ("both", "output", "input")]
    + [{"components": ("shared", "low-rank", "mixer")[:count]} for count in (1, 2, 3)]
    + [{"components": ("low-rank",)}, {"rank": 2}, {"rank": "full"}, {"mixer_rank": 2}, {"batch_steps": 9}]
    + [{"mixer": mixer} for mixer in ("mlp", "attention", "uniform")]
    + [{"gate": gate} for gate in ("tanh", "relu", "silu")]
    + [{"bias": bias} for bias in ("time-channel", "time", "scalar", "none")]
    + [{"input_length": 24}]
)


@pytest.mark.slow
def test_every_option_learns_and_makes_a_difference():
    errors = []
    for options in OPTIONS:
        model = predictor(DBCM(initial_gain=0.1, learning_rate=3e-3, **options), **PUBLISHED)
        base, adapted = backtest(model, frame(waves(3, 500)), n_windows=100, step=4).metrics["mse"]
        assert adapted < 0.97 * base, options
        errors.append(adapted)
    assert len(set(errors)) == len(OPTIONS)


def test_state_grows_linearly_with_the_panel():
    def size(series):
        model = predictor("dbcm", warmup=3)
        model.predict(entries(waves(series, 100)))
        return sum(value.nbytes for value in model.get_state()[0].values())

    assert size(2000) < 10.1 * size(200)


def test_absent_series_keep_their_weights_and_newcomers_start_at_zero():
    df, model = frame(waves(3, 400)), predictor("dbcm", **PUBLISHED)

    def run(ids, steps):
        for end in steps:
            model.predict_df(df[df["unique_id"].isin(ids) & (df["ds"] <= df["ds"][end])])
        return model.get_state()[0]["adapter:DBCM/output.up"]

    run(["s0", "s1"], range(100, 200, 10))
    before, after = run(["s0"], range(200, 300, 10)), run(["s0"], range(300, 390, 10))
    assert before[1].any()
    assert np.array_equal(before[1], after[1])
    assert not np.array_equal(before[0], after[0])
    assert not run(["s0", "s2"], [390])[2].any()


@pytest.mark.parametrize(
    "options", [{"mixer": "dense"}, {"rank": 0}, {"components": ("mixer",)}, {"sides": "left"}]
)
def test_a_bad_option_names_itself(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        DBCM(**options)


@pytest.mark.slow
def test_reference_figures_of_ols_on_etth1(benchmark_data):
    from benchmarks.dbcm import dbcm

    published, defaults = (dbcm("ols", "ETTh1", 96, 1, settings) for settings in ("published", "defaults"))
    assert published["base mse"] == pytest.approx(0.4511, abs=1e-4)
    assert published["adapted mse"] == pytest.approx(0.432, abs=0.002)
    assert defaults["adapted mse"] <= 0.436


@pytest.mark.parametrize("gather", [False, True])
def test_each_series_counts_its_own_adam_steps(gather):
    state = DBCM(components=("low-rank",), sides="output").start(
        SimpleNamespace(horizon=4, seed=0, warms_up=False)
    )
    state.grow(3)
    weights = [row.clone().requires_grad_() for row in state["output.up"]]
    optimisers = [torch.optim.Adam([weight], 0.1, weight_decay=0.01) for weight in weights]
    for first, last in ((0, 1), (0, 1), (0, 2), (0, 3), (1, 3), (0, 3)):
        gradients = torch.randn(last - first, 4, 8, generator=torch.Generator().manual_seed(last))
        for slot, gradient in enumerate(gradients, first):
            weights[slot].grad = gradient.clone()
            optimisers[slot].step()
        present = torch.arange(first, last) if gather else slice(first, last)
        _adam_step(state, {"output.up": gradients}, present, 0.1, 0.01)
    torch.testing.assert_close(state["output.up"], torch.stack(weights).detach())
