"""The equations of TAFAS, PETSA, DynaTTA, COSA and CoRe, each against a small case written out."""

import math
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tta_plugin import COSA, DBCM, PETSA, TAFAS, Adapter, CoRe, DynaTTA, backtest
from tta_plugin.adapters import Proposal, State
from tta_plugin.adapters.weights import BySeries, Weights

from .helpers import PUBLISHED, START, entries, frame, predictor, waves

H, L = 8, 48


class Spy(Adapter):
    """Keeps the last windows and feedback that the loop gave it."""

    def start(self, task):
        return State()

    def propose(self, state, windows):
        self.windows = windows
        return Proposal(windows.frozen)

    def learn(self, state, feedback):
        self.feedback = feedback


@pytest.fixture(scope="module")
def seen():
    spy = Spy()
    model = predictor(spy, lambda x: x[:, -H:].detach(), **PUBLISHED)
    for end in range(100, 125):
        model.predict(entries(waves(3, 130)[:, :end]))
    return spy


def started(adapter, windows):
    """A state for three series with random weights, and those weights by their short names."""
    state, generator = adapter.start(windows.task), torch.Generator().manual_seed(1)
    state.grow(3)
    for name, array in state.arrays.items():
        if not name.startswith(("adam.", "kept.")):
            array.copy_(0.3 * torch.randn(array.shape, generator=generator))
    names = {name.removeprefix("output.").replace(".", "_"): array for name, array in state.arrays.items()}
    return state, SimpleNamespace(**names)


