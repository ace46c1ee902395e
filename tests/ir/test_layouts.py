"""The order of dimensions in memory."""

import itertools

from xdsl.dialects.builtin import ModuleOp

from fulgurite.ir import layouts, sizes
from fulgurite.ir.shape_env import ShapeEnv


def test_size_that_is_one_only_in_the_example_keeps_its_place():
    shape_env, length = ShapeEnv(ModuleOp([])), sizes.symbol("s0")
    chunks = sizes.call("floordiv", length + 1023, 1024)
    assert shape_env.hint(chunks) == 1
    shape = 3, chunks, 8
    for order in itertools.permutations(range(3)):
        assert layouts.order_of(shape, layouts.dense_strides(shape, order), shape_env) == order
