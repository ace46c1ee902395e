"""A whole training step as one graph, beside the same step in eager."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import cpu, nn, optim
from torch._higher_order_ops import associative_scan
from torch.optim import lr_scheduler

import fulgurite
from fulgurite.runtime.functions import FailedWithoutEffect


class Run:
    """A model, what trains it, and its step."""

    def __init__(self, step, optimizer=optim.AdamW, scheduler=None, device="cpu", **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3, bias=False))
        self.model.unused = nn.Parameter(torch.ones(2))
        self.model.to(device)
        self.optimizer = optimizer(self.model.parameters(), **{"lr": 0.1, **copy.deepcopy(options)})
        self.scheduler = scheduler and scheduler(self.optimizer)
        self.scaler = torch.amp.GradScaler(device, init_scale=8.0, growth_interval=2)
        self.step = functools.partial(step, self)

    def loss(self, x, labels):
        return F.cross_entropy(self.model[2](self.model[1](self.model[0](x))), labels)

    def state(self):
        return {
            "parameters": list(self.model.parameters()),
            "grads": [p.grad for p in self.model.parameters()],
            "state": self.optimizer.state_dict()["state"],
        }


class Pair:
    def __init__(self, step, *args, lower=None, device="cpu", **options):
        self.eager, self.ours = (Run(step, *args, device=device, **options) for _ in range(2))
        lower = lower or (lambda f: fulgurite.lower(f, fallback=False).run_passes("default"))
        self.program, self.device = lower(self.ours.step), device

    def batch(self):
        return torch.randn(4, 5).to(self.device), torch.randint(3, (4,)).to(self.device)

    def train(self, *rest, steps=3, batch=None):
        for _ in range(steps):
            given = *(batch or self.batch()), *rest
            result = self.program(*given)
            torch.testing.assert_close(result, self.eager.step(*given), equal_nan=True)
            self.compare()
        return result

    def compare(self):
        ours, eager = self.ours, self.eager
        torch.testing.assert_close(ours.state(), eager.state(), check_stride=True, equal_nan=True)
        assert str(ours.optimizer.state_dict()["param_groups"]) == str(
            eager.optimizer.state_dict()["param_groups"]
        )
        assert list(map(list, ours.optimizer.state.values())) == [
            *map(list, eager.optimizer.state.values())
        ]
        assert ours.scaler.state_dict() == eager.scaler.state_dict()

    def both(self, change):
        for run in (self.eager, self.ours):
            change(run)

    @property
    def graphs(self):
        assert all(graph.artifact for graph in self.program.graphs)
        return len(self.program.graphs)


def in_parts(step):
    return fulgurite.lower(step).run_passes("default")


def plain(run, x, labels):
    loss = run.loss(x, labels)
    loss.backward()
    run.optimizer.step()
    run.optimizer.zero_grad()
    return loss


def clipped(run, x, labels):
    run.optimizer.zero_grad()
    run.loss(x, labels).backward()
    norm = nn.utils.clip_grad_norm_(run.model.parameters(), 0.5)
    run.optimizer.step()
    if run.scheduler:
        run.scheduler.step()
    return norm


def scheduled(run, x, labels):
    run.loss(x, labels).backward()
    run.optimizer.step()
    run.scheduler.step()
    run.model.zero_grad()


def scaled(run, x, labels, clips=False):
    loss = run.loss(x, labels)
    run.scaler.scale(loss).backward()
    if clips:
        run.scaler.unscale_(run.optimizer)
        nn.utils.clip_grad_value_(run.model.parameters(), 0.1)
    run.scaler.step(run.optimizer)
    run.scaler.update()
    run.optimizer.zero_grad()
    return loss.detach()


SLOW = pytest.mark.sweep
OPTIMIZERS = [
    (optim.AdamW, {}),
    (optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "maximize": True, "betas": (0.3, 0.9)}),
    (optim.SGD, {"momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}),
    pytest.param(optim.SGD, {"momentum": 0.9, "nesterov": True, "foreach": True}, marks=SLOW),
    pytest.param(optim.SGD, {}, marks=SLOW),
    pytest.param(optim.AdamW, {"fused": True}, marks=SLOW),
    pytest.param(optim.AdamW, {"lr": torch.tensor(0.1)}, marks=SLOW),
]


@pytest.mark.parametrize(("optimizer", "options"), OPTIMIZERS)
def test_step_with_clipping_and_a_schedule_is_one_graph(optimizer, options):
    warm_up = lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(step / 2, 1))
    pair = Pair(clipped, optimizer, warm_up, **options)
    pair.train(steps=4)
    assert pair.graphs == 1


@pytest.mark.cuda
@pytest.mark.parametrize("step", [clipped, scaled])
def test_step_on_a_device(step):
    pair = Pair(step, fused=step is scaled, device="cuda")
    pair.train()
    assert pair.graphs == 1


def test_errors_and_changes_between_steps():
    pair = Pair(plain)
    x, labels = pair.batch()
    for _ in range(2):  # Before there is any state, and after.
        for step in (pair.program, pair.eager.step):
            with pytest.raises(IndexError, match="out of bounds"):
                step(x, labels + 3)
        pair.compare()
        loss = pair.train()
    assert loss.requires_grad
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    state = copy.deepcopy(pair.eager.optimizer.state_dict())
    pair.both(lambda run: run.optimizer.param_groups[0].update(lr=0.01, betas=(0.8, 0.7)))
    pair.train(steps=1)
    pair.both(lambda run: run.optimizer.load_state_dict(copy.deepcopy(state)))
    pair.train(steps=1)
    pair.both(lambda run: run.optimizer.state.clear())
    pair.train(steps=1)
    assert pair.graphs == 1
    pair.both(lambda run: run.optimizer.state.pop(run.model[0].bias))
    pair.train(steps=2)
    assert pair.graphs == 2


def skips_bad_batches(run, x, labels):
    run.calls += 1
    run.optimizer.param_groups[0]["lr"] = 0.05
    run.loss(x, labels.clamp(max=2)).backward()
    try:
        return plain(run, x, labels)
    except IndexError:
        return None


def test_python_around_a_failing_op_runs_as_in_eager():
    pair = Pair(skips_bad_batches, optim.SGD, lower=in_parts)
    pair.both(lambda run: setattr(run, "calls", 0))
    x, labels = pair.batch()
    assert pair.train(steps=1, batch=(x, labels + 3)) is None
    assert pair.ours.calls == 1 and pair.graphs == 1


def test_failure_that_eager_does_not_share_is_reported(monkeypatch):
    def fail(*_):
        raise FailedWithoutEffect from RuntimeError("a broken kernel")

    pair = Pair(plain, optim.SGD, lower=in_parts)
    pair.train(steps=1)
    monkeypatch.setattr(type(pair.program.graphs[0].artifact), "run", fail)
    with pytest.raises(RuntimeError, match="a broken kernel") as error:
        pair.program(*pair.batch())
    assert "a bug in Fulgurite" in error.value.__notes__[0]


class Refused(Exception):
    pass


refusals = []


@torch.library.custom_op("steps::refusing", mutates_args=())
def refusing(x: torch.Tensor) -> torch.Tensor:
    if refusals:
        raise refusals.pop()
    return x.clone()


class Refusing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 1)
    backward = staticmethod(lambda ctx, grad: refusing(grad))


refusing.register_fake(torch.empty_like)


@pytest.mark.parametrize(("kind", "has_break"), [(Refused, False), (KeyError, True)])
def test_custom_op_that_fails_in_backward_leaves_eagers_gradients(kind, has_break):
    def step(run, x):
        if has_break:
            torch._dynamo.graph_break()
        run.model[2](Refusing.apply(run.model[0](x))).sum().backward()
        run.optimizer.step()
        run.optimizer.zero_grad()

    def fail(step, times):
        refusals[:] = [kind() for _ in range(times)]
        with pytest.raises(kind):
            step(x)
        refusals.clear()

    pair, x = Pair(step, optim.SGD, lower=in_parts), torch.randn(4, 5)
    fail(pair.program, times=1)  # A replay would go on to the update.
    pair.compare()
    for each in (pair.program, pair.eager.step):
        fail(each, times=9)
    pair.compare()
    assert pair.ours.model[2].weight.grad is not None and pair.graphs == 1


@pytest.mark.parametrize("optimizer", [optim.Adam, functools.partial(optim.SGD, momentum=0.9)])
def test_state_from_inference_mode_cannot_be_updated_outside(optimizer):
    pair = Pair(lambda run: run.optimizer.step(), optimizer, lower=in_parts)
    pair.both(lambda run: run.model(torch.ones(5)).sum().backward())
    for step in (pair.program, pair.eager.step):
        with torch.inference_mode():
            step()
        with pytest.raises(RuntimeError, match="inference tensor"):
            step()
    assert pair.program.graphs[0].artifact
    pair.compare()


def scheduled_twice(run, x, labels):
    clipped(run, x, labels)
    run.scheduler.step()
    run.model[0].weight.grad = None


@pytest.mark.parametrize(
    ("step", "good"), [(scheduled, 4), (clipped, 4), pytest.param(scheduled_twice, 2, marks=SLOW)]
)
def test_scheduler_that_raises_leaves_the_gradients(step, good):
    cycle = lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=4 + (good == 2))
    pair = Pair(step, optim.AdamW, cycle, lower=in_parts)
    pair.train(steps=good)
    batch = pair.batch()
    for step in (pair.program, pair.eager.step):
        with pytest.raises(ValueError, match="Tried to step"):
            step(*batch)
    pair.compare()
    assert pair.ours.model[0].bias.grad is not None and pair.graphs == 1


def test_gradients_accumulate_across_calls_and_within_one():
    def step(run, x, labels, updates):
        for part in (slice(2), slice(2, 4)):
            (run.loss(x[part], labels[part]) / 4).backward()
        if updates:
            run.optimizer.step()
            run.optimizer.zero_grad()

    pair = Pair(step, optim.SGD)
    for updates in (False, True) * 2:
        pair.train(updates, steps=1)
    assert pair.graphs == 2


@pytest.mark.parametrize(("clips", "fused"), [(True, False), pytest.param(False, True, marks=SLOW)])
def test_scaler_skips_a_step_whose_gradients_are_not_finite(clips, fused):
    pair = Pair(scaled, fused=fused)
    x, labels = pair.batch()
    for _ in range(2):
        pair.train(clips, steps=1, batch=(x * torch.inf, labels))
        pair.train(clips, steps=3)
    assert pair.graphs == 1


@pytest.mark.filterwarnings("ignore:.*GradScaler.*is deprecated")
def test_scaler_that_is_disabled_or_of_the_older_class():
    pair = Pair(scaled, optim.SGD)
    for enabled in (False, True):
        pair.both(lambda run, on=enabled: vars(run).update(scaler=cpu.amp.GradScaler(enabled=on)))
        pair.train(True, steps=2)
    assert pair.graphs == 2


def test_new_tensor_keeps_the_grad_that_it_is_given():
    def step(run, x, labels):
        run.loss(x, labels).backward()
        (y := x * 2).grad = x * 3
        return y

    pair = Pair(step, lower=in_parts)
    y = pair.train(steps=1)
    torch.testing.assert_close(y.grad, y * 1.5)


def graphed(step):
    return fulgurite.lower(step, fallback=False).run_passes("default,cuda-graphs")


@pytest.mark.cuda
@pytest.mark.parametrize(
    "step", [scheduled, *(pytest.param(x, marks=SLOW) for x in (clipped, scaled))]
)
def test_cuda_graph_is_recorded_once_under_a_schedule(step):
    decay = lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5)
    pair = Pair(step, optim.AdamW, decay, lower=graphed, device="cuda")
    pair.train(steps=4)
    (function,) = pair.program.explain().cuda_graphs
    assert (function.captures, function.replays) == (1, 3)


@SLOW
@pytest.mark.cuda
def test_cuda_graph_is_replayed_while_the_step_counts_and_assigns_the_rate():
    def step(run, x, labels):
        run.calls += 1
        run.optimizer.param_groups[0]["lr"] = 0.5 / run.calls
        return plain(run, x, labels)

    pair = Pair(step, optim.SGD, lower=graphed, device="cuda")
    pair.both(lambda run: setattr(run, "calls", 2))
    pair.train(steps=6)
    assert sum(x.replays for x in pair.program.explain().cuda_graphs) >= 3


def reduced_by_hand(run, x, labels):
    run.loss(x, labels).backward()
    for p in run.model[0].parameters():
        dist.all_reduce(p.grad)
    run.optimizer.step()
    run.optimizer.zero_grad()


def reduced_by_ddp(run, x, labels):
    F.cross_entropy(run.ddp(x), labels).backward()
    run.optimizer.step()
    run.optimizer.zero_grad()


@SLOW
@pytest.mark.parametrize("step", [reduced_by_hand, reduced_by_ddp])
def test_gradients_are_reduced(step, monkeypatch):
    @torch.compiler.disable
    def tripled(_, bucket):
        (future := torch.futures.Future()).set_result(bucket.buffer() * 3)
        return future

    def wrap(run):
        del run.model.unused
        run.ddp = nn.parallel.DistributedDataParallel(run.model)
        run.ddp.register_comm_hook(None, tripled)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        pair = Pair(step, optim.SGD, lower=in_parts)
        if step is reduced_by_ddp:
            pair.both(wrap)
        pair.train()
        assert (pair.graphs == 1) == (step is reduced_by_hand)
    finally:
        dist.destroy_process_group()


def test_code_reads_and_writes_grad():
    def step(run, x, labels):
        before = run.model[0].bias.grad
        x = x.detach().requires_grad_()
        run.loss(x, labels).backward()
        with torch.no_grad():
            for p in run.model.parameters():
                if p.grad is not None:
                    p -= 0.1 * p.grad
        run.model[0].weight.grad = None
        run.model[2].weight.grad = run.model[2].weight.grad * 0.5
        return x.grad, before

    pair = Pair(step)
    assert pair.train()[1] is pair.ours.model[0].bias.grad
    assert pair.graphs == 2  # Without gradients at the start, and with.


def test_state_from_the_step_before_may_be_detached_inside():
    def step(run, x, labels):
        run.hidden = run.model[0](x).tanh() + run.hidden.detach()
        F.cross_entropy(run.model[2](run.hidden), labels).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()

    pair = Pair(step, optim.SGD)
    pair.both(lambda run: setattr(run, "hidden", torch.ones(4, 6, requires_grad=True) * 2))
    pair.train()
    assert pair.graphs == 1


def test_rate_that_the_step_assigns():
    def step(run, x, labels, rate):
        for group in run.optimizer.param_groups:
            group["lr"] = rate
        return plain(run, x, labels)

    pair = Pair(step, optim.SGD)
    for rate in (0.1, 0.2, 0.3, 0.4):
        pair.train(rate, steps=1)
    assert pair.graphs <= 2


def logs_rate(run, x, labels):
    scheduled(run, x, labels)
    return run.optimizer.param_groups[0]["lr"], run.scheduler.last_epoch


def logs_state(run, x, labels):
    plain(run, x, labels)
    return run.optimizer.state[run.model[0].bias]["exp_avg"] * 2


@pytest.mark.parametrize("step", [logs_rate, pytest.param(logs_state, marks=SLOW)])
def test_code_after_a_call_sees_its_effects(step):
    decay = lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.5)
    pair = Pair(step, optim.AdamW, decay, lower=in_parts)
    pair.train()
    assert pair.graphs


HOOKS = {
    "tensor": lambda run: run.model[0].bias.register_hook(lambda grad: grad + 1),
    "accumulated": lambda run: run.model[0].bias.register_post_accumulate_grad_hook(
        lambda p: p.grad.add_(1).sum().item() and None
    ),
    "node": lambda run: (
        vars(run)
        .setdefault("node", torch.autograd.graph.get_gradient_edge(run.model[0].bias).node)
        .register_prehook(lambda grads: (grads[0] + 1,))
    ),
    "optimizer": lambda run: run.optimizer.register_step_pre_hook(
        lambda *_: run.model[0].bias.grad.add_(1).sum().item() and None
    ),
}


@pytest.mark.parametrize("hook", [x if x == "node" else pytest.param(x, marks=SLOW) for x in HOOKS])
def test_hook_that_comes_later_runs(hook):
    pair = Pair(plain, optim.SGD, lower=in_parts)
    pair.train(steps=1)
    pair.both(HOOKS[hook])
    pair.train(steps=2)
    assert pair.graphs > 1


def test_step_that_cannot_be_captured_is_compiled_in_parts():
    def step(table, rows):
        F.embedding(rows, table, sparse=True).sin().sum().backward()

    table, program = torch.ones(3, 2, requires_grad=True), in_parts(step)
    program(table, torch.tensor([0, 2]))
    assert table.grad.is_sparse
    torch.testing.assert_close(table.grad.to_dense()[:, 0], torch.tensor([0.5403, 0, 0.5403]))


def test_backend_compiles_a_step_and_keeps_no_optimizer():
    pair = Pair(plain, optim.SGD, lower=lambda _: None)
    compiled = torch.compile(plain, backend="fulgurite")
    pair.program = functools.partial(compiled, pair.ours)
    pair.train()
    assert not fulgurite.explain(compiled).graph_breaks
    held = weakref.ref(pair.ours.optimizer), weakref.ref(pair.ours.model[0].bias)
    del pair
    gc.collect()
    assert [x() for x in held] == [None, None]


def test_backend_compiles_a_step_that_starts_with_zero_grad_once():
    pair = Pair(clipped, optim.SGD, lower=lambda _: None)
    compiled = torch.compile(clipped, backend="fulgurite", fullgraph=True)
    pair.program = functools.partial(compiled, pair.ours)
    pair.train()
    assert fulgurite.explain(compiled).compilations == 1


def test_step_around_a_program_whose_custom_function_gives_no_gradient():
    class Doubling(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x, unused: x + unused.sum())
        backward = staticmethod(lambda ctx, grad: (grad * 2, None))

    def step(run, x, _):
        Doubling.apply(run.called(x), run.model.unused).square().mean().backward()
        nn.utils.clip_grad_norm_(run.called.parameters(), 1.0)
        run.optimizer.step()
        run.called.zero_grad()

    pair = Pair(step)
    pair.eager.called, pair.ours.called = pair.eager.model, in_parts(pair.ours.model)
    pair.train(steps=2)
    assert pair.graphs == 1


@pytest.mark.cuda
def test_other_optimizer_keeps_its_options_on_a_device():
    pair = Pair(plain, optim.RMSprop, lower=in_parts, device="cuda")
    pair.train(steps=2)
    assert pair.graphs


@pytest.mark.parametrize("reads", [False, True])
def test_step_logs_to_a_list(reads):
    def step(run, x, labels):
        loss = plain(run, x, labels)
        run.log.append(loss.item())
        run.log.append(loss.detach())
        return len(run.log) if reads else None

    pair = Pair(step, optim.SGD, **{"lower": in_parts} if reads else {})
    pair.both(lambda run: setattr(run, "log", []))
    pair.train(steps=2)
    torch.testing.assert_close(pair.ours.log, pair.eager.log, rtol=1e-5, atol=0)
    assert pair.graphs == 1


def writes_through_a_mask(run, x, labels):
    hidden, mask = run.model[0](x), labels > 0
    hidden[mask] += run.model[0](x[mask]).sin()
    return run.model[2](hidden).square().mean()


def branches_on_masked_rows(run, x, labels):
    rows = run.model[0](x)[labels > 0]
    return torch.cond(x[0, 0] < 9, lambda h: run.model[0](h[:, :5]), torch.sin, (rows,)).sum()


def ignores_a_result_of_a_scan(run, x, labels):
    given = run.model[0](x).sigmoid(), run.model[2].weight.mean(0).expand(4, 6)
    combine = lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1])
    return associative_scan(combine, given, 0, combine_mode="generic")[0].sum()


@pytest.mark.parametrize(
    "loss", [writes_through_a_mask, branches_on_masked_rows, ignores_a_result_of_a_scan]
)
def test_step_with_masks_and_control_flow_is_one_graph(loss):
    def step(run, x, labels):
        loss(run, x, labels).backward()
        run.optimizer.step()
        run.optimizer.zero_grad()

    pair = Pair(step, optim.SGD, lr=0.01, weight_decay=0.1)
    for labels in ([0, 1, 2, 0], [0, 0, 0, 0]):
        pair.train(steps=1, batch=(torch.randn(4, 5), torch.tensor(labels)))
    assert pair.graphs == 1


def restores_a_weight_before_backward(run, x, labels):
    loss = run.loss(x, labels)
    run.model[2].weight.data.mul_(2)
    loss.backward()


def clips_an_iterator_twice(run, x, labels):
    parameters = run.model.parameters()
    run.loss(x, labels).backward()
    return [nn.utils.clip_grad_norm_(parameters, limit) for limit in (0.1, 0.01)]


def zeroes_a_grad_with_a_history(run, x, labels):
    run.model.unused.grad = run.model.unused * 2
    run.model.zero_grad(set_to_none=False)
    return run.model.unused.grad.requires_grad


@pytest.mark.filterwarnings("ignore:.*empty generator")
@pytest.mark.parametrize(
    "step",
    [restores_a_weight_before_backward, clips_an_iterator_twice, zeroes_a_grad_with_a_history],
)
def test_step_that_one_graph_cannot_follow_is_parted(step):
    pair = Pair(step, optim.SGD, lower=in_parts)
    pair.train(steps=1)
    assert pair.program.explain().graph_breaks


@SLOW
def test_counts_of_steps_that_come_to_be_shared():
    def step(run, x, labels):
        plain(run, x, labels)
        return run.count * 1

    def state(run, layer):
        return run.optimizer.state[run.model[layer].weight]

    pair = Pair(step, lower=in_parts)
    pair.both(lambda run: setattr(run, "count", torch.ones(())))
    pair.train(steps=1)
    pair.both(lambda run: setattr(run, "count", state(run, 0)["step"]))
    assert pair.train(steps=1) == 2
    pair.both(lambda run: setattr(run, "count", torch.ones(())))
    pair.both(lambda run: state(run, 2).update(step=state(run, 0)["step"]))
    pair.train(steps=1)
