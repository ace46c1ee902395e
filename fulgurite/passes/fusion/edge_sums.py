"""Part of `fuse`: takes the short sums of each edge of a graph, one for each head, in two steps.

As loops they would need a pass of their own over the edges, with a row for each sum. In two steps
of a few terms each they are pointwise work, which vectorizes and joins the other work on an edge.
"""

from xdsl.ir import Block, SSAValue

from fulgurite.analysis.lookups import is_spreading_gather
from fulgurite.dialects import prim
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder, Provenance
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv

# The lanes of the first step's result, by the number of terms.
_LANES = {**dict.fromkeys(range(12, 32, 4), 4), **dict.fromkeys(range(32, 65, 8), 8)}


def split_edge_sums(block: Block, shape_env: ShapeEnv) -> None:
    on_edges: set[SSAValue] = set()
    for op in functions.ops_of(block):
        is_on_edges = not on_edges.isdisjoint(op.operands)
        follows = is_on_edges and prim.kind_of(op) in (prim.Kind.POINTWISE, prim.Kind.VIEW)
        if follows or is_spreading_gather(op, shape_env):
            on_edges.update(op.results)
        elif is_on_edges and op.operator is prim.sum:
            _split(op)


def _split(op: Op) -> None:
    x, dims = op.arguments
    *kept, terms = x.shape
    has_heads = sum(size != 1 for size in kept) > 1
    if x.device.type != "cpu" or x.grad or dims != (len(kept),) or not has_heads:
        return
    if (lanes := _LANES.get(terms)) is not None:
        with Builder.before(op) as builder:
            builder.provenance = Provenance.of(op)
            partial = prim.sum(prim.reshape(x, (*kept, terms // lanes, lanes)), dims)
            total = prim.sum(prim.reshape(partial, (*kept, lanes)), dims)
        functions.replace_op(op, [total.ssa])
