"""Test-time adaptation for frozen forecasters that never sees the future."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .adapters import (
        COSA,
        DBCM,
        PETSA,
        RACE,
        RAF,
        TAFAS,
        Adapter,
        Analogs,
        CoRe,
        DynaTTA,
        Gate,
        HistoryRidge,
        Network,
        ResidualRidge,
    )
    from .backtesting import backtest
    from .diagnostics.reasons import plot_forecast
    from .diagnostics.result import BacktestResult
    from .persistence.folder import StateError
    from .predictor import TTAPredictor

__all__ = [
    "COSA",
    "DBCM",
    "PETSA",
    "RACE",
    "RAF",
    "TAFAS",
    "Adapter",
    "Analogs",
    "BacktestResult",
    "CoRe",
    "DynaTTA",
    "Gate",
    "HistoryRidge",
    "Network",
    "ResidualRidge",
    "StateError",
    "TTAPredictor",
    "backtest",
    "plot_forecast",
]

_HOMES = {
    "BacktestResult": "diagnostics.result",
    "StateError": "persistence.folder",
    "TTAPredictor": "predictor",
    "backtest": "backtesting",
    "plot_forecast": "diagnostics.reasons",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that the command line answers ``--help`` without loading torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES.get(name, 'adapters')}"), name)


def __dir__() -> list[str]:
    return __all__
