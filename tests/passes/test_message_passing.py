"""Gather, pointwise ops and scatter become one kernel, so that no message is ever in memory."""

import re

import pytest
import torch
import torch.nn.functional as F
from passes.stepping import assert_close, compile, gradients, held_bytes, peak_bytes

from fulgurite.lowering.c import scatters

NODES, EDGES, WIDTH = 60, 4000, 32
MESSAGE_BYTES = EDGES * WIDTH * 4


def attention(x, weight, source, target):
    h = (x @ weight).unflatten(1, (2, -1))
    score = F.leaky_relu(h.sum(2).index_select(0, source) - h.mean(2).index_select(0, target))
    share = (score / 8).exp()
    share = share / share.new_zeros(NODES, 2).index_add(0, target, share).index_select(0, target)
    return torch.zeros_like(h).index_add(0, target, h.index_select(0, source) * share[..., None])


def largest_difference(x, weight, source, target):
    """Its backward looks for the message that equals the maximum."""
    h = (x @ weight).tanh()
    messages = h.index_select(0, source) - h.index_select(0, target) / 2
    index = target[:, None].expand_as(messages)
    return x.scatter_reduce(0, index, messages, "amax", include_self=False)


def gated_across_a_matmul(x, weight, source, target):
    """One gather is older than the matmul, and so cannot stand in one group with its reader."""
    y = x.sin()
    early = y[source]
    messages = early * (y @ weight)[target].sigmoid()
    return x.scatter_reduce(0, target[:, None].expand_as(messages), messages, "mean")


def graph(device="cpu", nodes=NODES):
    x, weight = torch.randn(nodes, WIDTH), torch.randn(WIDTH, WIDTH) / 6
    leaves = (each.to(device).requires_grad_() for each in (x, weight))
    return *leaves, *torch.randint(nodes, (2, EDGES)).to(device)


@pytest.mark.parametrize("layer", [attention, largest_difference, gated_across_a_matmul])
def test_no_message_is_saved_or_stored(layer):
    program, inputs = compile(layer), graph()
    assert_close(gradients(program, *inputs), gradients(layer, *inputs))
    assert not program.explain().fallbacks
    assert held_bytes(program, *inputs) < MESSAGE_BYTES / 4
    assert peak_bytes(program, *inputs) < MESSAGE_BYTES * 0.8


@pytest.mark.parametrize("nodes", [NODES, EDGES], ids=["copies", "owners"])
def test_threads_give_the_same_bits_in_each_run(nodes, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)

    def layer(x, weight, source, target):
        return x.index_add(0, target, x[source] * weight[0])

    program, inputs = compile(layer), graph(nodes=nodes)
    first, *others = ([program(*inputs), *gradients(program, *inputs)] for _ in range(4))
    assert all(all(map(torch.equal, first, other)) for other in others)
    assert_close(first[0], layer(*inputs))
    assert ("-0.0" in str(program)) == (nodes == NODES)


@pytest.mark.sweep
def test_threads_own_the_nodes_of_a_large_graph_of_any_size(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    monkeypatch.setattr(scatters, "_LARGEST_COPY", 1)
    program = compile(attention, dynamic=True)
    for edges in (EDGES, 2500):
        x, weight, source, target = graph()
        inputs = x, weight, source[:edges].clone(), target[:edges].clone()
        assert_close(gradients(program, *inputs), gradients(attention, *inputs))
    assert program.explain().compilations == 1 and "loop.for(1, stops" in str(program)


def test_of_attention_only_one_sum_for_each_head_is_stored():
    program = compile(attention)
    gradients(program, *graph())
    lengths = map(int, re.findall(r"loop\.alloc\((\d+)\)", str(program)))
    assert [length for length in lengths if length >= EDGES] == [2 * EDGES]


def test_rows_with_gaps_are_packed_before_they_are_gathered():
    def layer(x, weight, source, target):
        return weight[0, :16] * x[:, :16].index_add(0, target, x[:, ::2].index_select(0, source))

    program, inputs = compile(layer), graph()
    assert_close(gradients(program, *inputs), gradients(layer, *inputs))
    assert not re.search(rf"fusion\.kernel\(.*\[{WIDTH}, 2\]", str(program))


def test_the_gradient_of_a_tied_embedding_takes_one_table():
    def model(table, tokens):
        return F.linear(F.embedding(tokens, table).tanh(), table)

    inputs = torch.randn(4096, 64, requires_grad=True), torch.tensor([5, 9, 5])
    program = compile(model)
    assert_close(gradients(program, *inputs), gradients(model, *inputs))
    assert peak_bytes(program, *inputs) < 1.5 * inputs[0].nbytes


@pytest.mark.cuda
@pytest.mark.parametrize("layer", [attention, largest_difference])
def test_on_cuda_it_fuses_with_atomics_also_beside_nvfuser(layer):
    program, inputs = compile(layer), graph("cuda")
    assert_close(gradients(program, *inputs), gradients(layer, *inputs))
    assert not program.explain().fallbacks
    assert program.explain().saved_bytes < MESSAGE_BYTES / 4


@pytest.mark.cuda
def test_on_cuda_no_atomics_where_eager_has_none():
    x, _, source, _ = graph("cuda")
    for function in (lambda x: x[source], lambda x: F.embedding(source, x)):
        program = compile(function, "default{target=triton}")
        assert_close(gradients(program, x), gradients(function, x))
        assert "scatter" not in str(program)


@pytest.mark.cuda
@pytest.mark.parametrize("dim", [0, 1])
def test_on_cuda_the_gradient_of_a_small_attention_bias_is_a_sorted_scatter(dim):
    def attend(q, table, index):
        bias = table[index].permute(2, 0, 1) if dim == 0 else table[:, index]
        return (q @ q.mT + bias).softmax(-1) @ q

    q, table = (torch.randn(s, device="cuda", requires_grad=True) for s in ((3, 6, 4), (3, 3)))
    inputs, program = (q, table, torch.randint(3, (6, 6), device="cuda")), compile(attend)
    assert_close(gradients(program, *inputs), gradients(attend, *inputs))
    assert "prim.scatter" in program.explain().fallbacks


@pytest.mark.cuda
def test_on_cuda_deterministic_algorithms_are_honoured_also_in_backward():
    x, _, source, _ = graph("cuda")
    program = compile(lambda x: x.index_select(0, source), "default{target=triton}")
    y, cotangent = program(x), torch.randn(EDGES, WIDTH, device="cuda")
    assert "loop.scatter" in str(program)
    torch.use_deterministic_algorithms(True)
    try:
        expected = torch.zeros_like(x).scatter_add(0, source[:, None].expand_as(y), cotangent)
        assert torch.equal(torch.autograd.grad(y, x, cotangent)[0], expected)
    finally:
        torch.use_deterministic_algorithms(False)
