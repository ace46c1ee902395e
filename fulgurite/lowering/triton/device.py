"""Compiles a kernel for a GPU and launches it, without the cost of Triton's own dispatch."""

import importlib
import subprocess
import textwrap
from collections.abc import Mapping
from typing import Any, NoReturn

import torch

from fulgurite.lowering.triton.plan import Launch, Plan
from fulgurite.lowering.triton.script import example_alignment, reproducer
from fulgurite.targets import FATAL_CUDA_ERRORS, KernelRefused


def capability(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def _failures() -> tuple[type[Exception], ...]:
    """Not `CompilationError` or `TypeError`, which would mean that our source or call is wrong."""
    errors = importlib.import_module("triton.runtime.errors")
    # At its first launch, Triton looks for the driver and builds a module with a C compiler.
    of_tools = AssertionError, subprocess.CalledProcessError, OSError, ImportError
    return RuntimeError, errors.PTXASError, errors.OutOfResources, *of_tools


class DeviceKernel:
    """Keeps one binary for each way in which its pointers and sizes are aligned."""

    def __init__(
        self, plan: Plan, launch: Launch, scope: Mapping[str, Any], device: torch.device
    ) -> None:
        self._plan, self._launch, self._scope, self._device = plan, launch, scope, device
        # These come first among the parameters.
        self._addresses = range(sum(parameter.is_address for parameter in launch.parameters))
        self._binaries: dict[tuple[int, ...], Any] = {}

    def __call__(self, symbols: Mapping[str, Any], programs: int, *arguments: Any) -> None:
        aligned = tuple([index for index in self._addresses if arguments[index] % 16 == 0])
        try:
            binary = self._binaries.get(aligned) or self._compile(aligned)
            binary[programs, 1, 1](*arguments)
        except _failures() as error:
            self._refuse(error, symbols, aligned)

    def prepare(self) -> Any:
        """Compiles the binary that the example needs."""
        aligned = example_alignment(self._plan, self._launch)
        try:
            return self._compile(aligned)
        except _failures() as error:
            self._refuse(error, self._plan.hints, aligned)

    def _compile(self, aligned: tuple[int, ...]) -> Any:
        launch, build = self._launch, self._scope["build"]
        self._binaries[aligned] = build(
            self._scope[launch.name], launch.types, aligned, launch.warps, capability(self._device)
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
        script = reproducer(self._plan, self._launch, symbols, aligned)
        raise KernelRefused(reason, script, ".py") from error
