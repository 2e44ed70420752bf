"""The optimiser of one round of training."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adam import adam


class AdamW:
    """It calls torch's function. Torch's class imports its compiler, which adds a second to a cron job."""

    def __init__(self, weights: Sequence[Tensor], decay: float) -> None:
        self.decay = decay
        self.moments = {
            weight: (
                torch.zeros_like(weight),
                torch.zeros_like(weight),
                torch.zeros((), device=weight.device),
            )
            for weight in weights
        }

    def step(self, rate: float) -> None:
        """Move the weights that have a gradient."""
        weights = [weight for weight in self.moments if weight.grad is not None]
        if weights:
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            means, squares, counts = map(
                list, zip(*(self.moments[weight] for weight in weights), strict=True)
            )
            adam(
                weights, gradients, means, squares, [], counts, fused=True, amsgrad=False, maximize=False,
                lr=rate, beta1=0.9, beta2=0.999, eps=1e-5, weight_decay=self.decay,
                decoupled_weight_decay=True,
            )  # fmt: skip

    def zero_grad(self) -> None:
        for weight in self.moments:
            weight.grad = None


def scheduled(rate: float, step: int, steps: int) -> float:
    """A rate that rises quickly and then falls to zero."""
    return rate * min((step + 1) / 10, 1 - step / steps)
