import math

import pytest
import torch
import torch.nn.functional as F
from passes.stepping import assert_close, compile, gradients


def positions(rows, columns):
    return torch.arange(rows)[:, None], torch.arange(columns)


def packed(rows, columns, step=1):
    """As Hugging Face models find the sequences that are packed into one row."""
    ids = torch.arange(columns)[None] * step
    sequence = (torch.diff(ids, prepend=ids[:, :1] - 1, dim=-1) != 1).cumsum(-1)
    i, j = positions(rows, columns)
    return (j <= i) & (sequence[0, i] == sequence[0, j])


CAUSAL = {
    "compared": lambda n, m: torch.ge(*positions(n, m)),
    "tril": lambda n, m: torch.ones(n, m, dtype=torch.bool).tril(),
    "negated": lambda n, m: ~torch.ones(n, m, dtype=torch.bool).triu(1),
    "additive": lambda n, m: torch.full((n, m), -math.inf).triu(1),
    "lowest_float": lambda n, m: torch.zeros(n, m).masked_fill(
        torch.lt(*positions(n, m)), torch.finfo().min
    ),
    "packed": packed,
}
OTHERS = {
    "one_ahead": lambda n, m: torch.ones(n, m, dtype=torch.bool).tril(1),
    "first_key_only": lambda n, m: (torch.arange(m) < 1)[None],
    "upper": lambda n, m: torch.le(*positions(n, m)),
    "window": lambda n, m: torch.ones(n, m, dtype=torch.bool).tril().triu(-2),
    "soft": lambda n, m: torch.full((n, m), -2.0).triu(1),
    "biased": lambda n, m: torch.full((n, m), -math.inf).triu(1) + torch.arange(m) / 4,
    "every_token_alone": lambda n, m: packed(n, m, step=2),
    # Causal at the size that is compiled, but not at the next.
    "wide_window": lambda n, m: torch.ones(n, m, dtype=torch.bool).tril().triu(-8),
}


def check(model, lengths=(6, 12), device="cpu", heads=4):
    program = compile(model, dynamic=True)
    for length in lengths:
        given = [
            torch.randn(2, n, length, 8, device=device, requires_grad=True)
            for n in (4, heads, heads)
        ]
        assert_close(gradients(program, *given), gradients(model, *given))
    return program


def attending(mask):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, mask(q.shape[2], k.shape[2]))


@pytest.mark.parametrize("name", CAUSAL)
def test_causal_mask_is_proven_for_all_lengths(name):
    program = check(attending(CAUSAL[name]))
    assert program.explain().compilations == 1
    assert "is_causal = true" in str(program) and "attn_mask" not in str(program)


@pytest.mark.parametrize("name", OTHERS)
def test_other_mask_stays(name):
    assert "is_causal = true" not in str(check(attending(OTHERS[name])))


def test_mask_that_is_an_input_is_not_assumed_to_stay_causal():
    q = torch.randn(2, 2, 4, 8)
    program = compile(lambda mask: F.scaled_dot_product_attention(q, q, q, mask))
    for mask in (torch.ones(4, 4).tril().bool(), torch.ones(4, 4).triu().bool()):
        assert_close(program(mask), F.scaled_dot_product_attention(q, q, q, mask))


@pytest.mark.parametrize("scale", [0.0, -1.0])
def test_scale_that_a_causal_kernel_cannot_take_keeps_the_mask(scale):
    q, mask = torch.randn(1, 2, 5, 8), lambda: torch.ones(5, 5, dtype=torch.bool).tril()
    model = lambda q: F.scaled_dot_product_attention(q, q, q, mask(), scale=scale)
    assert_close(compile(model)(q), model(q))


def test_mask_that_hides_nothing_is_dropped():
    program = check(attending(lambda n, m: torch.arange(m).expand(n, m) >= 0))
    assert "attn_mask" not in str(program) and "is_causal = true" not in str(program)


def with_a_mask_of_rows(least, **options):
    """As BERT passes it while traced. No fused kernel takes a mask whose last stride is 0."""

    def model(x, own_dtype=None):
        q, k, v = (each.transpose(1, 2).to(own_dtype or x.dtype) for each in x.unbind(0))
        length = q.shape[2]
        mask = (torch.arange(length, device=x.device) >= least)[:, None].expand(2, 1, -1, length)
        return F.scaled_dot_product_attention(q, k, v, mask, **options).to(x.dtype)

    return model


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("least", "is_fused"), [(0, True), (1, False)])
def test_mask_that_only_ruled_out_the_fused_kernels_is_dropped(dtype, least, is_fused):
    model = with_a_mask_of_rows(least, scale=0.3)
    x = torch.randn(3, 2, 16, 4, 8, device="cuda", dtype=dtype, requires_grad=True)
    program, tolerance = compile(model), 1e-4 if dtype == torch.float32 else 5e-2
    actual, expected = gradients(program, x), gradients(model, x)
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert program(x).stride() == model(x).stride()
    assert ("aten.bmm" not in str(program)) == is_fused


@pytest.mark.cuda
def test_recovered_kernel_keeps_dropout_and_the_precision_that_was_asked_for():
    x = torch.ones(3, 2, 16, 4, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    program = compile(with_a_mask_of_rows(0, dropout_p=0.5))
    y = program(x, torch.float32).float()
    assert y.std() > 0.1 and abs(y.mean() - 1) < 0.1
    # Flash attention takes no f32.
    assert "efficient_attention" in str(program) and "native_dropout" not in str(program)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_repeated_heads_are_not_copied(device):
    def model(q, k, v):
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
        return F.scaled_dot_product_attention(q, *(x.repeat_interleave(2, 1) for x in (k, v)), mask)

    program = check(model, device=device, heads=2)
    assert "is_causal = true" in str(program)
    if device == "cpu":  # On CUDA, only the kernels for half precision share heads.
        assert "prim.broadcast" not in str(program)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_repeated_heads_are_not_copied_beside_a_mask_that_stays(device):
    def model(q, k, v):
        mask = k[:, :1, None, :, 0] > -1
        return F.scaled_dot_product_attention(q, *(x.repeat_interleave(2, 1) for x in (k, v)), mask)

    program = check(model, device=device, heads=2)
    assert device != "cpu" or "prim.broadcast" not in str(program)


@pytest.mark.one_torch
@pytest.mark.parametrize("name", ["qwen2", "gpt2"])
def test_language_models_attend_causally_in_one_graph(name):
    from benchmarks.workloads import WORKLOADS

    workload = WORKLOADS[name](False, 1)
    program = compile(workload.model, "recover-attention", kwargs=workload.inputs)
    assert "is_causal = true" in str(program.graphs[0]) and "attn_mask" not in str(program)
