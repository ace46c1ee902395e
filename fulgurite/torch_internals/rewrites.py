"""Sets aside the Python rewrites that PyTorch traces some ops by, where they differ from eager.

It also shows `linear` to a dispatch mode, below autocast and inside of composite functions.
"""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._ops import OpOverload
from torch.utils._python_dispatch import _get_current_dispatch_mode

# They round positions differently, count padding as a class, move kinks or drop checks.
_UNFAITHFUL = re.compile(r"_?upsample_\w+\d\w*|multi\w*_margin_loss\w*|(soft|hard)shrink|istft")
_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
_LINEAR: OpOverload = torch.ops.aten.linear.default


def is_unfaithful(name: str) -> bool:
    return bool(_UNFAITHFUL.fullmatch(name))


def _resize(kernel: OpOverload, x: torch.Tensor, size: Any, *rest: Any) -> torch.Tensor:
    """An interpolation's `vec` overload. PyTorch's own in C++ cannot take symbolic sizes."""
    *options, scales = rest
    shape = upsample_compute_output_size(x.shape, size, scales)
    return kernel(x, shape, *options, *(scales or ()))


def _linear(*args: Any, **kwargs: Any) -> Any:
    """A mode's method `linear` may take the call, or else return NotImplemented."""
    take = getattr(_get_current_dispatch_mode(), "linear", None)
    if take is not None and (result := take(*args, **kwargs)) is not NotImplemented:
        return result
    return _LINEAR._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


@functools.cache
def _replacements() -> dict[OpOverload, dict[Any, Callable[..., Any]]]:
    found = {_LINEAR: _LINEAR.py_kernels | dict.fromkeys(_KEYS, _linear)}
    for name in filter(is_unfaithful, list(torch.ops.aten)):
        packet = getattr(torch.ops.aten, name)
        for overload in (getattr(packet, overload_name) for overload_name in packet.overloads()):
            kernels = {
                key: kernel for key, kernel in overload.py_kernels.items() if key not in _KEYS
            }
            if len(kernels) == len(overload.py_kernels):
                continue
            if overload._overloadname == "vec":
                kernels |= dict.fromkeys(_KEYS, functools.partial(_resize, packet.default))
            found[overload] = kernels
    return found


@contextmanager
def with_eagers_kernels() -> Iterator[None]:
    def install(tables: dict[OpOverload, Any]) -> None:
        for overload, kernels in tables.items():
            overload.py_kernels = kernels
            overload._dispatch_cache.clear()

    originals = {overload: overload.py_kernels for overload in _replacements()}
    install(_replacements())
    try:
        yield
    finally:
        install(originals)
