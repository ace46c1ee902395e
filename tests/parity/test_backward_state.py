"""A Python backward reads outside state when it runs, which may be long after its forward."""

import functools
import itertools
import math
import operator
import types

import pytest
import torch
import torch.nn.functional as F
from parity.harness import graph_breaks, leaf, parity

STRENGTH = 1.0
BOX = types.SimpleNamespace(strength=1.0)
TABLE = {"strength": 1.0}
SERIAL = itertools.count()


class Settings:
    strength = 1.0


def from_a_default(ctx, table=TABLE):
    return table["strength"]


def from_an_import(ctx):
    from parity import test_backward_state

    return test_backward_state.STRENGTH


READERS = {
    "global": lambda ctx: STRENGTH,
    "item": lambda ctx: TABLE["strength"],
    "attribute": lambda ctx: BOX.strength,
    "class": lambda ctx: Settings.strength,
    "getattr": lambda ctx: getattr(Settings, "strength", 1.0),
    "attrgetter": lambda ctx: operator.attrgetter("strength")(ctx.weight),
    "tensor's attribute": lambda ctx: ctx.weight.strength,
    "either": lambda ctx: (ctx.weight if ctx.weight.ndim else ctx).strength,
    "default": from_a_default,
    "partial": functools.partial(lambda table, ctx: table["strength"], TABLE),
    "comprehension": lambda ctx: sum([STRENGTH for _ in range(1)]),
    "import": from_an_import,
}


def set_strength(value, *objects):
    globals()["STRENGTH"] = TABLE["strength"] = value
    for each in (BOX, Settings, *objects):
        each.strength = value


def reversal(read):
    class Reverse(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.weight, ctx.strength = weight, 1.0
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad * -read(ctx), None

    return Reverse


@pytest.mark.parametrize("route", READERS)
@parity(devices=["cpu"])
def test_function_reads_state_when_backward_runs(compile, device, route):
    Reverse, x, weight = reversal(READERS[route]), leaf(3, device=device), torch.ones(1)
    set_strength(1.0, weight)
    y = compile(lambda x, weight: Reverse.apply(x * 2, weight))(x, weight)
    set_strength(0.25, weight)
    return torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize("route", ["dict", "list in a tuple", "local", "argument"])
@parity(devices=["cpu"])
def test_function_sees_what_changes_after_apply(compile, device, route):
    read = {"list in a tuple": lambda ctx: ctx.weight[0][0], "local": lambda ctx: ctx.weight()}
    Reverse, given = reversal(read.get(route, lambda ctx: ctx.weight[0])), {0: 1.0}

    def f(x):
        number, table, items = 1.0, {0: 1.0}, [1.0]
        held = {"dict": table, "list in a tuple": (items,), "local": lambda: number}
        y = Reverse.apply(x * 2, held.get(route, given))
        number = table[0] = items[0] = given[0] = 0.25
        return y

    x = leaf(3, device=device)
    return torch.autograd.grad(compile(f)(x).sum(), x)


def twice(x, factor=2):
    return x * factor


@parity
def test_function_without_outside_state_stays_in_the_graph(compile, device):
    class Scale(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cpu")
        def forward(ctx, x, scale, activation):
            ctx.scale, ctx.shape, ctx.dims, ctx.dtype = scale, x.shape, [0], x.dtype
            ctx.activation = activation
            ctx.save_for_backward(x)
            return x * scale

        @staticmethod
        @torch.amp.custom_bwd(device_type="cpu")
        def backward(self, grad):
            (x,) = self.saved_tensors
            parts = [F.relu(each).to(torch.float32) * self.scale for each in (grad, x)]
            total = self.activation(twice(sum(parts))).flip(self.dims).to(self.dtype)
            return (
                torch.ops.aten.neg.default(total).view(self.shape) / math.sqrt(math.pi),
                None,
                None,
            )

    f, x = compile(lambda x, scale: Scale.apply(x, scale, torch.tanh)), leaf(3, device=device)
    return torch.autograd.grad(f(x, 3.0).sum(), x), graph_breaks(f)


def reversing_op(backward, setup_context=None):
    @torch.library.custom_op(f"parity::reverse_{next(SERIAL)}", mutates_args=())
    def reverse(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    reverse.register_fake(torch.empty_like)
    reverse.register_autograd(backward, setup_context=setup_context)
    return reverse


def gradients_as_strength_changes(f, device):
    x, seen = leaf(3, device=device), []
    for before, after in ((1.0, 0.25), (2.0, 0.5)):
        set_strength(before)
        y = f(x)
        set_strength(after)
        seen += torch.autograd.grad(y.sum(), x)
    return seen


@pytest.mark.parametrize("route", ["global", "item", "getattr", "default", "partial"])
@parity
def test_custom_op_reads_state_when_backward_runs(compile, device, route):
    read = READERS[route]
    reverse = reversing_op(lambda ctx, grad: grad * -read(ctx))
    return gradients_as_strength_changes(compile(lambda x: reverse(x * 2).sin()), device)


@parity
def test_setup_context_of_a_custom_op_reads_state_at_each_call(compile, device):
    reverse = reversing_op(
        lambda ctx, grad: grad * -ctx.strength,
        lambda ctx, inputs, output: setattr(ctx, "strength", STRENGTH),
    )
    return gradients_as_strength_changes(compile(lambda x: reverse(x * 2).sin()), device)


@parity
def test_backward_of_a_custom_op_has_its_effects_each_time(compile, device):
    norms = []
    reverse = reversing_op(lambda ctx, grad: norms.append(grad.norm()) or -grad)
    return gradients_as_strength_changes(compile(lambda x: reverse(x * 2).sin()), device), norms


@parity
def test_custom_op_without_outside_state_stays_in_the_graph(compile, device):
    reverse = reversing_op(lambda ctx, grad: -twice(grad))
    f = compile(lambda x: reverse(x * 2).sin())
    return gradients_as_strength_changes(f, device), graph_breaks(f)


@parity
def test_composite_op_reads_state_at_each_call(compile, device):
    name = f"scale_{next(SERIAL)}"
    torch.library.define(f"parity::{name}", "(Tensor x) -> Tensor")
    torch.library.impl(f"parity::{name}", "CompositeImplicitAutograd", lambda x: x * STRENGTH)
    scale = getattr(torch.ops.parity, name)
    return gradients_as_strength_changes(compile(lambda x: scale(x * 2).sin()), device)
