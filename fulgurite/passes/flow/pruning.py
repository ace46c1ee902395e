"""Drops the results and the operands of a branch or a loop that nothing reads."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Block

from fulgurite.capture.failures import keep_what_may_fail
from fulgurite.dialects.torch import flow
from fulgurite.ir import functions
from fulgurite.ir.builder import current_builder
from fulgurite.ir.interfaces import fold
from fulgurite.ir.op import Op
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
    blocks = [flow.copy_of(region.block) for region in op.regions]
    for block in blocks[op.operator is flow.while_loop :]:
        flow.end_block(block, [functions.terminator(block).operands[at] for at in kept])
    new = flow.emit(op.operator, arguments, blocks)
    for block in blocks:
        keep_what_may_fail(current_builder().module, block)
        functions.erase_dead_ops(block)
    return list(map(dict(zip(kept, new.values, strict=True)).get, range(len(op.results))))
