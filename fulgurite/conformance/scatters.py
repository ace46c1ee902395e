"""Scatters, in each of the forms for which threads or programs share the work differently."""

import functools
from typing import Any

import torch

from fulgurite.conformance.cases import SPECIAL, Input, case, s0, s1, sized, vector
from fulgurite.dialects import prim
from fulgurite.dialects.prim.lookups import REDUCTIONS
from fulgurite.dialects.prim.reductions import identity
from fulgurite.ir import sizes
from fulgurite.ir.literals import ENUM_NAMES
from fulgurite.ir.sizes import Shape, Size
from fulgurite.ir.value import Value


def _index(like: Value, own: Shape, extent: Size, step: int = 7) -> Value:
    """Uneven positions, which vary only along the dimensions that `own` has."""
    count = prim.iota(sizes.product(own), like.device)
    places = prim.rem(prim.div(count * count, step), extent)
    return prim.broadcast(prim.reshape(places, own), like.shape)


def _each_reduction(x: Value, updates: Value) -> Any:
    index = _index(updates, (updates.shape[0], 1), x.shape[0])
    return [
        prim.scatter(start, 0, index, updates, name)
        for name, reduction in REDUCTIONS.items()
        for start in (x, prim.full_like(x, identity(reduction, x.dtype)))
    ]


def _add(x: Value, dim: int, own: Shape, updates: Value, step: int = 7) -> Value:
    return prim.scatter(x, dim, _index(updates, own, x.shape[dim], step), updates, "atomic_sum")


def _forms(x: Value, tall: Value, wide: Value) -> Any:
    """By rows, columns and elements, and with operands that only repeat."""
    rows, columns, ones = tall.shape[0], wide.shape[1], prim.full_like(tall, 1.0)
    return (
        *(_add(x, 0, own, tall) for own in (tall.shape, (rows, 1), (1, tall.shape[1]))),
        *(_add(x, 1, own, wide) for own in (wide.shape, (1, columns), (wide.shape[0], 1))),
        _add(x, 0, (1, 1), ones),
        _add(x, 0, (1, 1), prim.slice(tall, 0, 0, 1)),
        _add(prim.slice(x, 0, 0, 1), 0, (rows, 1), tall),
        _add(
            x,
            1,
            wide.shape,
            prim.cat([prim.slice(wide, 1, 2, columns), prim.slice(wide, 1, 0, 2)], 1),
        ),
    )


def _onto_its_source(edges: int, x: Value) -> Any:
    """The result must not take the memory of `x`, which is still to be read."""
    index = _index(prim.full(0, (edges, x.shape[1]), torch.int64, x.device), (edges, 1), x.shape[0])
    return prim.scatter(x, 0, index, prim.gather(x, 0, index) / edges, "atomic_sum")


def _attention(edges: int, h: Value, score: Value) -> Any:
    """A softmax over each node's edges, the weighted messages, and a sum within each of them."""
    nodes, heads, width = h.shape
    thin, wide = (prim.full(0.0, (edges, heads, n), h.dtype, h.device) for n in (1, width))
    source, target = (
        functools.partial(_index, own=(edges, 1, 1), extent=nodes, step=n) for n in (3, 7)
    )
    weight = prim.exp(prim.gather(score, 0, source(thin)) / 9)
    total = prim.scatter(prim.full_like(score, 0.0), 0, target(thin), weight, "atomic_sum")
    messages = prim.gather(h, 0, source(wide)) * (weight / prim.gather(total, 0, target(thin)))
    lengths = prim.sum(messages * messages, [2])
    return (
        prim.scatter(h, 0, target(wide), messages, "atomic_sum"),
        prim.scatter(score, 0, source(thin), lengths, "atomic_sum"),
    )


def _beside_other_work(x: Value, updates: Value) -> Any:
    centered = (updates - prim.sum(updates, [1]) / updates.shape[1]) / 64
    added = _add(x, 0, (updates.shape[0], 1), centered)
    return centered, prim.sum(centered, [0]), added - prim.amax(added, [1])


SCATTERS = {
    **{
        f"scatter-{ENUM_NAMES[dtype]}": case(
            _each_reduction, Input((s1, 4), dtype), Input((3 * s0, 4), dtype)
        )
        for dtype in (torch.float32, torch.float64, torch.int64)
    },
    "scatter-of-special-values": case(
        lambda x, updates: _each_reduction(x, prim.cat([updates, -updates, updates], 0)),
        Input((12, 12), values=[[value] * 12 for value in SPECIAL]),
        Input((1, 12), values=SPECIAL),
    ),
    "scatter-of-numbers": case(
        lambda x, updates: _add(x, 0, updates.shape, updates / 64),
        vector([-0.0] * 40, torch.float32),
        Input((40000,)),
    ),
    "scatter-forms": case(
        _forms, Input((s1, 8)), Input((4 * s0, 8)), Input((s1, 4 * s0)), **sized((5, 3), (8, 32))
    ),
    "scatter-within-rows": case(
        lambda x, updates: _add(x, 1, updates.shape, updates), Input((600, 9)), Input((600, 70))
    ),
    "scatter-of-batches": case(
        lambda x, updates: _add(x, 1, (3, 400, 1), updates),
        Input((3, 500, 32)),
        Input((3, 400, 32)),
    ),
    **{
        f"scatter-{kind}-{name}": case(body, *inputs)
        for kind, nodes in (("dense", 20), ("sparse", 900))
        for name, body, *inputs in (
            ("onto-its-source", functools.partial(_onto_its_source, 1100), Input((nodes, 32))),
            (
                "attention",
                functools.partial(_attention, 1100),
                Input((nodes, 2, 16)),
                Input((nodes, 2, 1)),
            ),
            ("beside-other-work", _beside_other_work, Input((nodes, 64)), Input((700, 64))),
        )
    },
}
