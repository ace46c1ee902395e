"""NaN, infinity, signed zero, ties and empty reductions."""

import math

import pytest
import torch
import torch.nn.functional as F
from parity.harness import (
    REAL_DEVICES,
    compiled_at_most,
    leaf,
    parity,
)


@parity
def test_algebraic_identities_keep_nan(compile, device):
    """x * 0 and x - x are NaN where x is not finite."""
    x = torch.tensor([1.0, math.nan, math.inf, -math.inf], device=device)
    return compile(lambda x: (x * 0, x - x, x / x))(x)


@parity
def test_clamp_and_maximum_propagate_non_finite(compile, device):
    """NaN in either operand wins, and a one-sided clamp lets infinity through."""

    def f(a, b):
        return a.maximum(b), a.minimum(b), a.clamp(min=0.5), a.relu(), a.amax()

    a = torch.tensor([math.nan, 1.0, math.inf, -math.inf], device=device)
    return compile(f)(a, torch.tensor([0.0, math.nan, 2.0, 2.0], device=device))


@parity
def test_sign_of_zero_is_kept(compile, device):
    """Negation flips the sign of zero, and adding zero clears it."""
    f = compile(lambda x: (1 / -x, 1 / (x + torch.zeros_like(x)), 1 / x.abs()))
    return f(torch.tensor([0.0, -0.0], device=device))


@parity
def test_tied_maxima_share_gradient_as_in_eager(compile, device):
    """amax and maximum split a tie, while max over a dimension picks one element."""

    def f(a, b, c):
        return a.amax(1).sum() + b.max(1).values.sum() + c.maximum(c.flip(1)).sum()

    ties = torch.tensor([[2.0, 2.0, 1.0], [3.0, 0.0, 3.0]], device=device)
    inputs = [ties.clone().requires_grad_() for _ in range(3)]
    return torch.autograd.grad(compile(f)(*inputs), inputs)


@parity
def test_gradients_at_kinks(compile, device):
    """relu, abs, clamp, pow and norm use eager's subgradient at their corner."""

    def f(a, b, c, d, e):
        return (a.relu() + b.abs() + c.clamp(0, 1) + d**0).sum() + e[:1].norm()

    corners = torch.tensor([0.0, 1.0], device=device)
    inputs = [corners.clone().requires_grad_() for _ in range(5)]
    return torch.autograd.grad(compile(f)(*inputs), inputs)


@parity
def test_argmax_with_nan_and_transposed_input(compile, device):
    """Indices refer to the logical order, and NaN counts as the largest value."""

    def f(x, y, holes):
        return x.cos().t().argmax(), (x.t() + y).max(1).indices, holes.argmax(1)

    holes = torch.tensor([[math.nan, 5.0, 1.0], [1.0, 1.0, math.nan]], device=device)
    x, y = torch.randn(8, 8, device=device), torch.randn(8, 8, device=device)
    return compile(f)(x, y, holes)


@parity
def test_ignored_targets_in_cross_entropy(compile, device):
    """Ignored targets are never used as indices, even if no other target is left."""
    f = compile(lambda logits, targets: F.cross_entropy(logits, targets))
    logits = torch.randn(3, 5, device=device, requires_grad=True)
    seen = []
    for targets in ([4, -100, 0], [-100, -100, -100]):
        loss = f(logits, torch.tensor(targets, device=device))
        seen.append((loss, torch.autograd.grad(loss, logits)))
    return seen


@parity
def test_fully_masked_rows(compile, device):
    x = torch.tensor(
        [[-math.inf, -math.inf], [0.0, -math.inf], [math.inf, 1.0], [1e30, -1e30]],
        device=device,
        requires_grad=True,
    )
    ys = compile(lambda x: (x.softmax(1), x.log_softmax(1), x.logsumexp(1)))(x)
    return ys, [torch.autograd.grad(y.sum(), x) for y in ys]


