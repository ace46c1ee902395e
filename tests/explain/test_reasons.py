"""Why an op did not fuse."""

import pytest
import torch

import fulgurite
from fulgurite import targets
from fulgurite.ir.errors import Location


@torch.library.custom_op("explained::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)

X, LEAF = torch.ones(2, 3), torch.ones(2, 3, requires_grad=True)
CASES = {
    "no rule": (lambda x: x.cummax(0)[0], X, "default", "no decomposition for this op"),
    "custom": (lambda x: twice(x), X, "default", "no decomposition for this custom op"),
    "complex": (lambda x: x * x, X.cfloat(), "default", "torch.complex64"),
    "empty": (lambda x: x.sin(), X[:0], "default", "an empty tensor"),
    "devices": (lambda x: x.to("meta"), X, "default", "mixes devices: cpu and meta"),
    "declined": (
        lambda x: torch.linalg.vector_norm(x, 3),
        X,
        "default",
        "leaves these arguments to ATen",
    ),
    "library": (lambda x: x @ x.t(), X, "default", "a library call by design"),
    "refused": (
        lambda x: x.sin(),
        torch.ones([2] * 9),
        "default{target=nvfuser}",
        "the nvfuser target refuses it: nvFuser takes at most 8 dimensions",
    ),
    "no decompose": (lambda x: x.sin(), X, "cse", "no decompose pass"),
    "no fuse": (lambda x: x.sin(), X, "decompose", "no fuse pass"),
    "no lower": (lambda x: x.sin(), X, "decompose,fuse", "no pass gave it a target"),
    "fuse first": (lambda x: x.sin(), X, "fuse,decompose", "after fuse had run"),
    "prim with grad": (lambda x: x * x, LEAF, "decompose,fuse", "run autodiff before fuse"),
    "inexact gradient": (lambda x: x.clamp(0, 1), LEAF, "decompose", "autodiff before decompose"),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("model", "x", "pipeline", "reason"), CASES.values(), ids=CASES)
def test_the_reason_is_given_with_the_line(model, x, pipeline, reason, dynamic):
    program = fulgurite.lower(model, dynamic=dynamic).run_passes(pipeline)
    program(x)
    text = str(program)
    (found,) = program.explain().unfused
    assert reason in found.reason
    assert found.places == (Location(__file__, model.__code__.co_firstlineno),)
    assert str(program) == text


@pytest.mark.filterwarnings("ignore:Fulgurite runs")
def test_a_missing_target_is_named(monkeypatch):
    monkeypatch.setattr(type(targets.target("c")), "missing", lambda self: "no C compiler")
    report = fulgurite.lower(lambda x: x.sin(), (X,)).run_passes("default").explain()
    assert report.fallbacks == {"aten.sin.default": 1}
    assert report.unfused[0].reason == "there is no target for cpu: no C compiler"
