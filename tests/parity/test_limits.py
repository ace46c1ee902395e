"""Each difference from eager that docs/limits.md lists. A test fails once its limit is gone."""

import pytest
import torch
import torch.nn.functional as F
from parity.harness import raised, warned

import fulgurite

mended_in_later_torch = pytest.mark.skipif(torch.__version__ >= "2.14", reason="gone by torch 2.16")


def compile(function):
    return fulgurite.lower(function).run_passes("default")


def dynamo_alone(function):
    return torch.compile(function, backend="eager")


def leaf(*shape):
    return torch.randn(shape, requires_grad=True)


def differs_through_dynamo(observe):
    eager = observe(lambda function: function)
    return observe(compile) == observe(dynamo_alone) != eager


def test_handler_misses_an_error_behind_a_graph_break():
    def guarded(count, x, i):
        count += 1
        torch._dynamo.graph_break()
        try:
            return x[i]
        except IndexError:
            return x

    def observe(wrap):
        return raised(lambda: wrap(guarded)(torch.zeros(()), torch.ones(3), torch.tensor([3])))

    assert differs_through_dynamo(observe)


def test_python_warning_of_a_torch_function_is_given_only_while_compiling():
    def observe(wrap):
        loss, x = wrap(lambda a, b: F.mse_loss(a, b)), torch.randn(3, 1)
        warned(lambda: loss(x, x[:, 0]), "target size")
        return warned(lambda: loss(x, x[:, 0]), "target size")

    assert observe(lambda function: function) and not observe(compile)


@mended_in_later_torch
def test_warning_of_a_kernel_goes_to_standard_error(capfd):
    assert not warned(lambda: compile(lambda x: x.std())(torch.ones(1)), "degrees of freedom")
    assert "degrees of freedom" in capfd.readouterr().err


def test_double_backward_from_a_tape_raises_after_any_input_is_overwritten():
    x, noise = leaf(4), torch.randn(4)
    y = compile(lambda x, noise: ((x + noise).sin() + x.sgn()).sum())(x, noise)
    noise.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y, x, create_graph=True)


def test_backward_by_some_inputs_frees_the_graph_for_the_others():
    a, b, f = leaf(), leaf(), compile(lambda a, b: a.sin() + b.cos())
    y = f(a, b)
    y.backward(inputs=[a], retain_graph=True)
    y.backward(inputs=[b])
    torch.testing.assert_close((a.grad, b.grad), (a.cos(), -b.sin()))
    y = f(a, b)
    y.backward(inputs=[a])
    with pytest.raises(RuntimeError, match="second time"):
        y.backward(inputs=[b])


def test_gradient_is_right_where_eager_objects_to_a_write_to_an_updated_input():
    x, w = torch.ones(4), leaf(4)
    loss = compile(lambda x, w: (x.mul_(2) * w).sum())(x, w)
    x.zero_()
    assert torch.autograd.grad(loss, w)[0].tolist() == [2] * 4


def test_float_that_an_operator_takes_as_a_constant_compiles_once_for_each_value():
    program = compile(lambda x, p: F.dropout(x, p))
    for p in (0.1, 0.2, 0.3):
        program(torch.ones(4), p)
    assert program.explain().compilations == 3


def test_nan_at_a_position_that_a_causal_mask_hides_stays_hidden():
    def attend(q, k):
        return F.scaled_dot_product_attention(q, k, q, torch.ones(2, 2, dtype=torch.bool).tril())

    q, k = torch.randn(2, 1, 1, 2, 8)
    k[..., 1, :] = torch.nan
    assert (
        attend(q, k)[..., 0, :].isnan().all() and compile(attend)(q, k)[..., 0, :].isfinite().all()
    )


def test_loop_follows_a_write_through_data_as_a_python_loop_does():
    def gradient(loop):
        torch.manual_seed(0)
        w, xs = leaf(3, 3), leaf(2, 3)
        y = loop(w, xs)
        w.data.mul_(2)
        return torch.cat(torch.autograd.grad(y.sum(), (w, xs)))

    def mapped(w, xs):
        return torch._higher_order_ops.map(lambda x: (x @ w).sin(), xs)

    program = compile(mapped)
    ours = gradient(program)
    torch.testing.assert_close(
        ours, gradient(lambda w, xs: torch.stack([(x @ w).sin() for x in xs]))
    )
    assert program.graphs[0].artifact and not torch.allclose(ours, gradient(mapped))


def test_hook_of_a_parameter_that_raises_leaves_other_gradients_finished():
    def finished(wrap):
        a, b = leaf(3), leaf(3)
        a.register_hook(lambda grad: {}[0])
        assert raised(wrap(lambda a, b: a.sin() * b)(a, b).sum().backward) is KeyError
        return b.grad is not None

    assert finished(lambda function: function) and not finished(compile)
