"""Ids, arguments and adapters as JSON values and back. Reading never imports what a file names."""

from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from datetime import date, datetime
from typing import Any
from uuid import UUID

import numpy as np
import pandas as pd

from ..adapters import BUILT_IN, Adapter, Gate
from .store import StateError

TEXT_TYPES: dict[str, tuple[type, Callable[[str], Any]]] = {
    "time": (datetime, pd.Timestamp),
    "date": (date, date.fromisoformat),
    "uuid": (UUID, UUID),
    "gate": (Gate, Gate.parse),
}


def to_plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, tuple | list):
        return [to_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {name: to_plain(item) for name, item in value.items()}
    if isinstance(value, Adapter):
        kind = type(value)
        if BUILT_IN.get(kind.__name__) is kind and is_dataclass(value):
            settings = {field.name: getattr(value, field.name) for field in fields(value)}
            return {"type": kind.__name__, "settings": to_plain(settings)}
        return {"type": "custom", "name": kind.__name__}
    for name, (kind, _) in TEXT_TYPES.items():
        if isinstance(value, kind):
            return {"type": name, "text": str(value)}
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
        raise StateError(f"The state uses your own adapter {value.get('name')}: pass it again as adapter=...")
    return BUILT_IN[kind](**from_plain(value["settings"]))
