"""Turns each group of a plan into the source of a function that defines it."""

import functools
import typing
from collections.abc import Sequence

import attrs
import torch

from fulgurite.dialects.prim.base import converted
from fulgurite.dialects.torch.decompositions.base import compute_dtype
from fulgurite.ir import sizes
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.lowering.loops.form import Scalar
from fulgurite.lowering.nvfuser import arithmetic
from fulgurite.lowering.nvfuser.groups import Group, Output, elements_of, is_linear
from fulgurite.lowering.nvfuser.loads import Loads
from fulgurite.lowering.nvfuser.plan import ROW_OF_A_BLOCK, Plan
from fulgurite.lowering.nvfuser.table import LOWERINGS
from fulgurite.lowering.nvfuser.views import View
from fulgurite.lowering.nvfuser.writer import Input, Operand, Tensor, Writer

# nvFuser gives a sum of fewer elements than this to one block anyway.
_MIN_SHARED = 256


@attrs.frozen
class Definition:
    # Statements that build it in `fd`.
    lines: tuple[str, ...]
    inputs: tuple[Input, ...]
    # Where each belongs. nvFuser gives a dense tensor, with its dimensions in that order.
    # The definition may have a spare output after these.
    outputs: tuple[View, ...]

    def function(self, name: str) -> str:
        return "\n    ".join((f"def {name}(fd):", *self.lines)) + "\n"


def define(plan: Plan) -> list[Definition]:
    """In the order in which they run."""
    wanted = {*plan.results, *(buffer for buffer, _ in plan.checks)}
    definitions: list[Definition] = []
    # Last to first, so that it is known by then which temporaries have to reach memory.
    for group in reversed(plan.groups):
        if outputs := [output for buffer, output in group.outputs.items() if buffer in wanted]:
            definitions.insert(0, _Translation(group, plan.shape_env).run(outputs))
            wanted |= group.read
    return definitions


class _Translation:
    def __init__(self, group: Group, shape_env: ShapeEnv) -> None:
        self._group, self._shape_env, self._fd = group, shape_env, Writer(group.axes)
        self._values = _Values(self)
        self._loads = Loads(self._fd, self._values, shape_env)

    def run(self, outputs: Sequence[Output]) -> Definition:
        group, fd = self._group, self._fd
        live = group.fan_in(*(output.value for output in outputs), through_outputs=True)
        scalars = [scalar for scalar in group.scalars if scalar in live]
        # Plain inputs come first, so that they can give each range its length.
        for scalar in scalars:
            is_plain = scalar.op == "load" and is_linear(scalar.detail[1]) and not scalar.operands
            if is_plain and not group.source_of(scalar):
                self._values[scalar] = self.lower(scalar)
        # In order, or a long chain of outputs would be one deep recursion.
        for scalar in filter(group.source_of, scalars):
            self._values[scalar] = self.lower(scalar)
        tensors = self._tied(list(map(self._whole, outputs)))
        views = tuple(map(self._write, tensors, outputs))
        self._keep_in_one_block()
        return Definition(tuple(fd.lines), tuple(fd.inputs), views)

    def lower(self, scalar: Scalar) -> Operand:
        fd, op, dtype = self._fd, scalar.op, scalar.dtype
        if op == "constant":
            return scalar.detail
        if op in ("operand", "size"):
            return fd.tensor(fd.scalar_input(scalar.detail, dtype), dtype)
        if op == "index":
            return self._loads.index(scalar.detail)
        if op == "load":
            source = self._group.source_of(scalar)
            return self._result(source) if source else self._loads.load(scalar)
        # A check only makes an index valid here, which it may do under a false mask too.
        unmasked = scalar.operands[:2] if op == "check" else scalar.operands
        operands = [self._values[x] for x in unmasked]
        if op == "cast" and not isinstance(operands[0], Tensor):
            return typing.cast(Operand, converted(operands[0], dtype))
        if not any(isinstance(x, Tensor) for x in operands):
            operands[-1] = fd.tensor(operands[-1], unmasked[-1].dtype)
        return LOWERINGS[op](fd, dtype, *operands)

    def _result(self, output: Output) -> Tensor:
        x = self._fd.tensor(self._values[output.value], output.value.dtype)
        reduction = output.member.task.reduction
        return arithmetic.reduce(self._fd, reduction, x, output.reduced) if reduction else x

    def _whole(self, output: Output) -> Tensor:
        x = self._result(output)
        return x if x.axes == output.kept else self._fd.copy(x, output.kept)

    def _tied(self, tensors: list[Tensor]) -> list[Tensor]:
        """nvFuser launches a kernel for each part that is not connected to the rest."""
        fd, group = self._fd, self._group
        if len(tensors) == 1 or not group.is_small:
            return tensors
        wide = [fd.cast(x, compute_dtype(x.dtype)) for x in tensors]
        tests = (fd.pointwise("eq", x, x, dtype=torch.bool) for x in wide)
        knot = functools.reduce(functools.partial(fd.pointwise, "logical_and"), tests)
        return [fd.where(knot, x, x, x.dtype) for x in tensors]

    def _keep_in_one_block(self) -> None:
        """Adds a spare output, so that a short vector is summed as if it were normalized.

        nvFuser would else share it among blocks, and launch a kernel to clear each semaphore.
        """
        fd, group = self._fd, self._group
        count, output = elements_of(group.axes), next(iter(group.outputs.values()))
        is_short = not sizes.is_symbolic(count) and _MIN_SHARED <= count <= ROW_OF_A_BLOCK
        x = self._values.get(output.value)
        if is_short and not output.kept and isinstance(x, Tensor) and x.axes == group.axes:
            fd.output(
                fd.pointwise("eq", x, self._result(output), dtype=torch.bool), range(len(x.axes))
            )

    def _write(self, x: Tensor, output: Output) -> View:
        dims = [(axis.extent, output.offset.terms[axis]) for axis in output.kept]
        view = View.of(output.member.task.buffer, dims, 0, self._shape_env)
        self._fd.output(x, view.order)
        return view


class _Values(dict[Scalar, Operand]):
    """Writes a scalar when it is first needed, so that unused masks leave no input behind."""

    def __init__(self, translation: _Translation) -> None:
        self._translation = translation

    def __missing__(self, scalar: Scalar) -> Operand:
        self[scalar] = value = self._translation.lower(scalar)
        return value
