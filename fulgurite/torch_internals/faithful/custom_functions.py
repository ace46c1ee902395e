"""Leaves a custom `Function` to eager if its backward cannot be fixed at the time of forward."""

import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables.misc import (
    AutogradFunctionContextVariable,
    AutogradFunctionVariable,
    NullVariable,
)

from fulgurite.torch_internals.faithful.patching import Correction, around, leave_to_eager

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy"} - {"__main__"}
# What nobody rebinds between a forward and its backward.
_DEFINITIONS = (
    type,
    types.ModuleType,
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    torch._ops.OpOverload,
    torch._ops.OpOverloadPacket,
)


def corrections() -> Iterator[Correction]:
    yield around(SideEffects, "store_attr", _store_attribute)
    yield around(AutogradFunctionVariable, "call_apply", _apply)


def _store_attribute(store: Any, effects: Any, item: Any, name: str, *args: Any, **kw: Any) -> Any:
    is_context = isinstance(item, AutogradFunctionContextVariable)
    if is_context and name == "materialize_grads" and not args[0].as_python_constant():
        leave_to_eager("set_materialize_grads(False)", "Dynamo would give backward zeros for None.")
    return store(effects, item, name, *args, **kw)


def _apply(apply: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    backward = getattr(function.fn_cls.backward, "__code__", None)

    def watched_step(step: Any, tx: Any) -> Any:
        if not _is_within(tx, backward) or _is_library(tx.f_globals.get("__name__", "")):
            return step(tx)
        instruction, before = tx.instructions[tx.instruction_pointer], list(tx.stack)
        goes_on = step(tx)
        if _reads_outside(tx, instruction, before) and _is_state(_loaded(tx)):
            leave_to_eager(
                "A custom backward reads outside state",
                f"`{instruction.argval}` may change between forward and backward; "
                "to compile the Function, put the value on ctx.",
            )
        return goes_on

    with around(InstructionTranslatorBase, "step", watched_step):
        return apply(function, tx, args, kwargs)


def _is_within(tx: Any, code: types.CodeType | None) -> bool:
    return tx is not None and (tx.f_code is code or _is_within(getattr(tx, "parent", None), code))


def _is_library(module: str) -> bool:
    return module.partition(".")[0] in _LIBRARIES


def _reads_outside(tx: Any, instruction: Any, stack: list[Any]) -> bool:
    """Whether it reads a global, a closure, or a part of an object that is older than the trace."""
    if instruction.opname == "LOAD_GLOBAL":
        return True
    if instruction.opname == "LOAD_DEREF":
        return tx.symbolic_locals[instruction.argval].source is not None
    if instruction.opname != "LOAD_ATTR" or isinstance(owner := stack[-1], TensorVariable):
        return False
    if isinstance(owner, AutogradFunctionContextVariable):
        # A number or a tensor on ctx is fixed by forward, but the items of a container are not.
        return issubclass(_type_of(_loaded(tx)), list | dict | set)
    return owner.source is not None and not _is_library(_home_of(owner))


def _home_of(variable: Any) -> str:
    """The name of a module, or of a class's module, such as that of `distributed.group`."""
    if _type_of(variable) is types.ModuleType:
        return variable.as_python_constant().__name__
    value = getattr(variable, "value", None)
    return value.__module__ if isinstance(value, type) else ""


def _loaded(tx: Any) -> Any:
    """From Python 3.13, the marker of a call lies above what was loaded."""
    return tx.stack[-2] if isinstance(tx.stack[-1], NullVariable) else tx.stack[-1]


def _type_of(variable: Any) -> type:
    try:
        return variable.python_type()
    except NotImplementedError:  # Dynamo's stand-in for a method has no type.
        return types.MethodType


def _is_state(variable: Any) -> bool:
    kind = _type_of(variable)
    is_library_code = _is_library(kind.__module__) and "__call__" in vars(kind)
    return variable.source is not None and not (issubclass(kind, _DEFINITIONS) or is_library_code)
