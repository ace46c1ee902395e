"""Which operands a kernel may write its results over."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from fulgurite.analysis import indexing
from fulgurite.analysis.tiles import is_tiled
from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.fusion.ahead import once_while_unchanged
from fulgurite.dialects.low import LowOp
from fulgurite.ir import sizes
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.accesses import (
    accesses_to,
    checked_variable,
    decoded,
    offset_of,
    variable,
)


@once_while_unchanged
def overwritable(kernel: Kernel) -> list[set[int]]:
    """For each result, the operands of its size that are done with each element it writes."""
    if is_tiled(kernel.body):  # Its threads read each other's rows.
        return [set() for _ in kernel.results]
    top = low.implementation(kernel, loop.kernel)
    order = {op: number for number, op in enumerate(low.walk(top))}
    operands = list(zip(map(Value, kernel.body.args), top.body.args, strict=False))
    found: list[set[int]] = []
    for result, buffer in zip(kernel.results, top.body.args[len(operands) :], strict=True):
        stores, like = accesses_to(buffer, loop.store), Value(result)
        # What is stored outside of the threads is small, and not worth the loss of `restrict`.
        is_threaded = all(_spawn_of(store) for store in stores)
        found.append(
            {
                position
                for position, (x, operand) in enumerate(operands)
                if stores and is_threaded and x.is_tensor
                if (x.numel, x.dtype) == (like.numel, like.dtype)
                if all(
                    _comes_first(load, stores, order) for load in accesses_to(operand, loop.load)
                )
            }
        )
    return found


def _spawn_of(op: LowOp) -> LowOp | None:
    return next((parent for parent in low.parents(op) if parent.operator is loop.spawn), None)


def _comes_first(load: LowOp, stores: Sequence[LowOp], order: dict[LowOp, int]) -> bool:
    """Whether a load sees none of the stores."""
    first = _spawn_of(min(stores, key=order.__getitem__))
    beside = (
        store
        for store in stores
        if store.parent is load.parent and order[load] < order[store] and _spawn_of(store) is first
    )
    # The first spawn stores each element once, so in no other iteration than the one that loads it.
    if any(offset_of(store) == offset_of(load) for store in beside):
        return True
    return all(order[load] < order[store] and _stays_ahead(load, store) for store in stores)


def _stays_ahead(load: LowOp, store: LowOp) -> bool:
    """Whether neither another thread nor a later iteration loads what `store` has written."""
    if _spawn_of(load) is not _spawn_of(store):
        return True
    around = set(low.parents(store))
    common = [op for op in low.parents(load) if op in around and loop.is_loop(op)]
    if common and not common[-1].arg("stops"):  # Every thread runs all of its iterations.
        return False
    repeating = [op.body.args[0] for op in common if op.literals[0] != 1]
    if len(repeating) != 1:
        return bool(common) and not repeating
    return all(_is_in_own_slice(x, repeating[0], store.operands[0]) for x in (load, store))


def _is_in_own_slice(access: LowOp, row: SSAValue, buffer: SSAValue) -> bool:
    length = sizes.quotient(loop.length_of(buffer), loop.extent_of(row))
    offset = decoded(access.args[1], checked_variable)
    return length is not None and offset.divide(length)[0] == indexing.of(variable(row))
