"""What the dialects inside of kernels share: how their ops are defined, built and verified.

Printers turn these ops' arguments into source code, so each parameter has a strict kind.
"""

import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, NamedTuple, TypeAlias

import attrs
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue

from fulgurite.dialects import fusion
from fulgurite.ir import sizes
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.literals import OPERAND, LiteralAttr
from fulgurite.ir.nodes import is_ssa, listed
from fulgurite.ir.op import Effect, Op, fill, location_of
from fulgurite.ir.op_verifier import require_types, verifier
from fulgurite.ir.operator import Operator, Rule, parameters_of


class Kind(NamedTuple):
    """What a parameter takes. A rule states it as in `extent: Annotated[Size, kind]`."""

    description: str
    fits: Callable[[Any], bool]

    @property
    def listed(self) -> "Kind":
        return Kind(
            f"a list, each item {self.description}",
            lambda items: type(items) is tuple and all(map(self.fits, items)),
        )

    @property
    def optional(self) -> "Kind":
        return Kind(f"{self.description}, or none", lambda x: x is None or self.fits(x))


def value_of(cls: type[Attribute]) -> Kind:
    return Kind(f"a !{cls.name}", lambda x: is_ssa(x) and isinstance(x.type, cls))


def whole_from(least: int) -> Kind:
    return Kind(
        "a size" if least < 0 else f"a size of at least {least}",
        lambda x: least <= x < 1 << 63 if type(x) is int else sizes.is_symbolic(x),
    )


SIZE, EXTENT, POSITIVE = map(whole_from, (1 - (1 << 63), 0, 1))
NUMBER = Kind(
    "a number of at most 64 bits",
    lambda x: type(x) in (bool, float) or (type(x) is int and x.bit_length() <= 64),
)
Extent: TypeAlias = Annotated[sizes.Size, EXTENT]


class LowOp(Op):
    operator: ClassVar["LowOperator"]  # pyright: ignore[reportIncompatibleVariableOverride]

    @property
    def args(self) -> list[Any]:
        """One entry a parameter, with the SSA value wherever an operand goes."""
        return fill(self.literals, iter(self.operands))

    def arg(self, name: str) -> Any:
        return self.args[self.operator.positions[name]]

    @property
    def body(self) -> Block:
        return self.regions[0].block

    def update(self, **changes: Any) -> None:
        names = (parameter.name for parameter in self.operator.parameters)
        arguments = [changes.get(name, old) for name, old in zip(names, self.args, strict=True)]
        operands: list[SSAValue] = []
        self.properties["args"] = LiteralAttr.of(_encode(arguments, operands))
        self.operands = operands


@attrs.frozen(eq=False, slots=False, repr=False)
class LowOperator(Operator):
    kinds: Sequence[Kind] = attrs.field(kw_only=True)
    description: str = attrs.field(kw_only=True)

    def build(
        self,
        *positional: Any,
        types: Sequence[Attribute] = (),
        body: Block | None = None,
        **named: Any,
    ) -> LowOp:
        """A detached op. Its arguments hold SSA values."""
        operands: list[SSAValue] = []
        literals = LiteralAttr.of(_encode(self.bind(positional, named), operands))
        op = self.op_class.create(
            operands=operands,
            result_types=types,
            properties={"args": literals},
            regions=() if body is None else (Region(body),),
        )
        return typing.cast(LowOp, op)


def _encode(argument: Any, operands: list[SSAValue]) -> Any:
    if isinstance(argument, (list, tuple)):
        return tuple([_encode(item, operands) for item in argument])
    if is_ssa(argument):
        operands.append(argument)
        return OPERAND
    return argument


def define(
    name: str, syntax: type[LowOp] = LowOp, *, pure: bool = False, **options: Any
) -> Callable[[Rule], LowOperator]:
    """Define an op by `rule(op, *arguments)`, which raises `InvalidIR` or returns the result types.

    The rule is called only with arguments of the kinds that its annotations state.
    """

    def from_rule(rule: Rule) -> LowOperator:
        annotated = list(inspect.signature(rule).parameters.values())[1:]
        operator = LowOperator(
            name,
            parameters_of(rule)[1:],
            None,
            effect=Effect.NONE if pure else Effect.OBSERVABLE,
            kinds=[parameter.annotation.__metadata__[0] for parameter in annotated],
            description=inspect.getdoc(rule) or "",
            syntax=syntax,
            **{"isolated": False, **options},
        )

        @verifier(operator)
        def _(op: Any, module: ModuleOp) -> None:
            if type(op.parent_op()) is FuncOp:
                raise InvalidIR(f"{name} stands only in a kernel")
            arguments = op.args
            for parameter, kind, given in zip(annotated, operator.kinds, arguments, strict=True):
                if not kind.fits(given):
                    raise InvalidIR(f"'{parameter.name}' of {name} must be {kind.description}")
            try:
                types = tuple(rule(op, *arguments))
            except InvalidIR as error:
                raise InvalidIR(f"{name} {error}") from None
            require_types(f"{name} gives", types, op.result_types)

        return operator

    return from_rule


def stated(op: Op, cls: type[Attribute]) -> Any:
    """The type of the one result of an op whose arguments do not imply it."""
    require(len(op.results) == 1 and isinstance(op.results[0].type, cls), f"gives a !{cls.name}")
    return op.results[0].type


def implemented(op: Op) -> fusion.Kernel:
    """The kernel whose implementation an op is."""
    parent = op.parent_op()
    if not isinstance(parent, fusion.kernel.op_class):
        raise InvalidIR("stands only in the second block of a fusion.kernel")
    return fusion.Kernel(parent)


def implementation(kernel: fusion.Kernel, operator: LowOperator) -> LowOp:
    op = kernel.implementation
    if not isinstance(op, LowOp) or op.operator is not operator:
        message = f"@{kernel.name} needs a {operator.name} at the stage {kernel.stage!r}"
        raise InvalidIR(message, location_of(kernel.op))
    return op


def ops_in(block: Block) -> list[LowOp]:
    """A copy of the list, so the block may change meanwhile."""
    ops = listed(block)
    for op in ops:
        if not isinstance(op, LowOp):
            raise unsupported(op, "an op of another dialect")
    return ops  # pyright: ignore[reportReturnType]


def walk(op: LowOp) -> Iterator[LowOp]:
    """The ops inside of an op, at any depth and in order."""
    for inner in ops_in(op.body) if op.regions else ():
        yield inner
        if inner.regions:
            yield from walk(inner)


def parents(op: Operation) -> Iterator[LowOp]:
    """From the inside out."""
    parent = op.parent_op()
    while isinstance(parent, LowOp):
        yield parent
        parent = parent.parent_op()


def unsupported(op: Operation, what: str) -> InvalidIR:
    """For valid IR that a target's pass or printer cannot take."""
    return InvalidIR(f"{op.name}: the kernel's target does not support {what}", location_of(op))
