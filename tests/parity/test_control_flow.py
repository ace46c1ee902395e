"""`torch.cond`, `while_loop`, `scan`, `map` and `associative_scan`.

PyTorch's own take a second to call, and some of their derivatives are wrong. So most tests hold a
program against the Python that it stands for, and a few against the operators themselves.
"""

import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from parity.harness import (
    DEVICES,
    SLOW_DEVICES,
    assert_same,
    check_explanations,
    compiled_at_most,
    graph_breaks,
    layout,
    leaf,
    names_of,
    parity,
    raised,
)
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch.utils.checkpoint import checkpoint

import fulgurite


def _scan(step, carry, xs):
    ys = []
    for x in xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys)


def _while_loop(goes_on, step, carries):
    while goes_on(*carries):
        carries = step(*carries)
    return carries


OPERATORS = SimpleNamespace(cond=torch.cond, scan=scan, while_loop=while_loop, map=map_rows)
PYTHON = SimpleNamespace(
    cond=lambda pred, first, second, operands: (first if pred else second)(*operands),
    scan=_scan,
    while_loop=_while_loop,
    map=lambda function, xs, *others: torch.stack([function(x, *others) for x in xs]),
)


def branch(ops, x, w, v):
    return ops.cond(x.sum() > 0, lambda x: (x @ w).sin() * 2, lambda x: (x * v).cos(), (x,))


def recurrence(ops, x, w, v):
    def step(h, row):
        h = torch.tanh(F.linear(h, w) + row * v)
        return h, h * 2

    h, ys = ops.scan(step, torch.ones_like(x[0]), x)
    return ys + h


def wide(ops, x, w, v):
    """Its weights are large beside a row, so their gradients are taken after the loop."""
    a, b, c = (w.repeat(4, 4) * k for k in (0.1, 0.2, -0.1))

    def step(h, row):
        h = (F.linear(h, a) + row @ b.t() + h @ c).tanh()
        return h, h.clone()

    rows = (x * v).repeat(1, 1, 4)
    return ops.scan(step, rows[0] * 1, rows)[1]


def counted(ops, x, w, v, trips=3):
    start = x.new_zeros((), dtype=torch.int64)
    count, y = ops.while_loop(
        lambda i, y: i < trips, lambda i, y: (i + 1, (y @ w + v).tanh()), (start, x)
    )
    return y * (count + 1)


def mapped(ops, x, w, v):
    return ops.map(lambda row, w: (row @ w).sigmoid(), x, w) * v


def nested(ops, x, w, v):
    def step(h, row):
        h = ops.cond(row.sum() > 0, lambda h: (h @ w).tanh(), lambda h: h * v + row, (h,))
        return ops.scan(lambda y, q: (y.sin() * q, y * 2), h, w)[0], h + 1

    h, ys = ops.scan(step, x[0] * 1, x)
    return ys + h


def loop_in_a_branch(ops, x, w, v):
    return ops.cond(x.sum() > 0, lambda x: counted(ops, x, w, v), lambda x: x * 2, (x,))


def loops_in_turn(ops, x, w, v):
    """PyTorch itself cannot differentiate a `while_loop` in a `scan`."""

    def step(h, row):
        return counted(ops, h + row, w, v, trips=2) / 3, h * 2

    return ops.scan(step, x[0] * 1, counted(ops, x, w, v))[1]


def maximum_of_sines(ops, x, w, v):
    return ops.scan(lambda h, row: (h + row, (h @ w * v).sin().amax(-1)), x[0] * 1, x)[1]


class _Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return -grad


def custom_function(ops, x, w, v):
    return ops.cond(x.sum() > 0, lambda x: _Reversed.apply(x @ w), lambda x: x * v, (x,))


def checkpoint_inside(ops, x, w, v):
    def step(h, row):
        return checkpoint(lambda h: (h @ w).sin() @ w * v, h, use_reentrant=False) / 4, h + row

    return ops.scan(step, x[0] * 1, x)[1]


