"""`torch.func` and dual tensors around a program."""

import pytest
import torch
import torch.nn.functional as F
from parity.harness import layout, leaf, parity, raised
from torch import func, nn
from torch.autograd import forward_ad

import fulgurite
from fulgurite import aten

TRANSFORMS = {
    "vmap": func.vmap,
    "grad": func.grad,
    "jvp": lambda f: lambda x: func.jvp(f, (x,), (x.cos(),)),
}
NESTED = {
    "hessian": func.hessian,
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "grad_of_vmap": lambda f: func.grad(lambda x: func.vmap(f)(x).sin().sum()),
    "jacrev_twice": lambda f: func.jacrev(func.jacrev(f)),
    "jacfwd_twice": lambda f: func.jacfwd(func.jacfwd(f)),
    "jacrev_of_jacfwd": lambda f: func.jacrev(func.jacfwd(f)),
    "vmap_twice": lambda f: func.vmap(func.vmap(f), in_dims=1),
}


def slow(names):
    return [pytest.param(name, marks=pytest.mark.sweep) for name in names]


def dual_call(f, x, direction, *others):
    with forward_ad.dual_level():
        results = f(forward_ad.make_dual(x, direction), *others)
        return [tuple(forward_ad.unpack_dual(y)) for y in results]


@parity(devices=["cpu"])
@pytest.mark.parametrize("name", [*TRANSFORMS, *slow(NESTED)])
def test_transform(compile, device, name):
    f, x = compile(lambda x: (x.tanh() * x).sum()), torch.randn(2, 3, device=device)
    return (TRANSFORMS | NESTED)[name](f)(x)


@parity
def test_per_sample_gradients_by_functional_call(compile, device):
    model = compile(nn.Sequential(nn.Linear(3, 4), nn.ReLU(), nn.Linear(4, 2)).to(device))
    weights = {name: x.detach() for name, x in model.named_parameters()}

    def loss(weights, x, target):
        return F.cross_entropy(func.functional_call(model, weights, (x,)), target)

    by_sample = func.vmap(func.grad(loss), in_dims=(None, 0, 0))
    x, target = torch.randn(5, 3, device=device), torch.tensor([0, 1, 1, 0, 1], device=device)
    return by_sample(weights, x, target)


@parity(devices=["cpu"])
def test_batch_of_any_size_is_trained(compile, device):
    f, w = compile(lambda x, w: (x * w).t().exp()), leaf(2, 3, device=device)
    ys = [func.vmap(f, (0, None))(torch.randn(n, 2, 3, device=device), w) for n in (2, 3, 4)]
    return ys, list(map(layout, ys)), torch.autograd.grad(ys[-1].sum(), w)


@parity(devices=["cpu"])
def test_what_is_differentiated_below_a_wrapper_may_change(compile, device):
    f, x = compile(lambda x, y: x * y.detach() + y), torch.randn(2, 3, device=device)
    return func.vmap(f)(x, x + 1), torch.autograd.grad(
        func.vmap(f)(x, y := leaf(2, 3, device=device)).sum(), y
    )


@parity(devices=["cpu"])
def test_only_results_that_a_tangent_reaches_have_one(compile, device):
    f = compile(lambda x, y: (x.sin() * x.detach(), y.cos(), x[1:]))
    x, y, direction = torch.randn(3, 4, device=device)
    with torch.no_grad():
        return dual_call(f, x.clone(), direction.clone(), y)


@parity
def test_dual_tensors_and_autograd_in_both_orders(compile, device):
    f, x = compile(lambda x: x.exp() * x), leaf(3, device=device)
    with forward_ad.dual_level():
        y = f(dual := forward_ad.make_dual(x, torch.randn(3, device=device)))
        (slope,) = torch.autograd.grad(y.sum(), dual, retain_graph=True)
        slope, tangent = tuple(forward_ad.unpack_dual(slope)), forward_ad.unpack_dual(y).tangent
    return slope, torch.autograd.grad(tangent.sum(), x)


@parity(devices=["cpu"])
def test_dual_cotangent(compile, device):
    y = compile(lambda x: x.sin() * 2)(x := leaf(3, device=device))
    cotangent, direction = torch.randn(2, 3, device=device)
    return dual_call(lambda v: torch.autograd.grad(y, x, v), cotangent.clone(), direction.clone())


