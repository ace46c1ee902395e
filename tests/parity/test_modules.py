"""Parameters, buffers, module hooks, copies of modules, and optimizers."""

import copy

import pytest
import torch
import torch.nn.functional as F
from parity.harness import (
    REAL_DEVICES,
    layout,
    leaf,
    parity,
    torch_before,
)
from torch import nn

import fulgurite


class Rotary(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("rates", 100.0 ** -torch.linspace(0, 1, width // 2))

    def forward(self, like, positions):
        angles = positions[:, None].float() * self.rates.float()
        angles = torch.cat([angles, angles], dim=-1)
        return angles.cos().to(like.dtype), angles.sin().to(like.dtype)


class GuardedRotary(Rotary):
    @torch.no_grad()
    def forward(self, like, positions):
        with torch.autocast(like.device.type, enabled=False):
            return Rotary.forward(self, like, positions)


class Embedder(nn.Module):
    def __init__(self, rotary):
        super().__init__()
        self.table = nn.Embedding(11, 8)
        self.rotary = rotary

    def forward(self, tokens):
        hidden = self.table(tokens)
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return hidden, *self.rotary(hidden, positions)


@parity
def test_rotary_tables_need_no_grad(compile, device):
    """Outputs that depend on no parameter do not require grad."""
    model = Embedder(Rotary(8)).to(device)
    hidden, cos, sin = compile(model)(torch.randint(11, (2, 5), device=device))
    hidden.square().sum().backward()
    return hidden, cos, sin, cos.grad_fn is None, model.table.weight.grad


@parity
def test_rotary_tables_under_no_grad_in_bfloat16(compile, device):
    """A no_grad submodule of a bfloat16 model returns tensors outside the graph."""
    model = Embedder(GuardedRotary(8)).to(device, torch.bfloat16)
    return compile(model)(torch.randint(11, (1, 6), device=device))


@parity
def test_optimizer_step_is_not_dead_code(compile, device):
    """A step that returns nothing still updates every parameter."""
    model = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25, foreach=True)
    step = compile(lambda: optimizer.step())
    x = torch.randn(5, 3, device=device)
    for _ in range(2):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        step()
    return list(model.parameters())


@parity
def test_transformer_block_gradients(compile, device):
    """Sizes and scales computed in Python reach the backward of a whole block."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(8)
            self.qkv = nn.Linear(8, 24)
            self.out = nn.Linear(8, 8)

        def forward(self, x):
            batch, length, width = x.shape
            qkv = self.qkv(self.norm(x)).view(batch, length, 3, 2, width // 2)
            q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind(0)
            weights = (q @ k.transpose(-1, -2) / (width // 2) ** 0.5).softmax(-1)
            mixed = (weights @ v).transpose(1, 2).reshape(batch, length, width)
            return x + F.gelu(self.out(mixed))

    block = Block().to(device)
    x = torch.randn(2, 3, 8, device=device, requires_grad=True)
    y = compile(block)(x)
    y.square().mean().backward()
    return y, x.grad, [p.grad for p in block.parameters()]


@parity
def test_tied_weights_sum_their_gradients(compile, device):
    """A parameter with two names gets both gradients, and none for padding lookups."""
    model = nn.Sequential(nn.Embedding(5, 3, padding_idx=0), nn.Linear(3, 5)).to(device)
    model[1].weight = model[0].weight
    compile(model)(torch.tensor([0, 2, 2, 4], device=device)).tanh().sum().backward()
    return [p.grad for p in model.parameters()]


@parity
def test_skipped_branch_keeps_grad_none(compile, device):
    """Parameters that are skipped, or used only in a comparison, get no gradient."""

    class Router(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate = nn.Parameter(torch.randn(3))
            self.left = nn.Linear(3, 3)
            self.right = nn.Linear(3, 3)

        def forward(self, x, go_left):
            return (self.left(x) if go_left else self.right(x)) * (self.gate > 0)

    model = Router().to(device)
    compiled, seen = compile(model), []
    for go_left in (True, False):
        model.zero_grad()
        compiled(torch.ones(2, 3, device=device), go_left).sum().backward()
        seen.append([p.grad for p in model.parameters()])
    return seen


@parity
def test_parameter_is_frozen_and_unfrozen(compile, device):
    """Changing requires_grad on a parameter takes effect on the next call."""
    model = nn.Linear(3, 2).to(device)
    compiled, x, seen = compile(model), torch.randn(4, 3, device=device), []
    for trainable in (False, True, False):
        model.zero_grad()
        model.weight.requires_grad_(trainable)
        compiled(x).square().sum().backward()
        seen.append((model.weight.grad, model.bias.grad))
    return seen


@parity
def test_batch_norm_across_train_and_eval(compile, device):
    """Running statistics move once per training call and never in evaluation."""
    model = nn.BatchNorm1d(3).to(device)
    compiled, seen = compile(model), []
    for training in (True, False, True):
        model.train(training)
        y = compiled(torch.randn(6, 3, device=device))
        y.sin().sum().backward()
        seen.append((y, [b.clone() for b in model.buffers()]))
    return seen, model.weight.grad


@parity
def test_forward_hook_added_after_first_call(compile, device):
    """A submodule's forward hook applies from its registration to its removal."""
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).to(device)
    compiled, x = compile(model), torch.randn(2, 3, device=device)
    before = compiled(x)
    with model[0].register_forward_hook(lambda module, args, y: -y):
        during = compiled(x)
    return before, during, compiled(x)


@parity
def test_module_backward_hook(compile, device):
    """A submodule's full backward hook rewrites the gradient of its input."""
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh()).to(device)
    model[1].register_full_backward_hook(lambda module, grads, _: (grads[0] * 4,))
    x = torch.randn(2, 3, device=device, requires_grad=True)
    compile(model)(x).sum().backward()
    return x.grad


