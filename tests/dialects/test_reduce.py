"""`prim.reduce`, on the last state of `h = a * h + b`, whose combiner is not commutative."""

import pytest
import torch

import fulgurite
from fulgurite.ir.errors import Diagnostic

COMBINER = '[["mul", "a0", "b0"], ["add", ["mul", "a1", "b0"], "b1"]]'


def module(length, combiner=COMBINER, identities="[1, 0]", device="cpu"):
    return fulgurite.parse_module(f"""
    !x = !torch.tensor<[{length}, 3], f64, "{device}", grad>
    !y = !torch.tensor<[1, 3], f64, "{device}", grad>
    func.func @main(%a: !x, %b: !x) -> !y {{
      %0, %1 = prim.reduce([%a, %b], 0, {identities}, {combiner}) : !y, !y
      func.return %1 : !y
    }}""")


def check(program, length, device="cpu"):
    a, b = (torch.randn(length, 3, dtype=torch.float64).to(device).requires_grad_() for _ in "ab")
    expected = (a + b).sum(0, keepdim=True) * 0
    for factor, term in zip(a, b, strict=True):
        expected = factor * expected + term
    (got,) = program(a, b)
    torch.testing.assert_close(got, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sin().sum(), (a, b)) for y in (got, expected))
    )


@pytest.mark.parametrize("length", [0, 1, 11])
def test_it_runs_as_it_stands(length):
    check(fulgurite.Executable(module(length)), length)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_it_differentiates_and_fuses(device):
    fulgurite.run_pipeline(compiled := module(11, device=device), "default")
    assert not list(fulgurite.ops(compiled, "prim.reduce"))
    assert "fusion.launch" in fulgurite.format_module(compiled)
    check(fulgurite.Executable(compiled), 11, device)


def test_a_symbolic_length_may_grow():
    fulgurite.run_pipeline(expanded := module("s0"), "autodiff")
    program = fulgurite.Executable(expanded)
    for length in (2, 16, 67):
        check(program, length)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"identities": "[1]"}, "an identity and a formula for each tensor"),
        ({"combiner": '["a0", "c1"]'}, "needs formulas of pointwise ops"),
        ({"combiner": '["a0", ["sum", "a1", "b1"]]'}, "needs formulas of pointwise ops"),
        ({"combiner": '["a0", ["lt", "a1", "b1"]]'}, "give the dtype of their tensor"),
    ],
)
def test_a_malformed_one_is_refused(options, message):
    with pytest.raises(Diagnostic, match=message):
        module(4, **options)
