"""What a target is, and which ones are installed. Ours are found by entry point like any other."""

import contextlib
import functools
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib import metadata
from typing import NamedTuple, Protocol

import torch
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Operation

from fulgurite.analysis.tiles import Untileable, is_tiled, tiling_of
from fulgurite.dialects import fusion, prim
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.prim import elementwise
from fulgurite.dialects.text import format_module
from fulgurite.ir import interfaces
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.op import Op, location_of
from fulgurite.runtime.launchers import KernelFunction, KernelRefused

__all__ = ["Kernel", "KernelFunction", "KernelPass", "KernelRefused", "Target", "target"]

ENTRY_POINTS = "fulgurite.targets"
# So that a program on one device does not import the targets of another.
_OUR_DEVICES = {"c": "cpu", "nvfuser": "cuda", "triton": "cuda"}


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
    # Among a device's targets, `auto` takes the highest that is installed. Ours have 1 or 2.
    priority: int = 0
    # In the order in which they run.
    passes: Sequence[KernelPass] = ()
    # Whether its kernels write into buffers that they are given. If not, they allocate their own.
    takes_outs: bool = False
    # Whether it builds the regions of `tile-scores`, which `analysis/tiles.py` describes.
    takes_tiles: bool = False
    # The optional `prim` ops that it knows, such as "prim.scatter". It is asked about no other.
    optional_ops: Collection[str] = ()

    def missing(self) -> str | None:
        """What this machine lacks for building kernels, if anything."""
        return None

    def can_fuse(self, op: Op) -> bool:
        """Whether a `prim` op can be part of a kernel. Needs nothing installed."""
        return True

    def why_not(self, op: Op) -> str:
        """For `explain()`, about an op that it cannot fuse."""
        return f"{self.name} cannot fuse {op.name}"

    def cost(self, op: Op) -> int:
        """The simple instructions for each element of a `prim` op. A cheap op may be repeated."""
        return interfaces.cost(op)

    def source(self, kernels: Sequence[Kernel], /) -> str:
        """One standalone file with the kernels. Needs nothing installed."""
        return "".join(format_module(kernel.op) for kernel in kernels)

    def expect(self, ops: Sequence[Op], /) -> None:
        """These captured ops will be lowered and run. It may start what they are likely to need."""

    def start_building(self, kernel: Kernel, /) -> None:
        """It has just been lowered, and `build` will get it unless a later pass changes it."""

    @abstractmethod
    def build(self, kernels: Sequence[Kernel], /) -> Sequence[KernelFunction | KernelRefused]:
        """A function for each kernel. That may also raise `KernelRefused` when called."""
        ...

    def longest_row(self, device: torch.device) -> int:
        """How many elements a kernel can hold on chip between its passes over them."""
        return 32768

    def overwritable(self, kernel: Kernel, /) -> Sequence[Collection[int]]:
        """For each result, the operands that the kernel may write it over."""
        return [() for _ in kernel.results]

    def runs_when_empty(self, body: Block) -> bool:
        """Whether its kernel for these ops may be launched where a size from data is 0.

        If not, such a call runs the `prim` ops one by one.
        """
        return False

    def outruns_library(self, dtype: torch.dtype) -> bool:
        """Whether, on this machine, it multiplies tiles of `dtype` quicker than PyTorch does."""
        return False

    def improves(self, call: Op) -> bool:
        """Whether it has a quicker way than ATen's to make a library call."""
        return False

    def build_call(self, call: Op) -> Callable[..., Sequence[torch.Tensor]]:
        """That way. It takes the op's arguments."""
        raise ValueError(f"{self.name} does not improve {call.name}")


@functools.cache
def _entry_points() -> dict[str, metadata.EntryPoint]:
    found = {entry.name: entry for entry in metadata.entry_points(group=ENTRY_POINTS)}
    if "c" not in found:
        raise RuntimeError(f"Fulgurite's own {ENTRY_POINTS} are missing; install the package again")
    return dict(sorted(found.items()))


def third_party() -> list[str]:
    return [x.name for x in _entry_points().values() if not x.module.startswith("fulgurite.")]


@functools.cache
def target(name: str) -> Target:
    if (entry := _entry_points().get(name)) is None:
        raise ValueError(f"there is no target {name!r}; choose from {', '.join(_entry_points())}")
    listed = f"{entry.value}, which is listed under {ENTRY_POINTS}"
    try:
        loaded = entry.load()
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot load {listed}: {error}") from error
    if Target not in type(loaded).__mro__ or getattr(loaded, "name", None) != name:
        raise ValueError(f"{listed}, is no instance of Target with the name {name!r}")
    return loaded


@functools.cache
def _serving(device_type: str) -> list[Target]:
    """The preferred one first."""
    names = (name for name in _entry_points() if _OUR_DEVICES.get(name, device_type) == device_type)
    found = (known for known in map(target, names) if known.device_type == device_type)
    return sorted(found, key=lambda known: -known.priority)


