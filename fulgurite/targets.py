"""What a target is, and which ones there are. Each lives in a folder beside this file."""

import functools
import importlib
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Protocol

import torch

from fulgurite.ir.op import Op

# Called with the symbols' values by name, then a region's operands in its stated strides.
# Returns a tensor for each result, in memory of its own, or None to leave this call to ATen.
# A target with `overwritable` operands also takes `into`: for each result, None or the storage of
# such an operand.
Kernel = Callable[..., Sequence[torch.Tensor] | None]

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


class Target(Protocol):
    """Turns `fusion.region` ops, whose strides are stated, into kernels."""

    name: str
    device_type: str

    def missing(self) -> str | None:
        """What this machine lacks for building kernels, if anything."""
        ...

    def refusal(self, op: Op) -> str | None:
        """Why a `prim` op cannot be part of a kernel, if it cannot. Needs nothing installed."""
        ...

    def source(self, regions: Sequence[Op]) -> str:
        """One standalone file with a kernel for each region. Needs nothing installed."""
        ...

    def build(self, regions: Sequence[Op]) -> Sequence[Kernel | KernelRefused]:
        """A kernel for each region. A kernel may also raise `KernelRefused` when called."""
        ...

    def longest_row(self, device: torch.device) -> int:
        """How many elements a kernel can hold on chip between its passes over them."""
        return 32768

    def overwritable(self, region: Op) -> Sequence[Collection[int]]:
        """For each result, the operands that the kernel may write it over."""
        return [() for _ in region.results]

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
