"""Code that depends on which objects are the same, or asks a class whether one is its instance."""

import abc
import functools
import types
import typing

import pytest
import torch
from parity.harness import compiled_at_most, graph_breaks, parity
from torch import nn


class Thing:
    pass


def writes(a, b):
    a.count = 1
    return b.count


def counted():
    (thing := Thing()).count = 0
    return thing


CASES = {
    "is": (Thing, lambda a, b: a is b),
    "==": (Thing, lambda a, b: a == b),
    "in": (nn.ReLU, lambda a, b: a in [b]),
    "lists": (list, lambda a, b: a is not b),
    "dicts": (dict, lambda a, b: a is b),
    "partial is": (lambda: functools.partial(abs), lambda a, b: a is b),
    "partial in": (lambda: functools.partial(abs), lambda a, b: a in [b]),
    "write": (counted, writes),
    "append": (list, lambda a, b: a.append(1) or len(b)),
}


@parity(devices=["cpu"])
@pytest.mark.parametrize("name", CASES)
def test_two_objects_may_become_one(compile, device, name):
    (make, ask), x = CASES[name], torch.ones(2)
    f = compile(lambda x, a, b: x.sin().add(1) * (2 + ask(a, b)))
    return [f(x, a := make(), a if same else make()) for same in (False, True, False)]


@parity(devices=["cpu"])
@pytest.mark.parametrize("name", ["part", "table"])
def test_an_argument_may_become_a_part_of_the_model(compile, device, name):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.ReLU()
            self.inner.part, self.inner.table = nn.ReLU(), {}

        def forward(self, x, other):
            return x * (2 + (other is getattr(self.inner, name)))

    f, own = compile(model := Model()), getattr(model.inner, name)
    return [f(torch.ones(2), x) for x in (type(own)(), type(own)(), type(own)(), own)]


@parity(devices=["cpu"])
def test_the_class_of_a_parameter_is_parameter(compile, device):
    f = compile(lambda x: x * (2 + (x.__class__ is nn.Parameter)))
    return f(torch.ones(2)), f(nn.Parameter(torch.ones(2)))


SAME = {
    "dropout": lambda x: nn.functional.dropout(x, training=False),
    "in place": lambda x: x.float().mul_(1),
    "of several": lambda x: torch.atleast_1d(x, x)[0],
}


@parity(devices=["cpu"])
@pytest.mark.parametrize("name", SAME)
def test_an_op_may_give_its_very_operand(compile, device, name):
    def f(x):
        y, made = SAME[name](x), SAME[name](x * 2)
        y.tag, made.tag = y.old + 1, 5
        asked = isinstance(y, nn.Parameter), y is x, hasattr(y, "old"), getattr(y, "old", 0)
        return made, asked, x.tag, y.grad + 1

    x = nn.Parameter(torch.ones(2), requires_grad=False)
    x.old, x.grad = 3, torch.ones(2)
    return (result := compile(f)(x)), result[0].tag, x.tag


GLOBAL = types.SimpleNamespace(tensor=torch.ones(2), thing=Thing())


@parity(devices=["cpu"])
def test_an_argument_may_cease_to_be_a_global(compile, device):
    f = compile(lambda x, a: (x + GLOBAL.tensor) * (2 + (a is GLOBAL.thing)))
    tensors, things = (GLOBAL.tensor, torch.zeros(2)), (GLOBAL.thing, Thing())
    return [f(x, a) for x in tensors for a in things]


class Asking(type):
    def __instancecheck__(cls, x):
        return x.size > cls.least

    def __subclasscheck__(cls, kind):
        return cls.least > 1


@parity(devices=["cpu"])
def test_a_metaclass_is_asked_at_each_call(compile, device):
    def f(x, thing):
        found = isinstance(thing, Large), isinstance(thing, (int, Large)), issubclass(Thing, Large)
        return x * (1 + found[0] + 2 * found[1] + 4 * found[2])

    Large, thing, f, seen = Asking("Large", (), {}), Thing(), compile(f), []
    for thing.size, Large.least in (1, 1), (2, 1), (2, 3):
        seen.append(f(torch.ones(2), thing))
    return seen, graph_breaks(f)


@parity(devices=["cpu"])
def test_an_abstract_class_may_adopt_one_later(compile, device):
    def f(x, thing):
        found = isinstance(thing, (int, Kind)), issubclass(Other, Kind), isinstance(x, Kind)
        return x * (1 + found[0] + 2 * found[1] + 4 * found[2])

    Kind, Other = abc.ABCMeta("Kind", (), {}), type("Other", (), {})
    f, seen = compile(f), []
    for adopted in float, bytes, Thing, Other, torch.Tensor:
        Kind.register(adopted)
        seen.append(f(torch.ones(2), Thing()))
    return seen, graph_breaks(f), compiled_at_most(f, 4)


@typing.runtime_checkable
class Sized(typing.Protocol):
    size: int


@parity(devices=["cpu"])
def test_a_protocol_is_asked_at_each_call(compile, device):
    f, thing = compile(lambda x, thing: x.sin() * (1 + isinstance(thing, Sized))), Thing()
    before, thing.size = f(torch.ones(2), thing), 1
    return before, f(torch.ones(2), thing)
