import math

import pytest
import torch
import torch.nn.functional as F

import fulgurite

EDGES = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-45, -1e-40, 88.7, 89.0, -87.4, -103.9, 3e38]


def run(function, *inputs):
    program = fulgurite.lower(function).run_passes("default")
    result = program(*inputs)
    assert program.explain().fusions and not program.explain().fallbacks
    return result


def assert_same_bits(got, want):
    assert torch.equal(got.isnan(), want.isnan())
    integers = {2: torch.int16, 4: torch.int32}[want.itemsize]
    assert torch.equal(*(x.masked_fill(x.isnan(), 0).view(integers) for x in (got, want)))


@pytest.mark.parametrize("name", ["exp", "tanh", "erf"])
def test_inline_function_is_within_two_units_in_the_last_place(name):
    x = torch.cat([torch.linspace(-105, 90, 200_000), torch.randn(200_000), torch.tensor(EDGES)])
    got, exact = run(lambda x: getattr(x, name)(), x), getattr(x.double(), name)()
    want, finite = exact.float(), exact.float().isfinite()
    unit = want.abs().nextafter(torch.tensor(math.inf)) - want.abs()
    assert ((got - exact).abs() <= 2 * unit)[finite].all()
    special = ~finite | (x == 0)
    assert_same_bits(got[special], want[special])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_conversions_are_exact(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype)
    assert_same_bits(run(lambda x: x.float(), every), every.float())
    ties = (every[:-1].double() + every[1:].double()).div(2).float()
    near = [ties.nextafter(torch.tensor(side)) for side in (-math.inf, math.inf)]
    wide = torch.cat([every.float(), ties, *near, torch.tensor(EDGES)])
    assert_same_bits(run(lambda x: x.to(dtype), wide), wide.to(dtype))


@pytest.mark.parametrize("dims", [(0,), (1,), (0, 1)])
def test_long_sums_are_as_accurate_as_eager(dims):
    x = (torch.rand(2, 1 << 20) + 0.1).reshape((-1, 2) if dims == (0,) else (2, -1))
    exact = x.double().sum(dims)
    got = run(lambda x: x.sum(dims), x)
    assert (got - exact).abs().max() <= (x.sum(dims) - exact).abs().max()


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_any_number_of_threads_gives_the_same_result_each_time(threads):
    x, weight = torch.randn(301, 517, requires_grad=True), torch.randn(517, requires_grad=True)
    model = lambda x, weight: F.layer_norm(x, (517,), weight).softmax(0).square().sum()
    program, before = fulgurite.lower(model).run_passes("default"), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        runs = [torch.autograd.grad(f(x, weight), (x, weight)) for f in (program, program, model)]
    finally:
        torch.set_num_threads(before)
    torch.testing.assert_close(runs[0], runs[1], rtol=0, atol=0)
    torch.testing.assert_close(runs[0], runs[2], rtol=1e-3, atol=1e-5)


def test_draws_are_uniform_and_independent():
    draws = run(lambda x: torch.rand_like(x) + x, torch.zeros(1 << 20, requires_grad=True))
    draws = draws.detach().double()
    counts = draws.histc(256, 0, 1)
    assert ((counts - 4096).square() / 4096).sum() < 350  # The chi-square's 99.99% point.
    for lag in (1, 2, 16, 1024):
        assert torch.corrcoef(torch.stack([draws[lag:], draws[:-lag]]))[0, 1].abs() < 0.005


@pytest.mark.parametrize("shape", [(301, 517), (3, 130, 270), (70, 2000)])
def test_tiled_transpose(shape):
    x, y = torch.randn(shape), torch.randn(shape).mT.contiguous()
    assert torch.equal(run(lambda x, y: (y + x.mT).contiguous(), x, y), y + x.mT)
