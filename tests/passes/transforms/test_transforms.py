"""`jvp` and `vmap` on the ops of PyTorch and of `prim`."""

import generated_transforms
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block

import fulgurite
from fulgurite import PassFailed, Value, aten, prim
from fulgurite.dialects.torch.custom.kernels import type_of
from fulgurite.ir import functions
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.verifier import verify
from fulgurite.passes.transforms import recording
from fulgurite.passes.transforms.jvp import with_tangents
from fulgurite.passes.transforms.vmap import with_batches
from fulgurite.runtime.functions import flatten

close = torch.testing.assert_close


def leaf(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def built(emit, *inputs):
    block = Block(arg_types=[type_of(x).replace(grad=x.requires_grad) for x in inputs])
    with fulgurite.Builder(module := ModuleOp([]), block):
        block.add_op(ReturnOp(*(y.ssa for y in flatten(emit(*map(Value, block.args))))))
    functions.add_function(module, "main", block)
    return module


def traced(function, *inputs):
    return built(lambda *values: fulgurite.emit(function, *values), *inputs)


def after(module, pipeline):
    fulgurite.run_pipeline(module := module.clone(), pipeline)
    verify(module, thorough=True)
    return fulgurite.Executable(module)


def names(executable):
    return [op.name.removeprefix("torch.aten.") for op in fulgurite.ops(executable.module)]


@pytest.mark.one_torch
@pytest.mark.parametrize("seed", [2, 22])
def test_generated_compositions_agree_with_torch_func(seed):
    assert generated_transforms.check(generated_transforms.draw(seed)) == "right"


@pytest.mark.cuda
@pytest.mark.parametrize("seed", [4, pytest.param(3, marks=pytest.mark.sweep)])
def test_generated_compositions_on_cuda(seed):
    assert generated_transforms.check(generated_transforms.draw(seed), "cuda") == "right"


def indices(x):
    return prim.where(x > 0, prim.full(1, x.shape, torch.int64, x.device), 0)


PRIMS = {
    "pointwise": lambda x, y: prim.where(x > y, prim.atan2(x, y) - 1, prim.tanh(x) / y),
    "views": lambda x, y: prim.broadcast(prim.reshape(prim.permute(x, [1, 0]), [6]), [2, 6]),
    "movement": lambda x, y: prim.pad(prim.cat([prim.slice(x, 1, 0, 3, 2), y], 1), 0, 1, 0, 5.0),
    "reductions": lambda x, y: prim.amax(x, [1]) * prim.sum(y, [1]),
    "reduce": lambda x, y: prim.reduce(
        [x, y], 1, [1, 0], [["mul", "a0", "b0"], ["add", "a1", "b1"]]
    ),
    "gather": lambda x, y: prim.gather(x, 0, indices(y)) * y,
    "scatter": lambda x, y: [prim.scatter(x, 1, indices(y), y, how) for how in ("sum", "amax")],
    "dot": lambda x, y: [
        prim.dot_general(x, y, [[1], [1]]),
        prim.dot_general(x, y, [[], []], [[0], [0]]),
    ],
}


@pytest.mark.one_torch
@pytest.mark.parametrize("name", PRIMS)
def test_prim_ops(name):
    inputs = leaf(2, 3), leaf(2, 3)
    plain = after(module := built(PRIMS[name], *inputs), "")
    for at in range(2):
        tangent, batch = leaf(2, 3), leaf(4, 2, 3)
        of_one = lambda x, at=at: tuple(plain(*inputs[:at], x, *inputs[at + 1 :]))
        want = torch.autograd.functional.jvp(of_one, inputs[at], tangent)
        close(after(module, f"jvp{{wrt={at}}}")(*inputs, tangent), flatten(want))
        batched = after(module, f"vmap{{in-dims={'none,0' if at else '0,none'}}}")
        want = list(map(torch.stack, zip(*map(of_one, batch), strict=True)))
        close(batched(*inputs[:at], batch, *inputs[at + 1 :]), want)
        assert "stack.default" not in names(batched)


def test_what_is_zero_or_shared_is_left_out_on_request():
    module = traced(lambda x, y: (x.sin(), y.cos(), x.detach() * y), leaf(3), leaf(3))
    main = functions.lookup(module, "main")
    # A caller's dual level, which cannot nest, does for the recording.
    with torch.autograd.forward_ad.dual_level():
        assert with_tangents(module, main, [0])[1] == [0]
    assert with_batches(module, main, [0, None], 5)[1] == [0, 2]
    verify(module, thorough=True)


def test_equal_ops_are_recorded_once(monkeypatch):
    recorded = []
    for name in ("_forward_formula", "_batching_rule"):
        real = getattr(recording, name)
        spy = lambda sketch, op, *rest, real=real: recorded.append(op) or real(sketch, op, *rest)
        monkeypatch.setattr(recording, name, spy)
    module = traced(lambda x: x.softmax(0).softmax(0).softmax(0), leaf(3))
    for count, name in enumerate(("jvp", "vmap"), 1):
        after(module, name)
        assert len(recorded) == count


def test_sizes_stay_symbolic():
    function = lambda x, w: F.gelu(x @ w).log_softmax(1).mean(0)
    module = fulgurite.lower(function, (leaf(3, 4), leaf(4, 5)), dynamic=True).ir
    fulgurite.run_pipeline(module, "vjp,jvp,vmap")
    assert not [x for x in ShapeEnv(module).assumptions if x.func.__name__ == "eq"]


def test_a_rule_that_takes_no_symbols_fixes_the_sizes():
    """The transposed gradient would be the JVP only for a symmetric tangent."""
    x, tangent, function = leaf(3, 3), leaf(3, 3), lambda x: torch.linalg.eigh(x)[0] * 2
    dual = after(fulgurite.lower(function, (x,), dynamic=True).ir, "jvp")
    close(dual(3, x, tangent), list(torch.func.jvp(function, (x,), (tangent,))))


def test_an_expanded_argument_has_a_tangent_that_is_not():
    function = lambda x: (x.cumsum(0), x.softmax(1))
    x, tangent = leaf(1, 3).expand(2, 3), leaf(2, 3)
    want = torch.func.jvp(function, (x.clone(),), (tangent,))
    close(after(fulgurite.lower(function, (x,)).ir, "jvp")(x, tangent), flatten(want))


def test_batch_norm_gives_each_example_its_own_statistics():
    def function(x, mean, variance):
        mean, variance = mean.clone(), variance.clone()
        return F.batch_norm(x, mean, variance, training=True), mean, variance

    xs, tangent, statistics = leaf(2, 4, 3), leaf(4, 3), torch.rand(2, 3, dtype=torch.float64)
    module = traced(function, xs[0], *statistics)
    want = zip(*(function(x, *statistics) for x in xs), strict=True)
    batched = after(module, "vmap{in-dims=0,none,none size=2}")
    close(batched(xs, *statistics), [*map(torch.stack, want)])
    _, want = torch.autograd.functional.jvp(lambda x: function(x, *statistics)[0], xs[0], tangent)
    close(after(module, "jvp")(xs[0], *statistics, tangent)[3], want)


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_that_writes_nothing_needs_no_loop(training):
    def function(x, weight, *statistics):
        return F.batch_norm(x, *statistics or (None, None), weight, training=training)

    statistics = () if training else tuple(torch.rand(2, 3, dtype=torch.float64))
    xs, weight, cotangent = leaf(2, 4, 3), leaf(3), leaf(4, 3)
    step = fulgurite.passes.Vmap((0, None, *[None] * len(statistics), None), 2)
    batched = after(traced(function, xs[0], weight, *statistics), ["vjp", str(step)])
    pull = lambda x: torch.func.vjp(lambda *a: function(*a, *statistics), x, weight)[1](cotangent)
    close(batched(xs, weight, *statistics, cotangent)[1:], list(torch.vmap(pull)(xs)))
    assert "stack.default" not in names(batched)


def test_a_write_to_a_shared_temporary_and_its_gradient():
    def function(x):
        y = torch.zeros(3, 2, dtype=x.dtype)
        y[1] = x
        y[0] = x.sum()
        return y * y

    xs = leaf(4, 2)
    got, want = after(traced(function, leaf(2)), "vmap")(xs)[0], torch.stack([*map(function, xs)])
    close(*((y, torch.autograd.grad(y.sum(), xs)) for y in (got, want)))


def test_a_batch_of_scalars_promotes_like_one():
    x, scales = torch.ones(3, dtype=torch.bfloat16), torch.rand(4, dtype=torch.float64)
    batched = after(traced(torch.mul, x, scales[0]), "vmap{in-dims=none,0}")
    close(batched(x, scales), [torch.vmap(torch.mul, (None, 0))(x, scales)])


RANDOM = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "shared": lambda x: x * torch.rand(64, dtype=x.dtype),
    "in place": lambda x: x * torch.empty(64, dtype=x.dtype).normal_(),
}


