"""The private parts of `nn.Module`."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch import fx, nn
from torch.fx._lazy_graph_module import _LazyGraphModule

# The attribute through which `nn.Module.compile` works.
_CALL = "_compiled_call_impl"
_lock = threading.Lock()
Call = Callable[[Sequence[Any], Mapping[str, Any]], Any]


class DelegatingModule(nn.Module):
    """Hands the private methods by which PyTorch walks a model to another module."""

    def _delegate(self) -> nn.Module:
        raise NotImplementedError

    def _around_replica(self, model: nn.Module) -> Self:
        raise NotImplementedError

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self._delegate()._apply(fn, recurse)
        return self

    def _replicate_for_data_parallel(self) -> Self:
        return self._around_replica(self._delegate()._replicate_for_data_parallel())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._delegate()._load_from_state_dict(*args, **kwargs)


class _Thread(threading.local):
    is_inside = False


class _Redirect:
    def __init__(self, module: nn.Module, to: Call) -> None:
        self._module, self._to, self._thread = module, to, _Thread()
        self.calls = self.users = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or self._thread.is_inside:
            return self._module._call_impl(*args, **kwargs)
        self.calls += 1
        self._thread.is_inside = True
        try:
            return self._to(args, kwargs)
        finally:
            self._thread.is_inside = False


@contextlib.contextmanager
def calls_redirected(module: Any, to: Call) -> Iterator[_Redirect]:
    """Meanwhile `module(...)` calls `to`, from inside which it runs as ever.

    A module is left alone if it is compiled already, or has a `__call__` that would run twice.
    """
    attributes, redirect = vars(module), _Redirect(module, to)
    with _lock:
        if type(module).__call__ is nn.Module.__call__:
            present = attributes.setdefault(_CALL, redirect)
            redirect = present if isinstance(present, _Redirect) else redirect
        redirect.users += 1
    try:
        yield redirect
    finally:
        with _lock:
            redirect.users -= 1
            if not redirect.users and attributes.get(_CALL) is redirect:
                del attributes[_CALL]


def submodules(root: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """`named_modules`, without the user's code: a module may be unhashable or half constructed."""
    waiting, seen = [(prefix, root)], set[int]()
    while waiting:
        path, module = waiting.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield path, module
            waiting += reversed(list(_members(module, "_modules", path)))


def own_parameters(module: nn.Module, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    """A replica of `DataParallel` holds its own apart, since they are no leaves."""
    kind = "_former_parameters" if "_former_parameters" in vars(module) else "_parameters"
    return _members(module, kind, path)


def own_buffers(module: nn.Module, path: str) -> Iterator[tuple[str, torch.Tensor]]:
    return _members(module, "_buffers", path)


def own_children(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    return _members(module, "_modules", path)


def persists(module: nn.Module, buffer: str) -> bool:
    """Whether the `state_dict` has it."""
    return buffer not in module._non_persistent_buffers_set


def table_of_children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def table_of_buffers(module: nn.Module) -> dict[str, Any]:
    """What assigning a buffer changes."""
    return module._buffers


def _members(module: nn.Module, kind: str, path: str) -> Iterator[tuple[str, Any]]:
    for name, member in vars(module).get(kind, {}).items():
        if member is not None:
            yield f"{path}.{name}" if path else name, member


def written_forward(graph: fx.GraphModule) -> Callable[..., Any]:
    """Calling the module, or its lazy `forward`, would print the graph's code at any error."""
    _LazyGraphModule.force_recompile(graph)
    return graph.forward
