"""Writes to views that interleave or overlap, and the layouts of ops that write."""

import pytest
import torch
from parity.harness import leaf, parity
from torch import nn

import fulgurite


@parity(fallback=True)
@pytest.mark.parametrize(
    "overlapping", [lambda x: x.expand(2, 4), lambda x: x.unfold(0, 3, 1)], ids=["expand", "unfold"]
)
def test_write_to_part_of_an_input_that_overlaps_itself(compile, device, overlapping):
    x = torch.arange(4.0, device=device)
    return compile(lambda x: (x[0].add_(1), x * 2))(overlapping(x)), x


@parity
def test_write_to_one_chunk_from_another(compile, device):
    def f(x):
        y = x * 2
        a, b, c = y.split([2, 2, 1], -1)
        a.mul_(b)
        first, second = y.unbind(1)
        second.add_(first)
        y[..., 0:4:2].sub_(c)
        return y

    f = compile(f)
    return [f(torch.randn(n, 2, 5, device=device)) for n in (3, 4)]


@parity(fallback=True)
@pytest.mark.parametrize("other", [lambda y: y[:-1, 1:3], lambda y: y.view(-1)[3:].unfold(0, 2, 4)])
def test_windows_that_share_elements_are_left_to_eager(compile, device, other):
    def f(x):
        y = x * 2
        return y[:-1, :2].mul_(other(y))

    return compile(f)(torch.full((3, 4), 0.5, device=device))  # The order of writes cannot show.


# On CUDA, each cell is one library call.
@parity(devices=["cpu"])
@pytest.mark.parametrize("kind", [nn.GRUCell, nn.LSTMCell])
def test_recurrent_cells(compile, device, kind):
    cell, x = kind(4, 6), leaf(3, 4, device=device)

    def f(x):
        state = cell(x)
        return state[0] if kind is nn.LSTMCell else state

    y = (program := compile(f))(x)
    if isinstance(program, fulgurite.Program):
        assert not [key for key in program.explain().fallbacks if "index_put" in key]
    return y, torch.autograd.grad(y.square().sum(), [x, *cell.parameters()])


@parity
def test_training_batch_norm_of_a_transposed_input(compile, device):
    norm = nn.BatchNorm1d(2, device=device)
    y = compile(norm)(torch.randn(5, 4, 2, device=device).transpose(1, 2))
    return y, y.stride(), norm.running_var


@parity
def test_many_channel_shuffles(compile, device):
    """The size of an address once doubled with each, so this would take hours."""

    def f(x):
        for _ in range(28):
            x = x.view(2, 4, 6, 8).transpose(1, 2).reshape(2, 24, 8) * 1.01
        return x

    return compile(f)(torch.randn(2, 24, 8, device=device))