@pytest.mark.parametrize("name", RANDOM)
def test_random_ops(name):
    x, xs = (torch.ones(shape, dtype=torch.float64, requires_grad=True) for shape in (64, (2, 64)))
    module = traced(RANDOM[name], x)
    y, tangent = after(module, "jvp")(x, x)
    assert y.equal(tangent) and y.std() > 0
    for randomness in ("same", "different"):
        (ys,) = after(module, f"vmap{{randomness={randomness}}}")(xs)
        assert ys[0].equal(ys[1]) == (randomness == "same")
    with pytest.raises(PassFailed, match="it is random"):
        after(module, "vmap")


def test_fused_attention():
    function = lambda q, k: F.scaled_dot_product_attention(q, k, k, is_causal=True).sin()
    q, k, tangent, qs = leaf(1, 2, 3, 4), leaf(1, 2, 3, 4), leaf(1, 2, 3, 4), leaf(5, 1, 2, 3, 4)
    module = traced(function, q, k)
    with sdpa_kernel(SDPBackend.MATH):
        want = torch.func.jvp(lambda q: function(q, k), (q,), (tangent,))
        pull = lambda q: torch.func.vjp(function, q, k)[1](tangent)
        gradients = torch.vmap(pull)(qs)
    close(after(module, "jvp{wrt=0}")(q, k, tangent), list(want))
    batched = after(module, "vjp{create-graph=false},vmap{in-dims=0,none,none}")
    close(batched(qs, k, tangent)[1:], list(gradients))
    assert sum("flash_attention" in name for name in names(batched)) == 2


