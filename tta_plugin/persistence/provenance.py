"""What a saved state knows of its base: its name, where it came from, and whether it is still the same."""

import inspect
import math
import os
from collections.abc import Mapping
from typing import Any

from ..backbones import Backbone
from ..backbones.recorded import Recorded
from .folder import StateError


def name_of(base: Any) -> str:
    if isinstance(base, str | os.PathLike):
        return os.fspath(base)
    return base.__name__ if inspect.isroutine(base) else type(base).__name__


def describe(base: Any, backbone: Backbone, fingerprint: Any) -> dict[str, Any]:
    source = backbone.source
    if isinstance(backbone, Recorded):
        source = "recorded"
    elif isinstance(base, str | os.PathLike):
        source = os.path.abspath(base) if os.path.isdir(base) else os.fspath(base)
    return {"name": name_of(base), "source": source, "fingerprint": fingerprint}


def source_of(saved: Mapping[str, Any]) -> str:
    if saved["source"] is None:
        raise StateError(f"The state holds no weights: pass its base, a {saved['name']}, as base=...")
    return str(saved["source"])


def has_changed(header: Mapping[str, Any], backbone: Backbone, refuse: bool) -> bool:
    stream = header["stream"]
    if not stream or _same(
        header["base"]["fingerprint"], backbone.fingerprint(stream["context_length"], stream["channels"])
    ):
        return False
    if refuse:
        raise StateError(
            f"The base is not the {header['base']['name']} whose errors this state has learned. Pass that "
            "one or, after retraining, on_base_change='keep_history'."
        )
    return True


def _same(saved: list[Any], found: list[Any]) -> bool:
    """Text must agree exactly, and numbers as far as rounding on another machine allows."""
    return len(saved) == len(found) and all(
        a == b
        or (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-6))
        for a, b in zip(saved, found, strict=True)
    )
