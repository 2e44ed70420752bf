"""Covariates: their names by kind, and their values in the order in which they become known."""

import zlib
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from numbers import Real
from typing import Any

import numpy as np

from ..arrays import search_rows, without_infinities

MASK = "<masked value>"
"""A past covariate that holds what stood in a row that the user marked as unavailable, and NaN elsewhere."""
SPELLED = {str(number): number for number in range(10_000)} | {
    spell(str(truth)): truth for truth in (False, True) for spell in (str, str.lower, str.upper)
}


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

    @property
    def names(self) -> tuple[str, ...]:
        return self.dynamic + self.static

    @classmethod
    def of_all(cls, parts: Sequence["Covariates"]) -> "Covariates":
        """Those of any part. One that any part needs ahead is a future one."""
        future = tuple(name for part in parts for name in part.future)
        return reduce(cls.joined, parts, cls()).known_ahead(future)

    def joined(self, other: "Covariates") -> "Covariates":
        """These, followed by the other's further names."""
        taken = self.names
        added = {kind: tuple(n for n in names if n not in taken) for kind, names in vars(other).items()}
        added["categorical"] = tuple(name for name in other.categorical if name not in self.categorical)
        return Covariates(**{kind: names + added[kind] for kind, names in vars(self).items()})

    def among(self, wanted: tuple[str, ...]) -> "Covariates":
        return Covariates(*(tuple(name for name in names if name in wanted) for names in vars(self).values()))

    def known_ahead(self, names: tuple[str, ...]) -> "Covariates":
        """With the past covariates among these names as future ones."""
        past = tuple(name for name in self.past if name not in names)
        return replace(self, past=past, future=self.future + tuple(n for n in self.past if n in names))


class Releases:
    """One covariate's values, owner by owner, sorted by the first cutoff at which each is known."""

    def __init__(
        self, owners: int, owner: np.ndarray, known_at: np.ndarray, step: np.ndarray, value: np.ndarray
    ) -> None:
        order = np.lexsort((known_at, owner))
        self.offsets = np.append(0, np.bincount(owner, minlength=owners).cumsum())
        self.known_at = known_at[order]
        self.step = step[order]
        self.value = without_infinities(value[order])

    def rows_through(self, owner: np.ndarray, cutoff: np.ndarray) -> np.ndarray:
        """The end of each owner's rows that are known at the cutoff."""
        return search_rows(self.known_at, self.offsets[owner], self.offsets[owner + 1], cutoff)


@dataclass(frozen=True)
class CovariateValues:
    """The covariates that come with a call. The channels of a multivariate entry share theirs."""

    owners: Mapping[Hashable, int]
    """Each id's place in the releases and in the static columns."""
    dynamic: Mapping[str, Releases]
    static: Mapping[str, np.ndarray]


def is_label_field(name: str) -> bool:
    """Whether this is a row of a GluonTS field of labels, such as ``feat_dynamic_cat[0]``."""
    return name.partition("[")[0] in ("past_feat_dynamic_cat", "feat_dynamic_cat", "feat_static_cat")


def label_code(label: Any) -> float:
    """A number as it is, and text as its checksum, so that no vocabulary has to be kept.

    A label counts as the same whether or not a file or a frame holds it as text.
    """
    label = SPELLED.get(label, label) if isinstance(label, str) else label
    return float(label) if isinstance(label, Real | np.bool_) else float(zlib.crc32(str(label).encode()))
