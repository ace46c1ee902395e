"""Type promotion, autocast, explicit casts and integer arithmetic."""

import pytest
import torch
import torch.nn.functional as F
from parity.harness import leaf, parity, raised
from torch import nn


@parity
def test_zero_dim_operand_does_not_widen(compile, device):
    """A zero-dimensional float64 operand leaves a float32 result float32."""
    x = torch.randn(3, device=device, requires_grad=True)
    k = torch.tensor(0.5, device=device, dtype=torch.float64, requires_grad=True)
    quotient, larger = compile(lambda x, k: (x / k, torch.maximum(k, x)))(x, k)
    (quotient + larger).sum().backward()
    return quotient, larger, x.grad, k.grad


@parity
def test_result_dtypes_of_mixed_operands(compile, device):
    """where, cat, clamp, sum and randint choose eager's result dtype."""

    def f(x, n):
        return (
            torch.where(x > 0, 1.5, -1.5),
            torch.cat([x, n]),
            n.clamp(min=0.5),
            n.sum(),
            torch.randint(3, 4, (2,), device=x.device),
        )

    n = torch.tensor([-2, 0, 3], device=device, dtype=torch.int32)
    return compile(f)(torch.randn(3, device=device), n)


@parity
def test_explicit_narrowing_cast_rounds(compile, device):
    """A cast to a narrower float rounds even if it is widened straight away."""
    f = compile(lambda x: (x.half().float() - x, x.bfloat16().float() - x))
    return f(torch.randn(16, device=device) * 100)


@parity
def test_autocast_changes_between_calls(compile, device):
    """The caller's autocast applies to the calls made under it and to no other."""
    f = compile(lambda x, w: F.linear(x, w))
    x = torch.arange(6.0, device=device).view(2, 3)
    w = torch.ones(4, 3, device=device, requires_grad=True)
    before = f(x, w)
    with torch.autocast(device, torch.bfloat16):
        during, mixed = f(x, w), f(x.bfloat16(), w)
    mixed.sum().backward()
    return before, during, mixed, f(x, w), w.grad


@parity
def test_autocast_region_inside_function(compile, device):
    """An autocast region narrows only the operators inside it."""

    def f(x, kernel):
        with torch.autocast(x.device.type, torch.bfloat16):
            narrow = F.conv1d(x, kernel)
        return narrow, F.conv1d(x, kernel)

    x = torch.arange(10.0, device=device).view(1, 2, 5)
    return compile(f)(x, torch.ones(3, 2, 2, device=device))


@parity
def test_integer_division_with_negative_operands(compile, device):
    """Floor and truncating division keep their signs and all 64 bits."""

    def f(a, b):
        return a // b, a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a / b

    a = torch.tensor([7, -7, 7, -7, 2**60 + 1], device=device)
    return compile(f)(a, torch.tensor([2, 2, -2, -2, 3], device=device))


@parity
def test_small_integers_wrap_after_every_operator(compile, device):
    def f(a, b, c):
        return (a + a) // 2, (b - 5).float(), (c + 1) > c, c.abs(), a.sum(), -b, (c * c) >> 3

    a = torch.tensor([100, -128], device=device, dtype=torch.int8)
    b = torch.tensor([3, 255], device=device, dtype=torch.uint8)
    return compile(f)(a, b, torch.tensor([2**31 - 1, -(2**31)], device=device, dtype=torch.int32))


@parity
def test_shifts_and_powers_out_of_range(compile, device):
    a, b = torch.tensor([[1, -8, 3, -1, 2], [64, 70, 45, -3, -1]], device=device)
    return compile(lambda a, b: (a << b, a >> b, a**b))(a, b)


@parity
def test_comparison_with_a_scalar_that_the_dtype_cannot_hold(compile, device):
    def f(small, large, half):
        return small > -1, small < 256, small == 511, large == 2**53 + 1, large > 0.5, half == 0.1

    small = torch.tensor([0, 255], device=device, dtype=torch.uint8)
    large = torch.tensor([2**53, 2**53 + 1], device=device)
    return compile(f)(small, large, torch.tensor([0.1, 0.2], device=device, dtype=torch.float16))


