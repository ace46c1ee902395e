"""Runs the cases of `ranks.py` under `torchrun`, with gloo ranks on loopback."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from distributed import ranks

pytestmark = [pytest.mark.one_torch, pytest.mark.models]
ROOT = Path(__file__).parents[2]


def launch(count, folder, *arguments):
    """Returns what each rank has written to standard error."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "FULGURITE_CACHE_DIR": str(folder / "cache")}
    return subprocess.run(
        [*command, ranks.__file__, folder, *arguments],
        env=os.environ | settings | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
        check=False,
    )


def assert_passed(folder, count, names, done):
    for rank in range(count):
        outcomes = json.loads((folder / f"{rank}.json").read_text())
        failures = [f"{name} on rank {rank}:\n{why}" for name, why in outcomes.items() if why]
        assert not failures, "\n".join(failures)
        assert list(outcomes) == list(names), done.stderr


def assert_ended_by(error, done):
    """A rank that had hung would have ended the job by its time limit."""
    assert done.returncode and re.search(rf"(?m)^\[rank1\]: {error}", done.stderr), done.stderr
    assert "Timed out" not in done.stderr


def test_two_ranks(tmp_path):
    done = launch(2, tmp_path, "data")
    assert_passed(tmp_path, 2, ranks.CASES, done)
    assert_ended_by(r"[\w.]+Error: .*index.* out of", done)
    done = launch(2, tmp_path, "python", "later_job")
    assert_passed(tmp_path, 2, ["later_job"], done)
    assert_ended_by("KeyError: 'a failure in Python'", done)


@pytest.mark.sweep
def test_four_ranks(tmp_path):
    done = launch(4, tmp_path, "none", "llama")
    assert done.returncode == 0, done.stderr
    assert_passed(tmp_path, 4, ["llama"], done)
