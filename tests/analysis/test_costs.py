"""FLOPs agree with PyTorch's counter on eager, bytes with arithmetic, and all work has an owner."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import flop_counter

import fulgurite
from fulgurite import analysis, aten
from fulgurite.analysis import Cost

_ops = torch.ops.aten
# PyTorch's counter has formulas for attention, but applies them only to CUDA's ops.
CPU_ATTENTION = {
    _ops._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: (
        flop_counter.sdpa_flop_count(q, repeated(k, q), repeated(v, q))
    ),
    _ops._scaled_dot_product_flash_attention_for_cpu_backward: lambda g, q, k, v, *_, **__: (
        flop_counter.sdpa_backward_flop_count(g, q, repeated(k, q), repeated(v, q))
    ),
}


def repeated(shape, query):
    return (*query[:2], *shape[2:])


def counted(step):
    """In forward, and in backward."""
    with flop_counter.FlopCounterMode(display=False, custom_mapping=CPU_ATTENTION) as counter:
        loss = step()
        forward = counter.get_total_flops()
        loss.backward()
    return forward, counter.get_total_flops() - forward


def matmul_flops(module):
    return tuple(
        analysis.cost_by_module(module, way)[""].matmul_flops for way in ("forward", "backward")
    )


def tensors(*shapes, **options):
    return [torch.randn(shape, requires_grad=True, **options) for shape in shapes]


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=k.shape[1] != q.shape[1])


CASES = {
    "linear": (F.linear, (2, 3, 5), (7, 5), (7,)),
    "addmm": (torch.addmm, (7,), (3, 5), (5, 7)),
    "baddbmm": (torch.baddbmm, (1, 3, 7), (2, 3, 5), (2, 5, 7)),
    "strided convolution": (lambda x, w: F.conv2d(x, w, stride=2), (2, 3, 9, 7), (5, 3, 3, 2)),
    "transposed": (lambda x, w: F.conv_transpose1d(x, w, stride=3), (2, 3, 9), (3, 5, 4)),
    "attention": (attention, (2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)),
}


@pytest.mark.parametrize("name", CASES)
def test_flops_are_those_that_pytorch_counts(name):
    function, *shapes = CASES[name]
    inputs = tensors(*shapes)
    module = fulgurite.lower(function, inputs).run_passes("autodiff").ir
    assert matmul_flops(module) == counted(lambda: function(*inputs).sum())


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION"])
def test_flops_of_attention_on_cuda(backend):
    inputs = tensors((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8), device="cuda", dtype=torch.half)
    with nn.attention.sdpa_kernel(getattr(nn.attention.SDPBackend, backend)):
        module = fulgurite.lower(attention, inputs).run_passes("autodiff").ir
        assert matmul_flops(module) == counted(lambda: attention(*inputs).sum())


def test_each_gradient_of_a_grouped_convolution_costs_what_forward_does():
    """PyTorch's counter leaves the groups out of the weight's gradient."""
    inputs, convolve = tensors((2, 6, 9), (6, 2, 3)), lambda x, w: F.conv1d(x, w, groups=3)
    forward, _ = counted(lambda: convolve(*inputs).sum())
    module = fulgurite.lower(convolve, inputs).run_passes("autodiff").ir
    assert matmul_flops(module) == (forward, 2 * forward)


def test_the_chunked_loss_has_the_flops_of_the_head_and_its_owner():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.head, self.loss = nn.Linear(8, 1024), nn.CrossEntropyLoss()

        def forward(self, x, labels):
            return self.loss(self.head(x), labels)

    model, inputs = Model(), (*tensors((32, 8)), torch.zeros(32, dtype=torch.int64))
    module = fulgurite.lower(model, inputs).run_passes("chunk-loss,autodiff,decompose").ir
    assert "@chunk" in fulgurite.format_module(module)
    assert analysis.cost_by_module(module)["head"].matmul_flops == sum(
        counted(lambda: model(*inputs))
    )


def test_a_custom_op_can_be_given_a_formula():
    @torch.library.custom_op("counted::dot", mutates_args=())
    def dot(x: torch.Tensor) -> torch.Tensor:
        return x @ x

    dot.register_fake(lambda x: x.new_empty(()))
    module = fulgurite.lower(lambda x: dot(x), (torch.ones(5),)).ir
    assert matmul_flops(module) == (0, 0)
    analysis.matmul_flops.of("torch.counted.dot.default")(lambda op: 2 * op.arguments[0].numel)
    assert analysis.cost_by_module(module) == {"": Cost(10, 10, 24)}


def test_symbolic_sizes_give_expressions_or_the_examples_numbers():
    layer, x = nn.Linear(5, 7), torch.randn(3, 5)
    torch._dynamo.mark_dynamic(x, 0)
    (op,) = fulgurite.ops(module := fulgurite.lower(layer, (x,)).ir, aten("linear"))
    cost = analysis.cost_of(op, symbolic=True)
    assert (str(cost.flops), str(cost.bytes)) == ("70*s0", "48*s0 + 168")
    assert cost.at({"s0": 3}) == analysis.cost_of(op) == Cost(210, 210, 312)
    assert analysis.cost_by_module(module, symbolic=True) == {"": cost}


@pytest.mark.parametrize(
    "model, unfused, fused",
    [
        (lambda x, row, at: (x * x + row).exp(), Cost(192, 0, 1568), Cost(192, 0, 544)),
        (lambda x, row, at: x[:, :2].sum(0), Cost(16, 0, 72), Cost(16, 0, 72)),
        (lambda x, row, at: x[:4] * x[4:], Cost(32, 0, 384), Cost(32, 0, 384)),
        (lambda x, row, at: row.expand(8, 8).sin(), Cost(64, 0, 288), Cost(64, 0, 288)),
        (lambda x, row, at: F.embedding(at, x), Cost(0, 0, 144), Cost(0, 0, 144)),
        (lambda x, row, at: x.t(), Cost(), Cost()),
    ],
)
def test_bytes_are_those_that_reach_memory(model, unfused, fused):
    program = fulgurite.lower(model, (torch.ones(8, 8), torch.ones(8), torch.tensor([1, 2])))
    assert analysis.cost_by_module(program.ir) == {"": unfused}
    assert analysis.cost_by_module(program.run_passes("decompose,fuse").ir) == {"": fused}


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(4, 4), nn.Tanh()

    def forward(self, x):
        return self.act(self.fc(x))


class Shared(Layer):
    forward = torch.compiler.nested_compile_region(Layer.forward)


class Checkpointed(Layer):
    def forward(self, x):
        return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)


@pytest.mark.parametrize("kind", [Layer, Shared, Checkpointed])
@pytest.mark.parametrize("pipeline", [[], "default"])
def test_layers_that_share_a_kernel_or_a_function_each_own_their_work(kind, pipeline):
    program = fulgurite.lower(nn.Sequential(kind(), kind(), kind()), tensors((2, 4)))
    costs = analysis.cost_by_module(program.run_passes(pipeline).ir, "forward")
    assert [costs[f"{index}.act"] for index in range(3)] == [Cost(8, 0, 64)] * 3
    assert costs["1"] == costs["1.fc"] + costs["1.act"] and costs[""].matmul_flops == 3 * 64


@pytest.mark.one_torch
@pytest.mark.parametrize("name", ["gpt2", pytest.param("resnet", marks=pytest.mark.sweep)])
def test_work_of_a_real_model_is_eagers_and_has_owners(name):
    from benchmarks import workloads

    workload = workloads.gpt2(False, 2, 64) if name == "gpt2" else workloads.resnet(False)
    model, inputs = workload.model, workload.inputs
    module = fulgurite.lower(model, kwargs=inputs).ir
    captured = {(work.op.module, *work.op.stack) for work in analysis.work_in(module)}
    origins = captured | {(op.module, *op.stack) for op in fulgurite.ops(module)}
    costly = {path for path, cost in analysis.cost_by_module(module).items() if cost.matmul_flops}
    fulgurite.run_pipeline(module, "default")

    assert matmul_flops(module) == counted(lambda: model(**inputs).loss)
    work = analysis.work_in(module)
    assert all(each.op.stack and (each.op.module, *each.op.stack) in origins for each in work)
    forward, backward = (analysis.cost_by_module(module, way) for way in ("forward", "backward"))
    assert all(backward[path].matmul_flops >= forward[path].matmul_flops > 0 for path in costly)
    norms = [path for path, part in model.named_modules() if "Norm" in type(part).__name__]
    assert norms and all(forward[path].flops and backward[path].flops for path in norms)
    # The model's own lines compute only the loss.
    assert all("loss" in each.op.stack[-1].file for each in work if not each.op.module)
    assert all(each.op.module in norms for each in work if each.op.name == "torch.write_back")


def test_an_analysis_takes_a_module_and_a_known_direction():
    program = fulgurite.lower(torch.sin, (torch.ones(2),))
    with pytest.raises(TypeError, match=r"such as program\.ir, got Program"):
        analysis.cost_by_module(program)
    with pytest.raises(ValueError, match="got 'back'"):
        analysis.cost_by_module(program.ir, "back")
