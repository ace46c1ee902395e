"""Keeps the calls of a training step in the graph: backward, clipping, the optimizer and so on.

Each becomes one node that makes the real call, so the graph, run as it is, does what eager does,
also up to an error. Dynamo does not know what such a node changes. So `.grad` goes through nodes
too, and a graph break parts them from code that looks into an optimizer, a scheduler or a scaler.
Capture guards whatever the nodes depend on.
"""

import functools
import inspect
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import attrs
import torch
from torch import Tensor, fx, nn
from torch._dynamo import compiled_autograd
from torch._dynamo.exc import RestartAnalysis, TensorifyScalarRestartAnalysis
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import (
    ConstantVariable,
    DeletedVariable,
    LambdaVariable,
    OptimizerVariable,
    SymNodeVariable,
    TensorVariable,
    UserDefinedObjectVariable,
    VariableTracker,
)
from torch._dynamo.variables.base import AttributeMutationExisting
from torch._dynamo.variables.builder import VariableBuilder, construct_tensor_variable
from torch.amp import GradScaler
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fulgurite.torch_internals import siblings, sources, training
from fulgurite.torch_internals.faithful.patching import Correction, around, leave_to_eager
from fulgurite.torch_internals.faithful.purity import Search
from fulgurite.torch_internals.gradients import leaves_behind
from fulgurite.torch_internals.modes import in_transform
from fulgurite.torch_internals.tensors import has_plain_storage

_CALL, _TRACE, _ALL = "fulgurite_step_call", "fulgurite_step", "all"
_GETATTR = "var_getattr" if hasattr(VariableTracker, "var_getattr") else "tp_getattro_impl"


class StepCall(NamedTuple):
    """What a node stands for, such as "optimizer.step", and on which objects."""

    name: str
    owners: Sequence[weakref.ref[Any]]


def step_call(node: fx.Node) -> StepCall | None:
    return node.meta.get(_CALL)


@attrs.define
class _Choices:
    """They outlast the restarts of one frame."""

    # Why the calls of a kind of object are graph breaks.
    declined: dict[str, str] = attrs.Factory(dict)
    # Whether `.grad` goes through nodes even before the first call.
    follows_grad: bool = False


@attrs.define
class _Trace:
    nodes: list[fx.Node] = attrs.Factory(list)
    # The kinds of object that the traced code has looked into, and "grad".
    seen: set[str] = attrs.Factory(set)

    def calls(self, kind: str) -> list[StepCall]:
        return [x for x in map(step_call, self.nodes) if x and x.name.startswith(f"{kind}.")]


def _choices(tx: Any) -> _Choices:
    return vars(tx.speculation_log).setdefault(_TRACE, _Choices())


def _trace(tx: Any) -> _Trace:
    return vars(tx.output).setdefault(_TRACE, _Trace())


def _is_on(tx: Any) -> bool:
    is_usual = not (tx.output.export or compiled_autograd.compiled_autograd_enabled)
    return is_usual and _ALL not in _choices(tx).declined


def _is_outermost(tx: Any) -> bool:
    return tx.output.current_tracer is tx.output.root_tracer and not in_transform()


def _restart(tx: Any) -> NoReturn:
    tx.speculation_log.clear()
    raise RestartAnalysis(restart_reason="the calls of a training step are traced in another way")


def trace_again_in_parts(reason: str) -> NoReturn:
    """Leave the step's calls to Dynamo, which breaks the graph at them. Call in a backend."""
    tx: Any = InstructionTranslator.current_tx()
    _choices(tx).declined[_ALL] = reason
    tx.speculation_log.clear()
    raise TensorifyScalarRestartAnalysis(restart_reason=reason)


