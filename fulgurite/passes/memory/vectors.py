"""Moves the reshapes of vectors into the regions that read them.

Such a view, as of a batch norm's weight, is free in a kernel. On the host it takes longer than
some kernels do.
"""

from xdsl.ir import SSAValue

from fulgurite.analysis.tiles import is_tiled
from fulgurite.dialects import fusion, prim
from fulgurite.ir import functions, layouts
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value


def absorb_reshapes(region: Op) -> None:
    views = {x: view for x in region.operands if (view := _reshape_of_a_vector(x))}
    block = region.regions[0].block
    if not views or is_tiled(block) or layouts.STRIDES in region.attributes:
        return
    old = list(block.args)
    sources = (views[x].operands[0] if x in views else x for x in region.operands)
    inside: dict[SSAValue, SSAValue] = {
        x: block.insert_arg(x.type, len(block.args)) for x in dict.fromkeys(sources)
    }
    new = fusion.region.create([list(map(Value, inside))], region.result_types)
    first = block.first_op
    assert first is not None and region.parent is not None
    for x, arg in zip(region.operands, old, strict=True):
        if x not in inside:
            block.insert_op_before(views[x].clone(inside), first)
        arg.replace_all_uses_with(inside[x])
        block.erase_arg(arg)
    new.add_region(region.detach_region(0))
    new.location, new.attributes = region.location, region.attributes
    region.parent.insert_op_before(new, region)
    functions.replace_op(region, new.results)
    for x, view in views.items():
        if x.first_use is None:
            functions.replace_op(view, view.operands)


def _reshape_of_a_vector(x: SSAValue) -> Op | None:
    op = producer(x)
    if op is None or op.operator is not prim.reshape:
        return None
    before, after = ([n for n in y.shape if n != 1] for y in (op.arguments[0], op.values[0]))
    return op if len(before) == 1 and before == after else None