@parity
def test_state_dict_matches_plain_module(compile, device):
    """A compiled module saves and loads checkpoints with the original keys."""
    compiled = compile(nn.Linear(3, 2).to(device))
    donor, x = nn.Linear(3, 2).to(device), torch.randn(4, 3, device=device)
    before = compiled(x)
    compiled.load_state_dict(donor.state_dict(), strict=False)
    return list(compiled.state_dict()), before, compiled(x)


@parity
def test_deep_copy_uses_its_own_weights(compile, device):
    """A deep copy of a compiled module reads and trains its own parameters."""
    original = compile(nn.Linear(3, 2).to(device))
    x = torch.randn(4, 3, device=device)
    original(x)
    twin = copy.deepcopy(original)
    with torch.no_grad():
        for p in twin.parameters():
            p.add_(1)
    y = twin(x)
    y.sum().backward()
    return y, original(x), [p.grad for m in (original, twin) for p in m.parameters()]


@parity
def test_adam_follows_schedule_and_missing_grads(compile, device):
    """A compiled step uses the current rate and skips parameters without a grad."""
    a, b = (nn.Parameter(torch.randn(3, device=device)) for _ in range(2))
    optimizer = torch.optim.AdamW([a, b], foreach=True)
    step = compile(lambda: optimizer.step())
    for rate, train_b in [(0.1, True), (0.05, False), (0.2, True)]:
        optimizer.param_groups[0]["lr"] = rate
        a.grad = a.detach().cos()
        b.grad = b.detach().sin() if train_b else None
        step()
    return a, b


@parity
def test_two_forwards_through_batch_norm_before_one_backward(compile, device):
    model = nn.BatchNorm1d(3).to(device)
    compiled = compile(model)
    sum(compiled(x).sin().sum() for x in torch.randn(2, 4, 3, device=device)).backward()
    return model.weight.grad, list(model.buffers())


@parity
def test_spectral_norm_iterates_once_a_call(compile, device):
    model = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3).to(device))
    compiled, x = compile(model), torch.randn(2, 3, device=device)
    (compiled(x) - compiled(x * 2)).sum().backward()
    return list(model.buffers()), [p.grad for p in model.parameters()]


