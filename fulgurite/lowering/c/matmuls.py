"""Matmuls into pooled memory, by ATen or by our own kernel, whichever is quicker."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fulgurite.dialects.torch import head_loss
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.runtime.c.matmul_kernel import is_large
from fulgurite.runtime.c.matmuls import addmm, linear, matmul

_IMPLEMENTATIONS: dict[Any, Callable[..., Sequence[Tensor]]] = {
    aten("mm"): matmul,
    aten("bmm"): matmul,
    aten("linear"): linear,
    aten("addmm"): addmm,
    head_loss.linear_cross_entropy: head_loss.in_chunks,
}


def implementation(op: Op) -> Callable[..., Sequence[Tensor]] | None:
    """What to call with a `multiply` and the op's arguments, if the op is a large matmul."""
    found = _IMPLEMENTATIONS.get(op.operator)
    if found is None or found is head_loss.in_chunks:
        return found
    arguments, out = op.arguments, op.values[0]
    if found is addmm:
        bias, a, b, *scales = arguments
    else:
        a, b = arguments[:2]
        bias = arguments[2] if found is linear else None
        scales = []
    is_plain = all(scale == 1 for scale in scales) and (not bias or bias.shape == out.shape[-1:])
    if not is_plain or min(a.ndim, b.ndim) < 2 or len({x.dtype for x in (a, b, bias) if x}) > 1:
        return None
    shape_env = Builder.before(op).facts
    extents = map(shape_env.hint, (sizes.product(out.shape[:-1]), out.shape[-1], a.shape[-1]))
    is_worthwhile = is_large(out.dtype, *extents) and out.dtype.is_floating_point
    return found if is_worthwhile and not shape_env.is_empty(a.type) else None


def dtypes(op: Op) -> set[torch.dtype]:
    """Those in which an op with an implementation multiplies."""
    dtype = op.arguments[0].dtype
    is_loss = op.operator is head_loss.linear_cross_entropy
    return {dtype, op.values[0].dtype} if is_loss else {dtype}
