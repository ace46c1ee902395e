import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fulgurite
from fulgurite import PassFailed, aten, prim

TEXT = """!g = !torch.tensor<[s0, 4], f32, "cpu", grad>
!w = !torch.tensor<[4, 4], f32, "cpu">
func.func @main(%x: !g, %w: !w) -> !g {
  %0 = torch.aten.tanh.default(%x) : !g
  func.return %0 : !g
}
"""


def emitted(function, *extra):
    """The module, and what `function(x, w, *extra)` gives in front of its only op."""
    module = fulgurite.parse_module(TEXT, "in.mlir")
    (op,) = fulgurite.ops(module)
    with fulgurite.Builder.before(op):
        return module, fulgurite.emit(function, *map(fulgurite.Value, op.parent.args), *extra)


def spelling(module):
    ops = [op for op in fulgurite.ops(module) if "aten" in op.name and "tanh" not in op.name]
    return [(op.name, op.literals, op.result_types) for op in ops]


def in_place(x, w):
    y = x * 2
    y[:, 1] += w[0, 0]
    return y.relu_()


def partly_without_grad(x, w):
    with torch.no_grad():
        scale = x.abs().amax()
    return x / scale + x.detach() + x.data


def under_autocast(x, w):
    with torch.autocast("cpu"):
        return (x @ w).float()


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: F.dropout(F.linear(x, w, w[0]), 0.0).clip(0, 1),
        lambda x, w: x * torch.tensor([1, 2, 3, 4]) / x.shape[0] + x[x.shape[0] - 1, :],
        in_place,
        partly_without_grad,
        under_autocast,
    ],
)
def test_ops_are_those_of_capture_and_compute_eagers_values(function):
    module, y = emitted(function)
    x, w = torch.randn(5, 4, requires_grad=True), torch.randn(4, 4)
    torch._dynamo.mark_dynamic(x, 0)
    assert spelling(module) == spelling(fulgurite.lower(function, (x, w)).ir)
    fulgurite.replace(next(fulgurite.ops(module, "tanh")), y)
    fulgurite.run_pipeline(module, "autodiff")
    (got,), wanted = fulgurite.Executable(module)(x, w), function(x, w)
    torch.testing.assert_close(got, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, wanted)))


def test_results_keep_their_structure():
    def function(x, w, options):
        return {"same": x, "parts": [w * options["k"], None], "shape": x.shape}

    with torch.inference_mode(), torch.autocast("cpu"):
        module, results = emitted(function, {"k": 2})
    x = next(fulgurite.ops(module, "tanh")).arguments[0]
    (scaled, nothing), shape = results["parts"], results["shape"]
    assert (results["same"], nothing, shape) == (x, None, x.shape)
    assert not scaled.grad and fulgurite.producer(scaled).arguments[1] == 2


def test_a_question_about_a_size_becomes_a_guard():
    module, _ = emitted(lambda x, w: x.sin() if x.shape[0] > 8 else x.cos())
    assert "gt(s0, 8)" in fulgurite.format_module(module)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: -grad)


class Rounded(Reversed):
    forward = staticmethod(lambda ctx, x: x.round())


REAL, WEIGHT = torch.arange(4.0), torch.nn.Parameter(torch.ones(4), requires_grad=False)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, w: x * w.max().item(), "needs the data in a tensor"),
        (lambda x, w: x if w.sum() > 0 else -x, "needs the data in a tensor"),
        (lambda x, w: x[x > 0], "needs the data in a tensor"),
        (lambda x, w: x.add_(1), "writes to a tensor that it has not made"),
        (lambda x, w: w[0].zero_(), "writes to a tensor that it has not made"),
        (lambda x, w: REAL.add_(w[0]), "writes to a tensor that it has not made"),
        (lambda x, w: x * WEIGHT, "cannot be a constant"),
        (lambda x, w: Reversed.apply(x), "autograd.Function"),
        (lambda x, w: Rounded.apply(x) * 2, "autograd.Function"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(PassFailed, match=f"cannot trace <lambda>: .*{message}") as caught:
        emitted(function)
    assert caught.value.place[:2] == (__file__, function.__code__.co_firstlineno)


def test_a_tensor_that_it_closes_over_becomes_a_constant():
    module, y = emitted(lambda x, w: x * REAL + REAL[1:].sum())
    fulgurite.replace(next(fulgurite.ops(module, "tanh")), y)
    x = torch.randn(5, 4, requires_grad=True)
    torch.testing.assert_close(fulgurite.Executable(module)(x, x.detach()[1:])[0], x * REAL + 6)
    assert len([*fulgurite.ops(module, "torch.literal")]) == 1


def test_a_float_that_changes_stays_symbolic_also_inside_of_a_checkpoint():
    @fulgurite.rewrite(aten("mul.Tensor"), keeps_values=True)
    def as_division(op, x, k):
        return fulgurite.emit(lambda x, k: x / (1 / k), x, k)

    def model(x, k):
        return checkpoint(lambda x: (x * k).sin(), x * k, use_reentrant=False)

    program = fulgurite.lower(model, dynamic=True).run_passes(as_division)
    for k in (0.5, 3.0):
        x = torch.randn(4, requires_grad=True)
        torch.testing.assert_close(program(x, k), model(x, k))
    assert len(program.graphs) == 1 and "aten.mul" not in str(program)


def test_a_users_own_ops_can_be_called():
    cube = fulgurite.kernel_op("emitted.cube", lambda x: x**3)(lambda x: x.type)
    twice = prim.pointwise_op("twice", "", lambda x: 2 * x, expansion=lambda x: x + x)
    module, y = emitted(lambda x, w: cube(x + 1).sin() + twice(w)[0])
    names = [op.name for op in fulgurite.ops(module)]
    assert y.grad and {"emitted.cube", "prim.twice"} <= set(names)
    with pytest.raises(fulgurite.InvalidIR, match="takes Values"):
        cube(REAL)