@parity
def test_embedding_with_max_norm_rescales_its_rows(compile, device):
    model = nn.Embedding(4, 3, max_norm=0.5, scale_grad_by_freq=True).to(device)
    y = compile(model)(torch.tensor([1, 1, 2], device=device))
    y.sum().backward()
    return y, model.weight, model.weight.grad


@parity
def test_replaced_and_converted_parameters_are_followed(compile, device):
    model, x = nn.Linear(3, 3).to(device), torch.randn(2, 3, device=device)
    compiled = compile(model)
    ys = [compiled(x)]
    model.weight = nn.Parameter(torch.randn(3, 3, device=device))
    ys.append(compiled(x))
    model.weight.data = torch.randn(3, 3, device=device).t()
    ys.append(compiled(x))
    return ys, compiled.double()(x.double())


@parity
def test_state_kept_on_the_module_carries_gradients_across_calls(compile, device):
    class Cell(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.state = nn.Parameter(torch.randn(3)), 0

        def forward(self, x):
            self.state = (self.state * self.weight + x).tanh()
            return self.state.sum()

    cell = Cell().to(device)
    compiled = compile(cell)
    sum(compiled(x) for x in torch.randn(3, 3, device=device)).backward()
    return cell.state, cell.weight.grad


@parity
def test_functional_call_substitutes_the_parameters(compile, device):
    model = nn.Linear(3, 2, bias=False).to(device)
    compiled, x, w = compile(model), torch.randn(2, 3, device=device), leaf(2, 3, device=device)
    before = compiled(x)
    torch.func.functional_call(compiled, {"weight": w * 2}, (x,)).sum().backward()
    return before, w.grad, model.weight.grad


@parity
def test_lazy_module_is_initialized_at_the_first_call(compile, device):
    model = nn.LazyLinear(2, device=device)
    return compile(model)(torch.ones(2, 3, device=device)), model.weight


@parity(fallback=torch_before("2.16"), devices=REAL_DEVICES)
def test_recurrent_layer(compile, device):
    model, x = nn.LSTM(2, 2).to(device), leaf(3, 1, 2, device=device)
    y = compile(lambda x: model(x)[0].sin())(x)
    return y, torch.autograd.grad(y.sum(), x)


@parity
def test_attention_with_a_padding_mask(compile, device):
    model, x = (
        nn.MultiheadAttention(4, 2, batch_first=True).to(device),
        leaf(2, 3, 4, device=device),
    )
    mask = torch.tensor([[False, False, True], [False, True, True]], device=device)
    y, weights = compile(model)(x, x, x, key_padding_mask=mask, need_weights=False)
    return y, layout(y), weights, torch.autograd.grad(y.square().sum(), x)


@pytest.mark.parametrize("is_decoder", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_layers_of_a_stack_are_compiled_after_it_has_looked_at_its_mask(is_decoder):
    x, causal = torch.randn(3, 1, 4), nn.Transformer.generate_square_subsequent_mask(3)
    model = nn.Transformer(4, 2, 1, 1, 8, dropout=0.0) if is_decoder else None
    model = model or nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, 0.0), 2, None, False)
    program = fulgurite.lower(model)
    for mask in (causal, causal.T):
        given = (x, x, None, mask) if is_decoder else (x, mask)
        torch.testing.assert_close(program(*given), model(*given))
    compiled = {name for graph in program.graphs if graph.artifact for name in graph.weights}
    assert compiled == dict(model.named_parameters()).keys()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_encoder_gives_zeros_for_padding_where_eager_does():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    given = torch.randn(2, 2, 4), None, torch.tensor([[False, True], [False, False]])
    program = fulgurite.lower(model)
    torch.testing.assert_close(program(*given), model(*given))
    assert len(program.graphs) == 1 and not program.explain().graph_breaks
    with torch.no_grad():
        torch.testing.assert_close(program(*given), model(*given))
