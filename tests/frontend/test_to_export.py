"""`torch.export.export` of a Program."""

import copy

import pytest
import torch
import torch.nn.functional as F
from frontend.test_from_export import Model, export, reloaded
from torch import nn
from torch.export import Dim

import fulgurite
from fulgurite import aten


@pytest.fixture
def soften():
    @fulgurite.rewrite(aten("relu"))
    def soften(op, x):
        return aten("silu")(x) if op.module == "net.3" else None

    return soften


def softened(model):
    model = copy.deepcopy(model)
    model.net[3] = nn.SiLU()
    return model


def calls_in(exported):
    return [node for node in exported.graph.nodes if node.op == "call_function"]


def names_in(exported):
    return {str(node.target) for node in calls_in(exported)}


def assert_trains_alike(actual, expected, rows):
    x, scale, seen = torch.randn(rows, 4), torch.randn(4), []
    for each in (actual, expected):
        out = each(x, scale=scale)
        out["y"].square().sum().backward()
        grads = {name: weight.grad for name, weight in each.named_parameters()}
        seen.append((out, grads, each.state_dict()))
    torch.testing.assert_close(*seen, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("is_exported_before", [False, True])
def test_passes_names_and_dynamic_shapes_survive_saving(soften, is_exported_before):
    model = Model()
    program = fulgurite.lower(export(model) if is_exported_before else model)
    shapes = {"x": {0: Dim("rows", max=100)}, "scale": None}
    inputs = (torch.randn(4, 4),), {"scale": torch.ones(4)}
    program = program.run_passes([soften, "default"])
    exported = reloaded(torch.export.export(program, *inputs, dynamic_shapes=shapes))

    assert all(name.startswith(("aten.", "<built-in")) for name in names_in(exported))
    assert "aten.silu.default" in names_in(exported) and model.calls == 0
    assert exported.state_dict.keys() == model.state_dict().keys()
    assert_trains_alike(exported.module(), softened(model), rows=7)
    (linear,) = (node for node in calls_in(exported) if "linear" in str(node.target))
    assert [path for path, _ in linear.meta["nn_module_stack"].values()] == ["", "net", "net.0"]
    assert "self.net(x)" in linear.stack_trace


@pytest.mark.parametrize("shares_a_module", [False, True])
def test_a_program_inside_of_the_exported_model(soften, shares_a_module):
    """If a module has two names, the export calls stand-ins that it makes from their classes."""

    class Outer(nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.first, self.inner = nn.Linear(4, 4), inner
            self.second = self.first if shares_a_module else None

        def forward(self, x, *, scale):
            y = self.inner(self.first(x), scale=scale)["y"]
            return self.inner.forward(y, scale=scale * 2)

    outer = Outer(Model())
    expected = copy.deepcopy(outer)
    expected.inner = softened(outer.inner)
    outer.inner = fulgurite.lower(outer.inner).run_passes(soften)
    exported = torch.export.export(outer, (torch.randn(5, 4),), {"scale": torch.ones(4)})
    assert_trains_alike(exported.module(), expected, rows=5)


def test_without_grad_a_pass_may_come_after_kernels_are_made():
    @fulgurite.rewrite(fulgurite.prim.tanh)
    def use_sine(op, x):
        return fulgurite.prim.sin(x)

    model, x = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Tanh()), torch.randn(3, 4)
    program = fulgurite.lower(model).run_passes(["autodiff,decompose,fuse", use_sine, "lower"])
    with pytest.raises(fulgurite.Diagnostic, match="the pass 'use-sine' comes after autodiff"):
        torch.export.export(program, (x,))
    with torch.no_grad():
        exported = torch.export.export(program, (x,), dynamic_shapes=[{0: Dim("rows")}])
    x = torch.randn(9, 4)
    torch.testing.assert_close(reloaded(exported).module()(x), model[:2](x).sin())


def test_a_pass_reads_real_weights_and_adds_its_own():
    @fulgurite.rewrite(aten("mm"))
    def rescale(op, x, weight):
        if (argument := fulgurite.argument_of(weight)) is None:
            return None
        scale = fulgurite.constant(argument.tensor.abs().amax(0))
        gain = fulgurite.parameter("gain", torch.full((20,), 3.0))
        signs = fulgurite.derive(torch.sign, weight)
        return fulgurite.emit(lambda x, w, s, g: x @ w * s * g, x, signs, scale, gain)

    class Signs(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(4, 20), requires_grad=False)

        def forward(self, x):
            return x @ self.weight

    model, x = Signs(), torch.randn(3, 4)
    with torch.no_grad():
        with pytest.raises(fulgurite.PassFailed, match="gain would appear only now"):
            torch.export.export(fulgurite.lower(model).run_passes(rescale), (x,))
        exported = torch.export.export(fulgurite.lower(model, (x,)).run_passes(rescale), (x,))
    assert exported.graph_signature.parameters == ("weight", "gain")
    expected = x @ model.weight.sign() * model.weight.abs().amax(0) * 3
    torch.testing.assert_close(reloaded(exported).module()(x), expected)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def exported_with(pipeline, function, x, **options):
    program = fulgurite.lower(Function(function)).run_passes(pipeline)
    return torch.export.export(program, (x,), **options)


def test_results_that_a_pass_has_merged_stay_separate_tensors():
    x = torch.randn(3)
    exported = exported_with("canonicalize,cse", lambda x: (x.sin(), x.sin(), x.clone()), x)
    assert [str(node.target) for node in calls_in(exported)].count("aten.sin.default") == 1
    results = exported.module()(x)
    torch.testing.assert_close(results, (x.sin(), x.sin(), x))
    assert len({y.data_ptr() for y in (*results, x)}) == 4


def test_a_buffer_that_is_assigned_gets_the_rewritten_value():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(3))

        def forward(self, x):
            self.total = self.total + x.sin()
            return x + 1

    shift = fulgurite.rewrite(aten("sin"))(lambda op, x: aten("add.Tensor")(x, 10))
    x = torch.randn(3)
    module = torch.export.export(fulgurite.lower(Counter()).run_passes(shift), (x,)).module()
    torch.testing.assert_close((module(x), module(x), module.total), (x + 1, x + 1, 2 * x + 20))


