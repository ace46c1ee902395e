"""Which operands a Triton kernel may write its results over.

The threads of a program run in any order, so coming first in the program proves nothing. But a
store waits for the load that its value follows from, whichever threads the two fall to. That takes
a tile with an element for each thread: Triton repeats the load of a smaller one.
"""

import math

from xdsl.ir import Operation

from fulgurite.dialects import loop, low
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.loop.types import shape_of
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.accesses import accesses_to, find, offset_of

_WARP = 32


def overwritable(kernel: Kernel) -> list[set[int]]:
    """For each result of a pointwise kernel, the operands whose only load its store uses."""
    top, count = low.implementation(kernel, loop.kernel), len(kernel.body.args)
    found: list[set[int]] = [set() for _ in kernel.results]
    spawns = find(top, loop.spawn)
    if len(spawns) != 1 or find(top, loop.reduce, loop.for_, loop.barrier):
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
            (load,), (store,) = loads, stores
            is_wide = math.prod(shape_of(load.results[0])) >= _WARP * (spawns[0].arg("warps") or 1)
            if is_wide and offset_of(load) == offset_of(store) and _follows_from(store, load):
                allowed.add(position)
    return found


def _follows_from(op: Operation, source: Operation) -> bool:
    waiting, seen = [op], {op}
    while waiting:
        new = {x.owner for x in waiting.pop().operands if isinstance(x.owner, Operation)} - seen
        seen |= new
        waiting += new
    return source in seen
