"""Prints one `loop.spawn` as a Triton kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from xdsl.ir import Block, SSAValue

from fulgurite.dialects import loop, low
from fulgurite.dialects.loop import COMBINERS, dtype_of, shape_of
from fulgurite.dialects.low import LowOp
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.form import Buffer, ScalarOperand
from fulgurite.lowering.loops.source import Source
from fulgurite.lowering.triton import table
from fulgurite.lowering.triton.table import SIGNATURES, TYPES, template

# Indices of 32 bits serve below this. The margin is for tiles that reach past the end.
NARROW_LIMIT = 2**31 - 2**24


@attrs.frozen
class Parameter:
    name: str
    # As in a Triton signature.
    type: str
    passed: Buffer | ScalarOperand | Size
    # Whether it is part of addresses, so that its alignment decides how wide loads can be.
    is_address: bool


class Printer(Source):
    """`passed` has what the host can pass, and `index_dtype` says how wide an `index` is."""

    def __init__(
        self, passed: Mapping[SSAValue, Buffer | ScalarOperand], index_dtype: torch.dtype
    ) -> None:
        super().__init__("    ")
        self._passed, self._index_dtype = passed, index_dtype
        self._parameters: dict[object, Parameter] = {}
        # Every size that index arithmetic uses.
        self.sizes: set[Size] = set()

    def function(self, name: str, spawn: LowOp) -> tuple[str, list[Parameter]]:
        """Its source and its parameters, of which the pointers come first and then the sizes."""
        self._assign(spawn.body.args[0], self._as_index("tl.program_id(0)"))
        self._ops(spawn.body)
        used = list(self._parameters.values())
        used.sort(
            key=lambda parameter: (
                not parameter.is_address,
                not isinstance(parameter.passed, Buffer),
            )
        )
        head = f"@triton.jit\ndef {name}({', '.join(parameter.name for parameter in used)}):"
        return "\n    ".join((head, *self.lines)) + "\n", used

    def _name(self, value: SSAValue) -> str:
        if value not in self.names:
            if (passed := self._passed.get(value)) is None:
                raise low.unsupported(next(iter(value.uses)).operation, "values from outside")
            if isinstance(passed, Buffer):
                pointer = Parameter(passed.name, f"*{SIGNATURES[passed.dtype]}", passed, True)
                return self._parameters.setdefault(passed, pointer).name
            return self._number(passed, passed.dtype)
        return self.names[value]

    def size(self, size: Size) -> str:
        self.sizes.add(size)
        if sizes.is_symbolic(size):
            name, type = f"size{len(self._parameters)}", SIGNATURES[self._index_dtype]
            return self._parameters.setdefault(size, Parameter(name, type, size, True)).name
        # Triton would take some large literals for unsigned.
        is_large = abs(size) >= NARROW_LIMIT
        return f"tl.full((), {size}, {TYPES[torch.int64]})" if is_large else str(size)

    def _number(self, passed: ScalarOperand | Size, dtype: torch.dtype) -> str:
        """A scalar to compute with. It arrives in 64 bits, and no binary depends on its value."""
        is_operand = isinstance(passed, ScalarOperand)
        name = passed.name if is_operand else f"number{len(self._parameters)}"
        parameter = Parameter(name, "fp64" if dtype.is_floating_point else "i64", passed, False)
        name = self._parameters.setdefault((passed, dtype), parameter).name
        return f"({name} != 0)" if dtype == torch.bool else name

    def _as_index(self, text: str, dtype: torch.dtype = torch.int32) -> str:
        return table.convert(text, dtype, self._index_dtype)

    def atom(self, atom: Any) -> str:
        if type(atom) is not tuple:
            return self._as_index(self._name(atom), dtype_of(atom) or self._index_dtype)
        symbol = "//" if atom[0] == "div" else "%"
        return f"{_grouped(self.index(atom[1]))} {symbol} {self.size(atom[2])}"

    def _assign(self, value: SSAValue, expression: str) -> None:
        self.line(f"{self.define(value)} = {expression}")

    def _ops(self, block: Block) -> None:
        for op in low.ops_in(block):
            if op.operator is loop.for_ and not op.arg("reductions"):
                self._for(op)
            elif op.operator is loop.store:
                (value,) = op.args[2:3]
                text = self._name(value) + ".to(tl.uint8)" * (dtype_of(value) == torch.bool)
                self.line(f"tl.store({self._access(op, text)})")
            elif op.operator is loop.scatter:
                access = self._access(op, self._name(op.arg("value")))
                self.line(f"atomic_{COMBINERS[op.arg('reduction')]}({access})")
            elif op.operator is loop.barrier:
                self.line("tl.debug_barrier()")
            elif len(op.results) == 1 and op.name.startswith("loop."):
                self._assign(op.results[0], self._expression(op))
            elif op.operator is not loop.yield_:
                raise low.unsupported(op, "this op in a program")

    def _for(self, op: LowOp) -> None:
        extent, start, stops, _, step, carried = op.args
        (variable, *states), stop = op.body.args, self.size(extent)
        for state, first, result in zip(states, carried, op.results, strict=True):
            self._assign(state, self._name(first))
            self.names[result] = self.names[state]
        for limit in stops:
            stop = f"tl.minimum({self.index(limit)}, {stop})"
        bounds = f"{self.index(start)}, {stop}, {self.size(step)}"
        with self.block(f"for {self.define(variable)} in range({bounds}):"):
            self._ops(op.body)
            if states:
                self.line(f"{self._listed(states)} = {self._listed(loop.yielded(op))}")
            elif op.body.first_op is None:
                self.line("pass")

    def _listed(self, values: Sequence[SSAValue]) -> str:
        return ", ".join(map(self._name, values))

    def _access(self, op: LowOp, *stored: str) -> str:
        """The arguments of a load or a store."""
        buffer, index, *_, mask = op.args
        terms, shape = [self.index(index)] * (index != (0,)), loop.common_shape(op.operands)
        # A pointer has to have the shape of its mask and of its value.
        if loop.common_shape(loop.indices.values_in(index)) != shape:
            terms.append(table.constant(0, self._index_dtype, shape))
        pointer = self._name(buffer) + (f" + {_grouped(' + '.join(terms))}" if terms else "")
        return ", ".join((pointer, *stored, *([self._name(mask)] if mask else ())))

    def _expression(self, op: LowOp) -> str:
        dtype, shape = dtype_of(op.results[0]), shape_of(op.results[0])
        match op.name:
            case "loop.constant":
                return table.constant(op.literals[0], dtype, shape)
            case "loop.size":
                return self._number(op.literals[0], dtype)
            case "loop.index":
                text = self.index(op.args[0])
                return text if dtype is None else f"tl.cast({text}, tl.int64)"
            case "loop.range":
                along = (":" if dim == op.literals[0] else "None" for dim in range(len(shape)))
                return self._as_index(f"tl.arange(0, {max(shape)})[{', '.join(along)}]")
            case "loop.below":
                return f"{self.index(op.args[0])} < {self.size(op.literals[1])}"
            case "loop.load":
                return f"tl.load({self._access(op)})" + " != 0" * (dtype == torch.bool)
            case "loop.padded_load":
                text = f"tl.load({self._access(op)}{', 0' * bool(op.args[2])})"
                return text + " != 0" * (dtype == torch.bool)
        operands = list(map(self._name, op.operands))
        match op.name:
            case "loop.check":
                checked, holds, *masks = operands
                condition = " | ~".join((holds, *masks))
                self.line(f'tl.device_assert({condition}, "index out of bounds")')
                return f"tl.where({holds}, {checked}, 0)"
            case "loop.cast":
                return table.convert(operands[0], dtype_of(op.operands[0]), dtype)
            case "loop.broadcast":
                return f"tl.broadcast_to({operands[0]}, {shape})"
            case "loop.reduce":
                _, reduction, dim = op.literals
                text, combiner = operands[0], COMBINERS[reduction]
                if dim is not None:
                    return f"tl.reduce({text}, {int(dim)}, {combiner}, keep_dims=True)"
                for last in reversed(range(len(shape_of(op.operands[0])))):
                    text = f"tl.reduce({text}, {last}, {combiner})"
                return text
            case "loop.transpose":
                return f"tl.trans({operands[0]})"
            case "loop.dot":
                # By default, Triton rounds f32 to TF32, and eager does not.
                return f'tl.dot({", ".join(operands)}, "ieee", out_dtype={TYPES[dtype]})'
        if not template(name := op.name.removeprefix("loop."), dtype):
            raise low.unsupported(op, "this op in a program")
        return table.apply(name, dtype, *operands)


def _grouped(text: str) -> str:
    return text if text.isalnum() else f"({text})"
