"""Which series exist, which slot and group each has, and where its clocks stand."""

import copy
import zlib
from collections.abc import Hashable, Sequence
from itertools import count, repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arrays import NEVER
from ..keys import SeriesKey, in_order
from ..state import State


class Roster:
    """Maps series to slots, the rows of all per-series state. Freed slots are used again."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.keys: list[SeriesKey | None] = []
        self._slots: dict[SeriesKey, int] = {}
        zero, never, false = torch.tensor(0), torch.tensor(NEVER), torch.tensor(False)
        self.state = State(
            {"age": zero.clone(), "frontier": never.clone()},
            {
                "group": torch.tensor(-1),
                "channel": zero,
                "multivariate": false,
                "phase": zero,
                "hash": zero,
                "started": false,  # it has been forecast or replayed
                "known": never,  # the last step that learners may see
                "heard": zero,  # the stream's age when its rows last arrived
            },
        ).to(device)

    def __getitem__(self, name: str) -> Tensor:
        return self.state[name]

    def __len__(self) -> int:
        return len(self._slots)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Roster":
        twin = copy.copy(self)  # keys are immutable, and copying each is slow
        twin.keys, twin._slots, twin.state = (
            list(self.keys),
            dict(self._slots),
            copy.deepcopy(self.state, memo),
        )
        return twin

    @property
    def started(self) -> Tensor:
        """The slots of the series that have been forecast or replayed."""
        return self["started"].nonzero()[:, 0]

    def find(self, keys: Sequence[SeriesKey]) -> np.ndarray:
        """The slot of each series, or -1."""
        return np.fromiter(map(self._slots.get, keys, repeat(-1)), np.int64, len(keys))

    def slots_of(self, ids: Sequence[Hashable]) -> list[int]:
        """The slots of these ids, all channels included."""
        wanted = set(ids)
        found = {key: slot for key, slot in self._slots.items() if key.id in wanted}
        if unknown := wanted - {key.id for key in found}:
            raise ValueError(f"Unknown series: {sorted(unknown, key=repr)}.")
        return list(found.values())

    def add(self, keys: Sequence[SeriesKey], phases: np.ndarray) -> np.ndarray:
        """Register new series and return their slots."""
        held = len(self.keys)
        free = (slot for slot in count() if slot >= held or self.keys[slot] is None)
        slots, order = np.empty(len(keys), np.int64), in_order(keys)
        slots[order] = [next(free) for _ in keys]
        self.keys += [None] * (int(slots.max()) + 1 - held)
        self.state.grow(len(self.keys))
        for key, slot in zip(keys, slots.tolist(), strict=True):
            self.keys[slot], self._slots[key] = key, slot
        self["phase"][slots] = torch.as_tensor(phases, device=self.device)
        self["hash"][slots] = self["hash"].new_tensor([zlib.crc32(repr(tuple(key)).encode()) for key in keys])
        self["multivariate"][slots] = self["started"].new_tensor([key.channel is not None for key in keys])
        self._seat(slots[order].tolist())
        return slots

    def advance(self, slot: Tensor, cutoff: Tensor) -> None:
        """Move these series' clocks: learners may now see their values up to these steps."""
        self["known"].scatter_reduce_(0, slot, cutoff, "amax")
        self["heard"][slot] = self["age"]

    def silences(self) -> Tensor:
        """By slot, how far the stream has aged since the series was last heard of; 0 if it is free."""
        return (self["age"] - self["heard"]) * (self["group"] >= 0)

    def remove(self, slots: Tensor) -> None:
        for slot in slots.tolist():
            del self._slots[self.key(slot)]
            self.keys[slot] = None
        self.state.clear(slots)

    def key(self, slot: int) -> SeriesKey:
        key = self.keys[slot]
        assert key is not None
        return key

    def restore(self, keys: list[SeriesKey | None]) -> None:
        self.keys = keys
        self._slots = {key: slot for slot, key in enumerate(keys) if key is not None}

    def _seat(self, slots: list[int]) -> None:
        """Give each new series its group and the first free channel in it."""
        group, channel, phase = (self[name].tolist() for name in ("group", "channel", "phase"))

        def label(slot: int) -> Hashable:
            key = self.key(slot)
            return ("panel", phase[slot]) if key.channel is None else ("entry", key.id)

        seated = [slot for slot in self._slots.values() if group[slot] >= 0]
        numbers = {label(slot): group[slot] for slot in seated}
        taken = {(group[slot], channel[slot]) for slot in seated}
        unused, cursors = count(max(group) + 1), dict[int, int]()
        for slot in slots:
            number = group[slot] = numbers.setdefault(label(slot), next(unused))
            channel[slot] = next(
                place for place in count(cursors.get(number, 0)) if (number, place) not in taken
            )
            cursors[number] = channel[slot] + 1
        self.state["group"], self.state["channel"] = self["group"].new_tensor([group, channel]).unbind()
