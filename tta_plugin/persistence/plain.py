"""Ids, arguments and adapters as JSON values and back. Reading never imports what a file names."""

import hashlib
import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from datetime import date, datetime
from enum import Enum
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd
import torch

from ..adapters import BUILT_IN, Adapter, Gate
from .folder import StateError

TEXT_TYPES: dict[str, tuple[type, Callable[[str], Any]]] = {
    "time": (datetime, pd.Timestamp),
    "date": (date, date.fromisoformat),
    "uuid": (UUID, UUID),
    "gate": (Gate, Gate.parse),
}


def to_plain(value: Any, lossy: bool = False) -> Any:
    """With ``lossy``, what cannot be saved becomes a description that serves to compare it."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple | list):
        return [to_plain(item, lossy) for item in value]
    if isinstance(value, Mapping):
        return {str(name): to_plain(item, lossy) for name, item in value.items()}
    if isinstance(value, Adapter):
        name = type(value).__name__
        kind = {"type": name} if BUILT_IN.get(name) is type(value) else {"type": "custom", "name": name}
        return kind | {"settings": to_plain(_settings(value), lossy=True)}
    for name, (text_type, _) in TEXT_TYPES.items():
        if isinstance(value, text_type):
            return {"type": name, "text": str(value)}
    if lossy:
        return _description(value)
    raise TypeError(f"{value!r} cannot be saved: use text, numbers, dates, UUIDs or tuples of them.")


def from_plain(value: Any) -> Any:
    """Lists come back as tuples."""
    if isinstance(value, list):
        return tuple(map(from_plain, value))
    if not isinstance(value, dict):
        return value
    kind = value.get("type")
    if kind is None:
        return {name: from_plain(item) for name, item in value.items()}
    if kind in TEXT_TYPES:
        return TEXT_TYPES[kind][1](value["text"])
    if kind not in BUILT_IN:
        raise StateError(f"The state uses your own adapter {kind_of(value)}: pass it again as adapter=...")
    require_known(value["settings"], BUILT_IN[kind])
    return BUILT_IN[kind](**from_plain(value["settings"]))


def require_known(options: Mapping[str, Any], kind: type) -> None:
    if unknown := set(options) - set(inspect.signature(kind).parameters):
        raise StateError(
            f"The state gives {kind.__name__} the options {sorted(unknown)}, which this version of "
            "tta_plugin does not have. Upgrade tta_plugin."
        )


def kind_of(adapter: Mapping[str, Any]) -> str:
    return str(adapter.get("name", adapter["type"]))


def is_same(saved: Any, value: Any) -> bool:
    """Whether a plain value stands for this one. An option that it lacks counts as its default."""
    if not isinstance(value, Adapter):
        return _canonical(saved) == _canonical(to_plain(value, lossy=True))
    if not isinstance(saved, dict) or "type" not in saved or kind_of(saved) != type(value).__name__:
        return False
    if "settings" not in saved:  # format 1 has none for a user's adapter
        return True
    parameters = inspect.signature(type(value)).parameters
    defaults = {name: each.default for name, each in parameters.items() if each.default is not each.empty}
    was = to_plain(defaults, lossy=True) | saved["settings"]
    return all(is_same(was[name], setting) for name, setting in _settings(value).items() if name in was)


def as_text(value: Any) -> str:
    """A plain adapter as its constructor's call, for messages."""
    if isinstance(value, list):
        return f"[{', '.join(map(as_text, value))}]"
    if not isinstance(value, dict) or "type" not in value:
        return repr(value)
    settings = (f"{name}={as_text(each)}" for name, each in value.get("settings", {}).items())
    return f"{kind_of(value)}({', '.join(settings)})"


def _settings(adapter: Adapter) -> dict[str, Any]:
    """Its constructor's arguments if it keeps them under their names, and else all of its attributes."""
    if is_dataclass(adapter):
        return {field.name: getattr(adapter, field.name) for field in fields(adapter) if field.init}
    attributes = {name.lstrip("_"): value for name, value in vars(adapter).items()}
    names = inspect.signature(type(adapter)).parameters
    if all(name in attributes for name in names):
        return {name: attributes[name] for name in names}
    return attributes


def _description(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray) and value.dtype != object:
        return f"array {hashlib.sha256(value.tobytes()).hexdigest()[:12]}"
    if isinstance(value, set | frozenset):
        return sorted(map(_canonical, to_plain(list(value), lossy=True)))
    if isinstance(value, Enum | range | slice):
        return repr(value)
    if is_dataclass(value) and not isinstance(value, type):
        return to_plain({field.name: getattr(value, field.name) for field in fields(value)}, lossy=True)
    return getattr(value, "__name__", type(value).__name__)


def _canonical(plain: Any) -> str:
    """Text in which 1 equals 1.0, and NaN itself."""
    return json.dumps(json.loads(json.dumps(plain), parse_int=float), sort_keys=True)
