"""NeuralForecast's HINT: an inner model whose draws are reconciled."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ..arrays import converted
from ..data.hierarchy import Links
from .protocol import Backbone, Contexts, Forecast, copy_traits


class Hint(Backbone):
    def __init__(self, hint: Any, inner: Any) -> None:
        """``inner`` is the backbone of its model."""
        copy_traits(inner, self)
        ids = list(inner.preparation.places)
        if len(ids) != len(hint.S):
            raise ValueError(
                "Pass the fitted NeuralForecast that holds this HINT: it knows the order of its series."
            )
        self.inner = inner
        self.joint = True
        self.channels = len(ids)
        self.hierarchy = _links(np.asarray(hint.S), ids)
        self.projection = torch.tensor(hint.SP, dtype=torch.float64)
        self.draws = hint.model.loss.num_samples

    def weights(self) -> Any:
        return self.inner.weights()

    def forecast(self, contexts: Contexts) -> Forecast:
        order = self.inner.preparation.order(contexts)
        contexts = contexts[order]
        grid = tuple((np.arange(self.draws) + 0.5) / self.draws)
        found = self.inner.forecast(replace(contexts, levels=grid))
        found = found.map(lambda column: converted(column, contexts.values))
        quantiles = None
        if found.quantiles is not None:
            # As in the library, each series and lead is drawn on its own from its fine grid of quantiles.
            picks = [
                np.random.default_rng(seed).integers(self.draws, size=found.quantiles.shape[1:])
                for seed in contexts.seed.tolist()
            ]
            draws = self._reconciled(found.quantiles.gather(2, order.new_tensor(np.stack(picks))))
            quantiles = draws.quantile(draws.new_tensor(contexts.levels), dim=2).movedim(0, 2)
        return Forecast(self._reconciled(found.mean), quantiles).map(lambda rows: rows[order.argsort()])

    def _reconciled(self, values: torch.Tensor) -> torch.Tensor:
        """``(rows, ...)``, by window and in the order of training."""
        by_window = values.reshape(-1, len(self.projection), values[0].numel())
        return (self.projection.to(values) @ by_window).view(values.shape)


def _links(sums: np.ndarray, ids: list[Any]) -> Links:
    """The library's summing matrix has the bottom series in its last rows."""
    totals = len(sums) - sums.shape[1]
    return tuple(
        (ids[totals + column], ids[row]) for row, column in zip(*sums[:totals].nonzero(), strict=True)
    )
