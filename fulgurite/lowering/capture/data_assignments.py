"""`x.data = y`, which Dynamo spells as a `set_` whose version bump it then takes back.

Unlike the assignment, `set_` gives a leaf a new gradient accumulator, so uses before it are lost.
"""

import operator

from torch import fx

from fulgurite import torch_internals as internals
from fulgurite.ir.errors import Mistraced

_AUGMENTED = [
    getattr(operator, f"i{name}")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
]


def drop_idle_assignments(graph: fx.GraphModule) -> None:
    """`x.data *= y` ends by giving `x` the memory that it has. Any other assignment is refused."""
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            for node in list(module.graph.nodes):
                if getattr(node.target, "__name__", "") == "_lower_version_count_by_1":
                    _drop(node)
                    module.recompile()


def _drop(lowering: fx.Node) -> None:
    (assignment,) = lowering.all_input_nodes
    target, value = assignment.args
    while isinstance(value, fx.Node) and value.target in _AUGMENTED:
        value = value.args[0]
    is_own = isinstance(value, fx.Node) and value.target is internals.GET_DATA
    if not (is_own and value.args[0] is target):  # pyright: ignore
        raise Mistraced("it gives a tensor other memory, by assigning to .data")
    for node in (lowering, assignment):
        node.replace_all_uses_with(target)  # pyright: ignore[reportArgumentType]
        node.graph.erase_node(node)
