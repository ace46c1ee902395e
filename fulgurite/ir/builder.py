"""Where new ops go, and where they came from."""

from collections.abc import Mapping
from contextvars import ContextVar, Token
from typing import NamedTuple, Self, TypeVar

from xdsl.dialects.builtin import LocationAttr, ModuleOp, UnitAttr, UnknownLoc
from xdsl.ir import Attribute, Block, Operation, SSAValue

from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.op import module_of
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.tags import own_attributes

# Marks the ops of a `torch.checkpoint` region that has been inlined, with the region's number.
CHECKPOINT = "torch.checkpoint"
# Marks those ops of such a region whose results a selective policy keeps.
KEPT = "torch.kept"

AnyOp = TypeVar("AnyOp", bound=Operation)
_current: ContextVar["Builder"] = ContextVar("builder")


class Provenance(NamedTuple):
    """What an op hands down to the ops that replace it."""

    location: LocationAttr = UnknownLoc()
    checkpoint: Attribute | None = None
    kept: bool = False
    own_attributes: tuple[tuple[str, Attribute], ...] = ()

    @classmethod
    def of(cls, op: Operation) -> Self:
        marks = op.attributes
        return cls(op.location, marks.get(CHECKPOINT), KEPT in marks, own_attributes(op))

    @classmethod
    def in_backward(cls, op: Operation) -> Self:
        """For what differentiates or repeats an op of forward. That is in no checkpoint."""
        return cls(op.location, own_attributes=own_attributes(op))


class Builder:
    """While entered, operators insert their ops at the end of a block or before an op."""

    def __init__(self, module: ModuleOp, place: Block | Operation) -> None:
        self.module, self.place, self.facts = module, place, ShapeEnv(module)
        self.provenance = Provenance() if isinstance(place, Block) else Provenance.of(place)
        self._tokens: list[Token[Builder]] = []

    @classmethod
    def before(cls, op: Operation) -> Self:
        """New ops go before `op`, and take its module, call stack and tags."""
        return cls(module_of(op), op)

    @classmethod
    def after(cls, op: Operation) -> Self:
        """New ops go after `op`, so they can read its results. Otherwise it is like `before`."""
        if op.next_op is None:
            raise InvalidIR(f"nothing can follow {op.name}, which is erased or ends its block")
        builder = cls(module_of(op), op.next_op)
        builder.provenance = Provenance.of(op)
        return builder

    def __enter__(self) -> Self:
        self._tokens.append(_current.set(self))
        return self

    def __exit__(self, *_: object) -> None:
        _current.reset(self._tokens.pop())

    def insert(self, op: AnyOp) -> AnyOp:
        op.location = self.provenance.location
        if self.provenance.checkpoint is not None:
            op.attributes[CHECKPOINT] = self.provenance.checkpoint
        if self.provenance.kept:
            op.attributes[KEPT] = UnitAttr()
        for name, attribute in self.provenance.own_attributes:
            op.attributes.setdefault(name, attribute)
        if isinstance(self.place, Block):
            self.place.add_op(op)
        else:
            assert self.place.parent is not None
            self.place.parent.insert_op_before(op, self.place)
        return op

    def inline(
        self, block: Block, arguments: Mapping[SSAValue, SSAValue], *, keeps_locations: bool = False
    ) -> list[SSAValue]:
        """Copy a block's ops here, and return what its terminator returns."""
        mapping = dict(arguments)
        *body, terminator = block.ops
        for op in body:
            copy = self.insert(op.clone(mapping))
            if keeps_locations:
                copy.location = op.location
        return [mapping[value] for value in terminator.operands]


def current_builder() -> Builder:
    if (builder := _current.get(None)) is None:
        raise InvalidIR("ops can be emitted only inside `with Builder.before(op):`")
    return builder


def shape_env() -> ShapeEnv:
    return current_builder().facts
