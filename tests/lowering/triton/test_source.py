"""What the target prints, and how it tiles, with nothing installed."""

import ast
import sys
import types

import pytest
import torch

import fulgurite
from fulgurite import ir_opt, targets
from fulgurite.conformance import CASES
from fulgurite.conformance.cases import Input, case, s0
from fulgurite.conformance.scans import SCANS
from fulgurite.dialects import prim
from fulgurite.ir.value import OPERATORS
from fulgurite.lowering.triton import TARGET, table, target
from fulgurite.lowering.triton.plan import plan


def launches(name, *inputs):
    """Those of a case, or of its body on other inputs."""
    each = case(CASES[name].body, *inputs) if inputs else CASES[name]
    return plan(each.kernel(TARGET)).launches


def test_every_pointwise_op_is_in_the_table():
    pointwise = {name for name, op in OPERATORS.items() if isinstance(op, prim.Pointwise)}
    lowered = {f"prim.{name}" for templates in table.TEMPLATES.values() for name in templates}
    assert lowered == pointwise | {"prim.uniform"}


def test_every_prim_is_printed(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    parts = (each.part_for(TARGET) for name, each in CASES.items() if name not in SCANS)
    regions = [part.kernel(TARGET) for part in parts]
    ast.parse(TARGET.source(regions))
    seen = {op.name for region in regions for op in region.body.walk()}
    prims = {name: op for name, op in OPERATORS.items() if isinstance(op, prim.Prim)}
    assert seen >= {*TARGET.optional_ops, *(name for name in prims if not prims[name].optional)}


def test_ir_opt_prints_a_script_that_needs_only_triton_and_torch(tmp_path, capsys):
    softmax = fulgurite.lower(torch.nn.Softmax(1), (torch.ones(4, 80, requires_grad=True),))
    (tmp_path / "softmax.mlir").write_text(str(softmax))
    ir_opt.main([str(tmp_path / "softmax.mlir"), "-p", "default{target=triton}", "--emit=source"])
    text = capsys.readouterr().out
    assert text.count("def fused_") == 2
    assert "fulgurite" not in text


def test_row_on_chip_is_read_once():
    (launch,) = launches("held-in-registers")
    assert (launch.source.count("tl.load"), launch.source.count("tl.store")) == (1, 1)
    assert "for " not in launch.source and "barrier" not in launch.source


@pytest.mark.parametrize("name", ["held-in-scratch", "read-elsewhere"])
def test_barrier_parts_a_store_from_its_loads(name):
    (launch,) = launches(name)
    before, after = launch.source.split("\n    tl.debug_barrier()\n")
    stored = before.rsplit("tl.store(", 1)[1].split()[0]
    assert f"tl.load({stored}" in after and f"tl.load({stored}" not in before


def test_norm_backward_is_one_pass_and_one_finish():
    main, finish = launches("norm-backward", *[Input((16384, 4096))] * 2)
    assert main.source.count("tl.load") == finish.source.count("tl.load") == 2


def test_finishing_kernel_also_casts():
    column_sums = case(lambda x: prim.sum(x, [0]).to(torch.bfloat16), Input((4096, 768)))
    _, finish = plan(column_sums.kernel(TARGET)).launches
    assert finish.types == ["*fp32", "*bf16"]


def test_value_of_a_row_is_loaded_once_for_it():
    (launch,) = launches("scaled-rows", Input((4096, 50257)), Input((4096, 1)))
    assert "tl.load(in1 + row0)" in launch.source


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("tall", (2**22, 3)),
        ("tall", (16, 2**20)),
        ("tall", (2**16, 256)),
        ("few-long-rows", (64, 3, 2**16)),
        ("few-long-rows", (2, 2**20, 9)),
        ("everything", (4096, 4096)),
        ("short-rows", (2**20, 10)),
    ],
)
def test_large_reduction_has_enough_programs_and_each_enough_work(name, shape):
    first, *finishing = launches(name, Input(shape))
    assert 256 <= first.programs <= torch.Size(shape).numel() // 256
    assert len(finishing) <= 1
    assert not any(word in first.source for word in ("atomic", "float64"))


def test_transposition_takes_tiles_with_two_long_sides():
    (launch,) = launches("transposition", *[Input((4096, 4096))] * 2)
    assert "arange(0, 32)[:, None]" in launch.source and "arange(0, 64)[None, :]" in launch.source


@pytest.mark.parametrize(
    ("x", "is_wide"),
    [
        (Input((2**30,)), False),
        (Input((2**31,)), True),
        (Input((3, 2), strides=(2**30, 1)), True),
        (Input((s0,)), False),
        (Input((s0, 2**28)), True),
    ],
)
def test_indices_have_64_bits_only_where_needed(x, is_wide):
    (launch,) = plan(case(prim.exp, x).kernel(TARGET)).launches
    assert ("int64" in launch.source) == is_wide


def test_zero_divisor_is_no_error_as_in_eager_on_cuda():
    assert not any("device_assert" in each.source for each in launches("div-i32"))


@pytest.mark.parametrize(("lacks", "chosen"), [(None, "nvfuser"), ("no nvFuser", "triton")])
def test_auto_prefers_nvfuser(lacks, chosen, monkeypatch):
    monkeypatch.setattr(type(targets.target("nvfuser")), "missing", lambda self: lacks)
    monkeypatch.setattr(target, "_why_missing", lambda: None)
    assert targets.choose("auto", torch.device("cuda")).name == chosen


@pytest.mark.parametrize(
    ("module", "reason"),
    [(None, "cannot be imported"), (types.SimpleNamespace(__version__="3.5.1"), "3.6 or later")],
)
def test_missing_says_why(module, reason, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", module)
    assert reason in target._why_missing.__wrapped__()


@pytest.mark.triton
def test_triton_is_missing_while_it_only_interprets(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert "TRITON_INTERPRET" in target._why_missing.__wrapped__()


def test_the_cpu_runs_regions_through_aten():
    program, x = fulgurite.lower(torch.exp).run_passes("default{target=triton}"), torch.randn(3)
    assert torch.equal(program(x), x.exp())
    assert "triton cannot run on cpu" in str(program.explain())
