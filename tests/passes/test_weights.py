"""Passes that read weights, derive tensors from them, and add constants and parameters."""

import copy
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from parity.harness import DEVICES
from torch import nn

import fulgurite
from fulgurite import aten


@fulgurite.rewrite(aten("linear"))
def binarize(op, x, weight, bias):
    if "binary" in op.tags:
        return None
    y = op.operator(x, fulgurite.derive(lambda w: w.sign() * w.abs().mean(), weight), bias)
    fulgurite.producer(y).tags["binary"] = True
    return y


def binarized(layer, x):
    weight = layer.weight
    return F.linear(x, weight.sign() * weight.abs().mean(), layer.bias)


def derivations(program, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        y = program(x)
    return y, sum(event.name == "aten::sign" for event in profile.events())


def fused_step(layer):
    layer.weight.grad = torch.randn_like(layer.weight)
    torch.optim.AdamW([layer.weight], lr=1.0, fused=layer.weight.is_cpu).step()


def compiled_write(layer):
    fulgurite.lower(lambda w: w.mul_(-3)).run_passes("default")(layer.weight)


WRITES = {
    "in-place": lambda layer: layer.weight.neg_(),
    "data": lambda layer: layer.weight.data[0].neg_(),
    "new-data": lambda layer: setattr(layer.weight, "data", -layer.weight.data),
    "new-parameter": lambda layer: setattr(layer, "weight", nn.Parameter(-layer.weight)),
    "load": lambda layer: layer.load_state_dict({k: -v for k, v in layer.state_dict().items()}),
    "fused-optimizer": fused_step,
    "compiled": compiled_write,
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("width", [4, 160])
@torch.no_grad()
def test_a_derived_weight_is_made_once_for_each_value(device, width):
    layer, x = nn.Linear(width, width, device=device), torch.randn(2, width, device=device)
    program = fulgurite.lower(layer).run_passes([binarize, "default"])
    program(x)
    address = layer.weight.data_ptr() if width == 4 else None
    for name, write in WRITES.items():
        assert derivations(program, x)[1] == 0, name
        write(layer)
        y, count = derivations(program, x)
        assert count == 1, name
        torch.testing.assert_close(y, binarized(layer, x), msg=name)
        assert name != "in-place" or address in (None, layer.weight.data_ptr())
    assert len(program.graphs) == 1


ALIASES = {
    "numpy": lambda w: torch.from_numpy(w.detach().numpy()),
    "dlpack": torch.from_dlpack,
    "dlpack-of-alias": lambda w: torch.from_dlpack(w.detach()),
    "shared": lambda w: w.share_memory_().detach(),
}


@pytest.mark.parametrize("is_early", [False, True])
@pytest.mark.parametrize("export", ALIASES.values(), ids=ALIASES)
def test_a_write_through_exported_memory_is_seen(export, is_early):
    layer, x = nn.Linear(160, 160).requires_grad_(False), torch.randn(2, 160)
    program = fulgurite.lower(layer).run_passes(binarize)
    if not is_early:
        program(x)
    alias = export(layer.weight)
    for _ in range(3):
        program(x), program(x)
        alias.neg_()
        torch.testing.assert_close(program(x), binarized(layer, x))


def test_two_programs_see_one_write_and_the_weight_stays_where_it_is():
    layer, x = nn.Linear(160, 160).requires_grad_(False), torch.randn(2, 160)
    address = layer.weight.data_ptr()
    programs = [fulgurite.lower(layer).run_passes(binarize) for _ in range(2)]
    for _ in range(2):
        layer.weight.data.neg_()
        for program in programs:
            torch.testing.assert_close(program(x), binarized(layer, x))
    assert layer.weight.data_ptr() == address


def test_equal_layers_keep_their_own_and_let_go_of_them():
    layers, x = [nn.Linear(4, 4).requires_grad_(False) for _ in range(2)], torch.randn(2, 4)
    program = fulgurite.lower(lambda layer, x: layer(x)).run_passes([binarize, "default"])
    for count in (1, 0):
        for layer in layers:
            program(layers[0], x)
            y, made = derivations(lambda x, layer=layer: program(layer, x), x)
            torch.testing.assert_close(y, binarized(layer, x))
            assert made == (count if layer is layers[1] else 0)
    storage = weakref.ref(layers[1].weight.untyped_storage())
    del layers, layer
    gc.collect()
    assert storage() is None


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_frozen", [False, True])
def test_training_through_a_derived_weight(device, is_frozen):
    layer = nn.Linear(160, 160, device=device).requires_grad_(not is_frozen)
    x = torch.randn(128, 160, device=device, requires_grad=True)
    program = fulgurite.lower(lambda x: layer(x).tanh()).run_passes([binarize, "default"])
    with torch.inference_mode():
        program(x)
    leaves = [x] if is_frozen else [x, layer.weight]
    for create_graph in (False, False, True):
        actual, expected = (
            torch.autograd.grad(y.sum(), leaves, create_graph=create_graph)
            for y in (program(x), binarized(layer, x).tanh())
        )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-3)
    assert ("torch.derive" in str(program.graphs[-1])) == is_frozen


def test_a_cast_of_autocast_is_derived_too():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    with torch.no_grad(), torch.autocast("cpu"):
        program = fulgurite.lower(layer).run_passes([binarize, "default"])
        torch.testing.assert_close(program(x), binarized(layer, x), atol=0.03, rtol=0.03)
        assert derivations(program, x)[1] == 0


@pytest.mark.parametrize("size", [3, 40_000])
@pytest.mark.parametrize("kind", ["constant", "derived"])
def test_no_one_writes_to_what_is_kept(size, kind):
    table = nn.Parameter(torch.randn(size), requires_grad=False)

    @fulgurite.rewrite(aten("sin"), keeps_values=True)
    def precompute(op, x):
        if fulgurite.argument_of(x) is None or op.parent_op().name == "torch.derive":
            return None
        if kind == "derived":
            return fulgurite.derive(torch.sin, x)
        return fulgurite.constant(fulgurite.argument_of(x).tensor.sin())

    f = lambda x: (table.sin(), table.sin() * x, table.sin()[:2])
    x = torch.randn(size)
    program = fulgurite.lower(f, (x,)).run_passes([precompute, "default"], check=True)
    for _ in range(3):
        torch.testing.assert_close(results := program(x), f(x))
        for y in results:
            y.zero_()
    parsed = fulgurite.parse_module(text := str(program))
    assert fulgurite.format_module(parsed) == text
    given = [table if a.kind == "parameter" else x for a in fulgurite.arguments(parsed)]
    torch.testing.assert_close(fulgurite.Executable(parsed)(*given)[1], f(x)[1])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.bool, torch.complex64])
