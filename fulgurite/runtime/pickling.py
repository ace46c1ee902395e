"""Pickles what host code refers to, for the private cache. Loading that runs code."""

import functools
import importlib
import io
import marshal
import pickle
import struct
import sys
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from fulgurite import torch_internals as internals
from fulgurite.runtime.aten import find_overload
from fulgurite.runtime.later import Later, recipe_of


class NotStorable(Exception):
    """Another process could not rebuild something, or not prove that it is still right."""


def dumps(thing: object, stand_in: Callable[[Any], Any] = lambda x: x) -> bytes:
    """`stand_in` gives a `Part` for what cannot be pickled but can be found again, as in the IR."""
    try:
        _Pickler(file := io.BytesIO(), stand_in).dump(thing)
    except (pickle.PicklingError, TypeError) as error:
        raise NotStorable(str(error)) from error
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, stand_in: Callable[[Any], Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._stand_in, self._globals_of = stand_in, functools.cache(_globals_of)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if isinstance(obj, type | FunctionType) and "<" not in obj.__qualname__:
            found = vars(sys.modules.get(obj.__module__, sys)).get(obj.__qualname__)
            if found is obj or isinstance(obj, type):
                return NotImplemented
        if kind is CodeType:
            return marshal.loads, (marshal.dumps(obj),)
        if kind is struct.Struct:
            return struct.Struct, (obj.format,)
        if isinstance(obj, ModuleType):
            return importlib.import_module, (obj.__name__,)
        if isinstance(obj, internals.OpOverload):
            return find_overload, (str(obj),)
        if isinstance(obj, Later):
            function, *arguments = map(self._stand_in, (obj.function, *obj.arguments))
            # As its state, so that it may refer to what holds it.
            return kind, ("",), {"function": function, "arguments": arguments}
        if recipe := recipe_of(obj):
            return recipe
        if isinstance(obj, type | FunctionType) and "<" in obj.__qualname__:
            if (part := self._stand_in(obj)) is obj:
                raise NotStorable(f"{obj.__qualname__} has no name in another process")
            return part.function, part.arguments
        if kind is object or any(x.__module__.startswith("xdsl.") for x in kind.__mro__):
            raise NotStorable(f"it holds a {kind.__name__}")
        # There is only one of some objects, such as the pool.
        return self._globals_of(kind.__module__).get(id(obj), NotImplemented)


def _globals_of(module: str) -> dict[int, str]:
    members = vars(sys.modules[module]) if module.startswith("fulgurite.") else {}
    return {id(x): name for name, x in members.items()}
