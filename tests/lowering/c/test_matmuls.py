import pytest
import torch

from fulgurite.lowering.c import matmuls
from fulgurite.lowering.c.compiler import find_compiler

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "spaced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


@pytest.fixture(scope="module")
def multiply():
    return matmuls.load(find_compiler())


@pytest.mark.parametrize("left", LAYOUTS)
@pytest.mark.parametrize("right", LAYOUTS)
@pytest.mark.parametrize(
    "sizes", [(96, 128, 64), (13, 33, 1300), (205, 1100, 17), (131, 577, 529), (3, 50, 70, 90)]
)
def test_product_of_any_layouts(multiply, left, right, sizes):
    *batch, height, width, length = sizes
    a, b = torch.randn(*batch, height, length), torch.randn(*batch, length, width)
    out = torch.full((*batch, height, width), torch.nan)
    multiply(out, LAYOUTS[left](a), LAYOUTS[right](b))
    torch.testing.assert_close(out, (a.double() @ b.double()).float(), rtol=0, atol=2e-4)


def test_product_starts_from_a_bias_or_from_its_result(multiply):
    a, b, bias, out = (
        torch.randn(50, 300),
        torch.randn(300, 70),
        torch.randn(70, 2)[:, 0],
        torch.empty(50, 70),
    )
    multiply(out, a, b, bias)
    multiply(out, a, b, out)
    torch.testing.assert_close(out, 2 * a @ b + bias, rtol=0, atol=2e-4)


def test_infinity_stays_in_its_row_and_threads_change_no_bit(multiply):
    a, b, before = torch.randn(101, 300), torch.rand(300, 333), torch.get_num_threads()
    a[100, 5] = torch.inf
    outs = [torch.empty(101, 333) for _ in range(3)]
    for out, threads in zip(outs, (1, 5, before), strict=True):
        torch.set_num_threads(threads)
        multiply(out, a, b)
    assert outs[0][100].isinf().all() and outs[0][:100].isfinite().all()
    assert torch.equal(outs[0], outs[1]) and torch.equal(outs[0], outs[2])
