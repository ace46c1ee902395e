"""Subclasses of `Tensor`, and the protocol by which a wrapper subclass comes apart.

The leaves of a wrapper are the plain tensors in it, also those in the wrappers that it holds.
"""

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._dispatch.python import no_python_dispatcher
from torch._library import opaque_object
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor

from fulgurite.torch_internals.dtensor import is_dtensor

_PLAIN = (Tensor, torch.nn.Parameter, FakeTensor)
_OWN_KERNELS = ("CPU", "CUDA", "CompositeExplicitAutograd")
_is_opaque_type = getattr(opaque_object, "is_custom_class", opaque_object.is_opaque_type)

without_overrides: Callable[[], Any] = torch._C.DisableTorchFunctionSubclass
# Composite ops then run their own kernels, and not the Python rewrites that they are traced by.
without_tracing_rules: Callable[[], Any] = no_python_dispatcher


def is_wrapper_subclass(x: object) -> bool:
    kind = type(x)
    return kind not in _PLAIN and isinstance(x, Tensor) and hasattr(kind, "__tensor_unflatten__")


def has_subclass(types: Iterable[type]) -> bool:
    return any(kind not in _PLAIN and issubclass(kind, Tensor) for kind in types)


def is_opaque(x: object) -> bool:
    """Whether Dynamo may pass it to a graph as it is, as it does a `DeviceMesh`."""
    return _is_opaque_type(type(x))


def as_plain(x: Any) -> Any:
    """An alias without a class that only overrides `__torch_function__`, which Dynamo inlines."""
    if type(x) in _PLAIN or not isinstance(x, Tensor):
        return x
    with without_overrides(), torch.enable_grad():
        has_dispatch = x._python_dispatch  # pyright: ignore[reportAttributeAccessIssue]
        return x if has_dispatch or is_wrapper_subclass(x) else x.as_subclass(Tensor)


def flatten(x: Any) -> tuple[dict[str, Any], Any]:
    """What a wrapper holds, by the names of its attributes, and its metadata."""
    names, metadata = x.__tensor_flatten__()
    return {name: getattr(x, name) for name in names}, _copied(metadata)


def unflatten(
    kind: Any, parts: Mapping[str, Any], metadata: Any, shape: Sequence[Any], strides: Sequence[Any]
) -> Tensor:
    return kind.__tensor_unflatten__(parts, _copied(metadata), torch.Size(shape), tuple(strides))


def _copied(metadata: Any) -> Any:
    """A wrapper may keep the lists that it gives or gets, and change them later."""
    if (kind := type(metadata)) is dict:
        return {key: _copied(item) for key, item in metadata.items()}
    return kind(map(_copied, metadata)) if kind in (list, tuple, set) else metadata


def leaf_paths(x: object) -> list[str]:
    """The way to each leaf, such as `inner.scale`. It is empty for what is its own leaf."""
    if not is_wrapper_subclass(x):
        return [""] if isinstance(x, Tensor) or not is_opaque(x) else []
    parts = ((name, part) for name, part in flatten(x)[0].items() if isinstance(part, Tensor))
    return [f"{name}.{path}".rstrip(".") for name, part in parts for path in leaf_paths(part)]


def leaf_at(x: Any, path: str) -> Any:
    return operator.attrgetter(path)(x) if path else x


def leaves(items: Iterable[Any]) -> Iterator[Any]:
    return (leaf_at(x, path) for x in items for path in leaf_paths(x))


def map_leaves(change: Callable[[Any], Any], x: Any) -> Any:
    """A wrapper like `x` around other leaves. Anything else is its own leaf."""
    if not is_wrapper_subclass(x):
        return change(x)
    parts, metadata = flatten(x)
    parts = {k: map_leaves(change, y) if isinstance(y, Tensor) else y for k, y in parts.items()}
    return unflatten(type(x), parts, metadata, x.shape, x.stride())


def comparable(x: Any, metadata: Any) -> Any:
    """The part of a wrapper's metadata that says what its leaves mean."""
    if is_dtensor(x):  # The rest is its strides and `requires_grad`.
        return x.device_mesh, x.placements, x._spec.shard_order
    return metadata


def usual_cotangent(y: Any) -> Tensor:
    """A tensor of the class and metadata that the wrapper expects of its cotangents."""
    coerce = getattr(y, "__coerce_tangent_metadata__", None)
    return y if coerce is None else coerce()


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether autograd would expand the op. It does not see what `__torch_dispatch__` calls."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not torch._C._dispatch_has_kernel(op.name()):
        return False
    return has_kernel(DispatchKey.CompositeImplicitAutograd) and not any(
        map(has_kernel, _OWN_KERNELS)
    )


def applies_a_function(target: object) -> bool:
    """Whether a node calls the `apply` of a Function that is under `allow_in_graph`."""
    return getattr(target, "__name__", "") == "trampoline_autograd_apply"
