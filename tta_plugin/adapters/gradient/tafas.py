"""TAFAS (Kim et al. 2025)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..calibrator import Calibrator
from ..weights import Arrays, Weights
from ..windows import Windows


@dataclass(frozen=True, kw_only=True)
class TAFAS(Calibrator):
    """A ``Calibrator`` with ``C(z) = z + tanh(gain_c) * (W_c z + b_c)``. ``shared`` keeps one ``W``."""

    shared: bool = False

    def side_weights(self, length: int, generator: torch.Generator) -> tuple[Arrays, Arrays]:
        matrix = {"map": torch.zeros(length, length)}
        bias = {"bias": torch.zeros(length)}
        return (matrix, bias) if self.shared else ({}, matrix | bias)

    def change(self, weights: Weights, values: Tensor, windows: Windows) -> Tensor:
        return self.gain(weights).tanh() * (weights.linear("map", values) + weights["bias"])

    def gain(self, weights: Weights) -> Tensor:
        return weights["gain"]
