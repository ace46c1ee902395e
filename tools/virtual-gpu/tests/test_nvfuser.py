"""Hand-written definitions, scheduled and compiled by nvFuser, against PyTorch on the CPU."""

import pytest
import torch
import torch.nn.functional as F

import virtual_gpu

nvfuser = pytest.importorskip("nvfuser_direct")
TYPES = {
    torch.float32: nvfuser.DataType.Float,
    torch.float64: nvfuser.DataType.Double,
    torch.bfloat16: nvfuser.DataType.BFloat16,
    torch.float16: nvfuser.DataType.Half,
}


def execute(body, *inputs):
    """Returns the outputs on the CPU, and the names of the kernels."""
    inputs = [x.cuda() for x in inputs]
    with nvfuser.FusionDefinition() as fd:
        for output in body(fd.ops, *map(fd.from_pytorch, inputs)):
            fd.add_output(output)
    with virtual_gpu.log() as entries:
        outputs = fd.execute(inputs)
    return [x.cpu() for x in outputs], [each for each in entries if each.kind == "kernel"]


def check(body, meaning, *inputs, scheduler="", tolerance=1e-4):
    outputs, kernels = execute(body, *inputs)
    assert any(scheduler in kernel.name for kernel in kernels), kernels
    wanted = meaning(*(x.double() if x.is_floating_point() else x for x in inputs))
    for output, want in zip(outputs, wanted, strict=True):
        torch.testing.assert_close(output.double(), want.double(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", TYPES)
def test_pointwise_rounds_as_the_cpu_does(dtype):
    a, b = torch.randn(2, 100, 37).to(dtype)
    (out,), _ = execute(lambda o, a, b: [o.cast(o.mul(a, b), TYPES[dtype])], a, b)
    assert torch.equal(out, a * b)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_math_functions(dtype):
    names = ["exp", "expm1", "log", "log1p", "sin", "cos", "tan", "atan", "sinh", "tanh", "erf"]
    names += ["sqrt", "rsqrt", "lgamma", "round"]
    x = torch.cat([torch.rand(500) * 9, torch.tensor([0, -1, 1e-30, 1e9, torch.inf, torch.nan])])
    outputs, _ = execute(lambda o, x: [getattr(o, name)(x) for name in names], x.to(dtype))
    tolerance = 8 * torch.finfo(dtype).eps
    for name, out in zip(names, outputs, strict=True):
        want = getattr(torch, name)(x.double()).to(dtype)
        torch.testing.assert_close(out, want, rtol=tolerance, atol=tolerance, equal_nan=True)


def test_integers():
    a, b = torch.randint(-(2**62), 2**62, (300,)), torch.randint(1, 2**20, (300,))
    outputs, _ = execute(lambda o, a, b: [o.mul(a, a), o.div(a, b), o.bitwise_xor(a, b)], a, b)
    assert all(map(torch.equal, outputs, [a * a, a.div(b, rounding_mode="trunc"), a ^ b]))


@pytest.mark.parametrize(
    ("shape", "dims"),
    [((64, 1000), [1]), ((3, 200_000), [1]), ((4096, 96), [0]), ((700, 700), [0, 1])],
    ids=["block", "grid", "outer", "everything"],
)
def test_reduction(shape, dims):
    body = lambda o, a, b: [o.sum(a, dims), o.max(b, dims)]
    check(body, lambda a, b: [a.sum(dims), b.amax(dims)], *torch.randn(2, *shape), tolerance=1e-3)


@pytest.mark.parametrize("shape", [(64, 333), (132, 32768)], ids=["block", "cluster"])
def test_softmax(shape):
    def body(o, x):
        powers = o.exp(o.sub(x, o.max(x, [1], keepdim=True)))
        return [o.mul(o.div(powers, o.sum(powers, [1], keepdim=True)), float(shape[1]))]

    meaning = lambda x: [x.softmax(1) * shape[1]]
    check(body, meaning, torch.randn(shape), scheduler="inner_persistent")


def layer_norm(o, x, weight):
    variance, mean = o.var_mean(o.cast(x, nvfuser.DataType.Float), [1], 0, True)
    scaled = o.mul(o.sub(x, mean), o.rsqrt(o.add(variance, 1e-5)))
    return [o.mul(scaled, o.broadcast(weight, [True, False]))]


def test_layer_norm():
    meaning = lambda x, weight: [F.layer_norm(x, (768,), weight)]
    check(layer_norm, meaning, torch.randn(64, 768).bfloat16(), torch.randn(768))


def test_layer_norm_backward_waits_for_the_whole_grid():
    def body(o, grad, x, weight):
        mean = lambda x: o.div(o.sum(x, [1], keepdim=True), 768.0)
        centred = o.sub(x, mean(x))
        rstd = o.rsqrt(o.add(mean(o.mul(centred, centred)), 1e-5))
        normal, scaled = o.mul(centred, rstd), o.mul(grad, o.broadcast(weight, [True, False]))
        inner = o.sub(o.sub(scaled, mean(scaled)), o.mul(normal, mean(o.mul(scaled, normal))))
        return o.mul(rstd, inner), o.sum(o.mul(grad, normal), [0])

    def meaning(grad, *leaves):
        x, weight = (leaf.requires_grad_() for leaf in leaves)
        return torch.autograd.grad(F.layer_norm(x, (768,), weight), leaves, grad)

    inputs = *torch.randn(2, 1024, 768), torch.randn(768)
    check(body, meaning, *inputs, scheduler="inner_outer_persistent", tolerance=1e-3)


def test_transpose():
    a, b = torch.randn(512, 1024), torch.randn(1024, 512)
    body = lambda o, a, b: [o.add(o.permute(a, [1, 0]), b)]
    check(body, lambda a, b: [a.t() + b], a, b, scheduler="transpose")


def test_cat_and_pad():
    body = lambda o, a, b: [o.exp(o.pad(o.cat([o.neg(a), b], 1), [1, 2]))]
    meaning = lambda a, b: [F.pad(torch.cat([-a, b], 1), (1, 2)).exp()]
    check(body, meaning, torch.randn(9, 5), torch.randn(9, 8))


def philox(counter, key):
    """Ten rounds on four words of 32 bits, from Salmon et al., 2011."""
    a, b, c, d = counter
    for step in range(10):
        k0, k1 = key[0] + step * 0x9E3779B9, key[1] + step * 0xBB67AE85
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        words = second >> 32 ^ b ^ k0, second, first >> 32 ^ d ^ k1, first
        a, b, c, d = (word & 0xFFFFFFFF for word in words)
    return a, b, c, d


def test_draws_are_philox():
    torch.manual_seed(5)
    (out,), _ = execute(lambda o, x: [o.rand_like(x)], torch.ones(256))
    words = [word for group in range(64) for word in philox((0, 0, group, 0), (5, 0))]
    torch.testing.assert_close(out, torch.tensor(words) / 2**32)


def test_a_wrong_definition_is_caught():
    meaning = lambda x, weight: [F.layer_norm(x, (768,), weight, eps=1e-3)]
    with pytest.raises(AssertionError, match="not close"):
        check(layer_norm, meaning, torch.randn(64, 768), torch.randn(768))


def test_a_read_one_past_a_tensor_is_caught(capfd):
    body = lambda o, x, index: [o.exp(o.index_select(x, index, 0))]
    with pytest.raises(RuntimeError, match="illegal memory access"):
        execute(body, torch.randn(5), torch.tensor([0, 5]))
    assert virtual_gpu.clear_fault()
    assert "a read of 4 bytes at global address" in capfd.readouterr().err


def test_bytes_are_counted():
    _, (kernel,) = execute(lambda o, a, b: [o.add(a, b)], *torch.randn(2, 64, 64))
    assert (kernel.bytes_read, kernel.bytes_written) == (2 * 4 * 64 * 64, 4 * 64 * 64)