def without_grad_inside(ops, x, w, v):
    def first(x):
        with torch.no_grad():
            scale = (x @ w).abs()
        y = x * scale
        y[0] += v
        return y

    return ops.cond(x.sum() > 0, first, lambda x: x.detach() * v, (x,))


def affine(ops, x, w, v):
    def combine(left, right):
        return left[0] * right[0], left[1] * right[0] + right[1]

    return sum(associative_scan(combine, (x.sigmoid(), x * v), 0, True, "generic"))


def products(ops, x, w, v):
    return associative_scan(torch.matmul, x[:, :1] * w / 2, 0, combine_mode="generic")


PROGRAMS = {
    function.__name__: function
    for function in (
        *(
            branch,
            recurrence,
            wide,
            counted,
            mapped,
            nested,
            loop_in_a_branch,
            loops_in_turn,
            maximum_of_sines,
        ),
        *(custom_function, checkpoint_inside, without_grad_inside, affine, products),
    )
}


def inputs(device, length=5, sign=1):
    torch.manual_seed(0)
    x, w, v = (leaf(*shape, device=device) for shape in ((length, 3, 4), (4, 4), (4,)))
    return (x * x.sum().sign() * sign).detach().requires_grad_(), w, v


def derivatives(function, given, order=1):
    found = last = [function(*given)]
    for left in reversed(range(order)):
        loss = sum(y.square().sum() for y in last)
        last = torch.autograd.grad(loss, given, create_graph=left > 0, materialize_grads=True)
        found = [*found, *last]
    return [y.detach() for y in found]


def compiled(function, passes="default", check=False, **options):
    program = fulgurite.lower(lambda *given: function(OPERATORS, *given), **options)
    return program.run_passes(passes, check=check)


def assert_like_python(program, function, given, order=1):
    expected = derivatives(lambda *given: function(PYTHON, *given), given, order)
    torch.testing.assert_close(derivatives(program, given, order), expected, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("device", SLOW_DEVICES)
@names_of(PROGRAMS, "branch")
def test_values_and_gradients(name, device):
    program = compiled(PROGRAMS[name], check=device == "cpu", fallback=False)
    for sign in (1, -1):
        assert_like_python(program, PROGRAMS[name], inputs(device, sign=sign))
    assert program.explain().compilations == 1
    assert program.explain().kernels


@pytest.mark.parametrize("device", DEVICES[1:])
def test_branch_and_loop_on_a_device(device):
    program = compiled(loop_in_a_branch, fallback=False)
    assert_like_python(program, loop_in_a_branch, inputs(device))


@names_of({x: y for x, y in PROGRAMS.items() if y is not custom_function}, "branch")
def test_second_derivatives(name):
    program = compiled(PROGRAMS[name])
    assert_like_python(program, PROGRAMS[name], inputs("cpu"), order=2)
    check_explanations([program], fallback=name in ("counted", "loop_in_a_branch", "loops_in_turn"))


@names_of(PROGRAMS, "counted")
def test_symbolic_sizes(name):
    program = compiled(PROGRAMS[name], dynamic=True, fallback=False)
    for length in (5, 7):
        assert_like_python(program, PROGRAMS[name], inputs("cpu", length))
    assert program.explain().compilations == 1 + (name == "products")


@names_of({"recurrence": recurrence, "counted": counted, "nested": nested})
def test_under_a_budget(name):
    program = compiled(PROGRAMS[name], "default{budget=0.5}", fallback=False)
    assert_like_python(program, PROGRAMS[name], inputs("cpu"))
    assert sum(x.bytes for x in program.explain().saved) <= 256


@names_of({"recurrence": recurrence, "counted": counted})
def test_checkpoint_keeps_nothing_of_a_loop(name):
    def model(ops, *given):
        return checkpoint(PROGRAMS[name], ops, *given, use_reentrant=False)

    program = compiled(model, fallback=False)
    assert_like_python(program, model, inputs("cpu"))
    (node,) = fulgurite.ops(program.graphs[0].executable.module, "torch.attach")
    assert len(node.argument("saved")) == 3


@names_of({x: y for x, y in PROGRAMS.items() if y is not custom_function})
def test_batched_gradients(name):
    def jacobian(function):
        y = function(*(given := inputs("cpu")))
        rows = torch.randn(3, *y.shape)
        return torch.autograd.grad(y, given, rows, is_grads_batched=True, materialize_grads=True)[0]

    expected = jacobian(lambda *given: PROGRAMS[name](PYTHON, *given))
    assert_same(jacobian(compiled(PROGRAMS[name])), expected)


def test_gradients_of_weights_follow_the_loop():
    program = compiled(wide, "autodiff,decompose")
    assert_like_python(program, wide, inputs("cpu"))
    matmuls = fulgurite.ops(program.graphs[0].executable.module, "mm", direction="backward")
    assert [op.arguments[1].shape[0] for op in matmuls if op.values[0].shape == (16, 16)] == [
        15
    ] * 3


def test_while_loop_without_a_trip_gives_a_copy():
    program = fulgurite.lower(
        lambda x, w: while_loop(lambda y: y.sum() > 1e9, lambda y: (y @ w,), (x,))[0],
        fallback=False,
    ).run_passes("default")
    x, w, _ = inputs("cpu")
    y = program(x, w)
    assert torch.equal(y, x) and y.data_ptr() != x.data_ptr()
    assert_same(torch.autograd.grad(y.sum(), (x, w)), (torch.ones_like(x), torch.zeros_like(w)))


@parity(devices=["cpu"])
def test_parameter_of_the_untaken_branch_gets_zeros(compile, device):
    first, second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)

    def model(x):
        y, z = torch.cond(
            x.sum() > 0,
            lambda x: (first(x).t(), x.detach() + 1),
            lambda x: (second(x).t(), x * 2),
            (x,),
        )
        return y, z

    y, z = compile(model)(torch.ones(3, 4))
    y.sum().backward()
    return y, z, layout(y), [p.grad for p in (*first.parameters(), *second.parameters())]


