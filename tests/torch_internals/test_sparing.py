import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch._dynamo import config, eval_frame, funcname_cache

import fulgurite
from fulgurite.torch_internals.sparing import without_minifier


def test_dynamo_tokenizes_no_file_for_us_and_is_as_before_afterwards():
    x = torch.ones(3)
    funcname_cache.clearcache()
    assert fulgurite.lower(lambda x: x + 1)(x).tolist() == [2, 2, 2]
    assert not funcname_cache.cache
    with config.patch(verbose=True):
        assert config.verbose
    torch.compile(lambda x: x + 2, backend="eager")(x)
    assert __file__ in funcname_cache.cache


def test_programs_that_are_made_at_once_leave_no_patch():
    original, has_begun, may_end = eval_frame.get_compiler_fn, threading.Event(), threading.Event()

    def overlap():
        with without_minifier(max):
            has_begun.set()
            may_end.wait()

    with without_minifier(min):
        (other := threading.Thread(target=overlap)).start()
        has_begun.wait(0.1)
    may_end.set()
    other.join()
    assert eval_frame.get_compiler_fn is original


STARTS = """
import sys, torch, fulgurite
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU())
program = fulgurite.lower(model, dynamic=True).run_passes("default")
program(torch.ones(3, 4)).sum().backward()
print(bool(program.graphs[0].executable), "torch._functorch.aot_autograd" in sys.modules)
"""


@pytest.mark.sweep
def test_a_start_imports_no_aot_autograd():
    printed = subprocess.check_output([sys.executable, "-c", STARTS], text=True)
    assert printed.split() == ["True", "False"]


DEFERS = """
import sys, torch
from fulgurite.torch_internals.deferring import defer_dynamo
defer_dynamo()
import fulgurite
for file in sys.argv[1:]:
    fulgurite.run_pipeline(fulgurite.parse_module(open(file).read()), "autodiff,decompose")
    print("torch._dynamo.eval_frame" in sys.modules)
print(torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(torch.ones(())))
"""


def test_passes_need_no_dynamo_and_it_works_afterwards():
    files = (
        Path(__file__).parents[1] / f"ir/stored/0.1{x}-captured.mlir" for x in ("-several", "")
    )
    printed = subprocess.check_output([sys.executable, "-c", DEFERS, *files], text=True)
    assert printed.split() == ["False", "False", "tensor(2.)"]


@pytest.mark.triton
def test_ir_opt_ends_quietly_beside_triton():
    file = Path(__file__).parents[1] / "ir/stored/0.1-captured.mlir"
    command = [sys.executable, "-m", "fulgurite.ir_opt", file]
    assert subprocess.run(command, check=True, capture_output=True).stderr == b""
