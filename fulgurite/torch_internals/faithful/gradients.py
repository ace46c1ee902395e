"""Keeps `torch.autograd.grad` and `requires_grad_()` in the graph, wherever that is sound.

Dynamo's own way, from torch 2.13, guards neither the history nor the hooks of an input.
"""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import fx
from torch._dynamo import compiled_autograd
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.source import AttrSource
from torch._dynamo.utils import proxy_args_kwargs
from torch._dynamo.variables import (
    BuiltinVariable,
    ConstantVariable,
    ListVariable,
    SkipFunctionVariable,
    TensorVariable,
    TorchInGraphFunctionVariable,
    TupleVariable,
    builtin,
)
from torch._dynamo.variables.builder import wrap_fx_proxy

from fulgurite.torch_internals import siblings
from fulgurite.torch_internals.checkpoints import is_only_in_checkpoints
from fulgurite.torch_internals.faithful.patching import Correction, around, leave_to_eager
from fulgurite.torch_internals.gradients import lend_attention_a_derivative
from fulgurite.torch_internals.modes import in_transform

_GRAD = "A call of torch.autograd.grad"
# On a speculation log, which outlasts the restarts of one frame.
_LEAF_ESCAPES = "fulgurite_leaf_escapes"
# On an `OutputGraph`: the fakes that have become leaves, also inside of its checkpoints.
_LEAVES = "fulgurite_leaves"


def corrections() -> Iterator[Correction]:
    handlers: Any = TorchInGraphFunctionVariable._get_handlers()
    yield patch.dict(handlers, {torch.autograd.grad: lambda _, tx, *a, **k: _grad(tx, a, k)})
    yield around(SkipFunctionVariable, "call_function", _call_skipped)  # For torch 2.10.
    yield patch.object(TensorVariable, "method_attr_is_leaf", _is_leaf, create=True)
    yield patch.object(TensorVariable, "method_attr_retains_grad", _retains_grad, create=True)
    yield around(TensorVariable, "method_requires_grad_", _requires_grad)
    if "requires_grad_" in (table := getattr(TensorVariable, "tp_methods", {})):
        corrected = type(table["requires_grad_"])(TensorVariable.method_requires_grad_)
        yield patch.dict(table, {"requires_grad_": corrected})
    setter = getattr(builtin, "SetAttrBuiltinVariable", BuiltinVariable)  # From torch 2.13.
    yield around(setter, "call_function", _set_attribute)
    yield around(OutputGraph, "compile_and_call_fx_graph", _end_graph)


