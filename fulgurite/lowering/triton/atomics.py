"""Scatters, which GPU programs do with atomics."""

import math

from fulgurite.dialects import prim
from fulgurite.dialects.prim.lookups import needs_an_order, reduction_of
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.op import Op


def obstacle(op: Op) -> str | None:
    """Why atomics cannot do an op, if it is a scatter."""
    if needs_an_order(op):
        return "atomics would add in another order in each run"
    if reduction_of(op) in ("amax", "amin") and op.values[0].dtype.is_floating_point:
        start = made_by(op.argument("x"), prim.full)
        if not start or not isinstance(start[0], int | float) or math.isnan(start[0]):
            return "an atomic extremum could lose a NaN that is already there"
    return None
