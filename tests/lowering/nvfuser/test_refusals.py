"""A definition that nvFuser refuses goes to Triton, and then to ATen."""

import re
import runpy
import tempfile

import pytest
import torch
from lowering.nvfuser.checks import PIPELINE

import fulgurite
from fulgurite import targets
from fulgurite.conformance import CASES
from fulgurite.lowering.nvfuser import TARGET
from fulgurite.runtime.nvfuser import fusions

pytestmark = [pytest.mark.nvfuser, pytest.mark.cuda]


@pytest.fixture(autouse=True)
def _nothing_built(monkeypatch, tmp_path):
    monkeypatch.setattr(fusions, "_BUILT", {})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


@pytest.fixture(params=["build", "launch"])
def refusal(request, nvfuser_direct, monkeypatch):
    """Makes `sin` stand for something that nvFuser refuses, and gives its words for that."""
    ops = nvfuser_direct.ops
    if request.param == "build":
        monkeypatch.setattr(ops, "sin", lambda x: ops.reshape(x, [5]))
        return "Expected original_num_elements"
    define_tensor = nvfuser_direct.define_tensor
    other = {"dtype": nvfuser_direct.DataType.Double}
    monkeypatch.setattr(nvfuser_direct, "define_tensor", lambda **x: define_tensor(**x | other))
    return "dtype"


@pytest.mark.parametrize("successor", ["triton", "ATen"])
def test_refused_region_still_runs(refusal, successor, monkeypatch, capfd):
    if successor == "ATen":
        monkeypatch.setattr(type(targets.target("triton")), "missing", lambda self: "not here")
    function, x = lambda x: x.sin() * 2, torch.randn(8, 4, device="cuda").t()
    program = fulgurite.lower(function).run_passes(PIPELINE)
    with pytest.warns(UserWarning, match="nvfuser refused a fusion") as caught:
        torch.testing.assert_close([program(x), program(x)], [function(x)] * 2)
    (warning,) = (str(each.message) for each in caught if "refused" in str(each.message))
    assert f"runs through {successor} instead" in warning and refusal in warning
    assert "frame #" not in warning and not capfd.readouterr().out
    kernels = program.explain().graphs[0].kernels
    assert [kernel.target for kernel in kernels] == (["triton"] if successor == "triton" else [])
    with pytest.raises(RuntimeError, match=refusal):
        runpy.run_path(re.search(r"see (\S+\.py)", warning)[1], run_name="__main__")


@pytest.mark.parametrize(
    ("error", "raised"),
    [
        (torch.OutOfMemoryError("no room"), torch.OutOfMemoryError),
        (RuntimeError("CUDA out of memory. Tried to allocate 2 GiB"), torch.OutOfMemoryError),
        (RuntimeError("CUDA error: device-side assert triggered"), RuntimeError),
        (RuntimeError("CUDA error: misaligned address"), RuntimeError),
        (RuntimeError("operation not permitted when stream is capturing"), RuntimeError),
        (TypeError("incompatible function arguments"), TypeError),
    ],
)
def test_other_errors_are_not_refusals(nvfuser_direct, monkeypatch, error, raised):
    def fail(*arguments, **named):
        raise error

    monkeypatch.setattr(nvfuser_direct.FusionExecutorCache, "execute", fail)
    case = CASES["transposed"]
    (kernel,) = TARGET.build([case.kernel(TARGET, "cuda:0")])
    with pytest.raises(raised, match=str(error)):
        kernel(case.symbols[0], *case.operands(case.symbols[0], "cuda:0"))
