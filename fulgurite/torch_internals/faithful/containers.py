"""Python's containers: a bounded deque, the order of a set, and the keys of a dict."""

import numbers
import os
from collections import deque
from collections.abc import Iterator
from typing import Any

from torch._dynamo import polyfills, symbolic_convert
from torch._dynamo.guards import install_guard
from torch._dynamo.variables import ConstDictVariable, SetVariable, UserDefinedObjectVariable
from torch._dynamo.variables.builder import VariableBuilder
from torch._dynamo.variables.lists import DequeVariable, ListVariable
from torch.utils._pytree import tree_leaves

from fulgurite.torch_internals.faithful.patching import (
    Correction,
    add_guard,
    around,
    leave_to_eager,
)

# The slots in the smallest table of a set. A number below this is in its own slot in any table.
_SLOTS = 8
_ANY_SET: Any = next(kind for kind in SetVariable.__mro__[::-1] if "Set" in kind.__name__)


def corrections() -> Iterator[Correction]:
    yield around(DequeVariable, "__init__", _make_deque)
    yield around(VariableBuilder, "_wrap", _wrap)
    yield around(ConstDictVariable, "getitem_const_raise_exception_if_absent", _look_up)
    # Dynamo guards no global of the standard library, but `os.getenv` reads one that changes.
    yield around(
        symbolic_convert, "is_stdlib", lambda ask, module: module is not os and ask(module)
    )
    # Releases differ in the class and the methods by which a set is iterated.
    for name in ("unpack_var_sequence", "tp_iter_impl"):
        if hasattr(_ANY_SET, name):
            yield around(_ANY_SET, name, _iterate)
    if hasattr(UserDefinedObjectVariable, "is_python_equal"):
        yield around(UserDefinedObjectVariable, "is_python_equal", _compare_keys)
    yield around(SetVariable, "call_method", _call_set)
    yield around(ListVariable, "call_method", _call_list)


def _make_deque(initialize: Any, made: Any, items: Any, maxlen: Any = None, **kw: Any) -> None:
    initialize(made, items, maxlen, **kw)
    # PyTorch's own code makes such a deque to exhaust an iterator, and drops it.
    maker = symbolic_convert.InstructionTranslator.current_tx().output.current_tx
    if not maker.f_globals.get("__name__", "").startswith("torch."):
        _require_unbounded(made.maxlen.as_python_constant())


def _wrap(wrap: Any, builder: Any, value: Any) -> Any:
    def unbounded(guards: Any, guard: Any) -> None:
        manager, text = guards.get_guard_manager(guard), f"{guard.name}.maxlen is None"
        add_guard(manager, lambda x: getattr(x, "maxlen", None) is None, text)

    if type(value) is deque:
        _require_unbounded(value.maxlen)
        install_guard(builder.source.make_guard(unbounded))
    return wrap(builder, value)


def _require_unbounded(maxlen: int | None) -> None:
    if maxlen is not None:
        leave_to_eager("A deque with maxlen", "Dynamo would let it grow beyond that.")


def _look_up(look_up: Any, table: Any, tx: Any, key: Any) -> Any:
    """Dynamo guards `in`, but not a `KeyError`, which is how `os.environ.get` finds its default."""
    if table.source is not None and key not in table:
        ConstDictVariable.call_method(table, tx, "__contains__", [key], {})
    return look_up(table, tx, key)


def _compare_keys(compare: Any, key: Any, other: Any) -> bool:
    """Dynamo asks only of keys with equal hashes."""
    if not (is_equal := compare(key, other)) and hasattr(type(key.value).__eq__, "__code__"):
        leave_to_eager("A key with its own __eq__", "Dynamo would compare it by its identity.")
    return is_equal


def _iterate(iterate: Any, items: Any, tx: Any) -> Any:
    _put_in_order(items, tx)
    return iterate(items, tx)


def _call_set(call: Any, items: Any, tx: Any, name: str, *args: Any) -> Any:
    if name == "pop" and len(items.items) > 1:
        leave_to_eager("set.pop()", "Dynamo would take another item than Python does.")
    if name == "__iter__":
        _put_in_order(items, tx)
    return call(items, tx, name, *args)


def _call_list(call: Any, items: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
    if name == "extend" and args and isinstance(args[0], _ANY_SET):
        _put_in_order(args[0].realize(), tx)
    return call(items, tx, name, args, kwargs)


def _put_in_order(items: Any, tx: Any) -> None:
    """Dynamo keeps a set in the order of insertion, and Python in that of its hash table."""
    # Dynamo's own code iterates in order to take a union, say, where order does not show.
    is_polyfill = tx.f_globals is vars(polyfills) and tx.f_code.co_name.startswith("set_")
    if is_polyfill or len(items.items) < 2 or items.python_type() not in (set, frozenset):
        return
    if not all(key.vt.is_python_constant() for key in items.items):
        return  # Objects are hashed by their addresses, so eager has no one order either.
    keys = {key.vt.as_python_constant(): key for key in items.items}
    if all(type(key) is int and 0 <= key < max(_SLOTS, len(keys)) for key in keys):
        order = sorted(keys)
    elif all(isinstance(leaf, numbers.Number) for leaf in tree_leaves([*keys])):
        leave_to_eager("The order of a set", "It depends on the set's history, which Dynamo drops.")
    else:
        is_as_found = items.source is not None and not tx.output.side_effects.is_modified(items)
        order = keys if is_as_found else set(iter(keys))
    items.items = {keys[key]: items.items[keys[key]] for key in order}
