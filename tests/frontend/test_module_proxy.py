"""The Program of a module behaves like that module."""

import copy
import functools
import inspect
import pickle
import threading
from types import MethodType

import pytest
import torch
from parity.harness import parity
from torch import nn
from torch.nn.utils import parametrizations, prune

import fulgurite


class Sampler(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.moves = 0

    def forward(self, x, scale=2):
        return super().forward(x).tanh() * scale

    def sample(self, x, steps):
        vars(self)["sampled_by"] = id(self)
        for _ in range(steps):
            x = self(x)
        return x

    def perform(self, action):
        return action(self)

    def to(self, *args):
        self.moves += 1
        return super().to(*args)


def pair():
    model = Sampler()
    return model, fulgurite.lower(model).run_passes("default")


def test_it_has_the_models_class_and_signature():
    model, program = pair()
    assert isinstance(program, Sampler) and isinstance(program, fulgurite.Program)
    assert inspect.signature(program.forward) == inspect.signature(model.forward)
    assert inspect.signature(program.sample) == inspect.signature(model.sample)


@pytest.mark.parametrize("hook", [None, lambda module, args, y: y + 1])
def test_method_runs_on_the_model_and_calls_compiled_code(hook):
    (model, program), x = pair(), torch.randn(2, 4)
    if hook:
        model.register_forward_hook(hook)
    expected = model.sample(x, 3)
    actual = program.sample(x, 3)
    torch.testing.assert_close(actual, expected)
    assert actual.grad_fn.name() == "CompiledBackward" and model.sampled_by == id(model)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        program.sample(torch.ones(2, 5), 1)
    assert model(x).grad_fn.name() != "CompiledBackward"


def test_models_own_version_of_a_module_method_runs():
    model, program = pair()
    assert program.to(torch.float64) is program and model.moves == 1
    assert program(torch.ones(4, dtype=torch.float64)).dtype == torch.float64


def test_method_that_a_library_puts_aside_does_not_tie_the_model_to_its_program():
    model, program = pair()
    program.original = program.sample
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.original.__self__ is twin


def double(module, args, y):
    return 2 * y


@parity
def test_hooks_are_the_models_and_survive_copies(compile, device):
    model, x = Sampler().to(device), torch.randn(4, device=device)
    model.register_forward_pre_hook(lambda module, args: args[0] + 1)
    program = compile(model)
    program.register_forward_pre_hook(lambda module, args: args[0] * 3)
    program.register_forward_hook(double)
    program.register_load_state_dict_pre_hook(print)  # It refers back to the program.
    return program(x), program.forward(x), copy.deepcopy(program)(x), compile(program)(x)


@parity
@pytest.mark.parametrize("name", ["forward", "sample"])
def test_method_may_be_wrapped_and_restored(compile, device, name):
    program, x = compile(Sampler().to(device)), torch.randn(4, device=device)
    original = getattr(program, name)
    wrapper = functools.wraps(original.__func__)(lambda self, *args: original(*args) + 1)
    setattr(program, name, MethodType(wrapper, program))
    seen = [program(x), program.forward(x), program.sample(x, 2)]
    delattr(program, name)
    return seen, program(x), program.sample(x, 2)


@parity
def test_layers_may_be_removed_and_added(compile, device):
    program = compile(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)).to(device))
    program.pop(2)
    program.add_module("head", nn.Linear(4, 2, device=device))
    program[1] = nn.Sigmoid()
    return program(torch.ones(4, device=device)), dict(program.named_parameters())


def test_pruning_shows_and_can_be_undone():
    model, program = pair()
    prune.l1_unstructured(model, "weight", 0.5)
    assert prune.is_pruned(program)
    prune.remove(program, "weight")
    assert not prune.is_pruned(model) and model.weight.eq(0).sum() == 8


def test_method_stays_compiled_when_another_threads_ends():
    (_, program), inside, may_end = pair(), threading.Event(), threading.Event()
    wait = lambda self: (inside.set(), may_end.wait())
    (first := threading.Thread(target=program.perform, args=(wait,))).start()
    inside.wait()
    y = program.perform(lambda self: (may_end.set(), first.join(), self(torch.ones(4)))[-1])
    assert y.grad_fn.name() == "CompiledBackward"


def test_method_that_goes_around_the_call_is_explained():
    _, program = pair()
    program.perform(lambda self: self.forward(torch.ones(4)))
    (entry,) = program.explain().in_eager
    assert "perform() does not call the model as self(...)" in entry


def test_it_may_be_compiled_and_exported():
    (model, program), x = pair(), torch.ones(4)
    exported = torch.export.export(program, (x,)).module()
    for each in (torch.compile(program, backend="eager"), exported):
        torch.testing.assert_close(each(x), model(x))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_model_may_be_a_trace():
    model, x = Sampler(), torch.ones(4)
    torch.testing.assert_close(fulgurite.lower(torch.jit.trace(model, x)).forward(x), model(x))


def test_parametrizing_it_parametrizes_the_model():
    model, program = pair()
    parametrizations.weight_norm(program)
    model.parametrizations.weight.original0.data.fill_(3)
    torch.testing.assert_close(model.weight.norm(dim=1), torch.full((4,), 3.0))
    twin = copy.deepcopy(program)
    torch.testing.assert_close(twin(torch.ones(4)), model(torch.ones(4)))
    assert twin.explain().fusions


def test_models_hooks_run_when_a_parent_loads():
    (model, program), loaded = pair(), []
    model.register_load_state_dict_post_hook(lambda module, keys: loaded.append(module.moves))
    parent = nn.Sequential(program)
    parent.load_state_dict(parent.state_dict())
    assert loaded == [0]


def test_it_may_be_part_of_another_program():
    (model, program), x = pair(), torch.ones(4)
    outer = fulgurite.lower(lambda x: program.sample(program(x.sin()), 2)).run_passes("default")
    torch.testing.assert_close(outer(x), model.sample(model(x.sin()), 2))
