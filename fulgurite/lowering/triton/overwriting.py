"""Which operands a Triton kernel may write its results over.

The threads of a program run in any order, so coming first in the program proves nothing. But a
store waits for the load that its value follows from, whichever threads the two fall to.
"""

from xdsl.ir import Operation

from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.accesses import accesses_to, find, offset_of


def overwritable(kernel: Kernel) -> list[set[int]]:
    """For each result of a pointwise kernel, the operands whose only load its store uses."""
    top, count = low.implementation(kernel, loop.kernel), len(kernel.body.args)
    found: list[set[int]] = [set() for _ in kernel.results]
    if len(find(top, loop.spawn)) != 1 or find(top, loop.reduce, loop.for_, loop.barrier):
        return found
    for allowed, result, buffer in zip(found, kernel.results, top.body.args[count:], strict=True):
        stores, like = accesses_to(buffer, loop.store, loop.load), Value(result)
        for position, x in enumerate(map(Value, kernel.body.args)):
            loads = accesses_to(top.body.args[position], loop.load)
            if (
                len(loads) != 1
                or len(stores) != 1
                or (x.numel, x.dtype) != (like.numel, like.dtype)
            ):
                continue
            if offset_of(loads[0]) == offset_of(stores[0]) and _follows_from(stores[0], loads[0]):
                allowed.add(position)
    return found


def _follows_from(op: Operation, source: Operation) -> bool:
    waiting, seen = [op], {op}
    while waiting:
        new = {x.owner for x in waiting.pop().operands if isinstance(x.owner, Operation)} - seen
        seen |= new
        waiting += new
    return source in seen
