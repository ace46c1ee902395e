"""Reductions at positions that a tensor holds, and the gradients of lookups."""

import pytest
import torch
import torch.nn.functional as F
from parity.harness import leaf, parity, raised

REDUCTIONS = ("sum", "mean", "amax", "amin")


def with_gradients(outputs, *leaves):
    return outputs, torch.autograd.grad(sum(y.sin().sum() for y in outputs), leaves)


@parity
@pytest.mark.parametrize("include_self", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_reductions_with_ties_and_untouched_rows(compile, device, include_self):
    def f(x, index, source):
        index = index[:, None].expand(-1, 3)
        return [
            x.scatter_reduce(0, index, source, r, include_self=include_self) for r in REDUCTIONS
        ]

    x, source = (torch.randint(3, shape, device=device) - 1.0 for shape in ((5, 3), (9, 4)))
    source, index = source[:8, :3], torch.tensor([0, 3, 3, 0, 3, 1, 3, 3], device=device)
    f, leaves = compile(f), (x.requires_grad_(), source.requires_grad_())
    special = x.detach().clone(), source.detach().clone()
    special[0][0, 0], special[0][1, 1], special[1][2, 2] = torch.nan, -torch.nan, -torch.nan
    special = [each.requires_grad_() for each in special]
    return with_gradients(f(x, index, source), *leaves), f(special[0], index, special[1])


@parity
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_adding_at_indices_and_gradients_of_lookups(compile, device, dynamic):
    def f(x, i, j, source):
        return (
            x.index_add(1, j.abs().int(), source, alpha=-2),
            x.index_put((i, j), source[0, :, :1], accumulate=True),
            x[:, j[:, None], i] * x[i].sum(),
            x.index_select(2, i.abs()),
            F.embedding(i.abs().repeat(400), x[0], padding_idx=2).mean(0),
        )

    f, seen = compile(f, dynamic=dynamic), []
    for count in (6, 7)[: 1 + dynamic]:
        i, j = (torch.randint(-2, 3, (count,), device=device) for _ in range(2))
        x, source = (leaf(3, n, 5, device=device, dtype=torch.float64) for n in (4, count))
        seen.append(with_gradients(f(x, i, j, source), x, source))
    return seen


@parity
def test_integers_booleans_and_half_precision(compile, device):
    def f(index, *sources):
        return [x[:2].index_add(0, index, x) for x in sources]

    source = torch.randint(-128, 128, (8, 3), device=device)
    sources = source.int(), source.char(), source > 99, (source // 32).bfloat16()
    return compile(f)(torch.arange(8, device=device) % 2, *sources)


@parity(devices=["cpu"])
@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x, i: x.index_add(0, i, x[:1]), id="index_add"),
        pytest.param(lambda x, i: (-x).index_put((i,), x[0], True), id="index_put"),
        pytest.param(lambda x, i: (-x).index_put((i * 0, i), x[0, 0], True), id="two_indices"),
        pytest.param(lambda x, i: x[:1].scatter_reduce(1, i[None], x, "amax"), id="scatter_reduce"),
    ],
)
def test_bad_index_raises_eagers_exception(compile, device, function):
    f, x = compile(function), torch.randn(3, 3)
    return f(x, torch.tensor([1])), [
        raised(lambda i=i: f(x, torch.tensor([i]))) for i in (3, -1, -4, 2**32, 2**62)
    ]


@parity(rejects=True)
def test_puts_that_select(compile, device):
    def f(x, mask, labels, values):
        y, z = x.sin(), x.cos()
        y[mask], y[x > 1] = 0, -torch.inf
        z[torch.arange(len(z), device=device), labels] = values
        return y.exp(), z

    x, values, f = leaf(3, 4, device=device), leaf(3, device=device), compile(f)
    mask, labels = (torch.tensor(x, device=device) for x in ([True, False, False], [3, -1, 0]))
    refusal = device == "cpu" and raised(lambda: f(x, mask, labels + 1, values))
    return with_gradients(f(x, mask, labels, values), x, values), refusal
