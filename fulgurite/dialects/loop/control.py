"""Kernels, loops and threads."""

from collections.abc import Sequence
from typing import Annotated, Any, TypeAlias

from xdsl.ir import Attribute, Block, SSAValue

from fulgurite.dialects import low
from fulgurite.dialects.loop import indices
from fulgurite.dialects.loop.indices import ZERO, Affine, LoopOp
from fulgurite.dialects.loop.types import (
    INDEX,
    ValueType,
    buffer_type,
    common_shape,
    dtype_of,
    is_side,
    value_type,
)
from fulgurite.dialects.low import Extent, LowOp
from fulgurite.dialects.prim.base import COMPUTED, NUMBERS
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.op_verifier import require_types
from fulgurite.ir.sizes import Size
from fulgurite.ir.value import Value

Types: TypeAlias = Sequence[Attribute]

# Each reduction, with the pointwise op that combines two of its terms.
COMBINERS = {"sum": "add", "amax": "maximum", "amin": "minimum"}

VALUE = low.value_of(ValueType)
REDUCTION = low.Kind('"sum", "amax" or "amin"', lambda name: name in tuple(COMBINERS))
_POSITION = low.Kind("a !loop.value<index>", lambda x: isinstance(x, SSAValue) and x.type == INDEX)
_POWER = low.Kind("a power of two", is_side)

Index: TypeAlias = Annotated[Affine, indices.ONE]
_Stops: TypeAlias = Annotated[Sequence[Affine], indices.SEVERAL]
_Reductions: TypeAlias = Annotated[Sequence[str], REDUCTION.listed]
_Values: TypeAlias = Annotated[Sequence[SSAValue], VALUE.listed]
_Position: TypeAlias = Annotated[SSAValue, _POSITION]
_Power: TypeAlias = Annotated[int | None, _POWER.optional]


def parameter_type(value: SSAValue) -> Attribute:
    """How an operand or a result of a `fusion.kernel` is passed."""
    return (buffer_type if Value(value).is_tensor else value_type)(Value(value).dtype)


def check_reducible(reduction: str, value: SSAValue) -> None:
    allowed = NUMBERS if reduction == "sum" else COMPUTED
    if dtype_of(value) not in allowed:
        raise InvalidIR(f"cannot take the {reduction} of {value.type}")


def check_numbers(*given: Affine) -> None:
    values = (value for index in given for value in indices.values_in(index))
    require(not common_shape(values), "needs single numbers, not tiles")


@low.define("loop.kernel", LoopOp, regions=1, isolated=True)
def kernel(op: LowOp) -> Types:
    """Its block takes the kernel's operands and then its results.

    It stores each element once, but for those that a scatter then reduces into.
    """
    outer = low.implemented(op)
    passed = (*outer.body.args, *outer.results)
    require_types("takes", list(map(parameter_type, passed)), op.body.arg_types)
    return ()


@low.define("loop.nest", LoopOp, regions=1)
def nest(op: LowOp, warps: _Power = None) -> Types:
    """Loops that do not depend on each other, and that one launch of threads will run."""
    _check_launch(op, [])
    return ()


@low.define("loop.spawn", LoopOp, regions=1)
def spawn(op: LowOp, count: Index, warps: _Power = None) -> Types:
    """Runs its block on `count` threads or GPU programs, and waits. Each gets its own number."""
    _check_launch(op, [INDEX])
    check_numbers(count)
    return ()


def _check_launch(op: LowOp, arguments: Types) -> None:
    require(isinstance(op.parent_op(), kernel.op_class), "stands directly in a loop.kernel")
    require_types("needs a block that takes", arguments, op.body.arg_types)


@low.define("loop.parallel", LoopOp, regions=1)
def parallel(
    op: LowOp,
    extent: Extent,
    start: Index = ZERO,
    stops: _Stops = (),
    reductions: _Reductions = (),
    tile: _Power = None,
    programs: Annotated[Size, low.EXTENT.optional] = None,
) -> Types:
    """Independent iterations, from `start` up to the least of `extent` and `stops`.

    Each yields a term for each of `reductions`. On a GPU, tiles of `tile` iterations are dealt
    out to `programs` programs.
    """
    return _check_loop(op, start, stops, reductions, ())


@low.define("loop.for", LoopOp, regions=1)
def for_(
    op: LowOp,
    extent: Extent,
    start: Index = ZERO,
    stops: _Stops = (),
    reductions: _Reductions = (),
    step: Annotated[Size, low.POSITIVE] = 1,
    carried: _Values = (),
) -> Types:
    """Like `loop.parallel`, but in order. It first yields the next values of `carried`."""
    return _check_loop(op, start, stops, reductions, carried)


def _check_loop(
    op: LowOp,
    start: Affine,
    stops: Sequence[Affine],
    reductions: Sequence[str],
    carried: Sequence[SSAValue],
) -> Types:
    check_numbers(start, *stops)
    types = [value.type for value in carried]
    require_types("needs a block that takes", [INDEX, *types], op.body.arg_types)
    given = yielded(op)
    if len(given) != len(carried) + len(reductions):
        raise InvalidIR("must yield one value for each that it carries or reduces")
    require_types("must yield", types, [value.type for value in given[: len(carried)]])
    for reduction, term in zip(reductions, given[len(carried) :], strict=True):
        require(VALUE.fits(term), "reduces only values")
        check_reducible(reduction, term)
    return [value.type for value in given]


@low.define("loop.yield", LoopOp, is_terminator=True)
def yield_(op: LowOp, values: _Values) -> Types:
    """Ends an iteration of a loop that has results."""
    require(is_loop(op.parent_op()), "ends only a loop")
    return ()


@low.define("loop.team", LoopOp, pure=True)
def team(
    op: LowOp, parts: Extent, work: Extent, least_work: Annotated[Size, low.POSITIVE]
) -> Types:
    """How many CPU threads to use: one, and one more for each `least_work`, up to `parts`."""
    require(isinstance(op.parent_op(), kernel.op_class), "stands directly in a loop.kernel")
    return [INDEX]


@low.define("loop.share", LoopOp, pure=True)
def share(op: LowOp, extent: Extent, thread: _Position, team: _Position) -> Types:
    """Where the iterations of one thread start and stop."""
    return [INDEX, INDEX]


@low.define("loop.owner", LoopOp, pure=True)
def owner(op: LowOp, variables: Annotated[Sequence[SSAValue], _POSITION.listed]) -> Types:
    """Which of the programs that share the loops of `variables` runs this iteration."""
    return [INDEX]


@low.define("loop.barrier", LoopOp)
def barrier(op: LowOp) -> Types:
    """After it, each thread of a GPU program sees what the others have stored."""
    return ()


def is_loop(op: Any) -> bool:
    return isinstance(op, LowOp) and op.operator in (parallel, for_)


def yielded(loop: LowOp) -> Sequence[SSAValue]:
    last = loop.body.last_op
    return tuple(last.operands) if isinstance(last, yield_.op_class) else ()


def extent_of(value: SSAValue) -> Size | None:
    """The bound of a loop's variable. None for any other value."""
    block = value.owner
    loop: Any = block.parent_op() if isinstance(block, Block) else None
    return loop.literals[0] if is_loop(loop) and value is loop.body.args[0] else None
