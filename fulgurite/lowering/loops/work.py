"""The buffers of a kernel, and the statement that fills each."""

from collections.abc import Sequence

from xdsl.ir import SSAValue

from fulgurite.analysis import indexing
from fulgurite.analysis.strides import strides_inside
from fulgurite.dialects import prim
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.prim.lookups import reduction_of
from fulgurite.ir import functions, layouts
from fulgurite.ir.interfaces import made_by
from fulgurite.ir.layouts import Strides
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.lowering.loops.description import TargetDescription
from fulgurite.lowering.loops.elements import Elements
from fulgurite.lowering.loops.form import (
    Buffer,
    Scalar,
    ScalarOperand,
    Scope,
    buffer_for,
    interface_of,
    loads_in,
)
from fulgurite.lowering.loops.loop_fusion import Kind, Statement
from fulgurite.lowering.loops.scans import follow_scans, mark_statements
from fulgurite.lowering.loops.storing import is_looped_reduction, values_to_store


class Work:
    def __init__(self, kernel: Kernel, shape_env: ShapeEnv, description: TargetDescription) -> None:
        self._shape_env, block = shape_env, kernel.body
        self._strides = strides_inside(block, kernel.strides, shape_env)
        self.operands, self.results = interface_of(kernel)
        # Where each value is found that is loaded, and not computed by its reader.
        self.stored = dict[SSAValue, Buffer | ScalarOperand](
            zip(block.args, self.operands, strict=True)
        )
        yielded = kernel.results
        # Each after those whose buffers it loads.
        self.statements: list[Statement] = []

        ops = list(filter(prim.kind_of, functions.ops_of(block)))
        beside_scans = follow_scans(ops, self._strides, shape_env)
        wanted = values_to_store(kernel, ops, description)
        pairs = list(zip(yielded, self.results, strict=True))
        # A value that is yielded twice lives in the first of its results.
        homes = dict(reversed(pairs))
        for op in (op for op in ops if op.results[0] in wanted):
            (value,) = op.results
            last = _end_of_chain(value)
            homes[last] = buffer = self.stored[value] = homes.get(last) or self.temporary(last)
            if op.operator is prim.scatter:
                self._add_scatter(op, buffer)
            elif op.operator is prim.linear_scan:
                self.statements.append(self._scan(op, buffer))
            else:
                self.statements.append(self._statement(op, buffer))
        # An operand that is yielded, or a value that is yielded twice, is copied.
        self.statements += [self.copy(y, out) for y, out in pairs if self.stored[y] is not out]
        if beside_scans:
            mark_statements(self.statements, ops, beside_scans, self.stored)

    def temporary(self, value: SSAValue) -> Buffer:
        """A buffer for the next statement."""
        shape = Value(value).shape
        order = layouts.order_of(shape, self._strides[value], self._shape_env)
        strides = layouts.dense_strides(shape, order)
        return buffer_for(f"tmp{len(self.statements)}", value, strides, Scope.KERNEL)

    def order(self, value: SSAValue, strides: Strides | None = None) -> list[int]:
        """The dimensions other than those of size 1, by `strides` or else the value's own."""
        shape, strides = Value(value).shape, self._strides[value] if strides is None else strides
        return [dim for dim in layouts.order_of(shape, strides, self._shape_env) if shape[dim] != 1]

    def copy(self, value: SSAValue, buffer: Buffer) -> Statement:
        return Statement(buffer, value, buffer.shape, self.order(value, buffer.strides))

    def _statement(self, op: Op, buffer: Buffer) -> Statement:
        if not is_looped_reduction(op):
            return self.copy(op.results[0], buffer)
        x, dims = op.arguments
        name = op.name.removeprefix("prim.")
        return Statement(buffer, x.ssa, x.shape, self.order(x.ssa), Kind.ACROSS_ROWS, name, dims)

    def _scan(self, op: Op, buffer: Buffer) -> Statement:
        """Its rows are the dimensions outside of the steps."""
        (states,), order = op.values, self.order(op.results[0])
        how = {"split": order.index(op.argument("dim")), "reverse": op.argument("reverse")}
        return Statement(buffer, states.ssa, states.shape, order, Kind.SCAN, is_pinned=True, **how)

    def _add_scatter(self, op: Op, buffer: Buffer) -> None:
        """One statement copies its first operand, and another reduces into the copy."""
        x, dim, index, updates, _ = op.arguments
        # As early as can be, so that it does not come between the scatter and its producers.
        if self.stored.get(x.ssa) is not buffer:
            read = {source for source, _ in loads_in(self._scalars_of(x))}
            ready = (at + 1 for at, other in enumerate(self.statements) if other.buffer in read)
            self.statements.insert(max(ready, default=0), self.copy(x.ssa, buffer))

        places = (scalar.index for scalar in self._scalars_of(index) if scalar.index)
        varying = {atom.key for place in places for atom in place.atoms()}
        order = self.order(updates.ssa, buffer.strides)
        # A row is what one index selects. If that is one element, rows that never meet are best.
        split = max((at + 1 for at, each in enumerate(order) if str(each) in varying), default=0)
        if split == len(order) and dim in order:
            split = max(order.index(dim), 1)
        how = {"reduction": reduction_of(op), "split": split, "is_pinned": True, "scatter": op}
        self.statements.append(
            Statement(buffer, updates.ssa, updates.shape, order, Kind.SCATTER, **how)
        )

    def _scalars_of(self, x: Value) -> Sequence[Scalar]:
        """Those of any one element. Each dimension's variable has its number for a name."""
        elements = Elements(self.stored)
        variables = (indexing.Variable(str(dim), size) for dim, size in enumerate(x.shape))
        elements.read(x.ssa, tuple(map(indexing.of, variables)))
        return elements.scalars


def _end_of_chain(value: SSAValue) -> SSAValue:
    """Scatters that each reduce into the result of the one before all work on one buffer."""
    while made_by(value, prim.scatter) and value.has_one_use():
        (use,) = value.uses
        if use.operation.name != prim.scatter.name or use.index != 0:
            break
        value = use.operation.results[0]
    return value