def test_a_constant_keeps_its_bits(device, dtype):
    value = (torch.randn(7, 5) * 9).to(dtype).to(device).T

    @fulgurite.rewrite(aten("zeros_like"))
    def fill(op, *_):
        return fulgurite.constant(value)

    program = fulgurite.lower(torch.zeros_like).run_passes([fill, "default"])
    assert torch.equal(program(value.contiguous()), value)


@pytest.mark.parametrize(
    ("data", "message"), [('"AAAA"', "needs 8 bytes of data, got 3"), ('"A!"', "in base64")]
)
def test_a_damaged_constant_is_refused(data, message):
    with pytest.raises(fulgurite.InvalidIR, match=message):
        fulgurite.parse_module(f"""
            func.func @main() {{
              %0 = torch.tensor({data}, [2], f32, device("cpu")) : !torch.tensor<[2], f32, "cpu">
              func.return
            }}""")


def test_an_activation_cannot_be_derived():
    @fulgurite.rewrite(aten("cos"))
    def wrong(op, x):
        return fulgurite.derive(torch.tan, x)

    with pytest.raises(fulgurite.PassFailed, match="depends on the input arg0"):
        fulgurite.lower(lambda x: x.sin().cos(), (torch.ones(2),)).run_passes(wrong)


@fulgurite.rewrite(aten("add.Tensor"), keeps_values=True)
def drop_zero_shift(op, x, shift, alpha):
    weight = fulgurite.argument_of(shift)
    return x if weight and not weight.tensor.any() else None


@pytest.mark.parametrize("size", [4, 40_000])
def test_a_pass_runs_again_when_what_it_read_has_changed(size, tmp_path):
    model = nn.ParameterDict({"shift": torch.zeros(size)}).requires_grad_(False)
    x = torch.randn(size)
    program = fulgurite.lower(lambda x: x.sin() + model.shift).run_passes(drop_zero_shift)
    for value, graphs in ((0, 1), (0, 1), (2, 2), (2, 2), (0, 2)):
        model.shift.data.fill_(value)
        torch.testing.assert_close(program(x), x.sin() + value)
        assert len(program.graphs) == graphs
    assert ["add" in str(graph) for graph in program.graphs] == [False, True]
    assert "shift has the value that a pass read" in str(program.explain())
    program.explain().save_html(tmp_path / "report.html")
    with pytest.raises(fulgurite.PassFailed, match="can read shift only while a Program runs it"):
        fulgurite.run_pipeline(program.graphs[1].ir, drop_zero_shift)


@fulgurite.module_pass(changes_values=True)
def add_gain(module):
    for op in fulgurite.ops(module, aten("linear")):
        with fulgurite.Builder.before(op):
            initial = torch.full(op.values[0].shape[-1:], 2.0, device=op.values[0].device)
            gain = fulgurite.parameter(f"{op.module}.gain", initial)
            fulgurite.replace(op, fulgurite.emit(torch.mul, op.operator(*op.arguments), gain))


