"""Runs an op's real kernel on made-up data while compiling."""

from collections.abc import Sequence
from typing import Any

import torch

from fulgurite.dialects.torch.aten import Aten, map_arguments
from fulgurite.dialects.torch.library import is_costly
from fulgurite.runtime.functions import flatten


def run_on_examples(operator: Aten, arguments: Sequence[Any]) -> Any:
    """The op's results, or its error. Unless it is pointwise, its tensors must hold zeros.

    A device's kernel checks little, and could end its context or write out of bounds at an invalid
    count or shape. The CPU's kernel raises instead, so it goes first.
    """
    if any(name.endswith("pivots") for name in operator.positions):
        raise ValueError("pivots count from 1, and LAPACK writes out of bounds at a 0")
    if dict(zip(operator.positions, arguments, strict=False)).get("include_last_offset"):
        raise ValueError("a single offset then makes no bag, and the kernel writes out of bounds")
    tensors = (x for x in flatten(arguments) if isinstance(x, torch.Tensor))
    if any(_is_taken_on_trust(operator, x) for x in tensors):
        try:
            operator.dispatch(*map_arguments(_on_cpu, arguments))
        except NotImplementedError as error:
            # Whether the device lacks a dtype too is for the device to say.
            if "not implemented for" not in str(error):
                raise ValueError("only the device has this op, so no data is known safe") from error
    return operator.dispatch(*arguments)


def _is_taken_on_trust(operator: Aten, x: torch.Tensor) -> bool:
    """A device's kernel trusts the values of indices, and a vendor's library trusts shapes."""
    is_integer = not (x.is_floating_point() or x.is_complex() or x.dtype is torch.bool)
    is_trusted = (is_integer and not operator.is_pointwise) or is_costly(operator)
    return is_trusted and not (x.is_cpu or x.is_meta)


def _on_cpu(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return torch.zeros_like(leaf, device="cpu")
    return torch.device("cpu") if isinstance(leaf, torch.device) else leaf
