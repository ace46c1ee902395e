"""Ops of other xDSL dialects.

In a module such an op is an instance of its own class. Our passes know only `Op`, so while one
runs, each foreign op is wrapped in one. That hides the regions, and takes as further operands the
values that those use from outside. So no pass has to look into them.
"""

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, ClassVar, cast

import attrs
from xdsl.dialects import func
from xdsl.dialects.builtin import ModuleOp, StringAttr, SymbolRefAttr, UnregisteredOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import Rewriter
from xdsl.traits import IsTerminator, MemoryEffectKind, get_effects

from fulgurite.ir import calls, functions
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.literals import OPERAND, FunctionRef, LiteralAttr
from fulgurite.ir.op import Effect, Op, Parameter, is_foreign, location_of
from fulgurite.ir.operator import GRADIENTS, Operator
from fulgurite.ir.types import TensorType, has_grad, without_grad
from fulgurite.ir.value import OPERATORS


@attrs.frozen
class Original:
    """A copy of a foreign op. Equal ones compute the same from the same operands."""

    op: Operation = attrs.field(eq=False)
    # What the copy reads in place of its operands, and then of the values that it captures.
    inputs: Sequence[SSAValue] = attrs.field(eq=False)
    is_pure: bool
    key: object


class ForeignOp(Op):
    operator: ClassVar["Foreign"]  # pyright: ignore[reportIncompatibleVariableOverride]

    @property
    def original(self) -> Original:
        return super().literals[0]

    def verify_(self) -> None:
        """It is verified once it is unwrapped."""

    @property
    def literals(self) -> tuple[Any, ...]:
        return tuple(self.substitute(lambda _: OPERAND))

    def substitute(self, convert: Callable[[SSAValue], Any]) -> list[Any]:
        given = dict(zip(self.original.inputs, map(convert, self.operands), strict=True))
        return self.operator.arguments_of(self.original.op, given.__getitem__)


@attrs.frozen(eq=False, slots=False, repr=False)
class Foreign(Operator):
    """The operator of a wrapped op. Unless it is of a subclass, nothing is known about that."""

    syntax: type[Op] = ForeignOp

    def __attrs_post_init__(self) -> None:
        """The parser must not take it for the op's definition."""

    def effect_of(self, op: Op) -> Effect:
        return Effect.OBSERVABLE

    def defines(self, op: Operation) -> bool:
        return False

    def arguments_of(self, op: Operation, convert: Callable[[SSAValue], Any]) -> list[Any]:
        """Like `Op.substitute`, for an op that is not wrapped."""
        return [tuple(map(convert, (*op.operands, *captured_by(op.regions))))]

    def verify(self, op: Operation) -> None:
        """What must hold for an op that is not wrapped, beyond xDSL's own rules."""


@functools.lru_cache(maxsize=1 << 10)
def _opaque(name: str) -> Foreign:
    return Foreign(name, (Parameter("operands"),), None, variadic=True)


def name_of(op: Operation) -> str:
    return op.op_name.data if isinstance(op, UnregisteredOp) else op.name


def operator_of(op: Operation) -> Foreign:
    found = OPERATORS.get(op.name)
    return found if isinstance(found, Foreign) and found.defines(op) else _opaque(name_of(op))


def captured_by(regions: Sequence[Region]) -> list[SSAValue]:
    """The values that regions use from outside."""
    ops = [op for region in regions for op in region.walk()]
    blocks = {op.parent for op in ops}
    used = dict.fromkeys(x for op in ops for x in op.operands)
    return [
        x for x in used if (x.owner if isinstance(x.owner, Block) else x.owner.parent) not in blocks
    ]


def is_pure(op: Operation) -> bool:
    """Whether its traits, and those of the ops in its regions, rule out any effect."""
    if isinstance(op, Op):
        return op.effect is Effect.NONE
    effects = () if op.has_trait(IsTerminator, value_if_unregistered=False) else get_effects(op)
    # An op says that it allocates its results so that xDSL does not merge it with another.
    return (
        effects is not None
        and all(effect.kind is MemoryEffectKind.ALLOC and effect.value for effect in effects)
        and all(is_pure(inner) for r in op.regions for block in r.blocks for inner in block.ops)
    )


def require_gradient(op: ForeignOp) -> None:
    """For an op that a gradient reaches, and that no expansion has replaced."""
    if op.name not in GRADIENTS or not op.operator.defines(op.original.op):
        problem = "has no rule; give it fulgurite.define_op with an expansion or fulgurite.gradient"
    elif any(map(has_grad, op.operand_types[len(op.original.op.operands) :])):
        problem = (
            "uses a value with grad in a region, which its rule cannot see; make it an operand"
        )
    else:
        return
    raise InvalidIR(f"a gradient flows through {op.name}, which {problem}", location_of(op))


