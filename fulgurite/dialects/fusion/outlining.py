"""Moves regions into kernels, which functions then launch."""

import itertools
from collections.abc import Hashable, Iterable

from xdsl.dialects.builtin import FusedLoc, LocationAttr, ModuleOp, NoneAttr
from xdsl.ir import Block, Region, SSAValue

from fulgurite.dialects.fusion import (
    OVERWRITES,
    TARGET,
    Kernel,
    fused_ops,
    kernel,
    kernels,
    label,
    launch,
    region,
    target_of,
)
from fulgurite.ir import functions, layouts
from fulgurite.ir.interfaces import CHECKED
from fulgurite.ir.layouts import Strides
from fulgurite.ir.literals import FunctionRef, LiteralAttr
from fulgurite.ir.tags import own_attributes
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value


def outline_kernels(module: ModuleOp) -> None:
    """Replace each region that names a target by a launch. Equal regions share one kernel."""
    tagged = [op for op in fused_ops(module) if op.operator is region and target_of(op)]
    taken = {func.sym_name.data for func in functions.all_functions(module)}
    taken |= {existing.name for existing in kernels(module)}
    made: dict[Hashable, Kernel] = {}
    for op in tagged:
        block, location = op.regions[0].block, op.location
        strides = _strides_of(block.args, layouts.operand_strides(op))
        result_strides = _strides_of(op.results, layouts.result_strides(op))
        key = target_of(op), strides, result_strides, _structure(block)
        if key not in made:
            names = (f"{label(block)}_{number}" for number in itertools.count())
            taken.add(name := next(name for name in names if name not in taken))
            symbol = kernel.create([FunctionRef(name), strides, result_strides], ())
            symbol.add_region(op.detach_region(0))
            symbol.add_region(Region(Block()))
            symbol.attributes[TARGET], symbol.location = op.attributes[TARGET], location
            module.body.block.add_op(symbol)
            made[key] = Kernel(symbol)
        elif (own := _locations(block)) != _locations(made[key].body):
            location = FusedLoc((location, *own), NoneAttr())
        inputs = list(map(Value, op.operands))
        new = launch.create([made[key].op.literals[0], inputs, ()], op.result_types)
        new.location = location
        new.attributes[layouts.STRIDES] = LiteralAttr.of(strides)
        new.attributes[layouts.RESULT_STRIDES] = LiteralAttr.of(result_strides)
        new.attributes.update(
            (k, v) for k, v in op.attributes.items() if k in (OVERWRITES, CHECKED)
        )
        assert op.parent is not None
        op.parent.insert_op_before(new, op)
        functions.replace_op(op, new.results)


def erase_unused_kernels(module: ModuleOp) -> None:
    if defined := kernels(module):
        used = {op.literals[0].name for op in fused_ops(module) if op.operator is launch}
        for unused in (candidate for candidate in defined if candidate.name not in used):
            module.body.block.erase_op(unused.op)


def _strides_of(
    values: Iterable[SSAValue], stated: Iterable[Strides | None]
) -> tuple[Strides | None, ...]:
    return tuple(
        strides or layouts.dense_strides(x.type.shape) if isinstance(x.type, TensorType) else None
        for x, strides in zip(values, stated, strict=True)
    )


def _structure(block: Block) -> Hashable:
    numbers: dict[SSAValue, int] = {arg: index for index, arg in enumerate(block.args)}
    steps: list[Hashable] = []
    for op in block.ops:
        operands = tuple(numbers[x] for x in op.operands)
        steps.append((op.name, op.properties["args"], operands, own_attributes(op)))
        numbers.update((result, len(numbers)) for result in op.results)
    return tuple(block.arg_types), tuple(steps)


def _locations(block: Block) -> list[LocationAttr]:
    return [op.location for op in block.ops]
