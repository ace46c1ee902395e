"""Strides, and the places where the IR states them.

Values have no layout. It is stated only where it can be seen: on the arguments of a function,
on its results, and around library calls and kernels.
"""

from collections.abc import Sequence
from typing import TypeAlias

import sympy
from xdsl.ir import Attribute, Operation

from fulgurite.ir import sizes
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Shape, Size
from fulgurite.runtime import strides as arithmetic
from fulgurite.runtime.strides import channels_last as channels_last
from fulgurite.runtime.strides import same_layout as same_layout

Strides: TypeAlias = tuple[Size, ...]
# Dimensions, from the outermost in memory to the innermost.
Order: TypeAlias = tuple[int, ...]

STRIDES = "torch.strides"
RESULT_STRIDES = "torch.result_strides"


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Strides:
    return tuple(map(sizes.normalize, arithmetic.dense_strides(shape, order)))


def order_of(shape: Shape, strides: Strides, shape_env: ShapeEnv) -> Order:
    """Sort dimensions by stride. Those whose stride says nothing keep their place."""
    hints = [shape_env.hint(stride) for stride in strides]
    telling = [dim for dim, size in enumerate(shape) if size != 1 and hints[dim] != 0]
    if len({hints[dim] for dim in telling}) < len(telling):
        # A size that is 1 only in the example still shows in the strides outside of it.
        telling.sort(
            key=lambda dim: -sympy.count_ops(strides[dim]) - sizes.is_symbolic(strides[dim])
        )
    by_stride = iter(sorted(telling, key=lambda dim: -hints[dim]))
    return tuple(next(by_stride) if dim in telling else dim for dim in range(len(shape)))


def is_dense(shape: Shape, strides: Strides, shape_env: ShapeEnv) -> bool:
    return same_layout(shape, strides, dense_strides(shape, order_of(shape, strides, shape_env)))


def last_offset(shape: Shape, strides: Strides) -> Size:
    return sizes.normalize(arithmetic.last_offset(shape, strides))


def reshaped_strides(shape: Shape, strides: Strides, new_shape: Shape) -> Strides | None:
    """The strides of a view with `new_shape`, or None if reshaping has to copy."""
    runs: list[tuple[Size, Size]] = []  # The extent and stride of each evenly spaced run.
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if runs and runs[-1][1] == sizes.normalize(size * stride):
            size = sizes.normalize(size * runs.pop()[0])
        runs.append((size, stride))
    result: list[Size] = []
    left, step = runs.pop() if runs else (1, 1)
    for size in reversed(new_shape):
        if left == 1 and size != 1 and runs:
            left, step = runs.pop()
        result.append(step)
        left, step = sizes.quotient(left, size), sizes.normalize(step * size)
        if left is None:
            return None
    return tuple(reversed(result))


def stated(attribute: Attribute | None) -> tuple[Size, ...] | None:
    return attribute.data.value if isinstance(attribute, LiteralAttr) else None


def operand_strides(op: Operation) -> Sequence[Strides | None]:
    """The strides that an op needs for each operand; None where any will do."""
    return stated(op.attributes.get(STRIDES)) or [None] * len(op.operands)


def result_strides(op: Operation) -> Sequence[Strides | None]:
    return stated(op.attributes.get(RESULT_STRIDES)) or [None] * len(op.results)
