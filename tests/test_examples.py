import re
import runpy
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.one_torch
ROOT = Path(__file__).parents[1]


def test_fine_tuning_follows_eagers_loss(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["finetune.py", "--steps=3", "--batch=2", "--length=16"])
    runpy.run_path(str(ROOT / "examples" / "finetune.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert float(re.search(r"gap between the losses: (\S+)", printed)[1]) < 1e-3
    assert all(x in printed for x in ("compilations: 1 ", "fallbacks: 0", "graph breaks: 0"))


def train_pinn(monkeypatch, capsys, *options):
    monkeypatch.setattr(sys, "argv", ["pinn.py", *options])
    runpy.run_path(str(ROOT / "examples" / "pinn.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "compilations: 1 " in printed and "graph breaks: 0" in printed
    return list(map(float, re.findall(r"worst error (?:is )?(\S+)", printed)))


@pytest.mark.models
def test_physics_informed_net_finds_the_solution(monkeypatch, capsys):
    before, eager, compiled = train_pinn(monkeypatch, capsys, "--steps=300", "--points=256")
    assert before > 0.3 and compiled < 0.01 and compiled == pytest.approx(eager, abs=1e-3)


def test_benchmark_measures_both_compilers():
    from benchmarks.compare import measure

    eager, ours = measure("add_rms_norm", ["eager", "fulgurite"], "cpu")
    assert ours["grad_error"] < 1e-5 and ours["saved_mib"] < eager["saved_mib"]
    assert ours["peak_mib"] <= eager["peak_mib"]


@pytest.mark.parametrize("name", ["fold_batch_norm", "quantize_submodule"])
def test_example_on_weights(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert "graph breaks: 0" in capsys.readouterr().out


@pytest.mark.parametrize(
    "name, shown",
    [
        ("count_flops", "<model>"),
        ("find_nan", "div.Tensor, in backward of '1' at `return (x * x).sum(-1).sqrt()`"),
        ("find_slow_ops", "The slowest call is"),
        ("export_with_passes", "approximate: tanh"),
    ],
)
def test_example_prints(name, shown, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    assert shown in capsys.readouterr().out
