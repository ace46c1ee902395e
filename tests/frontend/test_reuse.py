"""`run_passes` goes on from the module that its Program has."""

import gc
import weakref

import pytest
import torch
from torch import nn

import fulgurite
from fulgurite.frontend.dynamo import Frontend
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.sizes import symbol


@pytest.fixture
def traces(monkeypatch):
    """A graph for each time that Dynamo has traced."""
    graphs, backend = [], Frontend._backend

    def counted(self, graph, examples):
        graphs.append(graph.graph.python_code("self").src)
        return backend(self, graph, examples)

    monkeypatch.setattr(Frontend, "_backend", counted)
    return graphs


def model():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


def test_chain_traces_once_and_runs_each_pass_once(traces):
    net, x, runs = model(), torch.randn(3, 4), []
    first, second = (fulgurite.module_pass(lambda _, n=n: runs.append(n)) for n in (1, 2))
    plain = fulgurite.lower(net, (x,))
    text = str(plain)
    fast = plain.run_passes(first).run_passes(second).run_passes("default")
    assert "fusion.launch" in str(fast) and str(plain) == text
    for program in (fast, plain, fast):
        torch.testing.assert_close(y := program(x), net(x))
        assert (y.grad_fn.name() == "CompiledBackward") == (program is fast)
    assert len(traces) == 1 and runs == [1, 2]


def test_guards_and_history_of_sizes_carry_over(traces):
    net, x = model(), torch.randn(3, 4)
    plain = fulgurite.lower(net, fullgraph=True)
    plain(x)
    fast = plain.run_passes("cse", check=True)
    fast(x)
    del plain
    gc.collect()
    for x in map(torch.randn, [(3, 4), (5, 4), (6, 4)]):
        torch.testing.assert_close(fast(x), net(x))
    assert len(traces) == 2 and "from 3 to 5" in str(fast.explain().recompiles[0])
    net[1] = nn.ReLU()
    torch.testing.assert_close(fast(x), net(x))


def test_model_that_has_changed_is_traced_again(traces):
    net, x = model(), torch.randn(3, 4)
    plain = fulgurite.lower(net, (x,))
    net[1] = nn.ReLU()
    assert "relu" in str(plain.run_passes("cse")) and len(traces) == 2


def test_weight_that_a_pass_has_read_is_guarded_in_later_programs_only(traces):
    net, x, seen = model(), torch.randn(3, 4), []

    @fulgurite.module_pass
    def read(module):
        seen.extend(x.tensor.sum() for x in fulgurite.arguments(module) if x.kind == "parameter")

    plain = fulgurite.lower(lambda x: x * net[0].bias, (x,))
    later = plain.run_passes(read).run_passes("cse")
    later(x)
    assert len(seen) == len(traces) == 1
    nn.init.ones_(net[0].bias)
    plain(x)
    assert len(traces) == 1
    later(x)
    assert seen[1] == 4


def test_assumption_of_a_pass_is_guarded(traces):
    answers = []
    ask = fulgurite.module_pass(lambda m: answers.append(ShapeEnv(m).at_most(symbol("s0"), 8)))
    program = fulgurite.lower(torch.sin, (torch.ones(5),), dynamic=True).run_passes(ask)
    for size in (5, 7, 9, 10):
        program(torch.ones(size))
    assert answers == [True, False] and len(traces) == 2


def test_pass_leaves_the_generator_alone_and_raises_its_own_error():
    program, state = fulgurite.lower(torch.sin, (torch.ones(2),)), torch.get_rng_state()
    program.run_passes(fulgurite.module_pass(lambda _: torch.rand(1).sum()))
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(IndexError):
        program.run_passes(fulgurite.module_pass(lambda _: [].pop()))


def test_program_is_freed_whose_example_has_met_a_graph_break():
    program = fulgurite.lower(lambda x: print(x.sin(), end=""), (x := torch.ones(2),))
    program(x)
    graph = weakref.ref(program.graphs[0])
    del program
    gc.collect()
    assert graph() is None


def test_earlier_program_and_model_are_freed():
    net, x = model(), torch.randn(3, 4)
    plain = fulgurite.lower(net, (x,))
    fast, graph, weight = plain.run_passes("cse"), weakref.ref(plain.graphs[0]), net[0].weight
    del plain
    gc.collect()
    assert graph() is None
    fast(x)
    weight = weakref.ref(weight)
    del fast, net
    gc.collect()
    assert weight() is None
