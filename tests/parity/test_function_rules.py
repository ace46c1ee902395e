"""Custom Functions under transforms and `create_graph=True`. No rule here is the true one."""

import pytest
import torch
from parity.harness import graph_breaks, leaf, names_of, parity, raised
from torch import func
from torch.autograd import Function, forward_ad
from torch.autograd.function import once_differentiable
from torch.utils.flop_counter import FlopCounterMode

import fulgurite
from fulgurite.analysis.roles import directions

SHIFT = 0.5
STATE = {"scale": 1.0}
on_cpu = parity(devices=["cpu"])


class Generated(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x, scale=2.0):
        return (x * scale).sin() + SHIFT

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0], output)
        ctx.save_for_forward(inputs[0], output)
        ctx.scale = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensors
        return grad * x.cos() * y * ctx.scale, None

    @staticmethod
    def jvp(ctx, tangent, _):
        x, y = ctx.saved_tensors
        return 5 * tangent * x * y


class Batched(Function):
    @staticmethod
    def forward(x):
        return x.tanh(), x > 0

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output[1])
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx, grad, _):
        return grad * Batched.apply(*ctx.saved_tensors)[0]

    @staticmethod
    def vmap(info, in_dims, x):
        y, is_positive = Batched.apply(x)
        return (y + info.batch_size, is_positive), in_dims * 2


class Cube(Function):
    """Of what it saves, the input and the output have a history, and the square has none."""

    @staticmethod
    def forward(ctx, x):
        square = x * x
        ctx.save_for_backward(x, square, y := square * x)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, square, y = ctx.saved_tensors
        return grad * (x + square + y * x.detach())


class Product(Function):
    @staticmethod
    def forward(ctx, a, b):
        ctx.save_for_backward(a, b)
        return a * b

    @staticmethod
    def backward(ctx, grad):
        a, b = ctx.saved_tensors
        with torch.no_grad():
            constant = a.cos()
        return Product.apply(grad, b) * constant, Product.apply(grad, a) * 2


class Once(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0]


def slope(y, x):
    return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0]


def with_gradient(f, device):
    y = f(x := leaf(2, 3, device=device, dtype=torch.float64))
    return y, torch.autograd.grad(y.sin().sum(), x), graph_breaks(f)


def generated(x):
    return (Generated.apply(x) * x).sum()


def batched(x):
    return (Batched.apply(x)[0] * x).sum()


@parity
def test_function_under_vmap_of_grad(compile, device):
    return with_gradient(compile(lambda x: func.vmap(func.grad(generated))(x)), device)


CASES = {
    "no transform": generated,
    "own vmap around grad": func.vmap(func.grad(batched)),
    "own vmap": func.vmap(batched),
    "jacfwd": func.jacfwd(generated),
    "hessian": func.hessian(generated),
    "grad around own vmap": func.grad(lambda x: func.vmap(batched)(x).sum()),
}


@on_cpu
@names_of(CASES, "no transform", "own vmap around grad")
def test_function_follows_its_own_rules(compile, device, name):
    f = CASES[name]
    return with_gradient(compile(lambda x: f(x)), device)


@on_cpu
def test_tangent_of_a_function_depends_on_the_history_of_its_output(compile, device):
    def f(x):
        with forward_ad.dual_level():
            y = Generated.apply(forward_ad.make_dual(x, x.cos()), 3.0)
            return forward_ad.unpack_dual(y).tangent

    return with_gradient(compile(f), device)


@parity(devices=["cpu"], rejects=True)
def test_dual_input_meets_the_jvp_of_a_function_that_ran_without_one(compile, device):
    class Steep(Function):
        forward = staticmethod(lambda ctx, x: x * STATE["scale"])
        jvp = staticmethod(lambda ctx, tangent: tangent * 9)

    f, x = compile(lambda x: Steep.apply(x)), torch.randn(3)
    plain = f(x)
    with forward_ad.dual_level():
        return plain, forward_ad.unpack_dual(f(forward_ad.make_dual(x, x))).tangent


@on_cpu
def test_constant_that_forward_reads_may_change_between_calls(compile, device):
    f, x, seen = compile(lambda x: func.vmap(generated)(x)), torch.randn(2, 3), []
    for shift in (4.0, 0.5):
        globals()["SHIFT"] = shift
        seen.append(f(x))
    return seen, graph_breaks(f)


