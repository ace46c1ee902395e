"""An artifact as bytes. Its IR is in them as text, which is parsed when something asks for it."""

import functools
import pkgutil
from collections.abc import Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

from xdsl.dialects.builtin import ArrayAttr, ModuleOp
from xdsl.ir import BlockArgument, Operation, OpResult

from fulgurite.dialects.text import format_module, parse_module
from fulgurite.dialects.torch.aten import find
from fulgurite.ir import remarks
from fulgurite.ir.value import OPERATORS
from fulgurite.lowering.host.linking import Linker
from fulgurite.runtime import pickling
from fulgurite.runtime.artifact import Artifact
from fulgurite.runtime.later import Part
from fulgurite.torch_internals.fingerprints import NotStorable

_MAX_CHARACTERS = 1 << 25


# A module, in values that are equal for equal modules: its text, a table of locations, and for
# each op its row. Locations are long and much alike, so a row is a class with data or earlier rows.
Text = tuple[str, Sequence[tuple[str, Any]], Sequence[int]]


def text_of(module: ModuleOp) -> Text:
    rows: dict[tuple[str, Any], int] = {}
    known: dict[int, int] = {}

    def row(x: Any) -> int:
        if id(x) not in known:
            parts = x.data if isinstance(x, ArrayAttr) else getattr(x, "parameters", None)
            contents = x.data if parts is None else tuple(map(row, parts))
            kind = f"{type(x).__module__}:{type(x).__qualname__}"
            known[id(x)] = rows.setdefault((kind, contents), len(rows))
        return known[id(x)]

    if len(text := format_module(module, wrap=False)) > _MAX_CHARACTERS:
        raise NotStorable("its module is too large")
    locations = [row(op.location) for op in module.walk()]
    return text, list(rows), locations


def module_of(text: Text) -> ModuleOp:
    ops, table, locations = text
    made: list[Any] = []
    for name, contents in table:
        kind = pkgutil.resolve_name(name)
        parts = tuple(made[row] for row in contents) if isinstance(contents, tuple) else contents
        made.append(kind.new(parts))
    module = parse_module(ops)
    for op, row in zip(module.walk(), locations, strict=True):
        op.location = made[row]
    return module


def dumps(artifact: Artifact, earlier_remarks: int, beside: object) -> bytes:
    """A pickle of the artifact and `beside`. It leaves out the remarks of earlier passes."""
    linker: Linker = artifact.linker()
    if not all(x.is_as_stated for x in linker.launchers.values()):
        raise NotStorable("a target has refused a kernel")
    return pickling.dumps((artifact, beside), _StandIns(linker, earlier_remarks))


class _StandIns:
    """Gives a `Part` for each object of the compiler that another process can find again."""

    def __init__(self, linker: Linker, earlier_remarks: int) -> None:
        self._linker = linker
        self._positions = {op: index for index, op in enumerate(linker.loaded.walk())}
        self._loaded = module = Part(module_of, text_of(linker.loaded))
        if linker.module is not linker.loaded:
            module = Part(module_of, text_of(linker.module))
        self._ops = Part(_ops_of, self._loaded)
        self._restored = Part(
            *(_linker, module, self._loaded, self._ops),
            *map(self._by_position, (linker.launchers, linker.replayers)),
            *(linker.sources, linker.on_replay, self._remarks(earlier_remarks)),
        )

    def _by_position(self, table: Mapping[Any, Any]) -> dict[int, Any]:
        return {self._positions[op]: x for op, x in table.items()}

    def _remarks(self, earlier: int) -> list[tuple[Any, ...]]:
        """A remark that is about an unfused op names one such op."""
        made = remarks.remarks_of(self._linker.module)[earlier:]
        names = {x.op for x in made if x.unfused is not None}
        ops = (x for x in self._positions.items() if x[0].name in names)
        positions = {None: None} | {remarks.subject_of(op): index for op, index in ops}
        kept = (x for x in made if x.unfused in positions)
        return [(x.by, x.op, x.place, x.message, positions[x.unfused]) for x in kept]

    @functools.cached_property
    def _implementations(self) -> dict[int, str]:
        return {id(getattr(x, "impl", None)): name for name, x in OPERATORS.items()}

    def __call__(self, x: Any) -> Any:
        if x is self._linker or x is self._linker.loaded:
            return self._restored if x is self._linker else self._loaded
        if isinstance(x, Operation) and x in self._positions:
            return Part(list.__getitem__, self._ops, self._positions[x])
        if isinstance(x, OpResult):
            return Part(_result_of, self(x.op), x.index)
        if isinstance(x, BlockArgument):
            return Part(_argument_of, self(x.block.parent_op()), x.index)
        if isinstance(x, MethodType) and x.__self__ is self._linker:
            return Part(getattr, self._restored, x.__name__)
        if isinstance(x, FunctionType) and id(x) in self._implementations:
            return Part(_implementation, self._implementations[id(x)])
        return x


def _ops_of(module: ModuleOp) -> list[Operation]:
    return list(module.walk())


def _result_of(op: Operation, index: int) -> OpResult:
    return op.results[index]


def _argument_of(op: Operation, index: int) -> BlockArgument:
    return op.body.block.args[index]  # pyright: ignore


def _implementation(name: str) -> Any:
    return find(name).impl  # pyright: ignore


def _linker(module: ModuleOp, loaded: ModuleOp, ops: Sequence[Any], *rest: Any) -> Linker:
    *tables, sources, on_replay, stated = rest
    for *fields, position in stated:
        subject = None if position is None else remarks.subject_of(ops[position])
        remarks.add_remark(module, remarks.Remark(*fields, subject))  # pyright: ignore
    launchers, replayers = ({ops[at]: x for at, x in table.items()} for table in tables)
    return Linker(module, loaded, launchers, replayers, sources, on_replay)
