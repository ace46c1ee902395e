"""Loss functions. Cross entropy reaches here as a log-softmax and a negative log-likelihood."""

from collections.abc import Sequence
from typing import Any

from fulgurite.dialects import prim
from fulgurite.dialects.prim.views import broadcast_to, reshape_to
from fulgurite.dialects.torch.decompositions.base import (
    axes,
    decline_if,
    decomposition,
    floats,
    positions,
    promote,
    widen,
)
from fulgurite.dialects.torch.decompositions.reductions import mean, total
from fulgurite.ir.op import producer
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value, is_tensor

# ATen's numbers for `reduction`. The third is a sum.
NONE, MEAN = 0, 1


def _targets(x: Value, target: Value, weight: Value | None, ignored: Any) -> tuple[Value, ...]:
    """For each row, as a column: the class to read, whether it counts, and its weight."""
    decline_if(x.ndim != 2 or target.ndim != 1 or target.dtype.itemsize != 8)
    target = reshape_to(target, (x.shape[0], 1))
    counts = prim.ne(target, ignored)
    chosen = prim.where(counts, target, 0)
    if weight is None:
        return chosen, counts, counts.to(widen(x).dtype)
    decline_if(weight.dtype != x.dtype)
    weights = prim.gather(broadcast_to(weight, x.shape), 1, chosen)
    return chosen, counts, prim.where(counts, widen(weights), 0)


@decomposition("nll_loss_forward")
def _(
    outs: Sequence[TensorType], x: Value, target: Value, weight: Any, reduction: int, ignored: Any
) -> Any:
    chosen, counts, weights = _targets(x, target, weight, ignored)
    (picked,) = floats(prim.gather(x, 1, chosen))
    losses = prim.where(counts, -picked * weights, 0)
    if reduction == NONE:
        return reshape_to(losses, outs[0].shape), prim.full_like(outs[1], 0)
    loss, total_weight = (reshape_to(total(terms, [0]), ()) for terms in (losses, weights))
    return loss / total_weight if reduction == MEAN else loss, total_weight


def _row_gradients(
    grad: Value, x: Value, target: Value, weight: Any, reduction: int, ignored: Any, divisor: Value
) -> tuple[Value, Value]:
    """The one entry of each row's gradient, and its column."""
    chosen, counts, weights = _targets(x, target, weight, ignored)
    grad = widen(reshape_to(grad, chosen.shape if reduction == NONE else ()))
    grad = grad / widen(divisor) if reduction == MEAN else grad
    return prim.where(counts, -grad * weights, 0), chosen


@decomposition("nll_loss_backward")
def _(out: TensorType, *arguments: Any) -> Value:
    entry, column = _row_gradients(*arguments)
    return prim.where(prim.eq(positions(out.shape, 1, out.device), column), entry, 0)


@decomposition("_log_softmax_backward_data")
def _(out: TensorType, grad: Value, y: Value, dim: int, dtype: Any) -> Value:
    source, dims = producer(grad), axes(y, dim)
    wide_grad, y = floats(grad, y)
    if source and source.name == "torch.aten.nll_loss_backward.default" and dims == [1]:
        # Each row has one entry, so cross entropy's backward needs no reduction.
        row_sum = _row_gradients(*source.arguments)[0].to(grad.dtype).to(y.dtype)
    else:
        row_sum = total(wide_grad, dims)
    return wide_grad - prim.exp(y) * row_sum


@decomposition("xlogy.Tensor")
def _(out: TensorType, x: Any, y: Any) -> Value:
    decline_if(not (is_tensor(x) and is_tensor(y)))
    x, y = promote(x, out.dtype), promote(y, out.dtype)
    return prim.where(prim.eq(x, 0) & prim.eq(y, y), 0, x * prim.log(y))


@decomposition("mse_loss")
def _(out: TensorType, x: Value, target: Value, reduction: int) -> Value:
    error = prim.sub(*floats(x, target))
    squares = error * error
    if reduction == NONE:
        return squares
    return reshape_to((mean if reduction == MEAN else total)(squares, range(error.ndim)), ())


@decomposition("mse_loss_backward")
def _(out: TensorType, grad: Value, x: Value, target: Value, reduction: int) -> Value:
    grad, x, target = floats(grad, x, target)
    slope = 2 * (x - target) * grad
    return slope / x.numel if reduction == MEAN else slope
