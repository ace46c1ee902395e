import pytest
import torch

from fulgurite.conformance import CHECKS, check_case
from fulgurite.conformance.generated import generated_case
from fulgurite.dialects import prim
from fulgurite.ir.value import OPERATORS
from fulgurite.lowering.c import TARGET, expressions, threads


def test_every_pointwise_prim_has_an_expression():
    names = {name for name, each in OPERATORS.items() if isinstance(each, prim.Pointwise)}
    assert names <= {f"prim.{name}" for table in expressions.TEMPLATES.values() for name in table}


SLOW = [name for name in CHECKS if name.startswith("program-") and "rms_norm" not in name]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.sweep] * (name in SLOW)) for name in CHECKS]
)
def test_conformance(name):
    CHECKS[name](TARGET, "cpu")


@pytest.mark.parametrize("seed", range(30))
def test_generated_kernel(seed, monkeypatch):
    """With so little work for a thread that even these are shared."""
    monkeypatch.setattr(threads, "PARALLEL_WORK", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    check_case(generated_case(seed), TARGET)
