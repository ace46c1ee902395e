"""Keeps the calls of a training step in the graph: backward, clipping, the optimizer and so on.

Each becomes one node that makes the real call, so the graph, run as it is, does what eager does,
also up to an error. Dynamo does not know what such a node changes. So `.grad` goes through nodes
too, and a graph break parts them from code that looks into an optimizer, a scheduler or a scaler.
Capture guards whatever the nodes depend on.
"""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._dynamo import convert_frame
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import (
    LambdaVariable,
    OptimizerVariable,
    TensorVariable,
    UserDefinedObjectVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch.amp import GradScaler
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fulgurite.torch_internals import sources, training
from fulgurite.torch_internals.faithful.patching import Correction, around, leave_to_eager
from fulgurite.torch_internals.faithful.steps import grads, optimizers
from fulgurite.torch_internals.faithful.steps.nodes import GETATTR, is_on, trace_of
from fulgurite.torch_internals.modules import DelegatingModule

# For a Program, Dynamo would take these from the model's class, and guard them in the Program's.
_OF_THE_MODEL = "parameters", "named_parameters", "buffers", "named_buffers", "zero_grad"


def corrections() -> Iterator[Correction]:
    yield around(convert_frame, "has_tensor_in_frame", _is_worth_tracing)
    yield around(VariableBuilder, "_wrap", _wrap)
    yield around(UserDefinedObjectVariable, GETATTR, _attribute_of_object)
    yield around(TensorVariable, GETATTR, grads.attribute_of_tensor)
    yield around(TensorVariable, "call_method", grads.method_of_tensor)
    yield around(SideEffects, "store_attr", grads.store_attribute)
    yield around(OptimizerVariable, "_set_capturable", optimizers.set_capturable)
    yield around(
        OptimizerVariable, "graph_break_if_pending_mutation", optimizers.before_dynamos_step
    )
    yield around(OutputGraph, "compile_and_call_fx_graph", optimizers.end_graph)


def _is_worth_tracing(has_tensor: Any, frame: Any) -> bool:
    """After a graph break at `backward()`, only the optimizer may be left."""
    return has_tensor(frame) or "step" in frame.f_code.co_names


def _handler(value: Any, name: str) -> Callable[..., Any] | None:
    handler = None
    if type(value) in training.OPTIMIZERS:
        handler = {"step": optimizers.step, "zero_grad": optimizers.zero_optimizer}.get(name)
    elif type(value) in training.SCALERS and name in ("scale", "unscale_", "step", "update"):
        handler = functools.partial(optimizers.scaling, name)
    elif name == "step" and isinstance(value, LRScheduler):
        handler = optimizers.schedule
    elif name == "zero_grad" and isinstance(value, nn.Module):
        handler = grads.zero_module if type(value).zero_grad is nn.Module.zero_grad else None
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
    if name in _OF_THE_MODEL and issubclass(type(value), DelegatingModule):
        model = UserFunctionVariable(type(value)._delegate).call_function(tx, [variable], {})
        return getattr(model.realize(), GETATTR)(tx, name)
    if name == "zero_grad" or isinstance(value, Optimizer | LRScheduler | GradScaler):
        is_own = not tx.output.side_effects.has_pending_mutation_of_attr(variable, name)
        if variable.source and is_own and is_on(tx) and (handler := _handler(value, name)):
            source = AttrSource(variable.source, name)
            return LambdaVariable(functools.partial(_call, handler, variable), source=source)
        if kind := _kind_shown(value, name):
            if trace_of(tx).calls(kind):
                leave_to_eager(f"Reading {name}", f"The {kind} has changed it in this graph.")
            trace_of(tx).seen.add(kind)
    return get(variable, tx, name)


def _call(handler: Any, /, *args: Any, **kwargs: Any) -> Any:
    tx: Any = InstructionTranslator.current_tx()
    return handler(tx.output.current_tx, *args, **kwargs)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.autograd.backward: grads.backward,
    **{f: functools.partial(grads.clip, f) for f in (clip_grad_norm_, clip_grad_value_)},
}


def _wrap(wrap: Any, builder: Any, value: Any) -> Any:
    tx, source = builder.tx, builder.source
    if type(value) is types.FunctionType and value in _FUNCTIONS and is_on(tx):
        builder.install_guards(GuardBuilder.ID_MATCH)
        return LambdaVariable(functools.partial(_call, _FUNCTIONS[value]), source=source)
    if type(value) is types.MethodType and is_on(tx):
        owner, name, function = value.__self__, value.__name__, value.__func__
        if _handler(owner, name) and getattr(owner, name) == value:
            holds = lambda x: getattr(x, "__func__", None) is function  # noqa: E731
            sources.guard_source(source, holds, f"{source.name} is {name}")
            way = AttrSource(source, "__self__")
            variable = VariableTracker.build(tx, owner, way).realize()
            handler = functools.partial(_call, _handler(owner, name), variable)
            return LambdaVariable(handler, source=source)
    return wrap(builder, value)
