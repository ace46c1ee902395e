"""Replays give what eager gives, however the program is used."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from parity.harness import assert_same, layout, leaf, shares_memory
from runtime.cuda_graphs.graphed import (
    against_eager,
    captures,
    gradients,
    graphed,
    network,
    on_stream,
    plain_calls,
    replays,
)
from torch import nn

pytestmark = pytest.mark.cuda


def batches(count):
    return torch.randn(count, 5, 4, device="cuda")


def test_training_never_overwrites_a_result_or_a_gradient():
    def body(compile):
        model, kept = network(), []
        program, optimizer = compile(model), torch.optim.SGD(model.parameters(), 0.1)
        for x in batches(6):
            optimizer.zero_grad()
            y = program(x)
            y.square().mean().backward()
            optimizer.step()
            kept.append((y, [(p.grad, layout(p.grad)) for p in model.parameters()]))
        return kept

    program = against_eager(body)
    assert (captures(program), replays(program)) == (1, 5)
    assert (captures(program, "backward"), replays(program, "backward")) == (1, 4)
    assert "5 x  forward   replayed" in str(program.explain())


def test_gradients_accumulate():
    def body(compile):
        program = compile(model := network())
        for x in batches(6):
            program(x).sum().backward()
        return gradients(model)

    assert replays(against_eager(body), "backward") == 4


def test_several_forwards_before_one_backward():
    def body(compile):
        program = compile(model := network())
        for _ in range(4):
            sum(program(x).square().sum() for x in batches(3)).backward()
        return gradients(model)

    program = against_eager(body)
    assert (captures(program), replays(program), replays(program, "backward")) == (2, 8, 6)
    assert plain_calls(program, "still held") == 3
    assert plain_calls(program, "forward was not a replay", "backward") == 4


def test_a_retained_graph_keeps_its_saved_tensors():
    def body(compile):
        program, found = compile(model := network()), []
        for x in batches(3):
            loss = program(x).square().sum()
            loss.backward(retain_graph=True)
        for x in batches(4):
            program(x).sum().backward()
            found.append(torch.autograd.grad(loss, list(model.parameters()), retain_graph=True))
        return found, gradients(model)

    assert replays(against_eager(body)) == 6


def test_several_nodes_and_an_unused_output():
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.trunk, self.left, self.right = network(), nn.Linear(3, 2), nn.Linear(3, 2)

        def forward(self, x):
            hidden = self.trunk(x).sin()
            return self.left(hidden).cos(), self.right(hidden).tanh()

    def body(compile):
        program, found = compile(model := Heads().cuda()), []
        for at, x in enumerate(batches(8)):
            model.zero_grad()
            outputs = program(x)
            (sum(outputs) if at % 4 == 3 else outputs[at % 2]).sum().backward()
            found.append(gradients(model))
        return found

    backwards = against_eager(body).explain().cuda_graphs[1:]
    assert len(backwards) == 3 and all(each.replays for each in backwards)


def test_a_gradient_of_a_gradient():
    def body(compile):
        program = compile(model := network())
        for _ in range(3):
            x = leaf(5, 4, device="cuda")
            (slope,) = torch.autograd.grad(program(x).sum(), x, create_graph=True)
            slope.square().sum().backward()
        return gradients(model)[:3]

    assert replays(against_eager(body)) == 2


def test_one_gradient_for_two_inputs_accumulates_apart():
    def body(compile):
        program = compile(lambda a, b, c: ((a + b).sin() * 2).cos() + c)
        inputs = [leaf(4, device="cuda") for _ in range(3)]
        for at in range(6):
            for x in inputs if at == 4 else ():
                x.grad = None
            program(*inputs).backward(torch.randn(4, device="cuda"))
        return [x.grad for x in inputs]

    assert replays(against_eager(body), "backward") >= 4


@pytest.mark.parametrize("written", ["result", "input", "weight"])
def test_a_write_to_what_backward_needs_raises(written):
    weight = nn.Parameter(torch.randn(4, 4, device="cuda"))
    program = graphed(lambda x: (x @ weight.t()).softmax(1))
    for _ in range(3):
        program(leaf(5, 4, device="cuda")).sum().backward()
    y = program(x := leaf(5, 4, device="cuda"))
    with torch.no_grad():
        {"result": y, "input": x, "weight": weight}[written].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    assert replays(program) == 3


def test_draws_are_fresh_and_those_of_a_plain_run():
    def observe(program):
        torch.manual_seed(1)
        inputs = [torch.ones(256, device="cuda", requires_grad=True) for _ in range(5)]
        return [(y := program(x), *torch.autograd.grad(y.sum(), x)) for x in inputs]

    model = lambda x: nn.functional.dropout(x * 2, 0.5)
    found = observe(program := graphed(model))
    assert replays(program) == 4
    assert len({tuple(y.tolist()) for y, _ in found}) == 5
    assert all(torch.equal(y, grad) for y, grad in found)
    assert_same(found, observe(graphed(model, "")))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_inference(mode):
    def body(compile):
        program = compile(network())
        with mode():
            return [(y := program(x), y.is_inference()) for x in batches(4)]

    assert replays(against_eager(body)) == 3


def test_a_result_made_in_inference_mode_inside():
    def model(x):
        with torch.inference_mode():
            y = x.sin()
        return y, x.cos()

    def body(compile):
        program = compile(model)
        return [(y, y.is_inference()) for x in batches(3) for y in program(x)]

    assert replays(against_eager(body)) == 2


def test_writes_views_and_strides():
    def model(total, x, row):
        total.add_(x * row)
        y = total.t() * 2
        return y, y[1:], total[0], row.exp()

    def body(compile):
        program, total, found = compile(model), torch.zeros(5, 4, device="cuda"), []
        for _ in range(4):
            gaps, repeats = torch.randn(5, 9, device="cuda"), torch.randn(5, device="cuda")
            y, part, first, other = program(total, gaps[:, 1::2], repeats[1:].expand(5, 4))
            found.append((y, part, other, layout(y), layout(part), layout(other)))
            found.append((shares_memory(y, part), shares_memory(first, total)))
        return found, total

    assert replays(against_eager(body)) == 3


def test_running_statistics_and_constants():
    class Scaled(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x) * torch.tensor([1.0, 2.0, 3.0, 4.0], device=x.device)

    def body(compile):
        program = compile(model := Scaled(4).cuda())
        for x in batches(4):
            program(x).square().sum().backward()
        return gradients(model)[0], dict(model.state_dict())

    assert replays(against_eager(body), "backward") == 2


def test_a_parameter_that_moves_is_noticed():
    def body(compile):
        program, found = compile(model := network()), []
        # Made in advance, so that none gets the address of an earlier one.
        moves = [torch.randn_like(model[2].weight) for _ in range(3)]
        for at, x in enumerate(batches(12)):
            if at % 4 == 3:
                model[2].weight.data = moves.pop()
            found.append(program(x).detach())
            program(x.detach()).sum().backward()
        return found, gradients(model)

    program = against_eager(body, passes="cuda-graphs{recordings=2}")
    assert replays(program) == 20 and not plain_calls(program, "used up")


def test_shapes_are_recorded_up_to_the_limit():
    def body(compile):
        program, found = compile(model := network()), []
        for rows in (5, 6, 7) * 4:
            found.append(program(torch.randn(rows, 4, device="cuda")))
            found[-1].sum().backward()
        return found, gradients(model)

    program = against_eager(body, passes="cuda-graphs{recordings=2}", dynamic=True)
    assert (captures(program), replays(program), plain_calls(program, "used up")) == (2, 6, 3)


def test_a_scalar_is_recorded_only_when_it_repeats():
    def body(compile):
        program, x = compile(lambda x, k: (x * k).sin()), leaf(4, device="cuda")
        factors = (*(at + 0.25 for at in range(20)), *(0.5, 1.5) * 3)
        return [(y := program(x, k), *torch.autograd.grad(y.sum(), x)) for k in factors]

    program = against_eager(body, dynamic=True)
    assert program.explain().compilations == 1
    assert (captures(program), replays(program)) == (2, 4)


def test_results_and_backward_outlive_the_program():
    model = network()
    program, twin = graphed(model), copy.deepcopy(model)
    for x in batches(2):
        y = program(x)
    assert replays(program) == 1
    del program
    torch.compiler.reset()
    gc.collect()
    y.sum().backward()
    twin(x).sum().backward()
    assert_same((y, gradients(model)), (twin(x), gradients(twin)))


def test_threads_share_a_program():
    model, inputs = network(), batches(60)

    def step(function, x):
        y = function(x)
        return y, torch.autograd.grad(y.square().sum(), list(model.parameters()))

    program = graphed(model)
    step(program, inputs[0])
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda x: step(program, x), inputs))
    assert_same(found, [step(model, x) for x in inputs])
    assert replays(program) and replays(program, "backward")


def test_each_stream_has_its_own_recording():
    def body(compile):
        program, found = compile(network().requires_grad_(False)), []
        for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
            with on_stream(stream):
                found.append(program(torch.randn(5, 4, device="cuda")))
        return found

    program = against_eager(body)
    assert (captures(program), replays(program)) == (2, 4)
