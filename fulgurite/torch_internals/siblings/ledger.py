"""What Dynamo has read and changed so far, in the frame that it is tracing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import attrs
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable
from torch._dynamo.variables.base import MutationType
from torch._dynamo.variables.builder import VariableBuilder

from fulgurite.torch_internals.faithful.patching import Correction, around

_LEDGER = "fulgurite_ledger"


@attrs.define
class Ledger:
    # For each source, the object there and the variable that stands for it.
    built: dict[Any, tuple[Any, Any]] = attrs.Factory(dict)
    # The variables that the traced code has changed, once for each change.
    changed: list[Any] = attrs.Factory(list)
    # Those among them whose items it has changed, as opposed to their attributes.
    refilled: list[Any] = attrs.Factory(list)


class Moment:
    """A point in the tracing of a frame."""

    def __init__(self, output: Any) -> None:
        self._output, ledger = output, ledger_of(output)
        self._changed, self._refilled = len(ledger.changed), len(ledger.refilled)
        self._attributes = {id(x): self._attributes_of(x) for x in ledger.changed}

    def _attributes_of(self, variable: Any) -> dict[str, Any]:
        stored = self._output.side_effects.store_attr_mutations.get(variable, {})
        return {name: repr(x.value) if is_literal(x) else (id(x), x) for name, x in stored.items()}

    def changed_since(self) -> list[Any]:
        """An attribute that has been set, and then set back, counts as unchanged."""
        ledger = ledger_of(self._output)
        since = {id(x): x for x in ledger.changed[self._changed :]}
        others = (
            x for key, x in since.items() if self._attributes_of(x) != self._attributes.get(key)
        )
        return [*ledger.refilled[self._refilled :], *others]


def ledger_of(output: Any) -> Ledger:
    if _LEDGER not in vars(output):
        setattr(output, _LEDGER, Ledger())
    return getattr(output, _LEDGER)


def keeping_ledgers() -> Iterator[Correction]:
    yield around(VariableBuilder, "__call__", _build)
    yield around(SideEffects, "store_attr", _change)
    yield around(SideEffects, "mutation", _refill)


def _build(build: Any, builder: Any, value: Any) -> Any:
    source, variable = builder.source, build(builder, value)
    ledger_of(builder.tx.output).built[source] = value, variable
    return variable


def _change(change: Any, effects: Any, variable: Any, *args: Any, **kwargs: Any) -> Any:
    ledger_of(effects.output_graph_weakref()).changed.append(variable)
    return change(effects, variable, *args, **kwargs)


def _refill(change: Any, effects: Any, variable: Any) -> Any:
    ledger_of(effects.output_graph_weakref()).refilled.append(variable)
    return _change(change, effects, variable)


def is_of_the_caller(variable: Any) -> bool:
    """Whether its object was there before the frame began."""
    return type(variable.mutation_type).__name__.endswith("Existing")


def is_a(variable: Any, *kinds: type) -> bool:
    """`isinstance` would realize a lazy variable, and so guard what the code may never read."""
    return issubclass(type(variable), kinds)


def is_literal(variable: Any) -> bool:
    """Later versions have a subclass for each type, also for a user's subclass of `int`."""
    return is_a(variable, ConstantVariable) and not is_a(variable, UserDefinedObjectVariable)


@attrs.define
class Watch:
    """What some code does while it is traced. Both are by id."""

    handled: dict[int, Any] = attrs.Factory(dict)
    # The `mutation_type` of each object that it has made.
    made: dict[int, Any] = attrs.Factory(dict)


@contextlib.contextmanager
def watching() -> Iterator[Watch]:
    watch = Watch()

    def push(push: Any, tx: Any, variable: Any) -> None:
        watch.handled[id(variable)] = variable
        push(tx, variable)

    def make(make: Any, mutation_type: Any, *args: Any, **kwargs: Any) -> None:
        watch.made[id(mutation_type)] = mutation_type
        make(mutation_type, *args, **kwargs)

    with around(InstructionTranslatorBase, "push", push), around(MutationType, "__init__", make):
        yield watch
