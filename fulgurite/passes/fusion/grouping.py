"""Which `prim` ops of a block run as one kernel."""

import heapq
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import attrs
from xdsl.ir import Block, Operation, SSAValue

from fulgurite.analysis.lookups import is_spreading_gather
from fulgurite.dialects import fusion, prim
from fulgurite.dialects.torch import boundary, scalars
from fulgurite.dialects.torch.grad import grad
from fulgurite.dialects.torch.library import is_library_call
from fulgurite.ir import functions
from fulgurite.ir.definitions import awaited_definitions
from fulgurite.ir.interfaces import cost
from fulgurite.ir.op import Effect, Op, module_of, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import TensorType
from fulgurite.ir.value import Value

# Bounds the time that one kernel takes to compile.
_MAX_OPS = 200
# How many library calls an op may move ahead of, to join a kernel that cannot wait for it.
_MAX_CALLS_PASSED = 2
_MAX_REPEATED = 10
# A matmul that `tile-scores` has left is a library call.
_NEVER_FUSED = (None, prim.Kind.CONTRACTION)


def _is_plain_prim(op: Operation) -> bool:
    if prim.kind_of(op) in _NEVER_FUSED or fusion.REFUSAL in op.attributes:
        return False
    for x in (*op.operands, *op.results):
        if isinstance(x.type, TensorType) and (x.type.data.grad or 0 in x.type.data.shape):
            return False
    return True


def _only_widens(op: Op) -> bool:
    """Whether it is a cast whose operand, being narrower, should pass between kernels instead."""
    if op.operator is not prim.cast:
        return False
    return Value(op.operands[0]).dtype.itemsize < op.values[0].dtype.itemsize and _stays_fused(op)


def _stays_fused(op: Operation) -> bool:
    return all(
        _is_plain_prim(user) and (prim.kind_of(user) is not prim.Kind.VIEW or _stays_fused(user))
        for user in functions.users(op.results[0])
    )


def is_free(op: Operation | None) -> bool:
    """Whether it belongs to no group, so that whoever needs it gets a copy.

    Such are views, constants, and the casts and gathers that give more than they read.
    """
    if not isinstance(op, Op):
        return False
    if (kind := prim.kind_of(op)) is None:
        return op.operator in (scalars.constant, scalars.size)
    if op.operator is prim.gather:
        spreads = is_spreading_gather(op, ShapeEnv(module_of(op)))
        return spreads and _is_plain_prim(op) and _stays_fused(op)
    return (
        cost(op) == 0
        and (kind is not prim.Kind.POINTWISE or _only_widens(op))
        and _is_plain_prim(op)
    )


def needs_a_kernel(op: Operation) -> bool:
    return _is_plain_prim(op) and not is_free(op)


def sources(value: SSAValue) -> Iterator[SSAValue]:
    """What a value comes from, looking through free ops."""
    if is_free(op := producer(value)):
        assert op is not None
        for operand in op.operands:
            yield from sources(operand)
    else:
        yield value


@attrs.define(eq=False)
class Group:
    """Ops that run as one kernel, or one op of any other kind."""

    ops: list[Operation]
    fusible: bool
    # The place of its last op in the block.
    position: int
    # How many library calls come before its first op.
    calls_before: int
    before: set["Group"] = attrs.Factory(set)
    after: set["Group"] = attrs.Factory(set)

    def precede(self, other: "Group") -> None:
        self.after.add(other)
        other.before.add(self)

    @property
    def device(self) -> object:
        return Value(self.ops[0].results[0]).device

    @property
    def is_scalar_only(self) -> bool:
        """Whether it only works on single numbers among the arguments, such as a step count."""
        values = (Value(x) for op in self.ops for x in (*op.operands, *op.results))
        is_tiny = self.fusible and all(x.shape == () for x in values if x.is_tensor)
        return is_tiny and not self.before

    def ran_long_before(self, calls: int) -> bool:
        """Whether an op that joined it now would hold its result for long, as for a layer."""
        cannot_wait = any(reader.after for reader in self.after)
        return cannot_wait and calls - self.calls_before > _MAX_CALLS_PASSED

    def reaches_indirectly(self, other: "Group") -> bool:
        waiting = [group for group in self.after if group is not other]
        seen = set(waiting)
        while waiting:
            group = waiting.pop()
            if other in group.after:
                return True
            waiting += group.after - seen
            seen |= group.after
        return False