def test_default_alone_leaves_the_models_own_graph():
    attend = lambda x: F.scaled_dot_product_attention(x, x, x)
    exported = exported_with("default", attend, torch.randn(1, 2, 3, 4))
    assert names_in(exported) == {"aten.scaled_dot_product_attention.default"}


def test_what_cannot_be_expressed_is_named():
    x = torch.randn(3, requires_grad=True)
    cube = fulgurite.kernel_op("mine.cube", lambda x: x**3)(lambda x: x.type)
    use_cube = fulgurite.rewrite(aten("sin"), keeps_values=True)(lambda op, x: cube(x))
    with pytest.raises(fulgurite.Diagnostic, match=r"to_export\.py:\d+: .* express mine\.cube"):
        exported_with(use_cube, lambda x: x.sin(), x)
    with pytest.raises(fulgurite.Diagnostic, match=r"cannot express torch\.cond"):
        exported_with(use_cube, lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), x)
    with pytest.raises(Exception, match="has to run its own passes"):
        exported_with(use_cube, lambda x: x.sin(), x, strict=True)

    def straight_through(grad, out, x):
        return grad

    named = r"the gradient rule 'straight_through' for torch\.aten\.round"
    rule = fulgurite.gradient(aten("round"), scope="pipeline")(straight_through)
    with pytest.raises(fulgurite.Diagnostic, match=named):
        exported_with([rule, "default"], torch.round, x)
    fulgurite.gradient(aten("round"))(straight_through)
    with pytest.raises(fulgurite.Diagnostic, match=named):
        exported_with("default", torch.round, x)


