"""A layer gets a copy of its sibling's trace only where Dynamo would have traced the same."""

from collections import OrderedDict
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from parity.test_subclasses import Scaled
from torch import nn

import fulgurite
from fulgurite.capture import copies
from fulgurite.ir import functions
from fulgurite.torch_internals.siblings.template import Template


class Shared:
    """What all layers can reach."""


SHARED = Shared()


class Layer(nn.Module):
    def __init__(self, index):
        super().__init__()
        self.index, self.scale, self.act = index, 0.5, F.relu
        self.options = {"shift": 0.0}
        self.linear = nn.Linear(4, 4)

    def extra(self, x):
        return 0

    def forward(self, x, step=0):
        y = self.act(self.linear(x)) * self.scale + self.options["shift"] + step
        y = y + 1 if hasattr(self, "marked") else y
        return ((y if self.training else -y).sin() + self.extra(x) + x).tanh()


class Stack(nn.Module):
    def __init__(self, kind=Layer):
        super().__init__()
        self.layers = nn.ModuleList(map(kind, range(4)))

    def call(self, index, layer, x):
        return layer(x)

    def forward(self, x):
        for index, layer in enumerate(self.layers):
            x = self.call(index, layer, x)
        return x


@pytest.fixture(autouse=True)
def copied(monkeypatch):
    """The indices of the layers that have got a copy."""
    stamp, found = Template.stamp, []

    def watched(template, tx, module, call):
        result = stamp(template, tx, module, call)
        found.append(module.value.index)
        return result

    monkeypatch.setattr(Template, "stamp", watched)
    return found


def step(call, model):
    torch.manual_seed(1)
    vars(SHARED).update(offset=0.0, first=None, last=model.layers[-1], seen=[])
    y = call(torch.randn(3, 4, requires_grad=True))
    trained = [p for p in model.parameters() if p.requires_grad]
    return y, torch.autograd.grad(y.sum(), trained, materialize_grads=True), SHARED.seen


def agrees(model, program=None, **options):
    program = program or fulgurite.lower(model, fullgraph=True, fallback=False, **options)
    torch.testing.assert_close(step(program, model), step(model, model))
    return program


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_a_copy_has_the_ops_and_names_of_a_trace(copied, monkeypatch, dynamic):
    def described(program):
        ops = functions.bodies(program.ir)
        return str(program), [(op.module, op.stack) for op in ops]

    recorded, record = [], copies.Copies._record
    monkeypatch.setattr(copies.Copies, "_record", lambda *a: recorded.append(1) or record(*a))
    model = Stack(Holds)
    for layer in model.layers:
        layer.scale, layer.options = 2, {"shift": 1}  # A float would become a symbol.
    program = agrees(model, dynamic=dynamic)
    assert (copied, len(recorded)) == ([2, 3], 1)
    monkeypatch.setattr("fulgurite.torch_internals.siblings._MIN_NODES", 1000)
    assert described(program) == described(agrees(model, dynamic=dynamic))


def mostly_swept(cases, kept):
    cases = list(cases)
    return cases[:kept] + [pytest.param(case, marks=pytest.mark.sweep) for case in cases[kept:]]


CHANGES = {
    "number": lambda layer: setattr(layer, "scale", 3.0),
    "hook": lambda layer: layer.linear.register_forward_hook(lambda _, x, y: y * 2),
    "function": lambda layer: setattr(layer, "act", F.gelu),
    "attribute": lambda layer: setattr(layer, "marked", True),
    "item": lambda layer: layer.options.update(shift=1.0),
    "mode": lambda layer: layer.eval(),
    "method": lambda layer: setattr(layer, "extra", lambda x: x * 2),
    "no bias": lambda layer: setattr(layer.linear, "bias", None),
    "class": lambda layer: setattr(layer, "linear", nn.Identity()),
}


@pytest.mark.parametrize("name", mostly_swept(CHANGES, 3))
def test_a_layer_that_differs_is_traced(copied, name):
    model = Stack()
    CHANGES[name](model.layers[2])
    agrees(model)
    assert copied == [3]


@pytest.mark.parametrize("name", mostly_swept(CHANGES, 2))
def test_a_copy_is_guarded(copied, name):
    program = agrees(model := Stack())
    assert copied == [2, 3]
    CHANGES[name](model.layers[3])
    agrees(model, program)
    assert len(program.graphs) == 2


class ReadsIndex(Layer):
    def extra(self, x):
        return self.index