@parity(devices=["cpu"])
def test_op_fails_only_in_the_branch_that_is_taken(compile, device):
    def look_up(x, index, flag):
        return torch.cond(flag, lambda x: x[index] + 1, lambda x: x[:2] * 2, (x,))

    program, given = compile(look_up), (torch.arange(4.0), torch.tensor([1, 9]))
    return program(*given, torch.tensor(0)), raised(lambda: program(*given, torch.tensor(1)))


@pytest.mark.sweep
@parity(devices=["cpu"])
def test_unused_result_still_fails(compile, device):
    def model(x, index):
        return scan(lambda h, row: (h + row, row[index]), x[0] * 1, x)[0]

    program = compile(model)
    return [raised(lambda n=n: program(torch.ones(3, 4), torch.tensor([n]))) for n in (1, 9)]


@pytest.mark.sweep
@parity(devices=["cpu"])
def test_scan_of_a_tree_along_another_dimension(compile, device):
    def model(x, w):
        def step(state, row):
            h = (state["h"] * w + row[0]).tanh()
            return {"h": h, "n": state["n"] + 1}, (h + row[1], h * 2)

        start = {"h": x[:, 0] * 1, "n": torch.zeros(3)}
        return scan(step, start, (x, x.cos()), dim=1, reverse=True)

    x, w = leaf(3, 5, 4, device=device), leaf(4, device=device)
    state, (y, z) = compile(model)(x, w)
    return state, y, z, layout(y), torch.autograd.grad(y.sum() + state["h"].sum(), (x, w))


@pytest.mark.sweep
def test_changing_float_and_autocast_in_a_branch():
    def model(ops, x, w, scale):
        with torch.autocast("cpu"):
            return ops.cond(x.sum() > 0, lambda x: (x @ w) * scale, lambda x: x @ w, (x,))

    program, (x, w, _) = compiled(model, fallback=False), inputs("cpu")
    for scale in (0.5, 1.5, 2.5):
        results = program(x, w, scale), model(PYTHON, x, w, scale)
        assert_same(*([y, torch.autograd.grad(y.sum(), x)[0].bfloat16()] for y in results))


