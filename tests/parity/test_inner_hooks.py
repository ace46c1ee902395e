"""Backward hooks that the compiled code itself registers: on tensors, and around modules."""

import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from parity.harness import (
    SLOW_DEVICES,
    compiled_at_most,
    graph_breaks,
    leaf,
    names_of,
    parity,
    raised,
)
from torch import nn
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint

import fulgurite

on_cpu = parity(devices=["cpu"])


class Log(list):
    """What the hooks have seen, in their order."""

    def hook(self, name, scale=None):
        def note(gradient):
            self.append((name, None if gradient is None else gradient.detach().clone()))
            return scale and gradient * scale

        return note

    def watch(self, model, *names):
        def note(name):
            def hook(module, *gradients):
                self.append((name, module is model.get_submodule(name), *gradients))
                return tuple(x if x is None else x * 2 for x in gradients[0])

            return hook

        for name in names:
            model.get_submodule(name).register_full_backward_pre_hook(note(name))
            model.get_submodule(name).register_full_backward_hook(note(name))
        return model


def uses_before_and_after(x, w, log):
    h = x.tanh()
    before = h * w
    h.register_hook(log.hook("first", 3))
    h.register_hook(log.hook("second", 5))
    return (before + h.square()).sum()


def branches(x, w, log):
    a, b, c = x.sin().t(), (x @ w).t(), x.cos() * w
    for name, y in (("c", c), ("a", a), ("b", b)):
        y.register_hook(log.hook(name, 2))
    return (a * b + c).sum()


def unreached(x, w, log):
    dead, other = x.exp(), w.exp()
    dead.register_hook(log.hook("dead"))
    other.register_hook(log.hook("other"))
    return x.sin().sum(), other * 2


def overwritten(x, w, log):
    h = x * w
    h.register_hook(log.hook("old", 3))
    h.mul_(2)
    h.register_hook(log.hook("new", 5))
    return h[0].zero_().sum() + h.sin().sum(), h


def folded_views(x, w, log):
    h = x * w
    same, flat = h.view(3, 3), h.view(9)
    same.register_hook(log.hook("same", 3))
    flat.register_hook(log.hook("flat", 5))
    return (same.sin() + flat.view(3, 3).cos() + h).sum()


def returned_view(x, w, log):
    h = x * w
    row, later = h[1:], x.cos()
    row.register_hook(log.hook("row", 3))
    later.register_hook(log.hook("later"))
    return row.sin().sum() + later.sum(), row[0], h


def one_of_several_results(x, w, log):
    a, b, _ = (x * w).unbind()
    a.register_hook(log.hook("unused"))
    b.register_hook(log.hook("used", 3))
    return b.sin().sum()


def inputs(x, w, log):
    x.register_hook(log.hook("input", 3))
    x.mul_(2).register_hook(log.hook("written input", 5))
    w.register_hook(log.hook("leaf", 7))
    return (x.sin() * w).sum()


def new_leaf(x, w, log):
    h = x.detach().sin().requires_grad_()
    h.register_hook(log.hook("leaf"))
    return (h.cos() * w).sum()


def removed_at_once(x, w, log):
    h = x * w
    h.register_hook(log.hook("removed", 3)).remove()
    return h.sin().sum()


def closure_over_a_tensor(x, w, log):
    h = x * w
    mask = h > 0
    h.register_hook(lambda gradient: gradient * mask)
    return h.sin().sum()


def inside_a_checkpoint(x, w, log):
    def block(x):
        h = (x @ w).tanh()
        mask = h > 0
        h.register_hook(log.hook("inside", 3))
        h.register_hook(lambda gradient: gradient * mask)
        return h.sin()

    return checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False).sum()


def after_an_inner_gradient(x, w, log):
    h = (x * w).view(3, 3)
    (slope,) = grad(h.sin().sum(), x, create_graph=True)
    h.register_hook(log.hook("h", 3))
    return (slope * h).sum()


def attention_weights(x, w, log):
    weights = (x @ w.t()).softmax(-1)
    weights.register_hook(log.hook("weights", 3))
    logits = F.linear(weights @ x, w)
    logits.register_hook(log.hook("logits", 5))
    return F.cross_entropy(logits, torch.arange(3, device=x.device))


CASES = (uses_before_and_after, branches, unreached, overwritten, folded_views, returned_view)
CASES += (one_of_several_results, inputs, new_leaf, removed_at_once, closure_over_a_tensor)
CASES += (inside_a_checkpoint, after_an_inner_gradient, attention_weights)
CASES = {case.__name__: case for case in CASES}


def run(compile, device, case, **options):
    x, w, log = leaf(3, 3, device=device), leaf(3, 3, device=device), Log()
    w.register_post_accumulate_grad_hook(lambda _: log.append("w is done"))
    program = compile(case)
    loss, *others = y if isinstance(y := program(x * 1, w, log), tuple) else [y]
    (loss + sum(y.sum() for y in others if case is not unreached)).backward(**options)
    return x, w, log, program