def corrections() -> Iterator[Correction]:
    yield around(VariableBuilder, "_wrap", _wrap)
    yield around(UserDefinedObjectVariable, _GETATTR, _attribute_of_object)
    yield around(TensorVariable, _GETATTR, _attribute_of_tensor)
    yield around(TensorVariable, "call_method", _method_of_tensor)
    yield around(SideEffects, "store_attr", _store)
    yield around(OptimizerVariable, "_set_capturable", _set_capturable)
    yield around(OptimizerVariable, "graph_break_if_pending_mutation", _before_dynamos_step)
    yield around(OutputGraph, "compile_and_call_fx_graph", _end_graph)


def _add(
    tx: Any, name: str, run: Any, owners: Sequence[Any], *args: Any, result: Any = None
) -> Any:
    """A node that calls `run(*owners, *args)`. `result` is the fake of what that gives."""
    trace, choices, kind = _trace(tx), _choices(tx), name.partition(".")[0]
    if reason := choices.declined.get(kind):
        leave_to_eager(f"{name}()", reason)
    if not _is_outermost(tx):
        leave_to_eager(f"{name}()", "It is inside of a checkpoint, a Function or a transform.")
    if kind in trace.seen and kind != "grad":
        leave_to_eager(f"{name}()", f"The code before it looks into the {kind}.")
    if "grad" in trace.seen:
        if choices.follows_grad:
            leave_to_eager(f"{name}()", "The code before it uses a .grad that is no leaf's.")
        choices.follows_grad = True
        _restart(tx)
    held = [weakref.ref(owner) for owner in owners]

    def call(*given: Any) -> Any:
        return run(*(owner() for owner in held), *given)

    call.__name__ = call.__qualname__ = name.replace(".", "_")
    proxies = fx.node.map_aggregate(
        args, lambda x: x.as_proxy() if isinstance(x, VariableTracker) else x
    )
    proxy = tx.output.create_proxy("call_function", call, proxies, {})
    proxy.node.meta.update({_CALL: StepCall(name, held), "example_value": result})
    trace.nodes.append(proxy.node)
    if result is None:
        return ConstantVariable.create(None)
    return construct_tensor_variable(TensorVariable, tx, proxy, result, None, {})


def _fake(x: Any) -> Any:
    node = x.as_proxy().node if isinstance(x, VariableTracker) else x
    return node and node.meta.get("example_value")


def _inputs(tx: Any) -> dict[int, Any]:
    """The real tensor for the id of each input's fake."""
    nodes = tx.output.graph.find_nodes(op="placeholder")
    return {id(_fake(x)): x.meta["grapharg"].example for x in nodes if torch.is_tensor(_fake(x))}


def _tensors(tx: Any, name: str, given: Any) -> list[Any]:
    """Those of a tensor or an iterable."""
    as_list = VariableTracker.build(tx, list).call_function
    items = [given] if isinstance(given, TensorVariable) else as_list(tx, [given], {}).items
    if not items or not all(type(x.realize()) is TensorVariable for x in items):
        leave_to_eager(f"{name}()", "It is given something other than plain tensors.")
    return [x.realize() for x in items]


