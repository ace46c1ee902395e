"""Loops over time steps: what `batch-steps` and `merge-sums` take out of them."""

import pytest
import torch
import torch.nn.functional as F
from parity.harness import DEVICES, SLOW_DEVICES
from passes.stepping import assert_close, compile, gradients
from torch import nn
from torch._higher_order_ops import associative_scan, scan
from torch.utils.checkpoint import checkpoint

import fulgurite

STEPS = 7


def count(program, name):
    """In what runs. The reference keeps the ops that were there before `autodiff`."""
    module = program.graphs[-1].ir
    parts = (part for part in module.ops if "torch.reference" not in part.attributes)
    return sum(op.name == name for part in parts for op in part.walk())


def leaves(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def check(function, inputs, pipeline="default", **options):
    program = compile(function, pipeline, fallback=False, **options)
    got, want = program(*inputs), function(*inputs)
    assert_close(got, want)
    assert got.stride() == want.stride()
    assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (got, want)))
    return program


def selective_scan(a, b, c):
    h, ys = a.new_zeros(a[:, :, 0].shape), []
    for t in range(a.shape[2]):
        h = a[:, :, t].sigmoid() * h + b[:, :, t]
        ys.append((h @ c[:, t, :, None])[:, :, 0])
    return torch.stack(ys, -1)


def written_in_place(gate, x):
    h, out = x.new_zeros(x[:, 0].shape), torch.zeros_like(x)
    for t in range(x.shape[1]):
        z = gate[:, t].sigmoid()
        out[:, t] = h = (1 - z) * h + z * x[:, t]
    return out


def discounted(rewards):
    total, returns = 0, []
    for reward in reversed(rewards.unbind()):
        returns.insert(0, total := reward + 0.9 * total)
    return torch.stack(returns)


def last_state(decay, x):
    h = x[0]
    for step in x[1:]:
        h = torch.addcmul(step, h, decay)
    return h * 1


SELECTIVE = (2, 3, STEPS, 4), (2, 3, STEPS, 4), (2, STEPS, 4)
LINEAR = {
    "selective": (selective_scan, SELECTIVE),
    "in place": (written_in_place, [(2, STEPS, 3)] * 2),
    "discounted": (discounted, [(STEPS,)]),
    "last state": (last_state, [(3,), (STEPS, 2, 3)]),
}


@pytest.mark.parametrize(("function", "shapes"), LINEAR.values(), ids=LINEAR)
def test_linear_recurrence_becomes_a_scan(function, shapes):
    pipeline = "default" if function is selective_scan else "canonicalize,batch-steps,autodiff"
    program = check(function, leaves(*shapes), pipeline)
    assert count(program, "prim.linear_scan") >= 2
    assert not count(program, "torch.aten.bmm.default")


def test_scan_of_halves_is_as_accurate_as_the_loop():
    inputs = leaves(*[(2, 9, 3)] * 2, dtype=torch.bfloat16)
    program = compile(written_in_place, "batch-steps", fallback=False)
    exact = written_in_place(*(x.double() for x in inputs))
    got, want = program(*inputs), written_in_place(*inputs)
    assert got.dtype == want.dtype and count(program, "prim.linear_scan") == 1
    assert (got - exact).norm() <= 1.5 * (want - exact).norm()


@pytest.mark.sweep
def test_scan_has_second_derivatives_and_passes_the_check():
    inputs = leaves(*SELECTIVE)

    def second(function):
        (slope, *_) = torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), inputs)

    assert_close(second(compile(selective_scan)), second(selective_scan))
    program = fulgurite.lower(selective_scan, inputs).run_passes("default", check=True)
    assert count(program, "prim.linear_scan")


def states_and_last(a, b):
    h, states = b.new_zeros(b.shape[1:]), []
    for factor, term in zip(a, b, strict=True):
        states.append(h := factor * h + term)
    return torch.stack(states), h


def test_caller_may_hook_the_last_state_and_overwrite_the_stack():
    inputs, program = leaves((STEPS, 3), (STEPS, 3)), compile(states_and_last, fallback=False)

    def run(function):
        states, last = function(*inputs)
        return torch.autograd.grad(states.mul_(2).sin().sum(), [*inputs, last])

    assert_close(run(program), run(states_and_last))
    assert count(program, "prim.linear_scan")


def test_output_of_an_early_step_is_not_reached_by_later_ones():
    def early_and_late(x, weight):
        ys = [F.linear(step, weight) for step in x]
        return ys[0].sin(), torch.stack(ys[1:]).cos()

    x, weight = leaves((STEPS, 2, 3), (3, 3))
    x.data[-1] = torch.nan
    (got,) = torch.autograd.grad(compile(early_and_late, "batch-steps")(x, weight)[0].sum(), weight)
    assert_close(got, torch.autograd.grad(early_and_late(x, weight)[0].sum(), weight)[0])


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inputs, self.hidden = nn.Linear(16, 16), nn.Linear(16, 16)
        self.head = nn.Linear(16, 24)

    def forward(self, x):
        h, ys = x.new_zeros(len(x), 16), []
        for t in range(x.shape[1]):
            h = (self.inputs(x[:, t]) + self.hidden(h)).tanh()
            ys.append(self.head(h).tanh())
        return torch.stack(ys, 1)


