"""Compares kernels with the meaning of their regions, and programs with eager."""

import functools

import pytest
import torch
from lowering.nvfuser.prim_cases import PRIM_CASES
from lowering.nvfuser.programs import PROGRAMS, VARIANTS

import fulgurite
from fulgurite.dialects import fusion
from fulgurite.ir import sizes
from fulgurite.ir.op import module_of
from fulgurite.lowering.host.kernels import Launcher
from fulgurite.lowering.nvfuser import TARGET

PIPELINE = "default{target=nvfuser}"

each_prim_case = pytest.mark.parametrize("case", PRIM_CASES.values(), ids=PRIM_CASES)
each_program = pytest.mark.parametrize("case", PROGRAMS.values(), ids=PROGRAMS)
each_variant = pytest.mark.parametrize(("dtype", "dynamic"), VARIANTS.values(), ids=VARIANTS)


def interpreted(kernel):
    """A launcher that has been given nothing built runs the `prim` ops."""
    launches = fusion.fused_ops(module_of(kernel.op))
    return Launcher(next(op for op in launches if op.literals[0] == kernel.op.literals[0]))


def checked_call(region, kernel, symbols, operands, *, signed_zeros=False):
    results = kernel(symbols, *operands)
    if results is None:
        types = (x.type for op in region.body.walk() for x in (*op.operands, *op.results))
        shapes = [sizes.evaluator(getattr(type, "shape", ()))(symbols) for type in types]
        assert any(0 in shape for shape in shapes), "only empty tensors are left to ATen"
        return None
    expected = interpreted(region)(symbols, *operands)
    for result, wanted, strides in zip(results, expected, region.result_strides, strict=True):
        tolerance = {"rtol": 1e-4, "atol": 1e-4} if wanted.dtype == torch.float32 else {}
        torch.testing.assert_close(result, wanted, equal_nan=True, **tolerance)
        assert result.stride() == tuple(sizes.evaluate(step, symbols) for step in strides)
        if signed_zeros:
            assert torch.equal(result.signbit()[wanted == 0], wanted.signbit()[wanted == 0])
    addresses = lambda xs: [
        x.untyped_storage().data_ptr() for x in xs if isinstance(x, torch.Tensor) and x.numel()
    ]
    assert len(set(addresses(results)) - set(addresses(operands))) == len(addresses(results))
    return results


def check_prim_case(case, device):
    region = case.kernel(TARGET, device)
    (kernel,) = TARGET.build([region])
    # Which zero is the larger one differs even among PyTorch's own kernels.
    signed_zeros = not any(op.name in ("prim.maximum", "prim.minimum") for op in region.body.walk())
    for symbols in case.symbols:
        operands = case.operands(symbols, device)
        checked_call(region, kernel, symbols, operands, signed_zeros=signed_zeros)


def _outputs_and_gradients(function, inputs):
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    first = outputs[0]
    cotangent = torch.arange(first.numel(), device=first.device).cos().view(first.shape).to(first)
    leaves = [x for x in inputs if getattr(x, "requires_grad", False)]
    return *outputs, *torch.autograd.grad(first, leaves, cotangent)


def check_program(case, dtype, dynamic, device, monkeypatch):
    build, launched = TARGET.build, set()

    def checking(region, kernel):
        def call(symbols, *operands, **outs):
            launched.add(region)
            return checked_call(region, functools.partial(kernel, **outs), symbols, operands)

        return call

    monkeypatch.setattr(TARGET, "build", lambda rs: list(map(checking, rs, build(rs))))
    program = fulgurite.lower(case.function, dynamic=dynamic, fullgraph=True).run_passes(PIPELINE)
    for batch in (3, 6) if dynamic else (3,):
        inputs = case.inputs(batch, dtype, device)
        actual = _outputs_and_gradients(program, inputs)
        expected = _outputs_and_gradients(case.function, inputs)
        for result, wanted in () if case.is_random else zip(actual, expected, strict=True):
            rounding = 1e-4 if dtype == torch.float32 else 5e-2
            scale = rounding * wanted.abs().max().item() if wanted.is_floating_point() else 0
            torch.testing.assert_close(result, wanted, rtol=0, atol=scale)
    assert launched
    assert_all_in_kernels(program)


def assert_all_in_kernels(program):
    """Of the target that the pipeline chose."""
    launchers = [x for graph in program.graphs for x in graph.executable.launchers.values()]
    assert launchers
    assert all(x.refusal is None and x.target == fusion.target_of(x.op) for x in launchers)
