"""What the function of a checkpoint may do besides computing, and the reentrant kind."""

import contextlib
import types

import pytest
import torch
from parity.harness import SLOW_DEVICES, graph_breaks, leaf, names_of, parity
from torch import nn
from torch.utils.checkpoint import checkpoint

in_eager = parity(fallback=True, devices=["cpu"])
SCALE = 1


class Scope(nn.Module):
    def __init__(self):
        super().__init__()
        self.active = None

    @contextlib.contextmanager
    def using(self, value):
        outer, self.active = self.active, value
        try:
            yield
        finally:
            self.active = outer


def by_an_attribute(scope):
    def block(x):
        with scope.using({"factor": x.cos()}):
            return x.sin() * scope.active["factor"]

    return block


def by_a_global(scope):
    def block(x):
        global SCALE
        outer, SCALE = SCALE, [3]
        y = x.sin() * SCALE[0]
        SCALE = outer
        return y

    return block


def by_a_cell(scope):
    factor = scope

    def block(x):
        nonlocal factor
        outer, factor = factor, x.exp()
        y = x.sin() * factor
        factor = outer
        return y

    return block


def by_containers(scope):
    stack, table = [scope], {"scope": scope}

    def block(x):
        stack.append(x.exp())
        table["factor"] = 2
        return x.sin() * stack.pop() * table.pop("factor")

    return block


SET_BACK = {x.__name__: x for x in (by_an_attribute, by_a_global, by_a_cell, by_containers)}


@names_of(SET_BACK, *SET_BACK)
@parity(devices=SLOW_DEVICES)
def test_what_is_set_and_set_back_is_compiled(compile, device, name):
    block, x = SET_BACK[name](scope := Scope()), leaf(3, device=device)

    def f(x):
        with scope.using([x]):
            x = checkpoint(block, x, use_reentrant=True)
        return checkpoint(block, x, use_reentrant=False)

    program = compile(f)
    program(x).sum().backward()
    return x.grad, scope.active, SCALE, graph_breaks(program)


@pytest.mark.parametrize("how", ["count", "keep", "append", "table"])
@in_eager
def test_what_stays_changed_changes_again_in_backward(compile, device, how):
    state = types.SimpleNamespace(count=0, keep=None, append=[], table={"key": 0})

    def block(x):
        if how == "append":
            state.append.append(1)
        elif how == "table":
            state.table["key"] += 1
        else:
            setattr(state, how, state.count + 1 if how == "count" else x.detach())
        return x.sin()

    y = compile(lambda x: checkpoint(block, x, use_reentrant=False))(leaf(3, device=device))
    state.keep = None
    y.sum().backward()
    return vars(state)


@in_eager
def test_hook_on_the_input_of_a_checkpoint_is_registered_again(compile, device):
    def block(x):
        x.register_hook(lambda gradient: gradient * 2)
        return x.sin()

    x = leaf(3, device=device)
    compile(lambda x: checkpoint(block, x, use_reentrant=False))(x).sum().backward()
    return x.grad


REENTRANT = {
    "no argument with grad": lambda x, w: checkpoint(lambda k: w * k, 2, use_reentrant=True),
    "a constant result": lambda x, w: checkpoint(
        lambda x: (x * w, x.detach() + 1), x, use_reentrant=True
    ),
    "a list": lambda x, w: checkpoint(lambda x: [x * w], x, use_reentrant=True),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@names_of(REENTRANT, *REENTRANT)
@in_eager
def test_reentrant_checkpoint_gives_grad_as_a_function_does(compile, device, name):
    return compile(REENTRANT[name])(leaf(3, device=device), leaf(3, device=device))


@pytest.mark.parametrize("is_returned", [False, True])
@parity(devices=["cpu"])
def test_leaf_that_is_made_inside(compile, device, is_returned):
    """As T5 makes its bias. A leaf that the caller sees takes a graph break, to get its `.grad`."""

    def block(x):
        bias = torch.zeros(3)
        bias.requires_grad = True
        return x.sin() + bias, bias

    def f(x):
        y, bias = checkpoint(block, x, use_reentrant=False)
        return (y * bias.exp()).sum(), bias if is_returned else x

    program = compile(f)
    loss, other = program(leaf(3, device=device))
    loss.backward()
    return loss, other.is_leaf, other.grad, is_returned or graph_breaks(program)


@parity(devices=["cpu"])
def test_unused_result_of_a_reentrant_checkpoint_gives_zeros(compile, device):
    def f(x, w, bias):
        used, unused, bias = checkpoint(
            lambda x, bias: (x.sin().t(), x * w, bias), x, bias.exp(), use_reentrant=True
        )
        return used, unused, bias.sum()

    given, program = [leaf(2, 3, device=device) for _ in range(3)], compile(f)
    (used := program(*given)[0]).sum().backward()
    return used, used.stride(), [x.grad for x in given], graph_breaks(program)
