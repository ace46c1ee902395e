"""Attention, written out around its matmuls."""

import math
from collections.abc import Sequence
from typing import Any

from fulgurite.dialects import prim
from fulgurite.dialects.prim.views import reshape_to
from fulgurite.dialects.torch.aten import Aten, aten
from fulgurite.dialects.torch.decompositions.base import positions, widen
from fulgurite.dialects.torch.decompositions.reductions import reduce, total
from fulgurite.ir import sizes
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value
from fulgurite.lowering.stablehlo.expansions.base import expansion, matmul, take

# Their causal mask ends at the last key, where that of the others starts at the first.
_ALIGNED_AT_THE_END = [
    aten(f"_scaled_dot_product_flash_attention{end}") for end in ("", "_backward")
]


def _t(x: Value) -> Value:
    return prim.permute(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


class _Attention:
    """From the arguments of any of its kernels, by name. Like those, it computes in f32 or f64."""

    def __init__(self, kernel: Aten, arguments: Sequence[Any]) -> None:
        given = dict(zip(kernel.positions, arguments, strict=True))
        if given["dropout_p"] != 0:
            raise Unsupported(
                "its dropout is the kernel's own; capture under sdpa_kernel(SDPBackend.MATH)"
            )
        is_square = given["query"].shape[2] == given["key"].shape[2]
        if given["is_causal"] and not is_square and kernel in _ALIGNED_AT_THE_END:
            raise Unsupported("its causal mask is not square")
        self.q = q = widen(given["query"])
        self.k, self.v = (self._for_each_head(widen(given[name])) for name in ("key", "value"))
        self.scale = given["scale"]
        if self.scale is None:
            self.scale = prim.rsqrt(prim.full(q.shape[-1], (), q.dtype, q.device))
        scores = matmul(q, _t(self.k)) * self.scale
        if (mask := given.get("attn_mask") or given.get("attn_bias")) is not None:
            scores = scores + mask.to(scores.dtype)
        if given["is_causal"]:
            row, column = (positions(scores.shape[-2:], dim, q.device) for dim in (0, 1))
            scores = prim.where(column <= row, scores, -math.inf)
        last = [scores.ndim - 1]
        peak = reduce(prim.amax, scores, last)
        # A row that is masked out entirely gives zeros.
        is_masked = prim.eq(peak, -math.inf)
        peak = prim.where(is_masked, 0, peak)
        weights = prim.exp(scores - peak)
        norm = prim.where(is_masked, 1, total(weights, last))
        self.shares, self.logsumexp = weights / norm, prim.log(norm) + peak

    def _for_each_head(self, x: Value) -> Value:
        heads = self.q.shape[1]
        if x.shape[1] == heads:
            return x
        return take(x, 1, prim.iota(heads, x.device) / sizes.call("floordiv", heads, x.shape[1]))

    def forward(self, outs: Sequence[TensorType]) -> list[Value | None]:
        rows = reshape_to(self.logsumexp, self.logsumexp.shape[:-1])
        # Only the kernel's own backward reads it, in a shape of that kernel's choice.
        return [matmul(self.shares, self.v), rows if rows.shape == outs[1].shape else None]

    def backward(self, outs: Sequence[TensorType], grad: Value) -> list[Value]:
        grad = widen(grad)
        by_shares = matmul(grad, _t(self.v))
        by_scores = self.shares * (by_shares - total(by_shares * self.shares, [grad.ndim - 1]))
        by_q = matmul(by_scores, self.k) * self.scale
        by_k, by_v = matmul(_t(by_scores), self.q) * self.scale, matmul(_t(self.shares), grad)
        return [by_q, _sum_groups(by_k, outs[1]), _sum_groups(by_v, outs[2]), by_scores]


def _sum_groups(x: Value, out: TensorType) -> Value:
    if x.shape == out.shape:
        return x
    batch, heads, *rest = out.shape
    grouped = reshape_to(x, (batch, heads, sizes.call("floordiv", x.shape[1], heads), *rest))
    return reshape_to(total(grouped, [2]), out.shape)


def _attention_kernel(name: str) -> None:
    forward, backward = (aten(f"_scaled_dot_product_{name}{end}") for end in ("", "_backward"))

    @expansion(forward)
    def _(outs: Sequence[TensorType], *arguments: Any) -> Any:
        return _Attention(forward, arguments).forward(outs)

    @expansion(backward)
    def _(outs: Sequence[TensorType], *arguments: Any) -> Any:
        attention = _Attention(backward, arguments)
        return attention.backward(outs, arguments[0])


for _name in (
    "flash_attention_for_cpu",
    "flash_attention",
    "efficient_attention",
    "cudnn_attention",
):
    _attention_kernel(_name)
