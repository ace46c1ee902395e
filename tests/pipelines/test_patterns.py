"""Patterns of several ops, and counting matches."""

import pickle
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import fulgurite
from fulgurite import InvalidIR, PassFailed, aten


def leaf(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def outcome(function, inputs):
    """The results, whether they have grad, and the gradients."""
    torch.manual_seed(1)
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((y.float().sin() * n).sum() for n, y in enumerate(results, 1))
    leaves = [x for x in inputs if getattr(x, "requires_grad", False)]
    grads = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad else ()
    return results, [y.requires_grad for y in results], grads


def count(step, model, *inputs, before=(), **options):
    """How often the pass matches. The program has to stay equal to eager."""
    program = fulgurite.lower(model, fallback=False, **options).run_passes([before, step])
    is_half = any(getattr(x, "dtype", None) == torch.bfloat16 for x in inputs)
    close = {"rtol": 0.05, "atol": 0.05} if is_half else {}
    torch.testing.assert_close(outcome(program, inputs), outcome(model, inputs), **close)
    count.remarks = " ".join(remark.message for remark in program.explain().remarks)
    count.text = str(program)
    return program.explain().matches[step.name]


def itself(function, **options):
    """Whatever this matches wrongly shows in the results."""
    return fulgurite.pattern(function, **options)(function)


def rms_norm(x, weight, eps: float):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


@fulgurite.pattern(rms_norm)
def fuse_norm(x, weight, eps):
    return F.rms_norm(x, weight.shape, weight, eps)


def swish(x):
    return x * torch.sigmoid(x)


@fulgurite.pattern(swish)
def use_silu(x):
    return F.silu(x)


def test_one_pattern_matches_all_ranks_dtypes_and_scalars():
    def model(a, b, c, w):
        return rms_norm(a, w, 1e-6), rms_norm(b, w.bfloat16(), 0.5), rms_norm(c.mT, w, 1)

    inputs = leaf(6), leaf(2, 1, 3, 2, 6, dtype=torch.bfloat16), leaf(2, 6, 3), leaf(6)
    assert count(fuse_norm, model, *inputs) == 3


def test_symbolic_sizes_and_floats_need_no_recompile():
    def model(x, w, eps):
        return checkpoint(rms_norm, rms_norm(x, w, eps), w, eps, use_reentrant=False)

    program = fulgurite.lower(model, dynamic=True).run_passes(itself(rms_norm))
    for inputs in [(leaf(3, 6), leaf(6), 0.25), (leaf(5, 7), leaf(7), 0.5)]:
        torch.testing.assert_close(outcome(program, inputs), outcome(model, inputs))
    assert len(program.graphs) == 1 and program.explain().matches == {"rms-norm": 2}


def test_a_branch_on_a_size_is_guarded():
    def sometimes(x):
        return x.sin() * (2 if x.shape[0] < 10 else 3)

    program = fulgurite.lower(lambda x: x.sin() * 2, dynamic=True).run_passes(itself(sometimes))
    for x in (leaf(4), leaf(20)):
        torch.testing.assert_close(program(x), x.sin() * 2)
    assert [graph.matches for graph in program.explain().graphs] == [
        {"sometimes": n} for n in (1, 0)
    ]


def attention(q, k, v, scale: float):
    return torch.softmax(q @ k.transpose(-2, -1) * scale, -1) @ v


@pytest.mark.parametrize("before", ["", pytest.param("canonicalize,cse", marks=pytest.mark.sweep)])
def test_matmuls_match_whatever_their_ranks_and_strides(before):
    @fulgurite.pattern(attention)
    def fused(q, k, v, scale):
        ranks.append(q.ndim)
        return F.scaled_dot_product_attention(q, k, v, scale=scale)

    def model(x, y):
        q, k, v = (part.view(2, 5, 3, 4).transpose(1, 2) for part in x.chunk(3, -1))
        return (0.3 * (q @ k.mT)).softmax(3) @ v, (y @ y.T * 2).softmax(1) @ y

    ranks = []
    assert count(fused, model, leaf(2, 5, 36), leaf(3, 4), before=before) == 2
    assert set(ranks) == {2, 4}


def no_grad_inside(x):
    with torch.no_grad():
        gate = torch.sigmoid(x)
    return x * gate


def inner_value_is_returned(x):
    gate = torch.sigmoid(x)
    return x * gate, gate


def written_between(x):
    y = x + 1
    gate = torch.sigmoid(y)
    return y.mul_(2) * gate


@pytest.mark.parametrize(
    ("model", "wanted"),
    [
        (lambda x: torch.sigmoid(x) * x, 1),
        (lambda x: swish(swish(x)), 2),
        (lambda x: torch.no_grad()(swish)(x) + x, 1),
        (lambda x: checkpoint(swish, x, use_reentrant=False), 1),
        (lambda x: x * torch.sigmoid(x + 0), 0),
        (lambda x: x * torch.sigmoid(x.T), 0),
        (lambda x: x * torch.sigmoid(x[0]), 0),
        (lambda x: x * torch.sigmoid(x).T, 0),
        (lambda x: x * torch.sigmoid(x.half()), 0),
        (lambda x: x * torch.sigmoid(x.detach()), 0),
        (lambda x: x.detach() * torch.sigmoid(x), 0),
        (no_grad_inside, 0),
        (inner_value_is_returned, 0),
        (written_between, 0),
    ],
)
def test_a_repeated_argument_and_what_comes_between(model, wanted):
    assert count(use_silu, model, leaf(3, 3)) == wanted
    assert count.text.count("aten.silu") == wanted


def test_constants_and_dims_have_to_be_the_same():
    def centred(x, y):
        return torch.add(x - x.mean(-1, keepdim=True), y, alpha=2) / 0.0

    def model(x, y):
        def like(dim=1, alpha=2, zero=0.0, swap=False):
            a = x - x.mean(dim, keepdim=True)
            return (torch.add(*((y, a) if swap else (a, y)), alpha=alpha) / zero).sign()

        return like(), like(zero=0), like(dim=0), like(alpha=3), like(zero=-0.0), like(swap=True)

    assert count(itself(centred), model, torch.randn(3, 3), torch.randn(3, 3)) == 2
    stacked = itself(lambda x, y: torch.stack([x, y], -1).sin())
    assert count(stacked, lambda x, y: torch.stack([x, y], 1).sin(), leaf(2, 2), leaf(2, 2)) == 0


def test_a_part_of_a_checkpoint_is_left():
    def model(x):
        return x * checkpoint(torch.sigmoid, x, use_reentrant=False) + checkpoint(
            swish, x, use_reentrant=False
        )

    assert count(use_silu, model, leaf(4), before="inline") == 1
    assert "only a part of it is in a checkpoint" in count.remarks
    assert "aten.silu.default(%x) {torch.checkpoint" in count.text.replace("%arg0", "%x")


def dropout_add(x, y):
    return F.dropout(x, 0.5) + y


def twice_dropped(x):
    return F.dropout(x, 0.5) - F.dropout(x, 0.5)


def once_dropped(x):
    kept = F.dropout(x, 0.5)
    return kept - kept


@pytest.mark.parametrize(
    ("function", "model", "wanted"),
    [
        (dropout_add, lambda x: x.cos() + F.dropout(x, 0.5), 1),
        (dropout_add, lambda x: F.dropout(x, 0.5) + torch.rand_like(x), 0),
        (dropout_add, lambda x: (y := F.dropout(x, 0.5)) + y, 0),
        (dropout_add, lambda x: ((y := F.dropout(x, 0.5)) + x) * y, 0),
        (twice_dropped, twice_dropped, 1),
        (twice_dropped, once_dropped, 0),
        (once_dropped, twice_dropped, 0),
    ],
)
def test_random_ops_keep_their_order_and_number(function, model, wanted):
    assert count(itself(function), model, leaf(64)) == wanted


def two_layers(x, a, b):
    return F.linear(x, a), F.linear(x, b)


@fulgurite.pattern(two_layers)
def merge(x, a, b):
    return F.linear(x, torch.cat([a, b])).split([len(a), len(b)], -1)


def test_several_results_with_readers_between_them():
    def model(x, a, b):
        first = F.linear(x, a).tanh()
        second = F.linear(x, b * 2)
        made_of_the_first = F.linear(second, F.linear(second, a).T @ x)
        return first, made_of_the_first

    assert count(merge, model, leaf(4, 4), leaf(4, 4), leaf(4, 4)) == 1
    assert "an argument is computed from a value inside of it" in count.remarks


def test_a_result_that_another_follows_from():
    def add_norm(x, y):
        return (total := x + y), F.layer_norm(total, total.shape[-1:])

    def model(x, y):
        total = x + y
        scaled = total * 3
        return scaled, F.layer_norm(total, (5,))

    assert count(itself(add_norm), model, leaf(2, 5), leaf(5)) == 1


def test_casts_of_autocast_count_as_one_argument():
    def model(x, a, b):
        with torch.autocast("cpu"):
            return x @ a * (x @ b)

    step = itself(lambda x, a, b: x @ a * (x @ b))
    assert count(step, model, torch.randn(2, 3, 4), leaf(4, 4), leaf(4, 4)) == 1


def test_a_pattern_matches_what_it_gives_under_autocast():
    def model(q, k):
        with torch.autocast("cpu"):
            return attention(q, k, k * 2, 0.5)

    step = fulgurite.pattern(attention)(lambda q, k, v, scale: attention(q * scale, k, v, 1))
    program, inputs = fulgurite.lower(model).run_passes(step), (leaf(2, 3, 4), leaf(2, 5, 4))
    torch.testing.assert_close(outcome(program, inputs), outcome(model, inputs))
    assert program.explain().matches == {"<lambda>": 1}


def test_ints_bools_and_none_as_wildcards():
    def layer(x, w, bias: Tensor | None, heads: int, dim: int, keep: bool):
        y = x @ w if bias is None else x @ w + bias
        return y.unflatten(-1, (heads, -1)).sum(dim, keepdim=keep)

    def model(x, w):
        return layer(x, w, None, 3, 0, True), layer(x, w, w[0], 2, -1, False)

    assert count(itself(layer), model, leaf(2, 4), leaf(4, 6)) == 2


def test_arguments_are_guessed_or_given():
    def conv_norm(x, w, mean, var):
        return F.batch_norm(F.conv2d(x, w), mean, var)

    def masked(x, mask):
        return x.masked_fill(mask, 0).exp()

    def fixed(x):
        return x.view(-1, 7).cumsum(0)

    assert count(
        itself(conv_norm), conv_norm, leaf(2, 3, 5, 5), leaf(4, 3, 2, 2), *torch.rand(2, 4)
    )
    assert count(itself(masked), masked, leaf(3), torch.rand(3) > 0.5)
    assert count(itself(fixed, example=(torch.ones(7),)), fixed, leaf(2, 14))
    with pytest.raises(PassFailed, match=r"cannot trace the pattern fixed; .*example=\n.*shape"):
        count(itself(fixed), fixed, leaf(14))


def test_conditions_and_options():
    @fulgurite.pattern(swish, where=lambda op, x: x.ndim == 2 and op.name.endswith("mul.Tensor"))
    def chosen(x, *, most: int = 100):
        return F.silu(x) if x.numel() <= most else None

    def model(x):
        return swish(x), swish(x[0]), swish(x[:1])

    assert (count(chosen, model, leaf(3, 3)), count(chosen(most=3), model, leaf(3, 3))) == (2, 1)
    assert pickle.loads(pickle.dumps(use_silu(must_match=True))).must_match


def test_a_number_for_a_tensor_is_explained():
    step = itself(lambda x, scale: (x * scale).sin(), must_match=True)
    with pytest.raises(PassFailed, match=r"(?s)matched nothing.*'scale' would need .* float"):
        count(step, lambda x: (x * 0.5).sin(), leaf(3))


@pytest.mark.parametrize(
    ("function", "replacement", "error", "message"),
    [
        (swish, lambda x: x.double(), InvalidIR, r"the replacement for .* is .*f64"),
        (swish, lambda x: x.detach(), InvalidIR, "only aten.detach drops it"),
        (swish, lambda x: x @ x[:2], PassFailed, "the replacement fails on"),
        (swish, lambda: 0, TypeError, "the replacement has to take x"),
        (lambda x, k=1.0: x * (1 / k), lambda x, k: x, PassFailed, "no op takes 'k'"),
        (lambda x: x.clone(), lambda x: x, PassFailed, "only a copy or reshape"),
        (lambda x: x.relu_(), lambda x: x, PassFailed, "writes to a tensor"),
        (lambda x, k="a": x, lambda x, k: x, TypeError, "'k' of the pattern"),
        (lambda *x: x, lambda x: x, TypeError, "only positional parameters"),
    ],
)
def test_mistakes(function, replacement, error, message):
    with pytest.raises(error, match=message):
        count(fulgurite.pattern(function)(replacement), swish, leaf(3))


@fulgurite.rewrite(aten("cos"), keeps_values=True)
def shifted_sine(op, x):
    return fulgurite.emit(lambda x: (x + torch.pi / 2).sin(), x) if x.ndim == 1 else None


def test_matches_are_counted_over_graphs_and_shown():
    def model(x):
        x = x.cos().cos()
        torch._dynamo.graph_break()
        return x.cos() + x[None].cos()

    program = fulgurite.lower(model).run_passes(shifted_sine)
    torch.testing.assert_close(program(x := torch.randn(3)), model(x))
    report = program.explain()
    assert report.matches == {"shifted-sine": 3}
    assert [graph.matches["shifted-sine"] for graph in report.graphs] == [2, 1]
    assert "Matches\n  3 x  shifted-sine  test_patterns.py:" in str(report)


def test_no_match_is_counted_or_an_error():
    program = fulgurite.lower(nn.Tanh(), (leaf(3),))
    assert program.run_passes(shifted_sine).explain().matches == {"shifted-sine": 0}
    with pytest.raises(PassFailed, match="matched nothing\n  in pass 'shifted-sine'"):
        program.run_passes(shifted_sine(must_match=True))


def test_example(capsys):
    runpy.run_path(
        str(Path(__file__).parents[2] / "examples/fuse_rms_norm.py"), run_name="__main__"
    )
    assert capsys.readouterr().out.count("{'fuse-rms-norm': 2}") == 2


def test_long_chains_of_views_do_not_multiply_the_traces():
    def heads(x):
        return x.unflatten(-1, (2, 1, 4)).expand(-1, -1, -1, 3, -1).flatten(2, 3).transpose(1, 2)

    def model(x, a, b, c):
        return attention(*(heads(F.linear(x, w)) for w in (a, b, c)), 0.5)

    def three_layers(x, a, b, c):
        calls.append("layers")
        return F.linear(x, a), F.linear(x, b), F.linear(x, c)

    def counted_attention(q, k, v, scale: float):
        calls.append("attention")
        return attention(q, k, v, scale)

    calls, inputs = [], (leaf(3, 5, 8), leaf(8, 8), leaf(8, 8), leaf(8, 8))
    for function in (three_layers, counted_attention):
        assert count(itself(function), model, *inputs) == 1
    # Each of q, k and v could be any of seven values.
    assert calls.count("layers") < 20 and calls.count("attention") < 7**3 / 3


def test_a_random_op_keeps_its_numbers_on_a_transposed_tensor():
    assert count(itself(dropout_add), lambda x: dropout_add(x.T * 2, x), leaf(8, 8)) == 0
    assert "not contiguous" in count.remarks
