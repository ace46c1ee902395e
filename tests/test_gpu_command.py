"""The driver of `python -m benchmarks.gpu`, on stages that need no device."""

import json

import pytest
import torch

from benchmarks import gpu


def test_stage_names_the_commands_that_fail(tmp_path, capsys):
    (tmp_path / "table.json").write_text(json.dumps([{"compiler": "fulgurite", "error": "no"}]))
    commands = {"good": ["-c", "print(42)"], "bad": ["-c", "1 / 0"], "table": ["-c", "pass"]}
    assert not gpu.run_stage(gpu.Stage("mixed", commands), tmp_path)
    assert capsys.readouterr().out.split() == ["mixed", "see", "bad.log,", "table.log"]
    assert (tmp_path / "good.log").read_text() == "42\n"
    assert gpu.run_stage(gpu.Stage("good", {"good": commands["good"]}), tmp_path)


def test_paths_of_the_stages_exist(tmp_path):
    commands = (
        words for stage in gpu.stages("cuda", tmp_path, 0) for words in stage.commands.values()
    )
    paths = [word for words in commands for word in words if word.startswith("tests/")]
    assert paths and all((gpu.ROOT / path).exists() for path in paths)


def test_without_a_gpu_it_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu.main(["--out", str(tmp_path / "results")]) == 2
    assert "no GPU" in capsys.readouterr().err and not (tmp_path / "results").exists()


@pytest.mark.one_torch
def test_it_covers_the_standard_workloads():
    from benchmarks.workloads import STANDARD

    assert sorted((*gpu.MODELS, *gpu.LAYERS, gpu.LARGEST)) == sorted(STANDARD)
