"""The conformance checks of a base."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..adapters import DBCM, AdapterChoice
from ..backbones import Contexts
from ..backbones.isolation import random_state
from ..backtesting import backtest
from ..notices import warn
from ..predictor import TTAPredictor
from ..stream.runner import Runner
from .cases import CASES, HISTORY_ONLY
from .trial import TOLERANCE, BrokenPromise

Reference = Callable[["BackboneTrial"], Mapping[str, Any]]

GRADIENT_TOLERANCE = 0.05
STEP_SIZES = (3e-3, 1e-3, 1e-2, 3e-4)
"""For finite differences, in deviations. One must agree: a long step crosses kinks, a short one is noisy."""


def sample_frame(series: int = 3, length: int = 160) -> pd.DataFrame:
    """Noisy hourly cycles of different sizes."""
    random = np.random.default_rng(0)
    times = pd.date_range("2024-01-01", periods=length, freq="h")
    cycles = np.sin(2 * np.pi * (np.arange(length) / 24 + random.random((series, 1))))
    values = (5 + cycles + 0.2 * random.normal(size=cycles.shape)) * np.arange(1, series + 1)[:, None]
    ids = np.repeat([f"s{index}" for index in range(series)], length)
    return pd.DataFrame({"unique_id": ids, "ds": np.tile(times, series), "y": values.ravel()})


@dataclass(frozen=True)
class BackboneTrial:
    """A base on a small panel, whose last horizon is held out.

    Parameters
    ----------
    reference
        Given the trial, the library's own forecast from ``history``: ``"mean"`` and any levels such as
        ``"0.1"``, each ``(series, horizon)``.
    data
        ``unique_id, ds, y`` and any covariates, sorted, with the same times for all series.
    options
        Further arguments for ``TTAPredictor``.
    tolerance
        Of the comparison with ``reference``, in deviations of the series.
    cases
        The kinds of awkward data on which it is compared with ``reference`` too.
    """

    base: Any
    reference: Reference | None = None
    data: pd.DataFrame = field(default_factory=sample_frame)
    options: dict[str, Any] = field(default_factory=dict)
    tolerance: float = 1e-3
    cases: Sequence[str] = tuple(CASES)

    def predictor(self, adapter: AdapterChoice = "none", **options: Any) -> TTAPredictor:
        return TTAPredictor(self.base, adapter, **options | self.options)

    @cached_property
    def horizon(self) -> int:
        return self.predictor().prediction_length

    @cached_property
    def cutoff(self) -> pd.Timestamp:
        return self.data["ds"].unique()[-self.horizon - 1]

    @property
    def history(self) -> pd.DataFrame:
        return self.data[self.data["ds"] <= self.cutoff]

    @property
    def future(self) -> pd.DataFrame:
        return self.data[self.data["ds"] > self.cutoff].drop(columns=["y", *HISTORY_ONLY], errors="ignore")

    @property
    def values(self) -> np.ndarray:
        """``(series, time)``: the history."""
        return self.history["y"].to_numpy().reshape(self.data["unique_id"].nunique(), -1)

    @cached_property
    def seeds(self) -> list[int]:
        """Each series' seed at the cutoff, for a reference that draws samples."""
        return self.contexts(0)[1].seed.tolist()

    def contexts(self, *steps_back: int, data: pd.DataFrame | None = None) -> tuple[Runner, Contexts]:
        """The base, and its input for every series at each of these steps before the cutoff."""
        predictor = self.predictor(prediction_length=self.horizon).update(self.data if data is None else data)
        assert predictor._stream is not None
        store = predictor._stream.store
        slot = torch.arange(len(store.index), device=store.device).repeat(len(steps_back))
        back = slot.new_tensor(steps_back).repeat_interleave(len(store.index))
        cutoff = store.history["end"][slot] - self.horizon - back
        base = predictor._stream.bases.first
        return base, base.contexts(store.windows(slot, cutoff, cutoff))

    def require_equal(self, found: Any, expected: Any, promise: str, tolerance: float = TOLERANCE) -> None:
        """Compare ``(series, ...)``."""
        found, expected = (torch.as_tensor(np.asarray(side, float)) for side in (found, expected))
        difference = (found - expected).abs().flatten(1).amax(1).numpy() / np.nanstd(self.values, axis=1)
        if not difference.max() <= tolerance:
            raise BrokenPromise(
                f"{promise}: a forecast differs by {difference.max():.2g} of its series' scale."
            )


def equals_its_library(trial: BackboneTrial) -> None:
    """``adapter="none"`` gives the library's own public prediction."""
    if trial.reference is not None:
        _require_forecast(trial, trial.reference(trial), "It equals its library")


def equals_its_library_on_awkward_data(trial: BackboneTrial) -> None:
    """So it does on blank labels, masks, gaps at the end and daily data.

    A case is left out, with a warning, if the reference refuses it or takes no notice of it.
    """
    if trial.reference is None:
        return
    for name in trial.cases:
        awkward, plain = (replace(trial, data=data) for data in CASES[name](trial.data, trial.horizon))
        if (expected := _answer(trial.reference, awkward)) is None:
            warn(f"Not compared on {name}: the reference gives no forecast there.")
            continue
        try:
            _require_forecast(awkward, expected, f"It equals its library on {name}")
        except (BrokenPromise, ValueError):
            usual = _answer(trial.reference, plain)
            if usual is None or not all(np.array_equal(usual[key], expected[key]) for key in expected):
                raise
            warn(f"Not compared on {name}: the reference takes no notice of that.")


def _answer(reference: Reference, trial: BackboneTrial) -> Mapping[str, Any] | None:
    try:
        found = reference(trial)
    except Exception:  # each library refuses in its own way
        return None
    return found if all(np.isfinite(np.asarray(each, float)).all() for each in found.values()) else None


