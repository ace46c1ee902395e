import functools
import re

import pytest
import torch
import torch.nn.functional as F
from passes.stepping import assert_close, compile, gradients, held_bytes, peak_bytes, transformer
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import fulgurite
from fulgurite.passes import Rematerialize


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def saved_by(model, *inputs, pipeline="default"):
    program = compile(model, pipeline)
    assert_close(gradients(program, *inputs), gradients(model, *inputs))
    return program.explain().saved_bytes


def test_norm_and_activation_outputs_are_not_saved():
    model, x = transformer(2), leaf(4, 16, 32)
    # Each block keeps its input, qkv, attention, the middle of the stream, and the wide layer.
    wanted = (2 * (1 + 3 + 1 + 1 + 4) - 1) * x.nbytes
    assert wanted <= saved_by(model, x) < 1.03 * wanted


def test_post_norm_keeps_one_tensor_for_each_norm():
    layers = [nn.Linear(64, 64) for _ in range(4)]

    def model(x):
        for layer in layers:
            x = F.layer_norm(x + layer(x), (64,))
        return x

    x = leaf(32, 64)
    assert saved_by(model, x) < 4.2 * x.nbytes


def test_mask_is_saved_instead_of_the_floats_that_it_tests():
    x, weight = leaf(16, 32), torch.randn(32, 32)
    assert saved_by(lambda x: (x @ weight).relu().sum(0), x) == x.numel()


def test_views_of_one_storage_count_once():
    def model(x):
        a, b = (x @ x).chunk(2)
        return a * b

    x = leaf(8, 8)
    assert saved_by(model, x) == x.nbytes


def test_lower_budgets_save_less_peak_lower_and_keep_the_gradients():
    model, x = transformer(4, dropout=0.2), leaf(8, 32, 32)
    programs = {share: compile(model, f"default{{budget={share}}}") for share in (1, 0.6, 0.25)}
    for program in programs.values():
        assert_close(gradients(program, x), gradients(programs[1], x))
    saved = {share: program.explain().saved_bytes for share, program in programs.items()}
    for share in (0.6, 0.25):
        assert (share - 0.1) * saved[1] < saved[share] <= share * saved[1]
    full, medium, low = (peak_bytes(program, x) for program in programs.values())
    assert low < medium < 0.85 * full


def test_budget_recomputes_the_cheaper_of_two_products():
    given = leaf(64, 16), leaf(16, 256), leaf(64, 1024), leaf(1024, 256)
    model = lambda a, small, b, large: (a @ small).sin() + (b @ large / 32).sin()
    program = compile(model, "default{budget=0.5}")
    assert_close(gradients(program, *given), gradients(model, *given))
    backward = str(program).partition("func.func @backward")[2].partition("func.func")[0]
    assert backward.count("aten.mm") == 4 + 1
    assert re.search(r"aten.mm.default\(%arg0, %arg1\)", backward)


def test_budget_in_bytes_holds_for_sizes_that_come_later():
    program = compile(transformer(1), 'default{budget="200KiB"}', dynamic=True)
    for batch in (2, 16):
        x = leaf(batch, 16, 32)
        assert held_bytes(program, x) - x.nbytes <= 200 * 1024
    assert program.explain().compilations == 2


@torch.library.custom_op("budget::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return x + 1


opaque.register_fake(torch.empty_like)


def test_budget_that_cannot_be_met_names_the_least_possible():
    x, w = torch.randn(16, 16), leaf(16, 16)
    model = lambda x, w: (opaque(x) @ w).sin()
    with pytest.raises(ValueError, match=r"allows 204 .* least possible is 2,048 ") as refusal:
        compile(model, "default{budget=0.1}")(x, w)
    assert __file__ in str(refusal.value)
    least = re.search(r"\(budget=(.+?)\)", str(refusal.value))[1]
    assert saved_by(model, x, w, pipeline=f"default{{budget={least}}}") <= 2048


@pytest.mark.parametrize("budget", [-0.1, 1.5, 4096, "4 gigs", "", float("nan"), True])
def test_bad_budget_is_refused(budget):
    with pytest.raises(ValueError, match="a fraction from 0 to 1, or a size"):
        Rematerialize(budget)


def keep_products(context, op, *args, **kwargs):
    return op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)


@pytest.mark.parametrize("policy", [None, keep_products], ids=["plain", "selective"])
def test_checkpoint_is_honoured_and_holds_no_more_than_in_eager(policy):
    blocks, x = transformer(3), leaf(4, 32, 32)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    options = {"context_fn": contexts} if policy else {}

    def model(x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False, **options)
        return x

    program, leaves = compile(model), list(blocks.parameters())
    assert_close(gradients(program, x, leaves=leaves), gradients(model, x, leaves=leaves))
    assert not program.explain().fallbacks
    assert held_bytes(program, x) <= held_bytes(model, x)
    products = program.explain().library_calls
    assert products.get("aten.addmm.default" if policy else "aten.linear.default") == (
        12 if policy else 21
    )


def test_checkpoint_redraws_what_aten_drew_and_leaves_the_generator_alone():
    model = lambda x: checkpoint(lambda x: x * torch.randn_like(x), x, use_reentrant=False)
    program, x = compile(model), torch.ones(64, 64, requires_grad=True)
    y = program(x)
    state = torch.get_rng_state()
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert torch.equal(state, torch.get_rng_state())
    assert program.explain().saved_bytes == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_kernel_spans_the_layers_or_hands_on_a_widened_stream(dtype):
    x = torch.randn(2, 8, 32, dtype=dtype, requires_grad=True)
    module = fulgurite.lower(transformer(5).to(dtype), (x,)).ir
    fulgurite.run_pipeline(module, "default")
    kernels = [op for op in module.walk() if op.name == "fusion.launch"]
    assert max(len(kernel.results) for kernel in kernels) <= 6
    assert {y.dtype for kernel in kernels for y in kernel.values if y.numel >= x.numel()} == {dtype}


def test_share_spares_a_small_graph_after_a_break():
    blocks, x = transformer(2), leaf(2, 8, 32)

    def model(x):
        x = blocks(x)
        torch._dynamo.graph_break()
        return x.relu().sum()

    assert saved_by(model, x, pipeline="default{budget=0.5}") < 0.55 * saved_by(model, x)
