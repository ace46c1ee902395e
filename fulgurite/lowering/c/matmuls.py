"""Matmuls into pooled memory, by ATen or by our own kernel, whichever is quicker."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fulgurite.dialects import mem
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.runtime.c.matmul_kernel import is_large
from fulgurite.runtime.c.matmuls import accumulate, addmm, linear, matmul

_IMPLEMENTATIONS: dict[Any, Callable[..., Sequence[Tensor]]] = {
    aten("mm"): matmul,
    aten("bmm"): matmul,
    aten("linear"): linear,
    aten("addmm"): addmm,
}


def implementation(op: Op) -> Callable[..., Sequence[Tensor]] | None:
    """What to call with a `multiply` and the op's arguments, if the op is a large matmul."""
    if (found := _IMPLEMENTATIONS.get(op.operator)) is None:
        return None
    arguments, out = op.arguments, op.values[0]
    if found is addmm:
        bias, a, b, *scales = arguments
    else:
        a, b = arguments[:2]
        bias = arguments[2] if found is linear else None
        scales = []
    fits = not bias or bias.shape in (out.shape[-1:], out.shape if found is addmm else None)
    is_plain = fits and all(scale == 1 for scale in scales)
    if not is_plain or min(a.ndim, b.ndim) < 2 or len({x.dtype for x in (a, b, bias) if x}) > 1:
        return None
    shape_env = Builder.before(op).facts
    extents = map(shape_env.hint, (sizes.product(out.shape[:-1]), out.shape[-1], a.shape[-1]))
    is_worthwhile = is_large(out.dtype, *extents) and out.dtype.is_floating_point
    if not is_worthwhile or shape_env.is_empty(a.type):
        return None
    return accumulate if mem.ACCUMULATES in op.attributes else found
