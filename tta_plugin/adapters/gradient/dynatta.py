"""DynaTTA (Grover and Etemad 2025), with the frozen forecast as a window's embedding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...arrays import places, sum_by
from ...state import State
from ..protocol import require_positive
from ..weights import Arrays, Weights, uniform
from ..windows import Feedback, Task
from .tafas import TAFAS

HIDDEN = 128
SCORES = 256
RECENT = 360
BEST = 100
EPSILON = 1e-6


@dataclass(frozen=True, kw_only=True)
class DynaTTA(TAFAS):
    """TAFAS with a gain and a learning rate that follow three signals of a shift.

    The signals are the z-score of the base's error, and the distances of its forecasts from their recent
    and their best ones. The rate moves from ``lowest_rate`` to at most ``learning_rate``.
    """

    lowest_rate: float = 1e-4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "lowest_rate")

    def side_weights(self, length: int, generator: torch.Generator) -> tuple[Arrays, Arrays]:
        shared, own = super().side_weights(length, generator)
        shared |= {
            "sensor": uniform(generator, HIDDEN, 3),
            "sensor_bias": uniform(generator, HIDDEN, bound=3**-0.5),
        }
        return shared, own | {"readout": uniform(generator, HIDDEN)}

    def initial_weights(self, task: Task, generator: torch.Generator) -> tuple[Arrays, Arrays]:
        shared, own = super().initial_weights(task, generator)
        shared |= {
            "kept.signals": torch.zeros(3),
            "kept.past_signals": torch.full((SCORES, 3), torch.nan),
            "kept.errors": torch.full((SCORES,), torch.nan),
            "kept.rate": torch.tensor(self.lowest_rate),
        }
        # Each stored forecast is followed by its weight and its rank; the lowest ranks are dropped.
        stores = {"kept.recent": RECENT, "kept.best": BEST}
        return shared, own | {name: torch.zeros(size, task.horizon + 2) for name, size in stores.items()}

    def gain(self, weights: Weights) -> Tensor:
        hidden = (weights.linear("sensor", weights.kept("signals")) + weights["sensor_bias"]).relu()
        return weights["gain"] + weights["readout"] @ hidden[:, None]

    def rate(self, state: State, batch: Feedback) -> float:
        """Read the signals from this batch, store its windows, and move the rate."""
        windows = int(batch.group[-1]) + 1
        counts = sum_by(batch.group, batch.revealed.sum(1), windows)
        error = sum_by(batch.group, batch.residual.square().sum(1), windows) / counts.clamp(min=1)
        share = counts / (batch.task.horizon * sum_by(batch.group, batch.usable.long(), windows)).clamp(min=1)
        matured = error[batch.group[batch.due].unique()]
        state["kept.errors"] = torch.cat([state["kept.errors"], matured])[-SCORES:]
        newest = matured if len(matured) else state["kept.errors"][-1:]
        distances = [_distance(state[name], batch) for name in ("kept.recent", "kept.best")]
        state["kept.signals"] = signals = torch.stack(
            [_z_score(newest, state["kept.errors"]).mean(), *distances]
        )
        state["kept.past_signals"] = torch.cat([state["kept.past_signals"], signals[None]])[-SCORES:]

        weight = (share / (error + EPSILON))[batch.group] * batch.usable
        updates = state["adam.steps"]
        _store(state["kept.recent"], batch, weight, rank=1 + updates + (1 + batch.group) / (2 * windows))
        _store(state["kept.best"], batch, weight * batch.due, rank=weight * batch.due)
        shift = _z_score(signals, state["kept.past_signals"]).sum().sigmoid()
        warmed = (updates / batch.task.horizon).clamp(max=1)
        target = self.lowest_rate + warmed * (self.learning_rate - self.lowest_rate) * shift
        return float(state["kept.rate"].lerp_(target, 0.1))


def _z_score(values: Tensor, past: Tensor) -> Tensor:
    mean = past.nanmean(0)
    return ((values - mean) / ((past - mean).square().nanmean(0).sqrt() + 1e-3)).nan_to_num()


def _distance(store: Tensor, batch: Feedback) -> Tensor:
    """The mean distance of the batch's forecasts from their series' weighted mean; 0 with none stored."""
    slots, index = batch.slot.unique(return_inverse=True)
    forecasts = store[slots, :, :-2]
    weight = store[slots, :, -2:-1]
    centre = (forecasts * weight).sum(1) / weight.sum(1)
    return (batch.frozen - centre[index]).norm(dim=1)[batch.usable].nanmean().nan_to_num()


def _store(store: Tensor, batch: Feedback, weight: Tensor, rank: Tensor) -> None:
    slots, index = batch.slot.unique(return_inverse=True)
    place = places(index)
    added = store.new_zeros(len(slots), int(place.max()) + 1, store.shape[2])
    added[index, place] = torch.cat([batch.frozen, weight[:, None], rank[:, None]], 1)
    joined = torch.cat([store[slots], added], 1)
    store[slots] = joined.take_along_dim(joined[..., -1:].topk(store.shape[1], dim=1).indices, 1)
