"""`prim.linear_scan`, against the loop that it stands for."""

import functools

import pytest
import torch

import fulgurite
from fulgurite.ir.errors import Diagnostic


def module(length, reverse=False, device="cpu", steps=None):
    steps = steps or (f"{length} - 1" if isinstance(length, str) else length - 1)
    return fulgurite.parse_module(f"""
    !a = !torch.tensor<[2, {steps}, 3], f64, "{device}", grad>
    !b = !torch.tensor<[2, {length}, 3], f64, "{device}", grad>
    func.func @main(%a: !a, %b: !b) -> !b {{
      %0 = prim.linear_scan(%a, %b, 1, reverse = {str(reverse).lower()}) : !b
      func.return %0 : !b
    }}""")


def loop(a, b, reverse=False):
    if reverse:
        return loop(a.flip(1), b.flip(1)).flip(1)
    states = [b[:, 0]]
    for t in range(a.shape[1]):
        states.append(a[:, t] * states[-1] + b[:, t + 1])
    return torch.stack(states, 1)


def operands(length, device="cpu"):
    shapes = (2, length - 1, 3), (2, length, 3)
    return [torch.randn(x, dtype=torch.float64).to(device).requires_grad_() for x in shapes]


def check(module, pipeline, lengths, reverse, device="cpu"):
    fulgurite.run_pipeline(module, pipeline)
    program = fulgurite.Executable(module)
    for length in lengths:
        given = operands(length, device)
        (got,), expected = program(*given), loop(*given, reverse)
        torch.testing.assert_close(got, expected)
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sin().sum(), given) for y in (got, expected))
        )


both_ways = pytest.mark.parametrize("reverse", [False, True])


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def test_it_differentiates_and_fuses(device):
    check(compiled := module(9, device=device), "default", [9], False, device)
    assert not list(fulgurite.ops(compiled, "torch.aten.stack.default"))
    assert "fusion.launch" in fulgurite.format_module(compiled)


@both_ways
@pytest.mark.parametrize(("length", "lengths"), [(2, [2]), ("s0", [2, 16, 67])])
def test_a_target_without_it_gets_a_tree(length, lengths, reverse):
    check(compiled := module(length, reverse), "autodiff,fuse{target=nvfuser}", lengths, reverse)
    assert fulgurite.format_module(compiled).count("linear_scan") == 1  # That of the reference.


@both_ways
def test_tangents(reverse):
    fulgurite.run_pipeline(compiled := module(5, reverse), "jvp")
    given, tangents = operands(5), operands(5)
    expected = torch.func.jvp(functools.partial(loop, reverse=reverse), (*given,), (*tangents,))
    torch.testing.assert_close(tuple(fulgurite.Executable(compiled)(*given, *tangents)), expected)


def test_batches():
    fulgurite.run_pipeline(compiled := module(5), "vmap{in-dims=none,0 size=4}")
    a, b = operands(5)[0], torch.stack([operands(5)[1] for _ in range(4)])
    (got,) = fulgurite.Executable(compiled)(a, b)
    torch.testing.assert_close(got, torch.vmap(loop, (None, 0))(a, b))


def test_a_factor_for_the_first_term_is_refused():
    with pytest.raises(Diagnostic, match="one factor less"):
        module(4, steps=4)
