"""Saved states outlive the code that wrote them. The fixtures of format 1 must never be written again."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch

from tta_plugin import RAF, Adapter, StateError, TTAPredictor
from tta_plugin.adapters import PRESETS, Proposal, State, module_arrays
from tta_plugin.cli import main
from tta_plugin.persistence import folder, migrations

from .helpers import frame, predictor, same_state, waves
from .streams import PriceAware
from .test_promises import Bias

FORMAT_1 = Path(__file__).parent / "state_format_1"
GIVEN = {
    "dbcm": {},
    "race": {},
    "command_line": {},
    "covariates": {"base": PriceAware()},
    "own_adapter": {"adapter": [Bias(), "ridge"]},
}
DF = frame(waves(2, 260))
EARLY = DF[DF["ds"] < "2024-01-10"]


def opened(name, tmp_path, **options):
    shutil.copytree(FORMAT_1 / name, tmp_path, dirs_exist_ok=True)
    return TTAPredictor.load(tmp_path, **GIVEN.get(name, {}), **options)


def going_on(model, name):
    files = [FORMAT_1 / name / f"next_{kind}.csv" for kind in ("rows", "future")]
    return model.predict_df(*(pd.read_csv(file, parse_dates=["ds"]) for file in files if file.exists()))


@pytest.mark.parametrize("name", ["", *GIVEN])
def test_format_1_goes_on_as_it_did_and_is_saved_again(name, tmp_path):
    expected = pd.read_csv(FORMAT_1 / name / "next_forecast.csv")
    opened(name, tmp_path).save(tmp_path)
    found = going_on(TTAPredictor.load(tmp_path, **GIVEN.get(name, {})), name)
    assert set(found["status"]) == {"adapted"}
    # The guard refits its saved record by its present rules, which moves the weights a little.
    np.testing.assert_allclose(found["mean"], expected["mean"], atol=0.02)
    np.testing.assert_allclose(found["0.9"], expected["0.9"], rtol=0.04)


@pytest.mark.parametrize("name", GIVEN)
def test_format_1_keeps_its_scores_and_what_its_adapters_learned(name, tmp_path):
    report = pd.read_csv(FORMAT_1 / name / "report.csv", index_col=0)
    report = report.rename(columns={"adapted": "adapted forecasts"})
    found = opened(name, tmp_path).report().by_series
    pd.testing.assert_frame_equal(found[report.columns], report, check_names=False)
    as_it_was = {"adapter": PRESETS["blend"][:3]} if name == "command_line" else {}  # without the network
    unguarded = going_on(opened(name, tmp_path, guard=False, calibrate=False, **as_it_was), name)
    expected = pd.read_csv(FORMAT_1 / name / "next_forecast.csv")
    np.testing.assert_allclose(unguarded["mean"], expected["unguarded"], atol=1e-4)


def test_the_command_line_goes_on_from_format_1(tmp_path):
    expected = going_on(opened("command_line", tmp_path), "command_line")
    output = tmp_path / "forecast.csv"
    assert (
        main(["forecast", str(tmp_path / "next_rows.csv"), "--state", str(tmp_path), "-o", str(output)]) == 0
    )
    np.testing.assert_allclose(pd.read_csv(output)["mean"], expected["mean"])


def test_arrays_that_get_state_gave_in_format_1_can_be_set(tmp_path):
    expected = opened("dbcm", tmp_path)
    header = folder.read_header(tmp_path)
    arrays = safetensors.numpy.load_file(tmp_path / header["arrays"])
    found = expected.copy().reset().set_state(arrays, header["stream"])
    assert same_state(found.get_state(), expected.get_state())


@pytest.mark.parametrize("released", [True, False])
def test_a_preset_that_gains_a_member_keeps_what_it_had(released, tmp_path, monkeypatch):
    before = opened("command_line", tmp_path)
    if not released:
        before.save(tmp_path)
    monkeypatch.setitem(PRESETS, "blend", (RAF(capacity=64, key_length=24), *PRESETS["blend"]))
    after = TTAPredictor.load(tmp_path)
    pd.testing.assert_series_equal(after.report().weights.drop("RAF"), before.report().weights)
    assert after.report().weights["RAF"] == 0
    old, new = (model.get_state()[0] for model in (before, after))
    assert all(np.array_equal(old[name], new[name]) for name in old if name.startswith("adapter:"))
    assert new["adapter:RAF/library.added"] > 0  # it has studied the history
    assert set(going_on(after, "command_line")["status"]) == {"adapted"}
    with pytest.raises(StateError, match="adapter = "):
        TTAPredictor.load(tmp_path, adapter=["blend", "dbcm"])


def level(*, arrays, release=1, upgrade=None, **options):
    """A user's adapter class as one release of it stands, with these options and their defaults."""
    body = {
        "__annotations__": dict.fromkeys(options, float),
        "version": release,
        "start": lambda self, task: State(
            per_series={name: torch.ones(size) for name, size in arrays.items()}
        ),
        "propose": lambda self, state, windows: Proposal(windows.frozen + state["level"][windows.slot, :1]),
        "learn": lambda self, state, feedback: state["level"].mul_(0.5),
    }
    return dataclass(type("Level", (Adapter,), body | options | ({"migrate": upgrade} if upgrade else {})))