class ReadsInBackward(Generated):
    backward = staticmethod(lambda ctx, grad: (grad * SHIFT, None))


class Seeds(Generated):
    forward = staticmethod(lambda x, scale=1: (torch.manual_seed(3), x * scale)[1])


class ReadsATable(Generated):
    forward = staticmethod(lambda x, scale=1: x * STATE["scale"])


def assigns_first(x):
    global SHIFT
    SHIFT = 7.0
    return Generated.apply(x)


WITH_STATE = {
    "backward": lambda x: ReadsInBackward.apply(x),
    "effect": lambda x: Seeds.apply(x),
    "table": lambda x: ReadsATable.apply(x),
    "assigned": assigns_first,
}


@names_of(WITH_STATE, "backward")
def test_function_with_outside_state_is_left_to_eager(monkeypatch, name):
    apply = WITH_STATE[name]

    def observe(f):
        monkeypatch.setitem(globals(), "SHIFT", 0.5)
        y = f(x := torch.ones(2, 3, requires_grad=True))
        monkeypatch.setitem(globals(), "SHIFT", 3.0)
        return y, torch.autograd.grad(y.sum(), x)

    program = fulgurite.lower(lambda x: func.vmap(apply)(x))
    torch.testing.assert_close(observe(program), observe(func.vmap(apply)))
    assert any("inside a transform" in reason for reason in graph_breaks(program))


TWICE = {"saved": lambda x: Cube.apply(x * 2), "nested": lambda x: Product.apply(x, x.sin())}


@on_cpu
@names_of(TWICE, "saved")
def test_function_is_differentiated_again_inside_a_program(compile, device, name):
    f = TWICE[name]
    return with_gradient(compile(lambda x: slope(slope(f(x), x), x)), device)


@parity
@names_of(TWICE, "nested")
def test_function_is_differentiated_again_around_a_program(compile, device, name):
    x = leaf(3, device=device, dtype=torch.float64)
    first = slope(compile(TWICE[name])(x), x)
    return first, torch.autograd.grad(first.sum(), x)


@pytest.mark.sweep
@on_cpu
def test_dispatch_mode_sees_a_backward_that_applies_functions(compile, device):
    y = compile(TWICE["nested"])(x := leaf(3, device=device))
    with FlopCounterMode(display=False):
        first = slope(y, x)
    return first, torch.autograd.grad(first.sum(), x)


@pytest.mark.parametrize("pipeline", ["inline", "decompose,fuse"])
def test_function_is_differentiated_again_without_autodiff(pipeline):
    f, x = TWICE["nested"], leaf(3, device="cpu", dtype=torch.float64)
    program = fulgurite.lower(f).run_passes(pipeline)
    found = [(slope(slope(g(x), x), x), torch.autograd.grad(g(x).sum(), x)) for g in (program, f)]
    torch.testing.assert_close(*found)
    assert program.graphs[0].executable


@on_cpu
def test_backward_that_autograd_refuses_still_gives_a_first_derivative(compile, device):
    class IntoABuffer(Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(ctx, grad):
            return torch.mul(grad, *ctx.saved_tensors, out=torch.empty_like(grad))

    def f(x):
        with torch.autocast("cpu"):
            y = IntoABuffer.apply(x)
        return y @ x.t()

    return with_gradient(compile(f), device), torch.is_autocast_enabled("cpu")


def test_second_backward_is_no_part_of_a_step():
    program = fulgurite.lower(TWICE["nested"], (leaf(3, device="cpu"),))
    assert sorted(directions(program.ir).values()) == ["backward", "forward"]


@parity(devices=["cpu"], fallback=True)
def test_backward_that_counts_its_calls_runs_in_eager(compile, device):
    class Counting(Generated):
        @staticmethod
        def backward(ctx, grad):
            ctx.scale = ctx.scale + 1
            return grad * ctx.scale, None

    y = compile(lambda x: Counting.apply(x))(x := leaf(3, device=device)).sum()
    return [torch.autograd.grad(y, x, retain_graph=True) for _ in range(2)]


@on_cpu
def test_once_differentiable_raises_only_when_its_gradient_is_differentiated(compile, device):
    x = leaf(3, device=device)
    first = slope(compile(lambda x: Once.apply(x))(x), x)
    return first, raised(first.sum().backward)
