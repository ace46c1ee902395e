"""What a branch or a loop keeps for its backward, which computes all other values again."""

from xdsl.ir import Block, SSAValue

from fulgurite.dialects.torch import flow
from fulgurite.dialects.torch.aten import zeros
from fulgurite.dialects.torch.library import Fact, facts_of
from fulgurite.ir import functions
from fulgurite.ir.builder import CHECKPOINT, KEPT, Builder
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value


def residuals_of(op: Op, body: Block) -> list[SSAValue]:
    """What cannot be computed again, and in a loop the carries and what would take long to.

    A branch keeps no more than it must, since the other branch has to make zeros in its place.
    """
    args = flow.operands_of(op).split(body.args)
    found: list[SSAValue] = list(args.carries)
    varying = {*args.carries, *args.xs}
    for inner in functions.ops_of(body):
        if varies := not varying.isdisjoint(inner.operands):
            varying.update(inner.results)
        if inner.effect is not Effect.NONE or (varies and _is_worth_keeping(inner)):
            found += (y for y in inner.results if isinstance(y.type, TensorType))
    return found


def _is_worth_keeping(op: Op) -> bool:
    is_costly = bool(facts_of(op.operator) & (Fact.MATMUL | Fact.CONVOLUTION))
    return is_costly and (CHECKPOINT not in op.attributes or KEPT in op.attributes)


def yield_residuals(op: Op) -> None:
    """Give the op a result for each. `canonicalize` drops those that backward has not read."""
    count, bodies = len(op.results), flow.bodies_of(op)
    carried = len(flow.operands_of(op).carries)
    for body in bodies:
        yielded = set(functions.terminator(body).operands[carried:])
        missing = [x for x in residuals_of(op, body) if x not in yielded]
        for block in bodies:
            with Builder.before(end := functions.terminator(block)):
                added = missing if block is body else [zeros(Value(x).type).ssa for x in missing]
            flow.end_block(block, [*end.operands, *added])
    flow.update_results(op, count)
