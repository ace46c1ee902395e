"""Which functions of a graph run as CUDA graphs, and why the others do not."""

from collections.abc import Mapping

import attrs
from xdsl.dialects.builtin import StringAttr

from fulgurite.analysis.roles import Direction, directions
from fulgurite.passes.cuda_graphs import NOT_RECORDED
from fulgurite.pipelines.executable import Executable


@attrs.frozen
class Replayed:
    """One function that `cuda-graphs` has looked at."""

    function: str
    direction: Direction
    # Why it always runs without a CUDA graph, if it does.
    refusal: str | None = None
    captures: int = 0
    replays: int = 0
    # The other calls that ran without one, by reason.
    plain_calls: Mapping[str, int] = attrs.field(factory=dict, hash=False)


def replays_of(executable: Executable) -> tuple[Replayed, ...]:
    found: list[Replayed] = []
    for func, direction in directions(executable.loaded).items():
        name, stated = func.sym_name.data, func.attributes.get(NOT_RECORDED)
        if (replayer := executable.replayers.get(func)) is not None:
            counts = replayer.captures, replayer.replays, dict(replayer.plain_calls)
            found.append(Replayed(name, direction, replayer.refusal, *counts))
        elif isinstance(stated, StringAttr):
            found.append(Replayed(name, direction, stated.data))
    return tuple(found)
