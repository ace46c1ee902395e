"""No comparison depends on two evaluations of a value agreeing in their last bit."""

import pytest
import torch
from parity.harness import leaf, parity
from torch.utils.checkpoint import checkpoint

import fulgurite


def top_two(y):
    return y * (y >= y.detach().topk(2).values[:, -1:])


def peaks(y):
    return y * (torch.nn.functional.max_pool1d(y, 3, 1, 1) == y)


class Largest(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x, top := x.sin().amax(-1, keepdim=True))
        return top

    @staticmethod
    def backward(ctx, grad):
        x, top = ctx.saved_tensors
        return grad * (x.sin() == top) * x.cos()


COMPARISONS = {
    "amax": lambda x: x.sin().amax(-1),
    "max": lambda x: (x.sin() * 3 + 1).max(),
    "median": lambda x: x.sin().median(),
    "infinity norm": lambda x: torch.linalg.vector_norm(x.sin(), torch.inf, -1),
    "distances": lambda x: torch.cdist(x.sin(), torch.zeros_like(x[:2]), torch.inf),
    "top k": lambda x: top_two(x.sin()),
    "pooled peaks": lambda x: peaks(x.sin()),
    "shifted": lambda x: x * ((y := x.sin()) - y.amax(-1, keepdim=True) == 0),
    "saturated softmax": lambda x: ((x.sin() * 1e12).softmax(-1) * x.detach()).sum(-1),
    "checkpoint": lambda x: checkpoint(lambda t: t.sin().amin(-1), x, use_reentrant=False),
    "custom backward": lambda x: Largest.apply(x),
}


@parity
@pytest.mark.parametrize("name", COMPARISONS)
def test_gradient_finds_what_forward_chose(compile, device, name):
    x = leaf(64, 10, device=device)
    y = compile(COMPARISONS[name])(x)
    return y, torch.autograd.grad(y.sum(), x)


def pins(function, x, pipeline="default"):
    return str(fulgurite.lower(function, (x,)).run_passes(pipeline)).count("torch.pin")


@pytest.mark.parametrize("name", COMPARISONS)
def test_compared_value_is_pinned_whether_or_not_this_machine_evaluates_it_alike(name):
    pipeline = "autodiff,decompose,canonicalize,cse,rematerialize,rematerialize"
    assert pins(COMPARISONS[name], leaf(64, 10, device="cpu"), pipeline) == 1


def test_comparison_inside_one_kernel_is_pinned_too():
    assert pins(lambda x: (y := x.sin()) == y.amax(-1, keepdim=True), torch.randn(4, 10)) == 1


def test_exact_arithmetic_and_tests_against_constants_are_still_recomputed():
    def f(x):
        return (x * 3 + 1).amax(-1), x.sin().relu(), (x @ x.t()).softmax(-1)

    assert pins(f, leaf(4, 10, device="cpu")) == 0


def test_gradient_of_a_norm_before_a_pooling_needs_no_pin():
    stem = torch.nn.Sequential(torch.nn.BatchNorm2d(2), torch.nn.ReLU(), torch.nn.MaxPool2d(2))
    assert pins(stem, leaf(2, 2, 4, 4, device="cpu")) == 0
