"""The rewrites of `torch.associative_scan` and `torch.scan`, whose step is a region."""

from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from fulgurite.dialects import prim
from fulgurite.dialects.torch import flow
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions, sizes
from fulgurite.ir.builder import Builder, shape_env
from fulgurite.ir.op import Effect, Op, producer
from fulgurite.ir.remarks import remark
from fulgurite.ir.value import Value
from fulgurite.passes.autodiff.inner import as_stated
from fulgurite.passes.expansion import runs_scans
from fulgurite.passes.steps.batching import (
    AllSteps,
    LinearStep,
    can_batch,
    has_sizes,
    is_marked,
    linear_steps,
)
from fulgurite.passes.steps.columns import permuted, takes_too_much

# What stands for the results of an op, by their positions. None where batching has failed.
Found = dict[int, Value | None]


def _step_from(
    state: SSAValue, previous: SSAValue, carried: Sequence[SSAValue]
) -> LinearStep | None:
    """The way to `state` from `previous`, if nothing else on it depends on what is `carried`."""

    def is_free(x: SSAValue | None) -> bool:
        ops = functions.ancestors(x) if x else ()
        read = {x, *(y for op in ops for y in op.operands)}
        return read.isdisjoint(carried) and all(map(can_batch, ops))

    steps = (step for step in linear_steps(state) if step.previous is previous)
    return next((step for step in steps if is_free(step.factor) and is_free(step.term)), None)


class _Region(AllSteps):
    def __init__(self, count: sizes.Size, block: Block) -> None:
        super().__init__(count)
        self._block, self.known = block, dict[SSAValue, Value | None]()

    def of(self, x: SSAValue) -> Value | None:
        """What stands for a value of the region in all steps."""
        needed, waiting = set[Op](), [x]
        while waiting:
            if (y := waiting.pop()) not in self.known and (op := producer(y)) and op not in needed:
                needed.add(op)
                waiting += op.operands
        for op in (op for op in functions.ops_of(self._block) if op in needed):
            given = [y for y in map(self.known.get, op.operands) if y is not None]
            is_ready = len(given) == len(op.operands)
            self.known[op.results[0]] = self.apply(op, given) if is_ready else None
        return self.known[x]

    def scanned(self, first: Value, step: LinearStep, *, reverse: bool = False) -> Value | None:
        factors, terms = (x and self.of(x) for x in step[1:])
        if (step.factor and not factors) or (step.term and not terms):
            return None
        return self.states(first, factors, terms, reverse=reverse)


def rewrite_regions(block: Block, target: str) -> None:
    for op in functions.ops_of(block):
        if op.operator in (flow.scan, flow.associative_scan) and _is_plain(op):
            with Builder.before(op):
                found = _scan(op, target) if op.operator is flow.scan else _associative_scan(op)
                if not found or None in found.values():
                    continue
                remark(op, "it becomes a linear scan")
                for at, x in found.items():
                    # In memory of its own, since the caller may overwrite it before backward.
                    x = as_stated(x, op.values[at])
                    (copy,) = aten("clone").emit([x, None], [x.type]).results
                    op.results[at].replace_all_uses_with(copy)
            functions.erase_dead_ops(block)


def _is_plain(op: Op) -> bool:
    operands = flow.operands_of(op).flat
    is_pure = not is_marked(op) and op.effect is Effect.NONE
    return is_pure and all(x.is_tensor for x in operands) and has_sizes(op)


def _associative_scan(op: Op) -> Found:
    """For one in which each result that is used is linear in its own earlier value."""
    (xs, invariants), block = op.arguments, op.regions[0].block
    earlier, later = block.args[: len(xs)], block.args[len(xs) : 2 * len(xs)]
    ends, length = functions.terminator(block).operands, xs[0].shape[0]
    used = [y.index for y in op.results if y.first_use]
    steps = {at: step for at in used if (step := _step_from(ends[at], earlier[at], earlier))}
    if len(steps) < len(used) or not shape_env().at_most(2, length):
        return {}
    region, found = _Region(sizes.normalize(length - 1), block), Found()
    rows = (region.member(prim.slice(x, 0, 1, length)) for x in xs)
    region.known.update(zip(block.args[len(xs) :], (*rows, *invariants), strict=True))
    for at, step in steps.items():
        if step.term is later[at] and step.factor and (factors := region.of(step.factor)):
            found[at] = region.scan(factors, xs[at])
        else:
            found[at] = region.scanned(_row(xs[at], 0), step)
    return found


def _scan(op: Op, target: str) -> Found:
    """For one in which each carry is linear in its own earlier value."""
    (carries, xs, invariants, reverse), block = op.arguments, op.regions[0].block
    earlier, ends = block.args[: len(carries)], functions.terminator(block).operands
    pairs = zip(ends, earlier, strict=False)
    steps = [step for end, previous in pairs if (step := _step_from(end, previous, earlier))]
    is_linear = 0 < len(steps) == len(carries) and all(map(can_batch, functions.ops_of(block)))
    if not is_linear or not runs_scans(target, carries[0].device) or _leaves_one_out(op):
        return {}
    length, found = xs[0].shape[0], Found()
    region = _Region(length, block)
    rows = (region.member(permuted(x, range(x.ndim))) for x in xs)
    region.known.update(zip(block.args[len(carries) :], (*rows, *invariants), strict=True))
    for at, (first, step) in enumerate(zip(carries, steps, strict=True)):
        if (states := region.scanned(first, step, reverse=reverse)) is None:
            return {}
        for x, start in ((earlier[at], int(reverse)), (ends[at], int(not reverse))):
            region.known[x] = region.member(prim.slice(states, 0, start, start + length))
        found[at] = _row(states, 0 if reverse else length)
    for at in range(len(carries), len(ends)):
        found[at] = (y := region.of(ends[at])) and region.batch.of(y)
    if any(x and x.is_tensor and takes_too_much(x) for x in region.known.values()):
        return {}
    return found


def _leaves_one_out(op: Op) -> bool:
    """Whether a result that is used gives some operand no gradient. Eager gives it zeros."""
    block = op.regions[0].block
    ends, count = functions.terminator(block).operands, len(op.arguments[0])
    wanted = {arg for arg, x in zip(block.args, op.operands, strict=True) if Value(x).grad}
    for y in (y for y in op.results if y.first_use):
        read = _history_of(ends[y.index])
        carried = [ends[x.index] for x in block.args[:count] if x in read]
        if not wanted <= read.union(*map(_history_of, carried)):
            return True
    return False


def _history_of(x: SSAValue) -> set[SSAValue]:
    found, waiting = set[SSAValue](), [x]
    while waiting:
        if Value(y := waiting.pop()).grad and y not in found:
            found.add(y)
            waiting += op.operands if (op := producer(y)) else ()
    return found


def _row(x: Value, index: sizes.Size) -> Value:
    return prim.reshape(prim.slice(x, 0, index, index + 1), x.shape[1:])