class KnowsTheLast(Layer):
    def extra(self, x):
        return 1 if self is SHARED.last else 0


@torch.compiler.assume_constant_result
def index_of(layer):
    return layer.index


class AssumesConstant(Layer):
    def extra(self, x):
        return index_of(self)


class Collects(Layer):
    def extra(self, x):
        SHARED.seen.append(x * 2)
        return 0


class Logs(Layer):
    def extra(self, x):
        SHARED.seen.append(x.sum())
        return 0


class Counts(Layer):
    def extra(self, x):
        SHARED.offset += 1
        return SHARED.offset


class Restores(Layer):
    def extra(self, x):
        SHARED.offset = 2.0
        y = x * SHARED.offset
        SHARED.offset = 0.0
        return y


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        *((kind, []) for kind in (ReadsIndex, Collects, Logs, Counts)),
        pytest.param(AssumesConstant, [], marks=pytest.mark.one_torch),
        (KnowsTheLast, [2]),
        (Restores, [2, 3]),
    ],
)
def test_what_a_layer_reads_and_changes(copied, kind, expected):
    agrees(Stack(kind))
    assert copied == expected


class Compares(Layer):
    known = ([{"shift": 0.0}], Shared())

    def __init__(self, index):
        super().__init__(index)
        self.tag, self.table, self.part = Shared(), OrderedDict(a=0, b=1), nn.ReLU()

    def extra(self, x):
        return self.ask(self)


ASKS = {
    "in": (lambda m: m.tag in m.known[1:], lambda m: setattr(m, "tag", m.known[1])),
    "str": (lambda m: "True" in str(m.part), lambda m: setattr(m.part, "inplace", True)),
    "is": (lambda m: m.options is m.known[0][0], lambda m: setattr(m, "options", m.known[0][0])),
    "order": (lambda m: next(iter(m.table.values())), lambda m: m.table.move_to_end("a")),
}


@pytest.mark.parametrize("name", mostly_swept(ASKS, 2))
def test_a_layer_that_differs_in_what_no_guard_states(name, monkeypatch):
    ask, change = ASKS[name]
    monkeypatch.setattr(Compares, "ask", staticmethod(ask), raising=False)
    change((model := Stack(Compares)).layers[2])
    agrees(model, fulgurite.lower(model))


class Holds(Layer):
    """Neither of these is registered, and each layer has its own."""

    def __init__(self, index):
        super().__init__(index)
        self.held = {"part": nn.Sequential(nn.Linear(4, 4), nn.Softmax(0))}
        self.act, self.peers = partial(F.gelu, approximate="tanh"), []

    def ask(self):
        return 0

    def extra(self, x):
        return self.held["part"](x) + self.ask()


HELD_CHANGES = {
    "module": lambda layer: setattr(layer.held["part"][1], "dim", 1),
    "keyword": lambda layer: layer.act.keywords.update(approximate="none"),
    "function": lambda layer: setattr(layer, "act", partial(F.elu)),
    "hook": lambda layer: layer.held["part"].register_forward_hook(lambda _, x, y: y * 2),
}


@pytest.mark.parametrize("name", mostly_swept(HELD_CHANGES, 2))
def test_a_held_module_or_partial_is_compared_and_guarded(copied, name):
    HELD_CHANGES[name]((model := Stack(Holds)).layers[2])
    program = agrees(model)
    assert copied == [3]
    HELD_CHANGES[name](model.layers[3])
    agrees(model, program)
    assert len(program.graphs) == 2


# What a layer asks, and the object of one layer that all are given.
KNOWN = {
    "held": (lambda m: m.held["part"] is SHARED.known, lambda m: m.held["part"]),
    "partial": (lambda m: m.act is SHARED.known, lambda m: m.act),
    "peer": (lambda m: m in m.peers, lambda m: m),
    "held peer": (lambda m: m.held["part"] in m.peers, lambda m: m.held["part"]),
    "inside": (lambda m: m.held["part"][1] in [*SHARED.known], lambda m: m.held["part"]),
    "key": (lambda m: m.held["part"] in m.table, lambda m: m.held["part"]),
}


