"""What may be recomputed, and what saving or recomputing costs."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from xdsl.ir import BlockArgument, Operation, SSAValue

from fulgurite.analysis import cost_of
from fulgurite.dialects import prim
from fulgurite.dialects.torch import boundary, collectives, flow, saving
from fulgurite.dialects.torch.outlining import is_known_everywhere
from fulgurite.dialects.torch.random import generator_devices
from fulgurite.ir import calls, functions
from fulgurite.ir.builder import CHECKPOINT, KEPT
from fulgurite.ir.definitions import gives_a_size
from fulgurite.ir.functions import storage_root
from fulgurite.ir.op import Effect, Op, producer
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.joint import Joint
from fulgurite.passes.fusion.grouping import Grouping

# The cost of saving a value, as a multiple of its bytes.
_SAVED_ANYWAY, _IN_MEMORY, _EXTRA_WRITE, _EXTRA_COPY, _CHECKPOINTED = 0, 1, 2, 3, 1 << 20
# About how many arithmetic operations take as long as moving one byte.
_OPERATIONS_A_BYTE = 16
# And as receiving one from another rank, over a link with an eighth of the memory's bandwidth.
_OPERATIONS_A_BYTE_RECEIVED = 8 * _OPERATIONS_A_BYTE


class Costs:
    def __init__(self, joint: Joint, callers: Mapping[SSAValue, bool], shape_env: ShapeEnv) -> None:
        """`callers` says of each tensor that the caller sees whether eager saves it."""
        self.shape_env, self.block = shape_env, joint.forward
        self._in_memory, self._callers = Grouping(self.block).escaping, callers
        readers = [op for block in joint.pullbacks for op in block.ops if not _is_view(op)]
        self._read_unfused = _roots_read_by(op for op in readers if not prim.kind_of(op))
        self.read_by_kernels = _roots_read_by(filter(prim.kind_of, readers))
        # Their memory is held through the pin, so saving them as well adds nothing.
        pins = (op for op in functions.ops_of(self.block) if op.operator is saving.pin)
        self._pinned = {root for root in _roots_read_by(pins) if producer(root)}
        # The all-gathers that backward may run again.
        self.gathers: Collection[Op] = ()

    def is_saved_by_eager(self, value: SSAValue) -> bool:
        return self._callers.get(value, False)

    def is_saved_argument(self, value: SSAValue) -> bool:
        return isinstance(value, BlockArgument) and self.is_saved_by_eager(value)

    def bytes_of(self, value: SSAValue) -> int:
        """What holding a value adds to the memory of the arguments."""
        original = storage_root(value) if saving.is_snapshot(value) else value
        if self.is_saved_argument(original) or value in self._pinned or saving.is_offloaded(value):
            return 0
        return self.shape_env.bytes_of(flow.counted_type(value))

    def can_repeat(self, op: Op) -> bool:
        if not self._pinned.isdisjoint(op.results) or gives_a_size(op):
            return False
        if collectives.communicates(op):
            return (collectives.start_of(op) or op) in self.gathers
        if op.effect is Effect.RANDOM and op.regions:
            # Only the generator of its first result's device would be set back.
            sampling = generator_devices(calls.ops_in_regions(op))
            return sampling == [y.device for y in op.values[:1]]
        if op.effect is Effect.RANDOM:
            # Repeating it takes the generator's state, which is larger than one number, a seed.
            return any(value.is_tensor and value.shape for value in op.values)
        return op.effect is Effect.NONE and op.operator not in (boundary.result, *saving.AS_SAVED)

    def fuses(self, op: Op) -> bool:
        costly = None, prim.Kind.REDUCTION, prim.Kind.SCATTER, prim.Kind.CONTRACTION
        is_cheap = prim.kind_of(op) not in costly and self.can_repeat(op)
        return (is_cheap and not self._looks_up_in_a_weight(op)) or _costs_nothing(op)

    def _looks_up_in_a_weight(self, op: Op) -> bool:
        """Repeating it would take a snapshot of a whole table, which is more than its result."""
        if op.operator is not prim.gather:
            return False
        table, size = storage_root(op.operands[0]), self.shape_env.bytes_of
        return self.is_saved_argument(table) and size(table.type) > size(op.results[0].type)

    def fuses_or_must(self, op: Op) -> bool:
        """Whether the op is free to recompute for its readers, or the user has asked for it."""
        if start := collectives.start_of(op):  # A checkpoint's policy may keep either's result.
            return self.can_repeat(op) and all(map(self._is_dropped, (*start.results, *op.results)))
        if _costs_nothing(op) or (self.can_repeat(op) and any(map(self._is_dropped, op.results))):
            return True
        # What leaves a checkpoint region is saved, or backward would repeat all earlier ones too.
        is_free = self.fuses(op) and CHECKPOINT not in op.attributes
        return is_free and op.results[0] not in self._read_unfused

    def of_saving(self, value: SSAValue) -> int | None:
        """In bytes, weighted by the traffic that it takes. None if it is never saved."""
        op = producer(value)
        if value in self._pinned:
            factor = _SAVED_ANYWAY
        elif value in self._callers:
            factor = _SAVED_ANYWAY if self._callers[value] else _EXTRA_COPY
        else:
            fused = prim.kind_of(op) is not None and value not in self._in_memory
            # Writing a residual sum pays for itself: backward reads one tensor instead of two.
            factor = _EXTRA_WRITE if fused and not _is_sum_of_two(op) else _IN_MEMORY
        return self._cost(value, factor * self.shape_env.bytes_of(value.type) + 1)

    def of_holding(self, value: SSAValue) -> int | None:
        """In bytes alone. None if it is never saved."""
        return self._cost(value, self.bytes_of(value))

    def _cost(self, value: SSAValue, otherwise: int) -> int | None:
        if (op := producer(value)) is not None and (_costs_nothing(op) or op in self.gathers):
            return None
        return _CHECKPOINTED * self.bytes_of(value) + 1 if self._is_dropped(value) else otherwise

    def of_repeating(self, op: Op) -> int:
        """In arithmetic operations."""
        if _costs_nothing(op) or collectives.is_wait(op):
            return 0
        if collectives.is_start(op):
            return _OPERATIONS_A_BYTE_RECEIVED * self.shape_env.bytes_of(op.results[0].type)
        if prim.kind_of(op):
            # Inside a kernel, most values never leave the registers.
            return max(self.shape_env.bytes_of(x.type) for x in (*op.operands, *op.results))
        cost = cost_of(op)
        return cost.flops + _OPERATIONS_A_BYTE * cost.bytes

    def _is_dropped(self, value: SSAValue) -> bool:
        """Whether a value lives only inside a checkpoint region, whose policy does not keep it."""
        owner: Any = value.owner
        if isinstance(value, BlockArgument) or KEPT in owner.attributes:
            return False
        region = owner.attributes.get(CHECKPOINT)
        readers = self._readers(value)
        return region is not None and all(op.attributes.get(CHECKPOINT) == region for op in readers)

    def _readers(self, value: SSAValue) -> Iterator[Operation]:
        for user in functions.users(value):
            if user.parent is self.block:
                if _is_view(user):
                    yield from (
                        reader for result in user.results for reader in self._readers(result)
                    )
                else:
                    yield user


def _is_view(op: Operation) -> bool:
    return isinstance(op, Op) and op.operator.is_view


def _is_sum_of_two(op: Op | None) -> bool:
    if op is not None and op.operator is prim.cast:
        return _is_sum_of_two(producer(op.operands[0]))
    if op is None or op.operator is not prim.add:
        return False
    roots = map(Value, map(storage_root, op.operands))
    return all(root.is_tensor and root.numel == op.values[0].numel for root in roots)


def _costs_nothing(op: Op) -> bool:
    is_view = (
        op.operator.is_view and op.effect is Effect.NONE and op.operator not in saving.AS_SAVED
    )
    return is_view or any(map(is_known_everywhere, op.results))


def _roots_read_by(ops: Iterable[Operation]) -> set[SSAValue]:
    return {storage_root(operand) for op in ops for operand in op.operands}
