"""A target that another package installs."""

import sys
from pathlib import Path

import pytest
import torch

import fulgurite
from fulgurite import prim, targets
from fulgurite.dialects import fusion
from fulgurite.ir_opt.emit import kernel_source
from fulgurite.passes.kernels import KernelStep


@pytest.fixture
def install(tmp_path, monkeypatch):
    def forget():
        for cached in (targets._entry_points, targets.target, targets._serving):
            cached.cache_clear()
        sys.modules.pop("numpy_target", None)

    def install(entry="numpy_target:TARGET"):
        (info := tmp_path / "numpy_target-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: numpy_target\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[fulgurite.targets]\nnumpy = {entry}\n")
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples" / "numpy_target")
        forget()

    yield install
    forget()


def model(x):
    return (x.sin() * 2 + x).cos().erf()


def ran(pipeline, function=model):
    program, x = fulgurite.lower(function), torch.randn(5, 7, requires_grad=True)
    program = program.run_passes(pipeline, check=True)
    got, want = program(x), function(x)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))
    return program


def targets_of(program):
    return {kernel.target for kernel in program.explain().kernels}


@pytest.mark.parametrize("before", ["", "decompose,"])
def test_it_gets_what_it_can_fuse(install, before):
    install()
    program = ran(before + "default{target=numpy}")
    assert targets_of(program) == {"numpy"}
    (left,) = {x.reason for x in program.explain().unfused if "erf" in x.name}
    assert "numpy cannot fuse prim.erf" in left
    assert "prim.sin" in kernel_source(fulgurite.parse_module(str(program)))


def test_a_pointwise_op_of_ones_own_reaches_it_as_its_expansion(install):
    install()
    twice = prim.pointwise_op("twice", "`2 * x`.", lambda x: 2 * x, expansion=lambda x: x + x)
    swap = fulgurite.rewrite(prim.mul)(lambda op, a, b: twice(a) if b == 2 else None)
    program = fulgurite.lower(lambda x: x * 2).run_passes(
        ["decompose", swap, "default{target=numpy}"]
    )
    assert program(torch.ones(2)).tolist() == [2, 2] and targets_of(program) == {"numpy"}


@pytest.mark.parametrize(("priority", "chosen"), [(0, "c"), (5, "numpy")])
def test_auto_goes_by_priority(install, priority, chosen):
    install()
    targets.target("numpy").priority = priority
    assert targets_of(ran("default")) == {chosen}


def test_what_it_refuses_goes_to_the_next_target(install):
    install()
    target, refusal = targets.target("numpy"), targets.KernelRefused("not today", "", ".txt")
    target.priority, target.build = 5, lambda kernels: [refusal] * len(kernels)
    with pytest.warns(UserWarning, match="numpy refused a fusion, which runs through c"):
        assert targets_of(ran("default")) == {"c"}


def test_its_own_passes_run_in_lower_and_by_name(install):
    class Count(KernelStep):
        name = "count"

    install()
    counted = []
    targets.target("numpy").passes = [targets.KernelPass("count", counted.append)]
    for pipeline in ("lower{target=numpy}", ["outline-kernels{target=numpy}", Count]):
        module = fulgurite.lower(torch.sin, (torch.ones(3),)).ir
        fulgurite.run_pipeline(module, ["decompose,fuse", pipeline])
        assert fusion.kernels(module) == [counted.pop()] and not counted
        assert fusion.kernels(module)[0].stage == "count"


@pytest.mark.parametrize(("cost", "additions"), [(1, 2), (9, 1)])
def test_fuse_repeats_only_what_it_finds_cheap(install, cost, additions):
    install()
    targets.target("numpy").cost = lambda op: cost
    function = lambda x: (y := x + x) * (y.sin() @ x)
    module = fulgurite.lower(function, (torch.ones(4, 4),)).ir
    fulgurite.run_pipeline(module, "decompose,fuse{target=numpy}")
    assert fulgurite.format_module(module).count("prim.add") == additions


@pytest.mark.parametrize(
    ("entry", "message"),
    [("numpy_target:MISSING", "cannot load numpy_target"), ("numpy_target:NumPy", "no instance")],
)
def test_wrong_entry_point(install, entry, message):
    install(entry)
    with pytest.raises(ValueError, match=message):
        targets.target("numpy")


def test_block_softmax_asks_the_target_of_default(install):
    install()
    target = targets.target("numpy")
    target.device_type, target.longest_row = "cuda", lambda device: 1024
    target.takes_tiles = True
    type = '!torch.tensor<[2, 4096], f32, "cpu">'
    text = f"""func.func @main(%x: {type}) -> {type} {{
      %y = torch.aten._log_softmax.default(%x, 1, false) : {type}
      func.return %y : {type}
    }}"""
    for name, is_blocked in ("numpy", True), ("triton", False), ("c", False):
        steps = [x for x in fulgurite.passes.Default(name).passes() if x.name == "block-softmax"]
        fulgurite.run_pipeline(module := fulgurite.parse_module(text), steps)
        assert ("fusion.tiled" in fulgurite.format_module(module)) == is_blocked
