from lowering.nvfuser.checks import checked_call
from lowering.triton.cases import each_case

from fulgurite.dialects import prim
from fulgurite.ir.value import OPERATORS
from fulgurite.lowering.c import TARGET, expressions


def test_every_pointwise_prim_has_an_expression():
    names = {name for name, each in OPERATORS.items() if isinstance(each, prim.Pointwise)}
    assert names <= {f"prim.{name}" for table in expressions.TEMPLATES.values() for name in table}


@each_case
def test_kernel_computes_the_meaning_of_its_region(case):
    region = case.kernel(TARGET, "cpu")
    (kernel,) = TARGET.build([region])
    for symbols in case.symbols:
        operands = case.operands(symbols, "cpu")
        checked_call(region, kernel, symbols, operands)
