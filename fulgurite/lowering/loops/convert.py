"""Converts the `prim` ops of a kernel to loop nests.

A nest is a loop over rows. It passes over each row in one or more inner loops, while the row is in
cache or on chip.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence, Set
from typing import NamedTuple

import attrs
import torch
from xdsl.ir import Block, SSAValue

from fulgurite.analysis import indexing
from fulgurite.analysis.indexing import ZERO, Atom, Index, Variable
from fulgurite.dialects import loop
from fulgurite.dialects.fusion import Kernel
from fulgurite.dialects.loop import COMBINERS
from fulgurite.ir import sizes
from fulgurite.ir.sizes import Size
from fulgurite.lowering.loops.body import Body
from fulgurite.lowering.loops.description import TargetDescription
from fulgurite.lowering.loops.elements import Elements
from fulgurite.lowering.loops.emitter import Emitter, loop_body, named
from fulgurite.lowering.loops.form import Buffer, Scalar, ScalarOperand, Scope, loads_in
from fulgurite.lowering.loops.loop_fusion import Kind, PlannedNest, Statement, Write
from fulgurite.lowering.loops.work import Work

_MAX_LOOPS_OVER_A_ROW = 12


def convert(kernel: Kernel, description: TargetDescription) -> None:
    kernel.implement(loop.kernel.build(body=_Conversion(kernel, description).run()))


@attrs.frozen
class _Span:
    """Part of a row: the column that each setting of the variables stands for."""

    variables: tuple[Variable, ...]
    column: Index

    def replace(self, old: Variable, new: Sequence[Variable], by: Index) -> "_Span":
        index = self.variables.index(old)
        kept = [variable for variable in new if variable.extent != 1]
        column = self.column.without(old) + by * self.column.terms[old]
        return _Span((*self.variables[:index], *kept, *self.variables[index + 1 :]), column)


class _Loop(NamedTuple):
    """Nested loops over part of a row, outermost first."""

    variables: Sequence[Variable]
    scalars: Sequence[Scalar]
    writes: Sequence[Write]
    # The variables that count the steps of a scan, whose loops run in order.
    serial: Collection[Atom] = ()


def _step_of(planned: _Loop, write: Write) -> Variable | None:
    """The outermost of the inner loops that visit all terms of one total, and no others."""
    statement, moving = write.statement, set(write.offset.atoms())
    inner = list(itertools.takewhile(lambda x: x not in moving, reversed(planned.variables)))
    terms = sizes.product(statement.shape[dim] for dim in statement.reduced)
    return inner[-1] if sizes.product(x.extent for x in inner) == terms else None


class _Conversion:
    def __init__(self, kernel: Kernel, description: TargetDescription) -> None:
        self._description, self._shape_env = description, kernel.shape_env
        self._work = work = Work(kernel, self._shape_env, description)
        passed = (*work.operands, *work.results)
        self._block = Block(
            arg_types=map(loop.parameter_type, (*kernel.body.args, *kernel.results))
        )
        self._values: dict[Buffer | ScalarOperand | Atom, SSAValue] = {
            given: named(arg, given.name)
            for given, arg in zip(passed, self._block.args, strict=True)
        }
        self._needed = {result for result in work.results if 0 not in result.shape}
        self._names = itertools.count()

    def run(self) -> Block:
        arranged = self._description.loop_fusion.arranged
        statements = [
            arranged(statement, self._shape_env)
            if statement.kind is Kind.ACROSS_ROWS and not statement.is_by_steps
            else statement
            for statement in self._work.statements
        ]
        fused = self._description.loop_fusion(statements, self._work.stored, self._shape_env)
        for buffer, (_, home, _) in fused.homes.items():
            rows, private = fused.nests[home].rows, fused.readers.get(buffer) == {home}
            if buffer.scope is Scope.KERNEL and private and rows != 1:
                buffer.scope, buffer.length = Scope.ROW, sizes.quotient(buffer.length, rows)
        # Last to first, so that it is known by then whether anything loads a temporary.
        planned = [self._plan(nest) for nest in reversed(fused.nests)][::-1]
        self._allocate(self._block, statements, Scope.KERNEL)
        for row, passes in planned:
            if passes:
                Emitter(self._block).op(loop.nest, body=self._nest(row, passes))
        return self._block

    def _plan(self, nest: PlannedNest) -> tuple[Variable, list[list[_Loop]]]:
        """The variable of the rows, and the loops of each pass over a row."""
        row = Variable("row", nest.rows)
        passes = [
            self._plan_pass(statements, indexing.of(row)) for statements in reversed(nest.passes)
        ]
        return row, [loops for loops in reversed(passes) if loops[0].writes]

    def _plan_pass(self, statements: Sequence[Statement], row: Index) -> list[_Loop]:
        """A loop for each part of the row that a `cat` or `pad` selects."""
        needed = [statement for statement in statements if statement.buffer in self._needed]
        at_hand = {statement.buffer for statement in statements if statement.kind is Kind.POINTWISE}
        stored = {
            value: place for value, place in self._work.stored.items() if place not in at_hand
        }
        first, loops = statements[0], list[_Loop]()
        column = self._variable(first.width(first.split))
        waiting = [_Span((column,) if column.extent != 1 else (), indexing.of(column))]
        if step := first.kind is Kind.SCAN and first.width(first.split + 1):
            outer, inner = map(self._variable, (first.shape[first.order[first.split]], step))
            nested = indexing.of(outer) * step + indexing.of(inner)
            waiting = [waiting[0].replace(column, (outer, inner), nested)]
        while waiting:
            span, elements = waiting.pop(0), Elements(stored)
            writes = [each.write(elements, each.position(row, span.column)) for each in needed]
            may_cut = len(loops) + len(waiting) + 1 < _MAX_LOOPS_OVER_A_ROW
            refinements = self._refinements(span, elements, writes, may_cut)
            if not self._description.is_gpu and (finer := next(refinements, None)):
                waiting[:0] = finer
            else:
                strides = span.column.terms.items() if step else ()
                serial = [x for x, stride in strides if sizes.quotient(stride, step) is not None]
                loops.append(_Loop(span.variables, elements.scalars, writes, serial))
                self._needed |= {buffer for buffer, _ in loads_in(elements.scalars)}
        return loops[::-1] if first.reverse else loops

    def _variable(self, extent: Size) -> Variable:
        return Variable(f"i{next(self._names)}", sizes.normalize(extent))

    def _refinements(
        self, span: _Span, elements: Elements, writes: Sequence[Write], may_cut: bool
    ) -> Iterator[list[_Span]]:
        """Ways to rid the loop of a division by nesting, or of a test by cutting it in two."""
        found = [write.offset for write in writes] + [s.index for s in elements.scalars if s.index]
        for variable, count, period in indexing.periods(found, span.variables):
            outer, inner = self._variable(count), self._variable(period)
            nested = indexing.of(outer) * period + indexing.of(inner)
            yield [span.replace(variable, (outer, inner), nested)]
        if not may_cut:
            return
        for index, bound in elements.open_tests:
            variable, cut = (index + -index.constant).sole_atom, bound - index.constant
            if not isinstance(variable, Variable) or variable not in span.variables:
                continue
            if sizes.provably_le(1, cut) and sizes.provably_le(cut + 1, variable.extent):
                low, high = self._variable(cut), self._variable(variable.extent - cut)
                yield [
                    span.replace(variable, (low,), indexing.of(low)),
                    span.replace(variable, (high,), indexing.of(high) + cut),
                ]

    def _allocate(self, block: Block, statements: Sequence[Statement], scope: Scope) -> None:
        for buffer in dict.fromkeys(statement.buffer for statement in statements):
            if buffer.scope is scope and buffer in self._needed:
                self._values[buffer] = Emitter(block).alloc((buffer.length,), buffer.dtype)

    def _nest(self, row: Variable, passes: Sequence[Sequence[_Loop]]) -> Block:
        nest, statements = (
            Block(),
            [write.statement for loops in passes for write in loops[0].writes],
        )
        is_divisible = len(passes) == 1 and not any(x.needs_whole_rows for x in statements)
        is_divisible = is_divisible and all(part.variables for part in passes[0])
        if row.extent == 1 and is_divisible and not self._description.is_gpu:
            # Threads share the one long row.
            self._pass(nest, passes[0], ZERO)
            return nest
        body, self._values[row] = loop_body("row")
        self._allocate(body, statements, Scope.ROW)
        for loops in passes:
            self._pass(body, loops, indexing.of(row))
        Emitter(nest).loop(loop.parallel, row.extent, body)
        return nest

    def _pass(self, block: Block, loops: Sequence[_Loop], row: Index) -> None:
        statements = [write.statement for write in loops[0].writes]
        reducing = [x for x in statements if x.kind is Kind.WITHIN_ROWS]
        # Unless a step is cut in two, the loops over it give a whole total.
        by_steps = {
            statement
            for at, statement in enumerate(statements)
            if statement.is_by_steps and all(_step_of(part, part.writes[at]) for part in loops)
        }
        parts: list[dict[Statement, SSAValue]] = []
        for part in loops:
            # Even a single term passes through a loop, which makes a sum of -0.0 positive.
            variables = part.variables or [self._variable(1)] * bool(reducing)
            parts.append(self._loop(block, part, variables, by_steps))
        body = Body(block, self._values, self._description)
        for statement in reducing:
            combine = functools.partial(body.apply, COMBINERS[statement.reduction])
            total = functools.reduce(combine, (totals[statement] for totals in parts))
            self._store(body, statement, statement.offset(statement.position(row, ZERO)), total)

    def _store(self, body: Body, statement: Statement, offset: Index, total: SSAValue) -> None:
        buffer, index = self._values[statement.buffer], body.affine(offset)
        body.op(loop.store, buffer, index, body.cast(total, statement.buffer.dtype))

    def _loop(
        self, block: Block, planned: _Loop, variables: Sequence[Variable], by_steps: Set[Statement]
    ) -> dict[Statement, SSAValue]:
        """Returns a value for each reduction that goes on in the loop around it."""
        body = Body(block, self._values, self._description)
        if not variables:
            return self._innermost(body, planned, by_steps)
        (inner, counter), variable = loop_body(), variables[0]
        is_serial, self._values[variable] = variable in planned.serial, counter
        if is_serial and planned.writes[0].statement.reverse:
            self._values[variable] = Emitter(inner).index((variable.high, (counter, -1)))
        terms = self._loop(inner, planned, variables[1:], by_steps)
        kind, reductions = loop.for_ if is_serial else loop.parallel, [x.reduction for x in terms]
        made = body.loop(kind, variable.extent, inner, [*terms.values()], reductions=reductions)
        totals = {x: named(y, "total") for x, y in zip(terms, made.results, strict=True)}
        for write in planned.writes:
            if write.statement in by_steps and _step_of(planned, write) is variable:
                self._store(body, write.statement, write.offset, totals.pop(write.statement))
        return totals

    def _innermost(
        self, body: Body, planned: _Loop, by_steps: Set[Statement]
    ) -> dict[Statement, SSAValue]:
        """Every load comes before the first store, so a result may overwrite an operand."""
        body.compute(planned.scalars, [write.value for write in planned.writes])
        terms: dict[Statement, SSAValue] = {}
        for statement, offset, scalar, chosen in planned.writes:
            buffer, value = self._values[statement.buffer], body.computed[scalar]
            if statement.scatter and chosen:
                extent = statement.buffer.shape[statement.scatter.argument("dim")]
                body.scatter(buffer, offset, value, statement.reduction, chosen, extent)
                continue
            if statement.reduction == "sum" and scalar.dtype.is_floating_point:
                # Long sums then stay accurate, whatever their order.
                value = value if self._description.is_gpu else body.cast(value, torch.float64)
            if statement.kind is Kind.WITHIN_ROWS or statement in by_steps:
                terms[statement] = value
            elif statement.kind is Kind.ACROSS_ROWS:
                body.op(loop.accumulate, buffer, body.affine(offset), value, statement.reduction)
            else:
                body.op(loop.store, buffer, body.affine(offset), value)
        return terms
