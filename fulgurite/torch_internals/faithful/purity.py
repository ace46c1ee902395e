"""Proves from its bytecode that a function reads nothing but its arguments and definitions.

Modules, classes and functions count as definitions: nobody rebinds one between a forward and its
backward. Whatever is not known to be harmless counts as state.
"""

import builtins
import dis
import enum
import functools
import inspect
import numbers
import types
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch._library.custom_ops import CustomOpDef
from torch.autograd.function import FunctionCtx

from fulgurite.torch_internals.custom_functions import ONCE_WRAPPER

_LIBRARIES = {"torch", "numpy", "math", "cmath", "operator", "_operator", "functools", "_functools"}
_LIBRARIES |= {"itertools", "contextlib", "typing", "builtins"}
# They reach state by a name that is no part of the bytecode, or have an effect.
_IMPURE = {"getattr", "hasattr", "vars", "globals", "eval", "exec", "open", "input", "print"}
_IMPURE |= {"attrgetter", "methodcaller", "__import__"}
IMMUTABLE = (
    *(numbers.Number, str, bytes, range, slice, enum.Enum, types.NoneType, types.EllipsisType),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
    *(getattr(torch.distributed, name, str) for name in ("ProcessGroup", "ReduceOp")),
)
_VALUES = (torch.Tensor, torch.Size, torch.dtype, torch.device, torch.finfo, FunctionCtx)
# Any other attribute of a value is one that somebody has put there.
_ATTRIBUTES = {name for kind in (*_VALUES, list, dict, set, str, float) for name in dir(kind)}
_ATTRIBUTES -= {"grad", "__dict__", "__getattribute__", "__class__"}
_ATTRIBUTES_READ = ("LOAD_ATTR", "LOAD_METHOD")
_REGISTERED = ("_backward_fn", "_setup_context_fn")


def outside_state(value: Any, name: str) -> Iterator[str]:
    """The names of the state that `value` is, or that calling it may read or write."""
    return Search().value(value, name, takes_ctx=True)


class Read(NamedTuple):
    """A global, a closure's variable or an attribute, and what it was."""

    look_up: Callable[[], Any]
    value: Any

    def holds(self) -> bool:
        now = self.look_up()  # A method is bound anew each time.
        return now is self.value or (inspect.isroutine(now) and now == self.value)


