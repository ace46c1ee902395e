"""Branches and loops in an export."""

import pytest
import torch
import torch.nn.functional as F
from lowering.stablehlo.cases import normal
from lowering.stablehlo.running import check, on_iree, on_xla
from parity.test_control_flow import (
    OPERATORS,
    affine,
    branch,
    compiled,
    counted,
    inputs,
    nested,
    recurrence,
)

import fulgurite

pytestmark = pytest.mark.one_torch
ARGUMENTS = normal((..., 3, 4), (4, 4), (4,))


def case(function):
    return lambda *given: function(OPERATORS, *given), ARGUMENTS


def without_grad(ops, *given):
    return counted(ops, *(x.detach() for x in given))


@pytest.mark.sweep
@pytest.mark.parametrize(("runtime", "passes"), [(on_xla, "autodiff"), (on_iree, "default")])
def test_values_and_gradients(runtime, passes):
    cases = {x.__name__: case(x) for x in (branch, recurrence, without_grad, affine)}
    check(cases, symbolic=False, passes=passes, runtime=runtime, atol=1e-4)


@pytest.mark.sweep
def test_nested():
    check({"nested": case(nested)}, symbolic=False, runtime=on_xla, atol=1e-4)


@pytest.mark.sweep
def test_symbolic_sizes():
    cases = {x.__name__: case(x) for x in (branch, without_grad)}
    check(cases, symbolic=True, passes="default", runtime=on_xla, atol=1e-4)


def test_branch():
    check({"branch": case(branch)}, symbolic=False, runtime=on_xla, atol=1e-4)


def dropping(ops, x, w, v):
    return ops.cond(x.sum() > 0, lambda x: F.dropout(x * 1), torch.sin, (x,))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (counted, "a row for each trip"),
        pytest.param(dropping, "a random op", marks=pytest.mark.sweep),
        pytest.param(recurrence, "have to be fixed", marks=pytest.mark.sweep),
    ],
)
def test_refusals(function, reason):
    program = compiled(function, "autodiff", dynamic=function is recurrence)
    program(*inputs("cpu"))
    with pytest.raises(fulgurite.Diagnostic, match=f"cannot export torch.*{reason}"):
        fulgurite.to_stablehlo(program)
