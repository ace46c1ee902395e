"""Buffers, and the ops that read and write them."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

import torch
from xdsl.ir import BlockArgument, SSAValue

from fulgurite.dialects import low
from fulgurite.dialects.loop import control, indices
from fulgurite.dialects.loop.control import REDUCTION, VALUE, Index, Types
from fulgurite.dialects.loop.indices import Affine, LoopOp
from fulgurite.dialects.loop.types import BufferType, common_shape, dtype_of, value_type
from fulgurite.dialects.low import LowOp
from fulgurite.ir import layouts, sizes
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.op import module_of
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value

TEST = low.Kind("a value of bool", lambda x: VALUE.fits(x) and dtype_of(x) == torch.bool)

Mask: TypeAlias = Annotated[SSAValue | None, TEST.optional]
_Buffer: TypeAlias = Annotated[SSAValue, low.value_of(BufferType)]
_Value: TypeAlias = Annotated[SSAValue, VALUE]


@low.define("loop.alloc", LoopOp)
def alloc(op: LowOp, count: Index) -> Types:
    """An uninitialized buffer, which lasts to the end of its block."""
    control.check_numbers(count)
    require(len(op.operands) or low.EXTENT.fits(op.literals[0][0]), "needs a count of at least 0")
    return [low.stated(op, BufferType)]


@low.define("loop.load", LoopOp)
def load(op: LowOp, buffer: _Buffer, index: Index, mask: Mask = None) -> Types:
    """Where `mask` is false, it reads nothing and gives an unspecified value."""
    _check_bounds(op, buffer, index, mask)
    return [value_type(dtype_of(buffer), common_shape(op.operands))]


@low.define("loop.padded_load", LoopOp, pure=True)
def padded_load(op: LowOp, buffer: _Buffer, index: Index, mask: Mask = None) -> Types:
    """Loads from an operand of the kernel, and gives 0 where `mask` is false."""
    require(_is_operand(buffer), "reads only an operand")
    _check_bounds(op, buffer, index, mask)
    return [value_type(dtype_of(buffer), common_shape(op.operands))]


@low.define("loop.store", LoopOp)
def store(op: LowOp, buffer: _Buffer, index: Index, value: _Value, mask: Mask = None) -> Types:
    """Where `mask` is false, it writes nothing."""
    _check_write(op, buffer, index, mask)
    _check_fits(value, buffer)
    return ()


@low.define("loop.accumulate", LoopOp)
def accumulate(
    op: LowOp, buffer: _Buffer, index: Index, value: _Value, reduction: Annotated[str, REDUCTION]
) -> Types:
    """After the nest, each element holds the reduction of the values given for it.

    Those may have a wider dtype than the buffer.
    """
    _check_write(op, buffer, index, None)
    control.check_reducible(reduction, value)
    return ()


@low.define("loop.matmul", LoopOp)
def matmul(
    op: LowOp,
    out: _Buffer,
    out_index: Index,
    a: _Buffer,
    b: _Buffer,
    b_index: Index,
    lengths: Annotated[Sequence[Affine], indices.SEVERAL],
    strides: Annotated[Sequence[sizes.Size], low.POSITIVE.listed],
    adds: Annotated[bool, low.Kind("true or false", lambda x: type(x) is bool)] = False,
) -> Types:
    """Sets `out` to `a @ b`, or `adds` that, for small matrices in a CPU's cache.

    `lengths` are the rows, the columns and the depth. The columns are a multiple of 16. `strides`
    are those of the rows of `out`, of the rows and columns of `a`, and of the rows of `b`.
    """
    require((len(lengths), len(strides)) == (3, 4), "needs three lengths and four strides")
    control.check_numbers(out_index, b_index, *lengths)
    require(isinstance(out.owner, alloc.op_class), "writes only to what loop.alloc gives")
    require(out not in (a, b), "cannot write to a buffer that it reads")
    steps = lengths[1][0], *(factor for _, factor in lengths[1][1:])
    require(all(sizes.quotient(x, 16) is not None for x in steps), "needs a multiple of 16 columns")
    dtypes = set(map(dtype_of, (out, a, b)))
    require(dtypes in ({torch.float32}, {torch.float64}), "needs buffers all of f32, or all of f64")
    return ()


@low.define("loop.scatter", LoopOp)
def scatter(
    op: LowOp,
    buffer: _Buffer,
    index: Index,
    value: _Value,
    reduction: Annotated[str, REDUCTION],
    chosen: _Value,
    extent: low.Extent,
    mask: Mask = None,
) -> Types:
    """Reduces a value into an element that an earlier nest has stored, as one step.

    `chosen` is the term of `index` that comes from data, and is below `extent`. Two iterations can
    meet at an element only if the rest of `index` is equal.
    """
    _check_write(op, buffer, index, mask)
    _check_fits(value, buffer)
    require(dtype_of(chosen) == torch.int64, "needs a chosen position of i64")
    control.check_reducible(reduction, value)
    return ()


@low.define("loop.prefetch", LoopOp)
def prefetch(op: LowOp, buffer: _Buffer, index: Index, count: low.Extent) -> Types:
    """Asks the cache for `count` elements, which need not exist."""
    control.check_numbers(index)
    return ()


def length_of(buffer: SSAValue) -> sizes.Size | None:
    """How many elements a buffer spans, if that follows from the symbols."""
    if isinstance(source := buffer.owner, alloc.op_class):
        count = source.literals[0]
        return count[0] if len(count) == 1 else None
    parent: Any = source.parent_op()
    if not isinstance(buffer, BlockArgument) or not isinstance(parent, control.kernel.op_class):
        return None
    kernel = low.implemented(parent)
    shape = Value((*kernel.body.args, *kernel.results)[buffer.index]).shape
    strides: Any = (*kernel.strides, *kernel.result_strides)[buffer.index]
    return 0 if 0 in shape else sizes.normalize(layouts.last_offset(shape, strides) + 1)


def _is_operand(buffer: SSAValue) -> bool:
    parent = buffer.owner.parent_op()
    if isinstance(buffer, BlockArgument) and isinstance(parent, control.kernel.op_class):
        return buffer.index < len(low.implemented(parent).strides)
    return False


def _check_fits(value: SSAValue, buffer: SSAValue) -> None:
    if dtype_of(value) != dtype_of(buffer):
        raise InvalidIR(f"cannot put {value.type} into {buffer.type}")


def _check_write(op: LowOp, buffer: SSAValue, index: Affine, mask: SSAValue | None) -> None:
    common_shape(op.operands)
    require(not _is_operand(buffer), "cannot write to an operand")
    _check_bounds(op, buffer, index, mask)


def _check_bounds(op: LowOp, buffer: SSAValue, index: Affine, mask: SSAValue | None) -> None:
    """At the example sizes, where the ends of the index's range are known to be reached."""
    constant, *terms = index
    if mask is not None or any(type(atom) is tuple for atom, _ in terms):
        return
    extents = [control.extent_of(value) for value in indices.values_in(index)]
    if None in extents or len(dict(terms)) < len(terms) or (length := length_of(buffer)) is None:
        return
    if sizes.depends_on_data((length, extents, constant)):  # Those have no example, only a guess.
        return
    hint = ShapeEnv(module_of(op)).hint
    reaches = [hint(n) * (hint(size) - 1) for (_, n), size in zip(terms, extents, strict=True)]
    first = hint(constant) + sum(reach for reach in reaches if reach < 0)
    last = hint(constant) + sum(reach for reach in reaches if reach > 0)
    if first < 0 or last >= hint(length):
        raise InvalidIR(f"reaches elements {first} to {last} of a buffer of {hint(length)}")
