"""Which values of a kernel go to memory. Every other is computed again wherever it is used."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from xdsl.ir import SSAValue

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
_MAX_GROWTH, _MAX_INDEX_COST = 2, 10


def is_looped_reduction(op: Op) -> bool:
    """A short reduction is written out term by term instead."""
    if prim.kind_of(op) is not prim.Kind.REDUCTION:
        return False
    x, dims = op.arguments
    count = sizes.product(x.shape[dim] for dim in dims)
    return sizes.is_symbolic(count) or count > _MAX_UNROLLED


def _has_own_loop(op: Op) -> bool:
    return is_looped_reduction(op) or op.operator is prim.scatter


def _is_only_an_index(op: Op) -> bool:
    uses = op.results[0].uses
    return all(
        getattr(use.operation, "operator", None) in (prim.gather, prim.scatter) and use.index == 1
        for use in uses
    )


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

    def outgrows_its_inputs(value: SSAValue) -> bool:
        """Whether gathers make it far larger than what it is computed from."""
        made = inlined[value]
        if not any(is_spreading_gather(op, shape_env) for op in made):
            return False
        read = {x for op in made for x in op.operands if x.owner not in made}
        size = shape_env.bytes_of
        return size(value.type) > _MAX_GROWTH * sum(size(x.type) for x in read)

    stored = {*kernel.results, *(op.results[0] for op in ops if _has_own_loop(op))}
    # For each value: the ops that computing it takes, and how many reductions come before it.
    inlined: defaultdict[SSAValue, set[Op]] = defaultdict(set)
    stage: defaultdict[SSAValue, int] = defaultdict(int)
    nesting: defaultdict[SSAValue, int] = defaultdict(int)
    merges: defaultdict[SSAValue, int] = defaultdict(int)
    for op in ops:
        (value,) = op.results
        if (is_merge := _merges(op)) and merges[op.operands[0]] == _MAX_MERGES:
            stored.add(op.operands[0])
        if op.operator in (prim.broadcast, prim.gather):
            source = op.operands[0]
            repeats = shape_env.hint(op.values[0].numel) > shape_env.hint(op.arguments[0].numel)
            least = description.stored_if_repeated
            if op.operator is prim.broadcast and _is_only_an_index(op):
                # It is checked outside of the loop over a row, and so also computed there.
                least = max(least, _MAX_INDEX_COST)
            if repeats and cost_of(inlined[source]) >= least:
                stored.add(source)
        # Eager finds a bad index or divisor also in the elements that go unread.
        reads_a_part = op.operator in (prim.slice, prim.gather)
        if reads_a_part and any(map(may_fail, inlined[op.operands[0]])):
            stored.add(op.operands[0])
        computed = [x for x in op.operands if x not in stored]
        inlined[value] = {op}.union(*(inlined[x] for x in computed))
        nesting[value] = 1 + max((nesting[x] for x in computed), default=0)
        merges[value] = is_merge + max((merges[x] for x in computed), default=0)
        stage[value] = max((stage[x] for x in op.operands), default=0)
        if _has_own_loop(op):
            stage[value] += 1
        if nesting[value] > _MAX_NESTED:
            stored.add(value)

    # Readers at one stage and one position share a loop, and so share the computation.
    readers: defaultdict[SSAValue, set[Hashable]] = defaultdict(set)
    for op in reversed(ops):
        (value,) = op.results
        copies, cost = len(readers[value]), cost_of(inlined[value])
        is_costly = cost >= description.stored_if_shared
        max_copies = (
            1 if is_costly and copies > 1 and not outgrows_its_inputs(value) else _MAX_COPIES
        )
        if cost and copies > max_copies and not op.operator.is_view:
            stored.add(value)
        own: set[Hashable] = readers[value]
        if value in stored:
            # A reduction reads in the stage before the one that has its result.
            own = {stage[value] - 1 if _has_own_loop(op) else stage[value]}
        stands_alone = not description.is_gpu and is_sparse_scatter(op, shape_env)
        in_place = prim.kind_of(op) is prim.Kind.POINTWISE or op.operator is prim.reshape
        if not in_place and (not _has_own_loop(op) or stands_alone):
            own = {(op, reader) for reader in own}
        # Unrolled reductions in a row would multiply.
        if _is_unrolled(op) and any(map(_is_unrolled, inlined[op.operands[0]])):
            stored.add(op.operands[0])
        for operand in op.operands:
            readers[operand] |= own
    return stored
