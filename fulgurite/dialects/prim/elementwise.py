"""How an op on one element at a time is defined. An operand is a tensor or a scalar."""

from collections.abc import Collection, Sequence
from typing import Any

import attrs
import torch

from fulgurite.dialects.prim.base import (
    FLOATS,
    Kind,
    Prim,
    check_dtype,
    check_scalar,
    scalar_as_tensor,
    tensors_among,
)
from fulgurite.dialects.prim.creation import full, full_like
from fulgurite.dialects.prim.views import broadcast_to, common_shape
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.interfaces import fold, made_by
from fulgurite.ir.op import Op, Parameter
from fulgurite.ir.operator import Rule, gradient
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Operand, Value, is_tensor


@attrs.frozen(eq=False, slots=False, repr=False)
class Pointwise(Prim):
    """Calling it first emits the broadcasts that the op itself would refuse to imply."""

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        fold(self)(_constant_operand)

    def __call__(self, *operands: Any, **named: Any) -> Value:
        operands = tuple(self.bind(operands, named))
        if len(shapes := [x.shape for x in tensors_among(operands)]) > 1:
            shape = common_shape(shapes)
            operands = tuple(broadcast_to(x, shape) if is_tensor(x) else x for x in operands)
        return self.emit(operands).values[0]


def common_type(operands: tuple[Any, ...], dtypes: Collection[torch.dtype]) -> TensorType:
    tensors = tensors_among(operands)
    if not tensors:
        raise InvalidIR("needs a tensor among its operands")
    first = tensors[0].type
    check_dtype(first.dtype, dtypes)
    for operand in operands:
        if not is_tensor(operand):
            check_scalar(operand, first.dtype)
        elif operand.type.data[:3] != first.data[:3]:
            raise InvalidIR(f"needs one shape, dtype and device, got {first} and {operand}")
    return next((tensor.type for tensor in tensors if tensor.grad), first)


def on_tensors(function: Rule) -> Rule:
    def impl(*operands: Any) -> torch.Tensor:
        like = next(x for x in operands if isinstance(x, torch.Tensor))

        def as_tensor(x: Any) -> torch.Tensor:
            if isinstance(x, torch.Tensor):
                return x
            return scalar_as_tensor(x, like.dtype, like.device)

        return function(*map(as_tensor, operands))

    return impl


def _constant_operand(op: Op, *operands: Any) -> Value | None:
    """A scalar does in place of a filled tensor, as long as one tensor gives the dtype."""
    free = [at for at, parameter in enumerate(op.operator.parameters) if parameter.takes_scalar]
    if sum(is_tensor(operands[at]) for at in free) > 1:
        for at in free:
            if inner := made_by(operands[at], full):
                return op.operator(*operands[:at], inner[0], *operands[at + 1 :])
    return None


def pointwise(
    name: str,
    doc: str,
    impl: Rule,
    vjp: Rule | None = None,
    *,
    operands: Sequence[str] = ("x",),
    dtypes: Collection[torch.dtype] = FLOATS,
    result: torch.dtype | None = None,
    **facts: Any,
) -> Pointwise:
    """Define `prim.<name>`, whose operands have one of `dtypes`, as has the result by default.

    `impl` computes it with PyTorch. `vjp` is a gradient rule. Both get a tensor for each operand.
    `facts` are fields of `Pointwise`, such as `cost`.
    """

    def infer(*arguments: Any) -> TensorType:
        common = common_type(arguments, dtypes)
        return common if result is None else common.replace(dtype=result)

    infer.__doc__ = doc
    parameters = tuple(Parameter(operand, takes_scalar=True) for operand in operands)
    prim = Pointwise(
        f"prim.{name}", parameters, infer, on_tensors(impl), kind=Kind.POINTWISE, **facts
    )
    if vjp is not None:

        @gradient(prim)
        def _(grad: Value, out: Value, *given: Operand) -> Any:
            return vjp(grad, out, *(x if is_tensor(x) else full_like(out, x) for x in given))

    return prim
