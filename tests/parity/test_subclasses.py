"""Subclasses of `Tensor` as inputs, weights, results and cotangents."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

import fulgurite
from tests.parity.harness import compiled_at_most, leaf, parity, raised, torch_before

CPU = ["cpu"]


class Scaled(torch.Tensor):
    """Multiplies the result of each `mul` by its metadata, so backward's ops show."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner, factor):
        options = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, **options)

    def __init__(self, inner, factor):
        self.inner, self.factor = inner, factor

    def __repr__(self):
        return f"Scaled({self.inner}, {self.factor})"

    def __tensor_flatten__(self):
        return ["inner"], self.factor

    @staticmethod
    def __tensor_unflatten__(parts, factor, size, stride):
        return Scaled(parts["inner"], factor)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        first = next(x for x in torch.utils._pytree.tree_leaves(args) if isinstance(x, cls))
        inner, options = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        y = func(*inner, **options)
        if func._schema.is_mutable:
            return args[0]
        y = y * first.factor if func is torch.ops.aten.mul.Tensor else y
        return tree_map_only(torch.Tensor, lambda x: cls(x, first.factor), y)


def two(*shape, device, grad=True):
    halves = (torch.randn(shape, device=device) for _ in range(2))
    return TwoTensor(*halves).requires_grad_(grad)


def scaled(*shape, device, factor=3, grad=True):
    return Scaled(torch.randn(shape, device=device), factor).requires_grad_(grad)


def seen(*things):
    """All that can be compared of each, down to its plain tensors."""

    def describe(x):
        if not hasattr(x, "__tensor_flatten__"):
            return x
        names, metadata = x.__tensor_flatten__()
        parts = [describe(getattr(x, name)) for name in names]
        return type(x), metadata, x.shape, x.stride(), x.requires_grad, parts

    return tree_map(describe, things)


@parity
def test_inputs_results_and_gradients(compile, device):
    model = nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.LayerNorm(6)).to(device)
    x = two(3, 4, device=device)
    y = compile(model)(x)
    y.backward(two(3, 6, device=device, grad=False))
    return seen(y, x.grad, [p.grad for p in model.parameters()])


@parity(devices=CPU)
def test_formulas_dispatch_through_the_subclass(compile, device):
    x, w = scaled(4, device=device), leaf(4, device=device)
    y = compile(lambda x, w: (x * w).sin().sum())(x, w)
    y.backward()
    return seen(y, x.grad, w.grad)


@parity(devices=CPU)
def test_nested_subclasses(compile, device):
    x = Scaled(two(4, device=device, grad=False), 2).requires_grad_()
    y = compile(lambda x: (x * x).cos())(x)
    y.sum().backward()
    return seen(y, x.grad)


@parity(devices=CPU)
def test_metadata_and_class_are_guarded(compile, device):
    f, x = compile(lambda x: x * 2), torch.randn(4, device=device)
    return seen(f(Scaled(x, 2)), f(Scaled(x, 5)), f(x), f(TwoTensor(x, -x)))


@parity(devices=CPU)
def test_sizes_that_change(compile, device):
    f, found = compile(lambda x: x.sin().sum(1), dynamic=True), []
    for shape in ((3, 4), (5, 6)):
        (y := f(x := two(*shape, device=device))).sum().backward()
        found.append(seen(y, x.grad))
    return found, compiled_at_most(f, 1)


def heads(x, a, b):
    hidden = x.sin()
    logits = hidden * a
    return logits, logits.square().sum(), (hidden * b).sum()


@parity(devices=CPU)
def test_unused_results_give_no_gradient_and_hooks_see_later_uses(compile, device):
    f, found = compile(heads), []
    for used in ([0], [1], [2], [1, 2]):
        given = two(4, device=device), leaf(4, device=device), two(4, device=device)
        results = f(*given)
        results[0].retain_grad()
        sum(results[index].sum() for index in used).backward()
        found.append(seen(results[0].grad, [x.grad for x in given]))
    return found


@parity(fallback=True, devices=CPU)
@pytest.mark.parametrize("kind", ["plain", "other metadata"])
def test_unexpected_cotangent_gives_eagers_gradient_and_is_then_compiled(compile, device, kind):
    f, found = compile(lambda x, w: F.dropout(x * w).sin()), []
    for _ in range(3):
        x, w, cotangent = scaled(8, device=device), leaf(8, device=device), torch.randn(8)
        f(x, w).backward(cotangent if kind == "plain" else Scaled(cotangent, 7))
        found.append(seen(x.grad, w.grad))
    return found, sum(f.explain().in_eager.values()) if isinstance(f, fulgurite.Program) else 1


