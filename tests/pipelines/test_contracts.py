"""What passes require and establish, and the remarks that they leave."""

import pytest
import torch

import fulgurite
from fulgurite import PassFailed, Property, aten

X = torch.randn(4, 4, requires_grad=True)


def text_after(pipeline, model=lambda x: x.sin() * 2, x=X):
    return str(fulgurite.lower(model, (x,)).run_passes(pipeline))


@pytest.mark.parametrize(
    ("earlier", "step", "missing"),
    [
        ("decompose", "rematerialize{budget=0.5}", "'autodiff'"),
        ("autodiff", "lower-to-nvfuser", "'decompose' and 'fuse'"),
        ("autodiff,decompose", "lower", "'fuse'"),
        ("autodiff,decompose", "lower-to-c", "'fuse'"),
        ("autodiff,fuse,decompose", "lower-to-triton", "'fuse'"),
    ],
)
def test_the_missing_pass_is_named(earlier, step, missing):
    message = rf":\d+(:\d+)?: error: run {missing} first: .*\n  in pass '{step.split('{')[0]}'"
    with pytest.raises(PassFailed, match=message):
        text_after([earlier, step])
    with pytest.raises(PassFailed, match=message):
        fulgurite.run_pipeline(fulgurite.parse_module(text_after(earlier)), step)


def test_every_stage_can_go_on_from_its_text():
    module = fulgurite.parse_module(text_after(""))
    for step in fulgurite.passes.Default().passes():
        fulgurite.run_pipeline(module, step)
        module = fulgurite.parse_module(fulgurite.format_module(module))
    (result,) = fulgurite.Executable(module)(X)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), X)[0], X.cos() * 2)


@pytest.mark.parametrize("model", [lambda x: x @ x.t(), lambda x: torch.linalg.vector_norm(x, 3)])
def test_nothing_to_differentiate_or_to_fuse(model):
    assert text_after("rematerialize,lower", model, X.detach()) == text_after("", model, X.detach())


NO_SINE = Property("no sine is left", lambda module: next(fulgurite.ops(module, "sin"), None))


def test_a_users_passes_have_contracts_and_leave_remarks():
    @fulgurite.rewrite(aten("sin"), establishes=NO_SINE)
    def use_cosine(op, x):
        fulgurite.remark(op, "shifted by a quarter turn")
        return aten("cos")(x - torch.pi / 2)

    @fulgurite.module_pass(requires=["use-cosine"])
    def later(module):
        pass

    with pytest.raises(PassFailed, match=r"run 'use-cosine' first: .* that no sine is left"):
        text_after(later)
    report = fulgurite.lower(lambda x: x.sin(), (X,)).run_passes([use_cosine, later]).explain()
    (found,) = report.remarks
    assert (found.by, found.op, found.place.file) == ("use-cosine", aten("sin").name, __file__)
    assert "use-cosine  aten.sin.default  test_contracts.py" in str(report)
    assert "shifted by a quarter turn" in str(report)


@pytest.mark.parametrize(
    ("declared", "error", "message"),
    [
        ({"establishes": NO_SINE}, PassFailed, "promises that no sine is left, but left"),
        ({"requires": "cse"}, PassFailed, "'cse' cannot be required"),
        ({"requires": ["fuze"]}, ValueError, "did you mean fuse"),
        ({"require": ["fuse"]}, TypeError, "did you mean requires"),
        ({"establishes": "no sine"}, TypeError, "takes a fulgurite.Property"),
    ],
)
def test_wrong_declaration(declared, error, message):
    def idle(module):
        pass

    with pytest.raises(error, match=message):
        text_after(fulgurite.module_pass(**declared)(idle))
