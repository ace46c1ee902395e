"""Generates programs and pipelines, and holds every stage of compilation to eager.

python tests/generated_programs.py [--examples N] [--seed N] [--device cuda] [--shrink]
"""

import argparse
import collections
import contextlib
import dataclasses
import gc
import math
import sys
import traceback
import warnings
from typing import NamedTuple
from unittest import mock

import hypothesis
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch.utils.checkpoint import checkpoint
from xdsl.passes import ModulePass

import fulgurite
from fulgurite.passes.memory import reuse
from fulgurite.pipelines import parse_pipeline
from fulgurite.runtime import pool

# Shapes in terms of two sizes that change between calls.
SHAPES = ("a, b", "b, a", "b,", "a, 1", "a, 3, b", "2, b", "", "a, b")
SIZES = ((3, 4), (5, 2), (2, 11), (12, 70), (1, 4), (4, 1), (0, 3), (130, 300))
SIZES += ((64, 10), (37, 9), (3, 67))
DTYPES = (torch.float32,) * 5 + (torch.float64,) * 2 + (torch.int64, torch.bool, torch.bfloat16)

# In these, x and y are tensors, s is a scalar, and d and e are dimensions of x.
EXPRESSIONS = (
    *("{x}.sin()", "{x}.tanh()", "-{x}", "{x}.abs()", "{x}.relu()", "{x}.sigmoid()", "F.gelu({x})"),
    *("{x} + {y}", "{x} - {y}", "{x} * {y}", "{x} / ({y} * {y} + 1)", "torch.maximum({x}, {y})"),
    *("{x} * {s}", "{x} + {s}", "{s} - {x}", "{x}.add({y}, alpha=n)", "{x}.clamp(max={s})"),
    *("{x} > {s}", "torch.where({x} > 0.1, {x}, {y})", "{x}.masked_fill({y} > 0.1, {s})"),
    *("{x}.sum({d})", "{x}.sum({d}, keepdim=True)", "{x}.mean({d}, keepdim=True)", "{x}.sum()"),
    *("{x}.amax({d}, keepdim=True)", "{x}.amin({d})", "{x}.sum(({d}, {e}))", "{x}.cumsum({d})"),
    *("{x}.softmax({d})", "{x}.log_softmax({d})", "F.layer_norm({x}, {x}.shape[-1:], eps=0.5)"),
    *(
        "{x}.transpose({d}, {e})",
        "{x}.transpose(-2, -1)",
        "{x}.reshape(-1)",
        "{x}.view(-1)",
        "{x}.flatten(1)",
    ),
    *("{x}.reshape({x}.shape[::-1])", "{x}.unsqueeze({d})", "{x}.select({d}, -1)", "{x}[1:]"),
    *("{x}[..., :-1]", "{x}[..., ::2]", "{x}[:n]", "{x}.expand(2, *{x}.shape)", "{x}.diagonal()"),
    *("{x}.chunk(2, {d})[-1]", "{x}.unflatten(-1, (2, -1))", "{x}.flip({d})", "{x}.tril()"),
    *("torch.cat([{x}, {y}], {d})", "torch.stack([{x}, {y}], {d})", "F.pad({x}, (1, 2))"),
    *(
        "{x}.detach()",
        "{x}.clone()",
        "{x}.contiguous()",
        "{x} @ {y}",
        "+{x}[torch.tensor([0, -1])]",
    ),
    *("{x}.float()", "{x}.double()", "{x}.bfloat16()", "{x} * {x}.shape[{d}]", "{x} * 1"),
    *("torch.zeros_like({x})", "checkpoint(cube, {x}, use_reentrant=False)", "Loud.apply({x})"),
    *("{x}.sin().amax({d})", "{x}.var({d}, correction=0)", "{x}.repeat_interleave(2, {d})"),
    *("F.linear({x}, {y})", "{x} @ {x}.mT", "convolve({x})", "undo_dropout({x})", "embed({x})"),
    *("attend({x}, torch.ge)", "attend({x}, torch.le)", "head_loss({x})", "logits({x})"),
)
WRITES = (
    *("{x}.add_({y})", "{x}.mul_({s})", "{x}.sub_(1)", "{x}.copy_({y})", "{x}.zero_()"),
    *("{x}.tanh_()", "{x}[0] = {s}", "{x}[..., 1:].mul_(2)", "{x}[-1] = {y}.sum()", "{x} += {y}"),
)
SCALARS = ("k", "n", "2", "0.5", "-1.5", "(k * 0.5)", "(n - 1)")
PASSES = ("canonicalize", "cse", "dce", "autodiff", "decompose", "fuse", "decompose,fuse,lower")
PASSES += ("schedule", "reuse", "autodiff,rematerialize", "autodiff,rematerialize{budget=0.6}")
PASSES += ("recover-attention", "chunk-loss")
# These two are for CUDA, unless they are told otherwise.
ON_THE_CPU = "autodiff,block-softmax{device=cpu widest=512},pad-products{device=cpu smallest=2}"
# Most of what Hypothesis draws is a near repeat of an earlier example, and is not run.
DRAWS_AN_EXAMPLE = 8
MAX_ROWS, MAX_ELEMENTS = 256, 1 << 20
EXTREMES = (0.0, -0.0, math.inf, -math.inf, math.nan, 1e30, -1e30, 1e-30)


