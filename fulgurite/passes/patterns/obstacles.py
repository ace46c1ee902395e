"""Why ops that are a pattern's may still not be replaced."""

from collections.abc import Sequence, Set
from typing import Any, NamedTuple

from fulgurite.capture.emitting import Trace
from fulgurite.ir import functions, layouts
from fulgurite.ir.builder import CHECKPOINT
from fulgurite.ir.op import Effect, Op, effect_of, producer
from fulgurite.ir.rewrite import dependents, span_of
from fulgurite.ir.value import Value
from fulgurite.passes.patterns.aligning import is_glue


class Match(NamedTuple):
    arguments: Sequence[Any]
    results: Sequence[Value]
    # The pattern on those arguments.
    trace: Trace
    # The program's ops, each after the one of the trace that it is.
    pairs: Sequence[tuple[Op | None, Op]]

    @property
    def ops(self) -> set[Op]:
        return {op for _, op in self.pairs}


def obstacle(match: Match, last: Op) -> str | None:
    """`last` is the match's last op, before which the replacement would go."""
    ops, span = match.ops, span_of(match.ops, last)
    for op in filter(ops.__contains__, span):
        inner = (y for y in op.results if Value(y) not in match.results)
        outside = (user for y in inner for user in functions.users(y) if user not in ops)
        if (user := next(outside, None)) and not _is_free_to_keep(op, ops):
            return f"{user.name} uses the result of {op.name} too"
    computing = (op for op in ops if op.operands and not op.operator.is_view)
    if len({op.attributes.get(CHECKPOINT) for op in computing}) > 1:
        return "only a part of it is in a checkpoint"
    moved = dependents(match.results, [op for op in span if op not in ops])
    if any(producer(x) in ops or producer(x) in moved for x in match.arguments):
        return "an argument is computed from a value inside of it"
    if any(effect_of(op) is not Effect.NONE for op in moved) or not _keeps_effects(match, span):
        return "the replacement would change the order or number of random or custom ops"
    if any(_draws_in_another_order(own, op) for own, op in match.pairs if own):
        return "its random op has a tensor that is not contiguous, and would draw other numbers"
    return None


def _draws_in_another_order(own: Op, op: Op) -> bool:
    """ATen fills a tensor in the order of its memory, and a trace has contiguous arguments."""
    return op.effect is Effect.RANDOM and (
        tuple(layouts.operand_strides(own)) != tuple(layouts.operand_strides(op))
    )


def _is_free_to_keep(op: Any, matched: Set[Op]) -> bool:
    """Such as a constant, or a cast of an argument. With `grad` a hook could tell."""
    if op.effect is not Effect.NONE or any(y.grad for y in op.values):
        return False
    if not is_glue(op):
        return not any(Value(x).is_tensor for x in op.operands)
    source = producer(op.operands[0])
    return source not in matched or _is_free_to_keep(source, matched)


def _keeps_effects(match: Match, span: Sequence[Any]) -> bool:
    """Whether its ops with effects are the pattern's, one for one, with no other among them."""
    own = [op for op in functions.ops_of(match.trace.block) if op.effect is not Effect.NONE]
    wanted = [op for effectful in own for other, op in match.pairs if other is effectful]
    found = [op for op in span if effect_of(op) is not Effect.NONE]
    first = next((index for index, op in enumerate(found) if op in match.ops), len(found))
    return len(own) == len(wanted) and found[first:] == wanted
