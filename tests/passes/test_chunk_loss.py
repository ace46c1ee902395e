import pytest
import torch
import torch.nn.functional as F
from parity.harness import DEVICES
from passes.stepping import assert_close, compile, gradients, peak_bytes
from torch.utils.checkpoint import checkpoint

import fulgurite
from fulgurite import analysis, targets
from fulgurite.passes import chunk_loss, decompose
from fulgurite.passes.chunking import emitting

ROWS, WIDTH, CLASSES = 96, 16, 1031
# Unfused `prim` ops show what the rewrite has made, and need no compiler.
UNFUSED = "canonicalize,chunk-loss,autodiff,decompose"


def inputs(dtype=torch.float32, rows=ROWS, device="cpu", batch=2):
    shapes = (batch, rows // batch, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    floats = [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]
    labels = torch.randint(CLASSES, shapes[0][:2], device=device)
    labels[0, 1] = -100
    return *floats, labels


def entropy(logits, labels, **options):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **options)


def loss(x, weight, bias, labels, /, **options):
    return entropy(F.linear(x, weight, bias).float(), labels, **options)


def shifted(x, weight, bias, labels):
    logits = (30 * ((x @ weight.t() + bias) / 30).tanh())[:, :-1].contiguous()
    return entropy(logits, labels[:, 1:])


def with_z_loss(x, weight, bias, labels):
    logits = F.linear(x, weight, bias)
    return entropy(logits, labels) + 1e-2 * logits.logsumexp(-1).square().mean()


def distilled(x, weight, bias, labels):
    student = F.linear(x, weight, bias).log_softmax(-1)
    with torch.no_grad():
        teacher = F.linear(x.cos(), weight.sin()).softmax(-1)
    return F.kl_div(student, teacher, reduction="batchmean")


def two_students(x, weight, bias, labels):
    first, second = F.linear(x, weight, bias), F.linear(x.cos(), weight.sin())
    return entropy(first, labels) + F.mse_loss(first, second)


def by_sequence(x, weight, bias, labels):
    scores = (F.linear(x, weight, bias) * x[:, :1, :1].sigmoid()).log_softmax(-1)
    return scores.gather(-1, labels.clamp(min=0)[..., None]).sum((1, 2)).div(500).sigmoid().mean()


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-1e-3, 1e-3)


def matmuls(program):
    """How many of the layer's size a step takes."""
    total = analysis.cost_by_module(program.ir)[""].matmul_flops
    return round(total / (2 * ROWS * WIDTH * CLASSES))


def is_chunked(program):
    return "func.call @chunk" in str(program)


def agrees(model, given, pipeline=UNFUSED):
    program = compile(model, pipeline)
    assert_close(program(*given), model(*given))
    assert_close(gradients(program, *given), gradients(model, *given))
    return program


LOSSES = {
    "mean": (loss, 3),
    "sum": (lambda *given: loss(*given, reduction="sum") / 64, 3),
    "frozen": (lambda x, w, b, y: loss(x, w.detach(), b, y) + w.sum(), 2),
    "all_ignored": (lambda x, w, b, y: loss(x, w, b, y * 0 - 100), 3),
    "smoothing": (lambda *given: loss(*given, label_smoothing=0.1), 3),
    "class_weights": (lambda x, w, b, y: loss(x, w, b, y, weight=b.detach().exp()), 3),
    "capped_and_shifted": (shifted, 3),
    "learned_scale": (lambda x, w, b, y: entropy(F.linear(x, w) * b[0].exp(), y), 3),
    "fewer_classes": (lambda x, w, b, y: entropy(F.linear(x, w, b)[..., :1000], y % 1000), 3),
    "float64": (lambda x, w, b, y: entropy(F.linear(x, w, b).double(), y), 3),
    "aten_op": (lambda x, w, b, y: entropy(F.linear(x, w).hypot(b), y), 3),
    "z_loss": (with_z_loss, 3),
    "distilled": (distilled, 4),
    "two_students": (two_students, 6),
    "weighted_rows": (lambda *g: (loss(*g, reduction="none") * (g[3].flatten() % 3)).mean(), 3),
    "root": (lambda *given: loss(*given).sqrt(), 3),
    # No one scalar gives these cotangents, so backward computes the logits again.
    "none": (lambda *given: loss(*given, reduction="none"), 4),
    "by_sequence": (by_sequence, 4),
    "clipped": (lambda *given: Clipped.apply(loss(*given, reduction="none")).sum(), 4),
    "checkpoint": (lambda *given: checkpoint(loss, *given, use_reentrant=False), 4),
}


