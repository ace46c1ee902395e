"""Writes out a short depthwise convolution along one dimension, as state-space models have."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from fulgurite import targets
from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import FLOATS, HALVES
from fulgurite.dialects.prim.views import reshape_to
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.decompositions.base import widen
from fulgurite.dialects.torch.decompositions.reductions import total
from fulgurite.ir import sizes
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Op
from fulgurite.ir.rewrite import replace
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value
from fulgurite.passes.contractions.thin import MIN_ELEMENTS, in_rows
from fulgurite.passes.tiling.canonical import transposed

_MAX_TAPS = 4
CONVOLUTIONS = _FORWARD, _ = aten("convolution"), aten("convolution_backward")


def write_out_if_depthwise(op: Op, target: str, shape_env: ShapeEnv) -> None:
    named = dict(zip(op.operator.positions, op.arguments, strict=True))
    if not _suits(op, named, shape_env) or isinstance(
        targets.choose(target, named["input"].device), str
    ):
        return
    x, weight = named["input"], named["weight"]
    (padding,), (dilation,), (channels, _, count) = (
        named["padding"],
        named["dilation"],
        weight.shape,
    )
    with Builder.before(op):
        rows = widen(in_rows(transposed(reshape_to(weight, (channels, count)))))
        taps = [reshape_to(prim.slice(rows, 0, k, k + 1), (channels, 1)) for k in range(count)]
        windows = list(_windows(widen(x), padding, count, dilation))
        if op.operator is _FORWARD:
            y, bias = _dot(taps, windows), named["bias"]
            found = [y + reshape_to(widen(bias), (channels, 1)) if bias else y]
        else:
            grad, reach = widen(named["grad_output"]), (count - 1) * dilation
            by_x = _dot(taps[::-1], list(_windows(grad, reach - padding, count, dilation)))
            by_taps = [total(grad * window, [0, 2]) for window in windows]
            found = [by_x, prim.cat(by_taps, 2), total(grad, [0, 2])]
        pairs = zip(found, op.values, strict=True)
        new = [reshape_to(x.to(y.dtype), y.shape) if y.is_tensor else None for x, y in pairs]
    replace(op, new)


def _suits(op: Op, named: dict[str, Any], shape_env: ShapeEnv) -> bool:
    x, weight = named["input"], named["weight"]
    if x.ndim != 3 or x.device.type != "cpu" or x.dtype not in (*FLOATS, *HALVES):
        return False
    numbers = *named["padding"], *named["dilation"], *weight.shape
    if any(y.grad for y in op.values) or not all(isinstance(n, int) for n in numbers):
        return False
    (padding,), (dilation,), (channels, depth, count) = (
        named["padding"],
        named["dilation"],
        weight.shape,
    )
    is_depthwise = (named["groups"], depth, named["stride"]) == (channels, 1, (1,))
    is_short = 1 < count <= _MAX_TAPS and padding <= (count - 1) * dilation
    is_large = not sizes.depends_on_data(x.shape) and shape_env.hint(x.numel) >= MIN_ELEMENTS
    is_read = all(y.is_tensor or y.ssa.first_use is None for y in op.values)
    return is_depthwise and not named["transposed"] and is_short and is_large and is_read


def _windows(x: Value, padding: int, count: int, dilation: int) -> Iterator[Value]:
    """What each tap meets."""
    x = prim.pad(x, 2, padding, padding, 0.0) if padding else x
    length: Size = x.shape[2] - (count - 1) * dilation
    return (prim.slice(x, 2, k * dilation, k * dilation + length) for k in range(count))


def _dot(taps: Sequence[Value], windows: Sequence[Value]) -> Value:
    return functools.reduce(operator.add, map(operator.mul, windows, taps))
