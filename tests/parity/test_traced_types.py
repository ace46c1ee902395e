"""Ops whose shape function states another dtype or shape than their kernel gives."""

import pytest
import torch
import torch.nn.functional as F
from parity.harness import DEVICES, parity, torch_before

import fulgurite


@parity(fallback=torch_before("2.16"), devices=["cpu"])
def test_a_sample_has_the_dtype_of_its_mean(compile, device):
    mean = torch.arange(1.0, 9.0, dtype=torch.half, device=device)
    f = compile(lambda mean, std: torch.normal(mean, std) * 2)
    return f(mean, torch.zeros(8, device=device))


@parity(fallback=True)
def test_a_dtype_that_the_code_reads_is_the_kernels(compile, device):
    def f(x, target):
        loss = F.huber_loss(x, target, reduction="none")
        return loss * 2, target.to(loss.dtype)

    x = torch.arange(8.0, device=device)
    return compile(f)(x.bfloat16(), torch.zeros(8, device=device))


@parity
def test_a_reduction_computes_in_the_dtype_of_out(compile, device):
    def f(x, total, sums):
        torch.sum(x, 0, out=total)
        torch.cumsum(x, 0, out=sums)
        return total + 1, sums + 1

    x = torch.full((4,), 30000.0, dtype=torch.half, device=device)
    return compile(f)(x, torch.zeros((), device=device), torch.zeros(4, device=device))


@torch.library.custom_op("traced_types::misdescribed", mutates_args=())
def misdescribed(x: torch.Tensor, is_short: bool) -> torch.Tensor:
    return x[:2].clone() if is_short else x.half()


misdescribed.register_fake(lambda x, is_short: torch.empty_like(x))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("is_short", [False, True])
def test_a_kernel_refuses_a_tensor_that_is_not_as_traced(device, is_short):
    program = fulgurite.lower(lambda x: misdescribed(x, is_short).sin() * 2).run_passes("default")
    with pytest.raises(RuntimeError, match=r"compiled for a tensor of torch.float32 and shape \[8"):
        program(torch.ones(8, device=device))


@pytest.mark.parametrize(
    "function",
    [torch.fft.rfft2, lambda x: torch.svd_lowrank(x, 3), lambda x: torch.pca_lowrank(x, 3)],
)
@parity
def test_strides_that_a_library_chooses(compile, device, function):
    results = compile(lambda x: function(x))(torch.randn(6, 8, device=device))
    return [y.stride() for y in (results if isinstance(results, tuple) else [results])]
