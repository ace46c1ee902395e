"""`torch.func` and dual tensors inside a program."""

import pytest
import torch
import torch.nn.functional as F
from parity.harness import (
    assert_same,
    compiled_at_most,
    graph_breaks,
    leaf,
    names_of,
    parity,
    raised,
    torch_before,
)
from torch import nn
from torch.autograd import forward_ad
from torch.func import (
    functional_call,
    grad,
    grad_and_value,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    vjp,
    vmap,
)
from torch.nn.attention import SDPBackend, sdpa_kernel

import fulgurite
from fulgurite.ir import functions
from fulgurite.ir.errors import PassFailed

on_cpu = parity(devices=["cpu"])
in_eager = parity(devices=["cpu"], fallback=True)


def double(*shape, device="cpu"):
    return leaf(*shape, device=device, dtype=torch.float64)


def observe(f, *inputs):
    """The results, their strides, and the gradients through them."""
    results = f(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    losses = [y.sin().sum() for y in results if y.requires_grad]
    wanted = [x for x in inputs if x.requires_grad]
    grads = torch.autograd.grad(sum(losses), wanted, allow_unused=True) if losses else None
    strides = [y.squeeze().stride() for y in results]
    return results, strides, inputs, grads, graph_breaks(f)


@parity
def test_laplacian_trains(compile, device):
    net = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)).to(device)
    f = compile(lambda x: vmap(hessian(lambda point: net(point)[0]))(x).diagonal(0, 1, 2).sum(1))
    y = f(torch.randn(3, 2, device=device))
    y.square().sum().backward()
    return y, [weight.grad for weight in net.parameters()], graph_breaks(f)


@parity
def test_gradient_of_each_example(compile, device):
    net = nn.Linear(4, 3).to(device)

    def loss(weights, x, label):
        return F.cross_entropy(functional_call(net, weights, x[None]), label[None])

    f = compile(lambda *given: vmap(grad_and_value(loss), (None, 0, 0))(*given))
    weights = {name: weight.detach() for name, weight in net.named_parameters()}
    labels = torch.tensor([2, 0], device=device)
    return f(weights, torch.randn(2, 4, device=device), labels), graph_breaks(f)


def writes_to_views(x):
    y = x.sin()
    y[0].mul_(2)
    y.t()[1] = x[:, 0] * 3
    return (y * x).sum()


def fills_a_buffer(x):
    buffer = torch.zeros(3, 3, dtype=x.dtype)
    buffer[1:].copy_(x)
    return buffer.cos()


def partly_without_grad(x):
    with torch.no_grad():
        constant = x * x
    return (x * constant * x.data).sum()


def under_no_grad(x):
    with torch.no_grad():
        return grad(lambda x: x.sin().sum())(x), *vjp(torch.cos, x)[1](x)


def with_dual_tensors(x):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(forward_ad.make_dual(x.t(), x.view(3, 2)).exp()[1:]))


def normalized(x):
    return F.batch_norm(x, None, None, training=True).sin().sum()


# Under `grad`, Dynamo takes `one_hot` to need its data there.
HOT_BREAKS = torch_before("2.13")


def hot(x):
    return (x * F.one_hot(x.argmax(-1), 3).add_(1)).sum()


PROGRAMS = {
    "grad of writes": grad(writes_to_views),
    "jvp of writes": lambda x: jvp(fills_a_buffer, (x,), (x * 2,)),
    "vmap of writes": lambda x: vmap(writes_to_views, 1)(x[:, None].expand(2, 4, 3)),
    "no_grad inside": lambda x: (
        grad(partly_without_grad)(x),
        *jvp(partly_without_grad, (x,), (x,)),
    ),
    "no_grad outside": under_no_grad,
    "dual tensors": with_dual_tensors,
    "views": lambda x: (
        vmap(lambda row: row[1:], 1, 1)(x),
        vmap(lambda _: x)(x),
        grad(torch.sum)(x),
    ),
    "chunks": lambda x: (vmap(torch.sin, 1, chunk_size=2)(x), jacrev(torch.cos, chunk_size=4)(x)),
    "has_aux": jacfwd(lambda x: (x.sin(), x * 2), has_aux=True),
    "forward over forward": jacfwd(jacfwd(lambda x: (x.sin() * x).sum())),
    "batch norm": hessian(lambda x: normalized(x.view(3, 2))),
    "one_hot": lambda x: (vmap(hot)(x), (hot if HOT_BREAKS else grad(hot))(x)),
    "slow fallback": vmap(lambda row: row * torch.histc(row.detach(), 3)),
    "complex": lambda x: jvp(lambda x: (x * 1j).exp().conj().real * x, (x,), (x * 2,)),
    "convolution": lambda x: jvp(lambda image: F.conv1d(image, x[None]), (x,), (x.cos(),)),
}


