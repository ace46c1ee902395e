import pytest
import torch
from torch.testing import assert_close

import fulgurite
from fulgurite import InvalidIR, aten, prim

STAGES = ["", "autodiff", "autodiff,decompose,rematerialize,fuse"]


def swapped_in(kernel, rule, stage, **options):
    """`x * y`, computed by `kernel`."""
    product = fulgurite.kernel_op("test.product", kernel, **options)(lambda x, y: x.type)
    if rule:
        fulgurite.gradient(product)(rule)
    swap = fulgurite.rewrite(aten("mul.Tensor"))(lambda op, x, y: product(x, y))
    return fulgurite.lower(lambda x, y: x * y).run_passes([swap, stage])


def opaque(x, y):
    assert x.is_contiguous() and y.is_contiguous()
    return torch.from_numpy(x.numpy() * y.numpy())


def product_rule(grad, out, x, y):
    return grad * y, grad * x


def pair(grad=True):
    return [torch.randn(3, 2, dtype=torch.float64).t().requires_grad_(grad) for _ in "xy"]


@pytest.mark.parametrize("stage", STAGES)
def test_gradients_of_both_orders(stage):
    program, (x, y) = swapped_in(opaque, product_rule, stage), pair()
    assert_close(program(x, y), x * y)
    assert "test.product" in str(program)
    assert torch.autograd.gradcheck(program, (x, y), fast_mode=True)
    assert torch.autograd.gradgradcheck(program, (x, y), fast_mode=True)


def test_grad_is_inferred_from_any_operand():
    x, y = pair()
    swapped_in(opaque, product_rule, "autodiff")(x.detach(), y).sum().backward()
    assert_close(y.grad, x)


def test_second_order_needs_a_rule_for_the_backward_kernel():
    backward = fulgurite.kernel_op("test.backward", opaque)(lambda x, y: x.type)
    rule = lambda grad, out, x, y: (backward(grad, y), backward(grad, x))
    x, y = pair()
    out = swapped_in(opaque, rule, "autodiff")(x, y).sum()
    (slope,) = torch.autograd.grad(out, x, create_graph=True)
    assert_close(slope, y)
    with pytest.raises(InvalidIR, match=r"gradient of test\.backward, there is no rule"):
        slope.sum().backward()


@pytest.mark.parametrize("stage", STAGES[:2])
@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (None, "there is no rule; define one with @fulgurite.gradient"),
        (lambda grad, out, x, y: None, "must return a gradient for each argument"),
        (lambda grad, out, x, y: NotImplemented, "must return a gradient for each argument"),
        (lambda grad, out, x, y: grad * y, "gives nothing for 'y'"),
        (lambda grad, out, x, y: (prim.permute(grad, [1, 0]), grad), r"gives .*\[3, 2\].* for 'x'"),
    ],
)
def test_gradient_is_never_silently_missing(stage, rule, message):
    with pytest.raises(InvalidIR, match=message):
        swapped_in(opaque, rule, stage)(*pair()).sum().backward()


def test_no_rule_is_needed_without_grad():
    x, y = pair(grad=False)
    assert_close(swapped_in(opaque, None, "default")(x, y), x * y)


@pytest.mark.parametrize("fresh", [False, True])
def test_result_never_aliases_an_operand(fresh):
    x = torch.ones(4)
    swapped_in(lambda x, y: x, None, "", fresh=fresh)(x, torch.ones(4)).zero_()
    assert x.all()


def test_kernel_may_reuse_its_buffer():
    buffer = torch.empty(4)
    program = swapped_in(lambda x, y: torch.mul(x, y, out=buffer), None, "")
    first, second = (program(torch.full((4,), k), torch.ones(4)) for k in (2.0, 3.0))
    assert (first[0], second[0]) == (2, 3)


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x, y: (x * y)[:1], r"returned .*\[1\].*, but its type rule says .*\[4\]"),
        (lambda x, y: None, "returned None"),
        (lambda x, y: x.mul_(y), "wrote to an argument"),
    ],
)
def test_kernel_is_held_to_its_contract(kernel, message):
    with pytest.raises(RuntimeError, match=message):
        swapped_in(kernel, None, "")(torch.ones(4), torch.ones(4))


@pytest.mark.parametrize("stage", STAGES[:2])
def test_several_results_numbers_and_symbolic_sizes(stage):
    @fulgurite.kernel_op("test.scaled", lambda x, by: (x * by, x > 0))
    def scaled(x, by=1.0):
        return x.type, x.type.replace(dtype=torch.bool)

    fulgurite.gradient(scaled)(lambda grads, outs, x, by: grads[0] * by)
    module = fulgurite.parse_module("""
        !g = !torch.tensor<[s0], f32, "cpu", grad>
        func.func @main(%x: !g, %k: !torch.scalar<f64, symbolic>) -> !g {
          %0, %1 = test.scaled(%x, by = %k) : !g, !torch.tensor<[s0], bool, "cpu">
          func.return %0 : !g
        }""")
    fulgurite.run_pipeline(module, stage)
    run = fulgurite.Executable(fulgurite.parse_module(fulgurite.format_module(module)))
    for size, k in ((3, 2.0), (5, 0.5)):
        x = torch.randn(size, requires_grad=True)
        assert_close(torch.autograd.grad(run(x, k)[0].sum(), x)[0], torch.full((size,), k))


@pytest.mark.parametrize("name", ["prim.exp", "torch.aten.mm.default", "nodot", "a.b c"])
def test_name_needs_its_own_namespace(name):
    with pytest.raises(ValueError, match="namespace of your own"):
        fulgurite.kernel_op(name, opaque)
