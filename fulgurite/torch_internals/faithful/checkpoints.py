"""`torch.utils.checkpoint`: which side effects its function may have, and the reentrant kind.

Eager runs the function again in backward, with its side effects, and a graph cannot. But nobody can
tell if it only sets an attribute or a variable and sets that back, as a context manager does.
"""

from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import (
    CellVariable,
    NewGlobalVariable,
    TensorVariable,
    TupleVariable,
    VariableTracker,
)
from torch._dynamo.variables.base import is_side_effect_safe
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable

from fulgurite.torch_internals import sources
from fulgurite.torch_internals.faithful.patching import Correction, around, leave_to_eager

_REENTRANT = "A checkpoint with use_reentrant=True"
_MISSING = object()


def corrections() -> Iterator[Correction]:
    yield around(CheckpointHigherOrderVariable, "_call_function", _checkpoint)


def _checkpoint(trace: Any, checkpoint: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    choice = kwargs.get("use_reentrant")
    is_reentrant = choice is None or choice.as_python_constant() in (None, True)
    is_reentrant &= torch.is_grad_enabled()
    if is_reentrant and not any(map(_requires_grad, args[1:])):
        leave_to_eager(_REENTRANT, "No argument requires grad, so it gives no gradient at all.")
    result, *_ = trace(checkpoint, tx, [_Body(args[0]), *args[1:]], kwargs).items
    if is_reentrant and not _is_differentiated_whole(result.realize()):
        leave_to_eager(_REENTRANT, "It gives grad to each float tensor in a tuple, and no other.")
    return result


def _requires_grad(item: Any) -> bool:
    return isinstance(item, TensorVariable) and _fake(item).requires_grad


def _fake(tensor: Any) -> Any:
    return tensor.as_proxy().node.meta["example_value"]


def _is_differentiated_whole(result: Any) -> bool:
    """Whether a custom Function with this result would give grad to those tensors that have it."""
    items = result.items if type(result) is TupleVariable else [result]
    tensors = [x.realize() for x in items if isinstance(x, TensorVariable)]
    nested: list[Any] = []
    VariableTracker.visit(nested.append, [x for x in items if not isinstance(x, TensorVariable)])
    floats = (x for x in map(_fake, tensors) if x.is_floating_point() or x.is_complex())
    has_nested = any(_requires_grad(x) for x in nested if x.is_realized())
    return all(x.requires_grad for x in floats) and not has_nested


class _Body(VariableTracker):
    """The function of a checkpoint. It also returns all that its new backward hooks need."""

    def __init__(self, function: Any) -> None:
        super().__init__()
        self._function = function

    def call_function(self, tx: Any, args: Any, kwargs: Any) -> Any:
        effects, tracer = tx.output.side_effects, tx.output.current_tracer
        earlier = {id(call): call for call in effects.tensor_hooks.values()}
        # For each owner and name, what was there when the checkpoint began.
        originals: dict[tuple[Any, str], Any] = {}

        def store(store: Any, effects: Any, owner: Any, name: str, *rest: Any, **named: Any) -> Any:
            is_foreign = not is_side_effect_safe(owner.mutation_type)
            is_allowed = effects.should_allow_side_effects_in_hop()
            if is_allowed or not is_foreign or tx.output.current_tracer is not tracer:
                return store(effects, owner, name, *rest, **named)
            originals.setdefault((owner, name), _held_by(effects, owner, name))
            with patch.object(effects, "check_allowed_side_effect"):
                return store(effects, owner, name, *rest, **named)

        with around(SideEffects, "store_attr", store):
            result = self._function.call_function(tx, args, kwargs)
        effects = tx.output.side_effects
        for (owner, name), original in originals.items():
            if not _is_same(_held_by(effects, owner, name), original):
                leave_to_eager(
                    "A side effect inside of a checkpoint",
                    f"It changes `{name}` for good, and eager would do so again in backward.",
                )
        new = (call[1] for call in effects.tensor_hooks.values() if id(call) not in earlier)
        return TupleVariable([result, *_made_inside(tx, list(new))])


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


def _held_by(effects: Any, owner: Any, name: str) -> Any:
    """A variable, or else the real object."""
    if name in (stored := effects.store_attr_mutations.get(owner, {})):
        return stored[name]
    if isinstance(owner, CellVariable):
        return owner.pre_existing_contents
    if isinstance(owner, NewGlobalVariable):
        return sources.value_of("G").get(name, _MISSING)
    real = vars(owner).get("value")
    return getattr(real, "__dict__", {}).get(name, _MISSING)


def _is_same(new: Any, old: Any) -> bool:
    new, old = (x.unwrap() if isinstance(x, VariableTracker) else x for x in (new, old))
    if new is old:
        return True
    new, old = _real(new), _real(old)
    is_equal = type(new) is type(old) and type(new) in (int, float, str) and new == old
    return new is not _MISSING and (new is old or is_equal)


def _real(item: Any) -> Any:
    if not issubclass(type(item), VariableTracker):
        return item
    if item.source is not None:
        return sources.value_of(item.source.name)
    return item.as_python_constant() if item.is_python_constant() else _MISSING
