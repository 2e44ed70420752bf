"""What lies behind RACE's corrections."""

from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from ..adapters import RACE, Gate
from ..adapters.retrieval import race_gate
from ..adapters.windows import LABEL_BYTES
from ..arrays import NEVER
from ..backbones import Forecast
from ..combine.chain import normalise
from ..stream.assessment import assess
from ..stream.experts import Expert
from ..stream.stream import Stream


def neighbours(stream: Stream | None, ids: Sequence[Hashable] | None) -> pd.DataFrame:
    stream, race, expert = _race(stream)
    state = expert.state
    store = stream.store
    slots = store.index.started if ids is None else store.tensor(store.index.slots_of(ids)).long()
    slots = slots[stream.cache["cutoff"][slots] > NEVER]
    if race.neighbours is None or not len(slots) or not state["library.added"]:
        raise ValueError("RACE has retrieved no neighbours for these series yet.")
    windows = store.windows(slots, stream.cache["cutoff"][slots], store.history["end"][slots])
    issued = stream.cache.recall(windows)
    base = Forecast(issued.base_mean, issued.base_quantiles)
    frozen = normalise(windows, base, *assess(store, windows, base))
    found = race.evidence(state, expert.own(frozen.windows))
    row, column = found.distance.isfinite().nonzero().T
    record = found.records[row, column]
    origin = {name: state[f"library.{name}"][record].cpu().numpy() for name in ("label", "cutoff", "phase")}
    suggestion = found.aligned.nanmean(2) * found.size * windows.scale[:, None]
    return pd.DataFrame(
        {
            "series": [key.name for key in store.keys(slots[row])],
            "neighbour": np.char.decode(origin["label"].view(f"S{LABEL_BYTES}")[:, 0], errors="ignore"),
            "neighbour_cutoff": store.grid.stamps(origin["cutoff"], origin["phase"], store.zone),
            "distance": found.distance[row, column].cpu().numpy(),
            "kept": found.kept[row, column].cpu().numpy(),
            "correction": suggestion[row, column].cpu().numpy(),
        }
    )


def gate(stream: Stream | None) -> Gate:
    _, race, expert = _race(stream)
    found = race_gate.current(expert.state) if race.gate else None
    if found is None:
        raise ValueError(f"RACE has no gate yet: it is trained from {race.least_evidence} matured windows.")
    return found


def _race(stream: Stream | None) -> tuple[Stream, RACE, Expert]:
    if stream is not None:
        for expert in stream.experts:
            if isinstance(expert.adapter, RACE):
                return stream, expert.adapter, expert
    raise ValueError("This needs a predictor with adapter='race' or 'race-tf' that has made a forecast.")
