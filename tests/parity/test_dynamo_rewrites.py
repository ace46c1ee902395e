"""Code that Dynamo would rewrite, freeze or drop, and state that it does not guard."""

import collections
import functools
import os
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from parity.harness import compiled_at_most, graph_breaks, leaf, parity, raised, torch_before
from torch.nn.attention import SDPBackend, sdpa_kernel

from fulgurite.torch_internals.modes import choice_of_attention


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


@parity(devices=["cpu"])
def test_a_method_that_is_held_as_a_function_may_change(compile, device):
    table, x = {}, torch.randn(3, device=device)
    f, seen = compile(lambda x, first: table["add"](first(x), x)), []
    for table["add"] in (torch.Tensor.add, torch.Tensor.__mul__):
        seen += [f(x, first) for first in (torch.Tensor.sin, torch.Tensor.cos)]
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
def test_dtype_none_leaves_a_numpy_scalar_its_own(compile, device):
    def f(x):
        made = torch.tensor(np.float64(1), dtype=None), torch.as_tensor(np.int32(1), dtype=None)
        return x + 1, made, torch.full((2,), np.float64(1), dtype=None)

    return compile(f)(torch.ones(2, device=device))


@parity
def test_limits_of_numpys_types_stay_in_the_graph(compile, device):
    def f(x):
        eps = np.finfo(np.float32).eps
        return (
            x * np.iinfo(np.int8).max + np.finfo(float).eps,
            eps,
            np.finfo("half").max * 1,
            np.iinfo(int).bits,
        )

    return (f := compile(f))(torch.ones(2, device=device)), graph_breaks(f)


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


@pytest.mark.parametrize("kind", [torch.Tensor, torch.nn.Parameter])
@pytest.mark.parametrize("name", ["T", "real", "data"])
@parity(devices=["cpu"])
def test_replaced_property_of_tensors_is_read(compile, device, kind, name):
    x = torch.nn.Parameter(leaf(2, 2, device=device))
    with mock.patch.object(kind, name, property(torch.sin), create=True):
        return compile(lambda x: torch.mul(torch.cos(x), getattr(x, name)))(x)


@pytest.mark.parametrize(
    ("kind", "name", "new"),
    [
        (torch.Tensor, "cos", lambda x: x.exp()),
        (torch.Tensor, "__sub__", lambda x, y: x * y),
        (torch.nn.Parameter, "cos", lambda x: x.exp()),
        (torch.nn.Parameter, "T", property(torch.sin)),
    ],
)
@parity(devices=["cpu"])
def test_member_of_tensors_may_be_replaced_after_compiling(compile, device, kind, name, new):
    f, x = compile(lambda x: (x.cos() - x.T).tanh()), torch.nn.Parameter(leaf(2, 2, device=device))
    before = f(x)
    with mock.patch.object(kind, name, new, create=True):
        meanwhile = f(x)
    return before, meanwhile, f(x)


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


@parity
def test_sdpa_kernel_inside_of_the_model(compile, device):
    def model(q, index):
        with sdpa_kernel(SDPBackend.MATH):
            everything = torch.ones(4, 4, dtype=torch.bool, device=device)
            return F.scaled_dot_product_attention(q, q, q, everything)[index]

    f, q = compile(model), leaf(1, 2, 4, 8, device=device, dtype=torch.float64)
    (slope,) = torch.autograd.grad(f(q, torch.tensor([0])).square().sum(), q, create_graph=True)
    error = device == "cpu" and raised(lambda: f(q, torch.tensor([1])))
    is_restored = torch.backends.cuda.flash_sdp_enabled()
    return torch.autograd.grad(slope.square().sum(), q), error, is_restored, graph_breaks(f)


@pytest.mark.filterwarnings("ignore:.*sdp_kernel")
@parity
def test_kernels_by_priority_and_by_the_older_flags(compile, device):
    def model(q):
        with sdpa_kernel([SDPBackend.MATH, *[SDPBackend.FLASH_ATTENTION] * 2], set_priority=True):
            first = F.scaled_dot_product_attention(q, q, q)
        with torch.backends.cuda.sdp_kernel(False, enable_mem_efficient=False, enable_cudnn=False):
            return F.scaled_dot_product_attention(first, q, q)

    f, q = compile(model), leaf(1, 2, 4, 8, device=device)
    before = choice_of_attention()
    slopes = torch.autograd.grad(f(q).sum(), q)
    torch._C._set_sdp_priority_order(before[-1])
    for graph in getattr(f, "graphs", ()):  # Only CUDA goes by the priority.
        assert str(graph.captured).count("_scaled_dot_product") == (device == "cpu")
    return slopes, choice_of_attention() == before, graph_breaks(f)


@parity(devices=["cpu"])
def test_priority_of_kernels_outlasts_a_graph_break(compile, device):
    def model(q):
        with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
            return q.sin(), torch.compiler.disable(choice_of_attention)(), q.cos()

    return compile(model)(torch.ones(2)), choice_of_attention()


@parity
def test_cached_function_runs_once(compile, device):
    calls = []

    @functools.lru_cache
    def table(n):
        return torch.zeros(n, device=device)

    @functools.cache
    def counted():
        calls.append(1)
        return 2

    f = compile(lambda x: ((x + 1) * counted(), table(2).add_(1)))
    (first, a), (second, b) = (f(torch.ones(2, device=device)) for _ in range(2))
    return first, second, a, a is b, calls


