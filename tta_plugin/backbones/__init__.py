"""Frozen forecasters behind one protocol. A library is imported only when its model is used."""

import importlib
import os
from typing import Any

from .function import FunctionBackbone
from .protocol import Backbone, Contexts, Forecast
from .seasonal import SeasonalNaive

__all__ = ["Backbone", "Contexts", "Forecast", "as_backbone"]

# The package that defines a model's class -> the name of our module and extra for it.
LIBRARIES = {"chronos": "chronos"}


def as_backbone(base: Any) -> Backbone:
    """Wrap whatever was passed as ``base``."""
    if isinstance(base, Backbone):
        return base
    if isinstance(base, str | os.PathLike):
        name = os.fspath(base)
        if name == "seasonal-naive":
            return SeasonalNaive()
        if "/" not in name and not os.path.isdir(name):
            raise ValueError(f"Unknown base {name!r}: expected 'seasonal-naive', a hub id or a folder.")
        return _wrap("chronos", name)
    for cls in type(base).__mro__:
        package = cls.__module__.partition(".")[0]
        if package in LIBRARIES:
            return _wrap(package, base)
    if callable(base) and not isinstance(base, type):
        return FunctionBackbone(base)
    raise TypeError(
        f"A {type(base).__name__} cannot be a base. Pass a Chronos pipeline or its hub id, "
        "a torch module or function, or 'seasonal-naive'."
    )


def _wrap(package: str, base: Any) -> Backbone:
    extra = LIBRARIES[package]
    try:
        importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise ImportError(
            f'This base needs the {extra} extra. In your clone of tta_plugin, run: pip install ".[{extra}]"'
        ) from error
    return importlib.import_module(f"{__name__}.{extra}").wrap(base)
