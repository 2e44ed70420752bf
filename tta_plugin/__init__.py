"""Test-time adaptation for frozen forecasters that never sees the future."""

from .adapters import DBCM, Adapter, Analogs, HistoryRidge, ResidualRidge
from .backtest import BacktestResult, backtest
from .io.store import StateError
from .predictor import TTAPredictor

__all__ = [
    "DBCM",
    "Adapter",
    "Analogs",
    "BacktestResult",
    "HistoryRidge",
    "ResidualRidge",
    "StateError",
    "TTAPredictor",
    "backtest",
]
