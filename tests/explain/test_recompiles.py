"""Each recompile is one line, in the user's own names."""

import functools

import pytest
import torch
from torch import nn

import fulgurite
from fulgurite.ir.errors import Location

X = torch.ones(3, 4)


def model(hidden, *others, mode="sin"):
    for other in others:
        hidden = hidden + other
    return hidden.sin() if mode == "sin" else hidden.cos()


def recompiles(program, *calls):
    for args in calls:
        program(*args)
    return program.explain().recompiles


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ([X], [torch.ones(5, 4)], "hidden.shape[0] changed from 3 to 5"),
        ([X], [X[0]], "hidden.ndim changed from 2 to 1"),
        ([X], [X.double()], "hidden.dtype changed from torch.float32 to torch.float64"),
        ([X], [torch.ones(4, 3).t()], "hidden.stride(0) changed from 4 to 1"),
        ([X], [X.clone().requires_grad_()], "hidden now requires grad"),
        ([X], [X.to("meta")], "hidden moved from CPU to Meta"),
        ([X], [X, X], "it was called with another set of arguments"),
        ([X, X + 1], [X, X[0]], "others[0].ndim changed from 2 to 1"),
    ],
)
def test_a_changed_argument(first, second, cause):
    (found,) = recompiles(fulgurite.lower(model), first, second)
    assert str(found) == f"{__file__}:{model.__code__.co_firstlineno}: model: {cause}"


def test_a_changed_constant_points_to_the_line_that_reads_it():
    program = fulgurite.lower(model)
    program(X, mode="sin")
    program(X, mode="cos")
    (found,) = program.explain().recompiles
    assert found.cause == "mode is no longer 'sin'"
    assert found.place == Location(__file__, model.__code__.co_firstlineno + 3)
    assert "mode is no longer 'sin'" in str(program.explain())


def test_a_changed_grad_mode():
    program = fulgurite.lower(model)
    program(X)
    with torch.no_grad():
        (found,) = recompiles(program, [X])
    assert found.cause == "PyTorch's global state changed: grad_mode"


def test_a_submodule_is_named_as_the_user_would_write_it():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout())

        def forward(self, x):
            return self.layers(x)

    program = fulgurite.lower(Model())
    program(X)
    (found,) = recompiles(program.eval(), [X])
    assert (found.function, found.place.file) == ("Model.forward", __file__)
    assert found.cause == "self.layers[1].training is no longer True"


def test_a_decorator_does_not_hide_the_names():
    @functools.wraps(model)
    def wrapper(*args, **kwargs):
        return model(*args, **kwargs)

    (found,) = recompiles(fulgurite.lower(wrapper), [X], [X[0]])
    assert found.cause.startswith("hidden.ndim") and found.function == "model"


def test_a_builtin_has_no_names_and_no_line():
    (found,) = recompiles(fulgurite.lower(torch.sin), [X], [X[0]])
    assert (found.place, found.cause) == (None, "argument0.ndim changed from 2 to 1")


def test_each_side_of_a_graph_break_is_reported_once():
    def broken(x):
        y = x.sin()
        print(end="")
        return y.cos()

    found = recompiles(fulgurite.lower(broken), [X], [X[0]])
    line = broken.__code__.co_firstlineno + 2
    assert [(each.function, each.cause) for each in found] == [
        ("broken", "x.ndim changed from 2 to 1"),
        (f"broken, after its graph break at line {line}", "y.ndim changed from 2 to 1"),
    ]
