import re
import shlex
import subprocess
import sys
import tempfile
from unittest import mock

import pytest
from ir_opt.commands import opt, run

from fulgurite.ir_opt import driver
from fulgurite.pipelines import registry

TYPE = '!g = !torch.tensor<[s0, 4], f32, "cpu", grad>\n'


def chain(*names):
    ops = (f"  %v{at + 1} = {name}(%v{at}) : !g\n" for at, name in enumerate(names))
    body = f"{''.join(ops)}  func.return %v{len(names)} : !g\n"
    return f"{TYPE}func.func @main(%v0: !g) -> !g {{\n{body}}}\n"


GOOD, BAD = chain("prim.neg", "prim.neg", "prim.exp"), chain("prim.expp")
LONG = chain(*["prim.sin"] * 9, "prim.exp", "prim.tanh", *["prim.sin"] * 9)
FAULTY = """
import fulgurite
from fulgurite import prim, producer

def after_exp(x):
    return producer(x) is not None and producer(x).operator is prim.exp

@fulgurite.rewrite(prim.tanh)
def crashing(op, x):
    return {}["key"] if after_exp(x) else None

@fulgurite.rewrite(prim.tanh)
def wrong(op, x, *, by: float = 1.0):
    "Gets tanh wrong."
    return prim.atan(x) * by if after_exp(x) else None
"""


