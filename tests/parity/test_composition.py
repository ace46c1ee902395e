"""Many Programs, threads, graph breaks, data-dependent shapes, transforms and subclasses."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from parity.harness import (
    REAL_DEVICES,
    assert_same,
    leaf,
    parity,
)
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import fulgurite


@parity
def test_threads_with_different_grad_modes(compile, device):
    """Concurrent callers keep their own inputs and their own grad mode."""
    f = compile(lambda x: x.sin() * 2)
    xs = [torch.randn(4, device=device, requires_grad=True) for _ in range(8)]

    def call(i):
        with torch.set_grad_enabled(i % 2 == 0):
            return f(xs[i])

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(call, range(len(xs))))


@parity
def test_forty_programs_of_one_function_all_compile(compile, device):
    def reverse(n):
        return lambda x: x.view(n, -1)

    return [compile(reverse(n))(torch.ones(n, device=device)) for n in range(1, 41)]


def test_recompile_limit_warns_and_results_stay_right():
    program, x = (
        fulgurite.lower(lambda x, name: x[: len(name)]).run_passes("default"),
        torch.randn(40),
    )
    with pytest.warns(UserWarning, match="32 times"):
        ys = [program(x, "a" * n) for n in range(35)]
    assert_same(ys, [x[:n] for n in range(35)])
    assert program.explain().compilations == 32
    assert any("limit" in reason for reason in program.explain().fallbacks)


@parity
def test_threads_train_through_one_program(compile, device):
    f, barrier = compile(lambda x: (x.sin() * x).sum(1).square().sum()), threading.Barrier(3)

    def train(x):
        barrier.wait(60)
        return [torch.autograd.grad(f(x), x) for _ in range(20)]

    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(train, [leaf(n, 5, device=device) for n in (2, 3, 4)]))


@parity
def test_program_calls_another_program(compile, device):
    inner, x = compile(lambda x: x.sin()), leaf(4, device=device)
    alone = inner(x)
    y = compile(lambda x: inner(x * 2) + 1)(x)
    return alone, y, torch.autograd.grad(y.sum(), x)


@parity(fallback=True)
def test_view_and_write_on_both_sides_of_a_graph_break(compile, device):
    def f(x):
        hidden = x * 2
        row = hidden[0]
        torch._dynamo.graph_break()
        row.mul_(3)
        return hidden.sin()

    x = leaf(2, 2, device=device)
    y = compile(f)(x)
    return y, torch.autograd.grad(y.sum(), x)


@parity
def test_branch_on_a_value_and_item(compile, device):
    def f(x):
        scale = x.abs().max().item()
        return x.sin() / scale if x.sum() > 0 else x.cos() * scale

    f, xs = (
        compile(f),
        [torch.full((4,), k, device=device, requires_grad=True) for k in (1.5, -2.0, 3.0)],
    )
    return [torch.autograd.grad(f(x).sum(), x) for x in xs]


def select_positive(compile, device, **options):
    f = compile(lambda x: (x[x > 0].sin().sum(), (x * 2).relu().nonzero()), **options)
    rows = [1.0, 2.0, -1.0], [-1.0, -2.0, -3.0], [-1.0, 2.0, -3.0]
    xs = [torch.tensor(row, device=device, requires_grad=True) for row in rows]
    return [(ys := f(x), torch.autograd.grad(ys[0], x)) for x in xs]


@parity
def test_shapes_that_depend_on_values(compile, device):
    return select_positive(compile, device)


@parity
def test_shapes_that_depend_on_values_in_one_graph(compile, device):
    return select_positive(compile, device, fullgraph=True)


@parity
def test_cond_takes_each_branch(compile, device):
    f = compile(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    return [f(torch.full((2,), k, device=device)) for k in (1.0, -1.0)]


TRANSFORMS = {
    "vmap": torch.vmap,
    "grad": torch.func.grad,
    "jvp": lambda f: lambda x: torch.func.jvp(f, (x,), (x.cos(),)),
    "per_sample_grad": lambda f: torch.vmap(torch.func.grad(f)),
}


@parity
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_inside_a_program(compile, device, name):
    transformed = TRANSFORMS[name](lambda x: (x.sin() * x).sum())
    return compile(lambda x: transformed(x))(torch.randn(2, 3, device=device))


@parity
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transform_around_a_program_that_has_run(compile, device, name):
    f, x = compile(lambda x: (x.sin() * x).sum()), torch.randn(3, 3, device=device)
    return f(x), f(x[0]), TRANSFORMS[name](f)(x), f(x)


@parity
def test_dual_input_after_a_plain_one(compile, device):
    f, (x, direction) = compile(lambda x: x.sin() * x), torch.randn(2, 4, device=device)
    plain = f(x)
    with forward_ad.dual_level():
        return plain, tuple(forward_ad.unpack_dual(f(forward_ad.make_dual(x, direction))))


class Swapped(torch.Tensor):
    """Answers sin with cos, so that bypassing it shows."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(
            torch.cos if func is torch.sin else func, types, args, kwargs
        )