def two_heads(x, w, a, b):
    hidden = x * w
    return (hidden * a).sin(), (hidden * b).cos()


def chained_heads(x, w, a, b):
    first = (hidden := x * w) * a
    return first, first.sin() + hidden * b


@parity(fallback=True, devices=CPU)
@pytest.mark.parametrize("f", [two_heads, pytest.param(chained_heads, marks=pytest.mark.sweep)])
def test_shared_part_gets_only_the_cotangents_that_come(compile, device, f):
    program, found, in_eager = compile(f), [], []
    for used in ([0], [0], [0], [0, 1], [0, 1], [1]):
        x, w, a = (leaf(4, device=device) for _ in range(3))
        results = program(x, w, a, b := scaled(4, device=device))
        sum(results[index].sum() for index in used).backward()
        found.append(seen([y.grad for y in (x, w, a, b)]))
        in_eager.append(program is not f and sum(program.explain().in_eager.values()))
    return found, in_eager[1] == in_eager[2], in_eager[3] == in_eager[4]


@parity(fallback=True, devices=CPU)
def test_unexpected_cotangent_meets_an_expected_one_in_a_shared_part(compile, device):
    x, w, a, b = (scaled(4, device=device) for _ in range(4))
    cotangents = [scaled(4, device=device, factor=factor, grad=False) for factor in (3, 7)]
    torch.autograd.backward(compile(two_heads)(x, w, a, b), cotangents)
    return seen([y.grad for y in (x, w, a, b)])


@parity(fallback=True, devices=CPU)
def test_create_graph(compile, device):
    given = two(4, device=device), leaf(4, device=device), two(4, device=device)
    logits, loss, other = compile(heads)(*given)
    grads = torch.autograd.grad(loss + other, [*given, logits], create_graph=True)
    sum(grad.square().sum() for grad in grads).backward()
    return seen(grads, [x.grad for x in given])


@parity
def test_writes_without_grad(compile, device):
    def step(weight, update):
        with torch.no_grad():
            return weight.mul_(0.5).add_(update)

    weight = two(4, device=device)
    y = compile(step)(weight, two(4, device=device))
    return seen(weight), y is weight, weight._version > 0


@parity(devices=CPU)
def test_write_gives_an_input_a_new_history(compile, device):
    base, w = two(4, device=device), leaf(4, device=device)
    y = compile(lambda x, w: x.add_(w.sin()).cos())(x := base * 2, w)
    (x * y).sum().backward()
    return seen(x, y, base.grad, w.grad)


@parity(devices=CPU)
def test_backward_raises_after_a_write_to_what_it_needs(compile, device):
    f, found = compile(lambda x, w: (x * w).exp()), []
    for index in range(2):
        y = f(x := two(4, device=device), leaf(4, device=device))
        with torch.no_grad():
            (x, y)[index].mul_(2)
        found.append(raised(y.sum().backward))
    (y := f(x, leaf(4, device=device))).sum().backward()
    return found, raised(y.sum().backward)


@parity(devices=CPU)
def test_views_among_the_results_share_their_bases_history(compile, device):
    def f(x, w):
        return x.t(), *(x * w).split(2), (y := w.sin()), y[1:], y.sum() * x

    x, w = two(4, 3, device=device), leaf(3, device=device)
    transposed, first, second, y, rest, _ = results = compile(f)(x, w)
    rest.mul_(2)
    (transposed.sum() + first.square().sum() + y.sum()).backward()
    return seen(results, x.grad, w.grad), transposed._base is x, first._base is second._base


@parity(fallback=True, devices=CPU)
def test_unexpected_cotangent_after_a_write_and_a_view(compile, device):
    count, x = torch.zeros(4), scaled(4, device=device)
    first, _ = compile(lambda x, count: (x * count.add_(2)).sin().split(2))(x, count)
    first.backward(torch.ones(2))
    return seen(x.grad), count


@parity(devices=CPU)
def test_gradients_share_no_memory_with_each_other_or_the_cotangent(compile, device):
    f, cotangent = compile(lambda a, b: a + b), two(4, device=device, grad=False)
    a, b = two(4, device=device), two(4, device=device)
    for _ in range(2):
        f(a, b).backward(cotangent)
        a.grad.mul_(2)
    return seen(a.grad, b.grad, cotangent)


@parity(devices=CPU)
def test_write_to_a_detached_result_is_noticed(compile, device):
    f, found = compile(lambda x: (y := x.sin().exp(), y.detach(), x.detach()[1:])), []
    for index in (1, 2):
        results = f(two(4, device=device))
        results[index].mul_(2)
        found.append((seen(results), raised(results[0].sum().backward)))
    return found


