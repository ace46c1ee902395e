"""Sorts the nodes of PyTorch's autograd graph by the results that they reach."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from fulgurite.ir.errors import Unsupported
from fulgurite.runtime.subclasses.parts import Part
from fulgurite.torch_internals import engine

# A node, and the position of one of its cotangents.
Edge = tuple[Any, int]
# A set of results, as bits.
Reach = int


class Groups:
    def __init__(self, results: Mapping[Edge, int], inputs: Mapping[int, int]) -> None:
        """The position of the result at each edge, and of each input by its or its node's id."""
        self._results, self._inputs = results, inputs
        self.reach: defaultdict[Any, Reach] = defaultdict(int)
        for (node, _), position in results.items():
            self.reach[node] |= 1 << position
        found: defaultdict[Reach, list[Any]] = defaultdict(list)
        for node in self._in_engines_order():
            found[self.reach[node]].append(node)
            for after, _ in self._inner_edges(node):
                self.reach[after] |= self.reach[node]
        # Each group comes before those that it gives gradients to.
        self.nodes = dict(sorted(found.items(), key=lambda group: group[0].bit_count()))

    def position(self, edge: Edge) -> int | None:
        """That of the input or result to which the edge leads, if it is one."""
        return self._results.get(edge, self._input(edge[0]))

    def part(self, reach: Reach) -> Part:
        edges = (edge for node in self.nodes[reach] for edge in _edges(node))
        reaches = sorted({at for at in map(self.position, edges) if at is not None})
        results = {at for at in self._results.values() if reach >> at & 1}
        return Part(results, {*self._results.values()} - results, reaches)

    def _input(self, node: Any) -> int | None:
        leaf = getattr(node, "variable", None) if not node.next_functions else None
        position = self._inputs.get(id(node if leaf is None else leaf))
        if position is None and leaf is not None:
            raise Unsupported("it has subclasses, and differentiates a tensor that is no input")
        return position

    def _inner_edges(self, node: Any) -> list[Edge]:
        return [edge for edge in _edges(node) if self._input(edge[0]) is None]

    def _in_engines_order(self) -> Iterator[Any]:
        """The latest node first, of those that have all their cotangents."""
        waiting, users = list(self.reach), Counter[Any]()
        seen = set(waiting)
        while waiting:
            for node, _ in self._inner_edges(waiting.pop()):
                users[node] += 1
                if node not in seen:
                    seen.add(node)
                    waiting.append(node)
        ready = [(-engine.number_of(node), id(node), node) for node in seen if not users[node]]
        heapq.heapify(ready)
        while ready:
            yield (node := heapq.heappop(ready)[-1])
            for after, _ in self._inner_edges(node):
                users[after] -= 1
                if not users[after]:
                    heapq.heappush(ready, (-engine.number_of(after), id(after), after))


def _edges(node: Any) -> list[Edge]:
    return [edge for edge in node.next_functions if edge[0] is not None]
