"""Python's own constructs: `round`, `str`, `assert`, caches, `random` and generators."""

import functools
import types
from collections.abc import Hashable, Iterator
from typing import Any
from unittest.mock import patch
from warnings import catch_warnings

import torch
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import BuiltinVariable, ConstantVariable, user_defined
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.functions import (
    LocalGeneratorObjectVariable,
    WrapperUserFunctionVariable,
)
from torch._dynamo.variables.misc import LoggingLoggerVariable, RandomVariable

from fulgurite.torch_internals import sources
from fulgurite.torch_internals.faithful.patching import Correction, around, leave_to_eager

_METHODS_IN_C = types.MethodDescriptorType, types.WrapperDescriptorType


def corrections() -> Iterator[Correction]:
    yield patch.object(torch.SymInt, "__round__", _round)
    # It would become an op that raises another exception, and on a device only later.
    yield torch._dynamo.config.patch(rewrite_assert_with_torch_assert=False)
    yield around(BuiltinVariable, "call_function", _call_builtin)
    yield around(VariableBuilder, "_wrap", _guard_method)
    yield around(LoggingLoggerVariable, "call_method", _log)
    yield around(WrapperUserFunctionVariable, "call_function", _call_cached)
    yield patch.object(RandomVariable, "is_supported_random_obj", staticmethod(lambda _: False))
    yield patch.object(RandomVariable, "__init__", _break_at_random)
    yield patch.object(user_defined, "call_random_fn", _break_at_random)
    yield patch.object(InstructionTranslator, "replace_tos_if_return_is_generator", lambda _: None)
    yield patch.object(LocalGeneratorObjectVariable, "reconstruct", _hand_out_generator)


def _round(number: Any, ndigits: int | None = None) -> Any:
    """Python's `round`, half to even. A SymInt's own ignores `ndigits`."""
    if ndigits is None or ndigits >= 0:
        return number
    unit = 10**-ndigits
    return (number + unit // 2 - 1 + number // unit % 2) // unit * unit


def _call_builtin(call: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """For `str`, Dynamo would run an object's `__repr__`, and guard nothing that it reads."""
    if builtin.fn is str and len(args) == 1 and not kwargs:
        is_object = isinstance(args[0], user_defined.UserDefinedObjectVariable)
        if is_object and type(args[0].value).__str__ is object.__str__:
            builtin = BuiltinVariable(repr)
    return call(builtin, tx, args, kwargs)


def _guard_method(wrap: Any, builder: Any, value: Any) -> Any:
    """Dynamo would not notice that a variable has changed from `Tensor.add` to `Tensor.mul`."""
    if type(value) in _METHODS_IN_C and not _is_looked_up(value, builder.source):
        builder.install_guards(GuardBuilder.ID_MATCH)
    return wrap(builder, value)


def _is_looked_up(method: Any, source: Any) -> bool:
    """Whether it comes by its name from a class, or from an object that would bind it anew."""
    owner = getattr(source, "base", None)
    if owner is None or method.__name__ not in source.name:
        return False
    is_in_class = isinstance(sources.value_of(owner.name), type | types.MappingProxyType)
    return is_in_class or sources.value_of(source.name) is not method


def call_memoized(source: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A real call, which fills the function's cache. A warm start repeats it by way of `source`."""
    return function(*args, **kwargs)


def _log(trace: Any, logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    """A memoized method, such as `warning_once`, acts only once. So it acts now, with no break."""
    method = getattr(logger.value, name, None)
    if hasattr(method, "cache_info") and not kwargs and all(x.is_python_constant() for x in args):
        source, given = logger.source, (x.as_python_constant() for x in args)
        return ConstantVariable.create(
            call_memoized(source and AttrSource(source, name), method, *given)
        )
    return trace(logger, tx, name, args, kwargs)


def _call_cached(trace: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo traces through an `lru_cache`. That is right if nobody can tell a hit from a miss."""
    cached, written = function.wrapper_obj, []
    if not hasattr(cached, "cache_info") or f"{cached.__module__}.".startswith("torch."):
        return trace(function, tx, args, kwargs)

    def note(check: Any, effects: Any, item: Any) -> Any:
        written.append(item)
        return check(effects, item)

    given = [*function.self_args(), *args]
    if all(x.is_python_constant() for x in (*given, *kwargs.values())):
        with around(SideEffects, "check_allowed_side_effect", note), catch_warnings(record=True):
            result = trace(function, tx, args, kwargs)
        if result.is_python_constant() and not any(item.source for item in written):
            value = result.as_python_constant()
            positional = [x.as_python_constant() for x in given]
            named = {name: x.as_python_constant() for name, x in kwargs.items()}
            # The trace's own writes are yet to come, so only a right answer may enter the cache.
            source = None if function.self_args() else function.source
            calls = cached.__wrapped__, functools.partial(call_memoized, source, cached)
            answers = (call(*positional, **named) for call in calls)
            if isinstance(value, Hashable) and all(answer == value for answer in answers):
                return result
    leave_to_eager("A cached function", "Dynamo would run it at every call.")


def _break_at_random(*_: Any, **__: Any) -> Any:
    leave_to_eager(
        "Python's random numbers",
        "Dynamo would freeze a generator's state, and promote a sample as it does a tensor.",
    )


def _hand_out_generator(*_: Any) -> Any:
    leave_to_eager(
        "A generator outlives the graph", "Dynamo would compute all of its items at once."
    )