@parity
def test_bool_arithmetic_saturates(compile, device):
    def f(a, x):
        return (
            (a + a).int(),
            a.sum(),
            ~a,
            a.cumsum(0),
            x.bool().float(),
            x.long(),
            x.long().bool(),
            x.any(),
        )

    return compile(f)(
        torch.tensor([True, False, True], device=device),
        torch.tensor([0.5, -256.7, -0.0], device=device),
    )


@parity
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_reductions_accumulate_in_float(compile, device, dtype):
    x = torch.full((4096,), 30.0, device=device, dtype=dtype, requires_grad=True)
    ys = compile(lambda x: (x.mean(), x.sum(), x.softmax(0), x.norm(), x.sum(dtype=torch.float32)))(
        x
    )
    return ys, torch.autograd.grad(ys[0], x)


@parity
def test_complex_gradients_are_conjugated(compile, device):
    z, x = leaf(4, device=device, dtype=torch.complex64), leaf(4, device=device)

    def f(z, x):
        rotated = torch.view_as_complex(x.view(2, 2) * 2) * z[:2]
        return (z * z.conj() * x + z).abs().sum() + torch.view_as_real(rotated).sin().sum()

    loss = compile(f)(z, x)
    return loss, torch.autograd.grad(loss, (z, x))


@parity
def test_default_dtype_changes_between_calls(compile, device):
    f, n = (
        compile(lambda n: (n / 3, n * 0.1, n.sqrt(), torch.ones(2, device=n.device))),
        torch.arange(3, device=device),
    )
    before = f(n)
    torch.set_default_dtype(torch.float64)
    try:
        during = f(n)
    finally:
        torch.set_default_dtype(torch.float32)
    return before, during, f(n)


@parity
def test_backward_under_autocast_keeps_the_precision_of_forward(compile, device):
    x, w = leaf(3, 3, device=device), leaf(3, 3, device=device)

    def f(x, w):
        with torch.autocast(x.device.type, enabled=False):
            exact = x @ w
        return exact, x @ w

    with torch.autocast(device, torch.bfloat16):
        exact, narrow = compile(f)(x, w)
    return exact, narrow, torch.autograd.grad(exact.sum(), (x, w))


@parity
def test_weight_update_between_calls_under_one_autocast(compile, device):
    model, x = nn.Linear(3, 3).to(device), torch.ones(2, 3, device=device)
    compiled = compile(model)
    with torch.autocast(device, torch.bfloat16):
        with torch.no_grad():
            first = compiled(x)
        torch.clear_autocast_cache()
        model.weight.detach().add_(1)
        second = compiled(x)
    second.sum().backward()
    return first, second, model.weight.grad


@parity
def test_grad_scaler_sees_half_precision_overflow(compile, device):
    model, scales = nn.Linear(3, 2).to(device), []
    compiled, optimizer = (
        compile(lambda x: model(x).float().sum()),
        torch.optim.SGD(model.parameters(), 0.1),
    )
    scaler = torch.amp.GradScaler(device, init_scale=2.0**17)
    for _ in range(4):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = compiled(torch.ones(1, 3, device=device))
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        scales.append(scaler.get_scale())
    return scales, model.weight


@parity
def test_float8_round_trip(compile, device):
    x = torch.tensor([0.3, -17.0, 440.0, 1e-3], device=device)
    return compile(lambda x: (x * 1.01).to(torch.float8_e4m3fn).float() + 1)(x)


@parity
def test_complex_python_scalar(compile, device):
    return compile(lambda x: (x * 2j).exp())(leaf(4, device=device))


@parity(rejects=True)
@pytest.mark.parametrize(
    "norm", [lambda x, w: F.layer_norm(x, (4,), w, w), lambda x, w: F.group_norm(x, 2, w, w)]
)
def test_only_some_devices_take_wide_parameters_for_a_half_norm(compile, device, norm):
    f, x, w = compile(norm), torch.randn(3, 4, device=device), torch.ones(4, device=device)
    return f(x, w), raised(lambda: f(x.bfloat16(), w))
