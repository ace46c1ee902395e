"""What a target is, and which ones there are. Each lives in a folder beside this file."""

import functools
import importlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch
from xdsl.dialects.builtin import StringAttr

from fulgurite.dialects import fusion
from fulgurite.dialects.fusion import Kernel
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.op import Op, location_of

# Called with the symbols' values by name, then a kernel's operands in its stated strides.
# Returns a tensor for each result, in memory of its own, or None to leave this call to ATen.
# A target with `overwritable` operands also takes `into`: for each result, None or the storage of
# such an operand.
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


class KernelPass(NamedTuple):
    """One step from a kernel's `prim` ops to what its target prints."""

    name: str
    run: Callable[[Kernel], None]
    # Whether the later passes and the printer need it. If not, it only makes the kernel faster.
    required: bool = True


class Target(Protocol):
    """Builds `fusion.kernel` ops. It is given only kernels on which its required passes ran."""

    name: str
    device_type: str
    # In the order in which they run.
    passes: Sequence[KernelPass] = ()

    def missing(self) -> str | None:
        """What this machine lacks for building kernels, if anything."""
        ...

    def refusal(self, op: Op) -> str | None:
        """Why a `prim` op cannot be part of a kernel, if it cannot. Needs nothing installed."""
        ...

    def source(self, kernels: Sequence[Kernel], /) -> str:
        """One standalone file with the kernels. Needs nothing installed."""
        ...

    def build(self, kernels: Sequence[Kernel], /) -> Sequence[KernelFunction | KernelRefused]:
        """A function for each kernel. That may also raise `KernelRefused` when called."""
        ...

    def longest_row(self, device: torch.device) -> int:
        """How many elements a kernel can hold on chip between its passes over them."""
        return 32768

    def overwritable(self, kernel: Kernel, /) -> Sequence[Collection[int]]:
        """For each result, the operands that the kernel may write it over."""
        return [() for _ in kernel.results]

    def improves(self, call: Op) -> bool:
        """Whether it has a quicker way than ATen's to make a library call."""
        return False

    def build_call(self, call: Op) -> Callable[..., Sequence[torch.Tensor]]:
        """That way. It takes the op's arguments."""
        raise ValueError(f"{self.name} does not improve {call.name}")


# For each device type, the targets that serve it, the preferred one first.
BY_DEVICE: Mapping[str, Sequence[str]] = {"cpu": ("c",), "cuda": ("nvfuser", "triton")}
NAMES = tuple(name for names in BY_DEVICE.values() for name in names)


@functools.cache
def target(name: str) -> Target:
    if name not in NAMES:
        raise ValueError(f"there is no target {name!r}; choose from {', '.join(NAMES)}")
    return importlib.import_module(f"fulgurite.lowering.{name}").TARGET


def successor(name: str, device: torch.device) -> Target | None:
    """The installed target that takes over what the one named has refused."""
    serving = BY_DEVICE.get(device.type, ())
    later = serving[serving.index(name) + 1 :] if name in serving else ()
    return next((each for each in map(target, later) if each.missing() is None), None)


def choose(wanted: str, device: torch.device) -> Target | str:
    """The target named `wanted`, or for "auto" the device's own. Otherwise why there is none."""
    if wanted != "auto":
        return target(wanted)
    candidates = [target(name) for name in BY_DEVICE.get(device.type, ())]
    for candidate in candidates:
        if candidate.missing() is None:
            return candidate
    return "; ".join(str(each.missing()) for each in candidates) or "no target serves that device"


def remaining_passes(kernel: Kernel) -> Sequence[KernelPass]:
    """Those of its target that come after the kernel's stage."""
    passes = target(kernel.target).passes if kernel.target else ()
    names = [None, *(step.name for step in passes)]
    if kernel.target and kernel.stage not in names:
        message = f"the {kernel.target} target has no pass {kernel.stage!r}"
        raise InvalidIR(f"{fusion.STAGE} is wrong: {message}", location_of(kernel.op))
    return passes[names.index(kernel.stage) :] if passes else ()


def run_passes(kernel: Kernel, passes: Iterable[KernelPass]) -> Kernel:
    for step in passes:
        step.run(kernel)
        kernel.op.attributes[fusion.STAGE] = StringAttr(step.name)
    return kernel


def buildable(kernel: Kernel) -> Kernel:
    """The kernel, or if a pipeline stopped early, a copy after the passes that it still needs."""
    missing = [step for step in remaining_passes(kernel) if step.required]
    if kernel.stage is None and missing:
        return retargeted(kernel, str(kernel.target))
    return run_passes(kernel.copy(), missing) if missing else kernel


def retargeted(kernel: Kernel, name: str) -> Kernel:
    """A copy that is lowered anew from its `prim` ops."""
    copy = kernel.copy()
    copy.op.attributes[fusion.TARGET] = StringAttr(name)
    return run_passes(copy, target(name).passes)


def overwritable(kernel: Kernel) -> Sequence[Collection[int]]:
    """For each result, the operands that a launch may write it over."""
    if kernel.target is None:
        return [() for _ in kernel.results]
    return target(kernel.target).overwritable(buildable(kernel))


def source(kernels: Sequence[Kernel]) -> str:
    """One file with kernels that have the same target."""
    return target(str(kernels[0].target)).source(list(map(buildable, kernels)))
