"""Scans, along each dimension and beside the work that shares their rows."""

from typing import Any

from fulgurite.conformance.cases import Input, case, s0, s1
from fulgurite.dialects import prim
from fulgurite.ir.value import Value


def _scan(a: Value, b: Value, dim: int, reverse: bool = False) -> Value:
    return prim.linear_scan(prim.slice(a, dim, 1, a.shape[dim]) / 8, b, dim, reverse)


def _every_way(a: Value, b: Value) -> Any:
    return [_scan(a, b, dim, reverse) for dim in range(a.ndim) for reverse in (False, True)]


def _state_space(step: Value, decay: Value, x: Value, mix: Value) -> Any:
    """Forward and backward of a selective scan: only the sums leave a row."""
    a, length = prim.exp(-prim.abs(step * decay)), x.shape[2]
    states, cotangents = _scan(a, x * mix, 2), _scan(a, step * mix, 2, reverse=True)
    products = prim.slice(cotangents, 2, 1, length) * prim.slice(states, 2, 0, length - 1)
    by_a = prim.pad(products, 2, 1, 0, 0.0) * a / 64
    return prim.sum(states * mix, [3]) / 64, prim.sum(by_a, [3]), prim.sum(by_a, [0, 2])


SCANS = {
    "scan-every-way": case(_every_way, Input((3, 5, 20)), Input((3, 5, 20), strides=(1, 3, 15))),
    "scan-symbolic": case(_every_way, Input((s0, s1)), Input((s0, s1))),
    "scan-of-a-state-space": case(
        _state_space,
        *map(Input, ((2, 40, 33, 1), (1, 40, 1, 16), (2, 40, 33, 1), (2, 1, 33, 16))),
    ),
}
