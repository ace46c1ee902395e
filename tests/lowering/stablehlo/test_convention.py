"""What an export takes, gives, states and refuses. XLA runs it, since that compiles quickly."""

import math
import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from ir_opt.commands import opt
from lowering.stablehlo.running import WithSeed, on_xla, run
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fulgurite
from fulgurite import Diagnostic, aten, prim, to_stablehlo

pytestmark = pytest.mark.one_torch


def outcome(exported, cotangents=(), seed=0, **inputs):
    given = {("input", name): x for name, x in inputs.items()} | {("seed", "seed"): seed}
    given |= {("cotangent", name): x for name, x in dict(cotangents).items()}
    return run(exported, on_xla(exported), given)


def lowered(function, passes=(), dynamic=None, **inputs):
    return fulgurite.lower(function, kwargs=inputs, dynamic=dynamic).run_passes(passes)


class Tangled(nn.Module):
    """Several autograd nodes, a returned view, writes, a checkpoint and dropout."""

    def __init__(self):
        super().__init__()
        self.fc, self.idle = nn.Linear(4, 4), nn.Parameter(torch.ones(4))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x, state):
        hidden = checkpoint(torch.sin, self.fc(x), use_reentrant=False)
        self.total += hidden.detach().sum(0) * self.idle.detach()
        state.mul_(hidden[0])
        dropped = F.dropout(hidden, 0.25)
        return dropped, dropped[1:], hidden.amax() + state.sum()


@pytest.mark.parametrize("passes", ["autodiff", "default"])
def test_writes_views_and_several_results(passes):
    model, x, start = Tangled(), *(torch.randn(n, requires_grad=True) for n in ((3, 4), 4))
    exported = to_stablehlo(lowered(model, passes, x=x, state=start * 1))
    cotangents = {"0": torch.randn(3, 4), "1": torch.randn(2, 4), "2": 2.0, "state": torch.randn(4)}
    found = outcome(exported, cotangents, 5, x=x, state=start)

    with WithSeed(5):
        results = model(x, state := start * 1)
    torch.autograd.backward((*results, state), list(map(torch.as_tensor, cotangents.values())))
    # `+=` also assigns to the attribute, and what the model's Python stores is a result.
    expected = {("result", str(i)): y for i, y in enumerate((*results, model.total))}
    expected |= {("updated", "total"): model.total, ("updated", "state"): state}
    primals = {"x": x, "state": start, **dict(model.fc.named_parameters("fc"))}
    expected |= {("gradient", name): primal.grad for name, primal in primals.items()}
    roles = ("result", "updated", "gradient")
    assert_close({key: y for key, y in found.items() if key[0] in roles}, expected)


def test_vjp_is_one_function_that_names_its_cotangents_and_gradients():
    model, x = nn.Linear(3, 2), torch.randn(5, 3)
    module = lowered(lambda x: (x.argmax(), model(x).tanh()), dynamic=True, x=x).ir
    fulgurite.run_pipeline(module, "vjp")
    exported = to_stablehlo(fulgurite.parse_module(fulgurite.format_module(module)))
    x, cotangent = torch.randn(7, 3), torch.randn(7, 2)
    given = {("parameter", name): weight for name, weight in model.named_parameters()}
    found = run(
        exported, on_xla(exported), given | {("input", "x"): x, ("cotangent", "1"): cotangent}
    )
    model(x).tanh().backward(cotangent)
    assert list(exported.signature["functions"]) == ["main"]
    assert_close(found["gradient", "weight"], model.weight.grad)


def test_a_branch_on_a_size_is_an_assumption():
    program = lowered(lambda x: x + 1 if len(x) % 3 == 1 else x - 1, dynamic=True, x=torch.ones(4))
    module = fulgurite.parse_module(str(program))
    assert to_stablehlo(module).signature["assumptions"] == ["ge(s0, 2)", "eq(mod(s0, 3), 1)"]
    assert "tensor<7xf32>" in to_stablehlo(module, sizes={"s0": 7}).text
    for sizes, message in (
        ({"s0": 6}, r"break the assumption eq\(mod\(s0, 3\), 1\)"),
        ({"s0": 1}, "s0 must be a whole number of at least 2"),
        ({"s1": 4}, "no symbol s1"),
    ):
        with pytest.raises(Diagnostic, match=message):
            to_stablehlo(module, sizes=sizes)


