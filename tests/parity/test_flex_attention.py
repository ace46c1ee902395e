import contextlib
from unittest import mock

import pytest
import torch
from lowering.tiled_programs import count_whole, tiled_kernels
from parity.harness import layout, leaf, parity, raised
from torch.nn.attention import flex_attention as flex
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

import fulgurite
from fulgurite.analysis.masks import masks_of
from fulgurite.analysis.tiles import tiling_of
from fulgurite.dialects import fusion

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
LENGTH = 24


def with_gradients_on_cpu(function):
    """Eager's formulas hold there too, but it refuses to use them. A Program needs no help."""
    if isinstance(function, fulgurite.Program):
        return contextlib.nullcontext()
    return mock.patch.object(flex, "_validate_device", lambda *_: None)


def step(function, *leaves):
    with with_gradients_on_cpu(function):
        results = function(*leaves)
    seeds = [torch.randn(y.shape).to(y) for y in results]
    return results, layout(results[0]), torch.autograd.grad(results, leaves, seeds)


@parity
def test_learned_bias_shared_keys_and_hidden_rows(compile, device):
    document = torch.arange(LENGTH, device=device) // 10

    def earlier_in_document(b, h, i, j):
        return (document[i] == document[j]) & (j < i)

    mask = create_block_mask(earlier_in_document, None, None, LENGTH, LENGTH, device, 16)

    def model(q, k, v, by_distance, slopes):
        def modified(score, b, h, i, j):
            # The root is NaN where the mask hides it.
            return score / 2 * (i - j).sqrt() + by_distance[h, i - j] * slopes[1][b]

        options = {"scale": 0.1, "enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        out, aux = flex_attention(q.transpose(1, 2), k, v, modified, mask, **options)
        return out, aux.lse

    shapes = (2, LENGTH, 4, 16), (2, 2, LENGTH, 16), (2, 2, LENGTH, 32), (4, LENGTH), (2, 2)
    return step(compile(model), *(leaf(*shape, device=device) for shape in shapes))


@parity
def test_scores_stay_out_of_memory_and_hidden_tiles_are_skipped(compile, device):
    n = 130
    mask = create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < 40), None, None, n, n, device)

    def model(q, k, slopes):
        def modified(score, b, h, i, j):
            return 5 * torch.tanh(score / 5) + slopes[h] * (j - i) / 40

        return (flex_attention(q, k, k, modified, mask),)

    program, shapes = compile(model), ((2, 2, n, 16), (2, 2, n, 16), (2,))
    results = step(program, *(leaf(*shape, device=device) for shape in shapes))
    if isinstance(program, fulgurite.Program) and device == "cpu":
        bodies = [fusion.body_of(kernel.op) for kernel in tiled_kernels(program)]
        assert len(bodies) == 2 and all(masks_of(body, tiling_of(body)) for body in bodies)
        assert not count_whole(program, n * n)
    return results


@parity
def test_mask_that_the_model_makes_for_each_length(compile, device):
    def model(q, ends):
        def unpadded(b, h, i, j):
            return j < ends[b]

        n = q.shape[2]
        return flex_attention(q, q, q, None, create_block_mask(unpadded, 2, None, n, n, device))

    program, ends = compile(model), torch.tensor([0, 7], device=device)
    outputs = [program(torch.randn(2, 3, n, 16, device=device), ends) for n in (LENGTH, 10)]
    assert not isinstance(program, fulgurite.Program) or "sort" not in str(program)
    return outputs


@parity(devices=["cpu"])
def test_mask_that_leaves_the_graph(compile, device):
    def model(ends):
        return create_block_mask(lambda b, h, i, j: j < ends[b], 2, None, 40, 40, device, 16)

    mask = compile(model)(torch.tensor([20, 40]))
    return mask.kv_num_blocks, mask.kv_indices, mask.full_q_num_blocks, mask.to_dense()


@parity(devices=["cpu"])
def test_lists_of_blocks_hide_nothing_as_in_eager(compile, device):
    diagonal = torch.ones(1, 1, 2, dtype=torch.int32), torch.tensor([[[[0, 1], [1, 0]]]]).int()
    mask = flex.BlockMask.from_kv_blocks(*diagonal, BLOCK_SIZE=LENGTH // 2)
    q = torch.randn(1, 2, LENGTH, 16)
    with torch.autocast("cpu"):
        return compile(lambda q: flex_attention(q, q, q, block_mask=mask))(q)


@parity(fallback=True, devices=["cpu"])
def test_unsupported_op_in_score_mod(compile, device):
    def modified(score, b, h, i, j):
        return torch.cond(q.sum() > 0, torch.sin, torch.cos, (score,))

    q = torch.randn(1, 2, LENGTH, 16)
    return compile(lambda q: flex_attention(q, q, q, modified))(q)


@parity(devices=["cpu"])
def test_bad_index_in_score_mod(compile, device):
    q, bias = torch.randn(1, 2, LENGTH, 16), torch.randn(LENGTH)
    program = compile(lambda n: flex_attention(q, q, q, lambda s, b, h, i, j: s + bias[j + n]))
    return program(torch.tensor(0)), raised(lambda: program(torch.tensor(1)))
