"""The driver of `python -m benchmarks.gpu`, on stages that need no device."""

import json
import time

import pytest
import torch

from benchmarks import gpu

# It ignores the interrupt, and has a worker that goes on writing.
STUBBORN = """
import signal, subprocess, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
worker = "import time\\nwhile True: print('working'); time.sleep(0.01)"
subprocess.run([sys.executable, "-c", worker])
"""


def outcomes(folder):
    summary = json.loads((folder / "summary.json").read_text())
    return {name: how for each in summary.values() for name, how in each["commands"].items()}


def test_a_stage_that_overruns_is_stopped_with_its_workers(tmp_path):
    plan = [
        gpu.Stage("first", 1, {"slow": ["-c", STUBBORN], "broken": ["-c", "1 / 0"]}),
        gpu.Stage("second", 9, {"fine": ["-c", "pass"]}),
    ]
    assert not gpu.run_stages(plan, 20, tmp_path)
    assert outcomes(tmp_path) == {"slow": "out of time", "broken": "failed", "fine": "passed"}
    partial = (tmp_path / "slow.log").read_text()
    time.sleep(0.1)
    assert "working" in partial and (tmp_path / "slow.log").read_text() == partial


def test_time_that_is_left_goes_to_the_next_stage(tmp_path):
    plan = [
        gpu.Stage("quick", 999, {"quick": ["-c", "pass"]}),
        gpu.Stage("slow", 1, {"slow": ["-c", "import time; time.sleep(0.3)"]}),
    ]
    assert gpu.run_stages(plan, 20, tmp_path)


@pytest.mark.parametrize(("compiler", "how"), [("fulgurite", "failed"), ("thunder", "passed")])
def test_only_our_own_error_in_a_table_fails(tmp_path, compiler, how):
    (tmp_path / "table.json").write_text(json.dumps([{"compiler": compiler, "error": "raised"}]))
    gpu.run_stages([gpu.Stage("table", 1, {"table": ["-c", "pass"]})], 20, tmp_path)
    assert outcomes(tmp_path) == {"table": how}


def test_without_a_gpu_it_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu.main(["--out", str(tmp_path / "results")]) == 2
    assert "no GPU" in capsys.readouterr().err and not (tmp_path / "results").exists()


@pytest.mark.one_torch
def test_it_covers_the_standard_workloads():
    from benchmarks.workloads import STANDARD

    assert sorted((*gpu.MODELS, *gpu.LAYERS, gpu.LARGEST)) == sorted(STANDARD)
