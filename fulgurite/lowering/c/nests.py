"""Prints the loops of one nest, as one thread of a team runs them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch

from fulgurite.analysis.indexing import Atom, Variable
from fulgurite.lowering.c import expressions
from fulgurite.lowering.c.accumulators import Accumulator
from fulgurite.lowering.c.expressions import TYPES
from fulgurite.lowering.c.partials import add_to_partials, start_partials
from fulgurite.lowering.c.tiling import STRIP, TILE, rows_to_prefetch, transposing_pair
from fulgurite.lowering.c.writer import Writer
from fulgurite.lowering.loops.form import (
    Buffer,
    Loop,
    Nest,
    Partials,
    Scalar,
    Scope,
    Sweep,
    Total,
    Write,
)

# The targets of writes that are held in a local variable.
_Accumulators = Mapping[Buffer | Total | Partials, Accumulator]


def print_nest(out: Writer, nest: Nest) -> None:
    """The body of a function of `thread` and `team`, which returns whether a check failed."""
    _NestPrinter(out, nest).print()


class _NestPrinter:
    def __init__(self, out: Writer, nest: Nest) -> None:
        self._out, self._nest = out, nest
        self._tiled_outer, self._tiled_inner = transposing_pair(nest) or (None, None)
        self._prefetches = rows_to_prefetch(nest)

    def print(self) -> None:
        out, nest = self._out, self._nest
        out.line("int failed = 0;")
        for partials in nest.partials:
            if partials.running.scope is Scope.THREAD:
                start_partials(out, partials)
        with self._for(nest.row, shared=not nest.splits_row):
            for sweep in nest.sweeps:
                with out.block():
                    self._sweep(sweep)
        out.line("return failed;")

    @contextmanager
    def _for(self, variable: Variable, *, shared: bool, pragma: str = "") -> Iterator[None]:
        name, extent = variable.key, self._out.size(variable.extent)
        start, stop = "0", extent
        if shared:
            start, stop = f"{extent} * thread / team", f"{extent} * (thread + 1) / team"
        if variable == self._tiled_outer and (inner := self._tiled_inner):
            self._over_tiles(variable, start, stop)
            self._over_tiles(inner, "0", self._out.size(inner.extent))
        if variable in (self._tiled_outer, self._tiled_inner):
            start, stop = f"{name}_at", f"least({name}_at + {TILE}, {stop})"
        with ExitStack() as blocks:
            if variable in self._prefetches:
                strips = f"for (int64_t strip = 0; strip < {stop}; strip += {STRIP})"
                blocks.enter_context(self._out.block(strips))
                for buffer, row in self._prefetches[variable]:
                    place = f"{buffer.name} + {self._out.index(row)} + strip"
                    self._out.line(f"prefetch({place}, {STRIP * buffer.dtype.itemsize});")
                start, stop = "strip", f"least(strip + {STRIP}, {stop})"
            if pragma:
                self._out.line(pragma)
            with self._out.block(f"for (int64_t {name} = {start}; {name} < {stop}; {name}++)"):
                yield

    def _over_tiles(self, variable: Variable, start: str, stop: str) -> None:
        at = f"{variable.key}_at"
        self._out.line(f"for (int64_t {at} = {start}; {at} < {stop}; {at} += {TILE})")

    def _sweep(self, sweep: Sweep) -> None:
        totals: _Accumulators = {
            total: Accumulator(f"total{at}", total.reduction, total.dtype)
            for at, total in enumerate(sweep.totals)
        }
        for accumulator in totals.values():
            self._out.line(accumulator.declaration)
        for loop in sweep.loops:
            with self._out.block():
                self._loop(loop, _levels(loop), 0, totals)
        for total in sweep.totals:
            place = f"{total.buffer.name}[{self._out.index(total.offset)}]"
            self._out.line(f"{place} = {totals[total].value};")

    def _loop(
        self, loop: Loop, levels: Sequence[Sequence[Scalar]], level: int, totals: _Accumulators
    ) -> None:
        for scalar in levels[level]:
            self._scalar(scalar)
        if not loop.variables:
            for write in loop.writes:
                self._write(write, totals.get(write.target))
            return
        variable = loop.variables[level]
        shared = self._nest.splits_row and level == 0
        if level + 1 < len(loop.variables):
            with self._for(variable, shared=shared):
                self._loop(loop, levels, level + 1, totals)
        else:
            self._innermost(loop, shared, levels[-1], totals)

    def _innermost(
        self, loop: Loop, shared: bool, scalars: Sequence[Scalar], totals: _Accumulators
    ) -> None:
        variable = loop.variables[-1]
        is_independent = True
        local: dict[Partials, Accumulator] = {}
        for write in loop.writes:
            if not isinstance(target := write.target, Partials):
                continue
            mentions = list(write.offset.atoms()).count(variable)
            if not mentions:
                name = f"part{len(local)}"
                local[target] = Accumulator(name, target.reduction, target.running.dtype)
                self._out.line(local[target].declaration)
            elif mentions > 1 or variable not in write.offset.terms:
                # Under a division, two iterations could add to the same place.
                is_independent = False
        accumulators = {**totals, **local}
        clauses = [accumulator.clause for accumulator in accumulators.values()]
        if any(scalar.op == "check" for scalar in scalars):
            clauses.append("reduction(|:failed)")
        pragma = " ".join(("#pragma omp simd", *clauses)) if is_independent else ""
        with self._for(variable, shared=shared, pragma=pragma):
            for scalar in scalars:
                self._scalar(scalar)
            for write in loop.writes:
                self._write(write, accumulators.get(write.target))
        for write in loop.writes:
            if isinstance(write.target, Partials) and write.target in local:
                offset = self._out.index(write.offset)
                add_to_partials(self._out, write.target, offset, local[write.target].value)

    def _write(self, write: Write, accumulator: Accumulator | None) -> None:
        value = f"x{write.value.number}"
        if accumulator is not None:
            self._out.line(accumulator.add(value))
        elif isinstance(write.target, Partials):
            add_to_partials(self._out, write.target, self._out.index(write.offset), value)
        elif isinstance(write.target, Buffer):
            self._out.line(f"{write.target.name}[{self._out.index(write.offset)}] = {value};")

    def _scalar(self, scalar: Scalar) -> None:
        operands = [f"x{operand.number}" for operand in scalar.operands]
        match scalar.op:
            case "constant":
                value = expressions.constant(scalar.detail)
            case "operand":
                value = scalar.detail.name
            case "size":
                value = self._out.size(scalar.detail, scalar.dtype.is_floating_point)
            case "index":
                value = self._out.index(scalar.detail)
            case "load":
                buffer, offset = scalar.detail
                value = f"{buffer.name}[{self._out.index(offset)}]"
                if buffer.dtype == torch.bool:  # Any byte but zero is true, as in an image's mask.
                    value = f"({value} != 0)"
                value = f"{operands[0]} ? {value} : 0" if operands else value
            case "check":
                checked, holds, *masks = operands
                fails = " & ".join((f"!{holds}", *masks))
                self._out.line(f"failed |= {fails};")
                value = f"{holds} ? {checked} : 0"
            case "cast":
                value = expressions.convert(operands[0], scalar.operands[0].dtype, scalar.dtype)
            case _:
                value = expressions.apply(scalar.op, scalar.dtype, *operands)
        self._out.line(f"const {TYPES[scalar.dtype]} x{scalar.number} = {value};")


def _levels(loop: Loop) -> list[list[Scalar]]:
    """The scalars to compute inside 0, 1, ... of the loops, each as far out as it can be."""
    depths: dict[Atom, int] = {variable: depth for depth, variable in enumerate(loop.variables, 1)}
    level: dict[Scalar, int] = {}
    levels: list[list[Scalar]] = [[] for _ in range(len(depths) + 1)]
    for scalar in loop.scalars:
        atoms = scalar.index.atoms() if scalar.index else ()
        needed = (*(level[x] for x in scalar.inputs()), *(depths.get(atom, 0) for atom in atoms))
        level[scalar] = max(needed, default=0)
        levels[level[scalar]].append(scalar)
    return levels
