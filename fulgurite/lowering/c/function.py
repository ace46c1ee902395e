"""Prints `loop` ops as the statements of one C function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from xdsl.ir import Block, SSAValue

from fulgurite.dialects import loop, low
from fulgurite.dialects.loop import dtype_of
from fulgurite.dialects.low import LowOp
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size
from fulgurite.ir.types import SCALAR_DTYPES
from fulgurite.lowering.c import expressions
from fulgurite.lowering.c.accumulators import Accumulator
from fulgurite.lowering.c.expressions import STORAGE_TYPES, TYPES, template
from fulgurite.lowering.loops.source import Source
from fulgurite.runtime.c.kernels import Status as Status


def number_type(is_float: bool) -> str:
    return "double" if is_float else "int64_t"


def type_of(value: SSAValue) -> str:
    return TYPES[dtype_of(value) or torch.int64]


class FunctionPrinter(Source):
    """`spawn` prints a `loop.spawn`. `caller` is the function that calls this one, if any."""

    def __init__(
        self,
        names: Mapping[SSAValue, str],
        spawn: Callable[[LowOp], None],
        caller: "FunctionPrinter | None" = None,
    ) -> None:
        super().__init__("  ", caller)
        self.names.update(names)
        self._spawn, self._caller = spawn, caller
        # The parameter for each symbolic size, by the size and whether it is a float.
        self.sizes: dict[tuple[Size, bool], str] = {}

    @property
    def size_parameters(self) -> list[str]:
        return [f"{number_type(is_float)} {name}" for (_, is_float), name in self.sizes.items()]

    def size(self, size: Size, is_float: bool = False) -> str:
        """A symbolic size becomes a parameter, which the host computes."""
        if not sizes.is_symbolic(size):
            return str(size)
        name = self._caller.size(size, is_float) if self._caller else f"size{len(self.sizes)}"
        return self.sizes.setdefault((size, is_float), name)

    def atom(self, atom: Any) -> str:
        if type(atom) is not tuple:
            return self.names[atom]
        return f"(({self.index(atom[1])}) {'/' if atom[0] == 'div' else '%'} {self.size(atom[2])})"

    def ops(self, block: Block) -> None:
        for op in low.ops_in(block):
            if any(map(loop.shape_of, op.results)):
                raise low.unsupported(op, "tiles")
            if loop.is_loop(op):
                self._loop(op)
            elif op.operator is loop.spawn:
                self._spawn(op)
            elif op.operator is loop.alloc:
                self._alloc(op)
            elif op.operator is loop.share:
                self._share(op)
            elif op.results:
                self._assign(op.results[0], self._expression(op))
            elif op.operator is not loop.yield_:
                self._effect(op)

    def _assign(self, value: SSAValue, expression: str) -> None:
        self.line(f"const {type_of(value)} {self.define(value)} = {expression};")

    def _loop(self, op: LowOp) -> None:
        extent, start, stops, reductions, *rest = op.args
        step, carried = rest if op.operator is loop.for_ else (1, ())
        (variable, *states), given = op.body.args, loop.yielded(op)
        for state, first, result in zip(states, carried, op.results, strict=False):
            self.line(f"{type_of(state)} {self.define(state)} = {self.names[first]};")
            self.names[result] = self.names[state]
        terms = given[len(states) :]
        totals = [
            Accumulator(self.fresh("running"), reduction, dtype_of(term))
            for reduction, term in zip(reductions, terms, strict=True)
        ]
        for total in totals:
            self.line(total.declaration)
        inside = low.ops_in(op.body)
        if op.operator is loop.parallel and not any(map(_has_control_flow, inside)):
            clauses = [total.clause for total in totals]
            clauses += ["reduction(|:status)"] * any(x.operator is loop.check for x in inside)
            self.line(" ".join(("#pragma omp simd", *clauses)))
        i, stop = self.define(variable), self.size(extent)
        for limit in stops:
            stop = f"least({self.index(limit)}, {stop})"
        head = f"for (int64_t {i} = {self.index(start)}; {i} < {stop}; {i} += {self.size(step)}) {{"
        with self.block(head, "}"):
            self.ops(op.body)
            for total, term in zip(totals, terms, strict=True):
                self.line(total.add(self.names[term]))
            self._carry(states, given)
        for result, total in zip(op.results[len(states) :], totals, strict=True):
            self._assign(result, total.value)

    def _carry(self, states: Sequence[SSAValue], given: Sequence[SSAValue]) -> None:
        """Through copies, since one state may be the next value of another."""
        copies = [self.fresh("next") for _ in states]
        for copy, value in zip(copies, given, strict=False):
            self.line(f"const {type_of(value)} {copy} = {self.names[value]};")
        for copy, state in zip(copies, states, strict=True):
            self.line(f"{self.names[state]} = {copy};")

    def _alloc(self, op: LowOp) -> None:
        (buffer,) = op.results
        if buffer not in self.names:  # Else the host passes it.
            type, name = STORAGE_TYPES[dtype_of(buffer)], self.define(buffer)
            self.line(f"OWNED {type} *{name} = allocate(sizeof({type}), {self.index(op.args[0])});")
            self.line(f"if (!{name}) return {Status.OUT_OF_MEMORY.value};")

    def _share(self, op: LowOp) -> None:
        extent, (thread, team) = self.size(op.literals[0]), map(self.names.get, op.operands)
        for result, number in zip(op.results, (thread, f"({thread} + 1)"), strict=True):
            self._assign(result, f"{extent} * {number} / {team}")

    def _effect(self, op: LowOp) -> None:
        if op.operator is loop.store:
            buffer, index, value, mask = op.args
            guard = f"if ({self.names[mask]}) " if mask else ""
            self.line(f"{guard}{self.names[buffer]}[{self.index(index)}] = {self.names[value]};")
        elif op.operator is loop.matmul:
            out, out_index, a, b, b_index, lengths, strides, adds = op.args
            given = (
                f"{self.names[out]} + {self.index(out_index)}",
                self.names[a],
                f"{self.names[b]} + {self.index(b_index)}",
                *map(self.index, lengths),
                *map(self.size, (*strides, int(adds))),
            )
            self.line(f"multiply_{TYPES[dtype_of(out)]}({', '.join(given)});")
        elif op.operator is loop.prefetch:
            buffer, index, count = op.args
            length = f"{self.size(count)} * {dtype_of(buffer).itemsize}"
            self.line(f"prefetch({self.names[buffer]} + {self.index(index)}, {length});")
        else:
            raise low.unsupported(op, "this op")

    def _expression(self, op: LowOp) -> str:
        if not op.name.startswith("loop."):
            raise low.unsupported(op, "this op")
        dtype, operands = dtype_of(op.results[0]), [self.names[x] for x in op.operands]
        match op.name:
            case "loop.constant":
                (number,) = op.literals
                text = expressions.constant(number)
                return expressions.convert(text, SCALAR_DTYPES[type(number)], dtype)
            case "loop.size":
                return self.size(op.literals[0], dtype.is_floating_point)
            case "loop.index":
                return self.index(op.args[0])
            case "loop.below":
                return f"{self.index(op.args[0])} < {self.size(op.literals[1])}"
            case "loop.team" if is_one_thread(op):
                return "1"
            case "loop.team":
                return f"team_size(threads, {', '.join(map(self.size, op.literals))})"
            case "loop.load":
                buffer, index, mask = op.args
                value = f"{self.names[buffer]}[{self.index(index)}]"
                if dtype == torch.bool:  # Any byte but zero is true, as in an image's mask.
                    value = f"({value} != 0)"
                return f"{self.names[mask]} ? {value} : 0" if mask else value
            case "loop.check":
                checked, holds, *masks = operands
                self.line(f"status |= {' & '.join((f'!{holds}', *masks))};")
                return f"{holds} ? {checked} : 0"
            case "loop.cast":
                return expressions.convert(operands[0], dtype_of(op.operands[0]), dtype)
        name = op.name.removeprefix("loop.")
        if not template(name, dtype):
            raise low.unsupported(op, "this op")
        return expressions.apply(name, dtype, *operands)


def is_one_thread(team: object) -> bool:
    """Whether it is a `loop.team` that gives 1 on any machine."""
    if not isinstance(team, loop.team.op_class) or sizes.symbols_in(team.literals):
        return False
    parts, work, least_work = team.literals
    return parts <= 1 or work < least_work


def _has_control_flow(op: LowOp) -> bool:
    return bool(op.regions) or op.operator in (loop.alloc, loop.matmul)
