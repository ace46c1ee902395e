"""Attention and its relatives, computed a tile at a time."""

import math

import pytest
import torch
import torch.nn.functional as F
from lowering import tiled_programs as tiled
from lowering.tiled_programs import CASES, apart, plain, step, tiled_kernels

import fulgurite
from fulgurite import prim, targets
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


def test_threads_together_keep_no_more_than_the_scores_would_take():
    module = fulgurite.parse_module("""
    !q = !torch.tensor<[4096, 256], f32, "cpu">
    !k = !torch.tensor<[256, 1000000], f32, "cpu">
    func.func @main(%q: !q, %k: !k) -> !torch.tensor<[4096, 1], f32, "cpu"> {
      %0 = torch.aten.mm.default(%q, %k) : !torch.tensor<[4096, 1000000], f32, "cpu">
      %1 = prim.amax(%0, [1]) : !torch.tensor<[4096, 1], f32, "cpu">
      func.return %1 : !torch.tensor<[4096, 1], f32, "cpu">
    }
    """)
    fulgurite.run_pipeline(module, "default")
    (team,) = (op for op in module.walk() if op.name == "loop.team")
    assert team.literals[0] == 4096 // 256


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


@pytest.mark.parametrize("by_rows", [False, True])
def test_a_second_mask_hides_the_nans_of_empty_rows(by_rows):
    def attend(q, k, v, hidden):
        return (q @ k.mT).masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0) @ v

    hidden = torch.rand(tiled.BATCH, 1, tiled.ROWS, 1 if by_rows else tiled.COLUMNS) < 0.3
    hidden[0, :, :70] = True
    program, given = compiled(attend), (*(x.detach() for x in inputs()), hidden)
    torch.testing.assert_close(program(*given), attend(*given))
    assert len(tiled_kernels(program)) == (1 if by_rows else 2)


def test_a_long_sum_keeps_its_digits():
    program = compiled(lambda q, k: (q @ k.mT).abs().sum(-2))
    actual = program(torch.full((1, 40_000, 1), 0.1), torch.ones(1, 64, 1))
    torch.testing.assert_close(actual, torch.full((1, 64), 4000.0))
    assert tiled_kernels(program)


def test_a_scatter_takes_an_index_that_is_an_argument():
    def histogram(q, k, bins):
        return q.new_zeros(9).index_add(0, bins, (q @ k.mT).square().flatten())

    program = compiled(histogram)
    given = torch.randn(2, 70, 4), torch.randn(2, 70, 4), torch.randint(9, (2 * 70 * 70,))
    torch.testing.assert_close(program(*given), histogram(*given), rtol=1e-5, atol=0)
    assert tiled_kernels(program)


def test_a_budget_of_nothing_computes_the_regions_again():
    def attend(q, k, v):
        return plain(q, k, v).sin()

    program = fulgurite.lower(attend, fallback=False).run_passes("default{budget=0}")
    tiled.assert_close_to_exact(attend, program, inputs())
    assert program.explain().saved_bytes == 0
    assert len(tiled_kernels(program)) == 3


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


def below_the_top(q, k):
    scores = (q @ k.mT).detach()
    return scores - scores.amax(-1, keepdim=True)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda q, k, v: (q @ k.mT).softmax(-1), "its scores are a result"),
        (lambda q, k, v: (q @ k.mT).cumsum(-1) @ v, "cumsum.default needs all scores"),
        (lambda q, k, v: (q @ k.mT).amax(-1), "compared with their own reduction"),
        (lambda q, k, v: (below_the_top(q, k) == 0).float() @ v, "with their own reduction"),
        (lambda q, k, v: below_the_top(q, k).sign() @ v, "with their own reduction"),
    ],
)
def test_explain_says_why_scores_go_to_memory(function, reason):
    program = fulgurite.lower(function).run_passes("autodiff,decompose,tile-scores")
    torch.testing.assert_close(program(*(given := inputs())), function(*given))
    assert reason in str(program.explain().remarks)
    assert not tiled_kernels(program)


