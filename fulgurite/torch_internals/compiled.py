"""Looks inside of what `torch.compile` returns."""

import inspect
import time
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

from torch import nn
from torch._dynamo import eval_frame, external_utils, utils
from torch._dynamo.symbolic_convert import InstructionTranslator

_CALLS_OF_A_MODULE = ("_call_impl", "_wrapped_call_impl")


class Compiled(NamedTuple):
    """One call of `torch.compile`."""

    # Dynamo's callback, and the module or function that was given.
    callback: Any
    model: Any

    @property
    def backend(self) -> Any:
        """With its options. Dynamo shares compiled code between backends that are equal."""
        backend = self.callback
        while hasattr(backend, "_torchdynamo_orig_backend"):
            backend = backend._torchdynamo_orig_backend
        return backend

    @property
    def compiler(self) -> Callable[..., Any]:
        return getattr(self.backend, "compiler_fn", self.backend)

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments with which `compiler` is called."""
        return getattr(self.backend, "kwargs", {})


def is_cached(backend: Any) -> bool:
    """Whether no `torch.compiler.reset()` has come since the backend was made."""
    return id(backend) in eval_frame.cached_backends


def _is_wrapper(function: Any) -> bool:
    code = getattr(function, "__code__", None)
    return isinstance(code, CodeType) and _is_code_of_wrapper(code)


def _is_code_of_wrapper(code: CodeType) -> bool:
    return (code.co_name, code.co_filename) == ("compile_wrapper", eval_frame.__file__)


def only_calls_the_model(code: CodeType) -> bool:
    """Whether it is the frame that Dynamo puts around a model of PyTorch's own classes."""
    return code.co_filename == external_utils.__file__


def _from_variables(variables: Any) -> Compiled:
    model = variables["fn"]
    if inspect.isfunction(model) and only_calls_the_model(model.__code__):
        model = vars(model)["__wrapped__"]
    if inspect.ismethod(model) and model.__name__ in _CALLS_OF_A_MODULE:
        model = model.__self__
    return Compiled(variables["callback"], model)


def compilation_of(thing: Any) -> Compiled | None:
    """Of a compiled function or module, or of a module whose call or `forward` is compiled."""
    candidates = [thing]
    if isinstance(thing, nn.Module):
        candidates = [vars(thing).get("_forward"), thing._compiled_call_impl, thing.forward]
    for candidate in filter(callable, candidates):
        function = inspect.unwrap(getattr(candidate, "__func__", candidate), stop=_is_wrapper)
        if _is_wrapper(function):
            return _from_variables(inspect.getclosurevars(function).nonlocals)
    return None


def running_compilation(callback: Any) -> Compiled:
    """Call in a backend. The model is None if Dynamo was entered in some other way."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if _is_code_of_wrapper(frame.f_code) and frame.f_locals.get("callback") is callback:
            return _from_variables(frame.f_locals)
    return Compiled(callback, None)


def traced_code() -> CodeType:
    """Call in a backend."""
    return InstructionTranslator.current_tx().f_code


def seconds_traced() -> float:
    """How long Dynamo has been at the present frame. Call in a backend."""
    return max(time.time_ns() - utils.get_metrics_context()._start_time_ns, 0) / 1e9


def earlier_break(file: str, line: int) -> str | None:
    """Dynamo's reason for its latest graph break at this line."""
    for ending in reversed(utils.graph_break_reasons):
        if any((frame.filename, frame.lineno) == (file, line) for frame in ending.user_stack):
            return ending.reason
    return None
