"""A stream as named arrays and a JSON-ready header."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from ..grid import Grid
from ..keys import SeriesKey
from ..state import State
from ..stream.loop import Stream
from ..stream.schedule import Schedule
from .plain import from_plain, to_plain
from .store import StateError

HISTORY = ("roster", "history", "static", "covariate")
"""The parts that depend on neither the base nor the adapters."""


def snapshot(stream: Stream) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The arrays share the stream's memory, which no later call changes."""
    archive = stream.memory.archive
    arrays = {
        f"{part}/{name}": array.cpu().contiguous().numpy()
        for part, state in _states(stream).items()
        for name, array in state.arrays.items()
    }
    header = _identity(stream) | {
        "channels": stream.base.channels,
        "zone": archive.zone,
        "covariates": to_plain(asdict(archive.covariates)),
        "series": [key and [to_plain(key.id), key.channel] for key in stream.memory.roster.keys],
        "schedules": [asdict(schedule) for schedule in stream.corrector.schedules],
    }
    return arrays, header


def restore(
    stream: Stream, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any], history_only: bool = False
) -> None:
    """Fill a new stream from a snapshot. With ``history_only``, each series warms up again."""
    identity = _identity(stream)
    for name in ("frequency", "history_length") if history_only else identity:
        if header[name] != identity[name]:
            made, given = (_readable(name, side[name]) for side in (header, identity))
            raise StateError(f"The state was made with {name} = {made}, but this predictor has {given}.")
    for part, state in _states(stream).items():
        held = all(f"{part}/{name}" in arrays for name in state.arrays)
        if not (held or history_only):
            raise StateError(f"The state lacks arrays of its part {part!r}.")
        if held and (part.startswith(HISTORY) or not history_only):
            for name in state.arrays:
                state[name] = torch.as_tensor(arrays[f"{part}/{name}"], device=stream.base.device)
    roster = stream.memory.roster
    roster.restore([key and SeriesKey(from_plain(key[0]), key[1]) for key in header["series"]])
    stream.memory.archive.zone = header["zone"]
    if history_only:
        stream.restart()
    else:
        stream.corrector.schedules = [Schedule(**schedule) for schedule in header["schedules"]]


def _readable(name: str, value: Any) -> str:
    if name != "adapter":
        return str(Grid(*value) if name == "frequency" else value)
    return str([adapter.get("name") or from_plain(adapter) for adapter in value])


def _states(stream: Stream) -> dict[str, State]:
    return stream.states() | {
        f"{name} windows": each.table() for name, each in stream.corrector.ledgers().items()
    }


def _identity(stream: Stream) -> dict[str, Any]:
    """What a predictor must share with the one whose state it takes."""
    task, grid = stream.task, stream.memory.archive.grid
    return {
        "prediction_length": task.horizon,
        "frequency": [grid.unit, grid.size],
        "context_length": task.context_length,
        "season_length": task.season,
        "history_length": stream.settings.history_length,
        "quantile_levels": list(task.levels),
        "adapter": to_plain(stream.settings.adapters),
    }
