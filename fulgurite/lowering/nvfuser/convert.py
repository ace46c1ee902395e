"""Converts a kernel to the `nvfuser` dialect, with a definition for each group of its plan."""

import functools
import typing
from collections.abc import Sequence

import torch
from xdsl.ir import Block, SSAValue

from fulgurite.dialects import fusion, nvfuser
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.prim.base import converted
from fulgurite.dialects.torch.decompositions.base import compute_dtype
from fulgurite.ir import sizes
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import tensor_type
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.form import Buffer, Scalar, ScalarOperand
from fulgurite.lowering.nvfuser import arithmetic
from fulgurite.lowering.nvfuser.builder import Builder, Operand, Tensor
from fulgurite.lowering.nvfuser.groups import Group, Output, elements_of, is_linear
from fulgurite.lowering.nvfuser.loads import Loads
from fulgurite.lowering.nvfuser.plan import ROW_OF_A_BLOCK, Plan, plan
from fulgurite.lowering.nvfuser.table import lowering
from fulgurite.lowering.nvfuser.views import View

# nvFuser gives a sum of fewer elements than this to one block anyway.
_MIN_SHARED = 256


def convert(kernel: Kernel) -> None:
    planned, block = plan(kernel), Block(arg_types=kernel.body.arg_types)
    host = dict[Buffer | ScalarOperand, SSAValue](zip(planned.operands, block.args, strict=True))
    for group, outputs in _needed(planned):
        fd, buffers = Builder(group.axes, host), [x.member.statement.buffer for x in outputs]
        _Translation(group, fd, planned.shape_env).run(outputs)
        types = [tensor_type(x.shape, x.dtype, kernel.device) for x in buffers]
        made = nvfuser.definition.build([x.strides for x in buffers], types=types, body=fd.block)
        host.update(zip(buffers, made.results, strict=True))
        block.add_op(made)
    block.add_ops([nvfuser.check_indices.build(host[x], size) for x, size in planned.checks])
    block.add_op(fusion.yield_.create([[Value(host[x]) for x in planned.results]], ()))
    kernel.implement(nvfuser.kernel.build(body=block))


def _needed(planned: Plan) -> list[tuple[Group, list[Output]]]:
    """The groups that have to run, each with its outputs that have to reach memory."""
    wanted, needed = {*planned.results, *(buffer for buffer, _ in planned.checks)}, []
    for group in reversed(planned.groups):
        if outputs := [output for buffer, output in group.outputs.items() if buffer in wanted]:
            needed.insert(0, (group, outputs))
            wanted |= group.read
    return needed


class _Translation:
    def __init__(self, group: Group, fd: Builder, shape_env: ShapeEnv) -> None:
        self._group, self._shape_env, self._fd = group, shape_env, fd
        self._values = _Values(self)
        self._loads = Loads(self._fd, self._values, shape_env)

    def run(self, outputs: Sequence[Output]) -> None:
        group = self._group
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
        for x, output in zip(tensors, outputs, strict=True):
            dims = [(axis.extent, output.offset.terms[axis]) for axis in output.kept]
            self._fd.output(x, View.of(output.member.statement.buffer, dims, 0, self._shape_env))
        self._keep_in_one_block()

    def lower(self, scalar: Scalar) -> Operand:
        fd, op, dtype = self._fd, scalar.op, scalar.dtype
        if op == "constant":
            return scalar.detail
        if op in ("operand", "size"):
            return fd.tensor(fd.scalar(scalar.detail, dtype), dtype)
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
        return lowering(op)(fd, dtype, *operands)

    def _result(self, output: Output) -> Tensor:
        x = self._fd.tensor(self._values[output.value], output.value.dtype)
        reduction = output.member.statement.reduction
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
            fd.output(fd.pointwise("eq", x, self._result(output), dtype=torch.bool))


class _Values(dict[Scalar, Operand]):
    """Emits a scalar when it is first needed, so that unused masks leave no input behind."""

    def __init__(self, translation: _Translation) -> None:
        self._translation = translation

    def __missing__(self, scalar: Scalar) -> Operand:
        self[scalar] = value = self._translation.lower(scalar)
        return value
