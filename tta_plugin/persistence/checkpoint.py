"""A stream as named arrays and a JSON-ready header, and back."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from ..adapters import PRESETS
from ..data.grid import Grid
from ..data.panel import SeriesKey
from ..state import State, form_of
from ..stream.stream import Stream
from .folder import StateError
from .levels import at_levels
from .lineage import Lineage
from .migrations import Arrays, by_component, migrate, saved_experts, version_of, with_sources
from .plain import as_text, from_plain, is_same, to_plain

HISTORY = ("index", "store", "history", "covariate", "expiry")
"""The kinds of component that depend on neither the base nor the adapters."""
OWNED = ("adapter", "schedule", "pending")
"""The kinds of component that an expert has."""
ADDED = ("dependence",)
"""The components that earlier states lack. They start afresh."""
BY_BASE = ("metrics", "pending:metrics", "standings", "pending:standings")
"""The components that have columns for each base, besides the guard's."""


def snapshot(stream: Stream) -> tuple[Arrays, dict[str, Any]]:
    """Some arrays share the stream's memory, so copy or write them before its next call."""
    arrays = Arrays()
    components: dict[str, dict[str, Any]] = {}
    for name, component in stream.components.items():
        arrays |= {
            f"{name}/{key}": array.cpu().contiguous().numpy() for key, array in component.export().items()
        }
        components[name] = {"version": version_of(name)}
    for expert in stream.experts:
        # An adapter may reshape its arrays as it learns. Those are checked by the form that they began in.
        held = expert.state.export()
        reshaped = {key: form for key, form in expert.forms.items() if not _fits(form_of(held[key]), form)}
        components[f"adapter:{expert.name}"] = {"version": expert.adapter.version, "began_as": reshaped}
    return arrays, _identity(stream) | {
        "adapter": to_plain(stream.settings.adapters),
        "quantile_levels": list(stream.task.levels),
        "presets": list(stream.settings.presets),
        "channels": stream.bases.first.channels,
        "bases": list(stream.bases.several),
        "warms_up": stream.warms_up,
        "zone": stream.store.zone,
        "covariates": to_plain(asdict(stream.store.kept)),
        "series": [key and [to_plain(key.id), key.channel] for key in stream.store.index.keys],
        "components": components,
    }


def restore(
    stream: Stream,
    arrays: Mapping[str, np.ndarray],
    header: Mapping[str, Any],
    lineage: Lineage | None = None,
) -> None:
    """Fill a new stream from a snapshot. Without a ``lineage``, it must have the same bases.

    If none of the saved bases is left, it takes only the history, and each series warms up again.
    """
    identity = _identity(stream)
    if lineage is None:
        identity["bases"] = list(stream.bases.several)
        lineage = Lineage.unchanged(len(stream.bases.runners))
    if not lineage.keeps_any:
        identity = {name: identity[name] for name in ("frequency", "history_length")}
    elif lineage.kept[0] != 0:  # it is the first base's
        del identity["context_length"]
    for name, given in identity.items():
        if (made := header.get(name, [])) != given:
            made, given = (Grid(*side) if name == "frequency" else side for side in (made, given))
            raise StateError(f"The state was made with {name} = {made}, but this predictor has {given}.")
    saved = {name: Arrays() for name in header["components"]} | by_component(arrays)
    if lineage.keeps_any:
        saved = at_levels(saved, tuple(header["quantile_levels"]), stream.task.levels)
    stream.store.index.set_keys([key and SeriesKey(from_plain(key[0]), key[1]) for key in header["series"]])
    stream.store.zone = header["zone"]
    for name, component in stream.components.items():
        # Another base may need another covariate, which starts empty.
        if name.partition(":")[0] in HISTORY and (name in saved or lineage.is_unchanged):
            _restore(stream, name, component, *_saved_as(name, saved, header))
    stream.grow()
    if lineage.keeps_any:
        _restore_learned(stream, saved, header, lineage)
    else:
        stream.restart()


def _restore_learned(
    stream: Stream, saved: Mapping[str, Arrays], header: Mapping[str, Any], lineage: Lineage
) -> None:
    started = stream.store.index.started
    lost_leader = stream.store.tensor(lineage.lost_leader(saved.get("standings"), len(header["series"])))[
        started
    ]
    was_called = _match_experts(stream, header)
    for expert in stream.experts:
        # What an adapter knows of errors is of no use once their base is gone, and the first base shapes its
        # task.
        errors_are_void = lineage.origins[0] != 0 or (len(started) > 0 and bool(lost_leader.all()))
        if header["context_length"] != stream.task.context_length or (
            expert.pending is not None and errors_are_void
        ):
            was_called[expert.name] = None

    saved_bases = header.get("bases", [])
    sources = list(was_called.values())
    if stream.bases.several:
        sources += [saved_bases[old] if saved_bases and old is not None else None for old in lineage.kept]
    for name, component in stream.components.items():
        kind, _, owner = name.partition(":")
        is_owned = kind in OWNED and owner in was_called
        if (
            kind in HISTORY
            or (is_owned and was_called[owner] is None)
            or (name in ADDED and name not in saved)
        ):
            continue
        if name in BY_BASE and not lineage.is_unchanged:
            _rearrange(stream, name, saved, header, lineage)
            continue
        own, entry = _saved_as(f"{kind}:{was_called[owner]}" if is_owned else name, saved, header)
        if name in ("guard", "pending:review"):
            own = with_sources(own, [*saved_experts(header), *saved_bases], sources)
        elif is_owned and kind == "pending" and not lineage.is_unchanged:
            own = lineage.pending(own)
        _restore(stream, name, component, own, entry)
    stream.grow()

    if not lineage.is_unchanged:
        stream.cache["revised"].fill_(True)
        orphans = started[lost_leader]
        stream.unreviewed.clear(orphans)
        for expert in stream.experts:
            if expert.pending is not None and len(orphans):
                expert.pending.clear(orphans)
                expert.forget(orphans)
    for expert in stream.experts:
        if was_called[expert.name] is None and len(started):
            expert.study(started)