def symbols_named(op: Operation) -> Iterator[str]:
    """The functions and other symbols that an op or its regions refer to."""
    for inner in op.walk():
        if isinstance(inner, ForeignOp):
            yield from symbols_named(inner.original.op)
        elif isinstance(inner, Op):
            yield from (x.name for x in inner.literals if isinstance(x, FunctionRef))
        else:
            yield from _references((*inner.properties.values(), *inner.attributes.values()))


def _references(nested: Any) -> Iterator[str]:
    if isinstance(nested, SymbolRefAttr):
        yield nested.root_reference.data
    elif type(nested) in (TensorType, StringAttr):  # A function has these for each weight.
        return
    elif isinstance(nested, tuple):
        yield from (name for item in nested for name in _references(item))
    elif hasattr(nested, "values"):
        yield from _references(tuple(nested.values()))
    elif hasattr(nested, "data") or hasattr(nested, "parameters"):
        yield from _references(getattr(nested, "parameters", None) or getattr(nested, "data", ()))


def wrap(op: Operation) -> Op:
    """Put an `Op` in the place of a foreign op."""
    if isinstance(op, func.CallOp):
        return swap(op, calls.from_xdsl(op))
    captured = captured_by(op.regions)
    operands = (*op.operands, *captured)
    inputs = Block(arg_types=[x.type for x in operands]).args
    copy = op.clone(dict(zip(captured, inputs[len(op.operands) :], strict=True)))
    copy.operands = inputs[: len(op.operands)]
    key = copy if op.regions else (*op.properties.items(), None, *op.attributes.items())
    original = LiteralAttr.of((Original(copy, inputs, is_pure(op), key),))
    wrapper = operator_of(op).op_class.create(
        operands=operands, result_types=op.result_types, properties={"args": original}
    )
    swap(op, wrapper)
    wrapper.attributes = _discardable(op, True)
    return wrapper


def _discardable(op: Operation, wanted: bool) -> dict[str, Attribute]:
    """Those with a dot, which passes hand on to other ops, or else those of the op itself."""
    return {name: value for name, value in op.attributes.items() if ("." in name) == wanted}


def _unwrap(op: ForeignOp) -> None:
    original = op.original
    copy = original.op.clone(dict(zip(original.inputs, op.operands, strict=True)))
    for result, type in zip(copy.results, op.result_types, strict=True):
        Rewriter.replace_value_with_new_type(result, type)
    # `autodiff` has taken `grad` out of the function, and so it goes from the regions too.
    if not any(map(has_grad, (*op.operand_types, *op.result_types))):
        for block in copy.walk_blocks():
            values = (*block.args, *(y for inner in block.ops for y in inner.results))
            for value in (x for x in values if has_grad(x.type)):
                Rewriter.replace_value_with_new_type(value, without_grad(value.type))
    swap(op, copy).attributes |= _discardable(original.op, False)


def swap(old: Operation, new: Any) -> Any:
    """Put an op in the place of another, with its attributes, location and names."""
    new.attributes, new.location = dict(old.attributes), old.location
    for result, value in zip(old.results, new.results, strict=True):
        value.name_hint = result.name_hint
    cast(Block, old.parent).insert_op_before(new, old)
    functions.replace_op(old, new.results)
    return new


def _outermost(module: ModuleOp, wanted: Callable[[Operation], bool]) -> list[Any]:
    blocks = (function.body.block for function in functions.all_functions(module))
    return [op for block in blocks for op in functions.walk(block) if wanted(op)]


def wrap_all(module: ModuleOp, operators: Collection[Operator] | None = None) -> None:
    """Those of `operators`, or else all. The pipeline unwraps them after the running pass."""
    if operators is None or any(isinstance(each, Foreign) for each in operators):
        for op in _outermost(module, is_foreign):
            if operators is None or operator_of(op) in operators:
                wrap(op)


def _wrapped_ops(module: ModuleOp) -> list[ForeignOp]:
    # Most processes never meet a foreign op, and need not search for one.
    is_possible = ForeignOp.__subclasses__()
    return _outermost(module, lambda op: isinstance(op, ForeignOp)) if is_possible else []


def unwrap_all(module: ModuleOp) -> None:
    for op in _wrapped_ops(module):
        _unwrap(op)


def unwrap_in(block: Block) -> None:
    for op in [op for op in functions.walk(block) if isinstance(op, ForeignOp)]:
        _unwrap(op)


def wrapped(module: ModuleOp) -> ModuleOp:
    """The module, or if it has foreign ops, a copy in which they are wrapped."""
    if functions.foreign_op(module):
        wrap_all(module := module.clone())
    return module


def unwrapped(module: ModuleOp) -> ModuleOp:
    """The module, or if it has wrapped ops, a copy in which they are not."""
    if _wrapped_ops(module):
        unwrap_all(module := module.clone())
    return module
