"""Ways to correct a frozen forecast, behind one protocol."""

from collections.abc import Sequence

from ..state import State
from .analogs import Analogs
from .dbcm import DBCM
from .protocol import Adapter, Proposal
from .ridge import HistoryRidge, ResidualRidge
from .windows import Feedback, Task, Windows

__all__ = [
    "DBCM",
    "Adapter",
    "Analogs",
    "Feedback",
    "HistoryRidge",
    "Proposal",
    "ResidualRidge",
    "State",
    "Task",
    "Windows",
]

AdapterChoice = str | Adapter | Sequence[str | Adapter]

BUILT_IN: dict[str, type[Adapter]] = {
    kind.__name__: kind for kind in (Analogs, DBCM, HistoryRidge, ResidualRidge)
}
"""The classes that a saved state may name."""

PRESETS: dict[str, tuple[Adapter, ...]] = {
    "blend": (HistoryRidge(), ResidualRidge(), Analogs()),
    "dbcm": (DBCM(),),
    "ridge": (ResidualRidge(),),
    "none": (),
}


def as_adapters(choice: AdapterChoice) -> tuple[Adapter, ...]:
    """The adapters that a name, an object or a list of either stands for."""
    if isinstance(choice, Adapter):
        return (choice,)
    if isinstance(choice, str):
        if choice not in PRESETS:
            raise ValueError(f"Unknown adapter {choice!r}: choose from {list(PRESETS)}.")
        return PRESETS[choice]
    if isinstance(choice, Sequence):
        return tuple(adapter for item in choice for adapter in as_adapters(item))
    raise TypeError(f"adapter must be a name, an Adapter instance or a list of them, not {choice!r}.")
