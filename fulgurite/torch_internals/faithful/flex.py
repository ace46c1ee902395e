"""Lets Dynamo trace `flex_attention` with gradients on the CPU, and marks what makes a mask."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import fx
from torch._dynamo.variables import ConstantVariable, UserFunctionVariable

from fulgurite.torch_internals.faithful.patching import Correction, around

_MAKES_MASK = "fulgurite_block_mask"
# They use `vmap`, and give only booleans and integers.
_MASK_MAKERS = (
    "create_block_mask",
    "create_mask",
    "_create_empty_block_mask",
    "_transpose_ordered",
)


def corrections() -> Iterator[Correction]:
    if "torch.nn.attention.flex_attention" in sys.modules:
        yield around(UserFunctionVariable, "call_function", _call)


def makes_block_mask(node: fx.Node) -> bool:
    """Whether a call of `create_block_mask`, or of its like, has made the node."""
    return _MAKES_MASK in node.meta


def _call(trace: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    flex = sys.modules["torch.nn.attention.flex_attention"]
    # PyTorch has no backward kernel there, and we need none.
    if function.fn is flex._validate_device and args[0].device.type == "cpu":
        return ConstantVariable.create(None)
    if not any(function.fn is vars(flex).get(name) for name in _MASK_MAKERS):
        return trace(function, tx, args, kwargs)
    graph = tx.output.current_tracer.graph
    earlier = set(graph.nodes)
    # That flag gives a warning, which breaks the graph, and then calls Inductor.
    result = trace(function, tx, args, {key: x for key, x in kwargs.items() if key != "_compile"})
    for node in graph.nodes:
        if node not in earlier and node.op.startswith("call_"):
            node.meta[_MAKES_MASK] = True
    return result
