"""The side effects that the function of a checkpoint may have: those that it undoes itself.

Eager runs that function again in backward, with its side effects, and a graph cannot. But nobody
can tell if it leaves everything as it has found it, as a context manager does.
"""

import contextlib
import inspect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any
from unittest.mock import patch

from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import (
    CellVariable,
    ConstDictVariable,
    ListVariable,
    NewGlobalVariable,
    VariableTracker,
)
from torch._dynamo.variables.base import ValueMutationExisting, is_side_effect_safe

from fulgurite.torch_internals import sources
from fulgurite.torch_internals.faithful.patching import around, leave_to_eager

_MISSING = object()


@contextlib.contextmanager
def changes_undone(tx: Any) -> Iterator[None]:
    """Meanwhile the present region may change what is outside of it. A lasting change breaks it."""
    output, tracer = tx.output, tx.output.current_tracer
    known = output.side_effects.id_to_variable.values()
    # Dynamo may report a change to a container only afterwards.
    at_start = {x: _items(x) for x in known if _is_container(x) and x.mutation_type.is_modified}
    # What was there at first, by the owner and the attribute's name, or None for a container.
    originals: dict[tuple[Any, str | None], Sequence[Any]] = {}

    def is_watched(effects: Any, owner: Any) -> bool:
        is_refused = not effects.should_allow_side_effects_in_hop()
        is_outside = owner.mutation_type and not is_side_effect_safe(owner.mutation_type)
        return is_refused and is_outside and output.current_tracer is tracer

    def store(store: Any, effects: Any, owner: Any, name: str, *rest: Any, **named: Any) -> Any:
        if not is_watched(effects, owner):
            return store(effects, owner, name, *rest, **named)
        originals.setdefault((owner, name), [_attribute(effects, owner, name)])
        with patch.object(effects, "check_allowed_side_effect"):
            return store(effects, owner, name, *rest, **named)

    def check(check: Any, effects: Any, owner: Any) -> Any:
        if not (_is_container(owner) and is_watched(effects, owner)):
            return check(effects, owner)
        originals[owner, None] = at_start[owner] if owner in at_start else _real_items(owner)
        return True

    with (
        around(SideEffects, "store_attr", store),
        around(SideEffects, "check_allowed_side_effect", check),
    ):
        yield
    for (owner, name), old in originals.items():
        new = _items(owner) if name is None else [_attribute(output.side_effects, owner, name)]
        if len(new) != len(old) or not all(map(_is_same, new, old)):
            leave_to_eager(
                "A side effect inside of a checkpoint",
                f"It changes `{name or owner.source.name}`, as eager does again in backward.",
            )


def _is_container(x: Any) -> bool:
    is_plain = type(x) in (ListVariable, ConstDictVariable) and x.source is not None
    return is_plain and isinstance(x.mutation_type, ValueMutationExisting)


def _items(container: Any) -> list[Any]:
    if type(container) is ListVariable:
        return list(container.items)
    return [part for key, x in container.items.items() for part in (key.vt, x)]


def _real_items(container: Any) -> list[Any]:
    real = _real(container)
    return list(itertools.chain(*real.items()) if isinstance(real, dict) else real)


def _attribute(effects: Any, owner: Any, name: str) -> Any:
    """A variable, or else the real object."""
    if name in (stored := effects.store_attr_mutations.get(owner, {})):
        return stored[name]
    if isinstance(owner, CellVariable):
        return owner.pre_existing_contents
    if isinstance(owner, NewGlobalVariable):
        return sources.value_of("G").get(name, _MISSING)
    real = vars(owner).get("value")
    return getattr(real, "__dict__", {}).get(name, inspect.getattr_static(real, name, _MISSING))


def _is_same(new: Any, old: Any) -> bool:
    new, old = (x.unwrap() if _is_variable(x) else x for x in (new, old))
    if new is old:
        return True
    new, old = _real(new), _real(old)
    is_equal = type(new) is type(old) and type(new) in (int, float, str) and new == old
    return new is not _MISSING and (new is old or is_equal)


def _is_variable(item: Any) -> bool:
    """`isinstance` would realize a lazy one, and so guard what the code has never read."""
    return issubclass(type(item), VariableTracker)


def _real(item: Any) -> Any:
    if not _is_variable(item):
        return item
    if item.source is not None:
        with contextlib.suppress(NameError, NotImplementedError):  # Dynamo makes up some sources.
            return sources.value_of(item.source.name)
    return item.as_python_constant() if item.is_python_constant() else _MISSING
