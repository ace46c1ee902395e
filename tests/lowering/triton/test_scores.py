"""Attention and its relatives, computed a tile at a time. Beside nvFuser they go to Triton too."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from lowering import tiled_programs as tiled
from lowering.c.test_generated_tiles import generated
from lowering.tiled_programs import CASES, Case, apart, step, tiled_kernels
from lowering.triton.test_compiled import compiled as binaries
from lowering.triton.test_cuda import output_of_failure
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

import fulgurite
from fulgurite import format_module, parse_module, targets
from fulgurite.analysis.tiles import is_tiled
from fulgurite.dialects import fusion, loop
from fulgurite.lowering.loops.accesses import find

sweep = pytest.mark.sweep


def on_device(test):
    return pytest.mark.triton(pytest.mark.cuda(test))


def compiled(function, **options):
    return fulgurite.lower(function, fallback=False, **options).run_passes("default")


def lowered(function, *inputs):
    """It is captured on the CPU, and so needs nothing installed."""
    module = fulgurite.lower(function, inputs).run_passes("default{target=triton}").ir
    return module, [kernel for kernel in fusion.kernels(module) if is_tiled(kernel.body)]


def test_the_kernels_parse_and_use_neither_atomics_nor_tf32():
    case = CASES["shared bias"]
    module, kernels = lowered(case.function, *tiled.inputs_for(case, "cpu"))
    text, source = format_module(module), targets.source(kernels)
    assert format_module(parse_module(text)) == text
    assert source.count("tl.dot(") == source.count('"ieee"') > 0
    assert not any(find(kernel.implementation, loop.scatter) for kernel in kernels)


@on_device
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("windowed", torch.float16),
        ("biased", torch.bfloat16),
        pytest.param("windowed", torch.float64, marks=sweep),
        *(pytest.param(name, torch.float32, marks=sweep) for name in CASES),
    ],
    ids=str,
)
def test_agrees_with_eager_and_builds_no_scores(name, dtype):
    program = tiled.check(CASES[name], "cuda", dtype)
    assert {launcher.target for launcher in tiled_kernels(program)} == {"triton"}


@sweep
@on_device
def test_one_compilation_serves_all_lengths():
    case = CASES["shared bias"]
    program = compiled(case.function, dynamic=True)
    for rows, columns in ((70, 90), (5, 7), (64, 128)):
        given = tiled.inputs_for(case, "cuda", rows=rows, columns=columns)
        tiled.assert_close_to_exact(case.function, program, given)
    assert len(program.graphs) == 1 and tiled_kernels(program)


@on_device
def test_dropout_has_one_mask_in_both_directions():
    def weights(q, k):
        return (q @ k.mT / 8).masked_fill(apart(q, k) < 0, -math.inf).softmax(-1)

    def seeded(*inputs):
        torch.manual_seed(0)
        return program(*inputs)

    q, k, v = (torch.randn(2, 64, 32, device="cuda").half().requires_grad_() for _ in "qkv")
    program = compiled(lambda q, k, v: F.dropout(weights(q, k), 0.25) @ v)
    # With these values, the results are the weights after dropout.
    halves = torch.eye(64, device="cuda").half().repeat(2, 1, 1).chunk(2, 2)
    kept = torch.cat([seeded(q, k, x.contiguous().requires_grad_()) for x in halves], 2) != 0
    actual = step(seeded, (q, k, v))
    expected = step(lambda q, k, v: weights(q, k) * kept / 0.75 @ v, (q, k, v))
    torch.testing.assert_close(actual, expected, atol=1e-2, rtol=1e-2)
    assert kept[:, apart(q, k) >= 0].float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert len(tiled_kernels(program)) == 2


@sweep
@on_device
@pytest.mark.parametrize("seed", range(100))
def test_generated_program_agrees_with_eager(seed):
    function, inputs = generated(seed)
    given = [x.detach().cuda().requires_grad_() for x in inputs]
    tiled.assert_close_to_exact(function, program := compiled(function), given)
    assert tiled_kernels(program) or seed >= 3


@sweep
@on_device
def test_indices_of_64_bits(monkeypatch):
    monkeypatch.setattr("fulgurite.lowering.triton.plan.NARROW_LIMIT", 8)
    tiled.check(CASES["shared bias"], "cuda", torch.float16)


def flex(q, k, v):
    return flex_attention(q, k, v, lambda score, _, head, i, j: score - head * (i - j).abs() / 8)


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@sweep
@on_device
@pytest.mark.parametrize("function", [flex, sdpa])
def test_pytorchs_own_functions(function):
    given = [torch.randn(1, 2, 128, 16, device="cuda").half().requires_grad_() for _ in "qkv"]
    program = compiled(function)
    with sdpa_kernel(SDPBackend.MATH):
        actual, expected = step(program, given), step(function, given)
    torch.testing.assert_close(actual, expected, atol=2e-2, rtol=2e-2)
    assert tiled_kernels(program)


@sweep
@on_device
def test_masked_tiles_are_not_read():
    def attend(q, k, v):
        return (q @ k.mT).masked_fill(apart(q, k) < 0, -math.inf).softmax(-1) @ v

    q, k, v = (x.detach() for x in tiled.inputs_for(CASES["plain"], "cuda", torch.float16))
    expected = attend(q, k, v)
    v[..., 192:, :] = math.nan
    torch.testing.assert_close(compiled(attend)(q, k, v), expected, atol=2e-2, rtol=2e-2)


@sweep
@on_device
def test_rows_that_are_empty_or_not_finite():
    def attend(q, k, v, mask):
        return (q @ k.mT + mask).softmax(-1) @ v

    mask = torch.zeros(tiled.ROWS, tiled.COLUMNS)
    mask[:70], mask[80, 200], mask[81, 5], mask[82] = -math.inf, math.inf, math.nan, -3e38
    given = *(x.detach() for x in tiled.inputs_for(CASES["plain"], "cuda")), mask.cuda()
    torch.testing.assert_close(
        (program := compiled(attend))(*given), attend(*given), equal_nan=True
    )
    assert tiled_kernels(program)


@sweep
@on_device
def test_a_long_table_whose_indices_lie_far_apart(monkeypatch):
    def attend(q, k, v, table):
        return (q @ k.mT + F.embedding(apart(q, k) % 7 * 100, table)[..., 0]).softmax(-1) @ v

    # Each program then takes several strips.
    monkeypatch.setattr("fulgurite.lowering.triton.scores.scatters._ENOUGH_PROGRAMS", 12)
    tiled.check(Case(attend, ((601, 1),)), "cuda")


def looks_up(q, k, v, table, index):
    scores = q @ k.mT + F.embedding(index, table)[..., 0]
    return scores.masked_fill(apart(q, k) < 0, -math.inf).softmax(-1) @ v


@sweep
@on_device
def test_a_bad_index_stops_the_device_even_in_a_tile_that_is_skipped():
    code = (
        "from lowering.triton.test_scores import compiled, looks_up, tiled_kernels\n"
        "q, table = torch.ones(2, 128, 16).cuda(), torch.ones(4, 1).cuda()\n"
        "index, program = torch.zeros(128, 128).long().cuda(), compiled(looks_up)\n"
        "program(q, q, q, table, index).cpu()\n"
        "assert tiled_kernels(program)\n"
        "index[0, -1] = 4\n"
        "program(q, q, q, table, index)"
    )
    assert "index out of bounds" in output_of_failure(code)


@sweep
@on_device
def test_every_stage_passes_the_check():
    case = CASES["biased"]
    program = fulgurite.lower(case.function).run_passes("default", check=True)
    program(*tiled.inputs_for(case, "cuda", rows=64, columns=70))
    assert tiled_kernels(program)


@sweep
@pytest.mark.triton
@pytest.mark.parametrize("depth", [64, 128, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_tiles_fit_into_shared_memory(dtype, depth):
    inputs = [torch.empty(2, 512, depth, dtype=dtype, requires_grad=True) for _ in "qkv"]
    for kernel in lowered(tiled.plain, *inputs)[1]:
        for binary in binaries(kernel):
            assert binary.metadata.shared <= 227 * 1024
            assert bool(re.search(r"mma.*bf16", binary.asm["ptx"])) == (dtype == torch.bfloat16)
            assert "tf32" not in binary.asm["ptx"]
