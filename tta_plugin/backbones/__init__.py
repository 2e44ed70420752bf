"""Frozen forecasters behind one protocol. A library is imported only when its model is used."""

import importlib
import json
import os
from pathlib import Path
from types import ModuleType
from typing import Any

from .function import FunctionBackbone
from .protocol import Backbone, Contexts, Forecast
from .seasonal import SeasonalNaive

__all__ = ["Backbone", "Contexts", "Forecast", "as_backbone"]

# Our module and extra -> the package that defines the models, and what marks a saved one:
# a file in its folder, or a key in its config.json.
LIBRARIES = {
    "chronos": ("chronos", {"chronos_config"}),
    "neuralforecast": ("neuralforecast", {"configuration.json", "configuration.pkl"}),
    "moirai": ("uni2ts", {"distr_output", "num_predict_token"}),
    "timesfm": ("timesfm", {"quantile_horizon_length"}),
    "toto": ("toto2", {"num_variate_layers_per_group"}),
    "gluonts": ("gluonts", {"gluonts-config.json"}),
}


def as_backbone(base: Any, model: str | None = None) -> Backbone:
    """Wrap whatever was passed as ``base``. ``model`` names one of several in a ``NeuralForecast``."""
    if isinstance(base, str | os.PathLike):
        base = _load(os.fspath(base))
    packages = {cls.__module__.partition(".")[0] for cls in type(base).__mro__}
    library = next((name for name, (package, _) in LIBRARIES.items() if package in packages), None)
    if library == "neuralforecast":
        return _module(library).wrap(base, model)
    if model is not None:
        raise ValueError("model= chooses among the models of a NeuralForecast or of recorded forecasts.")
    if isinstance(base, Backbone):
        return base
    if library is not None:
        return _module(library).wrap(base)
    if callable(base) and not isinstance(base, type) and "transformers" not in packages:
        return FunctionBackbone(base)
    raise unsupported(
        base,
        "a Chronos pipeline; a NeuralForecast, Moirai, TimesFM or Toto model; a hub id or folder; a GluonTS "
        "predictor; a frame of recorded forecasts; a torch module or function; or 'seasonal-naive'",
    )


def unsupported(base: Any, expected: str) -> TypeError:
    kind = f"The class {base.__name__}" if isinstance(base, type) else f"A {type(base).__name__}"
    return TypeError(f"{kind} cannot be a base. Pass {expected}.")


def _load(name: str) -> Any:
    if name == "seasonal-naive":
        return SeasonalNaive()
    if os.path.isdir(name):
        marks = set(os.listdir(name))
        config_file = Path(name, "config.json")
    elif name.count("/") == 1 and not name.startswith((".", "/")):
        from huggingface_hub import hf_hub_download

        try:
            marks = set()
            config_file = Path(hf_hub_download(name, "config.json"))
        except (OSError, ValueError) as error:
            raise ValueError(f"{name!r} is neither a folder nor a model that the hub could serve.") from error
    else:
        raise ValueError(
            f"Unknown base {name!r}: expected 'seasonal-naive', 'recorded', a hub id or a folder."
        )
    config = json.loads(config_file.read_bytes()) if config_file.exists() else {}
    for library, (_, signs) in LIBRARIES.items():
        if signs & {*marks, *config}:
            return _module(library).load(name, config)
    raise ValueError(f"{name!r} holds no saved model of {', '.join(LIBRARIES)}.")


def _module(library: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{library}")
    except ModuleNotFoundError as error:
        then = " && pip install --no-deps uni2ts==2.0.0" if library == "moirai" else ""
        raise ImportError(
            f"This base needs the {library} extra{' and Python 3.12 or later' * (library == 'toto')}. "
            f'In your clone of tta_plugin, run: pip install ".[{library}]"{then}'
        ) from error
