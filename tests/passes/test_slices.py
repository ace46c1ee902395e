"""A write to a part of an argument costs that part."""

import pytest
import torch

import fulgurite
from tests.parity.harness import DEVICES, check_explanations
from tests.passes.stepping import assert_close, compile, memory_over_time

SHAPE = 8, 256, 32


def nested(cache, x, at):
    layer = cache[2]
    layer[at : at + 2] = x
    layer[at + 2].add_(x[0])
    return layer[: at + 3] @ x.T


def reads_the_old(cache, x, at):
    old = cache[0, at].clone()
    cache[0, at] = x[0]
    cache[1, 1:5] = cache[1, :4].clone()
    return old, cache[0, at] * old


def mixed(cache, x, at):
    cache.narrow(1, -3, 2).mul_(x)
    cache.index_copy_(1, x[0, :1].gt(9).long(), cache[:, 1:2] * 2)
    cache[3].diagonal().zero_()
    cache[:, ::128, 0] = 1
    return cache[3, :2].clone()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("write", [nested, reads_the_old, mixed])
def test_write_costs_its_part(write, device):
    cache, x = torch.randn(SHAPE, device=device), torch.randn(2, 32, device=device)
    program, expected = compile(write), cache.clone()
    for at in (3, 5, 9):  # From the second on it is a symbol.
        version, results = cache._version, program(cache, x, at)
        assert cache._version > version
        program(cache, x, at)
        assert_close(results, write(expected, x, at))
        write(expected, x, at)
        assert_close(cache, expected)
    check_explanations([program])
    assert "mem.in_place" in str(program)
    if device == "cpu":
        assert max(memory_over_time(lambda: program(cache, x, 7))) < cache.nbytes / 8


def test_copies_and_other_arguments_keep_their_own_contents():
    def write(cache, other):
        before = cache.clone()
        cache[0] = 1
        return before

    def share(cache, other):
        cache[0] = 2
        other.copy_(cache)
        return cache.clone()

    for function in (write, share):
        given, expected = torch.zeros(2, *SHAPE).unbind(), torch.zeros(2, *SHAPE).unbind()
        result, wanted = compile(function)(*given), function(*expected)
        assert_close(given, expected)
        given[0].add_(1)
        assert torch.equal(result, wanted)


def test_failure_leaves_eagers_writes():
    def write(cache, index):
        cache[0, :2] += 1
        picked = cache[0][index]
        cache[1, :2] += 1
        return picked

    program, cache = compile(write), torch.zeros(SHAPE)
    program(cache, torch.tensor([0]))
    with pytest.raises(IndexError):
        program(cache, torch.tensor([256]))
    assert cache[:2, 0, 0].tolist() == [2, 1] and "mem.in_place" in str(program)


@pytest.mark.parametrize("reads", [False, True])
def test_queue_is_written_beside_a_gradient(reads):
    def contrast(queue, weight, x):
        keys = x * weight
        loss = keys.sin().sum() + queue[0, :8].sum()
        queue[0, 2:4] = keys.detach()
        queue.index_copy_(1, x[0, :1].gt(9).long(), keys.detach()[:1].expand(8, 1, 32))
        return loss + (keys * queue[0, 1:3]).sum() if reads else loss

    queue, weight, x = torch.randn(SHAPE), torch.randn(32, requires_grad=True), torch.randn(2, 32)
    program, expected = compile(contrast), queue.clone()
    losses = program(queue, weight, x), contrast(expected, weight, x)
    assert_close(*((loss, torch.autograd.grad(loss, weight)) for loss in losses))
    assert_close(queue, expected)
    check_explanations([program])
    if not reads:
        assert max(memory_over_time(lambda: program(queue, weight, x))) < queue.nbytes / 8


def test_write_is_checked_and_exported():
    inputs = torch.zeros(SHAPE), torch.ones(2, 32), 3
    program = fulgurite.lower(nested, inputs).run_passes("default", check=True)
    assert "torch.update_view" in str(program)
    assert "stablehlo.dot_general" in str(fulgurite.to_stablehlo(program))
