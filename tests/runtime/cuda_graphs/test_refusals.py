"""What cannot be replayed runs normally, and `explain()` says why."""

import pytest
import torch
from parity.harness import assert_same, leaf
from runtime.cuda_graphs.graphed import (
    against_eager,
    captures,
    gradients,
    graphed,
    network,
    on_stream,
    plain_calls,
    refusal,
    replays,
)
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fulgurite
from fulgurite.runtime.cuda_graphs import driver

CALLS = []


@torch.library.custom_op("cuda_graphs_test::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(None)
    return x + 1


counted.register_fake(torch.empty_like)


def called_thrice(model):
    def body(compile):
        program = compile(model)
        return [program(torch.randn(3, 3, device="cuda")) for _ in range(3)]

    return against_eager(body)


def with_kernels_that(extra):
    """A program whose kernels also call `extra`, of which its IR shows nothing."""
    program = graphed(torch.sin, args=(torch.zeros(4, device="cuda"),))
    (launcher,) = program.graphs[0].executable.launchers.values()
    kernel = launcher.kernel
    launcher.kernel = lambda symbols, x, **outs: (extra(x), kernel(symbols, x, **outs))[1]
    for x in [torch.randn(4, device="cuda") for _ in range(4)]:
        assert_same(program(x), x.sin())
    assert not replays(program)
    return program


def test_cpu_tensors():
    program = fulgurite.lower(torch.sin).run_passes("default{target=nvfuser},cuda-graphs")
    assert_same(program(x := torch.randn(4)), x.sin())
    assert "not recorded, since it works with tensors on cpu" in str(program.explain())


@pytest.mark.cuda
def test_a_custom_op_runs_at_every_call():
    CALLS.clear()
    program = called_thrice(lambda x: counted(x).sin())
    assert "is a custom op" in refusal(program) and len(CALLS) == 6


@pytest.mark.cuda
def test_an_op_that_synchronizes():
    program = called_thrice(lambda x: torch.linalg.inv(x.tanh() * 0.1 + x.new_ones(3).diag()))
    assert "waits for the device" in refusal(program)


@pytest.mark.cuda
def test_a_draw_that_backward_repeats():
    def body(compile):
        program = compile(lambda x: checkpoint(noisy, x, use_reentrant=False))
        inputs = [leaf(64, device="cuda") for _ in range(3)]
        return [torch.autograd.grad(program(x).sum(), x) for x in inputs]

    noisy = lambda x: (x * torch.randn_like(x)).sin()
    program = against_eager(body)
    assert "get_generator needs the state" in refusal(program)
    assert "set_generator needs the state" in refusal(program, "backward")


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("extra", "reason"),
    [
        (lambda x: torch.tensor([1.0], device=x.device), "copies between the host and the device"),
        (lambda x: x[0].item(), "waits for the device"),
    ],
    ids=["copy", "item"],
)
def test_host_work_inside_a_region_is_seen_before_any_capture(extra, reason):
    assert reason in refusal(with_kernels_that(extra))


@pytest.mark.cuda
def test_a_failed_capture_leaves_the_device_usable():
    program = with_kernels_that(lambda x: driver.is_capturing() and x[0].item())
    assert "the capture failed" in refusal(program) and captures(program) == 1
    drawing = graphed(lambda x: x + torch.rand_like(x))
    found = {drawing(torch.zeros(1, device="cuda")).item() for _ in range(4)}
    assert (len(found), replays(drawing)) == (4, 3)


@pytest.mark.cuda
@pytest.mark.parametrize(
    "fail",
    [lambda x: x.new_empty(2**40), lambda x: x[0].item()],
    ids=["out-of-memory", "wait"],
)
def test_a_failed_capture_gives_its_memory_back(fail):
    def extra(x):
        if driver.is_capturing():
            held = x.new_empty(2**24)
            fail(held)

    before = torch.cuda.memory_snapshot()
    program = with_kernels_that(extra)
    torch.cuda.empty_cache()
    pools = lambda segments: {each["segment_pool_id"] for each in segments} | {(0, 0)}
    assert "the capture failed" in refusal(program)
    assert pools(torch.cuda.memory_snapshot()) <= pools(before)


@pytest.mark.cuda
def test_inside_the_capture_of_the_user():
    program, x = graphed(torch.sin), torch.randn(4, device="cuda")
    for _ in range(3):
        program(x)
    (executable,) = (graph.executable for graph in program.graphs)
    replay, (y,) = driver.capture(x.device, lambda: executable(x))
    x.add_(1)
    replay()
    assert_same(y, x.sin())
    assert plain_calls(program, "another capture") == 1


@pytest.mark.cuda
def test_a_dispatch_mode_sees_the_ops():
    x = torch.randn(4, 4, device="cuda")
    program = graphed(lambda x: x @ x, args=(x,))
    executable = program.graphs[0].executable
    for _ in range(3):
        executable(x)
    with FlopCounterMode(display=False) as counter:
        executable(x)
    assert (counter.get_total_flops(), replays(program)) == (128, 2)


@pytest.mark.cuda
def test_hooks_get_saved_tensors_of_their_own():
    def body(compile):
        program = compile(model := network())
        for x in torch.randn(3, 5, 4, device="cuda"):
            with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
                program(x).sum().backward()
        return gradients(model)

    assert plain_calls(against_eager(body), "hooks") == 3


@pytest.mark.cuda
def test_draws_are_replayed_on_one_stream_only():
    program = graphed(torch.rand_like)
    for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
        with on_stream(stream):
            program(torch.zeros(4, device="cuda"))
    assert (replays(program), plain_calls(program, "another stream")) == (2, 2)


@pytest.mark.cuda
def test_a_parameter_that_keeps_moving_ends_the_captures():
    model, x = network().requires_grad_(False), torch.randn(5, 4, device="cuda")
    program = graphed(model, "cuda-graphs{recordings=1}")
    moves = [torch.randn_like(model[0].weight) for _ in range(6)]
    while moves:
        model[0].weight.data = moves.pop(0)
        for _ in range(2):
            assert_same(program(x), model(x))
    assert (captures(program), plain_calls(program, "used up")) == (4, 2)


def test_the_limit_is_checked():
    with pytest.raises(ValueError, match="at least 1 recording"):
        fulgurite.lower(torch.sin).run_passes("cuda-graphs{recordings=0}")
