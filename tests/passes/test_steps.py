"""A whole training step in one graph: its values, its peak of memory and its errors."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulgurite
from fulgurite.runtime import memory
from tests.parity.harness import DEVICES, check_explanations
from tests.passes.stepping import assert_close, memory_over_time, transformer

WIDTH = 128


class Trainer:
    """SGD with momentum, written out."""

    def __init__(self, model, loss_of=lambda model, x: model(x).square().mean(), clip=False):
        self.model, self.loss_of, self.clip = model, loss_of, clip
        self.weights = list(model.parameters())
        self.momenta = [torch.zeros_like(weight) for weight in self.weights]

    def step(self, *inputs):
        loss = self.loss_of(self.model, *inputs)
        self.update(torch.autograd.grad(loss, self.weights))
        return loss.detach()

    def step_twice(self, first, second):
        return self.step(first) + self.step(second)

    @torch.no_grad()
    def update(self, grads):
        if self.clip:
            norm = torch.stack([grad.norm() for grad in grads]).norm()
            grads = [grad * (0.01 / norm).clamp(max=1) for grad in grads]
        for weight, momentum, grad in zip(self.weights, self.momenta, grads, strict=True):
            weight.sub_(momentum.mul_(0.9).add_(grad), alpha=0.1)

    @property
    def state(self):
        return self.weights, self.momenta


def mlp(depth=4, bias=True):
    layers = ((nn.Linear(WIDTH, WIDTH, bias), nn.Tanh()) for _ in range(depth))
    return nn.Sequential(*itertools.chain(*layers))


def trained(trainer, *inputs, pipeline="default", method="step", check=False):
    """The compiled step, once it has followed eager for two."""
    eager = copy.deepcopy(trainer)
    program = fulgurite.lower(getattr(trainer, method)).run_passes(pipeline, check=check)
    for _ in range(2):
        assert_close(program(*inputs), getattr(eager, method)(*inputs))
    assert_close(trainer.state, eager.state)
    check_explanations([program])
    assert len(program.graphs) == 1
    return program


def peak(program, *inputs):
    if not inputs[0].is_cuda:
        return max(memory_over_time(lambda: program(*inputs)))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    program(*inputs)
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.parametrize("device", DEVICES)
def test_each_gradient_is_freed_before_the_next_is_made(device):
    trainer, x = Trainer(mlp(bias=False).to(device)), torch.randn(4, WIDTH, device=device)
    weight = trainer.weights[0]
    program, version = trained(trainer, x), weight._version
    workspace = peak(torch.mm, x, weight.detach())
    # nvFuser allocates the new weight and momentum, which are then stored.
    most = 3.9 if "mem.store" in str(program) else 1.9
    assert peak(program, x) - workspace < most * weight.nbytes
    assert weight._version > version


def test_clipping_leaves_one_kernel_for_all_weights_of_a_shape():
    program = trained(Trainer(mlp(3), clip=True), torch.randn(4, WIDTH))
    launches = fulgurite.ops(program.ir, "fusion.launch")
    in_place = [op for op in launches if any(x.owner.name == "mem.reuse" for x in op.operands[-1:])]
    assert len(in_place) == 3 and len({op.literals[0] for op in in_place}) == 1


def language_model_loss(model, tokens, labels):
    return F.cross_entropy(F.linear(model[1](model[0](tokens)), model[0].weight), labels)


@pytest.mark.parametrize("bad", [0, 1])
def test_bad_index_or_label_leaves_the_weights_as_they_were(bad):
    trainer = Trainer(nn.Sequential(nn.Embedding(200, WIDTH), mlp(2)), language_model_loss)
    inputs = torch.randint(200, (2, 8))
    program, before = trained(trainer, *inputs), copy.deepcopy(trainer.state)
    text = str(program)
    assert text.rindex("aten.mm") > text.index("mem.reuse(")
    inputs[bad, 3] = 200
    with pytest.raises(IndexError):
        program(*inputs)
    torch.testing.assert_close(trainer.state, before, rtol=0, atol=0)


class Shuffled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, order):
        ctx.save_for_backward(order)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad.index_select(0, ctx.saved_tensors[0]), None


def test_updates_wait_for_an_index_that_only_backward_uses():
    def loss_of(model, x, order):
        return model[2](Shuffled.apply(model[0](x), order)).square().mean()

    trainer, x = Trainer(mlp(2), loss_of), torch.randn(2, WIDTH)
    program, before = trained(trainer, x, torch.tensor([1, 0])), copy.deepcopy(trainer.state)
    with pytest.raises(IndexError):
        program(x, torch.tensor([2, 0]))
    torch.testing.assert_close(trainer.state, before, rtol=0, atol=0)


def test_failure_after_the_first_update_is_not_replayed(monkeypatch):
    trainer, x = Trainer(mlp(2)), torch.randn(4, WIDTH)
    program, buffers = trained(trainer, x), iter(range(2))
    before = copy.deepcopy(trainer.weights)

    def reinterpret(*arguments):
        if next(buffers, None) is None:
            raise RuntimeError("cannot allocate memory")
        return original(*arguments)

    original = memory.internals.reinterpret
    monkeypatch.setattr(memory.internals, "reinterpret", reinterpret)
    with pytest.raises(RuntimeError, match="had begun to update"):
        program(x)
    assert torch.equal(trainer.weights[0], before[0])
    assert not torch.equal(trainer.weights[2], before[2])


@pytest.mark.models
def test_layers_are_compiled_once_and_the_loss_in_chunks():
    def loss_of(model, x, labels):
        return F.cross_entropy(model(x).flatten(0, 1), labels)

    trainer = Trainer(nn.Sequential(*transformer(7, 16), nn.Linear(16, 1024)), loss_of)
    text = str(trained(trainer, torch.randn(2, 128, 16), torch.randint(1024, (256,))))
    assert "func.call @repeated_backward" in text and "func.call @chunk" in text


@pytest.mark.models
@pytest.mark.parametrize("pipeline", ["default", "default{budget=0.3}"])
def test_checkpoints_and_budgets_lower_the_peak(pipeline):
    def loss_of(model, x):
        for layers in (model[:8], model[8:16], model[16:]):
            is_asked = pipeline == "default"
            x = checkpoint(layers, x, use_reentrant=False) if is_asked else layers(x)
        return x.square().mean()

    x = torch.randn(2048, WIDTH)
    assert peak(trained(Trainer(mlp(12), loss_of), x, pipeline=pipeline), x) < 10 * x.nbytes


def test_second_step_of_a_graph_reads_the_updated_weights():
    trained(Trainer(mlp(2)), *torch.randn(2, 4, WIDTH), method="step_twice")


@pytest.mark.parametrize("pipeline", ["default", "autodiff,default", "default,default"])
def test_any_pipeline_gives_the_step(pipeline):
    trained(Trainer(mlp(1)), torch.randn(4, WIDTH), pipeline=pipeline, check=pipeline == "default")


def test_gradient_rule_behind_a_step_is_refused():
    @fulgurite.gradient(fulgurite.aten("tanh"), scope="pipeline")
    def straight_through(grad, out, x):
        return grad

    program = fulgurite.lower(Trainer(mlp(1)).step).run_passes(["default", straight_through])
    with pytest.raises(fulgurite.PassFailed, match="before autodiff"):
        program(torch.randn(4, WIDTH))


def test_library_result_goes_into_its_argument_at_once():
    def project(x, *targets):
        for number, target in enumerate(targets):
            target.copy_(x[number:].T @ x[number:])

    x, targets = torch.randn(4, WIDTH), torch.zeros(4, WIDTH, WIDTH).unbind()
    (program := fulgurite.lower(project).run_passes("default"))(x, *targets)
    assert_close(targets[1], x[1:].T @ x[1:])
    assert peak(program, x, *targets) < 1.5 * targets[0].nbytes
