"""TimesFM 3, through its own ``predict_batch``, which works in NumPy. So it is output side only."""

from typing import Any

import numpy as np
import torch
from timesfm3 import TimesFM3Forecaster

from . import unsupported
from .gaps import has_begun
from .protocol import Backbone, Contexts, Forecast, in_parts


def load(name: str, config: dict[str, Any]) -> Any:
    return TimesFM3Forecaster.from_pretrained(name)


def wrap(forecaster: Any) -> Backbone:
    if not isinstance(forecaster, TimesFM3Forecaster):
        raise unsupported(forecaster, "a TimesFM3Forecaster")
    return TimesFM3(forecaster)


class TimesFM3(Backbone):
    covariates = None
    batch_factor = 8  # it has batches of its own

    def __init__(self, forecaster: Any) -> None:
        self.forecaster = forecaster
        self.module = forecaster.model
        self.context_length = forecaster.global_context
        self.levels = tuple(forecaster.config.quantiles)

    def move(self, device: torch.device) -> None:
        super().move(device)
        self.forecaster.device = device

    def forecast(self, contexts: Contexts) -> Forecast:
        # The library pads a batch to its longest context, so only windows of one size and length go together.
        patches = -(-has_begun(contexts.values).sum(1) // self.forecaster.config.input_patch_length)
        longest = patches.scatter_reduce(0, contexts.first_of_window, patches, "amax")[
            contexts.first_of_window
        ]
        return in_parts(contexts, longest * (len(contexts) + 1) + contexts.channels, self._forecast_alike)

    def _forecast_alike(self, contexts: Contexts) -> Forecast:
        channels = int(contexts.channels[0])
        length = contexts.values.shape[1]
        names, covariates = contexts[::channels].numeric_covariates()
        past, future = np.split(covariates.cpu().numpy(), [len(names.past)], 1)
        outputs = self.forecaster.predict_batch(
            list(contexts.values.unflatten(0, (-1, channels)).cpu().numpy()),
            contexts.horizon,
            past_only_covariates=list(past[..., :length]) if names.past else None,
            past_future_covariates=list(future) if names.future else None,
            return_quantiles=True,
        )
        parts = [Forecast(torch.tensor(each.forecast), torch.tensor(each.quantiles)) for each in outputs]
        return Forecast.join(parts)
