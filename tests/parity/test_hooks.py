"""Hooks on tensors, on autograd nodes and on saved tensors."""

import pytest
import torch
from parity.harness import leaf, names_of, parity, raised
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from fulgurite.passes.memory import stages


@parity
def test_hook_on_intermediate(compile, device):
    """A hook registered inside the function changes the gradient."""

    def f(x):
        hidden = x.sin()
        hidden.register_hook(lambda grad: grad.clamp(-0.25, 0.25))
        return (hidden * 3).sum()

    x = torch.randn(4, device=device, requires_grad=True)
    compile(f)(x).backward()
    return x.grad


@parity
def test_hook_on_output_sees_and_changes_the_gradient_from_inside(compile, device):
    def f(x):
        hidden = x.tanh()
        return hidden, hidden.square().sum()

    x, seen = leaf(4, device=device), []
    hidden, loss = compile(f)(x)
    hidden.register_hook(lambda grad: seen.append(grad.clone()) or grad * 3)
    (loss + hidden.sum()).backward()
    return seen, x.grad


@parity
def test_retain_grad_on_an_output_view_that_the_loss_reads(compile, device):
    def f(x):
        hidden = x.tanh()
        flat = hidden.view(-1)
        return flat, flat.square().sum() + hidden.sum()

    x = leaf(2, 2, device=device)
    flat, loss = compile(f)(x)
    flat.retain_grad()
    loss.backward()
    return flat.grad, x.grad


VIEWS = {
    "view of it": (lambda h: h.view(4), lambda y: y.view(2, 2)),
    "view of a part": (lambda h: h[0].view(1, 2), lambda y: y.view(2)),
    "same shape": (lambda h: h.view(2, 2), lambda y: y),
    "transposed back": (lambda h: h.t(), lambda y: y.t()),
    "transposed twice": (lambda h: h.t().t(), lambda y: y),
}


@names_of(VIEWS, "view of it", "same shape")
@pytest.mark.parametrize("with_base", [False, pytest.param(True, marks=pytest.mark.sweep)])
@parity(devices=["cpu"])
def test_hook_on_an_output_view_that_could_be_folded(compile, device, name, with_base):
    def f(x):
        shown, later = VIEWS[name]
        view = shown(hidden := x.tanh())
        return view, later(view).sin().sum() + hidden.square().sum(), with_base and hidden

    x, seen = leaf(2, 2, device=device), []
    view, loss, _ = compile(f)(x)
    view.register_hook(lambda grad: seen.append(grad.clone()) or grad * 3)
    loss.backward()
    return seen, x.grad


@parity
def test_output_view_that_the_loss_does_not_read_gets_no_gradient(compile, device):
    def f(x):
        hidden = x.tanh()
        return hidden.t(), hidden.square().sum()

    view, loss = compile(f)(leaf(2, 2, device=device))
    return torch.autograd.grad(loss, view, allow_unused=True)


@parity
def test_returned_view_of_an_input_is_on_the_path_of_the_loss(compile, device):
    def f(x):
        row = x[0]
        return row, row.sin().sum()

    row, loss = compile(f)(leaf(2, 2, device=device))
    return torch.autograd.grad(loss, row, allow_unused=True)


@parity
def test_equal_outputs_keep_separate_gradients(compile, device):
    def f(x):
        a, b = x.sin(), x.sin()
        return a, b, (a * 2 + b * 3).sum()

    a, b, loss = compile(f)(leaf(4, device=device))
    return torch.autograd.grad(loss, (a, b), allow_unused=True)


@parity
def test_input_hooks_fire_once_with_the_whole_gradient(compile, device):
    x, seen = leaf(4, device=device), []
    hidden = x * 2
    hidden.retain_grad()
    hidden.register_hook(lambda grad: seen.append(grad.clone()))
    x.register_post_accumulate_grad_hook(lambda x: seen.append(x.grad.clone()))
    a, b = compile(lambda h: (h.sin(), h.cos() * h))(hidden)
    (a + b).sum().backward()
    return seen, hidden.grad


@parity
def test_hook_of_an_unreached_input_does_not_fire(compile, device):
    a, b, seen = leaf(4, device=device), leaf(4, device=device), []
    b.register_hook(seen.append)
    b.register_post_accumulate_grad_hook(lambda _: seen.append("accumulated"))
    used, _ = compile(lambda a, b: (a.exp(), a.exp() * b))(a, b)
    used.sum().backward()
    return seen, a.grad, b.grad


@parity
def test_optimizer_step_inside_a_post_accumulate_hook(compile, device):
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 1)).to(device)

    def step(parameter):
        parameter.detach().sub_(parameter.grad, alpha=0.5)
        parameter.grad = None

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(step)
    compile(model)(torch.randn(2, 3, device=device)).sum().backward()
    return list(model.parameters())


@parity
def test_hook_registered_inside_records_each_backward(compile, device):
    seen = []

    def f(x):
        hidden = x.sin()
        hidden.register_hook(lambda grad: seen.append(grad.clone()))
        return hidden.square().sum()

    f, x = compile(f), leaf(4, device=device)
    for _ in range(2):
        f(x).backward()
    return seen, x.grad


@parity
def test_hook_registered_inside_on_an_input_outlives_the_call(compile, device):
    def f(x):
        x.register_hook(lambda grad: grad * 2)
        return x.sin()

    x = leaf(4, device=device)
    (compile(f)(x) + x).sum().backward()
    x.sum().backward()
    return x.grad


