"""The state of PyTorch that a compilation may depend on, in a form that processes can compare."""

import re
import warnings
from types import BuiltinFunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch._C._dynamo.guards import GlobalStateGuard
from torch.fx.experimental import _config as shapes_config

from fulgurite.torch_internals.dispatcher import onednn_multiplies
from fulgurite.torch_internals.distributed import has_peers
from fulgurite.torch_internals.fingerprints import Fingerprints, NotStorable, origin_of

_FLAG = re.compile(r"_get_\w*(cudnn|cublas|mkldnn|onednn|nnpack|sdp|deterministic|precision)\w*")
_PRECISIONS = [("generic", "all"), ("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn")]
_PRECISIONS += [("mkldnn", kind) for kind in ("matmul", "conv", "rnn")]
# Where the Python functions that a graph calls find other functions.
_NAMESPACES = (torch, F, torch.Tensor, torch.functional, torch._C._nn, torch.special, torch.linalg)  # pyright: ignore
_NAMESPACES += (torch.nn.Parameter,)


def of_the_machine() -> list[Any]:
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return [
        torch.backends.cpu.get_cpu_capability(),
        has_peers(),
        [onednn_multiplies(dtype) for dtype in (torch.bfloat16, torch.float16)],
        {(torch.cuda.get_device_name(x), torch.cuda.get_device_capability(x)): 1 for x in devices},
    ]


def of_kernels() -> list[Any]:
    """What chooses among PyTorch's kernels and gradient formulas."""
    for kernel in torch.library._impls:
        if re.fullmatch(r"aten/.*/(Autograd\w*|Composite\w*|)", kernel):
            raise NotStorable(f"the kernel {kernel} has been replaced")
    members = vars(torch._C)
    flags = (name for name in members if _FLAG.fullmatch(name) and f"_s{name[2:]}" in members)
    with warnings.catch_warnings(action="ignore"):  # Some are deprecated.
        return [
            torch.get_default_dtype(),
            {name: _read(members[name]) for name in sorted(flags)},
            [_read(torch._C._get_fp32_precision_getter, *pair) for pair in _PRECISIONS],
        ]


def _read(getter: Any, *arguments: Any) -> Any:
    try:
        return getter(*arguments)
    except (RuntimeError, TypeError):  # It does not apply to this build, or beside another flag.
        return None


def of_tracing() -> list[Any]:
    """What else Dynamo and capture look at."""
    if torch._C._len_torch_function_stack():
        raise NotStorable("a TorchFunctionMode is active, such as that of a default device")
    configs = torch._dynamo.config, torch.compiler.config, shapes_config
    options = [x for config in configs for x in config.get_config_copy().items()]  # pyright: ignore
    describe = Fingerprints(frozenset()).definition
    return [
        GlobalStateGuard().__getstate__(),
        torch.cuda.is_initialized() and torch.cuda.current_device(),
        (torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()),
        (torch.is_inference_mode_enabled(), torch._C._is_fwd_grad_enabled()),
        [(name, describe(x)) for name, x in options if "_dir" not in name],
        [_functions_in(namespace) for namespace in _NAMESPACES],
    ]


def _functions_in(namespace: Any) -> list[tuple[str, str]]:
    """Dynamo guards the function that the model calls, but not those that this calls in turn."""
    found = []
    for name, x in vars(namespace).copy().items():
        is_code = (callable(x) or hasattr(type(x), "__get__")) and not isinstance(x, type)
        is_as_built = type(x) is BuiltinFunctionType and x.__name__ == name
        if is_code and not is_as_built:
            try:
                found.append((name, origin_of(x)))
            except NotStorable:
                raise NotStorable(f"{namespace.__name__}.{name} has been replaced") from None
    return sorted(found)