@pytest.mark.parametrize(("shape", "dim"), [((3, 3), None), ((3, 3), 0), ((2, 1, 3, 3), None)])
def test_fused_attention_with_a_mask(shape, dim):
    function = lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask).sin()
    qs, masks = leaf(5, 2, 2, 3, 4), leaf(5, *shape).detach()
    batched = after(traced(function, qs[0], masks[0]), fulgurite.passes.Vmap((0, dim)))
    given = qs, masks[0] if dim is None else masks
    with sdpa_kernel(SDPBackend.MATH):
        close(batched(*given), [torch.vmap(function, (0, dim))(*given)])
    assert sum("flash_attention" in name for name in names(batched)) == 1


def test_an_inner_gradient():
    module = fulgurite.parse_module("""
        !g = !torch.tensor<[3], f64, "cpu", grad>
        func.func @main(%x: !g) -> !g {
          %0 = prim.sin(%x) : !g
          %1 = torch.grad([%0], [%x], [%x], create_graph = true) : !g
          func.return %1 : !g
        }""")
    xs, tangents = leaf(2, 3), leaf(2, 3)
    want = torch.func.jvp(lambda x: x * x.cos(), (xs,), (tangents,))
    close(after(module, "vmap,jvp")(xs, tangents), list(want))


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return -grad * w, grad * x / x.sum()


def test_a_custom_function_keeps_its_backward():
    function, xs, w = lambda x, w: Reversed.apply(x, w).sin(), leaf(4, 3), leaf(3)
    module = fulgurite.lower(function, (leaf(3), w)).ir
    got = after(module, "vmap{in-dims=0,none},autodiff")(xs, w)[0]
    want = torch.stack([function(x, w) for x in xs])
    close(*((y, torch.autograd.grad(y.sum(), (xs, w), retain_graph=True)) for y in (got, want)))
    firsts = [torch.autograd.grad(y.sum(), w, create_graph=True)[0] for y in (got, want)]
    close(*(torch.autograd.grad(first.square().sum(), (xs, w)) for first in firsts))
    with pytest.raises(PassFailed, match=r"test_transforms.py:\d+: .* a custom Function"):
        after(module, "jvp")


