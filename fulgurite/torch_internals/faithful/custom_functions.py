"""Leaves a Python backward to eager, unless it is fixed by the time that its forward has run.

A `Function`'s backward and a custom op's are both traced once, but eager runs them anew each time.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables.base import current_scope_id
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable
from torch._dynamo.variables.misc import AutogradFunctionContextVariable, AutogradFunctionVariable
from torch.utils._pytree import tree_leaves

from fulgurite.torch_internals.faithful.patching import Correction, around, leave_to_eager
from fulgurite.torch_internals.faithful.purity import IMMUTABLE, outside_state
from fulgurite.torch_internals.modes import in_transform
from fulgurite.torch_internals.tensors import has_python_backward


def corrections() -> Iterator[Correction]:
    yield around(SideEffects, "store_attr", _store_attribute)
    yield around(AutogradFunctionVariable, "call_apply", _apply)
    yield around(torch._dynamo.utils, "run_node", _run_node)


def _store_attribute(store: Any, effects: Any, item: Any, name: str, *args: Any, **kw: Any) -> Any:
    is_context = isinstance(item, AutogradFunctionContextVariable)
    if is_context and name == "materialize_grads" and not args[0].as_python_constant():
        leave_to_eager("set_materialize_grads(False)", "Dynamo would give backward zeros for None.")
    return store(effects, item, name, *args, **kw)


def _apply(apply: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if in_transform():
        leave_to_eager("A custom Function inside a transform", "Dynamo would drop its backward.")
    on_ctx: dict[str, Any] = {}

    def store(store: Any, effects: Any, item: Any, name: str, *args: Any, **kw: Any) -> Any:
        if isinstance(item, AutogradFunctionContextVariable):
            on_ctx[f"ctx.{name}"] = args[0]
        return store(effects, item, name, *args, **kw)

    # Dynamo comes here only if there will be a backward.
    def differentiate(trace: Any, *args: Any, **kwargs: Any) -> Any:
        _require_none(outside_state(function.fn_cls.backward, "backward"))
        with around(SideEffects, "store_attr", store):
            outputs = trace(*args, **kwargs)
        _require_none(state for name, value in on_ctx.items() for state in _state_in(value, name))
        return outputs

    with around(AutogradFunctionApplyVariable, "call_function", differentiate):
        return apply(function, tx, args, kwargs)


def _state_in(variable: Any, name: str) -> Iterator[str]:
    """A container is safe only if forward made it, since its other holders may change it."""
    variable = variable.realize()
    if isinstance(variable, variables.BaseListVariable | variables.ConstDictVariable):
        is_own = getattr(variable.mutation_type, "scope", 0) > current_scope_id()
        if not (is_own or issubclass(variable.python_type(), (tuple, range))):
            yield name
        items: Any = variable.items
        for item in items.values() if isinstance(items, dict) else items:
            yield from _state_in(item, name)
    elif not isinstance(variable, variables.TensorVariable | variables.SymNodeVariable):
        is_constant = variable.is_python_constant()
        value = variable.as_python_constant() if is_constant else vars(variable).get("value", [])
        for leaf in tree_leaves(value) if isinstance(value, tuple) else [value]:
            if not isinstance(leaf, IMMUTABLE):
                yield from outside_state(leaf, name)


def _run_node(run: Any, tracer: Any, node: torch.fx.Node, *rest: Any) -> Any:
    is_op = isinstance(node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket)
    if is_op and _is_composite_in_python(node.target):
        leave_to_eager("A composite op in Python", "Nothing would guard the state that it reads.")
    result = run(tracer, node, *rest)
    for y in tree_leaves(result) if is_op else ():
        if isinstance(y, torch.Tensor) and has_python_backward(y):
            # Dynamo has not seen this forward either, so it guards nothing that goes onto ctx.
            function = y.grad_fn._forward_cls  # pyright: ignore
            for name in ("backward", "forward", "setup_context"):
                _require_none(outside_state(getattr(function, name), name))
    return result


def _is_composite_in_python(op: Any) -> bool:
    """PyTorch keeps only the names of such kernels, so their code cannot be inspected."""
    namespace, name = str(op).split(".")[:2]
    if namespace in ("aten", "prims", "c10d_functional"):
        return False
    kernel = re.compile(rf"{namespace}/{name}(\.\w+)?/(CompositeImplicitAutograd)?")
    return any(map(kernel.fullmatch, torch.library._impls))


def _require_none(names: Iterable[str]) -> None:
    for name in names:
        leave_to_eager(
            "A custom backward reads outside state",
            f"`{name}` may change between forward and backward; "
            "to compile it, pass the value as an argument and put it on ctx.",
        )
