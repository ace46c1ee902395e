"""What the IR knows of the model: its weights' names, and each op's module, stack and tags."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from parity.harness import DEVICES
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulgurite
from fulgurite import aten
from fulgurite.dialects import fusion


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.fc, self.norm, self.act = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh()
        self.breaks = breaks

    def forward(self, x):
        x = self.fc(x)
        if self.breaks:
            torch._dynamo.graph_break()
        return self.act(self.norm(x)).sin()


class Model(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.layers = nn.ModuleList([Block(breaks), Block(breaks)])
        self.scale, self.plain = nn.Parameter(torch.ones(4)), torch.ones(4)

    def forward(self, x):
        x = self.layers[0](x)
        x = self.layers[1](x)
        return x * self.scale * self.plain


def observer():
    """A pass, and the weights and the ops' modules that it has seen."""
    weights, modules = {}, set()

    @fulgurite.module_pass(keeps_values=True)
    def observe(module):
        weights.update((x.name, x.kind) for x in fulgurite.arguments(module) if x.kind != "input")
        found = fulgurite.ops(module, "linear", "tanh", "sin", "mul.Tensor")
        modules.update((op.module, op.operator.short_name) for op in found)

    return observe, weights, modules


WAYS = {
    "lower": lambda model, passes: fulgurite.lower(model).run_passes(passes),
    "method": lambda model, passes: fulgurite.lower(model.forward).run_passes(passes),
    "function": lambda model, passes: fulgurite.lower(lambda x: model(x)).run_passes(passes),
    "backend": lambda model, passes: torch.compile(
        model, backend="fulgurite", options={"pipeline": passes}
    ),
}


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_names_are_those_of_the_state_dict(way, breaks):
    model, (observe, weights, modules) = Model(breaks), observer()
    x, twin = torch.randn(3, 4), copy.deepcopy(model)
    torch.testing.assert_close(way(model, [observe])(x), twin(x))
    parameters = dict(model.named_parameters())
    kinds = {name: "parameter" if name in parameters else "buffer" for name in model.state_dict()}
    assert weights == kinds
    parts = ((".fc", "linear"), (".act", "tanh"), ("", "sin"))
    in_layers = {(f"layers.{index}{part}", op) for index in (0, 1) for part, op in parts}
    assert modules == in_layers | {("", "mul.Tensor")}


def test_equal_layers_share_a_graph_unless_a_pass_asks_for_names():
    def graphs(passes):
        program = fulgurite.lower(Model(breaks=True)).run_passes(passes)
        program(torch.randn(3, 4, requires_grad=True))
        count = len(program.graphs)
        program(torch.randn(3, 4, requires_grad=True))
        assert len(program.graphs) == count
        return count

    assert graphs([observer()[0]]) == graphs("canonicalize") + 2


def test_several_models_are_named_by_their_variables():
    teacher, student, criterion = Block(), Block(), nn.MSELoss()
    observe, weights, modules = observer()
    x = torch.randn(3, 4)
    fulgurite.lower(lambda a, b, x: criterion(a(x), b(x)), (teacher, student, x)).run_passes(
        observe
    )
    assert len({name for name in weights if name.endswith(".fc.weight")}) == 2

    def distill(x):
        return criterion(teacher(x), student(x))

    observe, weights, modules = observer()
    fulgurite.lower(distill, (x,)).run_passes(observe)
    assert {"teacher.fc.weight", "student.norm.running_var"} <= weights.keys()
    assert ("student.act", "tanh") in modules


def test_a_tied_weight_has_its_first_name_and_a_method_its_module():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False)
            self.second.weight = self.first.weight

        def forward(self, x):
            return self.second.forward(x)

    model, (observe, weights, modules) = Tied(), observer()
    program = fulgurite.lower(model, (torch.ones(4),)).run_passes(observe)
    assert (weights, modules) == ({"first.weight": "parameter"}, {("second", "linear")})
    assert program.graphs[0].weights["first.weight"] is model.first.weight


def test_names_and_origins_survive_the_text():
    model = nn.ModuleDict({'é "x"\\': nn.Linear(4, 4)})
    layer = next(iter(model.values()))

    def helper(x):
        return layer(x)

    class Outer(nn.Module):
        def forward(self, x):
            return helper(x)

    outer = Outer()
    outer.model = model
    module = fulgurite.lower(outer, (torch.ones(4),)).ir
    parsed = fulgurite.parse_module(fulgurite.format_module(module, locations=True))
    (op,) = fulgurite.ops(parsed, "linear")
    assert op.module == 'model.é "x"\\'
    assert op.is_in("model") and op.is_in("") and not op.is_in("mod")
    assert [frame.code for frame in op.stack] == ["return helper(x)", "return layer(x)"]
    assert fulgurite.argument_of(op.argument("weight")).name == f"{op.module}.weight"
    assert fulgurite.argument_of(op.argument("input")).kind == "input"


def test_a_deep_stack_survives_the_text():
    def descend(x, depth):
        return descend(x, depth - 1) if depth else x.sin()

    module = fulgurite.lower(lambda x: descend(x, 38), (torch.ones(2),)).ir
    parsed = fulgurite.parse_module(fulgurite.format_module(module, locations=True))
    assert len(next(fulgurite.ops(parsed, "sin")).stack) == 40