@parity
def test_hook_registered_inside_on_an_output_sees_outside_uses(compile, device):
    def f(x):
        hidden = x.sin()
        doubled = hidden * 2
        hidden.register_hook(lambda grad: grad * 5)
        return hidden, doubled

    x = leaf(4, device=device)
    sum(compile(f)(x)).sum().backward()
    return x.grad


@parity
def test_retain_grad_inside_the_function(compile, device):
    def f(x):
        hidden = x.sin()
        hidden.retain_grad()
        return hidden, hidden.square().sum()

    hidden, loss = compile(f)(leaf(4, device=device))
    loss.backward()
    return hidden.grad


@parity
def test_prehook_on_the_node_of_an_output(compile, device):
    x = leaf(4, device=device)
    y = compile(lambda x: x.sin() * 2)(x)
    y.grad_fn.register_prehook(lambda grads: tuple(grad * 3 for grad in grads))
    y.sum().backward()
    return x.grad


@parity
def test_saved_tensors_hooks_pack_what_backward_reads(compile, device):
    x, w, packed = leaf(2, 3, device=device), leaf(3, 3, device=device), []

    def pack(tensor):
        packed.append(tensor.detach().clone())
        return len(packed) - 1

    with saved_tensors_hooks(pack, packed.__getitem__):
        loss = compile(lambda x, w: (x @ w).tanh().sum())(x, w)
    x.detach().zero_()
    loss.backward()
    return bool(packed), x.grad, w.grad


@parity
def test_saved_tensors_may_be_unpacked_with_other_strides(compile, device):
    x, w = leaf(3, 4, device=device), leaf(4, 3, device=device)
    with saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        loss = compile(lambda x, w: (x.sin() * w).tanh().sum())(x.t(), w)
    loss.backward()
    return x.grad, w.grad


@parity
def test_eager_checkpoint_around_a_compiled_block(compile, device):
    block = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).to(device)
    compiled, x = compile(block), leaf(2, 3, device=device)
    for reentrant in (False, True):
        checkpoint(compiled, x, use_reentrant=reentrant).sum().backward()
    return x.grad, block[0].weight.grad


@parity
def test_activation_kept_by_a_forward_hook_can_be_differentiated(compile, device):
    model, kept = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).to(device), []
    model[0].register_forward_hook(lambda module, args, y: kept.append(y))
    loss = compile(model)(torch.randn(2, 2, 3, device=device)).sum()
    return torch.autograd.grad(loss, kept, allow_unused=True)


@parity
def test_first_call_under_saved_tensors_hooks_packs_only_real_tensors(compile, device):
    x, kinds = leaf(2, 2, device=device), set()
    with saved_tensors_hooks(lambda t: kinds.add(type(t)) or t.detach(), lambda t: t):
        loss = compile(lambda x: (x @ x).cumprod(0).sum())(x)
    return kinds, torch.autograd.grad(loss, x)


@parity
def test_output_overwritten_under_saved_tensors_hooks(compile, device):
    x = leaf(4, device=device)
    with saved_tensors_hooks(lambda t: t.detach(), lambda t: t):
        y = compile(lambda x: (x + 1).sin())(x)
    x.detach().zero_()
    return torch.autograd.grad(y.sum(), x)


@parity
def test_hook_on_an_input_before_a_compiled_write(compile, device):
    x, seen = leaf(4, device=device), []
    hidden = x * 2
    hidden.register_hook(lambda grad: seen.append(grad.clone()))
    y = compile(lambda hidden: hidden.mul_(3).sin())(hidden)
    hidden.register_hook(lambda grad: seen.append(grad.clone()))
    (y + hidden).sum().backward()
    return seen, x.grad


@parity
def test_saved_tensor_may_come_back_in_another_dtype(compile, device):
    x, y = (torch.arange(64.0, device=device).requires_grad_() for _ in range(2))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.half(), lambda t: t):
        product = compile(lambda x, y: x * y)(x, y)
    return torch.autograd.grad(product.sum(), (x, y))


@parity(rejects=True)
def test_global_hook_added_after_the_first_call(compile, device):
    program, x = compile(nn.Sequential(nn.Linear(2, 2)).to(device)), torch.ones(2, device=device)
    before = program(x)
    with nn.modules.module.register_module_forward_hook(lambda module, args, y: y * 2):
        return before, program(x)


@parity
def test_hooks_on_saved_tensors_may_be_prohibited(compile, device):
    x = torch.ones(2, device=device, requires_grad=True)
    with torch.autograd.graph.disable_saved_tensors_hooks("not here"):
        y = compile(lambda x: x.sin())(x)
        is_refused = raised(torch.autograd.graph.save_on_cpu().__enter__)
    return y, is_refused, torch.autograd.grad(y.sum(), x)


@pytest.mark.parametrize(
    "backend", [None, *(pytest.param(x, marks=pytest.mark.sweep) for x in ("eager", "aot_eager"))]
)
@parity
def test_backward_under_compiled_autograd(compile, device, backend, monkeypatch):
    def f(x, first, second, unused):
        hidden = (x @ first).tanh()
        hidden.register_hook(lambda grad: grad * 2)
        return ((hidden @ second).sin() @ x.t()).sum(), hidden @ unused

    monkeypatch.setattr(stages, "MIN_BYTES", 1)
    leaves = [leaf(3, 3, device=device) for _ in range(4)]
    loss, _ = compile(f)(*leaves)
    compiler = torch.compile(backend=backend) if backend else lambda graph: graph
    with torch._dynamo.compiled_autograd._enable(compiler):
        loss.backward(retain_graph=True)
        loss.backward()
    return [x.grad for x in leaves]
