"""The methods of an optimizer, its scheduler and a `GradScaler`."""

from typing import Any

import torch
from torch._dynamo.variables import (
    ConstantVariable,
    SymNodeVariable,
    TensorVariable,
)
from torch._dynamo.variables.base import AttributeMutationExisting
from torch.amp import GradScaler
from torch.optim import Optimizer

from fulgurite.torch_internals import training
from fulgurite.torch_internals.faithful.patching import leave_to_eager
from fulgurite.torch_internals.faithful.purity import Search
from fulgurite.torch_internals.faithful.steps.nodes import (
    GETATTR,
    add_node,
    arguments_of,
    choices_of,
    constants_of,
    fake_of,
    is_none,
    new_fake,
    owner_of,
    restart,
    step_call,
    trace_of,
)


def zero_optimizer(tx: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    value, name = owner_of(optimizer, "zero_grad"), "optimizer.zero_grad"
    options = constants_of(name, arguments_of(name, value.zero_grad, args, kwargs))
    return add_node(tx, name, Optimizer.zero_grad, [value], options.get("set_to_none", True))


def step(tx: Any, optimizer: Any, *args: Any, scaler: Any = None, **kwargs: Any) -> Any:
    value, name = owner_of(optimizer, "step"), "scaler.step" if scaler else "optimizer.step"
    obstacle = training.obstacle_to_step(value) or training.obstacle_in_parameters(value)
    if not all(map(is_none, (*args, *kwargs.values()))):
        obstacle = "is given a closure"
    steps = [x for x in map(step_call, trace_of(tx).nodes) if x and x.name.endswith(".step")]
    stepped = (getattr(x.owners[-1](), "optimizer", x.owners[-1]()) for x in steps)
    if any(x is value for x in stepped):
        obstacle = "or its scheduler has stepped in this graph"
    if obstacle:
        leave_to_eager(f"{name}()", f"The optimizer {obstacle}.")
    owners = [scaler, value] if scaler else [value]
    return add_node(tx, name, _run_step, owners, _new_rates(tx, value))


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


def schedule(tx: Any, scheduler: Any, *args: Any, **kwargs: Any) -> Any:
    value, search = owner_of(scheduler, "step"), Search(may_read_constants=True)
    state = [x for f in training.functions_of(value) for x in search.value(f, "its function")]
    for item, written in tx.output.side_effects.store_attr_mutations.items():
        if isinstance(item.mutation_type, AttributeMutationExisting):
            state += written.keys() & search.reads.keys()
    if args or kwargs or state or not training.is_stock_schedule(value):
        why = f"reads {state[0]}" if state else "is given an argument, or is not PyTorch's own"
        leave_to_eager("scheduler.step()", f"The scheduler {why}.")
    return add_node(tx, "scheduler.step", lambda x: x.step(), [value])


def scaling(name: str, tx: Any, scaler: Any, *args: Any, **kwargs: Any) -> Any:
    value = owner_of(scaler, name)
    if not getattr(scaler, GETATTR)(tx, "_enabled").as_python_constant():
        return _without_scaling(name, tx, getattr(value, name), args, kwargs)
    if not training.is_between_steps(value):
        leave_to_eager(f"scaler.{name}()", "The scaler's step has begun before this graph.")
    if name == "update" and not args and not kwargs:
        return add_node(tx, "scaler.update", GradScaler.update, [value])
    given = args[0].realize() if len(args) == 1 and not kwargs else None
    if name == "scale" and type(given) is TensorVariable:
        with tx.output.fake_mode:
            scaled = fake_of(given) * new_fake(tx, fake_of(given), (), (), torch.float32)
        return add_node(tx, "scaler.scale", GradScaler.scale, [value], given, result=scaled)
    optimizer = given and given.source and vars(given).get("value")
    if type(optimizer) not in training.OPTIMIZERS or not training.is_stock(optimizer, "step"):
        leave_to_eager(f"scaler.{name}()", "It is given neither a tensor nor a stock optimizer.")
    if name == "step":
        return step(tx, given, scaler=value)
    return add_node(tx, "scaler.unscale_", GradScaler.unscale_, [value, owner_of(given, "step")])


def _without_scaling(name: str, tx: Any, method: Any, args: Any, kwargs: Any) -> Any:
    """A scaler with `enabled=False`, as in a script that also runs in bfloat16."""
    named = arguments_of(f"scaler.{name}", method, args, kwargs)
    if name == "step":
        stepper = getattr(named["optimizer"].realize(), GETATTR)(tx, "step")
        return stepper.call_function(tx, [*named.get("args", ())], named.get("kwargs", {}))
    return named.get("outputs", ConstantVariable.create(None))


def set_capturable(change: Any, optimizer: Any, tx: Any) -> None:
    """Dynamo's own way to trace a step needs that flag, and on a device sets it for good."""
    if tx.f_globals.get("__name__", "").startswith("torch.optim."):
        if not all(x.is_cpu for x in training.parameters_of(optimizer.value)):
            leave_to_eager("An optimizer's step", "Dynamo would make it capturable.")
        change(optimizer, tx)


def before_dynamos_step(check: Any, optimizer: Any, tx: Any) -> None:
    if trace_of(tx).nodes:
        leave_to_eager("An optimizer's step", "It would read gradients that are yet to come.")
    trace_of(tx).seen.add("grad")
    check(optimizer, tx)


def end_graph(end: Any, output: Any, tx: Any, *rest: Any) -> Any:
    """A variable may lead straight to a part of an optimizer."""
    effects, declined = output.side_effects, choices_of(tx).declined

    def traced(*parts: Any) -> list[Any]:
        return [x for part in parts if (x := effects.id_to_variable.get(id(part))) is not None]

    for name, owners in filter(None, map(step_call, trace_of(tx).nodes)):
        objects, kind = [owner() for owner in owners], name.partition(".")[0]
        if "." not in name:
            continue
        optimizer = getattr(objects[-1], "optimizer", objects[-1])
        groups = getattr(optimizer, "param_groups", [])
        read = traced(*groups) if kind == "scheduler" else []
        if groups and name.endswith(".step"):
            states = list(optimizer.state.values())  # pyright: ignore
            counts = [state["step"] for state in states if "step" in state]
            read += traced(optimizer.state, *states, *counts)  # pyright: ignore
        written = traced(*objects, groups, *(group["params"] for group in groups))
        if read or any(map(effects.is_modified, written)):
            declined[kind] = "Code in the same graph uses the optimizer's groups or state."
            restart(tx)
    return end(output, tx, *rest)
