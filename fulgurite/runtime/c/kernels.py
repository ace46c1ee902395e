"""Loads a generated kernel."""

import ctypes
import enum
from pathlib import Path
from typing import Any

import torch

from fulgurite.runtime.c.compiler import Compiler
from fulgurite.runtime.later import remakeable

_TILE_SOURCE = Path(__file__).with_name("tile.c").read_text(encoding="utf-8")
_TILE_LIBRARIES: dict[tuple[Compiler, str], ctypes.CDLL] = {}


class Status(enum.IntFlag):
    DONE = 0
    CHECK_FAILED = 1
    OUT_OF_MEMORY = 2


def failure(status: int, name: str) -> Exception:
    if status & Status.OUT_OF_MEMORY:
        return torch.OutOfMemoryError(f"{name} cannot allocate its temporary buffers")
    return RuntimeError(f"an index is out of range or a divisor is zero, in {name}")


@remakeable
def load_kernel(compiler: Compiler, source: str, multiplied: tuple[str, ...]) -> Any:
    """Its function `entry`. `multiplied` has the C types in which it multiplies tiles."""
    library = compiler.load(source)
    for real in multiplied:
        function = ctypes.cast(_tile_library(compiler, real).multiply, ctypes.c_void_p)
        ctypes.c_void_p.in_dll(library, f"multiply_{real}").value = function.value
    return library.entry


def _tile_library(compiler: Compiler, real: str) -> ctypes.CDLL:
    """Kernels hold its address. So racing threads must get one copy, which no cache ensures."""
    if (key := (compiler, real)) not in _TILE_LIBRARIES:
        source = f"typedef {real} real;\n{_TILE_SOURCE}"
        _TILE_LIBRARIES.setdefault(key, compiler.load(source, ("-ffp-contract=fast",)))
    return _TILE_LIBRARIES[key]