class Loud(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad * ctx.saved_tensors[0]


def cube(x):
    return x * x * x


def attend(x, allows):
    x = x[:MAX_ROWS]
    rows, heads = torch.arange(len(x), device=x.device), x[None, None]
    return F.scaled_dot_product_attention(heads, heads, heads, allows(rows[:, None], rows))[0, 0]


def convolve(x):
    return F.conv1d(x[None], x[None, :, :1].expand(2, -1, 3).cos(), padding=1)[0]


def embed(x):
    return F.embedding(torch.arange(5, device=x.device) * 3 % len(x), x)


def scores(x):
    classes = torch.arange(1024 * x.shape[1], device=x.device).view(1024, -1)
    return F.linear(x[:MAX_ROWS], (classes % 7 - 3).to(x.dtype) / 8)


def head_loss(x):
    return F.cross_entropy(scores(x), torch.arange(len(x[:MAX_ROWS]), device=x.device))


def logits(x):
    return scores(x).log_softmax(1)[:, :5]


def undo_dropout(x):
    """Twice `x` whatever is drawn, if each use of the mask sees the same one."""
    mask = F.dropout(torch.ones_like(x), 0.5)
    return x * mask + (x * (2 - mask)).clone()


SCOPE = {"torch": torch, "F": F, "checkpoint": checkpoint}
SCOPE |= {f.__name__: f for f in (Loud, cube, attend, convolve, embed, head_loss, logits)}
SCOPE["undo_dropout"] = undo_dropout


class Input(NamedTuple):
    shape: str
    dtype: torch.dtype
    # "plain", "leaf" or "computed"
    history: str
    transposed: bool
    # "normal", "ties" or "extreme"
    values: str


class Call(NamedTuple):
    sizes: tuple[int, int]
    k: float
    n: int


class Example(NamedTuple):
    source: str
    inputs: list[Input]
    calls: list[Call]
    pipeline: str
    # Which outputs backward starts from, as bits.
    used: int


def shape_of(input, call):
    return eval(f"({input.shape})", dict(zip("ab", call.sizes, strict=True)))


def make_inputs(inputs, call, device):
    """The arguments, and the leaves that they come from."""
    generator, arguments, leaves = torch.Generator().manual_seed(0), [], []
    for each in inputs:
        shape = shape_of(each, call)
        x = torch.randn(shape[::-1] if each.transposed else shape, generator=generator)
        x = x if each.dtype.is_floating_point and each.values != "ties" else (x * 2).round()
        if each.values == "extreme" and each.dtype.is_floating_point:
            chosen = x.view(-1)[::5][: len(EXTREMES)]
            chosen.copy_(torch.tensor(EXTREMES)[: len(chosen)])
        x = x.to(device, each.dtype)
        x = x.permute(tuple(range(x.ndim))[::-1]).detach() if each.transposed else x
        if each.history != "plain" and each.dtype.is_floating_point:
            leaves.append(x.requires_grad_())
            x = x * 1 if each.history == "computed" else x
        arguments.append(x)
    return arguments, leaves


@st.composite
def examples(draw, expressions=EXPRESSIONS, sizes=SIZES, dtypes=DTYPES, writes=WRITES):
    random = draw(st.randoms(use_true_random=False))
    histories = ("plain", "leaf", "computed")
    values = ("normal",) * 10 + ("ties", "extreme")
    inputs = [
        Input(*map(random.choice, (SHAPES, dtypes, histories, (False,) * 4 + (True,), values)))
        for _ in range(random.randint(1, 3))
    ]
    first = Call(random.choice(sizes[:4] * 4 + sizes), 0.75, 2)
    second = Call(random.choice(sizes), random.choice((0.75, -2.5, 1.0)), random.choice((2, 3, 1)))
    chance = lambda percent: random.randrange(100) >= 100 - percent
    names = [f"v{at}" for at in range(len(inputs))]
    head, lines = f"def program({', '.join(names)}, k, n):", []
    for _ in range(draw(st.integers(1, 14))):
        is_write = chance(20)
        statement = random.choice(writes if is_write else expressions).format(
            x=random.choice(names + names[-2:] * 2),
            y=random.choice(names),
            s=random.choice(SCALARS),
            d=random.choice((0, -1, -1, 1)),
            e=random.choice((0, -1)),
        )
        statement = statement if is_write else f"v{len(names)} = {statement}"
        statement = f"with torch.no_grad(): {statement}" if chance(10) else statement
        # A few statements that eager refuses stay, since the error has to be the same too.
        longer = [*lines, statement]
        if any(is_huge(head, longer, inputs, call) for call in (first, second)):
            continue
        if runs(head, longer, inputs, first) or chance(1):
            lines.append(statement)
            names += [] if is_write else [f"v{len(names)}"]
    returned = dict.fromkeys(
        [names[-1], *random.sample(names, random.randint(0, min(2, len(names))))]
    )
    source = "\n    ".join([head, *lines, f"return {', '.join(returned)},"])
    shuffled = ",".join(random.choices(PASSES, k=random.randint(1, 9)))
    pipeline = random.choice(
        ("default", "default{budget=0.5}", f"{ON_THE_CPU},default", shuffled, f"{shuffled},default")
    )
    calls = [first, second] if chance(40) else [first]
    return Example(source, inputs, calls, pipeline, random.randint(1, 7))


def define(source):
    scope = dict(SCOPE)
    exec(source, scope)
    return scope["program"]


def is_huge(head, lines, inputs, call):
    """Whether broadcasts have multiplied the sizes. It computes nothing to find that out."""
    if math.prod(call.sizes) < 1000:
        return False
    with contextlib.suppress(Exception):
        arguments = [torch.empty(shape_of(x, call), dtype=x.dtype, device="meta") for x in inputs]
        values = define("\n    ".join([head, *lines, "return locals()"]))(
            *arguments, call.k, call.n
        )
        return any(x.numel() > MAX_ELEMENTS for x in values.values() if torch.is_tensor(x))
    return False


def runs(head, lines, inputs, call):
    arguments, _ = make_inputs(inputs, call, "cpu")
    try:
        define("\n    ".join([head, *lines]))(*arguments, call.k, call.n)
    except Exception:  # noqa: BLE001
        return False
    return True


def observe(function, example, call, device):
    """All that a caller can see, by name."""
    arguments, leaves = make_inputs(example.inputs, call, device)
    versions = [x._version for x in arguments]
    try:
        outputs = function(*arguments, call.k, call.n)
    except Exception as error:  # noqa: BLE001
        builtin = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        return {"error": builtin, "inputs": [x.detach() for x in arguments]}, error
    tensors = [*outputs, *arguments]
    memory = [x.untyped_storage().data_ptr() if x.numel() else None for x in tensors]
    seen = {
        "error": None,
        "tensors": [x.detach().clone() for x in tensors],
        "requires_grad": [x.requires_grad for x in tensors],
        "strides": [
            [s for n, s in zip(x.shape, x.stride(), strict=True) if n > 1]
            for x in outputs
            if x.numel()
        ],
        ".grad": [x.grad if x.grad is None else x.grad.clone() for x in leaves],
        "shared memory": [memory.index(each) for each in memory],
        "written": [x._version != before for x, before in zip(arguments, versions, strict=True)],
    }
    ends = [y for at, y in enumerate(tensors) if y.requires_grad and example.used >> at % 3 & 1]
    generator = torch.Generator().manual_seed(1)
    cotangents = [torch.randn(y.shape, generator=generator).to(device, y.dtype) for y in ends]
    try:
        if ends and leaves:
            seen["gradients"] = torch.autograd.grad(ends, leaves, cotangents, allow_unused=True)
    except RuntimeError as error:
        return seen | {"error": "in backward"}, error
    return seen, None


def assert_same(got, want, tolerance, where):
    if isinstance(want, torch.Tensor) and isinstance(got, torch.Tensor):
        finite = want.double().abs().nan_to_num(0, 0, 0)
        scale = max(finite.max().item(), 1) if want.numel() else 1
        bounds = {"rtol": tolerance, "atol": tolerance * scale} if want.is_floating_point() else {}
        torch.testing.assert_close(
            got, want, equal_nan=True, msg=lambda m: f"{where}: {m}", **bounds
        )
    elif isinstance(want, list | tuple):
        for at, pair in enumerate(zip(got, want, strict=True)):
            assert_same(*pair, tolerance, f"{where}[{at}]")
    else:
        assert type(got) is type(want) and got == want, f"{where} is {got}, eager has {want}"


@dataclasses.dataclass(frozen=True)
class Snapshot(ModulePass):
    name = "snapshot"
    keeps_values = True

    after: str
    stages: dict

    def apply(self, ctx, op):
        # Most passes leave a small program as it is, and printing is slow.
        state = [(each, *each.operands, *each.attributes.items()) for each in op.walk()]
        if state != self.stages.get("last"):
            self.stages.setdefault(op, {}).setdefault(fulgurite.format_module(op), self.after)
        self.stages["last"] = state


class BudgetTooSmall(Exception):
    pass


def check(example, device="cpu"):
    """Raises unless every stage agrees with eager. Returns how the program ran."""
    # Small tensors, too, come from the pool and are overwritten.
    with mock.patch.object(pool, "SMALLEST_BYTES", 1), mock.patch.object(reuse, "MIN_BYTES", 1):
        try:
            return check_stages(example, device)
        except BudgetTooSmall:
            return "the budget cannot be met"


def check_stages(example, device):
    torch._dynamo.reset()
    function, stages = define(example.source), {}
    pipeline = [Snapshot("capture", stages)]
    for each in parse_pipeline(example.pipeline):
        pipeline += [each, Snapshot(each.name, stages)]
    program = fulgurite.lower(function).run_passes(pipeline)
    for call in example.calls:
        want, known = observe(function, example, call, device)[0], len(program.graphs)
        compare(program, example, call, device, want, "all passes")
        for graph in program.graphs[known:]:
            final = graph.executable
            for text, stage in stages[final.module].items() if final else ():
                module = fulgurite.parse_module(text)
                # The module may gain assumptions that PyTorch's shape functions ask for.
                pair = (x[x.index("func.func") :] for x in (fulgurite.format_module(module), text))
                for new, old in zip(*map(str.splitlines, pair), strict=True):
                    assert new == old, f"after {stage}: the text changes to {new} from {old}"
                graph.executable = fulgurite.Executable(module)
                compare(program, example, call, device, want, stage)
            graph.executable = final
    return how_it_ran(program)


def compare(program, example, call, device, want, stage):
    got, error = observe(program, example, call, device)
    if "the least possible is" in str(error):
        raise BudgetTooSmall
    # A graph that writes to an input saves its own copy, which a later graph does not overwrite.
    is_spared = (want["error"], got["error"]) == ("in backward", None) and any(got["written"])
    if is_spared and program.explain().graph_breaks:
        got["error"] = want["error"]
    if got["error"] != want["error"]:
        message = f"after {stage}: raises {got['error']}, eager raises {want['error']}: {error}"
        raise AssertionError(message) from error
    is_half = "bfloat16" in f"{example.source}{example.inputs}"
    # A NaN of eager's that comes from a masked term may be a finite gradient here.
    is_extreme = any(each.values == "extreme" for each in example.inputs)
    for name in want.keys() - {"gradients", ".grad"} if is_extreme else want:
        assert_same(got[name], want[name], 5e-2 if is_half else 2e-4, f"after {stage}: {name}")


def how_it_ran(program):
    in_eager = [what for what in program.explain().fallbacks if " in eager: " in what]
    return in_eager[0].split(": ")[1][:70] if in_eager else "compiled"


def search(count, seed, test, phases, **choices):
    settings = hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=phases,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    with warnings.catch_warnings(action="ignore"):
        hypothesis.seed(seed)(settings(hypothesis.given(examples(**choices))(lambda x: test(x))))()


def for_examples(count, seed, test, **choices):
    drawn = []
    search(DRAWS_AN_EXAMPLE * count, seed, drawn.append, [hypothesis.Phase.generate], **choices)
    distinct = {tuple(example.source.split("\n")[:3]): example for example in drawn}
    with warnings.catch_warnings(action="ignore"):
        # Outside of Hypothesis, since Dynamo reads the whole stack for each guard.
        for example in list(distinct.values())[-count:]:
            test(example)


def shrunk(wrong, count, seed, test, **choices):
    """The simplest example that Hypothesis finds, from one of `for_examples` that fails `test`."""
    failing = []

    def from_then_on(example):
        if failing or example == wrong:
            try:
                test(example)
            except Exception:
                failing.append(example)
                raise

    with contextlib.suppress(Exception):
        search(
            DRAWS_AN_EXAMPLE * count,
            seed,
            from_then_on,
            [hypothesis.Phase.generate, hypothesis.Phase.shrink],
            **choices,
        )
    return failing[-1]


def main(description=__doc__, count=20000, **choices):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--examples", type=int, default=count)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shrink", action="store_true", help="simplify each wrong program")
    options, outcomes = parser.parse_args(), collections.Counter()

    def report(example):
        try:
            outcomes[check(example, options.device)] += 1
        except Exception as error:  # noqa: BLE001
            outcomes["WRONG"] += 1
            place = traceback.extract_tb((error.__cause__ or error).__traceback__)[-1]
            message = " ".join(str(error).split())[:300]
            if options.shrink:
                again = lambda each: check(each, options.device)
                example = shrunk(example, options.examples, options.seed, again, **choices)
            print(f"WRONG in {place.name}: {message}\n{example!r}\n{example.source}\n", flush=True)
        if outcomes.total() % 100 == 0:
            print(f"{outcomes.total()} examples run, {outcomes['compiled']} compiled", flush=True)

    # Dynamo collects garbage after each compilation, and need not walk all of torch for it.
    gc.freeze()
    for_examples(options.examples, options.seed, report, **choices)
    for outcome, count in outcomes.most_common():
        print(count, outcome)
    return 1 if outcomes["WRONG"] else 0


if __name__ == "__main__":
    sys.exit(main())
