"""Checkpoints become regions, and nested compile regions become calls."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from parity.harness import leaf, parity
from torch import nn
from torch.compiler import nested_compile_region
from torch.utils.checkpoint import checkpoint

import fulgurite
from fulgurite import aten


class Layer(nn.Module):
    def __init__(self, scale=2.0):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), scale

    @nested_compile_region
    def forward(self, x):
        return x + self.linear(x).tanh() * self.scale


@pytest.mark.parametrize("checkpointed", [False, True])
def test_equal_layers_are_calls_of_one_function(checkpointed):
    layers, x = [Layer() for _ in range(3)], torch.randn(2, 4, requires_grad=True)

    def model(x):
        for layer in layers:
            x = checkpoint(layer, x, use_reentrant=False) if checkpointed else layer(x)
        return x

    program = fulgurite.lower(model, (x,), fallback=False)
    text = str(program)
    assert (text.count("func.call @region("), text.count("aten.tanh")) == (3, 1)
    assert text.count("torch.checkpoint(") == 3 * checkpointed
    assert fulgurite.format_module(fulgurite.parse_module(text)) == text
    for pipeline in ("", "autodiff", "default"):
        y = program.run_passes(pipeline, check=True)(x)
        torch.testing.assert_close(*(torch.autograd.grad(z.sum(), x) for z in (y, model(x))))


@parity
def test_layers_that_differ_in_a_constant(compile, device):
    model = nn.Sequential(Layer(2.0), Layer(3.0), Layer(2.0)).to(device)
    f, x = compile(model), leaf(2, 4, device=device)
    first = f(x)
    model[2].scale = 5.0
    return first, f(x), torch.autograd.grad(f(x).sum(), (x, *model.parameters()))


@parity
def test_region_at_changing_sizes_and_without_grad(compile, device):
    @nested_compile_region
    def region(x, n):
        return x.reshape(-1).cumsum(0) / x.shape[0], x * n

    f = compile(lambda x: [*region(x, 2), *region(x.t().detach(), x.shape[0])])
    return [f(leaf(rows, 3, device=device)) for rows in (2, 4, 5)]


def test_each_call_of_a_region_draws_anew():
    drop = nested_compile_region(lambda x: F.dropout(x))
    program = fulgurite.lower(lambda x: (drop(x), drop(x)), fallback=False)
    a, b = program.run_passes("cse,default")(x := torch.ones(256, requires_grad=True))
    assert not a.equal(b) and torch.autograd.grad(a.sum(), x)[0].equal(a)


def test_a_pass_sees_into_a_checkpoint_and_what_it_emits_is_recomputed():
    @fulgurite.module_pass
    def use_cosine(module):
        for op in fulgurite.ops(module, aten("sin")):
            with fulgurite.Builder.before(op):
                fulgurite.replace(op, aten("cos")(aten("mm")(*op.arguments * 2)))

    x = torch.randn(8, 8, requires_grad=True)
    program = fulgurite.lower(lambda x: checkpoint(torch.sin, x, use_reentrant=False), (x,))
    fast = program.run_passes([use_cosine, "default"])
    torch.testing.assert_close(fast(x), (x @ x).cos())
    assert fast.explain().saved_bytes == 0


@pytest.mark.parametrize(
    "inside", [lambda f: partial(checkpoint, f, use_reentrant=False), nested_compile_region]
)
def test_gradient_rule_of_a_pipeline_holds_inside(inside):
    @fulgurite.gradient(aten("sin"), scope="pipeline")
    def steep(grad, out, x):
        return grad * 7

    function, x = inside(lambda x: x.sin()), torch.ones(3, requires_grad=True)
    y = fulgurite.lower(lambda x: function(x)).run_passes([steep, "default"])(x)
    assert torch.autograd.grad(y.sum(), x)[0].tolist() == [7] * 3


@parity
def test_graph_break_inside_a_region_leaves_the_rest_compiled(compile, device):
    @nested_compile_region
    def layer(x):
        x = x.sin()
        torch._dynamo.graph_break()
        return x.cos()

    return compile(lambda x: layer(x.exp()).tanh())(leaf(4, device=device))
