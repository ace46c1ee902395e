"""`register_hook`, `retain_grad` and a module's backward hooks, with the hooks left untraced.

Dynamo would trace a hook, and so fix what it reads and drop what it changes. Here the graph gets a
site, and the hook is registered by a call that follows the graph.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource, ConstDictKeySource, DictGetItemSource
from torch._dynamo.variables import (
    BackwardHookVariable,
    ConstantVariable,
    LambdaVariable,
    LazyVariableTracker,
    NestedUserFunctionVariable,
    NNModuleHooksDictVariable,
    RemovableHandleVariable,
    TensorVariable,
    TupleVariable,
    UnspecializedNNModuleVariable,
    VariableTracker,
)
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._subclasses.fake_tensor import FakeTensor

from fulgurite.torch_internals import hooks
from fulgurite.torch_internals.checkpoints import is_only_in_checkpoints
from fulgurite.torch_internals.custom_functions import APPLIES
from fulgurite.torch_internals.faithful import registering
from fulgurite.torch_internals.faithful.patching import (
    Correction,
    around,
    fake_of,
    leave_to_eager,
    requires_grad,
)
from fulgurite.torch_internals.modes import in_transform

_HOOK = "A backward hook"


def corrections() -> Iterator[Correction]:
    yield patch.object(TensorVariable, "_method_register_hook", _register_hook)
    yield patch.object(TensorVariable, "method_attr_retain_grad", _retain_grad)
    yield patch.object(BackwardHookVariable, "create", staticmethod(_ModuleHooks))
    yield patch.object(SideEffects, "codegen_hooks", _write_calls)
    modules = UnspecializedNNModuleVariable
    getter = "var_getattr" if "var_getattr" in vars(modules) else "tp_getattro_impl"  # Torch 2.16.
    yield around(modules, getter, _module_attribute)


def _after_graph(tx: Any, function: Callable[..., Any], *arguments: Any) -> Any:
    """The table is Dynamo's own, so it keeps the arguments alive, and `remove()` drops the call."""
    calls = tx.output.side_effects.tensor_hooks
    handle = RemovableHandleVariable(ValueMutationNew(), max(calls, default=-1) + 1)
    calls[handle.idx] = function.__name__, arguments, handle
    return handle


def _write_calls(effects: Any, code: Any) -> None:
    for name, arguments, handle in effects.tensor_hooks.values():
        code.add_push_null(lambda name=name: code.load_import_from(registering.__name__, name))
        for argument in arguments:
            # Dynamo would first ask if a function is constant, and so guard all of its closure.
            is_new = type(argument) is NestedUserFunctionVariable
            code.call_reconstruct(argument) if is_new else code(argument)
        code.extend_output(create_call_function(len(arguments), False))
        code.add_cache(handle)


def _require_site(tx: Any, tensors: Sequence[Any]) -> None:
    if in_transform() or not is_only_in_checkpoints(tx.output):
        leave_to_eager(_HOOK, "It is inside of a transform, a custom Function or control flow.")
    if any(type(fake_of(x)) is not FakeTensor for x in tensors):
        leave_to_eager(_HOOK, "It is on a tensor subclass.")


def _site(tx: Any, tensors: Sequence[Any], *, on_node: bool = False) -> Any:
    arguments = [x.as_proxy() for x in tensors], on_node
    return wrap_fx_proxy(
        tx, tx.output.create_proxy("call_function", hooks.hook_site, arguments, {})
    )


def _require_own_history(tx: Any, tensor: Any) -> None:
    if not requires_grad(tensor):
        leave_to_eager(_HOOK, "Its tensor does not require grad, so eager raises.")
    tracer = tx.output.current_tracer
    if tracer.parent is not None and tensor.as_proxy().tracer is not tracer:
        leave_to_eager(_HOOK, "Backward repeats this region, and would register it again.")


