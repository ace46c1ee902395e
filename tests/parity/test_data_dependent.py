"""Sizes and numbers that depend on data, at 0, at 1 and beyond."""

import logging
import math

import pytest
import torch
import torch.nn.functional as F
from parity.harness import (
    SLOW_DEVICES,
    assert_same,
    compiled_at_most,
    graph_breaks,
    leaf,
    names_of,
    parity,
    raised,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

import fulgurite
from fulgurite.capture import formulas

ROWS = 6


def masks(device):
    """With 3, 0, 1 and all rows chosen."""
    rows = torch.arange(ROWS, device=device)
    return [rows % 2 == 0, rows < 0, rows == 4, rows >= 0]


def observe(f, device):
    """At each mask: the results, their strides and the gradient, or else the error."""
    seen = []
    for mask in masks(device):
        x = leaf(ROWS, 4, device=device)
        try:
            results = f(x, mask)
        except Exception as error:  # noqa: BLE001
            seen.append(type(error))
            continue
        results = results if isinstance(results, tuple | list) else (results,)
        tensors = list(filter(torch.is_tensor, results))
        if with_grad := [y for y in tensors if y.requires_grad]:
            torch.autograd.backward(with_grad, [y.detach().nan_to_num().cos() for y in with_grad])
        strides = [
            [step for n, step in zip(y.shape, y.stride(), strict=True) if n != 1] for y in tensors
        ]
        seen.append((results, strides, x.grad))
    return seen


def write_rows(x, mask):
    y = x * 2
    y[mask] = x[mask].sin()
    return y


def write_three_rows(x, mask):
    y = x * 2
    y[mask] = x[:3].sin()
    return y


def write_one_row(x, mask):
    y = x * 2
    y[mask] = x[0].sin()
    return y


def add_rows(x, mask):
    y = x * 2
    y[mask] += 1
    return y


def split_by_counts(x, mask):
    counts = torch.stack([mask.sum(), (~mask).sum()]).tolist()
    return torch.cat([part.sin() * (n + 1) for n, part in enumerate(x.split(counts))])


def masked_loss(x, mask):
    labels = torch.where(mask, 1, -100)
    return F.cross_entropy(x[mask], labels[mask])


def checked(x, mask):
    count = mask.sum().item()
    torch._check(count >= 2)
    return x * count


def unused_division(x, mask):
    1 / mask.float().sum().item()
    return x * 2


IN_ONE_GRAPH = {
    "rows": lambda x, mask: (x[mask].sin() * 2, x[mask].mean(0), x[mask].t() * 2),
    "elements": lambda x, mask: x[mask[:, None] & (x > -9)].exp().sum(),
    "columns": lambda x, mask: x.t()[:, mask] * 2,
    "nonzero": lambda x, mask: (mask[:, None].expand(-1, 2).nonzero(), *torch.where(mask)),
    "masked_select": lambda x, mask: x.masked_select(mask[:, None]).tanh(),
    "mask written twice": lambda x, mask: x[mask > 0] * x.cos()[mask > 0],
    "mask of a masked tensor": lambda x, mask: (y := x[mask])[y[:, 0] > -9] * 2,
    "copy that nothing can tell": lambda x, mask: x[mask].t().contiguous().sin().sum(1),
    "maximum": lambda x, mask: x[mask].max(),
    "softmax": lambda x, mask: (x[mask].softmax(1), x[mask].softmax(0)),
    "norm": lambda x, mask: F.layer_norm(x[mask], (4,)),
    "matmuls": lambda x, mask: (x[mask] @ x.t(), x[mask].t() @ x[mask]),
    "size as a number": lambda x, mask: (x.sum() * x[mask].shape[0], x[mask].numel()),
    "size of a new tensor": lambda x, mask: x.new_ones(x[mask].shape[0], 2).sum() + x,
    "first row": lambda x, mask: x[mask][0] * 2,
    "first rows": lambda x, mask: x[mask][:2] * 2,
    "view with a free size": lambda x, mask: (y := x[mask]).view(y.shape[0], -1) * 2,
    "view that may not fit": lambda x, mask: x[mask].view(-1, 3) * 2,
    "joined": lambda x, mask: torch.cat([x[mask], x[~mask]]).sin(),
    "like counts": lambda x, mask: (x[mask].tanh().mean(0), x[~mask].tanh().mean(0), x[mask][0]),
    "unique": lambda x, mask: torch.unique(mask.cumsum(0), return_inverse=True, return_counts=True),
    "unique_consecutive": lambda x, mask: x[torch.unique_consecutive(mask.cumsum(0) // 2)] * 2,
    "unique rows": lambda x, mask: torch.unique(mask[:, None].expand(-1, 2).long(), dim=0) + 1,
    "repeat_interleave": lambda x, mask: x.repeat_interleave(mask.long(), dim=0).sin(),
    "bincount": lambda x, mask: torch.bincount(mask.nonzero()[:, 0]) * 2,
    "write rows": write_rows,
    "write three rows": write_three_rows,
    "write one row": write_one_row,
    "add to rows": add_rows,
    "split": split_by_counts,
    "masked loss": masked_loss,
    "checkpoint": lambda x, mask: checkpoint(lambda y: y[mask].sin().exp(), x, use_reentrant=False),
    "numbers in a checkpoint": lambda x, mask: checkpoint(
        lambda y: y.sin() * y[mask].shape[0] * (y.sum().item() + 1), x, use_reentrant=False
    ),
    "int": lambda x, mask: (x * mask.sum().item(), mask.sum().item() // 2 - 1),
    "bool": lambda x, mask: (x * 2, mask.any().item()),
    "float": lambda x, mask: (x / (x[0, 0].item() * 0.1 + 3) ** 2, x.sum().item()),
    "float to int": lambda x, mask: x * int(mask.float().sum().item() * 1.5),
    "division": lambda x, mask: x * (1 / mask.float().sum().item()),
    "integer division": lambda x, mask: x * (7 // mask.sum().item()),
    "unused division": unused_division,
    "root": lambda x, mask: x * math.sqrt(mask.float().sum().item() - 1),
    "slice by a number": lambda x, mask: x[: mask.sum().item() - 1].sin(),
    "select by a number": lambda x, mask: x[mask.sum().item() * 2 - 1].sin(),
    "select by a tensor": lambda x, mask: (x.sin()[mask.sum()], x[None, ..., -mask.sum()].cos()),
    "arange": lambda x, mask: x[torch.arange(mask.sum().item(), device=x.device)] * 2,
    "check": checked,
    "inner gradient": lambda x, mask: torch.autograd.grad(
        y := x[mask].sin(), x, y, create_graph=True
    ),
    "cond": lambda x, mask: torch.cond(mask.any(), torch.sin, torch.cos, (x[mask],)),
}


@names_of(IN_ONE_GRAPH, "rows", "maximum", "write rows", "split", "division", "select by a tensor")
@parity(devices=SLOW_DEVICES)
def test_stays_in_the_graph(compile, device, name):
    f = compile(IN_ONE_GRAPH[name])
    return observe(f, device), graph_breaks(f), compiled_at_most(f, 1)


def branch(x, mask):
    y = x[mask].sin()
    return y.sum() if len(y) else x.sum()


def branch_in_a_callee(x, mask):
    return branch(x.cos(), mask) * 2


def loop(x, mask):
    y = x.sin()
    for _ in range(mask.sum().item()):
        y = y * 2
    return y


def caught(x, mask):
    y = x[mask].sin()
    try:
        return y.amax(0)
    except IndexError:
        return x.sum(0)


def write_to_what_may_be_a_view(x, mask):
    y = x[mask] * 2
    y.t().reshape(-1).mul_(3)
    return y


def is_its_own_copy(x, mask):
    y = x.sin()[mask].t()
    return y.sum() * (2 if y.contiguous() is y else 3)


def copy_of_a_copy(x, mask):
    y = x[mask] * 2
    z = y.t().contiguous().t().contiguous()
    torch._dynamo.graph_break()
    with torch.no_grad():
        z += 1
    return y * 2


def gradient_by_a_copy(x, mask):
    y = x.sin()[mask].t()
    z = y.contiguous()
    return torch.autograd.grad((y * 2 + z).sum(), z)[0].sum() * x


def hook_on_a_copy(x, mask):
    y = x.sin()[mask].t()
    (z := y.contiguous()).register_hook(lambda grad: grad * 5)
    return (y * 2 + z).sum()


def is_nan(x, mask):
    mean = x[mask].mean().item()
    return x * 2 if mean != mean else x * 3


def later_break_in_a_loop(x, mask):
    y = x.sin()[mask]
    for _ in range(2):
        torch._dynamo.graph_break()
        y = y * 2
    return y


AT_A_BREAK = {
    "branch": branch,
    "branch in a callee": branch_in_a_callee,
    "loop": loop,
    "squeeze": lambda x, mask: x.sin()[mask].squeeze() * 2,
    "rank after squeeze": lambda x, mask: x.sin() * mask.nonzero().squeeze().ndim,
    "two counts": lambda x, mask: x.sin()[mask] + x[~mask],
    "count against a size": lambda x, mask: x.sin()[mask] + x[:3],
    "chunks": lambda x, mask: x.sin()[mask].chunk(2),
    "variance": lambda x, mask: x.sin()[mask].var(0),
    "caught": caught,
    "squeeze in a branch": lambda x, mask: torch.cond(
        mask.any(), lambda y: y.sum() * y.squeeze().ndim, torch.sum, (x.sin()[mask],)
    ),
    "strides": lambda x, mask: (x.sin(), x[mask].t().contiguous().stride()),
    "write to what may be a view": write_to_what_may_be_a_view,
    "is its own copy": is_its_own_copy,
    "copy of a copy": copy_of_a_copy,
    "gradient by a copy": gradient_by_a_copy,
    "hook on a copy": hook_on_a_copy,
    "count over itself": lambda x, mask: x.sin() * ((n := x[mask].shape[0]) // n),
    "nan": is_nan,
    "complex power": lambda x, mask: (x.sin(), (mask.float().sum().item() - 2) ** 0.5),
    "complex item": lambda x, mask: (x.sin(), (mask.sum() * 1j).item()),
    "list index": lambda x, mask: x.sin() * [1, 2, 3, 4, 5, 6, 7][mask.sum().item()],
    "text": lambda x, mask: (x.sin(), f"{mask.float().mean().item():.2f}"),
    "long list": lambda x, mask: (x.sin(), mask.long().repeat(100).tolist()),
    "later break in a loop": later_break_in_a_loop,
}


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@names_of(AT_A_BREAK, "branch in a callee", "squeeze", "two counts", "caught", "is its own copy")
@parity(devices=["cpu"], rejects=True)
def test_what_cannot_be_decided_breaks_the_graph(compile, device, name):
    return observe(compile(AT_A_BREAK[name]), device)


@pytest.mark.parametrize("in_one_line", [False, True])
@parity(devices=["cpu"])
def test_logging_a_number_compiles_the_model_once(compile, device, in_one_line):
    def step(x, losses):
        loss = x.sin().sum()
        if in_one_line:
            losses.append(loss.item())
        else:
            value = loss.item()
            losses.append({"loss": value})
        return loss

    f, losses = compile(step), []
    return [f(torch.randn(3), losses) for _ in range(4)], losses, compiled_at_most(f, 1)


@parity(devices=["cpu"])
def test_logging_a_tensor_compiles_a_whole_step_once(compile, device):
    weight, losses = leaf(3, device=device), []
    optimizer = torch.optim.SGD([weight], 0.1)

    def step(x):
        (loss := (x * weight).sin().sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())

    f = compile(step)
    return [f(torch.randn(3)) for _ in range(4)], weight, losses, compiled_at_most(f, 1)


@parity(devices=["cpu"])
def test_needing_a_value_logs_no_traceback(compile, device, caplog):
    (logger := logging.getLogger("torch._subclasses.fake_tensor")).addHandler(caplog.handler)
    try:
        y = compile(lambda mask: ~mask & mask.any().item())(masks(device)[0])
        return y, [x.message for x in caplog.records if x.levelno >= logging.WARNING]
    finally:
        logger.removeHandler(caplog.handler)


@parity(devices=["cpu"], fallback=True)
def test_without_breaks_it_runs_untraced(compile, device):
    return observe(compile(AT_A_BREAK["rank after squeeze"], fullgraph=True), device)


class Experts(nn.Module):
    def __init__(self, width, count):
        super().__init__()
        self.router = nn.Linear(width, count)
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(count))

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        out = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == number)
            out.index_add_(0, rows, F.gelu(expert(x[rows])) * weights[rows, slots, None])
        return out


@parity(devices=SLOW_DEVICES)
def test_mixture_of_experts(compile, device):
    model, seen = Experts(8, 3).to(device), []
    f = compile(model)
    # With the bias, the last expert gets no row.
    for bias in (0.0, -50.0):
        model.zero_grad()
        model.router.bias.data[-1] = bias
        x = leaf(5, 8, device=device)
        (y := f(x)).square().sum().backward()
        seen.append((y, x.grad, [p.grad for p in model.parameters()]))
    return seen, graph_breaks(f), compiled_at_most(f, 1)


@pytest.mark.sweep
@parity
def test_batch_size_changes(compile, device):
    f, seen = compile(lambda x: x[x[:, 0] > 0].sin().sum(0), dynamic=True), []
    for rows in (5, 9, 2):
        x = leaf(rows, 3, device=device)
        (y := f(x)).sum().backward()
        seen.append((y, x.grad))
    return seen, graph_breaks(f), compiled_at_most(f, 1)


@parity
def test_each_backward_gets_the_sizes_of_its_own_forward(compile, device):
    f, x = compile(lambda x, mask: x[mask].sin().sum()), leaf(ROWS, device=device)
    losses = [f(x, mask) for mask in masks(device)]
    return [torch.autograd.grad(loss, x) for loss in losses]


@pytest.mark.sweep
@parity(devices=["cpu"])
def test_second_derivatives_and_batched_gradients(compile, device):
    f, seen = compile(lambda x, mask: x[mask].sin().mean(0) * x.sum(0)), []
    for mask in masks(device):
        x = leaf(ROWS, 2, device=device)
        (slope,) = torch.autograd.grad(f(x, mask).sum(), x, create_graph=True)
        rows = torch.autograd.grad(f(x, mask), x, torch.eye(2), is_grads_batched=True)
        seen.append((slope, torch.autograd.grad(slope.square().sum(), x), rows))
    return seen


@pytest.mark.sweep
@parity(devices=["cpu"])
def test_under_a_transform(compile, device):
    f, x = compile(lambda x, mask: x.sin()[mask].square().sum()), torch.randn(ROWS)
    return [torch.func.grad(f)(x, mask) for mask in masks(device)]


@parity(devices=["cpu"])
def test_number_in_an_input_is_not_guarded(compile, device):
    def step(x, count):
        count += 1
        return x * (1 - 0.9 ** count.item())

    f, count = compile(step), torch.tensor(0.0, dtype=torch.float64)
    return [f(torch.ones(2), count) for _ in range(3)], graph_breaks(f), compiled_at_most(f, 1)


@parity
def test_position_in_an_input_is_not_guarded(compile, device):
    f, x = compile(lambda x, at: x.sin()[at] * x[:, at].sum()), leaf(4, 3, device=device)
    ys = [f(x, torch.tensor(at)) for at in (1, 2, 0, -3)]
    return ys, torch.autograd.grad(sum(ys).sum(), x), compiled_at_most(f, 1), graph_breaks(f)


@pytest.mark.sweep
@parity(devices=["cpu"])
def test_mask_that_is_changed_through_data(compile, device):
    def f(x, mask):
        before = x[mask]
        mask.data.fill_(True)
        return x[mask].shape[0] - before.shape[0]

    return compile(f)(torch.ones(ROWS), masks(device)[0])


@parity(devices=["cpu"])
def test_failure_leaves_eagers_partial_writes(compile, device):
    def f(x, mask, calls):
        calls += 1
        peak = x[mask].max()
        calls += 1
        return peak

    calls = torch.zeros(())
    return raised(lambda: compile(f)(torch.ones(ROWS), masks(device)[1], calls)), calls


@pytest.mark.sweep
def test_check_holds_every_pass_to_the_capture():
    model, x = Experts(8, 3), leaf(5, 8, device="cpu")
    assert_same(fulgurite.lower(model).run_passes("default", check=True)(x), model(x))


@pytest.mark.parametrize("count", [torch.nonzero, torch.unique, torch.unique_consecutive])
def test_a_count_in_an_empty_tensor_verifies(count):
    @fulgurite.module_pass
    def nothing(module):
        pass

    x = torch.zeros(0, 3)
    program = fulgurite.lower(lambda x: count(x + 1), fallback=False).run_passes(
        [nothing, "default"]
    )
    assert program(x).shape == count(x).shape and program.graphs[0].executable
    assert str(fulgurite.parse_module(str(program.ir))) == str(program.ir)


def test_a_stated_count_that_no_rule_gives_is_refused():
    text = """func.func @main(%x: !torch.tensor<[0], i64, "cpu">) {
      %0 = torch.aten.bincount.default(%x) : !torch.tensor<[3], i64, "cpu">
      func.return
    }"""
    with pytest.raises(fulgurite.InvalidIR, match=r"bincount.default (cannot take|gives)"):
        fulgurite.parse_module(text)


def test_gradients_of_many_gathers_add_up_in_one_buffer():
    def f(x, chosen):
        return sum(x[chosen == number].sin().sum() for number in range(3))

    x, chosen = leaf(300, 200, device="cpu"), torch.randint(3, (300,))
    program = fulgurite.lower(f).run_passes("default")
    assert_same(*(torch.autograd.grad(each(x, chosen), x) for each in (program, f)))
    assert f"loop.alloc({x.numel()})" not in str(program)


@pytest.mark.cuda
def test_cuda_graphs_are_recorded_on_both_sides_of_a_break():
    def f(x):
        return x.sin() * x.cos().sum().item()

    program, x = fulgurite.lower(f).run_passes("default,cuda-graphs"), torch.ones(4, device="cuda")
    assert_same(program(x), f(x))
    assert ["torch.recordings" in str(graph) for graph in program.graphs] == [True, True]


@pytest.mark.sweep
def test_experts_share_the_recording_of_their_gradients(monkeypatch):
    def recordings(experts):
        calls = []
        with monkeypatch.context() as patch:
            patch.setattr(formulas, "_record", lambda *given: calls.append(1) or record(*given))
            fulgurite.lower(Experts(8, experts)).run_passes("autodiff")(leaf(5, 8, device="cpu"))
        return len(calls)

    record = formulas._record
    assert 0 < recordings(2) == recordings(4)
