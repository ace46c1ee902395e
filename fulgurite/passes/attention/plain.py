"""Writes out a fused attention as matmuls and a softmax, which have derivatives of every order."""

from fulgurite.capture.attention import FUSED, plain_attention
from fulgurite.capture.emitting import emit
from fulgurite.ir.builder import Builder
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.op import Op, source_line
from fulgurite.ir.value import Value


def write_out_attention(op: Op) -> Value | None:
    """What has replaced the op's first result. None if it is no fused attention."""
    if op.operator not in FUSED:
        return None
    named = dict(zip(op.operator.positions, op.arguments, strict=True))
    if named["dropout_p"] != 0:
        raise Unsupported(
            f"{source_line(op)}: a fused attention with dropout has only a first derivative; "
            "choose SDPBackend.MATH"
        )
    mask = named.get("attn_mask") or named.get("attn_bias")
    with Builder.before(op):
        new = emit(plain_attention, *op.arguments[:3], mask, named["is_causal"], named["scale"])
    op.results[0].replace_all_uses_with(new.ssa)
    return new
