"""Leaves a Python backward to eager, unless it is fixed by the time that its forward has run.

A `Function`'s backward and a custom op's are both traced once, but eager runs them anew each time.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo._trace_wrapped_higher_order_op import ModIndex
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables.base import current_scope_id
from torch._dynamo.variables.higher_order_ops import AutogradFunctionApplyVariable
from torch._dynamo.variables.misc import AutogradFunctionContextVariable, AutogradFunctionVariable
from torch.autograd import Function
from torch.utils._pytree import tree_leaves

from fulgurite.torch_internals.custom_functions import ONCE_DIFFERENTIABLE, is_once_differentiable
from fulgurite.torch_internals.faithful.applications import apply_whole, state_behind
from fulgurite.torch_internals.faithful.patching import Correction, around, leave_to_eager
from fulgurite.torch_internals.faithful.purity import IMMUTABLE, Search, outside_state
from fulgurite.torch_internals.modes import SET_GRAD_ENABLED, in_transform
from fulgurite.torch_internals.tensors import has_python_backward

# What a backward does with these under `create_graph=True`, its trace without grad does not show.
_OF_GRAD_MODE = {"apply", "once_differentiable", "requires_grad", "grad_fn", "is_leaf"}
_OF_GRAD_MODE |= {"no_grad", "enable_grad", "set_grad_enabled", "is_grad_enabled", "inference_mode"}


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
    kind, on_ctx = function.fn_cls, dict[str, Any]()
    # Under the caller's transform, a module would be transformed without the Function's own rules.
    if tx.output.functorch_layers or tx.output.dual_level >= 0:
        leave_to_eager("A custom Function", "The program is called under a transform.")

    def whole(why: str | None) -> Any:
        """If it cannot be kept so, the graph breaks for the reason `why`, or else this is None."""
        search, state = state_behind(function, tx, [*args, *kwargs.values()])
        if state is not None and why is not None:
            leave_to_eager(f"A custom Function {why}", f"Nothing would watch its use of `{state}`.")
        return None if state else apply_whole(function, tx, args, kwargs, search)

    # By that, `create_block_mask` indexes under `vmap`. Its rules are those of its forward's op.
    if in_transform() and kind is not ModIndex:
        return whole("inside a transform")
    has_own_rules = kind.jvp is not Function.jvp or kind.vjp is not Function.vjp
    if has_own_rules and (outputs := whole(None)) is not None:
        return outputs

    def store(store: Any, effects: Any, item: Any, name: str, *args: Any, **kw: Any) -> Any:
        if isinstance(item, AutogradFunctionContextVariable):
            on_ctx[f"ctx.{name}"] = args[0]
        return store(effects, item, name, *args, **kw)

    # Dynamo comes here only if there will be a backward.
    def differentiate(trace: Any, *args: Any, **kwargs: Any) -> Any:
        search, is_once = Search(), is_once_differentiable(kind.backward)
        _require_none(search.value(kind.backward, "backward", takes_ctx=True))
        if search.names & _OF_GRAD_MODE and not is_once:
            return whole("whose backward depends on grad mode")
        with around(SideEffects, "store_attr", store):
            outputs = trace(*args, **kwargs)
        _require_none(x for name, value in on_ctx.items() for x in _state_in(value, name, search))
        if search.names & _OF_GRAD_MODE and not is_once:
            leave_to_eager("A function on ctx", "Dynamo would trace it only without grad.")
        _prepare_for_create_graph(tx.output, is_once=is_once)
        return outputs

    with around(AutogradFunctionApplyVariable, "call_function", differentiate):
        return apply(function, tx, args, kwargs)


def _prepare_for_create_graph(output: Any, *, is_once: bool) -> None:
    """Dynamo's graph of the last Function's backward switches grad off, as eager's does not."""
    nodes = reversed(output.current_tracer.graph.nodes)
    node = next(node for node in nodes if str(node.target) == "autograd_function_apply")
    if is_once:
        node.meta[ONCE_DIFFERENTIABLE] = True
        return
    body = output.nn_modules[node.args[1].target]
    switches = body.graph.find_nodes(op="call_function", target=SET_GRAD_ENABLED)
    if len(switches) > 2:
        leave_to_eager("A custom backward that switches grad mode", "So does torch.func.vjp.")
    for switch in switches:
        body.graph.erase_node(switch)
    body.recompile()


def _state_in(variable: Any, name: str, search: Search) -> Iterator[str]:
    """A container is safe only if forward made it, since its other holders may change it."""
    variable = variable.realize()
    if isinstance(variable, variables.BaseListVariable | variables.ConstDictVariable):
        is_own = getattr(variable.mutation_type, "scope", 0) > current_scope_id()
        if not (is_own or issubclass(variable.python_type(), (tuple, range))):
            yield name
        items: Any = variable.items
        for item in items.values() if isinstance(items, dict) else items:
            yield from _state_in(item, name, search)
    elif not isinstance(variable, variables.TensorVariable | variables.SymNodeVariable):
        is_constant = variable.is_python_constant()
        value = variable.as_python_constant() if is_constant else vars(variable).get("value", [])
        for leaf in tree_leaves(value) if isinstance(value, tuple) else [value]:
            if not isinstance(leaf, IMMUTABLE):
                yield from search.value(leaf, name, takes_ctx=True)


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
