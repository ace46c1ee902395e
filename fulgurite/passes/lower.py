"""Makes each `fusion.region` a kernel of a target, and runs that target's passes on it."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.passes import ModulePass

from fulgurite import targets
from fulgurite.analysis.tiles import is_tiled
from fulgurite.dialects import fusion
from fulgurite.dialects.fusion.ahead import is_building_ahead
from fulgurite.dialects.fusion.outlining import outline_kernels
from fulgurite.dialects.prim import elementwise
from fulgurite.dialects.torch.library import is_library_call
from fulgurite.ir import functions
from fulgurite.ir.contracts import Property
from fulgurite.ir.op import Op
from fulgurite.passes.memory.layouts import assign_layouts
from fulgurite.passes.memory.vectors import absorb_reshapes


def _lower(module: ModuleOp, wanted: str) -> None:
    _outline(module, wanted)
    for kernel in fusion.kernels(module):
        targets.run_passes(kernel, targets.remaining_passes(kernel))
        if is_building_ahead():
            targets.start_building(kernel)


def _outline(module: ModuleOp, wanted: str) -> None:
    for region in fusion.regions(module):
        target = targets.choose(wanted, region.values[0].device)
        if not isinstance(target, str) and target.device_type == "cpu":
            absorb_reshapes(region)
    assign_layouts(module)
    for func in functions.functions(module):
        for call in filter(is_library_call, functions.body(func)):
            first = next((y for y in call.values if y.is_tensor), call.values[0])
            target = targets.choose(wanted, first.device) if first.is_tensor else ""
            if not isinstance(target, str) and not first.grad and target.improves(call):
                call.attributes[fusion.TARGET] = StringAttr(target.name)
    for region in fusion.regions(module):
        body = region.regions[0].block
        target = targets.choose(wanted, region.values[0].device, tiles=is_tiled(body), ops=body.ops)
        if not isinstance(target, str):
            elementwise.expand(body, target.name)
        refusal = target if isinstance(target, str) else targets.refusal(target, body)
        region.attributes.pop(fusion.REFUSAL, None)
        if isinstance(target, str) or refusal:
            region.attributes[fusion.REFUSAL] = StringAttr(str(refusal))
        else:
            region.attributes[fusion.TARGET] = StringAttr(target.name)
    outline_kernels(module)


def _not_outlined(module: ModuleOp) -> Op | None:
    return next((op for op in fusion.regions(module) if fusion.REFUSAL not in op.attributes), None)


@dataclass(frozen=True)
class OutlineKernels(ModulePass):
    """Choose strides, and replace each region by a launch of a `fusion.kernel` of `target`.

    Equal regions share one kernel. This is the first step of `lower`.
    """

    name = "outline-kernels"
    requires = ("decompose", "fuse")
    establishes = Property("each region that a target takes is a kernel", _not_outlined)

    target: str = "auto"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _outline(op, self.target)


@dataclass(frozen=True)
class Lower(ModulePass):
    """Run `outline-kernels`, and then the passes of each kernel's target that are left.

    With `auto`, a region goes to the target that is installed for its device.
    """

    name = "lower"
    requires = ("decompose", "fuse")

    target: str = "auto"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _lower(op, self.target)


@dataclass(frozen=True)
class _LowerTo(ModulePass):
    """`lower`, for the target that ends the pass's name."""

    requires = ("decompose", "fuse")

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        _lower(op, self.name.removeprefix("lower-to-"))


class LowerToC(_LowerTo):
    """Make each region a vectorized, threaded C function."""

    name = "lower-to-c"


class LowerToNvFuser(_LowerTo):
    """Make each region an nvFuser `FusionDefinition`, on whichever device it was captured."""

    name = "lower-to-nvfuser"


class LowerToTriton(_LowerTo):
    """Make each region a few Triton kernels, on whichever device it was captured."""

    name = "lower-to-triton"