@names_of(CASES, "branches", "returned_view", "inside_a_checkpoint")
@parity
def test_hooks_run_once_and_in_order(compile, device, name):
    x, w, log, program = run(compile, device, CASES[name])
    return list(log), x.grad, w.grad, graph_breaks(program)


@pytest.mark.filterwarnings("ignore:Using backward")
@names_of(CASES, "uses_before_and_after")
@on_cpu
def test_hooks_see_second_derivatives(compile, device, name):
    x, w, log, _ = run(compile, device, CASES[name], create_graph=True)
    first = [y.grad for y in (x, w) if y.grad is not None and y.grad.requires_grad]
    second = first and grad(sum(y.square().sum() for y in first), (x, w), allow_unused=True)
    return [entry for entry in log if entry != "w is done"], first, second


@names_of(CASES)
def test_without_passes_and_under_check(name):
    def observed(compile):
        torch.manual_seed(0)
        x, w, *_ = run(compile, "cpu", CASES[name])
        return x.grad, w.grad

    expected = observed(lambda f: f)
    checked = observed(lambda f: fulgurite.lower(f).run_passes("default", check=True))
    torch.testing.assert_close(checked, expected)
    torch.testing.assert_close(observed(fulgurite.lower), expected)


@on_cpu
def test_hook_is_python_that_runs_in_backward(compile, device):
    state, seen = {"scale": 1}, []

    def f(x, given):
        hidden = x.sin()
        hidden.register_hook(given)
        return hidden.square().sum(), hidden.register_hook(lambda g: g * state["scale"])

    def closure(number):
        return lambda g: seen.append((number, g.clone())) or g * number

    def failing(_):
        raise KeyError

    program, x = compile(f), leaf(4, device=device)
    for number in range(3):
        loss, handle = program(x, closure(number))
        state["scale"] += 1
        first = grad(loss, x, retain_graph=True)
        handle.remove()
        seen.append((first, grad(loss, x)))
    is_compiled_once = compiled_at_most(program, 1)
    return seen, is_compiled_once, raised(program(x, failing)[0].backward), graph_breaks(program)


@on_cpu
def test_hook_runs_only_on_the_way_to_what_is_asked(compile, device):
    def f(x, w, log):
        hidden = x.sin()
        hidden.register_hook(log.hook("hidden"))
        return (hidden * w).sum()

    x, w, log = leaf(3, device=device), leaf(3, device=device), Log()
    return grad(compile(f)(x, w, log), w), list(log)


class Gated(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, gate: x * gate)
    backward = staticmethod(lambda ctx, grad: (grad, None))


@on_cpu
def test_hook_gets_none_from_a_function_outside(compile, device):
    def f(x, w, log):
        early = x.sin()
        early.register_hook(log.hook("early"))
        late = early * w
        late.register_hook(log.hook("late"))
        return Gated.apply(early, early.cos()), late.exp()

    x, w, log = leaf(3, device=device), leaf(3, device=device), Log()
    Gated.apply(x, compile(f)(x, w, log)[1]).sum().backward()
    return list(log), x.grad, w.grad


@parity(fallback=True, devices=["cpu"])
def test_none_from_a_function_inside_reaches_hooks_and_functions(compile, device):
    def f(x, w, log):
        hidden = w.sin()
        hidden.register_hook(log.hook("hidden"))
        return Gated.apply(x, hidden.cos()).sum()

    x, w, log = leaf(3, device=device), leaf(3, device=device), Log()
    compile(f)(x, w, log).backward()
    compile(lambda: Gated.apply(x, Gated.apply(w, x)).sum())().backward()
    return list(log), x.grad, w.grad


LAYOUTS = {
    "dense": lambda h, w: (h * w).sin().sum(),
    "transposed": lambda h, w: (h.t() @ w).sin().sum(),
    "sliced": lambda h, w: torch.cat([h, w], 1).sin().sum(),
    "expanded": lambda h, w: h.sum(1).sin().sum(),
    "permuted": lambda h, w: h.t().contiguous().view(-1).sin().sum(),
    "scaled": lambda h, w: (h.t() * 2).contiguous().view(-1).cumsum(0).sin().sum(),
}


@names_of(LAYOUTS, "transposed")
@on_cpu
def test_hook_gets_eagers_strides(compile, device, name):
    def f(x, w, strides):
        hidden = x.sin()
        hidden.register_hook(lambda gradient: strides.append(gradient.stride()))
        return LAYOUTS[name](hidden, w)

    compile(f)(leaf(3, 4, device=device), leaf(3, 4, device=device), strides := []).backward()
    return strides


