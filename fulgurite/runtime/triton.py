"""Compiles a kernel for a GPU and launches it, without the cost of Triton's own dispatch."""

import importlib
import linecache
import subprocess
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import attrs
import torch

from fulgurite.runtime.cache import digest
from fulgurite.runtime.later import Later
from fulgurite.runtime.launchers import FATAL_CUDA_ERRORS, KernelRefused


def load(source: str) -> dict[str, Any]:
    """The globals of a module of kernels."""
    scope: dict[str, Any] = {"__name__": f"fulgurite_{digest(source)}"}
    # Triton asks `inspect` for each kernel's text. From here, no other process can change it.
    path = f"{scope['__name__']}.py"
    linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
    exec(compile(source, path, "exec", dont_inherit=True), scope)
    return scope


def capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _failures() -> tuple[type[Exception], ...]:
    """Not `CompilationError` or `TypeError`, which would mean that our source or call is wrong."""
    errors = importlib.import_module("triton.runtime.errors")
    # At its first launch, Triton looks for the driver and builds a module with a C compiler.
    of_tools = AssertionError, subprocess.CalledProcessError, OSError, ImportError
    return RuntimeError, errors.PTXASError, errors.OutOfResources, *of_tools


@attrs.define(eq=False, slots=False)
class DeviceKernel:
    """Keeps one binary for each way in which its pointers and sizes are aligned."""

    # Gives the globals of its module.
    module: Later[dict[str, Any]]
    name: str
    types: Sequence[str]
    warps: int
    # The positions of the pointers and sizes, which come first among the parameters.
    addresses: range
    device: torch.device
    # Takes the symbols' values, or None for the example's, and the aligned positions.
    reproducer: Later[Callable[[Any, Sequence[int]], str]]
    _binaries: dict[tuple[int, ...], Any] = attrs.field(factory=dict, init=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_binaries": {}}  # Triton has a cache of its own.

    def __call__(self, symbols: Mapping[str, Any], programs: int, *arguments: Any) -> None:
        aligned = tuple([index for index in self.addresses if arguments[index] % 16 == 0])
        try:
            binary = self._binaries.get(aligned) or self._compile(aligned)
            binary[programs, 1, 1](*arguments)
        except _failures() as error:
            self._refuse(error, symbols, aligned)

    def prepare(self, aligned: tuple[int, ...]) -> Any:
        """Compiles the binary that the example needs."""
        try:
            return self._compile(aligned)
        except _failures() as error:
            self._refuse(error, None, aligned)

    def _compile(self, aligned: tuple[int, ...]) -> Any:
        module = self.module()
        self._binaries[aligned] = module["build"](
            module[self.name], self.types, aligned, self.warps, capability(self.device)
        )
        return self._binaries[aligned]

    def _refuse(self, error: Exception, symbols: Any, aligned: tuple[int, ...]) -> NoReturn:
        """Raises an error that ATen would meet as well, and makes any other a refusal."""
        message = str(error)
        if isinstance(error, torch.OutOfMemoryError) or FATAL_CUDA_ERRORS.search(message):
            raise error
        if "[CUDA]: out of memory" in message:
            raise torch.OutOfMemoryError(message) from error
        reason = textwrap.shorten(message, 300) or type(error).__name__
        raise KernelRefused(reason, self.reproducer()(symbols, aligned), ".py") from error


@attrs.frozen(eq=False)
class Host:
    """Runs one kernel of the IR. See `launchers.KernelFunction`."""

    run: Callable[..., Sequence[torch.Tensor]]
    # Each with the positions that are aligned in the example.
    kernels: Mapping[DeviceKernel, tuple[int, ...]]
    adds_in_any_order: bool

    def __call__(
        self, symbols: Mapping[str, Any], *operands: Any, outs: Any = None
    ) -> Sequence[torch.Tensor] | None:
        # It may have been turned on since the kernel was compiled, as between the two directions.
        if self.adds_in_any_order and torch.are_deterministic_algorithms_enabled():
            return None
        return self.run(symbols, *operands, outs)
