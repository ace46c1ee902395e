"""`prim.dot_general`, beside `einsum`."""

import pytest
import torch

import fulgurite
from fulgurite.ir.errors import Diagnostic

MODULE = """
!a = !torch.tensor<[2, 3, 4, 5], f64, "cpu", grad>
!b = !torch.tensor<[5, 6, 3, 2], f64, "cpu", grad>
!y = !torch.tensor<[3, 4, 6], f64, "cpu", grad>
func.func @main(%a: !a, %b: !b) -> !y {{
  %0 = prim.dot_general(%a, %b, {}, batch = [[1], [2]]) : !y
  func.return %0 : !y
}}
"""


@pytest.mark.parametrize("pipeline", ["autodiff", "default"])
def test_result_and_gradients(pipeline):
    module = fulgurite.parse_module(MODULE.format("[[0, 3], [3, 0]]"))
    fulgurite.run_pipeline(module, pipeline)
    a, b = (torch.randn(s).double().requires_grad_() for s in ((2, 3, 4, 5), (5, 6, 3, 2)))
    (actual,), expected = fulgurite.Executable(module)(a, b), torch.einsum("xbiy,yjbx->bij", a, b)
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(y.sin().sum(), (a, b)) for y in (actual, expected))
    torch.testing.assert_close(*gradients)
    assert fulgurite.format_module(module).count("prim.dot_general") >= 3


@pytest.mark.parametrize(
    ("contracted", "message"),
    [
        ("[[0, 3], [0, 3]]", "needs equal sizes"),
        ("[[1], [2]]", "twice"),
        ("[[0, 3]]", "a list of dimensions for each operand"),
    ],
)
def test_bad_dimensions_are_named(contracted, message):
    with pytest.raises(Diagnostic, match=message):
        fulgurite.parse_module(MODULE.format(contracted))


def test_a_large_result_keeps_its_leading_dimension():
    module = fulgurite.parse_module("""
    !x = !torch.tensor<[1, 512, 2], f32, "cpu">
    !y = !torch.tensor<[1, 512, 512], f32, "cpu">
    func.func @main(%x: !x) -> !y {
      %0 = prim.dot_general(%x, %x, [[2], [2]], batch = [[0], [0]]) : !y
      func.return %0 : !y
    }
    """)
    fulgurite.run_pipeline(module, "default")
    x = torch.randn(1, 512, 2)
    torch.testing.assert_close(fulgurite.Executable(module)(x)[0], x @ x.mT)
