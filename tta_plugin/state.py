"""Named arrays, the one form in which anything learned or pending is held, and the transaction over them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from .arrays import copied

MOST_UNDO_STEPS = 64
"""After this many writes in a transaction, copying an array is cheaper than logging further ones."""


class State:
    """Named tensors, either shared or with one row per series slot.

    ``state[name]`` may be changed in place: within a transaction, its first use makes a copy.
    ``peek`` and ``put`` spare a large array that copy.

    Parameters
    ----------
    shared
        Initial values of the tensors that all series share. One that starts with no rows is a table,
        which may grow.
    per_series
        The row that each new series starts with. ``state[name]`` stacks these rows: ``(slots, ...)``.
    """

    def __init__(
        self, shared: Mapping[str, Tensor] | None = None, per_series: Mapping[str, Tensor] | None = None
    ) -> None:
        self.initial_rows = dict(per_series or {})
        self._arrays = dict(shared or {})
        self._arrays |= {name: row.new_empty(0, *row.shape) for name, row in self.initial_rows.items()}
        self._committed: set[str] = set()  # the arrays that a rollback returns to
        self._undo: list[tuple[Tensor, Tensor, Tensor]] = []  # an array, some rows, their old values

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def __getitem__(self, name: str) -> Tensor:
        if name in self._committed:
            with torch.inference_mode(False):
                self[name] = copied(self._arrays[name])
        return self._arrays[name]

    def __setitem__(self, name: str, value: Tensor) -> None:
        if name not in self._arrays:
            raise KeyError(f"{name!r} was not declared in this State; it holds {sorted(self._arrays)}.")
        self._arrays[name] = value
        self._committed.discard(name)

    @property
    def arrays(self) -> dict[str, Tensor]:
        return {name: self[name] for name in self._arrays}

    def peek(self, name: str) -> Tensor:
        """The array, for reading only."""
        return self._arrays[name]

    def put(self, name: str, rows: Tensor, values: Tensor) -> None:
        """Write some rows, logging what they held."""
        array = self._arrays[name]
        if name in self._committed and len(self._undo) < MOST_UNDO_STEPS and 2 * len(rows) < len(array):
            self._undo.append((array, rows, array[rows]))
            array[rows] = values
        else:
            self[name][rows] = values

    def view(self) -> "State":
        """The same arrays, for reading only."""
        view = State()
        view.initial_rows = self.initial_rows
        view._arrays = self._arrays
        return view

    def to(self, device: torch.device) -> Self:
        self.initial_rows = {name: row.to(device) for name, row in self.initial_rows.items()}
        self._arrays = {name: array.to(device) for name, array in self._arrays.items()}
        return self

    def grow(self, slots: int) -> None:
        """Hold at least this many rows. Spare rows make growing one at a time cheap."""
        for name, row in self.initial_rows.items():
            held = self.peek(name)
            if slots > len(held):
                added = max(slots - len(held), len(held) // 4)
                self[name] = torch.cat([held, row.expand(added, *held.shape[1:])])

    def clear(self, slots: Tensor) -> None:
        """Return these rows to their initial values."""
        for name, row in self.initial_rows.items():
            self.put(name, slots, row)

    def export(self) -> dict[str, Tensor]:
        """The arrays to save, for reading only."""
        return dict(self._arrays)

    def restore(self, arrays: Mapping[str, Tensor]) -> None:
        """Take over what ``export`` gave."""
        self._arrays = {name: arrays[name] for name in self._arrays}

    def call(self, module: torch.nn.Module, *inputs: Any, prefix: str = "") -> Any:
        """Run a module with the arrays that ``module_arrays`` took from it, in place of its own."""
        arrays = {name: self[prefix + name] for name in module.state_dict()}
        return torch.func.functional_call(module, arrays, inputs)


def form_of(array: Tensor) -> list[Any]:
    """Its type, then its shape."""
    return [str(array.dtype).removeprefix("torch."), *array.shape]


def module_arrays(module: torch.nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Copies of a module's parameters and buffers, to be shared arrays of a ``State``."""
    return {prefix + name: array.clone() for name, array in module.state_dict().items()}


def to_blob(data: bytes) -> Tensor:
    """Opaque bytes, such as a model in its library's format, as an array."""
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def from_blob(blob: Tensor) -> bytes:
    return blob.cpu().numpy().tobytes()


@contextmanager
def transaction(states: Sequence[State], commit: bool = True) -> Iterator[None]:
    """Undo all changes to these states if the block raises, or unless ``commit``.

    Their other attributes are put back too, so a list or dict among them must be replaced, not edited.
    """
    before = [dict(vars(state)) for state in states]
    for state in states:
        state._arrays = dict(state._arrays)
        state._committed = set(state._arrays)
        state._undo = []
    keep = False
    try:
        yield
        keep = commit
    finally:
        for state, attributes in zip(states, before, strict=True):
            if not keep:
                for array, rows, values in reversed(state._undo):
                    array[rows] = values
                state.__dict__ = attributes
            state._committed = set()
            state._undo = []