@parity
def test_activations_at_extreme_inputs(compile, device):
    functions = (
        torch.sigmoid,
        torch.tanh,
        F.softplus,
        F.silu,
        F.logsigmoid,
        torch.expm1,
        torch.erf,
    )
    values = [-math.inf, -1e30, -100.0, 0.0, 100.0, 1e30, math.inf, math.nan]
    # Long rows, since eager's scalar and vector loops can disagree about NaN.
    x = torch.tensor([values * 8] * len(functions), device=device, requires_grad=True)
    y = compile(lambda x: torch.stack([f(x[at]) for at, f in enumerate(functions)]))(x)
    return y, torch.autograd.grad(y.sum(), x)


@parity(devices=REAL_DEVICES)
def test_elu_at_extreme_inputs(compile, device):
    """At a NaN its CUDA and CPU kernels differ, and eager on the simulator runs the CPU's."""
    values = [-math.inf, -1e30, -100.0, 0.0, 100.0, 1e30, math.inf, math.nan]
    x = torch.tensor(values * 8, device=device, requires_grad=True)
    y = compile(lambda x: F.elu(x))(x)
    return y, torch.autograd.grad(y.sum(), x)


@parity
def test_small_and_large_arguments_keep_relative_accuracy(compile, device):
    def f(small, large):
        return (
            small.expm1() / small,
            small.log1p() / small,
            small.tanh() / small,
            large.sin(),
            large % 3,
        )

    return compile(f)(
        torch.tensor([1e-10, -1e-20, 1e-40], device=device),
        torch.tensor([1e6, 1e10, -3e20], device=device),
    )


@parity
def test_variance_survives_a_large_mean(compile, device):
    x = 1e4 + torch.arange(16.0, device=device).view(2, 8)
    return compile(lambda x: (x.var(1), x.std(), F.layer_norm(x, (8,)).round(decimals=1)))(x)


@parity
def test_long_sum_does_not_drift(compile, device):
    return compile(lambda x: (x.expand(1 << 22) * 0.1).sum())(torch.ones(1, device=device))


@parity
def test_rounding_and_float_division_at_their_edges(compile, device):
    def f(a, b):
        return (
            a.round(),
            a.round().signbit(),
            a.ceil().signbit(),
            a // b,
            a % b,
            a.fmod(b),
            a.sign(),
            (0 - a).signbit(),
        )

    a = torch.tensor([0.5, -0.5, 2.5, 1.0, -1.0, 0.0, 5.0, math.nan], device=device)
    return compile(f)(
        a, torch.tensor([0.1, 0.1, -2.0, 0.1, math.inf, 0.0, 0.0, 1.0], device=device)
    )


@parity
def test_nan_gradient_behind_where_is_kept(compile, device):
    x = torch.tensor([-1.0, 0.0, 4.0], device=device, requires_grad=True)
    y = compile(lambda x: torch.where(x > 0, x.sqrt(), 0.0))(x)
    return y, torch.autograd.grad(y.sum(), x)


@parity
def test_relu_blocks_a_non_finite_cotangent(compile, device):
    x = torch.full((4, 2), -1.0, device=device, requires_grad=True)
    f = compile(
        lambda x: torch.stack(
            [
                x[0].relu(),
                x[1].clamp(min=0),
                x[2].masked_fill(x[2] < 0, 0),
                x[3].maximum(x[3].detach() + 1),
            ]
        )
    )
    return torch.autograd.grad(f(x), x, torch.full_like(x, math.inf))


@parity
def test_gradients_of_products_and_spreads_at_zero(compile, device):
    def f(a, b, c, d):
        return a.prod() + b.cumprod(0).sum() + (c * 0).std() + F.normalize(d * 0, dim=0).sum()

    inputs = [torch.tensor([2.0, 0.0, 3.0], device=device, requires_grad=True) for _ in range(4)]
    return torch.autograd.grad(compile(f)(*inputs), inputs)


@parity
def test_reductions_over_nothing(compile, device):
    x = leaf(0, 3, device=device)
    ys = compile(
        lambda x: (
            x.sum(0),
            x.mean(0),
            x.prod(),
            x.logsumexp(0),
            x.softmax(0),
            x.T @ x,
            (x > 0).all(),
        )
    )(x)
    return ys, torch.autograd.grad(ys[1].sum(), x)


