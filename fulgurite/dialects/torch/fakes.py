"""Tensors without data that stand for a module's values, so that PyTorch can infer about them.

What PyTorch concludes from an example size becomes an assumption of the module.
"""

import functools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch import scalars
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.layouts import Strides
from fulgurite.ir.op import producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType, tensor_type
from fulgurite.ir.value import Value

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_FUNCTION_NAMES = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "floordiv"),
    **dict.fromkeys(("Mod", "PythonMod"), "mod"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "truediv"),
    **dict.fromkeys(("PowByNatural", "FloatPow", "Pow"), "pow"),
    **{f"OpaqueUnaryFn_{name}": name for name in sizes.MATH_FUNCTIONS},
    **{"TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil", "ToFloat": "float"},
    **{"RoundToInt": "round", "RoundDecimal": "round", "Abs": "abs", "Not": "not_"},
    **{"Equality": "eq", "Unequality": "ne", "LessThan": "le", "StrictLessThan": "lt"},
    **{"GreaterThan": "ge", "StrictGreaterThan": "gt", "Where": "where"},
}
_CHAINED_NAMES = {"Max": "max", "Min": "min", "And": "and_", "Or": "or_"}


def from_torch(expr: Any, symbols: dict[Any, Size]) -> Size:
    """Rewrite one of PyTorch's expressions over `symbols`."""
    if expr in symbols:
        return symbols[expr]
    if expr is sympy.true or expr is sympy.false:
        return bool(expr)
    if expr.is_Number:
        return sizes.normalize(expr)
    if expr.is_Symbol:
        raise Unsupported("a size or scalar depends on the data in a tensor")
    kind = type(expr).__name__
    if kind == "Piecewise":
        *cases, (result, _) = ([from_torch(e, symbols) for e in case] for case in expr.args)
        for value, condition in reversed(cases):
            result = sizes.call("where", condition, value, result)
        return result
    args = [from_torch(arg, symbols) for arg in expr.args]
    if expr.is_Add or expr.is_Mul or (expr.is_Pow and expr.exp.is_Integer and expr.exp > 0):
        return sizes.normalize(expr.func(*args))
    if kind in _CHAINED_NAMES:
        return functools.reduce(functools.partial(sizes.call, _CHAINED_NAMES[kind]), args)
    if kind in _FUNCTION_NAMES:
        return sizes.call(_FUNCTION_NAMES[kind], *args)
    raise Unsupported(f"sizes have no function like {kind}, in {expr}")


class Fakes:
    """The fake tensors and symbolic numbers of one module."""

    def __init__(self, module: ModuleOp) -> None:
        self._module = weakref.ref(module)
        # With the settings that Dynamo has, PyTorch reuses what it inferred while tracing.
        self._env = internals.ShapeEnv(
            allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False
        )
        self.mode = internals.FakeTensorMode(shape_env=self._env)
        self._numbers: dict[Size, Any] = {}
        self._symbols: dict[Any, Size] = {}
        self._converted: dict[Any, Size] = {}
        self._guards_seen = 0
        # Result types of ATen ops, by the op and its arguments.
        self.inferred: dict[Any, Any] = {}

    @property
    def shape_env(self) -> ShapeEnv:
        module = self._module()
        assert module is not None
        return ShapeEnv(module)

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            with self.mode, internals.enable_python_dispatcher():
                yield
        except internals.NEEDS_REAL_DATA as error:
            raise Unsupported(f"{error.func} needs the data in a tensor") from None
        for guard in self._env.guards[self._guards_seen :]:
            self.shape_env.assume(from_torch(guard.expr, self._symbols))
        self._guards_seen = len(self._env.guards)

    def __getitem__(self, name: str) -> Any:
        if not sizes.SYMBOL_NAME.fullmatch(name):
            raise KeyError(name)
        return self.number(sizes.symbol(name))

    def _new_symbol(self, expression: Size, hint: Any) -> Any:
        is_size = expression.is_Symbol and expression.name.startswith("s")
        name = f"symbol{len(self._symbols)}"
        number = internals.new_symbol(self._env, name, hint, is_size=is_size)
        if isinstance(number, SYMBOLIC) and internals.expression_of(number).is_Symbol:
            self._symbols[internals.expression_of(number)] = expression
        else:
            self.shape_env.assume(sizes.call("eq", expression, hint))
        return number

    def number(self, size: Size) -> Any:
        """A size as PyTorch's symbolic number."""
        if not sizes.is_symbolic(size):
            return size
        if size not in self._numbers:
            hint = self.shape_env.hint(size)
            # PyTorch would simplify float arithmetic, so it sees only a symbol for the result.
            self._numbers[size] = (
                self._new_symbol(size, hint)
                if size.is_Symbol or isinstance(hint, float)
                else sizes.evaluate(size, self)  # pyright: ignore[reportArgumentType]
            )
        return self._numbers[size]

    def size(self, number: Any) -> Size:
        """PyTorch's symbolic number as a size."""
        if not isinstance(number, SYMBOLIC):
            return number
        expr = internals.expression_of(number)
        if expr not in self._converted:
            self._converted[expr] = from_torch(expr, self._symbols)
        return self._converted[expr]

    def hint(self, number: Any) -> Any:
        """What one of PyTorch's symbolic numbers is in the example. Asking assumes nothing."""
        return self.shape_env.hint(self.size(number))

    def tensor(self, type: TensorType, strides: Strides | None = None) -> torch.Tensor:
        """A leaf, contiguous unless `strides` says otherwise."""
        strides = layouts.dense_strides(type.shape) if strides is None else strides
        shape, steps = (
            [self.number(size) for size in extents] for extents in (type.shape, strides)
        )
        with self.mode:
            fake = torch.empty_strided(shape, steps, dtype=type.dtype, device=type.device)
        return fake.requires_grad_(type.grad)

    def type(self, fake: torch.Tensor, grad: bool = False) -> TensorType:
        if fake.layout is not torch.strided or fake.is_nested or fake.is_quantized:
            raise Unsupported("sparse, nested and quantized tensors have no type")
        return tensor_type(map(self.size, fake.shape), fake.dtype, fake.device, grad)

    def strides(self, fake: torch.Tensor) -> Strides:
        return tuple(map(self.size, fake.stride()))


_BY_MODULE: weakref.WeakKeyDictionary[ModuleOp, Fakes] = weakref.WeakKeyDictionary()


def fakes_of(module: ModuleOp) -> Fakes:
    if module not in _BY_MODULE:
        _BY_MODULE[module] = Fakes(module)
    return _BY_MODULE[module]


def expression_of(scalar: Any) -> Size | None:
    """A scalar in terms of the module's symbols; None where it comes from another function."""
    if not isinstance(scalar, Value):
        return scalar
    if isinstance(scalar.ssa, BlockArgument):
        func = scalar.ssa.block.parent_op()
        if not isinstance(func, FuncOp) or func.arg_attrs is None:
            return None
        name = func.arg_attrs.data[scalar.ssa.index].data.get(functions.SYMBOL)
        return sizes.symbol(name.data) if isinstance(name, StringAttr) else None
    if (op := producer(scalar)) is None:
        return None
    if op.operator is scalars.size:
        return op.literals[0]
    if op.operator not in scalars.FUNCTION_OF:
        return None
    operands = [expression_of(operand) for operand in op.arguments[0]]
    if any(operand is None for operand in operands):
        return None
    return sizes.call(scalars.FUNCTION_OF[op.operator], *operands)
