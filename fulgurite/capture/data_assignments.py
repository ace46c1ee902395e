"""`x.data = y`, which Dynamo traces as a `set_` whose version bump it then takes back.

Unlike the assignment, `set_` gives a leaf a new gradient accumulator, so uses before it are lost.
Later releases have an op that is faithful, `shallow_copy_data_`.
"""

import operator
from typing import Any

from torch import fx

from fulgurite import torch_internals as internals
from fulgurite.ir.errors import UnsoundTrace

_AUGMENTED = [
    getattr(operator, f"i{name}")
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
]


def drop_idle_assignments(graph: fx.GraphModule) -> None:
    """`x.data *= y` ends by giving `x` the memory that it has."""
    for module in (child for child in graph.modules() if isinstance(child, fx.GraphModule)):
        for node in list(module.graph.nodes):
            name = getattr(node.target, "__name__", "").partition(".")[0]
            is_set = name == "_lower_version_count_by_1"
            if not is_set and name != "shallow_copy_data_":
                continue
            assignment: Any = node.args[0] if is_set else node
            if _is_idle(*assignment.args):
                for idle in dict.fromkeys((node, assignment)):
                    idle.replace_all_uses_with(assignment.args[0])
                    module.graph.erase_node(idle)
                module.recompile()
            elif is_set:
                raise UnsoundTrace("it gives a tensor other memory, by assigning to .data")


def _is_idle(target: fx.Node, value: Any) -> bool:
    while value.target in _AUGMENTED:
        value = value.args[0]
    return value.target is internals.GET_DATA and value.args[0] is target
