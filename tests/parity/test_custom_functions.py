"""User-defined autograd Functions and torch.library operators."""

import torch
from parity.harness import (
    leaf,
    parity,
    torch_before,
)


class LoudSine(torch.autograd.Function):
    """Its backward is not the true derivative, so that ignoring it shows."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return 8 * grad * x.cos()


@parity
def test_every_function_output_requires_grad(compile, device):
    """All float outputs of a user's Function require grad, even constant ones."""

    class WithTables(torch.autograd.Function):
        @staticmethod
        def forward(ctx, hidden, angles):
            return hidden * 2, angles.cos(), angles.sin()

        @staticmethod
        def backward(ctx, grad, grad_cos, grad_sin):
            return grad * 2, None

    hidden = torch.randn(3, device=device, requires_grad=True)
    f = compile(lambda h, a: WithTables.apply(h, a))
    return f(hidden, torch.randn(3, device=device))


@parity
def test_function_backward_is_used(compile, device):
    """A user's backward takes part in the gradient of the surrounding program."""
    x = torch.randn(3, device=device, requires_grad=True)
    y = compile(lambda x: x @ (LoudSine.apply(x) + x.cos()))(x)
    y.backward()
    return y, x.grad


@parity
def test_function_backward_with_changing_sizes(compile, device):
    """A user's backward still applies when the input length changes."""
    f = compile(lambda x: x @ (LoudSine.apply(x) + x.cos()))
    xs = [torch.randn(n, device=device, requires_grad=True) for n in (2, 5, 3)]
    return [torch.autograd.grad(f(x), x) for x in xs]


@parity
def test_no_grad_region_next_to_function(compile, device):
    """A no_grad region stops its own gradient and not that of a nearby Function."""

    def f(x):
        with torch.no_grad():
            scale = x.exp()
        return LoudSine.apply(x) * scale, scale

    x = torch.randn(4, device=device, requires_grad=True)
    y, scale = compile(f)(x)
    y.sum().backward()
    return y, scale, x.grad


