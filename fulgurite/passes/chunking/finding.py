"""Finds the ops that go into a loop over chunks of rows, and what leaves that loop."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Self

import attrs
from xdsl.ir import Block, Operation, SSAValue

from fulgurite.dialects import prim
from fulgurite.dialects.torch import saving
from fulgurite.dialects.torch.aten import aten
from fulgurite.dialects.torch.library import MATMULS
from fulgurite.ir import functions
from fulgurite.ir.builder import Builder
from fulgurite.ir.op import Effect, Op, effect_of, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.passes.chunking.rows import Rows
from fulgurite.passes.rematerialize.pinning import COMPARISONS, DIFFERENCES

_REDUCTIONS = prim.sum, prim.amax, prim.amin


class Unchunkable(Exception):
    """Says why the logits have to be in memory whole."""


class Total(NamedTuple):
    """A sum over all rows: of `terms`, as for a bias, or of their products, as for a weight."""

    terms: Value
    # The position of the other operand, if a matmul sums the rows.
    factor: int | None = None


@attrs.frozen(eq=False)
class Loop:
    """The ops of some blocks that read wide values, with those that compute what they read."""

    consumers: "Consumers"
    # Where it runs.
    block: Block
    readers: Sequence[Op]
    # The ops that run on each chunk, in order. That is all but the totals.
    body: Collection[Op]

    @property
    def totals(self) -> dict[Op, Total]:
        return {op: self.consumers.totals[op] for op in self.readers if op not in self.body}

    def operands(self) -> list[Value]:
        """What it takes from outside."""
        found = [op.operands[n] for op, (_, n) in self.totals.items() if n is not None]
        for op in self.body:
            by_row, given = self.consumers.rows.taken_by(op) or (), enumerate(op.operands)
            found += (x for n, x in given if n not in by_row or x.owner not in self.body)
        return list(map(Value, dict.fromkeys(found)))

    def waiting_in(self, block: Block) -> set[Operation]:
        """The ops of a block that it replaces, and those that cannot run before them."""
        own = (op for op in (*self.body, *self.readers) if self.consumers.follows(op))
        found, is_after_effect = set[Operation](op for op in own if op.parent is block), False
        for op in block.ops:
            has_effect = effect_of(op) is not Effect.NONE
            if (has_effect and is_after_effect) or any(x.owner in found for x in op.operands):
                found.add(op)
                is_after_effect |= has_effect
        return found

    def builder_in(self, block: Block, needed: Collection[Value]) -> Builder:
        """Reorders the block, so that one place has `needed` and is before all that waits."""
        waiting, ops = self.waiting_in(block), list(block.ops)
        owners = {x.ssa.owner for x in needed}
        last = max((index for index, op in enumerate(ops) if op in owners), default=0)
        if early := [op for op in ops[:last] if op in waiting]:
            for op in early:
                op.detach()
            block.insert_ops_after(early, ops[last])
        return Builder.before(next(op for op in ops if op in waiting))

    def row_results(self) -> list[Value]:
        """The narrow values of its own blocks that other ops need."""
        blocks, inside = {op.parent for op in self.readers}, {*self.body, *self.readers}
        own = (op for op in self.body if op.parent in blocks and self.consumers.gives_rows(op))
        return [op.values[0] for op in own if not inside.issuperset(functions.users(op.results[0]))]


class Consumers:
    """What follows row by row from some matmuls, in forward and in backward."""

    def __init__(self, matmuls: Sequence[Op], blocks: Sequence[Block], shape_env: ShapeEnv) -> None:
        self.matmuls, self.rows = matmuls, Rows.of(matmuls[0].values[0], shape_env)
        self.totals: dict[Op, Total] = {}
        self._values = {op.values[0] for op in matmuls}
        # The transpose of each wide matrix, with that matrix.
        self._transposed: dict[Value, Value] = {}
        # The ops that read a wide value and give none.
        self._readers: dict[Op, None] = {}
        if any(self.rows.taken_by(op) is None for op in matmuls):
            raise Unchunkable("its bias differs from row to row")
        for op in [op for block in blocks for op in block.ops]:
            self._visit(op)
        self.ops = [op for block in blocks for op in functions.ops_of(block)]

    @classmethod
    def of(
        cls,
        matmul: Op,
        blocks: Sequence[Block],
        may_join: Callable[[Op], bool],
        shape_env: ShapeEnv,
    ) -> Self:
        """With the other matmuls whose results meet that of `matmul`, such as a teacher's."""
        matmuls = [matmul]
        while True:
            found = cls(matmuls, blocks, shape_env)
            needed = found._needed_by(found.readers_in(blocks))
            if not (others := [op for op in needed if may_join(op) and op not in matmuls]):
                return found
            matmuls = [*matmuls, *others]

    def readers_in(self, blocks: Collection[Block]) -> list[Op]:
        return [op for op in self._readers if op.parent in blocks]

    def follows(self, op: Op) -> bool:
        return op in self._readers or op.values[0] in self._values

    def is_left(self, start: SSAValue, way: Sequence[SSAValue]) -> bool:
        """Whether a way from one of its values leads through an op that no loop can take."""
        return Value(start) in self._values and not self._values.issuperset(map(Value, way))

    def gives_rows(self, op: Op) -> bool:
        """Whether an op of a loop's body has a result that may leave the loop."""
        y = op.values[0]
        return op in self._readers or (y in self._values and not self.rows.is_wide(y))

    def loop(self, blocks: Sequence[Block]) -> Loop:
        """One that runs in the first of `blocks`, and takes the place of the readers in all."""
        if not (readers := self.readers_in(blocks)):
            raise Unchunkable("only backward reads the logits")
        loop = Loop(self, blocks[0], readers, self._needed_by(readers))
        later = loop.waiting_in(loop.block)
        if any(x.ssa.owner in later for x in loop.operands()):
            raise Unchunkable("a row needs the result of other rows")
        return loop

    def _visit(self, op: Operation) -> None:
        given = dict(enumerate(map(Value, op.operands)))
        read = {n: x for n, x in given.items() if x in self._values or x in self._transposed}
        if not read:
            return
        wide = [x for x in read.values() if self.rows.is_wide(x)]
        if not isinstance(op, Op) or op.operator.is_terminator or op.name == "torch.result":
            if wide:
                raise Unchunkable("the logits are needed whole")
        elif wide and op.operator is saving.pin:
            raise Unchunkable("a logit is compared with a result of several rows")
        elif self._transposed.keys().isdisjoint(wide) and self._is_by_row(op, read):
            # The gradient of the matmul's input is narrow, whatever its size.
            if wide and (op.operator in MATMULS or not self.rows.is_wide(op.values[0])):
                self._readers[op] = None
            # Only inside the loop can both sides be made to see one evaluation of a logit.
            if len(read) > 1 and op.operator in (*COMPARISONS, *DIFFERENCES) and not wide:
                self._readers[op] = None
            if op.operator not in MATMULS:
                self._values.add(op.values[0])
        elif wide:
            self._visit_across_rows(op, read)

    def _is_by_row(self, op: Op, positions: Collection[int]) -> bool:
        return set(positions) <= set(self.rows.taken_by(op) or ())

    def _visit_across_rows(self, op: Op, read: dict[int, Value]) -> None:
        (position, x), *others = read.items()
        leading, is_transposed = self.rows.leading(x), x in self._transposed
        is_matrix = (x.ndim, leading) == (2, 1) and not is_transposed
        if op.operator is aten("mm") and not others and (is_transposed, is_matrix)[position]:
            self._add_total(op, Total(self._transposed.get(x, x), 1 - position))
        elif op.operator is prim.permute and is_matrix:
            self._transposed[op.values[0]] = x
        elif op.operator in _REDUCTIONS and not is_transposed and op.literals[1][-1] >= leading:
            for part in _split(op, leading):
                self._visit(part)
        elif (
            op.operator is prim.sum and not is_transposed and {*op.values[0].shape[:leading]} == {1}
        ):
            self._add_total(op, Total(x))
        else:
            raise Unchunkable(f"{op.name} needs more than one row of the logits")

    def _add_total(self, op: Op, total: Total) -> None:
        self.totals[op], self._readers[op] = total, None

    def _needed_by(self, readers: Sequence[Op]) -> dict[Op, None]:
        """Besides what follows from the matmuls, it has whatever else would be wide in memory."""
        found: set[Op] = set()
        waiting = [self.totals[op].terms if op in self.totals else op.values[0] for op in readers]
        while waiting:
            op = producer(waiting.pop())
            if op is None or op in found or (positions := self.rows.taken_by(op)) is None:
                continue
            found.add(op)
            for x in (Value(op.operands[n]) for n in positions):
                is_large = self.rows.is_wide(x) and op.operator not in MATMULS
                if x in self._values or is_large:
                    waiting.append(x)
        return dict.fromkeys(op for op in self.ops if op in found)


def _split(op: Op, leading: int) -> list[Op]:
    """Replace a reduction by one of each row, and one across the rows."""
    x, dims = op.arguments
    with Builder.before(op):
        first = op.operator.emit([x, [dim for dim in dims if dim >= leading]])
        second = op.operator.emit([first.values[0], [dim for dim in dims if dim < leading]])
    functions.replace_op(op, second.results)
    return [first, second]
