"""Equal layers, and the iterations of a loop, become one function that host code calls."""

import copy
import math
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from parity.harness import DEVICES
from passes.stepping import assert_close, compile, gradients, peak_bytes, transformer
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulgurite
from fulgurite.analysis import cost_by_module, liveness_of
from fulgurite.dialects.text import format_module, parse_module
from fulgurite.ir import calls

UP_TO_FUSION = "outline-repeats,autodiff,decompose,canonicalize,rematerialize"
FLAT = [step for step in fulgurite.passes.Default().passes() if step.name != "outline-repeats"]


class Gated(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, 2 * width)
        self.down = nn.Linear(width, width, bias=False)

    def inner(self, x):
        a, b = self.up(self.norm(x)).chunk(2, -1)
        return self.down(a.sigmoid() * b.tanh())

    def forward(self, x):
        return x + 0.5 * self.inner(x)


def stack(kind=Gated, depth=7):
    return nn.Sequential(*(kind() for _ in range(depth)))


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.norm = nn.Linear(4, 16), nn.LayerNorm(16)

    def forward(self, steps):
        h = c = steps.new_zeros(steps.shape[1], 4)
        states = []
        for step in steps:
            i, f, g, o = self.norm(step + self.hidden(h)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            states.append(h := o.sigmoid() * c.tanh())
        return torch.stack(states)


def counts(program):
    """How often each repeated function is called."""
    return sorted(map(len, calls.repeated_calls(program.graphs[-1].ir).values()))


def leaf(*shape, device="cpu"):
    return torch.randn(shape, device=device, requires_grad=True)


def agrees(model, *inputs, pipeline="default", **options):
    program = compile(model, pipeline, **options)
    assert_close(gradients(program, *inputs), gradients(model, *inputs))
    return program


@pytest.fixture(scope="module")
def deep():
    torch.manual_seed(0)
    model, x = transformer(7), leaf(2, 16, 32)
    return model, x, agrees(model, x), agrees(model, x, pipeline=FLAT)


def test_host_code_calls_one_function_for_each_direction(deep):
    _, _, program, _ = deep
    assert counts(program) == [6, 6]
    code = program.graphs[0].executable.host_code
    assert code.count("def repeated_backward(") == 1
    assert code.count("= repeated_backward(symbols") == 6


def test_the_step_is_that_of_flat_code(deep):
    _, _, program, flat = deep
    ours, theirs = program.explain(), flat.explain()
    assert (ours.fusions, ours.saved_bytes) == (theirs.fusions, theirs.saved_bytes)
    assert (ours.library_calls, ours.fallbacks) == (theirs.library_calls, {})
    assert liveness_of(program.graphs[0].ir).peak_bytes <= liveness_of(flat.graphs[0].ir).peak_bytes


@pytest.mark.sweep
def test_each_layer_keeps_its_name(deep):
    _, x, program, flat = deep
    flops = [
        {k: v.flops for k, v in cost_by_module(p.graphs[0].ir).items()} for p in (program, flat)
    ]
    assert flops[0] == flops[1] and flops[0]["3.up"] > 0
    report = program.explain(measure=lambda: gradients(program, x), repeats=1)
    assert all(report.seconds_by_module[f"{layer}.up"] > 0 for layer in range(7))


@pytest.mark.sweep
def test_the_text_runs_and_keeps_the_names(deep):
    model, x, program, _ = deep
    module = parse_module(format_module(program.graphs[0].ir, locations=True))
    costs = cost_by_module(module)
    assert len({costs[f"{layer}.up"].flops for layer in range(7)}) == 1
    assert_close(fulgurite.Executable(module)(*example_arguments(program, x))[0], model(x))


def example_arguments(program, x):
    main = fulgurite.ir.functions.lookup(program.graphs[0].ir, "main")
    names = (a.get("torch.parameter") for a in fulgurite.ir.functions.argument_attributes(main))
    return [program.graphs[0].weights[name.data] if name else x for name in names]


@pytest.mark.parametrize("device", DEVICES)
def test_a_loop_sums_the_gradients_of_its_weights(device):
    model, x = Cell().to(device), leaf(8, 3, 16, device=device)
    program = agrees(model, x)
    assert counts(program) == [5, 5]
    with torch.no_grad():
        assert_close(program(x), model(x))
    assert len(counts(program)) == 1


def test_a_pass_of_the_users_sees_every_layer():
    seen = Counter()

    @fulgurite.module_pass
    def count(module):
        seen.update(op.module for op in module.walk() if op.name.startswith("torch.aten.linear"))

    model = stack()
    program = agrees(model, leaf(4, 8), pipeline=["outline-repeats,autodiff", count])
    assert {f"{layer}.up" for layer in range(7)} <= seen.keys()
    assert counts(program) == []


@pytest.mark.sweep
def test_sizes_that_change_and_second_derivatives():
    model = stack()
    program = agrees(model, x := leaf(4, 8), dynamic=True)
    assert counts(program)

    def penalty(f, x):
        (slope,) = torch.autograd.grad(f(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(model.parameters()))

    assert_close(penalty(program, x := leaf(5, 8)), penalty(model, x))
    assert len(program.graphs) == 1


class Scaled(Gated):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(8))

    def forward(self, x):
        return x + 0.5 * self.inner(
            x * (self.scale * 1.0)
        )  # Eager saves the product, not the scale.


class WithFloats(Gated):
    def forward(self, x):
        return x + self.inner(x) * self.norm.eps**0.1 / math.pi


def test_floats_of_layers_are_no_symbols_until_they_change():
    model = stack(WithFloats)
    program = agrees(model, leaf(4, 8), pipeline="outline-repeats", dynamic=True)
    assert counts(program) == [6]
    for eps, rows, compilations in (1e-5, 5, 1), (0.1, 5, 2):
        model[3].norm.eps = eps
        assert_close(gradients(program, x := leaf(rows, 8)), gradients(model, x))
        assert len(program.graphs) == compilations


def test_a_write_to_a_weight_before_backward_is_as_in_eager():
    def step(model, call, write):
        y = call(x)
        write(model[3])
        return torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])

    model, x = stack(Scaled), leaf(4, 8)
    twin, program = copy.deepcopy(model), compile(model, UP_TO_FUSION)
    hidden = lambda layer: layer.scale.data.mul_(3)
    assert_close(step(model, program, hidden), step(twin, twin, hidden))
    assert counts(program)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        step(model, program, lambda layer: layer.norm.weight.detach().mul_(3))


