"""xDSL's own passes, verifier and generic form, on our IR."""

import io

import pytest
import torch
from xdsl.printer import Printer
from xdsl.transforms.canonicalize import CanonicalizePass
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination
from xdsl.transforms.dead_code_elimination import DeadCodeElimination
from xdsl.utils.exceptions import VerifyException

import fulgurite
from fulgurite import InvalidIR, format_module, parse_module, prim

STOCK = [CommonSubexpressionElimination(), DeadCodeElimination(), CanonicalizePass()]
STEPS = fulgurite.passes.Default().passes()


def twins(x, w):
    torch.rand_like(x)
    x.add_(1)
    scaled = (x.exp() * w).sum()
    return x + 1, x + 1, w.sin(), w.sin(), x.exp(), scaled, torch.randn(4), torch.randn(4)


def observe(function):
    torch.manual_seed(0)
    x, w = torch.ones(4), torch.ones(4, requires_grad=True)
    results = function(x, w)
    assert len({y.data_ptr() for y in results}) == len(results)
    results[4].zero_()
    for index in (2, 3, 5):
        results[index].sum().backward()
    return x, w.grad, results[:6], torch.equal(*results[6:])


@pytest.mark.parametrize("at", [0, 4, 6, 13, len(STEPS)])
def test_stock_passes_are_safe_at_any_stage(at):
    program = fulgurite.lower(twins).run_passes([STEPS[:at], STOCK, STEPS[at:]])
    torch.testing.assert_close(observe(program), observe(twins))
    program.ir.verify()


def module_of(body):
    return parse_module(
        '!t = !torch.tensor<[4], f32, "cpu">\n'
        f"func.func @main(%x: !t) -> !t {{\n{body}\nfunc.return %y : !t\n}}"
    )


def names(module):
    return [op.name for op in module.walk()][2:-1]


def test_stock_passes_merge_and_erase_what_they_may():
    module = module_of(
        "%a = prim.exp(%x) : !t %b = prim.exp(%x) : !t %c = torch.result(%x) : !t "
        "%y = prim.add(%a, %b) : !t"
    )
    fulgurite.run_pipeline(module, STOCK)
    assert names(module) == ["prim.exp", "prim.add"]


def test_module_verify_runs_the_type_rules():
    module = module_of("%y = prim.exp(%x) : !t")
    (op,) = fulgurite.ops(module)
    wrong = prim.exp.create(op.arguments, [op.values[0].type.replace(shape=[5])])
    op.parent.insert_op_before(wrong, op)
    with pytest.raises(VerifyException, match=r"prim\.exp gives"):
        module.verify()
    wrong.operands = []
    with pytest.raises(VerifyException, match="0 operands for 1 places"):
        module.verify()


def test_the_generic_form_round_trips():
    x = torch.ones(4, 2, requires_grad=True)
    module = fulgurite.lower(lambda x: x.t().sin().sum(0), (x,)).run_passes("default").ir
    Printer(text := io.StringIO(), print_generic_format=True).print_op(module)
    assert '"prim.sin"(' in text.getvalue()
    assert format_module(parse_module(text.getvalue())) == format_module(module)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('%y = "prim.exp"(%x) : (!t) -> !t', "needs `args`"),
        ('%y = "prim.exp"(%x, %x) <{args = #torch.literal<[?]>}> : (!t, !t) -> !t', "2 operands"),
        ('%y = "prim.exq"(%x) : (!t) -> !t', "there is no op prim.exq"),
        ('%y = "torch.aten.from_file.default"() : () -> !t', "text cannot use"),
        ('%y = "func.call"(%x) : (!t) -> !t', "func.call needs"),
        ('%y = "other.op"(%y) : (!t) -> !t', "not defined before"),
    ],
)
def test_wrong_generic_op(body, message):
    with pytest.raises(InvalidIR, match=message):
        module_of(body)
