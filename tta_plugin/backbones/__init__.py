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
LIBRARIES: dict[str, tuple[str, set[str]]] = {
    "chronos": ("chronos", {"chronos_config", "adapter_config.json"}),
    "neuralforecast": ("neuralforecast", {"configuration.json", "configuration.pkl"}),
    "statsforecast": ("statsforecast", set()),  # these two are saved as pickles, which run any code
    "mlforecast": ("mlforecast", set()),
    "moirai": ("uni2ts", {"distr_output", "num_predict_token"}),
    "timesfm3": ("timesfm3", {"use_iterative_cpm_revin"}),
    "timesfm": ("timesfm", {"quantile_horizon_length"}),
    "tinytimemixer": ("tsfm_public", {"adaptive_patching_levels"}),
    "toto": ("toto2", {"num_variate_layers_per_group"}),
    "gluonts": ("gluonts", {"gluonts-config.json"}),
}
HOLD_MODELS = ("neuralforecast", "statsforecast", "mlforecast")
"""Their objects hold several models, which their modules list in ``models``."""
INSTALLED_APART = {"moirai": "uni2ts==2.0.0", "tinytimemixer": "granite-tsfm==0.3.12"}
"""These packages pin versions that the others refuse, but run without them."""


def as_backbone(base: Any, model: str | None = None) -> Backbone:
    """Wrap one base. ``model`` names one of several in a ``NeuralForecast`` or the like."""
    base = loaded(base)
    library = _library_of(base)
    if library in HOLD_MODELS:
        names = model_names(base)
        if model not in names and (model is not None or len(names) > 1):
            raise ValueError(
                f"Choose one of the models {names} with TTAPredictor(..., model=NAME), or several as a list."
            )
        return _module(library).wrap(base, model or names[0])
    if model is not None:
        raise ValueError(
            "model= chooses among the models of a NeuralForecast, StatsForecast or MLForecast, or of "
            "recorded forecasts."
        )
    if isinstance(base, Backbone):
        return base
    if library:
        return _module(library).wrap(base)
    if callable(base) and not isinstance(base, type) and "transformers" not in _packages(base):
        return FunctionBackbone(base)
    raise unsupported(
        base,
        "a Chronos pipeline; a NeuralForecast, StatsForecast or MLForecast; a Moirai, TimesFM, TinyTimeMixer "
        "or Toto model; a hub id or folder; a GluonTS predictor; a frame of recorded forecasts; a torch "
        "module or function; or 'seasonal-naive'",
    )


def loaded(base: Any) -> Any:
    """The model that a name, hub id or folder stands for. Anything else stays as it is."""
    return load(os.fspath(base)) if isinstance(base, str | os.PathLike) else base


def model_names(base: Any) -> list[str]:
    """The models that a loaded base holds, by the names of their forecast columns; none for most bases."""
    library = _library_of(base)
    return list(_module(library).models(base)) if library in HOLD_MODELS else []


def _packages(base: Any) -> set[str]:
    return {cls.__module__.partition(".")[0] for cls in type(base).__mro__}


def _library_of(base: Any) -> str:
    return next((name for name, (package, _) in LIBRARIES.items() if package in _packages(base)), "")


def unsupported(base: Any, expected: str) -> TypeError:
    kind = f"The class {base.__name__}" if isinstance(base, type) else f"A {type(base).__name__}"
    return TypeError(f"{kind} cannot be a base. Pass {expected}.")


def load(name: str, **placement: str) -> Any:
    """``placement`` is the ``dtype`` and ``device`` of a base that knew its own ``source``."""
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
            return _module(library).load(name, config, **placement)
    loadable = [library for library, (_, signs) in LIBRARIES.items() if signs]
    raise ValueError(f"{name!r} holds no saved model of {', '.join(loadable)}.")


def _module(library: str) -> ModuleType:
    try:
        return importlib.import_module(f"{__name__}.{library}")
    except ModuleNotFoundError as error:
        then = f" && pip install --no-deps {INSTALLED_APART[library]}" if library in INSTALLED_APART else ""
        raise ImportError(
            f"This base needs the {library} extra. "
            f'In your clone of tta_plugin, run: pip install ".[{library}]"{then}'
        ) from error
