"""A module that has a model's state, class and methods, but calls it through a `Frontend`."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, Self

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint_sequential

from fulgurite import torch_internals as internals
from fulgurite.frontend import decoding
from fulgurite.frontend.dynamo import Frontend, apart


class ModuleProxy(internals.DelegatingModule):
    """Its `__dict__` is the model's, so attributes, children and hooks exist only once."""

    __slots__ = ("_model_frontend",)
    _model_frontend: Frontend

    def _proxy_for(self, frontend: Frontend) -> None:
        object.__setattr__(self, "_model_frontend", frontend)
        object.__setattr__(self, "__dict__", vars(frontend.function))

    @property
    def __class__(self) -> type:  # pyright: ignore[reportIncompatibleMethodOverride]
        """For `isinstance`, by which training libraries decide how to run and save a model."""
        if not torch.compiler.is_dynamo_compiling() and self._model_frontend.steers_export():
            return _class_for_export(self)
        # Dynamo looks for `forward` there, and would go around the frontend.
        return type(self) if self._model_frontend.is_hidden_from_trace() else type(_model(self))

    @property
    def forward(self) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        forward, frontend = _model(self).forward, self._model_frontend
        is_method = _is_method_of(forward, _model(self)) or _is_method_of(forward, self)
        if is_method or frontend.is_inlined():
            return _method(self, forward, Frontend.call_forward)
        # It is patched or scripted, and no method.
        return functools.wraps(forward)(lambda *a, **k: frontend.call_forward(forward, a, k))

    def __getattr__(self, name: str) -> Any:
        if name in ("_model_frontend", "__deepcopy__"):
            raise AttributeError(name)
        return _method(self, getattr(_model(self), name), _run_method)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "__class__":
            _become(self, value)
        else:
            setattr(_model(self), name, _as_the_models_own(value, self))

    def __delattr__(self, name: str) -> None:
        delattr(_model(self), name)

    def __bool__(self) -> bool:
        return bool(_model(self))

    def __len__(self) -> int:
        return len(_model(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(_model(self))

    def __contains__(self, key: Any) -> bool:
        return key in _model(self)

    def __getitem__(self, key: Any) -> Any:
        return _model(self)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        _model(self)[key] = value

    def __delitem__(self, key: Any) -> None:
        del _model(self)[key]

    def children(self) -> Iterator[nn.Module]:
        # It takes a Sequential apart and calls the layers itself, so only the caller tells.
        is_traced = torch.compiler.is_dynamo_compiling()
        if not is_traced and sys._getframe(1).f_code is checkpoint_sequential.__code__:
            self._model_frontend.note_eager_call("checkpoint_sequential() calls the layers itself")
        return _model(self).children()

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        _model(self).apply(fn)
        return self

    def _delegate(self) -> nn.Module:
        return _model(self)

    def _around_replica(self, model: nn.Module) -> Self:
        replica = object.__new__(type(self))
        replica._proxy_for(self._model_frontend.for_replica(model))
        return replica

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:  # pyright: ignore
        return _model(self).state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return _model(self).load_state_dict(*args, **kwargs)


def _model(proxy: ModuleProxy) -> Any:
    return proxy._model_frontend.function


def _class_for_export(proxy: ModuleProxy) -> type:
    """`torch.export` may make a module of its own from the class, or run a graph's nodes itself."""
    kind = type(_model(proxy))
    members = {"__call__": staticmethod(proxy), "forward": property(lambda _: proxy.forward)}
    base = nn.Module if issubclass(kind, fx.GraphModule) else kind
    return type(kind.__name__, (base,), members | {"__module__": kind.__module__})


def _become(proxy: ModuleProxy, kind: type) -> None:
    """FSDP mixes its methods into a module's class, and keeps their state by that module."""
    if mixins := [base for base in kind.__bases__ if not isinstance(_model(proxy), base)]:
        mixed = type(kind.__name__, (*mixins, type(proxy)), dict(vars(kind)))
        vars(object)["__class__"].__set__(proxy, mixed)
    else:
        _model(proxy).__class__ = kind


def _method(proxy: ModuleProxy, value: Any, run: Callable[..., Any]) -> Any:
    """`value`, or if it is a method of the model, the proxy's version, which `run` performs."""
    if proxy._model_frontend.is_inlined() or not _is_method_of(value, _model(proxy)):
        return value
    if torch.compiler.is_dynamo_compiling():
        return apart(_method, proxy, value, run)
    function = value.__func__

    @functools.wraps(function)
    def method(self: ModuleProxy, /, *args: Any, **kwargs: Any) -> Any:
        model, frontend = _model(self), self._model_frontend
        if frontend.is_inlined():
            return function(model, *args, **kwargs)
        result = apart(run, frontend, MethodType(function, model), args, kwargs)
        return self if result is model else result

    vars(method)["stands_for"] = function
    return MethodType(method, proxy)


def _as_the_models_own(value: Any, proxy: ModuleProxy) -> Any:
    """Libraries put methods aside and back. That must not tie the model to its proxy."""
    function = getattr(value, "stands_for", None) if _is_method_of(value, proxy) else None
    # Someone else's wrapper may have copied the attribute, but wraps something else.
    if function is not None and function is value.__wrapped__:
        return MethodType(function, _model(proxy))
    return value


def _is_method_of(value: object, owner: object) -> bool:
    return isinstance(value, MethodType) and value.__self__ is owner


def _run_method(frontend: Frontend, method: MethodType, args: Any, kwargs: Any) -> Any:
    """It runs on the model itself, in eager, but there `self(...)` goes through the frontend."""
    model: Any = method.__self__
    route = frontend.call
    if decoding.is_generate(method) and not frontend.fallbacks.are_refused:
        route = functools.partial(_step_of_generate, frontend, decoding.Prefill())
    with contextlib.ExitStack() as stack:
        redirect = stack.enter_context(internals.calls_redirected(model, route))
        # A submodule that it calls itself, as `generate` does an encoder, must keep the passes too.
        for part in list(model.modules())[1:] if frontend.fallbacks.are_refused else ():
            call = functools.partial(frontend.call_forward, part)
            stack.enter_context(internals.calls_redirected(part, call))
        calls = redirect.calls
        result = method(*args, **kwargs)
    if redirect.calls == calls and _computes(model, (args, kwargs), result):
        frontend.note_eager_call(f"{method.__name__}() does not call the model as self(...)")
    return result


def _step_of_generate(frontend: Frontend, prefill: decoding.Prefill, args: Any, kwargs: Any) -> Any:
    if not prefill.includes(kwargs):
        return frontend.call(args, kwargs)
    frontend.note_eager_call(decoding.PREFILL)
    return frontend.function(*args, **kwargs)


def _computes(model: Any, arguments: Any, result: Any) -> bool:
    """Whether a result has a tensor that is neither state nor an argument, nor one moved."""
    made = [y for y in _tensors_in(result) if type(y) is Tensor and internals.has_plain_storage(y)]
    given = (*_tensors_in(arguments), *model.parameters(), *model.buffers()) if made else ()
    return not all(any(_is_taken_from(x, y) for x in given) for y in made)


def _is_taken_from(x: Tensor, y: Tensor) -> bool:
    return internals.shares_storage(x, y) or (x.shape == y.shape and x.device != y.device)


def _tensors_in(nested: Any) -> list[Tensor]:
    """In containers, and in the fields of objects such as a dataclass or a distribution."""
    leaves = internals.tree_leaves(nested)
    fields = [getattr(leaf, "__dict__", {}) for leaf in leaves if not isinstance(leaf, nn.Module)]
    leaves += [value for members in fields for value in members.values()]
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


class _UnlessOverridden:
    """A method of `nn.Module`, such as `to`, which gives way to the model's own version."""

    def __init__(self, name: str) -> None:
        self._name, self._inherited = name, getattr(nn.Module, name)

    def __get__(self, proxy: ModuleProxy | None, owner: type) -> Any:
        if proxy is None or getattr(type(_model(proxy)), self._name) is self._inherited:
            return self._inherited.__get__(proxy, owner)
        return proxy.__getattr__(self._name)


for _name, _ in inspect.getmembers(nn.Module, inspect.isfunction):
    if not _name.startswith("_") and _name not in vars(ModuleProxy):
        setattr(ModuleProxy, _name, _UnlessOverridden(_name))
