"""Reads an artifact from the cache."""

import pickle
from typing import Any

from fulgurite.frontend.warm.environment import require_own_code
from fulgurite.runtime import cache
from fulgurite.runtime.artifact import Artifact
from fulgurite.runtime.c.compiler import CompilerFailed
from fulgurite.runtime.collectives import are_agreed
from fulgurite.runtime.later import Later
from fulgurite.runtime.launchers import KernelRefused
from fulgurite.torch_internals.fingerprints import NotStorable


def load_artifact(key: str) -> tuple[Artifact, Later[Any]] | None:
    """With the module from which it was made. None if it is missing, or cannot run here."""
    data = cache.load(key)
    try:
        if data is None:
            return None
        require_own_code()
        artifact, before = pickle.loads(data)
        return (artifact, before) if are_agreed(artifact.agreements) else None
    except (CompilerFailed, KernelRefused, ImportError, NotStorable):  # Compiling anew says why.
        return None
