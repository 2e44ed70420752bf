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
from .migrations import Arrays, by_component, migrate, saved_experts, version_of, with_sources
from .plain import as_text, from_plain, is_same, to_plain

HISTORY = ("index", "store", "history", "covariate", "expiry")
"""The kinds of component that depend on neither the base nor the adapters."""
OWNED = ("adapter", "schedule", "pending")
"""The kinds of component that an expert has."""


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
        "presets": list(stream.settings.presets),
        "channels": stream.base.channels,
        "warms_up": stream.warms_up,
        "zone": stream.store.zone,
        "covariates": to_plain(asdict(stream.store.kept)),
        "series": [key and [to_plain(key.id), key.channel] for key in stream.store.index.keys],
        "components": components,
    }


def restore(
    stream: Stream, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any], history_only: bool = False
) -> None:
    """Fill a new stream from a snapshot. With ``history_only``, each series warms up again."""
    identity = _identity(stream)
    for name in ("frequency", "history_length") if history_only else identity:
        if header[name] != identity[name]:
            made, given = (
                Grid(*side[name]) if name == "frequency" else side[name] for side in (header, identity)
            )
            raise StateError(f"The state was made with {name} = {made}, but this predictor has {given}.")
    saved = {name: Arrays() for name in header["components"]} | by_component(arrays)
    index = stream.store.index
    index.set_keys([key and SeriesKey(from_plain(key[0]), key[1]) for key in header["series"]])
    stream.store.zone = header["zone"]
    if history_only:
        for name, component in stream.components.items():
            if name.partition(":")[0] in HISTORY and name in saved:
                _restore(stream, name, component, saved[name], header["components"][name])
        stream.grow()
        stream.restart()
        return

    was_called = _match_experts(stream, header)
    for name, component in stream.components.items():
        kind, _, owner = name.partition(":")
        if kind in OWNED and owner in was_called and was_called[owner] is None:
            continue
        old_name = f"{kind}:{was_called[owner]}" if kind in OWNED and owner in was_called else name
        if old_name not in header["components"]:
            raise StateError(f"The state lacks its component {old_name!r}.")
        own = saved[old_name]
        if name in ("guard", "pending:review"):
            own = with_sources(own, saved_experts(header), list(was_called.values()))
        _restore(stream, name, component, own, header["components"][old_name])
    stream.grow()
    for expert in stream.experts:
        if was_called[expert.name] is None and len(index.started):
            expert.study(index.started)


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
    forms = {key: form_of(array) for key, array in blank.items()}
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
    tensors = {key: torch.as_tensor(array, device=stream.base.device) for key, array in arrays.items()}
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
        "prediction_length": task.horizon,
        "frequency": [stream.store.grid.unit, stream.store.grid.size],
        "context_length": task.context_length,
        "season_length": task.season,
        "history_length": stream.settings.history_length,
        "quantile_levels": list(task.levels),
    }
