"""Finds a way to run each launch and region: a built kernel, or else the `prim` ops one by one."""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, SSAValue

from fulgurite import targets
from fulgurite import torch_internals as internals
from fulgurite.dialects import fusion, mem, prim
from fulgurite.dialects.torch import autograd
from fulgurite.dialects.torch.library import Fact, facts_of
from fulgurite.ir import functions, sizes
from fulgurite.ir.errors import InvalidIR
from fulgurite.ir.op import Op, module_of, source_line
from fulgurite.ir.types import has_grad
from fulgurite.ir.value import Value
from fulgurite.lowering.host.codegen import write_function
from fulgurite.passes.memory.bufferize import standalone
from fulgurite.runtime.cache import save_reproducer
from fulgurite.runtime.functions import Function
from fulgurite.runtime.timing import timed
from fulgurite.targets import KernelFunction, KernelRefused


class Launcher:
    """Runs a kernel or a region. What a target refuses goes to the next one, and last to ATen."""

    def __init__(self, op: Op) -> None:
        self.op, self.target = op, fusion.target_of(op)
        self.kernel: KernelFunction = self._interpret
        # Why it runs through ATen, if it does.
        self.refusal: str | None = _why_unsupported(op)
        # The dtype and shape that it checks before each launch, by the operand's position.
        self._checked: dict[int, tuple[torch.dtype, Callable[..., Any]]] = {}
        # On a GPU, a target may compile or load a kernel only when it is first launched.
        self.first_seconds = 0.0
        self.serve(op)

    def serve(self, op: Op) -> None:
        """Check the operands whose types, at this launch, are only someone else's word."""
        for index, operand in enumerate(map(Value, fusion.inputs_of(op))):
            if operand.is_tensor and index not in self._checked and not _is_vouched_for(operand):
                self._checked[index] = operand.dtype, sizes.evaluator(operand.shape)

    def __call__(
        self, symbols: Mapping[str, Any], *operands: Any, **outs: Any
    ) -> Sequence[torch.Tensor]:
        for index, (dtype, shape) in self._checked.items():
            if operands[index].dtype is not dtype or operands[index].shape != shape(symbols):
                raise RuntimeError(
                    f"{source_line(self.op)}: a kernel was compiled for a tensor of {dtype} "
                    f"and shape {list(shape(symbols))}, but got {operands[index].dtype} and "
                    f"{list(operands[index].shape)}. Either the fake implementation of the op that "
                    "made it is wrong, or it was replaced between forward and backward."
                )
        try:
            if internals.is_profiling():
                with internals.profiled_as(self._profiled_name):
                    results = self.kernel(symbols, *operands, **outs)
            else:
                results = self.kernel(symbols, *operands, **outs)
        except KernelRefused as refusal:
            self.take(refusal)
            return self(symbols, *operands)
        return self._interpret(symbols, *operands) if results is None else results

    def take(self, built: KernelFunction | KernelRefused) -> None:
        """What its target has made of the kernel."""
        if not isinstance(built, KernelRefused):
            # Only the target in the IR has said that the results may overwrite operands.
            is_stated = self.target == fusion.target_of(self.op)
            self.kernel = built if is_stated else lambda *given, **into: built(*given)
            if self.op.values[0].device.type != "cpu":
                self.kernel = self._timed_once(self.kernel)
            return
        kernel = fusion.kernel_of(self.op)
        successor = targets.successor(str(self.target), kernel)
        path = save_reproducer(built.reproducer, built.suffix)
        warnings.warn(
            f"{source_line(self.op)}: {self.target} refused a fusion, which runs through "
            f"{successor.name if successor else 'ATen'} instead: {built}"
            + (f"\nTo reproduce it, see {path}" if path else ""),
            stacklevel=2,
        )
        if successor is None:
            self.kernel, self.refusal = self._interpret, str(built)
        else:
            self.target = successor.name
            self.take(*successor.build([targets.retargeted(kernel, self.target)]))

    def _timed_once(self, kernel: KernelFunction) -> KernelFunction:
        def launch(*given: Any, **into: Any) -> Any:
            if self.kernel is not launch:  # Someone has put a wrapper around it.
                return kernel(*given, **into)
            self.kernel = kernel
            with timed("first launch") as phase:
                results = kernel(*given, **into)
            self.first_seconds += phase.seconds
            return results

        return launch

    @functools.cached_property
    def _profiled_name(self) -> str:
        return f"fulgurite::{fusion.label(fusion.body_of(self.op))}"

    @functools.cached_property
    def _ops(self) -> Function:
        region = fusion.body_of(self.op).parent
        assert region is not None
        block = standalone(region.clone().block, owns_results=True)
        return write_function(block, "region", lambda op: None)

    def _interpret(
        self, symbols: Mapping[str, Any], *operands: Any, **_: Any
    ) -> Sequence[torch.Tensor]:
        return self._ops(symbols, list(operands))


def _is_vouched_for(x: Value, depth: int = 2) -> bool:
    """Whether our own kernel made it, or a guard or an autograd node has checked it.

    A shape function may be wrong.
    """
    owner = x.ssa.owner
    if isinstance(owner, Block):
        func = owner.parent_op()
        if not isinstance(func, FuncOp):
            return False
        return func.sym_name.data in ("main", "forward") or x.ssa in _saved_arguments(func)
    if isinstance(owner, Op) and owner.operator in (mem.copy, prim.reshape):
        return _is_vouched_for(Value(owner.operands[0]), depth)
    if isinstance(owner, Op) and Fact.CHANNELS_LAST in facts_of(owner.operator):
        # The shapes of these follow from their operands' in the same way on every backend.
        given = (y for y in map(Value, owner.operands) if y.is_tensor)
        return (
            x.device.type == "cpu"
            and depth > 0
            and all(_is_vouched_for(y, depth - 1) for y in given)
        )
    return fusion.is_fused(owner)


def _saved_arguments(backward: FuncOp) -> Sequence[SSAValue]:
    module = module_of(backward)
    for op in functions.lookup(module, "main").body.block.ops:
        if (
            isinstance(op, autograd.attach.op_class)
            and op.literals[0].name == backward.sym_name.data
        ):
            return backward.args[: len(op.argument("saved"))]
    return ()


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
    buildable = functools.cache(targets.buildable)
    overwritable = functools.cache(lambda kernel: targets.overwritable(buildable(kernel)))
    for op in fusion.fused_ops(module):
        if op.operator is fusion.region:
            launchers[op] = Launcher(op)
            continue
        kernel = fusion.kernel_of(op)
        launchers[op] = shared[kernel] = shared.get(kernel) or Launcher(op)
        shared[kernel].serve(op)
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
        return Launcher(op)
    return next(launcher for launcher in launchers if launcher.op.literals[0] == op.literals[0])
