"""The promises that every adapter keeps."""

import copy
import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import count
from typing import Any

import numpy as np
import pandas as pd
import torch

from ..adapters import Adapter, AdapterChoice, Feedback, Proposal, State, Task, Windows, as_adapters
from ..scores import COUNT
from .trial import HORIZON, LENGTH, START, BrokenPromise, Trial, TrialBase, Window, values_of, weights_of

LATENESS = 3 * HORIZON


def no_look_ahead(trial: Trial) -> None:
    """Changing every series after a time leaves all forecasts up to that time as they were."""
    expected = trial.expected
    random = np.random.default_rng(trial.seed)
    for known in random.choice([end for _, end in trial.windows], 3):
        panel = {
            name: np.append(values[:known], random.normal(0, 100, LENGTH - known))
            for name, values in trial.panel.items()
        }
        found = {
            window: forecast for window, forecast in trial.run(panel=panel).items() if window[1] <= known
        }
        trial.require_equal(found, expected, "No look-ahead")


def covariates_as_known_then(trial: Trial) -> None:
    """Changing a past covariate after a cutoff, or a future one beyond its horizon, leaves that forecast."""
    random = np.random.default_rng(trial.seed)
    known = trial.windows[20][1]
    noise = random.normal(size=LENGTH + HORIZON)
    drivers = {name: np.append(values, np.zeros(HORIZON)) + noise for name, values in trial.panel.items()}
    forecasts = []
    for change in (0, 100):
        past = change * (np.arange(LENGTH + HORIZON) >= known)
        future = change * (np.arange(LENGTH + HORIZON) >= known + HORIZON)
        entries = [
            {
                "item_id": name,
                "start": START,
                "target": trial.panel[name][:end],
                "past_feat_dynamic_real": (drivers[name] + past)[None, :end],
                "feat_dynamic_real": (drivers[name] + future)[None, : end + HORIZON],
            }
            for name, end in trial.windows
        ]
        answers = zip(trial.windows, trial.predictor().predict(entries), strict=True)
        forecasts.append({window: values_of(each) for window, each in answers if window[1] <= known})
    trial.require_equal(forecasts[1], forecasts[0], "Covariates as known then")


def base_is_frozen(trial: Trial) -> None:
    """The base's weights, buffers, gradients and mode are the same afterwards."""
    base = trial.make_base()
    module = weights_of(base)

    def flags() -> list[Any]:
        modes = [part.training for part in module.modules()]
        return modes + [(weight.requires_grad, weight.grad is None) for weight in module.parameters()]

    values_before = copy.deepcopy(module.state_dict())
    flags_before = flags()
    trial.run(predictor=trial.predictor(base))
    same_values = all(torch.equal(value, values_before[name]) for name, value in module.state_dict().items())
    if not same_values or flags() != flags_before:
        raise BrokenPromise("The base is frozen: its weights, buffers, gradients or mode changed.")


def backtest_equals_production(trial: Trial) -> None:
    """One ``predict`` over all windows equals one ``predict_df`` per cutoff, on the new rows only."""
    predictor = trial.predictor()
    sent = dict[str, int]()
    found = dict[Window, np.ndarray]()
    times = pd.period_range(START, periods=LENGTH).to_timestamp()
    for tick in trial.ticks():
        rows = {name: slice(sent.get(name, 0), end) for name, end in tick}
        frames = [
            pd.DataFrame({"unique_id": name, "ds": times[new], "y": trial.panel[name][new]})
            for name, new in rows.items()
        ]
        table = predictor.predict_df(pd.concat(frames), output=predictor.output).set_index("unique_id")
        for name, end in tick:
            own = table.loc[[name]]
            if predictor.output == "samples":
                found[name, end] = own["value"].to_numpy().reshape(own["sample"].nunique(), -1)
            else:
                found[name, end] = own.loc[:, "mean":"base"].iloc[:, :-1].to_numpy().T
        sent |= dict(tick)
    trial.require_equal(found, trial.expected, "Backtest equals production")


def units_do_not_matter(trial: Trial) -> None:
    """Rescaling a series rescales its forecasts and moves no other."""
    factors = {"a": 1e6, "b": 1.0, "c": 1e-6, "d": 1.0}
    factors |= {name: 1e6 for link in trial.hierarchy.items() for name in link}  # these share one unit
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
    base = trial.make_base()
    random = np.random.default_rng(trial.seed)
    expected = trial.expected
    predictor = trial.predictor(base)
    ticks = trial.ticks()
    for index, tick in enumerate(ticks):
        if index in (0, 7, 14):
            with _failing(weights_of(base)), suppress(_Interrupt):
                trial.run([window for later in ticks[index:] for window in later], predictor)
        for _ in range(random.integers(1, 3)):
            trial.require_equal(trial.run(tick, predictor), expected, "Retries are free")


class _Interrupt(BaseException):
    """As from Ctrl-C. An ordinary error of one base would not stop the others."""


@contextmanager
def _failing(modules: torch.nn.ModuleList) -> Iterator[None]:
    """Interrupt the first module's second call."""
    calls = count()

    def interrupt(*_: Any) -> None:
        if next(calls) == 1:
            raise _Interrupt

    with next(iter(modules), modules).register_forward_pre_hook(interrupt):
        yield


