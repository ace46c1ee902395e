"""Tensors without data that stand for a module's values, so that PyTorch can infer about them.

What PyTorch concludes from an example size becomes an assumption of the module.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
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
from fulgurite.ir.errors import Undecided, Unsupported
from fulgurite.ir.layouts import Strides
from fulgurite.ir.op import producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType, tensor_type
from fulgurite.ir.value import Value
from fulgurite.torch_internals import unbacked
from fulgurite.torch_internals.tracing import empty_fake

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
        self._env = unbacked.KeepingSymbols()
        self.mode = internals.FakeTensorMode(shape_env=self._env)
        self._numbers: dict[Size, Any] = {}
        self._symbols: dict[Any, Size] = {}
        self._converted: dict[Any, Size] = {}
        self._guards_seen = self._assertions_seen = 0
        self._asserted: set[Any] = set()
        self.has_data_symbols = False
        # Capture hears of what shape functions take for granted of data. Others need a proof.
        self.on_assertion: Callable[[Size], None] | None = None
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
        except unbacked.UNDECIDED:
            raise Undecided("PyTorch needs a size or number that depends on data") from None
        for guard in self._env.guards[self._guards_seen :]:
            self.shape_env.assume(from_torch(guard.expr, self._symbols))
        self._guards_seen = len(self._env.guards)
        self.collect_assertions()

    def collect_assertions(self, hear: Callable[[Size], object] | None = None) -> None:
        if (count := unbacked.count_assertions(self._env)) == self._assertions_seen:
            return
        new = [x for x in unbacked.assertions(self._env) if x not in self._asserted]
        self._assertions_seen, self._asserted = count, self._asserted.union(new)
        for condition in (from_torch(expr, self._symbols) for expr in new):
            (hear or self.on_assertion or self.shape_env.assume)(condition)

    def take_as_true(self, condition: Size) -> None:
        """Tell PyTorch of one of the module's assumptions on data."""
        self.collect_assertions()
        with contextlib.suppress(unbacked.UNDECIDED):
            unbacked.take_as_true(self.number(condition))
        self.collect_assertions(lambda known: None)

    @contextmanager
    def counting(self, new_symbol: Callable[[], Size]) -> Iterator[None]:
        """Around a call such as `nonzero`, whose count becomes a symbol of the module."""
        self.collect_assertions()
        with unbacked.making_symbols(self._env) as fresh:
            yield
        self.has_data_symbols |= bool(fresh)
        for theirs in fresh:
            ours = self._symbols[theirs] = new_symbol()
            self._numbers[ours] = self._env.create_symintnode(theirs, hint=None)
            if (most := unbacked.upper_bound(self._env, theirs)) is not None:
                self.shape_env.check_at_run_time(sizes.call("le", ours, most))
        self.collect_assertions(self.shape_env.check_at_run_time)  # They bound the count.

    def __getitem__(self, name: str) -> Any:
        if not sizes.SYMBOL_NAME.fullmatch(name):
            raise KeyError(name)
        return self.number(sizes.symbol(name))

    def _new_symbol(self, expression: Size, hint: Any) -> Any:
        is_size = expression.is_Symbol and expression.name[0] in "sd"
        if sizes.depends_on_data(expression):
            return self._new_data_symbol(expression, type(hint), is_size)
        name = f"symbol{len(self._symbols)}"
        number = internals.new_symbol(self._env, name, hint, is_size=is_size)
        if isinstance(number, SYMBOLIC) and internals.expression_of(number).is_Symbol:
            self._symbols[internals.expression_of(number)] = expression
        else:
            self.shape_env.assume(sizes.call("eq", expression, hint))
        return number

    def _new_data_symbol(self, expression: Size, kind: Any, is_size: bool) -> Any:
        number = self._numbers[expression] = unbacked.new_number(self._env, kind, is_size=is_size)
        self._symbols[internals.expression_of(number)], self.has_data_symbols = expression, True
        for condition in self.shape_env.assumptions:
            symbols = list(map(sizes.symbol, sizes.data_symbols_in(condition)))
            if expression in symbols and all(x in self._numbers for x in symbols):
                self.take_as_true(condition)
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
        return empty_fake(self.mode, shape, steps, type.dtype, type.device).requires_grad_(
            type.grad
        )

    def type(self, fake: torch.Tensor, grad: bool = False) -> TensorType:
        if fake.layout is not torch.strided or fake.is_nested or fake.is_quantized:
            raise Unsupported("sparse, nested and quantized tensors have no type")
        return tensor_type(map(self.size, fake.shape), fake.dtype, fake.device, grad)

    def strides(self, fake: torch.Tensor) -> Strides:
        """A tensor that may be empty gets the strides that it has otherwise."""
        return tuple(_if_not_empty(self.size(stride)) for stride in fake.stride())


def _if_not_empty(stride: Size) -> Size:
    def is_clamp(x: Any) -> bool:
        return x.is_Function and x.func.__name__ == "max" and 1 in x.args

    if not sizes.depends_on_data(stride):
        return stride
    return sizes.normalize(stride.replace(is_clamp, lambda x: x.args[0] * x.args[1]))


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
