"""`torch.utils.checkpoint`: the side effects and hooks of its function, and the reentrant kind."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.variables import TensorVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor

from fulgurite.torch_internals.checkpoints import joined
from fulgurite.torch_internals.custom_functions import APPLIES
from fulgurite.torch_internals.faithful.patching import (
    Correction,
    around,
    fake_of,
    leave_to_eager,
    requires_grad,
)
from fulgurite.torch_internals.faithful.undone import changes_undone
from fulgurite.torch_internals.gradients import storage_of

_REENTRANT = "A checkpoint with use_reentrant=True"


def corrections() -> Iterator[Correction]:
    yield around(CheckpointHigherOrderVariable, "_call_function", _checkpoint)


def _checkpoint(trace: Any, checkpoint: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    choice = kwargs.get("use_reentrant")
    is_reentrant = choice is None or choice.as_python_constant() in (None, True)
    is_reentrant &= torch.is_grad_enabled()
    if is_reentrant and not any(map(requires_grad, args[1:])):
        leave_to_eager(_REENTRANT, "No argument requires grad, so it gives no gradient at all.")
    result, *_ = trace(checkpoint, tx, [_Body(args[0]), *args[1:]], kwargs).items
    if is_reentrant and not _is_differentiated_whole(result.realize()):
        leave_to_eager(_REENTRANT, "It gives grad to each float tensor in a tuple, and no other.")
    return _as_one_node(tx, result.realize()) if is_reentrant else result


def _as_one_node(tx: Any, result: Any) -> Any:
    """A result that is not used gets zeros, and so does all that only it depends on."""
    items = [x.realize() for x in result.items] if type(result) is TupleVariable else []
    tracked = {id(fake_of(x)): x for x in items if requires_grad(x)}
    if len(tracked) < 2:
        return result
    nodes = reversed(tx.output.current_tracer.graph.nodes)
    call = next(x for x in nodes if isinstance(x.target, HigherOrderOperator))
    inputs = (x.meta.get("example_value") for x in call.all_input_nodes)
    results = {id(y): y for y in (fake_of(x) for x in items if isinstance(x, TensorVariable))}
    sharers = Counter(storage_of(x) for x in (*inputs, *results.values()) if type(x) is FakeTensor)
    with tx.output.fake_mode:
        are_own = [
            sharers[storage_of(x)] == 1 and str(torch.empty_like(x).stride()) == str(x.stride())
            for x in map(results.__getitem__, tracked)
        ]
    proxies = [x.as_proxy() for x in tracked.values()]
    proxy = tx.output.create_proxy("call_function", joined, (tuple(are_own), *proxies), {})
    proxy.node.meta[APPLIES] = True
    made: Any = wrap_fx_proxy(tx, proxy)
    new = dict(zip(tracked, made.items, strict=True))
    return TupleVariable([new[id(fake_of(x))] if requires_grad(x) else x for x in items])


def _is_differentiated_whole(result: Any) -> bool:
    """Whether a custom Function with this result would give grad to those tensors that have it."""
    items = result.items if type(result) is TupleVariable else [result]
    tensors = [x.realize() for x in items if isinstance(x, TensorVariable)]
    nested: list[Any] = []
    VariableTracker.visit(nested.append, [x for x in items if not isinstance(x, TensorVariable)])
    floats = (x for x in map(fake_of, tensors) if x.is_floating_point() or x.is_complex())
    has_nested = any(requires_grad(x) for x in nested if x.is_realized())
    return all(x.requires_grad for x in floats) and not has_nested


class _Body(VariableTracker):
    """The function of a checkpoint. It also returns all that its new backward hooks need."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self._function = function

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        earlier = {id(call): call for call in tx.output.side_effects.tensor_hooks.values()}
        with changes_undone(tx):
            result = self._function.call_function(tx, args, kwargs)
        calls = tx.output.side_effects.tensor_hooks.values()
        new = [arguments for call in calls if id(call) not in earlier for arguments in call[1]]
        return TupleVariable([result, *_made_inside(tx, new)])


def _made_inside(tx: Any, variables: Any) -> list[Any]:
    """The tensors and sizes of the present region that the variables or their closures hold."""
    stored, found = tx.output.side_effects.store_attr_mutations, list[Any]()
    waiting, seen = [variables], dict[int, Any]()

    def note(variable: Any) -> None:
        waiting.append(stored.get(variable, {}))
        if getattr(vars(variable).get("proxy"), "tracer", None) is tx.output.current_tracer:
            found.append(variable)

    while waiting:
        VariableTracker.visit(note, waiting.pop(), seen)
    return found
