"""A predictor to a folder and back: its arguments, what identifies its base, and its stream."""

import inspect
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from . import store
from .plain import from_plain, to_plain
from .recorded import Recorded
from .snapshot import snapshot
from .store import StateError

if TYPE_CHECKING:
    from ..predictor import TTAPredictor

P = TypeVar("P", bound="TTAPredictor")
LOADED = ""
"""Among the revisions that a predictor knows by folder, the key of the one that it came from."""


def name_of(base: Any) -> str:
    if isinstance(base, str | os.PathLike):
        return os.fspath(base)
    return base.__name__ if inspect.isroutine(base) else type(base).__name__


def save(predictor: "TTAPredictor", folder: Path, overwrite: bool) -> None:
    arrays, stream = ({}, {}) if predictor._stream is None else snapshot(predictor._stream)
    settings, grid = predictor.settings, predictor._reader.grid
    arguments = predictor._arguments | {
        "adapter": settings.adapters,
        "freq": grid and grid.freq,
        "quantile_levels": settings.quantile_levels,
        **{f"{kind}_covariates": getattr(predictor._reader, kind) for kind in ("past", "future", "static")},
    }
    header = {"base": _describe_base(predictor), "arguments": to_plain(arguments), "stream": stream}
    place, known = str(folder.resolve()), predictor._revisions
    replaces = None if overwrite else known.get(place) or known.get(LOADED, "")
    predictor._revisions = known | {place: store.write(folder, arrays, header, replaces)}


def load(kind: type[P], folder: Path, base: Any, on_base_change: str, arguments: dict[str, Any]) -> P:
    if on_base_change not in ("error", "keep_history"):
        raise ValueError(f"on_base_change must be 'error' or 'keep_history', not {on_base_change!r}.")
    arrays, header = store.read(folder)
    saved = header["base"]
    if base is None and saved["source"] is None:
        raise StateError(f"The state holds no weights: pass its base, a {saved['name']}, as base=...")
    kept = {name: from_plain(value) for name, value in header["arguments"].items() if name not in arguments}
    predictor = kind(saved["source"] if base is None else base, **kept, **arguments)
    stream = header["stream"]
    found = stream and predictor._backbone.fingerprint(stream["context_length"], stream["channels"])
    changed = bool(stream) and not _same(saved["fingerprint"], found)
    if changed and on_base_change == "error":
        raise StateError(
            f"The base is not the {saved['name']} whose errors this state has learned. Pass that one or, "
            "after retraining, on_base_change='keep_history'."
        )
    predictor._revisions = {LOADED: header["revision"]}
    return predictor._restore(arrays, stream, history_only=changed)


def _describe_base(predictor: "TTAPredictor") -> dict[str, Any]:
    base, stream, source = predictor.base, predictor._stream, None
    if isinstance(predictor._backbone, Recorded):
        source = "recorded"
    elif isinstance(base, str | os.PathLike):
        source = os.path.abspath(base) if os.path.isdir(base) else os.fspath(base)
    return {
        "name": name_of(base),
        "source": source or predictor._backbone.source,
        "fingerprint": stream and stream.base.fingerprint,
    }


def _same(saved: list[Any], found: list[Any]) -> bool:
    """Text must agree exactly, and numbers as far as rounding on another machine allows."""
    return len(saved) == len(found) and all(
        a == b
        or (isinstance(a, float) and isinstance(b, float) and math.isclose(a, b, rel_tol=1e-4, abs_tol=1e-6))
        for a, b in zip(saved, found, strict=True)
    )
