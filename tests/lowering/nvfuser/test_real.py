"""nvFuser itself builds every definition. This takes no GPU."""

import subprocess
import sys

import pytest
from lowering.nvfuser import checks

from fulgurite.conformance.cases import Input, case
from fulgurite.lowering.nvfuser import TARGET

pytestmark = pytest.mark.nvfuser


@pytest.mark.parametrize("strides", [(1, 15, 3), (4, 1, 12), (100, 12, 2), (1, 30, 3), (9, 45, 1)])
def test_layout_is_declared_as_nvfuser_describes_it(nvfuser_direct, strides):
    # The first operand keeps the three dimensions apart, and in their order.
    operands = Input((3, 4, 5), strides=(900, 20, 1)), Input((3, 4, 5), strides=strides)
    source = TARGET.source([case(lambda x, y: x + y, *operands).kernel(TARGET)])
    contiguity, order = nvfuser_direct.compute_tensor_descriptor((3, 4, 5), strides)
    assert f"contiguity={contiguity}, stride_order={order})" in source


def test_script_runs_by_itself(tmp_path):
    source = TARGET.source([each.kernel(TARGET) for each in checks.fused_cases()])
    (script := tmp_path / "kernels.py").write_text(source)
    run = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    assert (
        run.stdout.count("built fused")
        == source.count("def fused")
        >= len(checks.fused_cases()) - 1
    )
