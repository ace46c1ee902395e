"""NumPy code is run by NumPy, and not by Dynamo's imitation of it in torch.

An array breaks the graph. A scalar, such as `np.sqrt(width)`, is a constant that NumPy computes.
"""

import operator
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    SymNodeVariable,
    TorchInGraphFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.misc import NumpyVariable

from fulgurite.torch_internals.faithful.patching import (
    Correction,
    add_guard,
    around,
    is_given,
    leave_to_eager,
)


class _IntegerLimits:
    """An `iinfo` with plain attributes, since later releases of Dynamo break at its properties."""

    def __init__(self, dtype: Any) -> None:
        self.original = info = np.iinfo(dtype)
        vars(self).update(vars(info), min=info.min, max=info.max)


_SCALARS = (np.float64, np.float32, np.float16, np.int64, np.int32, np.bool_)
_CONSTANTS = (*_SCALARS, np.finfo, _IntegerLimits)
# With the ufuncs, these are functions of their arguments alone.
_PURE = (*_CONSTANTS, np.iinfo, np.prod, np.sum, np.mean, np.max, np.min, np.round, np.clip)
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OPERATORS = {
    getattr(operator, name)
    for name in (*_ARITHMETIC, *(f"i{name}" for name in _ARITHMETIC), "neg", "pos")
}
# They take their dtype from a NumPy scalar, where other ops take it for a Python number.
_CONSTRUCTORS = (torch.tensor, torch.as_tensor, torch.asarray)


def corrections() -> Iterator[Correction]:
    yield torch._dynamo.config.patch(trace_numpy=False)
    yield around(NumpyVariable, "call_function", _call_numpy)
    yield around(VariableBuilder, "_wrap", _wrap)
    yield around(BuiltinVariable, "call_function", _call_builtin)
    yield around(TorchInGraphFunctionVariable, "call_function", _call_torch)
    yield around(ConstantVariable, "__init__", _keep_scalar)
    yield around(ConstantVariable, "as_proxy", _as_operand)
    yield around(ConstantVariable, "reconstruct", _load)
    is_literal = ConstantVariable.is_base_literal
    yield patch.object(
        ConstantVariable,
        "is_base_literal",
        staticmethod(lambda value: type(value) in _CONSTANTS or is_literal(value)),
    )


def _refuse(*_: Any) -> Any:
    leave_to_eager("NumPy code", "Dynamo's imitation of NumPy gives other values and dtypes.")


def _call_numpy(_: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    is_pure = isinstance(function.value, np.ufunc) or any(function.value is f for f in _PURE)
    return _fold(function.value, args, tx) if is_pure and not kwargs else _refuse()


def _call_builtin(call: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo has Python's rules for operators, by which a NumPy scalar is no number."""
    if function.fn in _OPERATORS and not kwargs:
        operands = [x.realize() for x in args]
        are_numbers = all(isinstance(x, ConstantVariable | SymNodeVariable) for x in operands)
        if are_numbers and any(map(_is_scalar, operands)):
            return _fold(function.fn, operands, tx)
    return call(function, tx, args, kwargs)


def _is_scalar(variable: Any) -> bool:
    return type(vars(variable).get("value")) in _SCALARS


def _fold(function: Any, args: Any, tx: Any) -> Any:
    # A symbolic size becomes the number that it is now, under a guard.
    values = [_constant(x, tx) for x in args]
    try:
        with np.errstate(all="raise"):
            result = (_IntegerLimits if function is np.iinfo else function)(*values)
    except (ArithmeticError, TypeError, ValueError):  # Eager warns or raises.
        return _refuse()
    return ConstantVariable.create(result) if type(result) in _CONSTANTS else _refuse()


def _constant(variable: Any, tx: Any) -> Any:
    variable = variable.realize()
    if isinstance(variable, NumpyVariable):  # As a constant, it would be Dynamo's imitation.
        return variable.value
    if variable.is_python_constant():
        return variable.as_python_constant()
    if isinstance(variable, SymNodeVariable):
        return variable.evaluate_expr(tx.output)
    if isinstance(items := getattr(variable, "items", None), list):
        return [_constant(item, tx) for item in items]
    return _refuse()


def _wrap(wrap: Any, builder: Any, value: Any) -> Any:
    if type(value) not in _SCALARS:
        # To Dynamo it is then an object with methods in C, which it calls at a graph break.
        is_numpys = isinstance(value, np.ndarray | np.generic)
        return builder.wrap_user_defined(value) if is_numpys else wrap(builder, value)
    install_guard(builder.source.make_guard(_same_scalar))
    return ConstantVariable.create(value, source=builder.source)


def _same_scalar(builder: GuardBuilder, guard: Any) -> None:
    scalar = builder.get(guard)
    add_guard(
        builder.get_guard_manager(guard),
        lambda value: type(value) is type(scalar) and value.tobytes() == scalar.tobytes(),
        f"{guard.name} == {scalar}",
    )


def _keep_scalar(initialize: Any, constant: Any, value: Any, **kwargs: Any) -> None:
    """As a Python number, it would round and overflow differently."""
    initialize(constant, value, **kwargs)
    constant.value = value


def _load(reconstruct: Any, constant: Any, codegen: Any) -> None:
    if type(constant.value) not in _CONSTANTS:
        return reconstruct(constant, codegen)
    value = getattr(constant.value, "original", constant.value)
    return codegen.append_output(codegen.create_load_const_unchecked(value))


def _as_operand(as_proxy: Any, constant: Any) -> Any:
    if type(constant.value) is np.bool_:
        return _refuse()
    return constant.value.item() if type(constant.value) in _SCALARS else as_proxy(constant)


def _call_torch(call: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if any(function.value is constructor for constructor in _CONSTRUCTORS) and not is_given(
        kwargs, "dtype"
    ):
        leaves: list[Any] = []
        VariableTracker.visit(leaves.append, (args, kwargs))
        if any(map(_is_scalar, leaves)):
            return _refuse()
    return call(function, tx, args, kwargs)
