"""A model of a fitted ``MLForecast``, through ``predict(h, new_df=history)``."""

import copy
from typing import Any

import numpy as np
import pandas as pd
from mlforecast import MLForecast

from ..data.columns import Columns
from ..data.covariates import Covariates, label_code
from . import intervals, unsupported
from .gaps import fill_gaps, has_begun, last_columns
from .protocol import Backbone, Contexts, Forecast, in_parts

PADDED = 1024
"""The length, beyond its features' reach, to which a series is padded if the library refuses it as short."""


def models(base: Any) -> dict[str, Any]:
    if not isinstance(base, MLForecast):
        raise unsupported(base, "a fitted MLForecast")
    if not hasattr(base, "models_"):
        raise ValueError("This MLForecast is not fitted: pass it after fit.")
    if not isinstance(base.ts.static_features_, pd.DataFrame):
        raise ValueError("This MLForecast was fitted on a polars frame. Fit it on a pandas one.")
    return dict(base.models_)


def wrap(base: Any, name: str) -> Backbone:
    return MLForecastModel(base, name)


class MLForecastModel(Backbone):
    """Features and target transforms may read across series, so a call has one cutoff."""

    context_length = 16_384  # target transforms and expanding features read all history
    batch_factor = 32
    is_trained = True

    def __init__(self, owner: Any, name: str) -> None:
        self.name = name
        self.owner = copy.copy(owner)
        self.owner.models = {name: owner.models[name]}
        self.owner.models_ = {name: owner.models_[name]}
        self.series = series = owner.ts
        self.columns = Columns(series.id_col, series.time_col, series.target_col)
        self.trained_until = series.last_dates.max()
        self.trained = series.static_features_.set_index(series.id_col, drop=False)
        future = [*series._get_dynamic_exog_cols(series.features_order_), *sorted(series._partition_cols)]
        static = tuple(name for name in self.trained if name != series.id_col)
        self.names = self.covariates = Covariates(future=tuple(dict.fromkeys(future)), static=static)
        self.joint = any(mode != "local" for mode, *_ in series._pooled_states)
        self.prediction_length = series.max_horizon
        self.fixed_horizon = series.max_horizon is not None
        self.conformal = owner.prediction_intervals if owner._cs_df is not None else None
        self.padded = PADDED + (series.keep_last_n or max(series.lags or [0]))

    def passes(self, horizon: int) -> int:
        return 1 if self.conformal is None else 1 + self.conformal.n_windows

    def fingerprint(self, context_length: int, channels: int) -> list[Any]:
        """Its models are of any library, so this is what they answer to a fixed series."""
        static = self.trained.sort_index().iloc[:1]
        values = np.random.default_rng(0).uniform(1, 100, (1 + len(self.names.future), self.padded + 1))
        cutoff = 0 if isinstance(self.series.freq, int) else pd.Timestamp("2100-01-01")
        times = self._times(cutoff, self.padded, 1)
        table = self._table(static, times, values[:1, :-1], values[None, 1:])
        return [
            type(self.owner.models_[self.name]).__name__,
            float(self._predict(table, 1)[self.name].iloc[0]),
        ]

    def forecast(self, contexts: Contexts) -> Forecast:
        return in_parts(contexts, contexts.moment, self._forecast_together)

    def _forecast_together(self, contexts: Contexts) -> Forecast:
        try:
            return self._forecast_from(contexts, pad=False)
        except ValueError:  # such as a series that is shorter than a lag
            if len(contexts) == 1 or self.joint:
                return self._forecast_from(contexts, pad=True)
            return Forecast.join(
                [self._forecast_together(contexts[at : at + 1]) for at in range(len(contexts))]
            )

    def _forecast_from(self, contexts: Contexts, pad: bool) -> Forecast:
        names, _ = contexts.numeric_covariates()
        if text := [name for name in self.names.future if name not in names.future]:
            raise ValueError(f"MLForecast's covariates {text} hold text. Fit it on numbers in their place.")
        begun = has_begun(contexts.values)
        length = max(int(begun.sum(1).max()), self.padded if pad else 1)
        values = last_columns(contexts.values, length)
        shown = last_columns(begun.double(), length) == 1
        shown[:, -1] = True
        target = fill_gaps(values).where(shown | pad, np.nan).cpu().numpy()

        catalog = contexts.catalog
        first = contexts[:1]
        (cutoff,) = catalog.grid.stamps(first.cutoff.cpu().numpy(), first.phase.cpu().numpy(), catalog.zone)
        static = self._static(contexts)
        covariates = fill_gaps(contexts.dynamic(length)).cpu().numpy()
        table = self._table(static, self._times(cutoff, length, contexts.horizon), target, covariates)
        calibrated = self.conformal is not None and not 1 < self.conformal.h < contexts.horizon
        found = self._predict(
            table, contexts.horizon, intervals.widths(contexts.levels) if calibrated else None
        )
        return intervals.read(
            found.set_index(self.columns.id).loc[static[self.columns.id]], self.name, contexts
        )

    def _times(self, cutoff: Any, length: int, horizon: int) -> pd.Index:
        """The history's and the horizon's.

        A GluonTS period is taken at the end that the model was fitted on.
        """
        freq = self.series.freq
        if isinstance(freq, int):
            return pd.Index(cutoff + freq * np.arange(1 - length, horizon + 1))
        cutoff = pd.tseries.frequencies.to_offset(freq).rollforward(cutoff)
        ahead = pd.date_range(cutoff, periods=horizon + 1, freq=freq)[1:]
        return pd.date_range(end=cutoff, periods=length, freq=freq).append(ahead)

    def _static(self, contexts: Contexts) -> pd.DataFrame:
        """Each row's id and static features: as given with the data or, failing that, in training."""
        ids = [key.name if key.channel is None else str(key.name) for key in contexts.keys]
        static = self.trained.reindex(ids).reset_index(drop=True)
        if static[self.columns.id].isna().any():
            static[self.columns.id] = ids
        for name, codes in zip(self.names.static, contexts.static().T.tolist(), strict=True):
            labels = {label_code(label): label for label in self.trained[name].unique()}
            given = pd.Series([labels.get(code, code) for code in codes], dtype=object)
            column = given.where(given.notna(), static[name].astype(object))
            if column.isna().any() and self.trained[name].notna().all():
                id = ids[column.isna().argmax()]
                raise ValueError(
                    f"The base needs the static covariate {name!r} of series {id!r}: "
                    "add it as a column of the frame."
                )
            static[name] = column.astype(self.trained[name].dtype)
        return static

    def _table(
        self, static: pd.DataFrame, times: pd.Index, values: np.ndarray, future: np.ndarray
    ) -> pd.DataFrame:
        """A long frame from ``(rows, time)`` and ``(rows, covariates, time + horizon)``. NaN is padding."""
        rows, length = values.shape
        table = static.iloc[np.arange(rows).repeat(len(times))].reset_index(drop=True)
        table[self.columns.time] = times[np.tile(np.arange(len(times)), rows)]
        target = np.pad(values, ((0, 0), (0, len(times) - length)), constant_values=np.nan)
        table[self.columns.target] = target.ravel()
        for index, name in enumerate(self.names.future):
            table[name] = future[:, index].ravel()
        return table

    def _predict(self, table: pd.DataFrame, horizon: int, widths: list[float] | None = None) -> pd.DataFrame:
        keys = [self.columns.id, self.columns.time]
        # The library takes the order of its features from the frame's columns.
        features = [name for name in self.series.features_order_ if name in table]
        history = table[list(dict.fromkeys([*features, *table]))].dropna(subset=self.columns.target)
        if self.series.weight_col is not None:
            history = history.assign(**{self.series.weight_col: 1.0})
        ahead = table[table[self.columns.time] > history[self.columns.time].max()]
        future = ahead[[*keys, *self.names.future]] if self.names.future else None
        # A copy, because ``predict`` leaves the new series in the object.
        return copy.copy(self.owner).predict(horizon, new_df=history, X_df=future, level=widths)
