"""Runs a user's analysis on the graphs of a program."""

from collections.abc import Callable
from typing import Any, TypeVar

from xdsl.dialects.builtin import ModuleOp

from fulgurite.dialects.torch import outlining
from fulgurite.frontend.graph import Graph
from fulgurite.frontend.programs import graphs_of, parts_of
from fulgurite.ir import calls
from fulgurite.ir.binding import bound_to
from fulgurite.ir.errors import suggest
from fulgurite.pipelines import name_of, run_pipeline

Result = TypeVar("Result")


def analyze(
    program: Callable[..., Any], analysis: Callable[[ModuleOp], Result], *, after: str | None = None
) -> list[Result]:
    """What `analysis(module)` returns for a copy of each graph that has been compiled.

    `program` is as for `explain`. With `after`, the module is as it was after the first pass of
    that name, or after `"capture"`; the passes up to that one run again.
    """
    name, parts = parts_of(program)
    if not (graphs := [graph for graph in graphs_of(parts) if graph.executable is not None]):
        raise ValueError(f"no graph of {name} is compiled: call it first, and see explain()")
    modules = [graph.ir if after is None else _after(after, graph) for graph in graphs]
    for module in filter(calls.has_repeated, modules):
        outlining.inline(module)
    return list(map(analysis, modules))


def _after(name: str, graph: Graph) -> ModuleOp:
    stages = ["capture", *map(name_of, graph.passes)]
    if name not in stages:
        raise ValueError(
            f"the pipeline has no pass {name!r}; {suggest(name, dict.fromkeys(stages))}"
        )
    with bound_to(graph.binding):
        run_pipeline(module := graph.captured, graph.passes[: stages.index(name)])
    return module
