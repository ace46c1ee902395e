"""The views and written arguments that the caller sees, and that later ops also use.

A hook on such a tensor has to see those uses too. So their nodes take the real tensor as input.
"""

from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from fulgurite.dialects.torch import autograd, boundary
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder, current_builder
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value


class Escaping:
    def __init__(self, main: FuncOp) -> None:
        self._aliases: dict[SSAValue, Op] = {}
        for op in functions.body(main):
            if op.operator is boundary.alias and (same := op.argument("same")) is not None:
                with Builder.before(op):
                    plain = boundary.alias.emit([*op.arguments[:-1], None], op.result_types)
                functions.replace_op(op, plain.results)
                if (source := producer(same)) is not None and source.operator.is_view:
                    self._aliases[same.ssa] = plain
        self._waiting = set(filter(boundary.is_epilogue, functions.body(main)))
        self._writes = [op for op in self._waiting if _is_tracked_write(op)]

    def viewed_outputs(self) -> dict[SSAValue, SSAValue | None]:
        """For each value that is a visible view, the output whose memory that shares."""

        def output(tensor: SSAValue) -> SSAValue | None:
            op = producer(tensor)
            if op is None or not boundary.is_epilogue(op):
                return tensor if op else None
            return output(op.operands[1 if op.operator is boundary.write_back else 0])

        return {value: output(op.operands[0]) for value, op in self._aliases.items()}

    def before_writes(self, argument: SSAValue) -> SSAValue:
        is_written = any(op.operands[0] is argument for op in self._writes)
        if is_written and Value(argument).grad:
            return autograd.history(Value(argument)).ssa
        return argument

    def tensor(self, value: SSAValue, output: SSAValue | None) -> SSAValue | None:
        """The caller's tensor for a value that may be an `output`, made at the builder's place."""
        writes = (op for op in self._writes if op.operands[1] is output)
        op = self._aliases.get(value) if output is None else next(writes, None)
        return None if op is None else self._hoist(op).results[0]

    def _hoist(self, op: Op) -> Op:
        if op in self._waiting:
            self._waiting.remove(op)
            if (base := producer(op.operands[0])) is not None:
                self._hoist(base)
            op.detach()
            location, builder = op.location, current_builder()
            builder.insert(op).location = location
        return op


def _is_tracked_write(op: Op) -> bool:
    return op.operator is boundary.write_back and op.argument("tracked")
