"""A linear layer and its cross entropy as one op, so that the logits never exist whole."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from xdsl.ir import Attribute

from fulgurite.dialects.torch.aten import aten
from fulgurite.ir.builder import shape_env
from fulgurite.ir.errors import require
from fulgurite.ir.op import Op
from fulgurite.ir.operator import gradient, operator
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value, is_tensor
from fulgurite.runtime.c.matmul_kernel import Multiply, multiply_in_aten

# ATen's numbers for `reduction`.
NONE, MEAN, SUM = range(3)
# Fewer rows than these leave a device's matmuls inefficient.
_MIN_ROWS = {"cpu": 128}
_MIN_ROWS_ELSEWHERE = 1024


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _rows_at_a_time(rows: int, dtype: torch.dtype, device: torch.device) -> int:
    fewest = _MIN_ROWS.get(device.type, _MIN_ROWS_ELSEWHERE)
    # In half precision, each chunk passes over a wide gradient of the weight, so there are eight.
    most = rows if dtype.itemsize < 4 else 4 * fewest
    eighth, half = math.ceil(rows / 8), math.ceil(rows / 2)
    return max(min(max(eighth, fewest), most, half), 1)


def scratch_bytes(op: Op, shape_env: ShapeEnv) -> int:
    """What a chunk's logits and a wide gradient of the weight take, at the example sizes."""
    x, weight = op.arguments[:2]
    rows = _rows_at_a_time(shape_env.hint(x.shape[0]), x.dtype, x.device)
    logits = (
        rows * shape_env.hint(weight.shape[0]) * sum(d.itemsize for d in {x.dtype, _wide(x.dtype)})
    )
    is_widened = (
        op.argument("gradients")[1] and x.dtype.itemsize < 4 and not op.argument("unrounded")
    )
    return logits + (
        shape_env.bytes_of(weight.type.replace(dtype=_wide(x.dtype))) if is_widened else 0
    )


def _add_matmul(total: Tensor, a: Tensor, b: Tensor) -> None:
    """Add `a @ b`, of half precision on CUDA, without rounding it. Parts keep the scratch small."""
    for rows, part in zip(total.chunk(4), a.chunk(4), strict=True):
        rows += torch.mm(part, b, out_dtype=total.dtype)


def in_chunks(
    multiply: Multiply,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    reduction: int,
    ignore_index: int,
    gradients: Sequence[bool],
    grad: Tensor | None,
    unrounded: bool,
) -> list[Tensor]:
    rows, wide = x.shape[0], _wide(x.dtype)
    step = _rows_at_a_time(rows, x.dtype, x.device)
    counts = target != ignore_index
    chosen, losses = target.where(counts, 0).unsqueeze(1), x.new_empty(rows, dtype=wide)
    scale = x.new_ones((), dtype=wide) if grad is None else grad
    scale = torch.where(counts, scale / counts.sum() if reduction == MEAN else scale, 0)[:, None]
    by_x, by_weight, by_bias = (
        x.new_empty(x.shape if gradients[0] else 0),
        # Like eager's one matmul, the sum over the chunks is rounded only once.
        x.new_empty(weight.shape if gradients[1] else 0, dtype=wide),
        x.new_zeros(weight.shape[0] if gradients[2] else 0, dtype=wide),
    )
    buffer = x.new_empty(step, weight.shape[0])
    for start in range(0, max(rows, 1), step):
        part = slice(start, start + step)
        logits = buffer[: len(chosen[part])]
        multiply(logits, x[part], weight.t(), bias)
        scores = logits.to(wide)
        picked = scores.sub_(scores.amax(1, keepdim=True)).gather(1, chosen[part])
        total = scores.exp_().sum(1, keepdim=True)
        losses[part] = (total.log() - picked)[:, 0]
        if any(gradients):
            scores.mul_(scale[part] / total).scatter_add_(1, chosen[part], -scale[part])
            slope = logits.copy_(scores)
            if gradients[0]:
                multiply(by_x[part], slope, weight)
            if gradients[1] and x.is_cuda and x.dtype != wide:
                _add_matmul(by_weight if start else by_weight.zero_(), slope.t(), x[part])
            elif gradients[1]:
                multiply(by_weight, scores.t(), x[part].to(wide), by_weight if start else None)
            if gradients[2]:
                by_bias += scores.sum(0)
        del scores
    loss = losses.where(counts, 0)
    if reduction != NONE:
        loss = loss.sum() / (counts.sum() if reduction == MEAN else 1)
    by_weight = by_weight if unrounded else by_weight.to(x.dtype)
    found = zip((by_x, by_weight, by_bias.to(x.dtype)), gradients, strict=True)
    return [loss, *(tensor for tensor, wanted in found if wanted)]


