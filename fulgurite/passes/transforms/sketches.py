"""A rule is worked out once for each distinct op, in a module of its own, and then copied."""

from collections.abc import Hashable, Iterable
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, SSAValue

from fulgurite.dialects.torch.aten import map_arguments, signature_of, view
from fulgurite.dialects.torch.fakes import expression_of
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.bodies import Body
from fulgurite.ir.builder import Builder, current_builder, shape_env
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import Op, argument_for
from fulgurite.ir.operator import as_operand
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType, without_grad
from fulgurite.ir.value import Value
from fulgurite.runtime.functions import flatten

# A scalar that no symbol stands for is given one with a number from here on.
_FIRST_UNNAMED = 2 * 10**8


def key_of(op: Op, *more: Hashable) -> Hashable:
    """Equal for two ops that can share a sketch."""
    operands = signature_of(list(map(argument_for, op.operands)))
    return op.operator, op.properties["args"], operands, op.attributes.get(layouts.STRIDES), more


def _is_passed(operand: SSAValue) -> bool:
    """Static scalars and sizes are written again inside."""
    if isinstance(operand.type, TensorType):
        return True
    expression = expression_of(argument_for(operand))
    return expression is None or any(map(sizes.is_float, sizes.symbols_in(expression)))


def passed_operands(op: Op) -> list[Value]:
    return [Value(x) for x in op.operands if _is_passed(x)]


def dense_layouts(op: Op) -> list[layouts.Strides | None]:
    """The strides that an op states for one example, as far as any value can take them.

    A stride of 0 says that an operand repeats itself, which its tangent need not.
    """

    def dense(x: Value, stated: layouts.Strides) -> layouts.Strides:
        shape = x.shape[x.ndim - len(stated) :]
        fits = layouts.is_dense(shape, stated, shape_env())
        return stated if fits else layouts.dense_strides(shape)

    pairs = zip(op.operands, layouts.operand_strides(op), strict=True)
    return [stated and dense(Value(x), stated) for x, stated in pairs]


def emit_copy(func: FuncOp, arguments: Iterable[Value]) -> list[Value]:
    """Emit a function's ops here, with `grad` where it follows from these arguments."""
    return flatten(Body(func.body, {})(*arguments))


def specialized(size: Any) -> Any:
    """What a size is in the example. The module then assumes that it stays so."""
    if not sizes.is_symbolic(size):
        return size
    for name in sorted(sizes.symbols_in(size)):
        shape_env().equal(sizes.symbol(name), shape_env()[name])
    return shape_env().hint(size)


class Sketch:
    """A function in the making. What it assumes reaches the real module only once it is done."""

    def __init__(self, *, is_static: bool) -> None:
        """One that `is_static` has the sizes of the example, which the module then assumes."""
        self._outer, self._is_static = current_builder().facts, is_static
        self.module, self.block = ModuleOp([], dict(self._outer.module.attributes)), Block()
        self.builder = Builder(self.module, self.block)
        # The symbol of each scalar parameter.
        self.symbols: dict[SSAValue, Size] = {}
        self._unnamed: set[str] = set()

    def parameter(self, type: Attribute) -> Value:
        x = Value(self.block.insert_arg(type, len(self.block.args)))
        with self.builder:
            return view(x, self.sizes(x.shape)) if x.is_tensor else x

    def sizes(self, nested: Any) -> Any:
        """What stands here for the sizes in nested lists."""
        with self.builder:
            return map_arguments(specialized, nested) if self._is_static else nested

    def operands(self, op: Op, *, keeps_grad: bool) -> list[SSAValue]:
        """What stands here for an op's operands. Each of `passed_operands` is a new parameter."""
        with self.builder:
            return [self._stand_in(x, keeps_grad) for x in op.operands]

    def _stand_in(self, operand: SSAValue, keeps_grad: bool) -> SSAValue:
        if isinstance(type := operand.type, TensorType):
            return self.parameter(type if keeps_grad else without_grad(type)).ssa
        expression: Any = expression_of(argument_for(operand))
        if not _is_passed(operand):
            return as_operand(self.sizes(expression)).ssa
        if expression is None or not expression.is_Symbol:
            letter = "k" if Value(operand).dtype.is_floating_point else "n"
            self._unnamed.add(name := f"{letter}{_FIRST_UNNAMED + len(self._unnamed)}")
            expression = sizes.symbol(name)
        self.symbols[parameter := self.parameter(type).ssa] = expression
        return parameter

    def function(self, returned: Iterable[Value]) -> FuncOp:
        self.block.add_op(ReturnOp(*(y.ssa for y in returned)))
        return functions.add_function(self.module, "sketch", self.block)

    def commit(self) -> None:
        assumptions = self.builder.facts.assumptions
        if self._unnamed & sizes.symbols_in(assumptions):
            raise Unsupported("its rule needs the value of a scalar that changes from call to call")
        for condition in assumptions:
            self._outer.assume(condition)
