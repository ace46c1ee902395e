"""Writes the Python function that makes a kernel's views and executes its definitions."""

from collections.abc import Iterator
from typing import Any

from xdsl.ir import SSAValue

from fulgurite.dialects import low, nvfuser
from fulgurite.dialects.fusion import Kernel, label
from fulgurite.dialects.low import LowOp
from fulgurite.ir import functions, layouts, sizes
from fulgurite.ir.layouts import Strides
from fulgurite.ir.sizes import Size, format_size, python_source
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value
from fulgurite.lowering.nvfuser.printer import Input, print_definition
from fulgurite.runtime.host import define
from fulgurite.runtime.nvfuser.fusions import check_indices, fusion_for, leave_to_aten
from fulgurite.targets import KernelFunction


def function_for(kernel: Kernel) -> KernelFunction:
    """Raises `KernelRefused`."""
    types = (type for op in kernel.body.ops for type in (*op.operand_types, *op.result_types))
    extents = {size for type in types if isinstance(type, TensorType) for size in type.shape}
    if 0 in extents:
        return leave_to_aten
    doubtful = sorted((n for n in extents if not sizes.provably_le(1, n)), key=format_size)
    return _Host(kernel).launcher(doubtful)


class _Host:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self._top = kernel, low.implementation(kernel, nvfuser.kernel)
        self._name, self._scope = label(kernel.body), dict[str, Any](check=check_indices)
        self._names: dict[SSAValue, str] = {x: f"in{x.index}" for x in self._top.body.args}
        self._strides = dict[SSAValue, Any](zip(self._top.body.args, kernel.strides, strict=True))

    def launcher(self, doubtful: list[Size]) -> KernelFunction:
        """An empty tensor, which nvFuser mishandles, has a size among `doubtful`."""
        parameters, symbols = list(self._names.values()), functions.symbols_of(self._kernel.op)
        lines = list(self._lines(doubtful))
        return define("run", parameters, symbols, lines, self._scope)

    def _lines(self, doubtful: list[Size]) -> Iterator[str]:
        if doubtful:
            yield f"if 0 in {python_source(doubtful)}: return None"
        *ops, last = self._top.body.ops
        for op in ops:
            if isinstance(op, LowOp) and op.operator is nvfuser.definition:
                yield from self._execute(op)
            elif isinstance(op, LowOp) and op.operator is nvfuser.check_indices:
                yield f"check({self._names[op.operands[0]]}, {format_size(op.literals[1])})"
            else:
                raise low.unsupported(op, "this op outside of a definition")
        yield f"return [{', '.join(self._names[result] for result in last.operands)}]"

    def _execute(self, op: LowOp) -> Iterator[str]:
        definition, fusion = print_definition(op), f"fusion{len(self._scope)}"
        source = definition.function(self._name)
        self._scope[fusion] = fusion_for(definition.lines, source, self._name, self._kernel.device)
        inputs = ", ".join(map(self._argument, definition.inputs))
        for result in op.results:
            self._names[result] = f"t{len(self._names)}"
            self._strides[result] = nvfuser.strides_of(result)
        ops = low.ops_in(op.body)
        orders = {
            x.operands[0]: x.literals[1] for x in ops if x.operator is nvfuser.set_allocation_domain
        }
        outputs = [x.args for x in ops if x.operator is nvfuser.add_output][: len(op.results)]
        dense = [layouts.dense_strides(shape, orders.get(x)) for x, shape, _ in outputs]
        targets = "".join(f"{self._names[result]}, " for result in op.results)
        yield f"{targets}*_ = {fusion}([{inputs}], {python_source(dense)})"
        for result, (_, shape, strides), given in zip(op.results, outputs, dense, strict=True):
            name, whole = self._names[result], self._layout_of(result)
            if strides != given:
                yield f"dense, {name} = {name}, {name}.new_empty_strided({_source(*whole)})"
                yield f"{self._view(result, shape, strides, 0)}.copy_(dense)"
            elif (shape, strides) != whole:
                # In place, so that autograd does not take a result for a view.
                yield f"{name}.as_strided_({_source(*whole)})"

    def _layout_of(self, tensor: SSAValue) -> tuple[sizes.Shape, Strides]:
        return Value(tensor).shape, self._strides[tensor]

    def _argument(self, passed: Input) -> str:
        if isinstance(passed, LowOp):
            return self._view(*passed.args[:4])
        return self._names[passed] if isinstance(passed, SSAValue) else format_size(passed)

    def _view(self, tensor: SSAValue, shape: sizes.Shape, strides: Strides, start: Size) -> str:
        name = self._names[tensor]
        if (shape, strides) == self._layout_of(tensor) and start == 0:
            return name
        offset = f", {name}.storage_offset() + {format_size(start)}" if start != 0 else ""
        return f"{name}.as_strided({_source(shape, strides)}{offset})"


def _source(shape: sizes.Shape, strides: Strides) -> str:
    return f"{python_source(shape)}, {python_source(strides)}"
