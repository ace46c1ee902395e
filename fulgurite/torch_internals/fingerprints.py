"""Describes Python objects by their contents, so that another process can tell if it has the same.

Within a process, Dynamo knows a class or a function by its address, and takes its code, its
defaults and its members for constant. Between two processes any of those may have been edited.
"""

import builtins
import dataclasses
import enum
import functools
import hashlib
import marshal
import os
import re
import site
import sys
import sysconfig
import types
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

LITERALS = {
    *(types.NoneType, types.EllipsisType, types.NotImplementedType),
    *(bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
}
_IN_C = (
    *(types.BuiltinFunctionType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.ClassMethodDescriptorType),
)
_OPS = torch._ops.OperatorBase, torch._ops.OpOverloadPacket
# The objects that are no more than some of their attributes.
_PARTS: dict[type, tuple[str, ...]] = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.MethodType: ("__func__", "__self__"),
    property: ("fget", "fset", "fdel"),
    functools.cached_property: ("func",),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
    dataclasses.Field: ("name", "default", "default_factory", "init", "kw_only", "_field_type"),
    re.Pattern: ("pattern", "flags"),
    slice: ("start", "stop", "step"),
}
_DEFINITIONS = (
    type,
    types.FunctionType,
    types.ModuleType,
    types.CodeType,
    enum.Enum,
    *_IN_C,
    *_OPS,
)
_CONTAINERS = list, tuple, set, frozenset, dict, types.MappingProxyType
# Python and Dynamo leave these on a class or a tensor as they go.
_NOTES = {"__slotnames__", "__annotations__", "_abc_impl", "___needs_mutation_patch"}
_NOTES |= {"_dynamo_static_input_type"}
_WRAPPER_ID = "_torchdynamo_wrapper_id"
# Dynamo runs these instead of tracing them, so nobody guards what they read.
_RUN = {"__class_getitem__", "__instancecheck__", "__subclasscheck__", "__subclasshook__"}
_RUN |= {"_missing_"}
# A longer container is data, of which Dynamo guards what it reads.
_MAX_ITEMS = 256
_IS_HEAP_TYPE = 1 << 9
_STANDARD = sysconfig.get_path("stdlib") + os.sep
_SITES = tuple(x + os.sep for x in (*site.getsitepackages(), site.getusersitepackages()))
_TRUSTED = tuple(os.path.dirname(x) + os.sep for x in (torch.__file__, os.path.dirname(__file__)))


class NotStorable(Exception):
    """Another process could not rebuild something, or not prove that it is still right."""


@functools.cache
def is_installed(file: str) -> bool:
    """Whether code is that of Python, of Fulgurite or of a package with a version."""
    return file.startswith(_SITES) or is_trusted(file)


def is_trusted(file: str) -> bool:
    """Whether code is that of Python, PyTorch or Fulgurite."""
    is_standard = file.startswith((_STANDARD, "<frozen ")) and not file.startswith(_SITES)
    return is_standard or file.startswith(_TRUSTED)


def is_trusted_module(name: object) -> bool:
    package = str(name).partition(".")[0]
    return package in ("torch", "fulgurite") or package in sys.stdlib_module_names


def origin_of(x: Any, around: tuple[int, ...] = ()) -> str:
    """Tells apart what may stand in the place of a function of PyTorch. Raises `NotStorable`.

    Installed code is known by its place. Closures of one function differ in what they hold.
    """
    kind, name = type(x), ""
    if kind in LITERALS:
        return repr(x)
    if id(x) in around:
        return "..."
    if kind is types.FunctionType:
        if not is_installed(x.__code__.co_filename):
            raise NotStorable(f"PyTorch's own code would call {x.__qualname__}")
        name = f"{x.__code__.co_filename}:{x.__code__.co_firstlineno}"
        parts = [*held_by(x), *(x.__defaults__ or ()), *(x.__kwdefaults__ or {}).values()]
    elif kind in _PARTS:
        parts = [getattr(x, part) for part in _PARTS[kind]]
        parts = [tuple(part.items()) if type(part) is dict else part for part in parts]
    elif kind is tuple:
        parts = x
    elif not callable(x):
        return kind.__qualname__
    else:
        maker = str((x if isinstance(x, type) else kind).__module__)
        file = getattr(sys.modules.get(maker), "__file__", None) or ""
        is_known = is_trusted_module(maker) or is_installed(file) or maker == "pybind11_builtins"
        if not is_known or maker == "unittest.mock":
            raise NotStorable(f"PyTorch's own code would call an object of {maker}")
        return f"{kind.__qualname__}:{getattr(x, '__name__', '')}"
    return f"{name}({' '.join(origin_of(part, (*around, id(x))) for part in parts)})"