@pytest.mark.parametrize("device", DEVICES)
def test_only_the_matmul_on_the_carry_stays_in_the_loop(device):
    model, (x,) = Decoder().to(device), leaves((2, 9, 16), device=device)
    program = compile(model, fallback=False)
    assert_close(
        *(gradients(lambda x, f=f: f(x), x, leaves=model.parameters()) for f in (program, model))
    )
    # One a step in each direction, and three for each layer that is not in the loop.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        gradients(program, x)
    calls = [event for event in profile.events() if event.name in ("aten::mm", "aten::addmm")]
    assert len(calls) == 9 + 8 + 1 + 2 * 3


def test_slices_with_gaps_overlaps_and_repeats_are_joined():
    def read(x):
        parts = [x[:, t] * t for t in (1, 2, 2, 4, -1)] + [
            x[:, t : t + 2].sum(1) for t in (5, 6, 8)
        ]
        return sum(part.sin() for part in parts)

    program = check(read, leaves((3, 12)), "autodiff,merge-sums")
    assert count(program, "torch.aten.cat.default") == 1
    assert count(program, "torch.aten.select_backward.default") == 0
    assert count(program, "torch.aten.slice_backward.default") == 1


def combine(left, right):
    return left[0] * right[0], right[0] * left[1] + right[1]


def by_associative_scan(a, b, c):
    mode = "pointwise" if a.is_cuda else "generic"
    _, states = associative_scan(combine, (a.sigmoid(), b), 2, combine_mode=mode)
    return (states.transpose(1, 2) @ c[..., None]).sum(-1)


@pytest.mark.parametrize("device", SLOW_DEVICES)
def test_linear_associative_scan_takes_any_length(device):
    program = compile(by_associative_scan, fallback=False, dynamic=True)
    for steps in (11, 6):
        inputs = leaves((2, 3, steps, 4), (2, 3, steps, 4), (2, steps, 4), device=device)
        got, want = program(*inputs), selective_scan(*inputs).mT
        assert_close(got, want)
        assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (got, want)))
    assert len(program.graphs) == 1 and not count(program, "torch.aten.bmm.default")


def test_both_results_of_an_associative_scan_and_factors_without_grad():
    def function(b):
        a = torch.linspace(-1, 1, b.numel()).view_as(b)
        return torch.mul(*associative_scan(combine, (a, b), 0, True, "generic"))

    assert count(check(function, leaves((5, 3)), "inline,batch-steps"), "prim.linear_scan") == 2


@pytest.mark.one_torch
@pytest.mark.parametrize("reverse", [pytest.param(False, marks=pytest.mark.sweep), True])
def test_linear_scan_operator_loses_its_loop(reverse):
    def function(start, xs, decay):
        def step(h, x):
            new = h * (decay * x).sigmoid() + x
            return new, new * h

        last, ys = scan(step, start, xs, reverse=reverse)
        return ys + last

    program = check(function, leaves((3,), (4, 3), (3,)), "inline,batch-steps,autodiff")
    assert not count(program, "torch.scan")


def test_caller_may_overwrite_the_result_of_an_associative_scan():
    def function(a, b):
        return associative_scan(combine, (a, b), 0, combine_mode="generic")[1]

    inputs, program = leaves((5, 3), (5, 3)), compile(function, "batch-steps,autodiff")
    assert_close(
        *(torch.autograd.grad(f(*inputs).mul_(2).sum(), inputs) for f in (program, function))
    )
    assert count(program, "prim.linear_scan") == 2


@pytest.mark.parametrize("function", [selective_scan, by_associative_scan])
def test_scan_inside_a_checkpoint_saves_only_its_inputs(function):
    def checkpointed(*inputs):
        return checkpoint(function, *inputs, use_reentrant=False)

    program = check(checkpointed, leaves(*SELECTIVE), "inline,batch-steps,autodiff,rematerialize")
    assert count(program, "prim.linear_scan") == 3 and not program.explain().saved_bytes


@pytest.mark.sweep
def test_what_only_an_unused_result_of_a_scan_reads_gets_zeros():
    def function(xs, scale):
        return scan(lambda h, x: (h * 0.5 + x, h * scale), xs[0].clone(), xs)[0]

    check(function, leaves((4, 3), (3,)), "inline,batch-steps,autodiff")


@pytest.mark.sweep
def test_what_a_scan_only_compares_gets_zeros():
    def function(xs, gates):
        return scan(lambda h, x: (h * (x[1] > 0) + x[0], h + 1), xs[0].clone(), (xs, gates))[0]

    check(function, leaves((4, 3), (4, 3)), "inline,batch-steps,autodiff")


def test_infinity_in_a_step_without_a_gradient_stays_out_of_backward():
    def function(xs, weight):
        ys = [x @ weight for x in xs]
        return sum(ys[:-1]) * (ys[-1] > 0)

    xs, weight = leaves((STEPS, 2, 3), (3, 3))
    xs.data[-1, 0, 0] = torch.inf
    check(function, [xs, weight], "inline,batch-steps,autodiff")
