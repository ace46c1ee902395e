"""Generates programs and compositions of vjp, jvp and vmap, and holds them to `torch.func`.

python tests/generated_transforms.py [--examples N] [--seed N] [--device cuda]
"""

import argparse
import collections
import gc
import itertools
import random
import sys
import traceback
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fulgurite
from fulgurite.ir import functions
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import has_grad

SHAPES = ((3, 4), (4, 3), (4,), (3, 1), (3, 2, 4), (), (3, 4), (4, 4))
# In these, x and y are tensors, and d and e are dimensions of x.
EXPRESSIONS = (
    *("{x}.sin()", "{x}.tanh()", "-{x}", "{x}.abs()", "{x}.relu()", "{x}.sigmoid()", "F.gelu({x})"),
    *("F.silu({x})", "F.softplus({x})", "({x} * {x} + 1).rsqrt()", "{x}.square()", "F.elu({x})"),
    *("{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} / ({y} * {y} + 1)", "{x}.add({y}, alpha=3)"),
    *("{x} * 0.5", "2 - {x}", "{x}.clamp(max=0.3)", "torch.lerp({x}, {y}, 0.25)", "{x} * k"),
    *("torch.maximum({x}, {y} + 0.01)", "torch.atan2({x}, {y} * {y} + 1)", "{x}.add({y}, alpha=k)"),
    *("torch.where({x} > 0.1, {x}, {y})", "{x}.masked_fill({y} > 0.1, 2)", "{x} * ({y} > 0.2)"),
    *("{x}.sum({d})", "{x}.mean({d}, keepdim=True)", "{x}.sum()", "{x}.sum(({d}, {e}))"),
    *("{x}.amax({d}, keepdim=True)", "{x}.cumsum({d})", "{x}.var({d}, correction=0)"),
    *("{x}.softmax({d})", "{x}.log_softmax({d})", "{x}.logsumexp({d})", "{x}.max({d})[0]"),
    *("F.layer_norm({x}, {x}.shape[-1:], eps=0.5)", "({x} * {x} + 1).norm(dim={d})"),
    *("{x}.transpose({d}, {e})", "{x}.reshape(-1)", "{x}.reshape({x}.shape[::-1])", "{x}[1:]"),
    *("{x}.unsqueeze({d})", "{x}.select({d}, -1)", "{x}[..., ::2]", "{x}.expand(2, *{x}.shape)"),
    *("{x}.diagonal()", "{x}.chunk(2, {d})[-1]", "{x}.unbind({d})[0]", "{x}.flip({d})"),
    *("{x}.tril()", "{x}.roll(1, {d})", "{x}.repeat_interleave(2, {d})", "F.pad({x}, (1, 2))"),
    *("torch.cat([{x}, {y}], {d})", "torch.stack([{x}, {y}], {d})", "{x}.detach() * {y}"),
    *("{x} @ {y}", "F.linear({x}, {y})", "F.linear({x}, {y}, {y}[:, 0])", "{x} @ {x}.mT"),
    *("{x}[rows({x})]", "{x}.index_select(0, rows({x}))", "F.embedding(rows({x}), {x})"),
    *("{x}.gather({d}, {x}.argmax({d}, keepdim=True))", "{x}.index_add(0, rows({x})[:1], {x}[:1])"),
    *("{x}.sort({d}, stable=True)[0]", "convolve({x}, {y})", "pool({x})", "attend({x}, {y})"),
    *("F.cross_entropy({x}, {x}.argmin(1))", "F.mse_loss({x}, {y}.expand_as({x}))"),
    *("added_to({x}, {y})", "overwritten({x}, {y})", "torch.zeros_like({x}) + {y}"),
)


def rows(x):
    return torch.arange(3, device=x.device) * 2 % len(x)


def convolve(x, y):
    return F.conv1d(x[None], y[None, :, :1].expand(2, -1, 3).cos(), y[:2, 0], padding=1)[0]


