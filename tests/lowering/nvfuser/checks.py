"""What the tests of the two GPU targets share."""

import pytest

from fulgurite.conformance import CHECKS
from fulgurite.conformance.edges import FAILURES
from fulgurite.conformance.ops import OPS
from fulgurite.conformance.scans import SCANS
from fulgurite.conformance.structures import STRUCTURES
from fulgurite.dialects import fusion
from fulgurite.lowering.nvfuser import TARGET

PIPELINE = "default{target=nvfuser}"

each_check = pytest.mark.parametrize("name", [x for x in CHECKS if x not in FAILURES | SCANS])


def fused_cases():
    cases = (OPS | STRUCTURES).values()
    return [case for case in cases if case.part_for(TARGET) is case]


def assert_all_in_kernels(program):
    """Of the target that the pipeline chose."""
    launchers = [x for graph in program.graphs for x in graph.executable.launchers.values()]
    assert launchers
    assert all(x.refusal is None and x.target == fusion.target_of(x.op) for x in launchers)
