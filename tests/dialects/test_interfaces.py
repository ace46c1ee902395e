"""What stands beside an op agrees with what the op computes."""

import itertools

import pytest
import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

import fulgurite
from fulgurite import Builder, Value, aten, prim, producer
from fulgurite.ir.interfaces import cost, index_map, may_fail
from fulgurite.ir.types import tensor_type


def op_on(emit, *tensors):
    block = Block(arg_types=[tensor_type(x.shape, x.dtype, x.device) for x in tensors])
    with Builder(ModuleOp([]), block):
        return producer(emit(*map(Value, block.args)))


@pytest.mark.parametrize(
    ("operator", "arguments"),
    [(prim.permute, [(2, 0, 1)]), (prim.slice, [2, 1, 6, 2]), (prim.broadcast, [(2, 3, 4, 7)])],
)
def test_index_map(operator, arguments):
    x = torch.arange(21).view(7, 1, 3).permute(2, 1, 0)
    axes, y = index_map(op_on(lambda x: operator(x, *arguments), x)), operator.impl(x, *arguments)
    for index in itertools.product(*map(range, y.shape)):
        assert y[index] == x[axes.position(index)]
    assert torch.equal(
        x.as_strided(y.shape, axes.strides(x.stride(), y.ndim), y.storage_offset()), y
    )


def test_cost_and_failure():
    a, count = torch.ones(2, 5), torch.ones(2, dtype=torch.int64)
    assert cost(op_on(prim.neg, a)) < cost(op_on(prim.div, a, a)) < cost(op_on(prim.exp, a))
    for divide in (prim.div, aten("floor_divide")):
        assert may_fail(op_on(divide, count, count)) and not may_fail(op_on(divide, a, a))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "model", [lambda x: x[:, 1:5] * 2, lambda x: x[:, 1::3] * 2, lambda x: x[:, :-1:2] * 2]
)
def test_the_gradient_of_a_slice_needs_no_aten_op(model, dynamic):
    x = torch.randn(3, 9, 2, requires_grad=True)
    program = fulgurite.lower(model, (x,), dynamic=dynamic)
    assert "slice_backward" not in str(program.run_passes("decompose,autodiff", check=True))


@pytest.mark.parametrize(("target", "dtype"), [("c", "i16"), ("nvfuser", "i32")])
def test_the_target_says_how_narrow_saved_indices_are(target, dtype):
    x = torch.randn(2, 3, 8, 8, requires_grad=True)
    program = fulgurite.lower(lambda x: torch.max_pool2d(x.sin(), 2), (x,))
    module = program.ir
    fulgurite.run_pipeline(module, f"autodiff,decompose{{target={target}}},rematerialize")
    (node,) = fulgurite.ops(module, "torch.attach")
    assert any(f", {dtype}, " in str(saved) for saved in node.argument("saved"))