@pytest.mark.parametrize(("model", "count"), LOSSES.values(), ids=LOSSES)
def test_chunks_give_eagers_loss_and_gradients(model, count, monkeypatch):
    monkeypatch.setattr(chunk_loss, "_MIN_BYTES_WITHOUT_LABELS", 0)
    # The rows do not divide into two chunks.
    program = agrees(model, inputs(rows=ROWS + 3, batch=3), f"inline,{UNFUSED}")
    assert is_chunked(program) and matmuls(program) == count


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "name",
    [
        name if name in ("mean", "none") else pytest.param(name, marks=pytest.mark.sweep)
        for name in LOSSES
    ],
)
def test_chunks_in_kernels(name, device, monkeypatch):
    monkeypatch.setattr(chunk_loss, "_MIN_BYTES_WITHOUT_LABELS", 0)
    assert is_chunked(agrees(LOSSES[name][0], inputs(device=device), "default"))


def test_equal_heads_are_chunked_and_not_made_one_function():
    def heads(x, weight, bias, labels):
        return (
            sum(with_z_loss(x * scale, weight, bias, labels) for scale in x[0, 0, :4].unbind()) / 4
        )

    program = agrees(heads, inputs(), "chunk-loss,outline-repeats{times=3},autodiff,decompose")
    assert str(program).count("func.call @chunk") == 8


def test_without_a_target(monkeypatch):
    monkeypatch.setattr(type(targets.target("c")), "missing", lambda self: "there is no compiler")
    monkeypatch.setattr(decompose, "_warned", set())
    with pytest.warns(UserWarning, match="through ATen"):
        assert is_chunked(agrees(loss, inputs(), "default"))


def test_without_gradients():
    program, given = compile(with_z_loss, UNFUSED), inputs()
    with torch.no_grad():
        assert_close(program(*given), with_z_loss(*given))
    assert is_chunked(program) and matmuls(program) == 1


def test_a_nan_in_the_cotangent_reaches_no_ignored_row():
    program, given = compile(loss, UNFUSED), inputs()
    nan = torch.tensor(torch.nan)
    ours, eagers = (torch.autograd.grad(f(*given), given[:3], nan) for f in (program, loss))
    assert_close(ours, eagers)
    assert is_chunked(program) and not ours[0][0, 1].any()


def masked(x, weight, bias, labels):
    logits = F.linear(x, weight, bias).masked_fill(torch.arange(CLASSES) >= 1000, -1e9)
    return entropy(logits, labels % 1000)


@pytest.mark.parametrize("model", [masked, LOSSES["fewer_classes"][0]])
def test_a_nan_in_the_cotangent_reaches_no_masked_class(model):
    program, given = compile(model, UNFUSED), inputs()
    nan = torch.tensor(torch.nan)
    ours, eagers = (torch.autograd.grad(f(*given), given[:3], nan) for f in (program, model))
    assert_close(ours, eagers)
    assert matmuls(program) == 3 and is_chunked(program) and not ours[1][1000:].any()


@pytest.mark.parametrize("dims", [(-1,), (0, 1, 2)])
def test_a_logit_is_evaluated_once_where_it_is_compared_with_a_maximum(dims):
    def hits(x, weight, bias, labels):
        logits = F.linear(x, weight, bias).atan()
        return logits.gather(-1, labels.abs()[..., None]) == logits.amax(dims, keepdim=True)

    program, given = compile(hits, f"{UNFUSED},rematerialize,fuse"), inputs()
    with torch.no_grad():
        assert_close(program(*given), hits(*given))
    assert "torch.pin" in str(program) and is_chunked(program) == (dims == (-1,))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_near_to_float32_as_eager(dtype, autocast):
    given = inputs(torch.float32 if autocast else dtype)
    exact = gradients(loss, *(x.detach().float().requires_grad_() for x in given[:3]), given[3])
    program = compile(loss, "default" if autocast and dtype == torch.bfloat16 else UNFUSED)
    with torch.autocast("cpu", dtype, enabled=autocast):
        errors = [
            [(a - b).norm() for a, b in zip(gradients(each, *given), exact, strict=True)]
            for each in (program, loss)
        ]
    assert is_chunked(program) and matmuls(program) == (4 if dtype == torch.float16 else 3)
    assert all(ours < 2 * eagers for ours, eagers in zip(*errors, strict=True))