@parity
def test_recomputed_values_compare_equal_to_their_maximum(compile, device):
    x, w = leaf(8, 33, device=device), leaf(33, device=device)
    y = compile(lambda x, w: (x * w + x.exp()).tanh().mul(1.7).amax(1))(x / 4, w)
    return torch.autograd.grad(y.sum(), (x, w))


@parity
@pytest.mark.parametrize(
    ("mode", "rank"),
    [
        ("nearest", 2),
        ("nearest-exact", 1),
        ("linear", 1),
        ("bilinear", 2),
        ("bicubic", 2),
        ("trilinear", 3),
    ],
)
def test_interpolation_by_an_uneven_factor(compile, device, mode, rank):
    f, seen = compile(lambda x: F.interpolate(x, scale_factor=2.1, mode=mode)), []
    for size in (4, 6, 8):
        x = torch.randn(1, 2, *[size] * rank, device=device, requires_grad=True)
        seen.append((y := f(x), torch.autograd.grad(y.sin().sum(), x)))
    return seen, compiled_at_most(f, 2)


@parity
def test_margin_losses_and_shrinks_at_their_corners(compile, device):
    def f(x, labels):
        margins = F.multilabel_margin_loss(x, labels) + F.multi_margin_loss(x, labels[1:2])
        return margins + F.softshrink(x / x).nan_to_num().sum()

    x = torch.tensor([1.0, 0.0, 0.4, 0.8], device=device, requires_grad=True)
    y = compile(f)(x, torch.tensor([3, 0, -1, 1], device=device))
    return y, torch.autograd.grad(y, x)


@parity(devices=["cpu"])
def test_rows_of_equal_numbers_have_no_spread(compile, device):
    x = torch.full((2, 7), 0.1, requires_grad=True)
    spread, normal = compile(lambda x, y: (x.std(1), F.layer_norm(y, (768,))))(
        x, torch.full((2, 768), 1000.1)
    )
    return spread, normal, torch.autograd.grad(spread.sum(), x)


@parity
def test_power_of_one_half_given_as_a_tensor_is_no_square_root(compile, device):
    y = compile(lambda x: x ** torch.full_like(x, 0.5))(
        torch.tensor([-math.inf, -0.0] * 32, device=device)
    )
    return y, y.signbit()


@parity(devices=REAL_DEVICES)
def test_compiling_runs_no_embedding_bag_without_a_bag(compile, device):
    def bags(index, table, offsets):
        return F.embedding_bag(index, table, offsets, mode="max", include_last_offset=True)

    index, offsets = (torch.tensor(x, device=device) for x in ([0, 1, 1, 4], [0, 3, 4]))
    return compile(bags)(index, torch.randn(5, 5, device=device, requires_grad=True), offsets)


@parity
def test_compiling_gives_lapack_no_made_up_pivots(compile, device):
    a = torch.randn(5, 5, device=device)
    factors, pivots = torch.linalg.ldl_factor(a @ a.t() + torch.eye(5, device=device))
    return compile(torch.linalg.ldl_solve)(factors, pivots, torch.randn(5, 2, device=device))


@parity
def test_short_products_and_extrema_with_indices(compile, device):
    """The first of equals wins, and the first NaN. A product overflows in eager's order."""

    def f(x, counts, factors):
        return *x.max(1), *counts.min(0, True), x.argmin(1), x[0].argmax(), factors.prod(1)

    nan, inf = torch.nan, torch.inf
    rows = [[1, 3, 3], [nan, 9, nan], [2, nan, inf], [-inf] * 3, [0, -1, -1]]
    x, counts = torch.tensor(rows, device=device), torch.randint(2, (8, 5), device=device)
    factors = torch.tensor([[2, 3, -4], [0, 1e30, 1e30 if device == "cpu" else 2]], device=device)
    results = compile(f)(x.requires_grad_(), counts, factors)
    return results, torch.autograd.grad(results[0].sum(), x)
