"""Has Dynamo trace a layer twice, and copies the second trace for the layers that are like it.

A trace follows from the call's arguments, PyTorch's modes, the objects that it reads, and what the
frame has changed in those. A sibling gets a copy only where all of these are shown to be alike, and
then each of the first one's guards. Wherever there is doubt, Dynamo traces it as ever.
"""

import contextlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from typing import Any

import attrs
from torch import nn
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.variables.nn_module import (
    UnspecializedBuiltinNNModuleVariable,
    UnspecializedNNModuleVariable,
)

from fulgurite.torch_internals.faithful.patching import around
from fulgurite.torch_internals.modes import in_transform
from fulgurite.torch_internals.modules import own_parameters, submodules
from fulgurite.torch_internals.siblings.calls import Call, Unlike, callers
from fulgurite.torch_internals.siblings.ledger import keeping_ledgers, watching
from fulgurite.torch_internals.siblings.template import Template, Trace

_STATE = "fulgurite_siblings"
# On a speculation log, which outlasts the restarts of one frame.
_NO_COPIES = "fulgurite_no_copies"
# A module with fewer is as quick to trace as to compare.
_MIN_NODES = 8
# How often the traces of a class are examined, beyond once for each copy that has come of that.
_MAX_ATTEMPTS = 4
_PLAIN = UnspecializedNNModuleVariable, UnspecializedBuiltinNNModuleVariable


@attrs.define
class _State:
    # By `_outline`: the number of nodes that the first such call made.
    sizes: dict[Hashable, int] = attrs.Factory(dict)
    templates: defaultdict[type, list[Template]] = attrs.Factory(lambda: defaultdict(list))
    attempts: Counter[type] = attrs.Factory(Counter)
    is_watching: bool = False
    has_copies: bool = False


@contextlib.contextmanager
def copying_siblings() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for patch in keeping_ledgers():
            stack.enter_context(patch)
        stack.enter_context(around(UnspecializedNNModuleVariable, "call_function", _call))
        yield


def require_real_histories(tx: Any) -> None:
    """The fake result of a copy does not follow from its inputs, so start over without copies."""
    if _state_of(tx).has_copies:
        tx.speculation_log.clear()
        setattr(tx.speculation_log, _NO_COPIES, True)
        raise RestartAnalysis(restart_reason="autograd has to see every layer")


def _state_of(tx: Any) -> _State:
    if _STATE not in vars(tx.output):
        setattr(tx.output, _STATE, _State())
    return getattr(tx.output, _STATE)


def _call(trace: Any, module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    state, kind, output = _state_of(tx), type(module.value), tx.output
    is_plain = type(module) in _PLAIN and module.source is not None
    is_outermost = output.current_tracer is output.root_tracer and not in_transform()
    if not (is_plain and is_outermost) or state.is_watching or output.export:
        return trace(module, tx, args, kwargs)
    if (outline := _outline(tx, module.value)) not in state.sizes:
        before, result = len(output.graph.nodes), trace(module, tx, args, kwargs)
        state.sizes[outline] = len(output.graph.nodes) - before
        return result
    if state.sizes[outline] >= _MIN_NODES and not getattr(tx.speculation_log, _NO_COPIES, False):
        try:
            call = Call(tx, args, kwargs)
        except Unlike:
            return trace(module, tx, args, kwargs)
        if (result := _copy(state, module, tx, call)) is not None:
            return result
        if state.attempts[kind] < _MAX_ATTEMPTS:
            return _trace_template(trace, module, tx, args, kwargs, call)
    return trace(module, tx, args, kwargs)


def _outline(tx: Any, module: nn.Module) -> Hashable:
    """Nothing is copied inside of a template, so only a call that seems to repeat becomes one.

    A decoder of its encoder's class does not, nor does a wider stage. The layers in those do.
    """
    weights = (x for path, part in submodules(module) for _, x in own_parameters(part, path))
    return type(module), *callers(tx), *(x.shape for x in weights if type(x) is nn.Parameter)


def _copy(state: _State, module: Any, tx: Any, call: Call) -> Any:
    templates = state.templates[kind := type(module.value)]
    templates[:] = [template for template in templates if not template.is_outdated()]
    for template in reversed(templates):
        with contextlib.suppress(Unlike):
            result = template.stamp(tx, module, call)
            state.attempts[kind] -= 1
            state.has_copies = True
            return result
    return None


def _trace_template(trace: Any, module: Any, tx: Any, args: Any, kwargs: Any, call: Call) -> Any:
    state, kind, before = _state_of(tx), type(module.value), Trace(tx, call)
    state.attempts[kind] += 1
    state.is_watching = True
    try:
        with watching() as watch:
            result = trace(module, tx, args, kwargs)
    finally:
        state.is_watching = False
    with contextlib.suppress(Unlike):
        if Call(tx, args, kwargs).key == call.key:  # It has left the modes as they were.
            state.templates[kind].append(Template(tx, module, before, watch, result))
    return result
