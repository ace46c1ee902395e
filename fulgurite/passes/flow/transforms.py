"""`jvp` and `vmap` of a branch or a loop, which is a like op of the transformed regions."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region, SSAValue

from fulgurite.dialects.torch import boundary, flow
from fulgurite.dialects.torch.aten import aten, view, zeros
from fulgurite.dialects.torch.batching import repeated
from fulgurite.ir import functions
from fulgurite.ir.bodies import Body
from fulgurite.ir.builder import Builder, current_builder
from fulgurite.ir.errors import Unsupported
from fulgurite.ir.nodes import copy_block, set_arguments
from fulgurite.ir.op import Op
from fulgurite.ir.sizes import Size
from fulgurite.ir.transforms import Batch
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import Value
from fulgurite.runtime.functions import flatten

# `with_batches` or `with_tangents`: a new function, and the positions of the results it concerns.
Transform = Callable[..., tuple[FuncOp, list[int]]]


def _transformed(
    module: ModuleOp, body: Block, transform: Transform, *options: Any
) -> tuple[Block, list[int]]:
    block = copy_block(body)
    block.add_op(ReturnOp(*(end := functions.terminator(block)).operands))
    block.erase_op(end)
    func = functions.add_function(module, "region", block)
    try:
        new, positions = transform(module, func, *options)
    finally:
        module.body.block.erase_op(func)
    block = new.body.detach_block(0)
    module.body.block.erase_op(new)
    for op in functions.ops_of(block):
        if op.operator is boundary.result:
            functions.replace_op(op, op.operands)
    flow.end_block(block, functions.terminator(block).operands)
    return block, positions


def inlined(block: Block, given: Sequence[Value]) -> list[Value]:
    """Emit the ops of a block, and give what it yields."""
    return flatten(Body(Region(block), {})(*given))


def batched_block(
    module: ModuleOp,
    body: Block,
    is_batched: Sequence[bool],
    size: Size,
    with_batches: Transform,
    wanted: Collection[int],
) -> tuple[Block, set[int]]:
    """It yields the batch at the `wanted` positions. Also gives all those at which it does."""
    dims = [0 if flag else None for flag in is_batched]
    if any(is_batched):
        block, positions = _transformed(module, body, with_batches, dims, size)
    else:  # Only a predicate has the batch.
        block, positions = copy_block(body), []
    end = functions.terminator(block)
    with Builder(module, end):
        for at in (at for at in wanted if at not in positions):
            end.operands[at] = repeated(Value(end.operands[at]), size).ssa
    return block, {*positions, *wanted}


def batch_through(op: Op, batch: Batch, with_batches: Transform) -> Sequence[Value]:
    """The op's results, each with the batch or without it. Those that have it join `batch`."""
    if not all(y.is_tensor for y in op.values):
        raise Unsupported("its backward reads a tape, which cannot hold a batch")
    flags = [x in batch for x in flow.operands_of(op).flat]
    if not any(flags) and flow.holds_random_ops(op):
        raise Unsupported("it holds a random op, but takes nothing that has the batch")

    def batched(body: Block, wanted: Collection[int]) -> tuple[Block, set[int]]:
        module = current_builder().module
        return batched_block(module, body, flags, batch.size, with_batches, wanted)

    if op.operator is flow.cond:
        positions = range(len(op.results))
        blocks = [batched(region.block, positions)[0] for region in op.regions]
        batch.members.update(results := _batched_branches(op, batch, blocks))
        return results
    (carries, xs, invariants), (body,) = flow.operands_of(op), flow.bodies_of(op)
    while True:  # A carry that gets the batch in one trip may hand it to another in the next.
        carried = [at for at in range(len(carries)) if flags[at]]
        block, positions = batched(body, carried)
        flags[: len(carries)] = (at in positions for at in range(len(carries)))
        if sum(flags[: len(carries)]) == len(carried):
            break
    carries = [batch.of(x) if at in carried else x for at, x in enumerate(carries)]
    if op.operator is flow.while_loop:
        condition, differs = batched(op.regions[0].block, ())
        if differs:
            raise Unsupported("its condition differs between the examples")
        new = flow.emit(op.operator, [carries, invariants], [condition, block])
    else:
        xs = [_swapped(x) if x in batch else x for x in xs]
        new = flow.emit(op.operator, [carries, xs, *op.arguments[2:]], [block])
    stacked = positions.difference(carried)
    results = [_swapped(y) if at in stacked else y for at, y in enumerate(new.values)]
    batch.members.update(results[at] for at in positions)
    return results