@pytest.fixture
def load_level(tmp_path):
    model = predictor(level(arrays={"level": 1}, rate=0.1)(), "seasonal-naive")
    model.predict_df(DF)
    model.save(tmp_path)
    learned = model.get_state()[0]["adapter:Level/level"]
    assert (learned < 1).all()

    def load(adapter):
        arrays = TTAPredictor.load(tmp_path, adapter=adapter).get_state()[0]
        np.testing.assert_array_equal(arrays["adapter:Level/level"][:, :1], learned)
        return arrays

    return load


def test_a_new_option_counts_as_its_default(load_level):
    later = level(arrays={"level": 1}, rate=0.1, decay=0.5)
    load_level(later())
    with pytest.raises(StateError, match=r"Level\(rate=0.1\)\], but .* \[Level\(rate=0.1, decay=0.9\)"):
        load_level(later(decay=0.9))


def test_a_new_array_starts_afresh_in_a_new_version(load_level):
    arrays = {"level": 1, "trend": 2}
    with pytest.raises(StateError, match="lacks the array 'trend' of 'adapter:Level'"):
        load_level(level(arrays=arrays, rate=0.1)())
    assert (load_level(level(arrays=arrays, release=2, rate=0.1)())["adapter:Level/trend"] == 1).all()


def test_a_changed_shape_is_migrated_or_refused(load_level):
    def widen(self, arrays, version):
        return {"level": arrays["level"].repeat(3, 1)}

    for release in (1, 2):
        with pytest.raises(
            StateError, match=r"'level' of 'adapter:Level' .* \['float32', 2, 1\], not .* 2, 3\]"
        ):
            load_level(level(arrays={"level": 3}, release=release, rate=0.1)())
    assert load_level(level(arrays={"level": 3}, release=2, upgrade=widen, rate=0.1)())[
        "adapter:Level/level"
    ].shape == (2, 3)


def test_a_newer_or_misshapen_component_is_refused_and_an_older_one_migrates(monkeypatch):
    model = predictor("blend")
    model.predict_df(DF)
    arrays, header = model.get_state()
    with pytest.raises(StateError, match="'sums' of 'guard'"):
        model.set_state(arrays | {"guard/sums": arrays["guard/sums"][..., 1:]}, header)
    with monkeypatch.context() as patch:
        patch.setitem(
            migrations.MIGRATIONS, "cache", [lambda arrays: arrays | {"shown": arrays["shown"] + 1}]
        )
        newer = model.set_state(arrays, header).get_state()
    np.testing.assert_array_equal(newer[0]["cache/shown"], arrays["cache/shown"] + 1)
    with pytest.raises(StateError, match="version 2 of 'cache', newer"):
        model.set_state(*newer)


def test_a_built_in_option_that_a_state_lacks_counts_as_its_default():
    model = predictor("dbcm")
    model.predict_df(EARLY)
    arrays, header = model.get_state()
    del header["adapter"][0]["settings"]["mixer_rank"]
    assert same_state(predictor("dbcm").set_state(arrays, header).get_state(), model.get_state())


class Rate(Bias):
    def __init__(self, rate, weights=None):
        self._rate = rate
        self.weights = weights


@pytest.mark.parametrize("other", [Rate(0.2, torch.ones(2)), Rate(0.1, torch.zeros(2)), Rate(0.1)])
def test_a_users_adapter_with_other_settings_is_refused(other, tmp_path):
    predictor(Rate(0.1, torch.ones(2)), "seasonal-naive").fit(EARLY).save(tmp_path)
    assert TTAPredictor.load(tmp_path, adapter=Rate(0.1, torch.ones(2))).ids == ["s0", "s1"]
    with pytest.raises(StateError, match=r"Rate\(rate=0.1, weights='array"):
        TTAPredictor.load(tmp_path, adapter=other)


class Network(Adapter):
    """Keeps a module's parameters in its state, and a list that grows."""

    layer = torch.nn.Linear(8, 8)

    def start(self, task):
        return State(module_arrays(self.layer, "layer.") | {"losses": torch.zeros(1)})

    def propose(self, state, windows):
        return Proposal(state.call(self.layer, windows.frozen, prefix="layer."))

    def learn(self, state, feedback):
        state["layer.bias"] += 0.1
        state["losses"] = torch.cat([state["losses"], feedback.residual.abs().mean()[None]])


def test_a_state_holds_a_modules_parameters_and_arrays_that_grew(tmp_path):
    model = predictor(Network(), "seasonal-naive", guard=False)
    model.predict_df(EARLY)
    model.save(tmp_path)
    loaded = TTAPredictor.load(tmp_path, adapter=Network())
    pd.testing.assert_frame_equal(loaded.predict_df(DF), model.predict_df(DF))
    assert (loaded.get_state()[0]["adapter:Network/layer.bias"] > Network.layer.bias.detach().numpy()).all()
