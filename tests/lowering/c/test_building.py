import os
import platform
import re
import shutil
import subprocess
import sys
import threading
import warnings

import pytest
import torch
import torch.nn.functional as F

import fulgurite
from fulgurite.passes import decompose
from fulgurite.runtime import cache
from fulgurite.runtime.c import building, compiler

# Dropout is fused only where it has a gradient.
GAINS = torch.ones(256, 512, requires_grad=True)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    compiler.find_compiler()
    monkeypatch.setenv("FULGURITE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def builds(monkeypatch):
    started, run = [], compiler._run
    monkeypatch.setattr(compiler, "_run", lambda *given: started.append(given) or run(*given))
    return started


def check(function=torch.sin, shape=(300, 300), dtype=torch.float32):
    x = torch.randn(shape).to(dtype)
    program = fulgurite.lower(lambda x: function(x)).run_passes("default")
    torch.testing.assert_close(program(x), function(x))
    return program.explain()


def test_warm_cache_compiles_nothing_and_is_private(folder, builds):
    check()
    check()
    assert len(builds) == 1
    assert all(path.stat().st_mode & 0o077 == 0 for path in (folder, *folder.iterdir()))


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: path.write_bytes(path.read_bytes()[:5000]),
        lambda path: path.write_bytes(b""),
        lambda path: path.chmod(0o666),
    ],
    ids=["truncated", "empty", "writable_by_others"],
)
def test_doubtful_entry_is_rebuilt(folder, builds, spoil):
    check()
    spoil(*folder.iterdir())
    check()
    check()
    assert len(builds) == 2


def test_folder_that_cannot_be_made_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert check().fusions == 1


def test_full_disk_costs_only_time_and_leaves_nothing(folder, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert check().fusions == 1
    assert not list(folder.iterdir())


def test_trimming_keeps_the_entries_in_use_and_files_of_others(folder):
    for age, key in enumerate("abc"):
        cache.store(key, bytes(1000))
        os.utime(folder / f"{key}.kernel", (0, 1000 - age))
    (folder / "notes.txt").write_bytes(bytes(9000))
    cache.load("c")
    cache.trim(folder, 2100)
    assert sorted(path.stem for path in folder.iterdir()) == ["a", "c", "notes"]


def test_processes_that_write_one_entry_never_see_part_of_it(folder):
    script = (
        "import runpy, sys; cache = runpy.run_path(sys.argv[1]); data = bytes(1 << 18)\n"
        "for _ in range(100): cache['store']('key', data); assert cache['load']('key') == data"
    )
    writers = [subprocess.Popen([sys.executable, "-c", script, cache.__file__]) for _ in range(3)]
    assert [writer.wait() for writer in writers] == [0, 0, 0]


def test_process_that_is_killed_as_it_writes_leaves_the_old_entry(folder):
    cache.store("key", b"old")
    script = (
        "import os, runpy, sys; cache = runpy.run_path(sys.argv[1])\n"
        "os.replace = lambda *_: os.kill(os.getpid(), 9); cache['store']('key', b'new')"
    )
    assert subprocess.run([sys.executable, "-c", script, cache.__file__]).returncode == -9
    assert cache.load("key") == b"old"
    cache.trim(folder, 0)
    assert not list(folder.iterdir())


def test_entries_are_read_only_from_a_folder_that_nobody_else_can_write_to(folder):
    cache.store("key", b"data")
    folder.chmod(0o777)
    assert cache.load("key") is None
    cache.store("key", b"private")
    assert cache.load("key") == b"private" and cache.cache_folder().parent == folder
    cache.cache_folder().chmod(0o777)
    assert cache.load("key") is None


def test_without_a_compiler_aten_runs_and_one_warning_says_so(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(decompose, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        reports = [check(), check(torch.cos)]
    assert [report.fusions for report in reports] == [0, 0]
    assert sum("no-such-compiler" in str(warning.message) for warning in caught) == 1


def test_another_device_runs_through_aten(monkeypatch):
    monkeypatch.setattr(decompose, "_warned", set())
    with pytest.warns(UserWarning, match="meta ops through ATen"):
        y = fulgurite.lower(lambda x: x.sin() + 1).run_passes("default")(
            torch.ones(3, device="meta")
        )
    assert y.is_meta and y.shape == (3,)


@pytest.mark.skipif(not shutil.which("clang"), reason="needs clang")
def test_clang_builds_kernels_and_products(monkeypatch):
    monkeypatch.setenv("CC", "clang")
    weight = torch.randn(300, 300) / 100
    assert check(lambda x: F.gelu(F.layer_norm(x, (300,)) @ weight).softmax(0)).fusions == 2


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("objdump"), reason="reads x86"
)
@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (F.gelu, torch.float32),
        (F.silu, torch.bfloat16),
        (F.silu, torch.float16),
        (lambda x: x.softmax(1), torch.float32),
        (lambda x: F.layer_norm(x, x.shape[1:]), torch.float32),
        (lambda x: (x * x).sum(0), torch.float32),
        (lambda x: F.dropout(x * GAINS).clamp(0, 0), torch.float32),
    ],
)
def test_hot_loops_are_vectorized(folder, tmp_path, function, dtype):
    assert check(function, (256, 512), dtype).fusions
    for entry in folder.iterdir():
        (library := tmp_path / "kernel.so").write_bytes(cache.load(entry.stem))
        code = subprocess.run(
            ["objdump", "-d", library], capture_output=True, text=True, check=True
        ).stdout
        packed, single = (
            len(re.findall(rf"\tv?(?:mul|sub|fmadd\d+){kind}s", code)) for kind in "ps"
        )
        assert packed >= max(single, 1)  # A row's statistics take a few single ones.


