"""Finds where a sequence of steps repeats, and where to cut it so that no fusion is lost."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from fulgurite.dialects.torch.library import Fact, facts_of, is_costly
from fulgurite.ir.builder import CHECKPOINT
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.passes.repeats.steps import Steps

# A shorter stretch takes no longer to compile than a call of it does.
MIN_STEPS = 6
# A period has some matmul that it holds at most this often.
_MAX_ALIKE = 4
_MAX_PERIODS = 8


class _Run(NamedTuple):
    """The steps from `start` to `stop` have the labels of those one `period` earlier."""

    start: int
    stop: int
    period: int

    @property
    def spared(self) -> int:
        return self.stop - self.start - self.period


def stretches(steps: Steps, least: int, shape_env: ShapeEnv) -> Iterator[Sequence[Op]]:
    """Stretches that do not overlap, each of which may be one of `least` equal ones."""
    runs = [run for period in _periods(steps, least) for run in _runs(steps.labels, period)]
    taken: set[int] = set()
    for run in sorted(runs, key=lambda run: -run.spared):
        span = range(run.start, run.stop)
        if len(span) < least * run.period or not taken.isdisjoint(span):
            continue
        if (offset := _best_cut(steps, run, shape_env)) is not None:
            starts = range(run.start + offset, run.stop - run.period + 1, run.period)
            taken.update(range(starts[0], starts[-1] + run.period))
            yield from (steps.ops[start : start + run.period] for start in starts)


def _periods(steps: Steps, least: int) -> list[int]:
    """Without a matmul or the like between them, kernels would join several repeats."""
    places: defaultdict[int, list[int]] = defaultdict(list)
    for place, (op, label) in enumerate(zip(steps.ops, steps.labels, strict=True)):
        if is_costly(op.operator):
            places[label].append(place)
    distances = Counter(
        later - earlier
        for alike in places.values()
        for apart in range(1, _MAX_ALIKE + 1)
        for earlier, later in zip(alike, alike[apart:], strict=False)
    )
    common = (distance for distance, count in distances.most_common() if count >= least - 1)
    return [distance for distance in common if distance >= MIN_STEPS][:_MAX_PERIODS]


def _runs(labels: Sequence[int], period: int) -> Iterator[_Run]:
    start = 0
    for repeats, same in itertools.groupby(map(int.__eq__, labels, labels[period:])):
        stop = start + len(list(same))
        if repeats:
            yield _Run(start, stop + period, period)
        start = stop


def _best_cut(steps: Steps, run: _Run, shape_env: ShapeEnv) -> int | None:
    """The offset into the period at which the fewest bytes would have stayed inside of kernels.

    None if the run has no matmul, or if each cut would split a checkpoint.
    """
    ops, period = steps.ops[run.start : run.stop], run.period
    places = {op: place for place, op in enumerate(ops)}
    if not any(is_costly(op.operator) for op in ops[:period]):
        return None
    # The ops between two matmuls may become one kernel.
    segments = list(itertools.accumulate(is_costly(op.operator) for op in ops))
    costs = [0] * period
    for place, op in enumerate(ops[period : 2 * period], period):
        for y in op.results:
            size, weight = shape_env.bytes_of(y.type), 0
            readers = {places[x] for x in steps.readers(y) if isinstance(x, Op) and x in places}
            for cut in range(min(max(readers, default=place), place + period), place, -1):
                for at in (at for at in readers if at == cut or at > cut == place + period):
                    weight = max(weight, _loss(op, ops[at], segments[place] == segments[at]))
                costs[cut % period] += weight * size
    allowed = set(range(period)) - {cut % period for cut in _inside_checkpoints(steps, run)}
    return min(allowed, key=lambda cut: (costs[cut], cut), default=None)


def _loss(op: Op, reader: Op, is_near: bool) -> int:
    """How much is lost, for each byte of a result, if its reader is in the next function."""
    if is_costly(op.operator):
        # The kernel that computes the cotangent would also have summed it, for the bias.
        has_bias = Fact.ATTENTION not in facts_of(op.operator) and len(op.operands) > 2
        return 2 if has_bias else 1
    # A matmul's operand has to be saved, where backward might have computed it again.
    return 4 if is_costly(reader.operator) else 8 if is_near else 1


def _inside_checkpoints(steps: Steps, run: _Run) -> Iterator[int]:
    """The cuts of a run that have ops of one checkpoint on both sides."""
    marks = [op.attributes.get(CHECKPOINT) for op in steps.ops]
    last, reached = {mark: place for place, mark in enumerate(marks)}, 0
    for place, mark in enumerate(marks[: run.stop + 1]):
        if 0 < place <= reached and place >= run.start:
            yield place - run.start
        if mark is not None:
            reached = max(reached, last[mark])
