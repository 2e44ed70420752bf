"""The DBCM paper's linear backbone."""

import numpy as np
import torch
from torch import Tensor


class OLS(torch.nn.Module):
    """One ridge map for all channels, from the centred context and its deviation to the centred target."""

    def __init__(self, train: np.ndarray, context_length: int, prediction_length: int) -> None:
        super().__init__()
        self.context_length, self.prediction_length = context_length, prediction_length
        # Solved in float64: centred contexts lack a rank, and float32 would ruin the input gradients.
        gram, cross = 1e-6 * torch.eye(context_length + 1, dtype=torch.float64), 0
        for series in torch.tensor(train):
            windows = series.unfold(0, context_length + prediction_length, 1)
            features, level = self._features(windows[:, :context_length])
            gram, cross = (
                gram + features.T @ features,
                cross + features.T @ (windows[:, context_length:] - level),
            )
        self.register_buffer("weight", torch.linalg.solve(gram, cross).float())

    def forward(self, context: Tensor) -> Tensor:
        features, level = self._features(context.transpose(1, 2))
        return (features @ self.weight + level).transpose(1, 2)

    @staticmethod
    def _features(context: Tensor) -> tuple[Tensor, Tensor]:
        """As in the paper, no gradient flows through the mean or the deviation."""
        level = context.mean(-1, keepdim=True).detach()
        deviation = (context.var(-1, keepdim=True, correction=0) + 1e-5).sqrt().detach()
        return torch.cat([context - level, deviation], -1), level
