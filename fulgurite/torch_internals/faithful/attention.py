"""`sdpa_kernel`, the older `sdp_kernel`, and the padding in an `nn.TransformerEncoder`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.variables import (
    ConstantVariable,
    SDPAKernelVariable,
    TorchInGraphFunctionVariable,
)
from torch.backends.cuda import sdp_kernel
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends, sdpa_kernel

from fulgurite.torch_internals.faithful.patching import (
    Correction,
    is_given,
    leave_to_eager,
    requires_grad,
)


def corrections() -> Iterator[Correction]:
    yield patch.object(SDPAKernelVariable, "create", staticmethod(_region))
    handlers: Any = TorchInGraphFunctionVariable._get_handlers()
    yield patch.dict(handlers, {sdp_kernel: _older_region})
    asks = torch.compiler.is_compiling
    yield patch.dict(handlers, {asks: functools.partial(_is_compiling, handlers[asks])})


def _is_compiling(answer: Any, function: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """An encoder that hears yes keeps the padding. In eager it may give zeros there instead."""
    if tx.f_code is torch.nn.TransformerEncoder.forward.__code__:
        given = {name: tx.symbolic_locals[name].realize() for name in ("self", "src", "mask")}
        weight = given["self"].value.layers[0].self_attn.in_proj_weight
        is_tracked = requires_grad(given["src"]) or weight.requires_grad
        if not (is_given(given, "mask") or (torch.is_grad_enabled() and is_tracked)):
            return ConstantVariable.create(False)
    return answer(function, tx, *args, **kwargs)


def _region(tx: Any, backends: Any, set_priority: bool = False) -> Any:
    if not isinstance(backends, list | SDPBackend):
        leave_to_eager("sdpa_kernel", "It is given neither a backend nor a list, so eager raises.")
    distinct = list(dict.fromkeys(backends)) if isinstance(backends, list) else [backends]
    kind = _WithPriority if set_priority else SDPAKernelVariable
    return kind(target_values=distinct, set_priority=set_priority)


def _older_region(_: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    if not all(x.is_python_constant() for x in (*args, *kwargs.values())):
        leave_to_eager("sdp_kernel", "It is given a flag that is not constant.")
    flags = {name: x.as_python_constant() for name, x in kwargs.items()}
    with sdp_kernel(*(x.as_python_constant() for x in args), **flags):
        return _region(tx, _cur_sdpa_kernel_backends())


class _WithPriority(SDPAKernelVariable):
    """After a graph break, Dynamo would enter the region again without its priority."""

    def module_name(self) -> str:
        return __name__

    def fn_name(self) -> str:
        return in_order.__name__


@contextlib.contextmanager
def in_order(*backends: SDPBackend) -> Iterator[None]:
    with sdpa_kernel(list(backends), set_priority=True):
        yield
