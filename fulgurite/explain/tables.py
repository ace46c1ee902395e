"""An explanation as titled tables, which the text and the HTML report both show."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import attrs

from fulgurite.explain import times
from fulgurite.explain.findings import GraphFindings, Kernel, Unfused, merged
from fulgurite.explain.locations import counted, format_bytes
from fulgurite.explain.replays import Replayed
from fulgurite.ir.errors import Location
from fulgurite.ir.remarks import Remark

if TYPE_CHECKING:
    from fulgurite.explain.explanation import Explanation

Cell = str | tuple[Location, ...]


class Table(NamedTuple):
    title: str
    # The attribute of `Explanation` that holds all of it.
    attribute: str
    # The most important first. The first cell of each is a number.
    rows: Sequence[Sequence[Cell]]
    # How many of the first columns are numbers.
    numbers: int = 1


def headline(report: "Explanation") -> list[list[tuple[str, str]]]:
    """Rows of figures."""
    saved, peak = "saved for backward", "predicted peak"
    if report.compilations > 1:
        saved, peak = f"{saved}, all graphs", f"{peak}, largest graph"
    counts = [
        ("compilations", str(report.compilations)),
        ("fusions", str(report.fusions)),
        ("library calls", str(sum(report.library_calls.values()))),
        ("fallbacks", str(sum(report.fallbacks.values()))),
        ("graph breaks", str(len(report.graph_breaks))),
    ]
    counts += [("derived functions", str(report.derived))] * bool(report.derived)
    memory = [(saved, format_bytes(report.saved_bytes)), (peak, format_bytes(report.peak_bytes))]
    seconds = [("compile time", sum(report.compile_seconds.values()))]
    if report.step_seconds is not None:
        in_calls = sum(call.seconds or 0 for call in report.calls)
        seconds += [("step", report.step_seconds), ("in compiled ops", in_calls)]
    return [counts, memory, [(what, times.format_seconds(each)) for what, each in seconds]]


def tables(report: "Explanation", *, is_short: bool = False) -> list[Table]:
    """The tables that have rows: first what the user can improve, then what went well."""
    calls, is_measured = report.calls, report.step_seconds is not None
    figures = 6 if any(call.seconds for call in calls) else 2
    work = [
        Table(f"{'Time' if is_measured else 'Work'} by {what}", attribute, rows(calls), figures)
        for what, attribute, rows in (
            ("call", "calls", times.call_rows),
            ("module", "seconds_by_module", times.module_rows),
        )
        if is_measured or not is_short
    ]
    unfused, kernels = report.unfused, report.kernels
    recompiles = Counter(report.recompiles).items()
    graphs = report.graphs if report.compilations > 1 else ()
    found = [
        *(work if is_measured else ()),
        Table(
            "Run in eager",
            "in_eager",
            [(_times(n), what) for what, n in Counter(report.in_eager).most_common()],
        ),
        Table(
            "Graph breaks",
            "graph_breaks",
            [
                (f"{index}.", *_graph_break(text))
                for index, text in enumerate(report.graph_breaks, 1)
            ],
        ),
        Table(
            "Recompiles",
            "recompiles",
            [
                (_times(n), (r.place,) if r.place else (), f"{r.function}: {r.cause}")
                for r, n in recompiles
            ],
        ),
        Table(
            "Graphs",
            "graphs",
            [(f"{index}:", _graph(record)) for index, record in enumerate(graphs)],
        ),
        Table("Not fused", "unfused", _fallbacks(e for e in unfused if not e.is_library_call)),
        Table("Matches", "matches", _matches(report)),
        Table("Remarks", "remarks", _remarks(report.remarks)),
        Table("CUDA graphs", "cuda_graphs", _cuda_graphs(report.cuda_graphs)),
        *(
            Table(f"Fused in {way}", "kernels", _kernels(k for k in kernels if k.direction == way))
            for way in ("forward", "backward")
        ),
        Table(
            "Library calls, by design",
            "unfused",
            _library_calls(record for record in unfused if record.is_library_call),
        ),
        Table(
            "Saved for backward",
            "saved",
            [
                (format_bytes(s.bytes), f"{_times(s.count)} {s.type}", s.made_by, s.places)
                for s in report.saved
            ],
        ),
        *(() if is_measured else work),
        Table("Time by compilation", "graphs", _compilations(report.graphs)),
        Table("Time by pass", "pass_seconds", times.pass_rows(report.pass_seconds), 2),
    ]
    return [table for table in found if table.rows]


def _times(count: int) -> str:
    return f"{count} x"


def _graph_break(text: str) -> tuple[Cell, str]:
    if placed := re.match(r"(.+?):(\d+): ", text):
        return (Location(placed[1], int(placed[2])),), text[placed.end() :]
    where, _, why = text.partition(": ")
    return where, why


def _graph(graph: GraphFindings) -> str:
    if graph.eager_reason is not None:
        return f"runs in eager: {graph.eager_reason}"
    saved, peak = format_bytes(graph.saved_bytes), format_bytes(graph.peak_bytes)
    return f"{counted(graph.fusions, 'fusion')}, {saved} saved, predicted peak {peak}"


def _matches(report: "Explanation") -> list[Sequence[Cell]]:
    def lines(name: str) -> tuple[Location, ...]:
        runs = (run for graph in report.graphs for run in graph.rewrites if run.by == name)
        return tuple(dict.fromkeys(place for run in runs for place in run.places if place))

    return [(_times(n), name, lines(name)) for name, n in report.matches.items()]


def _compilations(graphs: Sequence[GraphFindings]) -> list[Sequence[Cell]]:
    phases = [graph.compile_seconds for graph in graphs]
    ranked = sorted(enumerate(phases), key=lambda pair: -sum(pair[1].values()))
    return [
        (times.format_seconds(sum(own.values())), f"graph {index}", times.format_phases(own))
        for index, own in ranked
    ]


def _remarks(remarks: Iterable[Remark]) -> list[Sequence[Cell]]:
    return [
        (_times(n), r.by, r.op.removeprefix("torch."), (r.place,) if r.place else (), r.message)
        for r, n in Counter(remarks).items()
    ]


def _cuda_graphs(functions: Iterable[Replayed]) -> list[Sequence[Cell]]:
    refused, counts = Counter[tuple[str, str]](), Counter[tuple[str, str]]()
    for record in functions:
        if record.refusal is not None:
            refused[record.direction, f"a function is not recorded, since {record.refusal}"] += 1
        counts[record.direction, "replayed"] += record.replays
        counts[record.direction, "captured"] += record.captures
        for why, count in record.plain_calls.items():
            counts[record.direction, f"ran without a graph, since {why}"] += count
    return [(_times(n), *what) for what, n in (*refused.items(), *counts.most_common()) if n]


def _kernels(kernels: Iterable[Kernel]) -> list[Sequence[Cell]]:
    # Kernels that differ only in their types would look like one row printed twice.
    alike = merged(attrs.evolve(kernel, results=()) for kernel in kernels)
    ranked = sorted(alike, key=lambda kernel: -kernel.count * kernel.ops)
    return [(_times(k.count), k.name, counted(k.ops, "op"), k.places) for k in ranked]


def _fallbacks(unfused: Iterable[Unfused]) -> list[Sequence[Cell]]:
    groups = _alike(unfused).items()
    return [(_times(n), name, way, lines, reason) for (name, way, reason), (n, lines) in groups]


def _library_calls(unfused: Iterable[Unfused]) -> list[Sequence[Cell]]:
    return [(_times(n), name, way, lines) for (name, way, _), (n, lines) in _alike(unfused).items()]


def _alike(
    unfused: Iterable[Unfused],
) -> dict[tuple[str, str, str], tuple[int, tuple[Location, ...]]]:
    """The count and the lines for each op, direction and reason, the most frequent first."""
    groups: dict[tuple[str, str, str], tuple[int, tuple[Location, ...]]] = {}
    for record in unfused:
        count, places = groups.get(key := (record.name, record.direction, record.reason), (0, ()))
        groups[key] = count + record.count, tuple(dict.fromkeys((*places, *record.places)))
    return dict(sorted(groups.items(), key=lambda group: -group[1][0]))