def _impl(x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, *rest: Any) -> Any:
    with torch.no_grad():
        results = in_chunks(multiply_in_aten, x, weight, bias, target, *rest)
    if torch.is_grad_enabled():  # PyTorch's autograd needs to see it whole.
        logits, reduction = F.linear(x, weight, bias).to(_wide(x.dtype)), rest[0]
        options = {"reduction": ("none", "mean", "sum")[reduction], "ignore_index": rest[1]}
        results[0] = F.cross_entropy(logits, target, **options)
    return results if len(results) > 1 else results[0]


@operator("torch.linear_cross_entropy", _impl)
def linear_cross_entropy(
    x: Value,
    weight: Value,
    bias: Value | None,
    target: Value,
    reduction: int,
    ignore_index: int,
    gradients: Sequence[bool] = (False, False, False),
    grad: Value | None = None,
    unrounded: bool = False,
) -> Sequence[Attribute]:
    """The cross entropy of `linear(x, weight, bias)`, in at least f32, a few rows at a time.

    It also gives those gradients of `x`, `weight` and `bias` that `gradients` asks for, where the
    loss has the gradient `grad`, or else 1. With `unrounded`, that of `weight` is in at least f32,
    so that it can still be scaled.
    """
    given = [tensor for tensor in (x, weight, bias) if tensor is not None]
    require(all(map(is_tensor, (*given, target))), "needs tensors")
    require(reduction in (NONE, MEAN, SUM), f"needs a reduction of 0, 1 or 2, got {reduction}")
    require(
        (x.ndim, weight.ndim, target.ndim, target.dtype) == (2, 2, 1, torch.int64)
        and shape_env().equal(x.shape[1], weight.shape[1])
        and shape_env().equal(x.shape[0], target.shape[0])
        and (bias is None or bias.shape == weight.shape[:1]),
        f"needs [rows, width], [classes, width] and [rows] of i64, got {x}, {weight} and {target}",
    )
    kinds = {(tensor.dtype, tensor.device) for tensor in given}
    require(len(kinds) == 1 and x.dtype.is_floating_point, "needs one float dtype and device")
    asks = isinstance(gradients, tuple | list) and len(gradients) == 3
    require(asks and not any(gradients[len(given) :]), "needs a flag for x, weight and bias")
    loss = x.type.replace(shape=x.shape[:1] if reduction == NONE else (), dtype=_wide(x.dtype))
    require(grad is None or (is_tensor(grad) and grad.shape == loss.shape), "needs a fitting grad")
    types = [tensor.type for tensor in given]
    types[1] = types[1].replace(dtype=_wide(x.dtype) if unrounded else x.dtype)
    asked = itertools.compress(types, gradients)
    has_grad = any(tensor.grad for tensor in given)
    return [loss.replace(grad=has_grad), *(type.replace(grad=False) for type in asked)]


@gradient(linear_cross_entropy)
def _(grad: Any, out: Any, x: Value, weight: Value, bias: Value | None, *rest: Any) -> Any:
    *targets, at_hand, _, _ = rest
    if any(at_hand):
        # Not even a NaN reaches what is ignored.
        counts = aten("ne.Scalar")(targets[0], targets[2])
        by_row, at_all = aten("unsqueeze")(counts, 1), aten("any")(counts)

        def scaled(unscaled: Value, is_reached: Value) -> Value:
            ignored = aten("logical_not")(is_reached)
            scale = aten("masked_fill.Scalar")(aten("expand")(grad[0], ignored.shape), ignored, 0)
            return aten("mul.Tensor")(unscaled, scale)

        reached = itertools.compress((by_row, at_all, at_all), at_hand)
        wanted, found = at_hand, map(scaled, out[1:], reached)
    else:
        wanted = (True, True, bias is not None)
        found = iter(linear_cross_entropy(x, weight, bias, *targets, wanted, grad)[1:])
    grads = [next(found) if is_wanted else None for is_wanted in wanted]
    return *grads, *[None] * len(rest)