@parity(devices=["cpu"])
def test_hook_on_a_result_sees_later_ones_and_unused_ones_give_none(compile, device):
    f = compile(lambda x, y: (hidden := x.sin(), hidden.exp(), y.cos()))
    x, y, seen = leaf(2, 3, device=device), leaf(2, 3, device=device), []
    hidden, out, _ = func.vmap(f)(x, y)
    hidden.register_hook(seen.append)
    return torch.autograd.grad(out.sum(), (x, y), allow_unused=True), seen


@parity(devices=["cpu"])
@pytest.mark.parametrize("last", [torch.exp, torch.sin])
def test_hook_on_a_batch_sees_what_a_second_derivative_sends_it(compile, device, last):
    y = func.vmap(compile(lambda x: last(x * x)))(x := leaf(2, 3, device=device))
    y.register_hook(lambda grad: grad * 2)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return torch.autograd.grad(slope.sum(), x)


@parity(devices=["cpu"])
def test_hook_on_a_dual_result_sees_its_tangent_and_its_gradient(compile, device):
    f = compile(lambda x, w: [(x.sin() * w.cos()).exp(), x.exp(), w * 2])
    x, direction, w = *torch.randn(2, 3, device=device), leaf(3, device=device)
    with forward_ad.dual_level():
        results = y, *_ = f(forward_ad.make_dual(x, direction), w)
        y.register_hook(lambda grad: grad * 2)
        results += torch.autograd.grad(y.sum(), w, create_graph=True)
        duals = [tuple(forward_ad.unpack_dual(y)) for y in results]
    return duals, torch.autograd.grad((duals[0][1] + duals[-1][0]).sum(), w)


@parity(devices=["cpu"])
def test_input_that_eager_does_not_save_may_be_overwritten(compile, device):
    f = compile(lambda x: x.clone().sin())

    def outer(x):
        hidden = x * 2
        hidden += f(hidden)
        return hidden.sum()

    return func.grad(outer)(torch.randn(3, device=device))


@parity(fallback=True, devices=["cpu"])
def test_history_of_an_input_is_seen(compile, device):
    f = compile(lambda x: x.sin().sum() * (2 if x.is_leaf else 3 if x.grad_fn else 4))
    return func.grad(lambda x: f(x * 2))(torch.randn(3, device=device))


@parity(rejects=True, devices=["cpu"])
def test_random_ops_follow_the_randomness_of_vmap(compile, device):
    f, x = compile(lambda x: F.dropout(x, 0.5)), torch.ones(2, 64, device=device)
    same, different = (func.vmap(f, randomness=kind)(x) for kind in ("same", "different"))
    return torch.equal(*same), torch.equal(*different), raised(lambda: func.vmap(f)(x))


@parity(devices=["cpu"])
def test_bad_index_raises_eagers_error(compile, device):
    f, x = compile(lambda x, index: x.sin()[index]), torch.randn(2, 3)
    good, bad = torch.tensor([0, 2]), torch.tensor([0, 3])
    return func.vmap(f, (0, None))(x, good), raised(lambda: func.vmap(f, (0, None))(x, bad))


@parity(fallback=True, devices=["cpu"])
def test_tangents_pass_through_no_grad(compile, device):
    def f(x):
        with torch.no_grad():
            y = x.sin()
        return [x * y]

    return dual_call(compile(f), torch.randn(3, device=device), torch.randn(3, device=device))


@parity(fallback=True, devices=["cpu"])
def test_write_to_an_input_runs_in_eager_only_under_the_transform(compile, device):
    f, x = compile(lambda x: x.mul_(2) + 1), torch.randn(2, 3, device=device)
    return func.vmap(f)(x), f(x), x


def test_passes_and_rules_that_change_values_hold():
    @fulgurite.rewrite(aten("sin"))
    def to_sinh(op, x):
        return aten("sinh")(x)

    rule = fulgurite.gradient(aten("round"), scope="pipeline")(lambda grad, out, x: grad)
    program, x = fulgurite.lower(lambda x: (x.sin() + x.round()).sum()), torch.randn(2, 3)
    early = program.run_passes([to_sinh, rule, "default"])
    torch.testing.assert_close(func.vmap(func.grad(early))(x), x.cosh() + 1)
    with pytest.raises(fulgurite.FellBack, match="'to-sinh' has to precede autodiff"):
        func.vmap(program.run_passes(["autodiff", to_sinh]))(x)
