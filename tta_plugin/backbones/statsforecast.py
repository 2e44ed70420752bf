"""A model of a ``StatsForecast``. As in the library's ``forecast``, it is fitted anew at each cutoff."""

import warnings
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from statsforecast import StatsForecast
from statsforecast.models import Naive

from ..data.covariates import Covariates
from . import intervals, unsupported
from .gaps import fill_gaps, has_begun
from .isolation import seeded
from .protocol import Backbone, Contexts, Forecast, in_parts

SHORT = 12
"""Up to so many values beyond one season, a series that the model cannot fit gets its last value."""


def models(base: Any) -> dict[str, Any]:
    if isinstance(base, StatsForecast):
        return {repr(model): model for model in base.models}
    if not hasattr(base, "uses_exog"):
        raise unsupported(base, "a StatsForecast or one of its models")
    return {repr(base): base}


def wrap(base: Any, name: str) -> Backbone:
    return StatsForecastModel(
        models(base)[name], getattr(base, "fallback_model", None), getattr(base, "n_jobs", 1)
    )


class StatsForecastModel(Backbone):
    context_length = 16_384  # it reads all history
    batch_factor = 32

    def __init__(self, model: Any, fallback: Any, jobs: int) -> None:
        self.model = model
        self.fallback = fallback
        self.jobs = jobs
        self.covariates = None if model.uses_exog else Covariates()

    def passes(self, horizon: int) -> int:
        return 10  # a fit costs about as much as a large network's forecast

    def fingerprint(self, context_length: int, channels: int) -> list[Any]:
        plain = (bool, int, float, str, list, tuple)
        settings = {name: value for name, value in vars(self.model).items() if isinstance(value, plain)}
        return [type(self.model).__name__, repr(sorted(settings.items()))]

    def forecast(self, contexts: Contexts) -> Forecast:
        return in_parts(contexts, self._is_short(contexts), self._forecast_alike)

    def _is_short(self, contexts: Contexts) -> torch.Tensor:
        season = int(np.max(getattr(self.model, "season_length", None) or 1))
        return has_begun(contexts.values).sum(1) <= season + SHORT

    @cached_property
    def _has_intervals(self) -> bool:
        """Only a trial tells: some models take ``level`` but refuse it without ``prediction_intervals``."""
        try:
            self.model.new().forecast(y=np.random.default_rng(0).uniform(1, 2, 50), h=1, level=[80])
        except Exception as error:
            return "prediction_intervals" not in str(error) and not isinstance(error, TypeError)
        return True

    def _forecast_alike(self, contexts: Contexts) -> Forecast:
        rows, length = contexts.values.shape
        names, covariates = contexts.numeric_covariates()
        future = fill_gaps(covariates[:, len(names.past) :]).cpu().numpy()
        steps = np.arange(length + contexts.horizon)
        table = pd.DataFrame(
            {"unique_id": np.arange(rows).repeat(len(steps)), "ds": np.tile(steps, rows)}
            | {f"x{index}": future[:, index].ravel() for index in range(len(names.future))}
        )
        begun = has_begun(contexts.values)
        begun[:, -1] = True
        history = table[table["ds"] < length].assign(y=fill_gaps(contexts.values).flatten().cpu().numpy())

        is_short = bool(self._is_short(contexts).all())
        fallback = self.fallback or (Naive() if is_short else None)
        library = StatsForecast([self.model], freq=1, n_jobs=self.jobs, fallback_model=fallback)
        with seeded(0, self.device), warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            found = library.forecast(
                h=contexts.horizon,
                df=history[begun.flatten().cpu().numpy()],
                X_df=table[table["ds"] >= length] if names.future else None,
                level=intervals.widths(contexts.levels) if self._has_intervals else None,
            )
        if is_short:  # a seasonal model gives NaN for the phases that it has not seen
            last = history.groupby("unique_id")["y"].last()
            found = found.fillna({repr(self.model): found["unique_id"].map(last)})
        return intervals.read(found, repr(self.model), contexts)
