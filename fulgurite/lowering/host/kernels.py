"""Finds a way to run each launch and region: a built kernel, or else the `prim` ops one by one."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, BlockArgument

from fulgurite import targets
from fulgurite.dialects import fusion, mem, prim
from fulgurite.dialects.torch import autograd
from fulgurite.dialects.torch.library import Fact, facts_of
from fulgurite.ir import calls, functions, layouts, sizes
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.op import Op, module_of, source_line
from fulgurite.ir.types import TensorType, has_grad
from fulgurite.ir.value import Value
from fulgurite.lowering.host.codegen import write_function
from fulgurite.passes.memory.bufferize import standalone
from fulgurite.runtime.cache import save_reproducer
from fulgurite.runtime.functions import Function
from fulgurite.runtime.later import Later
from fulgurite.runtime.launchers import Launcher
from fulgurite.targets import KernelFunction, KernelRefused

_Calls = Callable[[ModuleOp], dict[FuncOp, list[Op]]]


def launcher_for(op: Op, calls_of: _Calls = calls.repeated_calls) -> Launcher:
    """It runs the `prim` ops until it is given something built."""
    name = fusion.label(fusion.body_of(op))
    on_cpu = all(y.device.type == "cpu" for y in op.values if y.is_tensor)
    launcher = Launcher(Later(Fused, op), name, fusion.target_of(op), _why_unsupported(op), on_cpu)
    launcher.doubtful_sizes = _doubtful_sizes(op)
    _serve(launcher, op, calls_of)
    return launcher


def _doubtful_sizes(op: Op) -> Callable[..., Sequence[int]] | None:
    body, name = fusion.body_of(op), fusion.target_of(op)
    types = (type for x in body.ops for type in (*x.operand_types, *x.result_types))
    extents = {n for type in types if isinstance(type, TensorType) for n in type.shape}
    doubtful = sorted(filter(sizes.depends_on_data, extents), key=sizes.format_size)
    if not doubtful or name is None:
        return None
    is_safe = targets.target(name).runs_when_empty(body) and not _repeats_rows(op)
    return None if is_safe else sizes.evaluator(doubtful)


def _repeats_rows(op: Op) -> bool:
    """What all rows of an operand share is loaded ahead of their loop, even if there are none."""
    operands = zip(map(Value, op.operands), layouts.operand_strides(op), strict=True)
    steps = (zip(x.shape, strides, strict=True) for x, strides in operands if strides)
    return any(stride == 0 and sizes.depends_on_data(n) for each in steps for n, stride in each)


def _serve(launcher: Launcher, op: Op, calls_of: _Calls) -> None:
    """Have it check the operands whose types, at this launch, are only someone else's word."""
    for index, operand in enumerate(map(Value, fusion.inputs_of(op))):
        if (
            operand.is_tensor
            and index not in launcher.checked
            and not _is_vouched_for(operand, calls_of)
        ):
            launcher.checked[index] = operand.dtype, sizes.evaluator(operand.shape)


class Fused:
    """A region or a launch, for a launcher that cannot go on with what was built."""

    def __init__(self, op: Op) -> None:
        self.op, self.line = op, source_line(op)

    @functools.cached_property
    def ops(self) -> Function:
        region = fusion.body_of(self.op).parent
        assert region is not None
        block = standalone(region.clone().block, owns_results=True)
        return write_function(block, "region", lambda op: None)

    def hand_on(
        self, target: str, refusal: KernelRefused
    ) -> tuple[str, KernelFunction | KernelRefused] | None:
        """The next target that takes the kernel, and what that makes of it."""
        kernel = fusion.kernel_of(self.op)
        successor = targets.successor(target, kernel)
        path = save_reproducer(refusal.reproducer, refusal.suffix)
        warnings.warn(
            f"{self.line}: {target} refused a fusion, which runs through "
            f"{successor.name if successor else 'ATen'} instead: {refusal}"
            + (f"\nTo reproduce it, see {path}" if path else ""),
            stacklevel=3,
        )
        if successor is None:
            return None
        return successor.name, successor.build([targets.retargeted(kernel, successor.name)])[0]


