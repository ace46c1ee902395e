"""Programs that meet a fault of nvFuser if they are translated op for op."""

import math

import pytest
import torch
import torch.nn.functional as F
from lowering.nvfuser import checks

import fulgurite
from fulgurite.conformance.checks import check_program
from fulgurite.conformance.programs import VARIANTS, ProgramCase
from fulgurite.lowering.nvfuser import TARGET

pytestmark = [pytest.mark.nvfuser, pytest.mark.cuda]


def embed(ids, tokens, positions):
    at = torch.arange(ids.shape[1], device=ids.device)
    return F.layer_norm(F.embedding(ids, tokens) + F.embedding(at, positions), (768,))


def write_to_slices(x):
    y = x.relu() + 1
    y[:, 0] *= 2
    y[0] = 1
    return y.sin()


def shift(x):
    return torch.cat((torch.zeros_like(x[:, :3]), x[:, :-3]), 1) * x


PROGRAMS = {
    "positions beside a norm": ProgramCase(
        embed, lambda n, f, i: (i(100, n, 128), f(100, 768), f(128, 768))
    ),
    "repeat_interleave": ProgramCase(
        lambda x: x.repeat_interleave(2, 0) * 10, lambda n, f, i: (f(n, 4),)
    ),
    "cat, reshaped and direct": ProgramCase(
        lambda a, b: torch.cat([b, torch.cat([a, b], 0).reshape(-1, 8)], 1),
        lambda n, f, i: (f(n, 4), f(n, 4)),
    ),
    "loss at batch 1": ProgramCase(
        lambda x, y: F.cross_entropy(x.float().view(-1, 9), y),
        lambda n, f, i: (f(1, 2 * n, 9), i(9, 2 * n)),
    ),
    "last row": ProgramCase(lambda x: (y := x.sin()) - y[-1:], lambda n, f, i: (f(n, 5),)),
    "maximum and sum of one input": ProgramCase(
        lambda x: (x.softmax(2) + F.layer_norm(x, (7,)), x.sum(0)), lambda n, f, i: (f(2, n, 7),)
    ),
    "writes to slices": ProgramCase(write_to_slices, lambda n, f, i: (f(n, 3),)),
    "shift": ProgramCase(shift, lambda n, f, i: (f(n, 8),)),
    "maximum of repeats": ProgramCase(
        lambda x: x.expand(4, -1).amax(0, keepdim=True), lambda n, f, i: (f(1, n),)
    ),
}


@pytest.mark.parametrize("case", PROGRAMS.values(), ids=PROGRAMS)
@pytest.mark.parametrize(("dtype", "dynamic"), VARIANTS.values(), ids=VARIANTS)
def test_program_agrees_with_eager(case, dtype, dynamic):
    check_program(case, dtype, dynamic, TARGET, "cuda:0")


def assert_exact(function, *inputs):
    program = fulgurite.lower(function).run_passes(checks.PIPELINE)
    torch.testing.assert_close(program(*inputs), function(*inputs), rtol=0, atol=0, equal_nan=True)
    checks.assert_all_in_kernels(program)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x == x.amax(1, keepdim=True)).float().sum(1),
        lambda x: x.amax(1) + (x > 0).float().sum(1),
        lambda x: x.amin(1) + torch.where(x == x, x, 0).sum(1),
    ],
)
def test_extremum_keeps_nan(function):
    assert_exact(function, torch.tensor([[1, math.nan, *range(9)], range(11)], device="cuda"))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_integers_wrap(dtype):
    limits = torch.iinfo(dtype)
    x = torch.tensor([limits.max, limits.min, 0, -5], dtype=dtype, device="cuda")
    assert_exact(lambda x: (x + 1 > x, x - 1 < x, x * 2 // 2, -x < 0, x.abs() >= 0), x)


def test_variance_of_huge_equal_values():
    assert_exact(lambda x: x.var(0), torch.full((1200, 4), 2.0**70, device="cuda"))


def test_any_byte_but_zero_is_true():
    mask = torch.tensor([0, 255, 2, 128, 1] * 8, dtype=torch.uint8, device="cuda").view(torch.bool)
    x = torch.arange(40.0, device="cuda")
    assert_exact(lambda mask, x: (x * mask, mask.sum(), mask == (x > 9), ~mask), mask, x)


def test_maximum_is_found_again_in_backward():
    def function(x, w, b):
        product = x * w
        return (product + b).amax(1), product > 0

    x, w, b = torch.randn(3, 64, 33, device="cuda").unbind()
    program = fulgurite.lower(function).run_passes(checks.PIPELINE)
    x.requires_grad_()
    actual, expected = (torch.autograd.grad(f(x, w, b)[0].sum(), x) for f in (program, function))
    torch.testing.assert_close(actual, expected)
    checks.assert_all_in_kernels(program)
