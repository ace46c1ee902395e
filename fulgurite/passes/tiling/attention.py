"""Writes out PyTorch's own flash attention for the CPU, where tiles of ours are quicker.

That kernel calls the library's matmul on blocks of 512 keys, and skips a block only if `is_causal`
hides all of it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects import prim
from fulgurite.dialects.prim.views import broadcast_to, reshape_to
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.passes.tiling.canonical import transposed
from fulgurite.passes.tiling.finding import MAX_DEPTH
from fulgurite.targets import Target

_NAME = "_scaled_dot_product_flash_attention_for_cpu"
_FORWARD, _BACKWARD = aten(_NAME), aten(f"{_NAME}_backward")
# From these lengths on it pays: with a quicker matmul, and else by skipping the hidden half.
_MIN_LENGTH, _MIN_CAUSAL_LENGTH = 128, 256


def is_kernel(op: Op) -> bool:
    return op.operator in (_FORWARD, _BACKWARD) and not op.values[0].grad


def gains_by_tiles(op: Op, target: Target, shape_env: ShapeEnv) -> bool:
    q, k, v, scale = map(op.argument, ("query", "key", "value", "scale"))
    rows, columns, depth = map(shape_env.hint, (q.shape[-2], *k.shape[-2:]))
    has_fixed_groups = k.shape[1] == q.shape[1] or {type(k.shape[1]), type(q.shape[1])} == {int}
    fits = has_fixed_groups and k.shape == v.shape and q.shape[::3] == k.shape[::3]
    # A causal kernel scales the hidden scores too, which shows unless the scale is positive.
    is_plain = scale is None or (not isinstance(scale, Value) and 0 < scale < math.inf)
    is_plain = is_plain and op.argument("dropout_p") == 0 and shape_env.hint(q.numel) > 0
    fits = fits and not sizes.depends_on_data((q.shape, k.shape))
    if not fits or not is_plain or depth > min(MAX_DEPTH, rows // 2, columns // 2):
        return False
    if target.outruns_library(q.dtype):
        return min(rows, columns) >= _MIN_LENGTH
    skips_half = op.argument("is_causal") and q.dtype == torch.float32
    return skips_half and min(rows, columns) >= _MIN_CAUSAL_LENGTH


def write_out(op: Op) -> None:
    named = dict(zip(op.operator.positions, op.arguments, strict=True))
    q = named["query"]
    with Builder.before(op) as builder:
        k, v = (_for_each_head(named[name], q) for name in ("key", "value"))
        if (scale := named["scale"]) is None:
            builder.facts.equal(q.shape[-1], depth := builder.facts.hint(q.shape[-1]))
            scale = 1 / math.sqrt(depth)
        scores = _matmul(q, transposed(k)) * scale
        if named["is_causal"]:
            rows, columns = (prim.iota(x.shape[-2], q.device) for x in (q, k))
            scores = prim.where(reshape_to(rows, (*rows.shape, 1)) >= columns, scores, -math.inf)
        if (mask := named["attn_mask"]) is not None:
            scores = scores + mask.to(scores.dtype)
        if op.operator is _FORWARD:
            results = _forward(scores, v)
        else:
            by_q, *others = _backward(scores, q, k, v, scale, named)
            results = by_q, *(_for_each_group(y, named["key"]) for y in others)
        rounded = [new.to(old.dtype).ssa for new, old in zip(results, op.values, strict=True)]
    functions.replace_op(op, rounded)


def _forward(scores: Value, v: Value) -> Sequence[Value]:
    peak = prim.amax(scores, [3])
    weights = prim.exp(scores - peak)
    total, is_empty = prim.sum(weights, [3]), prim.eq(peak, -math.inf)
    logsumexp = reshape_to(prim.where(is_empty, 0, peak + prim.log(total)), scores.shape[:-1])
    return prim.where(is_empty, 0, _matmul(weights, v) * (1 / total)), logsumexp


def _backward(
    scores: Value, q: Value, k: Value, v: Value, scale: float, named: dict[str, Any]
) -> Sequence[Value]:
    grad, logsumexp = named["grad_out"], named["logsumexp"]
    shares = prim.exp(scores - reshape_to(logsumexp, (*logsumexp.shape, 1)))
    mean = prim.sum(grad.to(scores.dtype) * named["out"].to(scores.dtype), [3])
    slopes = shares * (_matmul(grad, transposed(v)) - mean) * scale
    return _matmul(slopes, k), _matmul(transposed(slopes), q), _matmul(transposed(shares), grad)


def _matmul(a: Value, b: Value) -> Value:
    return prim.dot_general(a.to(b.dtype), b, ((3,), (2,)), ((0, 1), (0, 1)))


def _grouped(x: Value, heads: Any) -> tuple[Any, ...]:
    return x.shape[0], x.shape[1], heads // x.shape[1], *x.shape[2:]


def _for_each_head(x: Value, q: Value) -> Value:
    if x.shape[1] == q.shape[1]:
        return x
    repeated = broadcast_to(reshape_to(x, _grouped(x, x.shape[1])), _grouped(x, q.shape[1]))
    return reshape_to(repeated, (*q.shape[:2], *x.shape[2:]))


def _for_each_group(y: Value, x: Value) -> Value:
    if y.shape[1] == x.shape[1]:
        return y
    return reshape_to(prim.sum(reshape_to(y, _grouped(x, y.shape[1])), [2]), x.shape)