@pytest.mark.sweep
@parity(devices=["cpu"], rejects=True)
def test_associative_scan_that_stays_plain_ops(compile, device):
    def count(a, b):
        calls.append(None)
        return a + b

    def model(combine, x):
        return associative_scan(combine, x, 0, combine_mode="generic")

    calls, x = [], torch.arange(8).view(4, 2)
    kinds = count, lambda a, b: a + b / 2, lambda a, b: b
    return [compile(model)(combine, x) for combine in kinds], len(calls)


@pytest.mark.parametrize("is_step", [False, True])
@parity(devices=["cpu"])
def test_gradient_of_an_associative_scan_inside_the_program(compile, device, is_step):
    def model(x):
        y = associative_scan(lambda a, b: a + b + a * b, x.sin(), 0, combine_mode="generic").sum()
        return y.backward() if is_step else torch.autograd.grad(y, x, create_graph=True)

    program = compile(model)
    return program(x := leaf(3, 2, device=device)), x.grad, graph_breaks(program)


@pytest.mark.sweep
@parity(devices=["cpu"])
def test_changing_float_in_an_associative_scan(compile, device):
    def model(x, k):
        return associative_scan(lambda a, b: a + b + k * a * b, x * k, 0, combine_mode="generic")

    program, x = compile(model), leaf(5, 3, device=device)
    results = [program(x, k) for k in (0.5, 0.25, 0.125)]
    return results, [torch.autograd.grad(y.sum(), x) for y in results], compiled_at_most(program, 2)


@pytest.mark.sweep
@parity(devices=["cpu"])
def test_predicate_of_sizes_is_a_plain_call(compile, device):
    def model(x, w, v):
        return torch.cond(x.shape[0] > 5, lambda x: x @ w, lambda x: x * v, (x,))

    program, found = compile(model, dynamic=True), []
    for length in (5, 7):
        given = inputs(device, length)
        found.append(torch.autograd.grad(program(*given).sum(), given, allow_unused=True))
    return found


@pytest.mark.parametrize("device", SLOW_DEVICES)
@pytest.mark.parametrize("kind", ["scan", pytest.param("cond", marks=pytest.mark.sweep)])
def test_backward_has_the_mask_of_forward(kind, device):
    def model(x):
        if kind == "cond":
            return torch.cond(x.sum() > 0, lambda x: F.dropout(x * 1), torch.sin, (x,))
        return scan(lambda h, row: (h + 1, F.dropout(row * 1)), x[0] * 1, x)[1]

    program = fulgurite.lower(model, fallback=False).run_passes("default", check=device == "cpu")
    x = torch.ones(4, 256, device=device, requires_grad=True)
    for create_graph in (False, True)[: 1 + (device == "cpu")]:
        y = program(x)
        assert 0.4 < (y == 0).float().mean() < 0.6 and not torch.equal(y[0], y[1])
        assert torch.equal(torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0], y)


@pytest.mark.parametrize("device", SLOW_DEVICES)
@pytest.mark.sweep
def test_checkpoint_around_a_random_loop_keeps_its_masks(device):
    def loop(x):
        carries = torch.tensor(0), x
        return (
            while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, F.dropout(y * 1)), carries)[1] * 1
        )

    program = fulgurite.lower(lambda x: checkpoint(loop, x, use_reentrant=False), fallback=False)
    x = torch.ones(256, device=device, requires_grad=True)
    y = program.run_passes("default")(x)
    assert y.any() and torch.equal(torch.autograd.grad(y.sum(), x)[0], y)


def _writes(x):
    torch.cond(x.sum() > 0, lambda x: x.add_(1) * 2, torch.sin, (x,))
    return x * 1


REFUSED = {
    "writes": (_writes, "writes to a tensor from outside"),
    "sizes": (
        lambda x: torch.cond(x.sum() > 0, lambda x: x[:1] * 1, torch.sin, (x,)),
        "differ in a size",
    ),
    "item": (
        lambda x: torch.cond(x.sum() > 0, lambda x: x * x.sum().item(), torch.sin, (x,)),
        "needs the data",
    ),
    "number": (
        lambda x: while_loop(lambda i, x: i < 2, lambda i, x: (i + 1, x * 2), (0, x))[1],
        "carries a Python number",
    ),
}


