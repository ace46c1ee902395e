"""The data flow of a function, as both pictures draw it."""

from collections.abc import Collection, Sequence

import attrs
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from fulgurite.analysis.roles import Role, role_of
from fulgurite.explain.labels import lines_of, name_of
from fulgurite.explain.locations import format_type
from fulgurite.ir import functions
from fulgurite.ir.errors import Location
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv
from fulgurite.ir.types import is_static


@attrs.frozen(eq=False)
class Node:
    role: Role
    title: str
    # Their types, the largest first.
    results: tuple[str, ...] = ()
    places: tuple[Location, ...] = ()
    op: Op | None = None
    # Each node that it reads from, once.
    sources: tuple["Node", ...] = attrs.field(default=(), repr=False)


def flow_of(func: FuncOp, shape_env: ShapeEnv, hidden: Collection[Role] = ()) -> Sequence[Node]:
    """The nodes in the order in which they run. Edges pass through what is `hidden`."""
    nodes: list[Node] = []
    made_by: dict[SSAValue, tuple[Node, ...]] = {}

    def add(node: Node, results: Sequence[SSAValue]) -> None:
        is_shown = node.role not in hidden
        made_by.update(dict.fromkeys(results, (node,) if is_shown else node.sources))
        if is_shown:
            nodes.append(node)

    def sources(op: Operation) -> tuple[Node, ...]:
        return tuple(dict.fromkeys(node for x in op.operands for node in made_by.get(x, ())))

    for index, arg in enumerate(func.args):
        add(
            Node(Role.BOUNDARY, arg.name_hint or f"argument {index}", (format_type(arg.type),)),
            [arg],
        )
    for op in functions.body(func):
        if not any(map(is_static, op.result_types)):
            types = sorted(op.result_types, key=shape_env.bytes_of, reverse=True)
            results = tuple(map(format_type, types))
            add(Node(role_of(op), name_of(op), results, lines_of(op), op, sources(op)), op.results)
    add(Node(Role.BOUNDARY, "return", sources=sources(functions.terminator(func.body.block))), [])
    return nodes


def summarize_results(node: Node) -> str:
    """Such as `f32[8, 4] +2`."""
    if not node.results:
        return ""
    largest, *others = node.results
    return f"{largest} +{len(others)}" if others else largest
