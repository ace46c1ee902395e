"""`torch.define`, which gives a symbol a value that depends on data, and the order that it needs.

A symbol is no SSA value. So an op that mentions one does not show by its operands that it has to
follow the definition.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Block, Operation

from fulgurite.ir import functions, sizes
from fulgurite.ir.errors import InvalidIR, require
from fulgurite.ir.literals import FunctionRef, Literal, LiteralAttr
from fulgurite.ir.op import Effect, Op, location_of, module_of
from fulgurite.ir.operator import operator
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import ScalarType, TensorType
from fulgurite.ir.value import Value, is_tensor


@operator("torch.define", effect=Effect.OBSERVABLE)
def define(symbol: Size, source: Value, dim: int | None = None) -> Sequence[Attribute]:
    """Gives a symbol such as `d0` the value of a scalar, or a tensor's size in `dim`.

    It raises unless the module's assumptions on that symbol and earlier ones then hold.
    """
    is_symbol = sizes.is_symbolic(symbol) and symbol.is_Symbol
    require(is_symbol and sizes.depends_on_data(symbol), f"needs d0, m0 or r0, got {symbol}")
    if is_tensor(source):
        fits = type(dim) is int and 0 <= dim < source.ndim and source.shape[dim] == symbol
        require(fits and symbol.name[0] == "d", f"needs a dimension of {source} of size {symbol}")
    else:
        is_scalar = isinstance(source, Value) and isinstance(source.ssa.type, ScalarType)
        dtypes = (torch.float64,) if sizes.is_float(symbol.name) else (torch.int64, torch.bool)
        fits = is_scalar and source.dtype in dtypes and dim is None
        require(fits, f"needs a symbolic scalar of the kind of {symbol}, got {source}")
    return ()


def has_definitions(module: ModuleOp) -> bool:
    return any(op.operator is define for op in functions.bodies(module))


def checked_by(op: Op) -> list[Size]:
    """The assumptions that a `torch.define` checks: those in which its symbol is the last."""
    name = op.literals[0].name
    return [x for x in ShapeEnv(module_of(op)).assumptions if last_symbol(x) == name]


def last_symbol(condition: Size) -> str | None:
    return max(sizes.data_symbols_in(condition), key=lambda name: int(name[1:]), default=None)


def gives_a_size(op: Operation) -> bool:
    """Whether a symbol takes its value from one of the op's results, as from `nonzero`'s."""
    return bool(_sizes_given_by(op))


def _sizes_given_by(op: Operation) -> set[str]:
    tensors = (y for y in op.results if isinstance(y.type, TensorType) and _in_type(y.type))
    users = (user for y in tensors for user in functions.users(y))
    return {user.literals[0].name for user in users if _is_define(user)}  # pyright: ignore


def _is_define(op: Operation) -> bool:
    return isinstance(op, Op) and op.operator is define


@functools.lru_cache(maxsize=1 << 12)
def _in_type(type: TensorType) -> frozenset[str]:
    return sizes.data_symbols_in(type.shape)


@functools.lru_cache(maxsize=1 << 12)
def _in_literal(literal: Literal) -> frozenset[str]:
    return sizes.data_symbols_in(literal.value)


class _Step(NamedTuple):
    op: Operation
    reads: frozenset[str]
    defines: str | None


def _steps(op: Operation, callees: dict[str, FuncOp]) -> Iterator[_Step]:
    """What an op does with the symbols, in its regions and callees too, in the order of a run."""
    if isinstance(op, Op):
        named = (callees.get(x.name) for x in op.literals if isinstance(x, FunctionRef))
        regions = [*op.regions, *(func.body for func in named if func is not None)]
        for inner in (inner for region in regions for inner in region.block.ops):
            yield from _steps(inner, callees)
    types = (x for x in (*op.operand_types, *op.result_types) if isinstance(x, TensorType))
    stated = (x.data for x in (op.properties | op.attributes).values() if type(x) is LiteralAttr)
    reads = frozenset[str]().union(*map(_in_literal, stated), *map(_in_type, types))
    if isinstance(op, Op) and op.operator is define:
        name = op.literals[0].name
        yield _Step(op, (reads | sizes.data_symbols_in(checked_by(op))) - {name}, name)
    elif reads and op.name != "mem.free":
        yield _Step(op, reads - _sizes_given_by(op), None)


def _callees(module: ModuleOp) -> dict[str, FuncOp]:
    return {func.sym_name.data: func for func in functions.functions(module)}


def defined_symbols(main: FuncOp) -> set[str]:
    """Those that a run of @main defines. Raises if one is read too early, or defined twice."""
    callees, given = _callees(module_of(main)), functions.symbol_sources(main).keys()
    steps = [step for op in main.body.block.ops for step in _steps(op, callees)]
    waiting, defined = {step.defines for step in steps}, set[str]()
    for op, reads, name in steps:
        if early := sorted(x for x in reads if x in waiting and x not in given):
            raise InvalidIR(f"{op.name} uses {early[0]} before torch.define", location_of(op))
        if name in defined:
            raise InvalidIR(f"the symbol {name} is defined twice", location_of(op))
        if name is not None:
            waiting.remove(name)
            defined.add(name)
    return defined


def awaited_definitions(block: Block) -> dict[Operation, Operation]:
    """For each op of the block that needs any of its definitions, the last of those.

    Definitions have an effect, so they keep their order. An op also needs what its operands need.
    """
    ops = list(block.ops)
    if not any(map(_is_define, ops)):
        return {}
    callees = _callees(module_of(ops[0]))
    steps = {op: list(_steps(op, callees)) for op in ops}
    places = {step.defines: at for at, op in enumerate(ops) for step in steps[op]}
    awaited: dict[object, int] = {}
    for at, op in enumerate(ops):
        needed = [places.get(name, -1) for step in steps[op] for name in step.reads]
        needed += (awaited.get(x.owner, -1) for x in op.operands)
        awaited[op] = max((place for place in needed if place != at), default=-1)
    return {op: ops[awaited[op]] for op in ops if awaited[op] >= 0}


def place_after_definitions(module: ModuleOp) -> None:
    """Put back each op that a pass, going by operands alone, has moved ahead of a definition."""
    for block in (
        block for func in functions.functions(module) for block in functions.blocks(func)
    ):
        awaited, early = awaited_definitions(block), dict[Operation, list[Operation]]()
        places = {op: at for at, op in enumerate(block.ops)} if awaited else {}
        for op, definition in awaited.items():
            if places[op] < places[definition]:
                early.setdefault(definition, []).append(op)
        for definition, ops in early.items():
            block.insert_ops_after([block.detach_op(op) for op in ops], definition)
