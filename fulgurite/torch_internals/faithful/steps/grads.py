"""`backward()`, `.grad`, clipping, and a module's `zero_grad()`."""

import functools
import types
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dynamo.variables import (
    DeletedVariable,
    TensorVariable,
)
from torch._dynamo.variables.misc import NullVariable
from torch.nn.utils import clip_grad_norm_

from fulgurite.torch_internals import siblings, training
from fulgurite.torch_internals.faithful.patching import leave_to_eager
from fulgurite.torch_internals.faithful.steps.nodes import (
    ALL,
    CALL,
    GETATTR,
    add_node,
    arguments_of,
    choices_of,
    constants_of,
    fake_of,
    is_none,
    is_on,
    is_outermost,
    new_fake,
    owner_of,
    real_inputs,
    tensors_in,
    trace_of,
)
from fulgurite.torch_internals.gradients import leaves_behind
from fulgurite.torch_internals.tensors import has_plain_storage

_USED_UP = "fulgurite_used_up"


def method_of_tensor(call: Any, tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name != "backward":
        return call(tensor, tx, name, args, kwargs)
    if reason := choices_of(tx).declined.get(ALL):
        leave_to_eager("backward()", f"The step is compiled in parts, since {reason}.")
    if not is_on(tx):
        return call(tensor, tx, name, args, kwargs)
    named = arguments_of("backward", Tensor.backward, [tensor, *args], kwargs)
    renamed = {"self": "tensors", "gradient": "grad_tensors"}
    return backward(tx, **{renamed.get(key, key): x for key, x in named.items()})


def backward(tx: Any, *args: Any, **kwargs: Any) -> Any:
    named = arguments_of("backward", torch.autograd.backward, args, kwargs)
    outputs, cotangents, inputs = (
        tensors_in(tx, "backward", named.pop(key)) if key in named else None
        for key in ("tensors", "grad_tensors", "inputs")
    )
    options = constants_of("backward", named)
    keeps = bool(options.pop("retain_graph", False))
    if any(options.values()) or torch.is_anomaly_enabled():
        leave_to_eager("backward()", "It is given create_graph, or anomalies are detected.")
    if tx.output.side_effects.tensor_hooks:
        leave_to_eager("backward()", "A hook waits for a gradient.")
    inputs_of_graph = tx.output.graph.find_nodes(op="placeholder")
    # As the state of a recurrent net is, which comes from the step before.
    detached = {id(fake_of(x)) for x in inputs_of_graph if _is_only_detached(x)}
    for x in (x for key, x in real_inputs(tx).items() if x.requires_grad and key not in detached):
        if not x.is_leaf:
            leave_to_eager("backward()", "It may have to go through ops before this graph.")
        if not has_plain_storage(x) or training.has_gradient_hooks(x):
            leave_to_eager("backward()", "A leaf has a hook, as under DDP, or is of a subclass.")
    return add_node(tx, "backward", _run_backward, (), outputs, cotangents, inputs, keeps)


def _is_only_detached(node: fx.Node) -> bool:
    return bool(node.users) and all(user.target == "detach" for user in node.users)


def _run_backward(outputs: Any, cotangents: Any, inputs: Any, keeps: bool) -> None:
    torch.autograd.backward(outputs, cotangents, keeps, inputs=inputs)


def _parameters(tx: Any, name: str, given: Any) -> tuple[list[nn.Module], list[Any]]:
    """Either the module whose `parameters()` is given, which Dynamo is slow to list, or tensors."""
    given = given.realize()
    if vars(given).get("code") is nn.Module.parameters.__code__:
        state = {k: x for k, x in given.inline_tracer.symbolic_locals.items() if not _is_null(x)}
        is_new = state.keys() == {"self", "recurse"} and not vars(given).get(_USED_UP)
        if is_new and state["recurse"].as_python_constant():
            module, effects = state["self"].realize(), tx.output.side_effects
            tables = (t for x in module.value.modules() for t in (x._parameters, x._modules))
            traced = (effects.id_to_variable.get(id(table)) for table in tables)
            is_changed = any(x is not None and effects.is_modified(x) for x in traced)
            is_stock = training.is_stock(module.value, "named_parameters")
            if module.source and is_stock and not is_changed and [*module.value.parameters()]:
                given.call_method(tx, "close", [], {})
                vars(given)[_USED_UP] = True
                return [owner_of(module, "parameters")], []
    return [], tensors_in(tx, name, given)


def _is_null(x: Any) -> bool:
    return type(x) is NullVariable


def _on_parameters(function: Any, *given: Any) -> Any:
    *modules, tensors, options = given
    return function(modules[0].parameters() if modules else tensors, **options)


def clip(function: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    named = arguments_of(name := function.__name__, function, args, kwargs)
    modules, tensors = _parameters(tx, name, named.pop("parameters"))
    if (options := constants_of(name, named)).get("error_if_nonfinite"):
        leave_to_eager(f"{name}()", "It is given error_if_nonfinite.")
    norm, run = None, functools.partial(_on_parameters, function)
    if function is clip_grad_norm_:
        leaves = [*modules[0].parameters()] if modules else [*map(fake_of, tensors)]
        trained = [x for x in leaves if x.requires_grad] or leaves
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in trained))
        norm = new_fake(tx, trained[0], (), (), dtype.to_real())
    return add_node(tx, name, run, modules, tensors, options, result=norm)


