"""What PyTorch's dispatcher knows about its operators."""

import contextlib
import functools
import traceback
from collections.abc import Callable
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload

_COMPOSITE = DispatchKey.CompositeImplicitAutograd


def is_dispatched(overload: OpOverload) -> bool:
    """False for TorchScript's builtins, such as `aten.save`, which run even on fake tensors."""
    return torch._C._dispatch_has_kernel(overload.name())


def is_composite(overload: OpOverload) -> bool:
    """Whether autograd never sees the op itself, but only those that it calls."""
    if not is_dispatched(overload):
        return False
    own = (DispatchKey.CPU, DispatchKey.CUDA, DispatchKey.CompositeExplicitAutograd)
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, overload.name())
    in_python = overload.py_kernels.keys() & {DispatchKey.Autograd, _COMPOSITE}
    return bool(in_python) or (has_kernel(_COMPOSITE) and not any(map(has_kernel, own)))


def operator_names() -> list[str]:
    """Such as `aten.add.Tensor` and `aten.mm.default`."""
    names = (name.replace("::", ".") for name in torch._C._dispatch_get_all_op_names())
    return [name if name.count(".") == 2 else f"{name}.default" for name in names]


def schema(overload: OpOverload) -> torch.FunctionSchema:
    return overload._schema


def fast_call(overload: OpOverload) -> Callable[..., Any]:
    """The operator without its Python wrapper. Of a custom op, `recurs` needs that frame."""
    return overload._op if overload.namespace == "aten" else overload


@functools.cache
def onednn_multiplies(dtype: torch.dtype) -> bool:
    """Whether oneDNN has a matmul for this half-precision type on this processor."""
    name = {torch.bfloat16: "bf16", torch.float16: "fp16"}[dtype]
    is_there = torch.backends.mkldnn.is_available()
    return is_there and getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")()


def recurs(error: BaseException) -> bool:
    """False if it is from a custom op that, called once more on the same arguments, succeeds."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is OpOverload.__call__.__code__:
            op, args, kwargs = (frame.f_locals[name] for name in ("self", "args", "kwargs"))
            if op.namespace != "aten":
                with contextlib.suppress(type(error)), torch.no_grad():
                    op(*args, **kwargs)
                    return False
            break
    return True
