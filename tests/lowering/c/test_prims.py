import pytest
import torch
from lowering.nvfuser.checks import checked_call
from lowering.nvfuser.generated_regions import generated_case
from lowering.triton.cases import each_case

from fulgurite.dialects import prim
from fulgurite.ir.value import OPERATORS
from fulgurite.lowering.c import TARGET, expressions, threads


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


@pytest.mark.parametrize("seed", range(30))
def test_generated_kernel(seed, monkeypatch):
    """With so little work for a thread that even these are shared."""
    monkeypatch.setattr(threads, "PARALLEL_WORK", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    test_kernel_computes_the_meaning_of_its_region(generated_case(seed))
