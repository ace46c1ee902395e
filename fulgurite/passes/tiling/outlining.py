"""Makes a region of some sinks. It computes the scores that they need by itself."""

from collections.abc import Collection, Mapping, Sequence

from xdsl.ir import Block, SSAValue

from fulgurite.analysis.tiles import Kept, Sink, shifted_exp
from fulgurite.dialects import fusion, prim
from fulgurite.dialects.torch.outlining import is_known_everywhere
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import CHECKPOINT, KEPT, shape_env
from fulgurite.ir.interfaces import cost, may_fail
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.tiling import attention
from fulgurite.passes.tiling.numbering import Numbering

# In simple instructions for each element. A costlier matrix that the heads share stays in memory.
_MAX_REPEATED_COST = 24
_MAX_NESTED = 48


class Outliner:
    """`ends` are the results of all sinks. `online` has the maximum of each online `exp`."""

    def __init__(
        self,
        sinks: Sequence[Sink],
        ends: Collection[SSAValue],
        scores: Collection[SSAValue],
        online: Mapping[SSAValue, SSAValue],
    ) -> None:
        self._sinks, self._ends, self._scores = sinks, ends, scores
        self._area = sizes.product(Value(sinks[0].scores).shape[-2:])
        self._own = {sink.value for sink in sinks}
        for weights, maximum in online.items():
            shifted = shifted_exp(Value(weights)) if maximum in self._own else None
            x = shifted[1].ssa if shifted else maximum
            while x is not maximum and (op := producer(x)):
                self._own.add(x)
                x = op.operands[0]
        self._needed: dict[tuple[SSAValue, bool], frozenset[Op]] = {}
        self._ops = frozenset[Op]()
        self._body, self._number = Block(), Numbering()
        self._inside: dict[SSAValue, SSAValue] = {}
        self._operands: list[Value] = []

    def build(self) -> tuple[Op, dict[SSAValue, SSAValue]]:
        """A detached region, and its result for each sink's."""
        wanted = {s.value: s.scores if s.kept is Kept.BOTH else s.value for s in self._sinks}
        self._ops = frozenset[Op]().union(*(self._ops_for(x, False, 0) for x in wanted.values()))
        inside = {old: self._bring(x) for old, x in wanted.items()}
        ends = list(dict.fromkeys(inside.values()))
        region = fusion.close_region(self._body, self._operands, ends, shape_env())
        return region, {old: region.results[ends.index(y)] for old, y in inside.items()}

    def recomputed_from(self) -> list[int]:
        """After `build`: the positions of the operands that forward's ops are repeated on."""
        own, sources = self._sinks[0].op.parent, set[SSAValue]()
        for op in self._ops:
            if op.parent is not own and not op.operator.is_view:
                sources.update(filter(None, map(self._inside.get, map(self._number, op.operands))))
        roots = set(map(functions.storage_root, sources))
        return [arg.index for arg in self._body.args if arg in roots]

    def _ops_for(self, value: SSAValue, is_factor: bool, depth: int) -> frozenset[Op]:
        """The ops that compute a value in the region. None do if it is passed in."""
        if (value, is_factor) not in self._needed:
            op, found = producer(value), set[Op]()
            if op is not None and self._belongs(op, is_factor, depth):
                found.add(op)
                depth += value not in self._scores
                for position, x in enumerate(op.operands):
                    is_table = op.operator is prim.gather and position == 0
                    is_small = is_table or (
                        op.operator is prim.dot_general and x not in self._scores
                    )
                    inner = self._ops_for(x, is_factor or is_small, depth)
                    found |= set() if self._is_better_stored(op, inner) else inner
            self._needed[value, is_factor] = frozenset(found)
        return self._needed[value, is_factor]

    def _belongs(self, op: Op, is_factor: bool, depth: int) -> bool:
        value, kind = op.values[0], prim.kind_of(op)
        if value.ssa in self._own or value.ssa in self._scores or is_known_everywhere(value.ssa):
            return True
        if kind is None or value.ssa in self._ends or value.grad or depth > _MAX_NESTED:
            return False
        if kind in (prim.Kind.VIEW, prim.Kind.CREATION) or _only_scales(op):
            return True
        if kind not in (prim.Kind.POINTWISE, prim.Kind.MOVEMENT):
            return False
        is_matrix = not is_factor and sizes.quotient(value.numel, self._area) is not None
        return is_matrix or _follows_from_positions(value)

    def _is_better_stored(self, reader: Op, ops: Collection[Op]) -> bool:
        if reader.operator is prim.broadcast:
            is_own = any(op.results[0] in self._own for op in ops)
            return not is_own and sum(map(cost, ops)) > _MAX_REPEATED_COST
        if self._reads_more_than_it_gives(ops):
            return True
        # Eager finds a bad index also in the elements that go unread.
        return reader.operator is prim.slice and any(map(may_fail, ops))

    def _reads_more_than_it_gives(self, ops: Collection[Op]) -> bool:
        """Whether forward would have to save several whole matrices in place of one."""
        sink = self._sinks[0]
        if any(op.parent is sink.op.parent or op.results[0] in self._scores for op in ops):
            return False
        given = {functions.storage_root(x) for op in ops for x in op.operands}
        matrices = (x for x in map(Value, given) if x.is_tensor and producer(x) not in ops)
        return sum(x.numel == Value(sink.scores).numel for x in matrices) > 1

    def _bring(self, value: SSAValue) -> SSAValue:
        if (key := self._number(value)) in self._inside:
            return self._inside[key]
        if (op := producer(value)) is not None and op in self._ops:
            copy = op.clone({x: self._bring(x) for x in op.operands})
            for mark in (CHECKPOINT, KEPT):
                copy.attributes.pop(mark, None)
            self._body.add_op(copy)
            self._inside[key] = copy.results[0]
        else:
            self._operands.append(Value(value))
            self._inside[key] = self._body.insert_arg(value.type, len(self._body.args))
        return self._inside[key]


