import random

import pytest
import torch

import fulgurite
from fulgurite.runtime.c import convolutions
from fulgurite.runtime.c.compiler import find_compiler

aten, EVERY = torch.ops.aten, (True, True, True)


@pytest.fixture(scope="module")
def library():
    return convolutions.load(find_compiler())


@pytest.fixture(autouse=True)
def threads_restored():
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def never(*arguments):
    raise AssertionError("it was left to ATen")


def check(library, x, weight, options, threads, gives_last=True):
    bias = torch.randn(weight.shape[1] * options[5] if options[3] else weight.shape[0])
    wide = x.double(), weight.double().contiguous()
    y = aten.convolution(*wide, bias.double(), *options)
    grad = torch.randn(y.shape)
    expected = y, *aten.convolution_backward(grad.double(), *wide, bias.shape, *options, EVERY)
    torch.set_num_threads(threads)
    actual = (
        *convolutions.forward(library, never, x, weight, bias, *options),
        *convolutions.backward(library, never, gives_last, grad, x, weight, None, *options, EVERY),
    )
    torch.set_num_threads(1)
    for ours, exact in zip(actual, expected, strict=True):
        tolerance = 1e-5 * (exact.abs().max().item() + 1)
        torch.testing.assert_close(ours.double(), exact, rtol=0, atol=tolerance)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("depthwise", [False, True])
@pytest.mark.parametrize("rank", [2, 3])
def test_any_window_in_all_three_directions(library, rank, depthwise, transposed):
    pick = random.Random(rank).choice
    for _ in range(25):
        kernel, stride, padding, dilation = (
            tuple(pick(choices) for _ in range(rank))
            for choices in ((1, 2, 3, 5), (1, 1, 2, 3), (0, 1, 2, 4), (1, 1, 2, 3))
        )
        given, made = pick((1, 3, 8, 20, 48)), pick((1, 5, 8, 16, 24, 37))
        given = pick((8, 24)) if depthwise else given
        filters = (given, 1) if depthwise else (given, made) if transposed else (made, given)
        least = (
            2 * pad + 1 if transposed else max(gap * (taps - 1) + 1 - 2 * pad, 1)
            for taps, pad, gap in zip(kernel, padding, dilation, strict=True)
        )
        sides = [side + pick((0, 1, 4) if rank == 2 else (0, 1)) for side in least]
        extra = tuple(pick(range(step)) * transposed for step in stride)
        options = stride, padding, dilation, transposed, extra, given if depthwise else 1
        x, weight = torch.randn(pick((1, 3)), given, *sides), torch.randn(*filters, *kernel)
        if pick((False, True)):
            weight = weight.movedim(1, -1).contiguous().movedim(-1, 1)
        check(library, x, weight, options, pick((1, 2, 3)), pick((False, True)))


@pytest.mark.parametrize("threads", [1, 4, 6])
@pytest.mark.parametrize(
    ("image", "weight", "groups"),
    [
        ((3, 24, 20, 20), (20, 24, 3, 3), 1),
        ((2, 256, 11, 11), (256, 256, 1, 1), 1),
        ((1, 256, 3, 3), (128, 256, 3, 3), 1),
        ((2, 40, 30, 30), (40, 1, 7, 7), 40),
    ],
)
def test_blocks_and_shares_of_large_ones(library, image, weight, groups, threads):
    options = (1,), (weight[2] // 2,), (1,), False, (0,), groups
    check(library, torch.randn(image), torch.randn(weight), options, threads)


def test_padding_is_not_multiplied(library):
    x, weight = torch.ones(2, 8, 4, 4), torch.ones(8, 8, 3, 3)
    weight[0, 0, 0, 0] = torch.inf
    (y,) = convolutions.forward(library, never, x, weight, None, (1,), (1,), (1,), False, (0,), 1)
    assert y[:, 0, 1:, 1:].isinf().all() and y.isfinite().sum() == y.numel() - 18


@pytest.mark.parametrize(
    ("x", "bias"),
    [
        (torch.ones(2, 4, 5, 5), None),
        (torch.ones(2, 8, 1, 1), None),
        (torch.ones(2, 8, 5, 5, dtype=torch.float64), None),
        (torch.ones(2, 8, 5, 5), torch.ones(3)),
    ],
)
def test_operands_that_do_not_fit_get_atens_error(library, x, bias):
    options = (1, 1), (0, 0), (1, 1), False, (0, 0), 1
    with pytest.raises(RuntimeError):
        convolutions.forward(library, aten.convolution, x, torch.ones(8, 8, 3, 3), bias, *options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dilation": 0}, "dilation|primitive"),
        ({"stride": 2, "output_padding": 2}, "output padding"),
    ],
)
def test_options_that_eager_refuses_get_its_error(options, message):
    def convolve(x, weight):
        return torch.nn.functional.conv_transpose2d(x, weight, **options).relu()

    program = fulgurite.lower(convolve).run_passes("default")
    with pytest.raises(RuntimeError, match=message):
        program(torch.randn(2, 8, 9, 9), torch.randn(8, 8, 3, 3))
