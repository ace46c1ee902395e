"""Building kernels in a process that is ending, or whose disk is full."""

import errno
import tempfile
import threading

import pytest
import torch

import fulgurite
from fulgurite.runtime import cache


@pytest.fixture
def program():
    program = fulgurite.lower(lambda x: x.sin() + 1).run_passes("default")
    program(torch.ones(3))
    return program


def test_a_thread_compiles_after_the_main_thread_has_ended(program, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    torch.testing.assert_close(program(torch.zeros(4)), torch.ones(4))
    assert program.explain().compilations == 2 and not program.explain().fallbacks


def test_a_full_disk_costs_only_speed(program, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "mkdtemp", full)
    monkeypatch.setattr(tempfile, "mkstemp", full)
    with pytest.warns(UserWarning, match="through ATen instead.*No space left"):
        torch.testing.assert_close(program(torch.zeros(4)), torch.ones(4))


def test_the_cache_folder_may_start_with_a_tilde(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FULGURITE_CACHE_DIR", "~/kernels")
    assert cache.cache_folder() == tmp_path / "kernels"