def pool(x):
    return F.max_pool2d(x[None], 2, 1)[0] + F.avg_pool2d(x[None], 2, 1)[0]


def attend(x, y):
    q, kv = x[None, None], y[None, None]
    return F.scaled_dot_product_attention(q, kv, kv.sin(), is_causal=True)[0, 0]


def added_to(x, y):
    z = x + y
    z[..., :1].mul_(2)
    return z


def overwritten(x, y):
    z = x + y.sum()
    z[0] = y.mean()
    return z


SCOPE = {"torch": torch, "F": F}
SCOPE |= {f.__name__: f for f in (rows, convolve, pool, attend, added_to, overwritten)}


class Example(NamedTuple):
    source: str
    shapes: list[tuple[int, ...]]
    # From the innermost.
    transforms: list[str]
    is_symbolic: bool
    seed: int


def define(source):
    exec(source, scope := dict(SCOPE))
    return scope["program"]


def draw(seed):
    choices = random.Random(seed)
    shapes = [choices.choice(SHAPES) for _ in range(choices.randint(1, 3))]
    values = {f"v{at}": torch.ones(shape, dtype=torch.float64) for at, shape in enumerate(shapes)}
    lines, length = [f"def program({', '.join(values)}, k):"], choices.randint(2, 7)
    while len(lines) <= length:
        x, y = (choices.choice([*values, *[*values][-1:] * more]) for more in (3, 0))
        d, e = choices.choice((0, -1, -1, 1)), choices.choice((0, -1))
        expression = choices.choice(EXPRESSIONS).format(x=x, y=y, d=d, e=e)
        try:
            with warnings.catch_warnings(action="error"):
                value = eval(expression, SCOPE | values | {"k": 0.75})
        except (RuntimeError, IndexError, ValueError, TypeError, Warning):
            continue
        if 0 < value.numel() <= 200:
            lines.append(f"v{len(values)} = {expression}")
            values[f"v{len(values)}"] = value
    # The module takes the inputs that are read, in that order. No result is a view.
    lines.insert(1, "total = " + " + ".join(f"v{at}.sum()" for at in range(len(shapes))))
    lines.append(f"return {[*values][-1]}.sin(), {choices.choice([*values])} * total")
    transforms = choices.choices(("vjp", "jvp", "vmap"), k=choices.choice((1, 2, 2, 3, 3)))
    return Example("\n    ".join(lines), shapes, transforms, choices.random() < 0.25, seed)


def eager_vjp(function, count, wrt, outputs):
    def joint(*given):
        def of_some(*some):
            results = function(*_replaced(given[:count], wrt, some))
            return [results[at] for at in outputs], results

        _, pull, results = torch.func.vjp(of_some, *(given[at] for at in wrt), has_aux=True)
        return *results, *pull(list(given[count:]))

    return joint


def eager_jvp(function, count, wrt, outputs):
    def joint(*given):
        # A primal may not overlap itself.
        primals = tuple(given[at].clone() for at in wrt)
        of_some = lambda *some: function(*_replaced(given[:count], wrt, some))
        results, tangents = torch.func.jvp(of_some, primals, given[count:])
        return *results, *(tangents[at] for at in outputs)

    return joint


def _replaced(items, positions, new):
    return [dict(zip(positions, new, strict=True)).get(at, x) for at, x in enumerate(items)]


