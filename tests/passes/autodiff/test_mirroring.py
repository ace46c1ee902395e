"""A pass that changes values after `autodiff`, under `create_graph=True`."""

import pytest
import torch
from torch.nn.functional import silu

import fulgurite
from fulgurite import aten, prim


@fulgurite.rewrite(aten("cos"))
def steeper(op, x):
    return aten("cosh")(x)


@fulgurite.rewrite(prim.cos)
def steeper_prim(op, x):
    return prim.exp(x)


def gradient(pipeline, x):
    program = fulgurite.lower(lambda x: (hidden := x * 2, hidden.sin())).run_passes(pipeline)
    return program, torch.autograd.grad(program(x)[1].sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("rest", ["", "default"])
def test_it_holds_in_both_derivatives_and_in_text(rest):
    x = torch.randn(4, requires_grad=True)
    program, slope = gradient(["autodiff", steeper, rest], x)
    parsed = fulgurite.Executable(fulgurite.parse_module(str(program)))
    for first in (slope, torch.autograd.grad(parsed(x)[1].sum(), x, create_graph=True)[0]):
        torch.testing.assert_close(first, 2 * (2 * x).cosh())
        torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], 4 * (2 * x).sinh())


def test_after_decompose_it_holds_in_the_gradient_whose_derivative_raises():
    x = torch.randn(4, requires_grad=True)
    program, slope = gradient(["autodiff,decompose", steeper_prim, "default"], x)
    torch.testing.assert_close(slope, 2 * (2 * x).exp())
    with pytest.raises(RuntimeError, match="a pass changed its code after autodiff"):
        slope.sum().backward()
    assert "it changes prim.cos, which arises in decompose" in program.explain().remarks[0].message


def test_a_pass_that_finds_nothing_changes_nothing():
    x = torch.randn(4, requires_grad=True)
    program, slope = gradient(["autodiff", steeper_prim, "default"], x)
    assert "outdated" not in str(program)
    torch.testing.assert_close(torch.autograd.grad(slope.sum(), x)[0], -4 * (2 * x).sin())


def test_it_holds_beside_an_op_whose_formula_differs_under_create_graph():
    x = torch.randn(4, requires_grad=True)
    program = fulgurite.lower(lambda x: silu(x) + x.sin()).run_passes(["autodiff", steeper])
    (slope,) = torch.autograd.grad(program(x).sum(), x, create_graph=True)
    (expected,) = torch.autograd.grad((silu(x) + x.sinh()).sum(), x, create_graph=True)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (slope, expected)))
