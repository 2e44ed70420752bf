"""IBM's TinyTimeMixer, through its forward pass."""

import os
from typing import Any

import torch

from ..arrays import converted, known_mean
from . import unsupported
from .gaps import last_columns
from .isolation import evaluating, true_gradients
from .protocol import Backbone, Contexts, Forecast

# Importing the library would otherwise make every logger of the process print its info.
os.environ.setdefault("TSFM_PYTHON_LOGGING_LEVEL", "WARNING")

from tsfm_public.models.tinytimemixer import TinyTimeMixerForPrediction
from tsfm_public.toolkit.time_series_preprocessor import DEFAULT_FREQUENCY_MAPPING


def load(name: str, config: dict[str, Any]) -> Any:
    return TinyTimeMixerForPrediction.from_pretrained(name)


def wrap(model: Any) -> Backbone:
    if type(model) is not TinyTimeMixerForPrediction:
        raise unsupported(model, "a TinyTimeMixerForPrediction")
    config = model.config
    targets = config.prediction_channel_indices or range(config.num_input_channels)
    if len(targets) < config.num_input_channels or config.categorical_vocab_size_list:
        raise ValueError(
            "This TinyTimeMixer was tuned with covariates. Pass its forecasts as a recorded base."
        )
    return TinyTimeMixer(model)


class TinyTimeMixer(Backbone):
    two_sided = fixed_context = fixed_horizon = True

    def __init__(self, model: Any) -> None:
        self.model = self.module = model
        config = model.config
        self.context_length = self.length = config.masked_context_length or config.context_length
        self.prediction_length = config.prediction_filter_length or config.prediction_length
        self.levels = tuple(sorted(config.quantile_levels)) if config.multi_quantile_head else ()
        mixes = "mix_channel" in (config.mode, config.decoder_mode) or config.enable_forecast_channel_mixing
        self.joint = mixes and config.num_input_channels > 1
        self.channels = config.num_input_channels if self.joint else None

    def forecast(self, contexts: Contexts) -> Forecast:
        values = last_columns(contexts.values, self.length)
        seen = ~values.isnan()
        # The library fills gaps with zeros in standardised data, which is to say with the mean.
        values = values.where(seen, known_mean(values, 1).nan_to_num().view(-1, 1))
        past, mask = (
            converted(part, self.weight()).unflatten(0, (-1, self.channels or 1)).mT
            for part in (values, seen)
        )
        token = None
        if self.model.config.resolution_prefix_tuning:
            freq = str(contexts.catalog.grid).replace("7D", "W")
            token = torch.full((len(past),), DEFAULT_FREQUENCY_MAPPING.get(freq, 0), device=self.device)
        with evaluating(self.model), true_gradients(past):
            output = self.model(past, past_observed_mask=mask, freq_token=token, return_dict=True)
        mean = output.prediction_outputs.mT.flatten(0, 1)
        quantiles = output.quantile_outputs.permute(0, 3, 2, 1).flatten(0, 1) if self.levels else None
        return Forecast(mean, quantiles).map(lambda column: column[:, : contexts.horizon])
