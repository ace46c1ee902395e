"""Keeps `nonzero`, `.item()` and the like in the graph, unless something needs their values.

Dynamo would give up a whole frame there. So the frame is traced again instead, with a graph break
at each line whose number has turned out to be needed.
"""

import contextlib
import functools
import itertools
import logging
import operator
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import attrs
import torch
from torch._dynamo import output_graph
from torch._dynamo.exc import BackendCompilerFailed, RestartAnalysis, TensorifyScalarRestartAnalysis
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.symbolic_convert import InstructionTranslator, compare_op_handlers, tls
from torch._dynamo.variables import SymNodeVariable, TensorVariable, VariableTracker
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from fulgurite.torch_internals.faithful.appending import stop_before_appending
from fulgurite.torch_internals.faithful.patching import Correction, around, fake_of, leave_to_eager
from fulgurite.torch_internals.modes import GET_DATA, in_transform
from fulgurite.torch_internals.tracing import is_of_flow
from fulgurite.torch_internals.unbacked import CHECKS, UNDECIDED, forget_number

# A file, a line, and whether it is a branch or a loop on it that is meant.
Place = tuple[str, int, bool]

_STATE = "fulgurite_data"
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)
# Each item of a list takes ops of its own.
_MAX_LISTED = 256
# Ops on different symbols share no kernel. Hundreds of experts would take minutes to compile.
_MAX_COUNTS = 128


@attrs.define
class _State:
    """Of one attempt to trace a frame."""

    # The lines that have to break the graph. It outlasts the attempt.
    breaks: set[Place]
    # The line that has made each symbol.
    places: dict[Any, Place] = attrs.Factory(dict)
    # The symbols whose values something has asked for.
    needed: set[Any] = attrs.Factory(set)
    # The lines that call `cond` or a loop, and whether such a call is being traced.
    flows: set[Place] = attrs.Factory(set)
    is_in_flow: bool = False
    counts: int = 0
    has_read_data: bool = False
    has_seen_data_attribute: bool = False


@contextlib.contextmanager
def keeping_in_the_graph(breaks: set[Place]) -> Iterator[None]:
    """`breaks` is shared by the frames of one Program, so that each line is tried only once."""
    with contextlib.ExitStack() as stack:
        for correction in _corrections(breaks):
            stack.enter_context(correction)
        yield


def _corrections(breaks: set[Place]) -> Iterator[Correction]:
    flags = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
    yield torch._dynamo.config.patch(flags)
    yield around(InstructionTranslator, "run", functools.partial(_trace, breaks))
    yield around(torch._dynamo.utils, "run_node", _run_node)
    yield around(ShapeEnv, "_make_data_dependent_error", _note_needed)
    yield around(OutputGraph, "remove_node", _remove_node)
    yield around(OutputGraph, "compile_subgraph", _end_graph)
    yield _without_logs_of_needs()
    tests = {x: functools.partial(_is_same, compare_op_handlers[x]) for x in ("is", "is not")}
    yield patch.dict(compare_op_handlers, tests)
    yield around(output_graph, "insert_deferred_runtime_asserts", _insert_assertions)
    # Later releases find a method in this table, and not by its name.
    table = getattr(TensorVariable, "tp_methods", {})
    for name in ("item", "tolist"):
        yield around(TensorVariable, f"method_{name}", _read_numbers)
        if name in table:
            corrected = type(table[name])(getattr(TensorVariable, f"method_{name}"))
            yield patch.dict(table, {name: corrected})


@contextlib.contextmanager
def _without_logs_of_needs() -> Iterator[None]:
    """A fake tensor logs a whole traceback if an op needs a value, which here is no error."""

    def is_news(record: logging.LogRecord) -> bool:
        return not (record.exc_info and isinstance(record.exc_info[1], UNDECIDED))

    (logger := logging.getLogger(FakeTensor.__module__)).addFilter(is_news)
    try:
        yield
    finally:
        logger.removeFilter(is_news)


def _present() -> _State | None:
    tx = getattr(tls, "current_tx", None)
    return getattr(getattr(tx, "output", None), _STATE, None)


def _place_of(tx: Any, *, is_flow: bool = False) -> Place:
    return tx.f_code.co_filename, tx.lineno, is_flow


