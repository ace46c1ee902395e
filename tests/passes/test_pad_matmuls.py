"""Padded products give eager's values, strides and gradients."""

import pytest
import torch
import torch.nn.functional as F
from parity.harness import DEVICES, assert_same, layout

import fulgurite
from fulgurite.ir import functions
from fulgurite.passes import Default, PadProducts

pytestmark = pytest.mark.parametrize("device", DEVICES)

# Each function, and the shapes of its arguments.
PRODUCTS = {
    "linear": (F.linear, (2, 5, 16), (13, 16), (13,)),
    "linear-inner": (F.linear, (10, 13), (11, 13)),
    "mm": (torch.mm, (9, 11), (11, 13)),
    "mm-transposed": (lambda a, b: a.t() @ b.t(), (11, 9), (13, 11)),
    "addmm-matrix": (lambda c, a, b: torch.addmm(c, a.t(), b), (9, 13), (11, 9), (11, 13)),
    "addmm-column": (lambda *given: torch.addmm(*given, alpha=2), (9, 1), (9, 11), (11, 13)),
    "chain": (lambda x, a, b: F.linear(F.linear(x, a).relu(), b), (9, 8), (13, 8), (11, 13)),
}


def compiled(model, device, padded=True, **options):
    passes = list(Default("nvfuser" if device == "cpu" else "auto").passes())
    passes.remove(PadProducts())
    if padded:
        passes.insert([step.name for step in passes].index("fuse"), PadProducts(device, smallest=8))
    return fulgurite.lower(model, **options).run_passes(passes)


def whole_numbers(shapes, device):
    """Small ones, whose sums are exact in any order."""
    drawn = (torch.randint(-1, 2, shape, device=device) for shape in shapes)
    return [x.bfloat16().requires_grad_() for x in drawn]


def observe(function, inputs):
    y = function(*inputs)
    grads = torch.autograd.grad(y, inputs, torch.ones_like(y))
    return y, layout(y), y.untyped_storage().nbytes(), grads


def product_widths(program):
    ops = (op for func in functions.functions(program.ir) for op in functions.body(func))
    products = (op for op in ops if op.name.split(".")[-2] in ("mm", "addmm", "linear"))
    return [op.values[0].shape[-1] for op in products]


@pytest.mark.parametrize("name", PRODUCTS)
def test_values_and_layouts(name, device):
    function, *shapes = PRODUCTS[name]
    inputs, program = whole_numbers(shapes, device), compiled(function, device)
    found = observe(program, inputs)
    assert_same(found, observe(function, inputs))
    unpadded = observe(compiled(function, device, padded=False), inputs)
    assert list(map(layout, found[-1])) == list(map(layout, unpadded[-1]))
    assert {width % 8 for width in product_widths(program)} == {0}


@pytest.mark.parametrize("name", ["linear-inner", "mm", "chain"])
def test_infinity_and_nan_stay_where_they_are(name, device):
    function, *shapes = PRODUCTS[name]
    inputs = [(x.detach() + 2).requires_grad_() for x in whole_numbers(shapes, device)]
    inputs[0].data[0, -1], inputs[0].data[1, 0], inputs[1].data[-1, -1] = torch.inf, torch.nan, 4
    found = observe(compiled(function, device), inputs)
    assert_same(found, observe(function, inputs))
    assert found[0][0].isinf().all() and found[0][2:].isfinite().all()


def test_symbolic_rows_need_no_recompile(device):
    program = compiled(F.linear, device, dynamic=False)
    for rows in (9, 12):
        inputs = whole_numbers([(rows, 16), (13, 16)], device)
        torch._dynamo.mark_dynamic(inputs[0], 0)
        assert_same(observe(program, inputs), observe(F.linear, inputs))
    assert product_widths(program) == [16, 16, 16]


def test_a_head_with_its_loss_holds_no_padded_copy(device):
    def head(x, weight, labels):
        logits = F.linear(x, weight)
        return F.cross_entropy(logits.float(), labels), logits

    def step(function):
        loss, logits = function(x, weight, labels)
        return logits, layout(logits), torch.autograd.grad(loss, (x, weight))

    x, weight = whole_numbers([(16, 16), (29, 16)], device)
    labels = torch.randint(29, (16,), device=device)
    padded, plain = compiled(head, device), compiled(head, device, padded=False)
    assert_same(step(padded), step(plain))
    assert product_widths(padded) == [32, 16, 16]
    assert padded.explain().saved_bytes == plain.explain().saved_bytes
