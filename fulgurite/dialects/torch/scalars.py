"""Python numbers as values, and constant tensors."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.ir import sizes
from fulgurite.ir.builder import shape_env
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.op import Parameter
from fulgurite.ir.operator import Operator, operator
from fulgurite.ir.sizes import Shape, Size
from fulgurite.ir.types import SCALAR_DTYPES, ScalarType, TensorType, scalar_type, tensor_type
from fulgurite.ir.value import Number, Value, is_tensor

_PYTHON_TYPES = {dtype: kind for kind, dtype in SCALAR_DTYPES.items()}


@operator("torch.constant", lambda value: value)
def constant(value: Number) -> ScalarType:
    """A Python number that is known at compile time."""
    require(type(value) in SCALAR_DTYPES, f"needs a number, got {value!r}")
    return scalar_type(SCALAR_DTYPES[type(value)], static=True)


@operator("torch.size", lambda size: size)
def size(size: Size) -> ScalarType:
    """The value of an expression of the module's integer symbols."""
    require(sizes.is_symbolic(size), f"needs a symbolic expression, got {size!r}")
    return scalar_type(SCALAR_DTYPES[type(shape_env().hint(size))], static=False)


def example_of(scalar: Any) -> Any:
    """Some number of a scalar's Python type."""
    if isinstance(scalar, Value):
        require(isinstance(scalar.ssa.type, ScalarType), f"needs scalars, got {scalar}")
        return _PYTHON_TYPES[scalar.dtype](1)
    return shape_env().hint(scalar)


def _arithmetic(name: str) -> Operator:
    function = sizes.FUNCTIONS[name]

    def infer(*operands: Any) -> ScalarType:
        symbolic = (isinstance(x, Value) or sizes.is_symbolic(x) for x in operands)
        require(any(symbolic), "needs a symbolic operand: static scalars are folded")
        examples = [type(example_of(operand))(1) for operand in operands]
        try:
            return scalar_type(SCALAR_DTYPES[type(function(*examples))], static=False)
        except TypeError as error:
            raise InvalidIR(f"cannot take these operands: {error}") from None

    return Operator(
        f"torch.scalar.{name}", (Parameter("operands"),), infer, function, variadic=True
    )


# Python's own arithmetic on symbolic scalars: `torch.scalar.mul(%k, 0.5)`.
ARITHMETIC = {name: _arithmetic(name) for name in sizes.FUNCTIONS}
FUNCTION_OF = {operator: name for name, operator in ARITHMETIC.items()}


@operator("torch.item", torch.Tensor.item)
def item(x: Value) -> ScalarType:
    """The number in a CPU tensor with no dimensions. Reading it waits for no device."""
    is_number = is_tensor(x) and x.ndim == 0 and x.device.type == "cpu" and not x.grad
    require(is_number, f"needs a CPU tensor with no dimensions and no grad, got {x}")
    require(not x.dtype.is_complex, f"needs a real number, got {x}")
    kind = float if x.dtype.is_floating_point else bool if x.dtype == torch.bool else int
    return scalar_type(SCALAR_DTYPES[kind], static=False)


def overflows(value: float, dtype: torch.dtype) -> bool:
    return math.isfinite(value) and abs(value) > torch.finfo(dtype).max


def _in_range(value: float, dtype: torch.dtype) -> float:
    if overflows(value, dtype):
        raise RuntimeError(f"{value} cannot be converted to {dtype} without overflow")
    return value


@operator("torch.in_range", _in_range)
def in_range(value: Value, dtype: torch.dtype) -> ScalarType:
    """A symbolic float, unchanged. Like ATen's conversions, it raises if `dtype` overflows."""
    type = scalar_type(torch.float64, static=False)
    require(isinstance(value, Value) and value.ssa.type == type, f"needs a {type}, got {value}")
    require(getattr(dtype, "is_floating_point", False), f"needs a float dtype, got {dtype}")
    return type


def _literal(
    values: Sequence[Number], shape: Shape, dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    return torch.tensor(values, dtype=dtype, device=device).reshape(shape)


@operator("torch.literal", _literal)
def literal(
    values: Sequence[Number], shape: Shape, dtype: torch.dtype, device: torch.device
) -> TensorType:
    """A tensor written out, as by `torch.tensor([...])`."""
    wanted = sizes.product(shape)
    require(len(values) == wanted, f"needs {wanted} values, got {len(values)}")
    return tensor_type(shape, dtype, device)
