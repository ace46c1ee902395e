"""What `explain()` says about kernels, memory and graph breaks, and how it prints."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fulgurite
from fulgurite.explain.locations import format_bytes, format_locations
from fulgurite.ir.errors import Location
from fulgurite.targets import KernelRefused


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)

    def forward(self, x):
        y = self.linear(x)
        return y.tanh() * 3


LINEAR, ACTIVATION = (
    Location(__file__, inspect.getsourcelines(Block.forward)[1] + n) for n in (1, 2)
)


def compiled(model, *args):
    return fulgurite.lower(model, args).run_passes("default")


def layers(count):
    return compiled(nn.Sequential(*(Block() for _ in range(count))), torch.randn(4, 8))


def test_equal_kernels_of_repeated_layers_are_one_entry():
    report = layers(5).explain()
    forward = [kernel for kernel in report.kernels if kernel.direction == "forward"]
    backward = [kernel for kernel in report.kernels if kernel.direction == "backward"]
    assert sum(kernel.count for kernel in forward) == 5 and len(forward) <= 2
    assert {(kernel.places, kernel.target) for kernel in forward} == {((ACTIVATION,), "c")}
    assert backward and all(ACTIVATION in kernel.places for kernel in backward)
    assert report.fusions == sum(kernel.count for kernel in report.kernels)
    assert report.library_calls["aten.linear.default"] == 5 and not report.fallbacks
    (linear,) = (each for each in report.unfused if each.direction == "forward")
    assert (linear.places, linear.count, linear.is_library_call) == ((LINEAR,), 5, True)


def test_the_profiler_shows_kernels_under_the_names_of_the_report():
    program = layers(2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        program(torch.randn(4, 8)).sum().backward()
    seen = sorted(event.name for event in profile.events() if event.name.startswith("fulgurite::f"))
    kernels = program.explain().kernels
    assert seen == sorted(f"fulgurite::{k.name}" for k in kernels for _ in range(k.count))
    assert "fulgurite::fused_tanh_mul" in seen


def test_each_saved_storage_is_listed_once_and_the_largest_first():
    def model(x, small, large):
        a = x @ small
        b = x @ large
        return (a @ a.t()).sum() + (b[:, :32] @ b[:, 32:].t()).sum()

    first = model.__code__.co_firstlineno
    weights = (torch.randn(8, n, requires_grad=True) for n in (2, 64))
    report = compiled(model, torch.randn(4, 8), *weights).explain()
    assert [(each.type, each.bytes, each.places) for each in report.saved] == [
        ("f32[4, 64]", 1024, (Location(__file__, first + 2),)),
        ("f32[4, 2]", 32, (Location(__file__, first + 1),)),
    ]
    assert report.saved_bytes == 1056 < report.peak_bytes


def test_the_peak_of_recompiles_is_the_largest_and_not_the_sum():
    program = fulgurite.lower(lambda x: x.sin(), dynamic=False)
    for size in (100, 300, 200):
        program(torch.ones(size))
    report = program.explain()
    assert [graph.peak_bytes for graph in report.graphs] == [400, 1200, 800]
    assert report.peak_bytes == 1200


def test_a_snapshot_does_not_change(tmp_path):
    program = fulgurite.lower(lambda x: x.sin() + 1).run_passes("default")
    program(torch.ones(3))
    report = program.explain()
    text = str(report)
    report.save_html(tmp_path / "before.html")

    (launcher,) = program.graphs[0].executable.launchers.values()
    with pytest.warns(UserWarning, match="refused a fusion"):
        launcher.take(KernelRefused("out of registers", "", ".c"))
    program(torch.ones(3, dtype=torch.float64))

    report.save_html(tmp_path / "after.html")
    assert (str(report), report.compilations, report.fusions) == (text, 1, 1)
    assert (tmp_path / "before.html").read_bytes() == (tmp_path / "after.html").read_bytes()
    assert [each.reason for each in program.explain().unfused] == ["out of registers"]


def test_a_graph_break_names_its_line_and_its_culprit():
    def model(x):
        x = x.sin()
        print(end="")
        return x.cos()

    program = fulgurite.lower(model)
    program(torch.ones(3))
    (text,) = program.explain().graph_breaks
    line = model.__code__.co_firstlineno + 2
    assert text.startswith(f"{__file__}:{line}: ") and "print" in text
    assert f" test_report.py:{line} " in str(program.explain())


def test_a_call_in_eager_is_reported_with_its_reason():
    program = fulgurite.lower(lambda x, y: x.add_(1) + y)
    base = torch.ones(4)
    program(base[:3], base[1:])
    report = program.explain()
    (reason,) = report.in_eager
    assert "overlap" in reason and reason in report.fallbacks and reason in str(report)


def test_long_lists_are_capped_in_print_and_whole_in_attributes():
    def model(x):
        return [getattr(torch, name)(x) for name in names]

    names = ("sin", "cos", "tan", "exp", "log", "abs", "neg", "sqrt", "tanh", "erf")
    report = fulgurite.lower(model, (torch.ones(3),)).explain()
    assert len(report.unfused) == 10
    assert str(report).count("aten.") == 6 and "... and 4 more in .unfused" in str(report)


def test_no_line_of_the_compiler_is_taken_for_the_users():
    report = compiled(nn.Sequential(nn.Linear(8, 8), nn.Tanh()), torch.randn(4, 8)).explain()
    assert report.kernels and "tracing.py" not in str(report)


def test_a_program_that_was_never_called_has_an_empty_report(tmp_path):
    report = fulgurite.lower(Block()).explain()
    assert (report.compilations, report.peak_bytes, report.graph_breaks) == (0, 0, [])
    assert str(report).startswith("Block\n  compilations: 0")
    report.save_html(tmp_path / "report.html")
    assert ">Block</h1>" in (tmp_path / "report.html").read_text()


def test_lines_are_written_in_runs():
    places = [Location("a/model.py", line) for line in (14, 12, 13, 20)] + [Location("norm.py", 7)]
    assert format_locations(places) == "model.py:12-14,20 norm.py:7"
    assert format_locations(places, 1) == "model.py:12-14 (+2 lines)"


def test_sizes_take_the_largest_unit_that_fits():
    assert list(map(format_bytes, (1023, 1536, 3 << 30))) == ["1023 B", "1.5 KiB", "3.0 GiB"]


def test_a_copy_of_an_argument_counts_as_saved():
    inputs = [torch.randn(64, requires_grad=True)]
    model = lambda x: (x + 1).sin() * (x + 2).cos() * (x + 3).sin()
    program = fulgurite.lower(model, inputs).run_passes("default{target=nvfuser}")
    (saved,) = program.explain().saved
    assert saved.made_by.startswith("a copy of ") and saved.bytes == 256
    assert [value.shape for value in fulgurite.analysis.saved_values(program.ir)] == [(64,)]


def test_the_chunked_loss_counts_the_matmul_of_each_chunk():
    model = lambda x, weight, labels: F.cross_entropy(F.linear(x, weight), labels)
    inputs = torch.randn(32, 8), torch.randn(1024, 8), torch.zeros(32, dtype=torch.int64)
    report = fulgurite.lower(model, inputs).run_passes("default{target=nvfuser}").explain()
    assert report.library_calls == {"aten.linear.default": 2, "aten.cat.default": 1}
