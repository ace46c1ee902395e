"""What passes tell the user about their decisions. Remarks are no part of a module's text."""

import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from fulgurite.ir.errors import Location
from fulgurite.ir.op import location_of, module_of
from fulgurite.ir.types import without_grad


@attrs.frozen
class Remark:
    # The name of the pass.
    by: str
    # The name of the op that it is about, and that op's source line.
    op: str
    place: Location | None
    message: str
    # For a remark that says why an op stays outside of kernels, `subject_of(op)`.
    unfused: Hashable = attrs.field(default=None, repr=False)


@attrs.frozen
class Matches:
    """One run of a rewrite or a pattern."""

    # The name of the pass.
    by: str
    # The source line of each match.
    places: tuple[Location | None, ...]


_MATCHES: weakref.WeakKeyDictionary[ModuleOp, list[Matches]] = weakref.WeakKeyDictionary()
_REMARKS: weakref.WeakKeyDictionary[ModuleOp, list[Remark]] = weakref.WeakKeyDictionary()
_running: ContextVar[str] = ContextVar("pass", default="")


def remark(op: Operation, message: str, *, unfused: bool = False) -> None:
    """Tell `explain()` what the running pass did with an op, or why it did nothing.

    With `unfused`, the message is the reason why the op stays outside of kernels.
    """
    subject = subject_of(op) if unfused else None
    add_remark(
        module_of(op), Remark(_running.get(), op.name, location_of(op), str(message), subject)
    )


def add_remark(module: ModuleOp, made: Remark) -> None:
    _REMARKS.setdefault(module, []).append(made)


def remarks_of(module: ModuleOp) -> Sequence[Remark]:
    return _REMARKS.get(module, ())


def note_matches(module: ModuleOp, ops: Iterable[Operation]) -> None:
    """Say what the running pass has replaced: one op for each match."""
    _MATCHES.setdefault(module, []).append(Matches(_running.get(), tuple(map(location_of, ops))))


def matches_of(module: ModuleOp) -> Sequence[Matches]:
    return _MATCHES.get(module, ())


def copy_remarks(module: ModuleOp, clone: ModuleOp) -> None:
    _REMARKS[clone], _MATCHES[clone] = list(remarks_of(module)), list(matches_of(module))


def count_matches(runs: Iterable[Matches]) -> dict[str, int]:
    counts = Counter[str]()
    for run in runs:
        counts[run.by] += len(run.places)
    return dict(counts)


def subject_of(op: Operation) -> Hashable:
    """What an op shares with the copies that later passes make of it."""
    types = map(without_grad, (*op.operand_types, *op.result_types))
    return op.name, location_of(op), *op.properties.values(), *types


@contextmanager
def remarks_by(name: str) -> Iterator[None]:
    token = _running.set(name)
    try:
        yield
    finally:
        _running.reset(token)
