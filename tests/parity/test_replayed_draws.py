"""Code that restores the generator gets the same mask again, whichever of its runs is compiled."""

import pytest
import torch
import torch.nn.functional as F
from parity.harness import DEVICES, leaf, parity
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fulgurite


def block(x):
    return F.dropout(x.t(), 0.3).sin() * torch.rand_like(x).t()


def generators(device):
    return torch.cuda if device == "cuda" else torch


@parity
@pytest.mark.parametrize("compiled", ["first", "second", "first with grad"])
def test_function_that_restores_the_generator(compile, device, compiled):
    first, second = (block, compile(block)) if compiled == "second" else (compile(block), block)

    class Reversible(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x, ctx.state = x.detach().requires_grad_(), generators(device).get_rng_state()
            with torch.set_grad_enabled(compiled == "first with grad"):
                return first(ctx.x).detach()

        @staticmethod
        def backward(ctx, grad):
            generators(device).set_rng_state(ctx.state)
            with torch.enable_grad():
                return torch.autograd.grad(second(ctx.x), ctx.x, grad)

    x = leaf(6, 50, device=device)
    y = Reversible.apply(x)
    return y, torch.autograd.grad(y.sum(), x)


@parity
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_around_a_program_that_has_trained_without_one(compile, device, reentrant):
    f, x = compile(lambda x: block(x)), leaf(6, 50, device=device)
    f(x)
    torch.manual_seed(1 + reentrant)
    y = checkpoint(f, x, use_reentrant=reentrant)
    y.sum().backward()
    return y, x.grad


@parity
def test_gradient_caching_runs_without_grad_and_then_with_it(compile, device):
    f, pieces, states = compile(block), leaf(2, 6, 50, device=device), []
    with torch.no_grad():
        cached = [states.append(generators(device).get_rng_state()) or f(x) for x in pieces]
    again = [generators(device).set_rng_state(states[at]) or f(x) for at, x in enumerate(pieces)]
    return cached, again, torch.autograd.grad(sum(again).sum(), pieces)


@parity
def test_draw_without_grad_beside_ops_with_grad(compile, device):
    def f(x):
        with torch.no_grad():
            hidden = block(x)
        return hidden + x.t()

    return compile(f)(leaf(6, 50, device=device))


def test_plain_training_step_keeps_its_fused_draws():
    program, x = (
        fulgurite.lower(lambda x: F.dropout(x)).run_passes("default"),
        leaf(9, device="cpu"),
    )
    with torch.no_grad():
        program(x)
    for _ in range(2):
        program(x).sum().backward()
    assert ["prim.uniform" in str(graph) for graph in program.graphs] == [False, True]


@parity
def test_gradient_caching_through_another_line(compile, device):
    first = compile(lambda x: F.dropout(x, 0.3))
    second = compile(lambda x: F.dropout(x, 0.3) * 1)
    x, state = leaf(6, 50, device=device), generators(device).get_rng_state()
    with torch.no_grad():
        cached = first(x)
    generators(device).set_rng_state(state)
    return cached, second(x)


@parity
@pytest.mark.parametrize("replay", ["with grad", "without grad", "inference", "in backward"])
def test_replay_of_a_plain_training_step(compile, device, replay):
    f, x, seen = compile(block), leaf(6, 50, device=device), []
    state = generators(device).get_rng_state()

    def again(*_):
        generators(device).set_rng_state(state)
        modes = {"inference": torch.inference_mode, "without grad": torch.no_grad}
        with modes.get(replay, torch.enable_grad)():
            seen.append(f(x))

    y = f(x)
    if replay == "in backward":
        y.register_hook(again)
        y.sum().backward()
    else:
        again()
    return torch.allclose(y, seen[0], atol=1e-6)


@parity(devices=DEVICES[1:])
def test_attention_keeps_its_kernel_where_its_dropout_may_be_replayed(compile, device):
    def attend(q):
        mask = torch.ones(8, 8, dtype=torch.bool, device=device).tril()
        return F.scaled_dot_product_attention(q, q, q, mask, dropout_p=0.5)

    f, q = compile(attend), torch.randn(1, 2, 8, 16, dtype=torch.half, device=device)
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    with sdpa_kernel(kernels):
        return f(q), f is attend or "flash" not in str(f)
