"""What every target needs to know about a `fusion.region`."""

from collections.abc import Hashable, Iterable, Sequence

from xdsl.ir import SSAValue

from fulgurite.dialects.prim import Kind, kind_of
from fulgurite.ir import functions, layouts
from fulgurite.ir.op import Op

# These ops are in so many kernels that a label names them only if it has room.
_COMMON = {
    *("cast", "full", "iota", "add", "sub", "mul", "div", "neg"),
    *("where", "and", "ge", "lt", "ne"),
}
_MAX_IN_A_LABEL = 5


def signature(region: Op) -> Hashable:
    """Equal for regions that can share one kernel, such as those of repeated layers."""
    block = region.regions[0].block
    numbers: dict[SSAValue, int] = {arg: at for at, arg in enumerate(block.args)}
    steps: list[Hashable] = []
    for op in block.ops:
        steps.append((op.name, op.properties["args"], tuple(numbers[x] for x in op.operands)))
        numbers.update((result, len(numbers)) for result in op.results)
    strides = (*layouts.operand_strides(region), *layouts.result_strides(region))
    return tuple(block.arg_types), strides, tuple(steps)


def distinct(regions: Iterable[Op]) -> Sequence[Op]:
    return list({signature(region): region for region in regions}.values())


def label(region: Op) -> str:
    """A readable identifier made of a region's most telling kinds of computation."""
    ops = functions.ops_of(region.regions[0].block)
    names = [op.name.removeprefix("prim.") for op in ops if kind_of(op) not in (None, Kind.VIEW)]
    names = list(dict.fromkeys(names))
    telling = sorted(names, key=lambda name: name in _COMMON)[:_MAX_IN_A_LABEL]
    return "_".join(("fused", *(name for name in names if name in telling)))