def _trace(breaks: set[Place], run: Any, tx: Any) -> Any:
    # With `fullgraph=True`, a break would be an error.
    setattr(tx.output, _STATE, state := _State(set() if tx.one_graph else breaks))
    try:
        return run(tx)
    except BackendCompilerFailed:
        raise
    except Exception as error:
        suspects = state.needed & state.places.keys()
        # A later break may have cost the whole frame, as one inside a loop does.
        if not suspects and not isinstance(error, RestartAnalysis):
            suspects = state.places.keys()
        if not _break_at(tx, state, suspects):
            raise
    raise RestartAnalysis(restart_reason="a number that depends on data is needed")


def _break_at(tx: Any, state: _State, symbols: Any, lines: Any = ()) -> bool:
    """Whether the next attempt will have a graph break that this one lacks."""
    places = {*lines, *(state.places[symbol] for symbol in symbols)} - state.breaks
    if tx.one_graph or not places:
        return False
    state.breaks |= places
    tx.speculation_log.clear()
    return True


def retrace_with_breaks(*, at_flow: bool = False) -> None:
    """Call in a backend that cannot take a graph. Returns only if no data is read in that.

    With `at_flow`, a branch or a loop counts as reading data.
    """
    state = _present()
    if state and _break_at(tls.current_tx, state, state.places, state.flows if at_flow else ()):
        # The one request to start over that Dynamo takes from a backend.
        raise TensorifyScalarRestartAnalysis(restart_reason="what depends on data stays outside")


@contextlib.contextmanager
def without_breaks() -> Iterator[None]:
    """For a branch or a loop. A graph break inside is an error, so it can only be at the call."""
    if (state := _present()) is None or state.is_in_flow:
        yield
        return
    tx = tls.current_tx.output.current_tx
    while tx is not None and is_of_flow(tx.f_code.co_filename):
        tx = tx.parent
    if tx is not None and not in_transform():
        if (place := _place_of(tx, is_flow=True)) in state.breaks:
            leave_to_eager("A branch or a loop", "The graph could not be compiled with it.")
        state.flows.add(place)
    known, state.is_in_flow = dict(state.places), True
    try:
        yield
    finally:
        state.is_in_flow = False
    state.places = known


def reads_data() -> bool:
    """Whether the graph has such an op. Dynamo may then have taken a count for more than 1."""
    return bool((state := _present()) and state.has_read_data)


def _note_needed(make: Any, env: ShapeEnv, expression: Any, *args: Any, **kwargs: Any) -> Any:
    if (state := _present()) and env is tls.current_tx.output.shape_env:
        state.needed |= expression.free_symbols
    return make(env, expression, *args, **kwargs)


def _run_node(
    run: Any, output: Any, node: torch.fx.Node, args: Any, kwargs: Any, *rest: Any
) -> Any:
    if (state := getattr(output, _STATE, None)) is None:
        return run(output, node, args, kwargs, *rest)
    state.has_seen_data_attribute |= node.target is GET_DATA
    if state.places and state.has_seen_data_attribute:
        output.fake_mode.epoch += 1  # A fake keeps its symbol after a write that bumps no version.
    known = _count_symbols(output.shape_env)
    try:
        result = run(output, node, args, kwargs, *rest)
    finally:
        # No break is possible at an op such as `cond`, whose branches may differ in size.
        made = _count_symbols(output.shape_env) - known
        if made and not isinstance(node.target, HigherOrderOperator):
            _note_new_symbols(output, state, made)
    if state.places:
        state.needed.clear()  # A shape function may ask, and then do without.
        state.counts += made > 0 and not isinstance(result, _SYMBOLIC)
        if state.counts > _MAX_COUNTS and not output.root_tx.one_graph:
            state.needed |= state.places.keys()
            _leave()
        given = _symbols_in((args, kwargs))
        if given or _symbols_in(result):
            node.meta[_STATE] = True
            _check_use(output.current_tx, state, given, result)
    return result


def _count_symbols(env: ShapeEnv) -> int:
    return env.unbacked_symint_counter + env.unbacked_symfloat_counter


def _note_new_symbols(output: Any, state: _State, count: int) -> None:
    place = _place_of(output.current_tx)
    has_to_break = place in state.breaks or (in_transform() and not output.root_tx.one_graph)
    if has_to_break and not state.is_in_flow:
        _leave()
    state.has_read_data = True
    newest = filter(free_unbacked_symbols, reversed(output.shape_env.var_to_range))
    state.places |= dict.fromkeys(itertools.islice(newest, count), place)


def _leave() -> None:
    leave_to_eager(
        "A size or number that depends on data",
        "What follows needs its value, or cannot be compiled for every value.",
    )


