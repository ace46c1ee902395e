"""Triton's `tl.dot`, which takes `mma`, `wgmma` or plain arithmetic by the dtype and the tile."""

import pytest
import torch
import triton
import triton.language as tl


@triton.jit
def matmul(a, b, out, depth, STRIDES: tl.constexpr, TILE: tl.constexpr, PRECISION: tl.constexpr):
    row, column = tl.arange(0, TILE[0])[:, None], tl.arange(0, TILE[1])[None, :]
    total = (row * column * 0).to(out.dtype.element_ty)
    for first in range(0, depth, TILE[2]):
        k = first + tl.arange(0, TILE[2])
        left = tl.load(a + row * STRIDES[0] + k[None, :] * STRIDES[1])
        right = tl.load(b + k[:, None] * STRIDES[2] + column * STRIDES[3])
        total = tl.dot(left, right, total, PRECISION, out_dtype=total.dtype)
    tl.store(out + row * TILE[1] + column, total)


def whole_numbers(rows, columns, dtype, is_transposed):
    """Their products and sums are exact in each format, so the order of a sum does not matter."""
    x = torch.randint(-8, 9, (rows, columns)).to(dtype)
    return x.T.contiguous().T if is_transposed else x


@pytest.mark.parametrize(
    "dtype, tile, transposed, precision, instruction",
    [
        # Lines of 128, 64 and 32 bytes, which each have their own swizzle.
        (torch.bfloat16, (128, 128, 64), "", "ieee", "wgmma.mma_async"),
        (torch.bfloat16, (64, 64, 64), "ab", "ieee", "wgmma.mma_async"),
        (torch.float16, (64, 32, 32), "", "ieee", "wgmma.mma_async"),
        (torch.float16, (64, 16, 16), "", "ieee", "wgmma.mma_async"),
        (torch.float32, (64, 32, 32), "b", "tf32", "wgmma.mma_async"),
        (torch.bfloat16, (16, 32, 32), "", "ieee", "mma.sync"),
        (torch.float16, (32, 16, 16), "ab", "ieee", "mma.sync"),
        (torch.float32, (16, 16, 16), "", "tf32", "mma.sync"),
        (torch.float64, (16, 16, 16), "", "ieee", "mma.sync"),
        (torch.float32, (16, 16, 16), "", "ieee", "fma.rn.f32"),
    ],
)
def test_matmul(dtype, tile, transposed, precision, instruction):
    depth = 4 * tile[2]
    a = whole_numbers(tile[0], depth, dtype, "a" in transposed)
    b = whole_numbers(depth, tile[1], dtype, "b" in transposed)
    out = torch.empty(tile[:2], dtype=torch.promote_types(dtype, torch.float32), device="cuda")
    strides = *a.stride(), *b.stride()
    assert (
        instruction
        in matmul[(1,)](a.cuda(), b.cuda(), out, depth, strides, tile, precision).asm["ptx"]
    )
    assert torch.equal(out.cpu(), a.to(out.dtype) @ b.to(out.dtype))


def test_tf32_ignores_the_last_13_bits():
    a, out = torch.full((16, 16), 1 + 2**-10 + 2**-12), torch.empty(16, 16, device="cuda")
    matmul[(1,)](a.cuda(), torch.eye(16).cuda(), out, 16, (16, 1, 16, 1), (16, 16, 16), "tf32")
    assert out.unique().item() == 1 + 2**-10


@triton.jit
def attention(q, k, v, out, length, SIDE: tl.constexpr):
    """The weights go from one product into the next in registers."""
    steps = tl.arange(0, SIDE)
    tile = steps[:, None] * SIDE + steps[None, :]
    queries = tl.load(q + tl.program_id(0) * SIDE * SIDE + tile)
    peak = tl.full((SIDE, 1), float("-inf"), tl.float32)
    total, mixed = tl.zeros((SIDE, 1), tl.float32), tl.zeros((SIDE, SIDE), tl.float32)
    for first in range(0, length, SIDE):
        scores = tl.dot(queries, tl.load(k + first * SIDE + tile).T) / 8
        higher = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, scale = tl.exp(scores - higher), tl.exp(peak - higher)
        values = tl.load(v + first * SIDE + tile)
        mixed = tl.dot(weights.to(values.dtype), values, mixed * scale)
        peak, total = higher, total * scale + tl.sum(weights, 1, keep_dims=True)
    tl.store(out + tl.program_id(0) * SIDE * SIDE + tile, mixed / total)


def test_flash_attention():
    q, k, v = torch.randn(3, 256, 64).half()
    out = torch.empty(256, 64, device="cuda")
    attention[(4,)](q.cuda(), k.cuda(), v.cuda(), out, 256, 64)
    expected = (q.float() @ k.float().T / 8).softmax(1) @ v.float()
    torch.testing.assert_close(out.cpu(), expected, atol=1e-3, rtol=1e-3)