def choose(
    wanted: str, device: torch.device, *, tiles: bool = False, ops: Iterable[Operation] = ()
) -> Target | str:
    """The target named `wanted`, or for "auto" the device's own. Otherwise why there is none.

    With `tiles`, a target that takes none passes the region on to the next that is installed.
    "auto" prefers a target that knows the optional ones among `ops`, and that can read bytes.
    """
    if tiles:
        if isinstance(first := choose(wanted, device), str) or first.takes_tiles:
            return first
        able = (other for other in _after(first) if other.takes_tiles and not other.missing())
        return next(able, f"{first.name} takes no tiled region")
    if wanted != "auto":
        return target(wanted)
    candidates = _serving(device.type)
    ops = list(ops) if len(candidates) > 1 else []
    optional = {op.name for op in ops if _is_optional(op)}
    on_bytes = list(filter(_has_bytes, ops))

    def lacks(each: Target) -> bool:
        return not optional <= set(each.optional_ops) or bool(unsupported(each, on_bytes))

    for candidate in sorted(candidates, key=lacks):
        if candidate.missing() is None:
            return candidate
    return (
        "; ".join(str(candidate.missing()) for candidate in candidates)
        or "no target serves that device"
    )


def announce(wanted: str, ops: Iterable[Op]) -> None:
    """Tell each device's likeliest target which ops are coming."""
    by_device: defaultdict[str, list[Op]] = defaultdict(list)
    for op in ops:
        if first := next((y for y in op.values if y.is_tensor), None):
            by_device[first.device.type].append(op)
    for device_type, own in by_device.items():
        for likeliest in _serving(device_type)[:1] if wanted == "auto" else [target(wanted)]:
            if likeliest.device_type == device_type:
                likeliest.expect(own)


def start_building(kernel: Kernel) -> None:
    chosen = target(kernel.target) if kernel.target else None
    if chosen and chosen.device_type == kernel.device.type and not chosen.missing():
        # A later pass may yet mend it. If none does, `build` raises.
        with contextlib.suppress(InvalidIR):
            chosen.start_building(kernel)


def _is_optional(op: Operation) -> bool:
    return isinstance(op, Op) and isinstance(op.operator, prim.Prim) and op.operator.optional


def _has_bytes(op: Operation) -> bool:
    """As what unpacks a quantized weight does."""
    dtypes = (getattr(type, "dtype", None) for type in (*op.operand_types, *op.result_types))
    return any(dtype in (torch.int8, torch.uint8) for dtype in dtypes)


def successor(name: str, kernel: Kernel) -> Target | None:
    """The installed target that takes over a kernel which the one named has refused."""
    later = (other for other in _after(target(name)) if other.device_type == kernel.device.type)
    able = (other for other in later if not other.missing() and not refusal(other, kernel.body))
    return next(able, None)


def _after(first: Target) -> Sequence[Target]:
    serving = _serving(first.device_type)
    return serving[serving.index(first) + 1 :]


def refusal(target: Target, body: Block) -> str | None:
    """Why a target cannot make a kernel of a block of `prim` ops, if it cannot."""
    if not (target.takes_tiles and is_tiled(body)):
        return unsupported(target, body.ops)
    try:
        tiling_of(body)
    except Untileable as error:
        return f"the region has a matmul, and cannot be tiled: {error}"
    is_own = (prim.Kind.CONTRACTION, prim.Kind.SCATTER)
    return unsupported(target, (op for op in body.ops if prim.kind_of(op) not in is_own))


def unsupported(target: Target, ops: Iterable[Operation]) -> str | None:
    """Why a target cannot fuse one of the `prim` ops among `ops`, if it cannot."""
    for op in (op for op in ops if isinstance(op, Op) and prim.kind_of(op)):
        if _is_optional(op) and op.name not in target.optional_ops:
            return f"{target.name} cannot fuse {op.name}"
        if not elementwise.lacks_spelling(op.operator, target.name):
            if not target.can_fuse(op):
                return target.why_not(op)
        elif getattr(op.operator, "expansion", None) is None:
            return f"{op.name} has no spelling for {target.name}, and no expansion"
    return None


def remaining_passes(kernel: Kernel) -> Sequence[KernelPass]:
    """Those of its target that come after the kernel's stage."""
    try:
        passes = target(kernel.target).passes if kernel.target else ()
    except ValueError as error:
        raise InvalidIR(str(error), location_of(kernel.op)) from error
    names = [None, *(step.name for step in passes)]
    if kernel.target and kernel.stage not in names:
        message = f"the {kernel.target} target has no pass {kernel.stage!r}"
        raise InvalidIR(f"{fusion.STAGE} is wrong: {message}", location_of(kernel.op))
    return passes[names.index(kernel.stage) :] if passes else ()


def run_passes(kernel: Kernel, passes: Iterable[KernelPass]) -> Kernel:
    for step in passes:
        if not kernel.stage and (why := refusal(target(str(kernel.target)), kernel.body)):
            raise InvalidIR(f"@{kernel.name} cannot be lowered: {why}", location_of(kernel.op))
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
    copy.op.attributes.pop(fusion.STAGE, None)
    elementwise.expand(copy.body, name)
    return run_passes(copy, target(name).passes)


def overwritable(kernel: Kernel) -> Sequence[Collection[int]]:
    """For each result, the operands that a launch may write it over."""
    if kernel.target is None:
        return [() for _ in kernel.results]
    return target(kernel.target).overwritable(buildable(kernel))


def source(kernels: Sequence[Kernel]) -> str:
    """One file with kernels that have the same target."""
    return target(str(kernels[0].target)).source(list(map(buildable, kernels)))
