"""Ways to correct a frozen forecast, behind one protocol."""

from collections.abc import Sequence

from ..state import State, module_arrays
from .blend.analogs import Analogs
from .blend.network import Network
from .blend.ridge import HistoryRidge, ResidualRidge
from .calibrator import Calibrator
from .gradient.core import CoRe
from .gradient.cosa import COSA
from .gradient.dbcm import DBCM
from .gradient.dynatta import DynaTTA
from .gradient.petsa import PETSA
from .gradient.tafas import TAFAS
from .protocol import Adapter, Proposal
from .retrieval.race import RACE
from .retrieval.race_gate import Gate
from .retrieval.raf import RAF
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
    "Calibrator",
    "CoRe",
    "DynaTTA",
    "Feedback",
    "Gate",
    "HistoryRidge",
    "Network",
    "Proposal",
    "ResidualRidge",
    "State",
    "Task",
    "Windows",
    "module_arrays",
]

AdapterChoice = str | Adapter | Sequence[str | Adapter]

PRESETS: dict[str, tuple[Adapter, ...]] = {
    "blend": (HistoryRidge(), ResidualRidge(), Analogs(), Network()),
    "network": (Network(),),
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
    groups = (PRESETS[item] if isinstance(item, str) else (item,) for item in flattened(choice))
    return tuple(adapter for group in groups for adapter in group)


def flattened(choice: AdapterChoice) -> tuple[str | Adapter, ...]:
    if isinstance(choice, str) and choice not in PRESETS:
        raise ValueError(f"Unknown adapter {choice!r}: choose from {list(PRESETS)}.")
    if isinstance(choice, str | Adapter):
        return (choice,)
    if isinstance(choice, Sequence):
        return tuple(item for part in choice for item in flattened(part))
    raise TypeError(f"adapter must be a name, an Adapter instance or a list of them, not {choice!r}.")