@on_cpu
@names_of(PROGRAMS, "grad of writes", "no_grad outside", "dual tensors")
def test_program(compile, device, name):
    f = PROGRAMS[name]
    return observe(compile(lambda x: f(x)), double(2, 3))


@pytest.mark.sweep
@on_cpu
def test_vmap_writes_to_its_inputs(compile, device):
    def f(x, mean, variance):
        return vmap(lambda *given: F.batch_norm(*given, training=True))(x, mean, variance)

    return observe(compile(f), torch.randn(2, 4, 3), torch.zeros(2, 3), torch.ones(2, 3))


@pytest.mark.sweep
@on_cpu
def test_autocast_inside_a_transform(compile, device):
    def loss(weight, x):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(x, weight).float().square().sum()

    f = compile(lambda weight, x: vmap(grad(loss), (None, 0))(weight, x))
    return f(torch.randn(3, 3), torch.randn(2, 3)).bfloat16()


@on_cpu
def test_missing_tangent_times_infinity_is_zero_and_still_gives_a_gradient(compile, device):
    f = compile(lambda x, scale: jvp(lambda x: x * scale, (x,), (torch.ones(2),))[1])
    return observe(f, torch.tensor([torch.inf, 1.0], requires_grad=True), leaf(2, device=device))


def test_missing_tangent_is_not_multiplied():
    program = fulgurite.lower(lambda x, weight: jvp(lambda x: x @ weight, (x,), (x,))[1])
    x, weight = torch.randn(2, 3, 3)
    torch.testing.assert_close(program(x, weight), x @ weight)
    names = [op.name for op in functions.bodies(program.graphs[0].captured)]
    assert names.count("torch.aten.mm.default") == 1


@on_cpu
def test_randomness_flags(compile, device):
    def f(x):
        ys = [vmap(F.dropout, randomness=kind)(x) for kind in ("same", "different")]
        return [(y[0] == y[1]).all() for y in ys]

    x = torch.ones(2, 64, requires_grad=True)
    return compile(f)(x), graph_breaks(f)


@pytest.mark.sweep
@on_cpu
def test_sizes_change(compile, device):
    f = compile(lambda x, weight: jvp(lambda x: (x @ weight).tanh() * 2, (x,), (x,)), dynamic=True)
    return [observe(f, double(n, 3), double(3, 3)) for n in (2, 4, 5)], compiled_at_most(f, 1)


AROUND = {
    "grad": lambda f: grad(lambda x: f(x).sin().sum()),
    "vmap": lambda f: lambda x: vmap(f)(torch.stack([x, x * 2])),
    "jvp": lambda f: lambda x: jvp(f, (x,), (x.cos(),)),
}


@on_cpu
@names_of(AROUND, "grad")
def test_transforms_inside_and_around(compile, device, name):
    f = compile(
        lambda x: vmap(
            lambda row: jvp(grad(lambda y: (y * y.exp()).sum()), (row.sin(),), (row,))[1]
        )(x)
    )
    return AROUND[name](f)(double(2, 3))


def state_of_pytorch():
    with torch.autograd.graph.save_on_cpu(), forward_ad.dual_level() as level:
        return level, fulgurite.torch_internals.transforms.kinds_of_levels()


@on_cpu
def test_error_inside_transforms_leaves_them_all(compile, device):
    def f(x, index):
        return jvp(grad(lambda x: vmap(torch.gather, (0, None, 0))(x, 0, index).sum()), (x,), (x,))

    program, x = compile(f), torch.randn(2, 3)
    error = raised(lambda: program(x, torch.tensor([[0], [7]])))
    return error, state_of_pytorch(), program(x, torch.tensor([[0], [2]]))