def test_numbers_that_change_are_inputs():
    def scaled(x, count, rate):
        return x * x * (count // 4 + rate)

    x = torch.randn(3, requires_grad=True)
    exported = to_stablehlo(lowered(scaled, "autodiff", True, x=x, count=5, rate=0.5))
    inputs = exported.signature["functions"]["forward"]["inputs"]
    assert {x["name"]: x.get("example") for x in inputs} == {"x": None, "n0": 5, "rate": 0.5}
    found = outcome(exported, {"0": torch.ones(3)}, x=x, n0=-9, rate=0.25)
    assert_close(found["gradient", "x"], 2 * x.detach() * -2.75)


def test_bad_index_shows_as_nan():
    def lookups(x, index):
        return x[index], x.index_add(0, index, x[:2])

    x = torch.ones(3)
    exported = to_stablehlo(lowered(lookups, x=x, index=torch.tensor([0, 1])))
    found = outcome(exported, x=x, index=torch.tensor([0, 3]))
    assert_close(found["result", "0"], torch.tensor([1, math.nan]), equal_nan=True)
    assert_close(found["result", "1"], torch.tensor([2, 1, math.nan]), equal_nan=True)


def test_random_ops_keep_their_distributions():
    def sample(x):
        made = (torch.rand_like(x), torch.rand_like(x), torch.randn_like(x), x.bernoulli())
        more = (x.clone().uniform_(2, 4), x.clone().normal_(1, 2), torch.randint(3, 7, x.shape))
        return torch.stack([*made, *more, torch.rand(x.shape, dtype=torch.bfloat16)])

    x = torch.full((20000,), 0.3)
    exported, expected = to_stablehlo(lowered(sample, x=x)), sample(x)
    first, second = (outcome(exported, seed=seed, x=x)["result", "0"] for seed in (0, 1))
    assert_close(torch.std_mean(first, 1), torch.std_mean(expected, 1), rtol=0, atol=0.06)
    assert_close(torch.cat((first, second)).corrcoef(), torch.eye(16), rtol=0, atol=0.04)
    assert first[-1].max() < 1


def test_what_users_add_is_exported():
    root = prim.pointwise_op("root", "", lambda x: x ** (1 / 3), spellings={"stablehlo": "cbrt"})
    twice = prim.pointwise_op("twice", "", lambda x: 2 * x, expansion=lambda x: x + x)

    @fulgurite.rewrite(aten("linear"))
    def change(op, x, weight, bias):
        doubled = fulgurite.derive(lambda weight: weight.t() * 2, weight)
        return root(twice(aten("mm")(x, doubled))) + fulgurite.constant(torch.tensor([1.0, 2.0]))

    model, x = nn.Linear(3, 2).requires_grad_(False), torch.randn(4, 3)
    found = outcome(to_stablehlo(lowered(model, change, input=x)), input=x)["result", "0"]
    assert_close((found - torch.tensor([1, 2])) ** 3, 4 * x @ model.weight.t())


def test_chunked_loss():
    def loss(x, weight, bias, target):
        return F.cross_entropy(F.linear(x, weight, bias), target, ignore_index=0) * 3

    tensors = {"x": (600, 8), "weight": (4096, 8), "bias": (4096,)}
    tensors = {name: torch.randn(shape, requires_grad=True) for name, shape in tensors.items()}
    target = torch.randint(5, (600,))
    program = lowered(loss, "chunk-loss,autodiff,decompose", **tensors, target=target)
    assert "@chunk" in str(program)
    found = outcome(to_stablehlo(program), {"0": 1.0}, **tensors, target=target)
    (expected := loss(**tensors, target=target)).backward()
    assert_close(found["result", "0"], expected)
    assert_close(
        {x: found["gradient", x] for x in tensors}, {k: x.grad for k, x in tensors.items()}
    )


def test_each_op_that_cannot_be_exported_is_named_with_its_line():
    def function(x):
        y = torch.lgamma(x)
        z = torch.fft.rfft(x).abs()
        return y, z, F.softplus(x) + x.mvlgamma(1)

    with pytest.raises(Diagnostic) as raised:
        to_stablehlo(lowered(function, x=torch.ones(4)))
    first = function.__code__.co_firstlineno
    found = re.findall(
        r"test_convention.py:(\d+): error: cannot export torch.aten.(\w+)", str(raised.value)
    )
    assert {(int(line) - first, name) for line, name in found} >= {
        (1, "lgamma"),
        (2, "_fft_r2c"),
        (3, "mvlgamma"),
    }


def test_what_is_no_single_graph_is_refused():
    def broken(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    (program := fulgurite.lower(broken))(torch.ones(2))
    with pytest.raises(Diagnostic, match="graph break"):
        to_stablehlo(program)
    with pytest.raises(ValueError, match="nothing is captured"):
        to_stablehlo(fulgurite.lower(broken))
    with pytest.raises(TypeError, match="got Linear"):
        to_stablehlo(nn.Linear(2, 2))


CUDA = """
!t = !torch.tensor<[2, 2, 8, 8], f32, "cuda:0">
!rows = !torch.tensor<[2, 2, 32], f32, "cuda:0">
!state = !torch.tensor<[], i64, "cuda:0">
func.func @main(%q: !t) -> !t {
  %0, %1, %2, %3 = torch.aten._scaled_dot_product_efficient_attention.default(%q, %q, %q, none, true, dropout_p = P) : !t, !rows, !state, !state
  func.return %0 : !t
}
"""  # noqa: E501


def test_program_of_another_device():
    exported, q = (
        to_stablehlo(fulgurite.parse_module(CUDA.replace("= P", "= 0.0"))),
        torch.randn(2, 2, 8, 8),
    )
    assert_close(outcome(exported, q=q)["result", "0"], F.scaled_dot_product_attention(q, q, q))
    status, out, err = opt(CUDA.replace("= P", "= 0.5"), "--emit", "stablehlo")
    assert (status, out) == (1, "") and re.search(r":6:\d+: error: cannot export .* dropout", err)


def test_options_of_ir_opt():
    text = str(lowered(lambda x: x.exp(), dynamic=True, x=torch.ones(3, requires_grad=True)))
    options = ("-p", "autodiff", "--emit", "stablehlo", "--size", "s0=5", "--entry")
    out = opt(text, *options, "backward", "--print-debuginfo").out
    assert re.findall(r"func @(\w+)", out) == ["main"] and "?" not in out and "loc(" in out
    assert "did you mean backward?" in opt(text, *options, "backwards").err


def test_training_with_iree(capsys):
    runpy.run_path(
        str(Path(__file__).parents[3] / "examples/train_with_iree.py"), run_name="__main__"
    )
    assert capsys.readouterr().out.count("IREE") == 3


def test_a_parameter_that_no_module_holds_is_among_the_weights():
    gain = nn.Parameter(torch.randn(4))
    exported = fulgurite.to_stablehlo(fulgurite.lower(lambda x: x * gain, (torch.ones(4),)))
    ports = exported.signature["functions"]["main"]["inputs"]
    (name,) = (port["name"] for port in ports if port["role"] == "parameter")
    assert exported.weights[name] is gain


@torch.no_grad()
def test_no_weight_goes_out_that_has_changed_since_a_pass_read_it():
    @fulgurite.rewrite("linear", keeps_values=True)
    def drop_zero_bias(op, x, weight, bias):
        if bias is not None and not fulgurite.argument_of(bias).tensor.any():
            return op.operator(x, weight)

    layer = nn.Linear(4, 4)
    layer.bias.zero_()
    program = fulgurite.lower(layer, (torch.ones(4),)).run_passes(drop_zero_bias)
    layer.weight.neg_()
    assert "stablehlo.add" not in fulgurite.to_stablehlo(program).text
    layer.bias.fill_(1)
    with pytest.raises(fulgurite.Diagnostic, match="bias has changed after a pass read"):
        fulgurite.to_stablehlo(program)


@pytest.mark.parametrize("between", ["", "decompose,"])
def test_backward_repeats_the_draws_of_forward(between):
    def noisy(x):
        return torch.randn_like(x) * x * F.dropout(x, 0.5), torch.rand_like(x) * x * x

    x = torch.ones(64, requires_grad=True)
    f = lambda x: checkpoint(noisy, x, use_reentrant=False)
    program = lowered(f, f"autodiff,{between}rematerialize", x=x)
    assert "set_generator" in str(program)
    cotangents = dict.fromkeys("01", torch.ones(64))
    found = outcome(to_stablehlo(program), cotangents, seed=3, x=x)
    assert_close(found["gradient", "x"], 2 * (found["result", "0"] + found["result", "1"]))


@pytest.mark.parametrize(("mode", "scale"), [("nearest", 2.15), ("nearest", 1.1), ("bicubic", 1.1)])
def test_a_scale_that_atens_kernels_disagree_about_is_refused(mode, scale):
    f = lambda x: F.interpolate(x, scale_factor=scale, mode=mode)
    with pytest.raises(Diagnostic, match=f"a scale of {scale} here; give a size"):
        to_stablehlo(lowered(f, x=torch.ones(1, 1, 5, 5)))


def test_such_a_scale_is_refused_for_the_symbolic_sizes_at_which_they_disagree():
    x = torch.ones(1, 1, 12)
    torch._dynamo.mark_dynamic(x, 2)
    program = fulgurite.lower(lambda x: F.interpolate(x, scale_factor=1.1), (x,))
    assert "tensor<1x1x22xf32>" in to_stablehlo(program, sizes={"s0": 20}).text
    with pytest.raises(Diagnostic, match=r"assum|a scale of 1\.1"):
        to_stablehlo(program, sizes={"s0": 5})
    assert any(x.startswith("ne(") for x in to_stablehlo(program).signature["assumptions"])
