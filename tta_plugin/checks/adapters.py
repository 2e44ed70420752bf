"""The promises that every adapter keeps."""

import copy
import io
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..adapters import AdapterChoice
from ..predictor import TTAPredictor

TOLERANCE = 1e-4
"""Two forecasts are equal if they differ by no more than this share of the series' deviation."""
CONTEXT, HORIZON, LENGTH = 24, 6, 220
START = pd.Period("2024-01-01 00:00", "h")

Window = tuple[str, int]
"""A series and how many of its steps are known."""


class BrokenPromise(AssertionError):
    """An adapter or a base failed a check."""


class TrialBase(torch.nn.Module):
    """A poor forecaster that scales with its input. It is left in training mode, where it would change."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.linspace(0, 1.8 / CONTEXT, CONTEXT).repeat(HORIZON, 1))
        self.steps = torch.nn.Buffer(torch.zeros(()))
        self.calls_until_failure = -1

    def forward(self, context: Tensor) -> Tensor:
        self.calls_until_failure -= 1
        if self.calls_until_failure == 0:
            raise InterruptedError
        if self.training:
            self.steps.add_(1)
        return self.weight @ context


@dataclass(frozen=True)
class Trial:
    """An adapter on a seeded panel with gaps, uneven cutoffs, and series that join and leave.

    ``options`` are further arguments for ``TTAPredictor``.
    """

    adapter: AdapterChoice
    seed: int = 0
    options: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def panel(self) -> dict[str, np.ndarray]:
        random, time = np.random.default_rng(self.seed), np.arange(LENGTH)
        common, panel = 0.2 * random.normal(size=LENGTH).cumsum(), {}
        for name in "abcd":
            values = (
                np.sin(2 * np.pi * (time / 12 + random.random())) + common + 0.2 * random.normal(size=LENGTH)
            )
            values[random.random(LENGTH) < 0.03] = np.nan
            outage = random.integers(LENGTH)
            values[outage : outage + 8] = np.nan
            panel[name] = (values + 3) * random.uniform(0.5, 20)
        return panel

    @cached_property
    def windows(self) -> list[Window]:
        """Series by series, as GluonTS orders them."""
        random = np.random.default_rng(self.seed)
        ends = np.sort(random.choice(np.arange(140, LENGTH), 40, replace=False)).tolist()
        chosen = {"a": ends, "b": ends[::3], "c": ends[:22], "d": ends[15:]}
        return [(name, end) for name, series_ends in chosen.items() for end in series_ends]

    @cached_property
    def expected(self) -> dict[Window, np.ndarray]:
        """The forecasts of one plain call on all windows."""
        return self.run()

    def predictor(self, base: TrialBase | None = None, **options: Any) -> TTAPredictor:
        options = {"prediction_length": HORIZON, "context_length": CONTEXT, "warmup": 12, **options}
        return TTAPredictor(base or TrialBase(), self.adapter, **options | self.options)

    def run(
        self,
        windows: Iterable[Window] | None = None,
        predictor: TTAPredictor | None = None,
        panel: dict[str, np.ndarray] | None = None,
    ) -> dict[Window, np.ndarray]:
        """The mean and quantiles of each window, from one ``predict`` call."""
        windows, panel = list(self.windows if windows is None else windows), panel or self.panel
        entries = [{"item_id": name, "start": START, "target": panel[name][:end]} for name, end in windows]
        forecasts = (predictor or self.predictor()).predict(entries)
        return {window: forecast.forecast_array for window, forecast in zip(windows, forecasts, strict=True)}

    def ticks(self) -> list[list[Window]]:
        """The windows at each cutoff, in time order."""
        return [
            [window for window in self.windows if window[1] == end]
            for end in sorted({end for _, end in self.windows})
        ]

    def require_equal(
        self, found: dict[Window, np.ndarray], expected: dict[Window, np.ndarray], promise: str
    ) -> None:
        for (name, end), forecast in found.items():
            difference = np.abs(forecast - expected[name, end]).max() / np.nanstd(self.panel[name])
            if not difference <= TOLERANCE:
                raise BrokenPromise(
                    f"{promise}: series {name!r} after {end} steps moved by {difference:.2g} of its scale "
                    f"(seed {self.seed}, options {self.options})."
                )


def no_look_ahead(trial: Trial) -> None:
    """Changing every series after a time leaves all forecasts up to that time as they were."""
    expected, random = trial.expected, np.random.default_rng(trial.seed)
    for known in random.choice([end for _, end in trial.windows], 3):
        panel = {
            name: np.append(values[:known], random.normal(0, 100, LENGTH - known))
            for name, values in trial.panel.items()
        }
        found = {
            window: forecast for window, forecast in trial.run(panel=panel).items() if window[1] <= known
        }
        trial.require_equal(found, expected, "No look-ahead")


def base_is_frozen(trial: Trial) -> None:
    """The base's weights, buffers, gradients and mode are the same afterwards."""
    base = TrialBase()
    before = copy.deepcopy(base.state_dict())
    trial.run(predictor=trial.predictor(base))
    same_values = all(torch.equal(value, before[name]) for name, value in base.state_dict().items())
    if not (same_values and base.training and base.weight.requires_grad and base.weight.grad is None):
        raise BrokenPromise("The base is frozen: its weights, buffers, gradients or mode changed.")