@parity(fallback=True)
def test_view_marked_non_differentiable(compile, device):
    """A view that a Function marks as non-differentiable behaves as in eager."""

    class Window(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            window = x.as_strided((2, 2), (2, 1))
            ctx.mark_non_differentiable(window)
            return window

        @staticmethod
        def backward(ctx, grad):
            return grad

    x = torch.randn(2, 2, device=device, requires_grad=True)
    y = compile(lambda x: Window.apply(x))(x)
    return y, y.data_ptr() == x.data_ptr()


@torch.library.custom_op("parity::triple_", mutates_args=("x",))
def triple_(x: torch.Tensor) -> None:
    x.mul_(3)


@torch.library.custom_op("parity::shift_into", mutates_args=("target",))
def shift_into(target: torch.Tensor, source: torch.Tensor) -> None:
    for i in range(1, len(source)):
        target[i] = source[i - 1]


@torch.library.custom_op("parity::leaky_round", mutates_args=())
def leaky_round(x: torch.Tensor, slope: float) -> torch.Tensor:
    return x.round()


leaky_round.register_fake(lambda x, slope: torch.empty_like(x))


leaky_round.register_autograd(
    lambda ctx, grad: (grad * ctx.slope, None),
    setup_context=lambda ctx, inputs, output: setattr(ctx, "slope", inputs[1]),
)


@parity(fallback=torch_before("2.13"))
def test_mark_dirty_with_discarded_result(compile, device):
    """An in-place Function joins the graph even if its result is not used."""

    class Halve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.mark_dirty(x)
            return x.div_(2)

        @staticmethod
        def backward(ctx, grad):
            return grad * 5

    def f(x):
        hidden = x + 1
        Halve.apply(hidden)
        return hidden.sin()

    x = torch.randn(4, device=device, requires_grad=True)
    y = compile(f)(x)
    y.sum().backward()
    return y, x.grad


@parity
def test_mark_non_differentiable_float_output(compile, device):
    """Only the unmarked output of a Function requires grad."""

    class WithMagnitude(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            magnitude = x.abs()
            ctx.mark_non_differentiable(magnitude)
            return x * 2, magnitude

        @staticmethod
        def backward(ctx, grad, unused):
            return grad * 2

    x = torch.randn(4, device=device, requires_grad=True)
    y, magnitude = compile(lambda x: WithMagnitude.apply(x))(x)
    (y * magnitude).sum().backward()
    return y, magnitude, x.grad


@parity
def test_none_from_backward_leaves_grad_none(compile, device):
    """An input for which backward returns None gets no gradient, not zeros."""

    class OneSided(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gate):
            ctx.save_for_backward(gate)
            return x * gate

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0], None

    x = torch.randn(3, device=device, requires_grad=True)
    gate = torch.randn(3, device=device, requires_grad=True)
    compile(lambda x, gate: OneSided.apply(x, gate))(x, gate).sum().backward()
    return x.grad, gate.grad


@parity
def test_setup_context_under_backward_and_func_grad(compile, device):
    """A Function with setup_context keeps its backward, also under torch.func.grad."""

    class Surrogate(torch.autograd.Function):
        @staticmethod
        def forward(x):
            return x.tanh()

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(output)

        @staticmethod
        def backward(ctx, grad):
            return grad * (ctx.saved_tensors[0] + 4)

    def loss(x):
        return Surrogate.apply(x).sum()

    x = torch.randn(4, device=device, requires_grad=True)
    compile(loss)(x).backward()
    return x.grad, compile(lambda x: torch.func.grad(loss)(x))(x.detach())


@parity
def test_custom_op_updates_view_of_input(compile, device):
    """A mutating operator applied to a view is seen by later readers of the base."""

    def f(x):
        before = x.sum(0)
        triple_(x[1])
        return before, x.sum(0)

    x = torch.randn(3, 4, device=device)
    return compile(f)(x), x


@parity
def test_custom_op_reads_snapshot_of_its_target(compile, device):
    """A clone passed beside the tensor that an operator mutates stays a copy."""

    def f(x):
        shift_into(x, x.clone())
        return x + 1

    x = torch.arange(6.0, device=device)
    return compile(f)(x), x


@parity
def test_custom_op_registered_backward(compile, device):
    """The backward registered for an operator sees the current scalar argument."""
    f = compile(lambda x, slope: leaky_round(x * 3, slope) * x)
    x = torch.tensor([0.1, 0.9, -1.4], device=device, requires_grad=True)
    return [torch.autograd.grad(f(x, k).sum(), x) for k in (0.5, 0.125, 2.0)]


@parity(fallback=True)
def test_gradient_reversal_with_a_changing_scale(compile, device):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.scale = scale
            return x.view_as(x)

        @staticmethod
        def backward(ctx, grad):
            return -ctx.scale * grad, None

    f, x = compile(lambda x, scale: Reverse.apply(x, scale)), leaf(4, device=device)
    return [torch.autograd.grad(f(x, scale).sin().sum(), x) for scale in (0.5, 0.25, 2.0)]


@parity(fallback=True)
def test_function_that_returns_its_input_keeps_its_backward(compile, device):
    class Clip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x

        @staticmethod
        def backward(ctx, grad):
            return grad.clamp(-0.5, 0.5)

    x = leaf(4, device=device)
    clipped, plain = compile(lambda x: (Clip.apply(x), x * 3))(x)
    (clipped * 4 + plain).sum().backward()
    return x.grad, clipped is x


@parity
def test_nonlinear_backward_gets_the_sum_over_all_outputs(compile, device):
    class Normalize(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad / grad.norm()

    def f(x):
        hidden = Normalize.apply(x)
        return hidden.sin(), hidden.cos()

    x = leaf(4, device=device)
    sum(compile(f)(x)).sum().backward()
    return x.grad


@parity
def test_cotangent_of_an_unused_function_output(compile, device):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, first, second):
            return first + second + 1

    x = leaf(4, device=device)
    compile(lambda x: Pair.apply(x))(x)[0].sum().backward()
    return x.grad


@parity
def test_gradient_from_a_function_is_reduced_and_cast_to_its_input(compile, device):
    class Add(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, bias):
            return x + bias

        @staticmethod
        def backward(ctx, grad):
            return grad, grad

    x, bias = leaf(2, 3, device=device, dtype=torch.float64), leaf(3, device=device)
    compile(lambda x, bias: Add.apply(x, bias * 2).sin())(x, bias).sum().backward()
    return x.grad, bias.grad


@parity(fallback=True)
def test_backward_of_a_function_updates_a_buffer(compile, device):
    class Track(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, total):
            ctx.total = total
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            ctx.total.add_(grad.abs().sum())
            return grad, None

    x, total = leaf(4, device=device), torch.zeros((), device=device)
    loss = compile(lambda x, total: Track.apply(x, total).sin().sum())(x, total)
    before = total.clone()
    loss.backward()
    return before, total, x.grad


@torch.library.custom_op("parity::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_fake(torch.empty_like)
halved.register_autograd(
    lambda ctx, grad: grad * ctx.saved_tensors[0],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0].cos()),
)


@parity
def test_custom_op_whose_setup_context_computes(compile, device):
    x = leaf(1, 4, device=device)
    y = compile(lambda x: halved(x).squeeze(0))(x)
    return y, torch.autograd.grad(y.sum(), x)
