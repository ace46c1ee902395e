"""A module at any stage, as Graphviz text."""

from xdsl.dialects.builtin import ModuleOp

from fulgurite.analysis.roles import Role
from fulgurite.explain.flow import Node, flow_of, summarize_results
from fulgurite.explain.locations import format_locations
from fulgurite.ir import foreign, functions
from fulgurite.ir.shape_env import ShapeEnv

_FILLS = {
    Role.KERNEL: "#d7f2df",
    Role.LIBRARY: "#dbe9fd",
    Role.UNFUSED: "#fdeacb",
    Role.VIEW: "#ffffff",
    Role.PLUMBING: "#ffffff",
    Role.BOUNDARY: "#eceef1",
}
# Graphviz reads both backslash escapes and HTML entities in a quoted label.
_ESCAPES = str.maketrans({**dict.fromkeys(range(32), " "), "\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(module: ModuleOp) -> str:
    """A cluster for each function, with a node for each op. A `fusion.region` is one node."""
    module = foreign.wrapped(module)
    lines = ["digraph module {", '  node [shape=box, style="rounded,filled", fontname=Helvetica];']
    for number, func in enumerate(functions.functions(module)):
        ids = {
            node: f"n{number}_{index}" for index, node in enumerate(flow_of(func, ShapeEnv(module)))
        }
        lines.append(f"  subgraph cluster_{number} {{")
        lines.append(f"    label={_quoted(f'@{func.sym_name.data}')};")
        for node, name in ids.items():
            lines.append(f'    {name} [label={_label(node)}, fillcolor="{_FILLS[node.role]}"];')
            lines += (f"    {ids[source]} -> {name};" for source in node.sources)
        lines.append("  }")
    return "\n".join((*lines, "}\n"))


def _label(node: Node) -> str:
    place = format_locations(node.places, 2) if node.places else ""
    return _quoted(*filter(None, (node.title, summarize_results(node), place)))


def _quoted(*lines: str) -> str:
    return '"' + "\\n".join(line.translate(_ESCAPES) for line in lines) + '"'
