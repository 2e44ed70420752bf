"""A folder with ``state.json`` and the safetensors file that it names, replaced atomically."""

import hashlib
import json
import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import FileLock

FORMAT = 1
HEADER = "state.json"


class StateError(ValueError):
    """A saved state cannot be read, used or replaced. It is left as it was."""


def locked(folder: Path) -> AbstractContextManager[Any]:
    """The folder's lock, which its holder may take again. A folder that cannot be written needs none."""
    if not os.access(folder, os.W_OK):
        return nullcontext()
    return FileLock(folder.resolve() / "state.lock", is_singleton=True)


def write(
    folder: Path, arrays: Mapping[str, np.ndarray], header: Mapping[str, Any], replaces: str | None
) -> str:
    """Save over the revision that it ``replaces``, or over any if ``None``. Returns the new one."""
    content = safetensors.numpy.save(dict(arrays))
    document = {"format": FORMAT, **header, "arrays": f"arrays-{_digest(content)}.safetensors"}
    document["revision"] = revision = _revision(document)
    folder.mkdir(parents=True, exist_ok=True)
    with locked(folder):
        if replaces is not None and (folder / HEADER).exists():
            found = read_header(folder)["revision"]
            if found not in (replaces, revision):
                raise StateError(
                    f"{folder} holds a state that this predictor did not load or save: another writer has "
                    "been there. Load it again and repeat the call, or discard it with save(path, "
                    "overwrite=True)."
                )
        # The header goes last: until it is replaced it names the old arrays, which are still there.
        _replace(folder / document["arrays"], content)
        _replace(folder / HEADER, json.dumps(document, indent=1).encode())
        for old in set(folder.glob("arrays-*.safetensors*")) - {folder / document["arrays"]}:
            old.unlink()
    return revision


def read(folder: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    if not (folder / HEADER).exists():
        raise FileNotFoundError(f"{folder} holds no saved state: it has no {HEADER}.")
    with locked(folder):
        header = read_header(folder)
        path = folder / Path(header["arrays"]).name
        content = path.read_bytes() if path.exists() else b""
    if _digest(content) not in path.name:
        raise StateError(f"{path} is damaged or missing. Restore the folder from a backup.")
    return safetensors.numpy.load(content), header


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


def _revision(header: Mapping[str, Any]) -> str:
    """A checksum of the header and so, through their file's name, of the arrays."""
    return _digest(json.dumps({**header, "revision": None}, sort_keys=True).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def _replace(path: Path, content: bytes) -> None:
    temporary = path.with_name(f"{path.name}.tmp")
    with temporary.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    temporary.replace(path)
    if os.name == "posix":  # a rename lasts through a power cut only once its folder is synced
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
