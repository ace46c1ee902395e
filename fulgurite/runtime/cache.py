"""The disk cache of kernels and artifacts. Anything can be deleted, and a failure costs only time.

An entry is a checksum and then its bytes. It appears by a rename, so no process sees part of one.
"""

import contextlib
import hashlib
import itertools
import os
import stat
import tempfile
from pathlib import Path

import platformdirs

MAX_BYTES = 1 << 29
_STORES_BETWEEN_TRIMS = 64
_SUFFIX = ".kernel"
_stores = itertools.count()


def cache_folder() -> Path:
    """Where others may write to the one that is named, a private folder inside of that."""
    named = os.environ.get("FULGURITE_CACHE_DIR") or platformdirs.user_cache_dir("fulgurite")
    # No shell expands a `~` that comes from a Dockerfile or a `.env` file.
    folder = Path(os.path.expanduser(named))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(folder.stat()):
        (folder := folder / f"user-{os.geteuid()}").mkdir(mode=0o700, exist_ok=True)
    return folder


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def load(key: str, *, counts_as_use: bool = True) -> bytes | None:
    """None if the entry is missing or damaged, or if another user could have put it there."""
    try:
        # By its handle, since another user may be able to swap the folder.
        folder = os.open(cache_folder(), os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not _is_private(os.fstat(folder)):
                return None
            handle = os.open(key + _SUFFIX, os.O_RDONLY | os.O_NOFOLLOW, dir_fd=folder)
        finally:
            os.close(folder)
        with open(handle, "rb") as file:
            status, checksum, data = os.fstat(handle), file.read(32), file.read()
    except OSError:
        return None
    if not _is_private(status) or checksum != _checksum(key, data):
        return None
    if counts_as_use:
        note_use(key)
    return data


def note_use(key: str) -> None:
    with contextlib.suppress(OSError):
        os.utime(cache_folder() / (key + _SUFFIX))


def last_used(key: str) -> int:
    """0 for an entry that is missing."""
    try:
        return (cache_folder() / (key + _SUFFIX)).stat().st_mtime_ns
    except OSError:
        return 0


def store(key: str, data: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = cache_folder()
        if next(_stores) % _STORES_BETWEEN_TRIMS == 0:
            trim(folder, MAX_BYTES)
        # With the same suffix, what a killed process leaves behind is trimmed too.
        handle, partial = tempfile.mkstemp(_SUFFIX, "partial-", folder)
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(key, data) + data)
            os.replace(partial, folder / (key + _SUFFIX))
        finally:
            Path(partial).unlink(missing_ok=True)


def trim(folder: Path, limit: int) -> None:
    """Delete the entries that have gone unused the longest, until `limit` bytes are left."""
    entries = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # Another process trims too.
            entries.append((path.stat(), path))
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        if (limit := limit - status.st_size) < 0:
            path.unlink(missing_ok=True)


def save_reproducer(source: str, suffix: str) -> Path | None:
    """None if it cannot be written. A full disk may be the very failure that it is about."""
    path = None
    try:
        handle, path = tempfile.mkstemp(suffix, "fulgurite-reproducer-")
        with os.fdopen(handle, "w", encoding="utf-8") as file:
            file.write(source)
    except OSError:
        if path is not None:
            Path(path).unlink(missing_ok=True)
        return None
    return Path(path)
