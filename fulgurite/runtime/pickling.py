"""Pickles what host code refers to, for the private cache. Loading that runs code."""

import functools
import importlib
import io
import marshal
import pickle
import pkgutil
import struct
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fulgurite import torch_internals as internals
from fulgurite.runtime.aten import find_overload
from fulgurite.runtime.later import Later, recipe_of
from fulgurite.torch_internals import sources
from fulgurite.torch_internals.fingerprints import NotStorable, is_trusted_module

# Each kind of object refuses in its own way to be pickled.
_REFUSALS = pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError


def dumps(thing: object, stand_in: Callable[[Any], Any] = lambda x: x) -> bytes:
    """`stand_in` gives a `Part` for what cannot be pickled but can be found again, as in the IR."""
    try:
        _Pickler(file := io.BytesIO(), stand_in).dump(thing)
    except _REFUSALS as error:
        raise NotStorable(str(error)) from error
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, stand_in: Callable[[Any], Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._stand_in, self._globals_of = stand_in, functools.cache(_globals_of)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if isinstance(obj, sources.Source):
            return kind, sources.arguments_of(obj)
        if recipe := recipe_of(obj):
            return recipe
        if isinstance(obj, type | FunctionType):
            return self._reduce_definition(obj)
        if kind is CodeType:  # Dynamo's constants may be beyond `marshal`, as a dtype is.
            return _code, (marshal.dumps(obj.replace(co_consts=())), obj.co_consts)
        if kind is struct.Struct:
            return struct.Struct, (obj.format,)
        if isinstance(obj, ModuleType):
            return importlib.import_module, (obj.__name__,)
        if isinstance(obj, internals.OpOverload):
            return find_overload, (str(obj),)
        if isinstance(obj, Later):
            function, *arguments = map(self._stand_in, (obj.function, *obj.arguments))
            # As its state, so that it may refer to what holds it.
            return kind, ("",), {"function": _named(function), "arguments": arguments}
        if kind is object or any(x.__module__.startswith("xdsl.") for x in kind.__mro__):
            raise NotStorable(f"it holds a {kind.__name__}")
        # There is only one of some objects, such as the pool.
        return self._globals_of(kind.__module__).get(id(obj), NotImplemented)

    def _reduce_definition(self, x: Any) -> Any:
        """A user's definition may be another in the next process, under the same name."""
        if "<" not in x.__qualname__ and is_trusted_module(x.__module__):
            return NotImplemented
        if (part := self._stand_in(x)) is x:
            raise NotStorable(f"it holds {x.__qualname__}")
        return part.function, part.arguments


def _code(data: bytes, constants: tuple[Any, ...]) -> CodeType:
    return marshal.loads(data).replace(co_consts=constants)


def _named(x: Any) -> Any:
    """By its name, so that loading does not import its module."""
    is_global = isinstance(x, type | FunctionType) and x.__module__.startswith("fulgurite.")
    name = f"{x.__module__}:{x.__qualname__}" if is_global and "<" not in x.__qualname__ else None
    return name if name and pkgutil.resolve_name(name) is x else x


def _globals_of(module: str) -> dict[int, str]:
    members = vars(sys.modules[module]) if module.startswith("fulgurite.") else {}
    return {id(x): name for name, x in members.items()}
