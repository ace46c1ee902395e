"""Where time goes. A clock that the test moves stands in for the real one."""

import copy
import html
import time

import pytest
import torch
from torch import nn

import fulgurite
from fulgurite import analysis, aten
from fulgurite.runtime import stopwatch


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


def test_each_pass_and_each_compilation_has_its_own_time(clock):
    @fulgurite.module_pass
    def slow(module):
        clock[0] += 3

    program = fulgurite.lower(torch.sin, dynamic=False).run_passes([slow, "cse", slow], check=True)
    program(torch.ones(2)), program(torch.ones(3))
    report = program.explain()
    assert report.pass_seconds == {"slow": 12, "verify": 0, "cse": 0}
    phases = {"Dynamo": 0, "capture": 0, "check": 0, "passes": 6, "kernels": 0}
    assert [graph.compile_seconds for graph in report.graphs] == [phases, phases]
    assert "compile time: 12.00 s" in str(report) and "12.00 s  100%  slow" in str(report)


@pytest.mark.parametrize("by_backend", [False, True])
def test_every_phase_of_compiling_is_timed(by_backend):
    model = mlp()
    if by_backend:
        program = torch.compile(model, backend="fulgurite")
    else:
        program = fulgurite.lower(model).run_passes("default")
    program(torch.randn(3, 4))
    report = fulgurite.explain(program)
    assert list(report.compile_seconds) == ["Dynamo", "capture", "passes", "kernels"]
    assert all(seconds > 0 for seconds in report.compile_seconds.values())
    assert report.graphs[0].compile_seconds == report.compile_seconds
    assert report.step_seconds is None and {call.seconds for call in report.calls} == {None}


def test_a_call_has_its_median_time_its_line_and_its_module(clock, tmp_path):
    durations = iter([50, 5, 5, 5, 9, 1, 2])

    def kernel(x):
        clock[0] += next(durations)
        return x.tanh()

    slow_tanh = fulgurite.kernel_op("mine.slow_tanh", kernel)(lambda x: x.type)
    swap = fulgurite.rewrite(aten("tanh"))(lambda op, x: slow_tanh(x))
    model, x = nn.Sequential(mlp()).requires_grad_(False), torch.randn(3, 4)
    program = fulgurite.lower(lambda x: model(x)).run_passes([swap, "default"])
    report = program.explain(measure=lambda: program(x))

    (call,) = (call for call in report.calls if call.seconds)
    assert (call.name, call.seconds, call.runs) == ("mine.slow_tanh", 2, 1)
    assert (call.modules, call.bytes, report.step_seconds) == (("0.2",), 192, 5)
    assert "lambda x: model(x)" in call.places[0].code and call.direction == "forward"
    assert {path for path, seconds in report.seconds_by_module.items() if seconds} == {
        "",
        "0",
        "0.2",
    }
    assert "2.00 s  100%  192 B" in str(report).partition("Time by call")[2]
    report.save_html(tmp_path / "report.html")
    page = html.unescape((tmp_path / "report.html").read_text())
    assert "Time by module" in page and "192 B, 0 FLOP, 2.00 s, 0.0 GB/s" in page


def test_work_is_counted_at_the_sizes_of_the_measured_step():
    program = fulgurite.lower(lambda x, w: x @ w, dynamic=True).run_passes("default")
    weight = torch.randn(5, 7, requires_grad=True)
    program(torch.randn(3, 5), weight)

    def step():
        sum(program(torch.randn(rows, 5), weight).sum() for rows in (10, 20)).backward()

    assert [call.flops for call in program.explain().calls] == [210, 210]
    calls = program.explain(measure=step, repeats=1).calls
    assert [(x.direction, x.runs, x.flops) for x in calls] == [
        ("forward", 2, 2100),
        ("backward", 2, 2100),
    ]


@pytest.mark.parametrize(
    "device, pipeline",
    [("cpu", "default"), pytest.param("cuda", "default,cuda-graphs", marks=pytest.mark.cuda)],
)
def test_measuring_changes_no_result_and_leaves_nothing_behind(device, pipeline, monkeypatch):
    eager, x = mlp().to(device), torch.randn(3, 4, device=device)
    program = fulgurite.lower(copy.deepcopy(eager)).run_passes(pipeline)
    report = program.explain(measure=lambda: program(x).square().sum().backward(), repeats=2)
    assert len(report.calls) == len(program.explain().calls) and report.step_seconds > 0
    assert all(call.seconds > 0 and call.runs == 1 for call in report.calls)
    total = analysis.cost_by_module(program.ir)[""]
    assert sum(call.bytes for call in report.calls) == total.bytes
    assert ("first launches" in report.compile_seconds) == (device == "cuda")

    monkeypatch.delattr(stopwatch, "wait_for"), monkeypatch.delattr(stopwatch, "keep_busy")
    replays = sum(each.replays for each in report.cuda_graphs)
    program(x).square().sum().backward()
    assert (sum(x.replays for x in program.explain().cuda_graphs) > replays) == (device == "cuda")
    for _ in range(6):
        eager(x).square().sum().backward()
    torch.testing.assert_close(program.state_dict(), eager.state_dict())
    grads = ([weight.grad for weight in model.parameters()] for model in (program, eager))
    torch.testing.assert_close(*grads, atol=1e-4, rtol=1e-4)


@pytest.mark.cuda
def test_the_device_times_a_kernel_and_the_host_does_not_wait_for_each(clock, monkeypatch):
    program, x = fulgurite.lower(lambda x: (x @ x).sin() @ x), torch.ones(4, 4, device="cuda")
    program, seen = program.run_passes("default"), []
    for name in ("record", "synchronize"):
        method = getattr(torch.cuda.Event, name)
        watched = lambda *given, name=name, method=method: (seen.append(name), method(*given))[1]
        monkeypatch.setattr(torch.cuda.Event, name, watched)
    report = program.explain(measure=lambda: program(x), repeats=1)
    assert seen == ["record"] * 6 + ["synchronize"] * 3
    assert len(report.calls) == 3 and all(call.seconds > 0 for call in report.calls)


def test_a_step_has_to_run_the_program():
    program = fulgurite.lower(torch.sin, (torch.ones(2),))
    with pytest.raises(ValueError, match="ran no compiled code of this program"):
        program.explain(measure=lambda: None)
    with pytest.raises(TypeError, match="a function that runs one step, got bool"):
        program.explain(measure=True)
    with pytest.raises(ValueError, match="at least 1, got 0"):
        program.explain(measure=print, repeats=0)
