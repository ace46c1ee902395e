"""Attention and its relatives, computed a tile at a time."""

import math

import pytest
import torch
import torch.nn.functional as F
from lowering import tiled_programs as tiled
from lowering.tiled_programs import CASES, apart, plain, step, tiled_kernels

import fulgurite
from fulgurite import targets
from fulgurite.analysis.masks import masks_of
from fulgurite.analysis.tiles import tiling_of
from fulgurite.dialects import fusion


def compiled(function, **options):
    return fulgurite.lower(function, fallback=False, **options).run_passes("default")


def inputs():
    return tiled.inputs_for(CASES["plain"], "cpu")


def tilings(program):
    bodies = (fusion.body_of(launcher.op) for launcher in tiled_kernels(program))
    return [(body, tiling_of(body)) for body in bodies]


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_agrees_with_eager_and_builds_no_scores(case):
    tiled.check(case, "cpu")


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_other_dtypes_take_one_pass_each_way(dtype):
    assert len(tiled_kernels(tiled.check(CASES["windowed"], "cpu", dtype))) == 2


def test_threads_share_a_matrix_and_always_give_the_same_bits():
    case, before = CASES["biased"], torch.get_num_threads()
    program, given = compiled(case.function), tiled.inputs_for(case, "cpu")
    try:
        torch.set_num_threads(13)
        tiled.assert_close_to_exact(case.function, program, given)
        torch.testing.assert_close(step(program, given), step(program, given), rtol=0, atol=0)
    finally:
        torch.set_num_threads(before)


def test_one_compilation_serves_all_lengths():
    case = CASES["windowed"]
    program = compiled(case.function, dynamic=True)
    for rows, columns in ((70, 90), (5, 7), (128, 256), (129, 300)):
        given = tiled.inputs_for(case, "cpu", rows=rows, columns=columns)
        tiled.assert_close_to_exact(case.function, program, given)
    assert len(program.graphs) == 1
    assert all(masks_of(*pair) for pair in tilings(program))


def test_dropout_has_one_mask_in_both_directions():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25, is_causal=True)

    q, k = (torch.randn(2, 140, 8, requires_grad=True) for _ in "qk")
    # With these values, the result is the probabilities after dropout.
    v = torch.eye(140).repeat(2, 1, 1).requires_grad_()
    program = compiled(attend)
    actual = step(program, (q, k, v))
    kept, allowed = actual[0] != 0, apart(q, k) >= 0

    def with_that_mask(q, k, v):
        scores = (q @ k.mT / math.sqrt(8)).masked_fill(~allowed, -math.inf)
        return scores.softmax(-1) * kept / 0.75 @ v

    torch.testing.assert_close(actual, step(with_that_mask, (q, k, v)))
    assert kept[:, allowed].float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert all(masks_of(*pair) for pair in tilings(program))


@pytest.mark.parametrize("is_safe", [False, True])
def test_rows_that_are_empty_or_not_finite(is_safe):
    def attend(q, k, v, mask):
        scores = q @ k.mT + mask
        return (torch.ops.aten._safe_softmax(scores, -1) if is_safe else scores.softmax(-1)) @ v

    mask = torch.zeros(tiled.ROWS, tiled.COLUMNS)
    mask[:70], mask[80, 200], mask[81, 5], mask[82] = -math.inf, math.inf, math.nan, -3e38
    program, given = compiled(attend), inputs()
    with torch.no_grad():
        torch.testing.assert_close(program(*given, mask), attend(*given, mask), equal_nan=True)
    assert tiled_kernels(program)


def test_a_bad_index_raises_even_in_a_tile_that_is_skipped():
    def attend(q, k, v, table, index):
        scores = q @ k.mT + F.embedding(index, table)[..., 0]
        return scores.masked_fill(apart(q, k) < 0, -math.inf).softmax(-1) @ v

    index, program = torch.zeros(tiled.ROWS, tiled.COLUMNS, dtype=torch.int64), compiled(attend)
    given = *(x.detach() for x in inputs()), torch.randn(4, 1), index
    torch.testing.assert_close(program(*given), attend(*given))
    assert all(masks_of(*pair) for pair in tilings(program))
    index[0, -1] = 4
    with pytest.raises(IndexError):
        program(*given)


def test_backward_takes_writes_to_the_queries_as_eager_does():
    program, (q, k, v) = compiled(plain), inputs()
    (expected,) = torch.autograd.grad(plain(q, k, v).square().sum(), v)
    loss = program(q, k, v).square().sum()
    q.data.zero_()
    torch.testing.assert_close(torch.autograd.grad(loss, v)[0], expected)
    result = program(q, k, v)
    with torch.no_grad():
        q.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda q, k, v: (q @ k.mT).softmax(-1), "its scores are a result"),
        (lambda q, k, v: (q @ k.mT).cumsum(-1) @ v, "cumsum.default needs all scores"),
        (lambda q, k, v: (q @ k.mT).amax(-1), "compared with their own reduction"),
    ],
)
def test_explain_says_why_scores_go_to_memory(function, reason):
    program = fulgurite.lower(function).run_passes("autodiff,decompose,tile-scores")
    torch.testing.assert_close(program(*(given := inputs())), function(*given))
    assert reason in str(program.explain().remarks)
    assert not tiled_kernels(program)


def test_every_stage_passes_the_check_and_parses():
    case = CASES["shared bias"]
    program = fulgurite.lower(case.function).run_passes("default", check=True)
    program(*tiled.inputs_for(case, "cpu"))
    text = fulgurite.format_module(program.ir)
    assert "loop.matmul" in text
    assert fulgurite.format_module(fulgurite.parse_module(text)) == text


MASKS = {
    "band": lambda i, j: (i - j).abs() < 9,
    "diagonal": lambda i, j: i + 100 == j,
    "prefix or causal": lambda i, j: (j < 3) | ~(i < j),
    "blocks": lambda i, j: i // 50 == j // 130,
    "clamped": lambda i, j: (j - i).clamp(-5, 140) != 140,
    "wrapping": lambda i, j: (j + (2**63 - 130) < 0) | (j == i),
}


@pytest.mark.parametrize("is_seen", MASKS.values(), ids=MASKS)
def test_only_empty_tiles_are_skipped(is_seen):
    def attend(q, k, v):
        i, j = torch.arange(q.shape[-2])[:, None], torch.arange(k.shape[-2])
        return (q @ k.mT + torch.where(is_seen(i, j), 0.0, -math.inf)).softmax(-1) @ v

    program, (q, k, v) = compiled(attend), (x.detach() for x in inputs())
    torch.testing.assert_close(program(q, k, v), attend(q, k, v))
    assert all(masks_of(*pair) for pair in tilings(program))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernel_of_pytorch_is_written_out(dtype, monkeypatch):
    """In float32 for being long and causal, and in bfloat16 where the library is slow."""
    is_causal = dtype == torch.float32
    monkeypatch.setattr(type(targets.target("c")), "outruns_library", lambda *_: not is_causal)
    mask = None if is_causal else torch.rand(2, 1, 260, 300) < torch.arange(260)[:, None] / 200

    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=True)

    shapes, program = ((2, 4, 260, 8), (2, 2, 300, 8), (2, 2, 300, 8)), compiled(attend)
    given = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    tiled.assert_close_to_exact(attend, program, given)
    assert len(tiled_kernels(program)) == 2
    assert not program.explain().library_calls