def _call_skipped(call: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if function.value is torch.autograd.grad:
        return _grad(tx, args, kwargs)
    return call(function, tx, args, kwargs)


def _grad(tx: Any, args: Any, kwargs: Any) -> Any:
    if not _is_outermost(tx.output) or compiled_autograd.compiled_autograd_enabled:
        leave_to_eager(_GRAD, "It is inside of a checkpoint, a custom Function or a transform.")
    if tx.output.side_effects.tensor_hooks:
        leave_to_eager(_GRAD, "It follows register_hook.")
    named = inspect.signature(torch.autograd.grad).bind(*args, **kwargs).arguments
    outputs, inputs = _nodes(named.pop("outputs")), _nodes(named.pop("inputs"))
    named.pop("grad_outputs", None)
    options = {name: x.as_python_constant() for name, x in named.items()}
    if options.get("is_grads_batched") or not options.get("only_inputs", True):
        leave_to_eager(_GRAD, "It is given is_grads_batched or only_inputs.")
    siblings.require_real_histories(tx)
    _guard_arguments(tx.output, outputs, inputs)
    if options.get("create_graph"):
        lend_attention_a_derivative(map(_fake, outputs))
    call = proxy_args_kwargs(args, kwargs)
    return wrap_fx_proxy(tx, tx.output.create_proxy("call_function", torch.autograd.grad, *call))


def _is_outermost(output: Any) -> bool:
    return output.current_tracer is output.root_tracer and not in_transform()


def _nodes(tensors: Any) -> list[fx.Node]:
    items = tensors.items if isinstance(tensors, ListVariable | TupleVariable) else [tensors]
    if not all(isinstance(x, TensorVariable) for x in items):
        leave_to_eager(_GRAD, "It is given something other than tensors.")
    return [x.as_proxy().node for x in items]


def _fake(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _guard_arguments(output: Any, outputs: Sequence[fx.Node], inputs: Sequence[fx.Node]) -> None:
    """The graph shows neither the hooks of a tensor that it is given, nor where that came from."""
    reached, waiting = set(outputs), list(outputs)
    while waiting:
        new = set(waiting.pop().all_input_nodes) - reached
        reached |= new
        waiting += new
    given = [x for x in reached if x.op in ("placeholder", "get_attr")]
    given = [x for x in given if getattr(_fake(x), "requires_grad", False)]
    if any(x.op == "get_attr" for x in given):
        leave_to_eager(_GRAD, "It depends on a tensor that Dynamo has bound to the graph.")
    fakes = {id(_fake(x)) for x in inputs}
    asked = [x for x in output.graph.find_nodes(op="placeholder") if id(_fake(x)) in fakes]
    for node in asked:
        if _guarded(node, "_backward_hooks") or _guarded(node, "retains_grad"):
            leave_to_eager(_GRAD, "One of its inputs has a hook.")
    for node in given:
        if asked not in ([], [node]) and not _guarded(node, "is_leaf"):
            leave_to_eager(_GRAD, "It may have to go through ops that ran before this graph.")


def _guarded(placeholder: fx.Node, attribute: str) -> Any:
    argument = placeholder.meta["grapharg"]
    value = getattr(argument.example, attribute)
    kind = GuardBuilder.SEQUENCE_LENGTH if isinstance(value, dict) else GuardBuilder.CONSTANT_MATCH
    install_guard(AttrSource(argument.source, attribute).make_guard(kind))
    return value


def _set_attribute(call: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """For a tensor without grad, `x.requires_grad = True` is `x.requires_grad_()`."""
    if getattr(function, "fn", setattr) is setattr and len(args) == 3:
        x, name, flag = args
        is_flag = name.is_python_constant() and name.as_python_constant() == "requires_grad"
        if is_flag and isinstance(x, TensorVariable) and not x.requires_grad:
            x.call_method(tx, "requires_grad_", [flag], {})
            return ConstantVariable.create(None)
    return call(function, tx, args, kwargs)


def _requires_grad(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Only a tensor that never leaves the graph can become a leaf there: none reads its `.grad`."""
    proxy, output = tensor.as_proxy(), tensor.as_proxy().tracer.output_graph
    flags = [x for x in (*args, *kwargs.values()) if x is not output.current_tx]
    is_wanted = all(flag.as_python_constant() for flag in flags)
    if in_transform() or _fake(proxy.node).requires_grad == is_wanted:
        return original(tensor, *args, **kwargs)
    given = (_fake(node) for node in output.graph.nodes if node.op in ("placeholder", "get_attr"))
    escapes = getattr(output.current_tx.speculation_log, _LEAF_ESCAPES, False)
    if escapes or any(x is _fake(proxy.node) for x in given):
        leave_to_eager("Tensor.requires_grad_()", "The tensor is also seen outside of the graph.")
    is_local = proxy.tracer is output.current_tracer and is_only_in_checkpoints(output)
    if not is_wanted or not is_local:
        leave_to_eager("Tensor.requires_grad_()", "It is given False, or is inside of a region.")
    wrap_fx_proxy(
        output.current_tx, output.create_proxy("call_method", "requires_grad_", (proxy,), {})
    )
    tensor.requires_grad = True
    vars(output).setdefault(_LEAVES, []).append(_fake(proxy.node))
    return tensor


def _end_graph(end: Any, output: Any, tx: Any, returned: Any, *rest: Any) -> Any:
    leaves = set(map(id, getattr(output, _LEAVES, ())))
    fakes = [_fake(y.as_proxy().node) for y in returned if leaves and isinstance(y, TensorVariable)]
    if any(id(y) in leaves or id(y._base) in leaves for y in fakes):
        setattr(tx.speculation_log, _LEAF_ESCAPES, True)
        raise RestartAnalysis(restart_reason="a new leaf outlives its graph")
    return end(output, tx, returned, *rest)


def _is_leaf(tensor: Any, _: Any) -> None:
    """Dynamo then finds the answer as ever, but would not guard it."""
    if tensor.source is not None and tensor.requires_grad:
        install_guard(AttrSource(tensor.source, "is_leaf").make_guard(GuardBuilder.CONSTANT_MATCH))


def _retains_grad(*_: Any) -> NoReturn:
    leave_to_eager("Tensor.retains_grad", "Dynamo would ask a fake tensor, which never does.")
