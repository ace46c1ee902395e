"""An explanation as one HTML file, which loads nothing and runs no script."""

import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import jinja2

from fulgurite import targets
from fulgurite.analysis.roles import Role, directions
from fulgurite.dialects import fusion
from fulgurite.explain import picture, times
from fulgurite.explain.findings import Compiled
from fulgurite.explain.flow import Node, flow_of, summarize_results
from fulgurite.explain.labels import lines_of, name_of
from fulgurite.explain.locations import counted, format_locations, format_type
from fulgurite.explain.stages import Stage, stages_of
from fulgurite.explain.tables import headline, tables
from fulgurite.ir.binding import bound_to
from fulgurite.ir.errors import Location
from fulgurite.ir.op import Op
from fulgurite.ir.shape_env import ShapeEnv

if TYPE_CHECKING:
    from fulgurite.explain.explanation import Explanation

# Longer functions are drawn in parts, which keeps the time linear and each picture readable.
_MAX_NODES = 80
_HIDDEN = (Role.VIEW, Role.PLUMBING, Role.BOUNDARY)


class Drawing(NamedTuple):
    function: str
    # Where each node stands in the order of running, from 1.
    numbers: dict[Node, int]
    parts: Sequence[tuple[Sequence[Node], picture.Picture]]


class Source(NamedTuple):
    """One distinct kernel."""

    name: str
    target: str
    regions: Sequence[Op]
    places: tuple[Location, ...]
    text: str


class GraphPage(NamedTuple):
    compiled: Compiled
    drawings: Sequence[Drawing]
    stages: Sequence[Stage]


def render_page(report: "Explanation", graphs: Sequence[Compiled | None]) -> str:
    preludes, sources = _sources([entry for entry in graphs if entry is not None])
    return _template().render(
        report=report,
        headline=itertools.chain(*headline(report)),
        tables=tables(report),
        graphs=[entry and _graph_page(entry) for entry in graphs],
        preludes=preludes,
        sources=sources,
        source_of={
            region: index for index, entry in enumerate(sources) for region in entry.regions
        },
    )


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        call=times.format_call,
        phases=times.format_phases,
        counted=counted,
        places=format_locations,
        type=format_type,
        results=summarize_results,
    )
    return environment.get_template("page.html", globals={"picture": picture})


def _graph_page(compiled: Compiled) -> GraphPage:
    drawings = []
    for func in directions(compiled.module):
        if nodes := flow_of(func, ShapeEnv(compiled.module), _HIDDEN):
            size = math.ceil(len(nodes) / math.ceil(len(nodes) / _MAX_NODES))
            parts = [nodes[index : index + size] for index in range(0, len(nodes), size)]
            numbers = {node: index for index, node in enumerate(nodes, 1)}
            pictures = [(part, picture.lay_out(part)) for part in parts]
            drawings.append(Drawing(func.sym_name.data, numbers, pictures))
    with bound_to(compiled.graph.binding):
        stages = stages_of(compiled.graph.captured, compiled.graph.passes)
    return GraphPage(compiled, drawings, stages)


def _sources(graphs: Sequence[Compiled]) -> tuple[dict[str, str], list[Source]]:
    """For each target, the text that all of its kernels start with; and the rest of each kernel."""
    equal: dict[str, dict[str, list[Op]]] = {}
    text_of = functools.cache(lambda kernel: targets.source([kernel]))
    for compiled in graphs:
        for op in fusion.fused_ops(compiled.module):
            if op.operator is fusion.launch and (name := fusion.target_of(op)):
                equal.setdefault(name, {}).setdefault(text_of(fusion.kernel_of(op)), []).append(op)
    preludes, sources = {}, []
    for name, groups in equal.items():
        preludes[name] = prelude = _shared_start([targets.target(name).source([]), *groups])
        for text, group in groups.items():
            places = tuple(dict.fromkeys(itertools.chain(*map(lines_of, group))))
            own = text.removeprefix(prelude).lstrip("\n")
            sources.append(Source(name_of(group[0]), name, group, places, own))
    return preludes, sources


def _shared_start(texts: Sequence[str]) -> str:
    rows = zip(*(text.splitlines(keepends=True) for text in texts), strict=False)
    return "".join(row[0] for row in itertools.takewhile(lambda row: len(set(row)) == 1, rows))
