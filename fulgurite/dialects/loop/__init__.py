"""The `loop` dialect: loops over flat buffers, on numbers or tiles. It is unstable."""

from fulgurite.dialects.loop import indices
from fulgurite.dialects.loop.arithmetic import (
    below,
    broadcast,
    cast,
    check,
    constant,
    dot,
    index,
    pointwise,
    range_,
    reduce,
    size,
    transpose,
    uniform,
)
from fulgurite.dialects.loop.control import (
    COMBINERS,
    barrier,
    extent_of,
    for_,
    is_loop,
    kernel,
    nest,
    owner,
    parallel,
    parameter_type,
    share,
    spawn,
    team,
    yield_,
    yielded,
)
from fulgurite.dialects.loop.indices import Affine
from fulgurite.dialects.loop.memory import (
    accumulate,
    alloc,
    length_of,
    load,
    matmul,
    padded_load,
    prefetch,
    scatter,
    store,
)
from fulgurite.dialects.loop.types import (
    INDEX,
    buffer_type,
    common_shape,
    dtype_of,
    shape_of,
    value_type,
)

__all__ = [
    "COMBINERS", "INDEX", "Affine", "accumulate", "alloc", "barrier", "below", "broadcast",
    "buffer_type", "cast", "check", "common_shape", "constant", "dot", "dtype_of", "extent_of",
    "for_", "index", "indices", "is_loop", "kernel", "length_of", "load", "matmul", "nest", "owner",
    "padded_load", "parallel", "parameter_type", "pointwise", "prefetch", "range_", "reduce",
    "scatter", "shape_of", "share", "size", "spawn", "store", "team", "transpose", "uniform",
    "value_type", "yield_", "yielded",
]  # fmt: skip
