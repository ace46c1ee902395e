"""What only a CUDA device has: streams, kernels that trust their data, and seeds on the host."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from parity.harness import assert_same, layout, leaf, parity, raised, torch_before
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import fulgurite

pytestmark = pytest.mark.cuda
CUDA = ["cuda"]
STREAMS = []


@torch.library.custom_op("parity::note_stream", mutates_args=())
def note_stream(x: torch.Tensor) -> torch.Tensor:
    STREAMS.append(torch.cuda.current_stream())
    return x + 1


note_stream.register_fake(torch.empty_like)


def attend(q):
    return F.scaled_dot_product_attention(q * 2, q, q, dropout_p=0.25)


@parity(devices=CUDA)
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        (SDPBackend.EFFICIENT_ATTENTION, torch.float32),
        (SDPBackend.FLASH_ATTENTION, torch.float16),
        (SDPBackend.CUDNN_ATTENTION, torch.float16),
    ],
    ids=["efficient", "flash", "cudnn"],
)
@pytest.mark.parametrize("kept", ["saved", "offloaded", "recomputed"])
def test_backward_of_attention_finds_its_seed(compile, device, backend, dtype, kept):
    again = lambda q: checkpoint(attend, q, use_reentrant=False)
    program = compile(again if kept == "recomputed" else attend)
    q = leaf(2, 2, 16, 16, device=device, dtype=dtype)
    hooks = torch.autograd.graph.save_on_cpu() if kept == "offloaded" else nullcontext()
    with sdpa_kernel(backend):
        with hooks:
            y = program(q)
        return y, torch.autograd.grad(y, q, torch.ones_like(y) / 16)


def test_the_seed_of_attention_is_on_the_device_inside_a_capture():
    program = fulgurite.lower(attend).run_passes("default")
    graph, q = torch.cuda.CUDAGraph(), leaf(2, 2, 16, 16, device="cuda")
    step = lambda function: torch.autograd.grad(function(q).sum(), q)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        step(program)
    with torch.cuda.graph(graph, stream=stream):
        found = step(program)
    torch.manual_seed(1)
    graph.replay()
    torch.manual_seed(1)
    assert_same(found, step(attend))
    assert program.explain().compilations == 1


@parity(devices=CUDA)
@pytest.mark.parametrize("step", [1, 2], ids=["dense", "strided"])
def test_compiling_repeats_nothing_by_invalid_counts(compile, device, step):
    counts = torch.tensor([1, 2, 3, 1, 2, 3], device=device)[::step]
    total = int(counts.sum())
    return compile(lambda counts: torch.repeat_interleave(counts, output_size=total))(counts)


@parity(devices=CUDA)
def test_compiling_swaps_no_rows_by_invalid_pivots(compile, device):
    factors, pivots = torch.linalg.lu_factor(torch.randn(3, 3))
    return tuple(compile(torch.lu_unpack)(factors.to(device), pivots.to(device)))


@parity(devices=CUDA, fallback=True)
@pytest.mark.parametrize("op", [torch.mm, lambda x, _: x.softmax(0)], ids=["mm", "softmax"])
def test_a_dtype_that_the_device_lacks_is_still_rejected(compile, device, op):
    x = torch.ones(2, 2, dtype=torch.int64, device=device)
    return [raised(lambda: compile(op)(x, x))]


@parity(devices=CUDA)
def test_an_op_with_valid_indices_still_gets_eagers_strides(compile, device):
    x = torch.randn(2, 3, 4, 5, device=device).permute(0, 3, 1, 2)
    y = compile(lambda x, at: x[:, :, at])(x, torch.tensor([2, 0], device=device))
    return y, layout(y)


@parity(devices=CUDA, fallback=not torch_before("2.13"))
def test_a_wait_for_the_device_follows_the_copy_that_it_is_for(compile, device):
    virtual_gpu = pytest.importorskip("virtual_gpu", reason="only the simulator logs waits")

    def fetch(x):
        fetched = (x * 2).to("cpu", non_blocking=True)
        torch.cuda.synchronize()
        return fetched, x.cos()

    program, x = compile(fetch), torch.randn(4, device=device)
    program(x)
    with virtual_gpu.log() as entries:
        results = program(x)
    return results, [each.kind for each in entries if each.kind in ("copy", "wait")]


@parity(devices=CUDA, fallback=True)
def test_work_stays_on_its_stream(compile, device):
    def aside(x):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            y = note_stream(x.sin())
        torch.cuda.current_stream().wait_stream(stream)
        return note_stream(y)

    stream = torch.cuda.Stream()
    STREAMS.clear()
    return compile(aside)(torch.randn(4, device=device)), [each == stream for each in STREAMS]


@parity(devices=CUDA)
def test_compiling_gives_the_device_no_convolution_of_unfit_shapes(compile, device, capfd):
    model = torch.nn.Conv2d(2, 2, 3, padding=2).to(device, torch.bfloat16)
    compile(model)(torch.ones(1, 2, 4, 4).to(model.weight)).sum().backward()
    return model.weight.grad, "cannot simulate" in capfd.readouterr().err
