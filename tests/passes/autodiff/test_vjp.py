import pytest
import torch
import torch.nn.functional as F

import fulgurite
from fulgurite.ir.verifier import verify
from fulgurite.passes.autodiff.partition import Partitioned

FUNCTIONS = {
    "layer": lambda x, w: F.silu(F.layer_norm(F.linear(x, w), (3,))).softmax(-1),
    "detached": lambda x, w: (x * x.detach()).tanh() @ w.abs(),
    "several": lambda x, w: (x.exp(), x.argmax(), (x @ x).relu() * x, w.detach() + 1),
}


def eager_vjp(function, count):
    def joint(*given):
        results = function(*given[:count])
        results = results if isinstance(results, tuple) else (results,)
        outputs = [y for y in results if y.requires_grad]
        options = {"create_graph": True, "materialize_grads": True}
        return *results, *torch.autograd.grad(outputs, given[:count], given[count:], **options)

    return joint


def leaves(count):
    return [torch.randn(3, 3, dtype=torch.float64, requires_grad=True) for _ in range(count)]


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("rest", ["", "default"])
def test_joint_function_gives_gradients_that_can_be_differentiated(name, rest):
    module = fulgurite.lower(FUNCTIONS[name], leaves(2)).ir
    fulgurite.run_pipeline(module, ["vjp", rest])
    assert fulgurite.parse_module(fulgurite.format_module(module))
    given = leaves(4 if name == "several" else 3)
    pair = fulgurite.Executable(module)(*given), eager_vjp(FUNCTIONS[name], 2)(*given)
    torch.testing.assert_close(*map(list, pair))
    totals = (sum(y.sin().sum() for y in results) for results in pair)
    torch.testing.assert_close(
        *(torch.autograd.grad(total, given, materialize_grads=True) for total in totals)
    )


@pytest.mark.parametrize("name", ["layer", "detached"])
def test_it_applies_to_its_own_result(name):
    module = fulgurite.lower(FUNCTIONS[name], leaves(2)).ir
    fulgurite.run_pipeline(module, "vjp,vjp{create-graph=false},default")
    given = leaves(6)
    expected = eager_vjp(eager_vjp(FUNCTIONS[name], 2), 3)(*given)
    torch.testing.assert_close(list(fulgurite.Executable(module)(*given)), list(expected))


def test_it_refuses_what_it_cannot_do():
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(fulgurite.PassFailed, match="neither writes nor returns a view"):
        fulgurite.run_pipeline(fulgurite.lower(lambda x: (x.sin(), x[0]), (x,)).ir, "vjp")
    with pytest.raises(fulgurite.PassFailed, match="no longer fits the model"):
        fulgurite.lower(lambda x: x.sin(), (x,)).run_passes("vjp")


def test_rematerialize_works_on_a_valid_joint_function():
    module = fulgurite.lower(FUNCTIONS["several"], leaves(2)).run_passes("autodiff").ir
    before, partitioned = fulgurite.format_module(module), Partitioned.of(module)
    joint, _ = partitioned.join()
    verify(module, thorough=True)
    text = fulgurite.format_module(module)
    assert text.count("torch.pullback()") == 2 and fulgurite.parse_module(text)
    partitioned.replace(joint.partition())
    verify(module, thorough=True)
    assert fulgurite.format_module(module).count("\n") == before.count("\n")
