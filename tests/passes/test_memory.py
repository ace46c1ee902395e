import gc
import weakref

import pytest
import torch
from passes.stepping import (
    assert_close,
    compile,
    gradients,
    held_bytes,
    memory_over_time,
    transformer,
)
from torch import nn

import fulgurite
from fulgurite.runtime.pool import POOL

LARGE = (256, 512)


@pytest.mark.parametrize("pipeline", ["default", "default{budget=0.4}"])
def test_predictions_are_within_a_tenth_of_what_is_measured(pipeline):
    model, x = transformer(3, width=64), torch.randn(16, 64, 64, requires_grad=True)
    program, grad = compile(model, pipeline), torch.randn_like(x)
    held = held_bytes(program, x)
    step = lambda: torch.autograd.grad(program(x), (x, *model.parameters()), grad)
    report = program.explain()
    assert report.saved_bytes == pytest.approx(held - x.nbytes, rel=0.1)
    assert report.peak_bytes == pytest.approx(max(memory_over_time(step)), rel=0.1)


def test_kernel_writes_over_the_product_that_it_reads():
    x, weight = torch.randn(LARGE), torch.randn(512, 512)
    program = compile(lambda x: (x @ weight).sin())
    assert_close(program(x), (x @ weight).sin())
    assert max(memory_over_time(lambda: program(x))) == x.nbytes


@pytest.mark.parametrize("holder", ["graph", "output", "hook"])
def test_saved_tensor_that_someone_holds_is_not_overwritten(holder):
    x, weight = torch.randn(LARGE, requires_grad=True), torch.randn(512, 512) / 16

    def model(x):
        product = x @ weight
        return product.sin(), product.detach() if holder == "output" else None

    program, packed = compile(model), []
    pack = lambda saved: (packed.append(saved) if holder == "hook" else None) or saved
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved):
        y, product = program(x)
    assert "fusion.overwrites" in str(program).partition("@backward(")[2]
    for _ in range(2 if holder == "graph" else 1):
        (grad,) = torch.autograd.grad(y.sum(), x, retain_graph=holder == "graph")
        assert_close(grad, (x @ weight).cos() @ weight.t())
    for held in (product, *packed):
        if held is not None and held.shape == LARGE:
            assert_close(held, x @ weight)


def test_optimizer_updates_large_parameters_in_place():
    def train(wrap):
        torch.manual_seed(0)
        model = nn.Linear(*LARGE)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        step = wrap(lambda: optimizer.step())
        for _ in range(3):
            model(torch.randn(2, LARGE[0])).square().sum().backward()
            step()
        return model.weight, step

    (weight, step), (expected, _) = train(compile), train(lambda step: step)
    torch.testing.assert_close(weight, expected)
    assert not step.explain().fallbacks
    version = weight._version
    assert max(memory_over_time(step)) < weight.nbytes / 10
    assert weight._version > version


def test_update_waits_while_a_later_op_may_still_fail():
    def update(x, table, index):
        x.add_(1)
        return (x @ table)[index]

    program, x, table = compile(update), torch.zeros(LARGE), torch.ones(512, 2)
    program(x, table, torch.tensor([0]))
    with pytest.raises(IndexError):
        program(x, table, torch.tensor([256]))
    assert x.unique().tolist() == [2]


def test_copy_of_an_updated_argument_has_memory_of_its_own():
    x = torch.ones(LARGE)
    copy = compile(lambda x: x.mul_(2) * 1)(x)
    assert copy.data_ptr() != x.data_ptr() and torch.equal(copy, x)


@pytest.mark.parametrize(
    "update",
    [lambda x: x.sub_(1), lambda x: x.copy_(x.transpose(0, 2) * 2), lambda x: x.data.sub_(1)],
)
def test_update_in_place_respects_the_layout_of_its_argument(update):
    x = torch.randn(512, 512, 1).transpose(1, 2)
    expected = update(x.clone())
    compile(update)(x)
    assert torch.equal(x, expected)


def live_tensors():
    gc.collect()
    return sum(type(each) is torch.Tensor for each in gc.get_objects())


@pytest.mark.parametrize("backward", [True, False])
def test_nothing_leaks_over_a_thousand_steps(backward):
    program, x = compile(transformer(1, dropout=0.1)), torch.randn(2, 4, 32, requires_grad=True)
    step = lambda: gradients(program, x) if backward else program(x)
    step()
    before = live_tensors()
    gc.disable()
    try:
        assert memory_over_time(lambda: [step() is None for _ in range(3)])[-1] == 0
    finally:
        gc.enable()
    for _ in range(1000):
        step()
    assert live_tensors() <= before


@pytest.mark.parametrize("breaks", [False, True])
def test_dropped_program_frees_its_graphs_and_the_pool(breaks):
    class Model(nn.Linear):
        def forward(self, x):
            x = super().forward(x).sin()
            if breaks:
                torch._dynamo.graph_break()
            return x.cos()

    model = Model(512, 512)
    program = compile(model)
    gradients(program, torch.randn(LARGE))
    references = [
        weakref.ref(each) for each in (model.weight, *(g.executable for g in program.graphs))
    ]
    assert POOL.held_bytes > 0
    del program, model
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None] * len(references)
    assert POOL.held_bytes == 0


@pytest.mark.parametrize("by_copy", [True, False])
def test_writing_one_position_of_a_cache_copies_none_of_it(by_copy):
    def step(cache, at, new):
        if by_copy:
            cache.index_copy_(1, at, new)
        else:
            cache[:, at] = new
        return cache @ new.mT

    program, cache = compile(step), torch.zeros(2, 1024, 64)
    call = lambda: program(cache, torch.tensor([3]), torch.ones(2, 1, 64))
    assert call()[:, 3].eq(64).all() and cache.sum() == 128
    assert max(memory_over_time(call)) < cache.nbytes / 10


def test_pass_after_default_cannot_make_results_share_memory():
    @fulgurite.rewrite(fulgurite.aten("cumsum"))
    def drop_sums(op, x, *_):
        return x

    x = torch.randn(4)
    program = fulgurite.lower(lambda x: x.cumsum(0)).run_passes(["default", drop_sums])
    assert program(x).data_ptr() != x.data_ptr() and "mem.copy" in str(program)


def test_pass_that_requires_bufferize_sees_the_buffers():
    seen = []

    @fulgurite.module_pass(keeps_values=True, requires=["bufferize"])
    def count_buffers(module):
        seen.extend(fulgurite.ops(module, "mem.alloc"))

    fulgurite.lower(lambda x: x.sin(), (torch.ones(4),)).run_passes(["default", count_buffers])
    assert len(seen) == 1


def test_large_literal_is_never_overwritten():
    values = [0.5] * (1 << 14)
    program, x = compile(lambda x: torch.tensor(values) * x), torch.randn(1 << 14)
    assert all(torch.equal(program(x), x / 2) for _ in range(2))