@pytest.mark.parametrize("device", DEVICES)
def test_gradient_of_a_half_precision_weight_is_rounded_once(device, monkeypatch):
    monkeypatch.setattr(emitting, "_MIN_ROWS_ELSEWHERE", 128)
    given, program = inputs(torch.bfloat16, 1024, device), compile(loss)
    given[1].data *= 0.05  # Small logits, so that their own rounding hides nothing.
    exact = gradients(loss, *(x.detach().float().requires_grad_() for x in given[:3]), given[3])[1]
    ours, eagers = ((gradients(each, *given)[1] - exact).norm() for each in (program, loss))
    assert is_chunked(program) and ours < 1.05 * eagers
    assert str(program).count("mem.accumulates") == 7


def test_sizes_may_change_and_gradients_may_be_differentiated():
    program = compile(loss, dynamic=True)
    for rows, batch in ((ROWS, 2), (303, 3), (6, 2)):
        given = inputs(rows=rows, batch=batch)
        assert_close(gradients(program, *given), gradients(loss, *given))
        slopes = (
            torch.autograd.grad(f(*given), given[0], create_graph=True)[0] for f in (program, loss)
        )
        assert_close(
            *(torch.autograd.grad(1e3 * slope.square().sum(), given[:3]) for slope in slopes)
        )
    assert is_chunked(program) and program.explain().compilations == 1


def test_far_more_rows_get_more_chunks():
    program, counts = compile(loss, UNFUSED, dynamic=True), []
    for rows in (ROWS, 1100):
        given = inputs(rows=rows)
        assert_close(gradients(program, *given), gradients(loss, *given))
        counts.append(str(program).count("func.call @chunk"))
    assert counts[0] == 2 and counts[1] >= 8


@fulgurite.module_pass
def of_a_user(module):
    """The calls of repeated layers are inlined for it."""


@pytest.mark.parametrize(
    "pipeline",
    ["default", "default{budget=0.1}", fulgurite.insert_pass(of_a_user, after="decompose")],
    ids=["default", "budget", "with_a_pass"],
)
def test_logits_never_exist_whole(pipeline):
    rows = 2048
    program = compile(loss, pipeline)
    peak = peak_bytes(program, *(given := inputs(rows=rows)))
    assert_close(gradients(program, *given), gradients(loss, *given))
    assert peak < rows * CLASSES * 4 / 4
    report = program.explain()
    assert report.peak_bytes == pytest.approx(peak, rel=0.1) and not report.fallbacks


def test_bad_label_raises_eagers_error():
    program, given = compile(loss), inputs()
    given[3][1, 1] = CLASSES
    with pytest.raises(IndexError, match="out of bounds"):
        program(*given)


def test_effects_keep_their_order():
    def model(x, weight, bias, labels):
        losses = loss(x, weight, bias, labels, reduction="none")
        noise = torch.randn_like(losses) + torch.normal(losses.detach(), 1)
        return (losses * noise).mean() + (
            loss(x, weight, bias, labels, reduction="none") * torch.randn(ROWS)
        ).mean()

    program, given = compile(model, UNFUSED), inputs()
    assert_close(gradients(program, *given), gradients(model, *given))
    assert is_chunked(program)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda z: z - z.mean(), "a row needs the result of other rows"),
        (lambda z: z.softmax(1), "prim.amax needs more than one row"),
        (lambda z: z.cumsum(-1), "cumsum.default needs more than one row"),
    ],
)
def test_explain_says_why_the_logits_stay_whole(change, reason):
    program = agrees(lambda x, w, b, y: entropy(change(F.linear(x, w, b)), y), inputs())
    assert not is_chunked(program) and reason in str(program.explain().remarks)


def test_whole_cross_entropy_saves_no_float32_copy_of_the_logits():
    logits, labels = torch.randn(64, 512).bfloat16().requires_grad_(), torch.randint(512, (64,))
    program = compile(lambda logits, labels: F.cross_entropy(logits.float(), labels))
    program(logits, labels)
    assert program.explain().saved_bytes < logits.nbytes / 32
