import copy
import io
import logging
import subprocess
import sys
import time
from functools import lru_cache

import pytest
import torch
from torch import nn
from xdsl.dialects.builtin import ModuleOp

import fulgurite
from fulgurite.frontend import progress


def model():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Tanh())


def test_program_says_that_nothing_is_captured_until_it_is_called():
    program = fulgurite.lower(torch.sin)
    assert "Nothing is captured yet" in str(program) and not program.graphs
    with pytest.raises(ValueError, match="give example inputs"):
        _ = program.ir
    program(torch.ones(2))
    assert "torch.aten.sin" in str(program) and isinstance(program.ir, ModuleOp)


def test_example_inputs_are_captured_without_side_effects():
    net, x = model(), torch.randn(3, 4)
    before, state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    program = fulgurite.lower(net, (x,)).run_passes("default")
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(state, torch.get_rng_state())
    program(x)
    assert program.explain().compilations == 1 and net[1].num_batches_tracked == 1


def test_run_passes_leaves_its_program_unchanged():
    program = fulgurite.lower(lambda x: x.sin() + 1, (torch.ones(2),))
    text, fast = str(program), program.run_passes("default")
    assert str(program) == text and "fusion.launch" in str(fast)


def test_program_is_its_module():
    net = model()
    program = fulgurite.lower(net).run_passes("default").eval()
    assert list(program.state_dict()) == list(net.state_dict()) and not net.training
    assert next(program.parameters()) is next(net.parameters())
    visited = []
    assert program.apply(visited.append) is program and visited[-1] is net
    assert len(program) == 4 and program[0] is net[0]
    x, file = torch.randn(3, 4, dtype=torch.float64), io.BytesIO()
    torch.save(program.double(), file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file, weights_only=False)(x), net(x))


def test_graph_break_defers_the_capture_and_is_explained():
    def broken(x):
        return x.sin() * (1 if x.sum() > 0 else 2)

    program = fulgurite.lower(broken, (torch.ones(2),))
    assert "graph break" in str(program)
    program(torch.ones(2))
    assert len(program.graphs) == 2 and "Data-dependent" in program.explain().graph_breaks[0]
    with pytest.raises(ValueError, match="there are 2 graphs"):
        _ = program.ir


def test_message_that_is_logged_once_is_logged_and_breaks_no_graph(caplog, monkeypatch):
    once = lru_cache(lambda logger, text: logger.warning(text))
    monkeypatch.setattr(logging.Logger, "warning_once", once, raising=False)
    logger = logging.getLogger(__name__)
    program = fulgurite.lower(lambda x: (x.sin(), logger.warning_once("mind this"))[0].cos())
    for size in (2, 2, 3):
        program(torch.ones(size))
    assert not program.explain().graph_breaks and caplog.messages.count("mind this") == 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fulgurite.lower(3), "a module or a function, got int"),
        (lambda: fulgurite.lower(torch.sin, torch.ones(2)), r"such as \(x,\)"),
        (lambda: fulgurite.lower(torch.sin).run_passes("defualt"), "did you mean default"),
        (
            lambda: fulgurite.lower(torch.sin).run_passes("default{target=cobol}"),
            "no target 'cobol'",
        ),
    ],
)
def test_bad_call_names_its_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_backend_is_found_without_an_import_and_guards_hooks():
    script = """if True:
        import sys, torch
        net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Tanh())
        compiled, x = torch.compile(net, backend="fulgurite"), torch.ones(2)
        before = compiled(x)
        net[1].register_forward_hook(lambda module, args, y: -y)
        torch.testing.assert_close(compiled(x), -before)
        print(before.grad_fn.name())
    """
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert done.stdout.strip() == "CompiledBackward", done.stderr


def test_backend_takes_a_pipeline_and_no_other_option():
    x = torch.ones(2, requires_grad=True)
    plain = torch.compile(lambda x: x.sin(), backend="fulgurite", options={"pipeline": "cse"})
    assert plain(x).grad_fn.name() == "SinBackward0"
    with pytest.raises(Exception, match="got the option 'max_autotune'"):
        torch.compile(lambda x: x.cos(), backend="fulgurite", options={"max_autotune": True})(x)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_compilation_shows_progress_on_a_terminal_only(monkeypatch, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "SECONDS_BEFORE_SHOWING", 0)
    slow = fulgurite.module_pass(lambda module: time.sleep(0.5))
    fulgurite.lower(lambda x: x + 1).run_passes(slow)(torch.ones(2))
    assert (": passes, " in screen.getvalue()) == is_terminal
    assert screen.getvalue().endswith("\x1b[K") == is_terminal


def test_a_module_from_text_refuses_sizes_that_take_another_branch():
    f = lambda x: x.sin() if len(x) > 4 else x.cos()
    module = fulgurite.parse_module(str(fulgurite.lower(f, (torch.ones(8),), dynamic=True)))
    run = fulgurite.Executable(module)
    torch.testing.assert_close(run(5, x := torch.randn(5))[0], f(x))
    with pytest.raises(ValueError, match="the module assumes"):
        run(3, torch.ones(3))
