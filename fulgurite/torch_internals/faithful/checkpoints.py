"""`torch.utils.checkpoint`: the side effects and hooks of its function, and the reentrant kind."""

from collections.abc import Iterator
from typing import Any

import torch
from torch._dynamo.variables import TensorVariable, TupleVariable, VariableTracker
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable

from fulgurite.torch_internals.faithful.patching import (
    Correction,
    around,
    fake_of,
    leave_to_eager,
    requires_grad,
)
from fulgurite.torch_internals.faithful.undone import changes_undone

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
    return result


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
