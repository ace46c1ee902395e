"""Records `flex_attention` as two matmuls, pointwise ops and a softmax, which passes then fuse."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fulgurite import torch_internals as internals
from fulgurite.dialects.torch.aten import aten
from fulgurite.torch_internals.faithful.flex import makes_block_mask


def record_flex_attention(
    run: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: fx.GraphModule,
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: Any,
    score_captures: Sequence[Any] = (),
    mask_captures: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and each row's logsumexp and maximum in base 2. `run` records a subgraph.

    As in eager, `mask_mod` alone says what is hidden: the lists of blocks are not read.
    """
    if torch.is_autocast_enabled(device := query.device.type):
        query, key, value = (_autocast(x, device) for x in (query, key, value))
    with internals.without_autocast():
        key, value = (_for_each_head(x, query) for x in (key, value))
        wide = torch.promote_types(query.dtype, torch.float32)
        scores = query.to(wide) @ key.to(wide).transpose(-2, -1) * scale
        indices = [torch.arange(size, device=scores.device) for size in scores.shape]
        is_seen = _elementwise(lambda *at: run(block_mask[-1], *at, *mask_captures), 0)(*indices)
        if any(node.op.startswith("call_") for node in score_mod.graph.nodes):
            # Eager gives a hidden score no gradient, even where `score_mod` has a slope of NaN.
            scores = torch.where(is_seen, scores, 0.0) if scores.requires_grad else scores
        scores = _elementwise(lambda *at: run(score_mod, *at, *score_captures), 1)(scores, *indices)
        scores = torch.where(is_seen, scores, -math.inf)
        weights = aten("_safe_softmax").dispatch(scores, -1)
        out = weights.to(query.dtype) @ value.to(query.dtype)
        peak = scores.detach().amax(-1)
        statistics = (x / math.log(2) for x in (_logsumexp(scores, peak), peak))
        return _in_order_of(query, out), *statistics  # pyright: ignore[reportReturnType]


def _autocast(x: Tensor, device: str) -> Tensor:
    return x if x.dtype == torch.float64 else x.to(torch.get_autocast_dtype(device))


def _for_each_head(x: Tensor, query: Tensor) -> Tensor:
    batch, heads = query.shape[:2]
    return x.unsqueeze(2).expand(batch, -1, heads // x.shape[1], -1, -1).flatten(1, 2)


def _elementwise(function: Callable[..., Tensor], matrices: int) -> Callable[..., Tensor]:
    """From a function of scalars to one of whole matrices, and of a vector for each index."""
    for dim in reversed(range(4)):
        along = tuple(0 if other == dim else None for other in range(4))
        function = torch.vmap(function, (0,) * matrices + along)
    return function


def _logsumexp(scores: Tensor, peak: Tensor) -> Tensor:
    """PyTorch's own has a gradient of NaN in a row where everything is hidden."""
    is_hidden, shift = peak == -math.inf, torch.where(peak.abs() == math.inf, 0.0, peak)
    total = (scores - shift.unsqueeze(-1)).exp().sum(-1)
    return torch.where(is_hidden, -math.inf, torch.where(is_hidden, 1.0, total).log() + shift)


def _in_order_of(query: Tensor, out: Tensor) -> Tensor:
    """A tensor of its own with the query's order of dimensions, but for the last, as in eager."""
    steps = [internals.hint_of(n) if isinstance(n, torch.SymInt) else n for n in query.stride()]
    order = [*sorted(range(3), key=lambda dim: (-steps[dim], -dim)), 3]
    return torch.empty_permuted(out.shape, order, dtype=out.dtype, device=out.device).copy_(out)


def index_under_vmap(x: Tensor, index: Any) -> Tensor:
    """`x[index]`, which would read the value of an index that looks like a scalar."""
    parts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(part, Tensor | torch.SymInt) or type(part) is int for part in parts):
        return x[index]
    for dim in reversed(range(len(parts))):
        x = x if isinstance(parts[dim], Tensor) else x.select(dim, parts[dim])
    tensors = [part for part in parts if isinstance(part, Tensor)]
    return aten("index.Tensor").dispatch(x, tensors) if tensors else x


def unread_block_lists(graph: fx.Graph) -> set[fx.Node]:
    """The nodes of `create_block_mask`, if only `flex_attention` is given what they make.

    They index and scatter, which may fail, so they would not count as dead.
    """
    nodes, read = set(filter(makes_block_mask, graph.nodes)), list[fx.Node]()
    for user in {user for node in nodes for user in node.users} - nodes:
        is_attention = getattr(user.target, "__name__", "") == "flex_attention"
        args = (*user.args[:4], *user.args[5:]) if is_attention else user.args
        fx.map_arg((args, user.kwargs), read.append)
    return nodes if nodes.isdisjoint(read) else set()
