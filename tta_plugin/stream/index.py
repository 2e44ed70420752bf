"""Which series exist, which slot and group each has, and where its clock stands."""

import zlib
from collections.abc import Hashable, Sequence
from itertools import count, repeat

import numpy as np
import torch
from torch import Tensor

from ..arrays import NEVER
from ..data.panel import SeriesKey, in_order
from ..state import State


class SeriesIndex(State):
    """Maps series to slots, the rows of all per-series state. Freed slots are used again."""

    def __init__(self, device: torch.device) -> None:
        rows = {
            "group": torch.tensor(-1),
            "channel": torch.tensor(0),
            "multivariate": torch.tensor(False),
            "phase": torch.tensor(0),
            "hash": torch.tensor(0),
            "started": torch.tensor(False),  # it has been forecast or replayed
            "known": torch.tensor(NEVER),  # its clock: the last step that learners may see
            "reported": torch.tensor(False),  # it has come in a call since the last review
        }
        super().__init__({"frontier": torch.tensor(NEVER)}, rows)  # of the series that have left
        self.to(device)
        self.set_keys([])

    def __len__(self) -> int:
        return len(self._slots)

    @property
    def started(self) -> Tensor:
        """The slots of the series that have been forecast or replayed."""
        return self.peek("started").nonzero()[:, 0]

    @property
    def frontier(self) -> Tensor:
        """The latest step that anything pooled may have learned from."""
        return self.peek("known").where(self.peek("started"), NEVER).max().maximum(self.peek("frontier"))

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

    def key(self, slot: int) -> SeriesKey:
        key = self.keys[slot]
        assert key is not None
        return key

    def set_keys(self, keys: list[SeriesKey | None]) -> None:
        self.keys = keys
        self._slots = {key: slot for slot, key in enumerate(keys) if key is not None}

    def add(self, keys: Sequence[SeriesKey], phases: np.ndarray) -> np.ndarray:
        """Register new series and return their slots."""
        free = (slot for slot in count() if slot >= len(self.keys) or self.keys[slot] is None)
        order = in_order(keys)
        slots = np.empty(len(keys), np.int64)
        slots[order] = [next(free) for _ in keys]
        by_slot = self.keys + [None] * (int(slots.max()) + 1 - len(self.keys))
        for key, slot in zip(keys, slots.tolist(), strict=True):
            by_slot[slot] = key
        self.keys = by_slot
        self._slots = self._slots | dict(zip(keys, slots.tolist(), strict=True))
        self.grow(len(by_slot))
        rows = torch.from_numpy(slots)
        self["phase"][rows] = self["phase"].new_tensor(phases)
        self["hash"][rows] = self["hash"].new_tensor([zlib.crc32(repr(tuple(key)).encode()) for key in keys])
        self["multivariate"][rows] = self["started"].new_tensor([key.channel is not None for key in keys])
        self._seat(slots[order].tolist())
        return slots

    def advance(self, slot: Tensor, cutoff: Tensor) -> None:
        """Move these series' clocks: learners may now see their values up to these steps."""
        self["known"].scatter_reduce_(0, slot, cutoff, "amax")
        self["reported"].index_fill_(0, slot, True)

    def clear(self, slots: Tensor) -> None:
        leaving = set(slots.tolist())
        self.keys = [None if slot in leaving else key for slot, key in enumerate(self.keys)]
        self._slots = {key: slot for key, slot in self._slots.items() if slot not in leaving}
        super().clear(slots)

    def _seat(self, slots: list[int]) -> None:
        """Give each new series its group and the first free channel in it."""
        group, channel, phase = (self[name].tolist() for name in ("group", "channel", "phase"))

        def label(slot: int) -> Hashable:
            key = self.key(slot)
            return ("panel", phase[slot]) if key.channel is None else ("entry", key.id)

        seated = [slot for slot in self._slots.values() if group[slot] >= 0]
        numbers = {label(slot): group[slot] for slot in seated}
        taken = {(group[slot], channel[slot]) for slot in seated}
        unused = count(max(group) + 1)
        cursors: dict[int, int] = {}
        for slot in slots:
            number = group[slot] = numbers.setdefault(label(slot), next(unused))
            places = count(cursors.get(number, 0))
            channel[slot] = next(place for place in places if (number, place) not in taken)
            cursors[number] = channel[slot] + 1
        self["group"] = self["group"].new_tensor(group)
        self["channel"] = self["channel"].new_tensor(channel)