def test_a_program_refuses_them():
    for name in ("jvp", "vmap"):
        with pytest.raises(PassFailed, match="no longer fits the model"):
            fulgurite.lower(lambda x: x.sin(), (leaf(3),)).run_passes(name)
    with pytest.raises(ValueError, match="a number or a symbol"):
        fulgurite.passes.Vmap(size="many")


def defined(kind, rule):
    """The cube, as a user's op with a gradient rule."""
    cube = lambda x: x * x * x
    if kind == "pointwise":
        return prim.pointwise_op("cube", "The cube.", cube, rule, expansion=cube)
    if kind == "kernel":
        fulgurite.gradient(op := fulgurite.kernel_op("mine.cube", cube)(lambda x: x.type))(rule)
        return op
    fulgurite.gradient(aten("pow.Tensor_Scalar"))(lambda grad, out, x, _: rule(grad, out, x))
    return lambda x: aten("pow.Tensor_Scalar")(x, 3)


@pytest.mark.parametrize("kind", ["pointwise", "kernel", "aten"])
def test_a_gradient_rule_is_followed(kind):
    x, xs, tangent = leaf(3), leaf(2, 3), leaf(3)
    module = built(defined(kind, lambda grad, out, x: grad * prim.cos(x)), x)
    y, dy = after(module, "jvp")(x, tangent)
    close((y, dy), (x**3, tangent * x.cos()))
    close(*(torch.autograd.grad(z.sum(), x) for z in (dy, tangent * x.cos())))
    close(after(module, "vmap{size=2},vjp")(xs, xs)[1], xs * xs.cos())


def test_a_gradient_rule_sees_one_example():
    xs = leaf(2, 3)
    module = built(defined("aten", lambda grad, out, x: grad * prim.sum(x, [0])), leaf(3))
    close(after(module, "vmap{size=2},vjp")(xs, xs)[1], xs * xs.sum(1, keepdim=True))


@pytest.mark.parametrize("kind", ["pointwise", "kernel", "aten"])
@pytest.mark.parametrize(
    "rule",
    [lambda grad, out, x: prim.minimum(grad, 1.0), lambda grad, out, x: grad + x, lambda *a: a[1]],
    ids=["clips", "adds", "ignores"],
)
def test_a_gradient_rule_that_is_not_linear_has_no_jvp(kind, rule):
    with pytest.raises(PassFailed, match=r"jvp cannot differentiate .*(cube|pow).* JVP"):
        after(built(defined(kind, rule), leaf(3)), "jvp")


def test_a_users_own_rules():
    cube, x, xs = defined("kernel", lambda grad, out, x: prim.abs(grad)), leaf(3), leaf(2, 3)
    fulgurite.tangent(cube)(lambda tangent_of, out, x: tangent_of(x) * 3 * x * x)
    fulgurite.batching(cube)(lambda batch, x: cube(x))
    both = after(module := built(cube, x), "jvp,vmap")
    close(both(xs, xs), [xs**3, 3 * xs**3])
    assert names(both).count("mine.cube") == 1
    fulgurite.tangent(cube)(lambda tangent_of, out, x: prim.cat([x, x], 0))
    fulgurite.batching(cube)(lambda batch, x: prim.sum(x, [0]))
    for name in ("jvp", "vmap"):
        with pytest.raises(PassFailed, match=r"mine.cube: its \w+ rule gives"):
            after(module, name)
    with pytest.raises(ValueError, match="is built in"):
        fulgurite.tangent(aten("sin"))


@torch.library.custom_op("transforms::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_fake(torch.empty_like)
halved.register_autograd(lambda ctx, grad: grad.flip(0) / 2)


def test_a_custom_op():
    """PyTorch's forward mode would ignore its gradient."""
    x, xs = leaf(3), leaf(2, 3)
    module = fulgurite.lower(lambda x: halved(x), (x,)).ir
    close(after(module, "jvp")(x, x), [x / 2, x.flip(0) / 2])
    close(after(module, "vmap{size=2},vjp")(xs, xs), [xs / 2, xs.flip(1) / 2])
