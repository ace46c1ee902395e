"""Keeps `losses.append(...)` from compiling a frame again at every call.

Dynamo guards the length of a list as soon as it is loaded. So a number is appended only after the
graph has run, to a list that is never loaded. For anything else, a step's graph ends there.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.source import AttrSource
from torch._dynamo.symbolic_convert import InstructionTranslatorBase, tls
from torch._dynamo.variables import (
    ConstantVariable,
    LambdaVariable,
    LazyVariableTracker,
    ListVariable,
    SymNodeVariable,
    TensorVariable,
)
from torch._dynamo.variables.base import ValueMutationExisting

from fulgurite.torch_internals.faithful.patching import Correction, around, leave_to_eager
from fulgurite.torch_internals.faithful.steps.nodes import trace_of

# Dynamo's reason for such an end, and ours.
REASONS = {"step_unsupported": "The rest of the function cannot be traced, or appends to a log"}
# On a graph, the lists that are appended to. On a speculation log, that the frame reads one.
_LOGS = "fulgurite_logs"


def corrections() -> Iterator[Correction]:
    yield around(SideEffects, "mutation", _note_change)
    yield around(InstructionTranslatorBase, "_load_attr", _load_attribute)
    yield around(OutputGraph, "compile_subgraph", _end_graph)


def _load_attribute(load: Any, tx: Any, name: str) -> None:
    owner = tx.stack[-1]
    is_unread = name == "append" and type(owner) is LazyVariableTracker and not owner.is_realized()
    if not is_unread or type(owner.peek_value()) is not list or _LOGS in vars(tx.speculation_log):
        return load(tx, name)
    if owner.source is None:
        return load(tx, name)
    install_guard(owner.source.make_guard(GuardBuilder.TYPE_MATCH))
    source = AttrSource(owner.source, name)
    append = functools.partial(_append, tx.output, owner, owner.peek_value())
    tx.stack[-1] = LambdaVariable(append, source=source)
    return None


def _append(output: Any, owner: Any, log: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    is_tracked = id(log) in output.side_effects.id_to_variable
    is_outermost = output.current_tracer is output.root_tracer
    if is_tracked or not is_outermost or kwargs or len(args) != 1 or not _is_number(args[0]):
        return owner.call_method(output.current_tx, "append", list(args), kwargs)
    vars(output).setdefault(_LOGS, []).append(log)
    # Dynamo makes these calls after the graph, as it does for a `print` that may be reordered.
    method = LambdaVariable(_append, source=AttrSource(owner.source, "append"))
    output.root_tx.debug_locals.append((method, list(args)))
    return ConstantVariable.create(None)


def _is_number(x: Any) -> bool:
    return isinstance(x, SymNodeVariable) or (isinstance(x, TensorVariable) and x.ndim == 0)


def _end_graph(end: Any, output: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    if any(id(log) in output.side_effects.id_to_variable for log in vars(output).get(_LOGS, ())):
        tx.speculation_log.clear()
        setattr(tx.speculation_log, _LOGS, True)
        raise RestartAnalysis(restart_reason="the frame reads a list that it appends to")
    return end(output, tx, *args, **kwargs)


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
