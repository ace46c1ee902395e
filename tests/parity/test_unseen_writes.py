"""Writes between forward and backward that bump no version, or that eager does not mind."""

import pytest
import torch
import torch.nn.functional as F
from parity.harness import leaf, parity, raised
from passes.stepping import memory_over_time
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import fulgurite
from fulgurite.torch_internals.copy_on_write import survives_resizing

# The larger one is copied only when it is written to.
SIZES = pytest.mark.parametrize("size", [8, 160])


@parity
@SIZES
def test_what_eager_reads_itself_shows_a_write_through_data(compile, device, size):
    x, w = leaf(size, size, device=device), leaf(size, size, device=device)
    loss = compile(lambda x, w: (x * w.T).tanh().sum())(x, w)
    w.data.clamp_(-0.01, 0.01)
    x.data.mul_(2)
    return torch.autograd.grad(loss, (x, w))


@parity
@SIZES
def test_weight_is_changed_through_data_before_backward(compile, device, size):
    f, x = compile(lambda x, w: (x * w).tanh().sum()), leaf(size, size, device=device)

    def gradient(write, **options):
        w = leaf(size, size, device=device)
        loss = f(x, w)
        if options:
            torch.autograd.grad(loss, w, **options)
        write(w)
        return torch.autograd.grad(loss, w), w

    def clip(w):
        w.data.clamp_(-0.01, 0.01)

    def regather(w):
        if size < 128 or survives_resizing():
            w.untyped_storage().resize_(0).resize_(w.nbytes)
        w.data.zero_()

    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        hooked = gradient(clip)
    swapped = gradient(lambda w: setattr(w, "data", torch.zeros_like(w)))
    noticed = raised(lambda: gradient(lambda w: w.detach().zero_()))
    return (
        gradient(clip),
        gradient(clip, retain_graph=True),
        gradient(regather),
        hooked,
        swapped,
        noticed,
    )


@parity(devices=["cpu"])
def test_input_is_changed_through_numpy_before_backward(compile, device):
    pytest.importorskip("numpy")
    x, w = leaf(160, 160, device=device), leaf(160, 160, device=device)
    array = w.detach().numpy()
    loss = compile(lambda x, w: (x * w).tanh().sum())(x, w)
    array.fill(0)
    return torch.autograd.grad(loss, w), w


@parity
@SIZES
@pytest.mark.parametrize("returned", [False, True])
def test_logits_are_overwritten_before_backward(compile, device, size, returned):
    def f(x, labels):
        logits = x * 2 if returned else x
        return F.cross_entropy(logits, labels), logits

    f, x, seen = compile(f), leaf(size, size, device=device), []
    for reach in (lambda logits: logits, lambda logits: logits.data):
        loss, logits = f(x * 1, torch.arange(size, device=device))
        reach(logits).div_(0.1)
        seen += (torch.autograd.grad(loss, x), logits)
    return seen


def test_large_tensor_that_nobody_writes_to_is_never_copied():
    program = fulgurite.lower(lambda x, w: (x * w).tanh().sum()).run_passes("default")
    x, w = leaf(160, 160, device="cpu"), leaf(160, 160, device="cpu")
    addresses = x.data_ptr(), w.data_ptr()
    with torch.profiler.profile() as profile:
        torch.autograd.grad(program(x, w), (x, w))
    assert "aten::_lazy_clone" in {event.name for event in profile.events()}
    assert (x.data_ptr(), w.data_ptr()) == addresses


@parity
@pytest.mark.parametrize("kind", [nn.Parameter, torch.Tensor.requires_grad_, lambda w: w])
def test_memory_that_the_caller_has_exported_stays_where_it_is(compile, device, kind):
    x, w = leaf(160, 160, device=device), kind(torch.randn(160, 160, device=device))
    alias, f = torch.from_dlpack(w.detach()), compile(lambda x, w: (x * w).tanh().sum())
    f(x, w).backward()
    loss = f(x, w) + f(x, w)
    w.data.mul_(2)
    torch.autograd.grad(loss, x)
    return alias.data_ptr() == w.data_ptr(), alias


@parity
@pytest.mark.parametrize("copy", [torch.clone, lambda w: w * 1.0, lambda w: w.double().float()])
def test_copy_keeps_its_value_beside_a_tensor_that_backward_holds(compile, device, copy):
    a, b, w = (leaf(4, device=device) for _ in range(3))
    loss = compile(lambda a, b, w: (a * copy(w) + b * w).sum())(a, b, w)
    w.data.zero_()
    return torch.autograd.grad(loss, a)


@parity
def test_value_that_equals_a_result_keeps_its_own(compile, device):
    x, w = leaf(4, device=device), leaf(4, device=device)
    shown, loss = compile(lambda x, w: (x.tanh(), (x.detach().tanh() * w).sum()))(x, w)
    shown.data.zero_()
    return torch.autograd.grad(loss, w)


@parity
def test_dispatch_mode_around_backward_after_a_bias_is_changed(compile, device):
    x, bias = leaf(4, 4, device=device), leaf(4, device=device)
    loss = compile(lambda x, bias: (x @ x + bias).tanh().sum())(x, bias)
    bias.data.add_(1)
    with FlopCounterMode(display=False):
        return torch.autograd.grad(loss, x)


