"""Reads an artifact from the cache."""

import pickle
from typing import Any

from fulgurite.runtime import cache
from fulgurite.runtime.artifact import Artifact
from fulgurite.runtime.c.compiler import CompilerFailed
from fulgurite.runtime.later import Later
from fulgurite.runtime.launchers import KernelRefused


def load_artifact(key: str) -> tuple[Artifact, Later[Any]] | None:
    """With the module from which it was made. None if it is missing, or cannot run here."""
    data = cache.load(key)
    try:
        return None if data is None else pickle.loads(data)
    except (CompilerFailed, KernelRefused, ImportError):  # Compiling anew tells the user why.
        return None
