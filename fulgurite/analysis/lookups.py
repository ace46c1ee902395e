"""How the two sides of a gather or a scatter compare in size, at the example sizes."""

from xdsl.ir import SSAValue

from fulgurite.dialects import prim
from fulgurite.ir import functions
from fulgurite.ir.layouts import Strides
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value

# With this many updates for each element, it pays to give each thread a copy of a scatter's result.
DENSE_UPDATES = 8


def is_spreading_gather(op: Op, shape_env: ShapeEnv) -> bool:
    """Whether it gives more than it reads from, as from the nodes of a graph to its edges."""
    if op.operator is not prim.gather:
        return False
    return shape_env.hint(op.values[0].numel) > shape_env.hint(op.argument("x").numel)


def is_sparse_scatter(op: Op, shape_env: ShapeEnv) -> bool:
    if op.operator is not prim.scatter:
        return False
    updates, elements = (shape_env.hint(op.argument(name).numel) for name in ("updates", "x"))
    return updates < DENSE_UPDATES * elements


def is_worth_packing(table: SSAValue, strides: Strides, shape_env: ShapeEnv) -> bool:
    """Whether a CPU gathers its rows many times over, and gaps keep it from loading vectors."""
    x, hint = Value(table), shape_env.hint
    has_gaps = x.ndim > 1 and x.shape[-1] != 1 and min(map(hint, strides)) == hint(strides[-1]) > 1
    if not has_gaps or x.device.type != "cpu":
        return False
    gathers = (
        op for op in functions.users(table) if isinstance(op, Op) and op.operator is prim.gather
    )
    read = sum(op.values[0].numel for op in gathers if op.argument("dim") < x.ndim - 1)
    return hint(read) >= DENSE_UPDATES * hint(x.numel)
