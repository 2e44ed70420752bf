"""What lies behind RACE's corrections."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ..adapters import RACE, Gate, race_gate
from ..adapters.windows import LABEL_BYTES
from ..arrays import NEVER
from ..state import State
from ..stream.loop import Stream


def neighbours(stream: Stream | None, ids: Sequence[Hashable] | None) -> pd.DataFrame:
    stream, race, state = _race(stream)
    memory, archive = stream.memory, stream.memory.archive
    slots = memory.roster.started if ids is None else memory.tensor(memory.roster.slots_of(ids)).long()
    slots = slots[memory.latest["cutoff"][slots] > NEVER]
    if race.neighbours is None or not len(slots) or not state["library.added"]:
        raise ValueError("RACE has retrieved no neighbours for these series yet.")
    windows = memory.windows(slots, memory.latest["cutoff"][slots], memory.history["end"][slots])
    found = race.evidence(state, replace(windows, frozen=windows.to_scale(memory.latest["base_mean"][slots])))
    row, column = found.distance.isfinite().nonzero().T
    record = found.records[row, column]
    origin = {name: state[f"library.{name}"][record].cpu().numpy() for name in ("label", "cutoff", "phase")}
    suggestion = found.aligned.nanmean(2) * found.size * windows._scale[:, None]
    return pd.DataFrame(
        {
            "series": [key.name for key in archive.keys(slots[row])],
            "neighbour": np.char.decode(origin["label"].view(f"S{LABEL_BYTES}")[:, 0], errors="ignore"),
            "neighbour_cutoff": archive.grid.stamps(origin["cutoff"], origin["phase"], archive.zone),
            "distance": found.distance[row, column].cpu().numpy(),
            "kept": found.kept[row, column].cpu().numpy(),
            "correction": suggestion[row, column].cpu().numpy(),
        }
    )


def gate(stream: Stream | None) -> Gate:
    _, race, state = _race(stream)
    found = race_gate.current(state) if race.gate else None
    if found is None:
        raise ValueError(f"RACE has no gate yet: it is trained from {race.least_evidence} matured windows.")
    return found


def _race(stream: Stream | None) -> tuple[Stream, RACE, State]:
    if stream is not None:
        for adapter, state in zip(stream.settings.adapters, stream.corrector.adapter_states, strict=True):
            if isinstance(adapter, RACE):
                return stream, adapter, state
    raise ValueError("This needs a predictor with adapter='race' or 'race-tf' that has made a forecast.")
