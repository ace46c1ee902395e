"""The cotangents of one op's operands, from those of its results."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xdsl.ir import SSAValue

from fulgurite.capture.formulas import Formulas
from fulgurite.dialects.torch import autograd
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import foreign
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.op import Op, argument_for, source_line
from fulgurite.ir.operator import GRADIENTS, Operator
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import Value, tensor_type_of
from fulgurite.passes.autodiff.custom_functions import inline_backward

Partials = Iterator[tuple[SSAValue, Any]]
# For an op with regions: `rule(op, cotangents, read, is_wanted, formulas)` gives its `Partials`.
THROUGH_REGIONS: dict[Operator, Callable[..., Partials]] = {}


class Rules:
    def __init__(
        self,
        formulas: Formulas,
        read: Callable[[SSAValue], SSAValue],
        is_wanted: Callable[[SSAValue], bool] = lambda x: has_grad(x.type),
    ) -> None:
        """`read` gives what stands for a value of forward in the ops of backward."""
        self._formulas, self._read, self._is_wanted = formulas, read, is_wanted

    def partials(self, op: Op, cotangents: Sequence[Value | None]) -> list[tuple[SSAValue, Value]]:
        """Emit a cotangent for each use of an operand that is wanted, and that gets one."""
        return [
            (operand, autograd.fit_gradient(partial, tensor_type_of(operand)))
            for operand, partial in self._apply(op, cotangents)
            if partial is not None and self._is_wanted(operand)
        ]

    def _apply(self, op: Op, cotangents: Sequence[Value | None]) -> Partials:
        if op.operator is autograd.attach:
            create_graph = self._formulas.create_graph
            grads = inline_backward(op, cotangents, self._read, create_graph=create_graph)
            return zip((x.ssa for x in op.argument("inputs")), grads, strict=True)
        if isinstance(op, foreign.ForeignOp):
            foreign.require_gradient(op)
        read = self._read
        if op.regions and (rule := THROUGH_REGIONS.get(op.operator)):
            return rule(op, cotangents, read, self._is_wanted, self._formulas)
        if rule := GRADIENTS.get(op.name):
            outs = [Value(read(result)) for result in op.results]
            leading = (
                (cotangents[0], outs[0]) if len(outs) == 1 else (tuple(cotangents), tuple(outs))
            )
            try:
                grads = rule(*leading, *op.substitute(lambda x: argument_for(read(x))))
            except InvalidIR as error:
                raise InvalidIR(
                    f"{source_line(op)}: in the gradient of {op.name}, {error}"
                ) from None
            if grads is not NotImplemented:
                grads = grads if isinstance(grads, tuple) else (grads,)
                return _pair_up(op.substitute(lambda operand: operand), grads)
        values = [read(value) for value in (*op.operands, *op.results)]
        wanted = tuple(map(self._is_wanted, op.operands))
        recorded = self._formulas.emit(op, values, cotangents, wanted)
        return ((op.operands[index], grad) for index, grad in recorded.items())


def accumulated(total: Value | None, partial: Value) -> Value:
    if total is None:
        return partial
    type = partial.type.replace(grad=total.grad or partial.grad)
    return aten("add.Tensor").emit([total, partial, 1], [type]).values[0]


def _pair_up(arguments: Sequence[Any], grads: Sequence[Any]) -> Partials:
    for argument, grad in zip(arguments, grads, strict=False):
        if isinstance(argument, SSAValue):
            yield argument, grad
        elif isinstance(argument, tuple) and grad is not None:
            yield from _pair_up(argument, grad)
