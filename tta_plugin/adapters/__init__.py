"""Ways to correct a frozen forecast, behind one protocol."""

from collections.abc import Sequence

from ..state import State
from .analogs import Analogs
from .core import CoRe
from .cosa import COSA
from .dbcm import DBCM
from .dynatta import DynaTTA
from .petsa import PETSA
from .protocol import Adapter, Proposal
from .race import RACE
from .race_gate import Gate
from .raf import RAF
from .ridge import HistoryRidge, ResidualRidge
from .tafas import TAFAS
from .windows import Feedback, Task, Windows

__all__ = [
    "COSA",
    "DBCM",
    "PETSA",
    "RACE",
    "RAF",
    "TAFAS",
    "Adapter",
    "Analogs",
    "CoRe",
    "DynaTTA",
    "Feedback",
    "Gate",
    "HistoryRidge",
    "Proposal",
    "ResidualRidge",
    "State",
    "Task",
    "Windows",
]

AdapterChoice = str | Adapter | Sequence[str | Adapter]

PRESETS: dict[str, tuple[Adapter, ...]] = {
    "blend": (HistoryRidge(), ResidualRidge(), Analogs()),
    "dbcm": (DBCM(),),
    "race": (RACE(),),
    "race-tf": (RACE(gate=False),),
    "core": (CoRe(),),
    "cosa": (COSA(),),
    "tafas": (TAFAS(),),
    "petsa": (PETSA(),),
    "dynatta": (DynaTTA(),),
    "raf": (RAF(),),
    "ridge": (ResidualRidge(),),
    "none": (),
}
BUILT_IN = {type(adapter).__name__: type(adapter) for preset in PRESETS.values() for adapter in preset}
"""The classes that a saved state may name."""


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
