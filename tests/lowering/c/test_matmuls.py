import functools

import pytest
import torch
import torch.nn.functional as F

import fulgurite
from fulgurite.runtime.c import matmul_kernel
from fulgurite.runtime.c.compiler import find_compiler

LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.mT.contiguous().mT,
    "spaced": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}
# Vectors of any width compile for any processor.
KERNELS = {
    "f32": (torch.float32,),
    "bf16": (torch.bfloat16,),
    "f16": (torch.float16,),
    "f32-4-lanes": (torch.float32, "-DLANES=4"),
    "f32-16-lanes": (torch.float32, "-DLANES=16"),
}
SIZES = [
    *((96, 128, 64), (13, 33, 1300), (205, 1100, 17), (131, 577, 529), (3, 50, 70, 90)),
    *((1, 4200, 67), (5, 37, 300), (2, 6, 40, 3), (601, 19, 259)),
    *((29, 203, 1100), (2, 60, 301, 260)),
]


@pytest.fixture(scope="module", params=KERNELS)
def kernel(request):
    dtype, *flags = KERNELS[request.param]
    function = matmul_kernel.load(find_compiler(), dtype, *flags)
    return dtype, functools.partial(matmul_kernel.call, function)


def integers(dtype, *shape):
    """Their sums are exact in float32 in any order, so only the last rounding can show."""
    return torch.randint(-9, 10, shape).to(dtype)


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_product_of_any_layouts_is_rounded_once(kernel, sizes):
    (dtype, multiply), (*batch, height, width, length) = kernel, sizes
    a, b = integers(dtype, *batch, height, length), integers(dtype, *batch, length, width)
    expected = (a.float() @ b.float()).to(dtype)
    for left in LAYOUTS:
        for right in LAYOUTS:
            out = torch.full_like(expected, torch.nan)
            multiply(out, LAYOUTS[left](a), LAYOUTS[right](b))
            assert torch.equal(out, expected), (left, right)


def test_leading_dimensions_share_one_matrix(kernel):
    dtype, multiply = kernel
    whole, b = integers(dtype, 7, 7, 40), integers(dtype, 40, 50)
    for a in (
        whole,
        whole[:, -1:],
        whole.transpose(0, 1),
        whole[:1, :1],
        whole[:1].expand(3, 7, 40),
    ):
        expected = (a.float() @ b.float()).to(dtype)
        multiply(out := torch.empty_like(expected), a, b)
        assert torch.equal(out, expected)


@pytest.mark.parametrize("rows", [2, 15, 50])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_product_starts_from_a_bias_or_from_its_result(kernel, rows, layout):
    dtype, multiply = kernel
    a, b = integers(dtype, rows, 300), LAYOUTS[layout](integers(dtype, 300, 70))
    bias, out = integers(dtype, 70, 2)[:, 0], torch.empty(rows, 70, dtype=dtype)
    multiply(out, a, b, bias)
    multiply(out, a, b, out)
    product = a.float() @ b.float()
    assert torch.equal(out, ((product + bias).to(dtype) + product).to(dtype))


@pytest.mark.parametrize("rows", [3, 60, 101])
@pytest.mark.parametrize("layout", ["rows", "columns"])
def test_infinity_stays_in_its_row_and_threads_change_no_bit(kernel, rows, layout):
    (dtype, multiply), before = kernel, torch.get_num_threads()
    a, b = torch.randn(rows, 300).to(dtype), LAYOUTS[layout]((torch.rand(300, 333) + 1).to(dtype))
    a[-1, 5] = torch.inf
    outs = [torch.empty(rows, 333, dtype=dtype) for _ in range(3)]
    for out, threads in zip(outs, (1, 5, before), strict=True):
        torch.set_num_threads(threads)
        multiply(out, a, b)
    assert outs[0][-1].isinf().all()
    torch.testing.assert_close(
        outs[0][:-1], (a[:-1].double() @ b.double()).to(dtype), rtol=1e-2, atol=1e-4
    )
    assert torch.equal(outs[0], outs[1]) and torch.equal(outs[0], outs[2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("rows", [1, 40])
def test_a_layer_and_its_gradients_are_eagers(dtype, rows):
    shapes = (1, rows, 300), (500, 300), (500,)
    inputs = [integers(dtype, *shape).requires_grad_() for shape in shapes]
    program = fulgurite.lower(lambda *given: F.linear(*given)).run_passes("default")
    cotangent, found = integers(dtype, 1, rows, 500), []
    for function in (F.linear, program):
        out = function(*inputs)
        found.append([out, *torch.autograd.grad(out, inputs, cotangent)])
    assert str(program).count('fusion.target = "c"') >= 3
    torch.testing.assert_close(found[1], found[0])


def test_a_negated_view_keeps_its_sign():
    a, b = integers(torch.float32, 64, 128), integers(torch.float32, 128, 128)
    out, multiply = torch.empty(64, 128), matmul_kernel.multiplier(find_compiler(), [a.dtype])
    multiply(out, torch.complex(a, a).conj().imag, b)
    assert torch.equal(out, -a @ b)


def test_operands_that_do_not_fit_raise_eagers_error():
    out, a, b = torch.empty(64, 128), torch.randn(64, 128), torch.randn(128, 128)
    multiply = matmul_kernel.multiplier(find_compiler(), [torch.float32])
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        multiply(out, a, b[1:])
    with pytest.raises(RuntimeError, match="same dtype"):
        multiply(out, a, b.bfloat16())
    with pytest.raises(RuntimeError, match="size"):
        multiply(out, a, b, b[0, 1:])
