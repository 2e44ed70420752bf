"""PETSA (Medeiros et al. 2025)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from ..calibrator import Calibrator
from ..protocol import require_positive
from ..weights import Arrays, Weights, uniform
from ..windows import Feedback, Windows


@dataclass(frozen=True, kw_only=True)
class PETSA(Calibrator):
    """A ``Calibrator`` with ``C(z) = z + B_c A tanh(gain_c * z) + b_c``, and a loss of five terms."""

    rank: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "rank")

    def side_weights(self, length: int, generator: torch.Generator) -> tuple[Arrays, Arrays]:
        down = uniform(generator, self.rank, length, bound=self.rank**-0.5)
        return {"down": down}, {"up": torch.zeros(length, self.rank), "bias": torch.zeros(length)}

    def change(self, weights: Weights, values: Tensor, windows: Windows) -> Tensor:
        return (
            weights.linear("up", weights.linear("down", (weights["gain"] * values).tanh())) + weights["bias"]
        )

    def loss(self, forecast: Tensor, batch: Feedback) -> Tensor:
        """Huber, spectral, correlation, divergence and level terms, along time and over revealed entries."""
        rows = batch.informative
        if not rows.any():
            return 0 * forecast.sum()
        steps = int(batch.revealed.any(0).nonzero().max()) + 1
        known = batch.revealed[rows, :steps]
        error = batch.errors(forecast)[rows, :steps]
        target = (batch.frozen + batch.residual)[rows, :steps]
        forecast = target + error
        huber = functional.huber_loss(forecast[known], target[known], delta=0.5)
        spectral = torch.fft.rfft(error).abs().mean()
        centred = [side[known] - side[known].mean() for side in (forecast, target)]
        correlation = functional.cosine_similarity(centred[0], centred[1], dim=0, eps=1e-4)
        found, wanted = (side.masked_fill(~known, -1e4).log_softmax(1) for side in (forecast, target))
        divergence = (wanted.exp() * (wanted - found))[known].mean()
        level = (error.sum(1) / known.sum(1)).abs().mean()
        return huber + 0.1 * spectral - correlation + divergence + level
