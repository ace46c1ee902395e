"""A pointwise prim is added in one file, this one, and runs on every target."""

import pytest
import torch

import fulgurite
from fulgurite import aten, prim
from fulgurite.dialects import fusion


def model(x):
    return (torch.hypot(x.asinh(), torch.full_like(x, 2)) ** (1 / 3)).sum(-1)


def lowered(target):
    cube_root = prim.pointwise_op(
        "cube_root",
        "The cube root.",
        lambda x: x.sign() * x.abs() ** (1 / 3),
        lambda grad, out, x: grad / (3 * out * out),
        spellings={"c": "cbrt{f}({0})", "triton": "libdevice.cbrt({0})"},
        expansion=lambda x: prim.copysign(prim.pow(prim.abs(x), 1 / 3), x),
    )
    inverse_sinh = prim.pointwise_op(
        "inverse_sinh",
        "The inverse hyperbolic sine.",
        torch.asinh,
        lambda grad, out, x: grad * prim.rsqrt(x * x + 1),
        spellings={"c": "asinh{f}({0})", "triton": "libdevice.asinh({0})", "nvfuser": "asinh"},
    )
    hypotenuse = prim.pointwise_op(
        "hypotenuse",
        "The length of the vector `(a, b)`.",
        torch.hypot,
        lambda grad, out, a, b: (grad * a / out, grad * b / out),
        operands="ab",
        expansion=lambda a, b: prim.sqrt(a * a + b * b),
        cost=12,
    )
    fulgurite.decomposition(aten("asinh"), exact_gradient=True)(lambda out, x: inverse_sinh(x))
    fulgurite.decomposition("hypot", exact_gradient=True)(lambda out, a, b: hypotenuse(a, b))

    @fulgurite.rewrite(aten("pow.Tensor_Scalar"))
    def use_cube_root(op, x, exponent):
        return cube_root(x)

    return fulgurite.lower(model).run_passes(
        [use_cube_root, f"decompose,default{{target={target}}}"]
    )


@pytest.mark.parametrize(
    ("target", "device", "expanded"),
    [
        ("c", "cpu", {"hypotenuse"}),
        pytest.param(
            "triton", "cuda", {"hypotenuse"}, marks=[pytest.mark.cuda, pytest.mark.triton]
        ),
        pytest.param(
            "nvfuser",
            "cuda",
            {"hypotenuse", "cube_root"},
            marks=[pytest.mark.cuda, pytest.mark.nvfuser],
        ),
    ],
)
def test_it_runs_in_kernels(target, device, expanded):
    program, x = lowered(target), torch.randn(5, 33, device=device, requires_grad=True)
    got, want = program(x), model(x)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, want)))
    report = program.explain()
    assert not report.fallbacks and {kernel.target for kernel in report.kernels} == {target}
    kernels = fusion.kernels(fulgurite.parse_module(str(program)))
    kept = {op.name.removeprefix("prim.") for kernel in kernels for op in kernel.body.ops}
    assert {"cube_root", "inverse_sinh", "hypotenuse"} - kept == expanded


def test_a_target_without_a_spelling_is_named():
    only_c = prim.pointwise_op("only_c", "", torch.erfc, spellings={"c": "erfc{f}({0})"})
    fulgurite.decomposition("erfc")(lambda out, x: only_c(x))
    program = fulgurite.lower(lambda x: x.erfc(), (torch.ones(3),))
    (left,) = program.run_passes("default{target=triton}").explain().unfused
    assert "prim.only_c has no spelling for triton" in left.reason


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [("exp", {"expansion": prim.exp2}, "no built-in op has"), ("bare", {}, "needs an expansion")],
)
def test_wrong_definition(name, options, message):
    with pytest.raises(ValueError, match=message):
        prim.pointwise_op(name, "", torch.exp, **options)
