"""Toto 2, output side only: its unit-scaled layers give gradients that are not those of the forecast."""

from typing import Any

import torch
from toto2 import Toto2GluonTSModelConfig, Toto2Model

from ..arrays import converted
from . import unsupported
from .gaps import fill_gaps, has_begun, last_columns
from .isolation import twin
from .protocol import Backbone, Contexts, Forecast, in_parts

SAFEGUARDS = {
    name: getattr(Toto2GluonTSModelConfig, name)
    for name in ("scaler_fallback_min_obs", "quantile_real_cap_k")
}
"""The defaults of the library's own predictor."""


def load(name: str, config: dict[str, Any]) -> Any:
    return Toto2Model.from_pretrained(name)


def wrap(model: Any) -> Backbone:
    if not isinstance(model, Toto2Model):
        raise unsupported(model, "a Toto2Model, or a GluonTS predictor made from one")
    return Toto(model)


class Toto(Backbone):
    context_length = 4096

    def __init__(self, model: Any) -> None:
        self.model = self.module = model
        self.trunk = (model.transformer,)
        self.levels = tuple(model.output_head.knots)

    def forecast(self, contexts: Contexts) -> Forecast:
        # Empty patches at the start are not neutral, so windows of one size and length go together.
        size = self.model.config.patch_size
        patches = -(-contexts.lengths // size)
        return in_parts(contexts, patches * (len(contexts) + 1) + contexts.channels, self._forecast_alike)

    def _forecast_alike(self, contexts: Contexts) -> Forecast:
        length = int(contexts.lengths.max())
        values = last_columns(contexts.values, length + -length % self.model.config.patch_size)
        values = converted(values, self.weight()).unflatten(0, (-1, int(contexts.channels[0])))
        inputs = {
            # The model takes all of the last patch as observed, so gaps are filled as its predictor fills
            # them.
            "target": fill_gaps(values).where(has_begun(values), 0.0),
            "target_mask": ~values.isnan(),
            "series_ids": values.new_zeros(values.shape[:2], dtype=torch.long),
        }
        quantiles = (
            twin(self.model).forecast(inputs, contexts.horizon, **SAFEGUARDS).flatten(1, 2).movedim(0, -1)
        )
        return Forecast(quantiles[..., self.levels.index(0.5)], quantiles)
