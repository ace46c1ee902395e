"""The values of the three fused kernels for attention, from its definition.

As on a device, backward rebuilds the weights from the saved log-sum-exp and the dropout mask from
the saved seed, so a program that mislays one of them gets wrong gradients.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from virtual_gpu.references import Results, aten, reference


def _scale(q: Tensor, scale: float | None) -> float:
    return q.shape[-1] ** -0.5 if scale is None else scale


def _for_each_head(x: Tensor, q: Tensor) -> Tensor:
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def _scores(
    q: Tensor, k: Tensor, bias: Tensor | None, is_causal: bool, scale: float | None
) -> Tensor:
    scores = q @ _for_each_head(k, q).mT * _scale(q, scale)
    if bias is not None:
        scores = scores + bias
    if is_causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:]).triu(1).bool(), -torch.inf)
    return scores


def _dropout_factors(shape: Sequence[int], p: float, seed: Tensor) -> Tensor | int:
    if not p:
        return 1
    generator = torch.Generator().manual_seed(seed.flatten()[0].item())
    return (torch.rand(shape, generator=generator) >= p) / (1 - p)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    p: float,
    is_causal: bool,
    scale: float | None,
) -> Results:
    scores, seed = _scores(q, k, bias, is_causal, scale), torch.randint(2**31, ())
    total = scores.logsumexp(-1, keepdim=True)
    total = total.masked_fill(total == -torch.inf, 0)
    weights = (scores - total).exp() * _dropout_factors(scores.shape, p, seed)
    return weights @ _for_each_head(v, q), total[..., 0], seed


def _backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    total: Tensor,
    p: float,
    is_causal: bool,
    seed: Tensor,
    scale: float | None,
) -> Results:
    total = total.flatten(2)[..., : q.shape[2], None]
    weights = (_scores(q, k, bias, is_causal, scale) - total).exp()
    factors = _dropout_factors(weights.shape, p, seed)
    of_weights = grad @ _for_each_head(v, q).mT * factors
    of_scores = weights * (of_weights - (grad * out).sum(-1, keepdim=True))
    of_q = of_scores @ _for_each_head(k, q) * _scale(q, scale)
    of_k, of_v = of_scores.mT @ q * _scale(q, scale), (weights * factors).mT @ grad
    return of_q, *(x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (of_k, of_v)), of_scores


@reference(aten._scaled_dot_product_flash_attention.default)
def _flash(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    p: float = 0.0,
    is_causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
) -> Results:
    out, total, seed = _forward(q, k, v, None, p, is_causal, scale)
    return out, total, None, None, 0, 0, seed.expand(2), seed


@reference(aten._scaled_dot_product_flash_attention_backward.default)
def _flash_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    total: Tensor,
    *rest: Any,
    scale: float | None = None,
) -> Results:
    p, is_causal, seed, _ = rest[-4:]
    return _backward(grad, q, k, v, None, out, total, p, is_causal, seed, scale)[:3]


@reference(aten._scaled_dot_product_efficient_attention.default)
def _efficient(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    keeps_total: bool,
    p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Results:
    out, total, seed = _forward(q, k, v, bias, p, is_causal, scale)
    return out, torch.nn.functional.pad(total, (0, -q.shape[2] % 32), value=torch.inf), seed, seed


@reference(aten._scaled_dot_product_efficient_attention_backward.default)
def _efficient_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    out: Tensor,
    total: Tensor,
    seed: Tensor,
    offset: Tensor,
    p: float,
    mask: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Results:
    return _backward(grad, q, k, v, bias, out, total, p, is_causal, seed, scale)


@reference(aten._scaled_dot_product_cudnn_attention.default)
def _cudnn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor | None,
    keeps_total: bool,
    p: float = 0.0,
    is_causal: bool = False,
    debug: bool = False,
    *,
    scale: float | None = None,
) -> Results:
    out, total, seed = _forward(q, k, v, bias, p, is_causal, scale)
    return out, total, None, None, 0, 0, seed, seed


@reference(aten._scaled_dot_product_cudnn_attention_backward.default)
def _cudnn_backward(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    total: Tensor,
    seed: Tensor,
    offset: Tensor,
    bias: Tensor | None,
    *rest: Any,
    scale: float | None = None,
) -> Results:
    p, is_causal = rest[-2:]
    return _backward(grad, q, k, v, bias, out, total, p, is_causal, seed, scale)[:3]
