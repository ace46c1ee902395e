"""Launches a kernel that a target has built, and goes on in another way if the target gives up."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fulgurite import torch_internals as internals
from fulgurite.runtime.later import Later
from fulgurite.runtime.timing import timed

# Called with the symbols' values by name, then a kernel's operands in its stated strides.
# Returns a tensor for each result, in memory of its own, or None to leave this call to ATen.
# For a target that `takes_outs`, it may also be given `outs`: the tensors to write and return.
KernelFunction = Callable[..., Sequence[torch.Tensor] | None]

# The driver's words for the errors after which no kernel can run on the device. They
# are no refusal, since ATen would meet them too.
FATAL_CUDA_ERRORS = re.compile(
    "device-side assert|illegal (memory access|instruction)|misaligned address|launch failure"
    "|uncorrectable|timed out|stream is capturing|during capture"
)


class KernelRefused(Exception):
    """Building or launching a kernel failed in a compiler that is not ours, or on a full disk."""

    def __init__(self, reason: str, reproducer: str, suffix: str) -> None:
        """`reproducer` is the source of a file that shows the failure, and `suffix` its ending."""
        super().__init__(reason)
        self.reproducer, self.suffix = reproducer, suffix


class Launcher:
    """Runs a kernel or a region. What a target refuses goes to the next one, and last to ATen."""

    def __init__(
        self, fused: Later[Any], name: str, target: str | None, refusal: str | None, on_cpu: bool
    ) -> None:
        """`fused` gives all that needs the IR: a `lowering.host.kernels.Fused`."""
        self._fused, self.name, self._on_cpu = fused, name, on_cpu
        self.target = self._stated = target
        self.kernel: KernelFunction = self._interpret
        # Why it runs through ATen, if it does.
        self.refusal = refusal
        # The dtype and shape that it checks before each launch, by the operand's position.
        self.checked: dict[int, tuple[torch.dtype, Callable[..., Any]]] = {}
        # Gives the sizes from data, if the kernel cannot be launched where one of them is 0.
        self.doubtful_sizes: Callable[..., Sequence[int]] | None = None
        # On a GPU, a target may compile or load a kernel only when it is first launched.
        self.first_seconds = 0.0

    @property
    def op(self) -> Any:
        return self._fused().op

    @property
    def is_as_stated(self) -> bool:
        """Whether the target in the IR runs it, or ATen where that names none."""
        return self.target == self._stated and (self.refusal is None or self.target is None)

    def __call__(
        self, symbols: Mapping[str, Any], *operands: Any, **outs: Any
    ) -> Sequence[torch.Tensor]:
        for index, (dtype, shape) in self.checked.items():
            if operands[index].dtype is not dtype or operands[index].shape != shape(symbols):
                raise RuntimeError(
                    f"{self._fused().line}: a kernel was compiled for a tensor of {dtype} "
                    f"and shape {list(shape(symbols))}, but got {operands[index].dtype} and "
                    f"{list(operands[index].shape)}. Either the fake implementation of the op that "
                    "made it is wrong, or it was replaced between forward and backward."
                )
        if self.doubtful_sizes is not None and 0 in self.doubtful_sizes(symbols):
            return self._interpret(symbols, *operands)
        try:
            if internals.is_profiling():
                with internals.profiled_as(f"fulgurite::{self.name}"):
                    results = self.kernel(symbols, *operands, **outs)
            else:
                results = self.kernel(symbols, *operands, **outs)
        except KernelRefused as refusal:
            self.take(refusal)
            return self(symbols, *operands)
        return self._interpret(symbols, *operands) if results is None else results

    def take(self, built: KernelFunction | KernelRefused) -> None:
        """What its target has made of the kernel."""
        if not isinstance(built, KernelRefused):
            # Only the target in the IR has said that the results may overwrite operands.
            is_stated = self.target == self._stated
            self._built = built if is_stated else lambda *given, **into: built(*given)
            self.kernel = self._built if self._on_cpu else self._launch_first
        elif successor := self._fused().hand_on(self.target, built):
            self.target = successor[0]
            self.take(successor[1])
        else:
            self.kernel, self.refusal = self._interpret, str(built)

    def _launch_first(self, *given: Any, **into: Any) -> Any:
        if self.kernel != self._launch_first:  # Someone has put a wrapper around it.
            return self._built(*given, **into)
        self.kernel = self._built
        with timed("first launch") as phase:
            results = self._built(*given, **into)
        self.first_seconds += phase.seconds
        return results

    def _interpret(
        self, symbols: Mapping[str, Any], *operands: Any, **_: Any
    ) -> Sequence[torch.Tensor]:
        return self._fused().ops(symbols, list(operands))
