"""Attention as matmuls and a softmax, which have derivatives of every order."""

from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from fulgurite.capture.emitting import emit
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.grad import grad, requires_grad
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder, Provenance
from fulgurite.ir.op import Op
from fulgurite.ir.types import has_grad

# On a module whose code has chosen the kernels for attention by `sdpa_kernel`.
CHOSEN_ATTENTION = "torch.chosen_attention"
_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
FUSED = {aten(f"_scaled_dot_product_{kernel}") for kernel in _KERNELS}
_BACKWARDS = {aten(f"_scaled_dot_product_{kernel}_backward") for kernel in _KERNELS}


def plain_attention(q: Any, k: Any, v: Any, mask: Any, is_causal: bool, scale: Any) -> torch.Tensor:
    if is_causal and mask is not None:
        future = mask.new_ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(1)
        mask, is_causal = mask.masked_fill(future, -torch.inf), False
    attend = aten("_scaled_dot_product_attention_math").overload
    return attend(q, k, v, mask, 0.0, is_causal, scale=scale, enable_gqa=True)[0]


def write_out_backwards(module: ModuleOp, block: Block) -> None:
    """`torch.func.grad` leaves a fused backward, whose results autograd could not differentiate."""
    for op in functions.ops_of(block):
        is_differentiated = op.operator in _BACKWARDS and any(map(has_grad, op.result_types))
        if is_differentiated and op.argument("dropout_p") == 0:
            with Builder(module, op) as builder:
                builder.provenance = Provenance.of(op)
                _write_out(op)
            block.erase_op(op)


def _write_out(op: Op) -> None:
    named = dict(zip(op.operator.positions, op.arguments, strict=True))
    cotangent, *operands = *op.arguments[:4], named.get("attn_mask") or named.get("attn_bias")
    wanted = [y.index for y in op.results if y.first_use is not None]
    for index in wanted:
        operands[index] = requires_grad(operands[index])
    y = emit(plain_attention, *operands, named["is_causal"], named["scale"])
    inputs = [operands[index] for index in wanted]
    found = grad.emit([[y], inputs, [cotangent], True], [op.result_types[at] for at in wanted])
    for index, gradient in zip(wanted, found.results, strict=True):
        op.results[index].replace_all_uses_with(gradient)
