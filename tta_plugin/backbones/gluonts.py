"""Any GluonTS predictor, output side only."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gluonts.model.forecast import QuantileForecast, SampleForecast
from gluonts.model.predictor import Predictor

from . import as_backbone, unsupported
from .isolation import evaluating, random_state, seeded
from .protocol import Backbone, Contexts, Forecast, in_parts


def load(name: str, config: dict[str, Any]) -> Any:
    return Predictor.deserialize(Path(name))


def wrap(predictor: Any) -> Backbone:
    if hasattr(predictor, "train") and hasattr(predictor, "prediction_length"):
        raise ValueError(f"This {type(predictor).__name__} is not fitted: pass what its train() returns.")
    if not isinstance(predictor, Predictor):
        raise unsupported(predictor, "a GluonTS Predictor")
    if type(predictor).__module__.startswith("tta_plugin"):
        raise unsupported(predictor, "its own base, with a list of adapters")
    if predictor.lead_time:
        raise ValueError(f"The base has lead_time={predictor.lead_time}; only 0 is supported.")
    network = getattr(predictor, "prediction_net", None)
    if type(network).__module__.startswith("uni2ts"):  # two-sided, and Moirai 2's predictor does not run
        return as_backbone(network)
    return GluonTS(predictor, network if isinstance(network, torch.nn.Module) else None)


class GluonTS(Backbone):
    """A predictor may mix the entries of a call, so a call has one cutoff; and one window if it samples."""

    context_length = 16_384  # lags and age features read far beyond a model's own context
    fixed_horizon = True
    covariates = None
    batch_factor = 32  # it has batches of its own

    def __init__(self, predictor: Any, network: torch.nn.Module | None) -> None:
        self.predictor = predictor
        self.module = network
        self.prediction_length = predictor.prediction_length
        self._draws_samples = False

    def forecast(self, contexts: Contexts) -> Forecast:
        label = contexts.window if self._draws_samples else contexts.moment
        return in_parts(contexts, label, self._forecast_together)

    def fingerprint(self, context_length: int, channels: int) -> list[Any]:
        return [type(self.predictor).__name__, *super().fingerprint(context_length, channels)]

    def _forecast_together(self, contexts: Contexts) -> Forecast:
        entries = self._entries(contexts)
        with evaluating(self.module), seeded(int(contexts.seed[0]), self.device):
            before = random_state(self.device)
            try:
                forecasts = list(self.predictor.predict(entries))
            except KeyError as error:
                if "feat_" not in str(error):
                    raise
                raise ValueError(f"The base needs the covariate field {error}, but got none.") from error
            self._draws_samples |= random_state(self.device) != before
        if self._draws_samples and len(entries) > 1:
            return self.forecast(contexts)
        return Forecast.join([_read(forecast, contexts) for forecast in forecasts])

    def _entries(self, contexts: Contexts) -> list[dict[str, Any]]:
        names = contexts.catalog.covariates
        length = contexts.values.shape[1]
        values, dynamic, static = (
            part.detach().cpu().numpy().astype(np.float32)
            for part in (contexts.values, contexts.dynamic(), contexts.static())
        )
        values[np.isnan(values).all(1), -1] = (
            0  # some predictors refuse an empty series, and so the whole call
        )
        is_label = np.isin(names.static, names.categorical)
        sizes = contexts.window.unique_consecutive(return_counts=True)[1].cpu().numpy()
        keys = contexts.keys
        cutoffs = contexts.times()
        lengths = contexts.lengths.tolist()
        entries = []
        period = cache(contexts.catalog.grid.period)
        for row, size in zip((sizes.cumsum() - sizes).tolist(), sizes.tolist(), strict=True):
            (id, channel) = keys[row]
            shown = slice(length - lengths[row], length)
            fields: dict[str, np.ndarray] = {
                "past_feat_dynamic_real": dynamic[row, : len(names.past), shown],
                "feat_dynamic_real": dynamic[row, len(names.past) :, shown.start :],
                "feat_static_real": static[row, ~is_label],
                "feat_static_cat": static[row, is_label].astype(np.int64),
            }
            if missing := (self.predictor.prediction_length - contexts.horizon) * bool(names.future):
                fields["feat_dynamic_real"] = np.pad(
                    fields["feat_dynamic_real"], ((0, 0), (0, missing)), "edge"
                )
            entries.append(
                {
                    "item_id": id,
                    "start": period(cutoffs[row]) - (lengths[row] - 1),
                    "target": values[row, shown] if channel is None else values[row : row + size, shown],
                }
                | {name: field for name, field in fields.items() if field.size}
            )
        return entries


def _read(forecast: Any, contexts: Contexts) -> Forecast:
    """One entry's forecast, with a row per channel."""

    def rows(array: Any) -> torch.Tensor:
        """From ``(n, horizon)`` or ``(n, horizon, channels)``."""
        return torch.tensor(np.atleast_3d(np.asarray(array, float)).T[:, : contexts.horizon])

    if isinstance(forecast, QuantileForecast) and len(set(forecast.forecast_keys) - {"mean"}) < 2:
        return Forecast(rows(forecast.forecast_array)[..., 0])
    quantiles = rows([forecast.quantile(level) for level in contexts.levels])
    median = quantiles[..., contexts.levels.index(0.5)]
    if isinstance(forecast, SampleForecast):
        return Forecast(median, quantiles, rows(forecast.samples))
    has_mean = "mean" in getattr(forecast, "forecast_keys", ["mean"])
    return Forecast(rows([forecast.mean])[..., 0] if has_mean else median, quantiles)
