"""The stream's bases, called together. Among several, one that fails leaves NaN and the others carry on."""

import math
from collections.abc import Callable, Mapping
from datetime import date

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..adapters import Windows
from ..arrays import runs
from ..backbones import Backbone, Contexts, Forecast
from ..combine.chain import has_failed, quantiles_of
from ..data.grid import Grid
from ..data.panel import Panel
from ..notices import warn
from .runner import Runner
from .store import SeriesStore


class Bases:
    """Runners by name. The first is the reference: gains are measured against it."""

    def __init__(self, runners: Mapping[str, Runner], errors: dict[str, str] | None = None) -> None:
        self.runners = dict(runners)
        self.first = next(iter(runners.values()))
        self.several = tuple(runners) if len(runners) > 1 else ()
        """Their names, if there is more than one."""
        self.longest_context = max(runner.context_length for runner in runners.values())
        self.start_together = any(runner.backbone.channels for runner in runners.values())
        """Whether a base needs all its series in every window."""
        self._errors = {} if errors is None else errors  # what each last raised

    def changed(self, change: Callable[[str, Runner], Runner]) -> "Bases":
        return Bases({name: change(name, runner) for name, runner in self.runners.items()}, self._errors)

    def with_backbones(self, backbones: Mapping[str, Backbone]) -> "Bases":
        """With these in place of the bases of the same names."""
        if not backbones:
            return self
        return self.changed(
            lambda name, own: own.with_backbone(backbones[name]) if name in backbones else own
        )

    @property
    def any_live(self) -> bool:
        """Whether a base can answer at any cutoff."""
        return any(runner.backbone.reads_context for runner in self.runners.values())

    def cost(self, lengths: np.ndarray, covariates: int) -> int:
        """Of a window of series with these lengths.

        Only the dearest counts: a cheap base shortens no warm-up.
        """
        return max(
            runner.cost(math.ceil(np.minimum(lengths, runner.context_length).mean()), covariates)
            for runner in self.runners.values()
        )

    def recorded(self, panel: Panel, grid: Grid, earliest: np.ndarray, last: np.ndarray) -> Panel | None:
        """If a base answers at some cutoffs only: the panel with a request at each of them in this range."""
        for runner in self.runners.values():
            if (cutoffs := runner.backbone.cutoffs(panel.keys, grid)) is not None:
                series, cutoff = cutoffs
                within = (earliest[series] <= cutoff) & (cutoff <= last[series])
                if within.any() or not self.any_live:
                    return panel.asking(series[within], cutoff[within])
        return None

    def rolling(self, panel: Panel, earliest: np.ndarray, last: np.ndarray, step: int) -> Panel:
        """The panel with a request every ``step`` steps in this range."""
        if self.start_together and (earliest <= last).any():
            earliest = np.maximum(earliest, earliest[earliest <= last].max())
        return panel.rolling(earliest, last, step)

    def window_numbers(self, windows: Windows) -> Tensor:
        """``(rows,)``: one number for the adjacent rows that any base forecasts together."""
        widest = max(self.runners.values(), key=lambda runner: runner.joint)
        return widest.window_numbers(windows)

    def forecast(self, windows: Windows) -> list[Forecast]:
        """Each base's forecasts. Where no base has one, the error of the first that raised is raised."""
        if not self.several:
            return [self.first.forecast(self.first.contexts(windows))]
        found = []
        errors: list[Exception] = []
        for name, runner in self.runners.items():
            raised: list[Exception] = []
            found.append(_as_far_as_it_can(runner, runner.contexts(windows), raised))
            if raised:
                self._errors[name] = f"{type(raised[0]).__name__}: {raised[0]}"
                errors.append(raised[0])
        if errors and torch.stack([has_failed(each) for each in found]).all(0).any():
            raise errors[0]
        return found

    def in_sample(self, store: SeriesStore, windows: Windows, live: bool) -> Tensor:
        """``(rows, bases)``: whether a base may have been trained on what a replayed window forecasts."""
        found = np.zeros((len(windows), len(self.runners)), bool)
        for place, runner in enumerate(() if live else self.runners.values()):
            until = runner.backbone.trained_until
            found[:, place] = runner.backbone.is_trained
            if until is not None and isinstance(until, date) == (store.grid.unit != "integer"):
                until = pd.Timestamp(until).tz_localize(None) if isinstance(until, date) else until
                found[:, place] = store.times(windows.slot, windows.cutoff) < until
        return store.tensor(found)

    def warn(self, failed: Tensor) -> None:
        """Of the bases that ``failed``, ``(bases,)``, in forecasts that were asked for."""
        for name, fails in zip(self.several, failed.tolist(), strict=True):
            if fails:
                cause = self._errors.get(name, "Its forecast is not finite.")
                warn(f"The base {name!r} failed, and the others carry on. {cause}")


def _as_far_as_it_can(runner: Runner, contexts: Contexts, errors: list[Exception]) -> Forecast:
    """With quantiles, and NaN for the windows at which it raises. They are found by halving the batch."""
    try:
        found = runner.forecast(contexts)
    except Exception as error:
        window = runs(contexts.window)
        if window[-1] == 0:
            errors.append(error.with_traceback(None) if errors else error)  # a traceback holds its batch
            found = Forecast(contexts.values.new_full((len(contexts), contexts.horizon), torch.nan))
        else:
            half = int((window <= window[-1] // 2).sum())
            parts = (contexts[:half], contexts[half:])
            return Forecast.join([_as_far_as_it_can(runner, part, errors) for part in parts])
    return Forecast(found.mean, quantiles_of(found).expand(-1, -1, len(contexts.levels)), found.samples)