@parity(devices=CPU)
def test_metadata_of_a_result_is_not_that_of_the_next(compile, device):
    f = compile(lambda x: x + 1)
    f(Scaled(torch.ones(4), [1])).factor.append(2)
    return seen(f(Scaled(torch.ones(4), [1])))


@parity(devices=CPU)
@pytest.mark.skipif(torch_before("2.13"), reason="Dynamo keeps weak references to the weights")
def test_model_is_converted_after_a_call(compile, device):
    model, x = nn.Linear(4, 4, bias=False), torch.randn(2, 4)
    model.weight = nn.Parameter(two(4, 4, device=device))
    (program := compile(model))(x).sum().backward()
    model.double()
    return seen(program(x.double()), model.weight.grad)


@parity(devices=CPU)
def test_optimizer_updates_subclasses(compile, device):
    weights = [nn.Parameter(two(4, device=device)) for _ in range(2)]
    optimizer = torch.optim.SGD(weights, lr=0.1, momentum=0.9)
    loss, step = compile(lambda: (weights[0] * weights[1]).sum()), compile(lambda: optimizer.step())
    for _ in range(3):
        optimizer.zero_grad()
        loss().backward()
        step()
    return seen([weight.detach() for weight in weights])


@parity(fallback=True, devices=CPU)
def test_transform_around_a_subclass(compile, device):
    w, f = two(4, device=device, grad=False), compile(lambda x, w: (x * w).sin().sum())
    return seen(
        torch.func.grad(f)(torch.randn(4), w), torch.vmap(f, (0, None))(torch.randn(2, 4), w)
    )


class Peeking(Scaled):
    """Its backward looks at the data."""

    @staticmethod
    def __tensor_unflatten__(parts, factor, size, stride):
        return Peeking(parts["inner"], factor)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.cos.default and args[0].inner.sum() > 100:
            return args[0]
        return super().__torch_dispatch__(func, types, args, kwargs)


@parity(fallback=True, devices=CPU)
def test_subclass_that_cannot_be_traced_runs_in_eager(compile, device):
    x = Peeking(torch.randn(4), 2).requires_grad_()
    compile(lambda x: x.sin().sum())(x).backward()
    return seen(x.grad)


def test_second_forward_refuses_an_input_that_has_changed():
    program = fulgurite.lower(lambda x, shift: (x + shift).exp()).run_passes("default")
    y = program(two(4, device="cpu"), shift := torch.ones(4))
    shift.add_(1)
    with pytest.raises(RuntimeError, match=r"has to run again.* modified by an inplace operation"):
        y.backward(torch.ones(4))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0] * 2


@parity(devices=CPU)
def test_custom_function_and_checkpoint(compile, device):
    def f(x):
        return checkpoint(lambda x: x.exp().sin(), Doubling.apply(x), use_reentrant=False)

    (y := compile(f)(x := scaled(4, device=device))).sum().backward()
    return seen(y, x.grad)


class _Wrap(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: Scaled(x, 3))
    backward = staticmethod(lambda ctx, grad: grad.inner)


class _Unwrap(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.inner.clone())
    backward = staticmethod(lambda ctx, grad: Scaled(grad, 5))


torch.compiler.allow_in_graph([_Wrap, _Unwrap])


@parity(devices=CPU)
def test_subclass_that_lives_only_inside_the_graph(compile, device):
    x = leaf(4, device=device)
    y = compile(lambda x: _Unwrap.apply(_Wrap.apply(x.sin()) * _Wrap.apply(x)).cos())(x)
    return y, torch.autograd.grad(y.sum(), x)


class Halved(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is torch.sin:
            args = (args[0] / 2,)
        return super().__torch_function__(func, types, args, kwargs or {})


@parity(devices=CPU)
def test_torch_function_subclass(compile, device):
    x = leaf(4, device=device)
    y = compile(lambda x: torch.sin(x) * 2)(x.as_subclass(Halved))
    y.sum().backward()
    return type(y), y.as_subclass(torch.Tensor), x.grad


def test_check_runs_every_stage():
    program = fulgurite.lower(heads).run_passes("default", check=True)
    given = two(4, device="cpu"), leaf(4, device="cpu"), two(4, device="cpu")
    torch.testing.assert_close(program(*given)[1].b, heads(*given)[1].b)
    assert not program.explain().fallbacks


def test_saving_and_export_say_why_they_cannot(tmp_path):
    program = fulgurite.lower(lambda x: x.sin(), (two(4, device="cpu"),))
    for attempt in (lambda: program.save(tmp_path / "f"), lambda: fulgurite.to_stablehlo(program)):
        with pytest.raises(fulgurite.Diagnostic, match="subclass of Tensor"):
            attempt()
