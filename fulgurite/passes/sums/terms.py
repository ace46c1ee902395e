"""A tree of additions, seen as a list of terms."""

from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue

from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions
from fulgurite.ir.op import Op, producer
from fulgurite.ir.types import has_grad

# Fewer terms are as quick in the kernel that adds them.
MIN_TERMS = 5
_ADD = aten("add.Tensor")


def is_plain(op: Operation | None, *names: str) -> bool:
    """Whether it is one of these ATen ops, and neither a checkpoint nor a pass has marked it."""
    return isinstance(op, Op) and op.operator in [*map(aten, names)] and not op.attributes


def _adds(op: Operation | None) -> bool:
    if not isinstance(op, Op) or op.operator is not _ADD or op.attributes:
        return False
    a, b, type = op.operands[0].type, op.operands[1].type, op.results[0].type
    return a == b == type and not has_grad(type) and op.arguments[2] == 1


def tree_of(total: SSAValue) -> tuple[list[Op], list[SSAValue]]:
    """The additions that give a value and nothing else, and their terms."""
    adds, terms, waiting = list[Op](), list[SSAValue](), [total]
    while waiting:
        op = producer(x := waiting.pop())
        if op and _adds(op) and (x is total or x.has_one_use()):
            adds.append(op)
            waiting += op.operands[:2]
        else:
            terms.append(x)
    return adds, terms


def long_sums(block: Block) -> list[list[Op]]:
    """For each, the ops whose one result is a term of it and nothing else, in the block's order."""
    ops, seen, found = functions.ops_of(block), set[Op](), list[set[object]]()
    for op in reversed(ops):
        if op.operator is _ADD and op not in seen:
            adds, terms = tree_of(op.results[0])
            seen.update(adds)
            if len(terms) >= MIN_TERMS:
                found.append({x.owner for x in terms if x.has_one_use()})
    return [[op for op in ops if op in own and len(op.results) == 1] for own in found]


def replace_terms(terms: Sequence[Op], total: SSAValue) -> None:
    """`total` is their sum, and stands just before the last of them."""
    for term in terms[:-1]:
        ((add, index),) = ((use.operation, use.index) for use in term.results[0].uses)
        functions.replace_op(add, [add.operands[1 - index]])
    terms[-1].results[0].replace_all_uses_with(total)