def test_an_op_that_the_target_cannot_fuse_leaves_the_matmuls_to_the_library():
    wave = prim.pointwise_op(
        "wave_on_gpus",
        "The sine.",
        torch.sin,
        lambda grad, out, x: grad * prim.cos(x),
        spellings={"triton": "tl.sin({0})"},
    )

    @fulgurite.rewrite(fulgurite.aten("sin"))
    def use_wave(op, x):
        return wave(x)

    program = fulgurite.lower(lambda q, k, v: (q @ k.mT).sin() @ v)
    program = program.run_passes([use_wave, "autodiff,decompose,tile-scores"])
    q, k, v = inputs()
    torch.testing.assert_close(program(q, k, v), (q @ k.mT).sin() @ v)
    assert "not tiled: prim.wave_on_gpus has no spelling" in str(program.explain().remarks)


def test_every_stage_passes_the_check_and_parses():
    case = CASES["shared bias"]
    program = fulgurite.lower(case.function).run_passes("default", check=True)
    program(*tiled.inputs_for(case, "cpu"))
    text = fulgurite.format_module(program.ir)
    assert "loop.matmul" in text
    assert fulgurite.format_module(fulgurite.parse_module(text)) == text


def test_a_matmul_of_tiles_needs_whole_cache_lines():
    program = compiled(lambda q, k: (q @ k.mT).sum(-1))
    program(torch.ones(1, 64, 4), torch.ones(1, 64, 4))
    text = fulgurite.format_module(program.ir)
    with pytest.raises(fulgurite.Diagnostic, match="needs a multiple of 16 columns"):
        fulgurite.parse_module(text.replace("[64, 64, 4]", "[64, 60, 4]"))


BY_HAND = """
!x = !torch.tensor<[2, 200], f32, "cpu">
!q = !torch.tensor<[2, 4], f32, "cpu">
!k = !torch.tensor<[200, 4], f32, "cpu">
!row = !torch.tensor<[2, 1], f32, "cpu">
func.func @main(%q: !q, %k: !k, %mask: !x) -> !row {
  %peak, %total = fusion.region(%q, %k, %mask) : !row, !row {
  ^bb0(%a: !q, %b: !k, %c: !x):
    %0 = prim.dot_general(%a, %b, [[1], [1]]) : !x
    %1 = prim.add(%0, %c) : !x
    %2 = prim.amax(%1, [1]) : !row
    %3 = prim.broadcast(%2, [2, 200]) : !x
    %4 = prim.sub(%1, %3) : !x
    %5 = prim.exp(%4) : !x
    %6 = prim.sum(%5, [1]) : !row
    fusion.yield(%2, %6)
  }
  func.return %total : !row
}
"""


def test_a_region_whose_shift_may_be_infinite_is_not_tiled():
    module = fulgurite.parse_module(BY_HAND)
    fulgurite.run_pipeline(module, "default")
    assert "needs all of another" in fulgurite.format_module(module)
    q, k, mask = torch.randn(2, 4), torch.randn(200, 4), torch.zeros(2, 200)
    mask[:, :150] = -math.inf
    expected = 1 / (q @ k.T + mask).softmax(-1).amax(-1, keepdim=True)
    torch.testing.assert_close(fulgurite.Executable(module)(q, k, mask)[0], expected)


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


@pytest.mark.parametrize(
    "function", [plain, lambda *x: F.scaled_dot_product_attention(*x, is_causal=True)]
)
def test_gradients_have_eagers_strides(function):
    program, given = compiled(function), [torch.randn(2, 2, 256, 8).requires_grad_() for _ in "qkv"]
    actual, expected = ([x.stride() for x in step(f, given)] for f in (program, function))
    assert actual == expected
    assert tiled_kernels(program)
