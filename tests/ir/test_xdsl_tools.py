"""The real `xdsl-opt` on our text, and every pass of xDSL's in our pipelines."""

import contextlib
import functools
import io
import pickle
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from ir_opt.commands import opt
from torch.utils.checkpoint import checkpoint
from xdsl.transforms.common_subexpression_elimination import CommonSubexpressionElimination
from xdsl.xdsl_opt_main import xDSLOptMain

import fulgurite
from fulgurite import CheckFailed, Diagnostic, PassFailed, format_module, parse_module
from fulgurite.dialects.text import context
from fulgurite.ir import functions
from fulgurite.pipelines import parse_pipeline, stock

STEPS = fulgurite.passes.Default().passes()
# The number of passes that lead to each stage.
STAGES = {"": 0} | {step.name: at + 1 for at, step in enumerate(STEPS)}


def twins(x, w):
    torch.rand_like(x)
    x.add_(1)
    views = x.t().sum(0) @ w, x.t().sum(0) @ w.exp()
    return x + 1, x + 1, w.sin(), w.sin(), x.exp().t(), (x.exp() @ w).sum(), *views


@torch.compiler.nested_compile_region
def layer(x, w):
    return F.layer_norm(x @ w, w.shape[1:]).relu()


def layers(x, w):
    y = checkpoint(lambda x: F.dropout(x @ w, 0.5), layer(x, w), use_reentrant=False)
    return layer(y, w).masked_fill(x > 1, -torch.inf).softmax(-1)[1:] * 1e-5


def step(x, w):
    with torch.no_grad():
        w -= 0.1 * (x.t() @ x)
        return w + 1, w + 1


@functools.cache
def text_at(function, stage):
    inputs = torch.randn(4, 4), torch.randn(4, 4, requires_grad=True)
    if function is layers:
        inputs = torch.randn(6, 4), inputs[1]
    program = fulgurite.lower(function, inputs, dynamic=function is layers or None)
    return format_module(program.run_passes(STEPS[: STAGES[stage]]).ir, locations=True)


@pytest.fixture
def xdsl_opt(tmp_path, monkeypatch):
    """In this process, and spared from listing ATen's ops at each call."""
    monkeypatch.setattr(context, "as_xdsl_dialect", _listed_once)

    def run(text, *flags):
        (path := tmp_path / "in.mlir").write_text(text)
        xDSLOptMain(args=[str(path), "-o", str(tmp_path / "out.mlir"), *flags]).run()
        return (tmp_path / "out.mlir").read_text()

    return run


_listed_once = functools.cache(context.as_xdsl_dialect)


def round_trip(xdsl_opt, text):
    module = parse_module(text)
    for generic in (False, True):
        sent = format_module(module, locations=True, generic=generic)
        back = xdsl_opt(sent, "--print-debuginfo", *["--print-op-generic"] * (not generic))
        assert ('"func.return"' in sent, '"func.return"' in back) == (generic, not generic)
        assert format_module(parse_module(back)) == format_module(module)


@pytest.mark.parametrize("stage", ["", "fuse"])
def test_text_goes_there_and_back(xdsl_opt, stage):
    round_trip(xdsl_opt, text_at(layers, stage))


@pytest.mark.sweep
@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("function", [twins, layers])
def test_text_goes_there_and_back_at_every_stage(xdsl_opt, function, stage):
    round_trip(xdsl_opt, text := text_at(function, stage))
    checker = fulgurite.Checker(module := parse_module(text))
    rewritten = parse_module(xdsl_opt(text, "-p", "cse,canonicalize,dce"))
    module.body.erase_block(0, safe_erase=False)
    module.body.add_block(rewritten.body.detach_block(0))
    checker(CommonSubexpressionElimination())


@pytest.mark.sweep
@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("stored/*.mlir")), ids=str)
def test_stored_text_is_upgraded_after_the_trip(xdsl_opt, path):
    text = path.read_text()
    assert format_module(parse_module(xdsl_opt(text))) == format_module(parse_module(text))


def test_its_cse_keeps_a_bufferized_module_right(xdsl_opt):
    text = opt(text_at(step, ""), "-p", "bufferize").out
    assert opt(xdsl_opt(text, "-p", "cse"), "--run").out == opt(text, "--run").out != ""


