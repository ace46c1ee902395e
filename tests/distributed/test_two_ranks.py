"""Runs the cases of `ranks.py` under `torchrun`, with two gloo ranks on loopback."""

import json
import os
import subprocess
import sys

import pytest
from distributed import ranks


@pytest.mark.one_torch
@pytest.mark.models
def test_two_ranks(tmp_path):
    cache = tmp_path / "cache"
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    settings = {"GLOO_SOCKET_IFNAME": "lo", "FULGURITE_CACHE_DIR": str(cache)}
    done = subprocess.run(
        [*launch, ranks.__file__, tmp_path],
        env=os.environ | settings,
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    for rank in range(2):
        outcomes = json.loads((tmp_path / f"{rank}.json").read_text())
        assert list(outcomes) == list(ranks.CASES)
        failures = [f"{name} on rank {rank}:\n{why}" for name, why in outcomes.items() if why]
        assert not failures, "\n".join(failures)
