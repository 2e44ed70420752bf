"""How what earlier releases saved becomes what this one holds.

Each component of a stream has a version, which is one more than the number of its ``MIGRATIONS``. After
them, arrays that a component has gained start afresh. An adapter brings its own ``version`` and ``migrate``.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ..adapters import Adapter
from ..arrays import NEVER, triangle
from ..combine import trust
from ..combine.guard import WIDTH_SOURCES
from ..combine.record import Blocks
from ..data.covariates import SPELLED
from ..stream.experts import expert_names
from .folder import StateError
from .plain import kind_of

Arrays = dict[str, np.ndarray]

FORMAT_1_BLEND = [
    {"type": "HistoryRidge", "settings": {"penalty": 10.0, "pooling": 30.0, "half_life": 16000.0}},
    {"type": "ResidualRidge", "settings": {"penalty": 10.0, "pooling": 30.0, "half_life": 16000.0}},
    {"type": "Analogs", "settings": {"seasons": 700, "neighbours": 32, "sharpness": 2.5}},
]


def _rows_to_cells(arrays: Arrays) -> Arrays:
    """Version 1 of a buffer gave all series rows of one width."""
    values = arrays.pop("values")
    width = values.shape[1]
    room = width * (arrays["end"] > NEVER)
    return arrays | {
        "cells": values.ravel(),
        "used": np.array(values.size),
        "start": width * np.arange(len(values)),
        "room": room,
    }


def _more_statuses(arrays: Arrays) -> Arrays:
    """Version 2 of the metrics also counts ``break`` and ``losing``."""
    counts = np.pad(arrays["counts"], ((0, 0), (0, 2)))
    return arrays | {"counts": counts, "total counts": np.pad(arrays["total counts"], (0, 2))}


def _more_terms(arrays: Arrays) -> Arrays:
    """Version 3 of the metrics also sums what ``sql`` and ``bias`` need. The bias starts afresh."""
    sums = arrays["sums"]
    pinball = sums[..., 3:4]
    return arrays | {"sums": np.concatenate([sums, pinball, 0 * pinball, 0 * pinball], -1)}


def _spelled_labels(name: str) -> Callable[[Arrays], Arrays]:
    """Labels such as "True" and "7" had the code of their text. Now they have that of their value."""
    values = {float(zlib.crc32(text.encode())): float(value) for text, value in SPELLED.items()}

    def migrate(arrays: Arrays) -> Arrays:
        codes = arrays[name].copy()
        spelled = np.isin(codes, list(values))
        codes[spelled] = [values[code] for code in codes[spelled]]
        return arrays | {name: codes}

    return migrate


MIGRATIONS: dict[str, list[Callable[[Arrays], Arrays]]] = {
    "history": [_rows_to_cells],
    "covariate": [_rows_to_cells, _spelled_labels("cells")],
    "store": [_spelled_labels("static")],
    "metrics": [_more_statuses, _more_terms],
    "scales": [dict],  # version 2 has the regime, which is found when the series is next measured
}
"""By the kind of component: the steps from version 1 on."""


def by_component(arrays: Mapping[str, np.ndarray]) -> dict[str, Arrays]:
    """Split keys ``component/array``. An adapter's array and a covariate may have a slash in their names."""
    parts: dict[str, Arrays] = {}
    for key, array in arrays.items():
        part, _, name = key.partition("/") if key.startswith("adapter") else key.rpartition("/")
        parts.setdefault(part, {})[name] = array
    return parts


def saved_experts(header: Mapping[str, Any]) -> list[str]:
    """The names under which a snapshot holds its experts."""
    return expert_names([kind_of(adapter) for adapter in header["adapter"]])


def version_of(component: str) -> int:
    return 1 + len(MIGRATIONS.get(component.partition(":")[0], ()))


def migrate(component: str, arrays: Arrays, version: int, adapter: Adapter | None) -> Arrays:
    current = version_of(component) if adapter is None else adapter.version
    if version > current:
        raise StateError(
            f"The state has version {version} of {component!r}, newer than this code's {current}."
        )
    arrays = dict(arrays)
    for step in range(version, current):
        if adapter is None:
            arrays = MIGRATIONS[component.partition(":")[0]][step - 1](arrays)
        else:
            arrays = adapter.migrate(arrays, step)
    return arrays


def with_sources(arrays: Arrays, saved: Sequence[str], experts: Sequence[str | None]) -> Arrays:
    """The guard's arrays with their columns in the order of ``experts``, and zeros for a ``None``."""
    if list(saved) == list(experts):
        return arrays
    further = len(WIDTH_SOURCES) + 2  # the sums also have a target and a count
    order = np.array([-1 if name is None else saved.index(name) for name in experts], int)
    order = np.append(order, len(saved) + np.arange(further))
    old, new = (triangle(size + further, torch.device("cpu")) for size in (len(saved), len(experts)))
    row = order[new.row.numpy()]
    column = order[new.column.numpy()]
    entries = np.where((row < 0) | (column < 0), -1, old.place.numpy()[row, column])
    places = dict.fromkeys(("sums", "pooled_sums"), entries) | dict.fromkeys(
        ("fit", "pooled_fit", "offers"), order[:-2]
    )
    return arrays | {
        name: np.where(place < 0, 0, arrays[name][..., place])
        for name, place in places.items()
        if name in arrays
    }


