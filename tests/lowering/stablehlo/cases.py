"""For each op with a translation or an expansion: a function, and its arguments for a size."""

import functools
import math

import torch
import torch.nn.functional as F

aten = torch.ops.aten
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.3, 2.5, -3.5, 1e-4, 20.0, math.inf, -math.inf, math.nan]
UNARY = "neg abs sign floor ceil trunc round sqrt rsqrt exp exp2 expm1 log log2 log10 log1p"
UNARY += " sin cos tan asin acos atan sinh cosh tanh erf erfc asinh acosh atanh signbit"
COMPARISONS = "eq ne lt le gt ge maximum minimum"


def normal(*shapes):
    """`...` in a shape stands for the size."""
    return lambda n: [
        torch.randn([n if x is ... else x for x in shape], requires_grad=True) for shape in shapes
    ]


def indexed(shape, high, *shapes, low=0):
    """Normal tensors, and last an index. A `high` of `...` is the size."""

    def make(n):
        extents = [n if x is ... else x for x in shape]
        return [*normal(*shapes)(n), torch.randint(low, n if high is ... else high, extents)]

    return make


def edge_values(dtype):
    if dtype.is_floating_point or dtype == torch.bool:
        return torch.tensor(SPECIAL).to(dtype)
    limits = torch.iinfo(dtype)
    return torch.tensor([0, 1, -1, 2, 7, -7, limits.max, limits.min + 1]).to(dtype)


def elementwise(dtype):
    """Each function on each edge value, or on each pair of them."""
    values = edge_values(dtype)
    if dtype.is_floating_point:
        unary, binary = UNARY, f"add sub mul div fmod pow atan2 copysign {COMPARISONS}"
    else:
        unary, binary = "bitwise_not", f"add mul bitwise_and bitwise_or bitwise_xor {COMPARISONS}"
    if dtype != torch.bool and not dtype.is_floating_point:
        unary, binary = f"{unary} neg abs sign", f"{binary} sub"
    one = lambda n: [values.clone()]
    two = lambda n: list(torch.cartesian_prod(values, values).t().contiguous().unbind())
    cases = {name: (getattr(torch, name), one) for name in unary.split()}
    cases |= {
        name: (getattr(torch, name), lambda n: [x.clone() for x in two(n)])
        for name in binary.split()
    }
    grid = lambda n: [torch.cartesian_prod(values, values)]
    cases |= {
        name: (functools.partial(getattr(torch, name), dim=1), grid)
        for name in ("sum", "amax", "amin", "argmax" if dtype != torch.bool else "any")
    }
    cases["where"] = lambda x: torch.where(x[:, 0] > x[:, 1], x[:, 0], x[:, 1]), grid
    for other in {torch.bool, torch.float32, torch.float64} - {dtype}:
        cases[f"to {other}"] = lambda x, other=other: x.to(other), one
    for other in (torch.int64, torch.int16, torch.uint8):
        finite = lambda n: [values[:10].clone()]
        cases[f"to {other}"] = lambda x, other=other: x.to(other, copy=True), finite
    if dtype != torch.bool:
        cases["argsort"] = lambda x: x.argsort(stable=True), one
        cases["argsort down"] = lambda x: x.argsort(stable=True, descending=True), one
    if dtype != torch.bool and not dtype.is_floating_point:
        divisible = lambda n: [two(n)[0].clone(), two(n)[1].where(two(n)[1] != 0, 3)]
        cases["trunc_divide"] = lambda a, b: a.div(b, rounding_mode="trunc"), divisible
        for name in ("floor_divide", "fmod", "remainder"):
            cases[name] = getattr(torch, name), divisible
    return cases


def _written(x, y):
    x = x * 1
    x[:, 1::2] = y
    return x


def _masked(x):
    y = x * 1
    y[x > 0] = 2.0
    return y


