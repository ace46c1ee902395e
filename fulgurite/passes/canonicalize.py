"""Local simplifications. Each keeps every bit of a result: NaN, infinity and the sign of zero."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import HALVES, converted
from fulgurite.dialects.prim.views import reshape_to
from fulgurite.dialects.torch.aten import aten, view
from fulgurite.dialects.torch.autograd import with_data
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.operator import Operator
from fulgurite.ir.sizes import Shape
from fulgurite.ir.value import OPERATORS, Value, is_tensor

# Takes the op and its arguments. Returns a simpler equal value, or None.
Fold = Callable[..., Value | None]
_FOLDS: dict[Operator, list[Fold]] = {}


@dataclass(frozen=True)
class Canonicalize(ModulePass):
    """Fold constant tensors into scalars, and shorten chains of views and casts."""

    name = "canonicalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for func in functions.functions(op):
            current = func.body.block.first_op
            while isinstance(current, Op):
                before = current.prev_op
                if _fold(op, current):
                    # What a fold emitted may fold further.
                    current = before.next_op if before else func.body.block.first_op
                else:
                    current = current.next_op
            functions.erase_dead_ops(func.body.block)


def _fold(module: ModuleOp, op: Op) -> bool:
    if op.operator not in _FOLDS:
        return False
    arguments = op.arguments
    with Builder(module, op):
        for rule in _FOLDS[op.operator]:
            if (simpler := rule(op, *arguments)) is not None:
                functions.replace_op(op, [simpler.ssa])
                return True
    return False


def _folds(*operators: Operator) -> Callable[[Fold], Fold]:
    def register(rule: Fold) -> Fold:
        for operator in operators:
            _FOLDS.setdefault(operator, []).append(rule)
        return rule

    return register


def _made_by(value: Any, operator: Operator) -> Sequence[Any] | None:
    op = producer(value)
    return op.arguments if op is not None and op.operator is operator else None


@_folds(
    prim.reshape, prim.broadcast, prim.slice, prim.cast, *map(aten, ("view", "alias", "detach"))
)
def _identity(op: Op, x: Value, *_: Any) -> Value | None:
    return x if x.type == op.values[0].type else None


@_folds(with_data)
def _no_history(op: Op, old: Value, new: Value) -> Value | None:
    return None if old.grad or new.grad else new


@_folds(prim.reshape)
def _reshape_twice(op: Op, x: Value, shape: Shape) -> Value | None:
    inner = _made_by(x, prim.reshape)
    return reshape_to(inner[0], shape) if inner else None


@_folds(aten("view"))
def _view_twice(op: Op, x: Value, shape: Shape) -> Value | None:
    inner = _made_by(x, aten("view"))
    return view(inner[0], op.values[0].shape) if inner else None


@_folds(prim.broadcast)
def _broadcast_twice(op: Op, x: Value, shape: Shape) -> Value | None:
    inner = _made_by(x, prim.broadcast)
    return prim.broadcast(inner[0], shape) if inner else None


@_folds(prim.permute)
def _permute_twice(op: Op, x: Value, dims: Sequence[int]) -> Value | None:
    if inner := _made_by(x, prim.permute):
        return prim.permute(inner[0], [inner[1][dim] for dim in dims])
    return x if list(dims) == sorted(dims) else None


@_folds(prim.neg, prim.not_, aten("t"))
def _own_inverse(op: Op, x: Value) -> Value | None:
    inner = _made_by(x, op.operator)
    return inner[0] if inner else None


@_folds(prim.cast)
def _cast_of_widened(op: Op, x: Value, dtype: torch.dtype) -> Value | None:
    if not (inner := _made_by(x, prim.cast)) or x.grad:
        return None
    narrow = inner[0].dtype
    widened = narrow == torch.bool or (narrow in HALVES and x.dtype == torch.float32)
    return inner[0].to(dtype) if widened else None


@_folds(prim.reshape, prim.broadcast, prim.slice, prim.permute)
def _view_of_constant(op: Op, x: Value, *_: Any) -> Value | None:
    inner = _made_by(x, prim.full)
    return prim.full_like(op.values[0], inner[0]) if inner else None


@_folds(prim.cast)
def _cast_of_constant(op: Op, x: Value, dtype: torch.dtype) -> Value | None:
    inner = _made_by(x, prim.full)
    if not inner or isinstance(inner[0], Value):
        return None
    return prim.full_like(op.values[0], converted(converted(inner[0], x.dtype), dtype))


@_folds(*(each for each in OPERATORS.values() if isinstance(each, prim.Pointwise)))
def _constant_operand(op: Op, *operands: Any) -> Value | None:
    """A scalar does in place of a filled tensor, as long as one tensor gives the dtype."""
    first = 1 if op.operator is prim.where else 0
    for index, operand in enumerate(operands[first:], first):
        inner = _made_by(operand, prim.full)
        if inner and sum(map(is_tensor, operands[first:])) > 1:
            return op.operator(*operands[:index], inner[0], *operands[index + 1 :])
    return None


@_folds(prim.mul, prim.div)
def _by_one(op: Op, x: Any, factor: Any) -> Value | None:
    return x if factor == 1 and not x.grad else None