def _rearrange(
    stream: Stream, name: str, saved: Mapping[str, Arrays], header: Mapping[str, Any], lineage: Lineage
) -> None:
    """Restore a component that has columns by base. The forecasts that waited for it are not scored."""
    component = stream.components[name]
    if name == "metrics":
        own, entry = _saved_as(name, saved, header)
        _restore(stream, name, component, lineage.metrics(own), entry)
    elif name == "standings":
        blank = {key: array.cpu().numpy() for key, array in component.export().items()}
        _restore(
            stream, name, component, lineage.standings(saved.get(name), blank), {"version": version_of(name)}
        )


def _saved_as(name: str, saved: Mapping[str, Arrays], header: Mapping[str, Any]) -> tuple[Arrays, Any]:
    """A component's arrays, and its entry in the header."""
    if name not in header["components"]:
        raise StateError(f"The state lacks its component {name!r}.")
    return saved[name], header["components"][name]


def _match_experts(stream: Stream, header: Mapping[str, Any]) -> dict[str, str | None]:
    """Each expert's name in the saved state; ``None`` for a member that its preset has gained since."""
    unmatched = dict(zip(saved_experts(header), header["adapter"], strict=True))
    may_be_new = [member for preset in header["presets"] for member in PRESETS.get(preset, ())]
    was_called: dict[str, str | None] = {}
    for expert in stream.experts:
        name = next((name for name, saved in unmatched.items() if is_same(saved, expert.adapter)), None)
        if name is not None:
            del unmatched[name]
        if name is not None or any(expert.adapter is member for member in may_be_new):
            was_called[expert.name] = name
    if unmatched or len(was_called) < len(stream.experts):
        raise StateError(
            f"The state was made with adapter = {as_text(header['adapter'])}, but this predictor has "
            f"{as_text(to_plain(stream.settings.adapters))}."
        )
    return was_called


def _restore(stream: Stream, name: str, component: State, arrays: Arrays, entry: Mapping[str, Any]) -> None:
    """Migrate one component's arrays, check them against those that it starts with, and hand them over."""
    slots = len(stream.store.index.keys)
    adapter = next((each.adapter for each in stream.experts if each.state is component), None)
    blank = component.export()
    forms = {
        key: form_of(array[:0] if key in component.initial_rows else array) for key, array in blank.items()
    }
    if entry["version"] != (version_of(name) if adapter is None else adapter.version):
        arrays = migrate(name, arrays, entry["version"], adapter)
        entry = {}
        lengths = [len(array) for key, array in arrays.items() if key in component.initial_rows]
        component.grow(max([slots, *lengths]))
        arrays = {key: array.cpu().numpy() for key, array in component.export().items()} | arrays
    if differing := sorted(set(arrays) ^ set(blank)):
        verb = "has an unknown" if differing[0] in arrays else "lacks the"
        raise StateError(
            f"The state {verb} array {differing[0]!r} of {name!r}. A component that changes its arrays needs "
            "a new version."
        )
    tensors = {key: torch.as_tensor(array, device=stream.store.device) for key, array in arrays.items()}
    for key, form in forms.items():
        found = entry.get("began_as", {}).get(key, form_of(tensors[key]))
        if found is None and key in component.initial_rows:  # unknown, but a series' row must fit in any case
            found = [form[0], *tensors[key].shape]
        too_short = key in component.initial_rows and tensors[key].shape[:1] < (slots,)
        if too_short or not (found is None or _fits(found, form)):
            rows = "any" if key not in component.initial_rows else slots
            wanted = [form[0], rows, *form[2:]] if form[1:2] == [0] else form
            raise StateError(
                f"The array {key!r} of {name!r} was saved with type and shape {found}, not {wanted}."
            )
    component.restore(tensors)


def _fits(found: list[Any], form: list[Any]) -> bool:
    """An array that starts with no rows may have any number."""
    if form[1:2] == [0] and len(found) > 1:
        return [found[0], 0, *found[2:]] == form
    return found == form


def _identity(stream: Stream) -> dict[str, Any]:
    """What a predictor must share with the one whose state it takes."""
    task = stream.task
    return {
        "prediction_length": task.prediction_length,
        "lead_time": task.lead_time,
        "frequency": [stream.store.grid.unit, stream.store.grid.size],
        "context_length": task.context_length,
        "season_length": task.season,
        "history_length": stream.settings.history_length,
    }
