"""Builds C source into shared libraries with the system's compiler, cached on disk."""

import _ctypes
import contextlib
import ctypes
import functools
import os
import platform
import shlex
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs

from fulgurite import torch_internals as internals
from fulgurite.runtime import cache

PRELUDE = Path(__file__).with_name("prelude.h").read_text(encoding="utf-8")

_FLAGS = (
    *("-std=gnu11", "-O2", "-funswitch-loops", "-fopenmp-simd", "-fPIC", "-shared", "-w"),
    # Results keep every bit: no fast math, no fused multiply-add, and integers wrap.
    *("-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fwrapv"),
    *(
        ("-march=native", "-mprefer-vector-width=512")
        if platform.machine().lower() in ("x86_64", "amd64")
        else ("-mcpu=native",)
    ),
)


class CompilerFailed(Exception):
    """The compiler failed, or its result could not be written or loaded, as on a full disk."""


@attrs.frozen
class Compiler:
    command: tuple[str, ...]
    # Its predefined macros, which name its version and the features of this processor.
    identity: str

    def load(self, source: str, flags: tuple[str, ...] = ()) -> ctypes.CDLL:
        try:
            library = self._build(f"{PRELUDE}\n{source}", flags)
        except OSError as error:
            raise CompilerFailed(f"cannot write or load a kernel: {error}") from None
        # A process can map only so many files.
        weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
        (ctypes.c_void_p * 3).in_dll(library, "fulgurite_openmp")[:] = internals.openmp_functions()
        return library

    def _build(self, source: str, flags: tuple[str, ...]) -> ctypes.CDLL:
        key = cache.digest(repr((self, flags, source)))
        # A private copy is loaded, which no other process can change or remove meanwhile.
        with tempfile.TemporaryDirectory(prefix="fulgurite-") as scratch:
            path = Path(scratch) / "kernel.so"
            if (built := cache.load(key)) is None:
                _run((*self.command, *flags, "-x", "c", "-", "-o", str(path), "-lm"), source)
                cache.store(key, path.read_bytes())
            else:
                path.write_bytes(built)
            return ctypes.CDLL(str(path))


@functools.cache
def load_ahead(load: Callable[..., Any], *arguments: Any) -> threading.Thread | None:
    """Start a cached `load` while the passes go on. Whoever calls it later meets its failure."""

    def build() -> None:
        with contextlib.suppress(CompilerFailed):
            load(*arguments)

    thread = threading.Thread(target=build)
    try:
        thread.start()
    except RuntimeError:  # Python starts none once the main thread has ended.
        return None
    return thread


def _run(command: tuple[str, ...], source: str) -> str:
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    except OSError as error:
        raise CompilerFailed(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise CompilerFailed(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


@functools.cache
def _find(name: str) -> Compiler | str:
    command = (*shlex.split(name), *_FLAGS)
    try:
        compiler = Compiler(command, _run((*command, "-dM", "-E", "-x", "c", "-"), ""))
        compiler.load("")
    except CompilerFailed as error:
        return f"no working C compiler was found ({str(error).splitlines()[0]})"
    return compiler


def find_compiler() -> Compiler | str:
    """The compiler that `CC` names, or `cc`. If it does not work, the reason."""
    return _find(os.environ.get("CC") or "cc")
