"""Runs an op's real kernel on made-up data while compiling."""

from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects.torch.aten import Aten, map_arguments
from fulgurite.runtime.functions import flatten


def run_on_examples(operator: Aten, arguments: Sequence[Any]) -> Any:
    """The op's results, or its error. Unless it is pointwise, its tensors must hold zeros.

    Zeros are invalid as counts, and made-up shapes may not fit a convolution. The CPU's
    kernels raise then, but a device's could end its context or write out of bounds, so the CPU goes
    first.
    """
    if any(name.endswith("pivots") for name in operator.positions):
        raise ValueError("pivots count from 1, and LAPACK writes out of bounds at a 0")
    tensors = [x for x in flatten(arguments) if isinstance(x, torch.Tensor)]
    is_convolution = operator.short_name == "convolution_backward"
    trusts_shapes = is_convolution and not all(x.is_cpu or x.is_meta for x in tensors)
    if trusts_shapes or (not operator.is_pointwise and any(map(_may_be_trusted, tensors))):
        try:
            operator.dispatch(*map_arguments(_on_cpu, arguments))
        except NotImplementedError as error:
            # Whether the device lacks a dtype too is for the device to say.
            if "not implemented for" not in str(error):
                raise ValueError("only the device has this op, so no data is known safe") from error
    return operator.dispatch(*arguments)


def _may_be_trusted(x: torch.Tensor) -> bool:
    is_integer = not (x.is_floating_point() or x.is_complex() or x.dtype is torch.bool)
    return is_integer and not (x.is_cpu or x.is_meta)


def _on_cpu(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return torch.zeros_like(leaf, device="cpu")
    return torch.device("cpu") if isinstance(leaf, torch.device) else leaf
