"""The series' past as a patch on an earlier copy, so that a save writes little more than the new values.

A buffer's ``cells`` are replaced by three arrays. Each series begins with ``kept`` cells of the copy, from
``source`` on. What follows them is in ``added cells``.
"""

from collections.abc import Mapping

import numpy as np

Arrays = dict[str, np.ndarray]
PLACING = ("start", "room", "origin")
"""Where each series lies in the cells, how many it has, and the step in its first one."""


def buffers_of(arrays: Mapping[str, np.ndarray]) -> Arrays:
    """What a copy holds: the cells and the placing of the history and of each covariate."""
    return {
        f"{name}/{key}": arrays[f"{name}/{key}"]
        for name in _names(arrays, "cells")
        for key in ("cells", *PLACING)
    }


def as_patch(arrays: Mapping[str, np.ndarray], copy: Mapping[str, np.ndarray]) -> tuple[Arrays, int]:
    """The arrays with each buffer as a patch on the ``copy``, and the bytes that the patches add."""
    patched = dict(arrays)
    size = 0
    for name in set(_names(arrays, "cells")) & set(_names(copy, "cells")):
        cells = patched.pop(f"{name}/cells")
        start, room, origin = (arrays[f"{name}/{key}"] for key in PLACING)
        old_start, old_room, old_origin = (np.resize(copy[f"{name}/{key}"], len(start)) for key in PLACING)
        shift = np.where((room > 0) & (old_room > 0), origin - old_origin, -1)
        source = old_start + shift
        kept = np.where(shift >= 0, np.minimum(room, old_room - shift), 0).clip(0)
        new_bits, old_bits = (
            each.view(np.int64) for each in (cells, copy[f"{name}/cells"])
        )  # NaN equals NaN
        for slot in np.flatnonzero(kept):
            differ = new_bits[start[slot] :][: kept[slot]] != old_bits[source[slot] :][: kept[slot]]
            kept[slot] = differ.argmax() if differ.any() else kept[slot]
        tails = (cells[begin:end] for begin, end in zip(start + kept, start + room, strict=True))
        added = np.concatenate([cells[:0], *tails])
        patched |= {f"{name}/source": source, f"{name}/kept": kept, f"{name}/added cells": added}
        size += added.nbytes
    return patched, size


def covers(patched: Mapping[str, np.ndarray], copy: Mapping[str, np.ndarray]) -> bool:
    """Whether the patches draw on every series that the copy holds."""
    for name in _names(copy, "cells"):
        held = np.flatnonzero(copy[f"{name}/room"])
        if not np.isin(held, np.flatnonzero(patched.get(f"{name}/kept", ()))).all():
            return False
    return True


def applied(patched: Mapping[str, np.ndarray], copy: Mapping[str, np.ndarray]) -> Arrays:
    """The inverse of ``as_patch``."""
    arrays = dict(patched)
    for name in _names(patched, "added cells"):
        source, kept, added = (arrays.pop(f"{name}/{key}") for key in ("source", "kept", "added cells"))
        tails = np.split(added, (arrays[f"{name}/room"] - kept).cumsum()[:-1])
        heads = (
            copy[f"{name}/cells"][begin : begin + count] for begin, count in zip(source, kept, strict=True)
        )
        parts = (part for pair in zip(heads, tails, strict=False) for part in pair)
        arrays[f"{name}/cells"] = np.concatenate([added[:0], *parts])
    return arrays


def _names(arrays: Mapping[str, np.ndarray], key: str) -> list[str]:
    """The buffers that have this array."""
    names = (name.removesuffix(f"/{key}") for name in arrays if name.endswith(f"/{key}"))
    return [name for name in names if name.partition(":")[0] in ("history", "covariate")]
