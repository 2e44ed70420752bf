"""Which covariates a base is given, and how text becomes numbers."""

import zlib
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Covariates:
    """Names by kind."""

    past: tuple[str, ...] = ()
    """Known up to the cutoff."""
    future: tuple[str, ...] = ()
    """Known through the horizon."""
    static: tuple[str, ...] = ()
    """One value per series."""
    categorical: tuple[str, ...] = ()
    """Those of the above whose values are labels."""

    @property
    def dynamic(self) -> tuple[str, ...]:
        return self.past + self.future


def label_code(label: Any) -> float:
    """A number as it is, and text as its checksum, so that no vocabulary has to be kept."""
    return float(label) if isinstance(label, Real | np.bool_) else float(zlib.crc32(str(label).encode()))
