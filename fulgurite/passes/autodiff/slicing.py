"""Copies of the ops from which some values follow."""

from collections.abc import Callable, Iterable, Sequence

from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, SSAValue

from fulgurite.ir import functions
from fulgurite.ir.op import Op, producer


def extract(
    block: Block,
    results: Sequence[SSAValue],
    is_given: Callable[[SSAValue], bool],
    also: Iterable[Op] = (),
) -> tuple[Block, list[SSAValue]]:
    """A new block that runs `also` and gives `results`, and the values that it takes for that."""
    ops, taken = set(also), set[SSAValue]()
    waiting = [*results, *(x for op in ops for x in op.operands)]
    while waiting:
        if (op := producer(value := waiting.pop())) is None or is_given(value):
            taken.add(value)
        elif op not in ops:
            ops.add(op)
            waiting += op.operands
    given = [x for x in values_of(block) if x in taken]
    new = Block(arg_types=[x.type for x in given])
    known: dict[SSAValue, SSAValue] = dict(zip(given, new.args, strict=True))
    mapping = dict(known)
    for op in filter(ops.__contains__, functions.ops_of(block)):
        new.add_op(op.clone(mapping))
        mapping.update((y, known[y]) for y in op.results if y in known)
    new.add_op(ReturnOp(*(mapping[y] for y in results)))
    return new, given


def values_of(block: Block) -> list[SSAValue]:
    return [*block.args, *(y for op in block.ops for y in op.results)]


def move_into(block: Block, other: Block, arguments: Sequence[SSAValue | None]) -> list[SSAValue]:
    """Move the ops of `other` to the end of the block, and give what it returned."""
    for old, new in zip(other.args, arguments, strict=True):
        if new is not None:
            old.replace_all_uses_with(new)
    end = functions.terminator(other)
    results = list(end.operands)
    other.erase_op(end)
    block.add_ops([other.detach_op(op) for op in list(other.ops)])
    return results
