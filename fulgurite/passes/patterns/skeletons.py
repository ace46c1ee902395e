"""The first, loose step of matching: what a pattern's parameters could stand for at some op.

It compares the kinds of ops in a trace on made-up arguments, and skips glue on both sides.
"""

import functools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from fulgurite.capture.emitting import Trace
from fulgurite.dialects.torch.aten import Aten
from fulgurite.ir import functions
from fulgurite.ir.op import Op, producer
from fulgurite.ir.value import Value, is_tensor
from fulgurite.passes.patterns.aligning import (
    Pair,
    alignments,
    commuted,
    downstream,
    identity,
    index_of,
    is_glue,
    upstream,
)
from fulgurite.passes.patterns.proving import only_reshapes
from fulgurite.passes.patterns.wildcards import kind_of
from fulgurite.runtime.functions import flatten


@attrs.frozen(eq=False, slots=False)
class Skeleton:
    trace: Trace
    # What each parameter was: an argument of the trace's block, a number, or None.
    parameters: Sequence[Any]

    @functools.cached_property
    def results(self) -> list[Value]:
        return flatten(self.trace.returned)

    @functools.cached_property
    def ops(self) -> list[Op]:
        return functions.ops_of(self.trace.block)

    @property
    def key(self) -> Hashable:
        """Equal for skeletons that find the same candidates."""
        computing = (op for op in self.ops if not is_glue(op))
        return *map(_family, computing), *map(kind_of, self.parameters)

    def is_glue(self, index: int) -> bool:
        """Whether that result is only a view or a cast of a parameter."""
        return producer(upstream(self.results[index])[-1]) is None

    def shows(self, parameter: Any) -> bool:
        """Whether the ops have it as an argument, so that a program's ops can tell its value."""
        if parameter is None or isinstance(parameter, bool):
            return True
        return any(_is(x, parameter) for op in self.ops for x in flatten(op.arguments))

    def candidates(self, results: Mapping[int, Value]) -> Iterator[list[Sequence[Any]]]:
        """For each way in which these could be results, what each parameter could be.

        The nearest value comes first. What only the other results depend on has no candidates.
        """
        own = self.results
        for pairs in alignments(((own[index], y) for index, y in results.items()), _loosely):
            found = [self._candidates(parameter, pairs) for parameter in self.parameters]
            if None not in found:
                yield found  # pyright: ignore[reportReturnType]

    def sources(self, index: int, values: Iterable[Value]) -> dict[Value, dict[int, set[Value]]]:
        """Those of the values that could be that result, and what their tensors come from.

        Two are no results of one match if they have no source in common for some parameter.
        """
        found: dict[Value, dict[int, set[Value]]] = {}
        for y in values:
            for candidates in self.candidates({index: y}):
                own = found.setdefault(y, {})
                for position, (first, *_) in filter(lambda item: item[1], enumerate(candidates)):
                    if is_tensor(first):
                        own.setdefault(position, set()).add(upstream(first)[-1])
        return found

    def _candidates(self, parameter: Any, pairs: Sequence[Pair]) -> Sequence[Any] | None:
        """None where the uses of a repeated tensor have no value in common."""
        if parameter is None or isinstance(parameter, bool):
            return [None] if parameter is None else [False, True]
        if not isinstance(parameter, Value):
            return self._numbers(parameter, pairs)
        uses = [y for x, y in pairs if is_tensor(x) and upstream(x)[-1] == parameter]
        if not all(map(is_tensor, uses)):
            return None if any(map(is_tensor, uses)) else uses[:1]
        chains = [{identity(y): y for y in upstream(use)} for use in uses]
        if not chains:
            return []
        # Of a value and its copy, only the nearer is worth trying.
        distinct: dict[Hashable, Value] = {}
        for key, y in chains[0].items():
            if all(key in chain for chain in chains):
                distinct.setdefault((y.type, upstream(y, only_reshapes)[-1]), y)
        return list(distinct.values()) or None

    def _numbers(self, marker: float, pairs: Sequence[Pair]) -> Sequence[Any]:
        found = [y for x, y in pairs if _is(x, marker)]
        if any(_is(x, marker) for op in filter(is_glue, self.ops) for x in flatten(op.arguments)):
            around = [made for _, y in pairs if is_tensor(y) for made in upstream(y)[:-1]]
            around += (made for x, y in pairs if x in self.results for made in downstream(y)[1:])
            glue = map(producer, around)
            found += (x for op in glue if op for x in flatten(op.arguments) if kind_of(x) is int)
        return list(dict.fromkeys(found))


def _is(argument: Any, parameter: Any) -> bool:
    return type(argument) is type(parameter) and argument == parameter


def _family(op: Op) -> Hashable:
    if not isinstance(op.operator, Aten):
        return op.operator
    packet = str(op.operator.overload.overloadpacket)
    return "aten.mm" if packet in ("aten.bmm", "aten.mv", "aten.dot") else packet


def _loosely(x: Any, y: Any) -> Iterator[Sequence[Pair]]:
    if not is_tensor(x) or (own := producer(x := upstream(x)[-1])) is None:
        yield ()
        return
    if not is_tensor(y) or (op := producer(y := upstream(y)[-1])) is None:
        return
    if _family(own) != _family(op) or index_of(x) != index_of(y):
        return
    for arguments in commuted(op, op.arguments):
        lists = zip(map(flatten, own.arguments), map(flatten, arguments), strict=False)
        pairs = [pair for a, b in lists for pair in zip(a, b, strict=False)]
        if not any(kind_of(a) in (int, float) and is_tensor(b) for a, b in pairs):
            yield [(a, b) for a, b in pairs if is_tensor(a) or kind_of(a) in (int, float)]
