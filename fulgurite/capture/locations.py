"""The lines of the user's code that Dynamo's nodes, and the reasons to refuse them, belong to."""

import functools
import os
import re
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import fx

from fulgurite.ir.errors import Location, Unsupported

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"
_OUR_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"


def innermost(stack: Iterable[tuple[str, int]]) -> Location | None:
    """The last frame that is not ours, nor PyTorch's own unless all are."""
    frames = [Location(file, line) for file, line in stack if not file.startswith(_OUR_FOLDER)]
    users = [place for place in frames if not place.file.startswith(_TORCH_FOLDER)]
    return (users or frames or [None])[-1]


def location_of_node(node: fx.Node) -> Location | None:
    return _place_in(node.meta.get("stack_trace") or "")


@functools.lru_cache(maxsize=4096)
def _place_in(stack_trace: str) -> Location | None:
    return innermost((file, int(line)) for file, line in _FRAME.findall(stack_trace))


def blame(reason: Unsupported, node: fx.Node) -> Unsupported:
    """Say which node caused it, unless one in a subgraph has."""
    vars(reason).setdefault("place", location_of_node(node))
    return reason


def location_of_graph(graph: fx.GraphModule, reason: Unsupported | None = None) -> Location | None:
    """The line that is blamed for `reason`, or else the graph's first."""
    calls = (node for node in graph.graph.nodes if node.op.startswith("call_"))
    return getattr(reason, "place", None) or next(filter(None, map(location_of_node, calls)), None)
