"""Drops the results and the operands of a branch or a loop that nothing reads."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Block

from fulgurite.capture.failures import keep_what_may_fail
from fulgurite.dialects.torch import flow
from fulgurite.ir import functions
from fulgurite.ir.builder import current_builder
from fulgurite.ir.interfaces import fold
from fulgurite.ir.nodes import copy_block
from fulgurite.ir.op import Op
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import Value


def without_unused_arguments(operands: flow.Operands, blocks: Sequence[Block]) -> flow.Operands:
    """The blocks lose them too. Carries stay, and so does one of `xs`, which counts the trips."""
    positions = operands.split(range(len(operands.flat)))

    def used(group: Sequence[int]) -> list[int]:
        return [at for at in group if any(block.args[at].first_use for block in blocks)]

    xs = used(positions.xs) or positions.xs[-1:]
    kept = flow.Operands(positions.carries, xs, used(positions.invariants))
    for at in sorted(set(positions.flat) - set(kept.flat), reverse=True):
        for block in blocks:
            block.erase_arg(block.args[at])
    return kept.split(operands.flat[at] for at in kept.flat)


@fold(flow.cond, flow.while_loop, flow.scan)
def drop_unused_results(op: Op, *arguments: Any) -> list[Value | None] | None:
    """An operand stays even so: in eager it gives the results `grad`, and gets zeros."""
    carried = len(flow.operands_of(op).carries)
    kept = [y.index for y in op.results if y.index < carried or y.first_use]
    if len(kept) == len(op.results):
        return None
    blocks = [copy_block(region.block) for region in op.regions]
    for block in blocks[op.operator is flow.while_loop :]:
        flow.end_block(block, [functions.terminator(block).operands[at] for at in kept])
    new = flow.emit(op.operator, arguments, blocks)
    for block in blocks:
        keep_what_may_fail(current_builder().module, block)
        functions.erase_dead_ops(block)
    return list(map(dict(zip(kept, new.values, strict=True)).get, range(len(op.results))))


def stack_each_row_once(op: Op, *arguments: Any) -> list[Value] | None:
    """A pattern for a scan without `grad`, in which equal results need not stay apart."""
    if flow.trip_count(op) is None or any(map(has_grad, op.operand_types)):
        return None
    operands, (body,) = flow.operands_of(op), flow.bodies_of(op)
    stacks = dict(zip(operands.split(body.args).xs, operands.xs, strict=True))
    carried, yielded = len(operands.carries), functions.terminator(body).operands
    rows = yielded[carried:]
    if len(new := [x for x in dict.fromkeys(rows) if x not in stacks]) == len(rows):
        return None
    block = copy_block(body)
    copies = dict(zip(yielded, functions.terminator(block).operands, strict=True))
    flow.end_block(block, map(copies.__getitem__, (*yielded[:carried], *new)))
    operands = without_unused_arguments(operands, [block])
    results = flow.emit(flow.scan, [*operands, op.argument("reverse")], [block]).values
    stacks.update(zip(new, results[carried:], strict=True))
    return [*results[:carried], *map(stacks.__getitem__, rows)]