def backtest_equals_production(trial: Trial) -> None:
    """One ``predict`` over all windows equals one ``predict_df`` per cutoff, on the new rows only."""
    predictor, sent, found = trial.predictor(), dict[str, int](), dict[Window, np.ndarray]()
    times = pd.period_range(START, periods=LENGTH).to_timestamp()
    for tick in trial.ticks():
        rows = {name: slice(sent.get(name, 0), end) for name, end in tick}
        frames = [
            pd.DataFrame({"unique_id": name, "ds": times[new], "y": trial.panel[name][new]})
            for name, new in rows.items()
        ]
        table = (
            predictor.predict_df(pd.concat(frames)).set_index("unique_id").loc[:, "mean":"base"].iloc[:, :-1]
        )
        found |= {(name, end): table.loc[name].to_numpy().T for name, end in tick}
        sent |= dict(tick)
    trial.require_equal(found, trial.expected, "Backtest equals production")


def units_do_not_matter(trial: Trial) -> None:
    """Rescaling a series rescales its forecasts and moves no other."""
    factors = {"a": 1e6, "b": 1.0, "c": 1e-6, "d": 1.0}
    rescaled = trial.run(panel={name: values * factors[name] for name, values in trial.panel.items()})
    found = {window: forecast / factors[window[0]] for window, forecast in rescaled.items()}
    trial.require_equal(found, trial.expected, "Units do not matter")


def order_does_not_matter(trial: Trial) -> None:
    """Shuffled entries give the same forecasts."""
    order = np.random.default_rng(trial.seed).permutation(len(trial.windows))
    trial.require_equal(
        trial.run(trial.windows[index] for index in order), trial.expected, "Order does not matter"
    )


def retries_are_free(trial: Trial) -> None:
    """A repeated call changes nothing, and neither does one that fails part of the way."""
    base, random, expected = TrialBase(), np.random.default_rng(trial.seed), trial.expected
    predictor, ticks = trial.predictor(base), trial.ticks()
    for index, tick in enumerate(ticks):
        if index in (0, 7, 14):
            base.calls_until_failure = 2
            with suppress(InterruptedError):
                trial.run([window for later in ticks[index:] for window in later], predictor)
        for _ in range(random.integers(1, 3)):
            trial.require_equal(trial.run(tick, predictor), expected, "Retries are free")


def resume_is_exact(trial: Trial) -> None:
    """A new predictor that is given the named arrays and JSON goes on as if nothing had happened."""
    expected, ticks, predictor = trial.expected, trial.ticks(), trial.predictor()
    for start in range(0, len(ticks), 9):
        found = trial.run([window for tick in ticks[start : start + 9] for window in tick], predictor)
        trial.require_equal(found, expected, "Resume is exact")
        arrays, header = predictor.get_state()
        file = io.BytesIO()
        np.savez(file, allow_pickle=False, **arrays)
        file.seek(0)
        predictor = trial.predictor().set_state(np.load(file), json.loads(json.dumps(header)))


def memory_is_bounded(trial: Trial) -> None:
    """On an endless stream in which series come and go, the state stops growing."""
    predictor, sizes = trial.predictor(history_length=64, expire_after=32), []
    values = np.random.default_rng(trial.seed).normal(size=(2, 1600)).cumsum(1)
    for start in range(0, values.shape[1], 200):
        panel = {"steady": values[0], f"guest {start}": values[1]}
        trial.run(
            [(name, end) for name in panel for end in range(start + 50, start + 200, 10)], predictor, panel
        )
        sizes.append(sum(array.nbytes for array in predictor.get_state()[0].values()))
    if sizes[-1] > 1.05 * sizes[3]:
        raise BrokenPromise(f"Memory is bounded: the state grew through {sizes} bytes.")


PROMISES: tuple[Callable[[Trial], None], ...] = (
    no_look_ahead,
    base_is_frozen,
    backtest_equals_production,
    units_do_not_matter,
    order_does_not_matter,
    retries_are_free,
    resume_is_exact,
    memory_is_bounded,
)


def check_adapter(adapter: AdapterChoice, seed: int = 0) -> None:
    """Run every promise, raising ``BrokenPromise`` at the first that fails.

    Each runs with the guard and without it, because the guard can hide a fault by muting the adapter.
    """
    for guard in (False, True):
        for promise in PROMISES:
            promise(Trial(adapter, seed, {"guard": guard}))