@parity(devices=["cpu"])
@pytest.mark.parametrize("function", [torch.tanh, torch.relu, lambda y: y.max(0).values])
def test_create_graph_after_a_bias_is_changed(compile, device, function):
    x, bias = leaf(16, 16, device=device), leaf(16, 16, device=device)
    loss = compile(lambda x, bias: function(x @ x + bias).sum())(x, bias)
    bias.data.normal_(0, 4)
    (slope,) = torch.autograd.grad(loss, x, create_graph=True)
    return slope, torch.autograd.grad(slope.sum(), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_forward_that_runs_again_notices_a_small_change_of_one_element(dtype):
    x, bias = leaf(1 << 16, device="cpu", dtype=dtype), torch.zeros(1 << 16, dtype=dtype)
    # The zeros in its backward make this graph keep a tape.
    program = fulgurite.lower(lambda x, bias: (x + bias).sin() + x.sgn()).run_passes("default")
    y = program(x, bias)
    bias.data[0] += 0.05
    with pytest.raises(RuntimeError, match="has been modified since"):
        torch.autograd.grad(y.sum(), x, create_graph=True)


def test_budget_copies_no_weight_until_it_is_written_to():
    model, x = nn.Sequential(nn.Linear(256, 256, False), nn.Tanh()), leaf(8, 256, device="cpu")
    weight, loss = model[0].weight, lambda x: model(x).sin().sum()
    expected = torch.autograd.grad(loss(x), weight)
    program = fulgurite.lower(loss, (x,)).run_passes("default{budget=0}")
    assert max(memory_over_time(lambda: program(x))) < weight.nbytes / 2
    total = program(x)
    weight.data.zero_()
    torch.testing.assert_close(torch.autograd.grad(total, weight), expected)


def test_tied_embedding_is_not_copied_for_backward():
    def loss(table, ids):
        return F.linear(F.embedding(ids, table).tanh(), table).sum()

    program = fulgurite.lower(loss, (leaf(512, 64, device="cpu"), torch.arange(4)))
    assert "torch.snapshot" not in str(program.run_passes("default"))


def test_custom_op_is_not_repeated_for_a_dispatch_mode():
    calls = []

    @torch.library.custom_op("unseen::noted", mutates_args=())
    def noted(x: torch.Tensor) -> torch.Tensor:
        calls.append(x)
        return x.clone()

    noted.register_fake(torch.empty_like)
    y = fulgurite.lower(lambda x: x * noted(x.detach())).run_passes("default")(
        leaf(2, device="cpu")
    )
    calls.clear()
    with FlopCounterMode(display=False):
        y.sum().backward()
    assert not calls


def test_input_can_be_resized_after_a_forward_without_backward():
    program = fulgurite.lower(lambda x, w: (x * w).tanh().sum()).run_passes("default")
    program(x := torch.ones(160, 160), leaf(160, 160, device="cpu"))
    assert not x.resize_(200, 200).zero_().any()


@parity
def test_chunked_loss_after_its_weight_is_clipped(compile, device):
    x, w = leaf(64, 8, device=device), leaf(1024, 8, device=device)
    f = compile(lambda x, w, labels: F.cross_entropy(F.linear(x, w), labels, reduction="none"))
    losses = f(x, w, torch.arange(64, device=device))
    w.data.clamp_(-0.01, 0.01)
    return torch.autograd.grad(losses.sum(), w)


@parity
def test_training_pass_moves_the_statistics_before_an_earlier_backward(compile, device):
    norm, x = nn.BatchNorm1d(4, device=device).eval(), torch.randn(32, 4, device=device)
    f = compile(lambda x: norm(x).relu().sum() + norm(x * 2).sum())
    loss = f(x)
    norm.train()
    f(x + 3)
    return torch.autograd.grad(loss, norm.bias), [
        each._version > 1 for each in (norm.running_mean, norm.running_var)
    ]


@parity(devices=["cpu"])
def test_fused_optimizer_steps_before_backward(compile, device):
    x, w = leaf(8, device=device), leaf(8, device=device)
    options = dict.fromkeys(("weight_decay", "momentum", "dampening"), 0.0)
    options |= dict.fromkeys(("nesterov", "maximize", "is_first_step"), False)
    step = compile(lambda w, grad: torch._fused_sgd_([w], [grad], [], lr=1.0, **options))
    loss = compile(lambda x, w: (x * w).tanh().sum())(x, w)
    with torch.no_grad():
        step(w, torch.ones(8, device=device))
    return w, raised(lambda: loss.backward(inputs=[w])), w.grad


def masked_layer_run_twice(compile, device, mask_weight):
    layer, mask = nn.Linear(6, 6, device=device), torch.ones(6, 6, device=device).tril()
    f, x = (
        compile(lambda x: mask_weight(layer.weight, mask) or layer(x).tanh()),
        leaf(3, 6, device=device),
    )
    return torch.autograd.grad(f(f(x)).sum(), (x, layer.weight)), layer.weight


@parity
def test_weight_is_masked_through_data_in_forward(compile, device):
    def mask_weight(weight, mask):
        weight.data *= mask

    return masked_layer_run_twice(compile, device, mask_weight)


@parity(fallback=True)
def test_weight_is_given_masked_data_in_forward(compile, device):
    def mask_weight(weight, mask):
        weight.data = weight.data * mask

    return masked_layer_run_twice(compile, device, mask_weight)


@parity
def test_dispatch_mode_sees_the_work_of_backward_alone(compile, device):
    model = nn.Sequential(nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 128)).to(device)
    loss = compile(model)(torch.randn(128, 128, device=device)).sum()
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    return counter.get_total_flops(), model[0].weight.grad
