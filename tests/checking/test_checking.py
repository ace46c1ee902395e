import inspect
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from ir_opt.commands import opt
from torch import nn

import fulgurite
from fulgurite import CheckFailed, aten, prim
from fulgurite.checking.inputs import make_arguments

# Without a target no kernel is built, which saves seconds.
UNLOWERED = "canonicalize,autodiff,decompose,cse,rematerialize,fuse"


def model(x, weight):
    first = torch.add(x, x, alpha=1)
    hidden = F.dropout(first @ weight, 0.5)
    second = torch.add(hidden, x, alpha=2)  # scaled
    third = torch.tanh(second)  # tanh
    return torch.add(third, x, alpha=1)


def line_of(comment):
    lines, start = inspect.getsourcelines(model)
    return start + next(at for at, line in enumerate(lines) if line.endswith(f"# {comment}\n"))


def failure(pipeline, dtype=torch.float32):
    inputs = [(torch.randn(16, 16, dtype=dtype) / 4).requires_grad_() for _ in "xw"]
    with pytest.raises(CheckFailed) as caught:
        fulgurite.lower(model, inputs).run_passes(pipeline, check=True)
    return caught.value


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_names_the_pass_and_the_one_wrong_line(dtype):
    @fulgurite.rewrite(aten("add.Tensor"))
    def forgets_alpha(op, a, b, alpha):
        return (a.to(torch.float32) + b.to(torch.float32)).to(dtype)

    error = failure(["canonicalize", forgets_alpha, UNLOWERED], dtype)
    assert error.message.startswith("pass 'forgets-alpha' changed result 0: at [")
    assert error.place[:2] == (__file__, line_of("scaled"))


def test_sees_an_error_of_one_part_in_a_thousand():
    slightly_off = fulgurite.rewrite(aten("tanh"))(lambda op, x: prim.tanh(x) * 1.001)
    assert failure(slightly_off).place.line == line_of("tanh")


def test_sees_a_rewrite_that_changes_only_the_gradient():
    @fulgurite.rewrite(aten("tanh"))
    def straight_through(op, x):
        return x + aten("detach")(prim.tanh(x) - x)

    error = failure(straight_through)
    assert "changed the gradient of" in error.message
    assert error.place.line == line_of("tanh")


def test_sees_a_wrong_gradient_rule():
    fulgurite.gradient(aten("tanh"))(lambda grad, out, x: grad * (1 - out))
    error = failure(UNLOWERED)
    assert error.message.startswith("pass 'autodiff' changed the gradient of")
    assert error.place.line == line_of("tanh")


def test_sees_a_stage_that_cannot_run():
    broken = fulgurite.kernel_op("test.broken", lambda x: 1 / 0)(lambda x: x.type)
    error = failure(fulgurite.rewrite(aten("tanh"))(lambda op, x: broken(x)))
    assert "made the module fail: ZeroDivisionError" in error.message
    assert error.place.line == line_of("tanh")


def test_sees_a_wrong_write():
    wrong = fulgurite.rewrite(aten("cos"))(lambda op, x: prim.sin(x))
    program = fulgurite.lower(lambda x, y: x.copy_(y.cos()).numel(), torch.randn(2, 4).unbind())
    with pytest.raises(CheckFailed, match="changed what is written to"):
        program.run_passes(wrong, check=True)


def test_says_so_when_backward_cannot_run():
    module = fulgurite.parse_module("""
        !g = !torch.tensor<[4], f32, "cpu", grad>
        func.func @main(%a: !g, %x: !g) -> !g {
          %0 = torch.aten.igamma.default(%a, %x) : !g
          func.return %0 : !g
        }""")
    with pytest.warns(UserWarning, match="gradients go unchecked"):
        fulgurite.Checker(module, [torch.rand(4), torch.rand(4)])


def test_leaves_the_callers_state_alone():
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.ReLU(inplace=True))
    x, calls = torch.randn(8, 4, requires_grad=True), []
    net[0].weight.register_hook(calls.append)
    x.grad = torch.ones_like(x)
    watched = [x, x.grad, *net.state_dict().values()]
    snapshot = lambda: [(t.tolist(), t._version) for t in (*watched, torch.get_rng_state())]
    before = snapshot()
    fulgurite.lower(net, (x,)).run_passes(UNLOWERED, check=True)
    assert snapshot() == before
    assert not calls and net[0].weight.grad is None and torch.is_grad_enabled()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_works_in_any_grad_mode(mode):
    net, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4)
    with mode():
        torch.testing.assert_close(
            fulgurite.lower(net).run_passes(UNLOWERED, check=True)(x), net(x)
        )


def conv_net():
    # The gradient of a bias before a batch norm is nothing but rounding.
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 2, 3)
    return nn.Sequential(*layers), torch.randn(4, 3, 16, 16)


def transformer():
    return nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(4, 8, 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [conv_net, transformer])
def test_no_false_alarm(make, dtype):
    net, x = (each.to(dtype) for each in make())
    program = fulgurite.lower(net, (x,)).run_passes(UNLOWERED, check=True)
    assert "fusion.region" in str(program)


def test_relu_that_flips_on_rounding_is_no_alarm():
    reassociate = fulgurite.rewrite(aten("div.Tensor"))(lambda op, x, k: x * (1 / k))
    x = torch.randn(256, requires_grad=True)
    tie = x.detach() / 3
    assert (x * (1 / 3) > tie).any()
    fulgurite.lower(lambda x, tie: (x / 3 - tie).relu(), (x, tie)).run_passes(
        reassociate, check=True
    )


