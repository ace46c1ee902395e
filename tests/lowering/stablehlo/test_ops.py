"""Each translation and expansion, against eager."""

import pytest
import torch
from lowering.stablehlo import cases
from lowering.stablehlo.running import check, on_iree, on_xla

import fulgurite
from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import COMPUTED
from fulgurite.ir.value import OPERATORS
from fulgurite.lowering.stablehlo.expansions.base import EXPANSIONS
from fulgurite.lowering.stablehlo.translations.base import TRANSLATIONS

pytestmark = pytest.mark.one_torch
on_both = pytest.mark.parametrize("runtime", [on_iree, on_xla], ids=["iree", "xla"])
in_both_ways = pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])


def test_every_prim_can_be_exported():
    names = {name for name, operator in OPERATORS.items() if isinstance(operator, prim.Prim)}
    assert names <= {*TRANSLATIONS, *EXPANSIONS}


def test_a_few_ops_of_each_family():
    names = {"regroup", "pad", "max", "negative index", "causal", "strided"}
    few = {
        name: case
        for family in cases.FAMILIES.values()
        for name, case in family.items()
        if name in names
    }
    check(few, symbolic=False, runtime=on_xla)


@pytest.mark.sweep
@on_both
@pytest.mark.parametrize("dtype", COMPUTED, ids=str)
def test_edge_values(dtype, runtime):
    rtol, atol = (1e-13, 1e-15) if dtype == torch.float64 else (3e-6, 1e-7)
    check(cases.elementwise(dtype), symbolic=False, runtime=runtime, rtol=rtol, atol=atol)


@pytest.mark.sweep
@on_both
@in_both_ways
@pytest.mark.parametrize("family", cases.FAMILIES)
def test_results_and_gradients(family, symbolic, runtime):
    check(cases.FAMILIES[family], symbolic=symbolic, runtime=runtime)


@pytest.mark.sweep
@on_both
@in_both_ways
def test_half_precision(symbolic, runtime):
    check(cases.HALVES, symbolic=symbolic, runtime=runtime, rtol=3e-2, atol=5e-2)


def test_a_derivative_inside_of_a_program():
    def force(x, w):
        x = x.detach().requires_grad_()
        return torch.autograd.grad((x * w).tanh().sum(), x, create_graph=True)[0]

    check({"force": (force, cases.normal([...], [...]))}, symbolic=False, runtime=on_xla)
    program = fulgurite.lower(force, tuple(cases.normal([3], [3])(3)))
    assert "stablehlo.tanh" in fulgurite.to_stablehlo(program).text