def _batched_branches(op: Op, batch: Batch, blocks: Sequence[Block]) -> Sequence[Value]:
    pred, invariants = op.arguments
    if pred not in batch:
        return flow.emit(flow.cond, op.arguments, blocks).values
    # As under PyTorch's own `vmap`, both branches run.
    pairs = zip(*(inlined(block, invariants) for block in blocks), strict=True)
    chosen = aten("where.self")
    return [chosen(view(pred, (batch.size, *[1] * (a.ndim - 1))), a, b) for a, b in pairs]


def _swapped(x: Value) -> Value:
    type = x.type.replace(shape=(x.shape[1], x.shape[0], *x.shape[2:]))
    return aten("transpose.int").emit([x, 0, 1], [type]).values[0]


def push_through(op: Op, tangents: dict[Value, Value], with_tangents: Transform) -> None:
    """Replace the op by one that also carries and gives tangents, and add those to `tangents`.

    They go behind the other carries, `xs` and invariants, and behind the other results.
    """
    operands, bodies = flow.operands_of(op), flow.bodies_of(op)
    values, args, count = operands.flat, bodies[0].args, len(operands.carries)
    carried = [at for at in range(count) if has_grad(args[at].type)]
    wrt = [at for at, x in enumerate(values) if x in tangents or at in carried]
    further = [y.index for y in op.results[count:] if has_grad(y.type)]
    blocks = [copy_block(region.block) for region in op.regions[: -len(bodies)]]
    for condition, at in itertools.product(blocks, wrt):
        condition.insert_arg(args[at].type, len(condition.args))
    for body in bodies:
        block, positions = _transformed(current_builder().module, body, with_tangents, wrt)
        _yield_tangents(
            block, positions, (range(count), carried), (range(count, len(op.results)), further)
        )
        blocks.append(block)

    added = {at: position for position, at in enumerate(wrt, len(values))}
    groups = operands.split(range(len(values)))
    order = [[*group, *(added[at] for at in group if at in added)] for group in groups]
    for block in blocks:
        set_arguments(block, [block.args[at] for at in flatten(order)])
    values += [tangents.get(values[at]) or zeros(values[at].type) for at in wrt]
    changed = dict(zip(operands._fields, ([values[at] for at in xs] for xs in order), strict=True))
    arguments = map(changed.get, op.operator.positions, op.arguments)
    new = flow.emit(op.operator, list(arguments), blocks).values

    first, last = count + len(carried), len(new) - len(further)
    results, pushed = [*new[:count], *new[first:last]], [*new[count:first], *new[last:]]
    tangents.update(zip((results[at] for at in (*carried, *further)), pushed, strict=True))
    functions.replace_op(op, [y.ssa for y in results])


def _yield_tangents(
    block: Block, positions: Sequence[int], *groups: tuple[Sequence[int], Sequence[int]]
) -> None:
    """It ends in the tangents of `positions`. A group lists values, and then tangents."""
    end, yielded = functions.terminator(block), list[SSAValue]()
    found = dict(zip(reversed(positions), reversed(end.operands), strict=False))
    with Builder(current_builder().module, end):
        for primals, pushed in groups:
            yielded += (end.operands[at] for at in primals)
            yielded += (found.get(at) or zeros(Value(end.operands[at]).type).ssa for at in pushed)
    flow.end_block(block, yielded)
