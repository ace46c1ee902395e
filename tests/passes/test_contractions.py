import pytest
import torch
from parity.harness import DEVICES
from torch import func, nn

import fulgurite
from fulgurite import aten
from fulgurite.ir import functions

MATMULS = [aten(name) for name in ("mm", "bmm", "addmm", "linear")]
SIMPLIFIED = "autodiff,decompose,canonicalize,cse,simplify-matmuls"


def ops_of(function, *inputs):
    return functions.bodies(fulgurite.lower(function, inputs).run_passes(SIMPLIFIED).ir)


def largest(function, *inputs):
    return max(y.numel for op in ops_of(function, *inputs) for y in op.values if y.is_tensor)


def assert_agrees(function, *inputs, **options):
    program = fulgurite.lower(function, fallback=False, **options).run_passes("default")
    exact = function(*(x.double() for x in inputs))
    torch.testing.assert_close(program(*inputs).double(), exact, rtol=1e-4, atol=1e-4)
    return program


def norms(a, b):
    return (a.mT @ b).flatten(1).norm(dim=1)


def clipped(a, b):
    grads = a.mT @ b
    return (grads / grads.square().sum((1, 2), keepdim=True).sqrt().clamp(min=1)).sum(0)


def weighted(a, b):
    return torch.einsum("i,ijk->jk", a[:, 0, 0], a.mT @ b) / 3


def tangent_kernel(a, b):
    jacobian = (a.mT @ b).flatten(1)
    return jacobian @ jacobian.T / 100


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "function, length", [(norms, 1), (norms, 6), (clipped, 3), (weighted, 1), (tangent_kernel, 2)]
)
def test_no_gradient_of_an_example_is_built(function, length, device):
    a, b = torch.randn(16, length, 64, device=device), torch.randn(16, length, 48, device=device)
    assert largest(function, a, b) < 16 * 64 * 48 / 4
    assert_agrees(function, a, b)


def test_sizes_may_change():
    program = assert_agrees(clipped, torch.randn(16, 3, 64), torch.randn(16, 3, 48), dynamic=True)
    a, b = torch.randn(3, 7, 9), torch.randn(3, 7, 2)
    torch.testing.assert_close(program(a, b), clipped(a, b))
    assert len(program.graphs) == 1


def test_terms_that_cancel_keep_their_digits():
    a, b = torch.randn(16, 1, 64), torch.randn(16, 1, 48)
    a, b = torch.cat([a, a], 1), torch.cat([b, -b], 1)
    b[1:, 1] *= 1.0001
    assert_agrees(norms, a, b)


def test_factors_of_any_size_do_not_overflow():
    assert_agrees(norms, torch.randn(16, 2, 64) * 1e25, torch.randn(16, 2, 48) * 1e-25)


def test_a_product_that_is_needed_anyway_stays():
    a, b = torch.randn(16, 6, 64), torch.randn(16, 6, 48)
    ops = ops_of(lambda a, b: ((g := a.mT @ b).sum(0), g.relu()), a, b)
    assert sum(op.operator in MATMULS for op in ops) == 1


def test_per_example_gradients_of_a_net():
    net = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).requires_grad_(False)

    def total_norms(x):
        def loss(weights, row):
            return func.functional_call(net, weights, row[None]).square().sum()

        grads = func.vmap(func.grad(loss), (None, 0))(dict(net.named_parameters()), x)
        return sum(g.flatten(1).square().sum(1) for g in grads.values())

    x = torch.randn(32, 64)
    assert largest(total_norms, x) == 64 * 64
    program = fulgurite.lower(total_norms, fallback=False).run_passes("default")
    torch.testing.assert_close(program(x), total_norms(x))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("inner, outer", [(1, 3), (3, 1)])
def test_thin_layers_are_fused(inner, outer, device):
    net = nn.Sequential(nn.Linear(inner, 32), nn.Tanh(), nn.Linear(32, outer)).to(device)
    x = torch.randn(8, 256, inner, device=device, requires_grad=True)

    def observed(model):
        y = model(x)
        return y, torch.autograd.grad(y.square().mean(), (x, *net.parameters()))

    program = fulgurite.lower(net, fallback=False).run_passes("default")
    torch.testing.assert_close(observed(program), observed(net), rtol=1e-4, atol=1e-5)
    left = sum(op.operator in MATMULS for op in functions.bodies(program.ir))
    assert left <= (1 if device == "cpu" else 4)


def test_an_outer_product_keeps_infinities_and_nans():
    b = torch.tensor([[-1.0, 0.0, torch.inf, torch.nan]])
    a = b.T.repeat(4096, 1)
    program = fulgurite.lower(torch.mm, fallback=False).run_passes("default")
    torch.testing.assert_close(program(a, b), a @ b, rtol=0, atol=0, equal_nan=True)
    assert program.explain().fusions == 1


@pytest.mark.parametrize(
    ("taps", "options", "has_bias"),
    [(4, {"padding": 3}, True), (3, {"padding": 1, "dilation": 2}, False)],
)
def test_short_depthwise_convolution_is_written_out(taps, options, has_bias):
    def function(x, weight, *bias):
        return torch.nn.functional.conv1d(x, weight, *bias, groups=64, **options)

    x = torch.randn(4, 256, 64).mT if has_bias else torch.randn(4, 64, 256)
    inputs = [x, torch.randn(64, 1, taps), *[torch.randn(64)] * has_bias]
    inputs = [x.requires_grad_() for x in inputs]
    program = fulgurite.lower(function, inputs).run_passes("default")
    got, want = program(*inputs), function(*inputs)
    torch.testing.assert_close(got, want, check_stride=True)
    cotangent = torch.randn_like(want) / 8
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, cotangent) for y in (got, want)), rtol=1e-4, atol=1e-4
    )
    assert str(program).count("aten.convolution") == 1  # That of the reference.