class Wrapped(torch.Tensor):
    """Has no memory of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, func(*args, **kwargs))


@parity
def test_torch_function_subclass_keeps_its_class_and_overrides(compile, device):
    f, x = compile(lambda x: torch.sin(x) * 2), torch.randn(4, device=device)
    plain, y = f(x), f(x.as_subclass(Swapped))
    return plain, type(y), y.as_subclass(torch.Tensor)


@parity
def test_torch_dispatch_subclass_as_an_input(compile, device):
    f, x = compile(lambda x: x.sin() * 2), torch.randn(4, device=device)
    plain, y = f(x), f(Wrapped(x))
    return plain, type(y), y.inner


@parity(fallback=True)
def test_torch_dispatch_subclass_as_a_cotangent(compile, device):
    x = leaf(4, device=device)
    y = compile(lambda x: x.sin() * 2)(x)
    (grad,) = torch.autograd.grad(y, x, Wrapped(torch.randn(4, device=device)))
    return type(grad), grad.inner


@parity
def test_torch_function_mode_applies_once(compile, device):
    class AddOne(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            return result + 1 if func is torch.mm else result

    f, x = compile(lambda x: torch.mm(x, x).sin()), torch.randn(2, 2, device=device)
    before = f(x)
    with AddOne():
        during = f(x)
    return before, during, f(x)


@parity(rejects=True)
def test_dispatch_mode_counts_the_same_flops(compile, device):
    f, x = compile(lambda x: (x @ x).sin().sum()), leaf(3, 3, device=device)
    f(x)
    with FlopCounterMode(display=False) as counter:
        f(x).backward()
    return counter.get_total_flops(), x.grad


@parity
def test_meta_tensors(compile, device):
    f = compile(lambda x: (x @ x).sin() + 1)
    real, x = f(torch.ones(2, 2, device=device)), leaf(2, 2, device="meta")
    y = f(x)
    return real, y, torch.autograd.grad(y.sum(), x)


@parity
def test_default_device_does_not_reach_a_programs_own_buffers(compile, device):
    f, x = compile(lambda x: (x.sin() * 2, torch.ones(2))), leaf(4, device=device)
    with torch.device("meta"):
        ys = f(x)
        return ys, torch.autograd.grad(ys[0].sum(), x)


@parity(fallback=True, devices=REAL_DEVICES)
def test_sparse_input(compile, device):
    f, x = compile(lambda a, x: (a @ x).sin()), leaf(3, 2, device=device)
    y = f(torch.eye(3, device=device).to_sparse(), x)
    return y, torch.autograd.grad(y.sum(), x)


@parity(fallback=True)
def test_first_call_under_a_dispatch_mode_is_explained(compile, device):
    with FlopCounterMode(display=False):
        return compile(lambda x: x @ x)(torch.randn(2, 2, device=device))