def with_gain(model, x):
    return (model[0](x) * model[0].gain).tanh()


@pytest.mark.parametrize("device", DEVICES)
def test_an_added_parameter_is_the_models_own(device):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).to(device), torch.randn(3, 4).to(device)
    program = fulgurite.lower(model, (x,)).run_passes([add_gain, "default"], check=True)
    assert list(program.state_dict()) == ["0.weight", "0.bias", "0.gain"]
    optimizer = torch.optim.SGD(program.parameters(), lr=0.1)
    for rows in (3, 5, 6):
        x, twin = torch.randn(rows, 4, device=device), copy.deepcopy(model)
        optimizer.zero_grad(), twin.zero_grad()
        program(x).sum().backward()
        with_gain(twin, x).sum().backward()
        torch.testing.assert_close(model[0].gain.grad, twin[0].gain.grad)
        optimizer.step()
    with torch.no_grad():
        torch.testing.assert_close(program(x), with_gain(model, x))
    model[0].gain = nn.Parameter(torch.randn(4, device=device), requires_grad=False)
    torch.testing.assert_close(program(x), with_gain(model, x))
    torch.testing.assert_close(copy.deepcopy(program)(x), with_gain(model, x))


def test_equal_models_use_their_own_added_parameters():
    models, x = [nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)], torch.randn(3, 4)
    for model in models:
        model[0].gain = nn.Parameter(torch.randn(4))
    options = {"pipeline": [add_gain]}
    for model in models * 2:
        compiled = torch.compile(model, backend="fulgurite", options=options)
        torch.testing.assert_close(compiled(x), with_gain(model, x))


def test_a_parameter_cannot_come_late():
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(3, 4)
    with pytest.raises(fulgurite.PassFailed, match="an optimizer would miss it"):
        fulgurite.lower(model).run_passes(add_gain)(x)
    with pytest.raises(fulgurite.PassFailed, match="before autodiff"):
        fulgurite.lower(model, (x,)).run_passes(["autodiff", add_gain])
    with pytest.raises(fulgurite.PassFailed, match="leave the model's weights unfrozen"):
        fulgurite.lower(model.requires_grad_(False), (x,)).run_passes(add_gain)
    assert list(model.state_dict()) == ["0.weight", "0.bias"]


def test_an_added_parameter_trains_where_the_model_enables_grad():
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4)

    def f(x):
        with torch.enable_grad():
            return model(x)

    with torch.no_grad():
        y = fulgurite.lower(f, (x,)).run_passes([add_gain, "autodiff"])(x)
    grads = (torch.autograd.grad(z.sum(), model[0].gain) for z in (y, with_gain(model, x)))
    torch.testing.assert_close(*grads)


def test_an_added_parameter_of_the_root_follows_a_functional_call():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    program = fulgurite.lower(layer, (x,)).run_passes(add_gain)
    assert program.graphs[0].weights.keys() == layer.state_dict().keys()
    for gain in torch.randn(2, 4, requires_grad=True):
        y = torch.func.functional_call(program, {"gain": gain}, (x,))
        torch.testing.assert_close(y, layer(x) * gain)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), gain)[0], layer(x).sum(0))


@torch.no_grad()
def test_a_derived_weight_follows_a_number_that_changes():
    layer, x = nn.Linear(4, 4), torch.randn(2, 4)
    f = lambda x, shift: F.linear(x, layer.weight + shift)
    program = fulgurite.lower(f, dynamic=True).run_passes(binarize)
    program(x, 0.25)
    for shift, count in ((0.25, 0), (-0.5, 1), (-0.5, 0)):
        y, made = derivations(lambda x, shift=shift: program(x, shift), x)
        weight = layer.weight + shift
        torch.testing.assert_close(y, F.linear(x, weight.sign() * weight.abs().mean()))
        assert made == count
    assert len(program.graphs) == 1


def test_second_derivatives_never_miss_a_change_that_was_made_by_a_weights_name():
    @fulgurite.rewrite(aten("linear"))
    def double(op, x, weight, bias):
        found = fulgurite.argument_of(weight)
        if op.module == "0" or (found and found.name == "1.weight"):
            return fulgurite.emit(lambda x, w, b: (x @ w.T + b) * 2, x, weight, bias)

    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.Tanh()), torch.randn(3, 4)
    y = fulgurite.lower(model).run_passes(["autodiff", double])(x)
    torch.testing.assert_close(y, (model[1](model[0](x) * 2) * 2).tanh())
    (grad,) = torch.autograd.grad(y.sum(), model[1].weight, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiat"):
        grad.square().sum().backward()