def _require_forecast(trial: BackboneTrial, expected: Mapping[str, Any], promise: str) -> None:
    table = trial.predictor().predict_df(trial.history, trial.future)
    for column, values in expected.items():
        found = table[column].to_numpy().reshape(-1, trial.horizon)
        trial.require_equal(found, values, f"{promise} in {column!r}", trial.tolerance)


def gradient_is_true(trial: BackboneTrial) -> None:
    """Unless it is output side only, its gradient agrees with finite differences, at random and in level."""
    runner, contexts = trial.contexts(0)
    if not runner.differentiable:
        return
    scale = contexts.values.new_tensor(np.nanstd(trial.values, axis=1))[:, None]
    noise = torch.randn(contexts.values.shape, generator=torch.Generator().manual_seed(0)).to(scale)
    for name, direction in (("a random direction", noise * scale), ("a level shift", scale)):

        def output(size: float | Tensor, direction: Tensor = direction) -> Tensor:
            return runner.mean(replace(contexts, values=contexts.values + size * direction)) / scale

        errors = []
        for size in STEP_SIZES:
            with torch.no_grad():
                slope = (output(size) - output(-size)) / (2 * size)
            zero = scale.new_zeros((), requires_grad=True)
            (derivative,) = torch.autograd.grad((output(zero) * slope).mean(), zero)
            expected = slope.square().mean()
            errors.append(float((derivative - expected).abs() / (expected + 1e-5)))
            if errors[-1] <= GRADIENT_TOLERANCE:
                break
        else:
            raise BrokenPromise(f"The gradient is true: along {name} it is off by {min(errors):.0%}.")


def awkward_contexts_give_finite_results(trial: BackboneTrial) -> None:
    """So do their gradients: contexts with gaps, constant ones, short ones and empty ones."""
    age = trial.data.groupby("unique_id").cumcount(ascending=False) - trial.horizon
    y = trial.data["y"]
    kinds = {"gaps": y.mask(age % 7 < 2), "constant": y * 0 + 7, "zero": y * 0, "short": y.mask(age > 2)}
    for kind, values in (kinds | {"empty": y * np.nan}).items():
        runner, contexts = trial.contexts(0, data=trial.data.assign(y=values))
        with torch.no_grad():
            results = [column for column in vars(runner.forecast(contexts)).values() if column is not None]
        if runner.differentiable and kind != "empty":
            inputs = contexts.values.clone().requires_grad_()
            (gradient,) = torch.autograd.grad(runner.mean(replace(contexts, values=inputs)).sum(), inputs)
            results.append(gradient[~inputs.isnan()])
        if not all(result.isfinite().all() for result in results):
            raise BrokenPromise(f"Awkward contexts give finite results: not so for the kind {kind!r}.")


def cutoffs_do_not_mix(trial: BackboneTrial) -> None:
    """A row's forecast is the same alone and in a batch with later cutoffs, whatever those hold."""
    early = trial.data["ds"] <= trial.data["ds"].unique()[-trial.horizon - 6]
    wild = trial.data.assign(y=trial.data["y"].where(early, 50 * np.cos(np.arange(len(early)) * 2.5) ** 2))
    with torch.no_grad():
        runner, contexts = trial.contexts(5)
        alone = runner.forecast(contexts)
        runner, contexts = trial.contexts(5, 2, 0, data=wild)
        together = runner.forecast(contexts)
    for expected, found in zip(vars(alone).values(), vars(together).values(), strict=True):
        if expected is not None:
            trial.require_equal(found[: len(expected)].cpu(), expected.cpu(), "Cutoffs do not mix")


def adapting_leaves_no_trace(trial: BackboneTrial) -> None:
    """After a backtest with DBCM, the user's model and the global state are as they were."""
    predictor = trial.predictor(DBCM(batch_steps=1), warmup=0, guard=False)
    module = predictor._bases[0].backbone.module
    device = predictor._bases[0].backbone.device

    def observe() -> dict[str, Any]:
        parts = {} if module is None else dict(module.named_modules())
        weights = {} if module is None else module.state_dict(keep_vars=True)
        return {
            "random state": random_state(device),
            "settings of torch": (
                torch.is_grad_enabled(),
                torch.get_default_dtype(),
                torch.get_num_threads(),
            ),
            "weights": {
                name: (
                    float(weight.detach().double().square().sum()),
                    weight.requires_grad,
                    weight.grad is None,
                )
                for name, weight in weights.items()
            },
            "attributes": {
                (path, name): len(value) if isinstance(value, dict) else value
                for path, part in parts.items()
                for name, value in vars(part).items()
                if isinstance(value, bool | int | str | dict)
            },
        }

    before = observe()
    backtest(predictor, trial.data, n_windows=3, step=1, progress=False)
    for name, value in observe().items():
        if value != before[name]:
            raise BrokenPromise(f"Adapting leaves no trace: the {name} changed.")


CONFORMANCE: tuple[Callable[[BackboneTrial], None], ...] = (
    equals_its_library,
    gradient_is_true,
    equals_its_library_on_awkward_data,
    awkward_contexts_give_finite_results,
    cutoffs_do_not_mix,
    adapting_leaves_no_trace,
)


def check_backbone(
    base: Any,
    reference: Reference | None = None,
    data: pd.DataFrame | None = None,
    tolerance: float = 1e-3,
    cases: Sequence[str] = tuple(CASES),
    **options: Any,
) -> None:
    """Run every conformance check, raising ``BrokenPromise`` at the first that fails."""
    trial = BackboneTrial(
        base, reference, sample_frame() if data is None else data, options, tolerance, cases
    )
    for check in CONFORMANCE:
        check(trial)
