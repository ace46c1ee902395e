from collections.abc import Hashable, Mapping
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.passes import ModulePass

from fulgurite.ir import functions
from fulgurite.ir.builder import CHECKPOINT
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.tags import own_attributes
from fulgurite.ir.types import has_grad


@dataclass(frozen=True)
class CSE(ModulePass):
    """Merge equal ops.

    Ops with `grad` stay apart until `autodiff` has run: merging them would join the histories
    of outputs that are independent in eager.
    """

    name = "cse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in functions.functions(op):
            for block in functions.blocks(func):
                merge_equal_ops(block)


def merge_equal_ops(block: Block, histories: Mapping[Op, Hashable] | None = None) -> None:
    """Ops with `grad` are merged only if `histories` has the same for both."""
    ops, histories = functions.ops_of(block), histories or {}
    with_grad = [op for op in ops if any(map(has_grad, op.result_types))]
    kept_apart = {op for op in with_grad if op not in histories}
    if with_grad:
        # Merged with a value that backward needs, a result could no longer be overwritten.
        results = (op for op in ops if op.operator.has_identity and op.operands)
        kept_apart |= {functions.storage_root(op.operands[0]).owner for op in results}
    first: dict[Hashable, Op] = {}
    for op in ops:
        distinct = op.effect is not Effect.NONE or op.regions or op.operator.has_identity
        if distinct or op in kept_apart:
            continue
        region = op.attributes.get(CHECKPOINT) if op.operands else None
        key = op.operator, tuple(op.operands), op.properties["args"], op.result_types, region
        key += (*own_attributes(op), histories.get(op)) if op.operands else ()
        if (earlier := first.setdefault(key, op)) is not op:
            functions.replace_op(op, earlier.results)
