"""TimesFM 2.5. Its ``forecast`` works in NumPy and without a graph, so the same steps are taken here."""

from typing import Any

import torch
from timesfm import ForecastConfig, TimesFM_2p5_200M_torch
from torch import Tensor

from ..arrays import DECILES, converted
from . import unsupported
from .gaps import bridge_gaps, has_begun, last_columns
from .isolation import twin
from .protocol import Backbone, Contexts, Forecast

DEFAULT_CONFIG = ForecastConfig(
    max_context=1024,
    max_horizon=1024,
    normalize_inputs=True,
    use_continuous_quantile_head=True,
    fix_quantile_crossing=True,
)
"""For a model that was not compiled."""
MEDIAN = 4
FLAT = 1e-6
"""The deviation below which the library does not scale."""


def load(name: str, config: dict[str, Any]) -> Any:
    return TimesFM_2p5_200M_torch.from_pretrained(name, torch_compile=False)


def wrap(model: Any) -> Backbone:
    if not isinstance(model, TimesFM_2p5_200M_torch):
        raise unsupported(model, "a TimesFM_2p5_200M_torch or a TimesFM3Forecaster")
    return TimesFM(model)


class TimesFM(Backbone):
    levels = DECILES
    two_sided = fixed_horizon = True

    def __init__(self, model: Any) -> None:
        self.network = self.module = model.model
        self.trunk = tuple(self.network.stacked_xf)
        self.config = model.forecast_config or DEFAULT_CONFIG
        self.context_length = self.config.max_context
        self.prediction_length = self.config.max_horizon

    def forecast(self, contexts: Contexts) -> Forecast:
        config = self.config
        length = contexts.values.shape[1]
        values = last_columns(contexts.values, length + -length % self.network.p)
        seen = has_begun(values)
        seen[:, -1] = True
        values = bridge_gaps(values)
        loc, scale = (part[:, -1] for part in _running_statistics(values[:, None], seen[:, None]))
        if not config.normalize_inputs:
            loc = torch.zeros_like(loc)
            scale = torch.ones_like(scale)
        values = _standardise(values, loc, scale).float()

        quantiles = self._decode(values, seen, contexts.horizon)
        if config.force_flip_invariance:
            quantiles = (quantiles - self._decode(-values, seen, contexts.horizon).flip(-1)) / 2
        quantiles, spreads = quantiles
        if config.use_continuous_quantile_head:
            quantiles = spreads + (quantiles - spreads)[..., MEDIAN, None]
        if config.fix_quantile_crossing:
            below = quantiles[..., : MEDIAN + 1].flip(-1).cummin(-1).values.flip(-1)
            quantiles = torch.cat([below[..., :-1], quantiles[..., MEDIAN:].cummax(-1).values], -1)
        quantiles = quantiles * scale[..., None] + loc[..., None]
        if config.infer_is_positive:
            negative = (contexts.history(length) < 0).any(1)
            quantiles = quantiles.where(negative[:, None, None], quantiles.clamp(min=0))
        return Forecast(quantiles[..., MEDIAN], quantiles)

    def _decode(self, values: Tensor, seen: Tensor, horizon: int) -> Tensor:
        """``(2, rows, horizon, levels)``: the deciles of the point head and of the quantile head."""
        network = twin(self.network)
        blocks = list[Tensor]()
        spreads = None
        vars(network).pop("forward", None)  # one compiled by the library is bound to the user's module
        while network.o * len(blocks) < horizon:
            patches = values.unflatten(1, (-1, network.p))
            mask = seen.unflatten(1, (-1, network.p))
            loc, scale = _running_statistics(patches, mask)
            inputs = converted(_standardise(patches, loc, scale) * mask, self.weight())
            (_, _, *heads), _ = network(inputs, ~mask.to(self.device))
            # Channel 0 is the mean, not a decile.
            point, wide = (
                (converted(head[:, -1], values) * scale[:, -1] + loc[:, -1]).unflatten(1, (-1, network.q))[
                    ..., 1:
                ]
                for head in heads
            )
            blocks.append(point)
            spreads = wide if spreads is None else spreads
            values = torch.cat([values, point[..., MEDIAN]], 1)
            seen = torch.nn.functional.pad(seen, (0, network.o), value=True)
        point = torch.cat(blocks, 1)[:, :horizon]
        usable = spreads is not None and self.config.use_continuous_quantile_head
        return torch.stack([point, spreads[:, :horizon] if usable else point])  # type: ignore[index]


def _running_statistics(patches: Tensor, seen: Tensor) -> tuple[Tensor, Tensor]:
    """``(rows, patches, 1)``: the mean and deviation up to each patch, with a gradient where it is flat."""
    last = patches[:, -1:, -1:].detach().double()
    centred = (patches - last) * seen
    count = seen.sum(2, keepdim=True).cumsum(1).clamp(min=1)
    mean, square = (part.sum(2, keepdim=True).cumsum(1) / count for part in (centred, centred.square()))
    variance = square - mean.square()
    flat = variance <= 1e-14 * square
    return (mean + last).to(patches), variance.masked_fill(flat, 1).sqrt().masked_fill(flat, 0).to(patches)


def _standardise(values: Tensor, loc: Tensor, scale: Tensor) -> Tensor:
    return (values - loc) / scale.where(scale >= FLAT, 1.0)
