"""The report of what a Program was compiled to."""

import os
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import attrs

from fulgurite.analysis.costs import paths_to
from fulgurite.analysis.roles import Role, role_of
from fulgurite.dialects import fusion
from fulgurite.explain.calls import Call
from fulgurite.explain.findings import (
    Compiled,
    GraphFindings,
    Kernel,
    Saved,
    Unfused,
    findings_of,
    largest_first,
    look_at,
    merged,
)
from fulgurite.explain.labels import name_of
from fulgurite.explain.measuring import measure_step
from fulgurite.explain.page import render_page
from fulgurite.explain.recompiles import Recompile, describe_recompiles
from fulgurite.explain.replays import Replayed
from fulgurite.explain.text import format_report
from fulgurite.frontend.programs import graphs_of, parts_of
from fulgurite.ir.op import source_line
from fulgurite.ir.remarks import Remark, count_matches
from fulgurite.runtime.timing import add_up
from fulgurite.torch_internals import dynamo


@attrs.frozen(repr=False)
class Explanation:
    """A snapshot that prints as a report. Counts are over all graphs, forward and backward."""

    # The model's class or function.
    name: str
    # Each graph that was handed to the compiler, recompiles included.
    graphs: tuple[GraphFindings, ...]
    # What runs outside of generated kernels and chosen library calls, and how often.
    fallbacks: Mapping[str, int]
    # The fallbacks that are whole graphs, calls or backward passes.
    in_eager: Mapping[str, int]
    library_calls: Mapping[str, int]
    # How many functions have been compiled for `create_graph=True`, batches and transforms.
    derived: int
    graph_breaks: list[str]
    recompiles: tuple[Recompile, ...]
    # By phase: "Dynamo", "capture", "passes", "check", "kernels" and "first launches".
    compile_seconds: Mapping[str, float]
    # The time of the step that was measured, without any stopwatch in it.
    step_seconds: float | None
    _compiled: tuple[Compiled | None, ...] = attrs.field(eq=False)

    @property
    def compilations(self) -> int:
        return len(self.graphs)

    @property
    def fusions(self) -> int:
        """How many regions run as generated kernels."""
        return sum(graph.fusions for graph in self.graphs)

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return merged(kernel for graph in self.graphs for kernel in graph.kernels)

    @property
    def unfused(self) -> tuple[Unfused, ...]:
        return merged(record for graph in self.graphs for record in graph.unfused)

    @property
    def cuda_graphs(self) -> tuple[Replayed, ...]:
        """Empty unless the pipeline has `cuda-graphs`."""
        return tuple(record for graph in self.graphs for record in graph.cuda_graphs)

    @property
    def remarks(self) -> tuple[Remark, ...]:
        """What the passes said about their decisions, besides the reasons in `unfused`."""
        return tuple(remark for graph in self.graphs for remark in graph.remarks)

    @property
    def matches(self) -> dict[str, int]:
        """How often each pass made by `rewrite` or `pattern` has applied, by its name."""
        return count_matches(run for graph in self.graphs for run in graph.rewrites)

    @property
    def saved(self) -> tuple[Saved, ...]:
        return largest_first(merged(record for graph in self.graphs for record in graph.saved))

    @property
    def saved_bytes(self) -> int:
        """What forward keeps for backward besides its inputs, at the sizes first seen."""
        return sum(graph.saved_bytes for graph in self.graphs)

    @property
    def peak_bytes(self) -> int:
        """The predicted peak of a forward and backward, above the arguments.

        Of several graphs it is the largest, since the recompiles of a function never run together.
        """
        return max((graph.peak_bytes for graph in self.graphs), default=0)

    @property
    def pass_seconds(self) -> dict[str, float]:
        """By the name of each pass. The verifier, which follows each, has `"verify"`."""
        return add_up(item for graph in self.graphs for item in graph.pass_seconds.items())

    @property
    def calls(self) -> tuple[Call, ...]:
        """Each kernel, library call and other op. After measuring, only those that ran."""
        calls = (call for graph in self.graphs for call in graph.calls)
        return tuple(call for call in calls if call.runs or self.step_seconds is None)

    @property
    def seconds_by_module(self) -> dict[str, float]:
        """The measured time of each `nn.Module`, with those inside of it, by its path."""
        shares = ((own, x.seconds_of(own)) for x in self.calls if x.runs for own in x.modules)
        return add_up((path, seconds) for own, seconds in shares for path in paths_to(own))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one file with this report, each pass's changes, the fusions and their source.

        It runs the passes again, on a copy of what was captured.
        """
        page = render_page(self, self._compiled)
        # A file name that is not valid Unicode reaches us with lone surrogates.
        Path(path).write_text(page, encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        return format_report(self)


def explain(
    program: Callable[..., Any], *, measure: Callable[[], object] | None = None, repeats: int = 3
) -> Explanation:
    """A report on a Program, or on a result of `torch.compile(..., backend="fulgurite")`.

    It also takes a module after `module.compile(...)`, and one with compiled submodules.
    `measure` is a function that runs one step of the program. It is called `1 + 2 * repeats` times,
    and the report then has the time of each kernel and library call.
    """
    step_seconds, laps = None, {}
    if measure is not None:
        step_seconds, laps = measure_step(program, measure, repeats)
    name, parts = parts_of(program)
    graphs, hooks = graphs_of(parts), [part.frame_hook for part in parts]
    compiled = tuple(look_at(graph, laps) for graph in graphs)
    findings = tuple(map(findings_of, graphs, compiled))
    in_eager, library_calls = Counter[str](), Counter[str]()
    for fallback, count in (item for hook in hooks for item in hook.fallbacks.counts.items()):
        in_eager[str(fallback)] += count
    fallbacks = in_eager.copy()
    for op, reason in (item for each in compiled if each for item in each.reasons.items()):
        if fusion.is_fused(op):
            fallbacks[f"the fusion at {source_line(op)}: {reason}"] += 1
        elif role_of(op) is Role.LIBRARY:
            library_calls[name_of(op)] += 1
        else:
            fallbacks[name_of(op)] += 1
    breaks = {why: where for hook in hooks for why, where in hook.graph_breaks.items()}
    times = add_up(item for graph in findings for item in graph.compile_seconds.items())
    if dynamo_seconds := sum(hook.dynamo_seconds for hook in hooks):
        times["Dynamo"] = dynamo_seconds  # Some frames give no graph.
    return Explanation(
        name.rpartition("<locals>.")[2],
        findings,
        dict(fallbacks),
        dict(in_eager),
        dict(library_calls),
        sum(len(graph.executable.derived) for graph in graphs if graph.executable),
        [f"{where}: {dynamo.gist(why)}" for why, where in breaks.items()],
        tuple(x for model, hook in parts for x in describe_recompiles(model, hook.recompiles)),
        times,
        step_seconds,
        compiled,
    )