class Checkpointed(Gated):
    def forward(self, x):
        return checkpoint(
            lambda x: x + F.dropout(self.inner(x), 0.3, self.training), x, use_reentrant=False
        )


@pytest.mark.sweep
def test_checkpoints_repeat_the_same_dropout():
    model, x = stack(Checkpointed, 6), leaf(4, 8)
    program = compile(model)
    assert_close(gradients(program, x), gradients(compile(model, FLAT), x))
    assert counts(program) == [5, 5]
    assert program.explain().saved_bytes <= 6 * 4 * 8 * 4


class Branching(nn.Module):
    """Two streams that mix in one direction, and each give a result."""

    def __init__(self):
        super().__init__()
        self.first, self.second = stack(), stack()

    def forward(self, x, y):
        for first, second in zip(self.first, self.second, strict=True):
            x, y = first(x), second(y) + x
        return x * 2, y * 2


def test_what_a_result_does_not_depend_on_gets_no_gradient():
    model = Branching()
    compile(model, "outline-repeats,autodiff")(leaf(4, 8), leaf(4, 8))[0].sum().backward()
    assert all(p.grad is not None for p in model.first.parameters())
    assert all(p.grad is None for p in model.second.parameters())


class Biased(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.bias = stack(), nn.Parameter(torch.randn(8))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) * self.bias.sigmoid()
        return x


