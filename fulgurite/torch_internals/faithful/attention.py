"""`sdpa_kernel`, and the older `sdp_kernel`, which many published models still enter."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from torch._dynamo.variables import SDPAKernelVariable, TorchInGraphFunctionVariable
from torch.backends.cuda import sdp_kernel
from torch.nn.attention import SDPBackend, _cur_sdpa_kernel_backends, sdpa_kernel

from fulgurite.torch_internals.faithful.patching import Correction, leave_to_eager


def corrections() -> Iterator[Correction]:
    yield patch.object(SDPAKernelVariable, "create", staticmethod(_region))
    handlers: Any = TorchInGraphFunctionVariable._get_handlers()
    yield patch.dict(handlers, {sdp_kernel: _older_region})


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
