"""How regions are cut into definitions, which needs nothing installed."""

import re

import pytest
import torch
import torch.nn.functional as F
from lowering.nvfuser import checks

import fulgurite
from fulgurite.conformance import CASES
from fulgurite.conformance.programs import dropout_norm, rms_norm, rotary
from fulgurite.dialects import fusion
from fulgurite.lowering.nvfuser import TARGET, printer


def definitions(function, *shapes):
    """For forward and then for backward, the source of each."""
    inputs = [torch.randn(x, requires_grad=True) if isinstance(x, tuple) else x for x in shapes]
    module = fulgurite.lower(function, inputs).run_passes(checks.PIPELINE).ir
    found = (op for x in fusion.kernels(module) for op in printer.definitions(x.implementation))
    return ["\n".join(printer.print_definition(op).lines) for op in found]


def test_no_definition_moves_elements():
    source = TARGET.source([each.kernel(TARGET) for each in checks.fused_cases()])
    used = set(re.findall(r"fd\.ops\.(\w+)", source))
    assert "take_along_axis" in used
    assert not used & {"reshape", "expand", "permute", "slice", "pad", "cat", "stride_order"}


@pytest.mark.parametrize(
    ("function", "vectors"), [(rms_norm, [(768,)]), (dropout_norm, [(768,), (768,)])]
)
def test_norm_is_one_definition_each_way(function, vectors):
    assert len(definitions(function, (4, 32, 768), (4, 32, 768), *vectors)) == 2


def test_halves_that_change_places_are_plain_views():
    sources = definitions(rotary, (3, 4, 5, 8), (3, 2, 5, 8), (5, 8), (5, 8))
    assert sources and not any("take_along_axis" in each for each in sources)


def test_cross_entropy_stores_no_log_softmax():
    labels = torch.zeros(64, dtype=torch.int64)
    rows, total, _ = definitions(F.cross_entropy, (64, 999), labels)
    assert "set_allocation_domain" not in rows + total, "no output is a matrix"


def test_statistics_of_long_columns_take_one_pass():
    assert TARGET.source([CASES["deviations"].kernel(TARGET)]).count("ops.welford") == 2


def test_unrelated_small_results_share_a_definition():
    counts = [torch.tensor(at) for at in range(5)]
    assert len(definitions(lambda *counts: [each + 1 for each in counts], *counts)) == 1
