"""Emits for all steps at once what one step computes. The steps are the first dimension."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from fulgurite.dialects import prim
from fulgurite.dialects.prim.base import FLOATS, HALVES
from fulgurite.dialects.prim.views import broadcast_to, reshape_to
from fulgurite.dialects.torch import batching
from fulgurite.dialects.torch.aten import Aten, aten
from fulgurite.dialects.torch.decompositions import DECOMPOSITIONS
from fulgurite.dialects.torch.decompositions.base import compute_dtype, widen
from fulgurite.dialects.torch.library import Fact, facts_of
from fulgurite.dialects.torch.outlining import is_known_everywhere
from fulgurite.ir import layouts, sizes
from fulgurite.ir.builder import CHECKPOINT, current_builder
from fulgurite.ir.interfaces import may_fail
from fulgurite.ir.op import Effect, Op, producer
from fulgurite.ir.sizes import Size
from fulgurite.ir.transforms import Batch
from fulgurite.ir.types import TensorType, without_grad
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.transforms.vmap import Batcher

# Fewer steps are about as quick one by one.
MIN_STEPS = 5
_ADD, _MUL, _ADDCMUL = map(aten, ("add.Tensor", "mul.Tensor", "addcmul"))


def is_matmul(op: Op) -> bool:
    return Fact.MATMUL in facts_of(op.operator)


def is_marked(op: Op) -> bool:
    """As by a pass, whose mark would be lost."""
    return bool(op.attributes.keys() - {layouts.STRIDES, CHECKPOINT})


def share_a_checkpoint(ops: Iterable[Op]) -> bool:
    """Or are all outside of any. A view or a constant may stand far from its line."""
    computing = (op for op in ops if op.operands and not op.operator.is_view)
    return len({op.attributes.get(CHECKPOINT) for op in computing}) <= 1


def has_sizes(op: Op) -> bool:
    """Whether it has elements, in a number that does not depend on data."""
    shapes = [x.shape for x in map(Value, (*op.operands, *op.results)) if x.is_tensor]
    return not any(0 in shape or sizes.depends_on_data(shape) for shape in shapes)


def can_batch(op: Op) -> bool:
    if len(op.results) != 1 or is_marked(op) or not has_sizes(op):
        return False
    if not isinstance(op.operator, Aten):
        return is_known_everywhere(op.results[0])
    is_known = op.name.startswith("torch.aten.") and (op.name in DECOMPOSITIONS or is_matmul(op))
    return is_known and op.effect is Effect.NONE and not op.operator.written and not may_fail(op)


class LinearStep(NamedTuple):
    """`factor * previous + term`. A factor of None is 1, and a term of None is 0."""

    previous: SSAValue
    factor: SSAValue | None
    term: SSAValue | None


def linear_steps(state: SSAValue) -> list[LinearStep]:
    """Each way to read the ops that give a value as such a step."""
    op, found = producer(state), list[tuple[Any, Any, Any]]()
    if op is None or op.operator not in (_ADD, _MUL, _ADDCMUL) or not _is_plain(op):
        return []
    x, y, *rest = op.operands
    if op.operator is _MUL:
        found += (x, y, None), (y, x, None)
    elif op.operator is _ADDCMUL:
        found += (y, rest[0], x), (rest[0], y, x)
    else:
        for kept, term in ((x, y), (y, x)):
            found.append((kept, None, term))
            product = producer(kept)
            is_own = product and product.operator is _MUL and kept.has_one_use()
            if product and is_own and _is_plain(product) and _are_alike(kept, state):
                a, b = product.operands
                found += (a, b, term), (b, a, term)
    return [LinearStep(*step) for step in found if _are_alike(step[0], state)]


def _is_plain(op: Op) -> bool:
    """Whether it works on real floats of one device, and scales none of its operands."""
    out, tensors = op.values[0], filter(is_tensor, map(Value, op.operands))
    if is_marked(op) or out.dtype not in (*FLOATS, *HALVES) or not has_sizes(op):
        return False
    scales = op.operator is not _MUL and op.arguments[-1] != 1
    return not scales and all(x.device == out.device for x in tensors)


def _are_alike(x: SSAValue, state: SSAValue) -> bool:
    return isinstance(x.type, TensorType) and without_grad(x.type) == without_grad(state.type)


class AllSteps:
    def __init__(self, count: Size) -> None:
        self.batch = Batch(count, batching.repeated)
        self._batcher = Batcher(self.batch, "error")

    def member(self, x: Value) -> Value:
        self.batch.members.add(x)
        return x

    def apply(self, op: Op, operands: Sequence[Value]) -> Value | None:
        """`op` of one step, on operands that have all steps or are the same in each."""
        copy = current_builder().insert(op.clone_without_regions(clone_operands=False))
        copy.operands = [x.ssa for x in operands]
        if copy.values[0].grad and not any(x.grad for x in operands):
            Rewriter.replace_value_with_new_type(copy.results[0], without_grad(op.result_types[0]))
        if not any(x in self.batch for x in operands):
            return copy.values[0]
        found = self._batcher.without_a_loop(copy)
        copy.detach()
        copy.erase()
        return found and self.member(found)

    def _spread(self, x: Value | None, otherwise: int, state: TensorType) -> Value:
        """A factor or a term, with an element for each of the state's in each step."""
        shape, dtype = (self.batch.size, *state.shape), compute_dtype(state.dtype)
        if x is None or not x.is_tensor:
            return prim.full(x or otherwise, shape, dtype, state.device)
        leading, own = (x.shape[0], x.shape[1:]) if x in self.batch else (1, x.shape)
        ones = [1] * (len(state.shape) - len(own))
        return broadcast_to(reshape_to(x.to(dtype), (leading, *ones, *own)), shape)

    def states(
        self, first: Value, factors: Value | None, terms: Value | None, *, reverse: bool = False
    ) -> Value:
        """`first`, and the state after each step. In `reverse`, the steps run from the last."""
        later = self._spread(terms, 0, first.type)
        parts = [reshape_to(widen(first), (1, *first.shape)), later]
        whole = prim.cat(parts[::-1] if reverse else parts, 0)
        return self.scan(factors, whole, reverse=reverse).to(first.dtype)

    def scan(self, factors: Value | None, terms: Value, *, reverse: bool = False) -> Value:
        """Like `states`, where the terms have the first state among them."""
        factors = self._spread(factors, 1, terms.type.replace(shape=terms.shape[1:]))
        return prim.linear_scan(factors, widen(terms), 0, reverse).to(terms.dtype)
