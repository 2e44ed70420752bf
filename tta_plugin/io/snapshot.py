"""A stream as named arrays and a JSON-ready header."""

from collections.abc import Mapping
from dataclasses import asdict, is_dataclass
from typing import Any

import numpy as np
import torch

from ..state import State
from ..stream.feed import SeriesKey
from ..stream.loop import Stream
from ..stream.schedule import Schedule
from .grid import Grid


def snapshot(stream: Stream, grid: Grid) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    arrays = {
        f"{part}/{name}": array.cpu().numpy().copy()
        for part, state in _states(stream).items()
        for name, array in state.arrays.items()
    }
    header = _identity(stream) | {
        "grid": [grid.unit, grid.size],
        "channels": stream.base.channels,
        "series": [key and list(key) for key in stream.memory.roster.keys],
        "schedules": [asdict(schedule) for schedule in stream.corrector.schedules],
    }
    return arrays, header


def restore(stream: Stream, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> None:
    """Fill a new stream from a snapshot."""
    for name, value in _identity(stream).items():
        if header[name] != value:
            raise ValueError(
                f"The state was made with {name} = {header[name]}, but this predictor has {value}."
            )
    for part, state in _states(stream).items():
        for name in state.arrays:
            if f"{part}/{name}" not in arrays:
                raise ValueError(f"The state lacks the array {part}/{name}.")
            state[name] = torch.tensor(arrays[f"{part}/{name}"], device=stream.base.device)
    stream.memory.roster.restore([key and SeriesKey(_hashable(key[0]), key[1]) for key in header["series"]])
    stream.corrector.schedules = [Schedule(**schedule) for schedule in header["schedules"]]


def _states(stream: Stream) -> dict[str, State]:
    return stream.states() | {"pending": stream.memory.ledger.rows}


def _identity(stream: Stream) -> dict[str, Any]:
    """What a predictor must share with the one whose state it takes."""
    task = stream.task
    return {
        "horizon": task.horizon,
        "context_length": task.context_length,
        "season": task.season,
        "history_length": stream.memory.history.length,
        "levels": list(task.levels),
        "adapters": [adapter.describe(task) for adapter in stream.settings.adapters],
        "adapter settings": [repr(adapter) for adapter in stream.settings.adapters if is_dataclass(adapter)],
    }


def _hashable(id: Any) -> Any:
    return tuple(map(_hashable, id)) if isinstance(id, list) else id
