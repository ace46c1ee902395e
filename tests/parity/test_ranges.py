"""Values near the ends of a dtype's range, and Python's numbers, which have other ends."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
from parity.harness import DEVICES, parity, raised, torch_before

import fulgurite


@parity
def test_a_wide_scale_beside_halves(compile, device):
    def f(x, scale):
        return x * scale, scale * x, (x * 1024) / scale, torch.lerp(x, x, scale)

    x = torch.tensor([0.0, 0.01, 0.5], dtype=torch.half, device=device)
    return compile(f)(x, torch.tensor(65536.0, device=device))


@parity(devices=["cpu"])
def test_the_cpu_rounds_a_number_that_it_adds_to_halves(compile, device):
    f = compile(lambda x, n: (x + n, n - x, x**0.5))
    x = torch.tensor([-100.0, 100.0, -math.inf], dtype=torch.half)
    return [f(x, n) for n in (65536.0, 65537.0, 1.5)]


@parity
def test_a_scale_on_the_host(compile, device):
    f = compile(lambda x, scale: (x.cos() * scale - 1, x / scale > scale))
    x, seen = torch.tensor([1.5, 1.0], dtype=torch.half, device=device, requires_grad=True), []
    for scale in (torch.tensor(65536.0), torch.tensor(0.5), torch.tensor(3)):
        y, is_above = f(x, scale)
        seen += [y, is_above, torch.autograd.grad(y, x, torch.full_like(y, 0.25))]
    return seen


@pytest.mark.cuda
def test_a_scale_on_the_host_splits_no_fusion():
    program = fulgurite.lower(lambda x, scale: (x.cos() * scale).sin()).run_passes("default")
    program(torch.ones(4, device="cuda"), torch.tensor(2.0))
    text = fulgurite.format_module(program.ir)
    assert text.count("fusion.launch") == 1 and "torch.aten" not in text


@parity(devices=["cpu"])
def test_deviations_whose_squares_leave_float32(compile, device):
    f, seen = compile(lambda x: (x.std(), x.var())), []
    for scale in (1e25, 2e18, 1e-25):
        x = (torch.arange(12.0) * scale).requires_grad_()
        deviation, variance = f(x)
        seen += [deviation / scale, variance, torch.autograd.grad(deviation, x)]
    return seen


@parity(devices=["cpu"])
@pytest.mark.filterwarnings("error:.*degrees of freedom")
def test_variances_of_other_dtypes_do_not_overflow(compile, device):
    f = compile(lambda x, y: (x.std(), torch.var_mean(y, 1)))
    rows = torch.tensor([[1e308] * 3, [1.0, 2.0, -6.0]], dtype=torch.double)
    return f(torch.tensor([5e19, -2e19], dtype=torch.bfloat16), rows)


@parity
def test_equal_numbers_whose_sum_overflows(compile, device):
    x = torch.tensor([[3e38] * 5, [-2e38] * 5, [1.0, 2, 3, 4, 5]], device=device)
    return compile(lambda x: (torch.var_mean(x, 1), x.std(1)))(x)


@pytest.mark.cuda
def test_norm_of_equal_numbers_whose_sum_overflows():
    """CUDA's kernel has a running mean. The simulator's eager has the CPU's values."""
    program = fulgurite.lower(lambda x: F.layer_norm(x, (5,))).run_passes("default")
    y = program(torch.tensor([[3e38] * 5, [-2e38] * 5, [1, 2, -math.inf, 4, 5]], device="cuda"))
    assert y[:2].eq(0).all() and y[2].isnan().all()
    program = fulgurite.lower(lambda x: F.batch_norm(x, None, None, training=True))
    assert program.run_passes("default")(torch.full((5, 2), 3e38, device="cuda")).eq(0).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@parity
def test_mean_beside_a_variance_of_infinities(compile, device, dtype):
    inf, large = math.inf, torch.finfo(dtype).max
    rows = [[inf, 1, 2], [1, -inf, 2], [1, 2, inf], [inf] * 3, [0, large, large], [1, 2, 4]]
    f = compile(
        lambda x: (
            torch.var_mean(x, 1),
            torch.var_mean(x[2:3]),
            torch.var_mean(x[:, :1], 1, correction=0)[1],
        )
    )
    return f(torch.tensor(rows, dtype=dtype, device=device))


