"""A folder with ``state.json`` and the safetensors files that it names, replaced atomically."""

import hashlib
import json
import os
import shutil
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import FileLock

from . import patches

FORMAT = 2
HEADER = "state.json"
LOCK = "state.lock"
SCRATCH = ".tta-plugin-scratch-"
DIGITS = 24
SMALLEST_COPY = 2**20
LARGEST_PATCH = 1 / 16
"""A past of so many bytes gets a file of its own, which is renewed when the patch outgrows this share."""


class StateError(ValueError):
    """A saved state cannot be read, used or replaced. It is left as it was."""


@dataclass(frozen=True)
class Revisions:
    """Those that a predictor may replace: the one that it came from, and its last in each folder."""

    loaded: str = ""
    by_folder: Mapping[Path, str] = field(default_factory=dict)

    def of(self, folder: Path) -> str:
        return self.by_folder.get(folder.resolve(), self.loaded)

    def saved(self, folder: Path, revision: str) -> "Revisions":
        return Revisions(self.loaded, {**self.by_folder, folder.resolve(): revision})


def locked(folder: Path) -> AbstractContextManager[Any]:
    """The folder's lock, which its holder may take again. A folder that cannot be written needs none."""
    if not os.access(folder, os.W_OK):
        return nullcontext()
    if (folder / LOCK).is_file() and (folder / LOCK).stat().st_size:
        raise StateError(
            f"{folder / LOCK} is not empty, so it is not our lock. Move it, or use another folder."
        )
    return FileLock(folder.resolve() / LOCK, is_singleton=True)


def belongs_to_a_state(path: Path, folder: Path | None) -> bool:
    """Whether a file has a name that a state uses, in this folder or in any that holds one."""
    path = path.resolve()
    in_state = (path.parent / HEADER).exists() or (folder is not None and path.parent == folder.resolve())
    name = Path(path.name.casefold())  # as some file systems compare them
    return in_state and any(name.match(pattern) for pattern in (HEADER, LOCK, "arrays-*.safetensors"))


def write(
    folder: Path, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any], replaces: str | None
) -> str:
    """Save over the revision that it ``replaces``, or over any if ``None``. Returns the new one."""
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder), TemporaryDirectory(prefix=SCRATCH, dir=folder) as name:
        scratch = Path(name)
        files, copy = _files(folder, arrays)
        names = {"copy": copy} if copy else {}
        for role, content in files.items():
            safetensors.numpy.save_file(content, scratch / role)
            names[role] = _arrays_name(scratch / role)
        document = {"format": FORMAT, **header, **names}
        document["revision"] = revision = _revision(document)
        require_revision(folder, replaces, revision)
        (scratch / HEADER).write_bytes(json.dumps(document, indent=1).encode())
        # The header goes last: until it is replaced it names the old arrays, which are still there.
        for role in files:
            shutil.copymode(scratch / HEADER, scratch / role)  # safetensors ignores the umask
            _move(scratch / role, folder / names[role])
        _move(scratch / HEADER, folder / HEADER)
        _remove_leftovers(folder, names.values())
    return revision


def require_revision(folder: Path, expected: str | None, *others: str) -> None:
    """Refuse a folder that holds any other revision, unless ``expected`` is ``None``."""
    if expected is None or not (folder / HEADER).exists():
        return
    if read_header(folder)["revision"] not in (expected, *others):
        raise StateError(
            f"{folder} holds a state that this predictor did not load or save: another writer has been "
            "there. Load it again and repeat the call, or discard it with save(path, overwrite=True)."
        )


def read(folder: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    if not (folder / HEADER).exists():
        raise FileNotFoundError(f"{folder} holds no saved state: it has no {HEADER}.")
    with locked(folder):
        header = read_header(folder)
        arrays = _read_arrays(folder, header["arrays"])
        return patches.applied(
            arrays, _read_arrays(folder, header["copy"])
        ) if "copy" in header else arrays, header


def read_header(folder: Path) -> dict[str, Any]:
    damaged = f"{folder / HEADER} is damaged. Restore the folder from a backup."
    try:
        header = json.loads((folder / HEADER).read_bytes())
        newer = header["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise StateError(damaged) from error
    if newer:
        raise StateError(
            f"{folder} has format {header['format']}, newer than the format {FORMAT} that this version "
            "of tta_plugin reads. Upgrade tta_plugin."
        )
    if header.get("revision") != _revision(header):
        raise StateError(damaged)
    return header


def _files(folder: Path, arrays: Mapping[str, np.ndarray]) -> tuple[dict[str, patches.Arrays], str | None]:
    """What to write, by its key in the header; and the name of the folder's copy, if that still serves."""
    buffers = patches.buffers_of(arrays)
    size = sum(array.nbytes for array in buffers.values())
    if size < SMALLEST_COPY:
        return {"arrays": dict(arrays)}, None
    with suppress(OSError, StateError):  # a copy that is missing or damaged is written anew
        if name := read_header(folder).get("copy"):
            copy = _read_arrays(folder, name)
            patched, added = patches.as_patch(arrays, copy)
            # Once series have left, the copy must not keep their values.
            if added <= LARGEST_PATCH * size and patches.covers(patched, copy):
                return {"arrays": patched}, name
    return {"copy": buffers, "arrays": patches.as_patch(arrays, buffers)[0]}, None


def _read_arrays(folder: Path, name: str) -> patches.Arrays:
    path = folder / Path(name).name
    if not path.exists() or path.name != _arrays_name(path):
        raise StateError(f"{path} is damaged or missing. Restore the folder from a backup.")
    return safetensors.numpy.load_file(path, backend="pread")


def _revision(header: Mapping[str, Any]) -> str:
    """A checksum of the header and so, through their file's name, of the arrays."""
    text = json.dumps({**header, "revision": None}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:DIGITS]


def _remove_leftovers(folder: Path, current: Collection[str]) -> None:
    """Delete earlier arrays and a killed writer's scratch. Only our arrays are named by their checksum."""
    for path in folder.glob("arrays-*.safetensors"):
        if path.name not in current and path.is_file() and path.name == _arrays_name(path):
            path.unlink()
    for path in folder.glob(f"{SCRATCH}*"):
        shutil.rmtree(path, ignore_errors=True)


def _arrays_name(path: Path) -> str:
    with path.open("rb") as file:
        return f"arrays-{hashlib.file_digest(file, 'sha256').hexdigest()[:DIGITS]}.safetensors"


def _move(source: Path, path: Path) -> None:
    with source.open("r+b") as file:
        os.fsync(file.fileno())
    source.replace(path)
    if os.name == "posix":  # a rename lasts through a power cut only once its folder is synced
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
