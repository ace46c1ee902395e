"""Backward hands gradients over as they are done, and hooks run in between."""

import gc
import weakref

import pytest
import torch
from parity.harness import parity, raised
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulgurite
from fulgurite.passes.memory import stages

EVENTS = []


@pytest.fixture(autouse=True)
def _small_stages(monkeypatch):
    monkeypatch.setattr(stages, "MIN_BYTES", 1)
    EVENTS.clear()


@torch.library.custom_op("stages::note", mutates_args=())
def note(x: torch.Tensor, event: str) -> torch.Tensor:
    EVENTS.append(event)
    return x.clone()


def _remember_event(ctx, inputs, output):
    ctx.event = inputs[1]


note.register_fake(lambda x, event: torch.empty_like(x))
note.register_autograd(
    lambda ctx, grad: (note(grad, f"back through {ctx.event}"), None), setup_context=_remember_event
)


def stack(device):
    layers = [(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()) for _ in range(3)]
    return nn.Sequential(*(each for layer in layers for each in layer)).to(device)


def gradients(model):
    return [p.grad for p in model.parameters()]


def test_late_layers_have_their_gradients_before_backward_reaches_early_ones():
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
    for at, layer in enumerate(layers):
        layer.weight.register_post_accumulate_grad_hook(lambda _, at=at: EVENTS.append(at))

    def forward(x):
        for at, layer in enumerate(layers):
            x = layer(note(x, str(at))).tanh()
        return x.sum()

    program = fulgurite.lower(forward, fullgraph=True).run_passes("default")
    program(torch.randn(32, 8, requires_grad=True)).backward()
    for at in (3, 2, 1):
        assert EVENTS.index(at) < EVENTS.index(f"back through {at - 1}")


@parity
def test_optimizer_that_steps_during_backward(compile, device):
    model = stack(device)

    @torch.no_grad()
    def step(p):
        p -= p.grad.mul_(0.5)
        p.grad = None

    program, x = compile(model), torch.randn(4, 8, device=device, requires_grad=True)
    for p in model.parameters():
        p.register_post_accumulate_grad_hook(step)
    for _ in range(2):
        program(x).square().sum().backward()
    return list(model.parameters()), x.grad


@parity
def test_hook_overwrites_a_gradient_that_earlier_layers_also_get(compile, device):
    model, offset = stack(device), torch.zeros(4, 8, device=device, requires_grad=True)

    @offset.register_post_accumulate_grad_hook
    def _(p):
        p.grad.zero_()

    program = compile(lambda x: (model(x) + offset).sin().sum())
    program(torch.randn(4, 8, device=device)).backward()
    return gradients(model)


@parity
def test_hook_overwrites_a_weight_that_backward_still_needs(compile, device):
    model = stack(device)
    loss = compile(model)(torch.randn(4, 8, device=device, requires_grad=True)).sum()
    model[-2].weight.register_hook(lambda grad: (model[0].weight.detach().zero_(), grad)[1])
    return raised(loss.backward)


@parity
def test_some_inputs_twice_and_second_order(compile, device):
    model = stack(device).double()
    loss = compile(model)(torch.randn(4, 8, device=device, dtype=torch.float64)).square().sum()
    first, last = model[0].weight, model[-2].weight
    parts = [torch.autograd.grad(loss, p, retain_graph=True) for p in (last, first, last)]
    grads = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    sum(grad.square().sum() for grad in grads).backward()
    return parts, gradients(model)


@parity
def test_hook_draws_while_backward_redraws(compile, device):
    weights = [torch.rand(8, device=device, requires_grad=True) for _ in range(3)]

    def forward(x):
        for weight in weights:
            x = checkpoint(
                lambda x, w=weight: x * w * torch.poisson(w.detach()), x, use_reentrant=False
            )
        return x.sum()

    loss, draws = compile(forward)(torch.randn(8, device=device)), []
    for weight in weights:
        weight.register_hook(lambda _: draws.append(torch.rand(2, device=device)))
    loss.backward()
    return draws, [weight.grad for weight in weights]


def test_gradients_are_not_copied_on_their_way_into_grad():
    model, handed = stack("cpu"), {}
    loss = fulgurite.lower(model).run_passes("default")(torch.randn(4, 8)).sum()
    for p in model.parameters():
        p.register_hook(lambda grad, p=p: handed.update({p: grad.data_ptr()}))
    loss.backward()
    assert all(p.grad.data_ptr() == handed[p] for p in model.parameters())


def test_backward_that_stops_early_frees_what_it_saved():
    model, x = stack("cpu"), torch.randn(4, 8)
    loss = fulgurite.lower(model).run_passes("default")(x).sum()
    storage = weakref.ref(x.untyped_storage())
    del x
    gc.collect()
    assert storage() is not None
    gc.disable()
    try:
        torch.autograd.grad(loss, model[-2].weight)
        assert storage() is None
    finally:
        gc.enable()


@parity
def test_value_outlives_a_view_of_it_that_moves_to_an_earlier_stage(compile, device):
    def forward(x):
        sums, copy = x.sum(0), x * 1
        sums[-1] = copy.sum()
        return copy, sums, x

    f, seen = compile(forward), []
    for shape in ((12, 70), (3, 4)):
        x = torch.randn(shape, device=device, requires_grad=True)
        seen.append(torch.autograd.grad(sum(each.square().sum() for each in f(x)), x))
    return seen
