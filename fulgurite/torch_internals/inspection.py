"""What Dynamo knows of a call besides its graph, and would keep to its guards and bytecode."""

import contextlib
import copy
import types
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import attrs
import sympy
import torch
from torch._dynamo import variables
from torch._dynamo.guards import _get_closure_vars
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    TensorVariable,
    UserDefinedObjectVariable,
)
from torch._dynamo.variables.base import AttributeMutationNew, ValueMutationNew
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from fulgurite.torch_internals.faithful.patching import around, fake_of
from fulgurite.torch_internals.sources import value_of

unseen_by_function_modes: Callable[[], Any] = torch._C.DisableTorchFunction
# The attributes of a tensor that follow neither from its type nor from its layout.
AUTOGRAD_STATE = ("is_leaf", "grad", "retains_grad", "_backward_hooks")
# Among the attributes that a trace has read, it stands for whether the tensor is a Parameter.
CLASS = "__class__"
_ASKED_FOR_A_CLASS = "fulgurite_asked_for_a_class"
# Later versions have a class for `getattr` alone.
_GETATTR = getattr(variables, "GetAttrBuiltinVariable", BuiltinVariable)


def marks_of(x: torch.Tensor) -> dict[str, Any]:
    """The attributes that `mark_dynamic` and the like have set."""
    marks = ("_dynamo_", "_has_dynamo_", "_specialize_on")
    return {name: copy.copy(mark) for name, mark in vars(x).items() if name.startswith(marks)}


def default_device() -> str:
    modes = _get_current_function_mode_stack()[::-1]
    return next((str(mode.device) for mode in modes if isinstance(mode, DeviceContext)), "cpu")


def function_modes_active() -> bool:
    """Other than the one that stands for the default device."""
    return not all(isinstance(mode, DeviceContext) for mode in _get_current_function_mode_stack())


@attrs.frozen
class Inspection:
    """Each source is an expression of `L`, the frame's variables, and `G`, its globals."""

    # The source of each Python object that the call changes, and the object if it holds buffers.
    changed: list[tuple[str, Any]]
    # The source of each tensor and each number that changes, and what stood for it.
    fakes: list[tuple[str, Any]]
    # Whether it has asked a module if that is training.
    reads_training: bool
    # Each symbol's value in this call.
    hints: dict[sympy.Basic, Any]
    # By a tensor's id: what the trace has read of its `AUTOGRAD_STATE` and its own attributes.
    asked: dict[int, list[str]]

    @staticmethod
    def of_present_trace() -> "Inspection":
        """Call in a backend."""
        output = (tx := InstructionTranslator.current_tx()).output
        effects = output.side_effects
        sources = [
            _name_of_change(variable, effects)
            for variable in effects._get_modified_vars()
            if not isinstance(variable.mutation_type, AttributeMutationNew | ValueMutationNew)
            and not _is_put_back(variable, effects)
        ]
        sources += ["a tensor's backward hooks"] * bool(effects.tensor_hooks)
        later = (getattr(x.source, "base", x.source) for x, *_ in tx.debug_locals)
        sources += (getattr(source, "name", "a log") for source in later)
        changed = [(x, value_of(x) if x.endswith("._buffers") else None) for x in sources]
        fakes = [(tracked.source.name, tracked.fake) for tracked in output.tracked_fakes]
        # No op reads the base of a view, so it may have any sizes.
        fakes = [(source, fake) for source, fake in fakes if not source.endswith("._base")]
        names = (guard.name for guard in output.guards)
        env: Any = output.shape_env
        hints = env.backed_var_to_val if hasattr(env, "backed_var_to_val") else env.var_to_val
        tensors = {source for source, fake in fakes if isinstance(fake, torch.Tensor)}
        asked: dict[int, list[str]] = {}
        for source, name in sorted(set(_guarded_attributes(output))):
            is_own = not hasattr(torch.Tensor, name) and not name.startswith("_dynamo")
            if source in tensors and (is_own or name in AUTOGRAD_STATE):
                asked.setdefault(id(value_of(source)), []).append(name)
        # Of all tensors, since a copied layer asks nothing itself.
        for source in tensors if hasattr(output, _ASKED_FOR_A_CLASS) else ():
            asked.setdefault(id(value_of(source)), []).append(CLASS)
        reads_training = any("training" in name for name in names)
        return Inspection(changed, fakes, reads_training, dict(hints), asked)


@contextlib.contextmanager
def noting_classes() -> Iterator[None]:
    """Around a trace. Dynamo guards the class of each tensor, whether the code asks or not."""

    def note(tx: Any, x: Any) -> None:
        # An op such as `float()` may give the very tensor.
        inputs = (tracked.fake for tracked in tx.output.tracked_fakes)
        if isinstance(x, TensorVariable) and any(fake_of(x) is fake for fake in inputs):
            setattr(tx.output, _ASKED_FOR_A_CLASS, True)

    def call(trace: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = trace(builtin, tx, args, kwargs)
        if builtin.fn is isinstance and args[1].is_python_constant():
            plain, kind = torch.empty(0), args[1].as_python_constant()
            if isinstance(plain, kind) != isinstance(torch.nn.Parameter(plain), kind):
                note(tx, args[0])
        elif builtin.fn is type:
            note(tx, args[0])
        return result

    def load(trace: Any, tx: Any, name: str) -> Any:
        if name == CLASS:
            note(tx, tx.stack[-1])
        return trace(tx, name)

    def get(trace: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        result = trace(builtin, tx, args, kwargs)
        if builtin.as_python_constant() is getattr and args[1].as_python_constant() == CLASS:
            note(tx, args[0])
        return result

    with (
        around(BuiltinVariable, "call_function", call),
        around(InstructionTranslatorBase, "_load_attr", load),
        around(_GETATTR, "call_function", get),
    ):
        yield


def _guarded_attributes(output: Any) -> Iterator[tuple[str, str]]:
    """The source of each owner, and the attribute's name."""
    for guard in output.guards:
        if name := getattr(guard.create_fn, "keywords", {}).get("attr"):
            yield guard.name, name
        source = guard.originating_source
        while hasattr(source, "base"):
            if name := getattr(source, "member", None):
                yield source.base.name, name
            source = source.base


def _name_of_change(variable: Any, side_effects: Any) -> str:
    attributes = list(side_effects.store_attr_mutations.get(variable, ()))
    return ".".join([getattr(variable.source, "name", "object"), *attributes[:1]])


def _is_put_back(variable: Any, side_effects: Any) -> bool:
    """Whether an object's attributes end as the constants that they were, as after a `with`."""
    owner = vars(variable).get("value")
    if not isinstance(variable, UserDefinedObjectVariable) or isinstance(owner, Collection):
        return False
    return all(
        isinstance(new, ConstantVariable) and getattr(owner, name, variable) is new.value
        for name, new in side_effects.store_attr_mutations.get(variable, {}).items()
    )


def argument_at(source: str, arguments: Mapping[str, Any]) -> Any:
    """The value of a source that starts from one of these variables, and otherwise None."""
    is_theirs = any(f"L[{name!r}]" in source for name in arguments)
    return eval(source, _get_closure_vars() | {"L": arguments}) if is_theirs else None


def without_guards(function: Any, converted: Any) -> Callable[..., Any]:
    """The bytecode that Dynamo has made of a function, to be called with anything at all."""
    code = converted.guarded_code.code
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)
