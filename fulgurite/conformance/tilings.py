"""A case for each way in which a target may divide a reduction."""

from typing import Any

import torch

from fulgurite.conformance.cases import Input, case, s0, s1, sized
from fulgurite.dialects import prim
from fulgurite.ir.value import Value


def _softmax(x: Value) -> Any:
    powers = prim.exp(x - prim.amax(x, [1]))
    return powers / prim.sum(powers, [1])


def _norm_backward(x: Value, grad: Value) -> Any:
    """Sums within rows and across them, from one read."""
    return grad - x * prim.sum(grad * x, [1]) / 256, prim.sum(grad * x, [0]), prim.sum(grad, [0])


def _costly(x: Value) -> Any:
    for _ in range(7):
        x = prim.sin(x)
    return x


def _shared(x: Value) -> Any:
    """A value that is stored, since two sweeps need it."""
    y = _costly(x)
    return y - prim.amax(y, [1])


def _symmetric(x: Value) -> Any:
    """A result that is read again, by other threads than those that wrote it."""
    y = x - prim.amax(x, [1, 2])
    return y, y + prim.permute(y, [0, 2, 1])


def _finished_and_moved(x: Value) -> Any:
    total = prim.sum(prim.round(x), [0])
    return total - prim.permute(total, [0, 2, 1])


def _reduced(*dims: int) -> Any:
    """Sums of integers, which are exact in any order."""
    return lambda x: (prim.sum(prim.round(x), dims), prim.amax(x, dims), prim.amin(x > 8, dims))


TILINGS = {
    "short-rows": case(_softmax, Input((70, 20))),
    "row-on-chip": case(_softmax, Input((2, 5000))),
    "looped-rows": case(_softmax, Input((2, 8200))),
    "symbolic-rows": case(_softmax, Input((s0, s1)), **sized((3, 2), (9, 300))),
    "norm-backward": case(_norm_backward, *[Input((37, 200))] * 2),
    "norm-backward-of-few-rows": case(_norm_backward, *[Input((9, 20))] * 2),
    "norm-backward-symbolic": case(
        _norm_backward, *[Input((s0, 40))] * 2, **sized((2, 2), (70, 2))
    ),
    "norm-backward-looped": case(_norm_backward, *[Input((s0, s1))] * 2, **sized((70, 130))),
    "held-in-registers": case(_shared, Input((3, 100))),
    "held-in-scratch": case(_shared, Input((s0, s1)), **sized((5, 200))),
    "read-elsewhere": case(_symmetric, Input((5, 10, 10))),
    "tall": case(_reduced(0), Input((3000, 5))),
    "wide": case(_reduced(0), Input((9, 700))),
    "tall-and-wide": case(_reduced(0), Input((300, 100))),
    "middle": case(_reduced(1), Input((3, 150, 30))),
    "few-long-rows": case(_reduced(0, 2), Input((20, 2, 1700))),
    "everything": case(_reduced(0, 1), Input((7, 3000))),
    "everything-symbolic": case(_reduced(0, 1), Input((s0, s1)), **sized((2, 2), (50, 90))),
    "mean-of-rows": case(
        lambda x: prim.sum(prim.amax(x, [1]), [0, 1]), Input((s0, 20)), **sized((99, 2))
    ),
    "transposition": case(
        lambda x, y: prim.permute(x, [1, 0]) + y, Input((70, 90)), Input((90, 70))
    ),
    "finished-and-cast": case(
        lambda x: [prim.sum(x, dims).to(torch.float16) for dims in ([0], [0, 1])],
        Input((s0, 40)),
        **sized((300, 2)),
    ),
    "finished-and-moved": case(_finished_and_moved, Input((300, 8, 8))),
    "scaled-rows": case(lambda x, scale: x * scale, Input((3, 4, 50)), Input((4, 1))),
    "many-programs": case(lambda x, bias: x + bias, Input((50, 24)), Input((24,))),
}
