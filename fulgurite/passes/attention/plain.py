"""Writes out a fused attention as matmuls and a softmax, which have derivatives of every order."""

from typing import Any

import torch

from fulgurite.capture.emitting import emit
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import Op, source_line
from fulgurite.ir.value import Value

_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
_FUSED = {aten(f"_scaled_dot_product_{kernel}") for kernel in _KERNELS}


def write_out_attention(op: Op) -> Value | None:
    """What has replaced the op's first result. None if it is no fused attention."""
    if op.operator not in _FUSED:
        return None
    named = dict(zip(op.operator.positions, op.arguments, strict=True))
    if named["dropout_p"] != 0:
        raise Unsupported(
            f"{source_line(op)}: a fused attention with dropout has only a first derivative; "
            "choose SDPBackend.MATH"
        )
    mask = named.get("attn_mask") or named.get("attn_bias")
    with Builder.before(op):
        new = emit(_attention, *op.arguments[:3], mask, named["is_causal"], named["scale"])
    op.results[0].replace_all_uses_with(new.ssa)
    return new


def _attention(q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: Any) -> torch.Tensor:
    if is_causal and mask is not None:
        future = mask.new_ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
        mask, is_causal = mask.masked_fill(future, -torch.inf), False
    attend = aten("_scaled_dot_product_attention_math").overload
    return attend(q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=True)[0]