def resume_is_exact(trial: Trial) -> None:
    """A new predictor that is given the named arrays and JSON goes on as if nothing had happened."""
    expected = trial.expected
    ticks = trial.ticks()
    predictor = trial.predictor()
    for start in range(0, len(ticks), 9):
        found = trial.run([window for tick in ticks[start : start + 9] for window in tick], predictor)
        trial.require_equal(found, expected, "Resume is exact")
        arrays, header = predictor.get_state()
        file = io.BytesIO()
        np.savez(file, allow_pickle=False, **arrays)
        file.seek(0)
        predictor = trial.predictor().set_state(np.load(file), json.loads(json.dumps(header)))


def late_equals_on_time(trial: Trial) -> None:
    """An actual that comes late, after a NaN or an absent row, is learned from and scored once."""
    times = pd.period_range(START, periods=LENGTH).to_timestamp()
    df = pd.concat(pd.DataFrame({"unique_id": name, "ds": times, "y": y}) for name, y in trial.panel.items())
    tallies = []
    for lateness in (0, LATENESS):
        witnesses = [_Witness(adapter) for adapter in as_adapters(trial.adapter)]
        predictor = replace(trial, adapter=witnesses).predictor(warmup=0)
        for end in range(100, LENGTH - 3 * LATENESS, 5):
            rows = df[df["ds"] < times[end]]
            late = rows["ds"] >= times[max(100, end - lateness)]
            absent = late & (rows["unique_id"] < "c") & (rows["ds"] < times[end - 1])
            predictor.predict_df(rows.assign(y=rows["y"].mask(late))[~absent])
        for end in (LENGTH - LATENESS, LENGTH):  # all has arrived, and every learner runs
            predictor.predict_df(df[df["ds"] <= times[end - 1]])
        scored = predictor.get_state()[0]["metrics/sums"][:, 0, 0, COUNT]
        tallies.append(np.append([witness.counts for witness in witnesses], scored))
    if not np.array_equal(tallies[0], tallies[1]):
        raise BrokenPromise(f"Late equals on time: {tallies[1]} actuals were used, not {tallies[0]}.")


class _Witness(Adapter):
    """Runs another adapter, and counts the actuals that it is given as fresh, as matured and as due."""

    def __init__(self, inner: Adapter) -> None:
        self.inner = inner
        self.counts = np.zeros(3, int)

    def start(self, task: Task) -> State:
        return self.inner.start(task)

    def propose(self, state: State, windows: Windows) -> Proposal:
        return self.inner.propose(state, windows)

    def study(self, state: State, series: Windows) -> None:
        self.inner.study(state, series)

    def learn(self, state: State, feedback: Feedback) -> None:
        masks = (feedback.fresh, feedback.revealed[feedback.matured], feedback.revealed[feedback.due])
        self.counts += [int(mask.sum()) for mask in masks]
        if self.inner.learns_from_errors:
            self.inner.learn(state, feedback)


def break_is_survived(trial: Trial) -> None:
    """Soon after the base has recovered from a break, the guarded error is within 1.2 times its own."""
    random = np.random.default_rng(trial.seed)
    season = 24
    time = np.arange(22 * season)
    since = time - 13 * season - random.integers(season)
    clean = 50 + 10 * np.sin(2 * np.pi * time / season) + random.normal(size=len(time))
    panel = {
        "level": clean + (since >= 0) * random.uniform(100, 2000),
        "unit": clean / np.where(since >= 0, 1000, 1),
        "false values": np.where((since >= -season) & (since < 0), -9999, clean),
    }
    ends = np.arange(10 * season, len(time) - HORIZON, HORIZON)
    windows = [(name, int(end)) for name in panel for end in ends]
    guarded = replace(trial, options=trial.options | {"guard": True, "output": "quantiles"})
    if trial.hierarchy:
        guarded = guarded.under(dict.fromkeys(panel, "total"))
        panel["total"] = sum(panel.values())
        windows += [("total", int(end)) for end in ends]
    found = guarded.run(windows, guarded.predictor("seasonal-naive"), panel)
    recovered = ends[since[ends] >= season + 2 * HORIZON].tolist()
    for name, values in panel.items():
        actual = np.array([values[end + trial.lead_time : end + HORIZON] for end in recovered])
        base = np.array(
            [values[end - season + trial.lead_time : end - season + HORIZON] for end in recovered]
        )
        adapted = np.array([found[name, end][0] for end in recovered])
        own, bases = (
            np.convolve(np.square(each - actual).sum(1), np.ones(5), "valid") for each in (adapted, base)
        )
        if (worst := np.sqrt(own / bases).max()) > 1.2:
            raise BrokenPromise(
                f"A break is survived: after a change of {name}, the error is {worst:.2f} times the base's."
            )


def memory_is_bounded(trial: Trial) -> None:
    """On an endless stream in which series come and go, the state stops growing."""
    trial = trial.under({"steady": "total"})
    predictor = trial.predictor(history_length=64, expire_after=32)
    sizes = []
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
    covariates_as_known_then,
    base_is_frozen,
    backtest_equals_production,
    units_do_not_matter,
    order_does_not_matter,
    retries_are_free,
    resume_is_exact,
    late_equals_on_time,
    break_is_survived,
    memory_is_bounded,
)


def check_adapter(adapter: AdapterChoice, seed: int = 0, make_base: Callable[[], Any] = TrialBase) -> None:
    """Run every promise, raising ``BrokenPromise`` at the first that fails.

    Each runs with the guard and without it, because the guard can hide a fault by muting the adapter.
    """
    for guard in (False, True):
        for promise in PROMISES:
            promise(Trial(adapter, seed, {"guard": guard}, make_base))
