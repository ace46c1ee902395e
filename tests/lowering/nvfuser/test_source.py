"""What the target accepts and prints, with nothing installed."""

import ast
import sys

import pytest
import torch
from lowering.nvfuser import checks
from lowering.nvfuser.checks import PIPELINE

import fulgurite
from fulgurite import ir_opt, targets
from fulgurite.conformance.cases import Input, case
from fulgurite.dialects import fusion, prim
from fulgurite.ir import functions
from fulgurite.ir.value import OPERATORS
from fulgurite.lowering.nvfuser import TARGET, target
from fulgurite.lowering.nvfuser.printer import format_literal

PRIMS = {name for name, op in OPERATORS.items() if isinstance(op, prim.Prim) and not op.optional}


def test_every_prim_has_a_case():
    assert {
        op.name for each in checks.fused_cases() for op in each.kernel(TARGET).body.walk()
    } >= PRIMS


@pytest.mark.parametrize(
    ("x", "reason"),
    [
        (Input((2,), torch.int8), "no i8 tensors"),
        (Input((2,), torch.int16), "no i16 tensors"),
        (Input((2,) * 9), "at most 8 dimensions"),
    ],
)
def test_refusal_names_the_obstacle(x, reason):
    (op,) = functions.ops_of(case(prim.neg, x).kernel(targets.target("c")).body)
    assert not TARGET.can_fuse(op) and reason in TARGET.why_not(op)


def test_refused_ops_are_left_to_aten():
    function = lambda x: (x + 1).float().exp()
    x = torch.arange(4, dtype=torch.uint8)
    program = fulgurite.lower(function, (x,)).run_passes(PIPELINE)
    assert "aten.add.Tensor" in program.explain().fallbacks
    assert [region.target for region in fusion.kernels(program.ir)] == ["nvfuser"]
    torch.testing.assert_close(program(x), function(x))


def test_missing_says_how_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "nvfuser_direct", None)
    monkeypatch.setattr(target, "_import_failure", target._import_failure.__wrapped__)
    assert 'pip install ".[nvfuser]"' in TARGET.missing()


def test_ir_opt_prints_a_standalone_script(tmp_path, capsys):
    x = torch.randn(4, 16, requires_grad=True)
    (path := tmp_path / "model.mlir").write_text(str(fulgurite.lower(torch.nn.Softmax(1), (x,))))
    assert ir_opt.main([str(path), "-p", PIPELINE, "--emit", "source"]) == 0
    nodes = list(ast.walk(ast.parse(capsys.readouterr().out)))
    imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
    assert [node.module for node in imports] == ["nvfuser_direct"]
    assert sum(isinstance(node, ast.FunctionDef) for node in nodes) == 2


def test_text_cannot_become_source():
    with pytest.raises(TypeError, match="cannot write"):
        format_literal([1, "2"])
