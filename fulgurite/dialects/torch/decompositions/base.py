"""The table of decompositions, and the conversions that ATen implies."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import HALVES
from fulgurite.dialects.prim.views import reshape_to
from fulgurite.dialects.torch import scalars
from fulgurite.dialects.torch.aten import operators_for
from fulgurite.dialects.torch.fakes import expression_of
from fulgurite.ir.builder import shape_env
from fulgurite.ir.defined import note_defined
from fulgurite.ir.op import producer
from fulgurite.ir.operator import Operator, Rule
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Operand, Value, is_tensor


class Declined(Exception):
    """As if the rule returned None, from however deep inside of it."""


class Decomposition(NamedTuple):
    rule: Rule
    exact_gradient: bool
    takes_empty: bool


DECOMPOSITIONS: dict[str, Decomposition] = {}


def decomposition(
    *operators: Operator | str, exact_gradient: bool = False, takes_empty: bool = False
) -> Callable[[Rule], Rule]:
    """Let `decompose` use `rule(out, *arguments)`, which writes an op in `prim` ops.

    `out` is the type of the result, or a tuple of several. The rule returns a value for each,
    which is cast and broadcast to it, or None to leave the op. It sees only tensors of `prim`'s
    dtypes on one device, none of them empty unless it `takes_empty`. With `exact_gradient` it also
    applies before `autodiff`.
    """
    names = [operator.name for operator in operators_for("decomposition", operators)]

    def register(rule: Rule) -> Rule:
        DECOMPOSITIONS.update(
            dict.fromkeys(names, Decomposition(rule, exact_gradient, takes_empty))
        )
        note_defined(names)
        return rule

    return register


def decline_if(condition: object) -> None:
    if condition:
        raise Declined


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


def widen(x: Value) -> Value:
    return x.to(compute_dtype(x.dtype))


def floats(*tensors: Value) -> list[Value]:
    """Float tensors in the dtype that arithmetic on them uses."""
    decline_if(not all(x.dtype.is_floating_point for x in tensors))
    dtype = torch.float64 if any(x.dtype == torch.float64 for x in tensors) else torch.float32
    return [x.to(dtype) for x in tensors]


def promote(x: Any, dtype: torch.dtype) -> Any:
    """An operand of an op whose common dtype is `dtype`, ready for arithmetic."""
    return widen(x.to(dtype)) if is_tensor(x) else x


def as_tensor(x: Any, dtype: torch.dtype, device: torch.device) -> Value:
    """Like `promote`, but a scalar too is rounded to `dtype` and becomes a tensor."""
    return promote(x if is_tensor(x) else prim.full(x, (), dtype, device), dtype)


def common_dtype(a: Operand, b: Operand) -> torch.dtype:
    def example(x: Any) -> Any:
        if not is_tensor(x):
            return scalars.example_of(x)
        return torch.empty((0,) if x.ndim else (), dtype=x.dtype, device="cpu")

    return torch.result_type(example(a), example(b))


def stays_within(integer: Any, dtype: torch.dtype) -> bool:
    """Whether `dtype` holds a Python int in the example. The module assumes that it stays so."""
    size, limits = expression_of(integer), torch.iinfo(dtype)
    if size is None:  # It comes from forward, which has asked already.
        return True
    return shape_env().at_most(size, limits.max) and shape_env().at_most(limits.min, size)


def on_device(x: Value, device: torch.device) -> Value:
    """A CPU tensor with no dimensions, which reaches a device's kernel as a scalar."""
    decline_if(x.grad)
    return prim.full(scalars.item(x), (), x.dtype, device)


def is_from_host(x: Value) -> bool:
    filled = producer(x)
    source = producer(filled.arguments[0]) if filled and filled.operator is prim.full else None
    return source is not None and source.operator is scalars.item


def fitting(value: Any, dtype: torch.dtype) -> Any:
    """A scalar to be stored as `dtype`. One that may not fit is left to ATen."""
    if is_tensor(value):
        return value
    if isinstance(value, Value):
        decline_if(dtype.itemsize < 4 or not torch.can_cast(value.dtype, dtype))
        if (value.dtype, dtype) == (torch.float64, torch.float32):
            return scalars.in_range(value, dtype)
        decline_if(dtype == torch.int32 and not stays_within(value, dtype))
        return value
    if dtype == torch.bool:
        return bool(value)
    if dtype.is_floating_point:
        decline_if(scalars.overflows(value, dtype))
        return value
    decline_if(not torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max)
    return int(value)


def axis(x: Value | TensorType, dim: Any) -> int:
    decline_if(not isinstance(dim, int))
    return dim % max(len(x.shape), 1)


def axes(x: Value, dims: Sequence[int] | int | None) -> list[int]:
    """The dimensions to reduce; none given means all."""
    dims = [dims] if isinstance(dims, int) else dims
    return sorted({axis(x, dim) for dim in dims} if dims and x.ndim else range(x.ndim))


def along(x: Value, dim: int, rank: int) -> Value:
    """A vector, placed to broadcast along `dim` of a tensor of `rank` dimensions."""
    return reshape_to(x, (x.numel, *[1] * (rank - dim - 1)))


def positions(shape: Sequence[Size], dim: int, device: torch.device) -> Value:
    """Each element's index in `dim`, ready to broadcast to `shape`."""
    return along(prim.iota(shape[dim], device), dim, len(shape))