def finish_threads():
    for thread in threading.enumerate():
        if thread.name == "fulgurite-cc":
            thread.join()


@pytest.fixture
def together(folder, monkeypatch):
    """No thread starts, so all sources wait until the first is loaded."""
    finish_threads()
    monkeypatch.setattr(building, "_CORES", 1)
    monkeypatch.setattr(building.QUEUE, "_threads", 1 << 10)
    found = compiler.find_compiler()
    return lambda *sources: [found.start(source, alone=False) for source in sources]


def test_kernels_that_wait_together_are_built_at_once_and_stored_apart(together, builds):
    def three(x):
        return ((x.sin() @ x).cos() @ x).sin() * 2

    assert check(three, (4, 4), torch.float64).fusions == 3
    check(dtype=torch.float64, shape=(4, 4))
    assert len(builds) == 1


def test_a_faulty_source_fails_alone(together):
    sources, load = ("int good(void) { return 7; }", "int bad("), compiler.find_compiler().load
    jobs = together(*sources)
    assert load(sources[0]).good() == 7 and all(job.done.is_set() for job in jobs)
    with pytest.raises(compiler.CompilerFailed, match="expected"):
        load(sources[1])


def test_a_job_that_a_fork_has_left_behind_is_built_anew(together):
    (job,) = together(source := "int seven(void) { return 7; }")
    building.QUEUE._reset()
    job.process = -1
    assert compiler.find_compiler().load(source).seven() == 7


def test_a_kernel_that_a_pass_changes_after_lower_is_built_as_it_ends_up():
    @fulgurite.module_pass
    def triple(module):
        for op in module.walk():
            if op.name == "loop.constant":
                op.update(value=3.0)

    program = fulgurite.lower(lambda x: x * 2.0).run_passes(["default", triple])
    assert program(torch.ones(2)).tolist() == [3, 3]
    finish_threads()
    assert sys.getswitchinterval() == 0.005


def test_a_kernel_that_fails_is_reported_at_each_start(folder, monkeypatch):
    def run(command, source):
        return original(command, source + "refused(" * ("fused_sin" in source))

    original = compiler._run
    monkeypatch.setattr(compiler, "_run", run)
    monkeypatch.setenv("FULGURITE_WARM_START", "1")
    for _ in range(2):
        with pytest.warns(UserWarning, match="c refused a fusion, which runs through ATen"):
            assert check().fusions == 0


def test_an_unknown_function_in_a_users_spelling_costs_only_that_kernel(together):
    spellings = {"c": "no_such_function({0})"}
    unknown = fulgurite.prim.pointwise_op("unknown", "A cosine.", torch.cos, spellings=spellings)
    swap = fulgurite.rewrite(fulgurite.prim.cos)(lambda op, x: unknown(x))
    function, x = lambda x: (x.sin() @ x).cos(), torch.randn(4, 4, dtype=torch.float64)
    program = fulgurite.lower(function).run_passes(["decompose", swap, "default"])
    with pytest.warns(UserWarning, match="no_such_function"):
        torch.testing.assert_close(program(x), function(x))
    assert program.explain().fusions == 1
