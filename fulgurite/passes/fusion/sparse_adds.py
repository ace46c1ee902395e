"""Part of `fuse`: a sparse scatter adds straight to the tensor that its result would be added to.

So the gradient of an embedding that is tied to the last layer takes no second table.
"""

import math

from xdsl.ir import Block

from fulgurite.analysis.lookups import is_sparse_scatter
from fulgurite.dialects import prim
from fulgurite.dialects.prim.lookups import reduction_of
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder, Provenance
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.op import producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value, is_tensor


def merge_sparse_adds(block: Block, shape_env: ShapeEnv) -> None:
    places: dict[object, int] = {op: at for at, op in enumerate(block.ops)}
    for op in functions.ops_of(block):
        if op.operator is not prim.add or op.values[0].grad:
            continue
        for term, other in (op.arguments, op.arguments[::-1]):
            scatter = producer(term)
            if not scatter or reduction_of(scatter) != "sum" or not term.ssa.has_one_use():
                continue
            start, *rest = scatter.arguments
            filled = made_by(start, prim.full)
            # Waiting for a later term would keep the updates in memory.
            is_ready = is_tensor(other) and places.get(other.ssa.owner, -1) < places[scatter]
            if is_ready and filled and filled[0] == 0 and is_sparse_scatter(scatter, shape_env):
                with Builder.before(op) as builder:
                    builder.provenance = Provenance.of(scatter)
                    total = other if _has_no_negative_zero(other) else other + start
                    merged = prim.scatter(total, *rest).ssa
                places[merged.owner] = places[op]
                functions.replace_op(op, [merged])
                scatter.detach()
                scatter.erase()
                break


def _has_no_negative_zero(x: Value) -> bool:
    """Adding 0.0 then changes nothing. Such is any sum that has started from 0.0."""
    while (op := producer(x)) and reduction_of(op) == "sum":
        x = op.arguments[0]
    terms = made_by(x, prim.add) or [x]
    filled = filter(None, (made_by(term, prim.full) for term in terms))
    return any(value == 0 and math.copysign(1, value) > 0 for value, *_ in filled)
