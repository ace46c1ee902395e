import pytest
import torch
import torch.nn.functional as F
from parity.harness import DEVICES
from passes.stepping import assert_close, compile, gradients, peak_bytes

from fulgurite.dialects.torch import head_loss

ROWS, WIDTH, CLASSES = 96, 16, 1031


def inputs(dtype=torch.float32, rows=ROWS, device="cpu"):
    shapes = (2, rows // 2, WIDTH), (CLASSES, WIDTH), (CLASSES,)
    floats = [torch.randn(shape, device=device).to(dtype).requires_grad_() for shape in shapes]
    labels = torch.randint(CLASSES, (2, rows // 2), device=device)
    labels[0, 1] = -100
    return *floats, labels


def loss(x, weight, bias, labels, /, **options):
    logits = F.linear(x, weight, bias).float()
    return F.cross_entropy(logits.view(-1, CLASSES), labels.view(-1), **options)


def shifted(x, weight, bias, labels):
    logits = (x @ weight.t())[:, :-1].contiguous()
    return F.cross_entropy(logits.view(-1, CLASSES), labels[:, 1:].flatten()) + bias.sum()


def is_chunked(program):
    return "torch.linear_cross_entropy" in str(program)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "model",
    [
        loss,
        shifted,
        lambda *given: loss(*given, reduction="sum") / 64,
        lambda *given: loss(*given, reduction="none") * torch.linspace(0, 1, ROWS).to(given[0]),
        lambda x, weight, bias, labels: loss(x, weight.detach(), bias, labels) + weight.sum(),
        lambda x, weight, bias, labels: loss(x, weight, bias, labels * 0 - 100),
    ],
    ids=["mean", "shifted", "sum", "none", "frozen", "all_ignored"],
)
def test_chunks_give_eagers_loss_and_gradients(model, device):
    program, given = compile(model), inputs(device=device)
    assert_close(program(*given), model(*given))
    assert_close(gradients(program, *given), gradients(model, *given))
    assert is_chunked(program)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_is_as_near_to_float32_as_eager(dtype, autocast):
    given = inputs(torch.float32 if autocast else dtype)
    exact = gradients(loss, *(x.detach().float().requires_grad_() for x in given[:3]), given[3])
    program = compile(loss)
    with torch.autocast("cpu", dtype, enabled=autocast):
        errors = [
            [(a - b).norm() for a, b in zip(gradients(each, *given), exact, strict=True)]
            for each in (program, loss)
        ]
    assert is_chunked(program)
    assert all(ours < 2 * eagers for ours, eagers in zip(*errors, strict=True))


@pytest.mark.parametrize("device", DEVICES)
def test_gradient_of_a_half_precision_weight_is_rounded_once(device, monkeypatch):
    monkeypatch.setattr(head_loss, "_MIN_ROWS_ELSEWHERE", 128)
    given, program = inputs(torch.bfloat16, 1024, device), compile(loss)
    given[1].data *= 0.05  # Small logits, so that their own rounding hides nothing.
    exact = gradients(loss, *(x.detach().float().requires_grad_() for x in given[:3]), given[3])[1]
    ours, eagers = ((gradients(each, *given)[1] - exact).norm() for each in (program, loss))
    assert is_chunked(program) and ours < 1.05 * eagers


def test_sizes_may_change_and_gradients_may_be_differentiated():
    program = compile(loss, dynamic=True)
    for rows in (ROWS, 300, 6):
        given = inputs(rows=rows)
        slopes = (
            torch.autograd.grad(f(*given), given[0], create_graph=True)[0] for f in (program, loss)
        )
        assert_close(
            *(torch.autograd.grad(1e3 * slope.square().sum(), given[:3]) for slope in slopes)
        )
    assert is_chunked(program) and program.explain().compilations == 1


def test_logits_never_exist_whole():
    rows = 2048
    program = compile(loss)
    peak = peak_bytes(program, *inputs(rows=rows))
    assert peak < rows * CLASSES * 4 / 4
    assert program.explain().peak_bytes == pytest.approx(peak, rel=0.1)


def test_bad_label_raises_eagers_error():
    program, given = compile(loss), inputs()
    given[3][1, 1] = CLASSES
    with pytest.raises(IndexError, match="out of bounds"):
        program(*given)


@pytest.mark.parametrize(
    "model",
    [
        lambda *given: loss(*given, label_smoothing=0.1),
        lambda *given: loss(*given, weight=torch.linspace(1, 2, CLASSES)),
        lambda x, w, b, y: (
            F.cross_entropy(z := F.linear(x, w, b).flatten(0, 1), y.flatten()) + z.mean()
        ),
        lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b).flatten(0, 1).double(), y.flatten()),
    ],
    ids=["smoothing", "class_weights", "logits_used", "float64"],
)
def test_other_losses_stay_whole(model):
    program, given = compile(model), inputs()
    assert_close(gradients(program, *given), gradients(model, *given))
    assert not is_chunked(program)


def test_whole_cross_entropy_saves_no_float32_copy_of_the_logits():
    logits, labels = torch.randn(64, 512).bfloat16().requires_grad_(), torch.randint(512, (64,))
    program = compile(lambda logits, labels: F.cross_entropy(logits.float(), labels))
    program(logits, labels)
    assert program.explain().saved_bytes < logits.nbytes / 32