@pytest.mark.parametrize("index", [3, pytest.param(1, marks=pytest.mark.sweep)])
@pytest.mark.parametrize("name", mostly_swept(KNOWN, 3))
def test_a_held_object_that_is_also_known_another_way(name, index, monkeypatch):
    ask, find = KNOWN[name]
    monkeypatch.setattr(Holds, "ask", lambda m: 1 if ask(m) else 0)
    SHARED.known = find((model := Stack(Holds)).layers[index])
    for layer in model.layers:
        layer.peers, layer.table = [SHARED.known], {SHARED.known: 0}
    agrees(model, fulgurite.lower(model))


def test_layers_of_pytorch_are_copied(copied):
    def encoder_layer(index):
        layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
        layer.index, layer.norm_first = index, index == 2
        return layer

    agrees(Stack(encoder_layer))
    assert copied == [3]


def test_layers_are_copied_in_a_second_stack(copied):
    """Neither another line nor other weights make a template of the stack around them."""

    class Stacks(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(Stack() for _ in range(3))
            self.layers[1].gain = nn.Parameter(torch.ones(1))

        def forward(self, x):
            for stack in self.layers[:2]:
                x = stack(x)
            return self.layers[2](x)

    agrees(Stacks())
    assert copied == [2, 3, 0, 1, 2, 3, 2, 3]


class ReadsShared(Layer):
    def extra(self, x):
        return SHARED.offset if SHARED.first is None else SHARED.first[-1]


class PassesIndex(Stack):
    def call(self, index, layer, x):
        return layer(x, step=index // 3)


class SetsShared(Stack):
    def call(self, index, layer, x):
        SHARED.offset = index
        return layer(x)


class SetsLayer(Stack):
    def forward(self, x):
        self.layers[3].scale = 4.0
        y = super().forward(x)
        self.layers[3].scale = 0.5
        return y


class KeepsInput(Stack):
    def call(self, index, layer, x):
        if index == 0:
            SHARED.first = []
        if index < 2:
            SHARED.first.append(x)
        return layer(x)


class StopsGrad(Stack):
    def call(self, index, layer, x):
        with torch.set_grad_enabled(index != 2):
            y = layer(x)
        return x + y


@pytest.mark.parametrize(
    ("kind", "expected"),
    [(PassesIndex, [2]), (SetsShared, []), (SetsLayer, [2]), (KeepsInput, [3]), (StopsGrad, [3])],
)
def test_what_the_loop_changes_between_layers(copied, kind, expected):
    agrees(kind(ReadsShared))
    assert copied == expected


SCALED = [Scaled(torch.ones(4), factor) for factor in range(4)]
# What the loop makes for a layer, and what the layer reads of that.
MADE = {
    "constant": (lambda index, x: torch.tensor(index), lambda made: made.item()),
    "subclass": (lambda index, x: SCALED[index].clone(), lambda made: made.factor),
    "view": (lambda index, x: x.repeat(index + 1, 1)[0], lambda made: len(made._base)),
}


@pytest.mark.parametrize("name", MADE)
def test_tensors_that_differ_in_more_than_their_types(name):
    make, read = MADE[name]

    class Reads(Layer):
        def forward(self, x, made):
            return super().forward(x, read(made) / 10)

    class Makes(Stack):
        def call(self, index, layer, x):
            return layer(x, make(index, x))

    agrees(Makes(Reads))


@pytest.mark.parametrize("make", [torch.sin, lambda x: [1]], ids=["tensor", "list"])
@pytest.mark.parametrize("is_stored", [False, True])
def test_an_argument_that_is_another_object_only_for_a_later_layer(make, is_stored):
    class Asks(Layer):
        def forward(self, x, given, other):
            return super().forward(x, 1 if given is (SHARED.first if is_stored else other) else 0)

    class Gives(Stack):
        def forward(self, x):
            SHARED.first, other = make(x), make(x)
            for index, layer in enumerate(self.layers):
                known = SHARED.first if is_stored else other
                x = layer(x, known if index == 3 else make(x), other)
            return x

    agrees(Gives(Asks))


def test_tied_weights(copied):
    model = Stack()
    model.layers[3].linear.weight = model.layers[0].linear.weight
    agrees(model)
    assert copied == [2]


def test_autograd_sees_the_history_of_every_layer():
    def slope(x):
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0]

    model = Stack()
    program = fulgurite.lower(slope, fullgraph=True, fallback=False)
    torch.testing.assert_close(step(program, model), step(slope, model))


def test_a_write_to_what_a_copy_saves_is_noticed(copied):
    model = Stack()
    program = fulgurite.lower(lambda x: model(x).mul_(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(program, model)
    assert copied[:2] == [2, 3]
