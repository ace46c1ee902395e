"""PyTorch's ZeroTensors, which stand for the tangent of whatever has none.

Eager has kernels of their own for a few ops, which read no data: such a zero times NaN is 0. Those
kernels cannot take symbolic sizes, so the recorder sees the ops instead, and applies their rules.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fulgurite.dialects.torch.aten import Aten, aten, zeros
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value, is_tensor

# How many of an op's leading arguments make its result a ZeroTensor.
_FACTORS = {"div.Tensor": 1, "_unsafe_view": 1} | dict.fromkeys(
    ("mul.Tensor", "mul.Scalar", "dot", "vdot", "linalg_cross"), 2
)
# Eager writes the zeros out for these and multiplies them. Their results are ordinary tensors.
_CONTRACTIONS = ("mm", "bmm", "mv", "convolution")
_SUMS = ("add.Tensor", "sub.Tensor")

IsZero = Callable[[Any], bool]


def gives_zero_tensor(operator: Aten, arguments: Sequence[Any], is_zero: IsZero) -> bool:
    name = operator.short_name
    if name in _SUMS:
        return all(map(is_zero, arguments[:2]))
    return name == "_efficientzerotensor" or any(map(is_zero, arguments[: _FACTORS.get(name, 0)]))


def gives_zeros(operator: Aten, arguments: Sequence[Any], is_zero: IsZero) -> bool:
    if operator.short_name not in _CONTRACTIONS:
        return gives_zero_tensor(operator, arguments, is_zero)
    has_bias = not all(x is None or is_zero(x) for x in arguments[2:3])
    return any(map(is_zero, arguments[:2])) and not has_bias


def as_in_eager(operator: Aten, arguments: Sequence[Any], returned: Any, is_zero: IsZero) -> Any:
    """What a call on fakes returned, with the flag and the strides that eager's kernels give."""
    if gives_zero_tensor(operator, arguments, is_zero):
        make = aten("_efficientzerotensor").overload
        return make(returned.shape, dtype=returned.dtype, device=returned.device)
    if operator.short_name in _SUMS and any(map(is_zero, arguments[:2])):
        other = arguments[1] if is_zero(arguments[0]) else arguments[0]
        if isinstance(other, torch.Tensor):
            options = {"dtype": returned.dtype, "device": returned.device}
            return torch.empty_like(other.expand(returned.shape), **options)
    return returned


def zeros_from(arguments: Sequence[Any], type: TensorType) -> Value:
    """Zeros that read no argument. Those with grad get a gradient of zeros, and not None."""
    if not type.grad:
        return zeros(type)
    totals = [aten("sum")(x) for x in arguments if is_tensor(x) and x.grad]
    placed = [aten("_to_copy")(x, dtype=type.dtype, device=type.device) for x in totals]
    zero = aten("fill.Scalar")(functools.reduce(aten("add.Tensor"), placed), 0)
    return aten("expand").emit([zero, type.shape, False], [type]).values[0]
