"""The loop's output."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np
import torch
from torch import Tensor

from ..arrays import NEVER
from ..backbones import Forecast
from ..state import State
from .settings import Settings


class Status(IntEnum):
    """Whether a forecast was adapted, or why not."""

    ADAPTED = 0
    ADAPTED_BUT_LAGGING = 1
    NO_GAIN_YET = 2
    SHORT_HISTORY = 3
    CONSTANT_HISTORY = 4
    BASE_FAILED = 5
    FROZEN = 6

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass(frozen=True)
class Issued:
    """Forecasts as issued, in raw units: ``(rows, horizon)`` or ``(rows, horizon, levels)``."""

    mean: Tensor
    quantiles: Tensor
    base_mean: Tensor
    base_quantiles: Tensor
    status: Tensor
    shares: Tensor | None = None
    """``(rows, adapters)``: their weights in the mean."""
    samples: Tensor | None = None


class Latest:
    """Each series' latest forecast, kept so that a retry returns it unchanged."""

    columns = ("mean", "quantiles", "base_mean", "base_quantiles", "status")

    def __init__(self, horizon: int, levels: int, device: torch.device) -> None:
        mean, quantiles = torch.zeros(horizon).double(), torch.zeros(horizon, levels).double()
        rows = dict(zip(self.columns, (mean, quantiles, mean, quantiles, torch.tensor(0)), strict=True))
        rows |= {"cutoff": torch.tensor(NEVER), "shown": torch.tensor(0), "revised": torch.tensor(False)}
        self.state = State(per_series=rows).to(device)

    def __getitem__(self, name: str) -> Tensor:
        return self.state[name]

    def store(self, slot: Tensor, cutoff: Tensor, shown: Tensor, issued: Issued) -> None:
        self["cutoff"].scatter_reduce_(0, slot, cutoff, "amax")
        rows = (cutoff == self["cutoff"][slot]).nonzero()[:, 0]
        for name in self.columns:
            self[name][slot[rows]] = getattr(issued, name)[rows]
        self["shown"][slot[rows]], self["revised"][slot[rows]] = shown[rows], False

    def holds(self, slot: Tensor, cutoff: Tensor, shown: Tensor) -> bool:
        """Whether all these forecasts were issued already, from the same input."""
        return bool(
            ((self["cutoff"][slot] == cutoff) & (self["shown"][slot] == shown) & ~self["revised"][slot]).all()
        )

    def came_from(self, slot: Tensor, base: Forecast) -> bool:
        """Whether the base's forecasts behind these were the same."""
        quantiles = base.mean[..., None] if base.quantiles is None else base.quantiles
        pairs = (("base_mean", base.mean), ("base_quantiles", quantiles))
        return all(self[name][slot].isclose(value, 0, 0, equal_nan=True).all() for name, value in pairs)

    def recall(self, slot: Tensor) -> Issued:
        return Issued(*(self[name][slot] for name in self.columns))


class Collector:
    """Gathers the forecasts of a feed's requests as NumPy arrays, at the levels that the user asked for."""

    def __init__(self, requests: int, settings: Settings) -> None:
        self.requests = requests
        self.levels = [settings.levels.index(level) for level in settings.quantile_levels]
        self.columns: dict[str, np.ndarray] = {}

    def __call__(self, rows: np.ndarray, issued: Issued) -> None:
        columns = vars(issued) | {
            "quantiles": issued.quantiles[..., self.levels],
            "base_quantiles": None,
            "shares": None,
        }
        for name, column in columns.items():
            if column is not None:
                array = column.cpu().numpy()
                if name not in self.columns:
                    self.columns[name] = np.empty((self.requests, *array.shape[1:]), array.dtype)
                self.columns[name][rows] = array
