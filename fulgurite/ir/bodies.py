"""A region of a foreign op, as the function that rules get for it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs
from xdsl.dialects.builtin import UnknownLoc
from xdsl.ir import Attribute, Block, Region, SSAValue
from xdsl.rewriter import Rewriter

from fulgurite.ir import foreign, functions
from fulgurite.ir.builder import current_builder
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.op import Op
from fulgurite.ir.op_verifier import require_types
from fulgurite.ir.operator import as_operand
from fulgurite.ir.types import TensorType, has_grad, without_grad
from fulgurite.ir.value import Value


@attrs.frozen(eq=False)
class Body:
    """Calling it emits the region's ops, and returns what the region yields."""

    region: Region
    # What stands for each value that the region uses from outside.
    captured: Mapping[SSAValue, Any]

    @classmethod
    def of(cls, region: Region, convert: Callable[[SSAValue], Any]) -> Self:
        return cls(region, {x: convert(x) for x in foreign.captured_by([region])})

    @property
    def block(self) -> Block:
        blocks = self.region.blocks
        require(len(blocks) == 1 and blocks[0].last_op, "needs regions of one block that yields")
        return blocks[0]

    @property
    def argument_types(self) -> Sequence[Attribute]:
        return self.block.arg_types

    @property
    def result_types(self) -> Sequence[Attribute]:
        return functions.terminator(self.block).operand_types

    def outside(self) -> dict[SSAValue, SSAValue]:
        """The captured values, with static scalars emitted anew."""
        return {x: as_operand(given).ssa for x, given in self.captured.items()}

    def __call__(self, *arguments: Any) -> Any:
        given = list(map(as_operand, arguments))
        if not all(isinstance(x, Value) for x in given):
            raise InvalidIR(f"a region takes values, got {arguments}")
        sides = self.argument_types, [x.ssa.type for x in given]
        require_types("the region takes", *([*map(without_grad, side)] for side in sides))
        mapping = self.outside() | {x: y.ssa for x, y in zip(self.block.args, given, strict=True)}
        grad_differs = any(old.type != new.type for old, new in mapping.items())
        *ops, end = self.block.ops
        for op in ops:
            copy = current_builder().insert(op.clone(mapping))
            if not isinstance(op.location, UnknownLoc):
                copy.location = op.location
            copy = copy if isinstance(copy, Op) else foreign.wrap(copy)
            if grad_differs:
                infer_grad(copy)
            mapping.update(zip(op.results, copy.results, strict=True))
        results = tuple(Value(mapping[y]) for y in end.operands)
        return results[0] if len(results) == 1 else results


def infer_grad(op: Op) -> None:
    """Give `grad` to the results that have it by the type rule, after the operands have changed."""
    reads_grad = any(map(has_grad, op.operand_types))
    if not reads_grad or isinstance(op, foreign.ForeignOp) or op.regions:
        flags = [reads_grad] * len(op.results)
    else:
        flags = list(map(has_grad, op.operator.result_types(op.arguments)))
    for result, grad in zip(op.results, flags, strict=True):
        if isinstance(type := result.type, TensorType) and type.grad != grad:
            Rewriter.replace_value_with_new_type(result, type.replace(grad=grad))