def test_it_cannot_name_what_our_text_cannot(xdsl_opt):
    with pytest.raises(Exception, match="is not registered"):
        xdsl_opt('torch.aten._print.default("x")')


def test_other_users_of_xdsl_opt_do_not_load_torch():
    assert metadata.entry_points(group="xdsl.universe")["fulgurite"]
    code = (
        "import sys; from xdsl.tools.xdsl_opt import main; main();"
        "print(sorted(m for m in sys.modules if m.partition('.')[0] in ('torch', 'fulgurite')))"
    )
    text = "%0 = arith.constant 1 : i32"
    done = subprocess.run([sys.executable, "-c", code], input=text, capture_output=True, text=True)
    assert text in done.stdout and "'fulgurite.universe']" in done.stdout
    assert "'torch'" not in done.stdout


def test_our_passes_keep_their_names():
    ours, theirs, unshared = parse_pipeline("cse, xdsl.cse, licm")
    assert type(ours) is fulgurite.passes.CSE and isinstance(theirs, CommonSubexpressionElimination)
    assert (str(theirs), str(unshared)) == ("xdsl.cse", "xdsl.licm")
    assert parse_pipeline(CommonSubexpressionElimination) == (pickle.loads(pickle.dumps(theirs)),)
    assert "xdsl.canonicalize" in opt("", "--list-passes").out
    assert "did you mean xdsl.cse?" in opt("", "-p", "xdsl.cs").err


def test_a_stock_pass_rewrites_its_dialect_among_ours():
    text = """func.func @f(%x: !torch.tensor<[], f32, "cpu">) -> i32 {
      %unused = prim.exp(%x) : !torch.tensor<[], f32, "cpu">
      %0 = arith.constant 2 : i32
      %1 = arith.muli %0, %0 : i32
      return %1 : i32
    }"""
    out = opt(text, "-p", "xdsl.canonicalize").out
    assert "arith.constant 4" in out and "prim.exp" not in out


@pytest.mark.parametrize("stage", ["", "autodiff", "bufferize"])
def test_check_catches_a_pass_that_merges_two_results(stage):
    @fulgurite.module_pass(keeps_values=True)
    def merge(module):
        end = functions.terminator(functions.lookup(module, "main").body.block)
        end.operands[1] = end.operands[0]

    module = parse_module(text_at(twins, stage))
    with pytest.raises(CheckFailed, match="'merge' changed what shares memory with result 1"):
        fulgurite.run_pipeline(module, merge, fulgurite.Checker(module))


def outcomes(text, names):
    """For each pass its error, or None if the program stays right, also through `default`."""
    original, found = parse_module(text), {}
    checker = fulgurite.Checker(module := original.clone())
    for name in names:
        try:
            (stock_pass,) = parse_pipeline(name)
        except ValueError as error:  # It needs an option or a package.
            found[name] = error
            continue
        module.body.erase_block(0, safe_erase=False)
        original.body.clone_into(module.body)
        module.attributes = dict(original.attributes)
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                fulgurite.run_pipeline(module, stock_pass)
        except Diagnostic as error:
            assert f"pass '{name}'" in str(error) and len(str(error)) < 1000
            found[name] = error
            continue
        if format_module(module) != format_module(original):
            try:
                fulgurite.Executable(module)
            except Diagnostic as error:
                found[name] = error
                continue
            checker(stock_pass)
            fulgurite.run_pipeline(module, "default")
            checker(stock_pass)
        found[name] = None
    return found


def test_a_stock_pass_that_fails_says_so():
    names = ["xdsl.cse", "xdsl.convert-func-to-riscv-func", "xdsl.apply-pdl"]
    found = outcomes(text_at(twins, "autodiff"), names)
    assert found["xdsl.cse"] is None and isinstance(found[names[1]], PassFailed)


@pytest.mark.sweep
@pytest.mark.parametrize("stage", ["", "autodiff", "fuse", "bufferize"])
@pytest.mark.parametrize("function", [twins, layers, step])
def test_no_stock_pass_breaks_a_program(function, stage):
    # One hands the module to another program, if that is installed.
    found = outcomes(text_at(function, stage), [x for x in stock.names() if x != "xdsl.mlir-opt"])
    print(*(f"{name}: {error}" for name, error in found.items() if error), sep="\n")
    assert all(found[f"xdsl.{name}"] is None for name in ("cse", "dce", "canonicalize", "licm"))
