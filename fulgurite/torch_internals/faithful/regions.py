"""`torch.compiler.nested_compile_region`, which does nothing in eager.

Dynamo would trace it once and reuse that graph for other layers, without guarding all of their
attributes. Here each call is traced like any other, and its nodes are marked.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import fx
from torch._dynamo.utils import build_invoke_subgraph_variable

from fulgurite.torch_internals.faithful.patching import Correction, around

REGION = "fulgurite_region"
new_number = itertools.count().__next__


def corrections() -> Iterator[Correction]:
    yield around(type(build_invoke_subgraph_variable()), "call_function", _trace_in_line)


def region_of(node: fx.Node) -> int | None:
    """The number of the outermost call of a region that made the node."""
    return node.meta.get(REGION)


def _trace_in_line(_: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    graph = tx.output.current_tracer.graph
    earlier, number = set(graph.nodes), new_number()
    result = args[0].call_function(tx, args[1:], kwargs)
    for node in graph.nodes:
        if node not in earlier and node.op.startswith("call_"):
            node.meta[REGION] = number
    return result
