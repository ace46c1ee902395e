"""All that compiling depends on besides the program: versions, settings and the machine."""

import functools
import hashlib
import logging
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from fulgurite.ir.defined import count_defined
from fulgurite.runtime.c.compiler import named_compiler
from fulgurite.runtime.cache import digest
from fulgurite.torch_internals import settings
from fulgurite.torch_internals.fingerprints import NotStorable, is_installed

LOG = logging.getLogger("fulgurite.warm_start")
_PACKAGE = Path(__file__).parents[2]
_VARIABLES = (
    *("TORCH", "PYTORCH", "ATEN_", "ONEDNN_", "DNNL_", "MKL_"),
    *("TRITON_", "NVFUSER_", "CUDNN_", "CUBLAS_"),
)
# Launchers set these anew for each run, and Inductor sets its own as it is imported.
_IRRELEVANT = ("TORCHELASTIC_", "TORCHINDUCTOR_", "TORCH_LOGS", "TORCH_NCCL_", "TRITON_CACHE_DIR")
_COMPILER = tuple(
    f"fulgurite.{layer}"
    for layer in ("ir", "dialects", "analysis", "capture", "targets", "passes", "lowering", "pipe")
)


def is_enabled() -> bool:
    return os.environ.get("FULGURITE_WARM_START", "1").lower() not in ("0", "false", "no", "off")


def environment_key() -> str:
    """Raises `NotStorable` in a process whose compiler is not just what is installed."""
    if count_defined():
        raise NotStorable("a gradient rule or a decomposition has been defined")
    try:
        sources, packages = dict(_sources(str(_PACKAGE))), dict(_packages())
        contents = _contents(tuple(sorted(sources)))
    except OSError as error:  # Someone is installing.
        raise NotStorable(str(error)) from error
    # The process may run the old code, and would store its results as those of the new.
    imported_at = sys.modules["fulgurite"]._IMPORTED_AT
    for path, status in (sources | packages).items():
        if status.st_ctime_ns >= imported_at:
            raise NotStorable(f"{path} has changed since this process started")
    variables = (x for x in os.environ.items() if x[0].startswith(_VARIABLES))
    parts = (
        *(sys.version, sys.flags.optimize, torch.__version__, torch.version.git_version),
        contents,
        sorted((path, status.st_mtime_ns) for path, status in packages.items()),
        sorted(x for x in variables if not x[0].startswith(_IRRELEVANT)),
        *(platform.machine(), named_compiler(), settings.of_the_machine(), settings.of_kernels()),
    )
    return digest(repr(parts))


def require_own_code() -> None:
    """It takes a while, so call it just before an entry is used or stored."""
    for name in _replaced_code():
        raise NotStorable(f"{name} has been replaced")


def _sources(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    for entry in _entries(folder):
        if entry.name.endswith((".py", ".c", ".h", ".in")) and entry.is_file():
            yield entry.path, entry.stat()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _sources(entry.path)


def _packages() -> Iterator[tuple[str, os.stat_result]]:
    """The records of what is installed, whose names have the versions."""
    for folder in dict.fromkeys(map(os.path.abspath, sys.path)):
        for entry in _entries(folder):
            if entry.name.endswith((".dist-info", ".egg-info")):
                yield entry.path, entry.stat(follow_symlinks=False)


def _entries(folder: str) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


@functools.cache
def _contents(paths: tuple[str, ...]) -> str:
    if not paths:
        raise NotStorable("the source of Fulgurite cannot be read")
    total = hashlib.sha256()
    for path in paths:
        with open(path, "rb") as file:
            total.update(path.encode() + file.read())
    return total.hexdigest()


def _replaced_code() -> Iterator[str]:
    """The functions of the compiler that are someone else's now, as under a test's patch."""
    for name, module in list(sys.modules.items()):
        for key, x in vars(module).copy().items() if name.startswith(_COMPILER) else ():
            is_class = isinstance(x, type) and x.__module__ == name
            if any(map(_is_foreign, vars(x).values())) if is_class else _is_foreign(x):
                yield f"{name}.{key}"


def _is_foreign(x: Any) -> bool:
    if type(x) is FunctionType:
        file = x.__code__.co_filename
        is_generated = file.startswith("<") and x.__globals__.get("__name__") != "__main__"
        return not (is_installed(file) or is_generated)
    return type(x).__module__ == "unittest.mock"