def _is_vouched_for(x: Value, calls_of: _Calls, depth: int = 2) -> bool:
    """Whether our own kernel made it, or a guard or an autograd node has checked it.

    A shape function may be wrong.
    """
    owner = x.ssa.owner
    if isinstance(owner, Block):
        func = owner.parent_op()
        if not isinstance(func, FuncOp):
            return False
        assert isinstance(x.ssa, BlockArgument)
        if calls.REPEATED in func.attributes:
            own = calls_of(module_of(func)).get(func, ()) if depth else ()
            given = (Value(op.operands[x.ssa.index]) for op in own)
            return bool(own) and all(_is_vouched_for(y, calls_of, depth - 1) for y in given)
        return func.sym_name.data in ("main", "forward") or x.ssa.index < _saved_count(func)
    if calls.is_repeated(owner):
        return _is_vouched_for(Value(calls.returned_for(x.ssa)), calls_of, depth)
    if isinstance(owner, Op) and owner.operator in (mem.copy, prim.reshape):
        return _is_vouched_for(Value(owner.operands[0]), calls_of, depth)
    if isinstance(owner, Op) and Fact.CHANNELS_LAST in facts_of(owner.operator):
        # The shapes of these follow from their operands' in the same way on every backend.
        given = (y for y in map(Value, owner.operands) if y.is_tensor)
        return (
            x.device.type == "cpu"
            and depth > 0
            and all(_is_vouched_for(y, calls_of, depth - 1) for y in given)
        )
    return fusion.is_fused(owner)


def _saved_count(backward: FuncOp) -> int:
    module = module_of(backward)
    for op in functions.lookup(module, "main").body.block.ops:
        if (
            isinstance(op, autograd.attach.op_class)
            and op.literals[0].name == backward.sym_name.data
        ):
            return len(op.literals[autograd.attach.positions["saved"]])
    return 0


def _why_unsupported(op: Op) -> str | None:
    name, device = fusion.target_of(op), next(y.device for y in op.values if y.is_tensor)
    if name is None:
        stated = op.attributes.get(fusion.REFUSAL)
        return stated.data if isinstance(stated, StringAttr) else "no pass gave it a target"
    target = targets.target(name)
    fits = device.type == target.device_type
    return target.missing() if fits else f"{name} cannot run on {device}"


def _check_overwrites(op: Op, overwritable: Sequence[Collection[int]]) -> None:
    stated = fusion.overwrites(op)
    for index, allowed in zip(stated, overwritable, strict=True):
        if index is not None and (index not in allowed or stated.count(index) > 1):
            raise InvalidIR(f"{source_line(op)}: the kernel cannot overwrite operand {index}")


def load_call(op: Op) -> Callable[..., Sequence[torch.Tensor]] | None:
    """The way in which a library call's target makes it, if it has one that can run here."""
    if fusion.target_of(op) is None or any(map(has_grad, op.result_types)):
        return None
    if _why_unsupported(op) is not None:
        return None
    target = targets.target(str(fusion.target_of(op)))
    return target.build_call(op) if target.improves(op) else None


def load_kernels(module: ModuleOp) -> dict[Op, Launcher]:
    """A launcher for each region and each launch. The launches of one kernel share theirs."""
    launchers: dict[Op, Launcher] = {}
    shared: dict[fusion.Kernel, Launcher] = {}
    buildable, calls_of = functools.cache(targets.buildable), functools.cache(calls.repeated_calls)
    overwritable = functools.cache(lambda kernel: targets.overwritable(buildable(kernel)))
    for op in fusion.fused_ops(module):
        if op.operator is fusion.region:
            launchers[op] = launcher_for(op)
            continue
        kernel = fusion.kernel_of(op)
        launchers[op] = shared[kernel] = shared.get(kernel) or launcher_for(op, calls_of)
        _serve(shared[kernel], op, calls_of)
        if kernel.target and fusion.overwrites(op):
            _check_overwrites(op, overwritable(kernel))
    by_target: defaultdict[str, list[fusion.Kernel]] = defaultdict(list)
    for kernel, launcher in shared.items():
        if launcher.refusal is None:
            by_target[str(kernel.target)].append(kernel)
    for name, waiting in by_target.items():
        built = targets.target(name).build(list(map(buildable, waiting)))
        for kernel, function in zip(waiting, built, strict=True):
            shared[kernel].take(function)
    return launchers


def launcher_like(op: Op, launchers: Iterable[Launcher]) -> Launcher:
    """For a copy of a region or a launch."""
    if op.operator is fusion.region:
        return launcher_for(op)
    return next(launcher for launcher in launchers if launcher.op.literals[0] == op.literals[0])
