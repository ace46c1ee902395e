"""Casts to and from float8 are fused, and give eager's bits."""

import math

import pytest
import torch

import fulgurite
from tests.parity.harness import DEVICES

DTYPES = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)


def hard_numbers(dtype):
    """Each float8, each tie between two, the neighbours of those, and the ends of the range."""
    grid = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    grid = grid[grid.isfinite()]
    grid = torch.cat([grid, 2 * grid[-1:] - grid[-2:-1]])
    points = torch.cat([grid, (grid[1:] + grid[:-1]) / 2])
    near = [points.nextafter(torch.tensor(end)) for end in (0.0, math.inf)]
    x = torch.cat([points, *near, torch.tensor([1e-45, 1e6, 3e38, math.inf, math.nan])])
    return torch.cat([x, -x])


def same_bits(a, b):
    is_nan = b.isnan()
    return a.isnan().equal(is_nan) and a[~is_nan].view(torch.int32).equal(
        b[~is_nan].view(torch.int32)
    )


@DTYPES
@pytest.mark.parametrize("device", DEVICES)
def test_casts_are_fused_and_give_eagers_bits(dtype, device):
    def casts(x, stored):
        return x.to(dtype).float(), (x * 1).to(dtype).t().contiguous(), stored.float()

    x, stored = hard_numbers(dtype).view(2, -1), torch.arange(256, dtype=torch.uint8).view(dtype)
    program = fulgurite.lower(casts).run_passes("default")
    rounded, encoded, decoded = (y.cpu() for y in program(x.to(device), stored.to(device)))
    expected = casts(x, stored)
    assert same_bits(rounded, expected[0]) and same_bits(decoded, expected[2])
    assert encoded.dtype == dtype and same_bits(encoded.float(), expected[1].float())
    assert "_to_copy" not in str(program.ir) and not program.explain().in_eager


@pytest.mark.cuda
@pytest.mark.nvfuser
def test_target_without_bytes_leaves_the_cast_to_aten():
    def scaled(x):
        return (x * (448 / x.abs().max())).to(torch.float8_e4m3fn)

    x = torch.randn(8, 8, device="cuda")
    program = fulgurite.lower(scaled).run_passes("default{target=nvfuser}")
    assert same_bits(program(x).cpu().float(), scaled(x).cpu().float())
    assert "prim.copysign" not in str(program.ir)


def test_shifts_by_a_constant_are_fused():
    def shifts(*tensors):
        return [(x >> 3, x << 5) for x in tensors]

    given = [torch.arange(-128, 128).to(dtype) for dtype in (torch.uint8, torch.int8, torch.int64)]
    program = fulgurite.lower(shifts).run_passes("default")
    torch.testing.assert_close(program(*given), shifts(*given))
    assert not program.explain().fallbacks