@names_of(REFUSED, "sizes")
def test_refusals(name):
    function, reason = REFUSED[name]
    program = fulgurite.lower(lambda x: function(x.sin()).cos()).run_passes("default")
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if raised(lambda: function(torch.ones(3))):  # Torch 2.10 allows no writes.
            assert raised(lambda: program(torch.ones(3)))
            return
        assert_same(program(torch.ones(3)), function(torch.ones(3).sin()).cos())
    assert any(reason in key for key in program.explain().fallbacks)
    assert sum(graph.executable is not None for graph in program.graphs) >= 2


@pytest.mark.parametrize(
    "shape",
    [(6, 1 << 15), *(pytest.param((n, 3), marks=pytest.mark.sweep) for n in (1, 2, 3, 8, 13))],
)
@parity(devices=["cpu"])
def test_associative_scan_gives_grad_only_where_it_flows(compile, device, shape):
    def model(a, b):
        def combine(left, right):
            return left[0] + right[0], torch.logaddexp(left[1] + right[0], right[1])

        return associative_scan(combine, (a, b), 1, combine_mode="generic")

    a, b = torch.rand(shape[::-1]), leaf(*shape[::-1], device=device)
    first, second = compile(model)(a, b)
    return first, second, second.stride(), torch.autograd.grad(second.square().sum(), b)


@pytest.mark.cuda
@pytest.mark.sweep
def test_pointwise_associative_scan():
    program = fulgurite.lower(lambda x: associative_scan(torch.mul, x, 0), fallback=False)
    given = [leaf(5, 8, device="cuda")]
    found = derivatives(program.run_passes("default"), given)
    assert_same(found, derivatives(lambda x: x.cumprod(0), given))


@pytest.mark.sweep
def test_gradient_inside_the_program():
    def penalty(ops, x, w, v):
        return torch.autograd.grad(recurrence(ops, x, w, v).sum(), x, create_graph=True)[0]

    assert_like_python(compiled(penalty, fallback=False), penalty, inputs("cpu"))


@pytest.mark.sweep
@parity(devices=["cpu"])
def test_vmap_around_a_branch(compile, device):
    program = compile(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))
    return torch.vmap(program)(torch.randn(6, 3))


@pytest.mark.sweep
@parity(devices=["cpu"])
def test_whole_step(compile, device):
    x, *weights = inputs(device)
    optimizer = torch.optim.SGD(weights, 0.01, momentum=0.9)

    def step(x):
        branch(OPERATORS, counted(OPERATORS, x, *weights), *weights).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    program = compile(step)
    for sign in (1, -1):
        program((x * sign).detach().requires_grad_())
    return weights, graph_breaks(program)


@pytest.mark.sweep
@parity(devices=["cpu"])
def test_branch_on_rows_that_the_data_selects(compile, device):
    def model(x, w, v):
        rows = x[0][x[0, :, 0] > 0]
        return branch(OPERATORS, rows, w, v).sum(0)

    program = compile(model)
    return derivatives(program, inputs(device)), graph_breaks(program)


@pytest.mark.sweep
def test_saved_and_measured(tmp_path):
    program, given = compiled(loops_in_turn, fallback=False), inputs("cpu")
    report = program.explain(measure=lambda: derivatives(program, given))
    assert max(call.runs for call in report.calls) >= 10
    program.save(tmp_path / "program")
    assert_like_python(fulgurite.load(tmp_path / "program"), loops_in_turn, given)


def test_attribute_that_is_written_behind_a_subgraph_is_read_anew():
    class State:
        def __init__(self):
            self.scale = 1

    def function(x):
        state.scale = state.scale + 1
        y = torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))
        state.scale = 5
        return y * state.scale

    state, x = State(), torch.ones(3)
    program = fulgurite.lower(function, fallback=False)
    assert torch.equal(program(x), x.sin() * 5) and state.scale == 5
