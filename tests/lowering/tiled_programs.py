"""Programs that `tile-scores` takes, for each target that builds tiled regions."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fulgurite
from fulgurite.analysis.tiles import is_tiled
from fulgurite.dialects import fusion
from fulgurite.ir import functions
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value

# No side is a multiple of a tile's, and no depth one of a vector's.
BATCH, HEADS, ROWS, COLUMNS, DEPTH, VALUE_DEPTH = 2, 3, 150, 267, 12, 20


class Case(NamedTuple):
    function: Callable
    # The shapes of its arguments after `q`, `k` and `v`.
    more: tuple = ()
    # How many tensors as large as the scores it needs.
    whole: int = 0


def apart(q, k):
    rows, columns = (torch.arange(x.shape[-2], device=x.device) for x in (q, k))
    return rows[:, None] - columns


def plain(q, k, v):
    return (q @ k.mT / 4).softmax(-1) @ v


def windowed(q, k, v):
    scores, distance = 30 * torch.tanh(q @ k.mT / 60), apart(q, k)
    return scores.masked_fill((distance < 0) | (distance >= 20), -math.inf).softmax(-1) @ v


def late_keys(q, k, v):
    """The first tiles of each row are empty, and the scores after them far below zero."""
    return (q @ k.mT - 300).masked_fill(apart(q, k) > -110, -math.inf).softmax(-1) @ v


def relative_bias(q, k, table):
    return F.embedding(apart(q, k).clamp(-8, 8) + 8, table).permute(2, 0, 1)


def biased(q, k, v, table):
    return (q @ k.mT + relative_bias(q, k, table)).softmax(-1) @ v


def shared_bias(q, k, v, table):
    bias = relative_bias(q, k, table).masked_fill(apart(q, k) < -30, -math.inf)
    for _ in range(2):
        q = (q @ k.mT / 4 + bias).softmax(-1) @ v[..., :DEPTH]
    return q


def by_columns(q, k, v):
    return torch.einsum("bhji,bhjd->bhid", torch.einsum("bhjd,bhid->bhji", k, q).softmax(2), v)


def grouped(q, k, v):
    k, v = (x[:, :1].expand(-1, HEADS, -1, -1) for x in (k, v))
    return plain(q, k, v)


def learned_scalars(q, k, v, scale, by_row, by_column):
    return torch.sigmoid(q @ k.mT * scale + by_row + by_column) @ v


def contrastive(q, k, v):
    scores = q[0, 0, :, :8] @ k[0, 0, :, :8].T
    return scores.logsumexp(0).mean() + scores.logsumexp(1).mean() + v.mean()


def differential(q, k, v):
    first, second = (
        (q[..., part] @ k[..., part].mT).softmax(-1) for part in (slice(6), slice(6, 12))
    )
    return (first - 0.5 * second) @ v


def alibi(q, k, v):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return (
        torch.baddbmm(-apart(q, k).abs().to(q.dtype), q, k.mT, beta=0.1, alpha=0.3).softmax(-1) @ v
    )


def learned_slopes(q, k, v, slopes):
    return (q @ k.mT - slopes * apart(q, k).abs() / 50).softmax(-1) @ v


CASES = {
    "plain": Case(plain),
    "windowed": Case(windowed),
    "late keys": Case(late_keys),
    "biased": Case(biased, ((17, HEADS),)),
    "shared bias": Case(shared_bias, ((17, HEADS),)),
    "by columns": Case(by_columns),
    "grouped": Case(grouped),
    "learned scalars": Case(learned_scalars, ((HEADS, 1, 1), (ROWS, 1), (BATCH, 1, 1, COLUMNS))),
    "contrastive": Case(contrastive),
    "differential": Case(differential),
    "alibi": Case(alibi),
    "learned slopes": Case(learned_slopes, ((HEADS, 1, 1),)),
    "dense bias": Case(lambda q, k, v, b: (q @ k.mT + b).softmax(-1) @ v, ((ROWS, COLUMNS),), 1),
    "checkpoint": Case(lambda *x: checkpoint(windowed, *x, use_reentrant=False).sin()),
}


def inputs_for(case, device, dtype=torch.float32, rows=ROWS, columns=COLUMNS):
    shapes = (rows, DEPTH), (columns, DEPTH), (columns, VALUE_DEPTH)
    shapes = *((BATCH, HEADS, *shape) for shape in shapes), *case.more
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def step(function, inputs):
    result = function(*inputs)
    cotangent = torch.linspace(-1, 1, result.numel()).sin().view(result.shape).half().bfloat16()
    return result, *torch.autograd.grad(result, inputs, cotangent.to(result))


def tiled_kernels(program):
    """Each has been built by a target."""
    launchers = (x for graph in program.graphs for x in graph.executable.launchers.values())
    found = [x for x in launchers if is_tiled(fusion.body_of(x.op))]
    assert all(launcher.refusal is None for launcher in found)
    return found


def count_whole(program, elements):
    """How many tensors in memory have that many elements or more."""
    module = program.graphs[-1].ir
    ops = (op for op in functions.bodies(module) if not op.operator.is_view)
    made = (Value(y) for op in ops if not op.name.startswith("mem.") for y in op.results)
    return sum(x.is_tensor and ShapeEnv(module).hint(x.numel) >= elements for x in made)


def assert_close_to_exact(function, program, inputs):
    exact = step(function, [x.detach().cpu().double().requires_grad_() for x in inputs])
    rounding = {torch.float64: 1e-12, torch.float32: 5e-5}.get(inputs[0].dtype, 4e-2)
    for actual, expected in zip(step(program, inputs), exact, strict=True):
        assert actual.dtype == inputs[0].dtype
        scale = rounding * expected.nan_to_num().abs().max().item()
        torch.testing.assert_close(
            actual.cpu().double(), expected, rtol=0, atol=scale, equal_nan=True
        )


def check(case, device, dtype=torch.float32, pipeline="default"):
    program = fulgurite.lower(case.function, fallback=False).run_passes(pipeline)
    assert_close_to_exact(case.function, program, inputs_for(case, device, dtype))
    assert tiled_kernels(program)
    assert count_whole(program, BATCH * HEADS * ROWS * COLUMNS) == case.whole
    return program
