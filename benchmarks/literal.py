"""DBCM's Algorithm 1 as printed, with the paper's revised scoring: the baseline for accuracy and speed.

Its scores are not causal: the later steps of a window come from weights that saw values after its origin.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from tta_plugin.adapters.batching import dominant_period


class Calibration(nn.Module):
    def __init__(self, length: int, channels: int, rank: int = 8) -> None:
        super().__init__()
        zeros = {"mix": (channels, channels), "shared": (length, length), "up": (channels, length, rank)}
        zeros |= {"bias": (channels,), "gate": (length, length), "gate_bias": (length, 1)}
        for name, shape in zeros.items():
            setattr(self, name, nn.Parameter(torch.zeros(shape)))
        self.down = nn.Parameter((2 * torch.rand(channels, rank, length) - 1) / length**0.5)
        self.gain = nn.Parameter(torch.full((channels,), 0.01))

    def forward(self, values: Tensor) -> Tensor:
        """``(windows, time, channels)``"""
        mixed = values + values @ self.mix
        own = torch.einsum("ctr,brc->btc", self.up, torch.einsum("crt,btc->brc", self.down, mixed))
        change = self.shared @ mixed + own + self.bias
        return values + self.gain.tanh() * change * (1 + (self.gate @ mixed + self.gate_bias).sigmoid())


def algorithm_1(
    base: Callable[[Tensor], Tensor], values: np.ndarray, test_start: int, context_length: int, horizon: int
) -> dict[str, float]:
    """The MSE from ``test_start`` on of ``(channels, time)``, as the paper scores it and before revision."""
    torch.manual_seed(0)
    series = torch.tensor(values[:, test_start - context_length :]).float().T
    contexts, targets = series.unfold(0, context_length + horizon, 1).mT.split([context_length, horizon], 1)
    before, after = Calibration(context_length, len(values)), Calibration(horizon, len(values))
    optimiser = torch.optim.Adam([*before.parameters(), *after.parameters()], 1e-3)

    def forecast(batch: slice) -> Tensor:
        return after(base(before(contexts[batch])))

    def train(errors: Tensor) -> None:
        optimiser.zero_grad()
        errors.square().mean().backward(inputs=optimiser.param_groups[0]["params"])
        optimiser.step()

    start, waiting, totals = 0, list[slice](), torch.zeros(2, dtype=torch.float64)
    while start < len(contexts):
        stop = min(start + dominant_period(contexts[start].T) + 1, len(contexts))
        batch = slice(start, stop)
        revealed = torch.arange(horizon) < torch.arange(stop - start - 1, -1, -1)[:, None]
        old = forecast(batch)
        if revealed.any():
            train((old - targets[batch])[revealed])
        waiting.append(batch)
        while waiting[0].stop + horizon <= stop:
            train(forecast(matured := waiting.pop(0)) - targets[matured])
        with torch.no_grad():
            keeps_old = revealed | (torch.arange(start, stop) == stop - 1)[:, None]
            scored = torch.stack([old.where(keeps_old[..., None], forecast(batch)), old])
            totals += (scored - targets[batch]).square().flatten(1).sum(1)
        start = stop
    return dict(zip(("revised", "as issued"), (totals / targets.numel()).tolist(), strict=True))