def _symbols_in(nested: Any) -> set[Any]:
    leaves = (x for x in tree_leaves(nested) if isinstance(x, (torch.Tensor, *_SYMBOLIC)))
    sizes = (n for x in leaves for n in (x.shape if isinstance(x, torch.Tensor) else (x,)))
    return {s for n in sizes if isinstance(n, _SYMBOLIC) for s in free_unbacked_symbols(n)}


def _check_use(tx: Any, state: _State, given: set[Any], result: Any) -> None:
    # Sympy compares as if there were no NaN.
    compares_floats = isinstance(result, bool | torch.SymBool) and not all(
        symbol.is_integer for symbol in given
    )
    # An op may now fail on its sizes, and no handler runs in the middle of a graph.
    if (compares_floats or _is_in_try(tx)) and not tx.output.root_tx.one_graph:
        state.needed |= given or _symbols_in(result)
        _leave()


def _is_in_try(tx: Any) -> bool:
    """Whether an `except` clause is around the present instruction, and not only a `with`."""
    while tx is not None:
        entry = tx.current_instruction.exn_tab_entry
        while entry is not None:
            start = tx.indexof[entry.target]
            first, *others = (x.opname for x in tx.instructions[start : start + 16])
            test = (x for x in others if not x.startswith(("LOAD_", "BUILD_TUPLE", "NOP")))
            is_bare = others[:1] == ["POP_TOP"]
            if first == "PUSH_EXC_INFO" and (is_bare or next(test, "") == "CHECK_EXC_MATCH"):
                return True
            entry = entry.target.exn_tab_entry
        tx = tx.parent
    return False


def _read_numbers(read: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    fake = tensor.as_proxy().node.meta["example_value"]
    if (state := _present()) and _place_of(tx := tls.current_tx.output.current_tx) in state.breaks:
        stop_before_appending(tx)
    count, dtype = fake.numel(), fake.dtype
    is_long = type(count) is int and count > _MAX_LISTED
    if is_long or dtype.is_complex or dtype is torch.uint64 or type(fake) is not FakeTensor:
        _leave()
    if type(tensor) is TensorVariable:
        forget_number(fake)
    return read(tensor, *args, **kwargs)


def _is_same(compare: Any, tx: Any, pair: Any, kwargs: Any) -> Any:
    """With at most one row, `contiguous()` may give the very tensor."""
    state = _present()
    if state and state.places and all(isinstance(x, TensorVariable) for x in pair):
        a, b = map(fake_of, pair)
        if a is not b and (shared := _symbols_in(a) & _symbols_in(b)):
            state.needed |= shared
            _leave()
    return compare(tx, pair, kwargs)


def _end_graph(compile: Any, output: Any, *args: Any, **kwargs: Any) -> Any:
    """A list or a total that a number is logged in changes with each call, and is guarded."""
    state = getattr(output, _STATE, None)
    if state and state.places:
        stored = _stored_symbols(output.side_effects) & state.places.keys()
        if _break_at(output.root_tx, state, stored):
            raise RestartAnalysis(restart_reason="a number that depends on data is logged")
    return compile(output, *args, **kwargs)


def _stored_symbols(effects: Any) -> set[Any]:
    """Those of the numbers that the frame has put into objects from outside."""
    found = set[Any]()

    def note(x: Any) -> None:
        if type(x) is SymNodeVariable:
            found.update(_symbols_in(x.sym_num))

    for x in effects._get_modified_vars():
        if isinstance(x.mutation_type, AttributeMutationExisting | ValueMutationExisting):
            VariableTracker.visit(note, (x, effects.store_attr_mutations.get(x)))
    return found


def _remove_node(remove: Any, output: Any, node: torch.fx.Node) -> None:
    """An unused check or division stays, since it may raise."""
    state = getattr(output, _STATE, None)
    is_float = not all(x.is_integer for x in _symbols_in(_examples_of(node))) if state else False
    may_raise = node.target in (*CHECKS, *_DIVISIONS) or is_float
    if not (output.should_exit and state and state.places and may_raise):
        remove(output, node)


def _examples_of(node: torch.fx.Node) -> list[Any]:
    return [x.meta.get("example_value") for x in node.all_input_nodes if _STATE in node.meta]


def _insert_assertions(insert: Any, *args: Any, **kwargs: Any) -> None:
    """Capture finds the same ones, and without them the graph raises eager's own errors."""
    if not reads_data():
        insert(*args, **kwargs)
