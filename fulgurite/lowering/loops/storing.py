"""Which values of a kernel go to memory. Every other is computed again wherever it is used."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from xdsl.ir import SSAValue, Use

from fulgurite import targets
from fulgurite.analysis.lookups import is_sparse_scatter, is_spreading_gather
from fulgurite.dialects import prim
from fulgurite.dialects.fusion import Kernel
from fulgurite.ir import sizes
from fulgurite.ir.interfaces import may_fail
from fulgurite.ir.op import Op
from fulgurite.lowering.loops.description import TargetDescription

_MAX_UNROLLED = 8
# These bound the size of a loop body, and the depth of the recursion that builds it.
_MAX_COPIES, _MAX_NESTED = 4, 64
# A merge of dimensions divides an index, which then stands in both the quotient and the remainder.
# So a chain of them, as of channel shuffles, doubles the size of an address with each link.
_MAX_MERGES = 4
# A value with an element for each edge of a graph may have this many copies, to stay out of memory.
_MAX_COPIES_ON_EDGES = 16


def is_looped_reduction(op: Op) -> bool:
    """A short reduction is written out term by term instead."""
    if prim.kind_of(op) is not prim.Kind.REDUCTION:
        return False
    x, dims = op.arguments
    count = sizes.product(x.shape[dim] for dim in dims)
    return sizes.is_symbolic(count) or count > _MAX_UNROLLED


def _has_own_loop(op: Op) -> bool:
    return is_looped_reduction(op) or op.operator in (prim.scatter, prim.linear_scan)


def _indices_among(ops: Sequence[Op]) -> set[SSAValue]:
    """The values that only say where gathers read and scatters write."""
    found: set[SSAValue] = set()

    def is_for_an_index(use: Use) -> bool:
        if (user := use.operation).name in (prim.gather.name, prim.scatter.name):
            return use.index == 1
        passes_on = prim.kind_of(user) in (prim.Kind.VIEW, prim.Kind.POINTWISE)
        return passes_on and user.results[0] in found

    for op in reversed(ops):
        if all(map(is_for_an_index, op.results[0].uses)):
            found.update(op.results)
    return found


def _is_unrolled(op: Op) -> bool:
    return prim.kind_of(op) is prim.Kind.REDUCTION and not is_looped_reduction(op)


def _merges(op: Op) -> bool:
    if op.operator is not prim.reshape:
        return False
    old, new = (
        {sizes.product(shape[:index]) for index in range(len(shape) + 1)}
        for shape in (op.arguments[0].shape, op.values[0].shape)
    )
    return not old <= new


def values_to_store(
    kernel: Kernel, ops: Sequence[Op], description: TargetDescription
) -> set[SSAValue]:
    shape_env, target = kernel.shape_env, targets.target(str(kernel.target))
    costs = {op: target.cost(op) for op in ops}

    def cost_of(ops: Collection[Op]) -> int:
        return sum(map(costs.__getitem__, ops))

    indices = _indices_among(ops)

    def is_cheap_index(value: SSAValue) -> bool:
        """It is checked outside of the loop over a row, and so is also computed there."""
        return value in indices and cost_of(inlined[value]) < description.stored_if_shared

    stored = {*kernel.results, *(op.results[0] for op in ops if _has_own_loop(op))}
    # For each value: the ops that computing it takes, and how many reductions come before it.
    inlined: defaultdict[SSAValue, set[Op]] = defaultdict(set)
    stage: defaultdict[SSAValue, int] = defaultdict(int)
    # How many scatters come before it. Each ends a pass over the edges.
    sweep: defaultdict[SSAValue, int] = defaultdict(int)
    nesting: defaultdict[SSAValue, int] = defaultdict(int)
    merges: defaultdict[SSAValue, int] = defaultdict(int)
    for op in ops:
        (value,) = op.results
        if (is_merge := _merges(op)) and merges[op.operands[0]] == _MAX_MERGES:
            stored.add(op.operands[0])
        if op.operator in (prim.broadcast, prim.gather):
            source = op.operands[0]
            repeats = shape_env.hint(op.values[0].numel) > shape_env.hint(op.arguments[0].numel)
            is_costly = cost_of(inlined[source]) >= description.stored_if_repeated
            if repeats and is_costly and not is_cheap_index(source):
                stored.add(source)
        # Eager finds a bad index or divisor also in the elements that go unread.
        reads_a_part = op.operator in (prim.slice, prim.gather)
        if reads_a_part and any(map(may_fail, inlined[op.operands[0]])):
            stored.add(op.operands[0])
        # Unrolled reductions in a row would multiply.
        if _is_unrolled(op) and any(map(_is_unrolled, inlined[op.operands[0]])):
            stored.add(op.operands[0])
        computed = [x for x in op.operands if x not in stored]
        inlined[value] = {op}.union(*(inlined[x] for x in computed))
        nesting[value] = 1 + max((nesting[x] for x in computed), default=0)
        merges[value] = is_merge + max((merges[x] for x in computed), default=0)
        stage[value] = max((stage[x] for x in op.operands), default=0)
        sweep[value] = max((sweep[x] for x in op.operands), default=0) + (
            op.operator is prim.scatter
        )
        if _has_own_loop(op):
            stage[value] += 1
        if nesting[value] > _MAX_NESTED:
            stored.add(value)

    # Readers at one stage and one position share a loop, and so share the computation.
    readers: defaultdict[SSAValue, set[Hashable]] = defaultdict(set)
    sweeps: defaultdict[SSAValue, set[int]] = defaultdict(set)
    for op in reversed(ops):
        (value,) = op.results
        copies, cost = len(readers[value]), cost_of(inlined[value])
        max_copies = 1 if cost >= description.stored_if_shared else _MAX_COPIES
        if len(sweeps[value]) > 1 and any(
            is_spreading_gather(x, shape_env) for x in inlined[value]
        ):
            max_copies = _MAX_COPIES_ON_EDGES
        if cost and copies > max_copies and not op.operator.is_view and not is_cheap_index(value):
            stored.add(value)
        own: set[Hashable] = readers[value]
        if value in stored:
            # A reduction reads in the stage before the one that has its result.
            own = {stage[value] - 1 if _has_own_loop(op) else stage[value]}
            sweeps[value] = {sweep[value] - (op.operator is prim.scatter)}
        stands_alone = not description.is_gpu and is_sparse_scatter(op, shape_env)
        stands_alone |= op.operator is prim.linear_scan
        in_place = prim.kind_of(op) is prim.Kind.POINTWISE or op.operator is prim.reshape
        if not in_place and (not _has_own_loop(op) or stands_alone):
            own = {(op, reader) for reader in own}
        for operand in op.operands:
            readers[operand] |= own
            sweeps[operand] |= sweeps[value]
    return stored
