"""`fulgurite.explain` of what `torch.compile` has made."""

import gc
import weakref

import pytest
import torch
from torch import nn

import fulgurite


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        x = self.fc(x).sin()
        print(end="")
        return x.cos()


def compile(model, **options):
    return torch.compile(model, backend="fulgurite", options={"pipeline": "autodiff"}, **options)


def in_place(model):
    model.compile(backend="fulgurite", options={"pipeline": "autodiff"})
    return model


def with_forward(model):
    model.forward = compile(model.forward)
    return model


WAYS = {
    "module": compile,
    "module.compile": in_place,
    "forward": with_forward,
    "decorated method": lambda model: torch.enable_grad()(compile(model.forward)),
    "submodule": lambda model: nn.Sequential(compile(model)),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_compiling_has_a_report(way):
    compiled = WAYS[way](Model().requires_grad_(False))
    assert fulgurite.explain(compiled).compilations == 0
    compiled(torch.ones(2, 4))
    assert fulgurite.explain(compiled).library_calls == {"aten.linear.default": 1}


def test_report_has_the_breaks_and_recompiles_that_a_program_has():
    compiled, program = compile(Model()), fulgurite.lower(Model()).run_passes("autodiff")
    for rows in (2, 3):
        compiled(torch.ones(rows, 4)), program(torch.ones(rows, 4))
        report, expected = fulgurite.explain(compiled), fulgurite.explain(program)
        assert report.compilations == expected.compilations == 2 * rows - 2
        assert report.graph_breaks == expected.graph_breaks and len(report.graph_breaks) == 1
        assert report.recompiles == expected.recompiles
    assert report.recompiles[0].cause == "x.shape[0] changed from 2 to 3"
    assert report.library_calls == expected.library_calls


def test_a_break_before_the_first_graph_is_listed_once():
    @compile
    def function(x):
        print(end="")
        return x.sin()

    for _ in range(2):
        function(torch.ones(2))
        (text,) = fulgurite.explain(function).graph_breaks
        assert text.startswith(f"{__file__}:") and "print" in text


def test_fallbacks_are_counted():
    compiled, base = compile(lambda x, y: x.add_(1) + y), torch.ones(4)
    compiled(base[:3], base[1:]), compiled(base[:3], base[1:])
    ((reason, count),) = fulgurite.explain(compiled).in_eager.items()
    assert "overlap" in reason and count == 2


def test_equal_models_share_a_report_and_others_do_not():
    first, equal, other = (compile(nn.Sequential(nn.Linear(4, n))) for n in (4, 4, 8))
    for model in (first, equal, other):
        model(torch.ones(2, 4))
    del first, model
    gc.collect()
    assert [call.flops for call in fulgurite.explain(equal).calls] == [64, 64, 8]
    assert [call.flops for call in fulgurite.explain(other).calls] == [128, 128, 16]
    equal(torch.ones(3, 4))
    assert [x.cause for x in fulgurite.explain(equal).recompiles] == [
        "input.shape[0] changed from 2 to 3"
    ]


def test_a_dropped_model_is_freed():
    compiled = compile(Model())
    compiled(torch.ones(2, 4))
    weight = weakref.ref(compiled.fc.weight)
    assert fulgurite.explain(compiled).compilations == 2
    del compiled
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("thing", [Model(), torch.sin, 3, torch.compile(Model(), backend="eager")])
def test_what_fulgurite_has_not_compiled_is_refused(thing):
    with pytest.raises(TypeError, match="is not compiled by Fulgurite"):
        fulgurite.explain(thing)


def test_explain_is_a_function_and_still_a_package():
    import fulgurite.explain.dot
    from fulgurite import explain
    from fulgurite.explain.dot import to_dot

    assert fulgurite.explain.dot.to_dot is to_dot
    assert explain(fulgurite.lower(torch.sin)).compilations == 0