def _register_hook(tensor: Any, *args: Any, **kwargs: Any) -> Any:
    *_, method, hook = *args, *kwargs.values()  # From torch 2.13 the translator comes first.
    tx = tensor.as_proxy().tracer.output_graph.current_tx
    _require_own_history(tx, tensor)
    if tensor.source is not None and fake_of(tensor).is_leaf and not in_transform():
        return _after_graph(
            tx, registering.add_leaf_hook, tensor, ConstantVariable.create(method), hook
        )
    if method != "register_hook":
        leave_to_eager(_HOOK, f"It is given to {method}, for a tensor that the program has made.")
    _require_site(tx, [tensor])
    has_siblings = len(getattr(fake_of(tensor).grad_fn, "_input_metadata", ())) > 1
    arguments = _site(tx, [tensor]), hook, ConstantVariable.create(has_siblings)
    return _after_graph(tx, registering.add_hook, *arguments)


def _retain_grad(tensor: Any, tx: Any) -> Any:
    _require_own_history(tx, tensor)
    _require_site(tx, [tensor])

    def call() -> Any:
        _after_graph(tx, registering.retain_grad, tensor, _site(tx, [tensor]))
        return ConstantVariable.create(None)

    return LambdaVariable(call)


def _module_attribute(get: Any, module: Any, tx: Any, name: str) -> Any:
    """Only the number of backward hooks is guarded. Their keys are new at each registration."""
    table = name in ("_backward_hooks", "_backward_pre_hooks") and getattr(module.value, name)
    effects = tx.output.side_effects
    if not table or module.source is None or effects.has_pending_mutation_of_attr(module, name):
        return get(module, tx, name)
    source = AttrSource(module.source, name)
    install_guard(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
    places = (DictGetItemSource(source, ConstDictKeySource(source, at)) for at in range(len(table)))
    values = map(LazyVariableTracker.create, table.values(), places)
    items: Any = dict(zip(map(ConstantVariable.create, table), values, strict=True))
    return NNModuleHooksDictVariable(items, source=source)


class _Joined(NamedTuple):
    """A module's arguments or results, behind their junction."""

    items: list[Any]
    # The site or None, and the outline.
    side: TupleVariable
    has_site: bool


def _join(tx: Any, given: Sequence[Any]) -> _Joined:
    items, site = [x.realize() for x in given], None
    tracked = [at for at, x in enumerate(items) if requires_grad(x)]
    outline = TupleVariable([_outline(tx, x) for x in items])
    if tracked and torch.is_grad_enabled():
        _require_site(tx, tensors := [items[at] for at in tracked])
        proxies = tuple(x.as_proxy() for x in tensors)
        proxy = tx.output.create_proxy("call_function", hooks.junction, proxies, {})
        proxy.node.meta[APPLIES] = True
        views: Any = wrap_fx_proxy(tx, proxy)
        for at, view in zip(tracked, views.items, strict=True):
            items[at] = view
        site = _site(tx, views.items, on_node=True)
    side = TupleVariable([ConstantVariable.create(None) if site is None else site, outline])
    return _Joined(items, side, site is not None)


def _outline(tx: Any, item: Any) -> Any:
    if not isinstance(item, TensorVariable):
        return ConstantVariable.create(None)
    constants = map(ConstantVariable.create, (item.dtype, item.device, requires_grad(item)))
    return TupleVariable([item.call_method(tx, "size", [], {}), *constants])


class _ModuleHooks(BackwardHookVariable):
    """The `BackwardHook` of one call of a module."""

    def __init__(self, tx: Any, *arguments: Any) -> None:
        VariableTracker.__init__(self)
        self._arguments = arguments
        self._inputs: _Joined | None = None

    def call_method(self, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        given = args[0].realize()
        is_tuple = type(given) is TupleVariable
        if not is_tuple and not isinstance(given, TensorVariable):
            leave_to_eager(_HOOK, "Its module returns neither a tensor nor a plain tuple.")
        joined = _join(tx, given.items if is_tuple else [given])
        if self._inputs is None:
            self._inputs = joined
        elif joined.has_site:
            sides = self._inputs.side, joined.side
            _after_graph(tx, registering.add_module_hooks, *self._arguments, *sides)
        return TupleVariable(joined.items) if is_tuple else joined.items[0]