def assert_proposes(adapter, state, windows, rows):
    torch.testing.assert_close(adapter.propose(state, windows).mean, torch.stack(rows), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("shared", [False, True])
def test_tafas(seen, shared):
    adapter, z = TAFAS(shared=shared), seen.windows.frozen
    state, w = started(adapter, seen.windows)
    rows = [z[c] + w.gain[c].tanh() * ((w.map if shared else w.map[c]) @ z[c] + w.bias[c]) for c in range(3)]
    assert_proposes(adapter, state, seen.windows, rows)


def test_tafas_trains_on_matured_batches_then_on_the_first_window(seen):
    feedback = seen.feedback
    *matured, partial = TAFAS().updates(feedback)
    assert [rows.sum() for rows in matured] == [feedback.due.sum()]
    assert feedback.cutoff[partial].tolist() == 3 * [feedback.cutoff[feedback.latest].min()]


def test_petsa(seen):
    adapter, z = PETSA(rank=2), seen.windows.frozen
    state, w = started(adapter, seen.windows)
    rows = [z[c] + w.up[c] @ w.down @ (w.gain[c] * z[c]).tanh() + w.bias[c] for c in range(3)]
    assert_proposes(adapter, state, seen.windows, rows)


def test_petsa_loss(seen):
    batch = seen.feedback[seen.feedback.due]
    p, y = batch.frozen.double().numpy(), (batch.frozen + batch.residual).double().numpy()
    miss = np.abs(p - y)
    s, q = (np.exp(side) / np.exp(side).sum(1, keepdims=True) for side in (p, y))
    expected = (
        np.where(miss < 0.5, miss**2 / 2, 0.5 * (miss - 0.25)).mean()
        + 0.1 * np.abs(np.fft.rfft(p) - np.fft.rfft(y)).mean()
        - np.corrcoef(p.ravel(), y.ravel())[0, 1]
        + (q * np.log(q / s)).mean()
        + np.abs(p.mean(1) - y.mean(1)).mean()
    )
    assert float(PETSA().loss(batch.frozen, batch)) == pytest.approx(expected, abs=1e-5)


def test_dynatta(seen):
    adapter, z = DynaTTA(), seen.windows.frozen
    state, w = started(adapter, seen.windows)
    batch = seen.feedback[seen.feedback.due]
    early, late = batch[: len(batch) - 3], batch[len(batch) - 3 :]
    assert adapter.rate(state, early) == pytest.approx(1e-4)  # no update yet, so no warm-up
    state["adam.steps"] += H // 2
    rate = adapter.rate(state, late)

    errors = batch.residual.square().view(-1, 3 * H).mean(1)
    weights = 1 / (errors[:-1] + 1e-6)
    centre = (weights[:, None, None] * early.frozen.view(-1, 3, H)).sum(0) / weights.sum()
    distance = (late.frozen - centre).norm(dim=1).mean()
    signals = torch.stack(
        [(errors[-1] - errors.mean()) / (errors.std(correction=0) + 1e-3), distance, distance]
    )
    torch.testing.assert_close(state["kept.signals"], signals, atol=1e-4, rtol=1e-4)
    shift = float((signals / 2 / (signals.abs() / 2 + 1e-3)).sum().sigmoid())  # z-scores of two values, one 0
    assert rate == pytest.approx(1e-4 + 0.1 * 0.5 * 9e-4 * shift, rel=1e-3)
    hidden = (w.sensor @ signals + w.sensor_bias).relu()
    rows = [
        z[c] + (w.gain[c] + w.readout[c] @ hidden).tanh() * (w.map[c] @ z[c] + w.bias[c]) for c in range(3)
    ]
    assert_proposes(adapter, state, seen.windows, rows)


def test_cosa_update_equals_torchs_adam_with_clipping(seen):
    adapter, feedback = COSA(context=2), seen.feedback
    state, w = started(adapter, seen.windows)
    weights = [array.clone().requires_grad_() for array in (w.map, w.bias, w.gain)]
    batch = feedback[feedback.due]
    z, y = batch.frozen.view(-1, 3, H), (batch.frozen + batch.residual).view(-1, 3, H)
    inputs = torch.cat([z, y.mean().expand(len(z), 3, 2)], 2)
    optimiser, rate, losses = torch.optim.Adam(weights, weight_decay=1e-4), 1e-3, []
    for step in range(3):
        if step:
            rate *= 1.05 if losses[-1] - losses[0] < -0.01 else 0.8 if step == 1 else 1
            rate = 1e-4 + (rate - 1e-4) * (1 + math.cos(math.pi * step / 3)) / 2
        optimiser.param_groups[0]["lr"] = rate
        forecast = z + weights[2].tanh() * (torch.einsum("chi,bci->bch", weights[0], inputs) + weights[1])
        loss = (forecast - y).square().mean() + 1e-4 * sum(weight.square().sum() for weight in weights)
        optimiser.zero_grad()
        loss.backward()
        losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(weights, min(max(losses[-1], 0.05), 0.5))
        optimiser.step()
    with torch.no_grad():
        adapter.learn(state, feedback)
    torch.testing.assert_close(state["map"], weights[0].detach(), atol=2e-6, rtol=0)
    torch.testing.assert_close(state["kept.means"], y.mean().expand(2))


def test_core(seen):
    adapter, windows = CoRe(inner=TAFAS(), rank=2), seen.windows
    state, w = started(adapter, windows)
    z, inner = (
        windows.frozen,
        Weights(state.arrays, state.initial_rows, BySeries(windows.slot)).within("inner"),
    )
    delta = TAFAS().forecast(inner, windows) - z
    context = windows.context(L).numpy()
    power = (np.abs(np.fft.rfft(context - context.mean(1, keepdims=True))) ** 2).mean(0) + 1e-8
    shares = power / power.sum()
    s = torch.tensor(
        [-(shares * np.log(shares)).sum() / np.log(25), *(part.sum() for part in np.split(shares, [8, 16]))]
    )
    rows = [
        z[c]
        + delta[c]
        + (w.gate[c] @ s.float() + w.gate_bias[c]).tanh()
        * (w.up @ (w.down @ torch.cat([delta[c], delta.mean(0)]) + w.down_bias).tanh() + w.up_bias)
        for c in range(3)
    ]
    assert_proposes(adapter, state, windows, rows)


@pytest.mark.parametrize(
    ("adapter", "count"), [(TAFAS(), 130_382), (PETSA(), 25_934), (DBCM(mixer_rank=7), 58_686)]
)
def test_parameter_counts_are_the_papers(adapter, count):
    model = predictor(adapter, prediction_length=96, context_length=96, warmup=0)
    model.predict([{"start": START, "target": waves(7)}])
    arrays = model.get_state()[0]
    assert sum(arrays[name].size for name in arrays if re.match(r"adapter:\w+/(in|out)", name)) == count


FAST = {"batch_size": 12, "learning_rate": 5e-3}
VARIANTS = [
    *(COSA(**FAST | options) for options in ({}, {"shared": True}, {"hidden": 16}, {"batch_size": None})),
    *(CoRe(inner=inner, **FAST) for inner in (COSA(), COSA(hidden=16), DBCM(), TAFAS(), PETSA())),
    *(CoRe(refiner=refiner, **FAST) for refiner in ("dense", "mix")),
    *(CoRe(gate=gate, **FAST) for gate in ("channel", "loss", "fixed")),
    CoRe(anchor=False, **FAST),
    CoRe(space="prediction", **FAST),
]


@pytest.mark.slow
def test_every_variant_learns_and_makes_a_difference():
    errors = []
    for adapter in VARIANTS:
        base, adapted = backtest(
            predictor(adapter, **PUBLISHED), frame(waves()), n_windows=50, step=6
        ).metrics["mse"]
        assert adapted < 0.99 * base, adapter
        errors.append(adapted)
    assert len(set(errors)) == len(VARIANTS)


@pytest.mark.parametrize(("adapter", "expected"), [("tafas", 0.0799), ("cosa", 0.0806), ("core", 0.0796)])
def test_causal_reference_figures_of_ols_on_exchange(benchmark_data, adapter, expected):
    from benchmarks.rivals import as_published

    assert as_published(adapter, "Exchange", False)["adapted mse"] == pytest.approx(expected, abs=0.001)
