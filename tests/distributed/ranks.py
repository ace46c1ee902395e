"""What each rank does. `test_ranks.py` launches this file with `torchrun`."""

import datetime
import functools
import json
import os
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fulgurite
from examples import tensor_parallel
from fulgurite.dialects.text import format_module, parse_module
from fulgurite.frontend import detours
from fulgurite.runtime import cache

CASES = {}
WIDTH, LAYERS = 32, 4
TIME_LIMIT = 120


def case(**variants):
    def register(function):
        for name, arguments in (variants or {"": ()}).items():
            key = "-".join(filter(None, (function.__name__, name)))
            CASES[key] = functools.partial(function, *arguments)

    return register


class Block(nn.Module):
    def __init__(self, hidden=2 * WIDTH):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x.tanh())


class Programs(list):
    def __call__(self, model, pipeline="default", **options):
        self.append(fulgurite.lower(model, **options).run_passes(pipeline))
        return self[-1]

    def assert_compiled(self):
        for report in (program.explain() for program in self):
            assert report.fusions and not report.fallbacks, str(report)


def plain(model, *args, **options):
    return model


def new_model():
    torch.manual_seed(0)
    return Model()


def batch(step):
    """Each rank has its own rows, and its own number of them."""
    generator = torch.Generator().manual_seed(2 * step + dist.get_rank())
    return torch.randn(6 + dist.get_rank() * (step > 1), WIDTH, generator=generator)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def trained(model, steps=4):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for step in range(steps):
        model(batch(step)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return {name: whole(value) for name, value in model.state_dict().items()}


def same_as_eager(run):
    programs = Programs()
    expected = run(plain)
    torch.testing.assert_close(run(programs), expected)
    return programs


def ddp(model, bucket_cap_mb=0.01, **options):
    return DistributedDataParallel(model, bucket_cap_mb=bucket_cap_mb, **options)


def shard(model, blocks):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for block in blocks:
        fully_shard(block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def ddp_inside(compile, **options):
    return ddp(compile(new_model()), **options)


def ddp_outside(compile, **options):
    return compile(ddp(new_model(), **options))


def ddp_with_bucket_views(compile):
    return ddp(compile(new_model()), gradient_as_bucket_view=True, find_unused_parameters=True)


def fsdp_outside(compile):
    model = new_model()
    return compile(shard(model, model.blocks))


def fsdp_inside(compile):
    program = compile(new_model())
    shard(program, program.blocks).set_reshard_after_backward(True)  # A method that FSDP adds.
    return program


def fsdp_inside_as_one_unit(compile):
    return shard(compile(new_model()), [])


def fsdp_inside_each_block(compile):
    model = new_model()
    model.blocks = nn.ModuleList(map(compile, model.blocks))
    return shard(model, model.blocks)


WRAPPINGS = (
    *(ddp_inside, ddp_outside, ddp_with_bucket_views),
    *(fsdp_outside, fsdp_inside, fsdp_inside_as_one_unit, fsdp_inside_each_block),
)


@case(**{wrap.__name__: (wrap,) for wrap in WRAPPINGS})
def training(wrap):
    same_as_eager(lambda compile: trained(wrap(compile))).assert_compiled()


def through_backend(model):
    return torch.compile(model, backend="fulgurite")


# `torch.compile` refuses smaller buckets before it calls any backend.
@case(
    ddp_inside=(functools.partial(ddp_inside, bucket_cap_mb=1),),
    ddp_outside=(functools.partial(ddp_outside, bucket_cap_mb=1),),
    fsdp=(fsdp_outside,),
)
def training_through_the_backend(wrap):
    names = lambda state: {k.replace("_orig_mod.", ""): v for k, v in state.items()}
    with torch.profiler.profile() as profile:
        actual = names(trained(wrap(through_backend), steps=2))
    torch.testing.assert_close(actual, trained(wrap(plain), steps=2))
    assert any(event.name.startswith("fulgurite::") for event in profile.events())


@case()
def accumulation_without_sync():
    def run(compile):
        model = ddp_inside(compile)
        with model.no_sync():
            model(batch(0)).sum().backward()
        model(batch(1)).square().sum().backward()
        return [p.grad for p in model.parameters()]

    same_as_eager(run).assert_compiled()


@case()
def sharded_checkpoint_loads_back():
    program, model = fsdp_inside(Programs()), fsdp_inside(plain)
    expected = trained(program, steps=1)
    with torch.no_grad():
        program(batch(0))  # Leaves the root's parameters whole.
    assert all(isinstance(value, DTensor) for value in program.state_dict().values())
    model.load_state_dict(program.state_dict())
    torch.testing.assert_close(trained(model, steps=0), expected)
    program(batch(0))
    program.load_state_dict(fsdp_inside(plain).state_dict())
    torch.testing.assert_close(trained(program, steps=0), new_model().state_dict())


def events_of(function):
    """The matrix products and the collectives that this thread starts, in order."""
    with torch.profiler.profile() as profile:
        function()
    events = sorted(profile.events(), key=lambda event: event.time_range.start)
    return [each.name for each in events if each.name.startswith(("c10d::", "aten::mm"))]


@case(
    ddp_inside=(ddp_inside,),
    ddp_outside=(ddp_outside,),
    fsdp_outside=(fsdp_outside,),
    fsdp_inside=(fsdp_inside,),
)
def communication_overlaps_backward(wrap):
    programs = Programs()
    model = wrap(programs)
    trained(model, steps=2)
    events = events_of(model(batch(0)).sum().backward)
    reductions = [at for at, name in enumerate(events) if "reduce" in name]
    products = [at for at, name in enumerate(events) if name == "aten::mm"]
    assert sum(at < products[len(products) // 2] for at in reductions) >= 1, events
    assert sum(at < products[-1] for at in reductions) >= LAYERS - 1, events
    programs.assert_compiled()


def collectives_of(function):
    return [name for name in events_of(function) if name.startswith("c10d::")]


def communicate(x, weight):
    group = dist.group.WORLD
    collectives.wait_tensor(collectives.all_reduce(x, "max", group))  # Never used.
    first, second = (collectives.all_reduce(x, "sum", group) for _ in range(2))

    def layer(x):
        return (collectives.all_gather_tensor(x, 0, group).sin() @ weight).cos()

    gathered = layer(first + second)
    dist.all_reduce(total := gathered.detach().sum(0), op=dist.ReduceOp.SUM)
    scattered = collectives.reduce_scatter_tensor(gathered.detach() * total, "sum", 0, group)
    return (gathered.exp() * total).sum(), scattered + 1


@case(default=("default",), captured=([],))
def collectives_keep_their_order(pipeline):
    x, weight = batch(0), torch.ones(WIDTH, WIDTH).div(WIDTH).requires_grad_()
    program = Programs()(communicate, pipeline, fullgraph=True)

    def step(function):
        loss, scattered = function(x, weight)
        return loss, scattered, torch.autograd.grad(loss, weight)

    torch.testing.assert_close(step(program), step(communicate))
    expected = collectives_of(lambda: step(communicate))
    assert len(expected) == 6 and collectives_of(lambda: step(program)) == expected
    assert format_module(parse_module(str(program))) == str(program)


@case()
def collective_in_a_checkpoint_runs_once():
    def layer(x, weight):
        return (collectives.all_reduce(x, "sum", dist.group.WORLD).sin() * weight).cos().sum()

    x, weight = batch(0), torch.ones(WIDTH, requires_grad=True)
    program = Programs()(lambda: checkpoint(layer, x, weight, use_reentrant=False), fullgraph=True)
    gradient = lambda function: torch.autograd.grad(function(), weight)
    torch.testing.assert_close(gradient(program), gradient(lambda: layer(x, weight)))
    assert len(collectives_of(lambda: gradient(program))) == 1


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return collectives.wait_tensor(collectives.all_gather_tensor(x, 0, dist.group.WORLD))

    @staticmethod
    def backward(ctx, grad):
        return collectives.wait_tensor(
            collectives.reduce_scatter_tensor(grad.contiguous(), "sum", 0, dist.group.WORLD)
        )


@case(
    custom_function=(Gather.apply,),
    built_in=(lambda x: collectives.all_gather_tensor_autograd(x, 0, dist.group.WORLD),),
)
def collectives_in_backward(gather):
    def run(compile):
        model, x = new_model(), batch(0).requires_grad_()
        program = compile(lambda x: model(gather(x.sin()) * (1 + dist.get_rank())), fullgraph=True)
        program(x).square().sum().backward()
        return x.grad, collectives_of(lambda: program(x).sum().backward()) == order

    order = collectives_of(lambda: gather(batch(0).requires_grad_()).sum().backward())
    same_as_eager(run)


@case(budget=("default{budget=0.5}", False), checkpoint=("default", True))
def collective_is_repeated_alike(pipeline, has_checkpoints):
    """The ranks have other sizes, and only one has a symbol among them."""
    torch.manual_seed(dist.get_rank())
    x = torch.randn(64, 8, requires_grad=True)
    weight = torch.randn(8, (4, 6)[dist.get_rank()]).div(8).requires_grad_()

    def layer(x):
        return x + (Gather.apply(x) @ weight).tanh().view(2, 64, -1).mean((0, 2))[:, None]

    def model(x):
        for _ in range(3):
            x = checkpoint(layer, x, use_reentrant=False) if has_checkpoints else layer(x)
        return x.square().sum()

    program = Programs()(model, pipeline, fullgraph=True, dynamic=dist.get_rank() == 1)
    step = lambda function: torch.autograd.grad(function(x), (x, weight))
    torch.testing.assert_close(step(program), step(model))
    orders = [None, None]
    dist.all_gather_object(orders, collectives_of(lambda: step(program)))
    assert orders[0] == orders[1] and sum("allgather" in name for name in orders[0]) > 3


@case()
def result_is_read_after_a_wait_that_ignores_it():
    def forward(x):
        y = torch.ops._c10d_functional.all_reduce(x, "sum", dist.group.WORLD.group_name)
        torch.ops._c10d_functional.wait_tensor(y)
        return y.t().reshape(-1) * 2

    x, program = torch.full((512, 512), 1.0 + dist.get_rank()), Programs()(forward, fullgraph=True)
    assert all(program(x).eq(6).all() for _ in range(10))


@case()
def nothing_else_repeats_a_collective():
    x, weight = batch(0), torch.ones(WIDTH, WIDTH).div(WIDTH).requires_grad_()
    with pytest.raises(ValueError, match="cannot have collectives"):
        fulgurite.lower(communicate).run_passes("default", check=True)(x, weight)
    with pytest.raises(ValueError, match="least possible"):
        fulgurite.lower(communicate).run_passes("default{budget=0.1}")(x, weight)

    def curvature(function):
        (slope,) = torch.autograd.grad(function(x, weight)[0], weight, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)

    program = Programs()(communicate)
    torch.testing.assert_close(curvature(program), curvature(communicate), rtol=1e-4, atol=1e-3)
    assert len(collectives_of(lambda: curvature(program))) == 6


@case()
def llama():
    """On four ranks it has FSDP2 as well. `compare` checks each loss and gradient."""
    sizes, mesh = tensor_parallel.Sizes(), tensor_parallel.mesh_on("cpu")
    program = tensor_parallel.compare(20, mesh)
    Programs([program]).assert_compiled()
    assert len(program.graphs) == 1 or dist.get_world_size() > 2
    example = next(tensor_parallel.batches(sizes, mesh, 1))
    steps = map(tensor_parallel.trainer, (program, tensor_parallel.build(sizes, mesh)))
    ours, eagers = (collectives_of(functools.partial(step, *example)) for step in steps)
    assert ours == eagers and len(ours) > 20


def sharded_block(hidden, sequence_parallel):
    torch.manual_seed(0)
    block, between = Block(hidden), Shard(0) if sequence_parallel else Replicate()
    plan = {
        "up": ColwiseParallel(input_layouts=between, use_local_output=False),
        "down": RowwiseParallel(output_layouts=between),
        **({"norm": SequenceParallel(sequence_dim=0)} if sequence_parallel else {}),
    }
    return parallelize_module(block, init_device_mesh("cpu", (2,)), plan)


def gradients_of(loss, *tensors):
    grads = torch.autograd.grad(loss, tensors)
    return [whole(x) for x in grads], [
        getattr(x, "placements", None) == (Partial(),) for x in grads
    ]


@case(
    uneven=(7, False, "default"),
    one_shard_empty=(1, True, "default"),
    budget=(7, True, "default{budget=0.6}"),
)
def sharded_layers(hidden, sequence_parallel, pipeline):
    def run(compile):
        block, x = sharded_block(hidden, sequence_parallel), torch.randn(6, WIDTH).requires_grad_()
        program = compile(block, pipeline, fullgraph=True, dynamic=dist.get_rank() == 1)
        y = program(x * (1 + dist.get_rank() * sequence_parallel))
        orders.append(collectives_of(lambda: program(x * 1).sum().backward()))
        return y + 0, gradients_of(y.square().sum(), x, *block.parameters())

    orders = []
    (program,) = same_as_eager(run)
    assert program.explain().fusions and not program.explain().in_eager
    assert len(orders[1]) > len(orders[0]) if "budget" in pipeline else orders[1] == orders[0]


@case()
def sharded_layers_in_a_checkpoint():
    def run(compile):
        block, x = sharded_block(8, True), batch(0).requires_grad_()
        program = compile(lambda x: checkpoint(block, x, use_reentrant=False), fullgraph=True)
        step = lambda: gradients_of(program(x).square().sum(), x, *block.parameters())[0]
        gathers = collectives_of(lambda: program(x).sum().backward()).count(
            "c10d::_allgather_base_"
        )
        return step(), gathers

    same_as_eager(run).assert_compiled()


@case()
def sharded_tensors_in_flight_enter_a_graph():
    """Rank 1 is late, so a read that did not wait would find nothing there yet."""

    def run(compile):
        mesh = init_device_mesh("cpu", (2,))
        first, second = compile(lambda x: x.sin() * 2), compile(lambda x: x.t().cos() + x.t())
        for _ in range(2):
            y = first(x := batch(0).requires_grad_())
            time.sleep(0.1 * dist.get_rank())
            total = DTensor.from_local(y, mesh, [Partial()])
            z = second(total.redistribute(mesh, [Replicate()], async_op=True).to_local())
            z = DTensor.from_local(z, mesh, [Replicate()])
            z = z.redistribute(mesh, [Shard(0)], async_op=True).to_local()
            time.sleep(0.1 * dist.get_rank())
            z.square().sum().backward()
        return z, x.grad

    same_as_eager(run).assert_compiled()


@case()
def eager_runs_are_joint_or_raise():
    block, x = sharded_block(8, True), batch(0).requires_grad_()

    def model(x):
        return checkpoint(block, x, use_reentrant=False).square().sum()

    program = Programs()(model)
    gradient = lambda loss, **options: torch.autograd.grad(loss, x, **options)[0].detach() + 0
    expected, counting = gradient(model(x)), FlopCounterMode(display=False)
    torch.testing.assert_close(gradient(program(x)), expected)
    with counting:
        loss = program(x)
    torch.testing.assert_close(gradient(loss), expected)
    torch.testing.assert_close(gradient(program(x), create_graph=True), expected)
    if dist.get_rank() == 1:
        impatient = mock.patch.object(detours, "PATIENCE_SECONDS", 0)
        with impatient, counting, pytest.raises(RuntimeError, match="rank 0 does not"):
            program(x)
    else:
        program(x)
    dist.barrier()
    if dist.get_rank() == 0:  # It catches up, for the cases that follow.
        detours.Detour([dist.group.WORLD.group_name], "")


def started(folder):
    """What the start has skipped. Under this budget, backward gathers again."""
    settings = {"FULGURITE_WARM_START": "1", "FULGURITE_CACHE_DIR": str(folder)}

    def run(compile):
        block, x = sharded_block(7, True), batch(0).requires_grad_()
        loss = compile(block, "default{budget=0.6}")(x).square().sum()
        return gradients_of(loss, x, *block.parameters())

    with mock.patch.dict(os.environ, settings):
        (program,) = same_as_eager(run)
    assert program.graphs[0].artifact.agreements
    return program.graphs[0].skipped


@case()
def start_with_no_rank_warm():
    assert started(cache.cache_folder() / "warm") == ()


def start_with_all_and_one_warm():
    """In a later job."""
    folder, is_first = cache.cache_folder(), dist.get_rank() == 0
    assert started(folder / "warm") == ("passes",)
    assert bool(started(folder / ("warm" if is_first else "cold"))) == is_first


def fail(cause):
    """Rank 1 raises between two collectives, and rank 0 waits for it in the second."""
    block, table = sharded_block(8, True), torch.randn(9, WIDTH)

    def model(x, rows, raises):
        x = block(x) + table[rows]
        if raises:
            raise KeyError("a failure in Python")
        return block(x)

    program, is_failing = Programs()(model), dist.get_rank() == 1
    rows = torch.arange(6) + 99 * (is_failing and cause == "data")
    program(batch(0), rows, is_failing and cause == "python").sum().backward()


@case()
def kernels_that_both_ranks_stored_at_once_are_whole():
    dist.barrier()
    entries = [path for path in cache.cache_folder().iterdir() if path.is_file()]
    assert entries and all(cache.load(path.stem) for path in entries)


def main(folder, ending, *wanted):
    """`ending` is "none", or the cause of a failure that ends the job."""
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=TIME_LIMIT))
    failures = {}
    for name, run in (CASES | {"later_job": start_with_all_and_one_warm}).items():
        if not any(each in name for each in wanted) and (wanted or name not in CASES):
            continue
        torch.compiler.reset()
        try:
            run()
            failures[name] = None
        except Exception:
            if wanted:  # The other rank need not wait for its time limit.
                raise
            failures[name] = traceback.format_exc()
        Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(failures))
    dist.barrier()
    if ending != "none":
        fail(ending)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
