"""The values of ops that the CPU lacks, or computes otherwise. They get and return CPU tensors.

The op's own host code has already made the results, so only their values matter, and a result that
is left out or empty is not written. Half precision arrives as f32 where `computing.cpp` says so.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

Results = tuple[Any, ...]

aten = torch.ops.aten
_LIBRARY = torch.library.Library("virtual_gpu", "DEF")
_SKIP = eval_frame._FrameAction.SKIP


def reference(*ops: torch._ops.OpOverload) -> Callable[[Callable], Callable]:
    def register(function: Callable) -> Callable:
        for op in ops:
            _register(op, function)
        return function

    return register


def _register(op: torch._ops.OpOverload, function: Callable) -> None:
    returns = [result.type.kind() for result in op._schema.returns]

    def kernel(*args: Any, **kwargs: Any) -> Any:
        results = function(*args, **kwargs)
        if len(returns) == 1:
            return results
        rest = [None if kind == "TensorType" else 0 for kind in returns[len(results) :]]
        return (*results, *rest)

    # Dynamo must take it for a kernel, and not for a frame of the program.
    eval_frame.set_code_exec_strategy(kernel.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
    _LIBRARY.define(str(op._schema).removeprefix("aten::"))
    # Not by the name that `define` returns, which on torch 2.10 lacks the overload.
    _LIBRARY.impl(op.name().removeprefix("aten::"), kernel, "CompositeExplicitAutograd")


@reference(aten.mm.dtype, aten.bmm.dtype)
def _product(a: Tensor, b: Tensor, out_dtype: torch.dtype) -> Tensor:
    return a @ b


@reference(aten.addmm.dtype, aten.baddbmm.dtype)
def _biased_product(
    bias: Tensor, a: Tensor, b: Tensor, out_dtype: torch.dtype, **scales: float
) -> Tensor:
    return (torch.addmm if a.ndim == 2 else torch.baddbmm)(bias, a, b, **scales)


@reference(aten._fused_dropout.default)
def _fused_dropout(x: Tensor, keep: float, generator: torch.Generator | None = None) -> Results:
    return aten.native_dropout(x, 1 - keep, True)


@reference(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, train: bool | None) -> Results:
    return aten.native_dropout(x.float() if x.itemsize == 2 else x, p, train)


@reference(aten._masked_scale.default)
def _masked_scale(x: Tensor, mask: Tensor, scale: float) -> Tensor:
    return x * mask * scale


@reference(aten.log_sigmoid_backward.default)
def _log_sigmoid_backward(grad: Tensor, x: Tensor, buffer: Tensor) -> Tensor:
    return grad * torch.sigmoid(-x)


@reference(aten.cudnn_convolution.default)
def _convolution(
    x: Tensor,
    weight: Tensor,
    padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    *_: object,
) -> Tensor:
    return aten.convolution(x, weight, None, stride, padding, dilation, False, [0], groups)


@reference(aten.cudnn_convolution_transpose.default)
def _transposed_convolution(
    x: Tensor,
    weight: Tensor,
    padding: Sequence[int],
    extra: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    *_: object,
) -> Tensor:
    return aten.convolution(x, weight, None, stride, padding, dilation, True, extra, groups)


@reference(aten._conv_depthwise2d.default, aten.conv_depthwise3d.default)
def _depthwise_convolution(
    x: Tensor,
    weight: Tensor,
    size: Sequence[int],
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    return aten.convolution(x, weight, bias, stride, padding, dilation, False, [0], x.shape[1])


@reference(aten.native_batch_norm.default, aten.cudnn_batch_norm.default)
def _batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
) -> Results:
    results = aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    return results if training else (results[0], mean, (variance + eps).rsqrt())


@reference(aten.cudnn_batch_norm_backward.default)
def _batch_norm_backward(
    x: Tensor,
    grad: Tensor,
    weight: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    eps: float,
    _: object,
) -> Results:
    return aten.native_batch_norm_backward(
        grad, x, weight, running_mean, running_variance, mean, rstd, True, eps, [True] * 3
    )


@reference(aten._fused_rms_norm_backward.default)
def _rms_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: Sequence[int],
    rstd: Tensor,
    weight: Tensor | None,
    mask: Sequence[bool],
) -> Results:
    dims = tuple(range(-len(shape), 0))
    normalized, scaled = x * rstd, grad if weight is None else grad * weight
    of_x = rstd * (scaled - normalized * (scaled * normalized).mean(dims, keepdim=True))
    return of_x, (grad * normalized).reshape(-1, *shape).sum(0)


@reference(aten._fused_rms_norm.default)
def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, eps: float | None) -> Results:
    squares = x.square().mean(tuple(range(-len(shape), 0)), keepdim=True)
    rstd = (squares + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return x * rstd * (1 if weight is None else weight), rstd


@reference(aten._embedding_bag.default)
def _embedding_bag(weight: Tensor, indices: Tensor, offsets: Tensor, *options: Any) -> Results:
    """Only in f64 does the CPU always fill in the results that backward reads."""
    wide = [x.double() if torch.is_tensor(x) else x for x in options]
    return aten._embedding_bag(weight.double(), indices, offsets, *wide)