@pytest.mark.parametrize("device", DEVICES)
def test_module_and_tags_reach_the_kernels_of_backward(device):
    @fulgurite.module_pass(keeps_values=True)
    def tag(module):
        for op in fulgurite.ops(module, "tanh"):
            op.tags["layer"] = op.module, torch.int8

    model, x = Model().to(device), torch.randn(3, 4, device=device)
    model.plain = model.plain.to(device)
    program = fulgurite.lower(model, (x,)).run_passes([tag, "default"], check=True)
    module = fulgurite.parse_module(fulgurite.format_module(program.ir, locations=True))
    seen = {
        (launch.parent_op().sym_name.data, op.module, op.tags["layer"])
        for launch in fusion.fused_ops(module)
        for op in fusion.own_body(launch).ops
        if op.tags
    }
    paths = ("layers.0.act", "layers.1.act")
    assert seen == {
        (f, path, (path, torch.int8)) for f in ("forward", "backward") for path in paths
    }


def test_a_tag_is_a_literal():
    op = next(fulgurite.ops(fulgurite.lower(torch.sin, (torch.ones(2),)).ir))
    with pytest.raises(TypeError, match="got a dict"):
        op.tags["options"] = {}


def test_weights_are_found_in_regions_and_in_backward():
    fc = nn.Linear(4, 4)
    x = torch.randn(3, 4, requires_grad=True)
    program = fulgurite.lower(lambda x: checkpoint(fc, x, use_reentrant=False), (x,))
    for module, name in ((program.ir, "linear"), (program.run_passes("autodiff").ir, None)):
        ops = list(fulgurite.ops(module, *filter(None, [name])))
        ops = [op for op in ops if name or op.parent_op().sym_name.data == "backward"]
        found = [fulgurite.argument_of(x) for op in ops for x in op.arguments]
        assert "weight" in {x.name for x in found if x}


def test_a_shared_function_has_names_once_it_is_inlined():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc = nn.Linear(4, 4)

        @torch.compiler.nested_compile_region
        def forward(self, x):
            return self.fc(x).sin()

    program = fulgurite.lower(nn.Sequential(Layer(), Layer()), (torch.ones(4, requires_grad=True),))
    observe, _, modules = observer()
    with pytest.raises(fulgurite.InvalidIR, match="run 'inline' first"):
        program.run_passes(observe)
    program.run_passes(["inline", observe])
    assert modules == {("0.fc", "linear"), ("0", "sin"), ("1.fc", "linear"), ("1", "sin")}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("autocast", [False, True])
def test_linear_has_one_spelling(device, autocast):
    attention, seen = nn.MultiheadAttention(8, 2, device=device), []

    @fulgurite.rewrite(aten("linear"))
    def note(op, x, weight, bias):
        seen.append((op.module, x.dtype))

    def f(x):
        return F.linear(attention(x, x, x)[0], attention.in_proj_weight)

    x = torch.randn(3, 2, 8, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        program = fulgurite.lower(f).run_passes([note, "default"])
        actual, expected = program(x), f(x)
    assert [dtype for _, dtype in seen] == [expected.dtype] * 3
    grads = [
        torch.autograd.grad(y.sum(), (x, attention.in_proj_weight)) for y in (actual, expected)
    ]
    tolerance = {"atol": 0.05, "rtol": 0.05} if autocast else {"atol": 1e-5, "rtol": 1e-4}
    torch.testing.assert_close((actual, grads[0]), (expected, grads[1]), **tolerance)


def test_guards_keep_no_model_alive():
    model = Model(breaks=True)
    fulgurite.lower(model).run_passes(observer()[0])(torch.randn(3, 4))
    alive = weakref.ref(model.scale), weakref.ref(model.layers[0])
    del model
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_a_module_may_be_unhashable_or_half_constructed():
    class Late(nn.Module):
        __hash__ = None

        def __init__(self, x):
            y = x.sin()
            torch._dynamo.graph_break()
            y = self.twice(y)
            torch._dynamo.graph_break()
            super().__init__()
            self.y = y

        def twice(self, y):
            return y * 2

        def forward(self, x):
            return x + self.y

    x, (observe, _, modules) = torch.randn(3), observer()
    program = fulgurite.lower(lambda x: Late(x).forward(x)).run_passes(observe)
    torch.testing.assert_close(program(x), x + x.sin() * 2)
    assert {name for _, name in modules} == {"sin", "mul.Tensor"}


@pytest.mark.parametrize("autocast", [False, True])
def test_the_result_of_a_batched_linear_can_be_written_to(autocast):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True))
    x, found = torch.randn(2, 3, 4, requires_grad=True), []
    for run in (fulgurite.lower(model, fallback=False).run_passes("autodiff"), model):
        with torch.autocast("cpu", enabled=autocast):
            y = run(x)
        found.append((y, torch.autograd.grad(y.sum(), (x, *model.parameters()))))
    torch.testing.assert_close(*found)


def test_a_layer_that_is_given_beside_its_model_has_its_own_name():
    @fulgurite.rewrite(aten("linear"))
    def skip_second(op, x, weight, bias):
        return x if op.module == "1" else None

    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(4)
    x.requires_grad_()
    program = fulgurite.lower(lambda model, layer: layer(x) * len(model)).run_passes(skip_second)
    for layer, wanted in ((model[0], model[0](x)), (model[1], x), (model[0], model[0](x))):
        torch.testing.assert_close(program(model, layer), wanted * 2)
    assert len(program.graphs) == 2


def test_a_replica_has_the_names_of_its_model():
    """It is made as by `nn.parallel.replicate`, which needs real devices."""
    layer, (observe, weights, _), x = nn.Linear(4, 4, bias=False), observer(), torch.randn(4)
    replica = fulgurite.lower(layer).run_passes([observe])._replicate_for_data_parallel()
    replica.weight, replica.bias = layer.weight * 1, None
    replica._former_parameters = {"weight": replica.weight}
    torch.testing.assert_close(replica(x), layer(x))
    assert weights == {"weight": "parameter"}