@parity(devices=["cpu"], rejects=True)
def test_callers_modes_are_guarded(compile, device):
    f, x = compile(lambda x: grad(torch.sum)(x * x)), torch.randn(3)
    first = f(x)
    with torch.autograd.graph.save_on_cpu():
        error = raised(lambda: f(x))
    return first, error, state_of_pytorch()


@pytest.mark.sweep
@parity(devices=["cpu"], rejects=True)
def test_graph_break_inside_a_transform_and_a_dual_level(compile, device):
    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return (y * x).sum()

    def f(x):
        slope = grad(broken)(x * 2)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(slope, x).exp()
            torch._dynamo.graph_break()
            return forward_ad.unpack_dual(dual * x).tangent

    return observe(compile(f), double(3))[:-1], state_of_pytorch()


@in_eager
def test_closure_of_vjp_outlives_the_program(compile, device):
    y, pull_back = compile(lambda x: vjp(torch.sin, x))(double(3))
    return y, pull_back(y)


def test_closure_of_vjp_comes_from_outside():
    y, pull_back = vjp(torch.sin, double(3))
    assert_same(fulgurite.lower(lambda y: pull_back(y * 2))(y), pull_back(y * 2))


@in_eager
def test_program_reads_the_tangent_of_its_input(compile, device):
    f = compile(lambda x: forward_ad.unpack_dual(x.sin()).tangent)
    with forward_ad.dual_level():
        return f(forward_ad.make_dual(*torch.randn(2, 3)))


@pytest.mark.sweep
@in_eager
def test_long_loop_of_vmap_is_not_unrolled(compile, device):
    return compile(lambda x: vmap(lambda row: torch.histc(row, 3))(x))(torch.randn(200, 3))


def attend(q):
    return F.scaled_dot_product_attention(q, q * 2, q.sin(), is_causal=True).sin().sum()


ATTENTION = {
    "grad": grad(attend),
    "jvp": lambda q: jvp(attend, (q,), (q,)),
    "jvp of grad": lambda q: jvp(grad(attend), (q,), (q,)),
    "grad of grad": grad(lambda q: grad(attend)(q).sin().sum()),
    "vmap of grad": lambda q: vmap(grad(attend))(q[None]),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@names_of(ATTENTION, "grad", "jvp")
def test_attention_has_the_derivatives_of_its_math_kernel(device, name):
    f, q = ATTENTION[name], leaf(1, 2, 3, 8, device=device)
    with sdpa_kernel(SDPBackend.MATH):
        results, _, _, grads, _ = observe(f, q)
    found = observe(fulgurite.lower(lambda q: f(q), fallback=False).run_passes("autodiff"), q)
    assert_same((found[0], found[3]), (results, grads))


@pytest.mark.sweep
@parity(devices=["cpu"], rejects=True)
def test_vmap_rule_of_a_custom_op_reads_state_at_each_call(compile, device):
    @torch.library.custom_op(f"parity::square_{id(compile)}", mutates_args=())
    def square(x: torch.Tensor) -> torch.Tensor:
        return x * x

    square.register_fake(torch.empty_like)
    square.register_vmap(lambda info, in_dims, x: (square(x) + shifts[-1], in_dims[0]))
    f, x, shifts = compile(lambda x: vmap(square)(x * 2)), torch.randn(2, 3), []
    return [shifts.append(shift) or f(x) for shift in (1, 5)]


def test_gradient_rule_is_not_passed_over():
    @fulgurite.gradient("_log_softmax", scope="pipeline")
    def halved(grad, out, *_):
        return grad * 0.5

    def f(x):
        return grad(lambda x: x.log_softmax(0)[0])(x)

    with pytest.raises(PassFailed, match="'halved' for _log_softmax could miss"):
        fulgurite.lower(f).run_passes([halved, "autodiff"])(torch.ones(2))
    x = torch.ones(2, requires_grad=True)
    elsewhere = fulgurite.lower(lambda x: grad(torch.sum)(x) * x.log_softmax(0))
    elsewhere.run_passes([halved, "autodiff"])(x).sum().backward()
    assert x.grad.tolist() == [0.5, 0.5]
