"""`prim.reduce`, a reduction of several tensors together by any associative function.

That function, the combiner, has a formula for each result. A formula is a number, a name such as
"a0" or "b1", or a list of the name of a pointwise op and the formulas of its operands.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from xdsl.ir import Block

from fulgurite.dialects.prim.base import (
    COMPUTED,
    Kind,
    check_dim,
    check_scalar,
    check_tensor,
    primitive,
    scalar_as_tensor,
)
from fulgurite.dialects.prim.elementwise import Pointwise
from fulgurite.dialects.prim.movement import pad
from fulgurite.dialects.prim.views import reshape_to, slice, with_size
from fulgurite.ir import sizes
from fulgurite.ir.builder import shape_env
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.literals import literal_key
from fulgurite.ir.sizes import Size
from fulgurite.ir.transforms import batched_alike
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import OPERATORS, Number, Value, is_tensor

Formula: TypeAlias = Any

# How many neighbours one level of the tree combines, and how many the last one may.
_FAN_IN, LAST_FAN_IN = 4, 8


def _combine(
    combiner: Sequence[Formula], apply: Callable[..., Any], a: Sequence[Any], b: Sequence[Any]
) -> list[Any]:
    """`apply(operator, *operands)` computes an op. A formula that comes twice is computed once."""
    known = {
        literal_key(f"{side}{n}"): x for side, xs in (("a", a), ("b", b)) for n, x in enumerate(xs)
    }

    def evaluate(formula: Formula) -> Any:
        if isinstance(formula, bool | int | float):
            return formula
        if (key := literal_key(formula)) not in known:
            name, *operands = formula if isinstance(formula, tuple | list) and formula else [None]
            operator = OPERATORS.get(f"prim.{name}")
            if not isinstance(operator, Pointwise) or len(operands) != len(operator.parameters):
                raise InvalidIR(
                    f"needs formulas of pointwise ops, numbers, a0, b0, a1, ..., got {formula!r}"
                )
            known[key] = apply(operator, *map(evaluate, operands))
        return known[key]

    return list(map(evaluate, combiner))


def _reduce(
    operands: Sequence[torch.Tensor], dim: int, identities: Sequence[Number], combiner: Formula
) -> list[torch.Tensor]:
    def with_identity(x: torch.Tensor, identity: Number) -> torch.Tensor:
        filler = scalar_as_tensor(identity, x.dtype, x.device).expand(with_size(x.shape, dim, 1))
        return torch.cat((x, filler), dim)

    level = list(operands)
    while True:
        while (length := level[0].shape[dim]) % 2 or not length:
            level = list(map(with_identity, level, identities))
        sides = (
            [x.unflatten(dim, (length // 2, 2)).select(dim + 1, at) for x in level] for at in (0, 1)
        )
        level = _combine(combiner, lambda operator, *given: operator.impl(*given), *sides)
        if length == 2:
            # A formula may give one of its operands.
            return [x.clone() for x in level]


def _example(type: TensorType) -> Value:
    return Value(Block(arg_types=[type]).args[0])


@primitive("reduce", Kind.REDUCTION, _reduce, optional=True)
def reduce(
    operands: Sequence[Value], dim: int, identities: Sequence[Number], combiner: Sequence[Formula]
) -> list[TensorType]:
    """Reduces tensors of one shape together, in order along `dim`, by an associative `combiner`.

    That has a formula for each result, as `[["mul", "a0", "b0"]]` for a product, where `a0` and
    `b0` are an earlier and a later element of the first tensor. It must leave what it combines
    with `identities` as it is. `autodiff` and `fuse` expand the op to a tree of pointwise ops.
    """
    lists = operands, identities, combiner
    are_lists = all(isinstance(each, tuple | list) and each for each in lists)
    require(
        are_lists and len(set(map(len, lists))) == 1,
        "needs an identity and a formula for each tensor",
    )
    for x, identity in zip(operands, identities, strict=True):
        check_tensor(x, COMPUTED)
        check_dim(x, dim)
        require(isinstance(identity, bool | int | float), "needs numbers as identities")
        check_scalar(identity, x.dtype)
        if (x.shape, x.device) != (operands[0].shape, operands[0].device):
            raise InvalidIR(f"needs one shape and device, got {operands[0]} and {x}")
    elements = [_example(x.type.replace(shape=())) for x in operands]
    made = _combine(
        combiner, lambda op, *given: _example(op.result_types(given)[0]), elements, elements
    )
    if [is_tensor(y) and y.type for y in made] != [x.type for x in elements]:
        raise InvalidIR("needs formulas that give the dtype of their tensor, and its grad")
    return [x.type.replace(shape=with_size(x.shape, dim, 1)) for x in operands]


batched_alike(reduce)


def as_tree(
    operands: Sequence[Value], dim: int, identities: Sequence[Number], combiner: Sequence[Formula]
) -> list[Value]:
    """What `reduce` computes, in other ops. For a symbolic length, it assumes a bound."""
    level = list(operands)
    while True:
        shape, length = level[0].shape, level[0].shape[dim]
        groups, fan_in = level_of_tree(length)
        if (missing := sizes.normalize(groups * fan_in - length)) != 0:
            level = [pad(x, dim, 0, missing, y) for x, y in zip(level, identities, strict=True)]
        level = [reshape_to(x, (*shape[:dim], groups, fan_in, *shape[dim + 1 :])) for x in level]
        totals, *later = ([slice(x, dim + 1, at, at + 1) for x in level] for at in range(fan_in))
        for terms in later:
            totals = _combine(combiner, lambda op, *given: op(*given), totals, terms)
        level = [reshape_to(x, with_size(shape, dim, groups)) for x in totals]
        if groups == 1:
            return level


def level_of_tree(length: Size) -> tuple[Size, int]:
    """Into how many groups it cuts `length` elements, and how many each has room for."""
    if not sizes.is_symbolic(length) and length <= LAST_FAN_IN:
        return 1, max(length, 2)
    # The last level has room for a length that is larger than in the example.
    is_short = shape_env().hint(length) <= LAST_FAN_IN // _FAN_IN
    if is_short and shape_env().at_most(length, LAST_FAN_IN):
        return 1, LAST_FAN_IN
    return sizes.call("floordiv", length + _FAN_IN - 1, _FAN_IN), _FAN_IN
