"""PyTorch's own ways to write an ATen op in other ATen ops."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from fulgurite.torch_internals.dispatcher import is_composite
from fulgurite.torch_internals.rewrites import is_unfaithful


class _PrimsAsAten(torch.overrides.TorchFunctionMode):
    """Many of the rules end in the ops of `torch.ops.prims`, each of which names its ATen form."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_prim = isinstance(func, OpOverload) and func.namespace == "prims"
        return (getattr(func, "impl_aten", func) if is_prim else func)(*args, **(kwargs or {}))


def pytorchs_decomposition(overload: OpOverload) -> Callable[..., Any] | None:
    """It takes the op's arguments. None if there is none, or one that differs from the kernel."""
    function = decomposition_table.get(overload) or (overload if is_composite(overload) else None)
    if function is None or is_unfaithful(overload.overloadpacket.__name__):
        return None

    def decomposed(*arguments: Any, **named: Any) -> Any:
        with _PrimsAsAten():
            return function(*arguments, **named)

    return decomposed
