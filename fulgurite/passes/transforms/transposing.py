"""The JVP of an op that has only a VJP.

That is linear in the cotangents, so its own VJP with respect to those is the JVP.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block

from fulgurite.capture.formulas import Formulas
from fulgurite.dialects import prim
from fulgurite.dialects.torch.aten import aten, zeros
from fulgurite.dialects.torch.library import Fact, facts_of
from fulgurite.ir import functions
from fulgurite.ir.bodies import infer_grad
from fulgurite.ir.builder import Builder, current_builder
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import Op, producer
from fulgurite.ir.transforms import linear_in
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.inner import pull_back
from fulgurite.passes.autodiff.rules import Rules
from fulgurite.runtime.functions import flatten

_ZEROS = tuple(map(aten, ("zeros", "zeros_like", "new_zeros")))


def transposed_gradient(
    op: Op, tangents: Mapping[Value, Value], formulas: Formulas, *, is_trusted: bool
) -> list[Value | None]:
    """Emit the tangent of each result. Unless the VJP `is_trusted`, it must be provably linear."""
    builder, block = current_builder(), Block([end := ReturnOp()])
    cotangents = {y: Value(block.insert_arg(y.type, len(block.args))) for y in op.values if y.grad}
    given = list(cotangents.values())
    with Builder(builder.module, end):
        rules = Rules(formulas, lambda x: x, lambda x: Value(x) in tangents)
        partials = rules.partials(op, list(map(cotangents.get, op.values)))
    gradients = _with_grad_inferred(block, [partial for _, partial in partials])
    if not is_trusted:
        _require_linear(block, given, gradients)
    seeds = [tangents[Value(x)] for x, _ in partials]
    found = pull_back(builder.module, end, gradients, given, seeds, True, formulas=formulas)
    for cotangent in given:  # Only its type is still read, if anything.
        cotangent.ssa.replace_all_uses_with(zeros(cotangent.type).ssa)
    reached = [y for y, tangent in zip(cotangents, found, strict=True) if tangent]
    results = dict(zip(reached, _with_grad_inferred(block, [*filter(None, found)]), strict=True))
    functions.erase_dead_ops(block)
    block.erase_op(end)
    for new in functions.ops_of(block):
        new.detach()
        builder.insert(new)
    return list(map(results.get, op.values))


def _with_grad_inferred(block: Block, values: Sequence[Value]) -> list[Value]:
    """A value that gets another type is replaced, so these are given anew."""
    end = functions.terminator(block)
    end.operands = [x.ssa for x in values]
    for op in functions.ops_of(block):
        infer_grad(op)
    return list(map(Value, end.operands))


def _require_linear(block: Block, cotangents: Sequence[Value], gradients: Sequence[Value]) -> None:
    """A rule that clips a gradient, or adds to it, is the VJP of no function."""
    functions.erase_dead_ops(block)
    varying = set(cotangents)
    for op in functions.ops_of(block):
        if varying.isdisjoint(map(Value, op.operands)) or Fact.ONLY_SHAPES in facts_of(op.operator):
            continue
        if not _is_linear(op, varying):
            raise Unsupported(
                f"its gradient puts the cotangent through {op.name}, which is not known to be "
                "linear in it, so no JVP can be derived"
            )
        varying.update(op.values)
    if not all(gradient in varying or _is_zero(gradient) for gradient in gradients):
        raise Unsupported("its gradient does not follow from the cotangent, so it has no JVP")


def _is_linear(op: Op, varying: set[Value]) -> bool:
    named = dict(zip(op.operator.positions, map(flatten, op.arguments), strict=False))

    def varies(x: Any) -> bool:
        return isinstance(x, Value) and x in varying

    return any(
        all(
            varies(x) or x is None or _is_zero(x) if name in group else not varies(x)
            for name, leaves in named.items()
            for x in leaves
        )
        for group in linear_in(op)
    )


def _is_zero(x: Any) -> bool:
    if (op := producer(x)) is None:
        return not isinstance(x, Value) and x == 0
    is_filled = op.operator in (prim.full, aten("scalar_tensor"))
    if is_filled or (op.operator.is_view and linear_in(op)) or op.operator is aten("_to_copy"):
        return _is_zero(op.arguments[0])
    return op.operator in _ZEROS
