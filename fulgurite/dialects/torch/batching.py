"""Batching rules of the ATen ops for which recording PyTorch's rule is not good enough.

It has none for these, or one that takes no symbolic sizes, or the op is common enough for the time
to matter.
"""

import functools
from typing import Any

from fulgurite.dialects.torch.aten import Aten, aten, view
from fulgurite.ir import layouts
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.op import Effect, Op
from fulgurite.ir.sizes import Shape, Size
from fulgurite.ir.transforms import Batch, batched_alike, batching
from fulgurite.ir.value import Value, is_tensor


def _expanded(x: Value, shape: Shape) -> Value:
    return aten("expand").emit([x, shape, False], [x.type.replace(shape=shape)]).values[0]


def repeated(x: Value, size: Size) -> Value:
    return _expanded(x, (size, *x.shape))


def _with_rank(x: Value, rank: int) -> Value:
    """A batch of examples of this rank, to broadcast as each example did."""
    return view(x, (x.shape[0], *[1] * (rank + 1 - x.ndim), *x.shape[1:]))


def pointwise(batch: Batch, op: Op) -> Any:
    """The rule of all pointwise ops, or `NotImplemented` for any other."""
    operator = op.operator
    if not isinstance(operator, Aten) or not operator.is_pointwise or operator.written:
        return NotImplemented
    # A tensor without dimensions promotes as a number does, but a batch of them does not.
    tensors = list(filter(is_tensor, map(Value, op.operands)))
    promotes_alike = len({(x.dtype, x.device) for x in tensors}) == 1
    if not promotes_alike and any(x in batch and x.ndim == 1 for x in tensors):
        return NotImplemented
    if op.effect is not Effect.NONE or operator is aten("masked_fill.Tensor"):
        return NotImplemented
    rank = op.values[0].ndim
    named = zip(operator.positions, op.arguments, strict=True)
    arguments = [
        None if name == "memory_format" else _with_rank(x, rank) if x in batch else x
        for name, x in named
    ]
    types = [y.type.replace(shape=(batch.size, *y.shape)) for y in op.values]
    return operator.emit(arguments, types).values


batched_alike(*map(aten, ("detach", "alias", "zero", "fill.Scalar")))
# PyTorch's rule for `select_scatter` gives a gradient that is too large.
batched_alike(*map(aten, ("select_scatter", "slice_scatter", "diagonal_scatter")))


@batching(aten("fill.Tensor"))
def _(batch: Batch, x: Value, value: Value) -> Value:
    x = batch.of(x)
    return aten("copy_")(x, _with_rank(value, x.ndim - 1) if value in batch else value)


@batching(aten("view"))
def _(batch: Batch, x: Value, shape: Shape) -> Any:
    if any(isinstance(size, Value) for size in shape):
        return NotImplemented
    return aten("view")(x, (batch.size, *shape))


@batching(aten("linear"))
def _(batch: Batch, x: Value, weight: Value, bias: Value | None) -> Any:
    return NotImplemented if weight in batch or bias in batch else aten("linear")(x, weight, bias)


def _attention(kernel: Aten, batch: Batch, *arguments: Any) -> Any:
    """The examples join the kernel's own batch."""
    named = dict(zip(kernel.positions, arguments, strict=True))
    if named["dropout_p"] != 0:
        return NotImplemented
    outer = batch.size, batch.of(named["query"]).shape[1]

    def joined(x: Value) -> Value:
        return view(_expanded(x, (*outer, *x.shape[2:])), (outer[0] * outer[1], *x.shape[2:]))

    mask = named.pop("attn_mask")
    if mask in batch or (mask and mask.ndim == 4 and mask.shape[0] != 1):
        mask = joined(_with_rank(batch.of(mask), 4))
    named = {name: joined(batch.of(x)) if is_tensor(x) else x for name, x in named.items()}
    op = kernel.emit(kernel.bind([], named | {"attn_mask": mask}))
    strides = (
        layouts.dense_strides(x.shape) if x.is_tensor else None for x in map(Value, op.operands)
    )
    op.attributes[layouts.STRIDES] = LiteralAttr.of(tuple(strides))
    return [view(y, (*outer, *y.shape[1:])) for y in op.values]


for _name in ("", "_backward"):
    _kernel = aten(f"_scaled_dot_product_flash_attention_for_cpu{_name}")
    batching(_kernel)(functools.partial(_attention, _kernel))
