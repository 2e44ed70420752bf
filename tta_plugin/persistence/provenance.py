"""What a saved state knows of its bases: their names, where they came from, and whether they are the same."""

import math
import os
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from .. import backbones
from ..backbones.recorded import Recorded
from ..backbones.several import NamedBase, name_of
from ..stream.stream import Stream
from .folder import StateError
from .lineage import Lineage

Entry = Mapping[str, Any]
"""What is saved of one base."""


def describe(given: Any, bases: Sequence[NamedBase], stream: Stream | None) -> list[dict[str, Any]]:
    """``given`` is the user's ``base`` argument."""
    entries = []
    for base in bases:
        entry: dict[str, Any] = {"name": base.name, "kind": name_of(base.given), "place": base.place}
        entry["key"] = list(given)[base.place] if isinstance(given, Mapping) else None
        entry |= _origin(base)
        if stream is not None:
            runner = stream.bases.runners[base.name]
            entry |= {"fingerprint": runner.fingerprint, "context_length": runner.context_length}
        entries.append(entry)
    return entries


def saved_bases(header: Mapping[str, Any]) -> list[Entry]:
    """Format 1 had one base, whose name was its kind."""
    if "bases" in header:
        return list(header["bases"])
    entry = header["base"] | {"kind": header["base"]["name"], "name": header["arguments"].get("model")}
    return [entry | {"place": 0, "key": None, "context_length": header["stream"].get("context_length")}]


def reloaded(entries: Sequence[Entry]) -> Any:
    """The ``base`` argument again, from the names, hub ids and folders that were saved."""
    items = list({entry["place"]: entry for entry in entries}.values())
    if items[0]["key"] is not None:
        return {entry["key"]: _reloaded(entry) for entry in items}
    return [_reloaded(entry) for entry in items] if len(items) > 1 else _reloaded(items[0])


def lineage(entries: Sequence[Entry], bases: Sequence[NamedBase], channels: int, refuse: bool) -> Lineage:
    """Match the bases with the saved ones: by name and weights, then by weights, and then by name alone.

    With ``refuse``, it is an error if a base was retrained, or if none is left.
    """
    alone = len(entries) == len(bases) == 1

    @cache
    def is_same(new: int, old: int) -> bool:
        backbone = bases[new].backbone
        entry = entries[old]
        length = entry["context_length"]
        if alone:
            return _same(entry["fingerprint"], backbone.fingerprint(length, channels))
        try:
            found = backbone.fingerprint(length, channels)
        except Exception:  # it is failing, or takes another length
            found = None
        if found is None or entry["fingerprint"] is None:
            return bool(bases[new].name == entry["name"] and (backbone.context_length or length) == length)
        return _same(entry["fingerprint"], found)

    def has_name(new: int, old: int) -> bool:
        return alone or bases[new].name == entries[old]["name"]

    def is_renamed(new: int, old: int) -> bool:
        """All recorded bases have one fingerprint, so among several only their names tell them apart."""
        return is_same(new, old) and (len(entries) == 1 or not isinstance(bases[new].backbone, Recorded))

    origins: list[int | None] = [None] * len(bases)
    for matches in (lambda new, old: has_name(new, old) and is_same(new, old), is_renamed, has_name):
        for new in range(len(bases)):
            if origins[new] is None:
                free = (old for old in range(len(entries)) if old not in origins)
                origins[new] = next((old for old in free if matches(new, old)), None)
    retrained = [old is not None and not is_same(new, old) for new, old in enumerate(origins)]
    found = Lineage(len(entries), tuple(origins), tuple(retrained))
    if refuse and (any(retrained) or not found.keeps_any):
        old = origins[retrained.index(True)] if any(retrained) else 0
        entry = entries[old or 0]
        which = f" {entry['name']!r}" if len(entries) > 1 else ""
        raise StateError(
            f"The base{which} is not the {entry['kind']} whose errors this state has learned. Pass that "
            "one or, after retraining, on_base_change='keep_history'."
        )
    return found


def _origin(base: NamedBase) -> dict[str, Any]:
    """A model object may know where it came from, but may have been tuned or cast since."""
    given = base.given
    backbone = base.backbone
    if isinstance(backbone, Recorded):
        return {"source": "recorded"}
    if isinstance(given, str | os.PathLike):
        return {"source": os.path.abspath(given) if os.path.isdir(given) else os.fspath(given)}
    if backbone.source is None:
        return {"source": None}
    placement = {"dtype": str(backbone.weight().dtype).removeprefix("torch."), "device": str(backbone.device)}
    return {"source": backbone.source, "placement": placement, "weights": backbone.digest()}


def _reloaded(entry: Entry) -> Any:
    advice = f"pass its base, a {entry['kind']}, as base=..."
    if entry["source"] is None:
        raise StateError(f"The state holds no weights: {advice}")
    if "placement" not in entry:
        return entry["source"]
    placement = dict(entry["placement"])
    device = torch.device(placement["device"])
    if (device.index or 0) >= torch.get_device_module(device).device_count():
        placement["device"] = "cpu"
    model = backbones.load(entry["source"], **placement)
    if backbones.as_backbone(model).digest() != entry["weights"]:
        raise StateError(
            f"The state's base had other weights than {entry['source']} has, as after fine-tuning: {advice}"
        )
    return model


def _same(saved: list[Any], found: list[Any]) -> bool:
    """Text must agree exactly, and numbers as far as rounding on another machine allows."""
    return len(saved) == len(found) and all(
        a == b
        or (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-6))
        for a, b in zip(saved, found, strict=True)
    )