def held_by(function: types.FunctionType) -> list[Any]:
    """What its closure holds, such as the function that a decorator wraps."""
    empty = types.CellType()
    return [... if cell == empty else cell.cell_contents for cell in function.__closure__ or ()]


class Fingerprints:
    """Two processes that ask the same questions in the same order can compare the answers.

    An object is described once and then known by a number, so the answers also tell which objects
    are the same.
    """

    def __init__(self, names: frozenset[str]) -> None:
        """`names` are those that the traced code looks up."""
        self._names = names
        # By their ids, with the objects to keep those valid.
        self._numbers: dict[int, tuple[int, Any]] = {}
        self._described: set[int] = set()
        # The ids of the objects that a definition holds, and whose state is not described.
        self.opaque: set[int] = set()

    def has_described(self, x: object) -> bool:
        return id(x) in self._described

    def builtins(self) -> str:
        """The constants that Dynamo takes from there."""
        added = {x: vars(builtins).get(x) for x in sorted(self._names & vars(builtins).keys())}
        return repr([pair for pair in added.items() if type(pair[1]) in LITERALS])

    def outline(self, x: Any) -> str:
        """All that Dynamo may learn of an object without guarding it."""
        kind = type(x)
        if kind in LITERALS or kind is tuple:
            return kind.__name__
        if kind in _PARTS or issubclass(kind, _DEFINITIONS):
            return self.definition(x)
        if issubclass(kind, torch.Tensor):
            return f"{self._number(x)} {self._tensor(x)}"
        state = _attributes(x)
        keys: list[Any] = [*state]
        if issubclass(kind, nn.Module):
            keys += [[*state.get(table, ())] for table in ("_parameters", "_buffers", "_modules")]
        return f"{self._number(x)} {self.definition(kind)} {keys or ''}"

    def constant(self, x: Any) -> str:
        """All of an object that Dynamo takes as a constant. Raises `NotStorable`."""
        kind = type(x)
        if kind in LITERALS:
            return repr(x)
        if issubclass(kind, _DEFINITIONS):
            return self.definition(x)
        if kind in _PARTS:
            parts = [getattr(x, name) for name in _PARTS[kind]]
        elif issubclass(kind, _CONTAINERS) and not _attributes(x):
            parts = _items(x)  # In their order, also for a set.
        elif _is_blank(x) or kind.__module__ in ("typing", "types"):
            return f"{self._number(x)} {self.definition(kind)} {'' if _is_blank(x) else repr(x)}"
        elif _is_enum_of_cpp(kind):
            return repr(x)
        else:
            raise NotStorable(f"Dynamo takes a {kind.__module__}.{kind.__qualname__} as a constant")
        return f"{self.definition(kind)}({', '.join(map(self.constant, parts))})"

    def definition(self, x: Any) -> str:
        """A class or a function with all that it holds, but for the state of other objects."""
        kind = type(x)
        if kind in LITERALS:
            return repr(x)
        if kind is tuple and len(x) <= _MAX_ITEMS:
            return f"({self._all(x)})"
        if kind in (set, frozenset) and all(type(item) in LITERALS for item in x):
            return f"{kind.__name__}{sorted(map(repr, x))}"
        if id(x) in self._described:
            return f"#{self._number(x)}"
        number = self._number(x)
        self._described.add(id(x))
        contents = self._contents(x).encode(errors="backslashreplace")
        return f"#{number} {hashlib.blake2b(contents, digest_size=16).hexdigest()}"

    def _all(self, parts: Iterable[Any]) -> str:
        return ", ".join(map(self.definition, parts))

    def _number(self, x: object) -> int:
        if (known := self._numbers.get(id(x))) is None:
            known = self._numbers[id(x)] = len(self._numbers), x
        return known[0]

    def _contents(self, x: Any) -> str:
        kind = type(x)
        if kind is types.FunctionType:
            return self._function(x)
        if kind is types.CodeType:
            self._described.update(map(id, _nested(x)))
            return marshal.dumps(x, 2).hex()  # Later formats depend on reference counts.
        if issubclass(kind, type):
            return self._class(x)
        if issubclass(kind, types.ModuleType):
            return self._namespace(vars(x))
        if issubclass(kind, _IN_C):
            owner = getattr(x, "__self__", None)
            home = getattr(x, "__module__", None), getattr(x, "__objclass__", None)
            return f"{home} {x.__qualname__} {self.definition(owner)}"
        if issubclass(kind, _OPS):
            return str(x)
        if kind in _PARTS:
            parts = [getattr(x, name) for name in _PARTS[kind]]
        elif issubclass(kind, enum.Enum):
            parts = [x.name, x.value, {k: v for k, v in vars(x).items() if k[0] != "_"}]
        elif _is_enum_of_cpp(kind):
            parts = [repr(x)]
        elif issubclass(kind, _CONTAINERS) and len(x) <= _MAX_ITEMS:
            parts = _items(x)
        else:
            parts = []
            self.opaque.update(() if _is_blank(x) else [id(x)])
        return self._all([kind, *parts])

    def _function(self, x: types.FunctionType) -> str:
        parts = [x.__code__, x.__qualname__, x.__name__, x.__defaults__, x.__kwdefaults__]
        if "__annotations__" in self._names and not is_installed(x.__code__.co_filename):
            parts.append(repr(x.__annotations__))
        # Dynamo's decorators note their wrapper's address, which `functools.wraps` may copy.
        own = {**vars(x), _WRAPPER_ID: vars(x).get(_WRAPPER_ID) == id(x)}
        return self._namespace(x.__globals__) + self._all([*parts, *held_by(x), *own.items()])

    def _class(self, x: type) -> str:
        name = f"{x.__module__} {x.__qualname__} {x.__name__} "
        is_fixed = not x.__flags__ & _IS_HEAP_TYPE or issubclass(x, torch._C.TensorBase)
        if is_fixed and is_trusted_module(x.__module__):
            return name
        for hook in _RUN & vars(x).keys():
            code = getattr(getattr(x, hook), "__code__", None)
            if code is not None and not is_installed(code.co_filename):
                raise NotStorable(f"Dynamo would not trace {x.__name__}.{hook}")
        members = (pair for pair in vars(x).items() if pair[0] not in _NOTES)
        annotated = hints if type(hints := vars(x).get("__annotations__")) is dict else ()
        return name + self._all([type(x), *x.__mro__[1:], *members, *annotated])

    def _namespace(self, members: dict[str, Any]) -> str:
        """With the names that it defines, since one may hide a builtin or have been missing."""
        number = self._number(members)
        if id(members) in self._described:
            return f"#{number}"
        self._described.add(id(members))
        name = members.get("__name__")
        is_imported = getattr(sys.modules.get(str(name)), "__dict__", None) is members
        # A package gains a member whenever one of its modules is imported.
        defined = (x for x in self._names if not isinstance(members.get(x, sys), types.ModuleType))
        return f"#{number} {name} {is_imported} {is_trusted_module(name) or sorted(defined)}"

    def _tensor(self, x: torch.Tensor) -> str:
        if type(x) not in (torch.Tensor, nn.Parameter):
            raise NotStorable(f"it takes a {type(x).__name__}")
        own = [pair for pair in vars(x).items() if pair[0] not in _NOTES]
        kind = type(x).__name__, x.dtype, x.device, x.ndim, x.requires_grad, x.is_leaf
        return f"{kind} {torch._C._dispatch_keys(x).raw_repr()} {self._all(own)}"  # pyright: ignore


def _attributes(x: object) -> dict[str, Any]:
    try:
        return object.__getattribute__(x, "__dict__")
    except AttributeError:
        return {}


def _is_enum_of_cpp(kind: type) -> bool:
    return kind.__module__.startswith("torch") and hasattr(kind, "__members__")


def _is_blank(x: object) -> bool:
    """Whether it has no state, as a marker for a missing argument has none."""
    layers = type(x).__mro__[:-1]
    is_python = all(kind.__flags__ & _IS_HEAP_TYPE and "__dict__" in dir(kind) for kind in layers)
    has_more = any(vars(kind).get("__slots__") or "__new__" in vars(kind) for kind in layers)
    return is_python and not has_more and not _attributes(x) and type(x).__basicsize__ <= 32


def _items(x: Any) -> list[Any]:
    if issubclass(type(x), dict):
        return [*(x.items() if is_trusted_module(type(x).__module__) else dict.items(x))]
    return [*(x.items() if type(x) is types.MappingProxyType else x)]


def _nested(code: types.CodeType) -> Iterable[types.CodeType]:
    for inner in code.co_consts:
        if type(inner) is types.CodeType:
            yield from (inner, *_nested(inner))
