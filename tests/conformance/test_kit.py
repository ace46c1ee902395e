"""The example package, installed as its author would, and the kit's verdict on it."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fulgurite
from fulgurite import targets
from fulgurite.conformance.command import main

pytestmark = pytest.mark.one_torch
PACKAGE = Path(__file__).parents[2] / "examples" / "numpy_target"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
    command = [sys.executable, "-m", "pip", "install", *offline, "--target", folder, PACKAGE]
    subprocess.run(command, check=True, capture_output=True)
    return folder


@pytest.fixture
def example(folder, monkeypatch):
    def forget():
        for cached in (targets._entry_points, targets.target, targets._serving):
            cached.cache_clear()
        sys.modules.pop("numpy_target", None)

    monkeypatch.syspath_prepend(folder)
    forget()
    yield importlib.import_module("numpy_target")
    forget()


def test_it_passes_the_kit(example, folder, capsys):
    assert Path(example.__file__).parent == folder
    assert main(["numpy", "-v", "[!p]*", "program-rms_norm-*"]) == 0
    out = capsys.readouterr().out
    assert int(re.search(r"(\d+) passed, 0 failed", out)[1]) > 30
    # It refuses some of this case's ops, and is held to the others.
    assert "moves-f32 passed" in out and "add-i32 skipped\n    numpy cannot fuse prim.add" in out


@pytest.mark.sweep
def test_the_command(folder):
    path = os.pathsep.join(map(str, (folder, PACKAGE.parents[1])))
    command = [sys.executable, "-m", "fulgurite.conformance", "numpy"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, capture_output=True)
    assert done.returncode == 0 and b" 0 failed" in done.stdout


def test_it_trains_as_eager_does(example):
    def train(compile):
        torch.manual_seed(0)
        layers = torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3), torch.nn.SiLU()
        model, losses = torch.nn.Sequential(*layers), []
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loss = compile(lambda x: (model(x).sin() - 1).sum())
        for batch in (5, 6, 7):
            optimizer.zero_grad()
            losses.append(loss(torch.randn(batch, 4)))
            losses[-1].backward()
            optimizer.step()
        return loss, (losses, model.state_dict())

    program, got = train(lambda f: fulgurite.lower(f).run_passes("default{target=numpy}"))
    torch.testing.assert_close(got, train(lambda f: f)[1])
    assert {kernel.target for kernel in program.explain().kernels} == {"numpy"}


WRONG_FUNCTIONS = {
    "drops NaN": ("maximum", np.fmax, "maximum-f32"),
    "loses the sign of zero": ("neg", lambda x: 0 - x, "neg-f32"),
    "multiplies by the reciprocal": ("div", lambda a, b: a * (1 / np.float32(b)), "div-f32"),
    "is a little off": ("exp", lambda x: np.exp(x) * np.float32(1 + 1e-5), "exp-f32"),
    "cancels near zero": ("expm1", lambda x: np.exp(x) - 1, "expm1-f32"),
    "rounds ties up": ("round", lambda x: np.floor(x + 0.5), "round-f32"),
    "has Python's remainder": ("rem", np.mod, "rem-f32"),
    "flushes subnormals": ("mul", lambda a, b: a * b * (np.abs(a * b) > 1e-38), "subnormal"),
    "wraps an index": ("gather", lambda x, dim, at: np.take_along_axis(x, at, dim), "index-of--1"),
}


@pytest.mark.parametrize("fault", WRONG_FUNCTIONS)
def test_it_fails_a_wrong_function(example, fault, capsys):
    name, function, check = WRONG_FUNCTIONS[fault]
    example.FUNCTIONS[name] = function
    assert main(["numpy", check]) == 1
    assert f"{check} failed\n    AssertionError" in capsys.readouterr().out


def keeping_results(run, kept={}):  # noqa: B006
    return lambda *given: [kept.setdefault(y.shape, y).copy_(y) for y in run(*given)]


def scribbling(run):
    return lambda kernel, symbols, x: (run(kernel, symbols, x), x.zero_())[0]


WRONG_KERNELS = {
    "has the strides": (
        lambda run: lambda *xs: [y.contiguous() for y in run(*xs)],
        "channels-last",
    ),
    "an earlier call": (keeping_results, "exp-f32"),
    "changed an operand": (scribbling, "exp-f32"),
    "shares memory with an operand": (
        lambda run: (
            lambda kernel, *xs: kernel.evaluate(
                {"broadcast": torch.broadcast_to, "reshape": torch.reshape}, xs[0], xs[1:]
            )
        ),
        "unit-reshapes",
    ),
    "is wrong": (
        lambda run: (
            lambda kernel, symbols, *xs: run(
                kernel, symbols, *(x.flip(0) if getattr(x, "ndim", 0) == 2 else x for x in xs)
            )
        ),
        "transposition",
    ),
}


@pytest.mark.parametrize("message", WRONG_KERNELS)
def test_it_fails_a_wrong_kernel(example, message, capsys):
    spoil, check = WRONG_KERNELS[message]
    example.run = spoil(example.run)
    assert main(["numpy", check]) == 1 and message in capsys.readouterr().out


def test_it_fails_a_target_that_ignores_outs(example, capsys):
    example.TARGET.takes_outs, run = True, example.run
    example.run = lambda *given, outs=None: run(*given)
    assert main(["numpy", "exp-f32"]) == 1 and "not in `outs`" in capsys.readouterr().out


def test_a_target_that_does_nothing_does_not_pass(example, capsys):
    example.run = lambda *given: None
    assert main(["numpy", "exp-*"]) == 1 and "0 passed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["nope"], "there is no target"),
        (["c", "nope"], "no check"),
        (["c", "--device=x"], "device"),
    ],
)
def test_wrong_command(words, message, capsys):
    with pytest.raises(SystemExit):
        main(words)
    assert message in capsys.readouterr().err