@pytest.mark.sweep
def test_what_every_layer_computes_from_one_weight_is_computed_once():
    program = agrees(Biased(), leaf(4, 8))
    reference = next(f for f in program.ir.ops if "torch.reference" in f.attributes)
    assert counts(program) and format_module(reference).count("sigmoid") == 1


class Peaks(Gated):
    def forward(self, pair):
        waves, peak = pair
        new = self.inner(torch.where(waves == peak, waves, -waves)).sin()
        return new, new.amax(-1, keepdim=True)


def test_a_value_that_is_compared_across_layers_is_evaluated_once():
    layers = stack(Peaks)
    program = compile(lambda x: layers((x, x.amax(-1, keepdim=True)))[0], UP_TO_FUSION)
    x = leaf(4, 8)
    assert_close(program(x), layers((x, x.amax(-1, keepdim=True)))[0])
    assert "torch.pin" in str(program.graphs[0].ir)


@pytest.mark.sweep
def test_a_cotangent_with_repeated_elements_is_not_taken_for_every_call():
    class Whole(Gated):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    class Summed(nn.Sequential):
        def forward(self, x):
            return super().forward(x).sum(-1)

    assert counts(agrees(Summed(*stack(Whole, 6)), leaf(4, 8))) == [6, 6]


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"check": True}, {"pipeline": "default{budget=0.6}"}])
def test_checks_and_budgets(options):
    model, x = transformer(7), leaf(2, 16, 32)
    program = fulgurite.lower(model).run_passes(**{"pipeline": "default"} | options)
    assert_close(gradients(program, x), gradients(model, x))
    assert bool(counts(program)) == ("check" in options)


def twice(x, y, w):
    z = ((x * 0.5 + y).tanh() @ w).sin() + x
    return z, z


def turned(x, y, w):
    z = (((x * 0.5).tanh() @ w).sin() * 0.5 + y).t()
    return z, (z[:1] * 0.3).expand_as(z)


@pytest.mark.sweep
@pytest.mark.parametrize("body", [twice, turned])
def test_a_call_overwrites_nothing_that_is_read_again(body):
    def run(x):
        y = x
        for w in weights:
            x, y = body(x, y, w)
        return x * 2 + y

    weights, x = [(torch.randn(128, 128) / 16).requires_grad_() for _ in range(7)], leaf(128, 128)
    y, want = (program := compile(run))(x), gradients(run, x, leaves=weights)
    for _ in range(2):
        assert_close(torch.autograd.grad(y.sin().sum(), [*weights, x], retain_graph=True), want)
    assert counts(program) == [6, 6]


@pytest.mark.cuda
@pytest.mark.sweep
def test_cuda_graphs_record_every_layer():
    model, x = stack().cuda(), leaf(4, 8, device="cuda")
    program = compile(model, "default,cuda-graphs")
    for _ in range(3):
        assert_close(gradients(program, x), gradients(model, x))
    assert [bool(each.replays) for each in program.explain().cuda_graphs] == [True, True]


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(16, 48) for _ in range(7))

    def forward(self, x):
        hidden = torch.ones(64, 64, dtype=torch.bool, device=x.device).triu(1)
        for layer in self.layers:
            q, k, v = layer(F.layer_norm(x, (16,))).chunk(3, -1)
            scores = (q @ k.mT / 4).masked_fill(hidden, -torch.inf)
            x = x + (scores.softmax(-1) @ v).tanh()
        return x


@pytest.mark.sweep
def test_a_tile_computes_the_mask_that_the_layers_share():
    model, x = Masked(), leaf(2, 64, 16)
    program = agrees(model, x)
    (backward,) = (f for f in calls.repeated_calls(program.ir) if "backward" in f.sym_name.data)
    assert not any(arg.type.shape[-2:] == (64, 64) for arg in backward.args)


@pytest.mark.sweep
def test_each_call_lets_go_of_what_it_has_read(deep):
    _, x, program, flat = deep
    assert peak_bytes(program, x) <= peak_bytes(flat, x)