@pytest.fixture
def faulty(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (path := tmp_path / "faulty passes.py").write_text(FAULTY)
    with mock.patch.dict(registry.ADDED):
        yield "--load", path


def test_help_imports_nothing_slow():
    command = [sys.executable, "-X", "importtime", "-m", "fulgurite.ir_opt", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--verify-diagnostics" in done.stdout
    assert not re.search(r"\| +(torch|sympy|xdsl)$", done.stderr, re.MULTILINE)


def test_files_and_streams_agree(tmp_path):
    (source := tmp_path / "in.ir").write_text(GOOD)
    assert run(["ir-opt", source, "-p", "canonicalize", "-o", tmp_path / "out"]) == (0, "", "")
    assert (tmp_path / "out").read_text() == opt(GOOD, "-p", "dce", "-p", "canonicalize").out
    assert "prim.neg" not in (tmp_path / "out").read_text()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_windows_text(encoding, newline):
    saved = lambda text: f"// é\n{text}".replace("\n", newline).encode(encoding)
    assert opt(saved(GOOD)) == opt(GOOD)
    assert opt(saved(BAD)).err.startswith("<stdin>:4:9: error: there is no op")


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (BAD, [], "<stdin>:3:9: error: there is no op prim.expp; did you mean prim.exp?"),
        ("", [], "<stdin>:1:1: error: expected builtin.module or func.func"),
        (GOOD[:-20], [], "<stdin>:6:"),
        (b"//\n// \xff", [], "<stdin>:2:1: error: this is not UTF-8 text"),
        (GOOD, ["-p", "fuze"], "ir-opt: error: there is no pass 'fuze'; did you mean fuse?"),
        (GOOD, ["missing.mlir"], "ir-opt: error: cannot read missing.mlir: no such file"),
        (GOOD, ["--load", "missing.py"], "ir-opt: error: cannot load missing.py"),
        (GOOD, ["--load", sys.executable], "ir-opt: error: cannot load "),
        (GOOD, ["--emit", "source"], "ir-opt: error: --emit source needs kernels"),
        (GOOD, ["-p", "cse", "--print-ir-after", "dce"], "ir-opt: error: the pipeline has no pass"),
        (GOOD, ["-p", "cse", "--reduce"], "ir-opt: error: nothing to reduce"),
        (GOOD.replace("@main", "@f"), ["--run"], "ir-opt: error: the module has no function @main"),
        (GOOD.replace("cpu", "cuda:99"), ["--run"], "<stdin>:2:1: error: @main needs cuda:99"),
        (GOOD.replace("4]", f"{10**15}]"), ["--run"], "<stdin>:2:1: error: running @main could"),
        (GOOD, ["--check", "--max-memory", "1e-7"], "<stdin>:2:1: error: running @main could"),
    ],
    ids=lambda each: each[-30:] if isinstance(each, str) and "error" in each else "",
)
def test_bad_input_leaves_one_line_and_no_output(text, flags, message, tmp_path):
    status, out, err = opt(text, *flags, "-o", tmp_path / "out")
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert err.startswith(message)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("output", "why"), [("missing/out", "there is no folder missing"), (".", "is a directory")]
)
def test_output_that_cannot_be_written(output, why, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert opt(GOOD, "-o", output) == (1, "", f"ir-opt: error: cannot write {output}: {why}\n")


def test_seed_out_of_range():
    with pytest.raises(SystemExit, match="2"):
        opt(GOOD, "--run", "--seed", 10**30)


def test_file_size_limit(monkeypatch):
    monkeypatch.setattr(driver, "MAX_CHARACTERS", 1 << 20)
    assert "over the limit of 1 MiB" in opt(GOOD + " " * (1 << 20)).err


def test_broken_python_file(tmp_path):
    (path := tmp_path / "broken.py").write_text("import fulgurite\nfulgurite.rewrite()\n")
    status, _, err = opt(GOOD, "--load", path)
    assert status == 1 and "TypeError: rewrite needs the operators" in err and f"{path}:2" in err


def test_split_input_keeps_line_numbers():
    assert opt(f"{GOOD}// -----\n{GOOD}", "--split-input-file").out.count("builtin.module") == 2
    status, out, err = opt(f"{BAD}// -----\n{GOOD}// -----\n{BAD}", "--split-input-file")
    assert (status, out, re.findall(r"<stdin>:(\d+)", err)) == (1, "", ["3", "17"])


@pytest.mark.parametrize(
    ("comment", "text", "problem"),
    [
        ("expected-error@+3 {{no op prim.expp}}", BAD, None),
        ("expected-error@+2 {{no op prim.expp}}", BAD, "was not produced on line 3"),
        ("expected-error@+3 {{another message}}", BAD, "unexpected error: there is no op"),
        ("expected-error@+3 {{no op}}", GOOD, 'expected error "no op" was not produced'),
        ("expected-error@+3 no braces", BAD, "write this as"),
        ("nothing expected", BAD, "unexpected error"),
    ],
    ids=lambda each: "" if each in (GOOD, BAD) else None,
)
def test_expected_errors_are_really_matched(comment, text, problem):
    status, _, err = opt(f"// {comment}\n{text}", "--verify-diagnostics")
    assert (status, err) == (0, "") if problem is None else status == 1 and problem in err


@pytest.mark.parametrize(
    ("flags", "dumps"),
    [
        ("--print-ir-before-all", "Before cse, Before canonicalize, Before dce"),
        ("--mlir-print-ir-after-all", "After cse, After canonicalize, After dce"),
        ("--print-ir-after-change", "After canonicalize"),
        ("--print-ir-before dce --print-ir-after cse", "After cse, Before dce"),
    ],
)
def test_printing_between_passes(flags, dumps):
    _, out, err = opt(GOOD, "-p", "cse,canonicalize,dce", *flags.split())
    assert ", ".join(re.findall(r"IR Dump (\w+ \w+)", err)) == dumps
    assert out in err and "Dump" not in out


def test_printing_without_passes():
    assert opt(GOOD, "--print-ir-after", "cse").err.endswith("name some passes with -p\n")


def test_timing():
    lines = opt(GOOD, "-p", "cse,dce", "--timing").err.splitlines()
    assert [line.split()[-1] for line in lines] == [
        "parse",
        "cse",
        "verify",
        "dce",
        "output",
        "total",
    ]


def test_list_of_passes(faulty):
    listed = run(["ir-opt", "--list-passes", *faulty]).out
    assert re.search(r"(?m)^wrong +Gets tanh wrong.\n +by: float = 1.0$", listed)
    assert all(f"\n{name} " in f"\n{listed}" for name in registry.BUILT_IN)


def test_run_follows_the_seed():
    out = opt(GOOD, "--run").out
    assert re.match(r"result 0: !torch.tensor<\[16, 4\].* min .*\nthe gradient of %v0: ", out)
    assert (
        opt(GOOD, "--run", "-p", "canonicalize").out == out != opt(GOOD, "--run", "--seed", 1).out
    )


def test_dot():
    assert opt(GOOD, "-p", "autodiff,fuse", "--emit", "dot").out.startswith("digraph")


FAILURES = pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-p", "cse,crashing,dce"], "pass 'crashing' crashed: KeyError: 'key'"),
        (["-p", "cse,wrong{by=2},dce", "--check"], "<stdin>:13:3: error: pass 'wrong' changed"),
    ],
    ids=["crash", "check"],
)


@FAILURES
def test_reproducer(faulty, flags, message):
    status, _, err = opt(LONG, *faulty, *flags)
    assert status == 1 and message in err and "Traceback" not in err
    again = run(shlex.split(err.partition("reproduce with: ")[2]))
    assert again.status == 1 and message in again.err


@FAILURES
@pytest.mark.parametrize("stage", ["", "autodiff"])
def test_reduce(faulty, flags, message, stage):
    status, out, _ = opt(opt(LONG, "-p", stage).out, *faulty, *flags, "--reduce")
    assert (status, re.findall(r"= (\w+\.[\w.]+)\(", out)) == (0, ["prim.exp", "prim.tanh"])
    assert message.partition("pass")[2] in opt(out, *faulty, *flags).err


def test_traceback_on_request(faulty):
    assert "in crashing" in opt(LONG, *faulty, "-p", "crashing", "--traceback").err
