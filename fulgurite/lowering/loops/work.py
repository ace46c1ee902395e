"""The buffers of a region, and the task that fills each."""

from xdsl.ir import SSAValue

from fulgurite.analysis.strides import strides_inside
from fulgurite.dialects import prim
from fulgurite.dialects.fusion import Kernel
from fulgurite.ir import functions, layouts
from fulgurite.ir.layouts import Strides
from fulgurite.ir.op import producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.form import Buffer, ScalarOperand, Scope
from fulgurite.lowering.loops.machine import Machine
from fulgurite.lowering.loops.placement import Kind, Task
from fulgurite.lowering.loops.storing import is_looped_reduction, values_to_store


def _buffer(name: str, value: SSAValue, strides: Strides | None, scope: Scope) -> Buffer:
    tensor = Value(value)
    strides = strides or layouts.dense_strides(tensor.shape)
    return Buffer(name, tensor.dtype, tensor.shape, strides, scope, tensor.numel)


class Work:
    def __init__(self, kernel: Kernel, shape_env: ShapeEnv, machine: Machine) -> None:
        self._shape_env, block = shape_env, kernel.body
        self._strides = strides_inside(block, kernel.strides, shape_env)
        # Where each value is found that is loaded, and not computed by its reader.
        self.stored: dict[SSAValue, Buffer | ScalarOperand] = {
            arg: _buffer(f"in{at}", arg, self._strides[arg], Scope.OPERAND)
            if Value(arg).is_tensor
            else ScalarOperand(f"in{at}", Value(arg).dtype)
            for at, arg in enumerate(block.args)
        }
        self.operands = list(self.stored.values())
        yielded = kernel.results
        stated = zip(yielded, kernel.result_strides, strict=True)
        self.results = [
            _buffer(f"out{at}", y, strides, Scope.RESULT) for at, (y, strides) in enumerate(stated)
        ]
        # Each after those whose buffers it loads.
        self.tasks: list[Task] = []

        ops = list(filter(prim.kind_of, functions.ops_of(block)))
        wanted = values_to_store(ops, yielded, shape_env, machine)
        pairs = list(zip(yielded, self.results, strict=True))
        # A value that is yielded twice lives in the first of its results.
        homes = dict(reversed(pairs))
        for value in (op.results[0] for op in ops if op.results[0] in wanted):
            buffer = self.stored[value] = homes.get(value) or self.temporary(value)
            self.tasks.append(self._task(value, buffer))
        # An operand that is yielded, or a value that is yielded twice, is copied.
        self.tasks += [self.copy(y, out) for y, out in pairs if self.stored[y] is not out]

    def temporary(self, value: SSAValue) -> Buffer:
        """A buffer for the next task."""
        shape = Value(value).shape
        order = layouts.order_of(shape, self._strides[value], self._shape_env)
        strides = layouts.dense_strides(shape, order)
        return _buffer(f"tmp{len(self.tasks)}", value, strides, Scope.KERNEL)

    def order(self, value: SSAValue, strides: Strides | None = None) -> list[int]:
        """The dimensions other than those of size 1, by `strides` or else the value's own."""
        shape, strides = Value(value).shape, self._strides[value] if strides is None else strides
        return [dim for dim in layouts.order_of(shape, strides, self._shape_env) if shape[dim] != 1]

    def copy(self, value: SSAValue, buffer: Buffer) -> Task:
        return Task(buffer, value, buffer.shape, self.order(value, buffer.strides))

    def _task(self, value: SSAValue, buffer: Buffer) -> Task:
        op = producer(value)
        if op is None or not is_looped_reduction(op):
            return self.copy(value, buffer)
        x, dims = op.arguments
        name = op.name.removeprefix("prim.")
        return Task(buffer, x.ssa, x.shape, self.order(x.ssa), Kind.ACROSS_ROWS, name, dims)
