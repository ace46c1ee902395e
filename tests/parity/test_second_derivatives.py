"""What a second derivative does at the outputs of a program."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from parity.harness import leaf, parity
from torch.utils.checkpoint import checkpoint

import fulgurite

FIRST = [torch.exp, torch.sin, torch.relu, lambda x: x.softmax(0), lambda x: x * 2]
LAST = [lambda hidden: hidden * 3, torch.tanh, torch.sin, torch.tanh, torch.sin]


@parity
@pytest.mark.parametrize(("first", "last"), [*zip(FIRST, LAST, strict=True)])
def test_hook_on_an_output_sees_every_path(compile, device, first, last):
    x, w, seen = leaf(3, device=device), leaf(3, device=device), []
    hidden, out = compile(lambda x, w: (hidden := first(x * w), last(hidden)))(x, w)
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    for y in (hidden, out):
        y.register_hook(lambda grad: seen.append(grad) or grad * 2)
    return torch.autograd.grad(slope.square().sum(), (x, w), materialize_grads=True), seen


@parity
def test_derivative_by_an_output_and_a_third_one(compile, device):
    x = leaf(3, device=device)
    hidden, out = compile(lambda x: (hidden := x.sin().exp(), hidden.tanh()))(x)
    (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    second = torch.autograd.grad(slope.sum(), (hidden, out, x), create_graph=True)
    return second, torch.autograd.grad(sum(map(torch.sum, second)), (hidden, out, x))


@parity
def test_hook_on_an_output_under_hooks_on_saved_tensors(compile, device):
    x, seen = leaf(3, device=device), []
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        y = compile(lambda x: x.sin().exp())(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    y.register_hook(seen.append)
    return torch.autograd.grad(slope.sum(), x), seen


def test_history_of_an_output_holds_none_of_its_memory():
    program = fulgurite.lower(lambda x: (hidden := x.sin().exp(), hidden.sum()))
    hidden, total = program.run_passes("default{budget=0}")(leaf(3, device="cpu"))
    storage = weakref.ref(hidden.untyped_storage())
    del hidden
    assert storage() is None and total.grad_fn is not None


@parity
@pytest.mark.parametrize("function", [lambda x: (2 * x).tanh(), lambda x: F.dropout(x.sin(), 1e-9)])
def test_batched_gradients(compile, device, function):
    x, rows = leaf(4, device=device), torch.eye(4, device=device)
    y = compile(function)(x)
    by_func = torch.func.vmap(lambda row: torch.autograd.grad(y, x, row, retain_graph=True))(rows)
    return by_func, torch.autograd.grad(y, x, rows, is_grads_batched=True)


@parity
def test_weight_is_frozen_after_forward(compile, device):
    x, w = leaf(3, device=device), leaf(3, device=device)
    loss = compile(lambda x, w: (x * w).sin().sum())(x, w)
    w.requires_grad_(False)
    return torch.autograd.grad(loss, x, create_graph=True)


@parity
def test_indices_that_no_gradient_reads_are_refilled(compile, device):
    x, indices = leaf(4, device=device), torch.tensor([1, 2], device=device)
    y, picked = compile(lambda x, i: (x.sin(), x.detach()[i]))(x, indices)
    indices.fill_(99)
    return picked, torch.autograd.grad(y.sum(), x, create_graph=True)


@parity(devices=["cpu"])
def test_hooks_that_compress_saved_tensors(compile, device):
    x = leaf(64, device=device)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
        y = compile(lambda x: (x * 2).cumsum(0).sin())(x)
    return torch.autograd.grad(y.sum(), x, create_graph=True)


def test_on_a_tape_they_are_not_taken_for_a_write():
    x = leaf(64, device="cpu")
    program = fulgurite.lower(lambda x: (x * 2).cumsum(0).sin() + x.sgn()).run_passes("default")
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, torch.Tensor.float):
        y = program(x)
    expected = torch.autograd.grad((x * 2).cumsum(0).sin().sum(), x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x, create_graph=True), expected)


def block(x, w):
    hidden = F.gelu(F.linear(F.layer_norm(x, (8,), w[0], w[1]), w, w[2]))
    return F.cross_entropy(F.dropout(hidden, 1e-9) + x, torch.arange(8, device=x.device))


HOLDERS = {
    "half": lambda x, w: (x @ w).half().relu().double().mean(0),
    "relu6": lambda x, w: F.relu6(x @ w * 3).mean(0),
}
SLOW_HOLDERS = {
    "block": block,
    "attention": lambda x, w: ((x @ w @ x.t()).softmax(-1) @ x).sin(),
    "checkpoint": lambda x, w: checkpoint(lambda x: (x @ w).tanh(), x, use_reentrant=False),
}


@parity
@pytest.mark.parametrize(
    "name", [*HOLDERS, *(pytest.param(x, marks=pytest.mark.sweep) for x in SLOW_HOLDERS)]
)
def test_input_is_not_held_for_a_second_derivative(compile, device, name):
    f = compile(lambda x, noise, w: (HOLDERS | SLOW_HOLDERS)[name]((x + noise).cumsum(0), w))
    x, w = leaf(8, 8, device=device, dtype=torch.float64), leaf(8, 8, device=device).double()
    inputs = [x * 2, torch.randn(8, 8, device=device, dtype=torch.float64)]
    y, storages = f(*inputs, w), [weakref.ref(x.untyped_storage()) for x in inputs]
    del inputs
    are_freed = [storage() is None for storage in storages]
    (slope,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
    second = torch.autograd.grad(slope.square().sum(), (x, w))
    return are_freed, [x.half() for x in (slope, *second)]


@parity(fallback=True, devices=["cpu"])
def test_formula_that_branches_on_data_under_create_graph(compile, device):
    x, source = leaf(3, device=device), leaf(4, device=device)
    program = compile(lambda x, y: x.scatter_reduce(0, torch.tensor([0, 0, 2, 0]), y, "prod"))
    slopes = torch.autograd.grad(program(x, source).sum(), (x, source), create_graph=True)
    return slopes, torch.autograd.grad(sum(y.square().sum() for y in slopes), (x, source))
