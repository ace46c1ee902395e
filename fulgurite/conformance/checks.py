"""Compares kernels with their `prim` ops, and programs with eager. Each raises `AssertionError`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fulgurite.conformance.cases import Case, ops_behind
from fulgurite.conformance.programs import ProgramCase
from fulgurite.dialects import fusion, prim
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.prim.lookups import reduction_of
from fulgurite.dialects.text import format_module, parse_module
from fulgurite.ir import sizes
from fulgurite.ir.op import Op, module_of
from fulgurite.lowering.host.kernels import launcher_for
from fulgurite.program import lower
from fulgurite.runtime import memory
from fulgurite.runtime.launchers import Launcher
from fulgurite.runtime.strides import last_offset
from fulgurite.targets import KernelFunction, KernelRefused, Target

Symbols = Mapping[str, Any]
# One function such as `exp` may be off by about 16 units in the last place.
_OF_A_FUNCTION = {torch.float32: 2e-6, torch.float64: 4e-15}
# Sums may add in any order, and a chain of ops magnifies errors.
_OF_A_CHAIN = {
    torch.float32: 1e-4,
    torch.float64: 1e-10,
    torch.float16: 1e-3,
    torch.bfloat16: 1.6e-2,
}
# Which zero is the larger one differs even among PyTorch's own kernels.
_EXTREMA = (prim.maximum, prim.minimum, prim.amax, prim.amin)


class Skipped(Exception):
    """The target leaves all of a check to ATen, as it may."""


def _require(condition: object, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def interpreted(kernel: Kernel) -> Launcher:
    """A launcher that has been given nothing built runs the `prim` ops."""
    launches = fusion.fused_ops(module_of(kernel.op))
    return launcher_for(next(op for op in launches if op.literals[0] == kernel.op.literals[0]))


def _tolerance(ops: set[Op], dtype: torch.dtype) -> tuple[float, float]:
    """Relative and absolute."""
    sums = [op for op in ops if op.operator is prim.sum or reduction_of(op) == "sum"]
    computing = [*sums, *(op for op in ops if prim.kind_of(op) is prim.Kind.POINTWISE)]
    is_exact = all(map(prim.is_exact, computing))
    if is_exact or not dtype.is_floating_point:
        return 0, 0
    if len(computing) == 1 and not sums:
        return _OF_A_FUNCTION[dtype], torch.finfo(dtype).tiny
    return _OF_A_CHAIN[dtype], _OF_A_CHAIN[dtype]


def _compare(kernel: Kernel, symbols: Symbols, results: Any, expected: Sequence[Any]) -> None:
    _require(
        len(results) == len(expected), f"there are {len(results)} results, not {len(expected)}"
    )
    for index, (got, wanted) in enumerate(zip(results, expected, strict=True)):
        ops = ops_behind(kernel.results[index])
        what = f"result {index}, of {', '.join(sorted({op.name for op in ops})) or 'no op'},"
        _require(isinstance(got, torch.Tensor), f"{what} is a {type(got).__name__}")
        rtol, atol = _tolerance(ops, wanted.dtype)
        explain = functools.partial("{} is wrong. {}".format, what)
        torch.testing.assert_close(got, wanted, rtol=rtol, atol=atol, equal_nan=True, msg=explain)
        strides = tuple(sizes.evaluate(step, symbols) for step in kernel.result_strides[index])
        _require(got.stride() == strides, f"{what} has the strides {got.stride()}, not {strides}")
        if not any(op.operator in _EXTREMA or reduction_of(op) in ("amax", "amin") for op in ops):
            flipped = (got.signbit() != wanted.signbit()) & (wanted == 0) & (got == 0)
            _require(not flipped.any(), f"{what} has a zero of the wrong sign")


def _addresses(values: Sequence[Any]) -> list[int]:
    tensors = (x for x in values if isinstance(x, torch.Tensor) and x.numel())
    return [x.untyped_storage().data_ptr() for x in tensors]


def _copies(operands: Sequence[Any]) -> list[Any]:
    return [x.clone() if isinstance(x, torch.Tensor) else x for x in operands]


def checked_call(
    kernel: Kernel, function: KernelFunction, symbols: Symbols, operands: Sequence[Any]
) -> Sequence[torch.Tensor] | None:
    expected, before = interpreted(kernel)(symbols, *operands), _copies(operands)
    if (results := function(symbols, *operands)) is None:
        return None
    _compare(kernel, symbols, results, expected)
    own = _addresses(results)
    is_own = len(set(own) - set(_addresses(operands))) == len(own)
    _require(is_own, "a result shares memory with an operand or another result")
    changed = "the kernel has changed an operand"
    torch.testing.assert_close(list(operands), before, rtol=0, atol=0, equal_nan=True, msg=changed)
    return results


def _check_outs(
    target: Target, kernel: Kernel, function: KernelFunction, symbols: Symbols, operands: list[Any]
) -> None:
    """Each result goes over an operand where the target allows that, and else into a buffer."""
    expected, outs = interpreted(kernel)(symbols, *operands), kernel.empty_results(symbols)
    tensors = ((at, x) for at, x in enumerate(operands) if torch.is_tensor(x))
    free = {at for at, x in tensors if last_offset(x.shape, x.stride()) + 1 == x.numel()}
    for position, allowed in enumerate(target.overwritable(kernel)):
        if choices := free.intersection(allowed):
            free.remove(index := min(choices))
            out = outs[position]
            outs[position] = memory.buffer_in(operands[index], tuple(out.shape), out.stride(), True)
    if (results := function(symbols, *operands, outs=outs)) is not None:
        _require(_addresses(results) == _addresses(outs), "the results are not in `outs`")
        _compare(kernel, symbols, results, expected)


def _built(whole: Case, target: Target, device: str) -> tuple[Case, Kernel, KernelFunction]:
    if isinstance(case := whole.part_for(target, device), str):
        raise Skipped(case)
    kernel = case.kernel(target, device)
    _require(isinstance(target.source([kernel]), str), "the source of a kernel is no string")
    (function,) = target.build([kernel])
    if isinstance(function, KernelRefused):
        raise function
    return case, kernel, function


def _has_empty_tensor(kernel: Kernel, symbols: Symbols) -> bool:
    types = (type for op in kernel.body.ops for type in (*op.operand_types, *op.result_types))
    return any(0 in sizes.evaluator(getattr(type, "shape", ()))(symbols) for type in types)


def check_case(case: Case, target: Target, device: str = "cpu") -> None:
    """Run the part of a case that the target says it can fuse."""
    case, kernel, function = _built(case, target, device)
    earlier: Sequence[torch.Tensor] = ()
    is_declined = False
    for symbols in case.symbols:
        results = checked_call(kernel, function, symbols, case.operands(symbols, device))
        if results is None:
            is_declined |= not _has_empty_tensor(kernel, symbols)
            continue
        is_new = set(_addresses(results)).isdisjoint(_addresses(earlier))
        _require(is_new, "a result shares memory with one of an earlier call")
        earlier = results
    if target.takes_outs:
        symbols = case.symbols[-1]
        _check_outs(target, kernel, function, symbols, case.operands(symbols, device))
    if is_declined:
        raise Skipped("the kernel leaves a call to ATen")


def check_failure(case: Case, target: Target, device: str = "cpu") -> None:
    if torch.device(device).type != "cpu":
        raise Skipped("a failed assertion would leave the device unusable")
    case, _, function = _built(case, target, device)
    try:
        results = function({}, *case.operands({}, device))
    except (RuntimeError, LookupError, ArithmeticError):
        return
    _require(results is None, "PyTorch raises on these operands, but the kernel gives a result")


def _step(function: Callable[..., Any], inputs: Sequence[Any]) -> Sequence[torch.Tensor]:
    outputs = function(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    first = outputs[0]
    cotangent = torch.arange(first.numel(), device=first.device).cos().view(first.shape).to(first)
    leaves = [x for x in inputs if getattr(x, "requires_grad", False)]
    return *outputs, *torch.autograd.grad(first, leaves, cotangent)


def _check_each_launch(launcher: Launcher, launched: set[Launcher]) -> None:
    kernel, function = fusion.kernel_of(launcher.op), launcher.kernel

    def call(symbols: Symbols, *operands: Any, **outs: Any) -> Any:
        launched.add(launcher)
        results = checked_call(kernel, function, symbols, operands)
        return function(symbols, *operands, **outs) if outs else results

    launcher.kernel = call


def check_program(
    case: ProgramCase, dtype: torch.dtype, dynamic: bool, target: Target, device: str = "cpu"
) -> None:
    """Forward and backward through `default`, with every launch checked on the way."""
    batches, launched = [case.inputs(n, dtype, device) for n in (3, 6)[: 1 + dynamic]], set()
    program = lower(case.function, dynamic=dynamic, fullgraph=True, fallback=False)
    program = program.run_passes(f"default{{target={target.name}}}")
    launchers: set[Launcher] = set()
    for inputs in batches:
        program(*inputs)
        executables = filter(None, (graph.executable for graph in program.graphs))
        loaded = {x for each in executables for x in each.launchers.values() if x.target}
        for launcher in loaded - launchers:
            _check_each_launch(launcher, launched)
        launchers |= loaded
        pairs = zip(_step(program, inputs), _step(case.function, inputs), strict=True)
        for result, wanted in () if case.is_random else pairs:
            rounding = 1e-4 if dtype == torch.float32 else 5e-2
            scale = rounding * wanted.abs().max().item() if wanted.is_floating_point() else 0
            torch.testing.assert_close(result, wanted, rtol=0, atol=scale)
    if not launched:
        raise Skipped("it can fuse nothing of this program")
    for launcher in launchers:
        is_own = launcher.refusal is None and launcher.target == target.name
        _require(is_own, "the target has refused a kernel of ops that it says it can fuse")
    for graph in program.graphs:
        parse_module(format_module(graph.ir))
