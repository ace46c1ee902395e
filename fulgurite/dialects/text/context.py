"""The dialects that text can use: ours, those of installed packages, and some of xDSL's."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import metadata
from types import ModuleType
from typing import Self

from xdsl.context import Context
from xdsl.dialects import get_all_dialects
from xdsl.dialects.builtin import Builtin
from xdsl.dialects.func import Func
from xdsl.ir import Attribute, Dialect, Operation, TypeAttribute

from fulgurite.dialects.text import retired
from fulgurite.dialects.torch.aten import Aten, find
from fulgurite.dialects.torch.custom.definitions import Defined
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.registry import ATTRIBUTES, OURS, require_free
from fulgurite.ir.value import OPERATORS
from fulgurite.torch_internals import dispatcher

ENTRY_POINTS = "fulgurite.dialects"
ADDED: dict[str, Dialect] = {}
# The parsers of xDSL's other dialects can be made to take any amount of memory, as by a width.
_OPEN = (
    *("affine", "arith", "bufferization", "cf", "complex", "linalg", "math", "memref"),
    *("ml_program", "printf", "scf", "tensor", "test", "tosa", "ub", "vector"),
)
# PyTorch's own namespaces that do more than compute: they reach files, other processes or memory.
# Functional collectives are open: they reach only a process group that the caller has set up.
_CLOSED_NAMESPACES = {
    *("c10d", "symm_mem", "fsdp", "debugprims", "debug_mode_ops", "profiler", "export", "streams"),
    *("inductor", "_inductor_test", "static_runtime", "prim", "_native", "_test"),
}
_CLOSED_OPS = ("from_file", "_print", "_backward", "_cufft_set_plan_cache_max_size")


def register_dialect(dialect: Dialect) -> Dialect:
    """Let text use the ops and types of an xDSL dialect. It replaces an earlier one of its name."""
    if not isinstance(dialect, Dialect):
        raise TypeError(f"register_dialect takes an xdsl.ir.Dialect, got {dialect!r}")
    for part in (dialect, *dialect.operations, *dialect.attributes):
        require_free(part.name)
    ADDED[dialect.name] = dialect
    return dialect


def register_dialects_of(module: ModuleType) -> None:
    for member in vars(module).values():
        if isinstance(member, Dialect) and member not in (Builtin, Func):
            register_dialect(member)


@functools.cache
def _installed() -> dict[str, Callable[[], object]]:
    """What loads each, by its name. Nothing is imported until text names the dialect."""
    found: dict[str, Callable[[], object]] = {x: get_all_dialects()[x] for x in _OPEN}
    for entry in metadata.entry_points(group="xdsl.universe"):
        if entry.name not in ("xdsl", "fulgurite"):
            found |= getattr(_load(entry), "all_dialects", {})
    for entry in metadata.entry_points(group=ENTRY_POINTS):
        found[entry.name] = functools.partial(_load_listed, entry)
    return found


def _load(entry: metadata.EntryPoint) -> object:
    try:
        return entry.load()
    except (ImportError, AttributeError) as error:
        listed = f"{entry.value}, which is listed under {entry.group}"
        raise InvalidIR(f"cannot load {listed}: {error}") from error


def _load_listed(entry: metadata.EntryPoint) -> Dialect | None:
    """A module may also define ops for one of xDSL's dialects, or only `kernel_op`s."""
    if isinstance(loaded := _load(entry), ModuleType):
        register_dialects_of(loaded)
        stock = get_all_dialects().get(entry.name)
        return ADDED.get(entry.name) or (stock() if stock else None)
    if not isinstance(loaded, Dialect) or loaded.name != entry.name:
        raise InvalidIR(
            f"{entry.value}, which is listed under {ENTRY_POINTS}, is neither a module nor an "
            f"xDSL Dialect with the name {entry.name!r}"
        )
    return loaded


def is_closed(name: str) -> bool:
    """Whether text may not name an op, since that does more than compute tensors."""
    if not isinstance(operator := find(name), Aten):
        return False
    _, namespace, packet, _ = operator.name.split(".")
    return (
        not dispatcher.is_dispatched(operator.overload)
        or namespace in _CLOSED_NAMESPACES
        or (namespace == "aten" and packet in _CLOSED_OPS)
    )


class TorchContext(Context):
    """An xDSL context that knows every op in `torch.ops`, and loads other dialects on demand."""

    def __init__(self) -> None:
        super().__init__()
        self._asked_for = {*OURS, Builtin.name, Func.name}
        for dialect in (Builtin, Func):
            self.load_dialect(dialect)
        for attribute in ATTRIBUTES:
            self.load_attr_or_type(attribute)

    def clone(self) -> Self:
        return type(self)()

    def _load_dialect_of(self, name: str) -> None:
        if (prefix := name.partition(".")[0]) not in self._asked_for:
            self._asked_for.add(prefix)
            listed = _installed().get(prefix, lambda: None)()
            dialect = ADDED.get(prefix) or listed
            if isinstance(dialect, Dialect) and prefix not in self.registered_dialect_names:
                self.load_dialect(dialect)

    def knows_dialect_of(self, name: str) -> bool:
        """If not, its ops and types can still stand in MLIR's generic form."""
        self._load_dialect_of(name)
        prefix = name.partition(".")[0]
        return prefix in (*OURS, *self.registered_dialect_names) or any(
            known.startswith(f"{prefix}.") for known in OPERATORS
        )

    @contextmanager
    def unregistered(self, is_allowed: bool) -> Iterator[None]:
        before, self.allow_unregistered = self.allow_unregistered, is_allowed
        try:
            yield
        finally:
            self.allow_unregistered = before

    def get_optional_op(
        self, name: str, *, dialect_stack: Sequence[str] = ()
    ) -> type[Operation] | None:
        if name not in OPERATORS:
            self._load_dialect_of(name)
        if (operator := retired.OPERATORS.get(name) or find(name)) is not None:
            return operator.kind if isinstance(operator, Defined) else operator.op_class
        return super().get_optional_op(name, dialect_stack=dialect_stack)

    def get_optional_dialect(self, name: str) -> Dialect | None:
        self._load_dialect_of(name)
        return super().get_optional_dialect(name)

    def get_optional_type(self, name: str) -> type[TypeAttribute] | None:
        with self.unregistered(not self.knows_dialect_of(name)):
            return super().get_optional_type(name)

    def get_optional_attr(self, name: str) -> type[Attribute] | None:
        with self.unregistered(not self.knows_dialect_of(name)):
            return super().get_optional_attr(name)


def as_xdsl_dialect(name: str) -> Dialect:
    """One of ours, for a plain xDSL context, which needs all the ops at once."""
    names = [*OPERATORS, *retired.OPERATORS]
    if name == "torch":
        names += (f"torch.{overload}" for overload in dispatcher.operator_names())
    context, own = TorchContext(), {x for x in names if x.startswith(f"{name}.")}
    ops = {context.get_optional_op(known) for known in own if not is_closed(known)}
    return Dialect(
        name,
        [op for op in ops if op],
        [attribute for attribute in ATTRIBUTES if attribute.name.startswith(f"{name}.")],
    )
