"""The lines of the user's code that Dynamo's nodes, and the reasons to refuse them, belong to."""

import functools
import os
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path

import torch
from torch import fx

from fulgurite.ir.errors import Location, Unsupported
from fulgurite.torch_internals.tracing import is_of_flow

_FRAME = re.compile(r'File "([^"]+)", line (\d+)|\[Previous line repeated (\d+) more')
_TORCH_FOLDER = f"{Path(torch.__file__).parent}{os.sep}"
_OUR_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"


def _users_frames(stack: Iterable[tuple[str, int]]) -> tuple[Location, ...]:
    """The frames that are not ours, nor PyTorch's own unless all are."""
    frames = [Location(file, line) for file, line in stack if not file.startswith(_OUR_FOLDER)]
    return tuple([place for place in frames if not place.file.startswith(_TORCH_FOLDER)] or frames)


def innermost(stack: Iterable[tuple[str, int]]) -> Location | None:
    return (None, *_users_frames(stack))[-1]


def stack_of_node(node: fx.Node) -> tuple[Location, ...]:
    return _stack_in(node.meta.get("stack_trace") or "")


def location_of_node(node: fx.Node) -> Location | None:
    return (None, *stack_of_node(node))[-1]


@functools.lru_cache(maxsize=4096)
def _stack_in(stack_trace: str) -> tuple[Location, ...]:
    frames: list[tuple[str, int]] = []
    for file, line, repeats in _FRAME.findall(stack_trace):
        frames += frames[-1:] * int(repeats) if repeats else [(file, int(line))]
    return _users_frames(frames)


def blame(reason: Unsupported, node: fx.Node) -> Unsupported:
    """Say which node caused it, unless one in a subgraph has."""
    vars(reason).setdefault("place", location_of_node(node))
    return reason


def location_of_graph(graph: fx.GraphModule, reason: Unsupported | None = None) -> Location | None:
    """The line that is blamed for `reason`, or else the graph's first."""
    calls = (node for node in graph.graph.nodes if node.op.startswith("call_"))
    place = getattr(reason, "place", None) or next(filter(None, map(location_of_node, calls)), None)
    # After a graph break, `torch.cond` is a frame of its own.
    return _running_caller() or place if place and is_of_flow(place.file) else place


def _running_caller() -> Location | None:
    for frame, line in traceback.walk_stack(None):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("torch", "fulgurite", *sys.stdlib_module_names):
            return Location(frame.f_code.co_filename, line)
    return None
