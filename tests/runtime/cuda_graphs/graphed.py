"""What the tests of `cuda-graphs` share."""

from collections import Counter
from contextlib import contextmanager

import torch
from parity.harness import assert_same
from torch import nn

import fulgurite


def graphed(model, passes="cuda-graphs", **options):
    return fulgurite.lower(model, **options).run_passes(f"default,{passes}".rstrip(","))


def against_eager(body, **options):
    """Compare what `body(compile)` observes in eager and with graphs. Returns the program."""
    programs = []

    def compile(model):
        programs.append(graphed(model, **options))
        return programs[-1]

    torch.manual_seed(0)
    expected = body(lambda model: model)
    torch.manual_seed(0)
    assert_same(body(compile), expected)
    return programs[0]


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).cuda()


def gradients(model):
    return [p.grad if p.grad is None else p.grad.clone() for p in model.parameters()]


def _functions(program, direction):
    return [each for each in program.explain().cuda_graphs if each.direction == direction]


def replays(program, direction="forward"):
    return sum(each.replays for each in _functions(program, direction))


def captures(program, direction="forward"):
    return sum(each.captures for each in _functions(program, direction))


def plain_calls(program, text, direction="forward"):
    """How many calls ran without a graph for a reason that holds `text`."""
    found = sum((Counter(each.plain_calls) for each in _functions(program, direction)), Counter())
    return sum(count for why, count in found.items() if text in why)


def refusal(program, direction="forward"):
    (function,) = _functions(program, direction)
    return function.refusal


@contextmanager
def on_stream(stream):
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)
