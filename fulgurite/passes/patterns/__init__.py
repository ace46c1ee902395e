"""Replaces the ops of one PyTorch function by those of another.

Which ops a function gives depends on its arguments. So a skeleton proposes arguments, a screen
drops most of them, and the pattern is traced on the rest. Only what equals that trace is a match.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from fulgurite.capture.emitting import Trace, expression_in_region, trace
from fulgurite.dialects.prim.base import HALVES
from fulgurite.dialects.torch.aten import aten
from fulgurite.ir import functions
from fulgurite.ir.builder import Provenance, current_builder
from fulgurite.ir.errors import Diagnostic, PassFailed
from fulgurite.ir.literals import literal_key
from fulgurite.ir.op import Op, location_of, producer
from fulgurite.ir.remarks import remark
from fulgurite.ir.rewrite import Subgraph, apply_patterns, span_of
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.value import Value
from fulgurite.passes.patterns.aligning import downstream, is_glue
from fulgurite.passes.patterns.obstacles import Match, obstacle
from fulgurite.passes.patterns.pattern import Pattern, Refusal
from fulgurite.passes.patterns.proving import Proof
from fulgurite.passes.patterns.screening import Screen
from fulgurite.passes.patterns.skeletons import Skeleton
from fulgurite.passes.patterns.wildcards import kind_of
from fulgurite.runtime.functions import flatten


class _Plan(NamedTuple):
    match: Match
    replacement: Trace
    # The last op that computes. The new ops take its line and its module.
    op: Op


class Substitution:
    """One run over one module. What it has emitted is never matched, so it always settles."""

    def __init__(
        self,
        module: ModuleOp,
        pattern: Pattern,
        replacement: Callable[..., Any],
        options: Mapping[str, Any],
        where: Callable[..., object] | None,
    ) -> None:
        self._module, self._pattern, self._where = module, pattern, where
        self._replacement, self._options = replacement, options
        self._order = {op: index for index, op in enumerate(functions.bodies(module))}
        values = [y for op in self._order for y in op.values if y.is_tensor]
        floats = ((y.dtype, y.device) for y in values if y.dtype.is_floating_point)
        self.skeletons = pattern.skeletons(floats, (y.device for y in values))
        # For each result of each skeleton, the values that could be it, with their sources.
        self._roots = {
            (skeleton, index): skeleton.sources(index, values)
            for skeleton in self.skeletons
            for index in range(len(skeleton.results))
        }
        self._near_misses: defaultdict[Op, list[str]] = defaultdict(list)
        self._matched: list[Op] = []

    def run(self) -> list[Op]:
        """Returns an op of each match."""
        pattern, replacement = self._pattern, self._replacement
        autocasts = _autocasts(self._order)
        self._replace_all(pattern, replacement)
        for autocast in autocasts:
            self._replace_all(pattern.under(autocast), autocast(replacement))
        for op, (reason, *_) in self._near_misses.items():
            if op.parent is not None:
                remark(op, f"is like {self._pattern.name}, but {reason}")
        return self._matched

    def _replace_all(self, pattern: Pattern, replacement: Callable[..., Any]) -> None:
        self._pattern, self._replacement = pattern, replacement
        self._screen = Screen(pattern, self._module)
        self._traces: dict[Hashable, Trace | Refusal] = {}
        ops = (producer(y) for roots in self._roots.values() for y in roots)
        apply_patterns(self._module, {op.operator: [self._rewrite] for op in ops if op})

    def _rewrite(self, op: Op, *_: Any) -> Subgraph | None:
        if (plan := self._plan(op)) is None or any(map(self._plan, _glue_after(op))):
            return None  # A later op ends a larger match, which takes in a view or a cast too.
        builder = current_builder()
        builder.provenance = Provenance.of(plan.op)
        for condition in plan.match.trace.assumptions:
            builder.facts.assume(condition)
        self._matched.append(plan.op)
        return Subgraph(plan.match.ops, plan.match.results, flatten(plan.replacement.inline()))

    def _plan(self, last: Op) -> _Plan | None:
        for match in self._matches(last):
            span = [op for op in span_of(match.ops, last) if isinstance(op, Op)]
            computing = (op for op in reversed(span) if op in match.ops and not is_glue(op))
            op = next(computing, last)
            if reason := self._wrong_kind(match.arguments) or obstacle(match, last):
                self._near_misses[op].append(reason)
            elif self._where is None or self._where(op, *match.arguments):
                replacement = self._trace_replacement(match, op)
                if replacement.returned is not None:
                    return _Plan(match, replacement, op)
        return None

    def _matches(self, last: Op) -> Iterator[Match]:
        seen: set[Hashable] = set()
        for (skeleton, index), roots in reversed(self._roots.items()):
            for root in filter(roots.__contains__, last.values):
                for arguments, results in self._proposals(skeleton, {index: root}, last):
                    if (key := (*results, literal_key(arguments))) not in seen:
                        seen.add(key)
                        yield from self._proved(arguments, results, last)

    def _proposals(
        self, skeleton: Skeleton, chosen: Mapping[int, Value], last: Op
    ) -> Iterator[tuple[Sequence[Any], Sequence[Value]]]:
        """Arguments and results. Other results than those `chosen` come before, nearest first."""
        indices, (root, *_) = range(len(skeleton.results)), reversed(chosen)
        if (index := next((index for index in indices if index not in chosen), None)) is None:
            results = [[chosen[i]] if i == root else downstream(chosen[i])[::-1] for i in indices]
            for candidates in skeleton.candidates(chosen):
                yield from self._screen.viable(candidates, results)
            return
        known = [self._roots[skeleton, other][y] for other, y in chosen.items()]
        for y, own in reversed(self._roots[skeleton, index].items()):
            if not all(own[x] & other[x] for other in known for x in own.keys() & other.keys()):
                continue
            op: Any = producer(y)
            is_before = op.parent is last.parent and self._order[op] <= self._order[last]
            # A view or a cast is found from the value that it is made of.
            is_new = y not in chosen.values() and (not is_glue(op) or skeleton.is_glue(index))
            if is_before and is_new and any(skeleton.candidates(more := {index: y, **chosen})):
                yield from self._proposals(skeleton, more, last)

    def _proved(
        self, arguments: Sequence[Any], results: Sequence[Value], last: Op
    ) -> Iterator[Match]:
        if (key := literal_key(list(map(_described, arguments)))) not in self._traces:
            self._traces[key] = self._pattern.trace(arguments, self._module)
        if isinstance(traced := self._traces[key], Refusal):
            return
        if pairs := Proof(traced, arguments, ShapeEnv(self._module)).of(results):
            match = Match(arguments, results, traced, pairs)
            is_whole = all(producer(y) in match.ops and y.ssa.first_use for y in results)
            is_whole = is_whole and len(set(results)) == len(results) and last in match.ops
            if is_whole and match.ops <= self._order.keys() and span_of(match.ops, last):
                yield match

    def _wrong_kind(self, arguments: Sequence[Any]) -> str | None:
        for wildcard, given in zip(self._pattern.wildcards, arguments, strict=True):
            if not wildcard.accepts(given):
                kind = "None" if given is None else kind_of(given).__name__
                return f"'{wildcard.name}' would need the annotation {kind}"
        return None

    def _trace_replacement(self, match: Match, op: Op) -> Trace:
        try:
            return trace(self._replacement, match.arguments, self._options, self._module)
        except Diagnostic:
            raise
        except Exception as error:  # It is the user's code.
            raise PassFailed(
                f"the replacement fails on {', '.join(map(str, match.arguments))}: {error}\n"
                "  to leave such a match, return None or give the pattern a where=",
                location_of(op),
            ) from error


def _autocasts(ops: Iterable[Op]) -> list[torch.autocast]:
    """Those that the model may have run under. The IR has only their casts."""
    casts = (op.values[0] for op in ops if op.operator is aten("_to_copy"))
    found = dict.fromkeys((y.device.type, y.dtype) for y in casts if y.dtype in HALVES)
    return [torch.autocast(*each) for each in found if torch.amp.is_autocast_available(each[0])]


def _described(argument: Any) -> Any:
    if not isinstance(argument, Value):
        return argument
    return argument.type, None if argument.is_tensor else expression_in_region(argument)


def _glue_after(op: Op) -> Iterator[Op]:
    readers: list[Operation] = [user for y in op.results for user in functions.users(y)]
    if len(readers) == 1 and isinstance(reader := readers[0], Op) and is_glue(reader):
        yield reader
        yield from _glue_after(reader)
