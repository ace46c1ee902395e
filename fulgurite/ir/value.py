"""SSA values as rules see them: with a shape, a dtype and arithmetic."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from xdsl.ir import Attribute, SSAValue

from fulgurite.ir import sizes
from fulgurite.ir.nodes import is_ssa
from fulgurite.ir.sizes import Shape, Size
from fulgurite.ir.types import TensorType, has_grad

# Every operator by its name in the text. The dialects fill it.
OPERATORS: dict[str, Any] = {}

Number: TypeAlias = bool | int | float | complex


def _prim(name: str, *, swap: bool = False) -> Callable[..., "Value"]:
    def method(*operands: Any) -> "Value":
        return OPERATORS[f"prim.{name}"](*(reversed(operands) if swap else operands))

    return method


class Value:
    """An SSA value. Its operators, and `to(dtype)`, emit `prim` ops through the current builder.

    If it `is_tensor`, it has a `shape`, `ndim`, `numel`, `dtype`, `device` and `grad`.
    """

    __slots__ = ("ssa",)

    def __init__(self, ssa: SSAValue) -> None:
        self.ssa = ssa

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Value) and self.ssa is other.ssa

    def __hash__(self) -> int:
        return id(self.ssa)

    def __repr__(self) -> str:
        return str(self.ssa.type)

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.ssa.type, TensorType)

    @property
    def type(self) -> TensorType:
        """The type, where the value is known to be a tensor."""
        return self.ssa.type  # pyright: ignore[reportReturnType]

    @property
    def shape(self) -> Shape:
        return self.type.data.shape

    @property
    def ndim(self) -> int:
        return len(self.type.data.shape)

    @property
    def numel(self) -> Size:
        return sizes.product(self.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.type.data.dtype

    @property
    def device(self) -> torch.device:
        return self.type.data.device

    @property
    def grad(self) -> bool:
        return has_grad(self.ssa.type)

    def to(self, dtype: torch.dtype) -> "Value":
        return self if self.dtype == dtype else OPERATORS["prim.cast"](self, dtype)

    __add__, __radd__ = _prim("add"), _prim("add", swap=True)
    __sub__, __rsub__ = _prim("sub"), _prim("sub", swap=True)
    __mul__, __rmul__ = _prim("mul"), _prim("mul", swap=True)
    __truediv__, __rtruediv__ = _prim("div"), _prim("div", swap=True)
    __lt__, __le__, __gt__, __ge__ = _prim("lt"), _prim("le"), _prim("gt"), _prim("ge")
    __and__, __or__, __xor__ = _prim("and"), _prim("or"), _prim("xor")
    __neg__, __invert__ = _prim("neg"), _prim("not")


Operand: TypeAlias = Value | Number


def is_tensor(value: object) -> bool:
    return isinstance(value, Value) and isinstance(value.ssa.type, TensorType)


def tensor_type_of(value: SSAValue | Attribute) -> TensorType:
    type = value.type if is_ssa(value) else value
    assert isinstance(type, TensorType), type
    return type
