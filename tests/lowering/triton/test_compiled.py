"""What kernels compile to for sm_90, which takes no GPU."""

import gc
import re
import subprocess
import sys
import time

import pytest
import torch
from lowering.nvfuser import checks

import fulgurite
from fulgurite.conformance import CASES
from fulgurite.conformance.cases import Input, case
from fulgurite.dialects import fusion, prim
from fulgurite.lowering.triton import TARGET, script
from fulgurite.lowering.triton.plan import plan
from fulgurite.runtime import triton as device

pytestmark = pytest.mark.triton


def compiled(region, **options):
    planned = plan(region, **options)
    scope = device.load(script.source_of(planned))
    binaries = [
        scope["build"](scope[x.name], x.types, script.example_alignment(planned, x), x.warps, 90)
        for x in planned.launches
    ]
    assert all(binary.asm["cubin"] for binary in binaries)
    return binaries


def ptx(case, **options):
    return "".join(binary.asm["ptx"] for binary in compiled(case.kernel(TARGET), **options))


@pytest.mark.parametrize("name", ["norm-backward-looped", "held-in-scratch", "tall", "gathers"])
def test_wide_indices_compile(name):
    for binary in compiled(CASES[name].kernel(TARGET), wide=True):
        assert not re.search(r"tt\.addptr.*i32> loc", binary.asm["ttir"])


def test_norm_moves_16_bytes_at_a_time():
    x = torch.randn(4, 1024, dtype=torch.bfloat16)
    norm = lambda x, gain: torch.nn.functional.rms_norm(x, (1024,), gain)
    module = fulgurite.lower(norm, (x, x[0].clone())).run_passes(checks.PIPELINE).ir
    (binary,) = compiled(*fusion.kernels(module))
    accesses = re.findall(r"(?:ld|st)\.global\S*", binary.asm["ptx"])
    assert sorted(accesses) == ["ld.global.v4.b32"] * 2 + ["st.global.v4.b32"]


def test_arithmetic_rounds_as_in_eager():
    body = lambda x, y: (x * y + x, x / y, prim.sqrt(x), prim.maximum(x, y), prim.floor(x))
    text = ptx(case(body, Input((4,)), Input((4,))))
    assert all(name in text for name in ("mul.rn.f32", "div.rn.f32", "sqrt.rn.f32", "max.NaN.f32"))
    assert not re.search(r"fma\.|\.ftz|\.approx", text)


def test_narrowing_is_not_optimized_away():
    assert re.search(r"cvt\.rn\.bf16(x2)?\.f32", ptx(CASES["rounding-cast"]))


def test_only_an_index_is_asserted():
    assert "__assertfail" in ptx(CASES["gathers"])
    assert "__assertfail" not in ptx(CASES["wrapping"])


def test_barrier_reaches_the_binary():
    (binary,) = compiled(CASES["read-elsewhere"].kernel(TARGET))
    after_first_store = binary.asm["ptx"].split("st.global", 1)[1]
    assert after_first_store.index("bar.sync") < after_first_store.index("ld.global")


def test_kernels_compile_side_by_side_when_built(monkeypatch):
    monkeypatch.setattr(device, "capability", lambda device: 80)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    hosts = TARGET.build([CASES[name].kernel(TARGET) for name in ("tall", "looped-extrema-of-nan")])
    binaries = [x for host in hosts for kernel in host.kernels for x in kernel._binaries.values()]
    assert len(binaries) == sum(len(host.kernels) for host in hosts)
    assert all(".target sm_80" in binary.asm["ptx"] for binary in binaries)


def test_finalizers_that_switch_threads_do_not_break_a_build(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(device, "capability", lambda device: 90)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    regions = [CASES[name].kernel(TARGET) for name in ("tall", "middle", "norm-backward")]
    thresholds = gc.get_threshold()
    gc.callbacks.append(switch := lambda phase, info: time.sleep(1e-4))
    gc.set_threshold(20, 10**6)
    try:
        hosts = TARGET.build(regions)
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(switch)
    assert all(kernel._binaries for host in hosts for kernel in host.kernels)


def test_script_runs_on_its_own(tmp_path):
    cases = CASES["norm-backward"], CASES["scalars"]
    (path := tmp_path / "kernels.py").write_text(TARGET.source([x.kernel(TARGET) for x in cases]))
    run = subprocess.run([sys.executable, path], capture_output=True, text=True, check=True)
    assert run.stdout.count("built fused_") == sum(
        len(plan(x.kernel(TARGET)).launches) for x in cases
    )
