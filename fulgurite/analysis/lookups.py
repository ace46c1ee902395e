"""How the two sides of a gather or a scatter compare in size, at the example sizes."""

from fulgurite.dialects import prim
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv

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
