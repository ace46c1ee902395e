"""Reuses what was derived for one size from data for another, as for each of a model's experts."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from xdsl.ir import Block, Region

from fulgurite.ir import sizes
from fulgurite.ir.literals import LiteralAttr
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import TensorType

T = TypeVar("T")
# No module has this many counts.
_ANY_COUNT = sizes.symbol("d999999999")


def derived_once(
    known: dict[Any, Any], key: Hashable, shape_env: ShapeEnv, derive: Callable[[], T]
) -> T:
    """What `derive` gives, or what it gave for a key with another count that is known as well.

    The key and the result are nested tuples of sizes, types, literals and blocks.
    """
    counts = _counts_in(key)
    if len(counts) != 1 or (count := sizes.symbol(*counts)).name[0] != "d":
        return derive()

    def general() -> Hashable:
        facts = tuple(x for x in shape_env.assumptions if counts <= sizes.symbols_in(x))
        return _renamed((key, facts), count, _ANY_COUNT)

    if found := known.get(general()):
        return _renamed(found[0], found[1], count)
    result = derive()
    known[general()] = result, count  # With any assumption that it has just added.
    return result


def _counts_in(x: Any) -> frozenset[str]:
    if type(x) is tuple:
        return frozenset[str]().union(*map(_counts_in, x))
    if isinstance(x, LiteralAttr):
        return _counts_in(x.data.value)
    return sizes.data_symbols_in(x.shape if isinstance(x, TensorType) else x)


def _renamed(x: Any, old: Size, new: Size) -> Any:
    def visit(x: Any) -> Any:
        if type(x) is tuple:
            return tuple(map(visit, x))
        if isinstance(x, TensorType):
            return x.replace(shape=visit(x.shape))
        if isinstance(x, LiteralAttr):
            return LiteralAttr.of(visit(x.data.value))
        if isinstance(x, Block):
            return copy(x)
        return x.xreplace({old: new}) if sizes.is_symbolic(x) else x

    def copy(block: Block) -> Block:
        made = Block(arg_types=map(visit, block.arg_types))
        values.update(zip(block.args, made.args, strict=True))
        for op in block.ops:
            twin = op.create(
                operands=[values[x] for x in op.operands],
                result_types=[visit(x) for x in op.result_types],
                properties={name: visit(x) for name, x in op.properties.items()},
                attributes={name: visit(x) for name, x in op.attributes.items()},
                regions=[Region(copy(region.block)) for region in op.regions],
            )
            made.add_op(twin)
            values.update(zip(op.results, twin.results, strict=True))
        return made

    values: dict[Any, Any] = {}
    return visit(x)
