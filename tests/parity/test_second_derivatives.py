"""What a second derivative does at the outputs of a program."""

import weakref

import pytest
import torch
from parity.harness import leaf, parity

import fulgurite

FIRST = [torch.exp, torch.sin, torch.relu, lambda x: x.softmax(0), lambda x: x * 2]


@parity
@pytest.mark.parametrize("first", FIRST)
@pytest.mark.parametrize("last", [torch.sin, torch.tanh, lambda hidden: hidden * 3])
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
