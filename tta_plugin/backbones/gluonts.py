"""Any GluonTS predictor, output side only."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gluonts.model.forecast import QuantileForecast, SampleForecast
from gluonts.model.predictor import Predictor

from ..data.covariates import is_label_field
from . import as_backbone, unsupported
from .isolation import evaluating, random_state, seeded
from .protocol import Backbone, Contexts, Forecast, in_parts


def load(name: str, config: dict[str, Any]) -> Any:
    # Without a device, weights that were saved on a GPU are read back to one, even if there is none.
    has_network = Path(name, "prediction-net-state.pt").exists()
    return Predictor.deserialize(Path(name), **({"device": "auto"} if has_network else {}))


def wrap(predictor: Any) -> Backbone:
    if hasattr(predictor, "train") and hasattr(predictor, "prediction_length"):
        raise ValueError(f"This {type(predictor).__name__} is not fitted: pass what its train() returns.")
    if not isinstance(predictor, Predictor):
        raise unsupported(predictor, "a GluonTS Predictor")
    if type(predictor).__module__.startswith("tta_plugin"):
        raise unsupported(predictor, "its own base, with a list of adapters")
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
        self.is_trained = network is not None
        self.prediction_length = predictor.prediction_length
        self.lead_time = predictor.lead_time
        self._draws_samples = False

    def forecast(self, contexts: Contexts) -> Forecast:
        label = contexts.window if self._draws_samples else contexts.moment
        return in_parts(contexts, label, self._forecast_together)

    def move(self, device: torch.device) -> None:
        if self.module is not None:
            self.predictor.to(device)  # it sends its batches to a device of its own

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
        sizes = contexts.window.unique_consecutive(return_counts=True)[1].tolist()
        windows = zip(forecasts, contexts.values.cpu().split(sizes), strict=True)
        found = Forecast.join([_read(forecast, shown, contexts) for forecast, shown in windows])
        leads = (torch.arange(contexts.horizon) - self.lead_time).clamp(min=0)  # the first fills the gap
        return found.map(lambda column: column[:, leads])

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
        is_future = np.isin(names.dynamic, names.future)
        is_code = np.array([is_label_field(name) for name in names.dynamic], bool)
        sizes = contexts.window.unique_consecutive(return_counts=True)[1].cpu().numpy()
        keys = contexts.keys
        cutoffs = contexts.times()
        lengths = contexts.lengths.tolist()
        entries = []
        period = cache(contexts.catalog.grid.period)
        for row, size in zip((sizes.cumsum() - sizes).tolist(), sizes.tolist(), strict=True):
            (id, channel) = keys[row]
            shown = slice(length - lengths[row], length)
            past = dynamic[row, :, shown]
            # The predictor reads its own horizon, which may be longer than ours.
            beyond = self.lead_time + self.predictor.prediction_length - contexts.horizon
            future = np.pad(dynamic[row, :, shown.start :], ((0, 0), (0, beyond)), "edge")
            fields: dict[str, np.ndarray] = {
                "past_feat_dynamic_real": past[~is_future & ~is_code],
                "past_feat_dynamic_cat": np.nan_to_num(past[~is_future & is_code]).astype(np.int64),
                "feat_dynamic_real": future[is_future & ~is_code],
                "feat_dynamic_cat": np.nan_to_num(future[is_future & is_code]).astype(np.int64),
                "feat_static_real": static[row, ~is_label],
                "feat_static_cat": static[row, is_label].astype(np.int64),
            }
            entries.append(
                {
                    "item_id": id,
                    "start": period(cutoffs[row], contexts.catalog.period_freqs) - (lengths[row] - 1),
                    "target": values[row, shown] if channel is None else values[row : row + size, shown],
                }
                | {name: field for name, field in fields.items() if field.size}
            )
        return entries


def _read(forecast: Any, shown: torch.Tensor, contexts: Contexts) -> Forecast:
    """One entry's forecast, with a row per channel. ``shown`` is its context."""

    def rows(array: Any) -> torch.Tensor:
        """From ``(n, horizon)`` or ``(n, horizon, channels)``."""
        return torch.tensor(np.atleast_3d(np.asarray(array, float)).T)

    if isinstance(forecast, QuantileForecast) and len(set(forecast.forecast_keys) - {"mean"}) < 2:
        return Forecast(rows(forecast.forecast_array)[..., 0])
    quantiles = rows([forecast.quantile(level) for level in contexts.levels])
    median = quantiles[..., contexts.levels.index(0.5)]
    if isinstance(forecast, SampleForecast):
        return replace(Forecast.of_samples(rows(forecast.samples), shown), quantiles=quantiles)
    has_mean = "mean" in getattr(forecast, "forecast_keys", ["mean"])
    return Forecast(rows([forecast.mean])[..., 0] if has_mean else median, quantiles)
