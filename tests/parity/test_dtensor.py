"""DTensor in one process, as rank 1 of a fake group, whose all-reduce gives back what it is sent.

`tests/distributed` has real ranks.
"""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parity.harness import DEVICES, graph_breaks, leaf, parity, raised
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.testing._internal.distributed.fake_pg import FakeStore

CPU = ("cpu",)


@pytest.fixture(autouse=True)
def _group(monkeypatch):
    monkeypatch.setattr("torch.distributed.tensor._random._rng_tracker", None)
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()


def local(x):
    return (x.placements, x.to_local() + 0) if isinstance(x, DTensor) else x + 0


def sharded(*shape, device, placement=None):
    mesh, x = init_device_mesh(device, (2,)), torch.randn(shape, device=device)
    return DTensor.from_local(x, mesh, [placement or Shard(1)]).requires_grad_()


def sharded_model(device):
    layers = nn.Embedding(256, 8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.Linear(8, 256)
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate()),
        "1": ColwiseParallel(),
        "3": RowwiseParallel(),
        "4": ColwiseParallel(use_local_output=False),
    }
    model = nn.Sequential(*layers).to(device)
    return parallelize_module(model, init_device_mesh(device, (2,)), plan, src_data_rank=None)


@parity
def test_sharded_layers_and_their_loss(compile, device):
    model, labels = sharded_model(device), torch.arange(0, 256, 2, device=device)
    labels[3] = -100
    step = compile(lambda tokens: F.cross_entropy(model(tokens), labels), fullgraph=True)
    with loss_parallel():
        (loss := step(labels.flip(0).abs())).backward()
    return local(loss), [local(weight.grad) for weight in model.parameters()]


@parity(devices=CPU, rejects=True)
def test_modes_of_dtensor_are_guarded(compile, device):
    x, plain = sharded(4, 3, device=device), torch.ones(4, 6)
    normalize, scale = compile(lambda x: F.log_softmax(x, 1)), compile(lambda x, y: x * y)
    with loss_parallel(), implicit_replication():
        inside = local(normalize(x)), local(scale(x, plain))
    return inside, normalize(x).placements, raised(lambda: scale(x, plain))


@parity(devices=CPU, fallback=True)
def test_unused_result_does_not_decide_a_placement(compile, device):
    def heads(x, whole, parted):
        hidden = x * 2
        return hidden @ whole, hidden @ parted

    f, found = compile(heads), []
    for _ in range(2):
        x, whole = (sharded(4, 4, device=device, placement=Replicate()) for _ in range(2))
        f(x, whole, sharded(4, 2, device=device))[0].to_local().sum().backward()
        found.append(local(x.grad))
    return found


@parity(devices=CPU)
def test_whole_shape_is_guarded(compile, device):
    f, mesh, found = compile(lambda x: x.sin() * len(x)), init_device_mesh(device, (2,)), []
    for rows in (6, 7, 8):  # Rank 1 has three of the 6, and three of the 7.
        own = torch.randn(rows // 2, 2)
        y = f(DTensor.from_local(own, mesh, [Shard(0)], shape=(rows, 2), stride=(2, 1)))
        found.append((y.shape, local(y)))
    return found


@parity(devices=CPU, fallback=True)
def test_loss_parallel_inside_the_program(compile, device):
    def normalize(x):
        with loss_parallel():
            return F.log_softmax(x * 2, 1)

    return local(compile(normalize)(sharded(4, 3, device=device)))


@parity(devices=CPU, fallback=True)
def test_graph_break_before_an_embedding_is_reduced(compile, device):
    table, tokens = sharded(3, 4, device=device, placement=Shard(0)), torch.tensor([0, 4, 5, 1])
    tokens = DTensor.from_local(tokens, table.device_mesh, [Replicate()])

    def look_up(tokens):
        rows = F.embedding(tokens, table)
        torch._dynamo.graph_break()
        return rows.full_tensor().sin()

    program = compile(look_up)
    return [local(f(tokens)) for f in (program, program, look_up)]


@parity(devices=CPU)
def test_hooks_of_a_layer_that_eager_calls_are_no_graphs(compile, device):
    model = sharded_model(device)
    activation = lambda x: x.tanh() * 2

    def forward(x):
        for layer in model[:2]:
            torch._dynamo.graph_break()  # In a loop, it leaves the whole function to eager.
            x = activation(layer(x))
        return x

    program = compile(forward)
    (y := program(torch.tensor([5, 200]))).sum().backward()
    return y, local(model[0].weight.grad), len(graph_breaks(program)) <= 2


@parity(devices=CPU)
def test_result_in_flight_as_input_and_as_cotangent(compile, device):
    mesh, x = init_device_mesh(device, (2,)), leaf(3, 4, device=device)
    total = DTensor.from_local(x, mesh, [Partial()]).redistribute(
        mesh, [Replicate()], async_op=True
    )
    y = compile(lambda x: x.t().sin() + x.t())(total.to_local())
    cotangent = DTensor.from_local(torch.randn(4, 3), mesh, [Partial()])
    y.backward(cotangent.redistribute(mesh, [Replicate()], async_op=True).to_local())
    return y, x.grad + 0


@parity(devices=CPU, fallback=True)
def test_hooks_between_sharded_layers(compile, device):
    _, up, activation, down, _ = sharded_model(device)

    def forward(x):
        (wide := up(x)).register_hook(lambda grad: grad * 3)
        (active := activation(wide)).retain_grad()
        return down(active), active

    y, active = compile(forward)(x := leaf(3, 8, device=device))
    y.sum().backward()
    return local(x.grad), local(active.grad), local(up.weight.grad)


@parity(devices=CPU)
def test_hooks_on_sharded_leaves(compile, device):
    x, seen = sharded(4, 3, device=device), []
    x.register_hook(lambda grad: grad * 3)
    x.register_post_accumulate_grad_hook(lambda x: seen.append(local(x.grad)))
    compile(lambda x: x.sin().to_local())(x).sum().backward()
    return seen


@parity(devices=CPU)
def test_bad_index_beside_a_collective(compile, device):
    x = sharded(4, 3, device=device, placement=Partial())
    with pytest.raises(IndexError):
        compile(lambda x, rows: x.full_tensor()[rows] * 2)(x, torch.tensor([0, 9]))
    return ()


def dropped(compile, device):
    return local(compile(lambda x: F.dropout(x.sin()))(sharded(4, 6, device=device)))


test_dropout_gives_eagers_mask = parity(dropped, devices=CPU)
test_dropout_at_the_ranks_own_offset = parity(dropped, devices=DEVICES[1:], fallback=True)
