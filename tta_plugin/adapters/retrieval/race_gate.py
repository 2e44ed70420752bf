"""RACE's gate: boosted trees that estimate whether a correction will lower a window's squared error."""

import json
import os
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...state import State, from_blob, to_blob
from ..windows import ERROR_LIMIT, Feedback, Task
from .library import append, empty_table, held
from .race_evidence import FEATURES, Neighbours

TREES = 200
DEPTHS = (2, 3, 4)
LEARNING_RATE = 0.05
ACCEPT_ALL = 0.0
REJECT_ALL = 2.0
CAUTION = 5.0
"""After a warm-up, rejecting must save this many standard errors: the guard already tempers mild losses."""


@dataclass(frozen=True)
class Gate:
    """A trained gate. Its features have no units, so it serves another base on the same domain."""

    trees: str = field(repr=False)
    """XGBoost's JSON; empty if the gate is constant."""
    threshold: float
    """The probability from which a correction is accepted."""

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def parse(cls, text: str | bytes) -> "Gate":
        return cls(**json.loads(text))

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(str(self))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Gate":
        try:
            return cls.parse(Path(path).read_bytes())
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path} does not hold a gate, as written by Gate.save.") from error

    def accepts(self, features: Tensor) -> Tensor:
        """``(rows,)``"""
        if self.threshold in (ACCEPT_ALL, REJECT_ALL):
            return torch.full((len(features),), self.threshold == ACCEPT_ALL, device=features.device)
        probability = _booster(self.trees).inplace_predict(features.cpu().numpy())
        return torch.as_tensor(probability >= self.threshold, device=features.device)


def start(gate: bool | Gate) -> dict[str, Tensor]:
    _xgboost()
    examples = empty_table(
        "examples", features=torch.zeros(FEATURES), gain=torch.zeros(()), cutoff=torch.tensor(0)
    )
    return examples | {
        "gate": _as_bytes(gate if isinstance(gate, Gate) else ""),
        "trained_at": torch.tensor(0),
    }


def current(state: State) -> Gate | None:
    return _parse(from_blob(state["gate"])) if len(state["gate"]) else None


def note(state: State, batch: Feedback, found: Neighbours, capacity: int) -> None:
    """Keep, for the windows that had neighbours, the features and what the correction would have gained."""
    correction = found.correction.clamp(-ERROR_LIMIT, ERROR_LIMIT) * batch.revealed
    gain = (batch.residual.square() - (batch.residual - correction).square()).mean(1)
    columns = {"features": found.features(), "gain": gain, "cutoff": batch.cutoff}
    rows = found.kept.any(1)
    append(state, "examples", capacity, {name: column[rows] for name, column in columns.items()})


def train_if_due(state: State, least: int, task: Task) -> None:
    """Train once there is enough evidence, and again whenever half as much is new."""
    added = int(state["examples.added"])
    trained = int(state["trained_at"])
    if added - trained >= max(least, min(trained, len(state["examples.gain"])) // 2):
        features, gain, cutoff = (
            held(state, "examples", name).roll(-added, 0).cpu().numpy()
            for name in ("features", "gain", "cutoff")
        )
        gate = train(features, gain, cutoff, task.horizon, CAUTION * task.warms_up)
        state["gate"] = _as_bytes(gate).to(state["gate"].device)
        state["trained_at"].fill_(added)


def train(
    features: np.ndarray, gain: np.ndarray, cutoff: np.ndarray, horizon: int, caution: float = 0.0
) -> Gate:
    """Fit on the first 60%, choose the depth on the next 20%, and the threshold on the rest."""
    xgboost = _xgboost()
    fit, select, calibrate = np.split(np.arange(len(gain)), [int(0.6 * len(gain)), int(0.8 * len(gain))])
    # A horizon is left out between the parts, where their targets overlap.
    fit, select = (
        part[np.abs(cutoff[part] - cutoff[later[0]]) >= horizon]
        for part, later in ((fit, select), (select, calibrate))
    )
    helps = gain > 0
    if not len(select) or len(set(helps[fit])) < 2:
        return Gate("", ACCEPT_ALL if _saving(gain, caution) < 0 else REJECT_ALL)

    def log_loss(booster: Any) -> float:
        probability = booster.inplace_predict(features[select])
        return float(-np.log(np.where(helps[select], probability, 1 - probability) + 1e-9).mean())

    examples = xgboost.DMatrix(features[fit], helps[fit], nthread=1)
    settings = {"objective": "binary:logistic", "eta": LEARNING_RATE, "nthread": 1}
    booster = min(
        (xgboost.train(settings | {"max_depth": depth}, examples, TREES) for depth in DEPTHS), key=log_loss
    )
    probability = booster.inplace_predict(features[calibrate])
    thresholds = [ACCEPT_ALL, *np.arange(5, 96, 2) / 100, REJECT_ALL]
    threshold = max(thresholds, key=lambda least: _saving(gain[calibrate][probability < least], caution))
    return Gate(booster.save_raw("json").decode(), float(threshold))


def _saving(rejected: np.ndarray, caution: float) -> float:
    """What rejecting corrections with these gains saves, less so many standard errors."""
    return float(-rejected.sum() - caution * np.linalg.norm(rejected))


def _as_bytes(gate: Gate | str) -> Tensor:
    return to_blob(str(gate).encode())


_parse = lru_cache(maxsize=4)(Gate.parse)


@lru_cache(maxsize=4)
def _booster(trees: str) -> Any:
    return _xgboost().Booster({"nthread": 1}, model_file=bytearray(trees.encode()))


def _xgboost() -> Any:
    try:
        import xgboost
    except ModuleNotFoundError as error:
        raise ImportError(
            'RACE\'s gate needs the race extra. In your clone of tta_plugin, run: pip install ".[race]". '
            "adapter='race-tf' needs none."
        ) from error
    return xgboost
