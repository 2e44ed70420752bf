"""From the ``base`` and ``model`` arguments to named backbones."""

import inspect
import os
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

from ..config import MOST_BASES, require_count
from ..data.columns import Columns
from ..data.tables import is_table
from . import as_backbone, loaded, model_names
from .protocol import Backbone
from .recorded import Recorded, recorded_models


@dataclass(frozen=True)
class NamedBase:
    name: str
    backbone: Backbone
    given: Any
    """What the user passed for it, which may hold other models too."""
    place: int
    """The position of that in the user's list or dict."""
    model: str | None


def named_bases(
    base: Any, model: str | Sequence[str] | None, columns: Columns, taken: Collection[str]
) -> list[NamedBase]:
    """One for each item of ``base`` or, where an item holds models, for each of them that ``model`` names.

    The names differ from each other and from those ``taken``.
    """
    keys = list(base) if isinstance(base, Mapping) else []
    items = (
        list(base.values()) if keys else list(base) if isinstance(base, list | tuple | Mapping) else [base]
    )
    wanted = [] if model is None else [model] if isinstance(model, str) else list(dict.fromkeys(model))
    require_count("The number of bases", len(items), most=MOST_BASES)
    for key in keys:
        if not isinstance(key, str) or key in taken:
            raise ValueError(f"A base cannot be named {key!r}: use text other than {sorted(taken)}.")

    found = []
    for place, item in enumerate(items):
        opened = item if _is_recorded(item) else loaded(item)
        chosen: Sequence[str | None] = wanted
        if len(items) > 1:
            chosen = [name for name in wanted if _holds(opened, name, columns)]
        for name in chosen or [None]:
            backbone = _backbone(opened, name, columns)
            name = name or _only_model(opened, columns)
            label = keys[place] if keys and len(chosen) < 2 else name or _short_name(item, backbone)
            found.append(NamedBase(label, backbone, item, place, name))
    if unknown := [name for name in wanted if name not in {each.model for each in found}]:
        raise ValueError(f"No base holds the models {unknown}.")
    require_count("The number of bases", len(found), most=MOST_BASES)
    return _numbered(found, taken) if len(found) > 1 else found


def handed_in(table: Any, bases: Sequence[NamedBase], columns: Columns) -> dict[str, Backbone]:
    """The bases that a frame of forecasts stands in for, by name.

    Among several, they are those whose model or name it has columns for. Failing that, it stands in for the
    first recorded base, or else for the first.
    """
    if len(bases) > 1:
        held = recorded_models(table, columns)
        named = {each.name: each.model if each.model in held else each.name for each in bases}
        if found := {name: Recorded(table, columns, model) for name, model in named.items() if model in held}:
            return dict(found)
    recorded = [each for each in bases if isinstance(each.backbone, Recorded)]
    first = (recorded or bases)[0]
    return {first.name: Recorded(table, columns, first.model if recorded else None)}


def name_of(base: Any) -> str:
    if isinstance(base, str | os.PathLike):
        return os.fspath(base)
    return base.__name__ if inspect.isroutine(base) else type(base).__name__


def _is_recorded(base: Any) -> bool:
    return is_table(base) or (isinstance(base, str) and base == "recorded")


def _backbone(base: Any, model: str | None, columns: Columns) -> Backbone:
    if _is_recorded(base):
        return Recorded(None if isinstance(base, str) else base, columns, model)
    return as_backbone(base, model)


def _models(base: Any, columns: Columns) -> list[str]:
    return recorded_models(base, columns) if is_table(base) else model_names(base)


def _holds(base: Any, model: str, columns: Columns) -> bool:
    return isinstance(base, str) or model in _models(base, columns)  # "recorded" may be handed any


def _only_model(base: Any, columns: Columns) -> str | None:
    """Its name, if the base holds one model.

    A recorded one needs none, as a later frame may name it otherwise.
    """
    return None if _is_recorded(base) else next(iter(_models(base, columns)), None)


def _short_name(base: Any, backbone: Backbone) -> str:
    if isinstance(backbone, Recorded):
        return backbone.model if backbone.model not in (None, "mean") else "recorded"  # type: ignore[return-value]
    source = name_of(base) if isinstance(base, str | os.PathLike) else backbone.source
    return PurePath(os.path.abspath(source)).name if source else name_of(base)


def _numbered(bases: list[NamedBase], taken: Collection[str]) -> list[NamedBase]:
    counts = Counter([*taken, *(each.name for each in bases)])
    return [
        replace(each, name=f"{each.name} {place + 1}") if counts[each.name] > 1 else each
        for place, each in enumerate(bases)
    ]
