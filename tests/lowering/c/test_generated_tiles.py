"""Generated programs on the results of a matmul, whatever `tile-scores` makes of them."""

import math
import random

import pytest
import torch
from lowering.tiled_programs import apart, assert_close_to_exact, tiled_kernels

import fulgurite
from fulgurite.passes import Default

# Each takes scores `s`, their distances from the diagonal `d`, and the program's arguments `a`.
CHANGES = (
    lambda s, d, a: s * 0.3,
    lambda s, d, a: s * a["scale"],
    lambda s, d, a: s.tanh(),
    lambda s, d, a: s.relu().square() * 0.1,
    lambda s, d, a: s + a["by_row"],
    lambda s, d, a: s - a["by_column"],
    lambda s, d, a: s + a["dense"],
    lambda s, d, a: s + a["table"][d.clamp(-3, 3)],
    lambda s, d, a: s * (d >= 0),
    lambda s, d, a: s.tril(20),
    lambda s, d, a: torch.where(s > 0.1, s, d.to(s.dtype).cos()),
    lambda s, d, a: s + a["q"].flip(-1) @ a["k"].mT,
    lambda s, d, a: s.mT.sin().mT,
    lambda s, d, a: s.flatten().sigmoid().view(s.shape),
    lambda s, d, a: s.softmax(-1),
    lambda s, d, a: s.softmax(-2),
    lambda s, d, a: s.log_softmax(-1) * 0.1,
    lambda s, d, a: s.masked_fill(d < -10, -math.inf).softmax(-1),
    lambda s, d, a: s.masked_fill(d < 0, -1e9).softmax(-1),
    lambda s, d, a: (s - s.logsumexp(-1, keepdim=True)).exp(),
    lambda s, d, a: (s - s.amax(-1, keepdim=True).detach()).exp(),
    lambda s, d, a: s / (1 + s.abs().sum(-1, keepdim=True)),
    lambda s, d, a: s - s.mean(-2, keepdim=True),
)
ENDS = (
    lambda s, a: s @ a["v"],
    lambda s, a: s.mT @ a["q"],
    lambda s, a: a["v"].mT @ s.mT,
    lambda s, a: s.sum(-1),
    lambda s, a: s.square().mean(-2),
    lambda s, a: s.logsumexp(-1),
    lambda s, a: (s * s).sum(),
    lambda s, a: s.detach().amin(-1),
    lambda s, a: s.detach().amax((*range(s.ndim - 2), -2)),
)


def generated(seed):
    pick = random.Random(seed)
    batch = pick.choice([(), (1,), (3,), (2, 2), (2, 1, 2)])
    rows, columns = (pick.choice([64, 65, 128, 200]) for _ in "ij")
    depth, width = (pick.choice([1, 3, 8]) for _ in "qv")
    shapes = {
        "q": (*batch, rows, depth),
        "k": (*batch, columns, depth),
        "v": (*batch, columns, width),
        "scale": (),
        "by_row": (rows, 1),
        "by_column": (*batch, 1, columns),
        "dense": (rows, columns),
        "table": (7,),
    }
    changes, ends = (
        pick.choices(CHANGES, k=pick.randint(1, 4)),
        pick.sample(ENDS, pick.randint(1, 2)),
    )

    def function(*given):
        a = dict(zip(shapes, given, strict=True))
        scores, distances = a["q"] @ a["k"].mT, apart(a["q"], a["k"])
        for change in changes:
            scores = change(scores, distances, a)
        results = [end(scores, a).flatten() for end in ends]
        return torch.cat([*results, *(x.flatten()[:1] for x in given)])

    return function, [torch.randn(shape).double().requires_grad_() for shape in shapes.values()]


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.sweep) for n in range(3, 300))]
)
def test_generated_program_agrees_with_eager(seed):
    function, inputs = generated(seed)
    # Scores that are only scaled and summed would otherwise be contracted in another order.
    passes = [step for step in Default().passes() if step.name != "simplify-matmuls"]
    program = fulgurite.lower(function, fallback=False).run_passes(passes)
    assert_close_to_exact(function, program, inputs)
    assert tiled_kernels(program) or seed >= 3
