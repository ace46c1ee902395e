"""Which all-gathers backward repeats. `ranks.py` has the values, from real ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.checkpoint import CheckpointPolicy, checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as selective

import fulgurite
from fulgurite.dialects.text import format_module, parse_module
from fulgurite.dialects.torch import collectives
from fulgurite.ir import functions
from fulgurite.runtime import collectives as runtime

OPS = torch.ops._c10d_functional
GATHER, SCATTER = "all_gather_into_tensor", "reduce_scatter_tensor"


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return OPS.wait_tensor(OPS.all_gather_into_tensor(x, 2, "0"))

    @staticmethod
    def backward(ctx, grad):
        return OPS.wait_tensor(OPS.reduce_scatter_tensor(grad.contiguous(), "sum", 2, "0"))


def layer(x, weight):
    return (Gather.apply(x) @ weight).unflatten(0, (2, -1)).sum(0)


def model(x, weight, call=layer):
    for _ in range(3):
        x = call(x, weight)
    return x


def compiled(function, pipeline, rows=64):
    example = torch.ones(rows, 8, requires_grad=True), torch.ones(8, 8, requires_grad=True)
    program = fulgurite.lower(function, fullgraph=True).run_passes(pipeline)
    program(*example).sum().backward()
    return program


def in_backward(program):
    ops = functions.body(functions.lookup(program.ir, "backward"))
    return [op.name.split(".")[2] for op in ops if collectives.is_start(op)]


@pytest.fixture(autouse=True)
def _group():
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    yield
    dist.destroy_process_group()


@pytest.fixture
def store(monkeypatch):
    """Each Program then compiles as another rank would."""
    store = dist.HashStore()
    monkeypatch.setattr(runtime, "store_of_the_job", lambda: store)
    return store


def test_budget_repeats_as_many_as_it_takes():
    plain, half = (compiled(model, x) for x in ("default", "default{budget=0.5}"))
    assert in_backward(plain) == [SCATTER] * 3
    assert in_backward(half).count(GATHER) == 2
    assert half.explain().saved_bytes <= plain.explain().saved_bytes / 2
    assert format_module(parse_module(str(half))) == str(half)


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (CheckpointPolicy.PREFER_RECOMPUTE, [GATHER, SCATTER] * 3),
        (CheckpointPolicy.MUST_SAVE, [SCATTER] * 3),
    ],
)
def test_checkpoint_repeats_those_that_its_policy_drops(policy, expected):
    def contexts():
        return selective(
            lambda _, op, *args, **kwargs: (
                policy if GATHER in str(op) else CheckpointPolicy.PREFER_RECOMPUTE
            )
        )

    call = lambda *args: checkpoint(layer, *args, use_reentrant=False, context_fn=contexts)
    assert in_backward(compiled(lambda *args: model(*args, call), "default")) == expected


@pytest.mark.parametrize(("first", "second"), [(64, 8), (8, 44)])
def test_rank_with_other_sizes_follows_the_first(store, first, second):
    """Alone, a rank with 8 rows would repeat none, and one with 44 or 64 some."""
    pipeline = 'default{budget="5KiB"}' if first > second else 'default{budget="9KiB"}'
    one, other = (in_backward(compiled(model, pipeline, rows)) for rows in (first, second))
    assert one == other and (GATHER in one) == (first > second)
