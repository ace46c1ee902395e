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
import warnings
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import attrs

from fulgurite import torch_internals as internals
from fulgurite.runtime import cache
from fulgurite.runtime.c.building import QUEUE, Job

T = TypeVar("T")
Flags = tuple[str, ...]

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
# Threading makes the update of an `omp simd` reduction conditional, and GCC 12 then stores it past
# the end of its array of lanes.
_GCC_FLAGS = ("-fno-thread-jumps",)
# For generated kernels. Eliminating partial redundancies folds what follows a clamp for each of its
# bounds, and so leaves branches that GCC cannot vectorize.
_GCC_KERNEL_FLAGS = ("-fno-tree-pre",)
# As in a library's matmul.
FUSED_MULTIPLY_ADD = ("-ffp-contract=fast",)

_started = weakref.WeakValueDictionary[str, Job]()


class CompilerFailed(Exception):
    """The compiler failed, or its result could not be written or loaded, as on a full disk."""


@attrs.frozen
class Compiler:
    command: tuple[str, ...]
    # Its predefined macros, which name its version and the features of this processor.
    identity: str

    def start(self, source: str, flags: Flags = (), *, alone: bool = True) -> Job | None:
        """Begin what `load` will wait for, if the caller holds on to the job until then.

        Unless `alone`, it may share a library with other sources, so its names have to be unique.
        """
        key = self._key(source, flags)
        if (job := _started.get(key)) is None and cache.load(key) is None:
            compile = functools.partial(self._try_to_compile, flags)
            job = _started[key] = Job(source, compile, None if alone else (self, flags))
            QUEUE.add(job)
        return job

    def load(self, source: str, flags: Flags = ()) -> ctypes.CDLL:
        try:
            built = self._built(source, flags)
            # A private copy is loaded, which no other process can change or remove meanwhile.
            with _scratch_file() as path:
                path.write_bytes(built)
                library = ctypes.CDLL(str(path))
        except OSError as error:
            raise CompilerFailed(f"cannot write or load a kernel: {error}") from None
        # A process can map only so many files.
        weakref.finalize(library, _ctypes.dlclose, library._handle).atexit = False
        (ctypes.c_void_p * 3).in_dll(library, "fulgurite_openmp")[:] = internals.openmp_functions()
        return library

    def _key(self, source: str, flags: Flags) -> str:
        return cache.digest("\0".join((*self.command, *flags, self.identity, PRELUDE, source)))

    def _built(self, source: str, flags: Flags) -> bytes:
        key = self._key(source, flags)
        job = _started.pop(key, None)
        if job is None and (stored := cache.load(key)) is not None:
            return stored
        # Compiling it again, and by itself, tells whether and why this source has failed.
        built = (job and QUEUE.result(job)) or self._compile(flags, source)
        cache.store(key, built)
        return built

    def _compile(self, flags: Flags, source: str) -> bytes:
        flags = flags or (() if "__clang__" in self.identity else _GCC_KERNEL_FLAGS)
        with _scratch_file() as path:
            command = (*self.command, *flags, "-x", "c", "-", "-o", str(path), "-lm")
            _run(command, f"{PRELUDE}\n{source}")
            return path.read_bytes()

    def _try_to_compile(self, flags: Flags, source: str) -> bytes | None:
        with contextlib.suppress(Exception):  # `load` tries again, and raises it.
            return self._compile(flags, source)


@contextlib.contextmanager
def _scratch_file() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fulgurite-") as scratch:
        yield Path(scratch) / "kernel.so"


@functools.cache
def start_library(compiler: Compiler, source: str, flags: Flags = ()) -> Job | None:
    """For a source that a process loads once."""
    return compiler.start(source, flags)


def loaded_or_warned(what: str, load: Callable[..., T], *arguments: Any) -> T | None:
    """For a library without which `what` runs through ATen."""
    try:
        return load(*arguments)
    except CompilerFailed as failure:
        warnings.warn(f"{what} run through ATen: {failure}", stacklevel=3)
        return None


def _run(command: tuple[str, ...], source: str) -> str:
    try:
        done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    except OSError as error:
        raise CompilerFailed(f"cannot run {command[0]}: {error.strerror}") from None
    if done.returncode:
        raise CompilerFailed(f"{command[0]} failed: {done.stderr.strip()}")
    return done.stdout


@functools.cache
def _identify(name: str) -> Compiler | str:
    command = (*shlex.split(name), *_FLAGS)
    try:
        macros = _run((*command, "-dM", "-E", "-x", "c", "-"), "")
    except CompilerFailed as error:
        return _lack(error)
    return Compiler(command if "__clang__" in macros else (*command, *_GCC_FLAGS), macros)


def start_trying(compiler: Compiler) -> None:
    """Begin what `find_compiler` waits for."""
    start_library(compiler, "")


@functools.cache
def _try_out(compiler: Compiler) -> Compiler | str:
    try:
        start_trying(compiler)
        compiler.load("")
    except CompilerFailed as error:
        return _lack(error)
    return compiler


def _lack(error: CompilerFailed) -> str:
    return f"no working C compiler was found ({str(error).splitlines()[0]})"


def named_compiler() -> Compiler | str:
    """The compiler that `CC` names, or `cc`, which may yet fail to build. Or else the reason."""
    return _identify(os.environ.get("CC") or "cc")


def find_compiler() -> Compiler | str:
    """The same once it has built a library."""
    return _try_out(named) if isinstance(named := named_compiler(), Compiler) else named
