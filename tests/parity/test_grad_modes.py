"""no_grad, enable_grad, inference_mode and forward-mode differentiation."""

import torch
from parity.harness import (
    leaf,
    parity,
    raised,
)
from torch.autograd import forward_ad


@parity
def test_enable_grad_inside_callers_no_grad(compile, device):
    """An enable_grad region records a graph although the caller turned grad off."""

    def f(x):
        with torch.enable_grad():
            tracked = x.sin()
        return tracked, x.sin()

    x = torch.randn(4, device=device, requires_grad=True)
    with torch.no_grad():
        tracked, untracked = compile(f)(x)
    tracked.sum().backward()
    return tracked, untracked, x.grad


@parity
def test_same_expression_with_and_without_grad(compile, device):
    """Equal expressions in different grad modes are not merged."""

    def f(x):
        with torch.no_grad():
            frozen = x.exp()
        return frozen, x.exp() * frozen

    x = torch.randn(4, device=device, requires_grad=True)
    frozen, y = compile(f)(x)
    y.sum().backward()
    return frozen, y, x.grad


@parity
def test_callers_grad_mode_changes_between_calls(compile, device):
    """One function serves no_grad, training and inference_mode calls in turn."""
    f = compile(lambda x: x.tanh() * 2)
    x = torch.randn(4, device=device, requires_grad=True)
    with torch.no_grad():
        first = f(x)
    second = f(x)
    with torch.inference_mode():
        third = f(x)
    second.sum().backward()
    return first, second, third, third.is_inference(), x.grad


@parity
def test_is_grad_enabled_inside_region(compile, device):
    """The program sees the grad mode of the region it is in."""

    def scale(x):
        return x * (2 if torch.is_grad_enabled() else 3)

    def f(x):
        with torch.no_grad():
            inner = scale(x)
        return inner, scale(x)

    return compile(f)(torch.randn(3, device=device))


@parity
def test_grad_mode_switch_outlives_the_call(compile, device):
    """Turning grad off without a context manager affects the caller too."""

    def f(x):
        before = x * 2
        torch.set_grad_enabled(False)
        return before, x * 3

    x = torch.randn(3, device=device, requires_grad=True)
    with torch.enable_grad():
        return compile(f)(x), torch.is_grad_enabled()


@parity
def test_inference_mode_inside_function(compile, device):
    """An inference_mode region with a view yields an inference tensor."""

    def f(x):
        with torch.inference_mode():
            return (x * x).view(-1) + 1

    y = compile(f)(torch.randn(2, 3, device=device, requires_grad=True))
    return y, y.is_inference()


@parity
def test_forward_mode_tangent_survives(compile, device):
    """A dual input gives a dual output."""
    f = compile(lambda x: (x.sin() * x).sum())
    x, direction = torch.randn(2, 4, device=device)
    with forward_ad.dual_level():
        y = f(forward_ad.make_dual(x, direction))
        return tuple(forward_ad.unpack_dual(y))


@parity(fallback=True)
def test_view_made_under_no_grad_passes_no_gradient(compile, device):
    def f(x):
        with torch.no_grad():
            view = x.view(-1)
        return view, view * x.view(-1)

    x = leaf(2, 2, device=device)
    view, y = compile(f)(x)
    y.sum().backward()
    return view, view.grad_fn is None, x.grad


@parity
def test_no_grad_write_to_an_intermediate_keeps_its_history(compile, device):
    def f(x):
        hidden = x * 3
        with torch.no_grad():
            hidden.round_()
        return hidden.square()

    x = leaf(4, device=device)
    compile(f)(x).sum().backward()
    return x.grad


@parity(rejects=True)
def test_inference_tensor_is_refused_where_eager_refuses_it(compile, device):
    with torch.inference_mode():
        frozen = torch.randn(4, device=device)
    w, add, multiply = (
        leaf(4, device=device),
        compile(lambda a, b: a + b),
        compile(lambda a, b: a * b),
    )
    update = compile(lambda a: a.add_(1))
    return add(frozen, w), raised(lambda: multiply(frozen, w)), raised(lambda: update(frozen))


@parity
def test_cache_made_in_inference_mode_is_updated_in_it(compile, device):
    f = compile(lambda cache, row: cache[1].copy_(row).sum())
    with torch.inference_mode():
        cache = torch.zeros(2, 3, device=device)
        return f(cache, torch.randn(3, device=device)), cache


@parity(devices=["cpu"])
def test_grad_mode_and_autocast_are_restored_after_an_error(compile, device):
    def f(x, index):
        with torch.no_grad(), torch.autocast("cpu"):
            return x[index]

    f, x = compile(f), leaf(4, device=device)
    f(x, torch.tensor([1]))
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        error = raised(lambda: f(x, torch.tensor([9])))
        leaked = torch.is_autocast_enabled("cpu")
        if leaked:
            # Otherwise later tests would read stale weights from autocast's cache.
            torch.autocast_decrement_nesting()
        return error, torch.is_grad_enabled(), leaked
