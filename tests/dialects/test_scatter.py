"""`prim.scatter` and `prim.gather`, which are each other's gradients."""

import pytest
import torch

import fulgurite
from fulgurite.ir.errors import Diagnostic

MODULE = """
!x = !torch.tensor<[3, 2], f32, "cpu", grad>
!index = !torch.tensor<[4, 2], i64, "cpu">
!updates = !torch.tensor<[4, 2], f32, "cpu", grad>
func.func @main(%x: !x, %index: !index, %updates: !updates) -> !updates {{
  %0 = prim.scatter({arguments}) : !x
  %1 = prim.gather(%0, 0, %index) : !updates
  func.return %1 : !updates
}}
"""


@pytest.mark.parametrize("reduction", ["sum", "amax", "amin"])
def test_gradients_are_prim_ops_and_share_out_ties(reduction):
    arguments = f'%x, 0, %index, %updates, "{reduction}"'
    module = fulgurite.parse_module(MODULE.format(arguments=arguments))
    fulgurite.run_pipeline(module, "vjp,default")
    assert "aten.scatter" not in fulgurite.format_module(module)
    x, updates = (torch.randint(2, (n, 2)).float().requires_grad_() for n in (3, 4))
    index, cotangent = torch.tensor([[0, 2], [0, 2], [1, 2], [0, 0]]), torch.randn(4, 2)
    y = x.scatter_reduce(0, index, updates, reduction).gather(0, index)
    expected = [y, *torch.autograd.grad(y, (x, updates), cotangent)]
    got = fulgurite.Executable(module)(x, index, updates, cotangent.requires_grad_())
    torch.testing.assert_close(list(got), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("%x, 0, %index, %x", "an index for each update"),
        ("%x, 1, %index, %updates", "differ only in dimension 1"),
        ('%x, 0, %index, %updates, "prod"', "needs the reduction"),
    ],
)
def test_malformed_scatter_is_refused(arguments, message):
    with pytest.raises(Diagnostic, match=message):
        fulgurite.parse_module(MODULE.format(arguments=arguments))


@pytest.mark.cuda
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_on_cuda_an_ordered_sum_is_sorted(dim):
    x = torch.randn(3, 3, 3, device="cuda")
    rows = torch.tensor([2, 0, 2], device="cuda").view(3, 1, 1).movedim(0, dim).expand_as(x)
    for index in (rows, torch.randint(3, x.shape, device="cuda")):
        expected = x.scatter_add(dim, index, x.sin())
        torch.testing.assert_close(
            fulgurite.prim.scatter.impl(x, dim, index, x.sin(), "sum"), expected
        )
