"""How an op on one element at a time is defined. An operand is a tensor or a scalar."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import attrs
import torch
from xdsl.ir import Block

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
from fulgurite.ir.op import Op, Parameter, module_of
from fulgurite.ir.operator import Operator, Rule, gradient
from fulgurite.ir.rewrite import Rewriter
from fulgurite.ir.rules import call_on_tensors
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import OPERATORS, Operand, Value, is_tensor


@attrs.frozen(eq=False, slots=False, repr=False)
class Pointwise(Prim):
    """Calling it first emits the broadcasts that the op itself would refuse to imply."""

    # For a target, by its name, how its source writes the op. None if every target's table has it.
    spellings: Mapping[str, str] | None = attrs.field(kw_only=True, default=None)
    # The same in other `prim` ops, for the targets that have no spelling.
    expansion: Rule | None = attrs.field(kw_only=True, default=None)

    def __attrs_post_init__(self) -> None:
        super().__attrs_post_init__()
        fold(self)(_constant_operand)

    def __call__(self, *operands: Any, **named: Any) -> Value:
        operands = tuple(self.bind(operands, named))
        if self.spellings is not None and any(isinstance(x, torch.Tensor) for x in operands):
            return call_on_tensors(self, operands, {})
        if len(shapes := [x.shape for x in tensors_among(operands)]) > 1:
            shape = common_shape(shapes)
            operands = tuple(broadcast_to(x, shape) if is_tensor(x) else x for x in operands)
        return self.emit(operands).values[0]


# What `pointwise_op` has defined.
ADDED: list[Pointwise] = []
# The dialects below `prim` are told of each op that is added, to define their own for it.
LISTENERS: list[Callable[[Pointwise], object]] = []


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
    free = [
        position
        for position, parameter in enumerate(op.operator.parameters)
        if parameter.takes_scalar
    ]
    if sum(is_tensor(operands[position]) for position in free) > 1:
        for position in free:
            if inner := made_by(operands[position], full):
                return op.operator(*operands[:position], inner[0], *operands[position + 1 :])
    return None


def define(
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
        gradient(prim)(lambda grad, out, *given: vjp(grad, out, *as_tensors(given)))
    return prim


def pointwise_op(
    name: str,
    doc: str,
    impl: Rule,
    vjp: Rule | None = None,
    *,
    spellings: Mapping[str, str] | None = None,
    expansion: Rule | None = None,
    **options: Any,
) -> Pointwise:
    """Add `prim.<name>`, which no target's table has. `options` are those of `define`."""
    is_taken = f"prim.{name}" in OPERATORS or f"loop.{name}" in OPERATORS
    is_redefined = any(added.name == f"prim.{name}" for added in ADDED)
    if (is_taken and not is_redefined) or not re.fullmatch(r"[a-z]\w*", name, re.ASCII):
        raise ValueError(f"name the op by a word that no built-in op has, not {name!r}")
    if not spellings and expansion is None:
        raise ValueError(f"prim.{name} needs an expansion in other prims, or spellings")
    prim = define(name, doc, impl, vjp, spellings=spellings or {}, expansion=expansion, **options)
    ADDED.append(prim)
    for listener in LISTENERS:
        listener(prim)
    return prim


def lacks_spelling(operator: Operator, target: str) -> bool:
    spellings = getattr(operator, "spellings", None)
    return spellings is not None and target not in spellings


def expand(body: Block, target: str) -> None:
    """Replace each op that has no spelling for a target by its expansion, if it has one."""

    def expansion(op: Any, *operands: Operand) -> Value:
        return op.operator.expansion(*as_tensors(operands))

    lacking = [added for added in ADDED if added.expansion and lacks_spelling(added, target)]
    if lacking and body.last_op is not None:
        Rewriter(module_of(body.last_op), dict.fromkeys(lacking, (expansion,))).settle(body)


def spelling(name: str, target: str) -> str | None:
    """For a target whose own table lacks `prim.<name>`."""
    return (getattr(OPERATORS.get(f"prim.{name}"), "spellings", None) or {}).get(target)


def as_tensors(operands: Sequence[Operand]) -> list[Any]:
    like = tensors_among(operands)[0]
    return [x if is_tensor(x) else full_like(like, x) for x in operands]