class Loss(Function):
    def forward(self, x, labels):
        return self.function(x, labels=labels).loss


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["gpt2", "qwen2", "bert", "resnet"])
def test_real_model_goes_out_with_a_pass_and_comes_back(name):
    from benchmarks import workloads

    @fulgurite.rewrite(aten("nll_loss_forward"))
    def use_sum(op, scores, target, weight, reduction, ignored):
        return op.operator(scores, target, weight, 2, ignored) if reduction == 1 else None

    workload = workloads.WORKLOADS[name](False)
    model, (x, labels) = Loss(workload.model), map(torch.clone, workload.inputs.values())
    program = fulgurite.lower(copy.deepcopy(model)).run_passes([use_sum, "default"])
    exported = torch.export.export(program, (x, labels), dynamic_shapes=[{0: Dim.AUTO}] * 2)
    back = fulgurite.lower(reloaded(exported), fallback=False).run_passes("default")

    if len(x) > 1:
        x, labels = x[1:].clone(), labels[1:].clone()
    count = labels[:, 1:].numel() if name in ("gpt2", "qwen2") else labels.numel()
    actual, expected = back(x, labels) / count, model(x, labels)
    torch.testing.assert_close(actual, expected)
    actual.backward(), expected.backward()
    # Loading makes two parameters of a tied one, and the graph uses one of those.
    grads = {name: x.grad for name, x in back.named_parameters() if x.grad is not None}
    assert len(grads) == len(list(model.parameters()))
    expected = {name: model.get_parameter(name).grad for name in grads}
    torch.testing.assert_close(grads, expected, atol=1e-3, rtol=1e-2)


class Stops(nn.Module):
    def __init__(self):
        super().__init__()
        self.frozen = nn.Parameter(torch.randn(4), requires_grad=False)

    def forward(self, x, state):
        with torch.no_grad():
            scale = (x * self.frozen).abs().amax()
            state.add_(1)
        return (x - x.mean().detach()) * self.frozen * scale * state


def test_gradients_stop_also_for_what_required_none_at_the_export():
    model = Stops()
    program = fulgurite.lower(model).run_passes("canonicalize")
    exported = torch.export.export(program, (torch.randn(4), torch.zeros(4))).module()
    x, seen = torch.randn(4, requires_grad=True), []
    for each in (exported, model):
        y = each.requires_grad_()(x, state := torch.ones(4))
        seen.append((y, state, torch.autograd.grad(y.sum(), (x, each.frozen))))
    torch.testing.assert_close(*seen)


class Around(nn.Module):
    """It calls a function of its part, which a test replaces, under autocast if asked."""

    def __init__(self, part, autocast=False):
        super().__init__()
        self.part, self.autocast = part, autocast
        self.call = lambda x: part(x)

    def forward(self, x):
        with torch.autocast("cpu", enabled=self.autocast):
            return self.call(x)


@pytest.mark.parametrize("way", ["module", "function", "exported", "two models"])
def test_a_pass_finds_a_numbered_layer(way):
    @fulgurite.rewrite(aten("relu"), must_match=True)
    def soften(op, x):
        return aten("silu")(x) if op.module == ("model.1" if way == "two models" else "1") else None

    model, x = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), torch.randn(3, 4)
    head = nn.Linear(4, 4) if way == "two models" else nn.Identity()
    if way in ("function", "two models"):
        outer = Around(nn.Sequential(model, head))
        outer.call = fulgurite.lower(lambda x: head(model(x))).run_passes(soften)
    else:
        given = torch.export.export(model, (x,)) if way == "exported" else model
        outer = fulgurite.lower(given).run_passes(soften)
    for run in (outer, torch.export.export(outer, (x,)).module()):
        torch.testing.assert_close(run(x), head(model[2](F.silu(model[0](x)))))


def test_the_callers_autocast_does_not_reach_what_the_model_keeps_from_it(soften):
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)

    def f(x):
        y = layer(x)
        with torch.autocast("cpu", enabled=False):
            return y.float() @ layer.weight

    outer = Around(layer, autocast=True)
    outer.call = f
    wanted, outer.call = outer(x), fulgurite.lower(f).run_passes(soften)
    torch.testing.assert_close(torch.export.export(outer, (x,)).module()(x), wanted)
