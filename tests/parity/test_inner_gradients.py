"""`torch.autograd.grad` and `requires_grad_()` inside of a program."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from parity.harness import SLOW_DEVICES, assert_same, graph_breaks, layout, leaf, parity, raised
from torch import nn
from torch.autograd import grad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fulgurite
from fulgurite.ir import functions

# These do not depend on the device.
on_cpu = parity(devices=["cpu"])


def slope(y, x):
    return grad(y.sum(), x, create_graph=True)[0]


def mlp(device, *widths):
    layers = [x for pair in itertools.pairwise(widths) for x in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1]).to(device)


def gradients(*tensors):
    return [x.grad for x in tensors]


@parity
def test_a_loss_on_second_derivatives_trains(compile, device):
    net, points = mlp(device, 2, 8, 8, 1), leaf(16, 2, device=device)

    def residual(points):
        u = net(points)[:, 0]
        u_t, u_x = slope(u, points).unbind(1)
        return (u_t + u * u_x - 0.3 * slope(u_x, points)[:, 1]).square().mean()

    (loss := (program := compile(residual))(points)).backward()
    return loss, gradients(points, *net.parameters()), graph_breaks(program)


@on_cpu
def test_a_parameter_that_no_derivative_reads_keeps_no_gradient(compile, device):
    net, x = mlp(device, 2, 4, 1), leaf(3, 2, device=device)
    compile(lambda x: slope(net(x), x).square().sum())(x).backward()
    assert net[-1].bias.grad is None
    return gradients(x, *net.parameters())


@on_cpu
def test_a_fourth_derivative_with_sizes_that_change(compile, device):
    def fourth(x):
        y = x.sin() * x.exp()
        for _ in range(4):
            y = slope(y, x)
        return y

    program = compile(fourth, dynamic=True)
    return [program(leaf(n, device=device)) for n in (3, 5)], graph_breaks(program)


@on_cpu
def test_by_a_view_only_the_uses_of_that_view_count(compile, device):
    def by_view(x):
        same = x.view_as(x)
        return slope(same.view(-1).sin() * x.view(-1), same)

    (y := compile(by_view)(x := leaf(2, 3, device=device))).sum().backward()
    return y, x.grad


@on_cpu
def test_several_outputs_inputs_and_cotangents(compile, device):
    def several(a, b, unused, cotangent):
        hidden = a * b
        outputs = hidden.exp(), (hidden * a).sum(), hidden
        seeds = cotangent, None, cotangent * 2
        return grad(outputs, (a, hidden, unused, b), seeds, create_graph=True, allow_unused=True)

    inputs = [leaf(3, device=device) for _ in range(4)]
    results = (program := compile(several))(*inputs)
    sum(y.square().sum() for y in results if y is not None).backward()
    return results, gradients(*inputs), graph_breaks(program)


@on_cpu
def test_a_gradient_that_is_constant_has_no_history(compile, device):
    return compile(lambda x: slope(x * 3, x))(leaf(3, device=device))


@parity
def test_forces_by_a_new_leaf_under_no_grad(compile, device):
    net = mlp(device, 3, 4, 1)

    def forces(positions):
        with torch.enable_grad():
            positions = positions.detach().requires_grad_()
            energy = net(positions).sum()
            return energy, -grad(energy, positions)[0]

    with torch.no_grad():
        return (program := compile(forces))(torch.randn(5, 3, device=device)), graph_breaks(program)


@on_cpu
def test_gradients_that_are_columns_of_one_tensor(compile, device):
    net = mlp(device, 2, 4, 1).requires_grad_(False)

    def columns(points):
        x, t = points[:, :1].clone().requires_grad_(True), points[:, 1:] * 1
        u = net(torch.cat([x, t.requires_grad_()], 1))
        return grad(u, (x, t), torch.ones_like(u), create_graph=True)

    results = compile(columns)(torch.randn(4, 2, device=device))
    return results, [y.stride() for y in results]


@on_cpu
def test_a_leaf_that_leaves_the_program_gets_its_gradient(compile, device):
    def with_leaf(x):
        x = (x * 2).requires_grad_()
        return x, x.sin().sum()

    x, loss = compile(with_leaf)(torch.randn(3, device=device))
    loss.backward()
    return x.is_leaf, x.grad


@on_cpu
def test_an_input_is_updated_by_its_gradient(compile, device):
    def descend(x):
        for _ in range(2):
            (step,) = grad(x.square().sin().sum(), x)
            with torch.no_grad():
                x -= 0.1 * step

    compile(descend)(x := leaf(4, device=device))
    return x, x.grad


@on_cpu
@pytest.mark.parametrize("untracked", [torch.Tensor.detach, lambda x: x.data])
def test_uses_before_an_untracked_write_count(compile, device, untracked):
    def around_a_write(x):
        y = x * 2
        untracked(x).clamp_(-0.1, 0.1)
        return slope(y + x.sin(), x)

    (y := compile(around_a_write)(x := leaf(4, device=device))).sum().backward()
    return y, x, x.grad


@parity(fallback=True, devices=["cpu"])
def test_a_view_keeps_its_history_after_a_write_through_data(compile, device):
    def around_a_write(x):
        y = (row := (x * 2)[0]) * 3
        row.data.clamp_(0, 1)
        return slope(y + row.sin(), row)

    return compile(around_a_write)(leaf(2, 3, device=device))


@parity(fallback=True, devices=["cpu"])
def test_a_view_from_before_a_leaf_does_not_lead_to_it(compile, device):
    def too_late(x):
        first = (x := x * 2)[:, :1]
        return slope((first * x.requires_grad_()).sin(), x)

    return compile(too_late)(torch.randn(3, 2, device=device))


@on_cpu
def test_an_input_that_comes_from_another_is_noticed(compile, device):
    program = compile(lambda x, y: grad((x * y).sum(), x)[0])
    x = leaf(3, device=device)
    return program(x, leaf(3, device=device)), program(x, x.sin()), program(x.cos(), x)


@on_cpu
def test_a_hook_that_is_added_later_is_called(compile, device):
    program, x = compile(lambda x: grad(x.sin().sum(), x)[0] + 1), leaf(3, device=device)
    results = [program(x)]
    for _ in range(2):
        with x.register_hook(lambda g: g * 2):
            results.append(program(x))
        results.append(program(x))
    return results


@on_cpu
def test_a_retained_gradient_is_set(compile, device):
    program, x = compile(lambda x: grad(x.sin().sum(), x)[0] + 1), leaf(3, device=device)
    program(x * 1)
    (y := x * 2).retain_grad()
    return program(y), y.grad


@parity(fallback=True, devices=["cpu"])
def test_a_gradient_that_is_a_view_of_its_cotangent(compile, device):
    cotangent = torch.randn(6, device=device)
    (y,) = compile(lambda x, c: grad(x.view(-1) + 1, x, c))(leaf(2, 3, device=device), cotangent)
    cotangent.zero_()
    return y, layout(y)


@parity(rejects=True, devices=["cpu"])
def test_errors_are_eagers(compile, device):
    x, y = leaf(3, device=device), leaf(3, device=device)

    def twice(x):
        z = x.exp().sum()
        return grad(z, x)[0] + grad(z, x)[0]

    def overwritten(x):
        z = x.exp()
        return grad(z.mul_(2).sum(), x)

    wrong = twice, overwritten, lambda x: grad(x * 2, x), lambda x: grad(x.exp().sum(), y)
    return compile(torch.sin)(x), [raised(lambda f=f: compile(f)(x)) for f in wrong]


@on_cpu
def test_dropout_has_one_mask_in_every_derivative(compile, device):
    def both(x):
        y = F.dropout(x, 0.5).square()
        return y, slope(y, x)

    y, by_x = compile(both)(x := leaf(64, device=device))
    by_x.sum().backward()
    return torch.equal(y == 0, by_x == 0), torch.equal(y == 0, x.grad == 0)


@on_cpu
def test_through_a_checkpoint_and_under_autocast(compile, device):
    net = mlp(device, 3, 4, 1)

    def penalty(x):
        with torch.autocast(device, torch.bfloat16):
            y = checkpoint(net, x, use_reentrant=False)
        return slope(y, x).square().sum()

    compile(penalty)(leaf(5, 3, device=device)).backward()
    return [p.grad.bfloat16() for p in net.parameters() if p.grad is not None]


@pytest.mark.parametrize("device", SLOW_DEVICES)
def test_attention_has_the_derivatives_that_its_kernel_lacks(device):
    def curvature(x, mask):
        causal = F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True)
        y = F.scaled_dot_product_attention(causal, x, x, mask)
        return slope(slope(y.square(), x).square(), x)

    def observed(function):
        y = function(x, mask)
        return y, grad(y.square().sum(), x)

    x, mask = leaf(1, 2, 8, 8, device=device), torch.randn(8, 8, device=device)
    with sdpa_kernel(SDPBackend.MATH):
        expected = observed(curvature)
    program = fulgurite.lower(curvature, fullgraph=True, fallback=False).run_passes("default")
    for actual, wanted in zip(observed(program), expected, strict=True):
        torch.testing.assert_close(actual, wanted, rtol=1e-3, atol=1e-2)


@on_cpu
@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2),
        lambda: nn.ConvTranspose1d(4, 3, 3, stride=2, output_padding=1, dilation=2),
    ],
)
def test_convolutions_have_derivatives_by_every_operand(compile, device, layer):
    layer = layer().double()
    x = leaf(2, 4, *[5] * (layer.weight.ndim - 2), device=device, dtype=torch.float64)

    def penalty(x):
        by_all = grad(layer(x).sin().sum(), (x, *layer.parameters()), create_graph=True)
        return sum(g.square().sum() for g in by_all)

    compile(penalty)(x).backward()
    return gradients(x, *layer.parameters())


@on_cpu
def test_diagonals(compile, device):
    def traces(x):
        y = torch.diagonal_scatter(x.sin(), x[0].cos(), 0, 2, 0)
        return y.diagonal(dim1=0, dim2=2).exp()

    (y := compile(traces)(x := leaf(3, 2, 3, device=device))).sum().backward()
    return y, x.grad


def matmuls_in_backward(function, *inputs):
    module = fulgurite.lower(function, inputs).run_passes("autodiff,dce").ir
    return sum("aten.mm." in op.name for op in functions.body(functions.lookup(module, "backward")))


def test_zeros_do_not_go_back_through_a_piecewise_linear_net():
    net, x = nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 1)), leaf(5, 3, device="cpu")

    def penalty(x):
        return slope(net(x), x).square().sum()

    assert matmuls_in_backward(penalty, x) == 3
    program = fulgurite.lower(penalty).run_passes("default")
    found, expected = (
        grad(f(x), (x, *net.parameters()), allow_unused=True) for f in (program, penalty)
    )
    assert_same(found, expected)


def test_two_gradients_of_one_output_share_their_backward():
    net, x, t = mlp("cpu", 2, 4, 1), leaf(5, 1, device="cpu"), leaf(5, 1, device="cpu")

    def apart(x, t):
        u = net(torch.cat([x, t], 1))
        return (slope(u, x) * slope(u, t)).sum()

    def together(x, t):
        u_x, u_t = grad(net(torch.cat([x, t], 1)).sum(), (x, t), create_graph=True)
        return (u_x * u_t).sum()

    assert matmuls_in_backward(apart, x, t) == matmuls_in_backward(together, x, t)


@on_cpu
def test_equal_gradients_that_are_returned_keep_their_own_histories(compile, device):
    def twice(x, w):
        y = x * w
        return slope(y, x) * 2, slope(y, x) * 3

    first, second = compile(twice)(leaf(3, device=device), w := leaf(3, device=device))
    first.sum().backward()
    second.sum().backward()
    return w.grad


def test_a_pass_before_autodiff_changes_the_derivative_too():
    @fulgurite.rewrite(fulgurite.aten("sin"))
    def cosine(op, x):
        return fulgurite.aten("cos")(x)

    x = leaf(4, device="cpu")
    program = fulgurite.lower(lambda x: slope(x.sin(), x))
    torch.testing.assert_close(program.run_passes([cosine, "default"])(x), -x.sin())
    torch.testing.assert_close(program.run_passes("default", check=True)(x), x.cos())
