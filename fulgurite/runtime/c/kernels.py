"""Loads a generated kernel."""

import ctypes
import enum
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from fulgurite.runtime.c.building import Job
from fulgurite.runtime.c.compiler import FUSED_MULTIPLY_ADD, Compiler, start_library
from fulgurite.runtime.later import remakeable

_TILE_SOURCE = Path(__file__).with_name("tile.c").read_text(encoding="utf-8")
_TILE_LIBRARIES: dict[tuple[Compiler, str], ctypes.CDLL] = {}


class Status(enum.IntFlag):
    DONE = 0
    CHECK_FAILED = 1
    OUT_OF_MEMORY = 2


class KernelCheckError(IndexError, RuntimeError):
    """Eager raises one or the other, by the op. This is for a graph that eager cannot run again."""


def failure(status: int, name: str) -> Exception:
    if status & Status.OUT_OF_MEMORY:
        return torch.OutOfMemoryError(f"{name} cannot allocate its temporary buffers")
    return KernelCheckError(f"an index is out of range or a divisor is zero, in {name}")


def start_kernel(compiler: Compiler, source: str, multiplied: Iterable[str]) -> Job | None:
    for real in multiplied:
        start_library(compiler, _tile_source(real), FUSED_MULTIPLY_ADD)
    # Such a one has a user's C, whose unknown function would keep the whole library from loading.
    return compiler.start(source, alone=source.startswith("#include"))


@remakeable
def load_kernel(compiler: Compiler, source: str, entry: str, multiplied: tuple[str, ...]) -> Any:
    """Its function named `entry`. `multiplied` has the C types in which it multiplies tiles."""
    library = compiler.load(source)
    for real in multiplied:
        function = ctypes.cast(_tile_library(compiler, real).multiply, ctypes.c_void_p)
        ctypes.c_void_p.in_dll(library, f"multiply_{real}").value = function.value
    return getattr(library, entry)


def _tile_source(real: str) -> str:
    return f"typedef {real} real;\n{_TILE_SOURCE}"


def _tile_library(compiler: Compiler, real: str) -> ctypes.CDLL:
    """Kernels hold its address. So racing threads must get one copy, which no cache ensures."""
    if (key := (compiler, real)) not in _TILE_LIBRARIES:
        _TILE_LIBRARIES.setdefault(key, compiler.load(_tile_source(real), FUSED_MULTIPLY_ADD))
    return _TILE_LIBRARIES[key]