def transform(name, module, function, choices, is_symbolic):
    """Run the pass with random options. Gives it as text, and the same of the function."""
    main = functions.lookup(module, "main")
    types, count = main.body.block.arg_types, len(main.args)
    wrt = [at for at, type in enumerate(types) if has_grad(type)]
    outputs = [at for at, y in enumerate(functions.returned(main)) if has_grad(y.type)]
    if name == "vjp":
        text, function = name, eager_vjp(function, count, wrt, outputs)
    elif name == "jvp":
        wrt = sorted(choices.sample(wrt, choices.randint(1, len(wrt))))
        text = f"jvp{{wrt={','.join(map(str, wrt))}}}"
        function = eager_jvp(function, count, wrt, outputs)
    else:
        certain = choices.choice(wrt)
        dims = tuple(
            choices.randint(0, len(type.shape)) * choices.randint(0, 1)
            if at == certain or (at in wrt and choices.random() < 0.5)
            else None
            for at, type in enumerate(types)
        )
        size = "" if is_symbolic else f" size={choices.choice((1, 2, 3))}"
        text = f"vmap{{in-dims={','.join(map(str, dims)).lower()}{size}}}"
        function = torch.vmap(function, dims)
        if is_symbolic:
            hints = {x: ShapeEnv(module)[x] for x in functions.symbol_sources(main)}
            symbol = next(x for n in itertools.count() if (x := f"s{n}") not in hints)
            ShapeEnv(module).set_hints(hints | {symbol: 2})
    fulgurite.run_pipeline(module, text)
    return text, function


def capture(function, shapes, device, is_symbolic):
    """The module, and the function of the same arguments."""
    torch._dynamo.reset()
    inputs = [torch.ones(x, dtype=torch.float64, device=device, requires_grad=True) for x in shapes]
    module = fulgurite.lower(function, (*inputs, 0.75), dynamic=is_symbolic).ir

    def without_scalars(*given):
        return function(*(x for x in given if isinstance(x, torch.Tensor)), 0.75)

    return module, without_scalars


def arguments_for(module, seed):
    main, generator = functions.lookup(module, "main"), torch.Generator().manual_seed(seed)

    def example(type, stated):
        if not isinstance(type, fulgurite.TensorType):
            return ShapeEnv(module)[stated[functions.SYMBOL].data]
        shape = list(map(ShapeEnv(module).hint, type.shape))
        x = torch.randn(shape, dtype=type.dtype, generator=generator)
        return x.to(type.device).requires_grad_(type.grad)

    return list(map(example, main.body.block.arg_types, functions.argument_attributes(main)))


def check(example, device="cpu"):
    """Raises if the compiled composition differs from `torch.func`'s, also in its gradient."""
    choices, passes = random.Random(example.seed), []
    with warnings.catch_warnings(action="ignore"):
        module, function = capture(
            define(example.source), example.shapes, device, example.is_symbolic
        )
        for name in example.transforms:
            text, function = transform(name, module, function, choices, example.is_symbolic)
            passes.append(text)
        module = fulgurite.parse_module(fulgurite.format_module(module))
        given = arguments_for(module, example.seed)
        try:
            with sdpa_kernel(SDPBackend.MATH):
                want = _observe(function, given)
        except RuntimeError:  # Some of PyTorch's formulas overwrite what their own gradient needs.
            return "eager fails"
        fulgurite.run_pipeline(module, "default")
        got = _observe(fulgurite.Executable(module), given)
    message = lambda text: f"after {','.join(passes)}: {text}"
    torch.testing.assert_close(got, want, rtol=1e-7, atol=1e-7, msg=message)
    return "right"


def _observe(function, given):
    results = list(function(*given))
    total = sum(y.sin().sum() for y in results if y.requires_grad)
    leaves = [x for x in given if isinstance(x, torch.Tensor) and x.requires_grad]
    return results, torch.autograd.grad(total, leaves, materialize_grads=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--examples", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    options, outcomes = parser.parse_args(), collections.Counter()
    gc.freeze()
    for example in map(draw, range(options.seed, options.seed + options.examples)):
        try:
            outcomes[check(example, options.device)] += 1
        except Exception as error:  # noqa: BLE001
            outcomes["WRONG"] += 1
            place = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
            message = " ".join(str(error).split())[:400]
            print(
                f"WRONG in {place.name}: {message}\n{example[1:]}\n{example.source}\n", flush=True
            )
    print(*(f"{count} {outcome}" for outcome, count in outcomes.items()), sep="\n")
    return 1 if outcomes["WRONG"] else 0


if __name__ == "__main__":
    sys.exit(main())