MOVEMENT = {
    "flatten": (lambda x: x.reshape(-1, 4).sin(), normal((..., ..., 4))),
    "regroup": (lambda x: x.reshape(2, -1, 3).sin(), normal((..., 6))),
    "heads": (lambda x: x.unflatten(1, (2, 3)).permute(1, 0, 2).sin(), normal((..., 6))),
    "broadcast": (lambda x, y: x[:, None] * y, normal((..., 1), (3, ...))),
    "slice": (lambda x: x[1:-1, ::2] * 2, normal((..., ...))),
    "last": (lambda x: x[-1] * 2, normal((..., 3))),
    "cat": (lambda x, y: torch.cat([x, y] * 5), normal((..., 2), (3, 2))),
    "pad": (lambda x: F.pad(x, (1, x.shape[0], 2, 0), value=3.0), normal((..., 3))),
    "crop": (lambda x: F.pad(x, (-1, 2)), normal((2, ...))),
    "reflect": (lambda x: F.pad(x, (2, 1), "reflect"), normal((2, ...))),
    "replicate": (lambda x: F.pad(x, (2, 1, 0, -1), "replicate"), normal((2, ..., 3))),
    "flip": (lambda x: x.flip(0, -1), normal((..., 3))),
    "roll": (lambda x: x.roll(1, 1), normal((..., 4))),
    "tril": (torch.tril, normal((..., ...))),
    "diagonal": (lambda x: x.diagonal(1) * 2, normal((..., 3))),
    "unfold": (lambda x: x.unfold(1, 3, 2) * 2, normal((..., 8))),
    "step write": (_written, normal((..., 6), (..., 3))),
    "mask write": (_masked, normal((..., 3))),
    "literal": (lambda x: x / torch.tensor([0.0, -0.0]), normal((..., 2))),
    "literal mask": (lambda x: x * torch.tensor([True, False]), normal((..., 2))),
    "bits": (lambda x: x.detach().view(torch.int32) & 255, normal((...,))),
    "sizes": (lambda x: x * ((3 - x.shape[0]) // 3 + (-x.shape[0]) % 4), normal((...,))),
    "size root": (lambda x: x / math.sqrt(x.shape[0]), normal((...,))),
    "arange": (lambda x: x + torch.arange(x.shape[0]) / x.shape[0], normal((...,))),
}

REDUCTIONS = {
    "mean": (lambda x: x.mean((0, 2)), normal((..., 3, ...))),
    "max": (lambda x: x.max(0).values, normal((..., 3))),
    "argmin": (lambda x: x.round().argmin(), normal((..., 3))),
    "cumsum": (lambda x: x.cumsum(0), normal((..., 3))),
    "cumprod": (lambda x: x.detach().cumprod(1), normal((..., 3))),
    "prod": (lambda x: x.detach().prod(0), normal((..., 3))),
    "sort": (lambda x: x.sort(0).values, normal((..., 3))),
    "topk": (lambda x: x.topk(2).values, normal((3, ...))),
    "layer norm": (lambda x, w: F.layer_norm(x, (6,), w), normal((..., 6), (6,))),
    "group norm": (lambda x: F.group_norm(x, 2), normal((..., 4, 3))),
    "var": (lambda x: x.var(0), normal((..., 3))),
    "logsigmoid": (F.logsigmoid, normal((...,))),
    "huber": (F.huber_loss, normal((...,), (...,))),
}

INDEXING = {
    "embedding": (lambda w, i: F.embedding(i, w, 1), indexed((..., ...), 4, (4, 3))),
    "gather": (lambda x, i: x.gather(1, i), indexed((..., 2), 3, (..., 3))),
    "index_select": (lambda x, i: x.index_select(1, i), indexed((4,), ..., (2, ..., 3))),
    "negative index": (lambda x, i: x[:, i], indexed((2, ...), 3, (..., 3), low=-3)),
    "indices apart": (lambda x, i: x[i, :, i[:, :1]], indexed((..., 2), 3, (3, 2, 4))),
    "index_add": (lambda x, y, i: x.index_add(0, i, y), indexed((...,), 3, (3, 2), (..., 2))),
    "scatter_add": (
        lambda x, y, i: x.scatter_add(0, i, y),
        indexed((2, ...), 3, (3, ...), (2, ...)),
    ),
    "scatter": (lambda x, i: x.scatter(1, i, 2.0), indexed((..., 1), 3, (..., 3))),
    "scatter amax": (
        lambda x, y, i: x.scatter_reduce(0, i, y, "amax", include_self=False),
        indexed((...,), 4, (4,), (...,)),
    ),
    "one_hot": (lambda i: F.one_hot(i, 4), indexed((...,), 4)),
    "cross entropy": (
        lambda x, t: F.cross_entropy(x, t, ignore_index=1),
        indexed((...,), 6, (..., 6)),
    ),
    "cross entropy 2d": (F.cross_entropy, indexed((..., 2, 2), 3, (..., 3, 2, 2))),
}

_attend = F.scaled_dot_product_attention
_HEADS = (2, 2, ..., 4)
_half = lambda f, dtype: lambda *xs: f(*[x.to(dtype) for x in xs]).float()

MATMULS = {
    "mm": (torch.mm, normal((3, ...), (..., 2))),
    "bmm": (torch.matmul, normal((..., 2, 3, 4), (..., 2, 4, 2))),
    "rows": (torch.bmm, normal((..., 1, 3), (..., 3, 2))),
    "mv": (torch.mv, normal((..., 3), (3,))),
    "dot": (torch.dot, normal((...,), (...,))),
    "addmm": (lambda *xs: torch.addmm(*xs, beta=2, alpha=0.5), normal((2,), (..., 3), (3, 2))),
    "beta of 0": (
        lambda c, *xs: torch.addmm(c.detach() / 0, *xs, beta=0),
        normal((2,), (..., 3), (3, 2)),
    ),
    "linear": (F.linear, normal((..., ..., 3), (4, 3), (4,))),
    "causal": (lambda *xs: _attend(*xs, is_causal=True), normal(_HEADS, _HEADS, _HEADS)),
    "grouped": (
        lambda *xs: _attend(*xs, enable_gqa=True, scale=0.3),
        normal((2, 4, 3, 4), _HEADS, _HEADS),
    ),
    "masked row": (
        lambda q, k, v: _attend(
            q, k, v, torch.arange(q.shape[2])[:, None].expand(-1, k.shape[2]) > 0
        ),
        normal(_HEADS, _HEADS, _HEADS),
    ),
}

HALVES = {
    f"{name} in {dtype}": (_half(function, dtype), make)
    for dtype in (torch.bfloat16, torch.float16)
    for name, (function, make) in {
        "linear": MATMULS["linear"],
        "causal": MATMULS["causal"],
        "convolution": (F.conv1d, normal((..., 2, 6), (3, 2, 3))),
        "softmax": (lambda x: x.softmax(0).t().reshape(-1), normal((..., 3))),
    }.items()
}

CONVOLUTIONS = {
    "strided": (lambda *xs: F.conv2d(*xs, 2, (1, 0)), normal((..., 2, 8, 7), (3, 2, 3, 2), (3,))),
    "any length": (lambda x, w: F.conv1d(x, w, None, 2, 3, 2, 2), normal((2, 4, ...), (6, 2, 3))),
    "depthwise": (
        lambda x, w: F.conv2d(x, w, padding=1, groups=3),
        normal((..., 3, 4, 4), (3, 1, 3, 3)),
    ),
    "any image": (F.conv2d, normal((2, 2, ..., ...), (3, 2, 3, 3))),
    "groups": (lambda x, w: F.conv2d(x, w, groups=2), normal((..., 4, 4, 4), (6, 2, 3, 3))),
    "transposed": (
        lambda *xs: F.conv_transpose2d(*xs, 2, 1, (1, 0), 2),
        normal((2, 4, ..., 3), (4, 3, 3, 2), (6,)),
    ),
    "3d": (F.conv3d, normal((..., 2, 3, 3, 4), (2, 2, 2, 2, 2))),
}

_IMAGES = normal((..., 2, 6, ...))
_TIED = lambda n: [torch.tensor(SPECIAL).round()[torch.randint(len(SPECIAL), (n, 2, 6, n))]]
WINDOWS = {
    "max": (lambda x: F.max_pool2d(x, 3, 2, 1), _IMAGES),
    "max places": (lambda x: F.max_pool2d(x, 2, 2, 1, 2, True, True)[1], _TIED),
    "max 3d": (lambda x: F.max_pool3d(x, 2), normal((2, 2, 4, 4, 3))),
    "adaptive max": (lambda x: F.adaptive_max_pool2d(x, (4, 2)), normal((..., 2, 6, 5))),
    "average": (lambda x: F.avg_pool2d(x, 3, 2, 1, True), normal((..., 2, 6, 5))),
    "average inside": (lambda x: F.avg_pool2d(x, (3, 2), 1, 1, False, False), _IMAGES),
    "divisor": (lambda x: F.avg_pool2d(x, 2, divisor_override=3), normal((..., 2, 4, 5))),
    "adaptive": (lambda x: F.adaptive_avg_pool2d(x, (4, 3)), _IMAGES),
    "nearest": (lambda x: F.interpolate(x, scale_factor=1.5), normal((..., 2, 6, 5))),
    "exact": (lambda x: F.interpolate(x, 4, mode="nearest-exact"), normal((2, 2, ...))),
    "bilinear": (lambda x: F.interpolate(x, (4, 9), mode="bilinear"), _IMAGES),
    "bicubic": (lambda x: F.interpolate(x, (8, 3), mode="bicubic", align_corners=True), _IMAGES),
}

FAMILIES = {
    "movement": MOVEMENT,
    "reductions": REDUCTIONS,
    "indexing": INDEXING,
    "matmuls": MATMULS,
    "convolutions": CONVOLUTIONS,
    "windows": WINDOWS,
}