class Grouping:
    """Greedily joins each op to the groups that feed it or read the same tensor.

    A group stays convex: no path leaves it and comes back.
    """

    def __init__(self, block: Block, cost: Callable[[Op], int] = cost) -> None:
        self.group_of: dict[Operation, Group] = {}
        self._positions = {op: index for index, op in enumerate(block.ops) if not is_free(op)}
        self._updating = _updating(block)
        self._form_groups(awaited_definitions(block))
        self._join_scalar_only()
        self.repeatable = _repeatable(block, cost)
        # The values that some other group reads, and that therefore have to be in memory.
        self.escaping = set(self._read_across_groups())

    def _form_groups(self, definitions: Mapping[Operation, Operation]) -> None:
        last_reader: dict[SSAValue, Operation] = {}
        last_effect: Operation | None = None
        calls = 0
        for op, position in self._positions.items():
            group = self.group_of[op] = Group([op], _is_plain_prim(op), position, calls)
            makers = (producer(source) for x in op.operands for source in sources(x))
            feeders: list[Operation] = [
                maker for maker in makers if maker and maker in self.group_of
            ]
            if definitions.get(op) in self.group_of:
                feeders.append(definitions[op])
            if isinstance(op, Op) and op.effect is not Effect.NONE:
                if last_effect is not None:
                    feeders.append(last_effect)
                last_effect = op
            elif isinstance(op, Op) and is_library_call(op):
                calls += 1
            for feeder in feeders:
                self.group_of[feeder].precede(group)
            if group.fusible:
                shared = list(_worth_sharing(op))
                for other in (*feeders, *(last_reader[x] for x in shared if x in last_reader)):
                    kept = self.group_of[other]
                    shrinks = prim.kind_of(op) in (prim.Kind.REDUCTION, prim.Kind.SCATTER)
                    if shrinks or not kept.ran_long_before(calls):
                        self._try_to_join(kept, self.group_of[op])
                last_reader.update(dict.fromkeys(shared, op))

    def _join_scalar_only(self) -> None:
        scalar_only = [
            group for group in dict.fromkeys(self.group_of.values()) if group.is_scalar_only
        ]
        for earlier, later in itertools.pairwise(scalar_only):
            self._try_to_join(self.group_of[earlier.ops[0]], later)

    def _read_across_groups(self) -> Iterator[SSAValue]:
        for op, group in self.group_of.items():
            for value in itertools.chain.from_iterable(map(sources, op.operands)):
                maker = producer(value)
                is_repeated = group.fusible and maker in self.repeatable
                is_own = maker is not None and self.group_of.get(maker) is group
                if not is_repeated and not is_own:
                    yield value

    def _try_to_join(self, kept: Group, new: Group) -> None:
        if kept is new or not kept.fusible or len(kept.ops) + len(new.ops) > _MAX_OPS:
            return
        if kept.device != new.device:
            return
        if (kept.ops[0] in self._updating) != (new.ops[0] in self._updating):
            return
        if kept.reaches_indirectly(new) or new.reaches_indirectly(kept):
            return
        for group in new.before:
            group.after.discard(new)
            if group is not kept:
                group.precede(kept)
        for group in new.after:
            group.before.discard(new)
            if group is not kept:
                kept.precede(group)
        kept.ops, kept.position = kept.ops + new.ops, max(kept.position, new.position)
        self.group_of.update(dict.fromkeys(new.ops, kept))

    def in_order(self) -> Sequence[Group]:
        """The groups, as near to the block's order as their dependencies allow."""
        waiting_for = {group: len(group.before) for group in self.group_of.values()}
        ready = sorted((group.position, group) for group, n in waiting_for.items() if n == 0)
        ordered: list[Group] = []
        while ready:
            ordered.append(group := heapq.heappop(ready)[1])
            group.ops.sort(key=self._positions.__getitem__)
            for later in group.after:
                waiting_for[later] -= 1
                if waiting_for[later] == 0:
                    heapq.heappush(ready, (later.position, later))
        return ordered


def _updating(block: Block) -> set[Operation]:
    """In a training step, the ops that do nothing but compute the elements of its results.

    They join no other op. By way of a number that all need, such as the norm for clipping, many
    parameters would share a kernel, which would wait for the last gradient and be like no other.
    """
    ops, found = functions.ops_of(block), set[Operation]()
    for op in reversed(ops) if any(op.operator is grad for op in ops) else ():
        if op.operator is boundary.result:
            found.add(op)
        elif prim.kind_of(op) in (prim.Kind.POINTWISE, prim.Kind.VIEW) and op.values[0].shape:
            found.update([op] if found.issuperset(functions.users(op.results[0])) else ())
    return found


def _repeatable(block: Block, cost: Callable[[Op], int]) -> set[Operation | Block]:
    """The ops that are quicker to repeat in each kernel than to pass through memory.

    Each is a few simple steps away from what is in memory anyway, only one tensor of it large.
    """
    ops = functions.ops_of(block)
    calls = (op for op in ops if is_library_call(op))
    stored = {*block.args, *(source for op in calls for x in op.operands for source in sources(x))}
    fan_ins: dict[Operation | Block, set[SSAValue]] = {}
    for op in ops:
        is_simple = prim.kind_of(op) is prim.Kind.POINTWISE and cost(op) <= 1
        if not is_simple or is_free(op) or not _is_plain_prim(op):
            continue
        read = [source for operand in op.operands for source in sources(operand)]
        if all(x in stored or x.owner in fan_ins for x in read):
            fan_in = {*op.results, *read}.union(*(fan_ins.get(x.owner, ()) for x in read))
            given = [Value(x) for x in fan_in - {*op.results} if x.owner not in fan_ins]
            large = [x for x in given if x.is_tensor and x.numel == op.values[0].numel]
            is_short = len(large) <= 1 and len(fan_in) - len(given) <= _MAX_REPEATED
            if is_short and (op.results[0] not in stored or not any(map(producer, given))):
                fan_ins[op] = fan_in
    return set(fan_ins)


def _worth_sharing(op: Operation) -> Iterator[SSAValue]:
    """What a second reader should join `op` for: a tensor that it reads whole, or any matrix."""
    for operand in op.operands:
        for source in sources(operand):
            value, root = Value(operand), Value(source)
            if root.is_tensor and value.is_tensor:
                is_matrix = sum(size != 1 for size in root.shape) > 1
                if is_matrix or (root.numel != 1 and root.numel == value.numel):
                    yield source
