"""Which loop nests do the right thing where a size that depends on data is 0."""

from xdsl.ir import Block

from fulgurite.dialects import prim
from fulgurite.ir import functions, sizes
from fulgurite.ir.op import Op
from fulgurite.ir.value import Value


def only_counts_rows(body: Block) -> bool:
    """Then every access to an empty tensor is inside an empty loop, and no index divides by 0."""
    return all(map(_keeps_rows_apart, filter(prim.kind_of, functions.ops_of(body))))


def _keeps_rows_apart(op: Op) -> bool:
    tensors = [x for x in map(Value, (*op.operands, *op.results)) if x.is_tensor]
    extents = ([size for size in x.shape if size != 1] for x in tensors)
    if any(sizes.depends_on_data(each[1:]) for each in extents):
        return False
    # These choose a position, and may load from it before they know whether it is needed.
    if op.operator in (prim.gather, prim.scatter, prim.slice):
        return not sizes.depends_on_data(op.arguments[0].shape[op.argument("dim")])
    is_plain = prim.kind_of(op) not in (prim.Kind.MOVEMENT, prim.Kind.CONTRACTION)
    return is_plain or not sizes.depends_on_data([x.shape for x in tensors])
