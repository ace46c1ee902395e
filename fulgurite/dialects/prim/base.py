"""What all `prim` ops share."""

import enum
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs
import torch
from xdsl.ir import Operation

from fulgurite import torch_internals as internals
from fulgurite.ir import interfaces, sizes
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.literals import ENUM_NAMES
from fulgurite.ir.op import Op
from fulgurite.ir.operator import Operator, Rule, parameters_of
from fulgurite.ir.types import ScalarType
from fulgurite.ir.value import Number, Value, is_tensor

FLOATS = (torch.float32, torch.float64)
HALVES = (torch.float16, torch.bfloat16)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
NUMBERS = (*FLOATS, *INTEGERS)
BITS = (*INTEGERS, torch.bool)
COMPUTED = (*NUMBERS, torch.bool)
STORED = (*COMPUTED, *HALVES)
# The cost of a function such as `exp`.
EXPENSIVE = 10


class Kind(enum.Enum):
    POINTWISE = enum.auto()
    VIEW = enum.auto()
    MOVEMENT = enum.auto()
    REDUCTION = enum.auto()
    SCATTER = enum.auto()
    SCAN = enum.auto()
    CONTRACTION = enum.auto()
    CREATION = enum.auto()


@attrs.frozen(eq=False, slots=False, repr=False)
class Prim(Operator):
    kind: Kind = attrs.field(kw_only=True)
    # In simple instructions for each element.
    cost: int = attrs.field(kw_only=True, default=EXPENSIVE)
    # Whether IEEE 754 fixes every bit of the result, so that two evaluations of it agree.
    exact: bool = attrs.field(kw_only=True, default=False)
    # Whether a target gets it only by naming it in `optional_ops`.
    optional: bool = attrs.field(kw_only=True, default=False)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        interfaces.cost.of(self)(lambda op: self.cost)


def primitive(
    name: str, kind: Kind, impl: Rule, scalars: Sequence[str] = (), **facts: Any
) -> Callable[[Rule], Prim]:
    """Define a `prim` op by its type rule. `facts` are fields of `Prim`."""

    def define(infer: Rule) -> Prim:
        parameters = parameters_of(infer, scalars)
        view: dict[str, Any] = {"is_view": True, "cost": 0} if kind is Kind.VIEW else {}
        return Prim(f"prim.{name}", parameters, infer, impl, kind=kind, **view, **facts)

    return define


def kind_of(op: Operation | None) -> Kind | None:
    """The family of a `prim` op; None for any other."""
    return op.operator.kind if isinstance(op, Op) and isinstance(op.operator, Prim) else None


def is_exact(op: Op) -> bool:
    return isinstance(op.operator, Prim) and op.operator.exact


def check_dtype(dtype: object, allowed: Collection[torch.dtype]) -> None:
    if dtype not in allowed:
        names = ", ".join(ENUM_NAMES[choice] for choice in allowed)
        raise InvalidIR(f"takes {names}, got {ENUM_NAMES.get(dtype, dtype)}")


def check_tensor(x: object, allowed: Collection[torch.dtype] = STORED) -> None:
    if not isinstance(x, Value) or not x.is_tensor:
        raise InvalidIR(f"needs a tensor, got {x}")
    check_dtype(x.dtype, allowed)


def check_dim(x: Value, dim: object) -> None:
    if type(dim) is not int or not 0 <= dim < x.ndim:
        raise InvalidIR(f"needs a dimension of {x}, got {dim}")


def check_sizes(given: object) -> None:
    if not isinstance(given, tuple | list) or not all(
        sizes.is_symbolic(size) or (type(size) is int and size >= 0) for size in given
    ):
        raise InvalidIR(f"needs sizes of at least 0, got {given}")


def check_scalar(scalar: Any, dtype: torch.dtype) -> None:
    """A scalar is converted to the tensor's dtype, which must be of its kind or a wider one."""
    if isinstance(scalar, Value) and isinstance(scalar.ssa.type, ScalarType):
        own = scalar.dtype
    elif isinstance(scalar, bool | int | float):
        own = {bool: torch.bool, int: torch.int64, float: torch.float64}[type(scalar)]
    elif sizes.is_symbolic(scalar):
        own = torch.int64
    else:
        raise InvalidIR(f"needs a real scalar, got {scalar}")
    if not torch.can_cast(own, dtype):
        raise InvalidIR(f"cannot use a scalar of {ENUM_NAMES[own]} as {ENUM_NAMES[dtype]}")


def tensors_among(operands: Sequence[Any]) -> list[Value]:
    return [operand for operand in operands if is_tensor(operand)]


def scalar_as_tensor(value: Number, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Convert as a kernel does: integers wrap and floats overflow, without an error."""
    wide = torch.float64 if isinstance(value, float) else torch.int64
    return torch.full((), value, dtype=wide, device=device).to(dtype)


def converted(value: Number, dtype: torch.dtype) -> Number:
    """The number that an element of `dtype` holds for `value`."""
    with internals.without_dispatch_modes():
        return scalar_as_tensor(value, dtype, torch.device("cpu")).item()