def indexing(table, ids, labels, columns, rows):
    hidden = F.embedding(ids.t().long(), table)
    shifted = F.pad(labels, (0, 1), value=-100)[..., 1:].reshape(-1)
    loss = F.cross_entropy(hidden.reshape(-1, 5), shifted)
    return loss + table.gather(1, columns).sum() + table[rows, rows].sum()


@pytest.mark.parametrize("stage", ["", UNLOWERED])
def test_made_up_indices_are_valid_and_varied(stage):
    zeros = lambda *shape: torch.zeros(shape, dtype=torch.int64)
    table = torch.randn(7, 5, requires_grad=True)
    inputs = table, zeros(9, 8).int(), zeros(8, 9), zeros(7, 20), zeros(40)
    module = fulgurite.lower(indexing, inputs).run_passes(stage).ir
    arguments = make_arguments(module)
    fulgurite.Executable(module)(*arguments)[0].backward()
    largest = {tuple(x.shape): x.max().item() for x in arguments if not x.is_floating_point()}
    assert (largest[9, 8], largest[8, 9], largest[7, 20]) == (6, 4, 4)


def test_made_up_floats_are_in_their_domain():
    net = nn.Sequential(nn.BatchNorm1d(32), *(nn.Linear(32, 32) for _ in range(12))).eval()
    module = fulgurite.lower(lambda x, p: net(x) + p.log(), torch.rand(2, 8, 32).unbind()).ir
    assert fulgurite.Executable(module)(*make_arguments(module))[0].abs().max() < 1e3


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda op, x: x, "what shares memory with result 1 from nothing to result 0"),
        (lambda op, x: op.operator(x, (1, 2)), r"strides of result 0 from \[3, 1\] to \[1, 2\]"),
    ],
)
def test_aliasing_and_strides_are_compared(replacement, message):
    @fulgurite.module_pass
    def careless(module):
        for op in fulgurite.ops(module, "torch.result"):
            with fulgurite.Builder.before(op):
                fulgurite.replace(op, replacement(op, op.arguments[0]))

    program = fulgurite.lower(lambda x: (x + 1, x + 1), (torch.ones(2, 3),))
    with pytest.raises(fulgurite.CheckFailed, match=message):
        program.run_passes(["cse", careless], check=True)


@fulgurite.pattern(lambda x: x.tanh(), changes_values=True)
def coarse_tanh(x):
    y = x.tanh()
    return y + ((y * 16).round() / 16 - y).detach()


def test_checking_goes_on_from_a_lossy_pass():
    inputs = [(torch.randn(16, 16) / 4).requires_grad_() for _ in "xw"]
    program = fulgurite.lower(lambda x, w: (x @ w).tanh() @ w, inputs)
    moved = program.run_passes([coarse_tanh, UNLOWERED], check=True).explain().remarks[:2]
    exact, coarse = program(*inputs), program.run_passes(coarse_tanh)(*inputs)
    worst = ((exact - coarse).abs() / (exact.abs() + exact.abs().median())).max()
    assert moved[0].by == "coarse-tanh" and moved[0].message.endswith(f"and {worst:.2g} at worst")
    assert moved[1].message.startswith("moved the gradient of")
    slightly_off = fulgurite.rewrite(aten("tanh"))(lambda op, x: prim.tanh(x) * 1.02)
    assert failure([coarse_tanh, slightly_off]).message.startswith("pass '<lambda>' changed")


def test_a_lossy_pass_has_to_keep_aliasing():
    @fulgurite.module_pass(changes_values=True)
    def careless(module):
        for op in fulgurite.ops(module, "torch.result"):
            fulgurite.replace(op, op.arguments[0])

    program = fulgurite.lower(lambda x: (x + 1, x + 1), (torch.ones(2, 3),))
    with pytest.raises(CheckFailed, match="what shares memory with result 1"):
        program.run_passes(["cse", careless], check=True)


def test_a_gradient_rule_can_be_lossy():
    def straight_through(grad, out, x):
        return grad

    rule = fulgurite.gradient("round", scope="pipeline", changes_values=True)(straight_through)
    program = fulgurite.lower(torch.round, (torch.randn(8, requires_grad=True),))
    (said,) = program.run_passes([rule, "autodiff"], check=True).explain().remarks
    assert said.message.startswith("moved the gradient of")
    with pytest.raises(ValueError, match="only a pass can declare"):
        fulgurite.gradient("round", changes_values=True)
    with pytest.raises(TypeError, match="cannot declare both"):
        fulgurite.module_pass(keeps_values=True, changes_values=True)(straight_through)


def test_example_of_a_lossy_pass(capsys):
    path = Path(__file__).parents[2] / "examples/check_lossy_pass.py"
    example = runpy.run_path(str(path))
    example["main"]()
    assert "pass 'wrong-gelu' changed result 0" in capsys.readouterr().out
    text = str(fulgurite.lower(nn.Linear(8, 8), (torch.randn(2, 8),)))
    status, _, err = opt(text, "--load", path, "-p", "fake-quantize,autodiff", "--check")
    assert status == 0 and "note: pass 'fake-quantize' moved result 0" in err
