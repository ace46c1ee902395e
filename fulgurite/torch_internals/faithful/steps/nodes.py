"""The nodes that stand for the calls of a step, and what a trace has to remember of them."""

import inspect
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import attrs
import torch
from torch import Tensor, fx
from torch._dynamo import compiled_autograd
from torch._dynamo.exc import RestartAnalysis, TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import (
    ConstantVariable,
    TensorVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import construct_tensor_variable
from torch.fx.node import map_aggregate

from fulgurite.torch_internals import sources, training
from fulgurite.torch_internals.faithful.patching import leave_to_eager
from fulgurite.torch_internals.modes import in_transform

CALL, _TRACE, ALL = "fulgurite_step_call", "fulgurite_step", "all"
GETATTR = "var_getattr" if hasattr(VariableTracker, "var_getattr") else "tp_getattro_impl"


class StepCall(NamedTuple):
    """What a node stands for, such as "optimizer.step", and on which objects."""

    name: str
    owners: Sequence[weakref.ref[Any]]


def step_call(node: fx.Node) -> StepCall | None:
    return node.meta.get(CALL)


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


def choices_of(tx: Any) -> _Choices:
    return vars(tx.speculation_log).setdefault(_TRACE, _Choices())


def trace_of(tx: Any) -> _Trace:
    return vars(tx.output).setdefault(_TRACE, _Trace())


def is_on(tx: Any) -> bool:
    is_usual = not (tx.output.export or compiled_autograd.compiled_autograd_enabled)
    return is_usual and ALL not in choices_of(tx).declined


def is_outermost(tx: Any) -> bool:
    return tx.output.current_tracer is tx.output.root_tracer and not in_transform()


def restart(tx: Any) -> NoReturn:
    tx.speculation_log.clear()
    raise RestartAnalysis(restart_reason="the calls of a training step are traced in another way")


def trace_again_in_parts(reason: str) -> NoReturn:
    """Leave the step's calls to Dynamo, which breaks the graph at them. Call in a backend."""
    tx: Any = InstructionTranslator.current_tx()
    choices_of(tx).declined[ALL] = reason
    tx.speculation_log.clear()
    raise TensorifyScalarRestartAnalysis(restart_reason=reason)


def add_node(
    tx: Any, name: str, run: Any, owners: Sequence[Any], *args: Any, result: Any = None
) -> Any:
    """A node that calls `run(*owners, *args)`. `result` is the fake of what that gives."""
    trace, choices, kind = trace_of(tx), choices_of(tx), name.partition(".")[0]
    if reason := choices.declined.get(kind):
        leave_to_eager(f"{name}()", reason)
    if not is_outermost(tx):
        leave_to_eager(f"{name}()", "It is inside of a checkpoint, a Function or a transform.")
    if kind in trace.seen and kind != "grad":
        leave_to_eager(f"{name}()", f"The code before it looks into the {kind}.")
    if "grad" in trace.seen:
        if choices.follows_grad:
            leave_to_eager(f"{name}()", "The code before it uses a .grad that is no leaf's.")
        choices.follows_grad = True
        restart(tx)
    held = [weakref.ref(owner) for owner in owners]

    def call(*given: Any) -> Any:
        return run(*(owner() for owner in held), *given)

    call.__name__ = call.__qualname__ = name.replace(".", "_")
    proxies = map_aggregate(args, lambda x: x.as_proxy() if isinstance(x, VariableTracker) else x)
    proxy = tx.output.create_proxy("call_function", call, proxies, {})
    proxy.node.meta.update({CALL: StepCall(name, held), "example_value": result})
    trace.nodes.append(proxy.node)
    if result is None:
        return ConstantVariable.create(None)
    return construct_tensor_variable(TensorVariable, tx, proxy, result, None, {})


def fake_of(x: Any) -> Any:
    node = x.as_proxy().node if isinstance(x, VariableTracker) else x
    return node and node.meta.get("example_value")


def real_inputs(tx: Any) -> dict[int, Any]:
    """The real tensor for the id of each input's fake."""
    nodes = tx.output.graph.find_nodes(op="placeholder")
    return {
        id(fake_of(x)): x.meta["grapharg"].example for x in nodes if torch.is_tensor(fake_of(x))
    }


def tensors_in(tx: Any, name: str, given: Any) -> list[Any]:
    """Those of a tensor or an iterable."""
    as_list = VariableTracker.build(tx, list).call_function
    items = [given] if isinstance(given, TensorVariable) else as_list(tx, [given], {}).items
    if not items or not all(type(x.realize()) is TensorVariable for x in items):
        leave_to_eager(f"{name}()", "It is given something other than plain tensors.")
    return [x.realize() for x in items]


def arguments_of(name: str, function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """By their names, and without those that are None."""
    try:
        named = inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError as error:
        leave_to_eager(f"{name}()", str(error))
    return {key: x for key, x in named.items() if not is_none(x)}


def is_none(x: Any) -> bool:
    return isinstance(x, ConstantVariable) and x.value is None


def constants_of(name: str, named: dict[str, Any]) -> dict[str, Any]:
    if not all(x.is_python_constant() for x in named.values()):
        leave_to_eager(f"{name}()", "It is given a number that changes, or a tensor for one.")
    return {key: x.as_python_constant() for key, x in named.items()}


def new_fake(tx: Any, like: Tensor, shape: Any, strides: Any, dtype: torch.dtype) -> Tensor:
    with tx.output.fake_mode:
        return torch.empty_strided(shape, strides, dtype=dtype, device=like.device)


def owner_of(variable: Any, method: str) -> Any:
    """Its value, which a node may hold."""
    held = weakref.ref(variable.value)
    holds = lambda x: x is held() and training.is_stock(x, method)  # noqa: E731
    sources.guard_source(variable.source, holds, f"{variable.source.name} is the same object")
    return variable.value
