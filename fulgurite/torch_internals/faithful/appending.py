"""Ends a graph before `losses.append(...)`.

Dynamo guards the length of the list as soon as it is loaded, so each call would compile all that
comes before it again. The rest of the function then runs in eager, and what that calls is compiled.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import tls
from torch._dynamo.variables import ListVariable
from torch._dynamo.variables.base import ValueMutationExisting

from fulgurite.torch_internals.faithful.patching import Correction, around, leave_to_eager
from fulgurite.torch_internals.faithful.steps.nodes import trace_of

# Dynamo's reason for such an end, and ours.
REASONS = {"step_unsupported": "The rest of the function cannot be traced, or appends to a log"}


def corrections() -> Iterator[Correction]:
    yield around(SideEffects, "mutation", _note_change)


def _note_change(note: Any, effects: Any, changed: Any) -> None:
    """After a call of `backward()` or an optimizer, a list that grows is taken for a log."""
    if type(changed) is ListVariable and isinstance(changed.mutation_type, ValueMutationExisting):
        root = tls.current_tx
        tx = root.output.current_tx
        if trace_of(root).nodes and not root.one_graph:
            stop_before_appending(tx)
            if tx is not root and _appends(tx.instructions):
                leave_to_eager("A list that grows", "Each call would compile the step again.")
    note(effects, changed)


def stop_before_appending(tx: Any) -> None:
    """Trace again up to the present statement, if that appends and is of the outermost function."""
    start = tx.current_speculation if tx is tx.output.root_tx else None
    if start and _appends(tx.instructions[start.instruction_pointer : tx.instruction_pointer]):
        start.fail_and_restart_analysis(tx.error_on_graph_break)


def _appends(instructions: Sequence[Any]) -> bool:
    lookups = (x for x in instructions if x.opname in ("LOAD_METHOD", "LOAD_ATTR"))
    return any(x.argval == "append" for x in lookups)