@parity(devices=SLOW_DEVICES)
def test_retained_gradients(compile, device):
    def f(x, kept):
        hidden = x.sin()
        flat, written = hidden.view(-1), x * 2
        for y in (x, hidden, flat, written):
            y.retain_grad()
            kept.append(y)
        hidden.register_hook(lambda gradient: gradient * 3)
        return (flat.view(2, 2).cos() * hidden * written.add_(1)).sum()

    program = compile(f)
    program(leaf(2, 2, device=device) * 1, kept := []).backward()
    return [(y.retains_grad, y.grad) for y in kept], graph_breaks(program)


@parity(fallback=True, devices=["cpu"])
def test_graph_that_runs_in_eager_keeps_its_hooks(compile, device):
    def f(x, w, log):
        hidden = (x @ w).view(-1)
        hidden.register_hook(log.hook("view", 3))
        x.register_hook(log.hook("input", 5))
        return hidden.relu_().sum()

    x, w, log = leaf(2, 2, 3, device=device), leaf(3, 3, device=device), Log()
    compile(f)(x * 1, w, log).backward()
    return list(log), x.grad


@on_cpu
def test_tensor_without_grad_takes_no_hook(compile, device):
    def f(x):
        (y := x.sin()).register_hook(print)
        return y

    program = compile(f)
    return raised(lambda: program(torch.ones(2))), program(leaf(2, device=device))


class Mixer(nn.Module):
    def forward(self, a, mask, number, b, unused):
        return a * b * mask, mask + number, b.sin(), None


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.act, self.mixer = nn.Linear(3, 3), nn.Tanh(), Mixer()

    def forward(self, x):
        hidden = self.first(x)
        active = self.act(hidden)
        return self.mixer(active, x.detach(), 2, hidden, hidden)[0].sum(), active[0], hidden


@parity
def test_module_hooks(compile, device):
    model = (log := Log()).watch(Net().to(device), "first", "act", "mixer")
    program, x = compile(model), leaf(2, 3, device=device)
    sum(y.sum() for y in program(x)).backward()
    return list(log), x.grad, model.first.weight.grad, graph_breaks(program)


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore:Full backward hook")
@on_cpu
def test_module_hooks_come_and_go(compile, device):
    model, seen = nn.Sequential(nn.Linear(3, 3), nn.Tanh()), []
    program = compile(model)
    for rows in (2, 4, 5):
        hook = lambda _, *gradients, rows=rows: seen.append((rows, gradients))
        with model.register_full_backward_hook(hook), model[0].register_full_backward_hook(hook):
            y = program(torch.randn(rows, 3))
        y.sum().backward()
    program(torch.ones(2, 3)).sum().backward()
    return seen, compiled_at_most(program, 3), graph_breaks(program)


@pytest.mark.parametrize(
    "reentrant", [None, *(pytest.param(x, marks=pytest.mark.sweep) for x in (False, True))]
)
@on_cpu
def test_hooks_on_one_of_many_equal_layers(compile, device, reentrant):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

        def body(self, x):
            return x + self.down(F.gelu(self.up(x * x.square().mean(-1, True).add(1).rsqrt())))

        def forward(self, x):
            if reentrant is None:
                return self.body(x)
            return checkpoint(self.body, x, use_reentrant=reentrant)

    model = (log := Log()).watch(nn.Sequential(*(Block() for _ in range(8))), "4.down", "6")
    program, x = compile(model), leaf(2, 4, device=device)
    program(x).sum().backward()
    return list(log), x.grad, [p.grad for p in model.parameters()], graph_breaks(program)


def test_hooks_are_freed_with_the_graph():
    def hook(*_):
        pass

    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    program = fulgurite.lower(model).run_passes("autodiff")
    with model[1].register_full_backward_hook(lambda *_: None):
        program(torch.ones(2))
    gc.disable()
    try:
        with model[1].register_full_backward_hook(hook):
            y = program(torch.ones(2))
        alive = weakref.ref(hook)
        del hook
        assert alive() and "torch.hook_site" in str(program.graphs[-1])
        del y
        assert alive() is None
    finally:
        gc.enable()


def test_module_hook_cannot_give_a_gradient_where_there_is_none():
    model = Mixer()
    model.register_full_backward_hook(
        lambda _, grads, __: [x if x is None else x + 1 for x in grads]
    )
    x = leaf(2, device="cpu")
    y = fulgurite.lower(lambda x: model(x, x.detach(), 2, x, x)[0] * 2).run_passes("autodiff")(x)
    with pytest.raises(RuntimeError, match="gives a gradient to an argument or a result that has"):
        y.sum().backward()


def test_export_refuses_a_hook():
    program = fulgurite.lower(lambda x: ((y := x.sin()).register_hook(print), y)[1].cos())
    program(leaf(2, device="cpu"))
    with pytest.raises(fulgurite.Diagnostic, match=r"cannot export torch\.hook_site"):
        fulgurite.to_stablehlo(program)
