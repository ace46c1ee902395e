"""The `fusion` dialect: isolated regions of `prim` ops, each of which becomes one kernel."""

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.ir import Attribute, Operation

from fulgurite.dialects.prim import can_fail, kind_of
from fulgurite.ir import functions
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.op import Op, Parameter
from fulgurite.ir.operator import Operator, operator
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import TensorType, has_grad
from fulgurite.ir.value import Value
from fulgurite.ir.verifier import format_types, verifier

# The target that builds the region's kernel. Without one, its ops run one by one.
# On a library call, the target that has a quicker way to make it.
TARGET = "fusion.target"
# Why lowering left it without a target.
REFUSAL = "fusion.refusal"
# For each result, the position of an operand whose memory it may take, or `none`.
OVERWRITES = "fusion.overwrites"

# Its block takes the operands and yields the results, which share memory with nothing.
region = Operator("fusion.region", (Parameter("inputs"),), None, variadic=True, regions=1)


@operator("fusion.yield", variadic=True, is_terminator=True)
def yield_(*values: Value) -> Sequence[Attribute]:
    return ()


def regions(module: ModuleOp) -> list[Op]:
    ops = functions.bodies(module)
    return [op for op in ops if op.operator is region]


def target_of(op: Operation) -> str | None:
    name = op.attributes.get(TARGET)
    return name.data if isinstance(name, StringAttr) else None


def checks_values(region: Op) -> bool:
    """Whether it fails at a bad index or a zero divisor."""
    return any(map(can_fail, functions.ops_of(region.regions[0].block)))


def overwrites(op: Operation) -> Sequence[int | None]:
    stated = op.attributes.get(OVERWRITES) if op.regions else None
    return stated.data.value if isinstance(stated, LiteralAttr) else ()


@verifier(region)
def _(op: Op, module: ModuleOp) -> None:
    require(len(op.regions[0].blocks) == 1, "fusion.region needs exactly one block")
    block = op.regions[0].block
    last = block.last_op
    if not isinstance(last, Op) or last.operator is not yield_:
        raise InvalidIR("fusion.region must end in fusion.yield")
    for what, inside, outside in (
        ("takes", block.arg_types, op.operand_types),
        ("yields", last.operand_types, op.result_types),
    ):
        if tuple(inside) != tuple(outside):
            found = f"{format_types(inside)}, not {format_types(outside)}"
            raise InvalidIR(f"the block of fusion.region {what} {found}")
    types = (*op.operand_types, *op.result_types)
    require(not any(map(has_grad, types)), "a kernel has no gradient: run autodiff before fuse")
    require(
        op.results and all(isinstance(type, TensorType) for type in op.result_types),
        "fusion.region must yield tensors",
    )
    reused = overwrites(op)
    require(
        isinstance(reused, tuple)
        and len(reused) in (0, len(op.results))
        and all(
            index is None or (type(index) is int and 0 <= index < len(op.operands))
            for index in reused
        ),
        f"{OVERWRITES} needs the position of an operand, or none, for each result",
    )
    held = dict.fromkeys(t for each in op.walk() for t in (*each.operand_types, *each.result_types))
    tensors = [type for type in held if isinstance(type, TensorType)]
    require(len({type.device for type in tensors}) == 1, "a fusion.region works on one device")
    require(
        not any(map(ShapeEnv(module).is_empty, tensors)), "a fusion.region has no empty tensors"
    )
    for inner in block.ops:
        if inner is not last and kind_of(inner) is None:
            allowed = inner.name in ("torch.constant", "torch.size")
            require(allowed, f"fusion.region holds only prim ops, found {inner.name}")
