"""Generated programs with masks, numbers from data, control flow, long loops, hooks and backward.

python tests/generated_structures.py [--examples N] [--seed N] [--device cuda] [--shrink]
"""

import sys

import generated_programs as programs
import torch
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch.compiler import is_compiling

FROM_DATA = (
    *("{x}[{x} > 0.1]", "{x}[{y} > 0.1]", "{x}[{y}[..., 0] > 0.1]", "{x}[{x} > 9]"),
    *("({x} > 0.1).nonzero()", "{x}.masked_select({y} > 0.1)", "({x} > 0.1).sum(-1).unique()"),
    *("{x} * ({y} > 0.1).sum().item()", "{x}[: ({y} > 1.1).sum().item()]", "route({x})"),
    *("{x}[({y} > 1.1).sum() % 2]", "{x}[..., -({y} > 0.1).sum() % 3].sin()"),
    *("{x} + {y}.tanh().mean().item()", "{x}.repeat_interleave(({x} > 0.1).sum(-1) % 3, 0)"),
)
CONTROL_FLOW = (
    *("branch({x}, {y})", "branch({x}, {x})", "recur({x}, {y})", "recur({x}, {x}[0])"),
    *("each_row({x})", "halve({x})", "decay({x})", "layers({x})", "cell({x})"),
)
STATEMENTS = (
    *("{x}[{x} > 0.1] = {s}", "{x}[{y} > 0.1] *= 2", "{x}[{x} > 0.1] = {y}[{x} > 0.1]"),
    *("{x}.index_add_(0, ({y} > 0.1).nonzero()[:, 0], {y}[({y} > 0.1).nonzero()[:, 0]])",),
    *("{x}.register_hook(twice)", "{x}.register_hook(twice)", "{x}.retain_grad()"),
    *("{x}.sum().backward(retain_graph=True)", "{x}.square().sum().backward(retain_graph=True)"),
    *("{x}.grad.mul_({s})", "{x}.grad = None"),
)
CHOICES = {
    "expressions": programs.EXPRESSIONS + (FROM_DATA + CONTROL_FLOW) * 2,
    "writes": programs.WRITES + STATEMENTS,
    "dtypes": (torch.float32,) * 5 + (torch.float64,) * 3 + (torch.int64,),
}


def twice(grad):
    return None if grad is None else grad * 2


def route(x):
    out = torch.zeros_like(x)
    for sign in (1, -1):
        (rows,) = torch.where(sign * x[:, 0] > 0.1)
        out.index_add_(0, rows, (x[rows] @ contracting(x)).tanh() * sign)
    return out


# Python's own control flow is the oracle: PyTorch's operators compile themselves in eager.
def branch(x, y):
    is_taken, sides = (y > 0.1).sum() % 2 == 0, (lambda x: x.sin() * x, lambda x: x.cos() + 1)
    return torch.cond(is_taken, *sides, (x,)) if is_compiling() else sides[not is_taken](x)


def recur(xs, factor):
    def step(h, x):
        h = (h * factor.tanh().mean() + x).sin().contiguous()
        return h, h * 2

    xs = xs[:12].contiguous()
    h, ys = xs[0].cos(), []
    if is_compiling():
        return scan(step, h, xs)[1]
    for x in xs:
        h, y = step(h, x)
        ys.append(y)
    return torch.stack(ys)


def each_row(xs):
    body, xs = lambda x: x.sin() * x.cos().sum(), xs[:12].contiguous()
    return map_rows(body, xs) if is_compiling() else torch.stack([body(x) for x in xs])


def halve(x):
    goes_on, body = lambda count, _: count > 0, lambda count, x: (count - 1, x.sin() + x / 2)
    state = (x > 0.1).sum() % 4, x.contiguous() + 0.5
    if is_compiling():
        return while_loop(goes_on, body, state)[1]
    while goes_on(*state):
        state = body(*state)
    return state[1]


def decay(x):
    def combine(a, b):
        return a[0] * b[0], a[1] * b[0] + b[1]

    x = x[:12].contiguous()
    pairs = x.sigmoid(), x.sin()
    if is_compiling():
        return associative_scan(combine, pairs, 0, combine_mode="generic")[1]
    found = [(pairs[0][0], pairs[1][0])]
    for at in range(1, len(x)):
        found.append(combine(found[-1], (pairs[0][at], pairs[1][at])))
    return torch.stack([y for _, y in found])


def contracting(x):
    """A square matrix by which repeated products do not magnify their rounding errors."""
    return x.tanh().mT @ x.tanh() / (x.numel() + 1)


def layers(x):
    weight = contracting(x)
    for depth in range(6):
        x = x + (x @ weight.roll(depth, 0)).tanh() / 4
    return x


def cell(x):
    weight, h, outputs = contracting(x), x.cos(), []
    for step in range(6):
        h = (h @ weight + x.tanh() * step @ weight.mT).tanh()
        outputs.append(h.sum(-1))
    return torch.stack(outputs)


HELPERS = twice, route, branch, recur, each_row, halve, decay, layers, cell
programs.SCOPE |= {helper.__name__: helper for helper in HELPERS}

if __name__ == "__main__":
    sys.exit(programs.main(__doc__, 2000, **CHOICES))
