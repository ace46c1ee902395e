"""The report of what a Program was compiled to."""

import os
from collections import Counter
from collections.abc import Mapping
from pathlib import Path

import attrs

from fulgurite.dialects import fusion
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
from fulgurite.explain.page import render_page
from fulgurite.explain.recompiles import Recompile, describe_recompiles
from fulgurite.explain.replays import Replayed
from fulgurite.explain.roles import Role, name_of, role_of
from fulgurite.explain.text import format_report
from fulgurite.frontend.dynamo import Frontend
from fulgurite.ir.op import source_line
from fulgurite.ir.remarks import Remark, count_matches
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
    graph_breaks: list[str]
    recompiles: tuple[Recompile, ...]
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

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one file with this report, each pass's changes, the fusions and their source.

        It runs the passes again, on a copy of what was captured.
        """
        page = render_page(self, self._compiled)
        # A file name that is not valid Unicode reaches us with lone surrogates.
        Path(path).write_text(page, encoding="utf-8", errors="backslashreplace")

    def __repr__(self) -> str:
        return format_report(self)


def explain(frontend: Frontend) -> Explanation:
    frame_hook = frontend.frame_hook
    graphs, library_calls = tuple(frame_hook.graphs), Counter[str]()
    compiled = tuple(map(look_at, graphs))
    in_eager = {str(fallback): count for fallback, count in frontend.fallbacks.counts.items()}
    fallbacks = Counter(in_eager)
    findings: list[GraphFindings] = []
    for graph, looked_at in zip(graphs, compiled, strict=True):
        if looked_at is None:
            findings.append(GraphFindings(graph.eager_reason))
            continue
        findings.append(findings_of(looked_at))
        for op, reason in looked_at.reasons.items():
            if fusion.is_fused(op):
                fallbacks[f"the fusion at {source_line(op)}: {reason}"] += 1
            elif role_of(op) is Role.LIBRARY:
                library_calls[name_of(op)] += 1
            else:
                fallbacks[name_of(op)] += 1
    breaks = [f"{where}: {dynamo.gist(why)}" for why, where in frame_hook.graph_breaks.items()]
    return Explanation(
        frame_hook.name.rpartition("<locals>.")[2],
        tuple(findings),
        dict(fallbacks),
        in_eager,
        dict(library_calls),
        breaks,
        describe_recompiles(frontend.function, frame_hook.recompiles),
        compiled,
    )