@parity
def test_cached_function_remembers_state_that_has_changed(compile, device):
    settings = {"scale": 2}
    scale = functools.cache(lambda: settings["scale"])
    f, x = compile(lambda x: (x + 1) * scale()), torch.ones(2, device=device)
    first, breaks = f(x), list(graph_breaks(f))
    settings["scale"] = 3
    return first, breaks, f(x)


@parity
def test_bounded_deque_drops_its_oldest(compile, device):
    def f(x, recent):
        recent.append(5)
        return x * sum(recent) + len(recent)

    f, x, seen = compile(f), torch.ones(2, device=device), []
    for recent in (collections.deque([1, 2]), collections.deque([1, 2], maxlen=2)):
        seen += [f(x, recent), f(x, recent), list(recent)]
    return seen


class Key:
    def __hash__(self):
        return 1

    def __eq__(self, other):
        return isinstance(other, Key)


@parity(fallback=torch_before("2.13"))
def test_key_is_found_by_its_own_equality(compile, device):
    def f(x, table, key):
        x = x + 1
        return x * table.get(key, 2)

    return compile(f)(torch.ones(2, device=device), {Key(): 5}, Key())


@parity
def test_is_leaf_is_guarded(compile, device):
    f, x = compile(lambda x: x * (2 + x.is_leaf)), torch.ones(2, device=device, requires_grad=True)
    return f(x), f(x * 1)


@parity(fallback=True)
def test_new_bounded_deque(compile, device):
    def f(x):
        recent = collections.deque([1, 2], maxlen=2).copy()
        recent.append(7)
        return x * len(recent) + len(collections.deque([1], maxlen=0))

    return compile(f)(torch.ones(2, device=device))


@pytest.mark.parametrize("take", [list, tuple, lambda s: [k for k in s], lambda s: [*s]])  # noqa: C416
@parity
def test_set_has_pythons_order(compile, device, take):
    def plain(x, names):
        return x + 1, take(names), take({x.ndim + 2, 1, 2}), take(set(range(9)) - {8, 1})

    def by_history(x, given):
        x = x + 1
        torch._dynamo.graph_break()
        return x, take(given), take(given | {x.ndim + 15}), {x.ndim + 4, 2}.pop()

    plain, by_history, x = compile(plain), compile(by_history), torch.ones(2, device=device)
    seen = plain(x, set("abcdefghij")), by_history(x, {0, 8}), by_history(x, {8, 0})
    return seen, graph_breaks(plain)


@pytest.mark.parametrize(
    "read",
    [
        lambda: os.environ.get("PARITY_SCALE", "0"),
        lambda: os.getenv("PARITY_SCALE", "0"),
        lambda: "PARITY_SCALE" in os.environ,
    ],
)
@parity
def test_environment_is_read_at_each_call(compile, device, read, monkeypatch):
    monkeypatch.delenv("PARITY_SCALE", raising=False)
    f, x = compile(lambda x: x * int(read())), torch.ones(2, device=device)
    seen = [f(x)] + [monkeypatch.setenv("PARITY_SCALE", value) or f(x) for value in "23"]
    monkeypatch.setenv("PARITY_OTHER", "1")
    return seen, f(x), compiled_at_most(f, 3), graph_breaks(f)


@parity
def test_key_that_was_missing_is_found_later(compile, device):
    def f(x, table):
        try:
            return x * table["scale"]
        except KeyError:
            return x + 7

    f = compile(f)
    return [f(torch.ones(2, device=device), table) for table in ({"shift": 1}, {"scale": 3})]


@parity
def test_assert_on_a_tensor_raises_at_once(compile, device):
    def f(count, x):
        count += 1
        assert x.sum() > 0, "it is negative"
        return count.add_(1)

    f, count, x = compile(f), torch.zeros((), device=device), torch.ones(2, device=device)
    return [raised(lambda x=x: f(count, x)) for x in (x, -x)], count


FLOAT_STEPS = [
    lambda n: n * 0.1 * 3 == n * 0.3,
    lambda n: (n + 1e16) - 1e16 > n - 0.5,
    lambda n: n + 0.1 + 0.2 == n + 0.3,
    lambda n: max(n * 0.1 * 3, n * 0.3) == n * 0.3,
    lambda n: int(n * 0.7 * 10) == 7 * n,
]


@pytest.mark.parametrize("holds", FLOAT_STEPS)
@parity(devices=["cpu"])
def test_branch_on_floats_rounds_at_each_step(compile, device, holds):
    by_size = compile(lambda x: x.sum() + (1 if holds(x.shape[0]) else 0), dynamic=True)
    by_float = compile(lambda x, t: x + (1 if holds(t) else 0))
    seen = [(by_size(torch.ones(n)), by_float(torch.ones(()), n * 1.0)) for n in range(2, 25)]
    return seen, compiled_at_most(by_size, 2), compiled_at_most(by_float, 3)


@parity(devices=["cpu"])
def test_size_from_floats_rounds_at_each_step(compile, device):
    def f(x):
        y = x.new_ones(int(x.shape[0] * 0.7 * 10))
        return y, y.shape[0], 1 if y.shape[0] < 7 * x.shape[0] else 0

    f = compile(f, dynamic=True)
    return [f(torch.ones(n)) for n in range(2, 25)]
