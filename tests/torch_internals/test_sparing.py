import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo import config, funcname_cache

import fulgurite


def test_dynamo_tokenizes_no_file_for_us_and_is_as_before_afterwards():
    x = torch.ones(3)
    funcname_cache.clearcache()
    assert fulgurite.lower(lambda x: x + 1)(x).tolist() == [2, 2, 2]
    assert not funcname_cache.cache
    with config.patch(verbose=True):
        assert config.verbose
    torch.compile(lambda x: x + 2, backend="eager")(x)
    assert __file__ in funcname_cache.cache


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


def test_passes_need_dynamo_only_for_symbols_and_it_works_afterwards():
    files = (
        Path(__file__).parents[1] / f"ir/stored/0.1{x}-captured.mlir" for x in ("-several", "")
    )
    printed = subprocess.check_output([sys.executable, "-c", DEFERS, *files], text=True)
    assert printed.split() == ["False", "True", "tensor(2.)"]
