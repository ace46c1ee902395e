"""Writes out a product of each state with a vector, so that the scan's kernel can take it along."""

from collections.abc import Iterator

from xdsl.ir import SSAValue

from fulgurite.dialects import prim
from fulgurite.dialects.prim.views import reshape_to
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.decompositions.base import widen
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value
from fulgurite.passes.steps.batching import has_sizes, is_marked

_BMM = aten("bmm")
_KEEP_THE_ORDER = tuple(map(aten, ("view", "expand", "clone")))
_COPIES = aten("clone"), aten("_to_copy"), prim.cast


def write_out_readouts(scan: Op) -> None:
    for op, position in dict(_readers(scan.results[0])).items():
        states, vector = op.arguments[:: -1 if position else 1]
        if op.values[0].shape[2 - position] != 1 or not states.dtype.is_floating_point:
            continue
        with Builder.before(op):
            states, summed = _unmerged(states), -1 - position
            shape = [*states.shape[:-2], 1, 1]
            shape[summed] = states.shape[summed]
            product = widen(states) * reshape_to(widen(vector), shape)
            total = prim.sum(product, [states.ndim + summed]).to(states.dtype)
            functions.replace_op(op, [reshape_to(total, op.values[0].shape).ssa])


def _readers(x: SSAValue) -> Iterator[tuple[Op, int]]:
    for use in x.uses:
        if not isinstance(op := use.operation, Op) or is_marked(op) or not has_sizes(op):
            continue
        if op.operator is _BMM:
            yield op, use.index
        elif len(op.results) == 1 and (op.operator.is_view or op.operator in _COPIES):
            yield from _readers(op.results[0])


def _unmerged(x: Value) -> Value:
    """The matrices with the leading dimensions that `matmul` has merged. Those may lie apart."""
    while (op := producer(x)) and op.operator in _KEEP_THE_ORDER:
        source = op.arguments[0]
        if (source.shape[-2:], source.numel, source.grad) != (x.shape[-2:], x.numel, x.grad):
            break
        x = source
    return x