@parity(devices=["cpu"])
def test_norms_of_numbers_whose_squares_overflow(compile, device):
    f = compile(lambda x: (F.layer_norm(x, (32,)), F.group_norm(x[:, None], 1)))
    rows = [[1, 2, 3, 4], [1, 1, 1, 1], [1, -1, 1, -1], [0.01, 0.02, 0, 0.1], [1e-9, 0, 0, 0]]
    return f(torch.tensor(rows).repeat(1, 8) * 1e20)


@pytest.mark.parametrize("activation", [F.hardtanh, F.hardswish, F.elu, F.relu6, F.hardsigmoid])
@parity
def test_gradient_of_an_activation_at_nan(compile, device, activation):
    # CUDA's kernels agree with the CPU's scalar code, which the simulator runs on small tensors.
    if device == "cuda" and "VIRTUAL_GPU_BUILD" in os.environ and not torch_before("2.14"):
        pytest.skip("the simulator's eager has no scalar code any more")
    f, seen = compile(lambda x: activation(x), dynamic=False), []
    for count in (1, 32) if device == "cpu" else (1,):
        x = torch.tensor([math.nan, 0.5] * count, device=device, requires_grad=True)
        seen += torch.autograd.grad(f(x), x, torch.full_like(x, 2))
    return seen


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@parity
def test_floor_division_that_overflows(compile, device, dtype):
    limits = torch.finfo(dtype)
    ends = torch.tensor([1, -2.5, limits.max, limits.min, limits.tiny, math.inf], dtype=dtype)
    a, b = torch.cartesian_prod(ends, ends).to(device).unbind(1)
    f = compile(lambda a, b: (a // b, a // 0.001))
    return f(a, b), f(a.repeat(2), b.repeat(2))


@pytest.mark.parametrize("device", DEVICES)
def test_factor_applies_where_the_devices_kernel_applies_it(device):
    def f(zero, large, small):
        return torch.addcmul(zero, large, small, value=4), torch.addcdiv(
            zero, large, large, value=4
        )

    operands = [torch.tensor([value], device=device) for value in (0.0, 2.0**127, 2.0**-127 * 4)]
    results = [y.item() for y in fulgurite.lower(f).run_passes("default")(*operands)]
    # The simulator's eager has the CPU's values, so CUDA's come from its source.
    assert results == ([16, 4] if device == "cuda" else [y.item() for y in f(*operands)])


@parity
def test_ints_beyond_int64(compile, device):
    f = compile(lambda x: (x / 2**63, x / (2**64 - 1), x < 2**63))
    return f(torch.tensor([2.0**62, -(2.0**61)], dtype=torch.double, device=device))


@parity
def test_changing_ints_do_not_wrap(compile, device):
    x = torch.ones(2, device=device)
    cubed = compile(lambda x, n: x / n**3)
    by_size = compile(lambda x, y: x * y.shape[0] ** 3)
    return (
        [cubed(x, n) * float(n) ** 3 for n in (2, 3, 2_500_000, 4)],
        [by_size(x, x[:1].expand(n)) for n in (2, 3, 2_500_000)],
    )


@parity(fallback=True)
def test_a_changing_int_outgrows_int64(compile, device):
    f = compile(lambda x, n: x * n)
    return [f(torch.ones(2, device=device), n) for n in (2, 3, 2**63 + 5)]


@parity(rejects=True)
def test_a_changing_fill_value_is_checked(compile, device):
    x, seen = torch.tensor([1.0, -1.0], device=device), []
    for given, values in ((x, (1.5, 2.5, -1e300, -math.inf)), (x.int(), (5, 6, 2**32 + 7, 7))):
        f = compile(lambda x, value: x.masked_fill(x > 0, value))
        seen += [raised(lambda: f(given, value)) or f(given, value) for value in values]  # noqa: B023
    return seen


@parity
def test_any_byte_but_zero_is_true(compile, device):
    mask = torch.tensor([0, 255, 2], dtype=torch.uint8, device=device).view(torch.bool)
    f = compile(lambda m, x: ((x * m).sum(), m.float().mean(), torch.where(~m, x, 5)))
    return f(mask, torch.ones(3, device=device))
