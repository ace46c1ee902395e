"""The file: safetensors, whose metadata holds a version, the IR, a description and a checksum."""

import ctypes
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch
import torch

from fulgurite.ir.errors import Diagnostic

# A release reads every version up to its own. Anything that an older one would misread raises it.
VERSION = 1
_VERSION, _IR, _PROGRAM, _CHECKSUM = (
    f"fulgurite.{key}" for key in ("version", "ir", "program", "sha256")
)


class Contents(NamedTuple):
    ir: str
    # As JSON holds it.
    program: dict[str, Any]
    # Contiguous, on the CPU, and apart in memory.
    entries: dict[str, torch.Tensor]


def _checksum(metadata: Mapping[str, str], entries: Mapping[str, torch.Tensor]) -> str:
    names = sorted(entries)
    types = [(name, str(entries[name].dtype), [*entries[name].shape]) for name in names]
    head = [metadata.get(key) for key in (_VERSION, _IR, _PROGRAM)]
    digest = hashlib.sha256(json.dumps([*head, types]).encode())
    for x in map(entries.__getitem__, names):
        # After `numpy()`, the model's own storage could never be resized again.
        digest.update((ctypes.c_char * x.nbytes).from_address(x.data_ptr()))
    return digest.hexdigest()


def write(path: str | os.PathLike[str], contents: Contents) -> None:
    """The file appears whole, by a rename. Until then an earlier one stays as it is."""
    metadata = {_VERSION: str(VERSION), _IR: contents.ir, _PROGRAM: json.dumps(contents.program)}
    metadata[_CHECKSUM] = _checksum(metadata, contents.entries)
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: there is no folder {target.parent}")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {path}: it exists, and is no regular file")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".fulgurite-") as folder:
        # The library's own file is private, whatever the umask is.
        (like := Path(folder, "mode")).touch()
        partial = Path(folder, "partial")
        try:
            safetensors.torch.save_file(contents.entries, partial, metadata)
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot save to {path}: {error}") from None
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        shutil.copymode(target if target.exists() else like, partial)
        os.replace(partial, target)


def read(path: str | os.PathLike[str]) -> Contents:
    """The entries are mapped from the file, so whoever keeps one has to copy it."""
    open(path, "rb").close()  # Python's errors name the file, and the library's may not.
    try:
        with safetensors.safe_open(os.fspath(path), "pt", device="cpu") as file:
            metadata = file.metadata() or {}
            _check_version(metadata.get(_VERSION))
            entries = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except safetensors.SafetensorError as error:
        raise Diagnostic(f"it is cut short, damaged, or not from Program.save: {error}") from None
    if metadata.get(_CHECKSUM) != _checksum(metadata, entries):
        raise Diagnostic("it is damaged: its checksum does not match")
    try:
        return Contents(metadata[_IR], json.loads(metadata[_PROGRAM]), entries)
    except (KeyError, ValueError, RecursionError) as error:
        raise Diagnostic(f"it is damaged: {type(error).__name__}: {error}") from None


def _check_version(stated: str | None) -> None:
    if stated is None:
        raise Diagnostic("it holds tensors but no program, so it is not from Program.save")
    if stated not in map(str, range(1, VERSION + 1)):
        raise Diagnostic(
            f"this release reads the format up to version {VERSION}, not {stated[:20]!r}; "
            "if a later release wrote the file, upgrade Fulgurite"
        )
