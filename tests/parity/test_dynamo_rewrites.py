"""Code that Dynamo would rewrite, freeze or drop, and state that it does not guard."""

import math
import random
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from parity.harness import compiled_at_most, leaf, parity, raised
from torch.nn.attention import SDPBackend, sdpa_kernel

import fulgurite

STRENGTH = 1.0


def graph_breaks(program):
    return program.explain().graph_breaks if isinstance(program, fulgurite.Program) else []


@parity
def test_numpy_arrays_are_computed_by_numpy(compile, device):
    def f(x, a, small):
        y = x + 1
        return y * a[0] * len(a), np.fix(a), np.cbrt(a), np.clip(small, -50, 50), small * small

    f, a, seen = compile(f), np.array([1.75, -8.0]), []
    for a[0] in (1.75, 2.5):
        y, *made = f(torch.ones(2, device=device), a, np.int8([-100, 100]))
        seen += [y, *((each.tolist(), each.dtype) for each in made)]
    return seen


@parity
def test_numpy_scalars_stay_in_the_graph(compile, device):
    def f(x, rate):
        scaled = x / np.sqrt(x.shape[-1]) * np.prod(x.shape) + np.cbrt(-8.0) * np.pi
        return F.interpolate(scaled, scale_factor=1 / rate, mode="linear"), np.float32(0.1) * rate

    f = compile(f)
    calls = ((24, np.float64(4)), (24, np.float64(3)), (24, np.int64(3)), (12, 3))
    return [f(torch.randn(1, 2, n, device=device), rate) for n, rate in calls], graph_breaks(f)


@parity
def test_tensor_of_a_numpy_scalar_has_its_dtype(compile, device):
    f = compile(lambda x: (x + 1, torch.tensor(np.sqrt(2)), torch.tensor([np.int32(2)])))
    return f(torch.ones(2, device=device))


@parity
def test_python_generators_of_random_numbers_advance(compile, device):
    source = random.Random(5)
    random.seed(1)

    def f(x):
        return x + source.randint(0, 1000), x * random.random(), x + random.Random(3).random()

    f = compile(f)
    return [f(torch.ones(n, dtype=torch.int32, device=device)) for n in (2, 3, 3)], source.random()


@parity
def test_unseeded_generator_differs_between_calls(compile, device):
    f, x = compile(lambda x: x * 2 + random.Random().random()), torch.ones((), device=device)
    return len({f(x).item() for _ in range(3)})


@pytest.mark.parametrize("hold", [lambda items: items, lambda items: [items]])
@parity(fallback=True)
def test_returned_generator_stays_lazy(compile, device, hold):
    x = torch.ones(2, device=device)
    held = compile(lambda x: hold(x * k for k in (1, 2)))(x)
    items = held[0] if isinstance(held, list) else held
    first = next(items)
    x.add_(10)
    return first, next(items), type(items)


@parity
def test_legacy_constructors_take_a_size_as_a_shape(compile, device):
    def f(x):
        made = torch.Tensor(x.size()), torch.LongTensor(x.shape[1:]), x.new(x.shape)
        return [each.fill_(2) for each in made], torch.Tensor((3, 4))

    f = compile(f)
    return [f(torch.ones(shape, device=device)) for shape in ((3, 4), (5, 2))]


@parity
def test_full_takes_its_dtype_from_a_tensor(compile, device):
    f = compile(lambda value: torch.full((2,), value, device=device))
    values = (2**24 + 1, True, np.float64(0.5), np.int8(3))
    return [f(torch.tensor(value, device=device)) for value in values]


@pytest.mark.parametrize("factor", [float, torch.tensor])
@parity
def test_factor_applies_before_half_precision_rounds(compile, device, factor):
    def f(a, b, c, large, tiny, small):
        a.addcmul_(large, large, value=small)
        b.addcdiv_(large, tiny, value=small)
        torch._foreach_lerp_([c], [large * -200], small)
        return torch.addcdiv(a, large, tiny, value=small)

    a, b, c, large, tiny = (
        torch.full((4,), value, dtype=torch.half, device=device)
        for value in (0, 0, 64000, 320, 2**-9)
    )
    return compile(f)(a, b, c, large, tiny, factor(0.001)), a, b, c