class Search:
    def __init__(self, *, may_read_constants: bool = False) -> None:
        """With `may_read_constants`, somebody has to guard the `reads`."""
        self.may_read_constants = may_read_constants
        self.reads: defaultdict[str, list[Read]] = defaultdict(list)
        # Those of the libraries' definitions and of the values' attributes that it has met.
        self.names: set[str] = set()
        self._seen: set[Any] = set()

    def value(self, value: Any, name: str, *, takes_ctx: bool = False) -> Iterator[str]:
        owner = getattr(value, "__self__", None)
        if isinstance(value, types.FunctionType):
            yield from self._function(value, takes_ctx)
        elif isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            self.names.add(value.__name__)
            yield from self.application(owner, name) if value.__name__ == "apply" else [name]
        elif isinstance(value, functools.partial):
            for part in (value.func, *value.args, *value.keywords.values()):
                yield from self._constant(part, name)
        elif _is_definition(value):
            self.names.add(getattr(value, "__name__", ""))
        else:
            yield name

    def application(self, kind: Any, name: str) -> Iterator[str]:
        """Without grad, a Function only runs its forward."""
        return self.value(kind.forward, name, takes_ctx=True)

    def attribute(self, owner: Any, name: str) -> Any:
        return self._read(name, functools.partial(getattr, owner, name, None))

    def _read(self, name: str, look_up: Callable[[], Any]) -> Any:
        self.reads[name].append(read := Read(look_up, look_up()))
        return read.value

    def _constant(self, value: Any, name: str) -> Iterator[str]:
        """A value in a place that cannot be rebound, such as a default."""
        for item in value if isinstance(value, tuple) else [value]:
            if not isinstance(item, IMMUTABLE):
                yield from self.value(item, name)

    def _function(self, function: types.FunctionType, takes_ctx: bool) -> Iterator[str]:
        if (function, self.may_read_constants) in self._seen:
            return
        self._seen.add((function, self.may_read_constants))
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if _is_library(function.__globals__.get("__name__", "")):
            if code is ONCE_WRAPPER:
                self.names.add("once_differentiable")
            elif code.co_qualname == code.co_name:  # It is neither a method nor a wrapper.
                self.names.add(code.co_name)
            # It may wrap a user's function, as `once_differentiable` and `register_autograd` do.
            for cell in map(_contents, cells.values()):
                for part in (cell, *(getattr(cell, field, None) for field in _REGISTERED)):
                    if isinstance(part, types.FunctionType | types.MethodType | functools.partial):
                        yield from self.value(part, code.co_name, takes_ctx=takes_ctx)
            return
        self.attribute(function, "__code__")
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            yield from self._constant(default, f"a default of {code.co_name}")
        contexts = {"ctx", *code.co_varnames[: takes_ctx and min(code.co_argcount, 1)]}
        yield from self._code(code, function.__globals__, cells, contexts)

    def _code(
        self, code: types.CodeType, scope: dict[str, Any], cells: dict[str, Any], contexts: set[str]
    ) -> Iterator[str]:
        cells = {name: cells[name] for name in code.co_freevars if name in cells}
        is_ctx = False
        for step, attributes in _steps(code):
            kind, name, follows_ctx, is_ctx = step.opname, step.argval, is_ctx, False
            if kind == "LOAD_GLOBAL":
                look_up = functools.partial(scope.get, name, vars(builtins).get(name))
                yield from self._path(self._read(name, look_up), name, attributes)
            elif kind == "LOAD_DEREF" and name in cells:
                value = self._read("cell_contents", functools.partial(_contents, cells[name]))
                yield from self._path(value, name, attributes)
            elif kind.endswith("_GLOBAL") or (kind.endswith("_DEREF") and name in cells):
                yield name
            elif kind in ("STORE_ATTR", "DELETE_ATTR"):
                yield from () if follows_ctx else [name]
            elif kind == "IMPORT_NAME":
                yield from () if _is_library(name) else [name]
            elif isinstance(name, types.CodeType):
                yield from self._code(name, scope, cells, contexts)
            else:
                # From Python 3.13, one instruction may name two variables.
                variable = name[-1] if "FAST" in kind and isinstance(name, tuple) else name
                of_ctx = ("FAST" in kind or "DEREF" in kind) and variable in contexts
                self.names.update(read := attributes[of_ctx:])
                yield from (attribute for attribute in read if attribute not in _ATTRIBUTES)
                is_ctx = of_ctx and not attributes

    def _path(self, value: Any, name: str, attributes: list[str]) -> Iterator[str]:
        """A global or a closure's variable, and the attributes that are read from it."""
        is_libraries = False
        for attribute in attributes:
            if not isinstance(value, type | types.ModuleType | torch._ops.OpOverloadPacket):
                break
            is_libraries = _is_definition(value)
            value, name = self.attribute(value, attribute), f"{name}.{attribute}"
        is_member = isinstance(value, enum.Enum) and "." in name
        if self.may_read_constants:
            yield from self._constant(value, name)
        elif not (is_member or (is_libraries and isinstance(value, IMMUTABLE))):
            yield from self.value(value, name)


def _steps(code: types.CodeType) -> list[tuple[dis.Instruction, list[str]]]:
    """Each instruction, with the chain of attributes that is read from its result."""
    steps: list[tuple[dis.Instruction, list[str]]] = []
    for instruction in dis.get_instructions(code):
        # At a jump's target the owner may come from elsewhere, as in `(a if c else b).scale`.
        is_read = instruction.opname in _ATTRIBUTES_READ
        if is_read and not instruction.is_jump_target:
            steps[-1][1].append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            steps.append((instruction, [instruction.argval] if is_read else []))
    return steps


def _contents(cell: types.CellType) -> Any:
    return None if cell == types.CellType() else cell.cell_contents


def _is_library(module: str | None) -> bool:
    parts = (module or "").split(".")
    return parts[0] in _LIBRARIES and "random" not in parts


def _is_definition(value: Any) -> bool:
    """Whether it is an op, or a library's module, class or function in C."""
    if isinstance(value, types.ModuleType):
        return _is_library(value.__name__) or isinstance(value, torch._ops._OpNamespace)
    if isinstance(value, CustomOpDef | torch._ops.OperatorBase | torch._ops.OpOverloadPacket):
        return True
    if inspect.ismethoddescriptor(value):
        value = getattr(value, "__objclass__", None)
    is_code = isinstance(value, type | types.BuiltinFunctionType)
    return is_code and _is_library(value.__module__) and value.__name__ not in _IMPURE
