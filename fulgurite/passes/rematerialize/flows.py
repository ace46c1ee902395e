"""A minimum cut, by Dinic's algorithm. To import networkx takes longer than a model's cuts."""

import math
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

# For each node and each neighbour, how much more can flow from there to the node.
_Room = defaultdict[int, dict[int, float]]


def side_of_sink(
    capacities: Mapping[tuple[int, int], int | None], source: int, sink: int
) -> set[int]:
    """The smallest side of a cheapest cut. An edge without a capacity cannot be cut."""
    room = _Room(dict)
    for (tail, head), capacity in capacities.items():
        room[head][tail] = math.inf if capacity is None else capacity
        room[tail].setdefault(head, 0)
    while source in (distances := _distances_to(sink, room)):
        _fill_shortest_paths(room, distances, source, sink)
    return set(distances)


def _distances_to(sink: int, room: _Room) -> dict[int, int]:
    distances, waiting = {sink: 0}, [sink]
    for head in waiting:
        for tail, left in room[head].items():
            if left and tail not in distances:
                distances[tail] = distances[head] + 1
                waiting.append(tail)
    return distances


def _fill_shortest_paths(room: _Room, distances: Mapping[int, int], source: int, sink: int) -> None:
    untried = {x: [y for y in room[x] if distances.get(y) == n - 1] for x, n in distances.items()}
    path = [source]
    while path:
        if (tail := path[-1]) == sink:
            flow = min(room[head][tail] for tail, head in pairwise(path))
            assert flow < math.inf, "every cut has an edge that cannot be cut"
            for tail, head in pairwise(path):
                room[head][tail] -= flow
                room[tail][head] += flow
            path = [source]
        elif not untried[tail]:
            path.pop()
        elif room[head := untried[tail][-1]][tail] and (head == sink or untried[head]):
            path.append(head)
        else:
            untried[tail].pop()