def _arguments(name: str, function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """By their names, and without those that are None."""
    try:
        named = inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError as error:
        leave_to_eager(f"{name}()", str(error))
    return {key: x for key, x in named.items() if not _is_none(x)}


def _is_none(x: Any) -> bool:
    return isinstance(x, ConstantVariable) and x.value is None


def _constants(name: str, named: dict[str, Any]) -> dict[str, Any]:
    if not all(x.is_python_constant() for x in named.values()):
        leave_to_eager(f"{name}()", "It is given a number that changes, or a tensor for one.")
    return {key: x.as_python_constant() for key, x in named.items()}


def _method_of_tensor(call: Any, tensor: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name != "backward":
        return call(tensor, tx, name, args, kwargs)
    if reason := _choices(tx).declined.get(_ALL):
        leave_to_eager("backward()", f"The step is compiled in parts, since {reason}.")
    if not _is_on(tx):
        return call(tensor, tx, name, args, kwargs)
    named = _arguments("backward", Tensor.backward, [tensor, *args], kwargs)
    renamed = {"self": "tensors", "gradient": "grad_tensors"}
    return _backward(tx, **{renamed.get(key, key): x for key, x in named.items()})


def _backward(tx: Any, *args: Any, **kwargs: Any) -> Any:
    named = _arguments("backward", torch.autograd.backward, args, kwargs)
    outputs, cotangents, inputs = (
        _tensors(tx, "backward", named.pop(key)) if key in named else None
        for key in ("tensors", "grad_tensors", "inputs")
    )
    options = _constants("backward", named)
    keeps = bool(options.pop("retain_graph", False))
    if any(options.values()) or torch.is_anomaly_enabled():
        leave_to_eager("backward()", "It is given create_graph, or anomalies are detected.")
    if tx.output.side_effects.tensor_hooks:
        leave_to_eager("backward()", "A hook waits for a gradient.")
    for x in (x for x in _inputs(tx).values() if x.requires_grad):
        if not x.is_leaf:
            leave_to_eager("backward()", "It may have to go through ops before this graph.")
        if not has_plain_storage(x) or training.has_gradient_hooks(x):
            leave_to_eager("backward()", "A leaf has a hook, as under DDP, or is of a subclass.")
    return _add(tx, "backward", _run_backward, (), outputs, cotangents, inputs, keeps)


def _run_backward(outputs: Any, cotangents: Any, inputs: Any, keeps: bool) -> None:
    torch.autograd.backward(outputs, cotangents, keeps, inputs=inputs)


def _clip(function: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    named = _arguments(name := function.__name__, function, args, kwargs)
    leaves, options = _tensors(tx, name, named.pop("parameters")), _constants(name, named)
    if options.get("error_if_nonfinite"):
        leave_to_eager(f"{name}()", "It is given error_if_nonfinite.")
    norm = None
    if function is clip_grad_norm_:
        trained = [x for x in map(_fake, leaves) if x.requires_grad] or [_fake(leaves[0])]
        dtype = functools.reduce(torch.promote_types, (x.dtype for x in trained))
        norm = _new_fake(tx, trained[0], (), (), dtype.to_real())
    return _add(tx, name, lambda xs, given: function(xs, **given), (), leaves, options, result=norm)


def _new_fake(tx: Any, like: Tensor, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    with tx.output.fake_mode:
        return torch.empty_strided(shape, strides, dtype=dtype, device=like.device)


def _is_followed(tx: Any, tensor: Any) -> bool:
    """Whether an access to its `.grad` becomes a node."""
    trace = _trace(tx)
    if _is_on(tx) and (trace.nodes or _choices(tx).follows_grad):
        if type(tensor) is TensorVariable and _fake(tensor).is_leaf and _is_outermost(tx):
            return True
        if trace.nodes:
            leave_to_eager("Tensor.grad", "It is no plain leaf's, or is read inside of a region.")
    trace.seen.add("grad")
    return False


def _attribute_of_tensor(get: Any, tensor: Any, tx: Any, name: str) -> Any:
    if name not in ("grad", "_grad") or not _is_followed(tx, tensor):
        return get(tensor, tx, name)
    return _add(tx, "get_grad", lambda x: x.grad, (), tensor, result=_guess(tx, _fake(tensor)))


def _store(store: Any, effects: Any, item: Any, name: str, value: Any, *a: Any, **k: Any) -> Any:
    if name == "grad" and isinstance(item, TensorVariable):
        tx = effects.output_graph_weakref().current_tx
        if _is_followed(tx, item.realize()):
            is_cleared = _is_none(value) or isinstance(value, DeletedVariable)
            (new,) = [None] if is_cleared else _tensors(tx, "Tensor.grad", value)
            return _add(tx, "set_grad", lambda x, grad: setattr(x, "grad", grad), (), item, new)
    return store(effects, item, name, value, *a, **k)


def _guess(tx: Any, leaf: Tensor) -> Tensor | None:
    """A fake for the leaf's `.grad` after the nodes so far. Capture finds out if it is wrong."""
    real = _inputs(tx).get(id(leaf))
    if (grad := None if real is None else real.grad) is not None:
        if not has_plain_storage(grad):
            leave_to_eager("Tensor.grad", "It is no plain tensor.")
        grad = _new_fake(tx, grad, grad.shape, grad.stride(), grad.dtype)
    for node in _trace(tx).nodes:
        (name, owners), args = node.meta[_CALL], node.args
        if name in ("get_grad", "set_grad") and _fake(args[0]) is leaf:
            grad = _fake(node if name == "get_grad" else args[1])
        elif name == "backward" and grad is None and id(leaf) in _reached(tx, node):
            with tx.output.fake_mode:
                grad = torch.empty_like(leaf)
        elif name.endswith("zero_grad") and args[-1]:
            cleared = training.parameters_of(owners[0]()) if owners else map(_fake, args[0])  # pyright: ignore
            grad = None if any(x is leaf or x is real for x in cleared) else grad
    return grad


def _reached(tx: Any, backward: Any) -> set[int]:
    if "reached" not in backward.meta:
        siblings.require_real_histories(tx)
        outputs, _, inputs, _ = backward.args
        leaves = map(_fake, inputs) if inputs else leaves_behind(map(_fake, outputs))
        backward.meta["reached"] = set(map(id, leaves))
    return backward.meta["reached"]


def _zero_module(tx: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    named = _arguments("zero_grad", types.MethodType(nn.Module.zero_grad, module), args, kwargs)
    listing = getattr(module, _GETATTR)(tx, "parameters").call_function(tx, [], {})
    to_none = _constants("zero_grad", named).get("set_to_none", True)
    return _add(tx, "zero_grad", _run_zero_grad, (), _tensors(tx, "zero_grad", listing), to_none)


def _run_zero_grad(parameters: Sequence[Tensor], to_none: bool) -> None:
    holder: Any = types.SimpleNamespace(parameters=lambda: parameters)
    nn.Module.zero_grad(holder, to_none)


def _zero_optimizer(tx: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    value, name = _owner(optimizer, "zero_grad"), "optimizer.zero_grad"
    options = _constants(name, _arguments(name, value.zero_grad, args, kwargs))
    return _add(tx, name, Optimizer.zero_grad, [value], options.get("set_to_none", True))


def _step(tx: Any, optimizer: Any, *args: Any, scaler: Any = None, **kwargs: Any) -> Any:
    value, name = _owner(optimizer, "step"), "scaler.step" if scaler else "optimizer.step"
    obstacle = training.obstacle_to_step(value) or training.obstacle_in_parameters(value)
    if not all(map(_is_none, (*args, *kwargs.values()))):
        obstacle = "is given a closure"
    steps = [x for x in map(step_call, _trace(tx).nodes) if x and x.name.endswith(".step")]
    stepped = (getattr(x.owners[-1](), "optimizer", x.owners[-1]()) for x in steps)
    if any(x is value for x in stepped):
        obstacle = "or its scheduler has stepped in this graph"
    if obstacle:
        leave_to_eager(f"{name}()", f"The optimizer {obstacle}.")
    owners = [scaler, value] if scaler else [value]
    return _add(tx, name, _run_step, owners, _new_rates(tx, value))


def _run_step(*given: Any) -> None:
    *scalers, optimizer, rates = given
    for index, rate in rates.items():
        optimizer.param_groups[index]["lr"] = rate
    return scalers[0].step(optimizer) if scalers else optimizer.step()


def _new_rates(tx: Any, optimizer: Optimizer) -> dict[int, Any]:
    """Those that the traced code has assigned, which Dynamo stores only after the graph has run."""
    effects, rates = tx.output.side_effects, {}
    for index, group in enumerate(optimizer.param_groups):
        if (traced := effects.id_to_variable.get(id(group))) and effects.is_modified(traced):
            for key, x in traced.items.items():
                name, source = key.vt.as_python_constant(), x.source
                if (getattr(source, "base", None), getattr(source, "index", None)) == (
                    traced.source,
                    name,
                ):
                    continue
                if name != "lr" or not isinstance(x, ConstantVariable | SymNodeVariable):
                    leave_to_eager("optimizer.step()", f"The code before it assigns its {name}.")
                rates[index] = x
    return rates


def _schedule(tx: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    value, search = _owner(scheduler, "step"), Search(may_read_constants=True)
    state = [x for f in training.functions_of(value) for x in search.value(f, "its function")]
    for item, written in tx.output.side_effects.store_attr_mutations.items():
        if isinstance(item.mutation_type, AttributeMutationExisting):
            state += written.keys() & search.reads.keys()
    if args or kwargs or state or not training.is_stock_schedule(value):
        why = f"reads {state[0]}" if state else "is given an argument, or is not PyTorch's own"
        leave_to_eager("scheduler.step()", f"The scheduler {why}.")
    return _add(tx, "scheduler.step", lambda x: x.step(), [value])


def _scaling(name: str, tx: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    value = _owner(scaler, name)
    if not training.is_between_steps(value):
        leave_to_eager(f"scaler.{name}()", "The scaler's step has begun before this graph.")
    if name == "update" and not args and not kwargs:
        return _add(tx, "scaler.update", GradScaler.update, [value])
    given = args[0].realize() if len(args) == 1 and not kwargs else None
    if name == "scale" and type(given) is TensorVariable:
        with tx.output.fake_mode:
            scaled = _fake(given) * _new_fake(tx, _fake(given), (), (), torch.float32)
        return _add(tx, "scaler.scale", GradScaler.scale, [value], given, result=scaled)
    if given is None or not given.source or _handler(vars(given).get("value"), "step") is not _step:
        leave_to_eager(f"scaler.{name}()", "It is given neither a tensor nor a stock optimizer.")
    if name == "step":
        return _step(tx, given, scaler=value)
    return _add(tx, "scaler.unscale_", GradScaler.unscale_, [value, _owner(given, "step")])


def _owner(variable: Any, method: str) -> Any:
    """Its value, which a node may hold."""
    held = weakref.ref(variable.value)
    holds = lambda x: x is held() and training.is_stock(x, method)  # noqa: E731
    sources.guard_source(variable.source, holds, f"{variable.source.name} is the same object")
    return variable.value


def _handler(value: Any, name: str) -> Callable[..., Any] | None:
    handler = None
    if type(value) in training.OPTIMIZERS:
        handler = {"step": _step, "zero_grad": _zero_optimizer}.get(name)
    elif type(value) is GradScaler and name in ("scale", "unscale_", "step", "update"):
        handler = functools.partial(_scaling, name) if value.is_enabled() else None
    elif name == "step" and isinstance(value, LRScheduler):
        handler = _schedule
    elif name == "zero_grad" and isinstance(value, nn.Module):
        handler = _zero_module if type(value).zero_grad is nn.Module.zero_grad else None
    return handler if handler and training.is_stock(value, name) else None


def _kind_shown(value: Any, name: str) -> str | None:
    """The kind of call whose effects this attribute shows."""
    if name in ("__bool__", "__len__", "__class__"):
        return None
    if isinstance(value, Optimizer):
        return {"state": "optimizer", "param_groups": "scheduler"}.get(name)
    if isinstance(value, GradScaler):
        return None if name in ("is_enabled", "_enabled") else "scaler"
    return "scheduler" if isinstance(value, LRScheduler) else None


def _attribute_of_object(get: Any, variable: Any, tx: Any, name: str) -> Any:
    value = variable.value
    if name == "zero_grad" or isinstance(value, Optimizer | LRScheduler | GradScaler):
        is_own = not tx.output.side_effects.has_pending_mutation_of_attr(variable, name)
        if variable.source and is_own and _is_on(tx) and (handler := _handler(value, name)):
            source = torch._dynamo.source.AttrSource(variable.source, name)
            return LambdaVariable(functools.partial(_call, handler, variable), source=source)
        if kind := _kind_shown(value, name):
            if _trace(tx).calls(kind):
                leave_to_eager(f"Reading {name}", f"The {kind} has changed it in this graph.")
            _trace(tx).seen.add(kind)
    return get(variable, tx, name)


def _call(handler: Any, /, *args: Any, **kwargs: Any) -> Any:
    tx: Any = InstructionTranslator.current_tx()
    return handler(tx.output.current_tx, *args, **kwargs)


_FUNCTIONS = {f: functools.partial(_clip, f) for f in (clip_grad_norm_, clip_grad_value_)}
_FUNCTIONS[torch.autograd.backward] = functools.partial(_backward)


def _wrap(wrap: Any, builder: Any, value: Any) -> Any:
    tx, source = builder.tx, builder.source
    if type(value) is types.FunctionType and value in _FUNCTIONS and _is_on(tx):
        builder.install_guards(GuardBuilder.ID_MATCH)
        return LambdaVariable(functools.partial(_call, _FUNCTIONS[value]), source=source)
    if type(value) is types.MethodType and _is_on(tx):
        owner, name, function = value.__self__, value.__name__, value.__func__
        if _handler(owner, name) and getattr(owner, name) == value:
            holds = lambda x: getattr(x, "__func__", None) is function  # noqa: E731
            sources.guard_source(source, holds, f"{source.name} is {name}")
            way = torch._dynamo.source.AttrSource(source, "__self__")
            variable = VariableTracker.build(tx, owner, way).realize()
            handler = functools.partial(_call, _handler(owner, name), variable)
            return LambdaVariable(handler, source=source)
    return wrap(builder, value)


def _set_capturable(change: Any, optimizer: Any, tx: Any) -> None:
    """Dynamo would change the real optimizer, for the sake of its own way to trace a step."""
    is_in_step = tx.f_globals.get("__name__", "").startswith("torch.optim.")
    if is_in_step or type(optimizer.value) not in training.OPTIMIZERS:
        change(optimizer, tx)


def _before_dynamos_step(check: Any, optimizer: Any, tx: Any) -> None:
    if _trace(tx).nodes:
        leave_to_eager("An optimizer's step", "It would read gradients that are yet to come.")
    _trace(tx).seen.add("grad")
    check(optimizer, tx)


def _end_graph(end: Any, output: Any, tx: Any, *rest: Any) -> Any:
    """A variable may lead straight to a part of an optimizer."""
    effects, declined = output.side_effects, _choices(tx).declined

    def traced(*parts: Any) -> list[Any]:
        return [x for part in parts if (x := effects.id_to_variable.get(id(part))) is not None]

    for name, owners in filter(None, map(step_call, _trace(tx).nodes)):
        objects, kind = [owner() for owner in owners], name.partition(".")[0]
        optimizer = getattr(objects[-1], "optimizer", objects[-1]) if objects else None
        groups = getattr(optimizer, "param_groups", [])
        read = traced(*groups) if kind == "scheduler" else []
        if groups and name.endswith(".step"):
            states = list(optimizer.state.values())  # pyright: ignore
            counts = [state["step"] for state in states if "step" in state]
            read += traced(optimizer.state, *states, *counts)  # pyright: ignore
        written = traced(*objects, groups, *(group["params"] for group in groups))
        if read or any(map(effects.is_modified, written)):
            declined[kind] = "Code in the same graph uses the optimizer's groups or state."
            _restart(tx)
    return end(output, tx, *rest)
