"""Named arrays: the one form in which anything learned or pending is held."""

import copy
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from .arrays import copied


class State:
    """Named tensors, either shared or with one row per series slot.

    Parameters
    ----------
    shared
        Initial values of the tensors that all series share.
    per_series
        The row that each new series starts with. ``state[name]`` stacks these rows: ``(slots, ...)``.
    """

    copies_late = False
    """Whether a copy shares the arrays until ``own`` is called. This suits a state that seldom changes."""
    _borrowed = False

    def __init__(
        self, shared: Mapping[str, Tensor] | None = None, per_series: Mapping[str, Tensor] | None = None
    ) -> None:
        self.initial_rows = dict(per_series or {})
        self.arrays = dict(shared or {})
        self.arrays |= {name: row.new_empty(0, *row.shape) for name, row in self.initial_rows.items()}

    def __getitem__(self, name: str) -> Tensor:
        return self.arrays[name]

    def __setitem__(self, name: str, value: Tensor) -> None:
        if name not in self.arrays:
            raise KeyError(f"{name!r} was not declared in this State; it holds {sorted(self.arrays)}.")
        self.arrays[name] = value

    def __deepcopy__(self, memo: dict[int, Any]) -> "State":
        twin = copy.copy(self)
        twin.arrays, twin._borrowed = dict(self.arrays), True
        return twin if self.copies_late else twin.own()

    def own(self) -> "State":
        """Call this before writing into the arrays of a state that ``copies_late``."""
        if self._borrowed:
            self.arrays, self._borrowed = {name: copied(array) for name, array in self.arrays.items()}, False
        return self

    def to(self, device: torch.device) -> "State":
        self.initial_rows = {name: row.to(device) for name, row in self.initial_rows.items()}
        self.arrays = {name: array.to(device) for name, array in self.arrays.items()}
        return self

    def grow(self, slots: int) -> None:
        """Hold at least this many rows. Spare rows make growing one at a time cheap."""
        for name, row in self.initial_rows.items():
            held = self[name]
            if slots > len(held):
                added = max(slots - len(held), len(held) // 4)
                self[name] = torch.cat([held, row.expand(added, *held.shape[1:])])

    def clear(self, slots: Tensor) -> None:
        """Return these rows to their initial values."""
        for name, row in self.own().initial_rows.items():
            self[name][slots] = row


class SharesConstants:
    """For an object whose tensors never change, except inside a ``State``: a deep copy shares them."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = memo[id(self)] = copy.copy(self)
        for name, value in vars(self).items():
            if not isinstance(value, Tensor | tuple | int | float):
                vars(twin)[name] = copy.deepcopy(value, memo)
        return twin