def _is_followed(tx: Any, tensor: Any) -> bool:
    """Whether an access to its `.grad` becomes a node."""
    trace = trace_of(tx)
    if is_on(tx) and (trace.nodes or choices_of(tx).follows_grad):
        if type(tensor) is TensorVariable and fake_of(tensor).is_leaf and is_outermost(tx):
            return True
        if trace.nodes:
            leave_to_eager("Tensor.grad", "It is no plain leaf's, or is read inside of a region.")
    trace.seen.add("grad")
    return False


def attribute_of_tensor(get: Any, tensor: Any, tx: Any, name: str) -> Any:
    if name not in ("grad", "_grad") or not _is_followed(tx, tensor):
        return get(tensor, tx, name)
    return add_node(
        tx, "get_grad", lambda x: x.grad, (), tensor, result=_guess(tx, fake_of(tensor))
    )


def store_attribute(
    store: Any, effects: Any, item: Any, name: str, value: Any, *a: Any, **k: Any
) -> Any:
    if name == "grad" and isinstance(item, TensorVariable):
        tx = effects.output_graph_weakref().current_tx
        if _is_followed(tx, item.realize()):
            is_cleared = is_none(value) or isinstance(value, DeletedVariable)
            (new,) = [None] if is_cleared else tensors_in(tx, "Tensor.grad", value)
            return add_node(tx, "set_grad", lambda x, grad: setattr(x, "grad", grad), (), item, new)
    return store(effects, item, name, value, *a, **k)


def _guess(tx: Any, leaf: Tensor) -> Tensor | None:
    """A fake for the leaf's `.grad` after the nodes so far. Capture finds out if it is wrong."""
    real = real_inputs(tx).get(id(leaf))
    if (grad := None if real is None else real.grad) is not None:
        if not has_plain_storage(grad):
            leave_to_eager("Tensor.grad", "It is no plain tensor.")
        grad = new_fake(tx, grad, grad.shape, grad.stride(), grad.dtype)
    for node in trace_of(tx).nodes:
        (name, owners), args = node.meta[CALL], node.args
        if name in ("get_grad", "set_grad") and fake_of(args[0]) is leaf:
            grad = fake_of(node if name == "get_grad" else args[1])
        elif name == "backward" and grad is None and id(leaf) in _reached(tx, node):
            with tx.output.fake_mode:
                grad = torch.empty_like(leaf)
        elif name.endswith("zero_grad") and args[-1]:
            cleared = training.parameters_of(owners[0]()) if owners else map(fake_of, args[0])  # pyright: ignore
            grad = None if any(x is leaf or x is real for x in cleared) else grad
    return grad


def _reached(tx: Any, backward: Any) -> set[int]:
    if "reached" not in backward.meta:
        siblings.require_real_histories(tx)
        outputs, _, inputs, _ = backward.args
        leaves = map(fake_of, inputs) if inputs else leaves_behind(map(fake_of, outputs))
        backward.meta["reached"] = set(map(id, leaves))
    return backward.meta["reached"]


def zero_module(tx: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    name, method = "zero_grad", types.MethodType(nn.Module.zero_grad, module)
    to_none = constants_of(name, arguments_of(name, method, args, kwargs)).get("set_to_none", True)
    listing = getattr(module, GETATTR)(tx, "parameters").call_function(tx, [], {})
    modules, tensors = _parameters(tx, name, listing)
    return add_node(tx, name, _run_zero_grad, modules, tensors, to_none)


def _run_zero_grad(*given: Any) -> None:
    *modules, tensors, to_none = given
    holder: Any = modules[0] if modules else types.SimpleNamespace(parameters=lambda: tensors)
    nn.Module.zero_grad(holder, to_none)