@parity
def test_changing_factor_does_not_compile_each_time(compile, device):
    def f(p, g, rate):
        torch._foreach_lerp_([p], [g], rate)
        return p.addcdiv_(g, g + 1, value=-rate).addcmul_(g, g, value=rate).add_(g, alpha=rate)

    f, p, g = compile(f), torch.ones(4, device=device), torch.rand(4, device=device)
    return [f(p, g, rate).clone() for rate in (0.1, 0.2, 0.3, 0.4)], compiled_at_most(f, 2)


@pytest.mark.parametrize("where", ["global", "closure", "item", "attribute", "class", "on ctx"])
@parity
def test_custom_backward_reads_state_when_it_runs(compile, device, where, monkeypatch):
    number, table, box = 1.0, {"strength": 1.0}, types.SimpleNamespace(strength=1.0)
    monkeypatch.setitem(globals(), "STRENGTH", 1.0)

    class Reverse(torch.autograd.Function):
        strength = 1.0

        @staticmethod
        def forward(ctx, x, table):
            ctx.table = table
            return x.clone(), x * STRENGTH

    def reverse(read):
        return staticmethod(lambda ctx, grad, _: (grad * -read(ctx), None))

    Reverse.backward = {
        "global": staticmethod(lambda ctx, grad, _: (grad * -STRENGTH, None)),
        "closure": staticmethod(lambda ctx, grad, _: (grad * -number, None)),
        "item": reverse(lambda ctx: table["strength"]),
        "attribute": reverse(lambda ctx: box.strength),
        "class": reverse(lambda ctx: Reverse.strength),
        "on ctx": reverse(lambda ctx: ctx.table["strength"]),
    }[where]
    x = leaf(3, device=device)
    y = compile(lambda x: Reverse.apply(x, table)[0] * 2)(x)
    number = table["strength"] = box.strength = Reverse.strength = globals()["STRENGTH"] = 0.25
    return torch.autograd.grad(y.sum(), x)


def twice(x):
    return x * 2


@parity
def test_custom_backward_without_outside_state_stays_in_the_graph(compile, device):
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, scale):
            ctx.scale, ctx.shape = scale, x.shape
            ctx.save_for_backward(x)
            return x * scale

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            parts = [F.relu(each).to(torch.float32) * ctx.scale for each in (grad, x)]
            return twice(sum(parts)).view(ctx.shape) / math.sqrt(math.pi), None

    f, x = compile(lambda x, scale: Scale.apply(x, scale)), leaf(3, device=device)
    return torch.autograd.grad(f(x, 3.0).sum(), x), graph_breaks(f)


@parity
def test_custom_function_can_ask_for_missing_gradients(compile, device):
    class Pair(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, first, second):
            return first * 7 if second is None else first + second

    x = leaf(device=device)
    return torch.autograd.grad(compile(lambda x: Pair.apply(x.sin()))(x)[0], x)


@parity(devices=["cpu"], rejects=True)
def test_unused_subscript_raises_at_a_bad_index(compile, device):
    f, x = compile(lambda x, i: (x[i], x[:, i], x + 1)[2]), torch.ones(4, 3)
    return [raised(lambda at=at: f(x, torch.tensor([at]))) for at in (2, 3, 4)]


@parity
def test_view_attribute_of_an_input_keeps_its_grad_mode(compile, device):
    def transposed(x):
        with torch.no_grad():
            return x.T, x.mT, x.mH, x + 1

    return [y.grad_fn is None for y in compile(transposed)(leaf(2, 3, device=device))]


@pytest.mark.parametrize(
    "bad",
    [lambda x: ~x, lambda x: x.sum(3), lambda x: x.view(5), lambda x: x.nope],
)
@parity(fallback=True)
def test_error_while_tracing_keeps_its_class(compile, device, bad):
    return raised(lambda: compile(lambda x: bad(x))(torch.ones(2, device=device)))


@parity
def test_sdpa_kernel_around_a_later_call(compile, device):
    f = compile(lambda q, k: F.scaled_dot_product_attention(q, k, k))
    q, k = leaf(1, 2, 4, 8, device=device), leaf(1, 2, 4, 8, device=device)
    first = f(q, k)
    with sdpa_kernel(SDPBackend.MATH):
        (slope,) = torch.autograd.grad(f(q, k).sum(), q, create_graph=True)
    return first, f(q, k), torch.autograd.grad(slope.square().sum(), k), compiled_at_most(f, 2)
