"""Definitions that nvFuser 0.2.36 gets wrong, and that the lowering therefore never writes.

Each test expects the right result, and is expected to fail. One that passes means that a release
has mended the fault, and that what its mark names may go.
"""

import math
import os

import pytest
import torch
import torch.nn.functional as F

pytestmark = [pytest.mark.nvfuser, pytest.mark.cuda]


def wrong(avoided_by):
    return pytest.mark.xfail(reason=avoided_by, raises=AssertionError, strict=True)


def refused(avoided_by):
    return pytest.mark.xfail(reason=avoided_by, raises=RuntimeError, strict=True)


@pytest.fixture
def run(nvfuser_direct):
    def run(define, *inputs, **options):
        with nvfuser_direct.FusionDefinition() as fd:
            tensors = [fd.from_pytorch(x, static_sizes=True) for x in inputs]
            for output in define(fd, fd.ops, *tensors):
                fd.add_output(output)
        return fd.execute(inputs, **options), fd

    return run


def ramp(*shape):
    return torch.arange(1.0, math.prod(shape) + 1, device="cuda").view(shape)


@wrong("every output has all axes of its group, or those that a reduction keeps")
@pytest.mark.skipif("VIRTUAL_GPU_BUILD" not in os.environ, reason="would corrupt a GPU's memory")
def test_norm_beside_an_output_without_the_batch_dimension_writes_in_bounds(run):
    import virtual_gpu

    def define(fd, ops, x, position):
        small = ops.neg(position)
        h = ops.add(x, ops.broadcast(small, [True, False, False]))
        return ops.sub(h, ops.sum(h, [2], keepdim=True)), ops.abs(small)

    run(define, ramp(4, 128, 768), ramp(128, 768))
    assert not virtual_gpu.clear_fault()


@wrong("no definition has `expand` or `reshape`")
def test_inner_repeats_stay_inner(run):
    def define(fd, ops, x):
        repeated = ops.expand(ops.broadcast(x, [False, True, False]), [2, 2, 4])
        return [ops.abs(ops.reshape(repeated, [4, 4]))]

    assert torch.equal(run(define, x := ramp(2, 4))[0][0], x.repeat_interleave(2, 0))


@wrong("no definition has `pad` or `reshape`")
def test_tensor_that_is_padded_in_two_ways(run):
    def define(fd, ops, x):
        return [ops.add(ops.pad(x, [4, 0]), ops.reshape(ops.pad(x, [0, 0, 3, 0]), [3, 8]))]

    x = ramp(3, 4)
    assert torch.equal(run(define, x)[0][0], F.pad(x, (4, 0)) + F.pad(x, (0, 0, 3, 0)).view(3, 8))


@refused("no definition has `pad`")
def test_pad_of_an_expanded_constant(run, nvfuser_direct):
    def define(fd, ops, x):
        zero = ops.full([], fd.define_scalar(0.0), nvfuser_direct.DataType.Float)
        zeros = ops.expand(ops.broadcast(zero, [True, True]), [1, 8])
        low = ops.add(ops.pad(zeros, [0, 8]), ops.pad(x, [8, 0]))
        return [ops.add(low, ops.add(ops.pad(x, [0, 8]), ops.pad(zeros, [8, 0])))]

    assert torch.equal(run(define, x := ramp(3, 8))[0][0], x.repeat(1, 2))


@wrong("a `where` follows each maximum")
def test_maximum_beside_a_count_keeps_nan(run):
    def define(fd, ops, x):
        return [ops.add(ops.max(x, [1]), ops.sum(ops.gt(x, fd.define_scalar(0.0)), [1]))]

    x = torch.tensor([[1, math.nan, 3, 2], [1, 2, 3, 4]], device="cuda")
    assert run(define, x)[0][0][0].isnan()


@refused("each maximum reads a `set` of its operand")
def test_maximum_and_sum_of_one_input(run):
    def define(fd, ops, x):
        spread = lambda total: ops.sub(x, ops.broadcast(total, [False, False, True]))
        return spread(ops.max(x, [2])), spread(ops.sum(x, [2]))

    x = ramp(2, 2, 3)
    assert torch.equal(run(define, x)[0][0], x - x.amax(2, keepdim=True))


@wrong("integer arithmetic is unsigned")
def test_integers_wrap(run):
    define = lambda fd, ops, x: [ops.gt(ops.add(x, fd.define_scalar(1)), x)]
    x = torch.tensor([2**63 - 1, 0], device="cuda")
    assert run(define, x)[0][0].tolist() == [False, True]


@wrong("the option `fma` is disabled")
def test_product_is_rounded_before_it_is_added(run):
    define = lambda fd, ops, x, y: [ops.add(ops.mul(x, x), y)]
    x = torch.full((4,), 1 + 2**-12, device="cuda")
    assert not run(define, x, -(x * x))[0][0].any()


@refused("a scalar becomes a tensor before anything is done with it")
def test_cast_of_a_size_to_its_own_type(nvfuser_direct):
    with nvfuser_direct.FusionDefinition() as fd:
        x = fd.define_tensor([-1], contiguity=True, dtype=nvfuser_direct.DataType.Int)
        size = fd.define_scalar(None, dtype=nvfuser_direct.DataType.Int)
        fd.add_output(fd.ops.minimum(x, fd.ops.cast(size, nvfuser_direct.DataType.Int)))
    assert fd.execute([torch.arange(3, device="cuda"), 1])[0].tolist() == [0, 1, 1]