def upgrade_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 saved the members of ``"blend"`` in place of its name."""
    adapters = list(arguments["adapter"])
    for start in range(len(adapters)):
        if adapters[start : start + len(FORMAT_1_BLEND)] == FORMAT_1_BLEND:
            adapters[start : start + len(FORMAT_1_BLEND)] = ["blend"]
    return {**arguments, "adapter": adapters}


def upgrade(arrays: Mapping[str, np.ndarray], header: Mapping[str, Any]) -> tuple[Arrays, dict[str, Any]]:
    """A snapshot of any format as one with named components. Format 1 named its arrays by position."""
    if "components" in header:
        return dict(arrays), {"lead_time": 0, **header}
    try:
        parts = _format_1_components(by_component(arrays), header)
    except KeyError as error:
        raise StateError(f"The state lacks its part {error}.") from None
    components: dict[str, dict[str, Any]] = {name: {"version": 1} for name in parts}
    for name, adapter in zip(saved_experts(header), header["adapter"], strict=True):
        if adapter["type"] == "custom":  # it may have reshaped its arrays, from forms that were not saved
            components[f"adapter:{name}"]["began_as"] = dict.fromkeys(parts[f"adapter:{name}"])
    presets = [name for name in upgrade_arguments(header)["adapter"] if isinstance(name, str)]
    flat = {f"{part}/{name}": array for part, own in parts.items() for name, array in own.items()}
    return flat, {**header, "lead_time": 0, "components": components, "presets": presets}


def _format_1_components(old: dict[str, Arrays], header: Mapping[str, Any]) -> dict[str, Arrays]:
    roster = old["roster"]
    history = old["history"]
    known = roster["known"]

    def taken(arrays: Arrays, *names: str) -> Arrays:
        return {name: arrays[name] for name in names}

    # Its count of silence could run ahead of the clocks, so it is believed only as far as they bear it out.
    heard = roster["age"] - np.minimum(roster["age"] - roster["heard"], known.max(initial=NEVER) - known)
    frontier = roster["frontier"] if roster["frontier"] > known.max(initial=NEVER) else np.array(NEVER)
    no = np.zeros(len(known), bool)
    parts = {
        "index": taken(roster, "group", "channel", "multivariate", "phase", "hash", "started", "known")
        | {"frontier": frontier, "reported": no},
        "expiry": {"age": roster["age"], "expired": np.array(0), "heard": heard}
        | {"counted": np.full(len(known), NEVER), "progress": np.zeros_like(known)},
        "store": {
            "static": old["static"]["values"],
            "negative_since": history["negative_since"],
            "fractional_since": np.where((history["values"] % 1 > 0).any(1), history["first"], -NEVER),
            "runs_late": no.copy(),
        },
        "history": taken(history, "values", "origin", "first", "end"),
        "scales": taken(history, "loc", "scale", "season", "observations", "scaled_at"),
        "cache": old["latest"],
        "metrics": old["tally"],
        **{name: old[name] for name in ("guard", "coherence", "error_size", "calibration")},
        **{name.replace(" ", ":", 1): own for name, own in old.items() if name.startswith("covariate ")},
    }
    scored = old["scores windows"]
    usable = np.asarray(~np.isnan(scored["issued"][..., -1]).all(1))
    unread = np.zeros_like(scored["slot"])
    scored = scored | {"usable": usable, "leads_seen": unread, "visible": unread}
    parts["pending:metrics"] = old["scores"] | _with_progress(scored, history)
    experts = saved_experts(header)
    for place, (name, schedule) in enumerate(zip([*experts, "review"], header["schedules"], strict=True)):
        parts[f"schedule:{name}"] = {
            key: np.array(schedule[key]) for key in ("opens", "closes", "learned", "batch")
        }
        if place < len(experts):
            parts[f"adapter:{name}"] = old.get(f"adapter{place}", {})
        if f"learner{place}" in old:
            parts[f"pending:{name}"] = old[f"learner{place}"] | _with_progress(
                old[f"learner{place} windows"], history
            )
    reviewed = parts["pending:review"]
    judged = reviewed["quantiles"][
        ..., [header["quantile_levels"].index(level) for level in trust.JUDGED_LEVELS]
    ]
    reviewed |= {
        "mean": np.zeros_like(reviewed["frozen"]),
        "base": judged - judged[..., 1:2],  # not saved: taken as the same shape about the frozen mean
        "calibrated": judged,
        "final": judged,
    }
    return parts | {"trust": _full_trust(roster["started"])}


def _full_trust(started: np.ndarray) -> Arrays:
    """Format 1 issued its corrections in full, and its series are no newcomers."""
    record = trust.Trust(Blocks(1, 0, torch.device("cpu"))).record
    record.grow(len(started))
    record["sums"][started, ..., trust.WINDOWS] = trust.PROBATION
    record["fit"].fill_(1)
    record["is_fitted"][started] = True
    return {name: array.numpy() for name, array in record.export().items()}


def _with_progress(windows: Arrays, history: Arrays) -> Arrays:
    """Pending windows of format 1, with the leads that have passed and still have no actual."""
    slot = windows["slot"][:, None]
    lead = np.arange(windows["frozen"].shape[1])
    column = windows["cutoff"][:, None] + 1 + lead - history["origin"][slot]
    actual = history["values"][slot, column.clip(0, history["values"].shape[1] - 1)]
    missing = np.isnan(actual) & (lead < (windows["leads_seen"] * windows["usable"])[:, None])
    return windows | {
        "missing": missing,
        "overdue": np.zeros(len(slot), bool),
        "delay": np.zeros_like(windows["slot"]),
    }