def may_join_a_tile(op: Op, sources: Sequence[Op]) -> bool:
    """Whether a region for the scores of `sources` might compute it, as it does a mask."""
    if prim.kind_of(op) not in (prim.Kind.POINTWISE, prim.Kind.VIEW, prim.Kind.CREATION):
        return False
    if (y := op.values[0]).grad or may_fail(op):
        return False
    is_matrix = any(y.shape[-2:] == _sides(source) for source in sources)
    return is_matrix or op.operator.is_view or not y.dtype.is_floating_point


def _sides(source: Op) -> sizes.Shape:
    if attention.is_kernel(source):
        return source.argument("query").shape[-2], source.argument("key").shape[-2]
    return source.values[0].shape[-2:]


def _only_scales(op: Op) -> bool:
    """Whether it is as quick to do while a tile is loaded as to load its result."""
    x, *rest = op.arguments
    if not is_tensor(x) or not x.dtype.is_floating_point:
        return False
    if op.operator is prim.cast:
        return x.dtype.itemsize < op.values[0].dtype.itemsize
    return op.operator in (prim.mul, prim.div) and not is_tensor(rest[0])


def _follows_from_positions(x: Value) -> bool:
    """Whether it is integer arithmetic on `iota`, from which a kernel can tell an empty tile."""
    kinds = (prim.Kind.POINTWISE, prim.Kind.VIEW, prim.Kind.CREATION)

    def is_plain(op: Op) -> bool:
        given = (y for y in map(Value, op.operands) if y.is_tensor)
        return prim.kind_of(op) in kinds and not may_fail(op) and all(map(producer, given))

    if x.dtype.is_floating_point:
        return False
    return all(is_plain(op) for op in functions.ancestors(x.ssa) if _gives_tensors(op))


def _gives_tensors(op: Op) -> bool:
    return any(y.is_tensor for y in op.values)
